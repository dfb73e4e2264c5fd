//! `pbsnodes -a`, from Torque or PBS Professional.

use super::{
    node::{Devices, Hardware, Node},
    whole,
};
use crate::{Description, Problem};
use std::collections::HashMap;

/// PBS's `kb`, `mb` and so on are powers of 1,024.
fn size(name: &str, text: &str, out: &Description) -> Result<u64, Problem> {
    let lower = text.to_ascii_lowercase();
    let (number, unit) = lower.split_at(lower.trim_end_matches(char::is_alphabetic).len());
    let power = ["b", "kb", "mb", "gb", "tb"]
        .iter()
        .position(|known| *known == unit)
        .or(unit.is_empty().then_some(0));
    let power = power.ok_or_else(|| out.problem(format!("{name} is {text:?}, and not a size")))?;
    Ok(whole(name, number, out)?.saturating_mul(1 << (10 * power)))
}

fn node(
    name: &str,
    line: u32,
    fields: &HashMap<&str, &str>,
    out: &mut Description,
) -> Result<Node, Problem> {
    out.line = line;
    let status = fields.get("status").into_iter().flat_map(|status| status.split(','));
    let status: HashMap<&str, &str> = status.filter_map(|entry| entry.split_once('=')).collect();
    let get = |torque: &'static str, professional: &str| {
        let own = fields.get(&*format!("resources_available.{professional}"));
        own.or(fields.get(torque)).or(status.get(torque)).map(|text| (torque, *text))
    };
    let count =
        |field: Option<(&str, &str)>| field.map(|(name, text)| whole(name, text, out)).transpose();
    let gpus = count(get("gpus", "ngpus"))?.filter(|count| *count > 0);
    let architecture = status.get("uname").and_then(|uname| uname.split_whitespace().next_back());
    let hardware = Hardware {
        cores: count(get("np", "ncpus"))?,
        memory: get("physmem", "mem").map(|(name, text)| size(name, text, out)).transpose()?,
        cpu: Devices { hints: Vec::from_iter(architecture.map(Into::into)), ..Devices::default() },
        gpus: Vec::from_iter(gpus.map(|count| {
            Devices::of(count, get("gpu_model", "gpu_model").map(|(_, model)| model))
        })),
        tags: fields
            .get("properties")
            .into_iter()
            .flat_map(|tags| tags.split(','))
            .map(Into::into)
            .collect(),
        ..Hardware::default()
    };
    Ok(Node::new(name, line, hardware))
}

pub fn read(text: &str, out: &mut Description) -> Result<Vec<Node>, Problem> {
    let mut records: Vec<(&str, u32, HashMap<&str, &str>)> = Vec::new();
    for (line, number) in text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty()) {
        match (line.split_once('='), records.last_mut()) {
            (Some((name, value)), Some((.., fields))) => {
                _ = fields.insert(name.trim(), value.trim())
            }
            _ if line.starts_with(char::is_whitespace) => {}
            _ => records.push((line.trim(), number, HashMap::new())),
        }
    }
    let nodes = records.iter().filter(|(.., fields)| !fields.is_empty());
    nodes.map(|(name, line, fields)| node(name, *line, fields, out)).collect()
}

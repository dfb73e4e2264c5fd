//! `scontrol show node`, on one line or many, and Slurm's JSON.

use super::{
    node::{Devices, Hardware, Node},
    plain, whole,
};
use crate::{Description, Problem};
use serde_json::Value;
use std::collections::BTreeMap;

/// One node's fields, by their names in `scontrol show node`. Of a value with spaces it has the first word.
#[derive(Clone, Debug, Default)]
pub struct Record {
    pub line: u32,
    fields: BTreeMap<String, String>,
}

impl Record {
    /// Empty if it has no value.
    pub fn get(&self, name: &str) -> &str {
        self.fields
            .get(name)
            .map(String::as_str)
            .filter(|value| !["(null)", "N/A"].contains(value))
            .unwrap_or_default()
    }

    /// How many GPUs its `Gres` has.
    pub fn gpus(&self) -> u32 {
        let listed = gres_gpus(self.get("Gres")).flatten();
        listed.filter_map(|(_, count)| count.parse::<u32>().ok()).sum()
    }

    /// The GPUs in one of its lists of trackable resources, such as `AllocTRES`.
    pub fn tracked_gpus<N: std::str::FromStr>(&self, name: &str) -> Option<N> {
        self.list(name).find_map(|entry| entry.strip_prefix("gres/gpu=")?.parse().ok())
    }
    pub fn list(&self, name: &str) -> impl Iterator<Item = &str> {
        self.get(name).split(',').filter(|item| !item.is_empty())
    }
}

/// The records of any `scontrol show`, each of which starts with the field `first`.
pub fn records(text: &str, first: &str) -> Vec<Record> {
    let mut records: Vec<Record> = Vec::new();
    for (line, number) in text.lines().zip(1..) {
        for (word, index) in line.split_whitespace().zip(0..) {
            let Some((name, value)) = word.split_once('=') else { continue };
            records.extend(
                (index == 0 && name == first).then(|| Record { line: number, ..Record::default() }),
            );
            if let Some(record) = records.last_mut() {
                // Free text such as a reason comes last, and must not replace a field.
                record.fields.entry(name.into()).or_insert_with(|| value.into());
            }
        }
    }
    records
}

/// The model and count of each GPU entry in a list such as `gpu:a100:4(S:0-1),gpu:2,mps:200`.
fn gres_gpus(gres: &str) -> impl Iterator<Item = Result<(Option<String>, String), String>> {
    let bare: String = gres.split(['(', ')']).step_by(2).collect();
    let read = |entry: &str| {
        let words: Vec<&str> =
            entry.trim().split(':').filter(|word| *word != "no_consume").collect();
        let is_number = |word: &str| word.bytes().all(|byte| byte.is_ascii_digit());
        let (model, count) = match words[..] {
            [name, ..] if !name.eq_ignore_ascii_case("gpu") => return None,
            [_] => (None, "1"),
            [_, count] if is_number(count) => (None, count),
            [_, model] => (Some(model), "1"),
            [_, model, count] => (Some(model), count),
            _ => return Some(Err(format!("the Gres {entry:?} is not gpu[:TYPE][:COUNT]"))),
        };
        Some(Ok((model.map(Into::into), count.into())))
    };
    bare.split(',').filter_map(read).collect::<Vec<_>>().into_iter()
}

pub(super) fn gpus(gres: &str, out: &Description) -> Result<Vec<Devices>, Problem> {
    let mut gpus = Vec::new();
    for entry in gres_gpus(gres) {
        let (model, count) = entry.map_err(|cause| out.problem(cause))?;
        gpus.push(Devices::of(whole("the count of GPUs", &count, out)?, model.as_deref()));
    }
    gpus.retain(|devices| devices.count > 0);
    Ok(gpus)
}

/// In bytes. Slurm takes 1 MiB where it was told nothing.
pub(super) fn real_memory(mib: u64, out: &mut Description) -> Option<u64> {
    if mib <= 1 {
        out.warn(
            "some nodes have no RealMemory, so their memory is unknown; Slurm takes it to be 1 MiB",
        );
    }
    (mib > 1).then(|| mib.saturating_mul(1 << 20))
}

fn node(record: &Record, out: &mut Description) -> Result<Node, Problem> {
    out.line = record.line;
    let number = |name: &str, out: &Description| {
        Some(record.get(name))
            .filter(|text| !text.is_empty())
            .map(|text| whole(name, text, out))
            .transpose()
    };
    let mut gpus = gpus(record.get("Gres"), out)?;
    if gpus.is_empty() {
        let counted = record.tracked_gpus("CfgTRES");
        gpus.extend(counted.filter(|count| *count > 0).map(|count| Devices::of(count, None)));
    }
    let features = ["AvailableFeatures", "Features"].into_iter().flat_map(|name| record.list(name));
    let hardware = Hardware {
        cores: Some(
            number("CPUTot", out)?
                .ok_or_else(|| out.problem("this node has no CPUTot; is the file cut short?"))?,
        ),
        memory: number("RealMemory", out)?.and_then(|mib| real_memory(mib, out)),
        disk: number("TmpDisk", out)?.map(|mib| mib.saturating_mul(1 << 20)),
        cpu: Devices { hints: record.list("Arch").map(Into::into).collect(), ..Devices::default() },
        gpus,
        tags: features.map(Into::into).collect(),
        properties: record.list("Partitions").map(|name| ("partition", name.into())).collect(),
        ..Hardware::default()
    };
    Ok(Node::new(record.get("NodeName"), record.line, hardware))
}

pub(super) fn read(text: &str, out: &mut Description) -> Result<Vec<Node>, Problem> {
    records(text, "NodeName").iter().map(|record| node(record, out)).collect()
}

pub(super) fn read_json(json: &Value, out: &mut Description) -> Result<Vec<Node>, Problem> {
    const NAMES: [(&str, &str); 9] = [
        ("NodeName", "name"),
        ("CPUTot", "cpus"),
        ("RealMemory", "real_memory"),
        ("TmpDisk", "temporary_disk"),
        ("Arch", "architecture"),
        ("Gres", "gres"),
        ("CfgTRES", "tres"),
        ("Features", "features"),
        ("Partitions", "partitions"),
    ];
    let record = |node: &Value| Record {
        line: 0,
        fields: NAMES.map(|(name, key)| (name.into(), plain(&node[key]))).into(),
    };
    json["nodes"].as_array().into_iter().flatten().map(|json| node(&record(json), out)).collect()
}

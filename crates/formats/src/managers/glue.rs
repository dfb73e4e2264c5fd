//! GLUE2, as a BDII's LDIF or as JSON. An execution environment stands for so many like machines.

use super::{
    node::{Devices, Hardware, Node},
    plain, whole,
};
use crate::{Description, Problem};
use base64::{Engine, prelude::BASE64_STANDARD};
use gridlore_model::hostlist::MAX_HOSTS;
use serde_json::Value;

/// GLUE2's megabyte.
const MB: u64 = 1_000_000;

/// Names are in lower case, without `GLUE2` and the name of their class.
#[derive(Default)]
struct Entry {
    line: u32,
    values: Vec<(String, String)>,
}

impl Entry {
    fn add(&mut self, name: &str, value: &str) {
        let name = name.to_ascii_lowercase();
        let classes = ["executionenvironment", "acceleratorenvironment", "resource", "entity"];
        let short = name
            .strip_prefix("glue2")
            .map(|name| classes.iter().find_map(|class| name.strip_prefix(class)).unwrap_or(name));
        self.values.push((short.unwrap_or(&name).into(), value.trim().into()));
    }

    fn all(&self, name: &'static str) -> impl Iterator<Item = &str> {
        self.values.iter().filter(move |(own, _)| own == name).map(|(_, value)| &**value)
    }

    fn get(&self, name: &'static str) -> Option<&str> {
        self.all(name).next()
    }

    fn is(&self, class: &str) -> bool {
        self.all("objectclass").any(|own| own.eq_ignore_ascii_case(class))
    }

    /// Providers write 0 or a run of nines for what they do not know.
    fn amount(&self, name: &'static str, out: &Description) -> Result<Option<u64>, Problem> {
        let text =
            self.get(name).filter(|text| text.len() < 9 || text.bytes().any(|digit| digit != b'9'));
        Ok(text.map(|text| whole(name, text, out)).transpose()?.filter(|amount| *amount > 0))
    }
}

fn node(
    environment: &Entry,
    accelerators: &[&Entry],
    out: &mut Description,
) -> Result<Option<Node>, Problem> {
    out.line = environment.line;
    let id =
        environment.get("id").ok_or_else(|| out.problem("this execution environment has no ID"))?;
    let count = if environment.get("totalinstances").is_some() {
        environment.amount("totalinstances", out)?
    } else {
        Some(1)
    };
    let Some(count) = count else {
        out.warn(format!("`{id}` has no TotalInstances above 0, and so no machine"));
        return Ok(None);
    };
    if count > MAX_HOSTS as u64 {
        return Err(out.problem(format!("`{id}` has more than {MAX_HOSTS} instances")));
    }
    let mut gpus = Vec::new();
    for card in accelerators
        .iter()
        .filter(|card| card.all("executionenvironmentforeignkey").any(|key| key == id))
    {
        let (count, memory) =
            (card.amount("physicalaccelerators", out)?.unwrap_or(1), card.amount("memory", out)?);
        let hints = card.all("vendor").map(Into::into).collect();
        gpus.push(Devices {
            hints,
            memory: memory.map(|mb| mb.saturating_mul(MB)),
            ..Devices::of(count, card.get("model"))
        });
    }
    let hints = ["cpuvendor", "platform"]
        .into_iter()
        .filter_map(|name| environment.get(name))
        .map(Into::into)
        .collect();
    let hardware = Hardware {
        cores: environment.amount("logicalcpus", out)?,
        memory: environment.amount("mainmemorysize", out)?.map(|mb| mb.saturating_mul(MB)),
        cpu: Devices { hints, ..Devices::of(1, environment.get("cpumodel")) },
        gpus,
        adapters: environment
            .all("networkinfo")
            .map(|kind| Devices::of(1, Some(&kind.replace("ethernet", " ethernet"))))
            .collect(),
        ..Hardware::default()
    };
    let name = id.strip_prefix("urn:").and_then(|urn| urn.rsplit(':').next()).unwrap_or(id);
    let name = name.replace(|c: char| !c.is_alphanumeric() && !"-_.".contains(c), "-");
    Ok(Some(Node {
        names: (1..=count).map(|number| format!("{name}-{number}")).collect(),
        line: environment.line,
        hardware,
    }))
}

fn nodes(entries: &[Entry], out: &mut Description) -> Result<Vec<Node>, Problem> {
    let is_gpu = |entry: &&Entry| {
        entry.is("GLUE2AcceleratorEnvironment")
            && entry.get("type").is_none_or(|kind| kind.eq_ignore_ascii_case("gpu"))
    };
    let (accelerators, mut nodes): (Vec<&Entry>, Vec<Node>) =
        (entries.iter().filter(is_gpu).collect(), Vec::new());
    let (mut environments, mut total) =
        (entries.iter().filter(|entry| entry.is("GLUE2ExecutionEnvironment")).peekable(), 0);
    if environments.peek().is_none() {
        return Err(Problem::new(
            &out.file,
            0,
            "it has no GLUE2ExecutionEnvironment, so it describes no machine; a storage service has none",
        ));
    }
    while let Some(environment) = environments.next().filter(|_| total <= MAX_HOSTS) {
        nodes.extend(
            node(environment, &accelerators, out)?.inspect(|node| total += node.names.len()),
        );
    }
    if nodes.is_empty() {
        return Err(out.problem(
            "no GLUE2ExecutionEnvironment has TotalInstances above 0, so it describes no machine",
        ));
    }
    Ok(nodes)
}

pub fn read_ldif(text: &str, out: &mut Description) -> Result<Vec<Node>, Problem> {
    let mut unfolded: Vec<(u32, String)> = Vec::new();
    for (line, number) in text.lines().zip(1..) {
        match (line.strip_prefix(' '), unfolded.last_mut()) {
            (Some(rest), Some((_, whole))) => *whole += rest,
            _ => unfolded.push((number, line.into())),
        }
    }
    let mut entries: Vec<Entry> = Vec::new();
    for (line, (name, value)) in
        unfolded.iter().filter_map(|(line, text)| Some((*line, text.split_once(':')?)))
    {
        entries.extend(name.eq_ignore_ascii_case("dn").then(|| Entry { line, values: Vec::new() }));
        let decoded =
            value.strip_prefix(':').and_then(|encoded| BASE64_STANDARD.decode(encoded.trim()).ok());
        let value = decoded.as_deref().map_or(value.into(), String::from_utf8_lossy);
        entries.last_mut().into_iter().for_each(|entry| entry.add(name, &value));
    }
    nodes(&entries, out)
}

pub fn read_json(json: &Value, out: &mut Description) -> Result<Vec<Node>, Problem> {
    let entry = |json: &Value| {
        let mut entry = Entry::default();
        entry.add("objectClass", "GLUE2ExecutionEnvironment");
        json.as_object()
            .into_iter()
            .flatten()
            .for_each(|(name, value)| entry.add(name, &plain(value)));
        entry
    };
    nodes(
        &json["ExecutionEnvironment"]
            .as_array()
            .into_iter()
            .flatten()
            .map(entry)
            .collect::<Vec<_>>(),
        out,
    )
}

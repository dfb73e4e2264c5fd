//! What cluster managers and probes say of their machines. Each is recognised by its content.

mod condor;
mod glue;
mod hwloc;
mod kubernetes;
mod node;
mod pbs;
pub mod scontrol;
mod slurm_conf;
pub(crate) mod slurm_files;
mod tags;
mod xml;

pub(crate) use node::write;
pub use tags::Lexicon;

use crate::{Description, Problem};
use node::Node;
use regex::Regex;
use serde_json::Value;
use std::sync::LazyLock;

pub(crate) type Reader = fn(&str, &mut Description) -> Result<Vec<Node>, Problem>;

/// Only this much of a file decides what it is.
const HEAD_BYTES: usize = 256 << 10;

/// The reader of a text that is neither JSON nor RDF nor a table, if it has one.
pub(crate) fn recognise(text: &str) -> Option<Reader> {
    static SIGNS: LazyLock<[(Regex, Reader); 7]> = LazyLock::new(|| {
        let signs: [(&str, Reader); 7] = [
            (r"\A\s*(?:<[?!][^>]*>\s*)*<topology\b", hwloc::read),
            (r"\A\s*(?:<[?!][^>]*>\s*)*<classads\b", condor::read_xml),
            (r"^dn::? ", glue::read_ldif),
            (r"^[ \t]*NodeName=\S+(?s:.){0,200}\bCPUTot=", scontrol::read),
            (
                r"^[ \t]*(?:NodeName|PartitionName|SwitchName|ClusterName|SlurmctldHost|ControlMachine|Name|AutoDetect)[ \t]*=[^ ]|^[ \t]*NodeName[ \t]*=",
                slurm_conf::read,
            ),
            (r#"^(?:MyType|Machine|SlotType|Name) = ""#, condor::read_long),
            (r"^[ \t]+(?:np|ntype|resources_available\.ncpus) = ", pbs::read),
        ];
        signs.map(|(sign, reader)| {
            (Regex::new(&format!("(?im){sign}")).expect("a valid pattern"), reader)
        })
    });
    let head = &text[..text.floor_char_boundary(HEAD_BYTES)];
    SIGNS.iter().find(|(sign, _)| sign.is_match(head)).map(|(_, reader)| *reader)
}

/// The machines in JSON, if it is from a cluster manager. A file that `is_found` in a folder may be of anything.
pub(crate) fn read_json(
    json: &Value,
    is_found: bool,
    out: &mut Description,
) -> Option<Result<Vec<Node>, Problem>> {
    let is_kind = |value: &Value| value["kind"] == "Node" || value["kind"] == "NodeList";
    let is_ad = |ad: &Value| ad.get("MyType").or(ad.get("Machine")).is_some();
    Some(if is_kind(json) || is_kind(&json["items"][0]) {
        kubernetes::read(json, out)
    } else if json["nodes"][0].get("cpus").is_some() {
        scontrol::read_json(json, out)
    } else if !is_found && ["partitions", "sinfo", "jobs"].iter().any(|list| json[list].is_array())
    {
        Err(out.problem("this is Slurm's list of partitions or jobs, which does not describe each node; load the output of `scontrol show node`, with or without --json"))
    } else if is_ad(&json[0]) {
        condor::read_json(json, out)
    } else if json["ExecutionEnvironment"].is_array() {
        glue::read_json(json, out)
    } else {
        return None;
    })
}

/// A whole number, which may be written as `8.0`. `name` is for the message.
fn whole(name: &str, text: &str, out: &Description) -> Result<u64, Problem> {
    let number = text.trim().parse::<f64>().ok().filter(|number| (0.0..1e18).contains(number));
    number
        .map(|number| number as u64)
        .ok_or_else(|| out.problem(format!("{name} is {text:?}, and not a number from 0 up")))
}

/// A JSON value as the text that the same manager would print.
fn plain(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(plain).collect::<Vec<_>>().join(","),
        // Slurm's `{set, infinite, number}`.
        Value::Object(fields) => fields.get("number").map(plain).unwrap_or_default(),
        other => other.to_string(),
    }
}

//! The XML of hwloc's `lstopo`, in any of its three versions. It describes one machine.

use super::{
    node::{Devices, Hardware, Node},
    xml::{Piece, walk},
};
use crate::{Description, Problem};
use std::collections::{BTreeMap, HashMap};

type Values = HashMap<String, String>;

#[derive(Default)]
struct Object {
    attributes: Values,
    /// Its `info` elements.
    facts: Values,
    /// The place of the object around it.
    parent: Option<usize>,
}

fn objects(text: &str, out: &Description) -> Result<Vec<Object>, Problem> {
    let (mut objects, mut open) = (Vec::<Object>::new(), Vec::<Option<usize>>::new());
    walk(text, out, |piece| match piece {
        Piece::Open(name, mut attributes) => {
            let parent = open.last().copied().flatten();
            if name == "object" {
                open.push(Some(objects.len()));
                return objects.push(Object { attributes, facts: Values::new(), parent });
            }
            // Version 3 has the facts of the whole machine outside its object.
            if let Some(object) = objects.get_mut(parent.unwrap_or(0)).filter(|_| name == "info") {
                object.facts.extend(attributes.remove("name").zip(attributes.remove("value")));
            }
            open.push(parent);
        }
        Piece::Close => _ = open.pop(),
        Piece::Text(_) => {}
    })?;
    Ok(objects)
}

pub fn read(text: &str, out: &mut Description) -> Result<Vec<Node>, Problem> {
    let objects = objects(text, out)?;
    let of_type = |kind: &'static str| {
        objects
            .iter()
            .filter(move |object| object.attributes.get("type").is_some_and(|own| own == kind))
    };
    let fact = |name: &str| objects.iter().find_map(|object| object.facts.get(name)).cloned();
    let number = |values: &Values, name: &str| values.get(name)?.parse::<u64>().ok();
    let cores =
        [of_type("Core").count(), of_type("PU").count()].into_iter().find(|count| *count > 0);
    let cores = cores.ok_or_else(|| out.problem("this hwloc topology has no core"))?;
    let is_main =
        |object: &&Object| object.attributes.get("subtype").is_none_or(|kind| kind != "GPUMemory");
    let memory = objects
        .iter()
        .filter(is_main)
        .filter_map(|object| number(&object.attributes, "local_memory"));

    // Several libraries may each list one card.
    let mut cards: BTreeMap<Option<usize>, Devices> = BTreeMap::new();
    for device in of_type("OSDev").filter(|device| device.facts.contains_key("GPUModel")) {
        let card = cards
            .entry(device.parent)
            .or_insert_with(|| Devices::of(1, Some(&device.facts["GPUModel"])));
        let kib = ["CUDAGlobalMemorySize", "RSMIVRAMSize", "OpenCLGlobalMemorySize"]
            .iter()
            .find_map(|name| number(&device.facts, name));
        card.memory = card.memory.or(kib.map(|kib| kib.saturating_mul(1024)));
        card.hints = Vec::from_iter(device.facts.get("GPUVendor").cloned());
    }
    // A port that carries Ethernet has no local identifier.
    let is_active = |device: &&Object| {
        device.facts.get("Port1State").is_some_and(|state| state == "4")
            && device.facts.get("Port1LID").is_some_and(|id| id != "0x0")
    };
    let adapter = |device: &Object| {
        let is_omni_path =
            device.attributes.get("name").is_some_and(|name| name.starts_with("hfi1"));
        Devices::of(1, Some(if is_omni_path { "Omni-Path" } else { "InfiniBand" }))
    };
    let hints = ["CPUVendor", "Architecture"].into_iter().filter_map(fact).collect();
    let hardware = Hardware {
        cores: Some(cores as u64),
        memory: Some(memory.fold(0, u64::saturating_add)),
        cpu: Devices { model: fact("CPUModel"), hints, ..Devices::default() },
        gpus: cards.into_values().collect(),
        adapters: of_type("OSDev").filter(is_active).map(adapter).collect(),
        ..Hardware::default()
    };
    let stem =
        out.file.rsplit('/').next().unwrap_or_default().split('.').next().unwrap_or_default();
    let name = fact("HostName")
        .unwrap_or_else(|| stem.replace(|c: char| c.is_whitespace() || "[],".contains(c), "-"));
    Ok(vec![Node::new(&name, 1, hardware)])
}

//! The JSON of Grid'5000's reference API: nodes, and the equipment that joins them.

use crate::{
    Description, Problem,
    description::iri,
    machine::{Facts, Machine, Writer, write_facts},
    site_iri, site_term,
};
use gridlore_model::{PartKind, SiteName, Term, term::gl};
use oxigraph::model::{NamedNode, vocab::rdf};
use serde::{Deserialize, de::DeserializeOwned};
use std::collections::BTreeMap;

/// Every site's router leads to Renater, whose own links all have the rate of those uplinks.
const BACKBONE: &str = "urn:gridlore:backbone:renater";

#[derive(Deserialize)]
struct Head {
    #[serde(rename = "type")]
    kind: Option<serde_json::Value>,
    items: Option<Vec<Head>>,
}

#[derive(Deserialize)]
struct Listing<T> {
    items: Vec<T>,
}

#[derive(Deserialize)]
struct Node {
    uid: String,
    nodeset: Option<String>,
    #[serde(default)]
    architecture: Architecture,
    main_memory: Option<Memory>,
    processor: Option<Processor>,
    gpu_devices: Option<BTreeMap<String, Gpu>>,
    #[serde(default)]
    network_adapters: Vec<Adapter>,
    #[serde(default)]
    storage_devices: Vec<Disk>,
}

#[derive(Default, Deserialize)]
struct Architecture {
    nb_cores: Option<u32>,
    nb_procs: Option<u32>,
    platform_type: Option<String>,
}

#[derive(Deserialize)]
struct Memory {
    ram_size: Option<f64>,
}

#[derive(Deserialize)]
struct Processor {
    microarchitecture: Option<String>,
    model: Option<String>,
    other_description: Option<String>,
    vendor: Option<String>,
}

#[derive(Deserialize)]
struct Gpu {
    model: Option<String>,
    vendor: Option<String>,
    microarchitecture: Option<String>,
    compute_capability: Option<serde_json::Value>,
    memory: Option<f64>,
}

#[derive(Deserialize)]
struct Adapter {
    interface: Option<String>,
    rate: Option<f64>,
    enabled: Option<bool>,
    mountable: Option<bool>,
    switch: Option<String>,
}

#[derive(Deserialize)]
struct Disk {
    size: Option<f64>,
}

#[derive(Deserialize)]
struct Equipment {
    uid: String,
    kind: Option<String>,
    #[serde(default)]
    linecards: Vec<Port>,
    #[serde(default)]
    channels: BTreeMap<String, Port>,
}

/// A port, a bundle of ports, or a line card, whose settings its ports inherit.
#[derive(Deserialize)]
struct Port {
    uid: Option<String>,
    kind: Option<String>,
    site_uid: Option<String>,
    rate: Option<f64>,
    #[serde(default)]
    ports: Vec<Option<Port>>,
}

/// A file that was only `found` in a folder may be any JSON; one that the user named may not.
pub fn read(text: &str, found: bool, out: &mut Description) -> Result<(), Problem> {
    out.line = 1;
    let head = serde_json::from_str::<Head>(text).ok();
    let listed = head.as_ref().and_then(|head| head.items.as_ref()?.first());
    let kind = listed.or(head.as_ref()).and_then(|head| head.kind.as_ref()?.as_str());
    fn all<T: DeserializeOwned>(
        text: &str,
        listed: bool,
        out: &Description,
    ) -> Result<Vec<T>, Problem> {
        if listed { Ok(parse::<Listing<T>>(text, out)?.items) } else { Ok(vec![parse(text, out)?]) }
    }
    match kind {
        Some("node") => {
            let mut writer = Writer::default();
            for node in all::<Node>(text, listed.is_some(), out)? {
                writer.write(machine(&node, &out.site), out);
            }
        }
        Some("network_equipment") => {
            all(text, listed.is_some(), out)?
                .iter()
                .for_each(|equipment| write_links(equipment, out));
        }
        Some("grid" | "site" | "cluster" | "pdu" | "server") => {}
        _ if found => out.warn("skipped: it lists no machines in a form that is known"),
        _ => {
            return Err(
                out.problem("this JSON is not a list of nodes from Slurm, HTCondor, Kubernetes or GLUE2, nor a Grid'5000 node or switch")
            );
        }
    }
    Ok(())
}

pub fn parse<T: DeserializeOwned>(text: &str, out: &Description) -> Result<T, Problem> {
    serde_json::from_str(text).map_err(|error| Problem::new(&out.file, error.line() as u32, &error))
}

fn machine(node: &Node, site: &SiteName) -> Machine {
    let disk: f64 = node.storage_devices.iter().filter_map(|disk| disk.size).sum();
    let facts = Facts::default()
        .number(gl::CORES, node.architecture.nb_cores.map(f64::from))
        .number(gl::MEMORY, node.main_memory.as_ref().and_then(|memory| memory.ram_size))
        .number(gl::DISK, (disk > 0.0).then_some(disk))
        .text(site_term(site, "cluster"), node.nodeset.as_deref());
    let mut machine = Machine::new(&node.uid, facts);

    if let Some(cpu) = &node.processor {
        let facts = Facts::default()
            .text(gl::MODEL, cpu.other_description.as_deref().or(cpu.model.as_deref()))
            .text(gl::HINT, cpu.microarchitecture.as_deref())
            .text(gl::HINT, cpu.vendor.as_deref())
            .text(gl::HINT, node.architecture.platform_type.as_deref());
        machine.add(PartKind::Cpu, facts, node.architecture.nb_procs.unwrap_or(1));
    }
    for gpu in node.gpu_devices.iter().flat_map(BTreeMap::values) {
        let capability = gpu.compute_capability.as_ref();
        let facts = Facts::default()
            .text(gl::MODEL, gpu.model.as_deref())
            .text(gl::HINT, gpu.microarchitecture.as_deref())
            .text(gl::HINT, gpu.vendor.as_deref())
            .number(gl::MEMORY, gpu.memory)
            .number(
                gl::CAPABILITY,
                capability.and_then(|value| value.as_f64().or(value.as_str()?.parse().ok())),
            );
        machine.add(PartKind::Gpu, facts, 1);
    }
    // The list also has uncabled ports and the management controller.
    let usable =
        |adapter: &&Adapter| adapter.enabled == Some(true) && adapter.mountable == Some(true);
    for adapter in node.network_adapters.iter().filter(usable) {
        let switch = adapter
            .switch
            .as_deref()
            .filter(|_| adapter.interface.as_deref().is_some_and(|kind| kind.contains("Ethernet")));
        let facts = Facts::default()
            .text(gl::MODEL, adapter.interface.as_deref())
            .number(gl::BANDWIDTH, adapter.rate.filter(|rate| *rate > 0.0))
            .term(gl::FABRIC, switch.map_or(gl::SITE_FABRIC, |switch| switch_term(site, switch)));
        machine.add(PartKind::Network, facts, 1);
    }
    machine
}

fn switch_term(site: &SiteName, uid: &str) -> Term {
    // Other files call a site's router `gw-SITE`.
    site_term(site, &format!("switch.{}", if uid.starts_with("gw-") { "gw" } else { uid }))
}

fn write_links(equipment: &Equipment, out: &mut Description) {
    let site = out.site.clone();
    let this = iri(&switch_term(&site, &equipment.uid));
    let link = |out: &mut Description, from: &NamedNode, to: NamedNode, rate: Option<f64>| {
        let link = out.blank();
        out.add(from.clone(), iri(&gl::LINK), link.clone());
        out.add(link.clone(), iri(&gl::TO), to);
        write_facts(&link.into(), &Facts::default().number(gl::BANDWIDTH, rate), out);
    };
    let is_backbone = equipment.kind.as_deref() == Some("virtual");
    if !is_backbone {
        out.add(this.clone(), rdf::TYPE, iri(&Term::common("Switch")));
    }
    if equipment.kind.as_deref() == Some("router") {
        link(out, &this, site_iri(&site), None);
    }
    for card in &equipment.linecards {
        for port in card.ports.iter().flatten() {
            let rate = port.rate.or(card.rate);
            let mut end = (port.kind.as_deref().or(card.kind.as_deref()), port.uid.as_deref());
            // One stream uses one port of a bundle, so a bundle has the rate of its ports.
            if let (Some("channel"), Some(bundle)) =
                (end.0, end.1.and_then(|uid| equipment.channels.get(uid)))
            {
                end = (bundle.kind.as_deref(), bundle.uid.as_deref());
            }
            match end {
                _ if is_backbone && port.site_uid.as_deref() != Some(site.as_str()) => {}
                (Some("switch" | "router"), Some(uid)) if !is_backbone => {
                    link(out, &this, iri(&switch_term(&site, uid)), rate);
                }
                (Some("backbone" | "router"), _) => {
                    link(out, &site_iri(&site), NamedNode::new_unchecked(BACKBONE), rate);
                }
                _ => {}
            }
        }
    }
}

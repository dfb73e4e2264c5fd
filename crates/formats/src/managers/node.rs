//! A machine as cluster managers list it. Like ones are written as one host range.

use super::{Lexicon, tags::Tags};
use crate::{
    Description, Problem,
    description::iri,
    machine::{Facts, Machine, Writer},
    site_term,
};
use gridlore_model::{PartKind, hostlist, term::gl};
use oxigraph::model::vocab::rdf;
use std::collections::HashMap;

/// Some like devices.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Devices {
    pub count: u32,
    pub model: Option<String>,
    pub hints: Vec<String>,
    pub memory: Option<u64>,
}

impl Devices {
    pub fn of(count: u64, model: Option<&str>) -> Self {
        Self {
            count: count.try_into().unwrap_or(u32::MAX),
            model: model.map(Into::into),
            ..Self::default()
        }
    }

    fn facts(&self) -> Facts {
        let facts = Facts::default().text(gl::MODEL, self.model.as_deref());
        let facts = self.hints.iter().fold(facts, |facts, hint| facts.text(gl::HINT, &**hint));
        facts.number(gl::MEMORY, self.memory.map(|bytes| bytes as f64))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Hardware {
    pub cores: Option<u64>,
    pub memory: Option<u64>,
    pub disk: Option<u64>,
    pub cpu: Devices,
    /// Some of the CPU's features, by any of their names.
    pub features: Vec<String>,
    pub gpus: Vec<Devices>,
    pub adapters: Vec<Devices>,
    /// The switch of its fast network.
    pub switch: Option<String>,
    pub tags: Vec<String>,
    /// Values of the site's own properties.
    pub properties: Vec<(&'static str, String)>,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub names: Vec<String>,
    pub line: u32,
    pub hardware: Hardware,
}

impl Node {
    pub fn new(name: &str, line: u32, hardware: Hardware) -> Self {
        Self { names: vec![name.into()], line, hardware }
    }
}

/// The microarchitecture of an x86 CPU, by the family and model numbers that it reports.
pub fn x86_name(family: &str, model: &str) -> Option<&'static str> {
    Some(match (family.parse::<u32>().ok()?, model.parse::<u32>().ok()?) {
        (6, 45) => "sandybridge",
        (6, 62) => "ivybridge",
        (6, 63) => "haswell",
        (6, 79) => "broadwell",
        // Cascade Lake has the same numbers, and runs its code.
        (6, 85) => "skylake_avx512",
        (6, 106 | 108) => "icelake",
        (6, 143) => "sapphirerapids",
        (23, 1) => "zen",
        (23, 49) => "zen2",
        (25, 1) => "zen3",
        (25, 17) => "zen4",
        _ => return None,
    })
}

fn machine(
    hosts: &str,
    hardware: &Hardware,
    tags: &Tags,
    lexicon: &dyn Lexicon,
    out: &Description,
) -> Machine {
    let amount = |amount: Option<u64>| amount.map(|amount| amount as f64);
    let facts = Facts::default()
        .number(gl::CORES, amount(hardware.cores))
        .number(gl::MEMORY, amount(hardware.memory.filter(|bytes| *bytes > 0)))
        .number(gl::DISK, amount(hardware.disk.filter(|bytes| *bytes > 0)));
    let own = hardware.properties.iter();
    let facts =
        own.fold(facts, |facts, (name, value)| facts.text(site_term(&out.site, name), &**value));
    let typed = |facts: Facts, tags: &[&str]| {
        tags.iter().fold(facts, |facts, tag| facts.class(site_term(&out.site, tag)))
    };
    let placed = tags.place(hardware, lexicon);
    let mut machine = Machine::new(hosts, typed(facts, &placed.machine));
    let mut on_switch = hardware.switch.as_deref();
    for (kind, devices, tags) in &placed.parts {
        let mut facts = typed(devices.facts(), tags);
        if *kind == PartKind::Cpu {
            let known = hardware.features.iter().filter_map(|name| lexicon.feature(name));
            facts = known.fold(facts, |facts, feature| facts.term(gl::FEATURE, feature));
        } else if *kind == PartKind::Network {
            let fabric =
                on_switch.take().map_or(gl::SITE_FABRIC, |switch| switch_term(out, switch));
            facts = facts.term(gl::FABRIC, fabric);
        }
        if facts != Facts::default() || *kind == PartKind::Gpu {
            machine.add(*kind, facts, devices.count.max(1));
        }
    }
    if let Some(switch) = on_switch {
        machine.add(
            PartKind::Network,
            Facts::default().term(gl::FABRIC, switch_term(out, switch)),
            1,
        );
    }
    machine
}

/// Switches, machines and tags may have the same names.
pub fn switch_term(out: &Description, name: &str) -> gridlore_model::Term {
    site_term(&out.site, &format!("switch.{name}"))
}

pub fn write(
    nodes: Vec<Node>,
    lexicon: &dyn Lexicon,
    out: &mut Description,
) -> Result<(), Problem> {
    let (mut groups, mut places) = (Vec::<Node>::new(), HashMap::new());
    let mut seen = std::collections::HashSet::new();
    for mut node in nodes {
        out.line = node.line;
        for name in &node.names {
            if name.is_empty()
                || name.contains(['[', ']', ','])
                || name.contains(char::is_whitespace)
            {
                return Err(out.problem(format!("{name:?} cannot name a machine")));
            } else if !seen.insert(name.clone()) || seen.len() > hostlist::MAX_HOSTS {
                let cause = if seen.len() > hostlist::MAX_HOSTS {
                    "is past the limit of 1,000,000 machines"
                } else {
                    "is listed twice"
                };
                return Err(out.problem(format!("the machine `{name}` {cause}")));
            }
        }
        match *places.entry(node.hardware.clone()).or_insert(groups.len()) {
            place if place < groups.len() => groups[place].names.append(&mut node.names),
            _ => groups.push(node),
        }
    }
    let tags = Tags::new(groups.iter().map(|group| &group.hardware), &seen, lexicon);
    let mut writer = Writer::default();
    for Node { names, line, hardware } in &groups {
        out.line = *line;
        let hosts = hostlist::fold(names.iter().map(String::as_str)).join(",");
        writer.write(machine(&hosts, hardware, &tags, lexicon, out), out);
    }
    for (tag, wider) in tags.definitions() {
        out.add(
            out.own(tag),
            rdf::TYPE,
            oxigraph::model::NamedNode::new_unchecked("http://www.w3.org/2002/07/owl#Class"),
        );
        out.add(out.own(tag), oxigraph::model::vocab::rdfs::SUB_CLASS_OF, iri(&wider));
    }
    Ok(())
}

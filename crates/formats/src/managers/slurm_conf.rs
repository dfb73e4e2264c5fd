//! `slurm.conf` with `gres.conf` and `topology.conf`, by Slurm's own rules.

use super::{
    node::{Devices, Hardware, Node, switch_term},
    scontrol::{gpus, real_memory},
    slurm_files::MARK,
    whole,
};
use crate::{Description, Problem, description::iri};
use gridlore_model::{Term, hostlist, term::gl};
use oxigraph::model::vocab::rdf;
use regex::Regex;
use std::{
    collections::{BTreeMap, HashMap},
    sync::LazyLock,
};

/// A line and its continuations. Keys are in lower case.
#[derive(Clone, Default)]
struct Line {
    file: String,
    number: u32,
    first: String,
    fields: BTreeMap<String, String>,
}

impl Line {
    fn get(&self, key: &str) -> Option<&str> {
        self.fields.get(key).map(String::as_str)
    }

    fn list(&self, key: &str) -> impl Iterator<Item = &str> {
        self.get(key).unwrap_or_default().split(',').filter(|item| !item.is_empty())
    }

    fn count(&self, key: &str, out: &Description) -> Result<Option<u64>, Problem> {
        self.get(key).map(|text| whole(key, text, out)).transpose()
    }

    fn hosts(&self, key: &str, out: &Description) -> Result<Vec<String>, Problem> {
        let list = self.get(key).filter(|list| !list.is_empty());
        list.map_or(Ok(Vec::new()), |list| {
            hostlist::expand(list).map_err(|cause| out.problem(cause))
        })
    }

    /// Makes this the place that problems name.
    fn enter(&self, out: &mut Description) {
        out.file.clone_from(&self.file);
        out.line = self.number;
    }

    fn is_default(&self) -> bool {
        self.fields[&self.first].eq_ignore_ascii_case("default")
    }

    /// Lays this over the `DEFAULT` lines before it, which add up.
    fn over(&self, defaults: &mut Self) -> Option<Self> {
        let mut merged = Self { fields: defaults.fields.clone(), ..self.clone() };
        merged.fields.extend(self.fields.clone());
        if self.is_default() {
            *defaults = merged;
            return None;
        }
        Some(merged)
    }
}

fn lines(text: &str, file: &str) -> Vec<Line> {
    static FIELD: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"([A-Za-z]+) ?=(?:"([^"]*)"|(\S*))"#).expect("a valid pattern")
    });
    let (mut lines, mut file, mut number) = (Vec::new(), file, 0);
    let mut open: Option<(u32, String)> = None;
    for line in text.lines().chain([""]) {
        number += 1;
        if let Some((next, name)) =
            line.strip_prefix(MARK).and_then(|place| place.split_once(" of "))
        {
            (file, number) = (name, next.parse::<u32>().unwrap_or(1).saturating_sub(1));
        }
        let line = line.replace("\\#", "\0");
        let line = line.split('#').next().unwrap_or_default().replace('\0', "#");
        let (start, whole) = open.get_or_insert((number, String::new()));
        if let Some(unfinished) = line.trim_end().strip_suffix('\\') {
            *whole += unfinished;
            continue;
        }
        let (whole, mut parsed) = (
            (whole.clone() + &line).replace(" = ", "="),
            Line { file: file.into(), number: *start, ..Line::default() },
        );
        for field in FIELD.captures_iter(&whole) {
            let key = match &*field[1].to_ascii_lowercase() {
                "procs" => "cpus".to_owned(),
                "feature" => "features".into(),
                key => key.into(),
            };
            if parsed.first.is_empty() {
                parsed.first.clone_from(&key);
            }
            parsed.fields.insert(
                key,
                field.get(2).or(field.get(3)).map_or("", |value| value.as_str()).into(),
            );
        }
        lines.extend((!parsed.first.is_empty()).then_some(parsed));
        open = None;
    }
    lines
}

/// The CPUs that Slurm gives a node. A number that fits no level of its topology is replaced.
fn cpus(line: &Line, out: &mut Description) -> Result<u64, Problem> {
    let count = |key| Ok::<_, Problem>(line.count(key, out)?.map(|count| count.clamp(1, 1 << 15)));
    let [boards, cores, threads] =
        [count("boards")?, count("corespersocket")?, count("threadspercore")?]
            .map(|count| count.unwrap_or(1));
    let cpus = count("cpus")?;
    let fitting =
        cpus.filter(|cpus| cpus % (cores * threads) == 0).map(|cpus| cpus / (cores * threads));
    let sockets = count("socketsperboard")?
        .map(|each| each * boards)
        .or(count("sockets")?)
        .or(fitting)
        .unwrap_or(boards);
    let all = sockets * cores * threads;
    Ok(match cpus {
        Some(cpus) if [sockets, sockets * cores, all].contains(&cpus) => cpus,
        Some(cpus) => {
            out.warn(format!("CPUs={cpus} fits neither the sockets, the cores nor the threads, so Slurm takes {all}"));
            all
        }
        None => all,
    })
}

fn node(line: &Line, out: &mut Description) -> Result<Node, Problem> {
    let names = line.hosts("nodename", out)?;
    for key in ["NodeAddr", "NodeHostname"] {
        let given = line.hosts(&key.to_ascii_lowercase(), out)?.len();
        if given > 1 && given < names.len() {
            return Err(out.problem(format!(
                "{} nodes have only {given} of {key}, which Slurm refuses too",
                names.len()
            )));
        }
    }
    let hardware = Hardware {
        cores: Some(cpus(line, out)?),
        memory: real_memory(line.count("realmemory", out)?.unwrap_or(1), out),
        disk: line.count("tmpdisk", out)?.map(|mib| mib.saturating_mul(1 << 20)),
        gpus: gpus(line.get("gres").unwrap_or_default(), out)?,
        tags: line.list("features").map(Into::into).collect(),
        ..Hardware::default()
    };
    Ok(Node { names, line: line.number, hardware })
}

/// The nodes, one for each name.
#[derive(Default)]
struct Cluster {
    nodes: Vec<Node>,
    places: HashMap<String, usize>,
    sets: HashMap<String, Vec<usize>>,
}

impl Cluster {
    /// The nodes that a field names, itself or through sets, or with `ALL`.
    fn named(&self, line: &Line, key: &str, out: &mut Description) -> Result<Vec<usize>, Problem> {
        let mut found = Vec::new();
        for name in line.hosts(key, out)? {
            match (self.places.get(&name), self.sets.get(&name)) {
                (Some(place), _) => found.push(*place),
                (_, Some(set)) => found.extend(set),
                _ if name.eq_ignore_ascii_case("all") => found.extend(0..self.nodes.len()),
                _ if line.first == "partitionname" && out.warnings.len() < 100 => {
                    out.warn(format!("there is no node or set `{name}`"))
                }
                _ => {}
            }
        }
        found.sort_unstable();
        found.dedup();
        Ok(found)
    }

    /// `slurm.conf` says how many GPUs a node has. `gres.conf` gives the types that it leaves out.
    fn name_gpus(&mut self, lines: &[Line], out: &mut Description) -> Result<(), Problem> {
        let mut listed: BTreeMap<usize, Vec<Devices>> = BTreeMap::new();
        for line in lines
            .iter()
            .filter(|line| line.get("name").is_some_and(|name| name.eq_ignore_ascii_case("gpu")))
        {
            line.enter(out);
            let count =
                line.count("count", out)?.unwrap_or(line.hosts("file", out)?.len().max(1) as u64);
            let nodes = if line.get("nodename").is_some() {
                self.named(line, "nodename", out)?
            } else {
                (0..self.nodes.len()).collect()
            };
            nodes.into_iter().for_each(|node| {
                listed.entry(node).or_default().push(Devices::of(count, line.get("type")))
            });
        }
        for (node, listed) in listed {
            let total =
                |all: &[Devices]| all.iter().map(|devices| u64::from(devices.count)).sum::<u64>();
            let gpus = &mut self.nodes[node].hardware.gpus;
            if gpus.iter().all(|devices| devices.model.is_none()) && total(gpus) == total(&listed) {
                *gpus = listed;
            }
        }
        Ok(())
    }

    fn wire(&mut self, line: &Line, out: &mut Description) -> Result<(), Problem> {
        let name = &line.fields["switchname"];
        for node in self.named(line, "nodes", out)? {
            self.nodes[node].hardware.switch.get_or_insert_with(|| name.clone());
        }
        let switch = iri(&switch_term(out, name));
        out.add(switch.clone(), rdf::TYPE, iri(&Term::common("Switch")));
        for child in line.hosts("switches", out)? {
            let link = out.blank();
            out.add(switch.clone(), iri(&gl::LINK), link.clone());
            out.add(link, iri(&gl::TO), iri(&switch_term(out, &child)));
        }
        Ok(())
    }
}

pub fn read(text: &str, out: &mut Description) -> Result<Vec<Node>, Problem> {
    let (file, mut cluster, mut defaults) = (out.file.clone(), Cluster::default(), Line::default());
    let lines = lines(text, &file);
    let of = |first: &'static str| {
        lines.iter().filter(move |line| line.first == first && line.get("name").is_none())
    };
    for line in of("nodename")
        .filter(|line| line.get("autodetect").is_none())
        .filter_map(|line| line.over(&mut defaults))
    {
        line.enter(out);
        let Node { names, line, hardware } = node(&line, out)?;
        for name in names {
            if cluster.places.insert(name.clone(), cluster.nodes.len()).is_some() {
                return Err(out.problem(format!("the node `{name}` is defined twice")));
            } else if cluster.nodes.len() >= hostlist::MAX_HOSTS {
                return Err(out.problem("there are more than 1,000,000 nodes"));
            }
            cluster.nodes.push(Node::new(&name, line, hardware.clone()));
        }
    }
    if cluster.nodes.is_empty() {
        let cause = "it defines no node with `NodeName=`; load the cluster's slurm.conf, which brings the gres.conf and topology.conf beside it";
        return Err(Problem::new(file, 0, cause));
    }
    for line in of("nodeset") {
        line.enter(out);
        let has_feature = |node: &usize| {
            line.list("features")
                .any(|tag| cluster.nodes[*node].hardware.tags.iter().any(|own| own == tag))
        };
        let members = (0..cluster.nodes.len())
            .filter(has_feature)
            .chain(cluster.named(line, "nodes", out)?)
            .collect();
        cluster.sets.insert(line.fields["nodeset"].clone(), members);
    }
    defaults = Line::default();
    for line in of("partitionname").filter_map(|line| line.over(&mut defaults)) {
        line.enter(out);
        for node in cluster.named(&line, "nodes", out)? {
            cluster.nodes[node]
                .hardware
                .properties
                .push(("partition", line.fields["partitionname"].clone()));
        }
    }
    cluster.name_gpus(&lines, out)?;
    for line in of("switchname") {
        line.enter(out);
        cluster.wire(line, out)?;
    }
    out.file = file;
    Ok(cluster.nodes)
}

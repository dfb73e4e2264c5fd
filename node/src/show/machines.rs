//! Machines, with like ones folded into host ranges.

use super::table::Table;
use gridlore_model::{
    Part, PartKind, Shape,
    fit::Degree,
    hostlist,
    term::gl,
    text::{counted, some_of},
    units::{Quantity, format_duration, format_size},
};
use gridlore_service::api::Matches;
use std::collections::HashMap;

const MAX_HOSTS_WIDTH: usize = 44;

/// Host ranges, cut short if they are many.
pub fn hosts<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let mut folded = hostlist::fold(names).join(",");
    if let Some(cut) = folded
        .get(..folded.floor_char_boundary(MAX_HOSTS_WIDTH))
        .filter(|start| start.len() < folded.len())
        .and_then(|start| start.rfind(','))
    {
        folded.truncate(cut);
        folded += if folded.rfind('[') > folded.rfind(']') { ",…]" } else { ",…" };
    }
    folded
}

/// The microarchitecture where it is known, because a model's name is long and says less.
fn cpu(part: &Part) -> String {
    let known = part
        .thing
        .exact
        .iter()
        .find(|class| class.is_common() && class.as_str().starts_with(char::is_lowercase));
    known.map_or(part.label(), |class| class.as_str()).into()
}

fn gpu(part: &Part) -> String {
    let memory =
        part.thing.number(&gl::MEMORY).map(|bytes| format!(" ({})", format_size(bytes as u64)));
    format!("{}x {}{}", part.count, part.label(), memory.unwrap_or_default())
}

fn network(part: &Part) -> String {
    let rate =
        part.thing.number(&gl::BANDWIDTH).map(|rate| format!(" {}", Quantity::Rate.format(rate)));
    format!("{}{}", part.label(), rate.unwrap_or_default())
}

fn storage(part: &Part) -> String {
    let size =
        part.thing.number(&gl::SIZE).map(|bytes| format!(" ({})", format_size(bytes as u64)));
    format!("{}{}", part.label(), size.unwrap_or_default())
}

fn parts(shape: &Shape, kind: PartKind) -> String {
    let mut labels: Vec<String> =
        shape.parts_of(kind).map([cpu, gpu, network, storage, storage][kind as usize]).collect();
    if kind != PartKind::Gpu {
        labels.sort();
        labels.dedup();
    }
    labels.join(", ")
}

pub fn one_line(shape: &Shape) -> String {
    let amounts = [shape.cores.map(|cores| counted(cores, "core")), shape.memory.map(format_size)]
        .into_iter()
        .flatten();
    let all =
        amounts.chain(PartKind::ALL.map(|kind| parts(shape, kind))).filter(|text| !text.is_empty());
    format!(
        "{}: {}",
        hosts(shape.names.iter().map(|name| name.as_str())),
        all.collect::<Vec<_>>().join(", ")
    )
}

/// Groups items that have the same key, in the order in which each key first comes.
pub fn folded<'a, K: Clone + Eq + std::hash::Hash>(
    items: impl Iterator<Item = (K, &'a Shape)>,
) -> Vec<(K, Vec<&'a str>)> {
    let (mut groups, mut places) = (Vec::new(), HashMap::new());
    for (key, shape) in items {
        let place = *places.entry(key).or_insert_with_key(|key: &K| {
            groups.push((key.clone(), Vec::new()));
            groups.len() - 1
        });
        groups[place].1.extend(shape.names.iter().map(|name| name.as_str()));
    }
    groups
}

/// One row for the machines of a site that look alike in it.
pub fn table(matches: &Matches, with_sites: bool, most_rows: usize) -> String {
    let has_degrees = matches
        .about
        .iter()
        .any(|about| about.degree.is_some_and(|degree| degree != Degree::Exact));
    let rows = folded(matches.iter().map(|(about, shape)| {
        let cells = [
            if with_sites { about.site.to_string() } else { String::new() },
            shape.cores.map_or(String::new(), |cores| cores.to_string()),
            shape.memory.map_or(String::new(), format_size),
            parts(shape, PartKind::Cpu),
            parts(shape, PartKind::Gpu),
            parts(shape, PartKind::Network),
            shape
                .thing
                .number(&gl::CUDA)
                .map(|version| format!("{version:.1}"))
                .unwrap_or_default(),
            some_of(shape.parts_of(PartKind::Data).map(storage), 3),
            parts(shape, PartKind::Scratch),
            about.degree.filter(|_| has_degrees).map_or("", Degree::name).into(),
            about.free.map_or(String::new(), |free| match free.starts_in.is_zero() {
                true => "now".into(),
                false => format!("in {}", format_duration(free.starts_in)),
            }),
            about.free.map_or(String::new(), |free| {
                let gpus = (shape.gpus() > 0).then(|| format!(", {}", counted(free.gpus, "GPU")));
                counted(free.cores, "core") + &gpus.unwrap_or_default()
            }),
        ];
        // Machines with unrelated names get rows of their own, which keeps the ranges short.
        let family = shape
            .names
            .first()
            .and_then(|name| name.rsplit_once('-'))
            .filter(|(_, number)| number.parse::<u32>().is_ok());
        ((cells, family.map(|(family, _)| family)), shape)
    }));
    let mut table = Table::new(&[
        "SITE", "MACHINES", ">COUNT", ">CORES", ">MEMORY", "CPU", "GPUS", "NETWORK", "CUDA",
        "DATA", "SCRATCH", "MATCH", "START", "IDLE NOW",
    ]);
    for (([site, rest @ ..], _), names) in rows.iter().take(most_rows) {
        table.row(
            [site.clone(), hosts(names.iter().copied()), names.len().to_string()]
                .into_iter()
                .chain(rest.iter().cloned())
                .collect(),
        );
    }
    let hidden = rows.len().checked_sub(most_rows).filter(|hidden| *hidden > 0);
    table.render()
        + &hidden.map_or(String::new(), |hidden| {
            format!("… and {}, which --limit or --json shows\n", counted(hidden, "more row"))
        })
}

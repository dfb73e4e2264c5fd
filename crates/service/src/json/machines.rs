//! Machines, and the answers that list them.

use super::instant;
use crate::api::{Answer, GroupsAnswer, Match, Matches};
use gridlore_discovery::{Coverage, TraceStep};
use gridlore_model::{
    Part, PartKind, Shape, explain::Explanation, hostlist, shape::Author, term::gl,
};
use serde::{
    Serialize, Serializer,
    ser::{SerializeMap, SerializeSeq},
};
use serde_json::{Value, json};
use std::time::SystemTime;

/// Every machine of some shapes. These lists are long, so they are written without building a tree.
pub struct Machines<'a>(pub &'a Matches);

struct Machine<'a> {
    about: &'a Match,
    shape: &'a Shape,
    name: &'a str,
}

struct Parts<'a>(&'a Shape, PartKind);

#[derive(Serialize)]
struct PartView<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    model: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    size: Option<u64>,
    count: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    memory: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    capability: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    bandwidth: Option<u64>,
}

impl Serialize for Parts<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.parts_of(self.1).map(|part: &Part| {
            let number = |of: PartKind, property| {
                if of == self.1 { part.thing.number(property) } else { None }
            };
            PartView {
                model: (self.1 != PartKind::Data).then(|| part.label()),
                name: (self.1 == PartKind::Data).then(|| part.label()),
                size: self
                    .1
                    .is_storage()
                    .then(|| part.thing.number(&gl::SIZE))
                    .flatten()
                    .map(|bytes| bytes as u64),
                count: part.count,
                memory: number(PartKind::Gpu, &gl::MEMORY).map(|bytes| bytes as u64),
                capability: number(PartKind::Gpu, &gl::CAPABILITY),
                bandwidth: number(PartKind::Network, &gl::BANDWIDTH).map(|rate| rate as u64),
            }
        }))
    }
}

pub fn author(by: &Author) -> &str {
    by.as_ref().map_or("common ontology", |site| site.as_str())
}

impl Serialize for Machine<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (Self { about, shape, name }, mut map) = (self, serializer.serialize_map(None)?);
        map.serialize_entry("site", &about.site)?;
        map.serialize_entry("name", name)?;
        map.serialize_entry("cores", &shape.cores)?;
        map.serialize_entry("memory", &shape.memory)?;
        map.serialize_entry("gpus", &shape.gpus())?;
        map.serialize_entry("disk", &shape.disk)?;
        for kind in PartKind::ALL
            .into_iter()
            .filter(|kind| !kind.is_storage() || shape.parts_of(*kind).next().is_some())
        {
            map.serialize_entry(kind.word(), &Parts(shape, kind))?;
        }
        if let Some(version) = shape.thing.number(&gl::CUDA) {
            map.serialize_entry("cuda", &version)?;
        }
        if let Some(degree) = about.degree {
            map.serialize_entry("degree", degree.name())?;
        }
        if let Some(free) = about.free {
            map.serialize_entry("expected_start", &instant(SystemTime::now() + free.starts_in))?;
            map.serialize_entry("starts_in", &free.starts_in.as_secs_f64())?;
            map.serialize_entry("free_cores", &free.cores)?;
            map.serialize_entry("free_gpus", &free.gpus)?;
        }
        if !about.why.is_empty() {
            let steps = |chain: &gridlore_model::why::Chain| {
                chain
                    .steps
                    .iter()
                    .map(|step| json!({ "says": step.says, "by": author(&step.by) }))
                    .collect::<Value>()
            };
            map.serialize_entry(
                "why",
                &about
                    .why
                    .iter()
                    .map(|chain| json!({ "clause": chain.clause, "steps": steps(chain) }))
                    .collect::<Value>(),
            )?;
        }
        map.end()
    }
}

impl Serialize for Machines<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut list = serializer.serialize_seq(None)?;
        for (about, shape) in self.0.iter() {
            shape
                .names
                .iter()
                .try_for_each(|name| list.serialize_element(&Machine { about, shape, name }))?;
        }
        list.end()
    }
}

fn coverage<M: SerializeMap>(
    map: &mut M,
    coverage: &Coverage,
    peers_asked: usize,
) -> Result<(), M::Error> {
    map.serialize_entry("complete", &coverage.is_complete())?;
    map.serialize_entry("peers_asked", &peers_asked)?;
    map.serialize_entry("absent", &coverage.absent.len())?;
    map.serialize_entry("absent_sites", &coverage.absent)?;
    map.serialize_entry("gaps", &coverage.gaps)
}

fn extras<M: SerializeMap>(
    map: &mut M,
    explanation: &Option<Explanation>,
    trace: &Option<Vec<TraceStep>>,
) -> Result<(), M::Error> {
    if let Some(explanation) = explanation {
        let miss = |miss: &gridlore_model::explain::NearMiss| json!({ "site": miss.site, "hosts": hostlist::fold(miss.names.iter().map(|name| name.as_str())).join(","), "machines": miss.names.len(), "shortfalls": miss.shortfalls });
        let Explanation { machines, clauses, clash, nearest } = explanation;
        let nearest: Value = nearest.iter().map(miss).collect();
        map.serialize_entry("explanation", &json!({ "summary": explanation.summary(), "described": machines, "clauses": clauses, "clash": clash, "nearest": nearest }))?;
    }
    if let Some(steps) = trace {
        let step = |step: &TraceStep| json!({ "seconds": step.at.as_secs_f64(), "peer": step.peer, "event": step.event });
        map.serialize_entry("trace", &steps.iter().map(step).collect::<Value>())?;
    }
    Ok(())
}

pub struct Found<'a>(pub &'a Answer);

impl Serialize for Found<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (answer, mut map) = (self.0, serializer.serialize_map(None)?);
        coverage(&mut map, &answer.coverage, answer.peers_asked)?;
        map.serialize_entry("total", &answer.total)?;
        map.serialize_entry("machines", &Machines(&answer.matches))?;
        let unknown = answer.unknown.iter().map(|unknown| {
            let examples: Value = unknown
                .examples
                .iter()
                .map(|(site, name)| json!({ "site": site, "name": name }))
                .collect();
            json!({ "clause": unknown.clause, "total": unknown.machines, "examples": examples })
        });
        map.serialize_entry("unknown", &unknown.collect::<Value>())?;
        if answer.unusable > 0 {
            map.serialize_entry("unusable", &answer.unusable)?;
        }
        extras(&mut map, &answer.explanation, &answer.trace)?;
        map.end()
    }
}

pub struct Groups<'a>(pub &'a GroupsAnswer);

impl Serialize for Groups<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (answer, mut map) = (self.0, serializer.serialize_map(None)?);
        coverage(&mut map, &answer.coverage, answer.peers_asked)?;
        map.serialize_entry("found", &!answer.groups.is_empty())?;
        map.serialize_entry(
            "groups",
            &answer
                .groups
                .iter()
                .map(|(name, matches)| (name, Machines(matches)))
                .collect::<std::collections::BTreeMap<_, _>>(),
        )?;
        map.serialize_entry("reason", &answer.reason)?;
        extras(&mut map, &answer.explanation, &answer.trace)?;
        map.end()
    }
}

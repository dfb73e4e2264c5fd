//! Answers as JSON, for every interface. Sizes are bytes, rates bit/s, and instants RFC 3339.

use crate::api::{
    Accounts, Answer, Checkpoint, GroupsAnswer, Info, JobStatus, Match, Matches, SiteState, Sites,
};
use gridlore_discovery::{Coverage, TraceStep};
use gridlore_model::{
    Part, PartKind, Shape, SiteName,
    explain::Explanation,
    hostlist,
    job::Usage,
    money::{Credits, PriceList, Rates},
    shape::Author,
    term::gl,
};
use gridlore_scheduler::{Appraisal, Load, Placement, ledger::Account};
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

pub fn instant(time: SystemTime) -> String {
    jiff::Timestamp::try_from(time).map_or(String::new(), |time| format!("{time:.3}"))
}

fn usage((rank, usage): &(u32, Usage)) -> Value {
    json!({
        "rank": rank,
        "cores": (f64::from(usage.cores) * 100.0).round() / 100.0,
        "cpu_seconds": usage.cpu_time.as_secs_f64(),
        "memory": usage.memory,
        "peak_memory": usage.peak_memory,
        "gpus": usage.gpus,
    })
}

pub fn job(status: &JobStatus) -> Value {
    let placement = status.ranks.first().map(|(_, placement)| placement);
    let rank = |(site, placement): &(SiteName, Placement)| {
        json!({
            "site": site,
            "machine": placement.machine,
            "group": Some(&placement.group).filter(|group| !group.is_empty()),
            "cores": placement.cores,
            "memory": placement.memory,
            "gpus": placement.gpus.count_ones(),
        })
    };
    json!({
        "id": status.id,
        "state": status.state(),
        "site": status.sites.first(),
        "machine": placement.map(|placement| &placement.machine),
        "exit_code": status.ending().and_then(|ending| ending.exit_code()),
        "reason": status.reason,
        "expected_start": status.expected_start.map(instant),
        "cost": status.cost.number(),
        "rate": status.rate.map(Credits::number),
        "budget": status.budget.map(Credits::number),
        "deadline": status.deadline.map(instant),
        "late": status.is_late(),
        "user": status.user.to_string(),
        "command": status.command,
        "where": status.condition,
        "cores": placement.map(|placement| placement.cores).or(status.resources.cores),
        "memory": placement.and_then(|placement| placement.memory).or(status.resources.memory),
        "gpus": status.resources.gpus,
        "machines": status.machines,
        "sites": status.sites,
        "ranks": status.ranks.iter().map(rank).collect::<Value>(),
        "tasks": status.tasks,
        "failed_tasks": status.tasks.map(|_| &status.failures),
        "batch": status.batch,
        "retries": status.retries[1],
        "retries_used": status.retries[0],
        "evictions": status.preemptions,
        "checkpoint": status.checkpoint.as_ref().map(|Checkpoint { folder, saved, trouble }| json!({
            "folder": folder,
            "saved": saved.map(|(at, _)| instant(at)),
            "bytes": saved.map(|(_, bytes)| bytes),
            "trouble": trouble,
        })),
        "usage": status.usage.iter().map(usage).collect::<Value>(),
        "time_limit": status.limit.as_secs_f64(),
        "submitted": instant(status.submitted),
        "started": status.started.map(instant),
        "ended": status.ended.as_ref().map(|(at, _)| instant(*at)),
    })
}

/// As they are now.
fn prices(list: &PriceList, level: f64) -> Value {
    let of = |rates: &Rates, unset: Option<f64>| {
        let [core, memory, gpu] = [rates.core, rates.memory, rates.gpu]
            .map(|rate| rate.map(|rate| rate.scaled(level).number()).or(unset));
        json!({ "core": core, "memory": memory, "gpu": gpu })
    };
    let class = |(condition, _, rates): &(String, _, Rates)| {
        let mut class = of(rates, None);
        class["where"] = json!(condition);
        class
    };
    let mut all = of(&list.usual, Some(0.0));
    (all["dynamic"], all["level"], all["classes"]) =
        (list.range.is_some().into(), level.into(), list.classes.iter().map(class).collect());
    all
}

pub fn offer(offer: &Appraisal, limit: std::time::Duration) -> Value {
    json!({
        "site": offer.site,
        "chosen": offer.is_chosen(),
        "verdict": offer.verdict,
        "rate": offer.bid.as_ref().map(|bid| bid.rate.number()),
        "most_cost": offer.bid.as_ref().map(|bid| bid.rate.over(limit).number()),
        "starts_in": offer.bid.as_ref().and_then(|bid| bid.starts_in).map(|wait| wait.as_secs_f64()),
        "transfer_time": offer.transfer.as_secs_f64(),
        "reliability": offer.reliability,
        "utility": offer.utility,
    })
}

pub fn ledger(all: &Accounts) -> Value {
    let account = |account: &Account| {
        json!({
            "receipts": account.receipts,
            "core_seconds": account.core_time.as_secs_f64(),
            "gpu_seconds": account.gpu_time.as_secs_f64(),
            "credits": account.credits.number(),
            "disputed": account.disputed,
            "disputed_credits": account.disputed_credits.number(),
        })
    };
    let sites = all.balances().into_iter().filter(|_| all.is_whole).map(|(site, balance)| {
        let (earned, spent) = (balance.earned.credits, balance.spent.credits);
        json!({
            "site": site,
            "balance": (earned - spent).number() - (spent - earned).number(),
            "earned": account(&balance.earned),
            "spent": account(&balance.spent),
            "unconfirmed": balance.unconfirmed.number(),
            "limit": all.limits.of(&site).map(Credits::number),
        })
    });
    let users = all.accounts.iter().map(|(parties, own)| {
        let mut row = account(own);
        [row["user"], row["home"], row["provider"]] =
            [parties.user.to_string(), parties.home.to_string(), parties.provider.to_string()]
                .map(Into::into);
        row
    });
    json!({ "site": all.site, "sites": sites.collect::<Value>(), "users": users.collect::<Value>() })
}

pub fn sites(Sites { coverage, sites }: &Sites) -> Value {
    let site = |site: &SiteState| {
        let figure = |of: fn(&Load) -> u64| site.load.as_ref().map(of);
        json!({
            "name": site.name,
            "state": site.state(),
            "described": site.offer.map(|(machines, _)| machines),
            "takes_your_jobs": site.offer.map(|(_, admits)| admits),
            "policy": site.load.as_ref().map(|load| load.policy_name()),
            "machines": figure(|load| load.machines[1]),
            "machines_used": figure(|load| load.machines[0]),
            "cores": figure(|load| load.cores[1]),
            "cores_used": figure(|load| load.cores[0]),
            "gpus": figure(|load| load.gpus[1]),
            "gpus_used": figure(|load| load.gpus[0]),
            "running": figure(|load| load.running),
            "queued": figure(|load| load.queued),
            "prices": site.load.as_ref().map(|load| prices(&site.prices, load.price_level)),
            "paused": site.load.as_ref().map(|load| &load.pause),
        })
    };
    json!({ "complete": coverage.is_complete(), "gaps": coverage.gaps, "sites": sites.iter().map(site).collect::<Value>() })
}

pub fn info(info: &Info) -> Value {
    json!({
        "name": info.name,
        "peers": info.members.len() - 1,
        "connected": info.connected,
        "stored_bytes": info.stored_bytes,
        "sent_bytes": info.sent_bytes,
        "federation": info.federation,
        "members": info.members,
        "ldap": info.ldap,
        "admins": info.admins,
        "revoked": info.revoked,
        "addresses": info.addresses,
        "http": info.http,
        "machines": info.machines,
        "sources": info.sources.iter().map(|(name, _)| name).collect::<Vec<_>>(),
        "published": info.published,
        "guests": info.guests,
        "banned": info.banned,
        "drained": info.drained,
        "paused": info.pause,
        "outside_use": info.outside,
        "client": info.is_client,
        "confined": info.confinement.is_ok(),
        "running_jobs": info.running_jobs,
        "users": info.users.iter().map(ToString::to_string).collect::<Value>(),
    })
}

pub fn task(task: &crate::api::TaskStatus) -> Value {
    json!({
        "name": task.name,
        "state": task.state,
        "reason": task.reason,
        "job": task.job.as_ref().map(ToString::to_string),
        "jobs": task.jobs,
        "site": task.site,
        "started": task.times[0].map(instant),
        "ended": task.times[1].map(instant),
    })
}

pub fn workflow(status: &crate::api::WorkflowStatus) -> Value {
    json!({
        "id": status.id,
        "name": status.name,
        "user": status.user.to_string(),
        "state": status.state,
        "reason": status.reason,
        "counts": status.counts,
        "submitted": instant(status.submitted),
        "expected_end": status.expected_end.map(instant),
        "ended": status.ended.map(instant),
        "cost": status.cost.number(),
        "plans": status.plans,
        "tasks": status.tasks.iter().map(task).collect::<Value>(),
    })
}

pub fn token(token: &crate::api::Token) -> Value {
    json!({
        "id": token.id,
        "name": token.name,
        "user": token.user.to_string(),
        "read_only": token.is_read_only,
        "created": instant(token.created),
        "expires": token.expires.map(instant),
    })
}

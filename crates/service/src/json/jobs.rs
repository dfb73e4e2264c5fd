//! Jobs, offers and workflows.

use super::instant;
use crate::api::{Checkpoint, JobStatus};
use gridlore_model::{SiteName, job::Usage, money::Credits};
use gridlore_scheduler::{Appraisal, Placement};
use serde_json::{Value, json};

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

//! Jobs.

use super::table::{self, Table};
use gridlore_model::{
    job::Resources,
    text::counted,
    units::{format_duration, format_size},
};
use gridlore_service::{api::JobStatus, json::instant};
use std::time::{Duration, SystemTime};

const MAX_COMMAND_CHARS: usize = 48;

/// What a job is given, as far as that is known before it has a machine.
pub fn limits(Resources { cores, memory, gpus }: Resources, limit: Duration) -> String {
    let mut parts = Vec::from_iter((gpus > 0).then(|| counted(gpus, "GPU")));
    parts.extend(cores.or((gpus == 0).then_some(1)).map(|cores| counted(cores, "core")));
    parts.extend(memory.map(format_size));
    let shared: Vec<&str> =
        [(cores.is_none() && gpus > 0).then_some("cores"), memory.is_none().then_some("memory")]
            .into_iter()
            .flatten()
            .collect();
    parts.extend(
        (!shared.is_empty())
            .then(|| format!("a matching share of the machine's {}", shared.join(" and "))),
    );
    format!("{}, for up to {}", parts.join(", "), format_duration(limit))
}

fn command(status: &JobStatus) -> String {
    shlex::try_join(status.command.iter().map(String::as_str)).unwrap_or_default()
}

fn between(earlier: SystemTime, later: SystemTime) -> String {
    format_duration(later.duration_since(earlier).unwrap_or_default())
}

fn run_time(status: &JobStatus) -> String {
    status.started.map_or(String::new(), |started| {
        between(started, status.ended.as_ref().map_or(SystemTime::now(), |(at, _)| *at))
    })
}

pub fn waiting(status: &JobStatus) -> String {
    let start = status
        .expected_start
        .map(|start| format!("; it should start within {}", between(SystemTime::now(), start)));
    status.reason.clone().unwrap_or_default() + &start.unwrap_or_default()
}

pub fn one_line(status: &JobStatus) -> String {
    let site = status.site.as_ref().map(|site| format!(" at {site}")).unwrap_or_default();
    let reason = status
        .reason
        .as_ref()
        .filter(|_| status.state() != "cancelled")
        .map(|reason| format!(": {reason}"));
    format!("job {} {}{site}{}", status.id, status.state(), reason.unwrap_or_default())
}

pub fn table(jobs: &[JobStatus]) -> String {
    let mut table =
        Table::new(&["ID", "USER", "STATE", "SITE", "MACHINE", ">TIME", ">EXIT", "COMMAND"]);
    for job in jobs {
        let mut command = command(job);
        if let Some((cut, _)) = command.char_indices().nth(MAX_COMMAND_CHARS) {
            command.replace_range(cut.., "…");
        }
        table.row(vec![
            job.id.to_string(),
            job.user.account.to_string(),
            job.state().into(),
            job.site.as_ref().map_or(String::new(), ToString::to_string),
            job.placement.as_ref().map_or(String::new(), |placement| placement.machine.to_string()),
            run_time(job),
            job.ending()
                .and_then(|ending| ending.exit_code())
                .map_or(String::new(), |code| code.to_string()),
            command,
        ]);
    }
    if jobs.is_empty() { "No job has been submitted here.".into() } else { table.render() }
}

pub fn details(status: &JobStatus) -> String {
    let given = status.placement.as_ref().map(|placement| Resources {
        cores: Some(placement.cores),
        memory: placement.memory,
        gpus: placement.gpus.count_ones(),
    });
    let place = status
        .site
        .as_ref()
        .zip(status.placement.as_ref())
        .map(|(site, placement)| format!("{} at {site}", placement.machine));
    table::pairs(&[
        ("job", status.id.to_string()),
        ("state", status.state().into()),
        ("reason", waiting(status)),
        ("user", status.user.to_string()),
        ("command", command(status)),
        ("where", status.condition.clone()),
        ("limits", limits(given.unwrap_or(status.resources), status.limit)),
        ("machine", place.unwrap_or_default()),
        ("submitted", instant(status.submitted)),
        ("started", status.started.map(instant).unwrap_or_default()),
        ("ran for", run_time(status)),
    ])
}

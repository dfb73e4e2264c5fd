//! Jobs.

use super::{
    machines::hosts,
    table::{self, Table},
};
use gridlore_model::{
    job::{GpuUse, Resources, Usage},
    money::Credits,
    text::{counted, some_of},
    units::{format_duration, format_size},
};
use gridlore_service::{
    api::{Checkpoint, JobStatus, Tasks},
    json::instant,
};
use std::time::{Duration, SystemTime};

const MAX_COMMAND_CHARS: usize = 48;

/// What a job is given, as far as that is known before it has a machine.
pub fn limits(
    machines: u32,
    Resources { cores, memory, gpus, disk, exclusive }: Resources,
    limit: Duration,
) -> String {
    let mut parts = Vec::from_iter((gpus > 0).then(|| counted(gpus, "GPU")));
    parts.extend(
        cores
            .or((gpus == 0).then_some(1))
            .map(|cores| if exclusive { "all the cores".into() } else { counted(cores, "core") }),
    );
    parts.extend(memory.map(format_size));
    parts.extend((disk > 0).then(|| format!("{} of disk", format_size(disk))));
    let shared: Vec<&str> =
        [(cores.is_none() && gpus > 0).then_some("cores"), memory.is_none().then_some("memory")]
            .into_iter()
            .flatten()
            .collect();
    parts.extend(
        (!shared.is_empty())
            .then(|| format!("a matching share of the machine's {}", shared.join(" and "))),
    );
    let each =
        if machines > 1 { format!(" on each of {machines} machines") } else { String::new() };
    format!("{}{each}, for up to {}", parts.join(", "), format_duration(limit))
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
    let site = if status.sites.is_empty() {
        String::new()
    } else {
        format!(" at {}", some_of(&status.sites, 5))
    };
    let reason = status
        .reason
        .as_ref()
        .filter(|_| status.state() != "cancelled")
        .map(|reason| format!(": {reason}"));
    format!("job {} {}{site}{}", status.id, status.state(), reason.unwrap_or_default())
}

pub fn table(jobs: &[JobStatus]) -> String {
    let mut table = Table::new(&[
        "ID", "USER", "STATE", ">DONE", "SITE", "MACHINE", ">TIME", ">EXIT", ">COST", "COMMAND",
        "REASON",
    ]);
    for job in jobs {
        let mut command = command(job);
        if let Some((cut, _)) = command.char_indices().nth(MAX_COMMAND_CHARS) {
            command.replace_range(cut.., "…");
        }
        table.row(vec![
            job.id.to_string(),
            job.user.account.to_string(),
            job.state().into(),
            job.tasks.map_or(String::new(), |tasks| {
                format!("{}/{}", tasks.total - tasks.queued - tasks.running, tasks.total)
            }),
            some_of(&job.sites, 2),
            hosts(job.ranks.iter().map(|(_, placement)| placement.machine.as_str())),
            run_time(job),
            job.ending()
                .and_then(|ending| ending.exit_code())
                .map_or(String::new(), |code| code.to_string()),
            if job.cost == Credits::ZERO { String::new() } else { job.cost.to_string() },
            command,
            if job.ended.is_none() { waiting(job) } else { String::new() },
        ]);
    }
    if jobs.is_empty() { "No job has been submitted here.".into() } else { table.render() }
}

/// Nothing for a job that is free.
fn cost(JobStatus { cost, rate, budget, .. }: &JobStatus) -> String {
    let terms = [
        rate.filter(|rate| *rate > Credits::ZERO).map(|rate| format!(", at {rate} an hour")),
        budget.map(|budget| format!(", of a budget of {budget}")),
    ];
    let terms: String = terms.into_iter().flatten().collect();
    if terms.is_empty() && *cost == Credits::ZERO {
        String::new()
    } else {
        format!("{cost} credits{terms}")
    }
}

fn checkpoint(Checkpoint { folder, saved, trouble }: &Checkpoint) -> String {
    let saved = saved.map_or("none saved yet".into(), |(at, bytes)| {
        format!("{} saved {} ago", format_size(bytes), between(at, SystemTime::now()))
    });
    format!(
        "{folder}, {saved}{}",
        trouble.as_ref().map(|trouble| format!("; {trouble}")).unwrap_or_default()
    )
}

/// Of all its ranks together.
fn usage(status: &JobStatus) -> String {
    let all = || status.usage.iter().map(|(_, usage)| usage);
    let size = |of: fn(&Usage) -> u64| format_size(all().map(of).fold(0, u64::saturating_add));
    let gpu = |GpuUse { percent, memory }: &GpuUse| {
        let known = [
            percent.map(|percent| format!(" at {percent}%")),
            memory.map(|bytes| format!(" with {}", format_size(bytes))),
        ];
        known.into_iter().flatten().fold("a GPU".to_owned(), |text, more| text + &more)
    };
    let cores = format!("{:.1} cores", all().map(|usage| usage.cores).sum::<f32>());
    let memory = format!(
        "{} of memory ({} at most)",
        size(|usage| usage.memory),
        size(|usage| usage.peak_memory)
    );
    let ranks = (status.usage.len() < status.ranks.len())
        .then(|| format!("in {} of its ranks", status.usage.len()));
    let parts = [cores, memory]
        .into_iter()
        .chain(all().flat_map(|usage| &usage.gpus).take(8).map(gpu))
        .chain(ranks);
    parts.filter(|_| !status.usage.is_empty()).collect::<Vec<_>>().join(", ")
}

pub fn details(status: &JobStatus) -> String {
    let given = status.ranks.iter().map(|(_, placement)| Resources {
        cores: Some(placement.cores),
        memory: placement.memory,
        gpus: placement.gpus.count_ones(),
        disk: status.resources.disk,
        exclusive: false,
    });
    let given = given.clone().next().filter(|first| given.clone().all(|each| each == *first));
    let alike = status.ranks.chunk_by(|a, b| (&a.0, &a.1.group) == (&b.0, &b.1.group));
    let places: Vec<String> = alike
        .map(|ranks| {
            let (site, first) = &ranks[0];
            let group = if first.group.is_empty() {
                String::new()
            } else {
                format!(" for {}", first.group)
            };
            format!(
                "{} at {site}{group}",
                hosts(ranks.iter().map(|(_, placement)| placement.machine.as_str()))
            )
        })
        .collect();
    let tasks =
        status.tasks.map(|Tasks { total, queued, running, succeeded, failed, lost, cancelled }| {
            let counts = [
                (queued, "queued"),
                (running, "running"),
                (succeeded, "succeeded"),
                (failed, "failed"),
                (lost, "lost"),
                (cancelled, "cancelled"),
            ];
            let counts = counts
                .into_iter()
                .filter(|(count, _)| *count > 0)
                .map(|(count, state)| format!("{count} {state}"));
            format!("{total}: {}", some_of(counts, 6))
        });
    let retries = match (status.retries, status.tasks) {
        ([_, 0], _) => String::new(),
        ([used, most], Some(_)) => format!("{used} used, of {most} for each task"),
        ([used, most], None) => format!("{used} used, of {most}"),
    };
    table::pairs(&[
        ("job", status.id.to_string()),
        ("state", status.state().into()),
        ("reason", waiting(status)),
        ("user", status.user.to_string()),
        ("command", command(status)),
        ("where", status.condition.clone()),
        ("tasks", tasks.unwrap_or_default()),
        (
            "unsuccessful",
            some_of(
                status.failures.iter().map(|(first, last)| {
                    if first == last { first.to_string() } else { format!("{first}-{last}") }
                }),
                50,
            ),
        ),
        ("limits", limits(status.machines, given.unwrap_or(status.resources), status.limit)),
        ("retries", retries),
        ("cost", cost(status)),
        (
            "deadline",
            status
                .deadline
                .map(|at| {
                    instant(at) + if status.is_late() == Some(true) { ", missed" } else { "" }
                })
                .unwrap_or_default(),
        ),
        (
            "evictions",
            Some(status.preemptions)
                .filter(|count| *count > 0)
                .map(|count| count.to_string())
                .unwrap_or_default(),
        ),
        ("checkpoint", status.checkpoint.as_ref().map(checkpoint).unwrap_or_default()),
        ("using", usage(status)),
        (if status.machines > 1 { "machines" } else { "machine" }, places.join("; ")),
        ("sites", if places.is_empty() { some_of(&status.sites, 8) } else { String::new() }),
        ("submitted", instant(status.submitted)),
        ("started", status.started.map(instant).unwrap_or_default()),
        (
            "ran for",
            run_time(status)
                + &if status.batch > 1 {
                    format!(", with the rest of its batch of {}", status.batch)
                } else {
                    String::new()
                },
        ),
    ])
}

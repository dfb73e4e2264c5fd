//! Workflows and their tasks.

use crate::show::table::{Table, pairs};
use gridlore_model::{text::counted, units::format_duration};
use gridlore_service::{
    api::{TaskStatus, WorkflowStatus},
    json::instant,
};
use std::time::SystemTime;

/// `status` lists so many tasks, those that need attention first.
const LISTED: usize = 40;

const STATES: [&str; 7] =
    ["failed", "cancelled", "running", "queued", "skipped", "waiting", "succeeded"];

pub fn counts(status: &WorkflowStatus) -> String {
    let each = STATES
        .iter()
        .rev()
        .filter_map(|state| Some(format!("{} {state}", status.counts.get(*state)?)));
    each.collect::<Vec<_>>().join(", ")
}

fn took([start, end]: [Option<SystemTime>; 2]) -> String {
    start
        .and_then(|start| end.unwrap_or(SystemTime::now()).duration_since(start).ok())
        .map(format_duration)
        .unwrap_or_default()
}

pub fn one_line(status: &WorkflowStatus) -> String {
    let reason = status.reason.as_ref().map(|reason| format!("; {reason}"));
    format!(
        "workflow {} {}: {}{}",
        status.id,
        status.state,
        counts(status),
        reason.unwrap_or_default()
    )
}

pub fn details(status: &WorkflowStatus) -> String {
    let (mut table, mut tasks) = (
        Table::new(&["TASK", "STATE", "SITE", "JOB", ">TIME", "NOTE"]),
        Vec::from_iter(&status.tasks),
    );
    tasks.sort_by_key(|task| STATES.iter().position(|state| *state == task.state));
    for TaskStatus { name, state, reason, job, site, times, .. } in tasks.iter().take(LISTED) {
        let [site, job] =
            [site.as_ref().map(ToString::to_string), job.as_ref().map(ToString::to_string)]
                .map(Option::unwrap_or_default);
        table.row(vec![
            name.clone(),
            state.clone(),
            site,
            job,
            took(*times),
            reason.clone().unwrap_or_default(),
        ]);
    }
    let facts = [
        ("name", status.name.clone()),
        ("started", instant(status.submitted)),
        ("time", took([Some(status.submitted), status.ended])),
        ("expected end", status.expected_end.map(instant).unwrap_or_default()),
        (
            "cost",
            if status.cost.0 > 0 { format!("{} credits", status.cost) } else { String::new() },
        ),
    ];
    let rest = (tasks.len() > LISTED)
        .then(|| format!("and {}, which --json lists", counted(tasks.len() - LISTED, "more task")));
    format!("{}\n{}{}{}", one_line(status), pairs(&facts), table.render(), rest.unwrap_or_default())
}

//! `find`.

use crate::{
    arguments,
    console::{Console, Exit},
    show::{explanation, machines, table::Table},
};
use gridlore_discovery::TraceStep;
use gridlore_model::text::counted;
use gridlore_service::{
    Client, Error, Folder, Result,
    api::{Answer, Find, FindFree, FindGroups, GroupsAnswer},
    json,
};
use std::collections::BTreeSet;

/// Without `--limit`, a table for people stops after this many rows.
const ROWS: usize = 100;

pub fn run(console: &Console, folder: &Folder, options: arguments::Find) -> Result<Exit> {
    let arguments::Find { condition, request, limit, why, trace, timeout, free, needs } = options;
    if !free && needs != arguments::Needs::default() {
        return Err(Error::bad_input(
            "--cores, --memory, --gpus, --disk and --time go with --free; without it, write a condition such as 'gpus >= 4'",
        ));
    }
    let mut client = Client::new(folder);
    let Some(path) = request else {
        let (condition, (resources, time)) = (condition.join(" "), needs.resolved());
        let answer = match free {
            true => client.call(FindFree { condition, limit, resources, time })?,
            false => client.call(Find { condition, limit, why, trace })?,
        };
        console.result(
            || json::Found(&answer),
            || found(&answer, if limit.is_some() { usize::MAX } else { ROWS }),
        );
        return Ok(console.coverage(&answer.coverage));
    };
    let request = super::one_file(&path, "a request")?;
    let answer = client.call(FindGroups { request, within: timeout, trace })?;
    console.result(|| json::Groups(&answer), || groups(&answer));
    Ok(console.coverage(&answer.coverage))
}

pub fn found(answer: &Answer, rows: usize) -> String {
    let mut text = steps(&answer.trace)
        + &machines::table(&answer.matches, true, rows)
        + &explanation::chains(&answer.matches, rows);
    let listed: u64 = answer.matches.iter().map(|(_, shape)| shape.names.len() as u64).sum();
    let sites = answer.matches.iter().map(|(about, _)| &about.site).collect::<BTreeSet<_>>().len();
    text += &match &answer.explanation {
        Some(why_not) => explanation::why_not(why_not),
        None if answer.total == 0 && answer.unusable > 0 => String::new(),
        None if answer.total == 0 => "No machine matches, of those that could be reached.\n".into(),
        None if listed < answer.total => {
            format!("The best {listed} of {}\n", counted(answer.total, "machine"))
        }
        None => format!("{} at {}\n", counted(answer.total, "machine"), counted(sites, "site")),
    };
    if answer.unusable > 0 {
        let machines = counted(answer.unusable, "matching machine");
        text += &format!(
            "Left out: {machines} that cannot run your jobs now. `gridlore sites` shows who takes them, and what is in use.\n"
        );
    }
    text + &answer.unknown.iter().map(explanation::unknown).collect::<String>()
}

fn groups(answer: &GroupsAnswer) -> String {
    let found = answer
        .groups
        .iter()
        .map(|(name, matches)| format!("{name}:\n{}", machines::table(matches, true, usize::MAX)));
    let why_not = answer
        .reason
        .iter()
        .map(|reason| format!("Not found: {reason}.\n"))
        .chain(answer.explanation.iter().map(explanation::why_not));
    steps(&answer.trace) + &found.chain(why_not).collect::<Vec<_>>().join("\n")
}

fn steps(trace: &Option<Vec<TraceStep>>) -> String {
    let Some(steps) = trace else { return String::new() };
    let mut table = Table::new(&[">MS", "PEER", "STEP"]);
    for TraceStep { at, peer, event } in steps {
        table.row(vec![
            format!("{:.2}", at.as_secs_f64() * 1e3),
            peer.as_ref().map_or("(here)".into(), ToString::to_string),
            event.clone(),
        ]);
    }
    table.render() + "\n"
}

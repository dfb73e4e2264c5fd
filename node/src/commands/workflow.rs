//! Running workflows, and asking after them and their tasks.

mod plan;

use super::{
    files,
    jobs::{self, patiently},
    one_file,
};
use crate::{
    arguments::{Command, Goals, Workflow as Verb},
    console::{Console, Exit},
    show::{
        table::Table,
        workflows::{counts, details, one_line},
    },
};
use gridlore_model::{
    text::{counted, some_of},
    units::format_duration,
};
use gridlore_service::{
    Client, Context, Error, Folder, Result,
    api::{
        CancelWorkflow, GetWorkflow, ListWorkflows, StartWorkflow, TaskStatus, WorkflowStatus,
        workflow_id,
    },
    json::{self, instant},
};
use gridlore_workflow::{Workflow, file, recorded};
use serde_json::json;
use std::{
    io::{IsTerminal, Write},
    path::Path,
    time::{Duration, Instant, SystemTime},
};

fn check_inputs(workflow: &Workflow, file: &Path) -> Result<()> {
    let missing: Vec<_> = workflow
        .sources()
        .into_iter()
        .filter(|(path, _)| !file.with_file_name(path).exists())
        .collect();
    let Some((path, step)) = missing.first() else { return Ok(()) };
    let outputs = workflow.steps.iter().flat_map(|step| &step.outputs).map(String::as_str);
    let pattern =
        path.contains('*').then(|| "there are no wildcards, so name a folder or use a list".into());
    let hint = pattern
        .or_else(|| gridlore_model::text::did_you_mean(path, outputs))
        .map(|hint| format!("; {hint}"));
    let more = (missing.len() > 1).then(|| {
        format!("; also missing: {}", some_of(missing[1..].iter().map(|(path, _)| path), 5))
    });
    Err(Error::bad_input(format!(
        "{}: task `{}` reads {path}, which no task makes and which is not beside the file{}",
        file.display(),
        step.name(),
        hint.or(more).unwrap_or_default()
    )))
}

fn is_over(task: &TaskStatus) -> bool {
    !["waiting", "queued", "running"].contains(&&*task.state)
}

/// Shows its progress until it ends, or the task that the id names does.
fn follow(console: &Console, client: &mut Client, id: &str) -> Result<WorkflowStatus> {
    let (is_terminal, mut said, mut say_at) =
        (std::io::stderr().is_terminal(), String::new(), Instant::now());
    let mut status = client.call(GetWorkflow { id: id.into(), with_tasks: false, wait: false })?;

    while status.ended.is_none() && !status.tasks.first().is_some_and(is_over) {
        let left = status
            .expected_end
            .and_then(|end| end.duration_since(SystemTime::now()).ok())
            .filter(|left| left.as_secs() > 0 && is_terminal);
        let left = left.map(|left| {
            format!("; about {} left", format_duration(Duration::from_secs(left.as_secs())))
        });
        let line = one_line(&status) + &left.unwrap_or_default();
        if is_terminal {
            let _ = write!(
                std::io::stderr(),
                "\r\x1b[K\x1b[?7l{}\x1b[?7h",
                gridlore_model::text::printable(&line)
            );
        } else if line != said && say_at <= Instant::now() {
            console.note(&line);
            (said, say_at) = (line, Instant::now() + Duration::from_secs(5));
        }
        status = patiently(console, client, || GetWorkflow {
            id: id.into(),
            with_tasks: false,
            wait: true,
        })?
        .0;
    }
    let _ = is_terminal.then(|| write!(std::io::stderr(), "\r\x1b[K"));
    client.call(GetWorkflow { id: id.into(), with_tasks: true, wait: false })
}

fn start(
    console: &Console,
    folder: &Folder,
    path: &Path,
    (detach, resumes): (bool, Option<String>),
    goals: Goals,
) -> Result<Exit> {
    let (source, mut client) = (one_file(path, "a workflow")?, Client::new(folder));
    if recorded::is_recorded(&source.text()?) {
        return Err(Error::bad_input(format!(
            "{}: a recorded workflow can be planned, but only a TOML file can be run",
            path.display()
        )));
    }
    let mut workflow =
        Workflow { deadline: goals.deadline, budget: goals.budget, ..file::read(&source)? };
    check_inputs(&workflow, path)?;
    std::env::set_current_dir(Path::new(".").join(path).with_file_name(""))
        .doing("enter the workflow's folder")?;
    for step in &mut workflow.steps {
        step.inputs.extend(
            step.folders
                .iter()
                .filter(|folder| Path::new(folder).is_dir())
                .map(|folder| (folder.clone(), None)),
        );
    }
    let sources: Vec<String> = workflow.sources().into_keys().map(Into::into).collect();
    let here = Some(client.call(gridlore_service::api::GetInfo)?.name);
    let inputs = (!sources.is_empty())
        .then(|| files::send(console, &client, &here, &sources))
        .transpose()?;
    let status = client.call(StartWorkflow { workflow, inputs, resumes })?;
    let id = status.id.clone();
    if detach {
        console.result(|| json::workflow(&status), || id);
        return Ok(Exit::SUCCESS);
    }
    console.note(&format!(
        "workflow {id} goes on if this command is interrupted; `gridlore cancel {id}` stops it"
    ));
    let status = follow(console, &mut client, &id)?;
    let (fetched, exit) = files::receive(console, &mut client, &id)?;
    let failed = status.tasks.iter().find(|task| task.state == "failed");
    let advice = failed.map(|task| {
        format!(
            "\n`gridlore logs {id}/{}` shows its output, and --resume {id} keeps what has finished",
            task.name
        )
    });
    let mut json = json::workflow(&status);
    json["files"] = json!(fetched);
    console.result(
        || json,
        || {
            format!(
                "{}; wrote {}{}",
                one_line(&status),
                counted(fetched.len(), "file"),
                advice.unwrap_or_default()
            )
        },
    );
    Ok(if status.state == "succeeded" { exit } else { Exit::FAILURE })
}

pub fn run(console: &Console, folder: &dyn Fn() -> Result<Folder>, verb: Verb) -> Result<Exit> {
    match verb {
        Verb::Plan(options) => plan::run(console, folder, &options),
        Verb::Run { file, detach, resume, goals } => {
            start(console, &folder()?, &file, (detach, resume), goals)
        }
        Verb::Status { id } => {
            answer(console, &folder()?, &id, &Command::Status { id: id.clone() })
        }
        Verb::Cancel { id } => {
            answer(console, &folder()?, &id, &Command::Cancel { id: id.clone() })
        }
        Verb::Logs { id, follow } => {
            answer(console, &folder()?, &id, &Command::Logs { id: id.clone(), follow })
        }
        Verb::List => {
            let (all, mut table) = (
                Client::new(&folder()?).call(ListWorkflows)?,
                Table::new(&["ID", "NAME", "STATE", "STARTED", "TASKS"]),
            );
            all.iter().for_each(|one| {
                table.row(vec![
                    one.id.clone(),
                    one.name.clone(),
                    one.state.clone(),
                    instant(one.submitted),
                    counts(one),
                ])
            });
            console.result(
                || json!({ "workflows": all.iter().map(json::workflow).collect::<Vec<_>>() }),
                || table.render(),
            );
            Ok(Exit::SUCCESS)
        }
    }
}

/// The id, if a command for jobs was given a workflow's.
pub fn subject(command: &Command) -> Option<&str> {
    let (Command::Status { id }
    | Command::Wait { id }
    | Command::Logs { id, .. }
    | Command::Cancel { id }) = command
    else {
        return None;
    };
    workflow_id(id).map(|_| &**id)
}

fn logs(console: &Console, client: &mut Client, id: &str, is_following: bool) -> Result<Exit> {
    let (mut shown, mut all, mut exit) =
        (std::collections::BTreeSet::new(), Vec::new(), Exit::SUCCESS);
    let mut status = client.call(GetWorkflow { id: id.into(), with_tasks: true, wait: false })?;
    let is_one = workflow_id(id).is_some_and(|(.., task)| task.is_some());
    loop {
        status.tasks.sort_by_key(|task| task.times[0]);
        for task in status.tasks.iter().filter(|task| {
            task.times[0].is_some() && (is_one || !is_following || task.times[1].is_some())
        }) {
            let Some(job) = task.job.clone().filter(|job| shown.insert(job.clone())) else {
                continue;
            };
            if !is_one && !console.json {
                console.note(&format!("== {} ({job})", task.name));
            }
            let (_, is_whole, mut json) =
                jobs::stream(console, client, &job.to_string(), is_following, false)?;
            json["task"] = json!(task.name);
            all.push(json);
            exit = if is_whole { exit } else { Exit::INCOMPLETE };
        }
        if !is_following || status.ended.is_some() || (is_one && is_over(&status.tasks[0])) {
            console.result(
                || {
                    if is_one {
                        all.pop().unwrap_or(json!({ "stdout": "", "stderr": "" }))
                    } else {
                        json!({ "tasks": all })
                    }
                },
                String::new,
            );
            return Ok(exit);
        }
        status = patiently(console, client, || GetWorkflow {
            id: id.into(),
            with_tasks: true,
            wait: true,
        })?
        .0;
    }
}

pub fn answer(console: &Console, folder: &Folder, id: &str, command: &Command) -> Result<Exit> {
    let client = &mut Client::new(folder);
    let status = match command {
        Command::Logs { follow, .. } => return logs(console, client, id, *follow),
        Command::Cancel { .. } => client.call(CancelWorkflow(id.into()))?,
        Command::Wait { .. } => follow(console, client, id)?,
        _ => client.call(GetWorkflow { id: id.into(), with_tasks: true, wait: false })?,
    };
    let task = workflow_id(id).and_then(|(.., task)| task.and(status.tasks.first()));
    let text = || {
        if task.is_some() || matches!(command, Command::Status { .. }) {
            details(&status)
        } else {
            one_line(&status)
        }
    };
    console.result(|| task.map_or_else(|| json::workflow(&status), json::task), text);
    let has_failed = matches!(command, Command::Wait { .. })
        && task.map_or(&status.state, |task| &task.state) != "succeeded";
    Ok(if has_failed { Exit::FAILURE } else { Exit::SUCCESS })
}

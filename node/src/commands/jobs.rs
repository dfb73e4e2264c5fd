//! Running jobs and asking after them.

use crate::{
    arguments::Job,
    console::{Console, Exit, write_out},
    show::jobs as show,
};
use gridlore_model::job::{DEFAULT_TIME_LIMIT, Ending, Launch, Resources};
use gridlore_service::{
    Client, Error, ErrorKind, Folder, Result,
    api::{
        Attach, Call, Cancel, GetJob, JobStatus, ListJobs, Output, ReadOutput, Submit, Submitted,
    },
    json,
};
use serde_json::json;
use std::{
    io::Write,
    time::{Duration, Instant},
};

/// How long a command that is waiting on a job waits for its peer to come back.
const PEER_RESTART: Duration = Duration::from_secs(120);
const ENDED_LISTED: usize = 20;

fn send(
    console: &Console,
    client: &mut Client,
    job: Job,
    attached: bool,
) -> Result<(String, Resources, Duration)> {
    let Job { condition, cores, memory, gpus, time, env, command, .. } = job;
    let (resources, limit) =
        (Resources { cores, memory, gpus }, time.unwrap_or(DEFAULT_TIME_LIMIT));
    let Submitted { id, notes } = client.call(Submit {
        condition,
        resources,
        limit,
        launch: Launch { command, environment: env },
        attached,
    })?;
    console.warn(&notes);
    console.note(&format!("job {id}: {}", show::limits(resources, limit)));
    Ok((id.to_string(), resources, limit))
}

pub fn submit(console: &Console, folder: &Folder, job: Job) -> Result<Exit> {
    let (id, Resources { cores, memory, gpus }, limit) =
        send(console, &mut Client::new(folder), job, false)?;
    console.result(|| json!({ "id": id, "cores": cores, "memory": memory, "gpus": gpus, "time_limit": limit.as_secs_f64() }), || id.clone());
    Ok(Exit::SUCCESS)
}

pub fn run(console: &Console, folder: &Folder, job: Job) -> Result<Exit> {
    let mut client = Client::new(folder);
    let (id, ..) = send(console, &mut client, job, true)?;
    let status = stream(console, &mut client, &id, true, true)?;
    match status.ending() {
        // The cause of a failed start is the job's own first line of output.
        Some(Ending::NotStarted { code: 126 | 127, .. } | Ending::Exited(_)) | None => {}
        Some(ending) => console.note(&format!(
            "job {id} {}: {}",
            ending.state(),
            ending.reason().unwrap_or_default()
        )),
    }
    Ok(status
        .ending()
        .and_then(Ending::exit_code)
        .map_or(Exit::FAILURE, |code| Exit(code.try_into().unwrap_or(1))))
}

pub fn logs(console: &Console, folder: &Folder, id: &str, follow: bool) -> Result<Exit> {
    stream(console, &mut Client::new(folder), id, follow, false).map(|_| Exit::SUCCESS)
}

/// Repeats a call across a restart of the peer, and says whether there was one.
fn patiently<C: Call>(
    console: &Console,
    client: &mut Client,
    request: impl Fn() -> C,
) -> Result<(C::Reply, bool)> {
    let (was_connected, mut down_since) = (client.is_connected(), None);
    loop {
        match client.call(request()) {
            Err(error)
                if error.kind == ErrorKind::PeerDown
                    && was_connected
                    && down_since.is_none_or(|since: Instant| since.elapsed() < PEER_RESTART) =>
            {
                down_since.get_or_insert_with(|| {
                    console.note("the peer has stopped; the job goes on, and this waits for the peer to return");
                    Instant::now()
                });
            }
            reply => return reply.map(|reply| (reply, down_since.is_some())),
        }
    }
}

/// Copies a job's output to ours, or with `--json` into the one object that is printed at the end.
fn stream(
    console: &Console,
    client: &mut Client,
    id: &str,
    follow: bool,
    is_run: bool,
) -> Result<JobStatus> {
    let (mut offsets, mut kept, mut said) = ([0; 2], [Vec::new(), Vec::new()], None);
    let status = loop {
        let (Output { status, chunk }, restarted) =
            patiently(console, client, || ReadOutput { id: id.into(), offsets, follow })?;
        if restarted && is_run {
            client.call(Attach(id.into()))?;
        }
        if follow && status.ended.is_none() && status.reason.is_some() && status.reason != said {
            console.note(&format!("job {id} is {}: {}", status.state(), show::waiting(&status)));
            said.clone_from(&status.reason);
        }
        let chunk = match chunk {
            Ok(chunk) => chunk,
            Err(_) if follow && status.ended.is_none() => continue,
            Err(cause) if is_run => {
                console.warn(&[cause]);
                break status;
            }
            Err(cause) => return Err(Error::failed(cause)),
        };
        let [out, err] = &chunk.streams;
        offsets = [offsets[0] + out.len() as u64, offsets[1] + err.len() as u64];
        if console.json {
            kept.iter_mut()
                .zip(&chunk.streams)
                .for_each(|(kept, bytes)| kept.extend_from_slice(bytes));
        } else {
            write_out(out);
            let _ = std::io::stderr().write_all(err);
        }
        if if follow {
            chunk.last && status.ended.is_some()
        } else {
            chunk.last || out.len() + err.len() < 1 << 16
        } {
            break status;
        }
    };
    let json = || {
        let mut json = json::job(&status);
        [json["stdout"], json["stderr"]] =
            kept.each_ref().map(|bytes| String::from_utf8_lossy(bytes).into());
        json
    };
    console.result(json, String::new);
    Ok(status)
}

pub fn list(console: &Console, folder: &Folder, all: bool) -> Result<Exit> {
    let jobs = Client::new(folder).call(ListJobs {
        most_ended: if all || console.json { usize::MAX } else { ENDED_LISTED },
    })?;
    console.result(
        || json!({ "jobs": jobs.iter().map(json::job).collect::<Vec<_>>() }),
        || show::table(&jobs),
    );
    Ok(Exit::SUCCESS)
}

pub fn status(console: &Console, folder: &Folder, id: String) -> Result<Exit> {
    let status = Client::new(folder).call(GetJob { id, wait: false })?;
    console.result(|| json::job(&status), || show::details(&status));
    Ok(Exit::SUCCESS)
}

pub fn wait(console: &Console, folder: &Folder, id: String) -> Result<Exit> {
    let mut client = Client::new(folder);
    let mut status = client.call(GetJob { id: id.clone(), wait: false })?;
    while status.ended.is_none() {
        status = patiently(console, &mut client, || GetJob { id: id.clone(), wait: true })?.0;
    }
    console.result(|| json::job(&status), || show::one_line(&status));
    Ok(if status.ending() == Some(&Ending::Exited(0)) { Exit::SUCCESS } else { Exit::FAILURE })
}

pub fn cancel(console: &Console, folder: &Folder, id: String) -> Result<Exit> {
    let status = Client::new(folder).call(Cancel(id))?;
    console.result(|| json::job(&status), || show::one_line(&status));
    Ok(Exit::SUCCESS)
}

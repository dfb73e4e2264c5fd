//! Running jobs and asking after them.

use crate::{
    arguments::Job,
    console::{Console, Exit, write_out},
    show::jobs as show,
};
use gridlore_model::job::Ending;
use gridlore_service::{
    Client, ErrorKind, Folder, Result,
    api::{
        Attach, Call, Cancel, Cursor, Exec, ExecOutput, GetJob, JobStatus, Jobs, ListJobs, Output,
        ReadOutput,
    },
    json,
};
use serde_json::{Value, json};
use std::{
    collections::BTreeSet,
    io::Write,
    time::{Duration, Instant},
};

/// How long a command that is waiting on a job waits for its peer to come back.
const PEER_RESTART: Duration = Duration::from_secs(120);
/// A command that follows a job says why it waits after this long, and then no more often than this.
const FIRST_NEWS: Duration = Duration::from_millis(900);
const LATER_NEWS: Duration = Duration::from_secs(15);
const ENDED_LISTED: usize = 20;

pub fn run(console: &Console, folder: &Folder, job: Job) -> Result<Exit> {
    let mut client = Client::new(folder);
    let has_outputs = !job.output.is_empty();
    let (id, _) = super::submission::send(console, &mut client, job, true)?;
    let (status, _, json) = stream(console, &mut client, &id, true, true)?;
    console.result(|| json, String::new);
    let is_plain = status.tasks.is_none() && status.machines == 1;
    match status.ending() {
        // The cause of a failed start is the job's own first line of output.
        Some(Ending::NotStarted { code: 126 | 127, .. } | Ending::Exited(_)) if is_plain => {}
        Some(Ending::Exited(0)) | None => {}
        Some(_) => console.note(&format!(
            "job {id} {}: {}",
            status.state(),
            status.reason.as_deref().unwrap_or_default()
        )),
    }
    let exit = exit_of(status.ending());
    let fetched = has_outputs.then(|| super::files::receive(console, &mut client, &id)).transpose();
    let fetched = fetched.inspect_err(|error| {
        console.note(&format!("error: {error}; `gridlore fetch {id}` tries again"))
    });
    Ok(if exit == Exit::SUCCESS {
        fetched.map_or(Exit::FAILURE, |fetched| fetched.map_or(exit, |(_, exit)| exit))
    } else {
        exit
    })
}

pub fn logs(console: &Console, folder: &Folder, id: &str, follow: bool) -> Result<Exit> {
    let (_, is_whole, json) = stream(console, &mut Client::new(folder), id, follow, false)?;
    console.result(|| json, String::new);
    Ok(if is_whole { Exit::SUCCESS } else { Exit::INCOMPLETE })
}

/// Repeats a call across a restart of the peer, and for as long as the job's home cannot be reached. Says whether it had to.
pub fn patiently<C: Call>(
    console: &Console,
    client: &mut Client,
    request: impl Fn() -> C,
) -> Result<(C::Reply, bool)> {
    let (was_connected, mut down_since, mut has_waited) = (client.is_connected(), None, false);
    loop {
        let news = match client.call(request()) {
            Err(error)
                if error.kind == ErrorKind::PeerDown
                    && was_connected
                    && down_since.get_or_insert_with(Instant::now).elapsed() < PEER_RESTART =>
            {
                "the peer has stopped".into()
            }
            Err(error) if error.kind == ErrorKind::Unreachable && was_connected => {
                std::thread::sleep(FIRST_NEWS);
                down_since = None;
                error.message
            }
            reply => return reply.map(|reply| (reply, has_waited)),
        };
        if !std::mem::replace(&mut has_waited, true) {
            console
                .note(&format!("{news}; the job goes on, and this waits for the peer to return"));
        }
    }
}

fn exit_of(ending: Option<&Ending>) -> Exit {
    ending
        .and_then(Ending::exit_code)
        .map_or(Exit::FAILURE, |code| Exit(code.try_into().unwrap_or(1)))
}

/// A job's two streams. They go to ours, or with `--json` into the one object that is printed at the end.
#[derive(Default)]
struct Streams([Vec<u8>; 2]);

impl Streams {
    fn pass(&mut self, console: &Console, streams: &[impl AsRef<[u8]>; 2]) {
        if console.json {
            self.0
                .iter_mut()
                .zip(streams)
                .for_each(|(kept, bytes)| kept.extend_from_slice(bytes.as_ref()));
        } else {
            write_out(streams[0].as_ref());
            let _ = std::io::stderr().write_all(streams[1].as_ref());
        }
    }

    fn with(&self, mut json: Value) -> Value {
        [json["stdout"], json["stderr"]] =
            self.0.each_ref().map(|bytes| String::from_utf8_lossy(bytes).into());
        json
    }
}

pub fn exec(
    console: &Console,
    folder: &Folder,
    id: String,
    rank: u32,
    command: Vec<String>,
) -> Result<Exit> {
    let (mut client, mut kept) = (Client::new(folder), Streams::default());
    let mut request =
        Exec { id, rank, number: fastrand::u64(..), command, attempt: None, offsets: [0; 2] };
    loop {
        let ExecOutput { attempt, streams, ending } =
            patiently(console, &mut client, || request.clone())?.0;
        kept.pass(console, &streams);
        (request.attempt, request.offsets) = (
            Some(attempt),
            [0, 1].map(|stream| request.offsets[stream] + streams[stream].len() as u64),
        );
        if let Some(ending) = ending {
            ending
                .reason()
                .filter(|_| !matches!(ending, Ending::Exited(_)))
                .inspect(|reason| console.note(reason));
            console.result(|| kept.with(json!({ "exit_code": ending.exit_code() })), String::new);
            return Ok(exit_of(Some(&ending)));
        }
    }
}
/// Passes a job's output on. Also says whether that was all of it, and gives what `--json` prints.
pub fn stream(
    console: &Console,
    client: &mut Client,
    id: &str,
    follow: bool,
    is_run: bool,
) -> Result<(JobStatus, bool, Value)> {
    let (mut cursor, mut kept, mut all_gaps) =
        (Cursor::default(), Streams::default(), BTreeSet::new());
    let (mut said, mut say_at) = (None, Instant::now() + FIRST_NEWS);
    let status = |client: &mut Client| {
        patiently(console, client, || GetJob { id: id.into(), wait: false }).map(|reply| reply.0)
    };
    loop {
        let (Output { streams, cursor: next, gaps, is_done }, restarted) =
            patiently(console, client, || ReadOutput {
                id: id.into(),
                cursor: cursor.clone(),
                follow,
            })?;
        if restarted && is_run {
            client.call(Attach(id.into()))?;
        }
        cursor = next;
        console
            .warn(&gaps.into_iter().filter(|gap| all_gaps.insert(gap.clone())).collect::<Vec<_>>());
        kept.pass(console, &streams);
        if is_done {
            break;
        } else if follow && say_at <= Instant::now() && streams.iter().all(|bytes| bytes.is_empty())
        {
            let status = status(client)?;
            let is_news =
                status.ended.is_none() && status.reason.is_some() && status.reason != said;
            say_at = Instant::now() + if is_news { LATER_NEWS } else { FIRST_NEWS };
            if is_news {
                console.note(&format!(
                    "job {id} is {}: {}",
                    status.state(),
                    show::waiting(&status)
                ));
                said = status.reason;
            }
        }
    }
    let status = status(client)?;
    let mut json = kept.with(json::job(&status));
    json["complete"] = all_gaps.is_empty().into();
    Ok((status, all_gaps.is_empty(), json))
}
pub fn list(console: &Console, folder: &Folder, all: bool) -> Result<Exit> {
    let Jobs { jobs, gaps } = Client::new(folder).call(ListJobs {
        most_ended: if all || console.json { usize::MAX } else { ENDED_LISTED },
    })?;
    console.result(
        || json!({ "jobs": jobs.iter().map(json::job).collect::<Vec<_>>(), "complete": gaps.is_empty() }), || show::table(&jobs), );
    Ok(console.gaps(&gaps))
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

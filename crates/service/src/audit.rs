//! `audit.log`: one JSON object a line, only ever appended to.

use crate::{Caller, Folder, json::instant, scheduling::Origin};
use gridlore_model::{UserName, job::JobId};
use gridlore_scheduler::Run;
use serde_json::{Value, json};
use std::{
    fs::File,
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::PathBuf,
    sync::Mutex,
    time::{Duration, Instant, SystemTime},
};

const FORMAT: u8 = 1;
/// Refusals cost a member nothing, so they must not be able to fill the disk.
const REFUSALS_A_MINUTE: u64 = 100;
const MAX_COMMAND_BYTES: usize = 4096;

pub struct Audit {
    path: PathBuf,
    /// When the minute began, and the refusals since.
    refusals: Mutex<(Instant, u64)>,
}

fn quoted(words: &[String]) -> String {
    let mut command = shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default();
    command.truncate(command.floor_char_boundary(MAX_COMMAND_BYTES));
    command
}

fn about(run: &Run) -> Value {
    let (command, launch) = (quoted(&run.launch.command), &run.launch);
    json!({
        "job": run.attempt.job.to_string(),
        "attempt": run.attempt.number,
        "user": run.ask.user.to_string(),
        "machines": gridlore_model::hostlist::fold(run.placements.iter().map(|place| place.machine.as_str())),
        "command": command,
        "script": launch.script.as_ref().map(|script| &script.text[..script.text.floor_char_boundary(MAX_COMMAND_BYTES)]),
        "image": launch.image,
        "first_task": run.tasks.as_ref().map(|tasks| tasks.start),
    })
}

impl Audit {
    pub fn new(folder: &Folder) -> Self {
        Self { path: folder.path().join("audit.log"), refusals: Mutex::new((Instant::now(), 0)) }
    }

    /// The file is opened for each line, so that it can be rotated.
    fn write(&self, event: &str, mut line: Value) {
        (line["v"], line["event"], line["at"]) =
            (FORMAT.into(), event.into(), instant(SystemTime::now()).into());
        let file = File::options().create(true).append(true).mode(0o600).open(&self.path);
        if let Err(error) = file
            .and_then(|mut file| file.write_all(&[&crate::json::encode(&line)[..], b"\n"].concat()))
        {
            tracing::warn!("cannot write {}: {error}; the line is {line}", self.path.display());
        }
    }

    pub fn started(&self, run: &Run) {
        self.write("started", about(run));
    }

    pub fn ended(&self, run: &Run, origin: Origin) {
        let (Some((at, endings)), mut line) = (&run.ended, about(run)) else { return };
        [line["started"], line["ended"]] =
            [run.since, *at].map(|time| instant(origin.instant(time)).into());
        let failure = endings.iter().find_map(|ending| ending.reason());
        (line["tasks"], line["failure"]) = (endings.len().into(), failure.into());
        self.write("ended", line);
    }

    /// `job` is `None` for one that was refused as it was submitted here.
    pub fn refused(&self, job: Option<&JobId>, user: &UserName, reason: &str) {
        let (since, count) = &mut *crate::lock(&self.refusals);
        let mut unlisted = 0;
        if since.elapsed() > Duration::from_secs(60) {
            (unlisted, *since, *count) =
                (count.saturating_sub(REFUSALS_A_MINUTE), Instant::now(), 0);
        }
        *count += 1;
        if *count <= REFUSALS_A_MINUTE {
            let reason = &reason[..reason.floor_char_boundary(MAX_COMMAND_BYTES)];
            self.write("refused", json!({ "job": job.map(JobId::to_string), "user": user.to_string(), "reason": reason, "unlisted_before": unlisted }));
        }
    }

    pub fn visited(&self, run: &Run, command: &[String]) {
        let mut line = about(run);
        line["command"] = quoted(command).into();
        self.write("exec", line);
    }

    pub fn act(&self, admin: &Caller, act: &str, subjects: &[impl ToString]) {
        self.write(act, json!({ "by": admin.user.account, "subjects": subjects.iter().map(ToString::to_string).collect::<Value>() }));
    }
}

//! Requests about jobs.

use gridlore_formats::Source;
use gridlore_model::{
    SiteName, UserName,
    job::{Ending, JobId, Launch, Resources, Usage},
    money::{Credits, Rate},
};
use gridlore_scheduler::{Placement, Wishes};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use std::time::{Duration, SystemTime};

#[derive(Clone, Serialize, Deserialize)]
pub enum Machines {
    Alike {
        condition: Option<String>,
        count: u32,
        may_span: bool,
        /// A script's `--constraint`: all of these, each of which is any of some features.
        features: Vec<Vec<String>>,
    },
    /// A request for groups.
    Groups(Source),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Submit {
    /// The member that is to keep the job, if not the usual one.
    pub home: Option<SiteName>,
    pub no_restart: bool,
    pub wishes: Wishes,
    pub machines: Machines,
    /// Of each machine.
    pub resources: Resources,
    pub limit: Duration,
    pub launch: Launch,
    pub array: Option<u32>,
    /// The most tasks that may run at once.
    pub throttle: Option<u32>,
    pub retries: u32,
    pub begin: Duration,
    /// Whether the job is cancelled when this connection closes.
    pub attached: bool,
}

impl Submit {
    pub fn plain(
        machines: Machines,
        resources: Resources,
        limit: Duration,
        launch: Launch,
    ) -> Self {
        let (home, no_restart, wishes, array, throttle, retries, begin, attached) =
            Default::default();
        Self {
            home,
            no_restart,
            wishes,
            machines,
            resources,
            limit,
            launch,
            array,
            throttle,
            retries,
            begin,
            attached,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Submitted {
    pub id: JobId,
    pub machines: u32,
    pub notes: Vec<String>,
}

/// The caller's newest jobs, and all of them that have not ended. An admin sees everyone's.
#[derive(Serialize, Deserialize)]
pub struct ListJobs {
    pub most_ended: usize,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Jobs {
    pub jobs: Vec<JobStatus>,
    pub gaps: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct GetJob {
    pub id: String,
    /// Waits a few seconds for the job to end.
    pub wait: bool,
}

/// Has the job cancelled when this connection closes.
#[derive(Serialize, Deserialize)]
pub struct Attach(pub String);

#[derive(Serialize, Deserialize)]
pub struct Cancel(pub String);

/// How many of an array's tasks are in each state.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Tasks {
    pub total: u32,
    pub queued: u32,
    pub running: u32,
    pub succeeded: u32,
    pub failed: u32,
    pub lost: u32,
    pub cancelled: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobStatus {
    /// Of the job, or of one task of an array.
    pub id: String,
    pub user: UserName,
    pub command: Vec<String>,
    pub condition: String,
    pub machines: u32,
    pub resources: Resources,
    pub limit: Duration,
    /// The retries that it has used, and those that each task may.
    pub retries: [u32; 2],
    pub tasks: Option<Tasks>,
    /// Of an array, the first and last of each range of tasks that failed or were lost.
    pub failures: Vec<(u32, u32)>,
    /// Of a task, how many shared its batch, whose times it has.
    pub batch: u32,
    /// Where its last attempt is, or for an array its latest tasks.
    pub sites: Vec<SiteName>,
    /// Of its last attempt, in order. An array has none.
    pub ranks: Vec<(SiteName, Placement)>,
    pub submitted: SystemTime,
    pub expected_start: Option<SystemTime>,
    pub started: Option<SystemTime>,
    pub ended: Option<(SystemTime, Ending)>,
    pub reason: Option<String>,
    /// So far, over all its attempts.
    pub cost: Credits,
    /// Of its last attempt.
    pub rate: Option<Rate>,
    pub budget: Option<Credits>,
    pub deadline: Option<SystemTime>,
    /// How often a site has taken its machine back.
    pub preemptions: u32,
    pub checkpoint: Option<Checkpoint>,
    /// Of the ranks whose sites have said, by their numbers.
    pub usage: Vec<(u32, Usage)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Checkpoint {
    pub folder: String,
    /// When its home last got it, and its size.
    pub saved: Option<(SystemTime, u64)>,
    /// Why it is not being saved.
    pub trouble: Option<String>,
}

impl JobStatus {
    pub fn ending(&self) -> Option<&Ending> {
        self.ended.as_ref().map(|(_, ending)| ending)
    }

    /// Whether it has missed its deadline, if it has one.
    pub fn is_late(&self) -> Option<bool> {
        Some(self.deadline? < self.ended.as_ref().map_or(SystemTime::now(), |(at, _)| *at))
    }

    pub fn state(&self) -> &'static str {
        self.ending()
            .map_or(if self.started.is_some() { "running" } else { "queued" }, Ending::state)
    }
}

/// How far a job's output has been read. Attempts are read one after another.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Cursor {
    pub attempts: usize,
    /// For each site of the next attempt, in standard output and standard error.
    pub offsets: Vec<[u64; 2]>,
}

#[derive(Serialize, Deserialize)]
pub struct ReadOutput {
    pub id: String,
    pub cursor: Cursor,
    /// Waits a moment for more, if there is none yet.
    pub follow: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Output {
    pub streams: [ByteBuf; 2],
    pub cursor: Cursor,
    /// What was passed over because a site cannot give it.
    pub gaps: Vec<String>,
    /// Whether there is nothing more. To a reader that follows, that the job has ended.
    pub is_done: bool,
}

/// Runs a command in a running job's sandbox, or goes on reading its output.
#[derive(Clone, Serialize, Deserialize)]
pub struct Exec {
    pub id: String,
    pub rank: u32,
    /// Chosen by the caller, so that asking again runs nothing again.
    pub number: u64,
    pub command: Vec<String>,
    /// Once it has begun, in which attempt.
    pub attempt: Option<u32>,
    pub offsets: [u64; 2],
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ExecOutput {
    pub attempt: u32,
    pub streams: [ByteBuf; 2],
    pub ending: Option<Ending>,
}

//! Runs jobs as confined processes.
//!
//! A *supervisor* process, one for each site, starts the jobs and outlives the peer, so a restart of
//! the peer loses none. It starts each attempt at most once: making the attempt's folder is the
//! claim. The peer talks to it over a Unix socket, with the messages in this file.

mod attempts;
mod cores;
pub mod gateway;
mod output;
pub mod pid_lock;
pub mod pilot;
mod processes;
mod running;
mod sandbox;
mod supervisor;
mod usage;
pub mod visit;
pub mod writers;

pub use attempts::{
    Attempts, boot_id, disk_use, rank_folder, remove, working_folder, working_folders,
};
pub use processes::Processes;
pub use sandbox::{NOBODY, WORK};
pub use supervisor::supervise;
pub use usage::usage;

use gridlore_model::job::{Attempt, Ending};
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};
use std::{
    io,
    ops::Range,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    time::Duration,
};

/// The version of the messages between peer and supervisor.
pub const FORMAT: u8 = 1;
pub const MAX_MESSAGE_BYTES: usize = 8 << 20;
pub const LOCK: &str = "supervisor.lock";
pub const SOCKET: &str = "supervisor.sock";

/// One of the copies of a command that run at the same time, each in a sandbox of its own.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Rank {
    /// How to speak of it, in a job that has several.
    pub name: Option<String>,
    /// Whether it only holds its machine, as the further nodes of a batch script do.
    pub is_idle: bool,
    /// Among all the ranks of its job.
    pub number: u32,
    pub cores: u32,
    /// Laid over the attempt's.
    pub environment: Vec<(String, String)>,
    pub memory: Option<u64>,
    /// Files under `/dev` that it may use besides the harmless ones.
    pub devices: Vec<PathBuf>,
    pub mounts: Vec<Mount>,
    /// Where to keep its `/tmp`, if not beside its working folder.
    pub scratch: Option<PathBuf>,
}

/// A folder or a file of the host that a job is shown at `target`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mount {
    pub source: PathBuf,
    pub target: PathBuf,
    pub is_writable: bool,
}

/// The network of a job that does not share the host's.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Isolation {
    pub reach: gateway::Reach,
    /// If its ranks are to reach each other, the name of each one's machine.
    pub ranks: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Work {
    pub attempt: Attempt,
    pub command: Vec<String>,
    pub environment: Vec<(String, String)>,
    pub ranks: Vec<Rank>,
    /// Of an array, the tasks to run one after another for as long as the batch's window lasts.
    /// They share a sandbox, so the batch ends early if one leaves a file behind.
    pub tasks: Option<Range<u32>>,
    /// For each task.
    pub limit: Duration,
    /// Whether it is given back, if it has not begun.
    pub is_given_back: bool,
    /// Whether it may run without a sandbox on a host that can make none.
    pub trusted: bool,
    /// `None` if it shares the host's network.
    pub isolation: Option<Isolation>,
    /// Folders that it may read and write, at their own paths.
    pub shares: Vec<PathBuf>,
    pub extras: Extras,
}

/// How a job is set up, besides its command.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Extras {
    pub path: String,
    /// A batch script, which takes the place of the command's first word.
    pub script: Option<String>,
    /// Slurm's index for each of the tasks.
    pub indexes: Vec<u32>,
    /// The words that run a command in the job's container.
    pub container: Vec<String>,
    /// As a launch has them.
    pub volumes: Vec<String>,
    /// Whether [`Attempts::inputs`] has its working folders.
    pub has_inputs: bool,
    /// These paths stay in its working folders until they have been taken.
    pub outputs: Vec<String>,
    pub checkpoint: Option<String>,
    /// Why it cannot start.
    pub failure: Option<String>,
}

impl Work {
    /// How it ends without being run, if it does.
    fn verdict(&self, confinement: &Result<(), String>) -> Option<Vec<Ending>> {
        match (&self.extras.failure, confinement) {
            _ if self.is_given_back => Some(Vec::new()),
            (Some(cause), _) => Some(vec![Ending::NotStarted { code: 125, cause: cause.clone() }]),
            (_, Err(cause)) if !self.trusted => {
                Some(vec![sandbox::not_made(&io::Error::other(cause.clone()))])
            }
            _ => None,
        }
    }

    fn is_batch(&self) -> bool {
        self.task_count() > 1 && self.ranks.len() == 1
    }

    fn task_count(&self) -> usize {
        self.tasks.as_ref().map_or(1, ExactSizeIterator::len)
    }
}
/// Either can be repeated: an attempt that is known is never started again.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    Start(Box<Work>),
    Stop { attempt: Attempt, tasks: u32, grace: Duration },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// The first message: whether this host can confine jobs, or why not.
    Ready {
        confinement: Result<(), String>,
    },
    Output(Attempt),
    /// A batch is running its last task. These are the endings of those before it.
    Closed(Attempt, Vec<Ending>),
    /// All the attempt's processes are gone, and all its output is saved. There is an ending for
    /// each task that began.
    Ended(Attempt, Vec<Ending>),
}

/// Calls `use_path` with a path to `folder/name` that is short enough for a socket's address.
pub fn with_socket_path<T>(
    folder: &Path,
    name: &str,
    use_path: impl FnOnce(PathBuf) -> io::Result<T>,
) -> io::Result<T> {
    let folder = rustix::fs::open(
        folder,
        OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC,
        Mode::empty(),
    )?;
    use_path(format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()).into())
}

/// Replaces a file whole.
fn put(path: &Path, value: &(impl Serialize + ?Sized)) -> io::Result<()> {
    let draft = path.with_extension("new");
    std::fs::write(&draft, gridlore_model::codec::encode(FORMAT, value))
        .and_then(|()| std::fs::rename(draft, path))
}

//! Runs jobs as confined processes.
//!
//! A *supervisor* process, one for each site, starts the jobs and outlives the peer, so a restart of
//! the peer loses none. It starts each attempt at most once: making the attempt's folder is the
//! claim. The peer talks to it over a Unix socket, with the messages in this file.

mod attempts;
mod memory;
mod output;
pub mod pid_lock;
mod sandbox;
mod supervisor;

pub use attempts::Attempts;
pub use supervisor::supervise;

use gridlore_model::job::{Attempt, Ending};
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};
use std::{
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    time::Duration,
};

/// The version of the messages between peer and supervisor.
pub const FORMAT: u8 = 1;
pub const MAX_MESSAGE_BYTES: usize = 4 << 20;
pub const LOCK: &str = "supervisor.lock";
pub const SOCKET: &str = "supervisor.sock";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Task {
    pub attempt: Attempt,
    pub command: Vec<String>,
    pub environment: Vec<(String, String)>,
    pub limit: Duration,
    pub memory: Option<u64>,
    /// Whether it may run without a sandbox on a host that can make none.
    pub trusted: bool,
    /// Whether it shares the host's network. Otherwise it has only a loopback of its own.
    pub network: bool,
    /// Files under `/dev` that it may use besides the harmless ones.
    pub devices: Vec<PathBuf>,
    /// Folders that it may read and write, at their own paths.
    pub shares: Vec<PathBuf>,
}

/// Either can be repeated: an attempt that is known is never started again.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    Start(Box<Task>),
    Stop(Attempt),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// The first message: whether this host can confine jobs, or why not.
    Ready {
        confinement: Result<(), String>,
    },
    Output(Attempt),
    /// All the attempt's processes are gone, and all its output is saved.
    Ended(Attempt, Ending),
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

//! Starts one rank of a job in a sandbox.
//!
//! Its first process is a small [`init`] in new PID, mount, IPC and usually network namespaces. When
//! that exits, the kernel kills whatever is left.
//!
//! The supervisor has one thread, which is what makes it safe to run Rust code after a fork.

#![expect(unsafe_code, reason = "process creation has no safe interface that takes namespaces")]

mod command;
mod filesystem;
mod init;
mod network;
mod shepherd;

pub use filesystem::WORK;

use crate::{Rank, Work, gateway::Gateway, usage::Meter};
use gridlore_model::{
    codec,
    job::{Attempt, Ending, JobId},
};
use rustix::process::{self, Pid, Signal, WaitOptions};
use serde::{Deserialize, Serialize};
use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd},
        unix::fs::DirBuilderExt,
        unix::net::{UnixDatagram, UnixStream},
    },
    path::{Path, PathBuf},
};

/// The folder of an attempt that holds what the job may write.
pub const SCRATCH: &str = "scratch";
const STATUS_FORMAT: u8 = 1;
/// The account of the jobs of a peer that is root.
pub const NOBODY: u32 = 65534;

/// What an init says when a task and all its processes are gone.
#[derive(Serialize, Deserialize)]
pub struct Status {
    pub ending: Ending,
    /// Whether it waits for the word to run the next task. Otherwise it exits.
    pub has_next: bool,
}

pub struct Child {
    pub pid: Pid,
    /// Readable once the init has exited.
    pub exited: OwnedFd,
    /// Its standard output and error.
    pub pipes: [Option<File>; 2],
    /// `None` once the init has closed it.
    pub line: Option<UnixStream>,
    heard: Vec<u8>,
    pub folder: PathBuf,
    pub meter: Meter,
    pub(crate) gateway: Option<Gateway>,
}

#[derive(Clone, Copy)]
pub struct Setting<'a> {
    pub work: &'a Work,
    pub rank: &'a Rank,
    /// Folders that it must not see, even if they lie in one that it does. The site's is the first.
    pub hidden: &'a [PathBuf],
    /// For this rank alone.
    pub scratch: &'a Path,
    pub confined: bool,
}

pub fn not_made(error: &io::Error) -> Ending {
    Ending::NotStarted { code: 125, cause: format!("its sandbox could not be made: {error}") }
}

/// Forks with the given `CLONE_NEW…` flags. The child runs `child` and exits.
fn fork(namespaces: libc::c_int, child: impl FnOnce()) -> io::Result<Pid> {
    // SAFETY: without a new stack this is a fork, and the process has no other thread whose locks
    // the child could inherit. The child never returns into the caller.
    let pid = unsafe {
        libc::syscall(
            libc::SYS_clone,
            libc::c_long::from(namespaces | libc::SIGCHLD),
            0_usize,
            0_usize,
            0_usize,
            0_usize,
        )
    };
    if pid == 0 {
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(child));
        // SAFETY: ends the process without running the parent's exit handlers.
        unsafe { libc::_exit(0) }
    }
    Pid::from_raw(pid.max(0) as i32).ok_or_else(io::Error::last_os_error)
}

/// Closes every descriptor from `first` on.
///
/// # Safety
///
/// Nothing that owns one of them may be used or dropped afterwards.
unsafe fn close_from(first: i32, except: &[i32]) {
    // SAFETY: the caller's promise.
    unsafe {
        // That call is missing before Linux 5.9.
        if !except.is_empty() || libc::syscall(libc::SYS_close_range, first, u32::MAX, 0) != 0 {
            let open = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
            let open: Vec<i32> =
                open.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
            open.into_iter()
                .filter(|descriptor| *descriptor >= first && !except.contains(descriptor))
                .for_each(|descriptor| _ = libc::close(descriptor));
        }
    }
}

/// Forks a process that has only the `kept` descriptors, may start threads, and dies with this one.
pub fn fork_helper(kept: &[i32], helper: impl FnOnce()) -> io::Result<Pid> {
    // SAFETY: the process has no other thread. The child uses only what is kept, and never returns into the caller.
    unsafe {
        let pid = libc::fork();
        if pid == 0 {
            close_from(3, kept);
            let _ = process::set_parent_process_death_signal(Some(Signal::KILL));
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(helper));
            libc::_exit(0)
        }
        Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)
    }
}

fn block(signals: &[libc::c_int]) -> libc::sigset_t {
    // SAFETY: `sigemptyset` initialises the set before anything reads it.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&mut set);
        for signal in signals {
            libc::sigaddset(&mut set, *signal);
        }
        libc::sigprocmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
        set
    }
}

pub fn spawn(setting: &Setting) -> io::Result<Child> {
    let is_root = process::geteuid().is_root();
    let (pipes, (line, their_line)) = ([io::pipe()?, io::pipe()?], UnixStream::pair()?);
    if let Some(elsewhere) = &setting.rank.scratch {
        fs::create_dir_all(setting.scratch)?;
        fs::DirBuilder::new()
            .mode(0o700)
            .create(elsewhere)
            .map_err(|error| io::Error::other(format!("{}: {error}", elsewhere.display())))?;
        std::os::unix::fs::symlink(elsewhere, setting.scratch.join("tmp"))?;
    }
    let is_isolated = setting.confined && setting.work.isolation.is_some();
    let (hatch, their_hatch) = is_isolated.then(UnixDatagram::pair).transpose()?.unzip();
    for folder in ["work", "tmp"].map(|name| setting.scratch.join(name)) {
        fs::create_dir_all(&folder)?;
        if is_root && setting.confined {
            std::os::unix::fs::chown(&folder, Some(NOBODY), Some(NOBODY))?;
        }
    }
    for (reader, writer) in &pipes {
        rustix::io::ioctl_fionbio(reader, true)?;
        if is_root && setting.confined {
            // Or else the job could not open `/dev/stdout`.
            std::os::unix::fs::fchown(writer, Some(NOBODY), Some(NOBODY))?;
        }
    }
    line.set_nonblocking(true)?;
    let mut namespaces = libc::CLONE_NEWPID | libc::CLONE_NEWNS | libc::CLONE_NEWIPC;
    namespaces |= if is_isolated { libc::CLONE_NEWNET } else { 0 };
    namespaces |= if is_root { 0 } else { libc::CLONE_NEWUSER };
    let user = (process::geteuid(), process::getegid());

    // Blocked before the fork, so that a stop which comes at once waits for the init and is not lost.
    let signals = block(&[libc::SIGTERM, libc::SIGCHLD, libc::SIGUSR1]);
    let [(stdout, out), (stderr, err)] = pipes;
    let pid = fork(if setting.confined { namespaces } else { 0 }, || {
        // SAFETY: `dup2` and `close_range` only rearrange this process's descriptors, and nothing
        // that owns one of those is used or dropped afterwards.
        let (mut line, hatch) = unsafe {
            libc::dup2(out.as_raw_fd(), 1);
            libc::dup2(err.as_raw_fd(), 2);
            // In this order, since the hatch was made later and so has the higher number.
            libc::dup2(their_line.as_raw_fd(), 3);
            libc::fcntl(3, libc::F_SETFD, libc::FD_CLOEXEC);
            let hatch = their_hatch
                .as_ref()
                .map(|hatch| OwnedFd::from_raw_fd(libc::dup2(hatch.as_raw_fd(), 4)));
            close_from(4 + i32::from(is_isolated), &[]);
            (File::from_raw_fd(3), hatch)
        };
        let mut report = |status: Status| {
            let is_told = line.write_all(&codec::frame(STATUS_FORMAT, &status)).is_ok();
            is_told && status.has_next && line.read_exact(&mut [0]).is_ok()
        };
        if let Err(error) = init::run(setting, user, hatch, &signals, &mut report) {
            report(Status { ending: not_made(&error), has_next: false });
        }
    });
    // SAFETY: the set is initialised, and the old mask is not asked for.
    unsafe { libc::sigprocmask(libc::SIG_UNBLOCK, &signals, std::ptr::null_mut()) };
    let (pid, pipes) =
        (pid?, [stdout, stderr].map(|reader| Some(File::from(OwnedFd::from(reader)))));
    match process::pidfd_open(pid, process::PidfdFlags::empty()) {
        Ok(exited) => Ok(Child {
            pid,
            exited,
            pipes,
            line: Some(line),
            heard: Vec::new(),
            folder: setting.scratch.into(),
            meter: Meter::new(std::time::Instant::now()),
            gateway: hatch.map(|hatch| Gateway::new(hatch, setting)),
        }),
        Err(error) => {
            kill(pid, setting.confined);
            let _ = process::waitpid(Some(pid), WaitOptions::empty());
            Err(error.into())
        }
    }
}

/// Makes a sandbox with nothing to run in it, to learn whether this host can.
pub fn trial(scratch: &Path, hidden: &[PathBuf]) -> Result<(), String> {
    let job = JobId { home: "trial".parse().map_err(|_| "it has no name")?, number: 0 };
    let (command, environment, ranks, tasks, limit, is_given_back, trusted, shares, extras) =
        Default::default();
    let attempt = Attempt { job, number: 0 };
    let work = &Work {
        attempt,
        command,
        environment,
        ranks,
        tasks,
        limit,
        is_given_back,
        trusted,
        isolation: Some(Default::default()),
        shares,
        extras,
    };
    let spawned = spawn(&Setting { work, rank: &Rank::default(), hidden, scratch, confined: true });
    let status = spawned.map(|mut child| {
        child.reap(WaitOptions::empty());
        child.status(&mut [0; 4096])
    });
    let _ = fs::remove_dir_all(scratch);
    let status = status.map_err(|error| format!("namespaces cannot be made: {error}"))?;
    status.ok_or("a trial sandbox was killed")?.ending.reason().map_or(Ok(()), Err)
}

/// Kills every process of the job. An init without a PID namespace must do that itself.
pub fn kill(init: Pid, confined: bool) {
    let _ = process::kill_process(init, if confined { Signal::KILL } else { Signal::USR1 });
}

impl Child {
    /// Sends SIGTERM to every process of the job.
    pub fn terminate(&self) {
        let _ = process::kill_process(self.pid, Signal::TERM);
    }

    /// Has the init kill the job's processes, so that it can note what they were writing.
    pub fn have_killed(&self) {
        let _ = process::kill_process(self.pid, Signal::USR1);
    }

    /// What the init has said since it was last asked.
    pub fn status(&mut self, buffer: &mut [u8]) -> Option<Status> {
        match self.line.as_mut()?.read(buffer) {
            Ok(length @ 1..) => self.heard.extend_from_slice(&buffer[..length]),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => self.line = None,
        }
        let status = codec::decode(STATUS_FORMAT, codec::frames(&self.heard).next()?).ok();
        self.heard.clear();
        status
    }

    /// Says whether the init was told to run its next task.
    pub fn proceed(&mut self) -> bool {
        self.line.as_mut().is_some_and(|line| line.write_all(&[1]).is_ok())
    }

    /// Says whether the init has exited. It must not be signalled after that.
    pub fn reap(&self, options: WaitOptions) -> bool {
        !matches!(rustix::io::retry_on_intr(|| process::waitpid(Some(self.pid), options)), Ok(None))
    }
}

//! Starts one job in a sandbox.
//!
//! The job's first process is a small init in new PID, mount, IPC and usually network namespaces. It
//! builds the job's file system, starts the command as an unprivileged user under Landlock, and exits
//! when the command does, at which the kernel kills whatever is left.
//!
//! The supervisor has one thread, which is what makes it safe to run Rust code after a fork.

#![expect(unsafe_code, reason = "process creation has no safe interface that takes namespaces")]

mod filesystem;

use crate::{Task, memory::Processes};
use gridlore_model::{codec, job::Ending};
use rustix::{
    fs::{Gid, Uid},
    process::{self, Pid, Signal, WaitOptions},
};
use std::{
    fs::{self, File},
    io::{self, Write},
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd},
        unix::process::CommandExt,
    },
    path::Path,
    process::{Command, Stdio},
};

/// The folder of an attempt that holds what the job may write.
pub const SCRATCH: &str = "scratch";
pub const STATUS_FORMAT: u8 = 1;
const NOBODY: u32 = 65534;
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Child {
    pub pid: Pid,
    /// Readable once the init has exited.
    pub exited: OwnedFd,
    pub stdout: File,
    pub stderr: File,
    /// Gives the job's [`Ending`], unless the init was killed.
    pub status: File,
}

pub struct Setting<'a> {
    pub task: &'a Task,
    pub site_folder: &'a Path,
    pub attempt_folder: &'a Path,
    pub confined: bool,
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

pub fn spawn(setting: &Setting) -> io::Result<Child> {
    let is_root = process::geteuid().is_root();
    let scratch = setting.attempt_folder.join(SCRATCH);
    let pipes = [io::pipe()?, io::pipe()?, io::pipe()?];
    for folder in ["work", "tmp"].map(|name| scratch.join(name)) {
        fs::create_dir_all(&folder)?;
        if is_root && setting.confined {
            std::os::unix::fs::chown(&folder, Some(NOBODY), Some(NOBODY))?;
            // Or else the job could not open `/dev/stdout`.
            pipes[..2].iter().try_for_each(|(_, writer)| {
                std::os::unix::fs::fchown(writer, Some(NOBODY), Some(NOBODY))
            })?;
        }
    }
    let mut namespaces = libc::CLONE_NEWPID | libc::CLONE_NEWNS | libc::CLONE_NEWIPC;
    namespaces |= if setting.task.network { 0 } else { libc::CLONE_NEWNET };
    namespaces |= if is_root { 0 } else { libc::CLONE_NEWUSER };
    let user = (process::geteuid(), process::getegid());

    // Blocked before the fork, so that a stop which comes at once waits for the init and is not lost.
    let signals = block(&[libc::SIGTERM, libc::SIGCHLD, libc::SIGUSR1]);
    let [(stdout, out), (stderr, err), (status, report)] = pipes;
    let pid = fork(if setting.confined { namespaces } else { 0 }, || {
        // SAFETY: `dup2` and `close_range` only rearrange this process's descriptors, and nothing
        // that owns one of those is used or dropped afterwards.
        let mut report = unsafe {
            libc::dup2(out.as_raw_fd(), 1);
            libc::dup2(err.as_raw_fd(), 2);
            libc::dup2(report.as_raw_fd(), 3);
            libc::fcntl(3, libc::F_SETFD, libc::FD_CLOEXEC);
            libc::syscall(libc::SYS_close_range, 4, u32::MAX, 0);
            File::from_raw_fd(3)
        };
        let ending = init(setting, user, &signals).unwrap_or_else(|error| Ending::NotStarted {
            code: 125,
            cause: format!("its sandbox could not be made: {error}"),
        });
        let _ = report.write_all(&codec::encode(STATUS_FORMAT, &ending));
    });
    // SAFETY: the set is initialised, and the old mask is not asked for.
    unsafe { libc::sigprocmask(libc::SIG_UNBLOCK, &signals, std::ptr::null_mut()) };
    let pid = pid?;
    let [stdout, stderr, status] =
        [stdout, stderr, status].map(|reader| File::from(OwnedFd::from(reader)));
    let opened = [&stdout, &stderr, &status]
        .iter()
        .try_for_each(|reader| rustix::io::ioctl_fionbio(reader, true));
    match opened.and_then(|()| process::pidfd_open(pid, process::PidfdFlags::empty())) {
        Ok(exited) => Ok(Child { pid, exited, stdout, stderr, status }),
        Err(error) => {
            kill(pid, setting.confined);
            let _ = process::waitpid(Some(pid), WaitOptions::empty());
            Err(error.into())
        }
    }
}

/// Sends SIGTERM to every process of the job.
pub fn terminate(init: Pid) {
    let _ = process::kill_process(init, Signal::TERM);
}

/// Kills every process of the job. An init without a PID namespace must do that itself.
pub fn kill(init: Pid, confined: bool) {
    let _ = process::kill_process(init, if confined { Signal::KILL } else { Signal::USR1 });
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

fn init(setting: &Setting, (uid, gid): (Uid, Gid), signals: &libc::sigset_t) -> io::Result<Ending> {
    let Setting { task, confined, .. } = *setting;
    // Jobs do not outlive their supervisor, because nothing would then enforce their limits.
    process::set_parent_process_death_signal(Some(if confined {
        Signal::KILL
    } else {
        Signal::USR1
    }))?;
    process::setsid()?;
    let scratch = setting.attempt_folder.join(SCRATCH);
    let (work, tmp, ruleset) = if confined {
        if !uid.is_root() {
            fs::write("/proc/self/setgroups", "deny")?;
            fs::write("/proc/self/uid_map", format!("{0} {0} 1", uid.as_raw()))?;
            fs::write("/proc/self/gid_map", format!("{0} {0} 1", gid.as_raw()))?;
        }
        if !task.network {
            raise_loopback()?;
        }
        (filesystem::WORK.into(), "/tmp".into(), Some(filesystem::enter(setting)?))
    } else {
        process::set_child_subreaper(Some(process::getpid()))?;
        (scratch.join("work"), scratch.join("tmp"), None)
    };
    process::umask(rustix::fs::Mode::from_raw_mode(0o022));

    let Some((program, arguments)) = task.command.split_first() else {
        return Ok(Ending::Exited(0));
    };
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::null()).current_dir(&work).env_clear();
    command
        .env("PATH", PATH)
        .env("HOME", &work)
        .env("TMPDIR", &tmp)
        .env("LANG", "C.UTF-8")
        .envs(task.environment.iter().cloned());
    if confined && uid.is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    let (mut ruleset, blocked) = (ruleset, *signals);
    // SAFETY: this process has one thread, so the forked child may run any code.
    unsafe {
        command.pre_exec(move || {
            libc::sigprocmask(libc::SIG_UNBLOCK, &blocked, std::ptr::null_mut());
            ruleset.take().map_or(Ok(()), filesystem::restrict)
        })
    };
    let job = match command.spawn() {
        Ok(job) => Pid::from_child(&job),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return Ok(Ending::NotStarted {
                code: 127,
                cause: format!("command not found: {program}"),
            });
        }
        Err(error) => {
            return Ok(Ending::NotStarted {
                code: 126,
                cause: format!("cannot run {program}: {error}"),
            });
        }
    };
    Ok(shepherd(job, confined, signals))
}

/// Reaps orphans and passes signals on, until the command has ended.
fn shepherd(job: Pid, confined: bool, signals: &libc::sigset_t) -> Ending {
    let signal_all = |signal: Signal| {
        if confined {
            // SAFETY: in a PID namespace of its own, -1 means only the job's processes.
            unsafe { libc::kill(-1, signal.as_raw()) };
        } else {
            let descendants =
                Processes::read().descendants(process::getpid().as_raw_nonzero().get());
            descendants
                .into_iter()
                .filter_map(Pid::from_raw)
                .for_each(|pid| _ = process::kill_process(pid, signal));
        }
    };
    let (mut ending, mut stopping) = (None, false);
    loop {
        let mut signal = 0;
        // SAFETY: both pointers are to initialised values.
        unsafe { libc::sigwait(signals, &mut signal) };
        match signal {
            libc::SIGTERM => signal_all(Signal::TERM),
            libc::SIGUSR1 => signal_all(Signal::KILL),
            _ => {}
        }
        // After a stop, children keep their grace even if the shell that started them is gone.
        stopping = (stopping || signal == libc::SIGTERM) && signal != libc::SIGUSR1;
        loop {
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid == job => {
                    ending = status
                        .exit_status()
                        .map(Ending::Exited)
                        .or(status.terminating_signal().map(Ending::Signalled));
                }
                Ok(Some(_)) => {}
                Ok(None) => break,
                Err(_) => return ending.unwrap_or(Ending::Signalled(libc::SIGKILL)),
            }
        }
        if ending.is_some() && !stopping {
            signal_all(Signal::KILL);
        }
    }
}

fn raise_loopback() -> io::Result<()> {
    let socket = rustix::net::socket(
        rustix::net::AddressFamily::UNIX,
        rustix::net::SocketType::DGRAM,
        None,
    )?;
    // SAFETY: all zeroes is a valid `ifreq`, and this request reads only its name and flags.
    let outcome = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&[b'l' as libc::c_char, b'o' as libc::c_char]);
        request.ifr_ifru.ifru_flags = libc::IFF_UP as libc::c_short;
        libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request)
    };
    if outcome == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

//! The first process of a sandbox. It builds the job's file system, and runs each task until all of
//! that task's processes are gone.

use super::{NOBODY, Setting, Status, command::Command, filesystem};
use crate::memory::Processes;
use gridlore_model::job::Ending;
use rustix::{
    fs::{Gid, Uid},
    process::{self, Pid, Signal, WaitOptions},
};
use std::{
    fs, io,
    os::{fd::AsRawFd, unix::fs::PermissionsExt},
    path::PathBuf,
};

/// `report` says whether to go on to the next task.
pub fn run(
    setting: &Setting,
    (uid, gid): (Uid, Gid),
    signals: &libc::sigset_t,
    report: &mut dyn FnMut(Status) -> bool,
) -> io::Result<()> {
    let Setting { work, rank, scratch, confined, .. } = *setting;
    // Jobs do not outlive their supervisor, because nothing would then enforce their limits.
    process::set_parent_process_death_signal(Some(if confined {
        Signal::KILL
    } else {
        Signal::USR1
    }))?;
    process::setsid()?;
    let (folders, ruleset): (Vec<PathBuf>, _) = if confined {
        if !uid.is_root() {
            fs::write("/proc/self/setgroups", "deny")?;
            fs::write("/proc/self/uid_map", format!("{0} {0} 1", uid.as_raw()))?;
            fs::write("/proc/self/gid_map", format!("{0} {0} 1", gid.as_raw()))?;
        }
        if !work.network {
            raise_loopback()?;
        }
        ([filesystem::WORK, "/tmp", "/dev/shm"].map(Into::into).into(), filesystem::enter(setting)?)
    } else {
        process::set_child_subreaper(Some(process::getpid()))?;
        (vec![scratch.join("work"), scratch.join("tmp")], None)
    };
    process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    if work.command.is_empty() || rank.is_idle {
        report(Status { ending: Ending::SUCCESS, has_next: false });
        return Ok(());
    }

    let [home, tmp] = [0, 1].map(|index| folders[index].to_string_lossy());
    let (mut words, mut path) = (work.command.clone(), work.extras.path.clone());
    if let Some(script) = &work.extras.script {
        let folder = folders[1].join(".gridlore");
        fs::create_dir(&folder)?;
        for (name, text) in [("script", script.as_str()), ("srun", include_str!("srun.sh"))] {
            fs::write(folder.join(name), text)?;
            fs::set_permissions(folder.join(name), fs::Permissions::from_mode(0o755))?;
        }
        (words[0], path) =
            (format!("{}/script", folder.display()), format!("{}:{path}", folder.display()));
    }
    words.splice(..0, work.extras.container.iter().cloned());
    let usual = [("PATH", &*path), ("HOME", &home), ("TMPDIR", &tmp), ("LANG", "C.UTF-8")];
    let (has_container, has_script) =
        (!work.extras.container.is_empty(), work.extras.script.is_some());
    let has_device =
        |name: &str| rank.devices.iter().any(|device| device.to_string_lossy().starts_with(name));
    let (own, srun) =
        (format!("{tmp}/.gridlore"), format!("() {{ '{tmp}/.gridlore/srun' \"$@\"; }}"));
    let special = [
        (has_container && fs::metadata(filesystem::FUSE).is_err(), "APPTAINER_UNSQUASH", "1"),
        (has_container && has_device("/dev/nvidia"), "APPTAINER_NV", "1"),
        (has_container && has_device("/dev/kfd"), "APPTAINER_ROCM", "1"),
        (has_container && has_script, "APPTAINERENV_PREPEND_PATH", &own),
        // A login shell sets its own path.
        (has_script && confined, "BASH_FUNC_srun%%", &srun),
    ];
    let usual = usual.into_iter().chain(
        special.into_iter().filter_map(|(applies, name, value)| applies.then_some((name, value))),
    );
    let asked =
        work.environment.iter().chain(&rank.environment).map(|(name, value)| (&**name, &**value));
    let account = (confined && uid.is_root()).then_some(NOBODY);
    let mut command = Command::new(&words, usual.chain(asked), &folders[0], account, ruleset)?;
    let count_files = || {
        folders
            .iter()
            .map(|folder| fs::read_dir(folder).map(Iterator::count).ok())
            .collect::<Vec<_>>()
    };
    let (count, first) = (work.task_count() as u32, work.tasks.as_ref().map(|tasks| tasks.start));
    let when_clean = (count > 1).then(count_files);
    for position in 0..count {
        let indexes = [
            first.map(|first| format!("GRIDLORE_INDEX={}", first + position)),
            work.extras
                .indexes
                .get(position as usize)
                .map(|index| format!("SLURM_ARRAY_TASK_ID={index}")),
        ];
        let (ending, was_stopped) = match command.spawn(indexes) {
            Ok(job) => shepherd(job, confined, signals),
            Err(error) => (not_run(&work.command[0], &error), false),
        };
        let has_next = position + 1 < count && !was_stopped && when_clean == Some(count_files());
        if !report(Status { ending, has_next }) {
            break;
        }
    }
    Ok(())
}

fn not_run(program: &str, error: &io::Error) -> Ending {
    let program: String = program.chars().take(256).collect();
    match error.kind() {
        io::ErrorKind::NotFound => {
            Ending::NotStarted { code: 127, cause: format!("command not found: {program}") }
        }
        io::ErrorKind::WouldBlock | io::ErrorKind::OutOfMemory => super::not_made(error),
        _ => Ending::NotStarted { code: 126, cause: format!("cannot run {program}: {error}") },
    }
}

/// Reaps orphans and passes signals on, until the command and all that it started have ended.
/// Also says whether it was told to stop.
fn shepherd(job: Pid, confined: bool, signals: &libc::sigset_t) -> (Ending, bool) {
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
    let (mut ending, mut has_grace, mut was_stopped) = (None, false, false);
    loop {
        let mut signal = 0;
        // SAFETY: both pointers are to initialised values.
        unsafe { libc::sigwait(signals, &mut signal) };
        match signal {
            libc::SIGTERM => signal_all(Signal::TERM),
            libc::SIGUSR1 => signal_all(Signal::KILL),
            _ => {}
        }
        was_stopped |= signal != libc::SIGCHLD;
        // After a stop, children keep their grace even if the shell that started them is gone.
        has_grace = (has_grace || signal == libc::SIGTERM) && signal != libc::SIGUSR1;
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
                Err(_) => return (ending.unwrap_or(Ending::Signalled(libc::SIGKILL)), was_stopped),
            }
        }
        if ending.is_some() && !has_grace {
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

//! What an init does while a task runs: it reaps orphans, passes signals on, and admits visitors.

use crate::{Processes, visit::Visitors, writers};
use gridlore_model::job::Ending;
use rustix::process::{self, Pid, Signal, WaitOptions};
use std::{
    fs::File,
    path::Path,
    time::{Duration, Instant},
};

/// How often it looks for visitors.
const LOOK: libc::timespec = libc::timespec { tv_sec: 0, tv_nsec: 200_000_000 };

/// SIGTERM waits this long for a moment when no checkpoint is being written.
const FINISHING: Duration = Duration::from_millis(1500);

pub struct Shepherd<'a> {
    confined: bool,
    signals: &'a libc::sigset_t,
    rank_folder: &'a Path,
    /// The working folder, and the checkpoint's folder in it.
    checkpoint: Option<(&'a Path, &'a str)>,
    torn: Vec<(String, u64)>,
    visitors: Visitors,
}

impl<'a> Shepherd<'a> {
    pub fn new(
        confined: bool,
        signals: &'a libc::sigset_t,
        rank_folder: &'a Path,
        checkpoint: Option<(&'a Path, &'a str)>,
    ) -> Self {
        Self {
            confined,
            signals,
            rank_folder,
            checkpoint,
            torn: Vec::new(),
            visitors: Visitors::of(rank_folder),
        }
    }

    fn signal_all(&self, signal: Signal) {
        if self.confined {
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
    }

    /// Sends a signal that may kill the job, and notes which files of its checkpoint that would tear.
    fn end_all(&mut self, signal: Signal) {
        let Some((work, folder)) = self.checkpoint else { return self.signal_all(signal) };
        let until =
            Instant::now() + if signal == Signal::TERM { FINISHING } else { Duration::ZERO };
        loop {
            self.signal_all(Signal::STOP);
            // A process on another core stops only when it next leaves the kernel.
            std::thread::sleep(Duration::from_millis(5));
            let mut written =
                writers::written(process::getpid().as_raw_nonzero().get(), work, folder);
            written.retain(|file| !file.is_log);
            if written.is_empty() || until <= Instant::now() {
                self.torn.extend(written.into_iter().map(|file| (file.path, file.inode)));
                let _ = writers::note_torn(self.rank_folder, &self.torn);
                self.signal_all(signal);
                return self.signal_all(Signal::CONT);
            }
            self.signal_all(Signal::CONT);
            std::thread::sleep(Duration::from_millis(40));
        }
    }

    /// Returns when the command and all that it started have ended. Also says whether it was told to stop.
    pub fn follow(
        &mut self,
        job: Pid,
        visit: &dyn Fn(Vec<String>, [File; 2]) -> Result<Pid, Ending>,
    ) -> (Ending, bool) {
        let (mut ending, mut has_grace, mut was_stopped, mut looked) =
            (None, false, false, Instant::now());
        loop {
            // SAFETY: the set and the time are initialised, and no details are asked for.
            let signal = unsafe { libc::sigtimedwait(self.signals, std::ptr::null_mut(), &LOOK) };
            match signal {
                libc::SIGTERM => self.end_all(Signal::TERM),
                libc::SIGUSR1 => self.end_all(Signal::KILL),
                _ if ending.is_none() && looked.elapsed().as_nanos() >= LOOK.tv_nsec as u128 => {
                    self.visitors.admit(visit);
                    looked = Instant::now();
                }
                _ => {}
            }
            was_stopped |= [libc::SIGTERM, libc::SIGUSR1].contains(&signal);
            // After a stop, children keep their grace even if the shell that started them is gone.
            has_grace = (has_grace || signal == libc::SIGTERM) && signal != libc::SIGUSR1;
            loop {
                match process::wait(WaitOptions::NOHANG) {
                    Ok(Some((pid, status))) => {
                        let its = status
                            .exit_status()
                            .map(Ending::Exited)
                            .or(status.terminating_signal().map(Ending::Signalled));
                        its.iter().for_each(|its| self.visitors.reaped(pid, its));
                        ending = its.filter(|_| pid == job).or(ending);
                    }
                    Ok(None) => break,
                    Err(_) => {
                        return (ending.unwrap_or(Ending::Signalled(libc::SIGKILL)), was_stopped);
                    }
                }
            }
            if ending.is_some() && !has_grace {
                self.signal_all(Signal::KILL);
            }
        }
    }
}

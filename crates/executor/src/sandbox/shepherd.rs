//! What an init does while a task runs: it reaps orphans, passes signals on, and admits visitors.

use crate::{
    Processes,
    visit::Visitors,
    writers::{self, Written},
};
use gridlore_model::job::Ending;
use rustix::process::{self, Pid, Signal, WaitOptions};
use std::{
    fs::File,
    path::Path,
    time::{Duration, Instant},
};

/// How often it looks for visitors.
const LOOK: libc::timespec = libc::timespec { tv_sec: 0, tv_nsec: 200_000_000 };

/// SIGTERM waits this long for the checkpoint to be quiet, and then until the second for a moment when none of its files is open.
const FINISHING: [Duration; 2] = [Duration::from_millis(1500), Duration::from_secs(2)];

pub struct Shepherd<'a> {
    confined: bool,
    signals: &'a libc::sigset_t,
    rank_folder: &'a Path,
    /// The working folder, and the checkpoint's folder in it.
    checkpoint: Option<(&'a Path, &'a str)>,
    torn: writers::Torn,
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
            torn: Default::default(),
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
        let began = Instant::now();
        let is_past = |stage: usize| signal != Signal::TERM || began.elapsed() >= FINISHING[stage];
        loop {
            self.signal_all(Signal::STOP);
            // A process on another core stops only when it next leaves the kernel.
            std::thread::sleep(Duration::from_millis(5));
            let written = writers::written(process::getpid().as_raw_nonzero().get(), work, folder);
            let (logs, open): (Vec<_>, Vec<_>) = written.into_iter().partition(|file| file.is_log);
            let is_restless = writers::quiet(work, folder, &logs) < writers::QUIET;
            if is_past(1) || (open.is_empty() && (!is_restless || is_past(0))) {
                self.torn.files.extend(open.into_iter().map(|file| Written {
                    is_guarded: file.is_guarded && signal == Signal::TERM,
                    ..file
                }));
                self.torn.was_restless |= is_restless;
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
                        let ending = ending.unwrap_or(Ending::Signalled(libc::SIGKILL));
                        if was_stopped && self.checkpoint.is_some() {
                            // A job that has handled the signal has also finished its checkpoint.
                            self.torn.has_finished = ending == Ending::SUCCESS;
                            self.torn.was_restless &= !self.torn.has_finished;
                            self.torn.has_crashed = matches!(ending, Ending::Exited(1))
                                || matches!(ending, Ending::Signalled(signal) if ![libc::SIGTERM, libc::SIGKILL].contains(&signal));
                            let _ = writers::note_torn(self.rank_folder, &self.torn);
                        }
                        return (ending, was_stopped);
                    }
                }
            }
            if ending.is_some() && !has_grace {
                self.signal_all(Signal::KILL);
            }
        }
    }
}

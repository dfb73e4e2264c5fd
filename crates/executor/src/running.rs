//! One attempt under the supervisor: its ranks, its tasks one after another, and their limits.

use crate::{
    Rank, Work,
    attempts::{Done, Progress},
    cores::{Cgroups, Quota},
    gateway::Gateway,
    output::Log,
    processes::Processes,
    sandbox::{self, Child, SCRATCH, Setting, Status},
};
use gridlore_model::job::{Attempt, BATCH_WINDOW, Ending, GRACE};
use rustix::process::WaitOptions;
use std::{
    io,
    path::PathBuf,
    time::{Duration, Instant},
};

/// How often a kill is repeated.
const INSIST: Duration = Duration::from_millis(250);

/// Where an attempt keeps its files.
pub struct Place {
    pub folder: PathBuf,
    /// The place of its first rank among all that use that folder.
    pub first: usize,
    pub logs: [Log; 2],
    pub progress: Option<Progress>,
}

pub struct Running {
    pub attempt: Attempt,
    /// The inits whose task is not over.
    pub ranks: Vec<(Child, Rank)>,
    /// Those that have nothing more to do, and are yet to be reaped.
    pub leaving: Vec<Child>,
    logs: [Log; 2],
    pub done: Vec<Done>,
    progress: Option<Progress>,
    /// Until when a batch may begin a task. `None` once it will begin no more.
    window: Option<Instant>,
    limit: Duration,
    /// When it is next sent a signal: SIGTERM at its limit, or SIGKILL once it is `stopped`.
    deadline: Instant,
    /// Why it is being stopped, which is also how its task ends.
    stopped: Option<Ending>,
    confined: bool,
    pub quotas: Vec<Quota>,
    has_lasted: bool,
    /// Whether its inits are to do the killing, the first time.
    has_checkpoint: bool,
}

impl Running {
    /// A rank that cannot be started ends the others.
    pub fn start(
        work: &Work,
        Place { folder, first, logs, progress }: Place,
        hidden: &[PathBuf],
        confined: bool,
    ) -> Self {
        let (attempt, now) = (work.attempt.clone(), Instant::now());
        let mut this = Self {
            ranks: Vec::new(),
            leaving: Vec::new(),
            logs,
            done: Vec::new(),
            window: work.is_batch().then(|| now + BATCH_WINDOW),
            progress,
            quotas: Vec::new(),
            has_lasted: false,
            has_checkpoint: work.extras.checkpoint.is_some(),
            limit: work.limit,
            deadline: now + work.limit,
            stopped: None,
            confined,
            attempt,
        };
        let started: io::Result<()> =
            work.ranks.iter().enumerate().try_for_each(|(number, rank)| {
                let scratch = &folder.join(SCRATCH).join((first + number).to_string());
                let child = sandbox::spawn(&Setting { work, rank, hidden, scratch, confined })?;
                this.ranks.push((child, Rank { environment: Vec::new(), ..rank.clone() }));
                Ok(())
            });
        if let Err(error) = started {
            this.stop(sandbox::not_made(&error));
        }
        this
    }

    pub fn stop(&mut self, why: Ending) {
        if self.stopped.is_none() {
            self.stop_within(why, GRACE);
        }
    }

    pub fn stop_within(&mut self, why: Ending, grace: Duration) {
        if self.stopped.is_none() {
            (self.stopped, self.deadline) = (Some(why), Instant::now() + grace);
            self.ranks.iter().for_each(|(child, _)| child.terminate());
        }
        self.deadline = self.deadline.min(Instant::now() + grace);
    }

    pub fn has_ended(&self) -> bool {
        self.ranks.is_empty()
    }

    /// Once a batch will begin no more tasks, how those before its last ended.
    pub fn closed(&self) -> Option<Vec<Ending>> {
        self.window.is_none().then(|| self.done.iter().map(|(ending, _)| ending.clone()).collect())
    }
    pub fn next_deadline(&self) -> Instant {
        self.window.map_or(self.deadline, |window| window.min(self.deadline))
    }

    fn finish_task(&mut self, ending: Ending) {
        if let Ending::NotStarted { cause, .. } = &ending {
            self.logs[1].append(format!("{cause}\n").as_bytes());
        }
        self.done.push((ending, self.logs.each_ref().map(|log| log.written)));
    }

    /// Copies output and takes endings. Says whether there was output.
    pub fn attend(&mut self, buffer: &mut [u8]) -> bool {
        let (before, mut index) = (self.logs.each_ref().map(|log| log.written), 0);
        while let Some((child, _)) = self.ranks.get_mut(index) {
            let status = child.status(buffer);
            // An init that was killed says nothing, and its processes are gone only when it is.
            let is_gone =
                status.is_none() && child.line.is_none() && child.reap(WaitOptions::NOHANG);
            let killed = || Status { ending: Ending::Signalled(libc::SIGKILL), has_next: false };
            let status = status.or_else(|| is_gone.then(killed));
            for (log, pipe) in self.logs.iter_mut().zip(&mut child.pipes) {
                while log.pump(pipe, buffer) && status.is_some() {}
            }
            let Some(Status { ending, has_next }) = status else {
                index += 1;
                continue;
            };
            let now = Instant::now();
            if has_next && self.stopped.is_none() && self.window.is_some_and(|window| now < window)
            {
                self.finish_task(ending);
                // Unless this is noted, a new supervisor would take the next task for one that never began.
                let is_noted = self
                    .progress
                    .as_mut()
                    .zip(self.done.last())
                    .is_some_and(|(progress, done)| progress.add(done).is_ok());
                self.deadline = now + self.limit;
                if !is_noted || !self.ranks[index].0.proceed() {
                    self.dismiss(index, false);
                }
                return self.logs.each_ref().map(|log| log.written) != before;
            }
            if let (Some(name), Some(reason), None) =
                (&self.ranks[index].1.name, ending.reason(), &self.stopped)
            {
                self.logs[1]
                    .append(format!("gridlore: {name} ends the job: {reason}\n").as_bytes());
            }
            self.dismiss(index, is_gone);
            if ending != Ending::SUCCESS {
                self.stop(ending);
            }
        }
        let ending = self.stopped.clone().unwrap_or(Ending::SUCCESS);
        if self.has_ended() {
            self.finish_task(ending);
        }
        self.logs.each_ref().map(|log| log.written) != before
    }

    fn dismiss(&mut self, index: usize, is_reaped: bool) {
        let (mut child, _) = self.ranks.swap_remove(index);
        (child.line, child.pipes, child.gateway) = Default::default();
        self.leaving.extend((!is_reaped).then_some(child));
    }

    /// Moving processes into a cgroup takes milliseconds, so only the jobs that last get one.
    pub fn enforce_cores(&mut self, cgroups: &Cgroups, processes: &Processes) {
        // The first look passes a job over, so that a stream of short ones is not held up.
        if !std::mem::replace(&mut self.has_lasted, true) {
            return;
        }
        for (child, rank) in self.ranks.iter_mut().filter(|(_, rank)| rank.cores > 0) {
            let init = child.pid.as_raw_nonzero().get();
            self.quotas
                .extend(cgroups.limit(init, processes, std::mem::take(&mut rank.cores)).ok());
        }
    }

    /// Says whether that closed a batch's window.
    pub fn enforce_limits(&mut self, now: Instant, processes: Option<&Processes>) -> bool {
        let is_over = |(child, rank): &(Child, Rank)| {
            rank.memory.filter(|limit| {
                processes
                    .is_some_and(|all| all.use_more_than(child.pid.as_raw_nonzero().get(), *limit))
            })
        };
        if let Some(limit) = processes.and_then(|_| self.ranks.iter().find_map(is_over)) {
            self.stopped.get_or_insert(Ending::OutOfMemory(limit));
            self.deadline = now;
        }
        for ((child, _), processes) in self.ranks.iter_mut().zip(processes.into_iter().cycle()) {
            child.meter.note(now, processes, child.pid.as_raw_nonzero().get(), &child.folder);
            child.gateway.iter_mut().for_each(Gateway::look);
        }
        if self.deadline <= now
            && self.stopped.is_some()
            && std::mem::take(&mut self.has_checkpoint)
        {
            self.ranks.iter().for_each(|(child, _)| child.have_killed());
            self.deadline = now + INSIST * 8;
        } else if self.deadline <= now && self.stopped.is_some() {
            self.ranks.iter().for_each(|(child, _)| sandbox::kill(child.pid, self.confined));
            self.deadline = now + INSIST;
        } else if self.deadline <= now {
            self.stop(Ending::TimeLimit(self.limit));
        }
        self.window.take_if(|window| *window <= now).is_some()
    }
}

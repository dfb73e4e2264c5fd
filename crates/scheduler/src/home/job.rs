//! A job at its home. A plain job is an array of one task.
//!
//! The journal has the submission and each attempt. All else here follows from those.

use super::{attempt::Try, utility::Wishes};
use crate::{Time, Unit};
use gridlore_model::{
    job::{Ask, Ending, Launch},
    money::{Credits, Rate},
    request::Bounds,
};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, ops::Range, sync::Arc, time::Duration};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Span {
    pub unit: Unit,
    /// How many times as long the job takes, and may take, across sites.
    pub stretch: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub ask: Arc<Ask>,
    /// The user's own words for the machines that it needs.
    pub condition: String,
    pub launch: Arc<Launch>,
    pub array: Option<u32>,
    /// The most tasks that may run at once.
    pub throttle: Option<u32>,
    /// For each task.
    pub retries: u32,
    /// Whether it must not start again after a site has taken its machine back.
    pub no_restart: bool,
    pub wishes: Wishes,
    /// The lowest rate at which it could run anywhere when it was submitted.
    pub least_rate: Rate,
    /// How long after its submission it may start.
    pub begin: Duration,
    /// Whether it may be divided between sites at will.
    pub span: Option<Span>,
    /// For a request for groups, what must hold between a machine of each and one of each.
    pub bounds: Option<Vec<Vec<Bounds>>>,
    pub part: Option<Part>,
    /// The only site that it queues at for a while, if that takes it.
    pub favourite: Option<(gridlore_model::SiteName, Duration)>,
}

/// Which of a workflow's jobs a job is. Its outputs stay where they are made.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub workflow: u64,
    pub step: u32,
    pub round: u32,
}

impl Spec {
    /// A job of one task, at one site, with no retry.
    pub fn plain(ask: Ask, launch: Arc<Launch>) -> Self {
        let (condition, array, throttle, retries, begin, span, bounds) = Default::default();
        Self {
            ask: Arc::new(ask),
            condition,
            launch,
            array,
            throttle,
            retries,
            no_restart: false,
            part: None,
            favourite: None,
            wishes: Wishes::default(),
            least_rate: Rate::ZERO,
            begin,
            span,
            bounds,
        }
    }

    /// How many units a site must have for the whole job.
    pub fn units(&self) -> u32 {
        self.units_of(&self.ask)
    }

    pub(super) fn units_of(&self, ask: &Ask) -> u32 {
        match (self.span, ask.demands.first()) {
            (Some(Span { unit: Unit::Cores, .. }), Some(only)) => only.resources.cores.unwrap_or(1),
            _ => ask.machines(),
        }
    }
}
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Submission {
    pub number: u64,
    pub spec: Arc<Spec>,
    pub at: Time,
    pub cancelled: Option<Time>,
    /// Whether it was cancelled because its budget is used up.
    pub is_broke: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Tasks {
    /// The start and end of each range of tasks that wait.
    pending: BTreeMap<u32, u32>,
    pub waiting: u32,
    pub succeeded: u32,
    /// Those that have not succeeded and will not be tried again, and how many of them were cancelled or lost.
    pub failed: u32,
    pub cancelled: u32,
    pub lost: u32,
    /// The first and last of each range of those that were not cancelled.
    pub failures: BTreeMap<u32, u32>,
    pub first_failure: Option<(u32, Ending)>,
    pub retries_used: u32,
    pub preemptions: u32,
    retried: BTreeMap<u32, u32>,
    /// How many have ended, and how long they took together.
    timed: (u32, Duration),
}

impl Tasks {
    pub(super) fn add(&mut self, tasks: Range<u32>) {
        if !tasks.is_empty() {
            self.waiting += tasks.len() as u32;
            let end = self.pending.remove(&tasks.end).unwrap_or(tasks.end);
            self.pending.insert(tasks.start, end);
        }
    }

    fn remove(&mut self, tasks: &Range<u32>) {
        while let Some((&start, &end)) =
            self.pending.range(..tasks.end).next_back().filter(|(_, end)| **end > tasks.start)
        {
            self.pending.remove(&start);
            self.waiting -= end - start;
            self.add(tasks.end..end);
            self.add(start..tasks.start);
        }
    }

    /// Takes up to `most` of the first tasks that wait.
    pub(super) fn take(&mut self, most: u32) -> Option<Range<u32>> {
        let (&start, &end) = self.pending.first_key_value()?;
        let tasks = start..end.min(start + most);
        self.remove(&tasks);
        Some(tasks)
    }

    pub(super) fn mean_time(&self) -> Option<Duration> {
        self.timed.1.checked_div(self.timed.0)
    }

    pub fn is_waiting(&self, task: u32) -> bool {
        self.pending.range(..=task).next_back().is_some_and(|(_, end)| task < *end)
    }

    /// The task that is granted next.
    pub fn next(&self) -> Option<u32> {
        self.pending.keys().next().copied()
    }

    pub fn retries_of(&self, task: u32) -> u32 {
        *self.retried.get(&task).unwrap_or(&0)
    }

    /// Counts the endings of an attempt's tasks, past the first `counted`. If it is over, the tasks
    /// that it never began wait again, at no cost.
    fn settle(&mut self, tried: &Try, counted: usize, spec: &Spec) {
        let endings = tried.endings();
        if tried.ended_at().is_some() {
            self.add(tried.tasks.start + endings.len() as u32..tried.tasks.end);
            self.timed = (self.timed.0 + endings.len() as u32, self.timed.1 + tried.ran());
        }
        for (task, ending) in tried.tasks.clone().zip(endings).skip(counted) {
            if ending == Ending::SUCCESS {
                self.succeeded += 1;
            } else if matches!(ending, Ending::Preempted(_)) && !spec.no_restart {
                self.preemptions += 1;
                self.add(task..task + 1);
            } else if ending.may_be_retried() && self.retries_of(task) < spec.retries {
                *self.retried.entry(task).or_default() += 1;
                self.retries_used += 1;
                self.add(task..task + 1);
            } else {
                self.failed += 1;
                self.cancelled += u32::from(ending == Ending::Cancelled);
                self.lost += u32::from(matches!(ending, Ending::Lost(_)));
                if ending != Ending::Cancelled {
                    let last = self.failures.remove(&(task + 1)).unwrap_or(task);
                    let before = self
                        .failures
                        .range(..task)
                        .next_back()
                        .filter(|(_, end)| **end + 1 == task);
                    self.failures.insert(before.map_or(task, |(first, _)| *first), last);
                }
                self.first_failure.take_if(|(first, _)| task < *first);
                self.first_failure.get_or_insert((task, ending));
            }
        }
    }
}

#[derive(Clone, Debug)]
pub struct Job {
    pub submission: Submission,
    /// Its attempts, of which the first has the number 1.
    pub tries: Vec<Try>,
    pub tasks: Tasks,
    /// How many attempts are not over.
    pub open: u32,
    /// When the last of the others ended.
    last_end: Time,
    /// What its attempts have cost, or may yet.
    pub(super) committed: Credits,
}

impl Job {
    pub(super) fn new(submission: Submission, tries: Vec<Try>) -> Self {
        let (open, last_end) = (tries.len() as u32, submission.at);
        let committed = tries.iter().map(|tried| tried.commitment(&submission.spec)).sum();
        let mut this =
            Self { committed, submission, tries, tasks: Tasks::default(), open, last_end };
        this.tasks.add(0..this.spec().array.unwrap_or(1));
        for index in 0..this.tries.len() {
            this.tasks.remove(&this.tries[index].tasks);
            this.settle(index, 0);
        }
        this
    }
    pub fn spec(&self) -> &Arc<Spec> {
        &self.submission.spec
    }

    /// Counts what is new of an attempt that was not over, of whose endings so many were counted.
    pub(super) fn settle(&mut self, index: usize, counted: usize) {
        self.tasks.settle(&self.tries[index], counted, &self.submission.spec);
        if let Some(at) = self.tries[index].ended_at() {
            (self.last_end, self.open) = (self.last_end.max(at), self.open - 1);
        }
    }
    pub fn is_waiting(&self) -> bool {
        self.tasks.waiting > 0 && self.submission.cancelled.is_none()
    }

    pub fn committed(&self) -> Credits {
        self.committed
    }

    /// What its budget has left to commit.
    pub(super) fn funds(&self) -> Credits {
        self.spec().wishes.budget.map_or(Credits::UNLIMITED, |budget| budget - self.committed)
    }

    /// How many tasks that pays for at this rate.
    pub(super) fn affordable(&self, rate: Rate) -> u32 {
        let Some(_) = self.spec().wishes.budget.filter(|_| rate > Rate::ZERO) else {
            return u32::MAX;
        };
        (self.funds().spread_over(self.spec().ask.limit).0 / rate.0).try_into().unwrap_or(u32::MAX)
    }

    /// How many more tasks could be granted now, at no less than this rate.
    pub(super) fn wanted(&self, least: Rate) -> u32 {
        let room = self.spec().throttle.map_or(u32::MAX, |most| most.saturating_sub(self.open));
        if self.is_waiting() { self.tasks.waiting.min(room).min(self.affordable(least)) } else { 0 }
    }

    pub fn has_ended(&self) -> bool {
        self.open == 0 && !self.is_waiting()
    }

    /// An array ends as its first task that failed.
    pub fn ended(&self) -> Option<(Time, Ending)> {
        let (Tasks { waiting, failed, first_failure, .. }, at) = (&self.tasks, self.last_end);
        let is_cut_short = *waiting > 0 || (*failed > 0 && self.spec().array.is_some());
        self.has_ended().then(|| match (self.submission.cancelled, first_failure) {
            (Some(_), _)
                if self.submission.is_broke
                    && self.spec().array.is_none()
                    && let Some(ending) =
                        self.tries.last().and_then(|tried| tried.ending_of(0)) =>
            {
                (at, ending)
            }
            (Some(cancelled), _) if self.submission.is_broke => (
                at.max(cancelled),
                Ending::Evicted(format!(
                    "its budget has {} credits left, too few for another run to its time limit",
                    self.funds()
                )),
            ),
            (Some(cancelled), _) if is_cut_short => (at.max(cancelled), Ending::Cancelled),
            (_, Some((_, ending))) => (at, ending.clone()),
            (_, None) => (at, Ending::SUCCESS),
        })
    }
}

//! How far a workflow has come, and what follows from each task's end. No I/O.

use crate::api::{TaskStatus, WorkflowStatus};
use gridlore_files::is_within;
use gridlore_model::{
    SiteName, UserName,
    job::{Ending, JobId, Loan, Tree},
    money::Credits,
};
use gridlore_workflow::{Graph, Workflow};
use serde::{Deserialize, Serialize};
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::SystemTime,
};

/// How often a task is tried again for faults that are not its own.
const MAX_MISHAPS: u32 = 10;

/// What never changes.
#[derive(Serialize, Deserialize)]
pub struct Charter {
    pub user: UserName,
    pub at: SystemTime,
    pub workflow: Workflow,
    pub inputs: Option<Tree>,
    /// For each step, a hash of all that decides its outputs, and the bytes that it reads of `inputs`.
    pub prints: Vec<([u8; 32], u64)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum State {
    #[default]
    Waiting,
    /// It has a job.
    Open,
    /// Where its outputs are.
    Done(Vec<Loan>),
    Failed(String),
    Skipped(String),
    Cancelled,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Record {
    pub state: State,
    /// How many of its jobs are over and dealt with. Its next or present job has this round.
    pub round: u32,
    pub job: Option<u64>,
    pub site: Option<SiteName>,
    pub times: [Option<SystemTime>; 2],
    /// What its jobs have cost, and what of that is only set aside for the present one.
    pub spent: Credits,
    pub held: Credits,
    pub failures: u32,
    pub mishaps: u32,
    /// The sites that have let it down.
    pub shunned: Vec<SiteName>,
    /// Why it is tried again, or waits.
    pub note: Option<String>,
}

/// A workflow's summary, which is saved with its records and outlasts them in memory.
pub type Summary = WorkflowStatus;

pub struct Progress {
    pub charter: Arc<Charter>,
    pub graph: Arc<Graph>,
    pub records: Vec<Record>,
    pub summary: Summary,
    pub is_cancelled: bool,
    pub unsaved: BTreeSet<usize>,
    /// The jobs to cancel, once the records that disown them are saved.
    pub abandoned: Vec<u64>,
    pub open: BTreeSet<usize>,
    /// The steps that have become ready since they were last taken.
    pub fresh: Vec<usize>,
    pub waiting: usize,
    /// The sum over the records.
    pub spent: Credits,
    lacking: Vec<usize>,
}

impl Record {
    pub fn is_unfinished(&self) -> bool {
        matches!(self.state, State::Waiting | State::Open)
    }

    pub fn made(&self) -> &[Loan] {
        if let State::Done(made) = &self.state { made } else { &[] }
    }

    fn state_name(&self) -> &'static str {
        match self.state {
            State::Waiting => "waiting",
            State::Open if self.times[0].is_none() => "queued",
            State::Open => "running",
            State::Done(_) => "succeeded",
            State::Failed(_) => "failed",
            State::Skipped(_) => "skipped",
            State::Cancelled => "cancelled",
        }
    }
}

impl Progress {
    pub fn new(charter: Charter, graph: Graph, records: Vec<Record>, summary: Summary) -> Self {
        let (unsaved, abandoned, open, fresh, waiting, lacking) = Default::default();
        let (charter, graph, is_cancelled) =
            (Arc::new(charter), Arc::new(graph), summary.state == "cancelled");
        let mut this = Self {
            charter,
            graph,
            records,
            summary,
            is_cancelled,
            unsaved,
            abandoned,
            open,
            fresh,
            waiting,
            lacking,
            spent: Credits::ZERO,
        };
        this.recount();
        this
    }

    /// Says what a step's present job has cost, or may. That stands if the job is given up.
    pub fn hold(&mut self, step: usize, amount: Credits) {
        let record = self.change(step);
        let before = std::mem::replace(&mut record.held, amount);
        record.spent = record.spent - before + amount;
        self.spent = self.spent - before + amount;
    }

    pub fn recount(&mut self) {
        self.spent = self.records.iter().map(|record| record.spent).sum();
        let is_done = |step: usize| matches!(self.records[step].state, State::Done(_));
        let records = &self.records;
        let in_state =
            |state: State| (0..records.len()).filter(move |step| records[*step].state == state);
        let lacking = self
            .graph
            .nodes
            .iter()
            .map(|node| node.parents.iter().filter(|edge| !is_done(edge.0)).count())
            .collect();
        let (open, waiting): (_, Vec<_>) =
            (in_state(State::Open).collect(), in_state(State::Waiting).collect());
        (self.lacking, self.open, self.waiting, self.fresh) =
            (lacking, open, waiting.len(), waiting);
    }

    pub fn is_ready(&self, step: usize) -> bool {
        self.lacking[step] == 0 && self.records[step].state == State::Waiting
    }

    pub fn change(&mut self, step: usize) -> &mut Record {
        self.unsaved.insert(step);
        &mut self.records[step]
    }

    pub fn set(&mut self, step: usize, state: State) {
        let (is_waiting, is_open, is_done) =
            (state == State::Waiting, state == State::Open, matches!(state, State::Done(_)));
        let old = std::mem::replace(&mut self.change(step).state, state);
        self.waiting = self.waiting + usize::from(is_waiting) - usize::from(old == State::Waiting);
        self.fresh.extend(is_waiting.then_some(step));
        if is_open {
            self.open.insert(step);
        } else if self.open.remove(&step) {
            let record = &mut self.records[step];
            (record.round, record.held) = (record.round + 1, Credits::ZERO);
            record.times[1] = record.times[1].or(record.times[0].map(|_| SystemTime::now()));
        }
        if is_done != matches!(old, State::Done(_)) {
            for (child, _) in &self.graph.children[step] {
                self.lacking[*child] =
                    if is_done { self.lacking[*child] - 1 } else { self.lacking[*child] + 1 };
                self.fresh.extend((self.lacking[*child] == 0).then_some(*child));
            }
        }
    }

    /// Ends a step without outputs, and skips all that waits for it.
    pub fn give_up(&mut self, step: usize, state: State) {
        let what = if state == State::Cancelled { "was cancelled" } else { "failed" };
        let (graph, mut next) = (self.graph.clone(), vec![step]);
        let reason = format!("it needs `{}`, which {what}", graph.nodes[step].id);
        self.set(step, state);
        while let Some(parent) = next.pop() {
            for &(child, _) in &graph.children[parent] {
                if self.records[child].state == State::Waiting {
                    self.set(child, State::Skipped(reason.clone()));
                    next.push(child);
                }
            }
        }
    }

    /// A step whose job has come to nothing through no fault of its own.
    pub fn try_again(&mut self, step: usize, why: String, shunned: Option<SiteName>) {
        let record = self.change(step);
        record.shunned.extend(shunned);
        record.mishaps += 1;
        if record.mishaps > MAX_MISHAPS {
            return self.give_up(
                step,
                State::Failed(format!("it was tried {} times, and lastly {why}", MAX_MISHAPS + 1)),
            );
        }
        record.note = Some(format!("it was tried again, because {why}"));
        self.wait_again(step);
    }

    fn wait_again(&mut self, step: usize) {
        self.set(step, State::Waiting);
        let is_beyond_hope = |(parent, _): &&(usize, f64)| {
            !self.records[*parent].is_unfinished()
                && !matches!(self.records[*parent].state, State::Done(_))
        };
        if let Some(&(parent, _)) = self.graph.nodes[step].parents.iter().find(is_beyond_hope) {
            self.give_up(
                step,
                State::Skipped(format!(
                    "it needs `{}`, which could not be run again",
                    self.graph.nodes[parent].id
                )),
            );
        }
    }

    pub fn fail(&mut self, step: usize, why: String) {
        let retries = self.charter.workflow.steps[step].retries;
        let record = self.change(step);
        record.failures += 1;
        if record.failures > retries {
            return self.give_up(step, State::Failed(why));
        }
        record.shunned.extend(record.site.clone());
        record.note = Some(format!("it was retried, because {why}"));
        self.wait_again(step);
    }

    pub fn take_ending(&mut self, step: usize, ending: &Ending) {
        let (why, site) = (ending.reason().unwrap_or_default(), self.records[step].site.clone());
        match ending {
            Ending::Cancelled => self.give_up(step, State::Cancelled),
            Ending::Lost(_)
            | Ending::Evicted(_)
            | Ending::Preempted(_)
            | Ending::NotStarted { code: 125, .. } => self.try_again(step, why, site),
            _ => self.fail(step, why),
        }
    }

    /// Has the files that are lost made again, as far as a step that has not run needs them. Says whether any were.
    pub fn remake(&mut self, is_lost: impl Fn(usize, &Loan) -> bool) -> bool {
        let (graph, charter, before) = (self.graph.clone(), self.charter.clone(), self.waiting);
        for &step in graph.order.iter().rev() {
            let is_needy = self.records[step].state == State::Waiting;
            for (path, maker) in charter.workflow.steps[step].inputs.iter().filter(|_| is_needy) {
                let Some(maker) = *maker else { continue };
                let lost =
                    lender(self.records[maker].made(), path).filter(|loan| is_lost(maker, loan));
                if let Some(site) = lost.map(|loan| loan.site.clone()) {
                    self.change(maker).note =
                        Some(format!("it ran again, because {path} was lost at {site}"));
                    self.wait_again(maker);
                }
            }
        }
        self.waiting != before
    }

    /// What a step that is ready reads, and from where.
    pub fn loans(&self, step: usize, home: &SiteName) -> Vec<Loan> {
        let (mut all, bytes) = (BTreeMap::new(), self.charter.prints[step].1);
        let own = self.charter.inputs.clone().map(|tree| Loan {
            site: home.clone(),
            tree,
            paths: Vec::new(),
            bytes,
        });
        for (path, maker) in &self.charter.workflow.steps[step].inputs {
            if let Some(from) =
                maker.map_or(own.as_ref(), |maker| lender(self.records[maker].made(), path))
            {
                let empty = || Loan {
                    site: from.site.clone(),
                    tree: from.tree.clone(),
                    paths: Vec::new(),
                    bytes: from.bytes,
                };
                all.entry((*maker, from.paths.first()))
                    .or_insert_with(empty)
                    .paths
                    .push(path.clone());
            }
        }
        all.into_values().collect()
    }

    pub fn cancel(&mut self, only: Option<usize>) {
        self.is_cancelled |= only.is_none() && self.summary.ended.is_none();
        for step in only.map_or(0..self.records.len(), |step| step..step + 1) {
            if self.records[step].is_unfinished() {
                self.abandoned.extend(self.records[step].job.filter(|_| self.open.contains(&step)));
                if only.is_some() {
                    self.give_up(step, State::Cancelled)
                } else {
                    self.set(step, State::Cancelled)
                }
            }
        }
    }

    /// Fails all that has not finished.
    pub fn break_off(&mut self, why: String) {
        for step in 0..self.records.len() {
            if self.records[step].is_unfinished() {
                self.abandoned.extend(self.records[step].job.filter(|_| self.open.contains(&step)));
                self.give_up(step, State::Failed(why.clone()));
            }
        }
    }

    pub fn status(&self, home: &SiteName, with_tasks: bool) -> WorkflowStatus {
        let (mut status, steps) = (self.summary.clone(), &self.charter.workflow.steps);
        status.counts.clear();
        status.cost = self.records.iter().map(|record| record.spent - record.held).sum();
        let mut counts = BTreeMap::new();
        for (step, record) in steps.iter().zip(&self.records) {
            *counts.entry(record.state_name()).or_default() += step.tasks.len();
            let reason = || match &record.state {
                State::Failed(why) | State::Skipped(why) => Some(why.clone()),
                _ => record.note.clone(),
            };
            status.tasks.extend(step.tasks.iter().filter(|_| with_tasks).map(|task| TaskStatus {
                name: task.name.clone(),
                state: record.state_name().into(),
                reason: reason(),
                job: record.job.map(|number| JobId { home: home.clone(), number }),
                site: record.site.clone(),
                times: record.times,
                jobs: record.round + u32::from(record.state == State::Open),
            }));
        }
        let failure =
            steps.iter().zip(&self.records).find_map(|(step, record)| match &record.state {
                State::Failed(why) => Some(format!("task `{}` failed: {why}", step.name())),
                State::Cancelled if !self.is_cancelled => {
                    Some(format!("task `{}` was cancelled", step.name()))
                }
                _ => None,
            });
        status.state = match () {
            () if self.is_cancelled => "cancelled",
            () if status.ended.is_none() => "running",
            () if failure.is_some() => "failed",
            () => "succeeded",
        }
        .into();
        (status.reason, status.counts) = (
            failure.or(status.reason),
            counts.into_iter().map(|(state, count)| (state.into(), count)).collect(),
        );
        status
    }
}

pub fn lender<'a>(made: &'a [Loan], path: &str) -> Option<&'a Loan> {
    match made {
        [only] => Some(only),
        _ => made.iter().find(|loan| loan.paths.iter().any(|output| is_within(path, output))),
    }
}

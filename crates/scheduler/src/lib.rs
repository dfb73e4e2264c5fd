//! The decentralized scheduler of one site, as a state machine with no I/O and no clock.
//!
//! A job's home files *tickets* at candidate sites. A site that can start the job holds the room
//! briefly and *offers*; the home *grants* one offer and withdraws the rest. Messages may be lost,
//! repeated or reordered. An attempt starts at most once, because a grant names one hold, and a hold
//! that is used or gone never comes back.
//!
//! The caller must save a [`Step`]'s records before it acts on anything else in it.

mod calendar;
mod home;
mod inventory;
mod protocol;
mod provider;

pub use home::{Job, Phase, Waiting};
pub use inventory::Inventory;
pub use protocol::{Message, Placement};
pub use provider::{Reserved, Run};

use gridlore_model::{
    SiteName,
    job::{Ask, Attempt, Ending, JobId, Launch},
};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// A moment on this site's own clock, which never goes back. It is never sent to another site.
pub type Time = Duration;

pub enum Event {
    Message(SiteName, Message),
    /// The sites that could run a job, best first.
    Candidates(u64, Vec<SiteName>),
    Cancel(u64),
    /// The executor reports that an attempt and all its processes are gone, and since when.
    Ended(Attempt, Ending, Duration),
    Inventory(Inventory),
    /// Another site has restarted, and so has forgotten its tickets.
    Restarted(SiteName),
}

/// A change to the journal.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Record {
    Job(Box<Job>),
    ForgetJob(u64),
    Run(Box<Run>),
    ForgetRun(Attempt),
    Reserved(Box<Reserved>),
    ForgetReserved(JobId),
}

/// What the records add up to.
#[derive(Clone, Default)]
pub struct Journal {
    pub jobs: Vec<Job>,
    pub runs: Vec<Run>,
    pub reserved: Vec<Reserved>,
}

#[derive(Debug, Default)]
pub struct Step {
    pub records: Vec<Record>,
    /// Some may be to this site itself.
    pub messages: Vec<(SiteName, Message)>,
    pub start: Vec<Run>,
    pub stop: Vec<Attempt>,
    /// Jobs whose candidates should be looked up again.
    pub discover: Vec<(u64, Ask)>,
}

pub struct Scheduler {
    home: home::Home,
    provider: provider::Provider,
}

impl Scheduler {
    /// Resumes from the journal. `generation` must differ from that of every earlier start. The
    /// first event must be the inventory.
    pub fn new(
        site: SiteName,
        generation: u64,
        now: Time,
        Journal { jobs, runs, reserved }: Journal,
    ) -> Self {
        Self {
            home: home::Home::new(site.clone(), now, jobs),
            provider: provider::Provider::new(site, generation, now, runs, reserved),
        }
    }

    pub fn submit(
        &mut self,
        now: Time,
        ask: Ask,
        condition: String,
        launch: Launch,
        candidates: Vec<SiteName>,
        step: &mut Step,
    ) -> Option<JobId> {
        self.home.submit(now, ask, condition, launch, candidates, step)
    }

    pub fn handle(&mut self, now: Time, event: Event, step: &mut Step) {
        match event {
            Event::Message(from, message) if message.is_for_home() => {
                self.home.receive(now, &from, message, step)
            }
            Event::Message(from, message) => self.provider.receive(now, &from, message, step),
            Event::Candidates(job, sites) => self.home.set_candidates(now, job, sites),
            Event::Cancel(job) => self.home.cancel(now, job, step),
            Event::Ended(attempt, ending, ago) => {
                self.provider.ended(now, &attempt, ending, ago, step)
            }
            Event::Inventory(inventory) => self.provider.set_inventory(inventory),
            Event::Restarted(site) => self.home.refile(now, &site),
        }
    }

    /// Does what is due, and returns when to call again. Call it after each batch of events too.
    pub fn advance(&mut self, now: Time, step: &mut Step) -> Option<Time> {
        self.home.advance(now, step).into_iter().chain(self.provider.advance(now, step)).min()
    }

    pub fn job(&self, number: u64) -> Option<&Job> {
        self.home.jobs.get(&number)
    }

    pub fn jobs(&self) -> impl DoubleEndedIterator<Item = &Job> {
        self.home.jobs.values()
    }

    /// Why a job that has not ended is where it is.
    pub fn waiting(&self, now: Time, number: u64) -> Option<Waiting> {
        self.home.waiting(now, number)
    }

    /// The attempts that hold room here.
    pub fn running(&self) -> impl Iterator<Item = &Run> {
        self.provider.running()
    }
}

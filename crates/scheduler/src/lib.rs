//! The decentralized scheduler of one site, as a state machine with no I/O and no clock.
//!
//! A job's home files *tickets* at candidate sites. A site that can start the job holds the room
//! briefly and *offers*; the home *grants* one offer and withdraws the rest. Messages may be lost,
//! repeated or reordered. An attempt starts at most once, because a grant names one hold, and a hold
//! that is used or gone never comes back.
//!
//! The caller must save a [`Step`]'s changes before it acts on anything else in it.

mod agenda;
mod home;
mod journal;
pub mod ledger;
mod links;
mod protocol;
mod provider;

pub use home::{
    Appraisal, Bid, Candidate, Candidates, Home, Job, Layout, Leg, MAX_ACTIVE_JOBS,
    MAX_SPANNED_SITES, Part, Preference, Span, Spec, Tasks, Try, Waiting, Wishes,
};
pub use journal::{Change, Key, Record};
pub use protocol::{Host, Message, Placement, Progress, Serial, TicketId, ToHome, Unit};
pub use provider::{
    CreditLimits, Forecast, Inventory, Load, LocalTerms, PilotJob, PilotNews, Policy, Provider,
    Queueing, Run, Timetable, Vacancy, Withheld, least_rate,
};

use gridlore_model::{
    SiteName, UserName,
    job::{Attempt, Ending, JobId},
};
use ledger::{Ledger, Notary};
use links::Links;
use std::{sync::Arc, time::Duration};

/// A moment on this site's own clock, which never goes back. It is never sent to another site.
pub type Time = Duration;

/// How often a peer asks the sites that it has business with whether they are there.
pub const HEARTBEAT: Duration = Duration::from_secs(10);

#[expect(clippy::large_enum_variant, reason = "each is handled at once")]
pub enum Event {
    /// If it names a user of a third site, the caller has checked that the sender may act for them.
    Message(SiteName, Message),
    /// One that has failed that check.
    Unvouched(SiteName, Message),
    /// Where a job could run now.
    Candidates(u64, Arc<Candidates>),
    Cancel(u64),
    /// A batch is running its last task. These are the endings of those before it.
    Closed(Attempt, Vec<Ending>),
    /// An attempt and all its processes are gone: how each task that it began ended, and since when.
    Ended(Attempt, Vec<Ending>, Duration),
    Inventory(Inventory),
    /// From the site's batch system: news of a pilot, and what all its jobs have of each machine.
    Pilot(Serial, PilotNews),
    Occupancy(Vec<Placement>),
    /// Another site has restarted, so what it has not answered is worth saying again at once.
    Restarted(SiteName),
}

/// Something that the rest of the peer may want to know.
#[derive(Debug)]
pub enum Note {
    Refused(JobId, UserName, String),
    /// An attempt has ended at this site.
    Ended(Box<Run>),
    /// An attempt of one of this site's own jobs has ended, and has outputs to bring home.
    Finished(Attempt),
}

#[derive(Debug, Default)]
pub struct Step {
    pub changes: Vec<Change>,
    /// To be saved with the changes, and kept for good.
    pub receipts: Vec<ledger::Entry>,
    pub messages: Vec<(SiteName, Message)>,
    pub start: Vec<Run>,
    pub stop: Vec<Run>,
    pub notes: Vec<Note>,
}

/// What both roles of a site need while they handle one event.
struct Turn<'a> {
    now: Time,
    step: &'a mut Step,
    links: &'a mut Links,
    ledger: &'a mut Ledger,
    last_serial: &'a mut Serial,
}

impl Turn<'_> {
    fn send(&mut self, to: &SiteName, message: impl Into<Message>) {
        self.step.messages.push((to.clone(), message.into()));
    }

    fn save(&mut self, record: Record) {
        self.step.changes.push(Change::Save(record));
    }

    fn forget(&mut self, key: Key) {
        self.step.changes.push(Change::Forget(key));
    }

    fn serial(&mut self) -> Serial {
        self.last_serial.1 += 1;
        *self.last_serial
    }

    fn silence(&self, site: &SiteName) -> Duration {
        self.links.silence(self.now, site)
    }
}

pub struct Scheduler {
    site: SiteName,
    home: Home,
    provider: Provider,
    links: Links,
    ledger: Ledger,
    last_serial: Serial,
    /// Scratch space for what this site says to itself.
    own_messages: Vec<Message>,
}

impl Scheduler {
    /// Resumes from the journal. `generation` must be higher than at every earlier start. Without a
    /// `heartbeat`, a site that has died is noticed only when it owes an answer.
    pub fn new(
        site: SiteName,
        generation: u64,
        heartbeat: Option<Duration>,
        now: Time,
        journal: impl IntoIterator<Item = Record>,
        notary: Box<dyn Notary>,
    ) -> Self {
        let (mut submissions, mut tries, mut tickets, mut runs, mut accounts) = Default::default();
        for record in journal {
            match record {
                Record::Submission(submission) => Vec::push(&mut submissions, submission),
                Record::Try(tried) => Vec::push(&mut tries, tried),
                Record::Ticket(ticket) => Vec::push(&mut tickets, ticket),
                Record::Run(run) => Vec::push(&mut runs, run),
                Record::Account(parties, account) => Vec::push(&mut accounts, (parties, account)),
            }
        }
        Self {
            home: Home::new(site.clone(), now, submissions, tries),
            provider: Provider::new(site.clone(), now, tickets, runs),
            links: Links::new(heartbeat),
            ledger: Ledger::new(notary, accounts),
            last_serial: (generation, 0),
            own_messages: Vec::new(),
            site,
        }
    }

    fn turn<'a>(
        &'a mut self,
        now: Time,
        step: &'a mut Step,
    ) -> (&'a mut Home, &'a mut Provider, Turn<'a>) {
        let turn = Turn {
            now,
            step,
            links: &mut self.links,
            ledger: &mut self.ledger,
            last_serial: &mut self.last_serial,
        };
        (&mut self.home, &mut self.provider, turn)
    }

    /// `None` if too many jobs are waiting.
    pub fn submit(
        &mut self,
        now: Time,
        spec: Spec,
        candidates: Arc<Candidates>,
        step: &mut Step,
    ) -> Option<JobId> {
        let (home, _, mut turn) = self.turn(now, step);
        home.submit(spec, candidates, &mut turn)
    }

    pub fn handle(&mut self, now: Time, event: Event, step: &mut Step) {
        let (home, provider, mut turn) = self.turn(now, step);
        let turn = &mut turn;
        match event {
            Event::Message(from, message) => {
                if turn.links.hear(now, &from) {
                    home.hurry(&from, false, turn);
                    provider.reconsider();
                }
                match message {
                    Message::ToHome(message) => home.receive(&from, message, turn),
                    Message::ToSite(message) => provider.receive(&from, message, turn),
                    Message::Ping => turn.send(&from, Message::Pong(provider.purged)),
                    Message::Pong(purged) => home.hear_of_purge(&from, purged, turn),
                }
            }
            Event::Unvouched(from, message) => provider::turn_away(&from, message, turn),
            Event::Candidates(job, candidates) => home.set_candidates(job, candidates, turn),
            Event::Cancel(job) => home.cancel(job, turn),
            Event::Closed(attempt, early) => provider.close(&attempt, early, turn),
            Event::Ended(attempt, endings, ago) => provider.end(&attempt, endings, ago, turn),
            Event::Inventory(inventory) => provider.set_inventory(inventory, turn),
            Event::Pilot(pilot, news) => provider.hear_of_pilot(pilot, news, turn),
            Event::Occupancy(used) => provider.occupy(now, &used),
            Event::Restarted(site) => home.hurry(&site, true, turn),
        }
    }

    /// Does what is due, and returns when to call again. Call it after each batch of events too.
    /// What this site says to itself is handled here, and so is part of the same step.
    pub fn advance(&mut self, now: Time, step: &mut Step) -> Option<Time> {
        loop {
            let (home, provider, mut turn) = self.turn(now, step);
            if turn.links.is_heartbeat_due(now) {
                let partners = home.partners().chain(provider.partners());
                turn.links.beat(now, partners.collect());
                home.beat(&mut turn);
            }
            for (site, is_new_stage) in turn.links.ping(now, &mut turn.step.messages) {
                home.doubt(&site, is_new_stage, &mut turn);
                if is_new_stage {
                    provider.reconsider();
                }
            }
            let due = [home.advance(&mut turn), provider.advance(&mut turn)];
            let mut own = std::mem::take(&mut self.own_messages);
            let to_self = step.messages.extract_if(.., |(to, _)| *to == self.site);
            own.extend(to_self.map(|(_, message)| message));
            let is_done = own.is_empty();
            for message in own.drain(..) {
                self.handle(now, Event::Message(self.site.clone(), message), step);
            }
            self.own_messages = own;
            if is_done {
                let is_busy = self.home.is_busy() || self.provider.is_busy();
                return due.into_iter().chain([self.links.next(now, is_busy)]).flatten().min();
            }
        }
    }

    /// This site as the home of its users' jobs.
    pub fn home(&self) -> &Home {
        &self.home
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// This site as a place where jobs run.
    /// What this site would ask of a job of `home`'s, and when it could start it.
    pub fn bid(
        &self,
        now: Time,
        home: &SiteName,
        ask: &gridlore_model::job::Ask,
    ) -> Result<Bid, String> {
        self.provider.bid(now, home, ask, &self.ledger)
    }

    pub fn provider(&self) -> &Provider {
        &self.provider
    }

    /// What the home knows of why a job that has not ended is where it is.
    pub fn waiting(&self, now: Time, number: u64) -> Waiting {
        self.home.waiting(now, number, &self.links)
    }
}

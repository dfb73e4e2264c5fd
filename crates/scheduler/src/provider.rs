//! This site as a place where jobs run: its queue of tickets, its holds and its attempts.

mod backfill;
mod calendar;
mod inventory;
mod machines;
mod outlook;
mod queue;
mod runs;

pub(crate) use backfill::MAX_OFFERS;
pub use inventory::{Inventory, Policy, Queueing};
pub use outlook::{Forecast, Load, Vacancy};
pub use queue::Filed;
pub use runs::Run;

use crate::{
    Time, Turn,
    protocol::{ToHome, ToSite},
};
use gridlore_model::{
    SiteName,
    job::{Attempt, Ending},
};
use machines::Machines;
use queue::Queue;
use runs::Runs;
use std::time::Duration;

pub struct Provider {
    site: SiteName,
    machines: Machines,
    queue: Queue,
    runs: Runs,
    /// The journal's tickets, until there is an inventory to judge them by.
    restored: Vec<Filed>,
}

impl Provider {
    pub(crate) fn new(site: SiteName, now: Time, restored: Vec<Filed>, runs: Vec<Run>) -> Self {
        let (queue, runs) = (Queue::new(site.clone()), Runs::new(now, runs));
        Self { site, machines: Machines::default(), queue, runs, restored }
    }

    /// The attempts that hold room here.
    pub fn running(&self) -> impl Iterator<Item = &Run> {
        self.runs.all().filter(|run| run.ended.is_none())
    }

    pub(crate) fn is_busy(&self) -> bool {
        !self.queue.entries.is_empty()
    }

    pub(crate) fn partners(&self) -> impl Iterator<Item = &SiteName> {
        self.queue.homes().filter(|home| **home != self.site)
    }

    /// Has the whole queue looked at again.
    pub(crate) fn reconsider(&mut self) {
        self.queue.needs_pass = true;
    }

    /// Holds go, because one may be on a machine that is gone, or for a user who is now refused.
    pub(crate) fn set_inventory(&mut self, inventory: Inventory, turn: &mut Turn) {
        self.machines = Machines::new(inventory);
        self.runs.rebook(turn.now, &mut self.machines);
        self.queue.refile(std::mem::take(&mut self.restored), &mut self.machines, turn);
    }

    pub(crate) fn receive(&mut self, from: &SiteName, message: ToSite, turn: &mut Turn) {
        if message.job().home != *from {
            return;
        }
        let Self { machines, queue, runs, .. } = self;
        match message {
            ToSite::Ticket(ticket) => queue.file(ticket, machines, turn),
            ToSite::Withdraw(id, revision) => queue.withdraw(&id, revision, machines, turn),
            ToSite::Inquire { job, question, ask, weight, unit, most } => {
                let outlook = self.outlook(turn.now, &job, &ask, weight, (unit, most));
                turn.send(from, ToHome::Outlook(job, question, outlook));
            }
            ToSite::Grant { attempt, hold, launch, tasks } => {
                if !runs.knows(&attempt)
                    && let Some(granted) = queue.grant(&attempt.job, hold, machines, turn)
                {
                    runs.begin(
                        &self.site,
                        attempt.clone(),
                        granted,
                        (launch, tasks),
                        machines,
                        turn,
                    );
                }
                runs.report(attempt, turn);
            }
            ToSite::Go(attempt, hosts) => {
                runs.go(&attempt, hosts, turn);
                runs.report(attempt, turn);
            }
            ToSite::Poll { attempt, hold, stop } => {
                // The answer may be that it never starts, so a late grant must find no hold.
                queue.drop_hold(&attempt.job, hold, machines, turn.now);
                queue.needs_pass |= stop && runs.stop(&attempt, machines, turn);
                runs.report(attempt, turn);
            }
            ToSite::Collected(attempt) => runs.forget(attempt, turn),
        }
    }

    pub(crate) fn close(&mut self, attempt: &Attempt, early: Vec<Ending>, turn: &mut Turn) {
        self.runs.close(attempt, early, turn);
    }

    pub(crate) fn end(
        &mut self,
        attempt: &Attempt,
        endings: Vec<Ending>,
        ago: Duration,
        turn: &mut Turn,
    ) {
        if self.runs.end(attempt, endings, ago, &mut self.machines, turn) {
            self.queue.needs_pass = true;
            self.runs.report(attempt.clone(), turn);
        }
    }

    pub(crate) fn advance(&mut self, turn: &mut Turn) -> Option<Time> {
        self.queue.needs_pass |= self.runs.advance(&mut self.machines, turn);
        let due = self.queue.advance(&mut self.machines, turn);
        due.into_iter().chain(self.runs.next()).min()
    }
}

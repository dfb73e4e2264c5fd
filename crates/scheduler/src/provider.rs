//! This site as a place where jobs run: its queue of tickets, its holds and its attempts.

mod admission;
mod backfill;
mod calendar;
mod delegated;
mod inventory;
mod machines;
mod outlook;
mod queue;
mod runs;

pub(crate) use admission::turn_away;
pub(crate) use backfill::MAX_OFFERS;
pub use delegated::{PilotJob, PilotNews};
pub use inventory::{Inventory, LocalTerms, Policy, Queueing, Withheld};
pub use outlook::{Forecast, Load, Vacancy};
pub use queue::Filed;
pub use runs::Run;

use crate::{
    Placement, Time, Turn,
    protocol::{Serial, ToHome, ToSite},
};
use delegated::Delegated;
use gridlore_model::{
    SiteName,
    job::{Attempt, DEFAULT_TIME_LIMIT, Ending},
};
use machines::Machines;
use queue::Queue;
use runs::Runs;
use std::time::Duration;

pub struct Provider {
    site: SiteName,
    machines: Machines,
    /// One of these two is empty.
    queue: Queue,
    delegated: Delegated,
    runs: Runs,
    /// The journal's tickets, until there is an inventory to judge them by.
    restored: Vec<Filed>,
}

impl Provider {
    pub(crate) fn new(site: SiteName, now: Time, restored: Vec<Filed>, runs: Vec<Run>) -> Self {
        let (queue, runs) = (Queue::new(site.clone()), Runs::new(site.clone(), now, runs));
        Self {
            delegated: Delegated::new(site.clone()),
            site,
            machines: Machines::default(),
            queue,
            runs,
            restored,
        }
    }

    /// The attempts that hold room here.
    pub fn running(&self) -> impl Iterator<Item = &Run> {
        self.runs.all().filter(|run| run.ended.is_none())
    }

    pub fn run(&self, attempt: &Attempt) -> Option<&Run> {
        self.runs.get(attempt).filter(|run| run.ended.is_none())
    }

    fn queued(&self) -> usize {
        self.queue.entries.len() + self.delegated.len()
    }

    fn is_delegated(&self) -> bool {
        self.machines.inventory.terms.delegated.is_some()
    }

    /// The jobs that the batch system should have besides those of [`Self::running`], and the nodes of each.
    pub fn pilots(&self) -> impl Iterator<Item = (Serial, usize)> {
        self.delegated.pilots()
    }
    pub fn pilot_job(&self, pilot: Serial) -> Option<PilotJob> {
        self.delegated.job(pilot, &self.machines)
    }

    pub(crate) fn hear_of_pilot(&mut self, pilot: Serial, news: PilotNews, turn: &mut Turn) {
        self.delegated.hear(pilot, news, &self.machines, turn);
    }

    pub(crate) fn occupy(&mut self, now: Time, used: &[Placement]) {
        self.machines.occupy(now, now + DEFAULT_TIME_LIMIT, used);
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.queued() > 0
    }

    pub(crate) fn partners(&self) -> impl Iterator<Item = &SiteName> {
        self.queue
            .budget
            .homes()
            .chain(self.delegated.budget.homes())
            .filter(|home| **home != self.site)
    }

    /// Has the whole queue looked at again.
    pub(crate) fn reconsider(&mut self) {
        self.queue.needs_pass = true;
    }

    /// Holds go, because one may be on a machine that is gone, or for a user who is now refused.
    pub(crate) fn set_inventory(&mut self, inventory: Inventory, turn: &mut Turn) {
        self.machines = Machines::new(inventory);
        self.runs.rebook(turn.now, &mut self.machines);
        self.runs.evict(&mut self.machines, turn);
        match (self.is_delegated(), std::mem::take(&mut self.restored)) {
            (true, restored) => self.delegated.refile(restored, &mut self.machines, turn),
            (false, restored) => self.queue.refile(restored, &mut self.machines, turn),
        }
    }

    pub(crate) fn receive(&mut self, from: &SiteName, message: ToSite, turn: &mut Turn) {
        if message.job().home != *from {
            return;
        }
        let (is_delegated, Self { machines, queue, delegated, runs, .. }) =
            (self.is_delegated(), &mut *self);
        match message {
            ToSite::Ticket(ticket) if is_delegated => delegated.file(ticket, machines, turn),
            ToSite::Withdraw(id, revision) if is_delegated => {
                delegated.withdraw(&id, revision, turn)
            }
            ToSite::Ticket(ticket) => queue.file(ticket, machines, turn),
            ToSite::Withdraw(id, revision) => queue.withdraw(&id, revision, machines, turn),
            ToSite::Inquire { job, question, ask, weight, unit, most } => {
                let outlook = self.outlook(turn.now, &job, &ask, weight, (unit, most));
                turn.send(from, ToHome::Outlook(job, question, outlook));
            }
            ToSite::Grant { attempt, hold, launch, tasks } => {
                if runs.get(&attempt).is_none()
                    && let Some(granted) = if is_delegated {
                        delegated.grant(&attempt.job, hold, turn)
                    } else {
                        queue.grant(&attempt.job, hold, machines, turn)
                    }
                {
                    runs.begin(attempt.clone(), granted, (launch, tasks), turn);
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
                delegated.drop_hold(&attempt.job, hold);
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
        let due = match self.machines.inventory.terms.delegated {
            Some(most) => self.delegated.advance(most, &self.machines, turn),
            None => self.queue.advance(&mut self.machines, turn),
        };
        due.into_iter().chain(self.runs.next()).min()
    }
}

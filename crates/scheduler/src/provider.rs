//! This site as a place where jobs run: its queue of tickets, its holds and its attempts.

mod admission;
mod backfill;
mod calendar;
mod delegated;
mod inventory;
mod machines;
mod outlook;
mod pricing;
mod queue;
mod runs;
mod timetable;

pub(crate) use admission::turn_away;
pub(crate) use backfill::MAX_OFFERS;
pub use delegated::{PilotJob, PilotNews};
pub use inventory::{CreditLimits, Inventory, LocalTerms, Policy, Queueing, Withheld, least_rate};
pub use outlook::{Forecast, Load, Vacancy};
pub use queue::Filed;
pub use runs::Run;
pub use timetable::Timetable;

use crate::{
    Placement, Time, Turn,
    protocol::{Serial, ToHome, ToSite},
};
use delegated::Delegated;
use gridlore_model::{
    SiteName,
    job::{Attempt, DEFAULT_TIME_LIMIT, Ending},
    money::Credits,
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
    /// When a new inventory last cost tickets their places.
    pub(crate) purged: Option<Serial>,
}

impl Provider {
    pub(crate) fn new(site: SiteName, now: Time, restored: Vec<Filed>, runs: Vec<Run>) -> Self {
        let (queue, runs) = (Queue::new(site.clone()), Runs::new(site.clone(), now, runs));
        Self {
            purged: None,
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

    /// The bills that their homes have not answered.
    pub fn unconfirmed(&self) -> impl Iterator<Item = &crate::ledger::Receipt> {
        self.runs.all().filter_map(|run| Some(&run.bill.as_ref()?.receipt))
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
            .intake
            .homes()
            .chain(self.delegated.intake.homes())
            .filter(|home| **home != self.site)
    }

    /// Has the whole queue looked at again.
    pub(crate) fn reconsider(&mut self) {
        self.queue.needs_pass = true;
    }

    /// Holds go, because one may be on a machine that is gone, or for a user who is now refused.
    pub(crate) fn set_inventory(&mut self, inventory: Inventory, turn: &mut Turn) {
        self.machines = Machines::new(&self.site, inventory, self.machines.level);
        self.runs.rebook(turn.now, &mut self.machines);
        self.runs.evict(&mut self.machines, turn);
        self.follow_demand(turn.now);
        let before = self.queued() + self.restored.len();
        match (self.is_delegated(), std::mem::take(&mut self.restored)) {
            (true, restored) => self.delegated.refile(restored, &mut self.machines, turn),
            (false, restored) => self.queue.refile(restored, &mut self.machines, turn),
        }
        if self.queued() < before {
            self.purged = Some(turn.serial());
        }
    }

    fn follow_demand(&mut self, now: Time) {
        let Machines { level, inventory, whole, free_cores, free_gpus, .. } = &mut self.machines;
        if inventory.policy.prices.range.is_some() {
            let share = |part: u64, of: u64| part as f64 / of.max(1) as f64;
            let used =
                share(whole[0] - *free_cores, whole[0]).max(share(whole[1] - *free_gpus, whole[1]));
            level.follow(
                now,
                inventory.policy.prices.range,
                inventory.terms.price_pace,
                [used, share(self.queue.waiting_cores + self.delegated.waiting_cores(), whole[0])],
            );
        }
    }

    /// How much more a home may come to owe, if there is a limit. What it has disputed counts as owed.
    fn credit(&self, home: &SiteName, ledger: &crate::ledger::Ledger) -> Option<Credits> {
        let limit = self.machines.inventory.terms.credit.of(home).filter(|_| *home != self.site)?;
        let open = self.runs.all().filter(|run| run.attempt.job.home == *home).map(Run::most_cost);
        let owed = ledger.between(home, &self.site);
        Some(
            limit + ledger.between(&self.site, home).credits
                - (owed.credits + owed.disputed_credits + open.sum()),
        )
    }

    pub(crate) fn receive(&mut self, from: &SiteName, message: ToSite, turn: &mut Turn) {
        if message.job().home != *from {
            return;
        }
        let credit = matches!(message, ToSite::Ticket(_) | ToSite::Grant { .. })
            .then(|| self.credit(from, turn.ledger))
            .flatten()
            .unwrap_or(Credits::UNLIMITED);
        let (is_delegated, Self { site, machines, queue, delegated, runs, .. }) =
            (self.is_delegated(), &mut *self);
        match message {
            ToSite::Ticket(ticket)
                if credit < Credits::UNLIMITED
                    && ticket.ask.machines() <= gridlore_model::job::MAX_MACHINES
                    && let Some(wants) = machines.wants(site, &ticket.ask)
                    && let Err(reason) =
                        machines.check_credit(&wants, &ticket.ask, (from, credit), turn.now) =>
            {
                queue.withdraw(&ticket.id, ticket.revision, machines, turn);
                delegated.withdraw(&ticket.id, ticket.revision, turn);
                admission::refuse(&ticket, reason, turn);
            }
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
                        delegated.grant(&attempt.job, hold, machines, turn)
                    } else {
                        queue.grant(&attempt.job, hold, machines, turn)
                    }
                {
                    // It may have granted several offers that the credit covered only one by one.
                    let covered = credit
                        .0
                        .checked_div(granted.rate.over(granted.ask.limit).0)
                        .unwrap_or(u64::MAX);
                    if covered == 0 {
                        machines.give_back(
                            turn.now,
                            granted.booked_until,
                            &granted.rooms,
                            granted.ask.user.site != *site,
                        );
                        queue.needs_pass = true;
                    } else {
                        let tasks = tasks.map(|tasks| {
                            tasks.start
                                ..u64::from(tasks.end)
                                    .min(covered.saturating_add(tasks.start.into()))
                                    as u32
                        });
                        runs.begin(attempt.clone(), granted, (launch, tasks), turn);
                    }
                }
                runs.report(attempt, turn);
            }
            ToSite::Go(attempt, hosts) => {
                runs.go(&attempt, hosts, turn);
                runs.report(attempt, turn);
            }
            ToSite::Poll { attempt, hold, stop, preemption } => {
                // The answer may be that it never starts, so a late grant must find no hold.
                queue.drop_hold(&attempt.job, hold, machines, turn.now);
                delegated.drop_hold(&attempt.job, hold);
                queue.needs_pass |= stop && runs.stop(&attempt, preemption, machines, turn);
                runs.report(attempt, turn);
            }
            ToSite::Collected(attempt, verdict) => runs.forget(attempt, verdict, turn),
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
        self.follow_demand(turn.now);
        due.into_iter().chain(self.runs.next()).min()
    }
}

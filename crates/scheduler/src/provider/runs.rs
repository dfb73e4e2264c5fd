//! The attempts that were granted to this site, until their homes have collected their endings.

use super::{
    Inventory,
    machines::{Machines, Rooms},
};
use crate::{
    Host, Key, Note, Placement, Record, Time, Turn,
    agenda::Agenda,
    ledger::{self, Bill, Receipt, Signature, Verdict},
    protocol::{KEEP_ENDING, Progress, Serial, ToHome},
};
use gridlore_model::{
    SiteName,
    job::{Ask, Attempt, Ending, Launch, MAX_BATCH},
    money::{Credits, Rate},
};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, ops::Range, sync::Arc, time::Duration};

/// How long a share keeps its room while it waits for the word to start.
const READY: Duration = Duration::from_secs(30);
const FIRST_REMINDER: Duration = Duration::from_secs(1);
const SLOWEST_REMINDER: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub attempt: Attempt,
    pub ask: Arc<Ask>,
    pub launch: Arc<Launch>,
    /// Of an array, the tasks to run one after another.
    pub tasks: Option<Range<u32>>,
    /// Once the last of `tasks` has begun, how those before it ended.
    early: Option<Vec<Ending>>,
    pub placements: Arc<[Placement]>,
    /// All its ranks, here and elsewhere, in order. `None` while it waits for the other sites.
    pub hosts: Option<Arc<[Host]>>,
    pub since: Time,
    pub booked_until: Time,
    /// Under a batch system, the job there that has its room.
    pub pilot: Option<Serial>,
    pub is_backfilled: bool,
    pub is_stopping: bool,
    /// How it ends, if the site itself is stopping it.
    pub eviction: Option<Ending>,
    pub ended: Option<(Time, Vec<Ending>)>,
    pub rate: Rate,
    /// Once it has ended, if any task began.
    pub bill: Option<Arc<Bill>>,
}

impl Run {
    pub(super) fn most_cost(&self) -> Credits {
        let most = || {
            self.rate
                .over(self.ask.limit * self.tasks.as_ref().map_or(1, |tasks| tasks.len() as u32))
        };
        if self.ended.is_some() {
            self.bill.as_ref().map_or(Credits::ZERO, |bill| bill.receipt.cost)
        } else {
            most()
        }
    }

    /// The grace after a time limit is free.
    fn receipt(&self, site: &SiteName) -> Option<Receipt> {
        let (at, endings) = self.ended.as_ref().filter(|(_, endings)| {
            endings.iter().any(|ending| !matches!(ending, Ending::NotStarted { code: 125, .. }))
        })?;
        self.hosts.as_ref()?;
        let time = at.saturating_sub(self.since).min(self.ask.limit * endings.len() as u32);
        let sum =
            |of: fn(&Placement) -> u64| self.placements.iter().map(of).fold(0, u64::saturating_add);
        Some(Receipt {
            attempt: self.attempt.clone(),
            user: self.ask.user.clone(),
            provider: site.clone(),
            time,
            cores: sum(|place| place.cores.into()),
            gpus: sum(|place| place.gpus.count_ones().into()),
            memory: sum(|place| place.memory.unwrap_or(0)),
            rate: self.rate,
            cost: self.rate.over(time),
        })
    }

    /// The number of each of its ranks here among all the job's.
    pub fn ranks(&self, site: &SiteName) -> Vec<u32> {
        let own = self
            .hosts
            .iter()
            .flat_map(|hosts| hosts.iter().zip(0..))
            .filter(|(host, _)| host.site == *site);
        let numbers: BTreeMap<&str, u32> =
            own.map(|(host, rank)| (host.machine.as_str(), rank)).collect();
        self.placements
            .iter()
            .map(|placement| *numbers.get(placement.machine.as_str()).unwrap_or(&0))
            .collect()
    }
}

/// A hold that has been granted.
pub struct Granted {
    pub rate: Rate,
    pub ask: Arc<Ask>,
    pub is_share: bool,
    pub is_standing: bool,
    /// Whether a ticket ahead of it has a reservation.
    pub is_backfilled: bool,
    pub placements: Arc<[Placement]>,
    pub rooms: Rooms,
    pub booked_until: Time,
    pub pilot: Option<Serial>,
}

struct Entry {
    run: Run,
    rooms: Rooms,
    due: Option<Time>,
}

pub struct Runs {
    site: SiteName,
    entries: BTreeMap<Attempt, Entry>,
    /// When to give up on a share, or to tell an ending again.
    agenda: Agenda<Attempt>,
}

impl Runs {
    pub fn new(site: SiteName, now: Time, runs: Vec<Run>) -> Self {
        let mut this = Self { site, entries: BTreeMap::new(), agenda: Agenda::default() };
        runs.into_iter().for_each(|run| this.insert(now, run, Rooms::new()));
        this
    }

    fn insert(&mut self, now: Time, run: Run, rooms: Rooms) {
        let first = match (&run.ended, &run.hosts) {
            (Some(_), _) => Some(now),
            (None, None) => Some(now + READY),
            (None, Some(_)) => None,
        };
        let mut entry = Entry { run, rooms, due: None };
        self.agenda.set(&entry.run.attempt, &mut entry.due, first);
        self.entries.insert(entry.run.attempt.clone(), entry);
    }

    pub fn all(&self) -> impl Iterator<Item = &Run> {
        self.entries.values().map(|entry| &entry.run)
    }

    pub fn get(&self, attempt: &Attempt) -> Option<&Run> {
        self.entries.get(attempt).map(|entry| &entry.run)
    }

    pub fn rebook(&mut self, now: Time, machines: &mut Machines) {
        for entry in self
            .entries
            .values_mut()
            .filter(|entry| entry.run.ended.is_none() && entry.run.pilot.is_none())
        {
            entry.rooms = machines.rooms(&entry.run.placements);
            machines.take(
                now,
                entry.run.booked_until,
                &entry.rooms,
                entry.run.ask.user.site != self.site,
            );
        }
    }

    pub fn begin(
        &mut self,
        attempt: Attempt,
        Granted {
            rate,
            ask,
            is_share,
            is_standing,
            is_backfilled,
            placements,
            rooms,
            booked_until,
            pilot,
        }: Granted,
        (launch, tasks): (Arc<Launch>, Option<Range<u32>>),
        turn: &mut Turn,
    ) {
        // The calendar has allowed for a batch only under a standing ticket.
        let most = if is_standing && placements.len() == 1 { MAX_BATCH } else { 1 };
        let tasks = tasks.map(|tasks| {
            tasks.start..tasks.start.saturating_add((tasks.len() as u32).clamp(1, most))
        });
        let hosts = placements.iter().map(|placement| placement.host(&self.site));
        let run = Run {
            attempt,
            ask,
            launch,
            early: tasks.as_ref().is_none_or(|tasks| tasks.len() == 1).then(Vec::new),
            tasks,
            hosts: (!is_share).then(|| hosts.collect()),
            placements,
            since: turn.now,
            booked_until,
            pilot,
            is_backfilled,
            is_stopping: false,
            eviction: None,
            ended: None,
            rate,
            bill: None,
        };
        turn.save(Record::Run(run.clone()));
        turn.step.start.extend(run.hosts.is_some().then(|| run.clone()));
        self.insert(turn.now, run, rooms);
    }

    pub fn go(&mut self, attempt: &Attempt, hosts: Arc<[Host]>, turn: &mut Turn) {
        if let Some(Entry { run: run @ Run { hosts: None, ended: None, .. }, due, .. }) =
            self.entries.get_mut(attempt)
        {
            (run.hosts, run.since) = (Some(hosts), turn.now);
            self.agenda.set(attempt, due, None);
            turn.save(Record::Run(run.clone()));
            turn.step.start.push(run.clone());
        }
    }

    /// Says whether that freed room at once.
    pub fn stop(
        &mut self,
        attempt: &Attempt,
        eviction: Option<Ending>,
        machines: &mut Machines,
        turn: &mut Turn,
    ) -> bool {
        match self.entries.get_mut(attempt).map(|entry| &mut entry.run) {
            Some(Run { hosts: None, .. }) => {
                return self.end(attempt, Vec::from_iter(eviction), Duration::ZERO, machines, turn);
            }
            // A cancel cuts the grace of a preemption short.
            Some(run @ Run { ended: None, .. })
                if !run.is_stopping
                    || (eviction.is_none()
                        && matches!(run.eviction, Some(Ending::Preempted(_)))) =>
            {
                (run.is_stopping, run.eviction) = (true, eviction);
                turn.save(Record::Run(run.clone()));
                turn.step.stop.push(run.clone());
            }
            _ => {}
        }
        false
    }

    /// Stops the attempts of the users whom the site has banned, and of guests if the owner is back.
    pub fn evict(&mut self, machines: &mut Machines, turn: &mut Turn) {
        let (site, Inventory { policy, terms, .. }) = (&self.site, &machines.inventory);
        let live = self
            .entries
            .values()
            .map(|entry| &entry.run)
            .filter(|run| run.ended.is_none() && !run.is_stopping);
        let mark = |run: &Run| {
            let user = &run.ask.user;
            let banned =
                policy.ban_on(user).map(|_| Ending::Evicted(format!("{site} has banned {user}")));
            let must_go = terms.evicts_guests && user.site != *site;
            let eviction = banned.or_else(|| {
                must_go.then(|| {
                    Ending::Preempted(format!("the owner of {site} took the machine back"))
                })
            });
            Some((run.attempt.clone(), eviction?))
        };
        for (attempt, eviction) in live.filter_map(mark).collect::<Vec<_>>() {
            self.stop(&attempt, Some(eviction), machines, turn);
            self.report(attempt, turn);
        }
    }
    pub fn close(&mut self, attempt: &Attempt, early: Vec<Ending>, turn: &mut Turn) {
        if let Some(Entry { run: run @ Run { early: None, ended: None, .. }, .. }) =
            self.entries.get_mut(attempt)
        {
            run.tasks.iter_mut().for_each(|tasks| {
                tasks.end = tasks.end.min(tasks.start.saturating_add(early.len() as u32 + 1))
            });
            run.early = Some(early);
            turn.save(Record::Run(run.clone()));
            self.report(attempt.clone(), turn);
        }
    }

    /// Says whether it had not ended before.
    pub fn end(
        &mut self,
        attempt: &Attempt,
        mut endings: Vec<Ending>,
        ago: Duration,
        machines: &mut Machines,
        turn: &mut Turn,
    ) -> bool {
        let Some(Entry { run: run @ Run { ended: None, .. }, rooms, due }) =
            self.entries.get_mut(attempt)
        else {
            return false;
        };
        machines.give_back(
            turn.now,
            run.booked_until,
            &std::mem::take(rooms),
            run.ask.user.site != self.site,
        );
        if let Some((last @ Ending::Cancelled, why)) = endings.last_mut().zip(run.eviction.take()) {
            *last = why;
        }
        run.ended = Some((turn.now.saturating_sub(ago).max(run.since), endings));
        run.bill = run.receipt(&self.site).map(|receipt| {
            Arc::new(Bill { signature: turn.ledger.notary.sign(&receipt), receipt })
        });
        turn.step.notes.push(Note::Ended(Box::new(run.clone())));
        run.launch = Arc::default();
        turn.save(Record::Run(run.clone()));
        self.agenda.set(attempt, due, Some(turn.now + FIRST_REMINDER));
        true
    }

    pub fn forget(&mut self, attempt: Attempt, verdict: Option<Verdict>, turn: &mut Turn) {
        if self.entries.get(&attempt).is_some_and(|entry| entry.run.ended.is_some())
            && let Some(mut entry) = self.entries.remove(&attempt)
        {
            self.agenda.set(&attempt, &mut entry.due, None);
            // A site's own jobs are in its ledger already.
            if let Some(bill) = entry.run.bill.filter(|_| attempt.job.home != self.site) {
                let home = &attempt.job.home;
                let is_good = |signature: &Signature| {
                    turn.ledger.notary.is_signed_by(home, &bill.receipt, signature)
                };
                let verdict = verdict
                    .filter(|verdict| verdict.as_ref().map_or(true, is_good))
                    .unwrap_or_else(|| Err(format!("{home} has not signed it")));
                let verdict = verdict.map_err(|cause| cause.chars().take(256).collect());
                turn.ledger.file(
                    ledger::Entry { bill: Arc::unwrap_or_clone(bill), verdict, at: turn.now },
                    turn.step,
                );
            }
            turn.forget(Key::Run(attempt));
        }
    }

    pub fn report(&self, attempt: Attempt, turn: &mut Turn) {
        let run = self.get(&attempt);
        let progress = match run {
            None => Progress::Declined,
            Some(Run { ended: Some((at, endings)), since, bill, .. }) => Progress::Ended {
                ran: at.saturating_sub(*since),
                ago: turn.now.saturating_sub(*at),
                endings: endings.clone(),
                bill: bill.clone(),
            },
            Some(Run { hosts: None, .. }) => Progress::Ready,
            Some(Run { since, early, eviction, .. }) => Progress::Running {
                ago: turn.now.saturating_sub(*since),
                early: early.clone(),
                eviction: eviction.clone(),
            },
        };
        let placements = run.map_or_else(Arc::default, |run| run.placements.clone());
        turn.send(&attempt.job.home.clone(), ToHome::Report(attempt, placements, progress));
    }

    /// Says whether that freed room.
    pub fn advance(&mut self, machines: &mut Machines, turn: &mut Turn) -> bool {
        let mut has_freed = false;
        while let Some(attempt) = self.agenda.pop(turn.now) {
            has_freed |= self.end(&attempt, Vec::new(), Duration::ZERO, machines, turn);
            let Some(Entry { run: Run { ended: Some((at, _)), .. }, due, .. }) =
                self.entries.get_mut(&attempt)
            else {
                continue;
            };
            let age = turn.now.saturating_sub(*at);
            let next = turn.now + (age / 2).clamp(FIRST_REMINDER, SLOWEST_REMINDER);
            self.agenda.set(&attempt, due, Some(next));
            self.report(attempt.clone(), turn);
            if age > KEEP_ENDING {
                self.forget(attempt, None, turn);
            }
        }
        has_freed
    }

    pub fn next(&self) -> Option<Time> {
        self.agenda.next()
    }
}

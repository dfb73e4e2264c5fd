//! The attempts that were granted to this site, until their homes have collected their endings.

use super::{
    machines::{Machines, Rooms},
    queue::Granted,
};
use crate::{
    Host, Key, Placement, Record, Time, Turn,
    agenda::Agenda,
    protocol::{KEEP_ENDING, Progress, ToHome},
};
use gridlore_model::{
    SiteName,
    job::{Ask, Attempt, Ending, Launch, MAX_BATCH},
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
    booked_until: Time,
    pub is_stopping: bool,
    pub ended: Option<(Time, Vec<Ending>)>,
}

struct Entry {
    run: Run,
    rooms: Rooms,
    due: Option<Time>,
}

#[derive(Default)]
pub struct Runs {
    entries: BTreeMap<Attempt, Entry>,
    /// When to give up on a share, or to tell an ending again.
    agenda: Agenda<Attempt>,
}

impl Runs {
    pub fn new(now: Time, runs: Vec<Run>) -> Self {
        let mut this = Self::default();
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

    pub fn knows(&self, attempt: &Attempt) -> bool {
        self.entries.contains_key(attempt)
    }

    pub fn rebook(&mut self, now: Time, machines: &mut Machines) {
        for entry in self.entries.values_mut().filter(|entry| entry.run.ended.is_none()) {
            entry.rooms = machines.rooms(&entry.run.placements);
            machines.take(now, entry.run.booked_until, &entry.rooms);
        }
    }

    pub fn begin(
        &mut self,
        site: &SiteName,
        attempt: Attempt,
        Granted { ask, is_share, is_standing, rooms, booked_until }: Granted,
        (launch, tasks): (Arc<Launch>, Option<Range<u32>>),
        machines: &Machines,
        turn: &mut Turn,
    ) {
        let placements = machines.placements(&ask, &rooms);
        // The calendar has allowed for a batch only under a standing ticket.
        let most = if is_standing && rooms.len() == 1 { MAX_BATCH } else { 1 };
        let tasks = tasks.map(|tasks| {
            tasks.start..tasks.start.saturating_add((tasks.len() as u32).clamp(1, most))
        });
        let hosts = placements.iter().map(|placement| placement.host(site));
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
            is_stopping: false,
            ended: None,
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
    pub fn stop(&mut self, attempt: &Attempt, machines: &mut Machines, turn: &mut Turn) -> bool {
        match self.entries.get_mut(attempt).map(|entry| &mut entry.run) {
            Some(Run { hosts: None, .. }) => {
                return self.end(attempt, Vec::new(), Duration::ZERO, machines, turn);
            }
            Some(run @ Run { is_stopping: false, ended: None, .. }) => {
                run.is_stopping = true;
                turn.save(Record::Run(run.clone()));
                turn.step.stop.push(run.clone());
            }
            _ => {}
        }
        false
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
        endings: Vec<Ending>,
        ago: Duration,
        machines: &mut Machines,
        turn: &mut Turn,
    ) -> bool {
        let Some(Entry { run: run @ Run { ended: None, .. }, rooms, due }) =
            self.entries.get_mut(attempt)
        else {
            return false;
        };
        machines.give_back(turn.now, run.booked_until, &std::mem::take(rooms));
        run.ended = Some((turn.now.saturating_sub(ago).max(run.since), endings));
        run.launch = Arc::default();
        turn.save(Record::Run(run.clone()));
        self.agenda.set(attempt, due, Some(turn.now + FIRST_REMINDER));
        true
    }

    pub fn forget(&mut self, attempt: Attempt, turn: &mut Turn) {
        if self.entries.get(&attempt).is_some_and(|entry| entry.run.ended.is_some())
            && let Some(mut entry) = self.entries.remove(&attempt)
        {
            self.agenda.set(&attempt, &mut entry.due, None);
            turn.forget(Key::Run(attempt));
        }
    }

    pub fn report(&self, attempt: Attempt, turn: &mut Turn) {
        let run = self.entries.get(&attempt).map(|entry| &entry.run);
        let progress = match run {
            None => Progress::Declined,
            Some(Run { ended: Some((at, endings)), since, .. }) => Progress::Ended {
                ran: at.saturating_sub(*since),
                ago: turn.now.saturating_sub(*at),
                endings: endings.clone(),
            },
            Some(Run { hosts: None, .. }) => Progress::Ready,
            Some(Run { since, early, .. }) => {
                Progress::Running { ago: turn.now.saturating_sub(*since), early: early.clone() }
            }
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
                self.forget(attempt, turn);
            }
        }
        has_freed
    }

    pub fn next(&self) -> Option<Time> {
        self.agenda.next()
    }
}

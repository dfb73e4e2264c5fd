//! This site as a place where jobs run: its queue of tickets, its holds and its running attempts.
//!
//! Tickets are served in order of arrival. One that cannot start reserves the machine where it can
//! start soonest, each machine having one reservation, and later tickets start only where they delay
//! none: EASY backfilling, machine by machine.

use crate::{
    Inventory, Record, Step, Time,
    calendar::{Calendar, Room},
    inventory::Choice,
    protocol::{HoldId, Message, Placement, TICKET_LEASE},
};
use gridlore_model::{
    Expr, SiteName,
    job::{Ask, Attempt, Ending, GRACE, JobId, Launch, MAX_TIME_LIMIT, Resources},
    text::counted,
};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{Arc, Weak},
    time::Duration,
};

/// How long room is held for an offer.
const HOLD: Duration = Duration::from_secs(3);
/// The same, where a longer hold could delay a reservation.
const BRIEF_HOLD: Duration = Duration::from_millis(400);
/// The memory for one other site's tickets, which is enough for some 50,000 usual ones.
const TICKET_BYTES_PER_SITE: usize = 64 << 20;
/// An ending that its home never collects is dropped after this long.
const KEEP_ENDING: Duration = Duration::from_secs(30 * 86_400);
const SWEEP: Duration = Duration::from_secs(1);

/// An attempt that was started here.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub attempt: Attempt,
    pub ask: Ask,
    pub launch: Launch,
    pub placement: Placement,
    pub started: Time,
    pub stopping: bool,
    pub ended: Option<(Time, Ending)>,
}

/// A ticket that has had a reservation. It is journalled, so that a restart lets no job overtake it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reserved {
    pub job: JobId,
    ask: Ask,
    since: Time,
}

struct Hold {
    id: HoldId,
    placement: Placement,
    until: Time,
}

struct Ticket {
    ask: Ask,
    /// Shared by all tickets that ask alike.
    choices: Arc<[Choice]>,
    /// Its place in the queue.
    order: (Time, u64),
    expires: Time,
    hold: Option<Hold>,
    /// Its home ignored an offer, so it gets no other until it is renewed.
    dormant: bool,
    is_journalled: bool,
    /// The expected start that its home was last told, if it has been told anything.
    told: Option<Option<Time>>,
}

pub struct Provider {
    site: SiteName,
    inventory: Inventory,
    started: Time,
    last_hold: HoldId,
    /// The place of the last ticket that the journal had. No ticket that is filed again goes before it.
    last_reserved: Time,
    arrivals: u64,
    tickets: BTreeMap<JobId, Ticket>,
    per_home: BTreeMap<SiteName, usize>,
    choices: HashMap<(Expr, Resources), Weak<[Choice]>>,
    runs: BTreeMap<Attempt, Run>,
    /// When to tell each ended attempt's home again.
    reminders: BTreeMap<Attempt, Time>,
    /// Journalled tickets that have gone since the last step.
    released: Vec<JobId>,
    needs_pass: bool,
    next_sweep: Option<Time>,
}

/// About how much memory a ticket takes.
fn weight(ask: &Ask) -> usize {
    512 + 16 * gridlore_model::codec::encode(0, ask).len()
}

fn room(placement: &Placement) -> Room {
    Room { cores: placement.cores, memory: placement.memory.unwrap_or(0), gpus: placement.gpus }
}

impl Provider {
    pub fn new(
        site: SiteName,
        generation: u64,
        now: Time,
        runs: Vec<Run>,
        reserved: Vec<Reserved>,
    ) -> Self {
        let mut this = Self {
            released: Vec::new(),
            last_reserved: reserved.iter().map(|ticket| ticket.since).max().unwrap_or_default(),
            site,
            inventory: Inventory::default(),
            started: now,
            last_hold: (generation, 0),
            arrivals: 0,
            tickets: BTreeMap::new(),
            per_home: BTreeMap::new(),
            choices: HashMap::new(),
            reminders: runs
                .iter()
                .filter(|run| run.ended.is_some())
                .map(|run| (run.attempt.clone(), now))
                .collect(),
            runs: runs.into_iter().map(|run| (run.attempt.clone(), run)).collect(),
            needs_pass: false,
            next_sweep: Some(now),
        };
        for Reserved { job, ask, since } in reserved {
            this.enqueue(now, job, ask, since).is_journalled = true;
        }
        this
    }

    pub fn running(&self) -> impl Iterator<Item = &Run> {
        self.runs.values().filter(|run| run.ended.is_none())
    }

    pub fn set_inventory(&mut self, inventory: Inventory) {
        self.inventory = inventory;
        self.choices.clear();
        let mut tickets = std::mem::take(&mut self.tickets);
        // A hold may be on a machine that is gone, or for a user who is no longer allowed.
        tickets.values_mut().for_each(|ticket| {
            (ticket.choices, ticket.hold) = (self.choices_for(&ticket.ask), None)
        });
        (self.tickets, self.needs_pass) = (tickets, true);
    }

    fn choices_for(&mut self, ask: &Ask) -> Arc<[Choice]> {
        let known = self
            .choices
            .entry((ask.filter.clone(), ask.resources))
            .or_insert_with(|| Arc::downgrade(&Arc::from([])));
        known.upgrade().unwrap_or_else(|| {
            let choices = self.inventory.choices(&self.site, ask).into();
            *known = Arc::downgrade(&choices);
            choices
        })
    }

    pub fn receive(&mut self, now: Time, from: &SiteName, message: Message, step: &mut Step) {
        if message.job().home != *from {
            return;
        }
        match message {
            Message::Ticket { job, ask, waited } if ask.user.site == *from => {
                self.file(now, job, ask, waited, step)
            }
            Message::Withdraw(job) => drop(self.remove(&job)),
            Message::Grant { attempt, hold, launch } => {
                if !self.runs.contains_key(&attempt)
                    && self.is_held(now, &attempt.job, hold)
                    && let Some(Ticket { ask, hold: Some(Hold { placement, .. }), .. }) =
                        self.remove(&attempt.job)
                {
                    let run = Run {
                        attempt: attempt.clone(),
                        ask,
                        launch,
                        placement,
                        started: now,
                        stopping: false,
                        ended: None,
                    };
                    step.records.push(Record::Run(Box::new(run.clone())));
                    step.start.push(run.clone());
                    self.runs.insert(attempt.clone(), run);
                }
                self.report(now, attempt, step);
            }
            Message::Poll { attempt, hold, stop } => {
                let is_held = self.is_held(now, &attempt.job, hold);
                match self.runs.get_mut(&attempt) {
                    Some(run) if stop && !run.stopping && run.ended.is_none() => {
                        run.stopping = true;
                        step.records.push(Record::Run(Box::new(run.clone())));
                        step.stop.push(attempt.clone());
                    }
                    // The answer will be that it never starts, so a late grant must find no hold.
                    None if is_held => drop(self.remove(&attempt.job)),
                    _ => {}
                }
                self.report(now, attempt, step);
            }
            Message::Collected(attempt) if self.reminders.remove(&attempt).is_some() => {
                self.runs.remove(&attempt);
                step.records.push(Record::ForgetRun(attempt));
            }
            _ => {}
        }
    }

    fn is_held(&self, now: Time, job: &JobId, id: HoldId) -> bool {
        self.tickets
            .get(job)
            .and_then(|ticket| ticket.hold.as_ref())
            .is_some_and(|hold| hold.id == id && now < hold.until)
    }

    fn file(&mut self, now: Time, job: JobId, ask: Ask, waited: Duration, step: &mut Step) {
        self.needs_pass = true;
        self.next_sweep.get_or_insert(now + SWEEP);
        if let Some(ticket) = self.tickets.get_mut(&job) {
            (ticket.expires, ticket.dormant, ticket.told) = (now + TICKET_LEASE, false, None);
            step.messages.extend(
                ticket
                    .hold
                    .as_ref()
                    .map(|hold| (job.home.clone(), Message::Offer { job, hold: hold.id })),
            );
            return;
        }
        let filed = self.per_home.entry(job.home.clone()).or_default();
        let refusal = match () {
            () if !self.inventory.policy.admits(&self.site, &ask.user) => {
                Some(format!("it does not take jobs from {}", ask.user))
            }
            () if ask.limit > MAX_TIME_LIMIT => Some("its time limit is too long".into()),
            () => (*filed + weight(&ask) > TICKET_BYTES_PER_SITE && job.home != self.site)
                .then(|| "its queue is full".into()),
        };
        if let Some(reason) = refusal {
            return step.messages.push((job.home.clone(), Message::Refused { job, reason }));
        }
        // Only tickets that a restart lost keep their age. Otherwise a newcomer could take a reservation.
        let was_lost = now < self.started + TICKET_LEASE && waited > now - self.started;
        let since = if was_lost { now.saturating_sub(waited).max(self.last_reserved) } else { now };
        self.enqueue(now, job, ask, since);
    }

    fn enqueue(&mut self, now: Time, job: JobId, ask: Ask, since: Time) -> &mut Ticket {
        *self.per_home.entry(job.home.clone()).or_default() += weight(&ask);
        self.arrivals += 1;
        let (choices, order, expires) =
            (self.choices_for(&ask), (since, self.arrivals), now + TICKET_LEASE);
        self.tickets.entry(job).or_insert(Ticket {
            ask,
            choices,
            order,
            expires,
            hold: None,
            dormant: false,
            is_journalled: false,
            told: None,
        })
    }
    fn remove(&mut self, job: &JobId) -> Option<Ticket> {
        let ticket = self.tickets.remove(job)?;
        self.per_home.entry(job.home.clone()).and_modify(|filed| *filed -= weight(&ticket.ask));
        self.released.extend(ticket.is_journalled.then(|| job.clone()));
        self.needs_pass = true;
        Some(ticket)
    }

    fn report(&self, now: Time, attempt: Attempt, step: &mut Step) {
        let home = attempt.job.home.clone();
        step.messages.push((
            home,
            match self.runs.get(&attempt) {
                None => Message::Declined(attempt),
                Some(Run { placement, started, ended: None, .. }) => Message::Started {
                    attempt,
                    placement: placement.clone(),
                    ago: now.saturating_sub(*started),
                },
                Some(Run { placement, started, ended: Some((at, ending)), .. }) => Message::Ended {
                    attempt,
                    placement: placement.clone(),
                    ran: at.saturating_sub(*started),
                    ago: now.saturating_sub(*at),
                    ending: ending.clone(),
                },
            },
        ));
    }

    pub fn ended(
        &mut self,
        now: Time,
        attempt: &Attempt,
        ending: Ending,
        ago: Duration,
        step: &mut Step,
    ) {
        let Some(run) = self.runs.get_mut(attempt).filter(|run| run.ended.is_none()) else {
            return;
        };
        (run.ended, run.launch) =
            (Some((now.saturating_sub(ago).max(run.started), ending)), Launch::default());
        step.records.push(Record::Run(Box::new(run.clone())));
        self.reminders.insert(attempt.clone(), now + SWEEP);
        self.next_sweep.get_or_insert(now + SWEEP);
        self.needs_pass = true;
        self.report(now, attempt.clone(), step);
    }

    pub fn advance(&mut self, now: Time, step: &mut Step) -> Option<Time> {
        if self.next_sweep.is_some_and(|due| due <= now) {
            self.sweep(now, step);
        }
        step.records.extend(self.released.drain(..).map(Record::ForgetReserved));
        if std::mem::take(&mut self.needs_pass) {
            self.pass(now, step);
            step.records.extend(self.released.drain(..).map(Record::ForgetReserved));
        }
        self.next_sweep
    }

    fn sweep(&mut self, now: Time, step: &mut Step) {
        let expired: Vec<JobId> = self
            .tickets
            .iter()
            .filter(|(_, ticket)| ticket.expires <= now)
            .map(|(job, _)| job.clone())
            .collect();
        expired.iter().for_each(|job| drop(self.remove(job)));
        self.choices.retain(|_, choices| choices.strong_count() > 0);
        for ticket in self.tickets.values_mut() {
            if ticket.hold.take_if(|hold| hold.until <= now).is_some() {
                (ticket.dormant, self.needs_pass) = (true, true);
            }
        }
        let due: Vec<Attempt> = self
            .reminders
            .iter()
            .filter(|(_, due)| **due <= now)
            .map(|(attempt, _)| attempt.clone())
            .collect();
        for attempt in due {
            let age = self.runs[&attempt]
                .ended
                .as_ref()
                .map_or(Duration::ZERO, |(at, _)| now.saturating_sub(*at));
            self.reminders.insert(attempt.clone(), now + age.clamp(SWEEP, SWEEP * 60));
            self.report(now, attempt.clone(), step);
            if age > KEEP_ENDING {
                self.receive(now, &attempt.job.home.clone(), Message::Collected(attempt), step);
            }
        }
        let holds = self.tickets.values().filter_map(|ticket| Some(ticket.hold.as_ref()?.until));
        self.next_sweep = (!self.tickets.is_empty() || !self.reminders.is_empty())
            .then(|| holds.fold(now + SWEEP, Time::min));
    }

    /// One pass over the queue: offers to those that can start, and reservations for the first that cannot.
    fn pass(&mut self, now: Time, step: &mut Step) {
        let mut calendars: HashMap<SmolStr, Calendar> = HashMap::new();
        let mut book = |placement: &Placement, until: Time| {
            // An attempt that is overdue keeps its room until its processes are gone.
            let until = until.max(now + Duration::from_millis(1));
            calendars
                .entry(placement.machine.clone())
                .or_default()
                .add(now..until, room(placement));
        };
        self.running().for_each(|run| book(&run.placement, run.started + run.ask.limit + GRACE));
        for ticket in self.tickets.values() {
            ticket
                .hold
                .iter()
                .for_each(|hold| book(&hold.placement, hold.until + ticket.ask.limit + GRACE));
        }

        let mut queue: Vec<(&JobId, &mut Ticket)> = self
            .tickets
            .iter_mut()
            .filter(|(_, ticket)| ticket.hold.is_none() && !ticket.dormant)
            .collect();
        queue.sort_unstable_by_key(|(_, ticket)| ticket.order);
        let (idle, mut reserved, mut refused) = (Calendar::default(), HashSet::new(), Vec::new());
        // For tickets that ask alike: the shortest that found no room, and whether a machine is left to reserve.
        let mut blocked: HashMap<*const Choice, (Duration, bool)> = HashMap::new();
        for (ahead, (job, ticket)) in queue.into_iter().enumerate() {
            if !self.inventory.policy.admits(&self.site, &ticket.ask.user) {
                refused
                    .push((job.clone(), format!("it does not take jobs from {}", ticket.ask.user)));
                continue;
            } else if ticket.choices.is_empty() {
                refused
                    .push((job.clone(), "none of the machines that it runs jobs on fits".into()));
                continue;
            }
            let length = ticket.ask.limit + GRACE;
            let machines = || {
                ticket
                    .choices
                    .iter()
                    .flat_map(|choice| choice.names.iter().map(move |name| (choice, name)))
            };
            let (too_long, may_reserve) =
                blocked.entry(ticket.choices.as_ptr()).or_insert((Duration::MAX, true));
            let fit = |choice: &Choice, name, length| {
                calendars.get(name).unwrap_or(&idle).fit(
                    choice.capacity,
                    choice.need,
                    &(now..now + length),
                )
            };

            if let Some((choice, name, room)) = machines()
                .take_while(|_| length < *too_long)
                .find_map(|(choice, name)| Some((choice, name, fit(choice, name, length)?)))
            {
                let until = now
                    + if fit(choice, name, length + HOLD) == Some(room) {
                        HOLD
                    } else {
                        BRIEF_HOLD
                    };
                self.last_hold.1 += 1;
                let placement = Placement {
                    machine: name.clone(),
                    cores: room.cores,
                    memory: (choice.capacity.memory > 0).then_some(room.memory),
                    gpus: room.gpus,
                };
                calendars.entry(name.clone()).or_default().add(now..until + length, room);
                ticket.hold = Some(Hold { id: self.last_hold, placement, until });
                self.next_sweep = Some(self.next_sweep.map_or(until, |due| due.min(until)));
                step.messages.push((
                    job.home.clone(),
                    Message::Offer { job: job.clone(), hold: self.last_hold },
                ));
                continue;
            }
            *too_long = length.min(*too_long);
            let open = machines()
                .take_while(|_| *may_reserve)
                .filter(|(_, name)| !reserved.contains(*name));
            let starts = open.filter_map(|(choice, name)| {
                Some((
                    calendars.get(name)?.earliest(choice.capacity, choice.need, now, length)?,
                    name,
                ))
            });
            let reservation = starts.min_by_key(|((start, _), _)| *start);
            *may_reserve = reservation.is_some();

            let start = reservation.map(|((start, _), _)| start);
            let is_news = ticket.told.is_none_or(|told| {
                told.zip(start)
                    .map_or(told != start, |(told, start)| told.abs_diff(start) > 2 * SWEEP)
            });
            if is_news {
                let reason = match reservation {
                    Some((_, name)) => format!(
                        "{name} is reserved for it; {}",
                        shortage(&ticket.choices, &calendars, now)
                    ),
                    None => format!("it is behind {}", counted(ahead, "other job")),
                };
                ticket.told = Some(start);
                step.messages.push((
                    job.home.clone(),
                    Message::Queued {
                        job: job.clone(),
                        starts_in: start.map(|start| start - now),
                        reason,
                    },
                ));
            }
            if let Some(((start, room), name)) = reservation {
                calendars.entry(name.clone()).or_default().add(start..start + length, room);
                reserved.insert(name.clone());
                if !std::mem::replace(&mut ticket.is_journalled, true) {
                    step.records.push(Record::Reserved(Box::new(Reserved {
                        job: job.clone(),
                        ask: ticket.ask.clone(),
                        since: ticket.order.0,
                    })));
                }
            }
        }
        for (job, reason) in refused {
            self.remove(&job);
            step.messages.push((job.home.clone(), Message::Refused { job, reason }));
        }
        self.needs_pass = false;
    }
}

/// What the machines that could run a job lack right now.
fn shortage(choices: &[Choice], calendars: &HashMap<SmolStr, Calendar>, now: Time) -> String {
    let moment = now..now + Duration::from_millis(1);
    let machines =
        choices.iter().flat_map(|choice| choice.names.iter().map(move |name| (choice, name)));
    let free: Vec<_> = machines
        .map(|(choice, name)| {
            (
                choice.need,
                calendars
                    .get(name)
                    .map_or(choice.capacity, |calendar| calendar.free(choice.capacity, &moment)),
            )
        })
        .collect();
    let lacking = |what: &str, amounts: Vec<(u32, u32)>| {
        let (all, most) = amounts
            .iter()
            .fold((0_u64, 0), |(all, most), (free, _)| (all + u64::from(*free), most.max(*free)));
        let needed = amounts.iter().map(|(_, needed)| *needed).min()?;
        amounts.iter().all(|(free, needed)| free < needed).then(|| match all == u64::from(most) {
            true => format!("it needs {}, and {all} are free", counted(needed, what)),
            false => format!(
                "it needs {} on one machine, and {all} are free, at most {most} together",
                counted(needed, what)
            ),
        })
    };
    lacking(
        "GPU",
        free.iter()
            .map(|(need, free)| ((free.gpus & need.among).count_ones(), need.gpus))
            .collect(),
    )
    .or_else(|| lacking("core", free.iter().map(|(need, free)| (free.cores, need.cores)).collect()))
    .or_else(|| {
        free.iter()
            .all(|(need, free)| free.memory < need.memory)
            .then(|| "too little memory is free".into())
    })
    .unwrap_or("no machine has room for it that an earlier job has not reserved".into())
}

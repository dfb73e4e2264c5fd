//! What a site says of its present and future, to other schedulers and to people. It binds nobody.

use super::{
    Policy, Provider,
    calendar::{Need, Room},
    machines::{Choice, Kind, Machine, each, least},
    queue::{Order, Waiter},
};
use crate::{
    Bid, TicketId, Time, Unit,
    protocol::{HOLD, Outlook, sane},
};
use gridlore_model::{
    job::{Ask, Demand, GRACE, JobId, MAX_TIME_LIMIT},
    text::{counted, some_of},
};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use std::{collections::HashMap, time::Duration};

const MAX_OUTLOOK_STEPS: usize = 64;

/// When a ticket should start, going by time limits, and what it waits for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Forecast {
    /// `None` if there is no telling.
    pub starts_in: Option<Duration>,
    pub reason: String,
}

/// When some machines could start a job, and what is idle on each now.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Vacancy {
    pub machines: Vec<SmolStr>,
    pub starts_in: Duration,
    pub is_idle: bool,
    pub free_cores: u32,
    pub free_gpus: u32,
}

/// A site's use, over the machines that run jobs. Each pair is what is in use, and all.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Load {
    /// `None` under a batch system.
    pub policy: Option<Policy>,
    pub machines: [u64; 2],
    pub cores: [u64; 2],
    pub gpus: [u64; 2],
    pub running: u64,
    pub queued: u64,
    pub pause: Option<String>,
    /// What its listed prices are multiplied by now.
    pub price_level: f64,
}

impl Load {
    pub fn policy_name(&self) -> &'static str {
        self.policy.map_or("slurm", Policy::name)
    }
}

fn in_outside_use(machine: &Machine, need: Need) -> Option<&'static str> {
    let left = machine.capacity;
    let causes = [
        (need.cores > left.cores, "the cores that it needs are"),
        (need.memory > left.memory, "the memory that it needs is"),
        (need.disk > left.disk, "the disk space that it needs is"),
        (!need.fits(left), "the GPUs that it needs are"),
    ];
    causes.into_iter().find_map(|(applies, cause)| applies.then_some(cause))
}

impl Provider {
    /// The tickets before `place` that want some of these machines: how many, and about how long
    /// those without a reservation will keep all of the machines busy.
    fn ahead(&self, place: Order, kind: &[Choice]) -> (usize, Duration) {
        let (mut count, mut work, mut competes) = (0, 0.0, HashMap::new());
        let (mut last, mut is_wanted) = (None, Vec::new());
        for entry in self.queue.entries.range(..place).map(|(_, entry)| entry) {
            if is_wanted.is_empty() {
                is_wanted = vec![false; self.machines.all.len()];
                each(kind).for_each(|(index, _)| is_wanted[index] = true);
            }
            let key = entry.kind.as_ptr();
            last = last.filter(|(known, _)| *known == key).or_else(|| {
                let overlaps = || each(&entry.kind).any(|(index, _)| is_wanted[index]);
                Some((key, *competes.entry(key).or_insert_with(overlaps)))
            });
            if last == Some((key, true)) {
                count += 1;
                work += if entry.needs_look { 0.0 } else { f64::from(entry.work) };
            }
        }
        let cores = each(kind).map(|(index, _)| f64::from(self.machines.all[index].capacity.cores));
        let busy = Duration::try_from_secs_f64(work / cores.sum::<f64>());
        (count, sane(busy.unwrap_or_default()))
    }

    fn waiter(&self, id: &TicketId) -> Option<(Order, &Waiter)> {
        self.queue.places.get(id).map(|order| (*order, &*self.queue.entries[order].waiter))
    }

    fn admits(&self, ask: &Ask) -> bool {
        self.machines.inventory.policy.refusal(&self.site, ask).is_none()
            && ask.limit <= MAX_TIME_LIMIT
    }

    pub(super) fn outlook(
        &mut self,
        now: Time,
        job: &JobId,
        ask: &Ask,
        weight: u64,
        (unit, most): (Unit, u32),
    ) -> Outlook {
        let own = self
            .waiter(&TicketId { job: job.clone(), is_share: true })
            .filter(|(order, _)| order.is_firm());
        let share = own.map(|(order, waiter)| (order.stamp(), waiter.ticket.ask.clone()));
        let nothing = Outlook {
            stamp: self.queue.stamp.max(self.delegated.stamp),
            share,
            ..Outlook::default()
        };
        let is_admitted = self.admits(ask);
        let Some(wants) = is_admitted.then(|| self.machines.wants(&self.site, ask)).flatten()
        else {
            return nothing;
        };
        // The soft reservations behind it would yield, as would that of the job's own share.
        let first = Order::first_of(weight);
        let share = self
            .queue
            .places
            .get(&TicketId { job: job.clone(), is_share: true })
            .filter(|own| **own < first);
        let behind = self.queue.planner.reserved_from(first);
        let yielding = behind
            .chain(share.copied())
            .filter_map(|order| self.queue.entries[&order].waiter.reservation.as_ref());
        let yielding: Vec<_> = yielding.filter(|reservation| reservation.is_booked).collect();
        yielding.iter().for_each(|each| self.machines.release(now, &each.span, &each.rooms));
        let length = ask.limit + GRACE + HOLD;
        let (units, mut gains) = match &wants[..] {
            [(kind, _)] => self.units(now, kind, unit, length),
            _ => {
                let start = self.machines.earliest(&wants, now, length, |_| true);
                let fits = self.machines.fit_now(&wants, now, now + length).is_some();
                (if fits { most } else { 0 }, Vec::from_iter(start.map(|start| (start, most))))
            }
        };
        yielding.iter().for_each(|each| self.machines.book(now, &each.span, &each.rooms));

        gains.sort_unstable();
        let (mut later, mut sum) = (Vec::new(), 0_u32);
        for (at, gain) in gains {
            if sum < most {
                sum = sum.saturating_add(gain).min(most);
                later.push((at - now, sum));
            }
        }
        let stride = later.len().div_ceil(MAX_OUTLOOK_STEPS).max(1);
        let later = later.into_iter().rev().step_by(stride).rev();
        let backlog = self.ahead(Order::FIRST_SOFT, &wants[0].0).1;
        let most = most.min(
            ask.demands
                .first()
                .filter(|_| wants.len() == 1 && unit == Unit::Machines)
                .map_or(u32::MAX, |only| {
                    self.machines.inventory.policy.limits.machines_with(only.resources)
                }),
        );
        let later = later.map(|(wait, units): (Duration, u32)| (wait, units.min(most))).collect();
        Outlook { now: units.min(most), later, backlog, ..nothing }
    }

    /// The units that are free now for `length`, and when how many come free for good.
    fn units(
        &self,
        now: Time,
        kind: &Kind,
        unit: Unit,
        length: Duration,
    ) -> (u32, Vec<(Time, u32)>) {
        let mut machines: Vec<(&Machine, Need)> = each(kind)
            .map(|(index, need)| (&self.machines.all[index], need))
            .filter(|(machine, _)| !machine.is_drained)
            .collect();
        if unit == Unit::Cores {
            let largest = machines.into_iter().max_by_key(|(machine, _)| machine.capacity.cores);
            machines = Vec::from_iter(largest);
        }
        let (mut at_once, mut gains) = (0, Vec::new());
        for (machine, need) in machines {
            let units = |free: Room| match unit {
                Unit::Machines => u32::from(need.fits(free)),
                Unit::Cores => free.cores,
            };
            at_once += units(machine.free(now, now + length));
            let (mut peak, mut after) = (Room::default(), None);
            for (at, booked) in machine.calendar.from(now).rev() {
                peak = peak.peak(booked);
                let here = units(machine.capacity.minus(peak));
                gains.extend(after.map(|(then, more): (Time, u32)| (then, more - here)));
                after = Some((at, here));
            }
            gains.extend(after);
        }
        gains.retain(|(_, gain)| *gain > 0);
        (at_once, gains)
    }

    /// `None` if there is no such ticket here.
    pub fn forecast(&self, now: Time, id: &TicketId) -> Option<Forecast> {
        let Some((order, waiter)) = self.waiter(id) else {
            return self.delegated.forecast(now, id);
        };
        let (kind, count) = &waiter.wants[0];
        let shortage = || self.shortage(kind, *count);
        let undrained = each(kind).filter(|(index, _)| !self.machines.all[*index].is_drained);
        let is_over_share =
            waiter.is_guest && !self.machines.is_within_share(least(&waiter.wants), false);
        let unknown = |reason: &str| Some(Forecast { starts_in: None, reason: reason.into() });
        let (start, reason) = match &waiter.reservation {
            _ if undrained.count() < *count as usize => {
                return unknown("the machines that fit it are drained");
            }
            _ if let Some(busy) = each(kind)
                .find_map(|(index, need)| in_outside_use(&self.machines.all[index], need)) =>
            {
                return unknown(&format!("{busy} in use outside gridlore"));
            }
            None if waiter.holds.is_empty()
                && self.machines.is_kept_from(waiter)
                && self.machines.has_room(&waiter.wants) =>
            {
                return unknown(
                    "it has time to spare, and so leaves the last idle cores to urgent jobs",
                );
            }
            None if is_over_share && waiter.holds.is_empty() => {
                return unknown("guests have all that they may have there");
            }
            _ if !waiter.holds.is_empty() => (now, "room is held for it".into()),
            Some(reservation) => {
                let names =
                    reservation.rooms.iter().map(|(index, _)| &self.machines.all[*index].name);
                let verb = if reservation.rooms.len() == 1 { "is" } else { "are" };
                let how = if order.is_firm() { "reserved for it" } else { "next for it" };
                let cause = shortage().map(|cause| format!("; {cause}")).unwrap_or_default();
                (reservation.span.start, format!("{} {verb} {how}{cause}", some_of(names, 3)))
            }
            None => {
                let (ahead, busy) = self.ahead(order, kind);
                let start = self.machines.earliest(&waiter.wants, now, waiter.length(), |_| true);
                let behind =
                    (ahead > 0).then(|| format!("it is behind {}", counted(ahead, "other job")));
                let causes: Vec<String> = behind.into_iter().chain(shortage()).collect();
                let otherwise = match id.is_share {
                    true => "it waits for the other sites",
                    false => "the room that is free is reserved for other jobs",
                };
                (
                    start? + busy,
                    if causes.is_empty() { otherwise.into() } else { causes.join("; ") },
                )
            }
        };
        Some(Forecast { starts_in: Some(start.saturating_sub(now)), reason })
    }

    /// What the machines that could run a job lack right now.
    fn shortage(&self, kind: &[Choice], wanted: u32) -> Option<String> {
        let free = each(kind).map(|(index, need)| (need, self.machines.all[index].free_now()));
        let with_room = free.clone().filter(|(need, free)| need.fits(*free)).count();
        let are = |count: u64| if count == 1 { "1 is".into() } else { format!("{count} are") };
        if with_room >= wanted as usize {
            return None;
        } else if wanted > 1 {
            return Some(format!("it needs {wanted} machines, and {} free", are(with_room as u64)));
        }
        let lacking = |what: &str, of: fn((Need, Room)) -> (u32, u32)| {
            let amounts = free.clone().map(of);
            let all: u64 = amounts.clone().map(|(free, _)| u64::from(free)).sum();
            let most = amounts.clone().map(|(free, _)| free).max()?;
            let needed = counted(amounts.clone().map(|(_, needed)| needed).min()?, what);
            amounts.clone().all(|(free, needed)| free < needed).then(|| match all == most.into() {
                true => format!("it needs {needed}, and {} free", are(all)),
                false => format!(
                    "it needs {needed} on one machine, and {} free, at most {most} together",
                    are(all)
                ),
            })
        };
        lacking("GPU", |(need, free)| ((free.gpus & need.among).count_ones(), need.gpus))
            .or_else(|| lacking("core", |(need, free)| (free.cores, need.cores)))
            .or_else(|| {
                let is_memory = free.clone().all(|(need, free)| free.memory < need.memory);
                let cause = "no machine has all that it needs free at once";
                let cause = if free.clone().all(|(need, free)| free.disk < need.disk) {
                    "too little disk space is free"
                } else {
                    cause
                };
                Some(if is_memory { "too little memory is free" } else { cause }.into())
            })
    }

    /// When each machine that could meet the ask's first demand would have room for a new job.
    pub fn vacancies(&self, now: Time, ask: &Ask) -> Vec<Vacancy> {
        let Some(demand) = ask.demands.first().filter(|_| self.admits(ask)) else {
            return Vec::new();
        };
        let (kind, length) =
            (self.machines.kind(&self.site, demand, ask.user.site != self.site), ask.limit + GRACE);
        let (queue, mut vacancies) = (self.ahead(Order::LAST, &kind).1, Vec::<Vacancy>::new());
        let is_lent = |(index, need): &(usize, Need)| {
            let machine = &self.machines.all[*index];
            !machine.is_drained && need.fits(machine.capacity)
        };
        for (index, need) in each(&kind).filter(is_lent) {
            let machine = &self.machines.all[index];
            let mut openings = machine.calendar.openings(machine.capacity, need, now, length);
            let later = openings.next().map_or(now, |opening| *opening.start()) - now + queue;
            let (free, has_room) = (machine.free_now(), need.fits(machine.free(now, now + length)));
            let mut vacancy = Vacancy {
                machines: Vec::new(),
                starts_in: if has_room { Duration::ZERO } else { later.max(GRACE) },
                is_idle: machine.taken.cores == 0,
                free_cores: free.cores,
                free_gpus: free.gpus.count_ones(),
            };
            let figures = |of: &Vacancy| (of.starts_in, of.is_idle, of.free_cores, of.free_gpus);
            if let Some(alike) = vacancies.pop_if(|last| figures(last) == figures(&vacancy)) {
                vacancy = alike;
            }
            vacancy.machines.push(machine.name.clone());
            vacancies.push(vacancy);
        }
        vacancies
    }

    /// What it would say to a ticket now.
    pub(crate) fn bid(
        &self,
        now: Time,
        home: &gridlore_model::SiteName,
        ask: &Ask,
        ledger: &crate::ledger::Ledger,
    ) -> Result<Bid, String> {
        self.machines.inventory.policy.refusal(&self.site, ask).map_or(Ok(()), Err)?;
        let want = |demand: &Demand| {
            (self.machines.kind(&self.site, demand, ask.user.site != self.site), demand.machines)
        };
        let wants: Vec<_> = ask.demands.iter().map(want).collect();
        if wants.is_empty()
            || ask.limit > MAX_TIME_LIMIT
            || wants.iter().any(|(kind, count)| *count == 0 || each(kind).count() < *count as usize)
        {
            return Err("too few of the machines that it runs jobs on fit".into());
        }
        if let Some(credit) = self.credit(home, ledger) {
            self.machines.check_credit(&wants, ask, (home, credit), now)?;
        }
        let (quote, length) =
            (self.machines.quote(&wants, self.machines.level.at(now)), ask.limit + GRACE + HOLD);
        let later = || {
            Some(
                (self.machines.earliest(&wants, now, length, |_| true)? - now
                    + self.ahead(Order::LAST, &wants[0].0).1)
                    .max(GRACE),
            )
        };
        Ok(match self.machines.fit_now(&wants, now, now + length) {
            Some(rooms) => Bid {
                rate: self.machines.rate(&rooms, quote, now),
                starts_in: Some(Duration::ZERO),
            },
            None => Bid { rate: quote.rate, starts_in: later() },
        })
    }

    pub fn load(&self, now: Time) -> Load {
        let sum = |of: fn(Room) -> u32| {
            let all = self.machines.all.iter();
            all.fold([0, 0], |[used, all], machine| {
                [
                    used + u64::from(of(machine.whole.minus(machine.free_now()))),
                    all + u64::from(of(machine.whole)),
                ]
            })
        };
        Load {
            policy: (!self.is_delegated()).then_some(self.machines.inventory.queueing.policy),
            machines: sum(|room| room.cores.min(1)),
            pause: self.machines.inventory.policy.pause.clone(),
            cores: sum(|room| room.cores),
            gpus: sum(|room| room.gpus.count_ones()),
            price_level: self.machines.level.at(now),
            running: self.running().count() as u64,
            queued: self.queued() as u64,
        }
    }
}

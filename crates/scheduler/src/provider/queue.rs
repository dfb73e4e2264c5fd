//! The tickets that wait at this site, in the order in which they are served.
//!
//! A ticket is journalled before its home is told that it is queued, so it needs no frequent
//! renewal, and keeps its place across a restart.

use super::{
    Policy,
    admission::{Admitted, Intake, reply},
    backfill::{PATIENCE, Pass, Planner, Reservation},
    machines::{Kind, Machines, least},
    pricing::Quote,
    runs::Granted,
};
use crate::{
    Key, Record, TicketId, Time, Turn,
    agenda::Agenda,
    protocol::{Answer, LEASE_RENEWALS, Serial, Terms, Ticket, sane},
};
use gridlore_model::{
    SiteName,
    job::{BATCH_WINDOW, GRACE, JobId, MAX_MACHINES},
    text::stable_hash,
};
use serde::{Deserialize, Serialize};
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

/// What is added to the weight of a guest where the site favours its own users.
const GUEST_WEIGHT: u64 = 1 << 62;
/// A place in the queue. Two shares have the same order at every site, so rivals cannot deadlock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Order {
    /// 0 for a firm place.
    weight: u64,
    stamp: u64,
    tie: u64,
}

impl Order {
    pub const FIRST: Self = Self { weight: 0, stamp: 0, tie: 0 };
    pub const FIRST_SOFT: Self = Self { weight: 1, stamp: 0, tie: 0 };
    pub const LAST: Self = Self { weight: u64::MAX, stamp: u64::MAX, tie: u64::MAX };

    pub fn new(ticket: &Ticket, weight: u64, stamp: u64) -> Self {
        let TicketId { job, is_share } = &ticket.id;
        let name = job.home.as_str().bytes().chain(job.number.to_le_bytes());
        Self { weight, stamp, tie: stable_hash(name.chain([u8::from(*is_share)])) }
    }

    /// The first soft place with this weight.
    pub fn first_of(weight: u64) -> Self {
        Self { weight: weight.max(1), ..Self::FIRST_SOFT }
    }

    pub fn stamp(self) -> u64 {
        self.stamp
    }

    pub fn is_firm(self) -> bool {
        self.weight == 0
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Filed {
    pub(crate) ticket: Ticket,
    pub(super) order: Order,
    pub(super) quote: Option<Quote>,
    /// Under a batch system, its jobs there.
    pub(super) pilots: Vec<Serial>,
}

pub struct Waiter {
    pub ticket: Ticket,
    pub wants: Vec<(Kind, u32)>,
    pub quote: Quote,
    /// It starts no sooner. `None` for a share whose other sites cannot say when they could.
    pub from: Option<Time>,
    pub holds: Vec<Serial>,
    pub reservation: Option<Reservation>,
    /// The start that its home was last told, if it has been told anything. Zero is at once.
    pub told: Option<Option<Time>>,
    pub is_saved: bool,
    pub is_guest: bool,
    /// How much longer than usual room is held for it.
    pub slowness: Duration,
    bytes: usize,
    expires: Option<Time>,
}

impl Waiter {
    /// How long it keeps its room, at most.
    pub fn length(&self) -> Duration {
        let is_standing = matches!(self.ticket.terms, Terms::Standing(_));
        self.slowness
            + self.ticket.ask.limit
            + GRACE
            + if is_standing { BATCH_WINDOW } else { Duration::ZERO }
    }

    pub fn answer(&self, answer: Answer, turn: &mut Turn) {
        reply(&self.ticket, answer, turn);
    }

    pub fn save(&mut self, order: Order, turn: &mut Turn) {
        turn.save(Record::Ticket(Filed {
            ticket: self.ticket.clone(),
            order,
            quote: Some(self.quote),
            pilots: Vec::new(),
        }));
        self.is_saved = true;
    }
}

/// What a pass over a long queue reads of most tickets is here, and the rest is behind a pointer.
pub struct Entry {
    /// It cannot start while the site has fewer idle cores.
    pub least_cores: u64,
    /// In seconds of one core, going by its limit.
    pub work: f32,
    pub kind: Kind,
    /// Whether a pass must look at it even if it can neither start nor reserve.
    pub needs_look: bool,
    pub waiter: Box<Waiter>,
}

pub struct Queue {
    site: SiteName,
    pub entries: BTreeMap<Order, Entry>,
    pub places: HashMap<TicketId, Order>,
    pub planner: Planner,
    pub stamp: u64,
    pub needs_pass: bool,
    /// The fewest that its tickets need together.
    pub waiting_cores: u64,
    /// The tickets that are new or have changed since the last pass.
    arrivals: Vec<Order>,
    shares: BTreeSet<Order>,
    expiries: Agenda<Order>,
    /// When the first firm reservation begins. What it waited for may have moved away, and then nothing else wakes it.
    pass_at: Option<Time>,
    pub intake: Intake,
}

impl Queue {
    pub fn new(site: SiteName) -> Self {
        Self {
            site,
            entries: BTreeMap::new(),
            places: HashMap::new(),
            planner: Planner::default(),
            stamp: 0,
            needs_pass: false,
            waiting_cores: 0,
            arrivals: Vec::new(),
            shares: BTreeSet::new(),
            expiries: Agenda::default(),
            pass_at: None,
            intake: Intake::default(),
        }
    }

    /// Judges every ticket anew, for machines on which nothing is held or reserved.
    pub fn refile(&mut self, restored: Vec<Filed>, machines: &mut Machines, turn: &mut Turn) {
        let old =
            std::mem::replace(self, Self { stamp: self.stamp, ..Self::new(self.site.clone()) });
        let waiting = old.entries.into_iter().map(|(order, entry)| {
            let Waiter { ticket, from, is_saved, quote, .. } = *entry.waiter;
            (ticket, order, from, is_saved, Some(quote))
        });
        let restored = restored.into_iter().map(|Filed { ticket, order, quote, .. }| {
            (ticket, order, Some(Time::ZERO), true, quote)
        });
        for (ticket, order, from, is_saved, quote) in waiting.chain(restored) {
            let id = ticket.id.clone();
            match self.admit(ticket, quote, machines, turn) {
                Some(waiter) => {
                    let told = is_saved.then_some(None);
                    self.insert(
                        order,
                        Box::new(Waiter { from, is_saved, told, ..waiter }),
                        turn.now,
                    );
                }
                None if is_saved => turn.forget(Key::Ticket(id)),
                None => {}
            }
        }
        self.needs_pass = true;
    }

    fn admit(
        &self,
        ticket: Ticket,
        promised: Option<Quote>,
        machines: &mut Machines,
        turn: &mut Turn,
    ) -> Option<Waiter> {
        let Admitted { wants, bytes, quote } =
            self.intake.admit(&self.site, &ticket, promised, machines, turn)?;
        let (holds, reservation, told, expires, slowness) = Default::default();
        let (from, is_saved, is_guest) =
            (Some(Time::ZERO), false, ticket.ask.user.site != self.site);
        Some(Waiter {
            ticket,
            wants,
            quote,
            from,
            holds,
            reservation,
            told,
            is_saved,
            is_guest,
            slowness,
            bytes,
            expires,
        })
    }

    fn insert(&mut self, order: Order, mut waiter: Box<Waiter>, now: Time) {
        let (least_cores, terms) = (least(&waiter.wants)[0], waiter.ticket.terms);
        let copies = if let Terms::Standing(copies) = terms { copies as f32 } else { 1.0 };
        let work = least_cores as f32 * copies * waiter.ticket.ask.limit.as_secs_f32();
        let expires = now + terms.renewal() * LEASE_RENEWALS;
        self.expiries.set(&order, &mut waiter.expires, Some(expires));
        self.intake.add(&waiter.ticket, waiter.bytes);
        self.stamp = self.stamp.max(order.stamp);
        self.places.insert(waiter.ticket.id.clone(), order);
        self.waiting_cores += least_cores;
        self.arrivals.push(order);
        self.shares.extend(waiter.ticket.id.is_share.then_some(order));
        let kind = waiter.wants[0].0.clone();
        self.entries.insert(order, Entry { least_cores, work, kind, needs_look: true, waiter });
    }

    /// Takes a ticket out of the queue with its holds, but without its reservation.
    fn lift(&mut self, order: Order, machines: &mut Machines, now: Time) -> Option<Box<Waiter>> {
        let Entry { mut waiter, least_cores, .. } = self.entries.remove(&order)?;
        self.waiting_cores -= least_cores;
        self.places.remove(&waiter.ticket.id);
        self.shares.remove(&order);
        self.expiries.set(&order, &mut waiter.expires, None);
        self.intake.remove(&waiter.ticket, waiter.bytes);
        // A firm ticket may have kept later ones from reserving.
        self.needs_pass |= self.planner.unreserve(order, &mut waiter, machines, now).is_some()
            || (order.is_firm() && waiter.ticket.ask.machines() > 1);
        Some(waiter)
    }

    fn drop_holds(&mut self, waiter: &mut Waiter, machines: &mut Machines, now: Time) {
        for hold in std::mem::take(&mut waiter.holds) {
            self.drop_hold(&waiter.ticket.id.job, hold, machines, now);
        }
    }

    fn remove(&mut self, order: Order, machines: &mut Machines, turn: &mut Turn) {
        let Some(mut waiter) = self.lift(order, machines, turn.now) else { return };
        self.drop_holds(&mut waiter, machines, turn.now);
        if waiter.is_saved {
            turn.forget(Key::Ticket(waiter.ticket.id));
        }
    }

    /// A ticket keeps its stamp, except that it joins the firm ones at their end. Work that pays better weighs less.
    fn order(
        &self,
        ticket: &Ticket,
        old: Option<Order>,
        machines: &mut Machines,
        now: Time,
    ) -> Order {
        // A share must have the same order at every site.
        let is_priced =
            !machines.is_free && !ticket.id.is_share && ticket.ask.machines() <= MAX_MACHINES;
        let known = old
            .and_then(|old| self.entries.get(&old))
            .map(|entry| (entry.waiter.quote, entry.least_cores));
        let mut fresh = || {
            machines
                .wants(&self.site, &ticket.ask)
                .map(|wants| (machines.quote(&wants, machines.level.at(now)), least(&wants)[0]))
        };
        let priced = is_priced.then(|| known.or_else(&mut fresh)).flatten();
        let weight = priced.map_or(ticket.weight, |(quote, cores)| {
            (ticket.weight as f64 / machines.pay(quote, cores)) as u64
        });
        let inventory = &machines.inventory;
        let is_adaptive = inventory.queueing.policy == Policy::Adaptive;
        let comes_last = inventory.terms.favours_own_users && ticket.ask.user.site != self.site;
        let is_firm = ticket.is_aged || !(is_adaptive || comes_last);
        let (is_firm, stamp) = match (ticket.terms, old) {
            (Terms::Share { stamp, .. }, _) => (is_firm, stamp),
            (_, Some(old)) if old.is_firm() || !is_firm => (old.is_firm(), old.stamp),
            _ => (is_firm, self.stamp.saturating_add(1)),
        };
        let weight = if is_adaptive { weight.clamp(1, GUEST_WEIGHT - 1) } else { 1 };
        Order::new(
            ticket,
            if is_firm { 0 } else { weight + u64::from(comes_last) * GUEST_WEIGHT },
            stamp,
        )
    }
    pub fn file(&mut self, ticket: Ticket, machines: &mut Machines, turn: &mut Turn) {
        let (now, old) = (turn.now, self.places.get(&ticket.id).copied());
        let order = self.order(&ticket, old, machines, now);
        let from = match ticket.terms {
            Terms::Share { from, .. } => from.map(|wait| now + sane(wait)),
            _ => Some(Time::ZERO),
        };
        let known = old.and_then(|old| self.entries.get(&old)).map(|entry| &entry.waiter.ticket);
        let is_share = matches!(ticket.terms, Terms::Share { .. });
        let is_taken = old != Some(order) && self.entries.contains_key(&order);
        if known.is_some_and(|known| known.revision > ticket.revision)
            || is_share != ticket.id.is_share
            || is_taken
        {
            return;
        }
        let quote = old.and_then(|old| self.entries.get(&old)).map(|entry| entry.waiter.quote);
        let quote = quote.filter(|_| known.is_some_and(|known| known.ask == ticket.ask));
        let is_alike = |known: &Ticket| {
            known.ask == ticket.ask
                && (known.most == ticket.most
                    || quote.is_some_and(|quote| quote.dearest <= known.most.min(ticket.most)))
                && std::mem::discriminant(&known.terms) == std::mem::discriminant(&ticket.terms)
        };
        let is_alike = known.is_some_and(is_alike);
        // A ticket that is only renewed keeps its reservation.
        if is_alike
            && !is_share
            && old == Some(order)
            && let Some(Entry { waiter, needs_look, .. }) = self.entries.get_mut(&order)
            && waiter.ticket.terms == ticket.terms
        {
            self.expiries.set(
                &order,
                &mut waiter.expires,
                Some(now + ticket.terms.renewal() * LEASE_RENEWALS),
            );
            (waiter.ticket, waiter.told, *needs_look) = (ticket, None, true);
            waiter.holds.iter().for_each(|hold| self.planner.offer(waiter, *hold, turn));
            return self.arrivals.push(order);
        }
        let mut waiter = match (old, is_alike) {
            (Some(old), true) => {
                let Some(mut waiter) = self.lift(old, machines, now) else { return };
                (waiter.ticket, waiter.told) = (ticket, None);
                waiter
            }
            _ => {
                old.into_iter().for_each(|old| self.remove(old, machines, turn));
                let Some(waiter) = self.admit(ticket, quote, machines, turn) else {
                    return;
                };
                Box::new(waiter)
            }
        };
        // Otherwise two shares that each plan around the other could push each other back for ever.
        if is_share && waiter.from != from {
            for later in self.shares.range(order..) {
                let entry = self.entries.get_mut(later).expect("a share has a ticket");
                self.needs_pass |=
                    self.planner.unreserve(*later, &mut entry.waiter, machines, now).is_some();
            }
        }
        waiter.from = from;
        if from.is_none_or(|from| now < from) {
            self.drop_holds(&mut waiter, machines, now);
        }
        waiter.holds.iter().for_each(|hold| self.planner.offer(&waiter, *hold, turn));
        // A share that was filed at the same time as its rivals may have its place before theirs.
        if is_share && old != Some(order) {
            self.unreserve_from(order, machines, now);
        }
        if is_share && from.is_some_and(|from| from <= now) && waiter.holds.is_empty() {
            self.displace_shares(order, machines, now);
        }
        self.insert(order, waiter, now);
    }

    /// Rivals that each hold a part of what the other needs would wait for ever, so the later yield.
    fn displace_shares(&mut self, first: Order, machines: &mut Machines, now: Time) {
        let later = self.shares.range(first..).map(|order| &self.entries[order].waiter);
        let holds = later.flat_map(|waiter| {
            waiter.holds.iter().map(|hold| (waiter.ticket.id.job.clone(), *hold))
        });
        for (job, hold) in holds.collect::<Vec<_>>() {
            self.drop_hold(&job, hold, machines, now);
        }
    }

    pub fn withdraw(
        &mut self,
        id: &TicketId,
        revision: Serial,
        machines: &mut Machines,
        turn: &mut Turn,
    ) {
        let is_meant = |order: &Order| self.entries[order].waiter.ticket.revision <= revision;
        if let Some(order) = self.places.get(id).copied().filter(is_meant) {
            self.remove(order, machines, turn);
        }
    }

    pub fn drop_hold(&mut self, job: &JobId, id: Serial, machines: &mut Machines, now: Time) {
        let Some(hold) = self.planner.take_hold(job, id) else { return };
        machines.give_back(now, hold.booked_until, &hold.rooms, hold.is_guest);
        if let Some(order) = self.places.get(&hold.ticket)
            && let Some(entry) = self.entries.get_mut(order)
        {
            entry.waiter.holds.retain(|held| *held != id);
            entry.needs_look = true;
            self.arrivals.push(*order);
            if order.is_firm() && !hold.ticket.is_share {
                self.planner.pass_over(&job.home, *order);
            }
        }
        self.needs_pass = true;
    }

    /// Uses up a hold, if it is still there.
    pub fn grant(
        &mut self,
        job: &JobId,
        id: Serial,
        machines: &mut Machines,
        turn: &mut Turn,
    ) -> Option<Granted> {
        let (now, hold) = (turn.now, self.planner.take_hold(job, id));
        self.planner.time_grant(&job.home, hold.as_ref().map(|hold| now - hold.since));
        let hold = hold?;
        let order = self.places[&hold.ticket];
        let is_backfilled =
            self.planner.reserved_from(Order::FIRST).next().is_some_and(|first| first < order);
        let waiter = &mut self.entries.get_mut(&order)?.waiter;
        waiter.holds.retain(|held| *held != id);
        // A share still has to hear that the others are ready.
        let is_share = hold.ticket.is_share;
        let booked_until =
            if is_share { hold.booked_until } else { hold.booked_until.min(now + waiter.length()) };
        machines.release(now, &(booked_until..hold.booked_until), &hold.rooms);
        let (ask, terms) = (waiter.ticket.ask.clone(), waiter.ticket.terms);
        let (is_standing, policy) =
            (matches!(terms, Terms::Standing(_)), machines.inventory.queueing.policy);
        if !is_standing {
            self.remove(order, machines, turn);
        } else if order.is_firm() && (policy == Policy::Adaptive || waiter.ticket.is_aged) {
            // Having aged gets an array one turn, and not the whole site.
            let mut waiter = self.lift(order, machines, now)?;
            waiter.ticket.is_aged = false;
            let order = self.order(&waiter.ticket, None, machines, now);
            waiter.told = None;
            self.insert(order, waiter, now);
        } else if terms == Terms::Standing(waiter.holds.len() as u32 + 1) {
            self.needs_pass = true;
        }
        if is_standing && machines.inventory.policy.prices.range.is_some() {
            self.requote(&hold.ticket, machines, now);
        }
        let placements = machines.placements(&self.site, &ask, &hold.rooms);
        Some(Granted {
            rate: hold.rate,
            ask,
            is_share,
            is_standing,
            placements,
            is_backfilled,
            rooms: hold.rooms,
            booked_until,
            pilot: None,
        })
    }

    /// An array's quote follows the site's prices from task to task, as far as the array would pay.
    /// Beyond that it stands: the home, which expects no answer, might not hear of a refusal.
    fn requote(&mut self, id: &TicketId, machines: &mut Machines, now: Time) -> Option<()> {
        let Entry { kind, waiter, .. } = self.entries.get_mut(self.places.get(id)?)?;
        let (wants, most) = (machines.wants(&self.site, &waiter.ticket.ask)?, waiter.ticket.most);
        let quote = machines.quote(&wants, machines.level.at(now));
        (quote.rate <= most).then(|| {
            (waiter.wants, waiter.quote) = (machines.narrowed(wants, quote, most), quote);
            *kind = waiter.wants[0].0.clone();
        })
    }
    fn unreserve_from(&mut self, first: Order, machines: &mut Machines, now: Time) {
        for order in self.planner.reserved_from(first).collect::<Vec<_>>() {
            let entry = self.entries.get_mut(&order).expect("a reservation has a ticket");
            self.planner.unreserve(order, &mut entry.waiter, machines, now);
            self.needs_pass = true;
        }
    }

    fn pass(&mut self, machines: &mut Machines, turn: &mut Turn) {
        let is_back = |home: &SiteName, _: &mut Order| turn.silence(home) < PATIENCE;
        let first = self.planner.passed_over.extract_if(.., is_back).map(|(_, order)| order).min();
        self.unreserve_from(first.unwrap_or(Order::FIRST_SOFT), machines, turn.now);
        let (mut pass, mut rest) = (Pass::new(&mut self.planner, machines, turn), Order::LAST);
        for (order, entry) in &mut self.entries {
            if pass.is_over(*order) {
                rest = *order;
                break;
            }
            pass.serve(*order, entry);
        }
        // These have homes that wait to hear, even if it is only that they must queue.
        for order in self.arrivals.iter().chain(&self.shares).filter(|order| **order >= rest) {
            self.entries.get_mut(order).into_iter().for_each(|entry| pass.serve(*order, entry));
        }
        let firm = self.planner.reserved_from(Order::FIRST).take_while(|order| order.is_firm());
        let starts = firm
            .filter_map(|order| Some(self.entries[&order].waiter.reservation.as_ref()?.span.start));
        self.pass_at = starts.filter(|start| *start > turn.now).min();
        self.needs_pass = false;
    }

    pub fn advance(&mut self, machines: &mut Machines, turn: &mut Turn) -> Option<Time> {
        let now = turn.now;
        while let Some(order) = self.expiries.pop(now) {
            self.remove(order, machines, turn);
        }
        while let Some((job, hold)) = self.planner.lapsed(now) {
            turn.links.suspect(now, &job.home);
            self.drop_hold(&job, hold, machines, now);
        }
        self.needs_pass |= self.pass_at.is_some_and(|at| at <= now);
        // A newcomer that disturbs no reservation is judged alone.
        self.arrivals.sort_unstable();
        for order in &self.arrivals {
            let Some(entry) = self.entries.get_mut(order).filter(|_| !self.needs_pass) else {
                continue;
            };
            self.needs_pass =
                order.is_firm() || self.planner.reserved_from(*order).next().is_some();
            if !self.needs_pass {
                Pass::new(&mut self.planner, machines, turn).serve(*order, entry);
            }
        }
        if self.needs_pass {
            self.pass(machines, turn);
        }
        self.arrivals.clear();
        self.expiries.next().into_iter().chain(self.planner.next()).chain(self.pass_at).min()
    }
}

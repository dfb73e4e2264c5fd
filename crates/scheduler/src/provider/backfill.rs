//! Backfilling: offers to the tickets that can start, and reservations for the first that cannot.
//!
//! A *firm* reservation stands until its job starts, and only ever moves earlier. A *soft* one is
//! made anew in each pass, so it holds back only the tickets behind it. A machine has at most one of
//! each, except under conservative backfilling, where every ticket has a firm one. Calendars go by
//! time limits alone.

use super::{
    Policy,
    machines::{Machine, Machines, Rooms, least},
    queue::{Entry, Order, Waiter},
};
use crate::{
    TicketId, Time, Turn,
    agenda::Agenda,
    links::SILENT,
    protocol::{Answer, HOLD, Serial, Terms},
};
use gridlore_model::{SiteName, job::JobId, money::Rate};
use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    time::Duration,
};

/// How long room is held where a whole [`HOLD`] could delay a reservation.
const BRIEF_HOLD: Duration = Duration::from_secs(1);
/// A firm reservation is kept this long for a home that is silent, as one that restarts is.
pub const PATIENCE: Duration = Duration::from_secs(30);
const KEPT_PERCENT: u64 = 7;
const MAX_HOPELESS: usize = 16;
const MAX_SLOWNESS: Duration = Duration::from_secs(30);
/// The most reservations of each sort, which bounds the cost of a pass.
const MAX_RESERVED: usize = 32;
const MAX_RESERVED_CONSERVATIVELY: usize = 256;
/// The most offers that one array has out.
pub const MAX_OFFERS: u32 = 256;
/// A share's home hears of no smaller change in its start.
const NEWS: Duration = Duration::from_secs(1);

pub struct Hold {
    pub ticket: TicketId,
    pub rooms: Rooms,
    pub booked_until: Time,
    spare: u32,
    pub rate: Rate,
    pub is_guest: bool,
    pub since: Time,
    lapses: Option<Time>,
}

pub struct Reservation {
    pub span: Range<Time>,
    pub rooms: Rooms,
    /// A share that has no common time yet keeps its turn at the machines, but leaves them in use.
    pub is_booked: bool,
}

#[derive(Default)]
pub struct Planner {
    holds: BTreeMap<Serial, Hold>,
    lapses: Agenda<Serial>,
    reserved: BTreeSet<Order>,
    /// For firm reservations and for soft ones: how many there are, and on how many machines.
    counts: [(usize, usize); 2],
    /// For each home, its first firm ticket that has lost its turn. Later reservations will yield to it.
    pub passed_over: BTreeMap<SiteName, Order>,
    /// How much longer room is held for the homes whose grants have come late.
    slowness: BTreeMap<SiteName, Duration>,
}

fn sort(order: Order) -> usize {
    usize::from(!order.is_firm())
}

impl Machines {
    /// Whether a patient ticket would take the idle cores that are left for short and urgent work.
    pub fn is_kept_from(&self, waiter: &Waiter) -> bool {
        let kept = self.whole[0] * KEPT_PERCENT / 100;
        waiter.ticket.is_patient
            && self.free_cores < (least(&waiter.wants)[0] + kept).min(self.whole[0])
    }
}

impl Planner {
    pub fn offer(&self, waiter: &Waiter, hold: Serial, turn: &mut Turn) {
        let Hold { spare, rate, .. } = self.holds[&hold];
        waiter.answer(Answer::Offer { hold, spare, rate }, turn);
    }

    pub fn take_hold(&mut self, job: &JobId, id: Serial) -> Option<Hold> {
        self.holds.get(&id).filter(|hold| hold.ticket.job == *job)?;
        let mut hold = self.holds.remove(&id)?;
        self.lapses.set(&id, &mut hold.lapses, None);
        Some(hold)
    }

    pub fn pass_over(&mut self, home: &SiteName, order: Order) {
        let first = self.passed_over.entry(home.clone()).or_insert(order);
        *first = order.min(*first);
    }

    /// Notes how long a home took to grant, or with `None` that the hold was gone by then.
    pub fn time_grant(&mut self, home: &SiteName, took: Option<Duration>) {
        match took {
            Some(took) if took < BRIEF_HOLD => _ = self.slowness.remove(home),
            Some(_) => {}
            None => {
                let slowness = self.slowness.entry(home.clone()).or_default();
                *slowness = (*slowness * 2).clamp(BRIEF_HOLD, MAX_SLOWNESS);
            }
        }
    }

    pub fn lapsed(&mut self, now: Time) -> Option<(JobId, Serial)> {
        self.lapses.pop(now).map(|id| (self.holds[&id].ticket.job.clone(), id))
    }

    pub fn next(&self) -> Option<Time> {
        self.lapses.next()
    }

    /// The tickets from this place on that have reservations.
    pub fn reserved_from(&self, order: Order) -> impl Iterator<Item = Order> {
        self.reserved.range(order..).copied()
    }
    fn reserve(
        &mut self,
        order: Order,
        waiter: &mut Waiter,
        reservation: Reservation,
        machines: &mut Machines,
        now: Time,
    ) {
        let Reservation { span, rooms, is_booked } = &reservation;
        if *is_booked {
            machines.book(now, span, rooms);
        }
        rooms.iter().for_each(|(index, _)| machines.all[*index].reserved[sort(order)] = true);
        let (count, on) = self.counts[sort(order)];
        self.counts[sort(order)] = (count + 1, on + rooms.len());
        self.reserved.insert(order);
        waiter.reservation = Some(reservation);
    }

    pub fn unreserve(
        &mut self,
        order: Order,
        waiter: &mut Waiter,
        machines: &mut Machines,
        now: Time,
    ) -> Option<Reservation> {
        let reservation = waiter.reservation.take()?;
        let Reservation { span, rooms, is_booked } = &reservation;
        if *is_booked {
            machines.release(now, span, rooms);
        }
        rooms.iter().for_each(|(index, _)| machines.all[*index].reserved[sort(order)] = false);
        let (count, on) = self.counts[sort(order)];
        self.counts[sort(order)] = (count - 1, on - rooms.len());
        self.reserved.remove(&order);
        Some(reservation)
    }
}

/// What is known of the tickets that ask alike.
struct Blocked {
    /// The shortest that found no room.
    length: Duration,
    /// For each sort of reservation, whether too few machines are without one.
    cannot_reserve: [bool; 2],
    /// Whether it has been asked if any has room at all.
    is_judged: bool,
}

/// One walk down the queue.
pub struct Pass<'a, 'b> {
    planner: &'a mut Planner,
    machines: &'a mut Machines,
    turn: &'a mut Turn<'b>,
    is_conservative: bool,
    /// A firm ticket waits for several machines to lose their reservations, so none gets a new one.
    is_gathering: bool,
    blocked: BTreeMap<(usize, u32), Blocked>,
    /// Kinds, sizes and sorts of ticket that are passed over unread.
    hopeless: Vec<(usize, u64, bool)>,
}

impl<'a, 'b> Pass<'a, 'b> {
    pub fn new(
        planner: &'a mut Planner,
        machines: &'a mut Machines,
        turn: &'a mut Turn<'b>,
    ) -> Self {
        let is_conservative = machines.inventory.queueing.policy == Policy::Conservative;
        Self {
            planner,
            machines,
            turn,
            is_conservative,
            is_gathering: false,
            blocked: BTreeMap::new(),
            hopeless: Vec::new(),
        }
    }

    fn may_reserve(&self, order: Order) -> bool {
        let (count, on) = self.planner.counts[sort(order)];
        match self.is_conservative {
            true => count < MAX_RESERVED_CONSERVATIVELY,
            false if order.is_firm() && self.is_gathering => false,
            false => count < MAX_RESERVED && on < self.machines.all.len(),
        }
    }

    /// Whether no ticket from this one on can start or reserve, or has a reservation.
    pub fn is_over(&self, order: Order) -> bool {
        self.machines.free_cores == 0
            && !self.may_reserve(order)
            && (!order.is_firm()
                || !self.may_reserve(Order::LAST)
                || (self.machines.inventory.queueing.policy != Policy::Adaptive
                    && !self.machines.inventory.terms.favours_own_users))
            && self.planner.reserved_from(order).next().is_none()
    }

    #[inline]
    pub fn serve(&mut self, order: Order, entry: &mut Entry) {
        let (may_fit, kind) =
            (entry.least_cores <= self.machines.free_cores, entry.kind.as_ptr().addr());
        let is_hopeless = || self.hopeless.contains(&(kind, entry.least_cores, order.is_firm()));
        if entry.needs_look || ((may_fit || self.may_reserve(order)) && !is_hopeless()) {
            self.examine(order, &mut entry.waiter, may_fit);
            if self.hopeless.len() < MAX_HOPELESS
                && !entry.needs_look
                && self.is_hopeless(order, &entry.waiter)
            {
                self.hopeless.push((kind, entry.least_cores, order.is_firm()));
            }
            entry.needs_look =
                entry.waiter.reservation.is_some() || entry.waiter.ticket.id.is_share;
        }
    }

    /// Whether no ticket that asks alike could start or reserve, however short it is.
    fn is_hopeless(&mut self, order: Order, waiter: &Waiter) -> bool {
        let cannot_reserve = !self.may_reserve(order)
            || self.blocked(waiter).is_some_and(|blocked| blocked.cannot_reserve[sort(order)]);
        let is_new = self
            .blocked(waiter)
            .is_none_or(|blocked| !std::mem::replace(&mut blocked.is_judged, cannot_reserve));
        cannot_reserve
            && is_new
            && waiter.wants.len() == 1
            && !self.machines.has_room(&waiter.wants)
    }

    /// Remembering pays only where there are machines to search.
    fn blocked(&mut self, waiter: &Waiter) -> Option<&mut Blocked> {
        let [(kind, count)] = &waiter.wants[..] else { return None };
        let unknown =
            Blocked { length: Duration::MAX, cannot_reserve: [false; 2], is_judged: false };
        (self.machines.all.len() > 1)
            .then(|| self.blocked.entry((kind.as_ptr().addr(), *count)).or_insert(unknown))
    }

    fn fit_now(&mut self, waiter: &Waiter) -> Option<Rooms> {
        let (now, length) = (self.turn.now, waiter.length());
        if self.blocked(waiter).is_some_and(|blocked| blocked.length <= length) {
            return None;
        }
        let rooms = self.machines.fit_now(&waiter.wants, now, now + BRIEF_HOLD + length);
        if let Some(blocked) = self.blocked(waiter).filter(|_| rooms.is_none()) {
            blocked.length = length;
        }
        rooms.filter(|rooms| !waiter.is_guest || self.machines.is_room_within_share(rooms))
    }

    fn hold(&mut self, waiter: &mut Waiter, rooms: Rooms) {
        let (now, length, id) = (self.turn.now, waiter.length(), self.turn.serial());
        let has_time = rooms.iter().all(|(index, room)| {
            let free = self.machines.all[*index].free(now, now + HOLD + length);
            room.minus(free) == Default::default()
        });
        let held = now + if has_time { HOLD } else { BRIEF_HOLD };
        let (lapses, booked_until) = (held + waiter.slowness, held + length);
        let is_guest = waiter.is_guest;
        self.machines.take(now, booked_until, &rooms, is_guest);
        let idle = rooms.iter().map(|(index, _)| self.machines.all[*index].free_now().cores);
        let (ticket, spare) = (waiter.ticket.id.clone(), idle.fold(0, u32::saturating_add));
        let rate = self.machines.rate(&rooms, waiter.quote, now);
        let mut hold =
            Hold { ticket, rooms, booked_until, spare, rate, is_guest, since: now, lapses: None };
        self.planner.lapses.set(&id, &mut hold.lapses, Some(lapses));
        self.planner.holds.insert(id, hold);
        waiter.holds.push(id);
        self.planner.offer(waiter, id, self.turn);
    }

    fn examine(&mut self, order: Order, waiter: &mut Waiter, may_fit: bool) {
        let (now, terms) = (self.turn.now, waiter.ticket.terms);
        let old = self.planner.unreserve(order, waiter, self.machines, now);
        if old.is_some() {
            self.blocked.clear();
            self.hopeless.clear();
        }
        let silence = self.turn.silence(&waiter.ticket.id.job.home);
        waiter.slowness =
            self.planner.slowness.get(&waiter.ticket.id.job.home).copied().unwrap_or_default();
        let most =
            if let Terms::Standing(most) = terms { most.min(MAX_OFFERS) as usize } else { 1 };
        let may_start = may_fit && silence < SILENT && waiter.from.is_some_and(|from| from <= now);
        while may_start
            && waiter.holds.len() < most
            && !self.machines.is_kept_from(waiter)
            && let Some(rooms) = self.fit_now(waiter)
        {
            self.hold(waiter, rooms);
        }
        let is_served = waiter.holds.len() >= most;
        if is_served && !matches!(terms, Terms::Standing(_)) {
            return waiter.told = waiter.told.filter(|_| !waiter.ticket.id.is_share);
        }
        let is_awaited = silence < if order.is_firm() { PATIENCE } else { SILENT };
        if order.is_firm() && !is_awaited {
            self.planner.pass_over(&waiter.ticket.id.job.home, order);
        }
        // Room that guests may not have is not kept idle for them.
        let is_within_share = || {
            !waiter.is_guest
                || self.machines.inventory.terms.guest_share.is_none()
                || self.machines.is_within_share(least(&waiter.wants), false)
        };
        let may_reserve = !is_served
            && !waiter.ticket.is_patient
            && is_awaited
            && is_within_share()
            && (old.is_some() || self.may_reserve(order));
        let plan = may_reserve.then(|| self.plan(order, waiter, old)).flatten();
        let start = match terms {
            Terms::Share { .. } => self.start_of_share(order, waiter, plan.as_ref()),
            _ => plan.as_ref().map(|plan| plan.span.start),
        };
        if let Some(plan) = plan.filter(|plan| plan.is_booked || order.is_firm()) {
            self.planner.reserve(order, waiter, plan, self.machines, now);
        }
        self.tell(order, waiter, start);
    }

    fn is_open(&self, order: Order) -> impl Fn(&Machine) -> bool + Copy + use<> {
        let is_conservative = self.is_conservative;
        move |machine| is_conservative || !machine.reserved[sort(order)]
    }

    fn plan(
        &mut self,
        order: Order,
        waiter: &Waiter,
        old: Option<Reservation>,
    ) -> Option<Reservation> {
        if self.blocked(waiter).is_some_and(|blocked| blocked.cannot_reserve[sort(order)]) {
            return None;
        }
        let (now, length, is_open) = (self.turn.now, waiter.length() + HOLD, self.is_open(order));
        let from = waiter.from.unwrap_or_default().max(now);
        let Some(start) = self.machines.earliest(&waiter.wants, from, length, is_open) else {
            self.is_gathering |= order.is_firm() && waiter.ticket.ask.machines() > 1;
            self.blocked(waiter)?.cannot_reserve[sort(order)] = true;
            return None;
        };
        // The job before it may take a moment too long to die, and that must not cost it its turn.
        let is_due = |old: &Reservation| old.span.start < now && now < old.span.start + HOLD;
        old.filter(|old| old.is_booked && is_due(old) && from == now && start > now).or_else(|| {
            let rooms = self.machines.fit(&waiter.wants, start..start + length, is_open)?;
            Some(Reservation {
                span: start..start + length,
                rooms,
                is_booked: waiter.from.is_some(),
            })
        })
    }

    /// The soonest that the other sites could ask a share to start. Any time from then until its
    /// reservation must do, or the sites could send each other back and forth for ever.
    fn start_of_share(
        &mut self,
        order: Order,
        waiter: &Waiter,
        plan: Option<&Reservation>,
    ) -> Option<Time> {
        let (now, wants, is_open) = (self.turn.now, &waiter.wants, self.is_open(order));
        let from = waiter.from.filter(|_| plan.is_some()).unwrap_or_default().max(now);
        if self.machines.fit_now(wants, now, from + BRIEF_HOLD + waiter.length()).is_some() {
            return Some(Time::ZERO);
        }
        let span = &plan?.span;
        let sooner = self.machines.earliest(wants, now, span.end - span.start, is_open);
        let is_steady =
            |sooner: &Time| self.machines.fit(wants, *sooner..span.end, is_open).is_some();
        Some(sooner.filter(is_steady).unwrap_or(span.start).max(now + NEWS))
    }

    fn tell(&mut self, order: Order, waiter: &mut Waiter, start: Option<Time>) {
        let is_share = waiter.ticket.id.is_share;
        let differs = |told: Option<Time>| {
            told.zip(start).map_or(told != start, |(told, start)| told.abs_diff(start) > NEWS)
        };
        if waiter.told.is_some_and(|told| !is_share || !differs(told)) {
            return;
        }
        if !is_share || (order.is_firm() && !waiter.is_saved) {
            waiter.save(order, self.turn);
        }
        waiter.told = Some(start);
        let ages_after = self.machines.inventory.queueing.ages_after(waiter.ticket.ask.limit);
        let answer = Answer::Queued {
            starts_in: start.map(|start| start.saturating_sub(self.turn.now)),
            ages_after: (!order.is_firm()).then_some(ages_after),
            rate: waiter.quote.rate,
        };
        waiter.answer(answer, self.turn);
    }
}

//! The tickets of a site whose own batch system does the queueing.
//!
//! Each becomes a *pilot*: a job of that system which does nothing until it is granted. When a pilot
//! has its nodes the site offers, so the batch system's policy decides when, and needs no forecast.
//! The service makes the batch system have exactly the pilots that are listed here.

use super::{
    Forecast,
    admission::{Admitted, Intake, refuse, reply},
    machines::{Kind, Machines, each},
    pricing::Quote,
    queue::{Filed, Order},
    runs::Granted,
};
use crate::{
    Key, Placement, Record, TicketId, Time, Turn,
    links::SILENT,
    protocol::{Answer, LEASE_RENEWALS, Serial, Terms, Ticket, sane},
};
use gridlore_model::{
    SiteName,
    job::{Ask, JobId, MAX_TIME_LIMIT},
    money::Rate,
};
use smol_str::SmolStr;
use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

/// No more tickets than this are counted as demand for prices.
const MAX_PRICED: usize = 1024;
/// How long an offer stands.
const HOLD: Duration = Duration::from_secs(10);
/// How long a pilot keeps its nodes idle for its home, and for the other sites of a job that spans.
const PATIENCE: [Duration; 2] = [Duration::from_secs(60), Duration::from_secs(600)];
const MAX_PILOTS_OF_ARRAY: u32 = 32;
/// How often expiries are looked for.
const TICK: Duration = Duration::from_secs(1);

/// What to ask of the batch system.
#[derive(Clone, Debug, PartialEq)]
pub struct PilotJob {
    pub job: JobId,
    pub ask: Arc<Ask>,
    /// It may have any `ask.machines()` of these, each with the GPUs that match.
    pub nodes: Vec<(SmolStr, u128)>,
    /// Of each node.
    pub cores: u32,
    pub memory: u64,
    pub gpus: u32,
    /// How long it may wait for its grant once it has its nodes.
    pub patience: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub enum PilotNews {
    Waiting(Forecast),
    /// It runs, on these nodes.
    Ready(Vec<SmolStr>),
    /// It ended before it was granted, so another is needed.
    Gone,
    /// The batch system will not take it.
    Refused(String),
}

#[derive(Default)]
struct Pilot {
    /// When it should start, and what it waits for.
    forecast: Option<(Option<Time>, String)>,
    /// Its room, and since when.
    ready: Option<(Arc<[Placement]>, Time)>,
    /// Unlike its own name, which outlives a restart, each hold's is used once.
    hold: Option<(Serial, Time)>,
    /// That of its hold.
    rate: Rate,
}

struct Entry {
    ticket: Ticket,
    wants: Vec<(Kind, u32)>,
    quote: Quote,
    from: Option<Time>,
    pilots: Vec<Serial>,
    /// What its home was last told of its start.
    told: Option<Option<Duration>>,
    bytes: usize,
    expires: Time,
}

pub struct Delegated {
    site: SiteName,
    entries: BTreeMap<Order, Entry>,
    places: HashMap<TicketId, Order>,
    pilots: BTreeMap<Serial, (Order, Pilot)>,
    pub intake: Intake,
    pub stamp: u64,
    arrivals: Vec<Order>,
    sweep_at: Time,
}

impl Entry {
    fn save(&self, order: Order, turn: &mut Turn) {
        turn.save(Record::Ticket(Filed {
            ticket: self.ticket.clone(),
            order,
            quote: Some(self.quote),
            pilots: self.pilots.clone(),
        }));
    }

    fn patience(&self) -> Duration {
        PATIENCE[usize::from(self.ticket.id.is_share)]
    }
}

impl Delegated {
    pub fn new(site: SiteName) -> Self {
        let (entries, places, pilots, intake, stamp, arrivals, sweep_at) = Default::default();
        Self { site, entries, places, pilots, intake, stamp, arrivals, sweep_at }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn pilots(&self) -> impl Iterator<Item = (Serial, usize)> {
        self.pilots
            .iter()
            .map(|(id, (order, _))| (*id, self.entries[order].ticket.ask.machines() as usize))
    }

    fn insert(
        &mut self,
        Filed { ticket, order, quote, pilots }: Filed,
        machines: &mut Machines,
        turn: &mut Turn,
    ) {
        let Some(Admitted { wants, bytes, quote }) =
            self.intake.admit(&self.site, &ticket, quote, machines, turn)
        else {
            return turn.forget(Key::Ticket(ticket.id));
        };
        self.intake.add(&ticket, bytes);
        self.places.insert(ticket.id.clone(), order);
        self.pilots.extend(pilots.iter().map(|pilot| (*pilot, (order, Pilot::default()))));
        self.stamp = self.stamp.max(order.stamp());
        let (from, expires) = (
            (!ticket.id.is_share).then_some(Time::ZERO),
            turn.now + ticket.terms.renewal() * LEASE_RENEWALS,
        );
        self.entries.insert(
            order,
            Entry { ticket, wants, quote, from, pilots, told: None, bytes, expires },
        );
    }

    fn remove(&mut self, order: Order, turn: &mut Turn) {
        let Some(entry) = self.entries.remove(&order) else { return };
        self.places.remove(&entry.ticket.id);
        self.intake.remove(&entry.ticket, entry.bytes);
        entry.pilots.iter().for_each(|pilot| _ = self.pilots.remove(pilot));
        turn.forget(Key::Ticket(entry.ticket.id));
    }
    /// Judges every ticket anew. Pilots keep their places in the batch system, and what is known of them.
    pub fn refile(&mut self, restored: Vec<Filed>, machines: &mut Machines, turn: &mut Turn) {
        let old =
            std::mem::replace(self, Self { stamp: self.stamp, ..Self::new(self.site.clone()) });
        for (order, Entry { ticket, pilots, from, quote, .. }) in old.entries {
            self.insert(Filed { ticket, order, quote: Some(quote), pilots }, machines, turn);
            self.entries.entry(order).and_modify(|entry| entry.from = from);
        }
        for (id, known) in old.pilots {
            let mut nodes = known.1.ready.iter().flat_map(|(placements, _)| placements.iter());
            if nodes.all(|node| {
                machines.number(&node.machine).is_some_and(|index| !machines.all[index].is_drained)
            }) {
                self.pilots.entry(id).and_modify(|pilot| *pilot = known);
            } else {
                self.drop_pilot(id, turn);
            }
        }
        restored.into_iter().for_each(|filed| self.insert(filed, machines, turn));
    }
    pub fn file(&mut self, ticket: Ticket, machines: &mut Machines, turn: &mut Turn) {
        let (mut order, mut quote) = (self.places.get(&ticket.id).copied(), None);
        let (stamp, from) = match ticket.terms {
            Terms::Share { stamp, from } => (Some(stamp), from.map(|wait| turn.now + sane(wait))),
            _ => (None, Some(Time::ZERO)),
        };
        match order.map(|order| (order, &self.entries[&order].ticket)) {
            _ if stamp.is_some() != ticket.id.is_share => return,
            Some((_, known)) if known.revision > ticket.revision => return,
            Some((old, known))
                if known.ask != ticket.ask
                    || ticket.most < known.most.min(self.entries[&old].quote.dearest)
                    || stamp.is_some_and(|stamp| stamp != old.stamp()) =>
            {
                quote = (known.ask == ticket.ask).then(|| self.entries[&old].quote);
                self.remove(old, turn);
                order = None;
            }
            _ => {}
        }
        // Shares go first, in the order that other sites give them too.
        let new = Order::new(
            &ticket,
            u64::from(stamp.is_none()),
            stamp.unwrap_or(self.stamp.saturating_add(1)),
        );
        if order.is_none() && !self.entries.contains_key(&new) {
            self.insert(
                Filed { ticket: ticket.clone(), order: new, quote, pilots: Vec::new() },
                machines,
                turn,
            );
        }
        let Some((order, entry)) = self
            .places
            .get(&ticket.id)
            .and_then(|order| Some((*order, self.entries.get_mut(order)?)))
        else {
            return;
        };
        entry.expires = turn.now + ticket.terms.renewal() * LEASE_RENEWALS;
        // Its pilots keep their places, and later ones may have dearer nodes.
        if entry.ticket.most < ticket.most
            && let Some(wants) = machines.wants(&self.site, &ticket.ask)
        {
            entry.wants = machines.narrowed(wants, entry.quote, ticket.most);
        }
        (entry.ticket, entry.from, entry.told) = (ticket, from, None);
        entry.save(order, turn);
        for id in &entry.pilots {
            self.pilots.entry(*id).and_modify(|(_, pilot)| pilot.hold = None);
        }
        self.arrivals.push(order);
    }

    pub fn withdraw(&mut self, id: &TicketId, revision: Serial, turn: &mut Turn) {
        if let Some(order) = self
            .places
            .get(id)
            .copied()
            .filter(|order| self.entries[order].ticket.revision <= revision)
        {
            self.remove(order, turn);
        }
    }

    fn held_by(&self, job: &JobId, hold: Serial) -> Option<(Serial, Order)> {
        let mut holding = self
            .pilots
            .iter()
            .filter(|(_, (_, pilot))| pilot.hold.is_some_and(|(own, _)| own == hold));
        holding
            .next()
            .map(|(id, (order, _))| (*id, *order))
            .filter(|(_, order)| self.entries[order].ticket.id.job == *job)
    }

    pub fn drop_hold(&mut self, job: &JobId, hold: Serial) {
        if let Some((id, _)) = self.held_by(job, hold) {
            self.pilots.entry(id).and_modify(|(_, pilot)| pilot.hold = None);
        }
    }

    fn drop_pilot(&mut self, id: Serial, turn: &mut Turn) -> Option<Pilot> {
        let (order, pilot) = self.pilots.remove(&id)?;
        let entry = self.entries.get_mut(&order)?;
        entry.pilots.retain(|own| *own != id);
        entry.save(order, turn);
        self.arrivals.push(order);
        Some(pilot)
    }

    pub fn waiting_cores(&self) -> u64 {
        self.entries
            .values()
            .take(MAX_PRICED)
            .map(|entry| super::machines::least(&entry.wants)[0])
            .sum()
    }

    pub fn grant(
        &mut self,
        job: &JobId,
        hold: Serial,
        machines: &Machines,
        turn: &mut Turn,
    ) -> Option<Granted> {
        let (id, order) = self.held_by(job, hold)?;
        let Pilot { ready, rate, .. } = self.drop_pilot(id, turn)?;
        let (placements, ticket) = (ready?.0, self.entries[&order].ticket.clone());
        let is_standing = matches!(ticket.terms, Terms::Standing(_));
        if !is_standing {
            self.remove(order, turn);
        } else if let Some(entry) = self.entries.get_mut(&order) {
            let quote = machines.quote(&entry.wants, machines.level.at(turn.now));
            entry.quote = if quote.rate <= ticket.most { quote } else { entry.quote };
        }
        let (is_share, booked_until) = (ticket.id.is_share, turn.now + ticket.ask.limit + HOLD);
        Some(Granted {
            rate,
            ask: ticket.ask,
            is_share,
            is_standing,
            placements,
            is_backfilled: false,
            rooms: Vec::new(),
            booked_until,
            pilot: Some(id),
        })
    }

    pub fn job(&self, pilot: Serial, machines: &Machines) -> Option<PilotJob> {
        let entry = &self.entries[&self.pilots.get(&pilot)?.0];
        // A batch job asks the same of every node. So several groups get named nodes, and the most that any needs.
        let listed = |count: &u32| if entry.wants.len() > 1 { *count as usize } else { usize::MAX };
        let usable = |kind| each(kind).filter(|(index, _)| !machines.all[*index].is_drained);
        let nodes = entry.wants.iter().flat_map(|(kind, count)| usable(kind).take(listed(count)));
        let least = entry.wants.iter().filter_map(|(kind, _)| {
            kind.iter()
                .map(|choice| (choice.need.cores, choice.need.memory, choice.need.gpus))
                .min()
        });
        let (cores, memory, gpus) = least
            .fold((1, 0, 0), |most, one| (most.0.max(one.0), most.1.max(one.1), most.2.max(one.2)));
        Some(PilotJob {
            job: entry.ticket.id.job.clone(),
            ask: entry.ticket.ask.clone(),
            nodes: nodes
                .map(|(index, need)| (machines.all[index].name.clone(), need.among))
                .collect(),
            cores,
            memory,
            gpus,
            patience: entry.patience(),
        })
    }

    /// `None` unless they are the nodes that it asked for.
    fn placements(
        &self,
        pilot: Serial,
        nodes: &[SmolStr],
        machines: &Machines,
    ) -> Option<Arc<[Placement]>> {
        let (job, entry) = (self.job(pilot, machines)?, &self.entries[&self.pilots[&pilot].0]);
        let numbers: std::collections::BTreeSet<usize> =
            nodes.iter().filter_map(|name| machines.number(name)).collect();
        let room = |(index, need): (usize, super::calendar::Need)| {
            let room = super::calendar::Need { cores: job.cores, memory: job.memory, ..need }
                .take(machines.all[index].capacity);
            Some((index, room?))
        };
        let rooms = entry
            .wants
            .iter()
            .flat_map(|(kind, _)| each(kind))
            .filter(|(index, _)| numbers.contains(index));
        let rooms: Vec<_> = rooms.map(room).collect::<Option<_>>()?;
        (rooms.len() == job.ask.machines() as usize)
            .then(|| machines.placements(&self.site, &job.ask, &rooms))
    }

    pub fn hear(&mut self, id: Serial, news: PilotNews, machines: &Machines, turn: &mut Turn) {
        let placements = if let PilotNews::Ready(nodes) = &news {
            self.placements(id, nodes, machines)
        } else {
            None
        };
        let Some((order, pilot)) = self.pilots.get_mut(&id) else { return };
        self.arrivals.push(*order);
        match (news, placements) {
            (PilotNews::Waiting(Forecast { starts_in, reason }), _) => {
                pilot.forecast = Some((starts_in.map(|wait| turn.now + wait), reason))
            }
            (PilotNews::Ready(_), Some(placements)) => {
                _ = pilot.ready.get_or_insert((placements, turn.now))
            }
            (PilotNews::Ready(_) | PilotNews::Gone, _) => _ = self.drop_pilot(id, turn),
            (PilotNews::Refused(reason), _) => {
                let order = *order;
                refuse(&self.entries[&order].ticket, reason, turn);
                self.remove(order, turn);
            }
        }
    }

    pub fn forecast(&self, now: Time, id: &TicketId) -> Option<Forecast> {
        let pilots = self.entries[self.places.get(id)?].pilots.iter().map(|id| &self.pilots[id].1);
        let forecast = |pilot: &Pilot| match (&pilot.ready, pilot.forecast.clone()) {
            (Some(_), _) => (Some(now), "Slurm holds nodes for it".into()),
            (None, known) => known.unwrap_or((None, "it is being handed to Slurm".into())),
        };
        let soonest = pilots.map(forecast).min_by_key(|(start, _)| start.unwrap_or(Time::MAX));
        let (start, reason) =
            soonest.unwrap_or((None, "it waits its turn to be handed to Slurm".into()));
        Some(Forecast { starts_in: start.map(|start| start.saturating_sub(now)), reason })
    }

    /// Gives pilots to the first tickets. Of shares only the first has one, so that rivals cannot deadlock.
    fn replenish(&mut self, most: usize, machines: &Machines, turn: &mut Turn) {
        let is_awaited =
            |entry: &Entry, turn: &Turn| turn.silence(&entry.ticket.id.job.home) < SILENT;
        let shares =
            self.entries.range(..Order::FIRST_SOFT).filter(|(_, entry)| is_awaited(entry, turn));
        let first_share = shares.map(|(order, _)| *order).next();
        let yields =
            |order: &Order| order.is_firm() && first_share.is_some_and(|first| first != *order);
        let yielding: Vec<Serial> =
            self.pilots.iter().filter(|(_, (order, _))| yields(order)).map(|(id, _)| *id).collect();
        yielding.into_iter().for_each(|id| _ = self.drop_pilot(id, turn));
        for (order, entry) in self.entries.iter_mut().filter(|(order, _)| !yields(order)) {
            let wanted = if let Terms::Standing(copies) = entry.ticket.terms {
                copies.min(MAX_PILOTS_OF_ARRAY)
            } else {
                1
            };
            let lacking = (wanted as usize)
                .saturating_sub(entry.pilots.len())
                .min(most.saturating_sub(self.pilots.len()));
            let has_nodes = |(kind, count): &(Kind, u32)| {
                each(kind)
                    .filter(|(index, _)| !machines.all[*index].is_drained)
                    .nth(*count as usize - 1)
                    .is_some()
            };
            if self.pilots.len() >= most {
                break;
            } else if lacking > 0 && is_awaited(entry, turn) && entry.wants.iter().all(has_nodes) {
                for id in (0..lacking).map(|_| turn.serial()).collect::<Vec<_>>() {
                    entry.pilots.push(id);
                    self.pilots.insert(id, (*order, Pilot::default()));
                }
                entry.save(*order, turn);
            }
        }
    }

    fn tell(&mut self, order: Order, turn: &mut Turn) {
        let Some(id) = self.entries.get(&order).map(|entry| entry.ticket.id.clone()) else {
            return;
        };
        let is_ready =
            self.entries[&order].pilots.iter().any(|id| self.pilots[id].1.ready.is_some());
        // Only a pilot that runs can start at once.
        let wait = self.forecast(turn.now, &id).and_then(|forecast| forecast.starts_in);
        let starts_in =
            if is_ready { Some(Duration::ZERO) } else { wait.map(|wait| wait.max(HOLD)) };
        let is_news = |told: Option<Duration>| {
            id.is_share && told.map(|wait| wait.is_zero()) != starts_in.map(|wait| wait.is_zero())
        };
        if let Some(entry) =
            self.entries.get_mut(&order).filter(|entry| entry.told.is_none_or(is_news))
        {
            entry.told = Some(starts_in);
            // The batch system ages its jobs itself, and promises nothing.
            reply(
                &entry.ticket,
                Answer::Queued {
                    starts_in,
                    ages_after: Some(MAX_TIME_LIMIT),
                    rate: entry.quote.rate,
                },
                turn,
            );
        }
    }

    pub fn advance(&mut self, most: usize, machines: &Machines, turn: &mut Turn) -> Option<Time> {
        let now = turn.now;
        if self.sweep_at <= now {
            self.sweep_at = now + TICK * 30;
            let expired = self
                .entries
                .iter()
                .filter(|(_, entry)| entry.expires <= now)
                .map(|(order, _)| *order);
            expired.collect::<Vec<_>>().into_iter().for_each(|order| self.remove(order, turn));
        }
        let has_waited = |(order, pilot): &(Order, Pilot)| {
            pilot
                .ready
                .as_ref()
                .is_some_and(|(_, since)| *since + self.entries[order].patience() <= now)
        };
        let idle: Vec<Serial> =
            self.pilots.iter().filter(|(_, pilot)| has_waited(pilot)).map(|(id, _)| *id).collect();
        idle.into_iter().for_each(|id| _ = self.drop_pilot(id, turn));
        self.replenish(most, machines, turn);
        std::mem::take(&mut self.arrivals).into_iter().for_each(|order| self.tell(order, turn));
        for (order, pilot) in self.pilots.values_mut().filter(|(_, pilot)| pilot.ready.is_some()) {
            let Entry { ticket, from, quote, .. } = &self.entries[order];
            if pilot.hold.take_if(|(_, until)| *until <= now).is_some() {
                turn.links.suspect(now, &ticket.id.job.home);
            }
            if pilot.hold.is_none()
                && from.is_some_and(|from| from <= now)
                && turn.silence(&ticket.id.job.home) < SILENT
            {
                let hold = turn.serial();
                pilot.hold = Some((hold, now + HOLD));
                // A batch job may get more of a node than the quote was for.
                let rooms = pilot
                    .ready
                    .iter()
                    .flat_map(|(placements, _)| machines.rooms(placements))
                    .collect();
                pilot.rate = machines.rate(&rooms, *quote, now).min(ticket.most);
                reply(ticket, Answer::Offer { hold, spare: 0, rate: pilot.rate }, turn);
            }
        }
        (!self.entries.is_empty()).then_some(now + TICK)
    }
}

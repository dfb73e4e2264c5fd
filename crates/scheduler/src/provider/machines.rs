//! A site's machines with their calendars: finding room on several at once, and booking it.

use super::{
    Inventory,
    calendar::{Calendar, Need, Room},
    pricing::{Level, cheapest},
};
use crate::{Placement, Time};
use gridlore_model::{
    Expr, SiteName,
    hostlist::natural_order,
    job::{Ask, Demand, Resources},
    money::Tariff,
};
use smol_str::SmolStr;
use std::{
    collections::{BinaryHeap, HashMap},
    ops::Range,
    sync::Arc,
    time::Duration,
};

/// The choices for this many kinds of job are kept, besides those that tickets use.
const SPARE_KINDS: usize = 1024;

pub struct Machine {
    pub name: SmolStr,
    pub whole: Room,
    /// What outside use leaves of `whole`.
    pub capacity: Room,
    /// What holds and attempts have now. One that is overdue is here, but no longer in the calendar.
    pub taken: Room,
    pub calendar: Calendar,
    /// Whether it has a firm reservation, and whether it has a soft one.
    pub reserved: [bool; 2],
    pub is_drained: bool,
    pub tariff: Arc<Tariff>,
}

impl Machine {
    /// What a job could have from now until `end`.
    pub fn free(&self, now: Time, end: Time) -> Room {
        let planned = self.calendar.free(self.capacity, &(now..end));
        self.capacity.minus(self.taken.peak(self.capacity.minus(planned)))
    }

    pub fn free_now(&self) -> Room {
        self.capacity.minus(self.taken)
    }
}

/// Like machines with the same prices, and what a job takes of each.
pub struct Choice {
    pub machines: Range<usize>,
    pub need: Need,
}

/// The machines that could meet a demand, cheapest and then best fit first. Demands that ask alike share it.
pub type Kind = Arc<[Choice]>;

/// For each of an ask's demands, its kind and how many machines it needs.
pub type Wants = [(Kind, u32)];

/// Machines, by number, and an amount of each.
pub type Rooms = Vec<(usize, Room)>;

pub fn each(kind: &[Choice]) -> impl Iterator<Item = (usize, Need)> + Clone {
    kind.iter().flat_map(|choice| choice.machines.clone().map(|index| (index, choice.need)))
}

fn amounts(rooms: impl Iterator<Item = Room>) -> [u64; 2] {
    rooms.fold([0; 2], |[cores, gpus], room| {
        [cores + u64::from(room.cores), gpus + u64::from(room.gpus.count_ones())]
    })
}

/// The fewest cores and GPUs that some demands take.
pub fn least(wants: &Wants) -> [u64; 2] {
    wants.iter().fold([0; 2], |[cores, gpus], (kind, count)| {
        let (each, count) = (
            kind.iter().map(|choice| (choice.need.cores, choice.need.gpus)).min().unwrap_or((1, 0)),
            u64::from(*count),
        );
        [cores + u64::from(each.0) * count, gpus + u64::from(each.1) * count]
    })
}

#[derive(Default)]
pub struct Machines {
    pub inventory: Inventory,
    pub all: Vec<Machine>,
    pub free_cores: u64,
    pub free_gpus: u64,
    /// All the cores and GPUs.
    pub whole: [u64; 2],
    pub is_free: bool,
    pub level: Level,
    /// The cores and GPUs that guests have, and the most that they may.
    guests: [[u64; 2]; 2],
    numbers: HashMap<SmolStr, usize>,
    kinds: HashMap<(Resources, Expr, bool), Kind>,
    prune_at: usize,
}

impl Machines {
    pub fn new(site: &SiteName, inventory: Inventory, level: Level) -> Self {
        let machine = |(name, whole, tariff): (&SmolStr, Room, _)| Machine {
            tariff,
            name: name.clone(),
            whole,
            capacity: whole.minus(inventory.terms.withheld.room()),
            taken: Room::default(),
            calendar: Calendar::default(),
            reserved: [false; 2],
            is_drained: inventory.terms.drained.contains(name),
        };
        let all: Vec<Machine> = inventory.runners(site).into_iter().map(machine).collect();
        let whole = amounts(all.iter().map(|machine| machine.whole));
        let allowed = inventory
            .terms
            .guest_share
            .map_or([u64::MAX; 2], |share| whole.map(|all| (all as f64 * share) as u64));
        let [free_cores, free_gpus] = amounts(all.iter().map(|machine| machine.capacity));
        Self {
            guests: [[0; 2], allowed],
            free_cores,
            free_gpus,
            whole,
            is_free: inventory.policy.prices.is_free(),
            level,
            numbers: all.iter().map(|machine| machine.name.clone()).zip(0..).collect(),
            inventory,
            all,
            ..Self::default()
        }
    }

    fn key(&self, demand: &Demand, is_guest: bool) -> (Resources, Expr, bool) {
        (demand.resources, demand.filter.clone(), is_guest && self.inventory.terms.kept_gpus != 0)
    }

    pub fn kind(&self, site: &SiteName, demand: &Demand, is_guest: bool) -> Kind {
        let known = self.kinds.get(&self.key(demand, is_guest));
        known.cloned().unwrap_or_else(|| {
            let choices = self.inventory.choices(site, demand, is_guest).into_iter();
            let priced_alike = |(first, count, need): (SmolStr, usize, Need)| {
                let mut next = self.numbers[&first];
                self.all[next..next + count].chunk_by(|a, b| Arc::ptr_eq(&a.tariff, &b.tariff)).map(
                    move |alike| {
                        next += alike.len();
                        Choice { machines: next - alike.len()..next, need }
                    },
                )
            };
            let mut choices: Vec<Choice> = choices.flat_map(priced_alike).collect();
            choices.sort_by_cached_key(|choice| {
                cheapest(&self.all[choice.machines.start].tariff, choice.need)
            });
            choices.into()
        })
    }
    /// `None` if the site could not meet the ask even when idle.
    pub fn wants(&mut self, site: &SiteName, ask: &Ask) -> Option<Vec<(Kind, u32)>> {
        if self.kinds.len() > self.prune_at {
            self.kinds.retain(|_, kind| Arc::strong_count(kind) > 1);
            self.prune_at = 2 * self.kinds.len() + SPARE_KINDS;
        }
        let want = |demand: &Demand| {
            let is_guest = ask.user.site != *site;
            let key = self.key(demand, is_guest);
            let kind = self.kinds.get(&key).cloned().unwrap_or_else(|| {
                let kind = self.kind(site, demand, is_guest);
                self.kinds.insert(key, kind.clone());
                kind
            });
            let count: usize = kind.iter().map(|choice| choice.machines.len()).sum();
            (1..=count).contains(&(demand.machines as usize)).then_some((kind, demand.machines))
        };
        let wants: Vec<_> = ask.demands.iter().map(want).collect::<Option<_>>()?;
        // Several demands name their own machines, so that each can be met without regard to the others.
        if wants.len() > 1 {
            let mut seen = std::collections::HashSet::new();
            let mut all = wants.iter().flat_map(|(kind, _)| each(kind));
            all.all(|(index, _)| seen.insert(index)).then_some(())?;
        }
        (!wants.is_empty()).then_some(wants)
    }

    /// Of the best-fitting machines on which `free` leaves room, those with the fewest idle cores.
    fn choose(
        &self,
        wants: &Wants,
        free: impl Fn(&Machine, Need) -> Option<Room>,
    ) -> Option<Rooms> {
        let mut rooms = Rooms::new();
        for (kind, count) in wants {
            let enough = rooms.len() + *count as usize;
            for Choice { machines, need } in kind.iter() {
                let (lacking, mut best) = (enough - rooms.len(), BinaryHeap::<(u32, _, _)>::new());
                for (index, machine) in machines.clone().zip(&self.all[machines.clone()]) {
                    let idle = machine.free_now().cores;
                    let may_improve = !machine.is_drained
                        && (best.len() < lacking
                            || best.peek().is_some_and(|(loosest, ..)| idle < *loosest));
                    let take = |free: Room| {
                        let gpus = machine.tariff.cheapest_gpus(free.gpus & need.among, need.gpus);
                        need.take(Room { gpus, ..free })
                    };
                    let room = may_improve.then(|| take(free(machine, *need)?)).flatten();
                    best.extend(room.map(|room| (idle, index, room.gpus)));
                    if best.len() > lacking {
                        best.pop();
                    }
                }

                let chosen = best.into_sorted_vec().into_iter();
                rooms.extend(chosen.map(|(_, index, gpus)| (index, need.with(gpus))));
                if rooms.len() == enough {
                    break;
                }
            }
            (rooms.len() == enough).then_some(())?;
        }
        Some(rooms)
    }

    pub fn fit_now(&self, wants: &Wants, now: Time, end: Time) -> Option<Rooms> {
        self.choose(wants, |machine, need| {
            need.fits(machine.free_now()).then(|| machine.free(now, end))
        })
    }

    /// Whether there is room at this moment, whatever is reserved.
    pub fn has_room(&self, wants: &Wants) -> bool {
        let with_room = |kind: &Kind| {
            each(kind).filter(|(index, need)| need.fits(self.all[*index].free_now())).count()
        };
        wants.iter().all(|(kind, count)| with_room(kind) >= *count as usize)
    }

    /// Room all through `window`, going by the calendars, on machines that `is_open` accepts.
    pub fn fit(
        &self,
        wants: &Wants,
        window: Range<Time>,
        is_open: impl Fn(&Machine) -> bool,
    ) -> Option<Rooms> {
        self.choose(wants, |machine, _| {
            is_open(machine).then(|| machine.calendar.free(machine.capacity, &window))
        })
    }

    /// The first moment from `from` on at which [`Self::fit`] finds room for `length`.
    pub fn earliest(
        &self,
        wants: &Wants,
        mut from: Time,
        length: Duration,
        is_open: impl Fn(&Machine) -> bool,
    ) -> Option<Time> {
        loop {
            let began = from;
            for (kind, count) in wants {
                let openings = each(kind)
                    .filter(|(index, _)| !self.all[*index].is_drained && is_open(&self.all[*index]))
                    .map(|(index, need)| {
                        let machine = &self.all[index];
                        machine.calendar.openings(machine.capacity, need, from, length)
                    });
                from = if *count == 1 {
                    openings.filter_map(|mut own| Some(*own.next()?.start())).min()?
                } else {
                    let edges = openings.flatten();
                    let edges =
                        edges.flat_map(|open| [(*open.start(), false), (*open.end(), true)]);
                    let (mut edges, mut open): (Vec<_>, u32) = (edges.collect(), 0);
                    edges.sort_unstable();
                    let is_enough = |(_, closes): &(Time, bool)| {
                        open = if *closes { open - 1 } else { open + 1 };
                        open >= *count
                    };
                    edges.into_iter().find(is_enough)?.0
                };
            }
            if wants.len() == 1 || from == began {
                return Some(from);
            }
        }
    }

    pub fn book(&mut self, now: Time, span: &Range<Time>, rooms: &Rooms) {
        for (index, room) in rooms {
            self.all[*index].calendar.book(now, span.clone(), *room);
        }
    }

    pub fn release(&mut self, now: Time, span: &Range<Time>, rooms: &Rooms) {
        for (index, room) in rooms {
            self.all[*index].calendar.release(now, span.clone(), *room);
        }
    }

    /// Whether guests may have so many more cores and GPUs: now, or with `ever` if they had none.
    pub fn is_within_share(&self, more: [u64; 2], ever: bool) -> bool {
        let [used, allowed] = self.guests;
        (0..2).all(|what| {
            more[what] == 0 || more[what] + if ever { 0 } else { used[what] } <= allowed[what]
        })
    }

    pub fn is_room_within_share(&self, rooms: &Rooms) -> bool {
        self.is_within_share(amounts(rooms.iter().map(|(_, room)| *room)), false)
    }

    /// Hands out room, which is expected back by `end`.
    pub fn take(&mut self, now: Time, end: Time, rooms: &Rooms, is_guest: bool) {
        self.book(now, &(now..end), rooms);
        self.change_taken(rooms, Room::plus);
        let taken = amounts(rooms.iter().map(|(_, room)| *room).filter(|_| is_guest));
        self.guests[0] = [0, 1].map(|what| self.guests[0][what] + taken[what]);
    }

    pub fn give_back(&mut self, now: Time, end: Time, rooms: &Rooms, is_guest: bool) {
        self.release(now, &(now..end), rooms);
        self.change_taken(rooms, Room::minus);
        let given = amounts(rooms.iter().map(|(_, room)| *room).filter(|_| is_guest));
        self.guests[0] = [0, 1].map(|what| self.guests[0][what] - given[what]);
    }

    /// Takes a batch system's word on what is in use, which is guessed to last until `end`.
    pub fn occupy(&mut self, now: Time, end: Time, used: &[Placement]) {
        self.all
            .iter_mut()
            .for_each(|machine| (machine.taken, machine.calendar) = Default::default());
        [self.free_cores, self.free_gpus] =
            amounts(self.all.iter().map(|machine| machine.capacity));
        self.take(now, end, &self.rooms(used), false);
    }

    pub fn number(&self, name: &str) -> Option<usize> {
        self.numbers.get(name).copied()
    }
    fn change_taken(&mut self, rooms: &Rooms, change: fn(Room, Room) -> Room) {
        for (index, room) in rooms {
            let machine = &mut self.all[*index];
            let before = machine.free_now();
            machine.taken = change(machine.taken, *room);
            let [before, after] =
                [before, machine.free_now()].map(|free| amounts([free].into_iter()));
            (self.free_cores, self.free_gpus) =
                (self.free_cores + after[0] - before[0], self.free_gpus + after[1] - before[1]);
        }
    }
    pub fn placements(&self, site: &SiteName, ask: &Ask, rooms: &Rooms) -> Arc<[Placement]> {
        let demands = ask.demands.iter();
        let groups =
            demands.flat_map(|demand| std::iter::repeat_n(&demand.group, demand.machines as usize));
        let placement = |((index, room), group): (&(usize, Room), &SmolStr)| Placement {
            machine: self.all[*index].name.clone(),
            group: group.clone(),
            cores: room.cores,
            memory: (self.all[*index].whole.memory > 0).then_some(room.memory),
            disk: room.disk,
            is_open: ask.user.site == *site || self.inventory.terms.is_open_to_guests,
            gpus: room.gpus,
        };
        let mut placements: Vec<Placement> = rooms.iter().zip(groups).map(placement).collect();
        for group in placements.chunk_by_mut(|a, b| a.group == b.group) {
            group.sort_by(|a, b| natural_order(&a.machine, &b.machine));
        }
        placements.into()
    }

    /// Leaves out the machines that are no longer described.
    pub fn rooms(&self, placements: &[Placement]) -> Rooms {
        let room = |Placement { machine, cores, memory, disk, gpus, .. }: &Placement| {
            let room =
                Room { cores: *cores, memory: memory.unwrap_or(0), disk: *disk, gpus: *gpus };
            Some((*self.numbers.get(machine)?, room))
        };
        placements.iter().filter_map(room).collect()
    }
}

//! One machine's cores, memory and GPUs over time. It knows no policy. Spans are half-open.

use crate::Time;
use std::{
    ops::{Range, RangeInclusive},
    time::Duration,
};

/// An amount of a machine, with a bit for each particular GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Room {
    pub cores: u32,
    pub memory: u64,
    /// In MiB, which keeps a room at 32 bytes.
    pub disk: u32,
    pub gpus: u128,
}

impl Room {
    pub fn plus(self, other: Self) -> Self {
        Self {
            cores: self.cores.saturating_add(other.cores),
            memory: self.memory.saturating_add(other.memory),
            disk: self.disk.saturating_add(other.disk),
            gpus: self.gpus | other.gpus,
        }
    }

    pub fn minus(self, other: Self) -> Self {
        Self {
            cores: self.cores.saturating_sub(other.cores),
            memory: self.memory.saturating_sub(other.memory),
            disk: self.disk.saturating_sub(other.disk),
            gpus: self.gpus & !other.gpus,
        }
    }

    /// The least that covers both, at different times.
    pub fn peak(self, other: Self) -> Self {
        Self {
            cores: self.cores.max(other.cores),
            memory: self.memory.max(other.memory),
            disk: self.disk.max(other.disk),
            gpus: self.gpus | other.gpus,
        }
    }
}

/// A job's need: any `gpus` of the devices in `among`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Need {
    pub cores: u32,
    pub memory: u64,
    pub disk: u32,
    pub gpus: u32,
    pub among: u128,
}

impl Need {
    pub fn fits(&self, free: Room) -> bool {
        self.cores <= free.cores
            && self.memory <= free.memory
            && self.disk <= free.disk
            && (self.gpus == 0 || self.gpus <= (free.gpus & self.among).count_ones())
    }

    pub fn take(&self, free: Room) -> Option<Room> {
        self.fits(free).then(|| {
            let mut gpus = if self.gpus == 0 { 0 } else { free.gpus & self.among };
            while gpus.count_ones() > self.gpus {
                gpus &= !(1 << gpus.ilog2());
            }
            self.with(gpus)
        })
    }

    pub fn with(&self, gpus: u128) -> Room {
        Room { cores: self.cores, memory: self.memory, disk: self.disk, gpus }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Calendar {
    /// What is booked from each moment to the next. Nothing is before the first, or after the last.
    steps: Vec<(Time, Room)>,
}

impl Calendar {
    pub fn book(&mut self, now: Time, span: Range<Time>, room: Room) {
        self.change(now, span, |booked| booked.plus(room));
    }

    pub fn release(&mut self, now: Time, span: Range<Time>, room: Room) {
        self.change(now, span, |booked| booked.minus(room));
    }

    /// How many steps have begun by then.
    fn begun(&self, at: Time) -> usize {
        self.steps.partition_point(|(since, _)| *since <= at)
    }

    fn before(&self, step: usize) -> Room {
        step.checked_sub(1).map_or(Room::default(), |last| self.steps[last].1)
    }

    /// The past is forgotten on the way.
    fn change(&mut self, now: Time, span: Range<Time>, change: impl Fn(Room) -> Room) {
        if span.end <= span.start.max(now) {
            return;
        }
        if let Some(current) = self.begun(now).checked_sub(1) {
            self.steps[current].0 = now;
            self.steps.drain(..current);
        }
        let [first, last] = [span.start.max(now), span.end].map(|at| match self.begun(at) {
            next if next > 0 && self.steps[next - 1].0 == at => next - 1,
            next => {
                self.steps.insert(next, (at, self.before(next)));
                next
            }
        });
        self.steps[first..last].iter_mut().for_each(|(_, booked)| *booked = change(*booked));
        for step in [last, first] {
            if self.steps[step].1 == self.before(step) {
                self.steps.remove(step);
            }
        }
    }

    /// What is booked at `from`, and at each change after it.
    pub fn from(&self, from: Time) -> impl DoubleEndedIterator<Item = (Time, Room)> + Clone {
        let next = self.begun(from);
        std::iter::once((from, self.before(next))).chain(self.steps[next..].iter().copied())
    }

    /// What stays free of `capacity` all through `window`.
    pub fn free(&self, capacity: Room, window: &Range<Time>) -> Room {
        let next = self.begun(window.start);
        let within = self.steps[next..].iter().take_while(|(at, _)| *at < window.end);
        capacity.minus(within.fold(self.before(next), |peak, (_, booked)| peak.peak(*booked)))
    }

    /// The moments from `from` on at which `need` could start and last for `length`, in order.
    pub fn openings(
        &self,
        capacity: Room,
        need: Need,
        from: Time,
        length: Duration,
    ) -> impl Iterator<Item = RangeInclusive<Time>> {
        let (mut steps, mut floor) = (self.from(from), from);
        let fits = move |booked| need.fits(capacity.minus(booked));
        std::iter::from_fn(move || {
            loop {
                let (start, mut peak) = steps.find(|(_, booked)| fits(*booked))?;
                let mut rest = steps.clone();
                let obstacle = rest.find(|(_, booked)| {
                    peak = peak.peak(*booked);
                    !fits(peak)
                });
                // If the obstacle is only that other GPUs are free by then, a later start may do.
                if obstacle.is_none_or(|(_, booked)| !fits(booked)) {
                    steps = rest;
                }
                let until = obstacle.map_or(Time::MAX, |(at, _)| at);
                let opening = start.max(floor)..=until.checked_sub(length).unwrap_or_default();
                if until >= length && !opening.is_empty() {
                    floor = opening.end().saturating_add(Duration::from_nanos(1));
                    return Some(opening);
                }
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{prelude::*, test_runner::RngSeed};

    const CAPACITY: Room = Room { cores: 8, memory: 16, disk: 0, gpus: 0b1111 };

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_earliest_fit_is_the_one_that_counting_second_by_second_finds(
            jobs in prop::collection::vec((1..=8_u32, 0..=16_u64, 0..=2_u32, prop_oneof![Just(0b1111_u128), Just(0b0110)], 0..20_u64, 1..10_u64), 1..14)
        ) {
            let (mut calendar, mut used) = (Calendar::default(), [Room::default(); 200]);
            for (cores, memory, gpus, among, from, length) in jobs {
                let fits = |start: &u64| {
                    let window = &used[*start as usize..(start + length) as usize];
                    let busy = window.iter().fold(0, |busy, room| busy | room.gpus);
                    window.iter().all(|room| room.cores + cores <= 8 && room.memory + memory <= 16) && (among & !busy).count_ones() >= gpus
                };
                let expected = (from..).find(fits).unwrap();
                let (from, seconds) = (Duration::from_secs(from), Duration::from_secs(length));
                let need = Need { cores, memory, disk: 0, gpus, among };
                let start = *calendar.openings(CAPACITY, need, from, seconds).next().unwrap().start();
                let room = need.take(calendar.free(CAPACITY, &(start..start + seconds))).unwrap();
                prop_assert_eq!((start.as_secs(), room.gpus.count_ones(), room.gpus & !among), (expected, gpus, 0));
                let before = calendar.clone();
                calendar.book(Time::ZERO, start..start + seconds, room);
                let mut undone = calendar.clone();
                undone.release(Time::ZERO, start..start + seconds, room);
                prop_assert_eq!(undone, before);
                for second in &mut used[expected as usize..(expected + length) as usize] {
                    prop_assert_eq!(second.gpus & room.gpus, 0);
                    *second = Room { cores: second.cores + cores, memory: second.memory + memory, disk: 0, gpus: second.gpus | room.gpus };
                }
            }
        }
    }
}

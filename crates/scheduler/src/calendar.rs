//! One machine's cores, memory and GPUs over time. It knows no policy. Spans are half-open.

use crate::Time;
use std::{ops::Range, time::Duration};

/// An amount of a machine, with a bit for each particular GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Room {
    pub cores: u32,
    pub memory: u64,
    pub gpus: u128,
}

/// A job's need: any `gpus` of the devices in `among`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Need {
    pub cores: u32,
    pub memory: u64,
    pub gpus: u32,
    pub among: u128,
}

#[derive(Clone, Debug, Default)]
pub struct Calendar {
    spans: Vec<(Range<Time>, Room)>,
}

impl Calendar {
    pub fn add(&mut self, span: Range<Time>, room: Room) {
        self.spans.push((span, room));
    }

    /// What stays free of `capacity` all through `window`.
    pub fn free(&self, capacity: Room, window: &Range<Time>) -> Room {
        let overlapping = || {
            self.spans.iter().filter(|(span, _)| span.start < window.end && window.start < span.end)
        };
        // Use only rises where a span starts.
        let rises = overlapping()
            .map(|(span, _)| span.start)
            .filter(|start| *start > window.start)
            .chain([window.start]);
        let mut free = Room {
            gpus: overlapping().fold(capacity.gpus, |free, (_, room)| free & !room.gpus),
            ..capacity
        };
        for moment in rises {
            let in_use = overlapping().filter(|(span, _)| span.contains(&moment));
            let (cores, memory) =
                in_use.fold((capacity.cores, capacity.memory), |(cores, memory), (_, room)| {
                    (cores.saturating_sub(room.cores), memory.saturating_sub(room.memory))
                });
            (free.cores, free.memory) = (free.cores.min(cores), free.memory.min(memory));
        }
        free
    }

    pub fn fit(&self, capacity: Room, need: Need, window: &Range<Time>) -> Option<Room> {
        let free = self.free(capacity, window);
        let mut usable = free.gpus & need.among;
        if free.cores < need.cores || free.memory < need.memory || usable.count_ones() < need.gpus {
            return None;
        }
        while usable.count_ones() > need.gpus {
            usable &= !(1 << usable.ilog2());
        }
        Some(Room { cores: need.cores, memory: need.memory, gpus: usable })
    }

    /// The first moment from `from` on at which `need` fits for `length`.
    pub fn earliest(
        &self,
        capacity: Room,
        need: Need,
        from: Time,
        length: Duration,
    ) -> Option<(Time, Room)> {
        let mut moments: Vec<Time> = self
            .spans
            .iter()
            .map(|(span, _)| span.end)
            .filter(|end| *end > from)
            .chain([from])
            .collect();
        moments.sort_unstable();
        moments
            .into_iter()
            .find_map(|start| Some((start, self.fit(capacity, need, &(start..start + length))?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{prelude::*, test_runner::RngSeed};

    const CAPACITY: Room = Room { cores: 8, memory: 16, gpus: 0b1111 };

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
                let (start, room) = calendar.earliest(CAPACITY, Need { cores, memory, gpus, among }, from, seconds).unwrap();
                prop_assert_eq!((start.as_secs(), room.gpus.count_ones(), room.gpus & !among), (expected, gpus, 0));
                calendar.add(start..start + seconds, room);
                for second in &mut used[expected as usize..(expected + length) as usize] {
                    prop_assert_eq!(second.gpus & room.gpus, 0);
                    *second = Room { cores: second.cores + cores, memory: second.memory + memory, gpus: second.gpus | room.gpus };
                }
            }
        }
    }
}

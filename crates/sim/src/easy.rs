//! A site that runs first-come EASY backfilling, for the models of other systems.

use gridlore_formats::swf::Job;
use std::{collections::BTreeSet, time::Duration};

type Time = Duration;

pub fn time(seconds: f64) -> Time {
    Duration::from_secs_f64(seconds)
}

#[derive(Default)]
pub struct Site {
    pub cores: u32,
    pub free: u32,
    /// Each job's end by its limit, its number and its width.
    pub running: BTreeSet<(Time, usize, u32)>,
    pub queue: Vec<usize>,
}

impl Site {
    pub fn new(cores: u32) -> Self {
        Self { cores, free: cores, ..Self::default() }
    }

    /// From when on how many cores are free, if nothing more starts.
    fn releases(&self, now: Time) -> impl Iterator<Item = (Time, u32)> {
        let later = self.running.iter().scan(self.free, |free, (end, _, width)| {
            *free += width;
            Some((*end, *free))
        });
        std::iter::once((now, self.free)).chain(later)
    }

    /// When a job would start if it and all that wait here were planned in turn, by their limits.
    pub fn promise(&self, now: Time, jobs: &[(usize, Job)], newcomer: usize) -> Time {
        let (mut plan, mut start): (Vec<(Time, u32)>, _) = (self.releases(now).collect(), now);
        for (_, job) in self.queue.iter().chain([&newcomer]).map(|index| &jobs[*index]) {
            let (mut first, mut next) = (0, 0);
            while next < plan.len()
                && (next == first || plan[next].0 < plan[first].0 + time(job.limit))
            {
                next += 1;
                first = if plan[next - 1].1 < job.width { next } else { first };
            }
            start = plan[first].0;
            plan.insert(next, (start + time(job.limit), plan[next - 1].1));
            plan[first..next].iter_mut().for_each(|(_, free)| *free -= job.width);
        }
        start
    }

    /// Starts what EASY starts now, of the jobs that have not started elsewhere.
    pub fn backfill(
        &mut self,
        now: Time,
        jobs: &[(usize, Job)],
        has_started: &mut [bool],
    ) -> Vec<usize> {
        let (mut queue, mut started) = (std::mem::take(&mut self.queue), Vec::new());
        // When the first blocked job can start, and how many cores it leaves.
        let mut shadow: Option<(Time, u32)> = None;
        queue.retain(|index| {
            let Job { width, limit, .. } = jobs[*index].1;
            if has_started[*index] {
                return false;
            }
            match &mut shadow {
                None if self.free < width => {
                    let start = self
                        .releases(now)
                        .find(|(_, free)| *free >= width)
                        .map_or(now, |(at, _)| at);
                    let then = self.releases(now).take_while(|(at, _)| *at <= start).last();
                    shadow = then.map(|(_, free)| (start, free - width));
                    return true;
                }
                Some(_) if self.free < width => return true,
                Some((start, extra)) if now + time(limit) > *start => {
                    match extra.checked_sub(width) {
                        Some(left) => *extra = left,
                        None => return true,
                    }
                }
                _ => {}
            }
            self.free -= width;
            self.running.insert((now + time(limit), *index, width));
            has_started[*index] = true;
            started.push(*index);
            false
        });
        self.queue = queue;
        started
    }
}

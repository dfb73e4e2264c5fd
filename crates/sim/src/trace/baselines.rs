//! Models of other systems, all on first-come EASY backfilling. They share no code with the scheduler.

use super::{Policy, Schedule, Stint, Workload};
use gridlore_formats::swf::Job;
use std::{
    cmp::Reverse,
    collections::{BTreeSet, BinaryHeap},
    time::Duration,
};

type Time = Duration;

fn time(seconds: f64) -> Time {
    Duration::from_secs_f64(seconds)
}

#[derive(Default)]
struct Site {
    cores: u32,
    free: u32,
    /// Each job's end by its limit, its number and its width.
    running: BTreeSet<(Time, usize, u32)>,
    queue: Vec<usize>,
}

impl Site {
    /// From when on how many cores are free, if nothing more starts.
    fn releases(&self, now: Time) -> impl Iterator<Item = (Time, u32)> {
        let later = self.running.iter().scan(self.free, |free, (end, _, width)| {
            *free += width;
            Some((*end, *free))
        });
        std::iter::once((now, self.free)).chain(later)
    }

    /// When a job would start if it and all that wait here were planned in turn, by their limits.
    fn promise(&self, now: Time, jobs: &[(usize, Job)], newcomer: usize) -> Time {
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
    fn backfill(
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

pub fn run(workload: &Workload, policy: Policy, progress: &mut dyn FnMut(usize)) -> Schedule {
    let site = |site: &super::Site| Site { cores: site.cores, free: site.cores, ..Site::default() };
    let (jobs, mut sites) =
        (&workload.jobs[..], workload.sites.iter().map(site).collect::<Vec<_>>());
    let (mut has_started, mut stints) = (vec![false; jobs.len()], Vec::new());
    let (mut ends, mut next) = (BinaryHeap::<Reverse<(Time, usize, usize, Time)>>::new(), 0);
    loop {
        let submit = |next: usize| jobs.get(next).map(|(_, job)| time(job.submit));
        let Some(now) = submit(next).into_iter().chain(ends.peek().map(|end| end.0.0)).min() else {
            return Schedule { stints, messages: vec![0; sites.len()] };
        };
        while let Some(&Reverse((_, site, index, start))) = ends.peek().filter(|end| end.0.0 == now)
        {
            let Job { width, limit, .. } = jobs[index].1;
            sites[site].running.remove(&(start + time(limit), index, width));
            sites[site].free += width;
            ends.pop();
        }
        while submit(next) == Some(now) {
            let (home, job) = jobs[next];
            let mut fitting: Vec<usize> =
                (0..sites.len()).filter(|site| job.width <= sites[*site].cores).collect();
            if policy == Policy::Local {
                fitting.retain(|site| *site == home);
            } else if policy == Policy::Earliest {
                let promise = |site: &usize| (sites[*site].promise(now, jobs, next), *site != home);
                fitting = Vec::from_iter(fitting.into_iter().min_by_key(promise));
            }
            fitting.into_iter().for_each(|site| sites[site].queue.push(next));
            progress(next);
            next += 1;
        }
        for (number, site) in sites.iter_mut().enumerate().filter(|(_, site)| site.free > 0) {
            for index in site.backfill(now, jobs, &mut has_started) {
                let (job, start) = (jobs[index].1, now.as_secs_f64());
                ends.push(Reverse((now + time(job.run), number, index, now)));
                stints.push(Stint {
                    job: index,
                    site: number,
                    cores: job.width,
                    start,
                    end: start + job.run,
                });
            }
        }
    }
}

//! Models of other systems, all on first-come EASY backfilling. They share no code with the scheduler.

use super::{Policy, Schedule, Stint, Workload};
use crate::easy::{Site, time};
use gridlore_formats::swf::Job;
use std::{cmp::Reverse, collections::BinaryHeap, time::Duration as Time};

pub fn run(workload: &Workload, policy: Policy, progress: &mut dyn FnMut(usize)) -> Schedule {
    let site = |site: &super::Site| Site::new(site.cores);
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

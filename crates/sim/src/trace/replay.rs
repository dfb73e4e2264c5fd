//! A replay under the peers' own scheduler. A site is one machine with all its cores.

use super::{Schedule, Stint, Workload};
use crate::{
    sites::{ask, inventory, name, number},
    wire::{DELAY, Wire},
};
use gridlore_scheduler::{Candidate, Candidates, Queueing, Span, Spec, Time, Unit};
use std::{sync::Arc, time::Duration};

pub fn run(
    workload: &Workload,
    queueing: Queueing,
    split: Option<f64>,
    progress: &mut dyn FnMut(usize),
) -> Schedule {
    let mut wire =
        Wire::new(workload.sites.iter().map(|site| inventory(1, site.cores, 0, queueing)));
    // What discovery would find: for a job that cannot span, the sites that are large enough.
    let mut sizes: Vec<u32> = workload.sites.iter().map(|site| site.cores).collect();
    sizes.sort_unstable();
    let at_least = |least: &u32| {
        let sites = workload.sites.iter().enumerate().filter(|(_, site)| site.cores >= *least);
        let candidate = |(number, site): (usize, &super::Site)| {
            Candidate::new(
                name(number),
                if split.is_some() { site.cores } else { 1 },
                site.cores.into(),
            )
        };
        Arc::new(Candidates { sites: sites.map(candidate).collect(), layouts: Vec::new() })
    };
    let candidates: Vec<Arc<Candidates>> = sizes.iter().map(at_least).collect();
    let spanned = sizes.iter().rev().take(gridlore_scheduler::MAX_SPANNED_SITES);
    let (widest, launch) = (spanned.map(|cores| u64::from(*cores)).sum::<u64>(), Arc::default());
    // The place in the workload of each job that was submitted at each site.
    let (mut submitted, mut stints, mut next) = (vec![Vec::new(); sizes.len()], Vec::new(), 0);
    loop {
        let submit = workload.jobs.get(next).map(|(_, job)| Duration::from_secs_f64(job.submit));
        let now = match (wire.proceed(submit.unwrap_or(Time::MAX)), submit) {
            (Some(now), _) => now,
            (None, None) => return Schedule { stints, messages: wire.sent },
            (None, Some(now)) => {
                let (home, job) = workload.jobs[next];
                let first = if split.is_some() {
                    0
                } else {
                    sizes.partition_point(|cores| *cores < job.width)
                };
                if let Some(candidates) =
                    candidates.get(first).filter(|_| u64::from(job.width) <= widest)
                {
                    let span = split.map(|stretch| Span { unit: Unit::Cores, stretch });
                    let spec = Spec {
                        span,
                        ..Spec::plain(
                            ask(&wire.names[home], job.user, job.width, job.limit),
                            Arc::clone(&launch),
                        )
                    };
                    let id = wire.act(now, home, |scheduler, step| {
                        scheduler.submit(now, spec, candidates.clone(), step)
                    });
                    submitted[home].extend(id.map(|_| next));
                }
                progress(next);
                next += 1;
                now
            }
        };
        wire.step.receipts.clear();
        for (at, run) in std::mem::take(&mut wire.started) {
            let home = number(&run.attempt.job.home);
            let (job, spans) = (
                submitted[home][run.attempt.job.number as usize - 1],
                run.hosts.is_some_and(|hosts| hosts.len() > 1),
            );
            let length = workload.jobs[job].1.run * split.filter(|_| spans).unwrap_or(1.0);
            // The home's own share waits until the word to start has reached the others.
            let start = if spans && at == home { now + DELAY } else { now };
            let (end, cores) = (start + Duration::from_secs_f64(length), run.placements[0].cores);
            stints.push(Stint {
                job,
                site: at,
                cores,
                start: start.as_secs_f64(),
                end: end.as_secs_f64(),
            });
            wire.succeed_at(end, at, run.attempt);
        }
    }
}

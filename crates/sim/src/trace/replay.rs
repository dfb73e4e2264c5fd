//! Each site runs the peer's scheduler, and learns of the others only by messages.
//!
//! A site is one machine with all its cores. Nothing fails, so there are no heartbeats.

use super::{Schedule, Stint, Workload};
use crate::sites::{inventory, name, number};
use gridlore_model::{
    Expr, UserName,
    job::{Ask, Attempt, Demand, Ending, Resources},
};
use gridlore_scheduler::{
    Candidate, Candidates, Event, Message, Queueing, Scheduler, Span, Spec, Step, Time, Unit,
};
use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
    sync::Arc,
    time::Duration,
};

const DELAY: Duration = Duration::from_millis(50);

struct Site {
    scheduler: Scheduler,
    /// The earliest of its wake-ups that are on the agenda.
    wake: Option<Time>,
    /// The place in the workload of each job that was submitted here.
    jobs: Vec<usize>,
}

struct World<'a> {
    workload: &'a Workload,
    split: Option<f64>,
    sites: Vec<Site>,
    step: Step,
    /// When, to whom and from whom. All take as long, so they stay in order.
    messages: VecDeque<(Time, usize, usize, Message)>,
    /// When a site wakes, and the attempt that then ends there.
    agenda: BinaryHeap<Reverse<(Time, usize, Option<Attempt>)>>,
    schedule: Schedule,
}

impl World<'_> {
    fn settle(&mut self, now: Time, at: usize) {
        let site = &mut self.sites[at];
        let wake = site.scheduler.advance(now, &mut self.step);
        if let Some(wake) = wake.filter(|wake| site.wake.is_none_or(|known| *wake < known)) {
            site.wake = Some(wake);
            self.agenda.push(Reverse((wake, at, None)));
        }
        self.step.changes.clear();
        self.step.notes.clear();
        for (to, message) in self.step.messages.drain(..) {
            let to = number(&to);
            self.schedule.messages[if matches!(message, Message::ToHome(_)) { to } else { at }] +=
                1;
            self.messages.push_back((now + DELAY, to, at, message));
        }
        for run in self.step.start.drain(..) {
            let job =
                self.sites[number(&run.attempt.job.home)].jobs[run.attempt.job.number as usize - 1];
            let spans = run.hosts.is_some_and(|hosts| hosts.len() > 1);
            let length =
                self.workload.jobs[job].1.run * self.split.filter(|_| spans).unwrap_or(1.0);
            // The home's own share waits until the word to start has reached the others.
            let now = if spans && at == number(&run.attempt.job.home) { now + DELAY } else { now };
            let (end, cores) = (now + Duration::from_secs_f64(length), run.placements[0].cores);
            self.schedule.stints.push(Stint {
                job,
                site: at,
                cores,
                start: now.as_secs_f64(),
                end: end.as_secs_f64(),
            });
            self.agenda.push(Reverse((end, at, Some(run.attempt))));
        }
    }
}

pub fn run(
    workload: &Workload,
    queueing: Queueing,
    split: Option<f64>,
    progress: &mut dyn FnMut(usize),
) -> Schedule {
    let names: Vec<_> = (0..workload.sites.len()).map(name).collect();
    let site = |(site, name): (&super::Site, _)| {
        let mut scheduler = Scheduler::new(name, 0, None, Time::ZERO, []);
        let inventory = inventory(1, site.cores, 0, queueing);
        scheduler.handle(Time::ZERO, Event::Inventory(inventory), &mut Step::default());
        Site { scheduler, wake: None, jobs: Vec::new() }
    };
    let sites = workload.sites.iter().zip(names.clone()).map(site).collect();
    let schedule = Schedule { stints: Vec::new(), messages: vec![0; names.len()] };
    let (step, messages, agenda) = Default::default();
    let mut world = World { workload, split, sites, step, messages, agenda, schedule };

    // What discovery would find: for a job that cannot span, the sites that are large enough.
    let mut sizes: Vec<u32> = workload.sites.iter().map(|site| site.cores).collect();
    sizes.sort_unstable();
    let at_least = |least: &u32| {
        let sites = workload.sites.iter().zip(&names).filter(|(site, _)| site.cores >= *least);
        let candidate = |(site, name): (&super::Site, &gridlore_model::SiteName)| {
            Candidate::new(
                name.clone(),
                if split.is_some() { site.cores } else { 1 },
                site.cores.into(),
            )
        };
        Arc::new(Candidates { sites: sites.map(candidate).collect(), layouts: Vec::new() })
    };
    let candidates: Vec<Arc<Candidates>> = sizes.iter().map(at_least).collect();
    let spanned = sizes.iter().rev().take(gridlore_scheduler::MAX_SPANNED_SITES);
    let (widest, launch) = (spanned.map(|cores| u64::from(*cores)).sum::<u64>(), Arc::default());

    let mut next = 0;
    loop {
        let submit = workload.jobs.get(next).map(|(_, job)| Duration::from_secs_f64(job.submit));
        let (message, planned) = (
            world.messages.front().map(|first| first.0),
            world.agenda.peek().map(|first| first.0.0),
        );
        let Some(now) = [submit, message, planned].into_iter().flatten().min() else {
            return world.schedule;
        };
        if planned == Some(now)
            && let Some(Reverse((_, at, attempt))) = world.agenda.pop()
        {
            let site = &mut world.sites[at];
            if let Some(attempt) = attempt {
                let ended = Event::Ended(attempt, vec![Ending::SUCCESS], Duration::ZERO);
                site.scheduler.handle(now, ended, &mut world.step);
            } else if site.wake.take_if(|wake| *wake == now).is_none() {
                continue;
            }
            world.settle(now, at);
        } else if message == Some(now) {
            let at = world.messages[0].1;
            while let Some((.., from, message)) =
                world.messages.pop_front_if(|next| (next.0, next.1) == (now, at))
            {
                let event = Event::Message(names[from].clone(), message);
                world.sites[at].scheduler.handle(now, event, &mut world.step);
            }
            world.settle(now, at);
        } else {
            let (home, job) = workload.jobs[next];
            let first =
                if split.is_some() { 0 } else { sizes.partition_point(|cores| *cores < job.width) };
            if let Some(candidates) =
                candidates.get(first).filter(|_| u64::from(job.width) <= widest)
            {
                let resources = Resources { cores: Some(job.width), ..Resources::default() };
                let ask = Ask {
                    user: UserName {
                        account: format!("{:x}", job.user).into(),
                        site: names[home].clone(),
                    },
                    demands: vec![Demand {
                        group: Default::default(),
                        machines: 1,
                        filter: Expr::TRUE,
                        resources,
                    }],
                    limit: Duration::from_secs_f64(job.limit),
                };
                let span = split.map(|stretch| Span { unit: Unit::Cores, stretch });
                let (site, spec) = (
                    &mut world.sites[home],
                    Spec { span, ..Spec::plain(ask, Arc::clone(&launch)) },
                );
                site.jobs.extend(
                    site.scheduler
                        .submit(now, spec, candidates.clone(), &mut world.step)
                        .map(|_| next),
                );
                world.settle(now, home);
            }
            progress(next);
            next += 1;
        }
    }
}

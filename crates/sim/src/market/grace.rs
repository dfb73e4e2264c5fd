//! The GRACE model: fixed posted prices, and for each bag a broker that works to its deadline and budget.
//!
//! Sites run first-come EASY backfilling. A broker sees every queue at once and for free. In each
//! round it also moves tasks that wait to sites that have become idle. It shares no code with the scheduler.

use super::{HOUR, Happening, Market, Outcome, Stint};
use crate::easy::{Site, time};
use gridlore_formats::swf::Job;
use gridlore_scheduler::Time;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Copy, PartialEq)]
pub enum Goal {
    /// Fill the cheapest sites that can meet the deadline.
    Cost,
    /// The soonest finish that the remaining budget for each task allows.
    Time,
}

#[derive(Default)]
struct Broker {
    unplaced: Vec<usize>,
    /// The budget, less what is spent and what the placed tasks may cost.
    funds: f64,
}

struct World<'a> {
    market: &'a Market,
    goal: Goal,
    level: f64,
    sites: Vec<Site>,
    provides: Vec<bool>,
    /// Each task, with its bag.
    tasks: Vec<(usize, Job)>,
    has_started: Vec<bool>,
    /// Of the bags that are open.
    brokers: BTreeMap<usize, Broker>,
    /// Each running task's end, number, site and start.
    running: BTreeSet<(Time, usize, usize, Time)>,
    stints: Vec<Stint>,
}

impl World<'_> {
    fn cost(&self, site: usize, task: usize, seconds: f64) -> f64 {
        self.market.sites[site].price * self.level * f64::from(self.tasks[task].1.width) * seconds
            / HOUR
    }

    fn most_cost(&self, site: usize, task: usize) -> f64 {
        self.cost(site, task, self.tasks[task].1.limit)
    }

    /// The site for a task, of some that have its cores. Where none can meet the deadline, the soonest.
    fn choose(
        &self,
        now: Time,
        task: usize,
        allowance: f64,
        sites: impl Iterator<Item = usize>,
    ) -> Option<usize> {
        let (bag, Job { width, limit, .. }) = self.tasks[task];
        let fitting = sites.filter(|site| {
            self.provides[*site]
                && self.sites[*site].cores >= width
                && self.most_cost(*site, task) <= allowance
        });
        let rank = |site: &usize| {
            let (start, price) = (
                self.sites[*site].promise(now, &self.tasks, task),
                self.market.sites[*site].price.to_bits(),
            );
            let is_in_time = self.goal == Goal::Cost
                && start + time(limit) <= time(self.market.bags[bag].deadline);
            if is_in_time {
                (Time::ZERO, price, 0)
            } else {
                (start + Time::from_nanos(1), 0, price)
            }
        };
        fitting.min_by_key(rank)
    }

    fn place(&mut self, now: Time, bag: usize) {
        while let Some(Broker { unplaced, funds }) = self.brokers.get(&bag)
            && let Some(&task) = unplaced.last()
            && let share = if self.goal == Goal::Time { funds / unplaced.len() as f64 } else { *funds }
            // If the share is too small for any site, it runs fewer tasks at a time.
            && let Some(site) = [share, *funds].into_iter().find_map(|allowance| self.choose(now, task, allowance, 0..self.sites.len()))
        {
            let cost = self.most_cost(site, task);
            self.brokers.entry(bag).and_modify(|broker| {
                (_, broker.funds) = (broker.unplaced.pop(), broker.funds - cost)
            });
            self.sites[site].queue.push(task);
        }
    }

    /// Gives the broker back what a task no longer may cost.
    fn release(&mut self, site: usize, task: usize, spent: f64, is_done: bool) {
        let most = self.most_cost(site, task);
        if let Some(broker) = self.brokers.get_mut(&self.tasks[task].0) {
            broker.funds += most - spent;
            broker.unplaced.extend((!is_done).then_some(task));
        }
    }

    fn end(&mut self, now: Time, run @ (end, task, site, start): (Time, usize, usize, Time)) {
        let ((bag, Job { width, limit, .. }), cost) =
            (self.tasks[task], self.cost(site, task, (now - start).as_secs_f64()));
        self.running.remove(&run);
        self.sites[site].running.remove(&(start + time(limit), task, width));
        (self.sites[site].free, self.has_started[task]) = (self.sites[site].free + width, false);
        self.stints.push(Stint {
            bag,
            start: start.as_secs_f64(),
            end: now.as_secs_f64(),
            cost,
            is_finished: end == now,
        });
        self.release(site, task, cost, end == now);
    }

    fn take_back(&mut self, now: Time, is_meant: impl Fn(usize, usize) -> bool) {
        let stopped =
            self.running.iter().filter(|(_, task, site, _)| is_meant(self.tasks[*task].0, *site));
        stopped.copied().collect::<Vec<_>>().into_iter().for_each(|run| self.end(now, run));
        for site in 0..self.sites.len() {
            let queued: Vec<_> = self.sites[site]
                .queue
                .extract_if(.., |task| is_meant(self.tasks[*task].0, site))
                .collect();
            queued.into_iter().for_each(|task| self.release(site, task, 0.0, false));
        }
    }

    fn start(&mut self, now: Time) {
        for (number, site) in self.sites.iter_mut().enumerate().filter(|(_, site)| site.free > 0) {
            let started = site.backfill(now, &self.tasks, &mut self.has_started);
            self.running.extend(
                started
                    .into_iter()
                    .map(|task| (now + time(self.tasks[task].1.run), task, number, now)),
            );
        }
    }

    fn round(&mut self, now: Time) {
        self.brokers
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|bag| self.place(now, bag));
        self.start(now);
        let waiting = self
            .sites
            .iter()
            .enumerate()
            .flat_map(|(site, own)| own.queue.iter().map(move |task| (*task, site)));
        for (task, from) in waiting.collect::<BTreeSet<_>>() {
            let (bag, Job { width, .. }) = self.tasks[task];
            let idle: Vec<_> = (0..self.sites.len())
                .filter(|site| {
                    self.provides[*site]
                        && self.sites[*site].queue.is_empty()
                        && self.sites[*site].free >= width
                })
                .collect();
            let Some(place) = self.sites[from]
                .queue
                .iter()
                .position(|queued| *queued == task)
                .filter(|_| !idle.is_empty())
            else {
                continue;
            };
            // Where it is, only those before it count.
            let behind = self.sites[from].queue.split_off(place);
            let (old, Broker { unplaced, funds }) =
                (self.most_cost(from, task), &self.brokers[&bag]);
            let allowance = old + funds.max(0.0) / (unplaced.len() + 1) as f64;
            let to =
                self.choose(now, task, allowance, idle.into_iter().chain([from])).unwrap_or(from);
            self.sites[to].queue.push(task);
            self.sites[from].queue.extend(&behind[1..]);
            let more = self.most_cost(to, task) - old;
            self.brokers.entry(bag).and_modify(|broker| broker.funds -= more);
            self.start(now);
        }
    }
}

/// Prices are the listed ones times `level`.
pub fn run(market: &Market, goal: Goal, level: f64) -> Outcome {
    let tasks = market.bags.iter().enumerate().flat_map(|(index, bag)| {
        bag.runs.iter().map(move |run| {
            (
                index,
                Job {
                    run: *run,
                    limit: bag.limit,
                    width: bag.width,
                    number: 0,
                    submit: bag.submit,
                    user: bag.user,
                    partition: 0,
                },
            )
        })
    });
    let (tasks, sites): (Vec<_>, Vec<_>) =
        (tasks.collect(), market.sites.iter().map(|site| Site::new(site.cores)).collect());
    let (provides, has_started, (brokers, running, stints)) =
        (vec![false; sites.len()], vec![false; tasks.len()], Default::default());
    let (mut world, mut prices) = (
        World {
            market,
            goal,
            level,
            sites,
            provides,
            tasks,
            has_started,
            brokers,
            running,
            stints,
        },
        Vec::new(),
    );
    for (at, happening) in market.happenings() {
        let now = time(at);
        while let Some(&run @ (end, task, ..)) =
            world.running.first().filter(|(end, ..)| *end <= now)
        {
            world.end(end, run);
            world.place(end, world.tasks[task].0);
            world.start(end);
        }
        match happening {
            Happening::Role(role) => {
                world.provides[role.site] = role.provides;
                world.take_back(now, |_, site| site == role.site && !role.provides);
                world.round(now);
            }
            Happening::Submit(bag) => {
                let first = world.tasks.partition_point(|(of, _)| *of < bag);
                world.brokers.insert(
                    bag,
                    Broker {
                        unplaced: (first..first + market.bags[bag].runs.len()).rev().collect(),
                        funds: market.bags[bag].budget,
                    },
                );
                world.place(now, bag);
            }
            Happening::Deadline(bag) => {
                world.brokers.remove(&bag);
                world.take_back(now, |of, _| of == bag);
            }
            Happening::Round => {
                prices.extend(
                    (at < market.length).then(|| market.prices(&world.provides, |_| level)),
                );
                world.round(now);
            }
        }
        world.start(now);
    }
    Outcome { stints: world.stints, prices }
}

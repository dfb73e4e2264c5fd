//! `sim market`: sites that come, go and swap roles, under the real scheduler and under GRACE's brokers.
//!
//! Every broker gets the same sites, work, deadlines and budgets. A user gives up at the deadline.

mod grace;
mod own;
mod report;

pub use report::{Comparison, Figures, html};

use crate::trace::Workload;
use fastrand::Rng;

const HOUR: f64 = 3600.0;
const DAY: f64 = 24.0 * HOUR;

pub const BROKERS: [&str; 3] = ["gridlore", "grace-cost", "grace-time"];

#[derive(Clone, Copy)]
struct Site {
    cores: u32,
    /// Listed, for a core and an hour.
    price: f64,
}

/// From when on a site provides, and whether it consumes.
#[derive(Clone, Copy)]
struct Role {
    from: f64,
    site: usize,
    provides: bool,
    consumes: bool,
}

/// Tasks of one user with one deadline and one budget. Times are in seconds.
struct Bag {
    home: usize,
    user: u64,
    submit: f64,
    width: u32,
    limit: f64,
    deadline: f64,
    budget: f64,
    runs: Vec<f64>,
}

pub struct Market {
    sites: Vec<Site>,
    /// In order of time. Each site has one from 0.
    roles: Vec<Role>,
    /// In order of submission.
    bags: Vec<Bag>,
    /// No work is submitted, and no role changes, after this.
    length: f64,
}

/// One run of a task.
#[derive(Clone, Copy)]
struct Stint {
    bag: usize,
    start: f64,
    end: f64,
    cost: f64,
    is_finished: bool,
}

struct Outcome {
    stints: Vec<Stint>,
    /// At even times, the mean price of the cores on offer, and the mean of their listed prices.
    prices: Vec<(f64, f64)>,
}

/// What happens to a market from outside.
#[derive(Clone, Copy)]
enum Happening {
    Role(Role),
    Submit(usize),
    Deadline(usize),
    /// Prices are noted, and GRACE's brokers look at their plans again.
    Round,
}

const ROUND: f64 = 300.0;

fn between(random: &mut Rng, least: f64, most: f64) -> f64 {
    least + (most - least) * random.f64()
}

fn log_between(random: &mut Rng, least: f64, most: f64) -> f64 {
    between(random, least.ln(), most.ln()).exp()
}

impl Market {
    /// A site both provides and consumes for a `spell` on average, and does one or neither for a third of that.
    fn new(cores: Vec<u32>, length: f64, spell: f64, random: &mut Rng) -> Self {
        let mut roles = Vec::new();
        for site in 0..cores.len() {
            let mut from = 0.0;
            while from < length {
                let (provides, consumes) =
                    [(true, true), (true, true), (true, false), (false, true), (false, false)]
                        [random.usize(..5)];
                roles.push(Role { from, site, provides, consumes });
                from -= (1.0 - random.f64()).ln()
                    * if provides && consumes { spell } else { spell / 3.0 };
            }
        }
        roles.sort_by(|a, b| a.from.total_cmp(&b.from));
        let sites = cores
            .into_iter()
            .map(|cores| Site { cores, price: between(random, 0.5, 1.5) })
            .collect();
        Self { sites, roles, bags: Vec::new(), length }
    }

    fn role(&self, site: usize, at: f64) -> Option<&Role> {
        self.roles.iter().rfind(|role| role.site == site && role.from <= at)
    }

    /// Each site's cores, from when until when it provides them.
    fn supply(&self) -> impl Iterator<Item = (f64, f64, f64)> {
        self.roles.iter().enumerate().filter(|(_, role)| role.provides).map(|(index, role)| {
            let next = self.roles[index + 1..].iter().find(|next| next.site == role.site);
            (
                role.from,
                next.map_or(self.length, |next| next.from),
                f64::from(self.sites[role.site].cores),
            )
        })
    }

    fn capacity(&self) -> f64 {
        self.supply().map(|(from, until, cores)| (until - from) * cores).sum()
    }

    /// Adds a bag if its home is a consumer then, and returns its work. Its deadline leaves between
    /// a half and three times its limit to spare, and its budget is one and a half to three times its limit at the mean listed price.
    fn add(
        &mut self,
        (home, user): (usize, u64),
        submit: f64,
        (width, limit): (u32, f64),
        runs: Vec<f64>,
        random: &mut Rng,
    ) -> f64 {
        if !self.role(home, submit).is_some_and(|role| role.consumes) {
            return 0.0;
        }
        let (deadline, work) = (
            submit + limit * between(random, 1.5, 4.0),
            runs.iter().sum::<f64>() * f64::from(width),
        );
        let budget =
            between(random, 1.5, 3.0) * f64::from(width) * limit / HOUR * runs.len() as f64;
        self.bags.push(Bag { home, user, submit, width, limit, deadline, budget, runs });
        work
    }

    /// Bags of up to 32 like tasks arrive at random, until their work is `load` times all that is on offer.
    pub fn synthetic(sites: usize, days: f64, load: f64, seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        let mut this =
            Self::new((0..sites).map(|_| 32 << random.u32(..3)).collect(), days * DAY, DAY, random);
        // Each user has a usual run time and width, and asks for some times as long as that.
        let habit = |_| {
            (
                log_between(random, 120.0, 2.0 * HOUR),
                1 << random.u32(..5),
                between(random, 1.5, 4.0),
            )
        };
        let users: Vec<(f64, u32, f64)> = (0..sites * 4).map(habit).collect();
        let (mut lacking, has_consumer) =
            (load * this.capacity(), this.roles.iter().any(|role| role.consumes));
        while has_consumer && lacking > 0.0 {
            let (user, submit) = (random.usize(..users.len()), random.f64() * this.length);
            let (usual, width, caution) = users[user];
            let runs = (0..log_between(random, 1.0, 33.0) as usize)
                .map(|_| usual * log_between(random, 0.5, 1.5))
                .collect();
            lacking -= this.add(
                (user / 4, user as u64),
                submit,
                (width, (usual * caution).ceil()),
                runs,
                random,
            );
        }
        this.bags.sort_by(|a, b| a.submit.total_cmp(&b.submit));
        this
    }

    /// Each log is a site. Its jobs come from a random place in it, at the pace that makes its work `load` times its site's.
    pub fn of_logs(logs: &Workload, days: f64, load: f64, seed: u64) -> Self {
        let random = &mut Rng::with_seed(seed);
        let mut this = Self::new(
            logs.sites.iter().map(|site| site.cores).collect(),
            days * DAY,
            7.0 * DAY,
            random,
        );
        for (home, site) in logs.sites.iter().enumerate() {
            let jobs: Vec<_> =
                logs.jobs.iter().filter(|(of, _)| *of == home).map(|(_, job)| job).collect();
            let (work, wanted) = (
                |job: &gridlore_formats::swf::Job| job.run * f64::from(job.width),
                load * f64::from(site.cores) * this.length,
            );
            let (mut rest, mut taken) = (jobs.iter().map(|job| work(job)).sum::<f64>(), 0.0);
            let latest = jobs
                .iter()
                .take_while(|job| {
                    rest -= work(job);
                    rest >= wanted
                })
                .count();
            let window = jobs[random.usize(..=latest).min(jobs.len())..].iter().take_while(|job| {
                taken += work(job);
                taken - work(job) < wanted
            });
            let window: Vec<_> = window.collect();
            let Some((first, last)) = window.first().zip(window.last()) else { continue };
            for job in &window {
                let submit =
                    (job.submit - first.submit) / (last.submit - first.submit + 1.0) * this.length;
                this.add((home, job.user), submit, (job.width, job.limit), vec![job.run], random);
            }
        }
        this.bags.sort_by(|a, b| a.submit.total_cmp(&b.submit));
        this
    }

    fn happenings(&self) -> Vec<(f64, Happening)> {
        let bags = self.bags.iter().enumerate().flat_map(|(index, bag)| {
            [(bag.submit, Happening::Submit(index)), (bag.deadline, Happening::Deadline(index))]
        });
        let end = self.bags.iter().map(|bag| bag.deadline).fold(self.length, f64::max);
        let rounds =
            (0..(end / ROUND) as u64).map(|round| (round as f64 * ROUND, Happening::Round));
        let mut all: Vec<_> = self
            .roles
            .iter()
            .map(|role| (role.from, Happening::Role(*role)))
            .chain(bags)
            .chain(rounds)
            .collect();
        all.sort_by(|a, b| a.0.total_cmp(&b.0));
        all
    }

    /// In the order of [`BROKERS`]. GRACE's fixed prices are the listed ones, scaled to the mean that gridlore's came to.
    pub fn compare(&self) -> [Figures; 3] {
        let own = own::run(self);
        let (posted, listed) =
            own.prices.iter().fold((0.0, 0.0), |sum, prices| (sum.0 + prices.0, sum.1 + prices.1));
        let [cost, time] = [grace::Goal::Cost, grace::Goal::Time]
            .map(|goal| grace::run(self, goal, if listed > 0.0 { posted / listed } else { 1.0 }));
        [own, cost, time].map(|outcome| Figures::new(self, &outcome))
    }

    /// The mean price of the cores on offer, given each site's level, and that of their listed prices.
    fn prices(&self, provides: &[bool], level: impl Fn(usize) -> f64) -> (f64, f64) {
        let offered = || self.sites.iter().enumerate().filter(|(index, _)| provides[*index]);
        let mean = |of: &dyn Fn(usize) -> f64| {
            offered()
                .map(|(index, site)| f64::from(site.cores) * site.price * of(index))
                .sum::<f64>()
                / offered().map(|(_, site)| f64::from(site.cores)).sum::<f64>().max(1.0)
        };
        (mean(&level), mean(&|_| 1.0))
    }
}

//! A site's machines and policy, and what a job would take of each machine.

use super::{
    calendar::{Need, Room},
    pricing,
};
use gridlore_model::{
    Matcher, Shape, SiteName, Truth,
    fit::Ranker,
    job::{Demand, Resources},
    matcher::Machine,
    money::{Credits, PriceList, Rate, Tariff},
    policy::JobPolicy,
    term::gl,
};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

/// How a site orders its queue, and whom it reserves for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Policy {
    /// Small predicted work first, and jobs that have aged before all.
    #[default]
    Adaptive,
    /// First come, first served. The first job that waits for a machine reserves it.
    Easy,
    /// First come, first served. Every job that waits has a reservation.
    Conservative,
}

impl Policy {
    pub fn named(name: &str) -> Option<Self> {
        let all = [Self::Adaptive, Self::Easy, Self::Conservative];
        all.into_iter().find(|policy| policy.name().eq_ignore_ascii_case(name.trim()))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Adaptive => "adaptive",
            Self::Easy => "easy",
            Self::Conservative => "conservative",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Queueing {
    pub policy: Policy,
    /// The longest that a job waits before it ages.
    pub age: Duration,
}

impl Default for Queueing {
    fn default() -> Self {
        Self { policy: Policy::default(), age: Duration::from_secs(48 * 3600) }
    }
}

impl Queueing {
    pub(super) fn ages_after(&self, limit: Duration) -> Duration {
        (limit * 24).clamp(self.age / 8, self.age)
    }
}
#[derive(Clone, Default)]
pub struct Inventory {
    pub shapes: Arc<Vec<Shape>>,
    pub policy: JobPolicy,
    pub queueing: Queueing,
    pub terms: LocalTerms,
}

/// What a site's admin has set that other sites need not know.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LocalTerms {
    /// The share of the cores, and of the GPUs, that guests may have together.
    pub guest_share: Option<f64>,
    /// Whether the site's own users go before guests whose jobs have not aged.
    pub favours_own_users: bool,
    /// The machines on which nothing starts.
    pub drained: BTreeSet<SmolStr>,
    /// If a batch system does the queueing, the most jobs to have waiting in it.
    pub delegated: Option<usize>,
    /// What others are using of the site's one machine.
    pub withheld: Withheld,
    /// The GPUs of each machine that guests never get.
    pub kept_gpus: u128,
    /// Whether the guests that are running must go.
    pub evicts_guests: bool,
    /// Whether guests may use the host's own network.
    pub is_open_to_guests: bool,
    /// In this time, dynamic prices go about two thirds of the way to where the load points.
    pub price_pace: Duration,
    pub credit: CreditLimits,
}

/// The most that another site may owe this one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CreditLimits {
    pub usual: Option<Credits>,
    pub sites: BTreeMap<SiteName, Credits>,
}

impl CreditLimits {
    pub fn of(&self, site: &SiteName) -> Option<Credits> {
        self.sites.get(site).copied().or(self.usual)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Withheld {
    pub cores: u32,
    pub memory: u64,
    pub disk: u64,
    pub gpus: u128,
}

impl Withheld {
    pub(super) fn room(self) -> Room {
        Room { cores: self.cores, memory: self.memory, disk: mebibytes(self.disk), gpus: self.gpus }
    }
}

fn mebibytes(bytes: u64) -> u32 {
    bytes.div_ceil(1 << 20).try_into().unwrap_or(u32::MAX)
}

fn capacity(shape: &Shape) -> Room {
    // A machine that states no cores runs one job, or one for each GPU.
    let gpus = u128::MAX.checked_shr(128 - shape.gpus()).unwrap_or(0);
    Room {
        cores: shape.cores.unwrap_or(shape.gpus().max(1)),
        memory: shape.memory.unwrap_or(0),
        disk: mebibytes(
            shape
                .scratch()
                .and_then(|scratch| scratch.number(&gl::SIZE))
                .map(|bytes| bytes as u64)
                .or(shape.disk)
                .unwrap_or(0),
        ),
        gpus,
    }
}

/// What was not asked for is the share of the machine that the cores or the GPUs stand for.
/// Where outside use has left only `lent`, a share is of that, but no less than half its size.
fn need(asked: Resources, capacity: Room, lent: Room, among: u128) -> Need {
    let share = |whole: u64, part: u32, of: u32| {
        (u128::from(whole) * u128::from(part)).checked_div(of.into()).unwrap_or(0) as u64
    };
    let of_gpus = |whole: u64| share(whole, asked.gpus, capacity.gpus.count_ones());
    let cores = asked.cores.unwrap_or(of_gpus(capacity.cores.into()) as u32).max(1);
    let cores = if asked.exclusive { cores.max(capacity.cores) } else { cores };
    let memory = asked.memory.unwrap_or(of_gpus(capacity.memory).max(share(
        capacity.memory,
        cores,
        capacity.cores,
    )));
    let shrunk = |is_share: bool, share: u64, left: u64, whole: u64| {
        let part =
            (u128::from(share) * u128::from(left)).checked_div(whole.into()).filter(|_| is_share);
        part.map_or(share, |part| share.div_ceil(2).max(part as u64))
    };
    Need {
        cores: shrunk(
            asked.cores.is_none() && !asked.exclusive,
            cores.into(),
            lent.cores.into(),
            capacity.cores.into(),
        ) as u32,
        memory: shrunk(asked.memory.is_none(), memory, lent.memory, capacity.memory),
        disk: mebibytes(asked.disk),
        gpus: asked.gpus,
        among,
    }
}

/// The GPUs of a matching machine that a demand may have. Where a class of machines is defined by its GPUs, those.
fn usable_gpus(demand: &Demand, matcher: &Matcher) -> impl Fn(Machine) -> u128 {
    let joined =
        Matcher::new(&demand.filter.with_gpus_joined()).ok().filter(|_| demand.resources.gpus > 0);
    move |machine| {
        joined
            .as_ref()
            .map(|joined| joined.matched_gpus(machine))
            .filter(|gpus| *gpus != 0)
            .unwrap_or_else(|| matcher.matched_gpus(machine))
    }
}

/// The least that a demand could cost, on some machines that match it at sites with these prices.
pub fn least_rate<'a>(
    demand: &Demand,
    sites: impl Iterator<Item = (&'a SiteName, &'a PriceList, &'a [(&'a Shape, Vec<&'a SmolStr>)])>,
) -> Rate {
    let Ok(matcher) = Matcher::new(&demand.filter) else { return Rate::ZERO };
    let (usable_gpus, mut rates) = (usable_gpus(demand, &matcher), Vec::new());
    for (site, prices, shapes) in sites {
        let pricer = prices.pricer();
        for (shape, names) in shapes {
            for alike in names.chunks(if pricer.reads_name() { 1 } else { usize::MAX }) {
                let (machine, whole) = (Machine { site, shape, name: alike[0] }, capacity(shape));
                let need = need(demand.resources, whole, whole, usable_gpus(machine));
                rates.push((
                    pricing::cheapest(&pricer.tariff(machine), need).scaled(prices.floor()),
                    alike.len(),
                ));
            }
        }
    }
    pricing::cheapest_of(demand.machines, rates.into_iter())
        .map(|(rate, count)| rate.times(count as u64))
        .sum()
}

impl Inventory {
    /// The machines that run jobs. Neighbours with the same prices share their tariff.
    pub(super) fn runners(&self, site: &SiteName) -> Vec<(&SmolStr, Room, Arc<Tariff>)> {
        let (pricer, mut all) = (self.policy.prices.pricer(), Vec::new());
        for shape in self.shapes.iter() {
            let (capacity, mut last) = (capacity(shape), None::<Arc<Tariff>>);
            for name in shape.names.iter().filter(|name| self.policy.runners.include(name)) {
                if last.is_none() || pricer.reads_name() {
                    let tariff = pricer.tariff(Machine { site, shape, name });
                    last = last.filter(|last| **last == tariff).or(Some(tariff.into()));
                }
                all.extend(last.clone().map(|tariff| (name, capacity, tariff)));
            }
        }
        all
    }
    /// The machines that could meet a demand if they were idle, best fit first: the first of some
    /// that follow each other in [`Self::runners`], their number, and what it takes of each.
    pub(super) fn choices(
        &self,
        site: &SiteName,
        demand: &Demand,
        is_guest: bool,
    ) -> Vec<(SmolStr, usize, Need)> {
        let Demand { filter, resources, .. } = demand;
        let Ok(matcher) = Matcher::new(filter) else { return Vec::new() };
        let usable_gpus = usable_gpus(demand, &matcher);
        let (ranker, mut choices) = (Ranker::new(filter), Vec::new());
        for shape in self.shapes.iter() {
            for (names, machine) in matcher
                .runs(site, shape)
                .filter(|(_, machine)| matcher.truth(*machine) == Truth::True)
            {
                let mut names = names.iter().filter(|name| self.policy.runners.include(name));
                let (capacity, among) = (capacity(shape), usable_gpus(machine));
                let among = if is_guest { among & !self.terms.kept_gpus } else { among };
                let need =
                    need(*resources, capacity, capacity.minus(self.terms.withheld.room()), among);
                if let Some(first) = names.next().filter(|_| need.fits(capacity)) {
                    choices.push((ranker.fit(shape), (first.clone(), 1 + names.count(), need)));
                }
            }
        }
        choices.sort_by_key(|(fit, _)| *fit);
        choices.into_iter().map(|(_, choice)| choice).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_gets_the_share_that_its_cores_or_gpus_stand_for() {
        let machine = Room { cores: 64, memory: 512 << 30, disk: 0, gpus: 0b1111 };
        let given = |cores, memory, gpus| {
            let need = need(
                Resources { cores, memory, gpus, ..Resources::default() },
                machine,
                machine,
                machine.gpus,
            );
            (need.cores, need.memory >> 30)
        };
        assert_eq!(given(None, None, 0), (1, 8));
        assert_eq!(given(None, None, 1), (16, 128));
        assert_eq!(given(Some(2), None, 1), (2, 128));
        assert_eq!(given(Some(32), None, 1), (32, 256));
        assert_eq!(given(None, Some(1 << 30), 4), (64, 1));
        let beside_owner = |cores, memory: u64| {
            let need = need(
                Resources { gpus: 4, ..Resources::default() },
                machine,
                Room { cores, memory: memory << 30, ..machine },
                machine.gpus,
            );
            (need.cores, need.memory >> 30)
        };
        assert_eq!([beside_owner(60, 400), beside_owner(8, 100)], [(60, 400), (32, 256)]);
    }
}

//! Credits, the federation's own unit of account, and what sites ask for their machines.

use crate::{Expr, Matcher, Truth, matcher::Machine};
use serde::{Deserialize, Serialize};
use std::{fmt, time::Duration};

const MILLION: u64 = 1_000_000;
const HOUR_NANOS: u128 = 3_600_000_000_000;

/// The most that a price, a budget or a credit limit may be.
pub const MAX_CREDITS: f64 = 1e12;

/// Unless a site says otherwise, dynamic prices stay within these multiples of the listed ones, and move at this pace.
pub const PRICE_RANGE: [f64; 2] = [0.5, 2.0];
pub const PRICE_PACE: Duration = Duration::from_secs(30);

/// In millionths, so that sums are exact. Arithmetic saturates.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Credits(pub u64);

/// Credits for an hour.
pub type Rate = Credits;

impl Credits {
    pub const ZERO: Self = Self(0);
    pub const UNLIMITED: Self = Self(u64::MAX);

    pub fn new(credits: f64) -> Result<Self, String> {
        let is_valid = (0.0..=MAX_CREDITS).contains(&credits);
        is_valid
            .then(|| Self((credits * MILLION as f64).round() as u64))
            .ok_or(format!("credits are a number from 0 to {MAX_CREDITS:e}"))
    }

    pub fn number(self) -> f64 {
        self.0 as f64 / MILLION as f64
    }

    pub fn times(self, count: u64) -> Self {
        Self(self.0.saturating_mul(count))
    }

    pub fn scaled(self, factor: f64) -> Self {
        if factor == 1.0 || self == Self::UNLIMITED {
            self
        } else {
            Self((self.0 as f64 * factor) as u64)
        }
    }

    /// What this rate comes to, rounded down.
    pub fn over(self, time: Duration) -> Self {
        Self(
            (u128::from(self.0).saturating_mul(time.as_nanos()) / HOUR_NANOS)
                .try_into()
                .unwrap_or(u64::MAX),
        )
    }

    /// The highest rate that this pays for so long.
    pub fn spread_over(self, time: Duration) -> Rate {
        let rate = (u128::from(self.0) * HOUR_NANOS)
            .checked_div(time.as_nanos())
            .filter(|_| self != Self::UNLIMITED);
        rate.and_then(|rate| rate.try_into().ok()).map_or(Self::UNLIMITED, Self)
    }
}

impl std::ops::Add for Credits {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl std::ops::Sub for Credits {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl std::iter::Sum for Credits {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::ZERO, |sum, more| sum + more)
    }
}

/// For people: two decimals, or what a small amount needs.
impl fmt::Display for Credits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = format!(
            "{:.*}",
            8_u32.saturating_sub(self.0.max(1).ilog10()).clamp(2, 6) as usize,
            self.number()
        );
        f.pad(text.trim_end_matches('0').trim_end_matches('.'))
    }
}

/// For one core, one GiB and one GPU. What is `None` is left to the next class, or is free.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rates {
    pub core: Option<Rate>,
    pub memory: Option<Rate>,
    pub gpu: Option<Rate>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PriceList {
    /// Each with its site's words for it. The first that matches and has a price counts.
    pub classes: Vec<(String, Expr, Rates)>,
    pub usual: Rates,
    /// If prices follow demand, the least and the most that they are multiplied by.
    pub range: Option<[f64; 2]>,
}

/// The listed prices of one machine.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tariff {
    core: Rate,
    memory: Rate,
    /// In the order of the machine's GPUs.
    gpus: Vec<Rate>,
}

/// A price list, ready to be applied.
pub struct Pricer(Vec<(Option<Matcher>, Rates)>);

impl PriceList {
    pub fn is_free(&self) -> bool {
        let all = self.classes.iter().map(|(.., rates)| rates).chain([&self.usual]);
        all.flat_map(|rates| [rates.core, rates.memory, rates.gpu])
            .all(|rate| rate.unwrap_or_default() == Rate::ZERO)
    }

    pub fn floor(&self) -> f64 {
        self.range.map_or(1.0, |[floor, _]| floor)
    }

    pub fn pricer(&self) -> Pricer {
        let classes = self.classes.iter().filter_map(|(_, filter, rates)| {
            Some((Some(Matcher::new(&filter.with_gpus_joined()).ok()?), *rates))
        });
        Pricer(classes.chain([(None, self.usual)]).collect())
    }
}

impl Pricer {
    /// Whether machines of one shape may differ in price.
    pub fn reads_name(&self) -> bool {
        self.0.iter().any(|(matcher, _)| matcher.as_ref().is_some_and(Matcher::reads_name))
    }

    pub fn tariff(&self, machine: Machine) -> Tariff {
        let matching = self.0.iter().filter_map(|(matcher, rates)| match matcher {
            Some(matcher) => (matcher.truth(machine) == Truth::True)
                .then(|| (matcher.matched_gpus(machine), rates)),
            None => Some((u128::MAX, rates)),
        });
        let matching: Vec<(u128, &Rates)> = matching.collect();
        let first = |of: &dyn Fn(&(u128, &Rates)) -> Option<Rate>| {
            matching.iter().find_map(of).unwrap_or_default()
        };
        let gpu = |device| first(&|(gpus, rates)| rates.gpu.filter(|_| gpus >> device & 1 == 1));
        Tariff {
            core: first(&|(_, rates)| rates.core),
            memory: first(&|(_, rates)| rates.memory),
            gpus: (0..machine.shape.gpus()).map(gpu).collect(),
        }
    }
}

impl Tariff {
    /// Of cores and bytes of memory.
    pub fn base(&self, cores: u32, memory: u64) -> Rate {
        let for_memory = (u128::from(self.memory.0) * u128::from(memory)) >> 30;
        self.core.times(cores.into()) + Credits(for_memory.try_into().unwrap_or(u64::MAX))
    }

    /// Leaves out of some GPUs those that are dearer than `count` of the others.
    pub fn cheapest_gpus(&self, among: u128, count: u32) -> u128 {
        if count == 0 || self.gpus.windows(2).all(|pair| pair[0] == pair[1]) {
            return among;
        }
        let mut gpus: Vec<_> = self.gpus(among).collect();
        gpus.sort_unstable();
        gpus.iter().take(count as usize).fold(0, |bits, (_, bit)| bits | bit)
    }

    /// The price and the bit of each of some GPUs.
    pub fn gpus(&self, among: u128) -> impl Iterator<Item = (Rate, u128)> {
        self.gpus
            .iter()
            .zip(0..)
            .map(|(rate, device)| (*rate, 1 << device))
            .filter(move |(_, bit)| among & bit != 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_pays_for_the_rate_that_it_allows_and_for_no_higher() {
        for (budget, seconds) in [(10.0, 3600), (0.01, 7), (1e9, 1), (0.0, 60), (3.3, 31_622_400)] {
            let (budget, time) = (Credits::new(budget).unwrap(), Duration::from_secs(seconds));
            let rate = budget.spread_over(time);
            assert!(rate.over(time) <= budget && budget < (rate + Credits(3600)).over(time));
        }
        let shown = [0.0, 20.0, 1234.567, 0.5, 0.000278]
            .map(|credits| Credits::new(credits).unwrap().to_string());
        assert_eq!(shown, ["0", "20", "1234.57", "0.5", "0.000278"]);
        assert!([-1.0, f64::NAN, 1e13].into_iter().all(|credits| Credits::new(credits).is_err()));
    }
}

//! What a site quotes: its listed prices, times a level that follows demand.

use super::{
    calendar::Need,
    machines::{Choice, Kind, Machines, Rooms, Wants},
};
use crate::Time;
use gridlore_model::money::{Rate, Tariff};
use std::time::Duration;

/// Of the pressure on prices, this much comes from use, and the rest from the queue.
const USE: f64 = 0.75;

/// What the listed prices are multiplied by. It moves towards a target that the load sets, ever
/// more slowly, so it never overshoots.
#[derive(Clone, Copy, Default)]
pub struct Level(Option<Course>);

#[derive(Clone, Copy)]
struct Course {
    since: Time,
    from: f64,
    target: f64,
    pace: Duration,
}

impl Level {
    pub fn at(self, now: Time) -> f64 {
        self.0.map_or(1.0, |Course { since, from, target, pace }| {
            target + (from - target) * (-now.saturating_sub(since).div_duration_f64(pace)).exp()
        })
    }

    /// `used` and `waiting` are shares of all that the site has.
    pub fn follow(
        &mut self,
        now: Time,
        range: Option<[f64; 2]>,
        pace: Duration,
        [used, waiting]: [f64; 2],
    ) {
        self.0 = range.map(|[floor, ceiling]| {
            let target =
                floor + (ceiling - floor) * (USE * used + (1.0 - USE) * waiting.min(1.0)).powi(2);
            Course {
                since: now,
                from: self.0.map_or(target, |_| self.at(now)),
                target,
                pace: pace.max(Duration::from_secs(1)),
            }
        });
    }
}

/// What a ticket is promised while it waits.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Quote {
    pub level: f64,
    /// On the cheapest machines that would do, and on the dearest that fit.
    pub rate: Rate,
    pub dearest: Rate,
}

/// The GPUs that a need may have, cheapest first, and its listed rate if each is the dearest that it gets.
fn ladder(tariff: &Tariff, need: Need) -> Vec<(Rate, u128)> {
    let (base, wanted) = (tariff.base(need.cores, need.memory), need.gpus as usize);
    let mut gpus: Vec<_> = tariff.gpus(if wanted == 0 { 0 } else { need.among }).collect();
    gpus.sort_unstable();
    let step = |last: usize| {
        let dearest: Rate = gpus[last - wanted..last].iter().map(|(rate, _)| *rate).sum();
        (base + dearest, gpus[..last].iter().fold(0, |bits, (_, bit)| bits | bit))
    };
    (wanted..=gpus.len()).map(step).collect()
}

/// The least listed rate of a need.
pub fn cheapest(tariff: &Tariff, need: Need) -> Rate {
    ladder(tariff, need).first().map_or(Rate::ZERO, |(rate, _)| *rate)
}

/// Of rates with their numbers of machines, the one that is needed to get `count` machines.
pub fn needed_for(count: u32, rates: impl Iterator<Item = (Rate, usize)>) -> Rate {
    cheapest_of(count, rates).last().map_or(Rate::ZERO, |(rate, _)| rate)
}

/// The `count` cheapest machines, as rising rates with their numbers.
pub fn cheapest_of(
    count: u32,
    rates: impl Iterator<Item = (Rate, usize)>,
) -> impl Iterator<Item = (Rate, usize)> {
    let (mut rates, mut lacking): (Vec<_>, _) = (rates.collect(), count as usize);
    rates.sort_unstable();
    rates.into_iter().map_while(move |(rate, machines)| {
        let taken = machines.min(lacking);
        lacking -= taken;
        (taken > 0).then_some((rate, taken))
    })
}
impl Machines {
    fn tariff(&self, choice: &Choice) -> &Tariff {
        &self.all[choice.machines.start].tariff
    }

    fn least_rates(&self, wants: &Wants) -> Vec<Rate> {
        let rate =
            |choice: &Choice| (cheapest(self.tariff(choice), choice.need), choice.machines.len());
        wants.iter().map(|(kind, count)| needed_for(*count, kind.iter().map(rate))).collect()
    }

    pub fn quote(&self, wants: &Wants, level: f64) -> Quote {
        if self.is_free {
            return Quote { level, rate: Rate::ZERO, dearest: Rate::ZERO };
        }
        let dearest = |kind: &Kind| {
            kind.iter()
                .filter_map(|choice| Some(ladder(self.tariff(choice), choice.need).last()?.0))
                .max()
        };
        let all = |each: Vec<Rate>| {
            each.into_iter()
                .zip(wants)
                .map(|(rate, (_, count))| rate.times((*count).into()))
                .sum::<Rate>()
                .scaled(level)
        };
        Quote {
            level,
            rate: all(self.least_rates(wants)),
            dearest: all(wants.iter().map(|(kind, _)| dearest(kind).unwrap_or_default()).collect()),
        }
    }

    /// At today's prices, but for no more than was promised, even if the listed prices have risen.
    pub fn quote_again(&self, wants: &Wants, promised: Option<Quote>, now: Time) -> Quote {
        let level = self.level.at(now).min(promised.map_or(f64::MAX, |old| old.level));
        let quote = self.quote(wants, level);
        promised
            .filter(|old| old.rate < quote.rate)
            .map_or(quote, |old| self.quote(wants, level * old.rate.number() / quote.rate.number()))
    }

    /// Leaves out the machines and GPUs on which a job could cost more than `most`, which covers its quote.
    pub fn narrowed(&self, wants: Vec<(Kind, u32)>, quote: Quote, most: Rate) -> Vec<(Kind, u32)> {
        if quote.dearest <= most {
            return wants;
        }
        let (least, machines) = (
            self.least_rates(&wants),
            wants.iter().map(|(_, count)| u64::from(*count)).sum::<u64>(),
        );
        // What is to spare is shared alike, less a little for rounding.
        let spare = (most - quote.rate).scaled(0.999 / quote.level / machines as f64);
        let narrow = |((kind, count), least): ((Kind, u32), Rate)| {
            let affordable = kind.iter().filter_map(|choice| {
                let (_, among) = ladder(self.tariff(choice), choice.need)
                    .into_iter()
                    .rfind(|(rate, _)| *rate <= least + spare)?;
                Some(Choice {
                    machines: choice.machines.clone(),
                    need: Need { among, ..choice.need },
                })
            });
            (affordable.collect(), count)
        };
        wants.into_iter().zip(least).map(narrow).collect()
    }

    /// Prices that have fallen since the quote count.
    pub fn rate(&self, rooms: &Rooms, quote: Quote, now: Time) -> Rate {
        let each = rooms.iter().filter(|_| !self.is_free).map(|(index, room)| {
            let tariff = &self.all[*index].tariff;
            tariff.base(room.cores, room.memory)
                + tariff.gpus(room.gpus).map(|(rate, _)| rate).sum()
        });
        each.sum::<Rate>().scaled(quote.level.min(self.level.at(now)))
    }

    /// How many times the site's usual price for a core a ticket pays for each of its cores, within bounds.
    pub fn pay(&self, quote: Quote, cores: u64) -> f64 {
        let usual = self
            .inventory
            .policy
            .prices
            .usual
            .core
            .filter(|rate| *rate > Rate::ZERO)
            .map_or(1.0, Rate::number);
        if self.is_free {
            1.0
        } else {
            (quote.rate.number() / usual / cores.max(1) as f64).clamp(1.0 / 16.0, 16.0)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Demand falls as the price rises, and a job holds its cores for a while after it was priced.
    #[test]
    fn prices_settle_between_floor_and_ceiling_though_demand_answers_late() {
        for job_seconds in [1.0, 30.0, 3600.0] {
            let (mut level, mut used, mut prices) = (Level::default(), 0.0, Vec::new());
            for second in 0..40_000 {
                let now = Duration::from_secs(second);
                level.follow(now, Some([0.5, 2.0]), Duration::from_secs(30), [used, 0.0]);
                used += ((0.8 / level.at(now)).min(1.0) - used) / job_seconds;
                prices.push(level.at(now));
            }
            let last = prices[prices.len() - 1];
            let crossings = prices
                .iter()
                .filter(|price| (*price - last).abs() > 0.02 * last)
                .map(|price| *price > last)
                .collect::<Vec<_>>();
            assert!(crossings.chunk_by(|a, b| a == b).count() <= 2, "{job_seconds}");
            assert!(prices.iter().all(|price| (0.5..last * 1.06).contains(price)) && last > 0.9);
        }
    }
}

//! A market under the peers' own scheduler, with dynamic prices and default settings.

use super::{Bag, Happening, Market, Outcome, Stint};
use crate::{
    sites::{ask, inventory, name, number},
    wire::Wire,
};
use gridlore_model::{
    job::Attempt,
    money::{Credits, PRICE_PACE, PRICE_RANGE, Rate},
};
use gridlore_scheduler::{Candidate, Candidates, Event, Inventory, Queueing, Spec, Time, Wishes};
use std::{collections::HashMap, sync::Arc, time::Duration};

fn credits(amount: f64) -> Credits {
    Credits::new(amount).unwrap_or(Credits::UNLIMITED)
}

impl Market {
    /// A site that stops providing takes its machine back at once.
    fn inventory(&self, site: usize, provides: bool) -> Inventory {
        let mut inventory = inventory(1, self.sites[site].cores, 0, Queueing::default());
        let (prices, terms) = (&mut inventory.policy.prices, &mut inventory.terms);
        (prices.usual.core, prices.range) =
            (Some(credits(self.sites[site].price)), Some(PRICE_RANGE));
        (terms.price_pace, terms.evicts_guests) = (PRICE_PACE, !provides);
        inventory.policy.pause = (!provides).then(|| "it has quit".into());
        inventory
    }

    fn least_rate(&self, site: usize, bag: &Bag) -> Rate {
        credits(self.sites[site].price).times(bag.width.into()).scaled(PRICE_RANGE[0])
    }

    fn candidates(&self, bag: &Bag, provides: &[bool]) -> Arc<Candidates> {
        let fitting = (0..self.sites.len())
            .filter(|site| provides[*site] && self.sites[*site].cores >= bag.width);
        let candidate = |site| Candidate {
            rate: self.least_rate(site, bag),
            ..Candidate::new(name(site), 1, self.sites[site].cores.into())
        };
        Arc::new(Candidates { sites: fitting.map(candidate).collect(), layouts: Vec::new() })
    }

    fn spec(&self, bag: &Bag) -> Spec {
        let wishes = Wishes {
            deadline: Some(Duration::from_secs_f64(bag.deadline - bag.submit)),
            budget: Some(credits(bag.budget)),
            ..Wishes::default()
        };
        // Users are guests everywhere, since a site that has quit runs nothing.
        let ask =
            ask(&name(self.sites.len()), bag.user ^ (bag.home as u64) << 56, bag.width, bag.limit);
        Spec {
            wishes,
            array: Some(bag.runs.len() as u32).filter(|tasks| *tasks > 1),
            least_rate: (0..self.sites.len())
                .map(|site| self.least_rate(site, bag))
                .min()
                .unwrap_or_default(),
            ..Spec::plain(ask, Arc::default())
        }
    }
}

pub fn run(market: &Market) -> Outcome {
    let mut provides = vec![false; market.sites.len()];
    let mut wire = Wire::new((0..provides.len()).map(|site| market.inventory(site, false)));
    let (mut submitted, mut numbers) =
        (vec![Vec::new(); provides.len()], vec![0; market.bags.len()]);
    // Each attempt's bag, start and run time.
    let (mut begun, mut outcome) = (
        HashMap::<Attempt, (usize, f64, f64)>::new(),
        Outcome { stints: Vec::new(), prices: Vec::new() },
    );
    let mut happenings = market.happenings().into_iter().peekable();
    loop {
        let next = happenings.peek().map(|(at, _)| Duration::from_secs_f64(*at));
        let Some(now) = wire.proceed(next.unwrap_or(Time::MAX)).or_else(|| {
            let (now, (at, happening)) = (next?, happenings.next()?);
            match happening {
                Happening::Role(role)
                    if std::mem::replace(&mut provides[role.site], role.provides)
                        != role.provides =>
                {
                    wire.tell(
                        now,
                        role.site,
                        Event::Inventory(market.inventory(role.site, role.provides)),
                    );
                    for (home, bags) in submitted.iter().enumerate() {
                        for number in wire.schedulers[home]
                            .home()
                            .active()
                            .map(|(number, _)| number)
                            .collect::<Vec<_>>()
                        {
                            let bag: usize = bags[number as usize - 1];
                            wire.tell(
                                now,
                                home,
                                Event::Candidates(
                                    number,
                                    market.candidates(&market.bags[bag], &provides),
                                ),
                            );
                        }
                    }
                }
                Happening::Submit(index) => {
                    let bag = &market.bags[index];
                    let id = wire.act(now, bag.home, |scheduler, step| {
                        scheduler.submit(
                            now,
                            market.spec(bag),
                            market.candidates(bag, &provides),
                            step,
                        )
                    });
                    numbers[index] = id?.number;
                    submitted[bag.home].push(index);
                }
                Happening::Deadline(index) => {
                    wire.tell(now, market.bags[index].home, Event::Cancel(numbers[index]))
                }
                Happening::Round if at < market.length => {
                    outcome.prices.push(market.prices(&provides, |site| {
                        wire.schedulers[site].provider().load(now).price_level
                    }));
                }
                _ => {}
            }
            Some(now)
        }) else {
            return outcome;
        };
        for (site, run) in std::mem::take(&mut wire.started) {
            let bag = submitted[number(&run.attempt.job.home)][run.attempt.job.number as usize - 1];
            let length = market.bags[bag].runs[run.tasks.map_or(0, |tasks| tasks.start as usize)];
            begun.insert(run.attempt.clone(), (bag, now.as_secs_f64(), length));
            wire.succeed_at(now + Duration::from_secs_f64(length), site, run.attempt);
        }
        // The figures come from the receipts, of which the home's is the first.
        for receipt in wire.step.receipts.drain(..).map(|entry| entry.bill.receipt) {
            if let Some((bag, start, length)) = begun.remove(&receipt.attempt) {
                let ran = receipt.time.as_secs_f64();
                outcome.stints.push(Stint {
                    bag,
                    start,
                    end: start + ran,
                    cost: receipt.cost.number(),
                    is_finished: ran > length - 1e-6,
                });
            }
        }
    }
}

//! Prices, budgets, credit limits and owners' pauses for a seed of faults, and the checks of its accounts.

use crate::{
    cluster::Cluster,
    sites::{name, number},
};
use fastrand::Rng;
use gridlore_model::{
    job::JobId,
    money::{Credits, PRICE_PACE, PRICE_RANGE},
};
use gridlore_scheduler::{Event, Inventory, Preference, Spec, Wishes, ledger::Parties};
use std::{collections::BTreeSet, time::Duration};

/// `None` in the quarter of the seeds where all is free.
pub struct Economy(Option<Rng>);

impl Economy {
    pub fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed.rotate_left(32));
        Self((random.u8(..4) > 0).then_some(random))
    }

    pub fn set_up(&mut self, Inventory { policy, terms, .. }: &mut Inventory) {
        let Some(random) = &mut self.0 else { return };
        // About a credit for each second.
        let mut price =
            || (random.u8(..5) > 0).then(|| Credits(random.u64(1_000_000_000..6_000_000_000)));
        (policy.prices.usual.core, policy.prices.usual.gpu) = (price(), price());
        (policy.prices.range, terms.price_pace) =
            (random.bool().then_some(PRICE_RANGE), PRICE_PACE);
        terms.credit.usual = (random.u8(..4) == 0).then(|| Credits(random.u64(..300_000_000)));
    }

    pub fn with_wishes(&mut self, spec: Spec) -> Spec {
        let Some(random) = &mut self.0 else { return spec };
        let work = u64::from(spec.ask.machines() * spec.array.unwrap_or(1).min(6))
            * spec.ask.limit.as_secs();
        let prefer = [Preference::Soon, Preference::Cheap].get(random.usize(..5)).copied();
        let wishes = Wishes {
            prefer,
            deadline: random.bool().then(|| Duration::from_secs(random.u64(..90))),
            // A job that spans may wait for ever if its budget is a little short.
            budget: (random.bool() && spec.ask.machines() == 1)
                .then(|| Credits(work * random.u64(..10_000_000)))
                .or(spec
                    .span
                    .map(|_| Credits(work * 20_000_000 * u64::from(spec.retries + 1) * 8))),
            is_interactive: random.u8(..4) == 0,
        };
        Spec { wishes, ..spec }
    }

    fn change(cluster: &mut Cluster, site: usize, change: impl FnOnce(&mut Inventory)) {
        change(&mut cluster.sites[site].inventory);
        cluster.tell(site, Event::Inventory(cluster.sites[site].inventory.clone()));
    }

    /// Now and then an owner takes a site back, or lends it again.
    pub fn stir(&mut self, cluster: &mut Cluster) {
        let Some(site) = self
            .0
            .as_mut()
            .map(|random| random.usize(..8 * cluster.sites.len()))
            .filter(|site| *site < cluster.sites.len())
        else {
            return;
        };
        Self::change(cluster, site, |Inventory { policy, terms, .. }| {
            terms.evicts_guests ^= true;
            policy.pause = terms.evicts_guests.then(String::new);
        });
    }

    /// Lifts what would keep jobs waiting for ever.
    pub fn relent(&self, cluster: &mut Cluster) {
        for site in (0..cluster.sites.len()).filter(|_| self.0.is_some()) {
            Self::change(cluster, site, |Inventory { policy, terms, .. }| {
                (policy.pause, terms.evicts_guests, terms.credit.usual) = Default::default()
            });
        }
    }
}

pub fn check(cluster: &Cluster, jobs: &[JobId]) -> Result<(), String> {
    let accounts = |site: usize, of: &dyn Fn(&Parties) -> bool| {
        let all = cluster.sites[site]
            .scheduler
            .iter()
            .flat_map(|scheduler| scheduler.ledger().accounts());
        all.filter(|(parties, _)| of(parties)).collect::<Vec<_>>()
    };
    for (index, site) in cluster.sites.iter().enumerate() {
        let mut seen = BTreeSet::new();
        if let Some(entry) = site.receipts.iter().find(|entry| {
            entry.verdict.is_err()
                || !seen.insert((&entry.bill.receipt.attempt, &entry.bill.receipt.provider))
        }) {
            return Err(format!(
                "site {index} has a receipt twice, or a disputed one: {:?} {:?}",
                entry.bill.receipt,
                entry.verdict.as_ref().err()
            ));
        }
        let filed: Credits = site.receipts.iter().map(|entry| entry.bill.receipt.cost).sum();
        if filed != accounts(index, &|_| true).iter().map(|(_, account)| account.credits).sum() {
            return Err(format!("the accounts of site {index} are not the sum of its receipts"));
        }
        for other in 0..cluster.sites.len() {
            let between = |parties: &Parties| {
                (number(&parties.home), number(&parties.provider)) == (index, other)
            };
            if accounts(index, &between) != accounts(other, &between) {
                return Err(format!("sites {index} and {other} disagree on their balance"));
            }
        }
    }
    for id in jobs {
        let billed = cluster.sites.iter().enumerate().flat_map(|(index, site)| {
            site.receipts
                .iter()
                .map(|entry| &entry.bill.receipt)
                .filter(move |receipt| receipt.provider == name(index))
        });
        let billed: Credits =
            billed.filter(|receipt| receipt.attempt.job == *id).map(|receipt| receipt.cost).sum();
        let Some(job) = cluster.home(id).home().job(id.number) else { continue };
        if job.spec().wishes.budget.is_some_and(|budget| budget < billed)
            || job.tries.iter().map(|tried| tried.cost(job.spec(), Duration::ZERO)).sum::<Credits>()
                != billed
        {
            return Err(format!(
                "job {id} was billed {billed}, which is over its budget or not what its home says"
            ));
        }
    }
    Ok(())
}

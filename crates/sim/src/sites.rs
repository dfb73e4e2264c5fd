//! Numbered sites of like machines, for the simulations of the scheduler.

use gridlore_model::{
    Expr, Part, PartKind, Shape, SiteName, UserName,
    job::{Ask, Demand, Resources},
    policy::{Guests, JobPolicy, Runners},
    text::stable_hash,
};
use gridlore_scheduler::{
    Inventory, Queueing,
    ledger::{Notary, Receipt, Signature},
};
use std::{sync::Arc, time::Duration};

pub fn name(site: usize) -> SiteName {
    format!("s{site}").parse().expect("a valid name")
}

pub fn number(site: &SiteName) -> usize {
    site.as_str()[1..].parse().expect("a simulated site")
}

pub fn inventory(machines: usize, cores: u32, gpus: u32, queueing: Queueing) -> Inventory {
    let gpus = (gpus > 0).then(|| Part { kind: PartKind::Gpu, count: gpus, thing: Arc::default() });
    let names = (0..machines).map(|machine| format!("m{machine}").into()).collect();
    let shape =
        Shape { cores: Some(cores), parts: Vec::from_iter(gpus), names, ..Shape::default() };
    let policy =
        JobPolicy { guests: vec![Guests::Everyone], runners: Runners::All, ..JobPolicy::default() };
    Inventory { shapes: Arc::new(vec![shape]), policy, queueing, ..Inventory::default() }
}

/// For some cores of one machine.
pub fn ask(site: &SiteName, user: u64, cores: u32, limit: f64) -> Ask {
    let resources = Resources { cores: Some(cores), ..Resources::default() };
    Ask {
        user: UserName { account: format!("{user:x}").into(), site: site.clone() },
        demands: vec![Demand {
            group: Default::default(),
            machines: 1,
            filter: Expr::TRUE,
            resources,
        }],
        limit: Duration::from_secs_f64(limit),
    }
}

/// Stands in for a site's key, with a hash.
pub struct Seal(pub SiteName);

fn seal(site: &SiteName, receipt: &Receipt) -> Signature {
    let numbers = [receipt.attempt.job.number, receipt.attempt.number.into(), receipt.cost.0];
    let hash =
        stable_hash(site.as_str().bytes().chain(numbers.into_iter().flat_map(u64::to_le_bytes)));
    [std::array::from_fn(|at| hash.to_le_bytes()[at % 8]); 2]
}

impl Notary for Seal {
    fn sign(&self, receipt: &Receipt) -> Signature {
        seal(&self.0, receipt)
    }

    fn is_signed_by(&self, site: &SiteName, receipt: &Receipt, signature: &Signature) -> bool {
        seal(site, receipt) == *signature
    }
}

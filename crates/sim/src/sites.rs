//! Numbered sites of like machines, for the simulations of the scheduler.

use gridlore_model::{
    Part, PartKind, Shape, SiteName,
    policy::{Guests, JobPolicy, Runners},
};
use gridlore_scheduler::{Inventory, Queueing};
use std::sync::Arc;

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

//! A site's machines, and what a job would take of each.

use crate::calendar::{Need, Room};
use gridlore_model::{
    Matcher, Shape, SiteName, Truth,
    fit::Ranker,
    job::{Ask, Resources},
    policy::JobPolicy,
};
use smol_str::SmolStr;
use std::sync::Arc;

#[derive(Clone, Default)]
pub struct Inventory {
    pub shapes: Arc<Vec<Shape>>,
    pub policy: JobPolicy,
}

/// Like machines that can run a job.
pub struct Choice {
    pub names: Vec<SmolStr>,
    pub capacity: Room,
    pub need: Need,
}

fn capacity(shape: &Shape) -> Room {
    // A machine that states no cores runs one job, or one for each GPU.
    let gpus = u128::MAX.checked_shr(128 - shape.gpus()).unwrap_or(0);
    Room {
        cores: shape.cores.unwrap_or(shape.gpus().max(1)),
        memory: shape.memory.unwrap_or(0),
        gpus,
    }
}

/// What was not asked for is the share of the machine that the cores or the GPUs stand for.
fn need(asked: Resources, capacity: Room, among: u128) -> Need {
    let share = |whole: u64, part: u32, of: u32| {
        (u128::from(whole) * u128::from(part)).checked_div(of.into()).unwrap_or(0) as u64
    };
    let of_gpus = |whole: u64| share(whole, asked.gpus, capacity.gpus.count_ones());
    let cores = asked.cores.unwrap_or(of_gpus(capacity.cores.into()) as u32).max(1);
    let memory = asked.memory.unwrap_or(of_gpus(capacity.memory).max(share(
        capacity.memory,
        cores,
        capacity.cores,
    )));
    Need { cores, memory, gpus: asked.gpus, among }
}

impl Inventory {
    /// The machines that could run a job if they were idle, best fit first.
    pub(crate) fn choices(&self, site: &SiteName, ask: &Ask) -> Vec<Choice> {
        let Ok(matcher) = Matcher::new(&ask.filter) else { return Vec::new() };
        // Where a class of machines is defined by its GPUs, the job gets those if there are enough.
        let joined =
            Matcher::new(&ask.filter.with_gpus_joined()).ok().filter(|_| ask.resources.gpus > 0);
        let (ranker, mut choices) = (Ranker::new(&ask.filter), Vec::new());
        for shape in self.shapes.iter() {
            for (names, machine) in matcher
                .runs(site, shape)
                .filter(|(_, machine)| matcher.truth(*machine) == Truth::True)
            {
                let names: Vec<SmolStr> = names
                    .iter()
                    .filter(|name| self.policy.runners.include(name))
                    .cloned()
                    .collect();
                let defining = joined
                    .as_ref()
                    .map(|joined| joined.matched_gpus(machine))
                    .filter(|gpus| *gpus != 0);
                let (capacity, among) =
                    (capacity(shape), defining.unwrap_or_else(|| matcher.matched_gpus(machine)));
                let need = need(ask.resources, capacity, among);
                if !names.is_empty()
                    && need.cores <= capacity.cores
                    && need.memory <= capacity.memory
                    && need.gpus <= among.count_ones()
                {
                    choices.push((ranker.fit(shape), Choice { names, capacity, need }));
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
        let machine = Room { cores: 64, memory: 512 << 30, gpus: 0b1111 };
        let given = |cores, memory, gpus| {
            let need = need(Resources { cores, memory, gpus }, machine, machine.gpus);
            (need.cores, need.memory >> 30)
        };
        assert_eq!(given(None, None, 0), (1, 8));
        assert_eq!(given(None, None, 1), (16, 128));
        assert_eq!(given(Some(2), None, 1), (2, 128));
        assert_eq!(given(Some(32), None, 1), (32, 256));
        assert_eq!(given(None, Some(1 << 30), 4), (64, 1));
    }
}

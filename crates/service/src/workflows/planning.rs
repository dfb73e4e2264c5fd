//! Plans what is left of a workflow, with what its finished tasks have shown.

use super::progress::{Progress, State};
use gridlore_model::{SiteName, money::Credits};
use gridlore_workflow::{Algorithm, Graph, Instance, Node, Terrain};
use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, SystemTime},
};

/// A full search takes about so many seconds, and a plan gets this share of the time that the work will take.
const FULL_SEARCH: f64 = 2.0;
const PLANNING_SHARE: f64 = 0.01;
/// What starting a task and collecting its outputs take, in seconds.
const OVERHEAD: f64 = 0.02;
/// A site's speed rests on so many seconds at a speed of 1, besides what it has shown.
const PRIOR: f64 = 1.0;

pub struct Agenda {
    /// For each step that waits, its site, its planned start in microseconds, and its credits a second there.
    pub places: HashMap<usize, (SiteName, u64, f64)>,
    /// How many steps each site is to have at a time.
    pub slots: BTreeMap<SiteName, usize>,
    pub end: SystemTime,
}

#[derive(Clone, Copy, Default)]
struct Mean(f64, f64);

impl Mean {
    fn add(&mut self, value: f64) {
        *self = Self(self.0 + value, self.1 + 1.0);
    }

    fn get(self) -> Option<f64> {
        (self.1 > 0.0).then(|| self.0 / self.1)
    }
}

fn since(time: SystemTime) -> f64 {
    time.elapsed().unwrap_or_default().as_secs_f64()
}

/// The steps that wait, as a planner's instance. `None` if there is none.
pub fn remainder(
    progress: &Progress,
    mut terrain: Terrain,
    home: &SiteName,
) -> Option<(Instance, Vec<usize>, Terrain)> {
    let (workflow, records) = (&progress.charter.workflow, &progress.records);
    let took = |step: usize| {
        Some(records[step].times[1]?.duration_since(records[step].times[0]?).ok()?.as_secs_f64())
            .filter(|_| matches!(records[step].state, State::Done(_)))
    };
    let (mut times, mut sizes, mut overall) = (
        vec![Mean::default(); records.len()],
        vec![Mean::default(); records.len()],
        Mean::default(),
    );
    for (step, seconds) in (0..records.len()).filter_map(|step| Some((step, took(step)?))) {
        let family = workflow.steps[step].family;
        times[family].add(seconds);
        overall.add(seconds);
        sizes[family].add(records[step].made().iter().map(|loan| loan.bytes as f64).sum());
    }
    let work = |step: usize| {
        let step = &workflow.steps[step];
        let stated = step.estimate.map(|time| time.as_secs_f64());
        OVERHEAD
            + times[step.family]
                .get()
                .or(stated)
                .or(overall.get())
                .unwrap_or(workflow.estimate(step))
    };
    let site_of = |name: &SiteName, terrain: &Terrain| {
        terrain.sites.iter().position(|site| site.name == *name).unwrap_or(usize::MAX)
    };
    for site in &mut terrain.sites {
        let here = |step: &usize| records[*step].site.as_ref() == Some(&site.name);
        let telling = (0..records.len())
            .filter(here)
            .filter(|step| times[workflow.steps[*step].family].1 > 1.0);
        let (mut usual, mut own) = telling
            .filter_map(|step| Some((work(step), took(step)? + OVERHEAD)))
            .fold((PRIOR, PRIOR), |sum, more| (sum.0 + more.0, sum.1 + more.1));
        let mut ahead = Vec::new();
        for step in progress.open.iter().copied().filter(here) {
            let passed = records[step].times[0].map_or(0.0, since);
            // One that is overdue is taken to need as long again.
            ahead.push((work(step) - passed).abs());
            if passed > work(step) && times[workflow.steps[step].family].1 > 0.0 {
                (usual, own) = (usual + work(step), own + passed);
            }
        }
        site.speed = (usual / own).clamp(0.02, 50.0);
        // The site's own forecast goes by time limits, which say little of this workflow's jobs.
        let is_running = progress
            .open
            .iter()
            .filter(|step| here(step))
            .any(|step| records[*step].times[0].is_some());
        site.wait =
            if is_running { ahead.iter().sum::<f64>() / site.slots as f64 } else { site.wait };
    }
    let steps: Vec<usize> =
        (0..records.len()).filter(|step| records[*step].state == State::Waiting).collect();
    let (mut nodes, mut kinds) = (Vec::new(), HashMap::new());
    for &step in &steps {
        let (whole, shunned) = (&progress.graph.nodes[step], &records[step].shunned);
        let mut node = Node {
            work: work(step),
            kind: whole.kind,
            given: vec![(site_of(home, &terrain), progress.charter.prints[step].1 as f64, 0.0)],
            ..Node::default()
        };
        for &(parent, stated) in &whole.parents {
            let reads = workflow.steps[step].inputs.len() > 64
                || workflow.steps[step].makers().any(|maker| maker == parent);
            let bytes =
                sizes[workflow.steps[parent].family].get().filter(|_| reads).unwrap_or(stated);
            let (made, at) = (
                records[parent].made(),
                records[parent].site.as_ref().map_or(usize::MAX, |site| site_of(site, &terrain)),
            );
            match steps.binary_search(&parent) {
                Ok(place) => node.parents.push((place, bytes)),
                Err(_) if progress.open.contains(&parent) => node.given.push((
                    at,
                    bytes,
                    (work(parent) - records[parent].times[0].map_or(0.0, since)).abs(),
                )),
                Err(_) => node.given.extend(
                    made.iter()
                        .filter(|_| reads)
                        .map(|loan| (site_of(&loan.site, &terrain), loan.bytes as f64, 0.0)),
                ),
            }
        }
        if !shunned.is_empty() {
            node.kind = *kinds.entry((whole.kind, shunned)).or_insert_with(|| {
                let row = terrain.rates[whole.kind].iter().zip(&terrain.sites);
                let row: Vec<_> = row
                    .map(|(rate, site)| rate.filter(|_| !shunned.contains(&site.name)))
                    .collect();
                terrain.rates.push(if row.iter().any(Option::is_some) {
                    row
                } else {
                    terrain.rates[whole.kind].clone()
                });
                terrain.rates.len() - 1
            });
        }
        nodes.push(node);
    }
    let spent: Credits = records.iter().map(|record| record.spent - record.held).sum();
    let instance = Instance {
        deadline: workflow
            .deadline
            .map(|deadline| deadline.as_secs_f64() - since(progress.charter.at)),
        budget: workflow.budget.map(|budget| (budget - spent).number()),
        ..Instance::on_sites(Graph::new(nodes).ok()?, &terrain, workflow.bandwidth)
    };
    Some((instance, steps, terrain))
}

pub fn plan((instance, steps, terrain): (Instance, Vec<usize>, Terrain), seed: u64) -> Agenda {
    let effort = (instance.lower_bound() * PLANNING_SHARE / FULL_SEARCH).min(1.0);
    let plan = instance.plan(Algorithm::Grasp, seed, effort);
    let site = |processor: usize| terrain.sites[instance.processors[processor].site].name.clone();
    let length = Duration::from_secs_f64(plan.makespan.min(1e9));
    Agenda {
        places: steps
            .into_iter()
            .zip(plan.slots)
            .enumerate()
            .map(|(task, (step, slot))| {
                (
                    step,
                    (
                        site(slot.processor),
                        (slot.start * 1e6) as u64,
                        instance.rate(task, slot.processor).unwrap_or_default(),
                    ),
                )
            })
            .collect(),
        slots: terrain.sites.iter().map(|site| (site.name.clone(), site.slots)).collect(),
        end: SystemTime::now() + length,
    }
}

//! A graph on a platform, and GRASP over it.

use crate::{Graph, annealing, balancing, lists};
use fastrand::Rng;
use gridlore_model::SiteName;
use serde::{Deserialize, Serialize};

pub const MAX_PROCESSORS: usize = 256;
/// Between sites, in bytes a second, where nothing else is said.
pub const USUAL_BANDWIDTH: f64 = 12.5e6;
/// Fixed, so that a seed gives the same plan on every host.
const THREADS: u64 = 2;
/// The most steps for each thread, where a step is about a look at one task or edge.
const MAX_STEPS: f64 = 5e8;
/// A search gets so many steps for each task, times the size of the graph.
const STEPS_PER_TASK: f64 = 20_000.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Algorithm {
    Grasp,
    Heft,
    MinMin,
}

#[derive(Clone, Copy, Debug)]
pub struct Processor {
    /// Files move for free within one.
    pub site: usize,
    pub speed: f64,
    pub ready: f64,
}

pub struct Instance {
    pub graph: Graph,
    pub processors: Vec<Processor>,
    /// Bytes a second.
    pub bandwidth: f64,
    /// If not empty, each task's time on each processor, in place of work and speed.
    pub times: Vec<f64>,
    /// For each kind of task, the credits a second at each site that can run it. If empty, all can, for free.
    pub rates: Vec<Vec<Option<f64>>>,
    pub deadline: Option<f64>,
    pub budget: Option<f64>,
}

/// A site, as a planner sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SiteOffer {
    pub name: SiteName,
    /// How many usual tasks it runs at a time, and the seconds until it could start one.
    pub slots: usize,
    pub wait: f64,
    pub speed: f64,
}

/// The sites that could run some kinds of task.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Terrain {
    pub sites: Vec<SiteOffer>,
    /// As [`Instance::rates`].
    pub rates: Vec<Vec<Option<f64>>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Slot {
    pub processor: usize,
    pub start: f64,
    pub end: f64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// For each task.
    pub slots: Vec<Slot>,
    pub makespan: f64,
    pub cost: f64,
}

impl Instance {
    /// One processor for each speed, each a site of its own.
    pub fn stated(graph: Graph, speeds: &[f64], bandwidth: f64) -> Self {
        let processors = speeds.iter().zip(0..).map(|(speed, site)| Processor {
            site,
            speed: *speed,
            ready: 0.0,
        });
        let (times, rates, deadline, budget) = Default::default();
        Self { graph, processors: processors.collect(), bandwidth, times, rates, deadline, budget }
    }

    /// Where there are too many slots, one processor stands for several, and is faster.
    pub fn on_sites(graph: Graph, Terrain { sites, rates }: &Terrain, bandwidth: f64) -> Self {
        let most = (MAX_PROCESSORS / sites.len().max(1)).max(1);
        let each = |(site, offer): (usize, &SiteOffer)| {
            let slots = offer.slots.clamp(1, graph.nodes.len());
            let speed = offer.speed * slots as f64 / slots.min(most) as f64;
            vec![Processor { site, speed, ready: offer.wait }; slots.min(most)]
        };
        let processors = sites.iter().enumerate().flat_map(each).collect();
        Self { processors, rates: rates.clone(), ..Self::stated(graph, &[], bandwidth) }
    }

    pub fn rate(&self, task: usize, processor: usize) -> Option<f64> {
        self.rates
            .get(self.graph.nodes[task].kind)
            .map_or(Some(0.0), |row| row[self.processors[processor].site])
    }

    /// Infinite where it cannot run.
    #[inline]
    pub fn time(&self, task: usize, processor: usize) -> f64 {
        match self.times.get(task * self.processors.len() + processor) {
            Some(time) => *time,
            None if self.rate(task, processor).is_none() => f64::INFINITY,
            None => self.graph.nodes[task].work / self.processors[processor].speed,
        }
    }

    pub(crate) fn cost(&self, task: usize, processor: usize) -> f64 {
        self.rate(task, processor).map_or(f64::INFINITY, |rate| rate * self.graph.nodes[task].work)
    }

    /// When all that a task reads can be at a processor's site.
    #[inline]
    pub(crate) fn arrival(&self, task: usize, processor: usize, slots: &[Slot]) -> f64 {
        let (node, site) = (&self.graph.nodes[task], self.processors[processor].site);
        let made = node.parents.iter().map(|&(parent, bytes)| {
            (self.processors[slots[parent].processor].site, bytes, slots[parent].end)
        });
        made.chain(node.given.iter().copied()).fold(0.0, |last, (from, bytes, at)| {
            let here = if from == site { at } else { at + bytes / self.bandwidth };
            if here > last { here } else { last }
        })
    }

    pub(crate) fn plan_of(&self, slots: Vec<Slot>) -> Plan {
        let cost =
            slots.iter().enumerate().map(|(task, slot)| self.cost(task, slot.processor)).sum();
        Plan { makespan: slots.iter().map(|slot| slot.end).fold(0.0, f64::max), cost, slots }
    }

    pub(crate) fn minds_cost(&self) -> bool {
        (self.budget.is_some() || self.deadline.is_some())
            && self.rates.iter().flatten().flatten().any(|rate| *rate > 0.0)
    }

    /// Lower is better. The budget comes first. Within a deadline the cheaper plan wins, and else the shorter.
    pub(crate) fn score(&self, makespan: f64, cost: f64) -> (u8, f64) {
        match self.deadline {
            _ if self.budget.is_some_and(|budget| budget < cost) => (2, cost),
            Some(deadline) if makespan <= deadline => {
                (0, (cost + 1e-9) * (1.0 + 0.01 * makespan / deadline))
            }
            _ => (1, makespan),
        }
    }

    pub(crate) fn better(&self, a: Plan, b: Plan) -> Plan {
        if self.score(b.makespan, b.cost) < self.score(a.makespan, a.cost) { b } else { a }
    }

    fn is_independent(&self) -> bool {
        !self.minds_cost()
            && self.graph.nodes.iter().all(|node| node.parents.is_empty() && node.given.is_empty())
    }

    /// No plan is shorter: the longest chain at the best speeds, or all work shared out perfectly.
    pub fn lower_bound(&self) -> f64 {
        let mut ends = vec![0.0; self.graph.nodes.len()];
        for &task in &self.graph.order {
            let least = (0..self.processors.len())
                .map(|on| self.time(task, on))
                .fold(f64::INFINITY, f64::min);
            ends[task] = least
                + self.graph.nodes[task]
                    .parents
                    .iter()
                    .map(|edge| ends[edge.0])
                    .fold(0.0, f64::max);
        }
        ends.into_iter().fold(balancing::weights(self).1, f64::max)
    }

    /// `effort` scales the length of GRASP's search, which is counted in steps and so does not depend on the host.
    pub fn plan(&self, algorithm: Algorithm, seed: u64, effort: f64) -> Plan {
        let (tasks, size) = (self.graph.nodes.len() as f64, self.graph.size() as f64);
        match algorithm {
            Algorithm::Heft => return lists::heft(self),
            Algorithm::MinMin => return lists::min_min(self),
            Algorithm::Grasp => {}
        }
        let steps = effort * (STEPS_PER_TASK * tasks * size).min(MAX_STEPS);
        let search = |thread: u64| {
            let random = &mut Rng::with_seed(seed.wrapping_mul(THREADS).wrapping_add(thread));
            // Min-Min's time grows with the square of the tasks.
            let is_quick =
                tasks * tasks * self.processors.len() as f64 <= 4.0 * steps.max(effort * MAX_STEPS);
            let first =
                if thread == 1 && is_quick { lists::min_min(self) } else { lists::heft(self) };
            if self.is_independent() {
                balancing::search(self, first, steps, random)
            } else {
                annealing::search(self, first, steps, random)
            }
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> =
                (0..THREADS).map(|thread| scope.spawn(move || search(thread))).collect();
            let plans = threads.into_iter().map(|thread| {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            });
            plans.reduce(|a, b| self.better(a, b)).unwrap_or_default()
        })
    }
}

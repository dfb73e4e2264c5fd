//! Planners that place one task after another: HEFT, Min-Min, and GRASP's randomized construction.

use crate::{Instance, Plan, Slot};
use fastrand::Rng;

/// How a construction departs from HEFT.
#[derive(Default)]
pub struct Whim {
    /// By what share a task's time may be misjudged in its rank.
    noise: f64,
    /// A processor is a candidate if it ends the task within this share of the task's time after the best.
    slack: f64,
    /// How much the time to move the task's files to its other parents' children counts against a site.
    closeness: f64,
    /// Seconds that a credit is worth.
    thrift: f64,
}

impl Whim {
    pub fn drawn(instance: &Instance, best: &Plan, random: &mut Rng) -> Self {
        let mut some = |most: f64| if random.bool() { most * random.f64().powi(2) } else { 0.0 };
        let (noise, slack, closeness) = (some(1.0), some(0.5), some(1.5));
        let thrift = best.makespan / best.cost.max(1e-9) * 10_f64.powf(6.0 * random.f64() - 2.0);
        Self { noise, slack, closeness, thrift: if instance.minds_cost() { thrift } else { 0.0 } }
    }

    /// The cheapest plan there is.
    pub fn miserly() -> Self {
        Self { thrift: 1e15, ..Self::default() }
    }
}

/// The place and the start of the first gap from `from` on that is long enough.
fn gap(busy: &[(f64, f64)], mut from: f64, length: f64) -> (usize, f64) {
    // Further back than this, a search of a full processor would make planning quadratic.
    const MAX_PASSED: usize = 2000;
    let mut place =
        busy.partition_point(|(_, end)| *end <= from).max(busy.len().saturating_sub(MAX_PASSED));
    from = busy[..place].last().map_or(from, |(_, end)| from.max(*end));
    while let Some((_, end)) = busy.get(place).filter(|(start, _)| *start < from + length) {
        (from, place) = (from.max(*end), place + 1);
    }
    (place, from)
}

/// Takes tasks by their distance from the end, and puts each into a gap where it ends soonest, or nearly.
pub fn construct(instance: &Instance, whim: &Whim, random: &mut Rng) -> Plan {
    let (graph, count) = (&instance.graph, instance.processors.len());
    let mut ranks = vec![0.0; graph.nodes.len()];
    for &task in graph.order.iter().rev() {
        let times = (0..count).map(|on| instance.time(task, on)).filter(|time| time.is_finite());
        let (sum, usable) =
            times.fold((0.0, 0.0), |(sum, usable), time| (sum + time, usable + 1.0));
        let after = graph.children[task]
            .iter()
            .map(|(child, bytes)| ranks[*child] + bytes / instance.bandwidth);
        ranks[task] =
            sum / usable * (1.0 + whim.noise * (random.f64() - 0.5)) + after.fold(0.0, f64::max);
    }
    let mut order = graph.order.clone();
    order.sort_by(|a, b| ranks[*b].total_cmp(&ranks[*a]));
    let (mut slots, mut busy) = (vec![Slot::default(); order.len()], vec![Vec::new(); count]);
    // For each task, the site of the parent from which it reads most so far, and that amount.
    let (mut anchors, mut options) = (vec![(0, 0.0); order.len()], Vec::new());
    for task in order {
        options.clear();
        let mut known = (usize::MAX, 0.0, 0.0);
        for (processor, about) in instance.processors.iter().enumerate() {
            let time = instance.time(task, processor);
            if time.is_finite() {
                if known.0 != about.site {
                    let apart = graph.children[task]
                        .iter()
                        .filter(|(child, _)| anchors[*child].0 != about.site);
                    let apart = apart
                        .map(|(child, bytes)| bytes.min(anchors[*child].1))
                        .fold(0.0, f64::max);
                    known = (
                        about.site,
                        instance.arrival(task, processor, &slots),
                        apart / instance.bandwidth,
                    );
                }
                let (place, start) = gap(&busy[processor], known.1.max(about.ready), time);
                let extra = whim.closeness * known.2 + whim.thrift * instance.cost(task, processor);
                options.push((
                    start + time + extra,
                    place,
                    Slot { processor, start, end: start + time },
                ));
            }
        }
        let Some(&(least, _, best)) = options.iter().min_by(|a, b| a.0.total_cmp(&b.0)) else {
            continue;
        };
        options.retain(|option| option.0 <= least + whim.slack * (best.end - best.start));
        let (_, place, slot) =
            options[if whim.slack > 0.0 { random.usize(..options.len()) } else { 0 }];
        busy[slot.processor].insert(place, (slot.start, slot.end));
        slots[task] = slot;
        for (child, bytes) in &graph.children[task] {
            if *bytes > anchors[*child].1 {
                anchors[*child] = (instance.processors[slot.processor].site, *bytes);
            }
        }
    }
    instance.plan_of(slots)
}

pub fn heft(instance: &Instance) -> Plan {
    construct(instance, &Whim::default(), &mut Rng::with_seed(0))
}

/// Of the tasks whose parents are placed, always takes the one that can end first.
pub fn min_min(instance: &Instance) -> Plan {
    let graph = &instance.graph;
    let mut free: Vec<f64> = instance.processors.iter().map(|processor| processor.ready).collect();
    let mut lacking: Vec<usize> = graph.nodes.iter().map(|node| node.parents.len()).collect();
    let mut slots = vec![Slot::default(); lacking.len()];
    let soonest =
        |options: &[(f64, f64)], free: &[f64]| {
            let each =
                options.iter().zip(free).enumerate().map(|(processor, ((arrival, time), free))| {
                    Slot { processor, start: arrival.max(*free), end: arrival.max(*free) + time }
                });
            each.reduce(|a, b| if b.end < a.end { b } else { a }).unwrap_or_default()
        };
    let enter = |task: usize, slots: &[Slot], free: &[f64]| {
        let options: Vec<_> = (0..free.len())
            .map(|on| (instance.arrival(task, on, slots), instance.time(task, on)))
            .collect();
        (soonest(&options, free), task, options)
    };
    let mut ready: Vec<_> = (0..slots.len())
        .filter(|task| lacking[*task] == 0)
        .map(|task| enter(task, &slots, &free))
        .collect();
    while let Some(first) = (0..ready.len()).min_by(|a, b| {
        ready[*a].0.end.total_cmp(&ready[*b].0.end).then(ready[*a].1.cmp(&ready[*b].1))
    }) {
        let (slot, task, _) = ready.swap_remove(first);
        (slots[task], free[slot.processor]) = (slot, slot.end);
        for (best, _, options) in
            ready.iter_mut().filter(|other| other.0.processor == slot.processor)
        {
            *best = soonest(options, &free);
        }
        for (child, _) in &graph.children[task] {
            lacking[*child] -= 1;
            ready.extend((lacking[*child] == 0).then(|| enter(*child, &slots, &free)));
        }
    }
    instance.plan_of(slots)
}

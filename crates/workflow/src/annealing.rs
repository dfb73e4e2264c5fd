//! GRASP for a graph: randomized constructions, and local search from the best of them.
//!
//! A plan is an order of the tasks and a processor for each. The search accepts a slightly worse
//! neighbour, less and less as it goes on, because most single changes leave the makespan as it is.

use crate::{
    Instance, Plan, Slot,
    lists::{Whim, construct},
};
use fastrand::Rng;

/// A round is a few constructions and one search, of so many changes for each task.
const CHANGES_PER_TASK: f64 = 2500.0;
const CONSTRUCTING: f64 = 0.15;
const MAX_CONSTRUCTIONS: f64 = 100.0;
/// The mean end counts a little, which leads across plateaus.
const MEAN_END: f64 = 0.05;

struct Walk<'a> {
    instance: &'a Instance,
    order: Vec<usize>,
    places: Vec<usize>,
    slots: Vec<Slot>,
    free: Vec<f64>,
    /// What the last change did: each task's processor before, and a task's place before and after.
    moved: Vec<(usize, usize)>,
    shifted: Option<(usize, usize)>,
    /// The chain of tasks that ends last.
    critical: Vec<usize>,
}

impl<'a> Walk<'a> {
    fn new(instance: &'a Instance, slots: Vec<Slot>) -> Self {
        let (mut order, mut places) = (instance.graph.order.clone(), vec![0; slots.len()]);
        order.sort_by(|a, b| {
            slots[*a]
                .start
                .total_cmp(&slots[*b].start)
                .then(slots[*a].end.total_cmp(&slots[*b].end))
        });
        order.iter().enumerate().for_each(|(place, task)| places[*task] = place);
        let (free, moved, shifted, critical) = Default::default();
        Self { instance, order, places, slots, free, moved, shifted, critical }
    }

    /// Starts every task as soon as it can. Returns the makespan and the mean end.
    fn time(&mut self) -> (f64, f64) {
        self.free.clear();
        self.free.extend(self.instance.processors.iter().map(|processor| processor.ready));
        let (mut last, mut sum) = (0.0, 0.0);
        for &task in &self.order {
            let processor = self.slots[task].processor;
            let (arrival, free) =
                (self.instance.arrival(task, processor, &self.slots), self.free[processor]);
            let start = if arrival > free { arrival } else { free };
            let end = start + self.instance.time(task, processor);
            (self.slots[task], self.free[processor]) = (Slot { processor, start, end }, end);
            (last, sum) = (if end > last { end } else { last }, sum + end);
        }
        (last, sum / self.order.len() as f64)
    }

    fn find_critical(&mut self) {
        let (slots, instance) = (&self.slots, self.instance);
        let site = |task: usize| instance.processors[slots[task].processor].site;
        let cause = |task: &usize| {
            let is_last = |(parent, bytes): &&(usize, f64)| {
                let transfer =
                    if site(*parent) == site(*task) { 0.0 } else { bytes / instance.bandwidth };
                slots[*parent].end + transfer >= slots[*task].start
            };
            let before = || {
                self.order[..self.places[*task]]
                    .iter()
                    .rfind(|other| slots[**other].processor == slots[*task].processor)
                    .copied()
            };
            instance.graph.nodes[*task]
                .parents
                .iter()
                .find(is_last)
                .map(|edge| edge.0)
                .or_else(before)
        };
        let last = (0..slots.len()).max_by(|a, b| slots[*a].end.total_cmp(&slots[*b].end));
        self.critical = std::iter::successors(last, cause).collect();
    }

    fn assign(&mut self, task: usize, processor: usize) {
        if self.instance.time(task, processor).is_finite() {
            self.moved.push((task, std::mem::replace(&mut self.slots[task].processor, processor)));
        }
    }

    fn rotate(&mut self, from: usize, to: usize) {
        let span = from.min(to)..from.max(to) + 1;
        if from < to {
            self.order[span.clone()].rotate_left(1)
        } else {
            self.order[span.clone()].rotate_right(1)
        }
        span.for_each(|place| self.places[self.order[place]] = place);
    }

    fn shift(&mut self, task: usize, random: &mut Rng) {
        let graph = &self.instance.graph;
        let first = graph.nodes[task].parents.iter().map(|edge| self.places[edge.0] + 1).max();
        let end = graph.children[task].iter().map(|edge| self.places[edge.0]).min();
        let (from, to) =
            (self.places[task], random.usize(first.unwrap_or(0)..end.unwrap_or(self.order.len())));
        self.rotate(from, to);
        self.shifted = Some((from, to));
    }

    /// Moves a task with those on its processor that it is joined to, up to `most` in all.
    fn assign_cluster(&mut self, task: usize, processor: usize, most: usize) {
        let (graph, from, mut next) =
            (&self.instance.graph, self.slots[task].processor, self.moved.len());
        let end = next + most;
        self.assign(task, processor);
        while let Some(&(member, _)) = self.moved.get(next).filter(|_| from != processor) {
            next += 1;
            let (parents, children) = (&graph.nodes[member].parents, &graph.children[member]);
            for (other, _) in
                [parents, children].into_iter().filter(|edges| edges.len() <= most).flatten()
            {
                if self.moved.len() < end && self.slots[*other].processor == from {
                    self.assign(*other, processor);
                }
            }
        }
    }

    fn change(&mut self, random: &mut Rng) {
        let (graph, count) = (&self.instance.graph, self.order.len());
        self.moved.clear();
        self.shifted = None;
        let task = if random.bool() {
            self.critical[random.usize(..self.critical.len())]
        } else {
            random.usize(..count)
        };
        let near = self.order[random
            .usize(self.places[task].saturating_sub(32)..(self.places[task] + 32).min(count))];
        let other = if random.bool() { near } else { random.usize(..count) };
        let (own, theirs, any) = (
            self.slots[task].processor,
            self.slots[other].processor,
            random.usize(..self.free.len()),
        );
        let edges = if random.bool() { &graph.nodes[task].parents } else { &graph.children[task] };
        let beside = random.choice(edges).map_or(any, |edge| self.slots[edge.0].processor);
        let size = if random.bool() { 1 } else { 1 << random.u8(1..4) };
        match random.u8(..16) {
            0..3 => self.assign_cluster(task, any, size),
            3..6 => self.assign_cluster(task, beside, size),
            6..11 => {
                self.assign_cluster(task, theirs, size);
                self.assign_cluster(other, own, size);
            }
            11..13 => {
                self.assign(task, any);
                self.shift(task, random);
            }
            13 if count < 200 => (0..count).for_each(|each| match self.slots[each].processor {
                on if on == own => self.assign(each, any),
                on if on == any => self.assign(each, own),
                _ => {}
            }),
            _ => self.shift(task, random),
        }
    }

    fn undo(&mut self) {
        self.moved
            .iter()
            .rev()
            .for_each(|(task, processor)| self.slots[*task].processor = *processor);
        self.shifted.into_iter().for_each(|(from, to)| self.rotate(to, from));
    }
}

fn improve(instance: &Instance, mut best: Plan, changes: u64, random: &mut Rng) -> Plan {
    let (mut walk, minds_cost) = (Walk::new(instance, best.slots.clone()), instance.minds_cost());
    let judge = |walk: &mut Walk| {
        let (makespan, mean) = walk.time();
        let costs =
            walk.slots.iter().enumerate().map(|(task, slot)| instance.cost(task, slot.processor));
        let score = instance.score(makespan, if minds_cost { costs.sum() } else { 0.0 });
        (score, score.1 + if score.0 == 1 { MEAN_END * mean } else { 0.0 })
    };
    let (mut record, mut current) = judge(&mut walk);
    let mut class = record.0;
    walk.find_critical();
    // A short search has no time to climb back.
    let tasks = walk.order.len() as f64;
    let heat = (changes as f64 / tasks / CHANGES_PER_TASK).min(1.0)
        * 10_f64.powf(-1.5 * random.f64())
        / tasks;
    for done in 0..changes {
        walk.change(random);
        if walk.moved.iter().all(|(task, before)| walk.slots[*task].processor == *before)
            && walk.shifted.is_none()
        {
            continue;
        }
        let (score, value) = judge(&mut walk);
        let allowance =
            -current * heat * (1.0 - done as f64 / changes as f64).powi(3) * random.f64().ln();
        if (score.0, value) <= (class, current + allowance) {
            if value < current || score.0 < class {
                walk.find_critical();
            }
            (class, current) = (score.0, value);
            if score < record {
                (record, best) =
                    (score, instance.better(best, instance.plan_of(walk.slots.clone())));
            }
        } else {
            walk.undo();
        }
    }
    best
}

pub fn search(instance: &Instance, mut best: Plan, steps: f64, random: &mut Rng) -> Plan {
    let (tasks, size) = (
        instance.graph.nodes.len() as f64,
        (instance.graph.size() + instance.processors.len()) as f64,
    );
    let rounds = (steps / (size * tasks * CHANGES_PER_TASK)).floor().max(1.0);
    let building =
        4.0 * (size + tasks * (tasks / 50.0).min(200.0)) * instance.processors.len() as f64;
    let constructions = (CONSTRUCTING * steps / rounds / building).min(MAX_CONSTRUCTIONS);
    if instance.minds_cost() {
        best = instance.better(best, construct(instance, &Whim::miserly(), random));
    }
    for round in 0..rounds as u32 {
        let built = (0..constructions as u32)
            .map(|_| construct(instance, &Whim::drawn(instance, &best, random), random));
        let start =
            built.chain((round == 0).then(|| best.clone())).reduce(|a, b| instance.better(a, b));
        let changes = ((1.0 - CONSTRUCTING) * steps / rounds / size) as u64;
        let found = improve(instance, start.unwrap_or_else(|| best.clone()), changes, random);
        best = instance.better(best, found);
    }
    best
}

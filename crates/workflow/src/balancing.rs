//! GRASP for tasks that do not depend on each other, where a plan is only as good as its fullest processor.

use crate::{Instance, Plan, Slot};
use fastrand::Rng;

/// What a second of each processor is worth, and the bound on the makespan that follows: each task
/// uses at least its least worth. This is the dual of the linear programme, found by multiplicative updates.
pub fn weights(instance: &Instance) -> (Vec<f64>, f64) {
    let (tasks, count) = (instance.graph.nodes.len(), instance.processors.len());
    let mut weights: Vec<f64> =
        instance.processors.iter().map(|processor| processor.speed).collect();
    let mut best = (weights.clone(), 0.0);
    // With speeds, the first guess is the answer.
    let rounds =
        if instance.times.is_empty() { 1 } else { (20_000_000 / (tasks * count)).clamp(1, 1000) };
    for round in 0..rounds {
        let mut loads = vec![0.0; count];
        for task in 0..tasks {
            let worth = |on: &usize| weights[*on] * instance.time(task, *on);
            let cheapest = (0..count).min_by(|a, b| worth(a).total_cmp(&worth(b))).unwrap_or(0);
            loads[cheapest] += instance.time(task, cheapest);
        }
        let bound = loads.iter().zip(&weights).map(|(load, weight)| load * weight).sum::<f64>()
            / weights.iter().sum::<f64>();
        if bound > best.1 {
            best = (weights.clone(), bound);
        }
        let pace = 0.3 / (1.0 + round as f64 / 10.0);
        for (weight, load) in weights.iter_mut().zip(loads) {
            *weight *= (pace * (load / bound.max(1e-12) - 1.0).min(1.0)).exp();
        }
    }
    best
}

struct Loads<'a> {
    instance: &'a Instance,
    weights: &'a [f64],
    on: Vec<usize>,
    loads: Vec<f64>,
}

impl Loads<'_> {
    fn put(&mut self, task: usize, to: usize) {
        let from = std::mem::replace(&mut self.on[task], to);
        self.loads[from] -= self.instance.time(task, from);
        self.loads[to] += self.instance.time(task, to);
    }

    fn fullest(&self) -> usize {
        (0..self.loads.len()).max_by(|a, b| self.loads[*a].total_cmp(&self.loads[*b])).unwrap_or(0)
    }

    /// Of the moves and swaps that relieve the fullest processor, makes the one that wastes least. Returns the steps that took.
    fn relieve(&mut self) -> Result<f64, f64> {
        let (full, time) = (self.fullest(), |task, on| self.instance.time(task, on));
        let (most, mut best, mut steps) = (self.loads[full] * (1.0 - 1e-9), None, 0.0);
        for task in (0..self.on.len()).filter(|task| self.on[*task] == full) {
            let swaps = self.on.iter().enumerate().map(|(other, to)| (*to, Some(other)));
            steps += (self.on.len() + self.loads.len()) as f64;
            for (to, other) in (0..self.loads.len()).map(|to| (to, None)).chain(swaps) {
                let relief = time(task, full) - other.map_or(0.0, |other| time(other, full));
                let burden = time(task, to) - other.map_or(0.0, |other| time(other, to));
                if to != full && self.loads[full] - relief < most && self.loads[to] + burden < most
                {
                    let waste =
                        (self.weights[to] * burden - self.weights[full] * relief) / relief.sqrt();
                    if best.is_none_or(|(least, _)| waste < least) {
                        best = Some((waste, (task, to, other)));
                    }
                }
            }
        }
        let (_, (task, to, other)) = best.ok_or(steps + 1.0)?;
        self.put(task, to);
        other.into_iter().for_each(|other| self.put(other, full));
        Ok(steps)
    }

    fn plan(&self) -> Plan {
        let mut free: Vec<f64> =
            self.instance.processors.iter().map(|processor| processor.ready).collect();
        let slots = self.on.iter().enumerate().map(|(task, &processor)| {
            let start = free[processor];
            free[processor] += self.instance.time(task, processor);
            Slot { processor, start, end: free[processor] }
        });
        self.instance.plan_of(slots.collect())
    }
}

pub fn search(instance: &Instance, mut best: Plan, mut steps: f64, random: &mut Rng) -> Plan {
    let ((weights, bound), count) = (weights(instance), instance.processors.len());
    let mut order = instance.graph.order.clone();
    let least = |task: usize| {
        (0..count).map(|on| weights[on] * instance.time(task, on)).fold(f64::INFINITY, f64::min)
    };
    order.sort_by_cached_key(|task| std::cmp::Reverse(least(*task).to_bits()));
    while steps > 0.0 && best.makespan > bound * (1.0 + 1e-9) {
        let loads = instance.processors.iter().map(|processor| processor.ready).collect();
        let mut state = Loads { instance, weights: &weights, on: vec![0; order.len()], loads };
        // Large tasks go first, each about where it is worth least, unless that is full.
        let (noise, room) =
            (0.05 * random.f64(), bound + (best.makespan - bound) * 2.0 * random.f64());
        for &task in &order {
            let options = (0..count).map(|on| {
                let (time, luck) = (instance.time(task, on), 1.0 + noise * random.f64());
                (((state.loads[on] + time - room).max(0.0), weights[on] * time * luck), on)
            });
            let on = options.reduce(|a, b| if b.0 < a.0 { b } else { a }).map_or(0, |(_, on)| on);
            (state.on[task], state.loads[on]) = (on, state.loads[on] + instance.time(task, on));
        }
        steps -= 4.0 * (order.len() * count) as f64;
        while steps > 0.0 {
            match state.relieve() {
                Ok(taken) => steps -= taken,
                Err(taken) => {
                    steps -= taken;
                    break;
                }
            }
        }
        best = instance.better(best, state.plan());
    }
    best
}

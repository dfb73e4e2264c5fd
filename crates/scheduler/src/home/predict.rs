//! Predicts how long a job runs, from its user's finished jobs. Only the order of queues depends on it.
//!
//! Slowdown divides by the run time, so what counts is a job's chance of being short: the mean is
//! harmonic. It moves, and jobs with the same limit and width count four times as much as the rest.

use gridlore_model::{UserName, job::Ask};

use std::{collections::HashMap, time::Duration};

/// Shorter runs count as this many seconds, as they do in bounded slowdown.
const SHORTEST: f64 = 10.0;
/// Past this many kinds of job, they are learnt anew.
const MAX_KINDS: usize = 100_000;
/// A GPU counts as this many cores.
const GPU_CORES: u32 = 8;

/// A user, a limit and a width.
pub type Kind = (UserName, u64, u64);

#[derive(Clone, Copy, Default)]
struct History {
    runs: f64,
    inverses: f64,
}

impl History {
    fn add(&mut self, seconds: f64, memory: f64) {
        self.runs = self.runs * memory + 1.0;
        self.inverses = self.inverses * memory + 1.0 / seconds.max(SHORTEST);
    }
}

#[derive(Default)]
pub struct Predictor {
    users: HashMap<UserName, History>,
    kinds: HashMap<Kind, History>,
}

fn width(ask: &Ask) -> u64 {
    let each = ask.demands.iter().map(|demand| {
        let cores = demand.resources.cores.unwrap_or(1);
        u64::from(demand.machines)
            * u64::from(cores.max(demand.resources.gpus.saturating_mul(GPU_CORES)))
    });
    each.sum()
}

pub fn kind(ask: &Ask) -> Kind {
    (ask.user.clone(), ask.limit.as_secs(), width(ask))
}

impl Predictor {
    pub fn learn(&mut self, ask: &Ask, ran: Duration) {
        if self.kinds.len() >= MAX_KINDS {
            self.kinds.clear();
        }
        self.kinds.entry(kind(ask)).or_default().add(ran.as_secs_f64(), 0.75);
        self.users.entry(ask.user.clone()).or_default().add(ran.as_secs_f64(), 0.85);
    }

    /// In seconds. A user's first job is taken to run for a tenth of its limit.
    pub fn run_time(&self, ask: &Ask) -> f64 {
        let limit = ask.limit.as_secs_f64().max(SHORTEST);
        let prior = History { runs: 1.0, inverses: 1.0 / (limit / 10.0).max(SHORTEST) };
        let evidence = [
            (self.kinds.get(&kind(ask)), 1.0),
            (self.users.get(&ask.user), 0.25),
            (Some(&prior), 0.25),
        ];
        let (mut runs, mut inverses) = (0.0, 0.0);
        for (history, trust) in
            evidence.into_iter().filter_map(|(known, trust)| Some((known?, trust)))
        {
            runs += trust * history.runs;
            inverses += trust * history.inverses.max(history.runs / limit);
        }
        runs / inverses
    }

    /// A ticket's weight. Width and limit count less than time does, and a job that few sites
    /// can run goes before one that has other places to go.
    pub fn weight(&self, ask: &Ask, sites: usize) -> u64 {
        let size = (width(ask) as f64).sqrt() * ask.limit.as_secs_f64().max(1.0).powf(0.2);
        // Weights are whole numbers, and the factor keeps those of small jobs apart.
        (self.run_time(ask) * size * (sites.clamp(1, 8) as f64).powf(1.5) * 16.0) as u64
    }
}
#[cfg(test)]
mod tests {
    use super::*;
    use gridlore_model::{Expr, UserName, job::Demand};

    fn ask(account: &str, hours: u64) -> Ask {
        let (group, resources) = Default::default();
        Ask {
            user: UserName { account: account.into(), site: "s".parse().unwrap() },
            demands: vec![Demand { group, machines: 1, filter: Expr::TRUE, resources }],
            limit: Duration::from_secs(hours * 3600),
        }
    }

    #[test]
    fn a_prediction_follows_the_users_like_jobs_and_never_passes_the_limit() {
        let mut predictor = Predictor::default();
        assert_eq!(predictor.run_time(&ask("ada", 10)).round(), 3600.0);
        for _ in 0..20 {
            predictor.learn(&ask("ada", 10), Duration::from_secs(60));
            predictor.learn(&ask("bob", 10), Duration::from_secs(30_000));
        }
        let [ada, bob, brief] =
            [ask("ada", 10), ask("bob", 10), ask("bob", 1)].map(|ask| predictor.run_time(&ask));
        assert!((60.0..65.0).contains(&ada), "{ada}");
        assert!((20_000.0..30_000.0).contains(&bob) && brief <= 3600.0, "{bob} {brief}");
    }
}

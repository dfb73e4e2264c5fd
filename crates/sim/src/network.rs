//! `sim network`: queries from random peers, while peers crash and join and calls are lost.

use crate::{
    fleet::{Kind, Machine, Query, fleet, spreadsheet},
    world::{Node, World},
};
use gridlore_discovery::{Found, Settings, Trace, TraceStep};
use gridlore_knowledge::{Ontologies, Vocabulary};
use gridlore_model::{Matcher, Truth, explain::Clause, query};
use serde::Serialize;
use std::{collections::BTreeSet, sync::Arc, time::Duration};
use tokio::time::{self, Instant};

/// Time for the first sites to publish, before anything is measured.
const WARM_UP: Duration = Duration::from_secs(40);
/// Peers crash and join in batches, this far apart.
const CHURN_STEP: Duration = Duration::from_secs(10);
const CHURN_PERIOD: Duration = Duration::from_secs(600);
/// A query ought to find the machines of a site that has been up for this long.
const VISIBLE_AFTER: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Scenario {
    pub peers: usize,
    pub machines_per_site: usize,
    pub time: Duration,
    /// The share of peers that is replaced every ten minutes.
    pub churn: f64,
    pub loss: f64,
    pub delay: Duration,
    /// Whether a new connection costs round trips. A testnet's delay leaves handshakes alone.
    pub delays_handshakes: bool,
    pub queries: usize,
    pub seed: u64,
    pub settings: Settings,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Report {
    pub peers: usize,
    pub replaced: usize,
    /// The share of the matching machines of running sites that queries found.
    pub recall: f64,
    /// The share of answers that said that they were complete.
    pub complete: f64,
    /// Round trips that a query made one after another.
    pub hops_mean: f64,
    pub hops_max: usize,
    pub peers_asked_mean: f64,
    pub latency_median_ms: f64,
    pub latency_max_ms: f64,
    pub stored_bytes_mean: u64,
    pub stored_bytes_max: u64,
    pub sent_bytes_per_second_mean: u64,
    pub sent_bytes_per_second_max: u64,
}

/// Runs a query of common terms, and returns the names that it finds.
pub async fn ask(node: &Node, text: &str, trace: &mut Trace) -> (BTreeSet<String>, Found) {
    let clauses = query::parse(text)
        .and_then(|query| Vocabulary::new(&[], &Ontologies::new()).resolve(text, &query));
    let filter = Clause::join(&clauses.expect("a valid query"));
    let (matcher, found) =
        (Matcher::new(&filter).expect("a simple query"), node.find(&filter, trace).await);
    let names =
        found.candidates().flat_map(|(site, shape)| matcher.select(site, shape, Truth::True));
    (names.map(Into::into).collect(), found)
}

/// The longest run of calls of which each began after the one before had ended. A call that is never
/// answered ends when the next one begins.
fn hops(steps: &[TraceStep]) -> usize {
    let is_call = |step: &TraceStep| step.event.starts_with("asked");
    let call = |(index, step): (usize, &TraceStep)| {
        let later = || steps[index..].iter().filter(|later| later.at > step.at);
        let reply = later().find(|later| later.peer == step.peer && !is_call(later));
        Some((reply.or(later().find(|later| is_call(later)))?.at, step.at))
    };
    let calls = steps.iter().enumerate().filter(|(_, step)| is_call(step));
    let mut calls: Vec<_> = calls.filter_map(call).collect();
    calls.sort();
    let mut last = Duration::ZERO;
    calls.retain(|(end, start)| {
        let follows = last <= *start;
        last = if follows { *end } else { last };
        follows
    });
    calls.len()
}
struct Outcome {
    expected: usize,
    found: usize,
    is_complete: bool,
    hops: usize,
    asked: usize,
    latency: Duration,
}

async fn one_query(
    world: Arc<World>,
    sites: Arc<Vec<Vec<Machine>>>,
    asker: usize,
    query: Query,
) -> Option<Outcome> {
    let (node, began, mut trace) = (world.node(asker)?, Instant::now(), Trace::new(true));
    let (names, found) = ask(&node, &query.expression(), &mut trace).await;
    let state = world.state();
    state.sites[asker].node()?;
    let visible = state
        .sites
        .iter()
        .zip(sites.iter())
        .filter(|(site, _)| site.node().is_some() && site.started + VISIBLE_AFTER <= began);
    let expected: Vec<String> = visible
        .flat_map(|(_, machines)| machines)
        .filter(|machine| query.matches(machine))
        .map(Machine::name)
        .collect();
    Some(Outcome {
        found: expected.iter().filter(|name| names.contains(*name)).count(),
        expected: expected.len(),
        is_complete: found.coverage.is_complete(),
        hops: hops(trace.steps.as_deref().unwrap_or_default()),
        asked: trace.asked.len(),
        latency: began.elapsed(),
    })
}

impl Scenario {
    fn replaced_by(&self, elapsed: Duration) -> usize {
        (self.peers as f64 * self.churn * elapsed.as_secs_f64() / CHURN_PERIOD.as_secs_f64())
            as usize
    }

    /// The machines of every site that will ever have joined.
    pub fn sites(&self) -> Vec<Vec<Machine>> {
        let machines = fleet(
            (self.peers + self.replaced_by(self.time)) * self.machines_per_site,
            Kind::Distinct,
            self.seed,
        );
        machines.chunks(self.machines_per_site).map(<[Machine]>::to_vec).collect()
    }

    /// `progress` is told the share of the time that has been simulated.
    pub fn run(&self, mut progress: impl FnMut(f64)) -> Report {
        let sites = Arc::new(self.sites());
        World::run(self.seed, self.settings.clone(), self.delay, async |world| {
            let inventories = |range: std::ops::Range<usize>| {
                sites[range].iter().map(|machines| spreadsheet(machines)).collect::<Vec<_>>()
            };
            world.state().loss = self.loss;
            world.state().handshake_round_trips *= u32::from(self.delays_handshakes);
            let mut running: Vec<usize> = world.join(&inventories(0..self.peers)).await.collect();
            time::sleep(WARM_UP).await;
            world.state().sites.iter_mut().for_each(|site| site.sent_bytes = 0);

            let (began, mut random) = (Instant::now(), world.state().random.fork());
            let steps =
                (1..).map(|step| (CHURN_STEP * step, false)).take_while(|(at, _)| *at <= self.time);
            let mut agenda: Vec<_> = steps
                .chain((0..self.queries).map(|_| (self.time.mul_f64(random.f64()), true)))
                .collect();
            agenda.sort();
            let (mut replaced, mut queries) = (0, Vec::new());
            for (at, is_query) in agenda {
                time::sleep_until(began + at).await;
                if is_query {
                    let (asker, selective) =
                        (running[random.usize(..running.len())], random.bool());
                    queries.push(tokio::spawn(one_query(
                        world.clone(),
                        sites.clone(),
                        asker,
                        Query::for_gpus(&mut random, selective),
                    )));
                } else if self.replaced_by(at) > replaced {
                    let newcomers = self.peers
                        + std::mem::replace(&mut replaced, self.replaced_by(at))
                        ..self.peers + replaced;
                    newcomers.clone().for_each(|_| {
                        world.crash(running.swap_remove(random.usize(..running.len())))
                    });
                    running.extend(world.join(&inventories(newcomers)).await);
                }
                progress(at.as_secs_f64() / self.time.as_secs_f64());
            }
            time::sleep_until(began + self.time).await;
            let mut outcomes = Vec::new();
            for query in queries {
                outcomes.extend(query.await.expect("a query does not panic"));
            }
            let state = world.state();
            let load = |site: &crate::world::Site| {
                let seconds = site
                    .started
                    .max(began)
                    .elapsed()
                    .max(CHURN_PERIOD.min(self.time))
                    .as_secs_f64();
                Some((
                    site.node()?.stored_bytes() as u64,
                    (site.sent_bytes as f64 / seconds) as u64,
                ))
            };
            report(self.peers, replaced, outcomes, state.sites.iter().filter_map(load).collect())
        })
    }
}

fn report(
    peers: usize,
    replaced: usize,
    mut outcomes: Vec<Outcome>,
    loads: Vec<(u64, u64)>,
) -> Report {
    outcomes.sort_by_key(|outcome| outcome.latency);
    let sum = |of: fn(&Outcome) -> usize| outcomes.iter().map(of).sum::<usize>() as f64;
    let mean = |of| sum(of) / outcomes.len().max(1) as f64;
    let milliseconds = |outcome: Option<&Outcome>| {
        outcome.map_or(0.0, |outcome| outcome.latency.as_secs_f64() * 1e3)
    };
    let (stored, sent): (Vec<u64>, Vec<u64>) = loads.into_iter().unzip();
    let expected = sum(|outcome| outcome.expected);
    Report {
        peers,
        replaced,
        recall: if expected == 0.0 { 1.0 } else { sum(|outcome| outcome.found) / expected },
        complete: mean(|outcome| outcome.is_complete.into()),
        hops_mean: mean(|outcome| outcome.hops),
        hops_max: outcomes.iter().map(|outcome| outcome.hops).max().unwrap_or(0),
        peers_asked_mean: mean(|outcome| outcome.asked),
        latency_median_ms: milliseconds(outcomes.get(outcomes.len() / 2)),
        latency_max_ms: milliseconds(outcomes.last()),
        stored_bytes_mean: stored.iter().sum::<u64>() / stored.len().max(1) as u64,
        stored_bytes_max: stored.iter().copied().max().unwrap_or(0),
        sent_bytes_per_second_mean: sent.iter().sum::<u64>() / sent.len().max(1) as u64,
        sent_bytes_per_second_max: sent.iter().copied().max().unwrap_or(0),
    }
}

//! Finding disjoint groups of machines by how they are connected.
//!
//! Each site works out its [`Supply`]: pools of machines that are interchangeable for the request.
//! The asking peer combines the pools. Latencies that no site states are measured only between the
//! sites that a candidate answer would use.

mod paths;
mod search;
mod supply;

pub use search::{Obstacle, Problem, Solution};
pub use supply::{Attachment, Needs, Supply};

use crate::{
    Coverage, Discovery, Routing, Trace, View,
    cache::Item,
    fetch::{Outcome, Wanted},
    lock,
    view::{HEDGE, PATIENCE},
    wire::{Reply, Request},
};
use futures::future::join_all;
use gridlore_model::{Expr, Shape, SiteName, summary::Probe, text::some_of};
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};
use tokio::time::Instant;

/// How long a measured latency is used.
const LATENCY_MEMORY: Duration = Duration::from_secs(300);
const MAX_PROBES: usize = 64;

/// One-way latencies from this peer, and when each was measured.
#[derive(Default)]
pub struct Latencies(HashMap<SiteName, (Duration, Instant)>);

pub struct Groups {
    pub solution: Solution,
    pub coverage: Coverage,
}

impl<R: Routing> Discovery<R> {
    pub async fn find_groups(
        self: &Arc<Self>,
        needs: &Needs,
        within: Duration,
        trace: &mut Trace,
    ) -> Groups {
        let (deadline, view) = (std::time::Instant::now() + within, self.view(trace).await);
        let mut coverage = Coverage::of(&view);
        let supplies = self.supplies(&view, needs, &mut coverage, trace).await;
        let topologies =
            view.sites().map(|record| (record.site.clone(), record.topology.clone())).collect();
        let mut problem = Problem::new(needs.clone(), supplies, topologies);
        let mut unmeasurable = BTreeSet::new();
        loop {
            let solving = tokio::task::spawn_blocking(move || (problem.solve(deadline), problem));
            let solution;
            (solution, problem) = solving.await.expect("the search does not panic");
            let Solution::IfMeasured(pairs) = solution else {
                if !unmeasurable.is_empty() && !matches!(solution, Solution::Found(_)) {
                    coverage.gaps.push(format!(
                        "the latency to {} could not be measured",
                        some_of(&unmeasurable, 8)
                    ));
                }
                coverage.gaps.extend(
                    (solution == Solution::OutOfTime).then(|| "the search ran out of time".into()),
                );
                return Groups { solution, coverage };
            };
            let mut probes: BTreeMap<SiteName, Vec<SiteName>> = BTreeMap::new();
            pairs.into_iter().for_each(|(from, to)| probes.entry(from).or_default().push(to));
            probes.values_mut().for_each(|targets| targets.truncate(MAX_PROBES));
            probes.iter().for_each(|(from, targets)| {
                trace.ask(from, || format!("its latency to {}", some_of(targets, 8)))
            });
            let measured =
                join_all(probes.iter().map(async |(from, targets)| match *from == self.me {
                    true => self.measure(targets).await,
                    false => {
                        match self.call(from, Request::Measure(targets.clone()), PATIENCE).await {
                            Ok(Reply::Latencies(latencies)) => latencies,
                            _ => Vec::new(),
                        }
                    }
                }));
            for ((from, targets), latencies) in probes.iter().zip(measured.await) {
                for to in targets {
                    let latency = latencies
                        .iter()
                        .find(|(site, _)| site == to)
                        .map(|(_, latency)| latency.as_secs_f64());
                    unmeasurable.extend(latency.is_none().then(|| format!("{to} from {from}")));
                    problem.measured(from, to, latency.unwrap_or(f64::INFINITY));
                }
            }
        }
    }

    /// Each site's supply: from its pages if they are here, else from the site, else from its holders.
    async fn supplies(
        self: &Arc<Self>,
        view: &View,
        needs: &Needs,
        coverage: &mut Coverage,
        trace: &mut Trace,
    ) -> Vec<(SiteName, Supply)> {
        let probe =
            Probe::new(&Expr::Any(needs.groups.iter().map(|(filter, _)| filter.clone()).collect()));
        let candidates = view.sites().map(|record| {
            let pages =
                record.pages.iter().filter(|page| page.summary.may_match(&record.site, &probe));
            (&record.site, pages.map(|page| (&record.site, &page.blob)).collect::<Vec<_>>())
        });
        let (here, away): (Vec<_>, Vec<_>) =
            candidates.filter(|(_, pages)| !pages.is_empty()).partition(|(site, pages)| {
                lock(&self.health).failure(&self.ring(), site).is_some()
                    || pages.iter().all(|(_, blob)| {
                        lock(&self.cache).get(&blob.hash).is_some()
                            || self.blob(site, &blob.hash).is_some()
                    })
            });
        away.iter()
            .for_each(|(site, _)| trace.ask(site, || "the groups that it can supply".into()));
        let replies = join_all(
            away.iter().map(|(site, _)| self.call(site, Request::Supply(needs.clone()), HEDGE * 6)),
        )
        .await;
        let (mut supplies, mut blobs) =
            (Vec::new(), here.into_iter().flat_map(|(_, pages)| pages).collect::<Vec<_>>());
        for ((site, pages), reply) in away.into_iter().zip(replies) {
            match reply {
                Ok(Reply::Supply(supply)) => supplies.push((site.clone(), supply)),
                _ => blobs.extend(pages),
            }
        }
        let outcomes = self.fetch(&blobs, Wanted::Pages(None), trace).await;
        coverage.miss(
            "some machines",
            blobs
                .iter()
                .zip(&outcomes)
                .filter(|(_, outcome)| outcome.is_none())
                .map(|((site, _), _)| *site),
        );
        let mut shapes: BTreeMap<&SiteName, Vec<&Shape>> = BTreeMap::new();
        for ((site, _), outcome) in blobs.iter().zip(&outcomes) {
            if let Some(Outcome::Got(Item::Page(page))) = outcome {
                shapes.entry(site).or_default().extend(&page.shapes);
            }
        }
        supplies.extend(
            shapes
                .into_iter()
                .filter_map(|(site, shapes)| Some((site.clone(), needs.supply(site, shapes)?))),
        );
        supplies.sort_by(|a, b| a.0.cmp(&b.0));
        supplies
    }

    pub(crate) fn own_supply(&self, needs: &Needs) -> Option<Supply> {
        let shapes = self.content.borrow().as_ref()?.shapes.clone();
        needs.supply(&self.me, shapes.iter())
    }

    /// Half the quickest of a few round trips, the first of which may have had to connect.
    pub(crate) async fn measure(self: &Arc<Self>, sites: &[SiteName]) -> Vec<(SiteName, Duration)> {
        let probes = sites.iter().take(MAX_PROBES).map(async |site| {
            if let Some((latency, _)) = lock(&self.latencies)
                .0
                .get(site)
                .filter(|(_, when)| when.elapsed() < LATENCY_MEMORY)
            {
                return Some((site.clone(), *latency));
            }
            let (mut quickest, deadline) = (Duration::MAX, Instant::now() + PATIENCE * 3 / 4);
            for _ in 0..4 {
                let began = Instant::now();
                if self
                    .call(site, Request::Ping, deadline.saturating_duration_since(began))
                    .await
                    .is_err()
                {
                    break;
                }
                quickest = quickest.min(began.elapsed() / 2);
            }
            (quickest < Duration::MAX).then(|| {
                lock(&self.latencies).0.insert(site.clone(), (quickest, Instant::now()));
                (site.clone(), quickest)
            })
        });
        join_all(probes).await.into_iter().flatten().collect()
    }
}

//! Which sites could run a job, and keeping that current for the jobs that wait.

use crate::usable::Usable;
use crate::{Peer, Result, lock};
use gridlore_discovery::{Coverage, Stamp, Trace, View};
use gridlore_model::{SiteName, job::Ask, policy::JobPolicy};
use gridlore_scheduler::{Candidates, Event, Job, Spec};
use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    sync::{Arc, Mutex},
    time::Duration,
};
use tokio::time::{self, Instant};

/// How often the directory is checked for changes while jobs wait.
const CHECK: Duration = Duration::from_secs(1);
/// A job that was submitted just as the directory changed is put right after this long.
const REFRESH: Duration = Duration::from_secs(60);
/// The scheduler is given this many jobs' candidates at a time, so that it stays responsive.
const JOBS_AT_A_TIME: usize = 2048;
const RECENT_KINDS: usize = 16;

/// What discovery says of a job.
#[derive(Clone, Default)]
pub struct Prospects {
    pub least_rate: gridlore_model::money::Rate,
    pub candidates: Candidates,
    pub coverage: Coverage,
    /// The first demand for which no machine could be used, and the sites that only seem to have one.
    pub unmet: Option<(usize, BTreeMap<SiteName, String>, BTreeSet<SiteName>)>,
    pub limited: BTreeMap<SiteName, JobPolicy>,
    /// Why a request for groups cannot be met by the machines that can be used.
    pub obstacle: Option<gridlore_discovery::groups::Obstacle>,
}

/// All of a job that its prospects depend on, unless it asks for groups.
type Kind = (Arc<Ask>, bool, bool, Option<String>);
type Stamps = Vec<(SiteName, Stamp)>;

fn stamps(view: &View) -> Stamps {
    view.sites().map(|record| (record.site.clone(), record.stamp)).collect()
}

/// The prospects of the last kinds of job, and the records that they follow from. Jobs come in
/// series, and a search may go through every machine of the federation.
#[derive(Default)]
pub struct Recent(Mutex<VecDeque<(Kind, Stamps, Prospects)>>);

impl Peer {
    pub(crate) async fn prospects(&self, spec: &Spec) -> Result<Prospects> {
        let Spec { ask, span, launch, .. } = spec;
        let kind =
            (ask.clone(), span.is_some(), launch.image.is_some(), launch.command.first().cloned());
        let known = lock(&self.recent.0).iter().find(|known| known.0 == kind).cloned();
        if let Some((_, then, prospects)) = known.filter(|_| spec.bounds.is_none()) {
            let view = self.discovery.view(&mut Trace::default()).await;
            if stamps(&view) == then {
                return Ok(Prospects {
                    coverage: self.qualified(Coverage::of(&view)),
                    ..prospects
                });
            }
        }
        let (prospects, view) = self.search_for(spec).await?;
        if let Some(view) =
            view.filter(|_| spec.bounds.is_none() && prospects.coverage.is_complete())
        {
            let mut recent = lock(&self.recent.0);
            recent.truncate(RECENT_KINDS - 1);
            recent.push_front((kind, stamps(&view), prospects.clone()));
        }
        Ok(prospects)
    }

    /// Also gives the view in which the first demand was looked for.
    async fn search_for(&self, spec: &Spec) -> Result<(Prospects, Option<Arc<View>>)> {
        let (demands, mut prospects, mut found) =
            (&spec.ask.demands, Prospects::default(), Vec::new());
        for demand in demands {
            let answer = self.discovery.find(&demand.filter, &mut Trace::default()).await;
            prospects.coverage.gaps.extend(self.qualified(answer.coverage.clone()).gaps);
            prospects.coverage.absent.clone_from(&answer.coverage.absent);
            found.push(answer);
        }
        let usable = found.iter().zip(demands).map(|(found, demand)| {
            Ok(Usable::of(found, &demand.filter, &spec.ask.user)?
                .within_limits(found, spec, demand)
                .with_program(found, &spec.launch))
        });
        let mut usable: Vec<Usable> = usable.collect::<Result<_>>()?;
        if let Some(unmet) = usable.iter().position(|usable| usable.willing.is_empty()) {
            let Usable { closed, described, limited, .. } = usable.swap_remove(unmet);
            prospects.limited = limited;
            prospects.unmet = Some((unmet, closed, described));
        } else if let Some(bounds) = &spec.bounds {
            self.lay_out(&spec.ask, bounds, &usable, &mut prospects).await;
        } else {
            prospects.candidates.sites = usable[0].candidates(&found[0], &demands[0]);
        }
        let at_one = prospects
            .candidates
            .sites
            .iter()
            .filter(|site| site.units >= spec.units())
            .map(|site| site.rate)
            .min();
        let anywhere = || {
            usable
                .iter()
                .zip(&found)
                .zip(demands)
                .map(|((usable, found), demand)| usable.least_rate(found, demand, None))
                .sum()
        };
        prospects.least_rate = at_one
            .filter(|_| spec.span.is_none() && spec.bounds.is_none())
            .unwrap_or_else(anywhere);
        Ok((prospects, found.first().map(|found| found.view.clone())))
    }

    /// Says whether every answer was complete.
    async fn rediscover(self: &Arc<Self>) -> bool {
        let active = |scheduler: &gridlore_scheduler::Scheduler, _| {
            scheduler
                .home()
                .active()
                .map(|(number, spec)| {
                    (
                        number,
                        spec.clone(),
                        scheduler.home().job(number).is_some_and(Job::is_waiting),
                    )
                })
                .collect::<Vec<_>>()
        };
        let (jobs, mut is_complete) = (self.scheduling.read(active).await, true);
        let mut alike: HashMap<_, (&Spec, Vec<u64>, bool)> = HashMap::new();
        for (number, spec, is_waiting) in &jobs {
            // Layouts carry a job's whole ask, so each request for groups is looked up alone.
            let (ask, launch) = (&spec.ask, &spec.launch);
            let key = (
                &ask.user,
                &ask.demands,
                ask.limit,
                spec.span.is_some(),
                launch.image.is_some(),
                &launch.inputs,
                launch.command.first(),
                launch
                    .inputs
                    .as_ref()
                    .map(|_| (spec.wishes.budget, spec.wishes.prefer.map(|prefer| prefer as u8))),
                spec.bounds.is_some().then_some(number),
            );
            let (_, numbers, any_waits) = alike.entry(key).or_insert((spec, Vec::new(), false));
            numbers.push(*number);
            *any_waits |= is_waiting;
        }
        for (spec, numbers, any_waits) in alike.into_values() {
            let Ok(Prospects { candidates, coverage, .. }) = self.prospects(spec).await else {
                continue;
            };
            is_complete &= coverage.is_complete();
            let candidates = Arc::new(self.with_inputs(spec, candidates, any_waits));
            for some in numbers.chunks(JOBS_AT_A_TIME) {
                let events: Vec<Event> = some
                    .iter()
                    .map(|number| Event::Candidates(*number, candidates.clone()))
                    .collect();
                self.scheduling.handle_all(events).await;
            }
            tokio::task::yield_now().await;
        }
        is_complete
    }

    /// Looks the waiting jobs up again whenever a site comes, goes or changes.
    pub(crate) async fn follow_candidates(self: Arc<Self>) -> Result<()> {
        let (mut changes, mut seen, mut refresh_at) =
            (self.scheduling.changes.clone(), None, Instant::now());
        loop {
            changes.mark_unchanged();
            if self.scheduling.read(|scheduler, _| scheduler.home().active().len() == 0).await {
                let _ = changes.changed().await;
            } else {
                let view = self.discovery.view(&mut Trace::default()).await;
                let stamps = Some(stamps(&view));
                if seen != stamps || refresh_at <= Instant::now() {
                    let began = Instant::now();
                    seen = if self.rediscover().await { stamps } else { None };
                    refresh_at = Instant::now() + REFRESH;
                    // However many kinds of job wait, this takes at most a fifth of the time.
                    time::sleep(began.elapsed().min(REFRESH) * 4).await;
                }
            }
            if time::timeout(CHECK, self.files.staged.notified()).await.is_ok() {
                seen = None;
            }
        }
    }
}

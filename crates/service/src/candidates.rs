//! Which sites could run a job, and keeping that current for the jobs that wait.

use crate::{Error, Peer, Result, find::heavy};
use gridlore_discovery::{Coverage, Found, Trace};
use gridlore_formats::host;
use gridlore_model::{
    Expr, Matcher, Shape, SiteName, Truth, UserName,
    fit::{Fit, Ranker},
    job::{Ask, Demand, Launch},
    policy::{JobPolicy, Limits},
    term::gl,
};
use gridlore_scheduler::{Candidate, Candidates, Event, Job, Spec};
use smol_str::SmolStr;
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};
use tokio::time::{self, Instant};

/// How often the directory is checked for changes while jobs wait.
const CHECK: Duration = Duration::from_secs(1);
/// A job that was submitted just as the directory changed is put right after this long.
const REFRESH: Duration = Duration::from_secs(60);
/// The scheduler is given this many jobs' candidates at a time, so that it stays responsive.
const JOBS_AT_A_TIME: usize = 2048;

/// Shapes, and those of each one's machines that run jobs.
type Runners<'a> = Vec<(&'a Shape, Vec<&'a SmolStr>)>;

/// The machines that meet a filter, by whether they could run a user's job.
#[derive(Default)]
pub struct Usable<'a> {
    pub willing: BTreeMap<&'a SiteName, Runners<'a>>,
    /// The sites that do not take this user's jobs, and what an admin there could do about it.
    pub closed: BTreeMap<SiteName, String>,
    /// Those whose matching machines are only described, and run no jobs.
    pub described: BTreeSet<SiteName>,
    /// Those that would take the job but for a limit of theirs, or because they run no containers.
    pub limited: BTreeMap<SiteName, JobPolicy>,
    /// On how many machines each site lets one job have these resources.
    most: BTreeMap<&'a SiteName, u32>,
    paused: BTreeSet<&'a SiteName>,
    pub total: u64,
}

fn remedy(policy: &JobPolicy, user: &UserName) -> String {
    match policy.ban_on(user) {
        Some(ban) => format!("run `gridlore unban '{ban}'`"),
        None if policy.lists_own_users => "map the user in `[[slurm.users]]`".into(),
        None => format!("run `gridlore allow {}`", user.site),
    }
}

impl<'a> Usable<'a> {
    pub fn of(found: &'a Found, filter: &Expr, user: &UserName) -> Result<Self> {
        let (matcher, mut this) =
            (Matcher::new(filter).map_err(Error::bad_input)?, Self::default());
        heavy(found, || {
            for (site, shape) in found.candidates().filter(|(_, shape)| shape.cores != Some(0)) {
                let Some(policy) = found.view.site(site).map(|record| &record.policy) else {
                    continue;
                };
                let runs = matcher.runs(site, shape);
                for (names, _) in runs.filter(|(_, machine)| matcher.truth(*machine) == Truth::True)
                {
                    this.total += names.len() as u64;
                    let runners: Vec<_> =
                        names.iter().filter(|name| policy.runners.include(name)).collect();
                    if runners.is_empty() {
                        this.described.insert(site.clone());
                    } else if !policy.admits(site, user) {
                        this.closed.entry(site.clone()).or_insert_with(|| remedy(policy, user));
                    } else {
                        this.paused.extend(policy.pause_for(site, user).map(|_| site));
                        this.willing.entry(site).or_default().push((shape, runners));
                    }
                }
            }
        });
        Ok(this)
    }

    /// Leaves out the sites whose limits a job passes. A job that may be divided needs one machine's worth of each.
    fn within_limits(mut self, found: &Found, spec: &Spec, demand: &Demand) -> Self {
        let is_divisible = spec.span.is_some() || spec.bounds.is_some();
        let machines = if is_divisible { 1 } else { demand.machines };
        let least =
            Ask { demands: vec![Demand { machines, ..demand.clone() }], ..(*spec.ask).clone() };
        self.willing.retain(|site, shapes| {
            let Some(policy) = found.view.site(site).map(|record| &record.policy) else {
                return false;
            };
            let lent = |shape: &Shape| {
                shape.gpus().saturating_sub(if spec.ask.user.site == **site {
                    0
                } else {
                    policy.kept_gpus
                })
            };
            let most = shapes
                .iter()
                .map(|(shape, _)| lent(shape))
                .max()
                .filter(|most| *most < demand.resources.gpus);
            shapes.retain(|(shape, _)| lent(shape) >= demand.resources.gpus);
            let policy = JobPolicy {
                limits: Limits { gpus: most.or(policy.limits.gpus), ..policy.limits },
                runs_images: policy.runs_images,
                ..JobPolicy::default()
            };
            let is_within = most.is_none()
                && policy.limits.excess(&least).is_none()
                && (spec.launch.image.is_none() || policy.runs_images);
            self.most.insert(site, policy.limits.machines_with(demand.resources));
            self.limited.extend((!is_within).then(|| ((*site).clone(), policy.clone())));
            is_within
        });
        self
    }

    /// Leaves out the hosts whose probe has not found the job's program, if another site may have it.
    fn with_program(mut self, found: &Found, launch: &Launch) -> Self {
        let is_probed = |program: &&String| {
            launch.image.is_none() && host::PROGRAMS.split(' ').any(|known| known == *program)
        };
        let Some(program) = launch.command.first().filter(is_probed) else { return self };
        let may_have = |site: &SiteName, shapes: &Runners| {
            let is_host =
                found.view.site(site).is_some_and(|record| record.policy.runners.only().is_some());
            !is_host
                || shapes.iter().any(|(shape, _)| {
                    let mut listed = shape.thing.values_of(&gl::SOFTWARE).peekable();
                    listed.peek().is_none() || listed.any(|name| name.text() == Some(program))
                })
        };
        if self.willing.iter().any(|(site, shapes)| may_have(site, shapes)) {
            self.willing.retain(|site, shapes| may_have(site, shapes));
        }
        self
    }

    pub fn candidates(&self, found: &Found, demand: &Demand) -> Vec<Candidate> {
        let ranker = Ranker::new(&demand.filter);
        let best = |shapes: &[(&Shape, _)]| shapes.iter().map(|(shape, _)| ranker.fit(shape)).min();
        let fits: Vec<Option<Fit>> = self.willing.values().map(|shapes| best(shapes)).collect();
        let tiers: BTreeSet<_> = fits.iter().flatten().map(Fit::tier).collect();
        let tiers: BTreeMap<_, u32> = tiers.into_iter().zip(0..).collect();
        let candidate = |((site, shapes), fit): ((&&SiteName, &Runners), &Option<Fit>)| Candidate {
            site: (*site).clone(),
            tier: fit.map_or(0, |fit| tiers[&fit.tier()]),
            units: shapes
                .iter()
                .map(|(_, names)| names.len() as u32)
                .sum::<u32>()
                .min(*self.most.get(site).unwrap_or(&u32::MAX)),
            cores: shapes
                .iter()
                .map(|(shape, names)| u64::from(shape.cores.unwrap_or(1)) * names.len() as u64)
                .sum(),
            ask: None,
            lacks: 0,
            rate: self.least_rate(found, demand, Some(site)),
            is_paused: self.paused.contains(*site),
        };
        self.willing.iter().zip(&fits).map(candidate).collect()
    }
}

/// What discovery says of a job.
#[derive(Default)]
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

impl Peer {
    pub(crate) async fn prospects(&self, spec: &Spec) -> Result<Prospects> {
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
        Ok(prospects)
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
                let stamps = Some(
                    view.sites()
                        .map(|record| (record.site.clone(), record.stamp))
                        .collect::<Vec<_>>(),
                );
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

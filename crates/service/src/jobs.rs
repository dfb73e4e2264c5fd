//! Submitting jobs and asking after them.

use crate::{
    Error, ErrorKind, Peer, Result,
    api::{Cancel, GetJob, JobStatus, ListJobs, Submit, Submitted},
    control::Caller,
    find::heavy,
};
use gridlore_discovery::{Coverage, Trace};
use gridlore_model::{
    Expr, Matcher, PartKind, SiteName, Truth, UserName, codec,
    explain::Clause,
    fit::{Fit, Ranker},
    job::{Ask, JobId, MAX_LAUNCH_BYTES, MAX_TIME_LIMIT},
    text::{some_of, stable_hash},
    units::format_duration,
};
use gridlore_scheduler::{Event, Job, Phase, Scheduler, Time};
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, SystemTime},
};

/// How long one request waits for a job to change.
const WAIT: Duration = Duration::from_secs(5);
/// How long `cancel` waits for the job's processes to be gone.
const CANCEL_WAIT: Duration = Duration::from_secs(5);

/// The sites that describe a machine for a job.
#[derive(Default)]
struct Candidates {
    /// Best first.
    willing: Vec<SiteName>,
    /// Those that do not take this user's jobs.
    closed: BTreeSet<SiteName>,
    /// Those whose matching machines are only described, and run no jobs.
    described: BTreeSet<SiteName>,
    coverage: Coverage,
}

impl Peer {
    async fn candidates(&self, ask: &Ask) -> Result<Candidates> {
        let (matcher, ranker) =
            (Matcher::new(&ask.filter).map_err(Error::bad_input)?, Ranker::new(&ask.filter));
        let found = self.discovery.find(&ask.filter, &mut Trace::default()).await;
        let (mut candidates, mut fits) = (Candidates::default(), BTreeMap::<&SiteName, Fit>::new());
        heavy(&found, || {
            for (site, shape) in found.candidates().filter(|(_, shape)| shape.cores != Some(0)) {
                let Some(policy) = found.view.site(site).map(|record| &record.policy) else {
                    continue;
                };
                for (names, _) in matcher
                    .runs(site, shape)
                    .filter(|(_, machine)| matcher.truth(*machine) == Truth::True)
                {
                    if !names.iter().any(|name| policy.runners.include(name)) {
                        candidates.described.insert(site.clone());
                    } else if !policy.admits(site, &ask.user) {
                        candidates.closed.insert(site.clone());
                    } else {
                        let fit = ranker.fit(shape);
                        fits.entry(site).and_modify(|best| *best = fit.min(*best)).or_insert(fit);
                    }
                }
            }
        });
        // Sites that fit alike take turns, so that jobs do not all try the same one first.
        let turn = *self.scheduling.changes.borrow();
        let shuffled =
            |site: &SiteName| stable_hash(site.as_str().bytes().chain(turn.to_le_bytes()));
        let mut fits: Vec<_> = fits.into_iter().collect();
        fits.sort_by_cached_key(|(site, fit)| {
            (fit.tier(), *site != self.name(), *fit, shuffled(site))
        });
        candidates.willing = fits.into_iter().map(|(site, _)| site.clone()).collect();
        Ok(Candidates { coverage: self.qualified(found.coverage.clone()), ..candidates })
    }

    pub(crate) async fn rediscover(self: Arc<Self>, jobs: Vec<(u64, Ask)>) {
        let mut alike: std::collections::HashMap<(Expr, UserName), (Ask, Vec<u64>)> =
            Default::default();
        for (number, ask) in jobs {
            alike
                .entry((ask.filter.clone(), ask.user.clone()))
                .or_insert((ask, Vec::new()))
                .1
                .push(number);
        }
        for (ask, numbers) in alike.into_values() {
            let Ok(Candidates { willing, .. }) = self.candidates(&ask).await else { continue };
            let events =
                numbers.into_iter().map(move |number| Event::Candidates(number, willing.clone()));
            self.scheduling
                .with(|scheduler, now, step| {
                    events.for_each(|event| scheduler.handle(now, event, step))
                })
                .await;
        }
    }

    pub(crate) async fn submit(
        &self,
        caller: &Caller,
        Submit { condition, resources, limit, launch, .. }: Submit,
    ) -> Result<Submitted> {
        let has_nul = launch
            .command
            .iter()
            .chain(launch.environment.iter().flat_map(|(name, value)| [name, value]))
            .any(|text| text.contains('\0'));
        if launch.command.is_empty()
            || has_nul
            || codec::encode(0, &launch).len() > MAX_LAUNCH_BYTES
        {
            return Err(Error::bad_input(format!(
                "a job needs a command, which with its environment may hold up to {} MiB",
                MAX_LAUNCH_BYTES >> 20
            )));
        } else if limit.is_zero() || limit > MAX_TIME_LIMIT {
            return Err(Error::bad_input(format!(
                "a time limit is more than 0 and at most {}",
                format_duration(MAX_TIME_LIMIT)
            )));
        }
        let trace = &mut Trace::default();
        let mut clauses = match &condition {
            Some(condition) => self.resolve(condition, trace).await?.0,
            None => Vec::new(),
        };
        let speaks_of_gpus =
            Clause::join(&clauses).contains(&|node| matches!(node, Expr::Part(PartKind::Gpu, _)));
        clauses.extend(resources.clauses());
        let user = UserName { account: caller.account.clone(), site: self.name().clone() };
        let ask = Ask { user, filter: Clause::join(&clauses), resources, limit };
        if !ask.filter.within_limits() {
            return Err(Error::bad_input("the job's conditions are too many"));
        }
        if let (Err(cause), false) = (self.executor.confinement(), caller.is_admin) {
            return Err(Error::failed(format!(
                "this host cannot confine jobs, so only the site's own account may submit here: {cause}"
            )));
        }
        let candidates = self.candidates(&ask).await?;
        if candidates.willing.is_empty() {
            return Err(self.refusal(&ask, &clauses, candidates, trace).await);
        }
        let notes = (speaks_of_gpus && resources.gpus == 0).then(|| {
            "--where speaks of GPUs, but the job gets none unless --gpus asks for them".to_owned()
        });
        let submit = move |scheduler: &mut Scheduler, now, step: &mut _| {
            scheduler.submit(
                now,
                ask,
                condition.unwrap_or_default(),
                launch,
                candidates.willing,
                step,
            )
        };
        let id = self.scheduling.with(submit).await.ok_or(Error::failed(
            "this site has too many jobs waiting; try again when some have ended",
        ))?;
        Ok(Submitted { id, notes: Vec::from_iter(notes) })
    }

    async fn refusal(
        &self,
        ask: &Ask,
        clauses: &[Clause],
        Candidates { closed, described, coverage, .. }: Candidates,
        trace: &mut Trace,
    ) -> Error {
        let absent = if coverage.absent.is_empty() {
            String::new()
        } else {
            format!(" (absent sites: {})", some_of(&coverage.absent, 5))
        };
        if let Some(gap) = coverage.gaps.first() {
            Error::new(
                ErrorKind::Incomplete,
                format!("no machine for the job was found, but the answer is incomplete: {gap}"),
            )
        } else if !closed.is_empty() {
            let (sites, UserName { site: home, .. }) = (some_of(&closed, 5), &ask.user);
            Error::failed(format!(
                "the job is refused: it fits only at {sites}, where {} is not allowed; an admin there can run `gridlore allow {home}`{absent}",
                ask.user
            ))
        } else if !described.is_empty() {
            let sites = some_of(&described, 5);
            Error::bad_input(format!(
                "the job is refused: the machines that fit it at {sites} are only described, and a site runs jobs only on its peer's own host{absent}"
            ))
        } else {
            let cause = self
                .explain(clauses, trace)
                .await
                .map_or("no machine fits it".into(), |explanation| explanation.summary());
            Error::bad_input(format!(
                "the job is refused: {}{absent}",
                gridlore_model::text::printable(&cause)
            ))
        }
    }

    /// The number of a job that `caller` may see.
    pub(crate) async fn job_number(&self, caller: &Caller, id: &str) -> Result<u64> {
        let unknown = || {
            Error::bad_input(format!("there is no job {id:?} of yours; `gridlore jobs` lists them"))
        };
        let JobId { home, number } = JobId::parse(id, self.name()).ok_or_else(unknown)?;
        if home != *self.name() {
            return Err(Error::bad_input(format!(
                "job {id:?} was not submitted here; ask at {home}"
            )));
        }
        let caller = caller.clone();
        let is_visible = self
            .scheduling
            .with(move |scheduler, _, _| {
                scheduler.job(number).is_some_and(|job| caller.may_see(&job.ask.user))
            })
            .await;
        if is_visible { Ok(number) } else { Err(unknown()) }
    }

    /// A job's status and its attempt, as soon as `is_ready` accepts it or `within` has passed.
    pub(crate) async fn watch_job(
        &self,
        number: u64,
        within: Duration,
        is_ready: impl Fn(&JobStatus) -> bool,
    ) -> Result<(JobStatus, gridlore_model::job::Attempt)> {
        let (mut changes, deadline) =
            (self.scheduling.changes.clone(), tokio::time::Instant::now() + within);
        let mut is_due = within.is_zero();
        loop {
            changes.mark_unchanged();
            let look = move |scheduler: &mut Scheduler, now, _: &mut _| {
                scheduler.job(number).map(|job| (status(scheduler, job, now), job.attempt()))
            };
            let found = self
                .scheduling
                .with(look)
                .await
                .ok_or(Error::bad_input("the job is no longer remembered"))?;
            if is_due || is_ready(&found.0) {
                return Ok(found);
            }
            is_due =
                !matches!(tokio::time::timeout_at(deadline, changes.changed()).await, Ok(Ok(())));
        }
    }

    pub(crate) async fn get_job(
        &self,
        caller: &Caller,
        GetJob { id, wait }: GetJob,
    ) -> Result<JobStatus> {
        let number = self.job_number(caller, &id).await?;
        Ok(self.watch_job(number, WAIT, |status| !wait || status.ended.is_some()).await?.0)
    }

    pub(crate) async fn cancel(&self, caller: &Caller, Cancel(id): Cancel) -> Result<JobStatus> {
        let number = self.job_number(caller, &id).await?;
        self.scheduling.handle(Event::Cancel(number)).await;
        Ok(self.watch_job(number, CANCEL_WAIT, |status| status.ended.is_some()).await?.0)
    }

    pub(crate) async fn list_jobs(
        &self,
        caller: &Caller,
        ListJobs { mut most_ended }: ListJobs,
    ) -> Result<Vec<JobStatus>> {
        let caller = caller.clone();
        let list = move |scheduler: &mut Scheduler, now, _: &mut _| {
            let mut is_listed = |job: &&Job| {
                !matches!(job.phase, Phase::Ended { .. })
                    || most_ended.checked_sub(1).inspect(|left| most_ended = *left).is_some()
            };
            let newest_first = scheduler
                .jobs()
                .rev()
                .filter(|job| caller.may_see(&job.ask.user) && is_listed(job));
            newest_first.map(|job| status(scheduler, job, now)).collect::<Vec<_>>()
        };
        Ok(self.scheduling.with(list).await.into_iter().rev().collect())
    }
}

fn status(scheduler: &Scheduler, job: &Job, now: Time) -> JobStatus {
    let wall = SystemTime::now();
    // The scheduler's clock began as the wall clock. Only if that has been set since does it need shifting.
    let is_true = wall
        .duration_since(SystemTime::UNIX_EPOCH)
        .is_ok_and(|wall| wall.abs_diff(now) < Duration::from_secs(2));
    let origin = if is_true {
        SystemTime::UNIX_EPOCH
    } else {
        wall.checked_sub(now).unwrap_or(SystemTime::UNIX_EPOCH)
    };
    let instant = |time: Time| origin.checked_add(time).unwrap_or(wall);
    let waiting = scheduler.waiting(now, job.id.number).unwrap_or_default();
    let (site, started, ended) = match &job.phase {
        Phase::Queued => (None, None, None),
        Phase::Granted { site, started, .. } => (Some(site.clone()), started.clone(), None),
        Phase::Ended { site, started, at, ending } => {
            (site.clone(), started.clone(), Some((instant(*at), ending.clone())))
        }
    };
    JobStatus {
        id: job.id.clone(),
        user: job.ask.user.clone(),
        command: job.launch.command.clone(),
        condition: job.condition.clone(),
        resources: job.ask.resources,
        limit: job.ask.limit,
        site,
        submitted: instant(job.submitted),
        expected_start: waiting.expected_start.map(instant),
        started: started.as_ref().map(|(at, _)| instant(*at)),
        placement: started.map(|(_, placement)| placement),
        reason: ended.as_ref().map_or(waiting.reason, |(_, ending)| ending.reason()),
        ended,
    }
}

//! Asking after jobs, and cancelling them.

use crate::{
    Caller, Error, Peer, Result,
    api::{Cancel, Checkpoint, GetJob, JobStatus, Tasks},
    scheduling::Origin,
};
use gridlore_model::{
    SiteName,
    job::{Ending, JobId},
};
use gridlore_scheduler::{Event, Job, Scheduler, TicketId, Time, Try, Waiting};
use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

/// How long one request waits for a job to end.
const WAIT: Duration = Duration::from_secs(5);
/// An array's sites are those of this many of its last attempts.
const RECENT: usize = 1000;

/// A job's number, and maybe one task of it.
pub type Subject = (u64, Option<u32>);

/// The attempts that run a task, or began it.
pub fn tries_of(job: &Job, task: u32) -> impl DoubleEndedIterator<Item = &Try> {
    job.tries.iter().filter(move |tried| {
        tried.tasks.contains(&task)
            && (tried.ended_at().is_none() || tried.ending_of(task).is_some())
    })
}

fn ended(job: &Job, task: Option<u32>) -> Option<(Time, Ending)> {
    let Some(task) = task else { return job.ended() };
    match job.tasks.is_waiting(task) {
        true => job.submission.cancelled.map(|at| (at, Ending::Cancelled)),
        false => tries_of(job, task)
            .next_back()
            .and_then(|tried| tried.ended_at().or(tried.started_at()).zip(tried.ending_of(task))),
    }
}

pub fn has_ended(job: &Job, task: Option<u32>) -> bool {
    if task.is_some() { ended(job, task).is_some() } else { job.has_ended() }
}

fn tasks(job: &Job) -> Option<Tasks> {
    let (total, counts) = (job.spec().array?, &job.tasks);
    let (queued, succeeded, failed) =
        (counts.waiting, counts.succeeded, counts.failed - counts.cancelled - counts.lost);
    let running = total - queued - succeeded - counts.failed;
    let never_run = if job.submission.cancelled.is_some() { queued } else { 0 };
    Some(Tasks {
        total,
        queued: queued - never_run,
        running,
        succeeded,
        failed,
        lost: counts.lost,
        cancelled: never_run + counts.cancelled,
    })
}

/// By the indexes that its user knows.
fn failures(job: &Job) -> Vec<(u32, u32)> {
    let ranges = job.tasks.failures.iter().map(|(first, last)| (*first, *last));
    let Some(script) = job.spec().launch.script.as_ref().filter(|_| job.tasks.failed > 0) else {
        return ranges.collect();
    };
    let all: Vec<u32> = script.indexes().take(job.spec().array.unwrap_or(0) as usize).collect();
    let failed: Vec<u32> = ranges
        .flat_map(|(first, last)| first..=last)
        .map(|task| *all.get(task as usize).unwrap_or(&task))
        .collect();
    failed
        .chunk_by(|a, b| a.checked_add(1) == Some(*b))
        .map(|run| (run[0], run[run.len() - 1]))
        .collect()
}

/// Also returns the tickets that sites could say more about, and what to add to the reason after that.
fn status(
    scheduler: &Scheduler,
    job: &Job,
    task: Option<u32>,
    now: Time,
) -> (JobStatus, Vec<(SiteName, TicketId)>, Option<String>) {
    let (spec, origin, ended) = (job.spec(), Origin::at(now), ended(job, task));
    let tasks = tasks(job).filter(|_| task.is_none());
    let own = task.unwrap_or(0);
    let is_between_attempts = ended.is_none() && job.tasks.is_waiting(own);
    let last =
        (tasks.is_none() && !is_between_attempts).then(|| tries_of(job, own).next_back()).flatten();
    let ranks = last.map(|tried| tried.ranks(spec)).unwrap_or_default();
    let recent = job.tries.iter().rev().take(if tasks.is_some() { RECENT } else { 0 });
    let legs = recent
        .filter(|tried| tried.started_at().is_some())
        .chain(last)
        .flat_map(|tried| &tried.legs);
    let mut sites = Vec::new();
    for site in ranks.iter().map(|(site, _)| site).chain(legs.map(|leg| &leg.site)) {
        sites.extend((!sites.contains(site)).then(|| site.clone()));
    }
    let started = if tasks.is_some() {
        job.tries.iter().find_map(Try::started_at)
    } else {
        last.and_then(Try::started_at)
    };
    let is_behind = task.is_some() && is_between_attempts && job.tasks.next() != task;
    let waiting = if ended.is_none() && !is_behind {
        scheduler.waiting(now, job.submission.number)
    } else {
        Waiting::default()
    };
    let reason = match (&ended, tasks, &job.tasks.first_failure) {
        (Some((_, ending)), Some(Tasks { total, failed, lost, .. }), Some((first, _)))
            if *ending != Ending::Cancelled && !job.submission.is_broke =>
        {
            let how = match (failed, lost) {
                (_, 0) => "failed",
                (0, _) => "were lost",
                _ => "failed or were lost",
            };
            ending.reason().map(|reason| {
                format!(
                    "{} of {total} tasks {how}; the first was {}: {reason}",
                    failed + lost,
                    spec.launch.index_of(*first)
                )
            })
        }
        (Some((_, Ending::Cancelled)), ..) if job.submission.is_broke => {
            Some("the array's budget ran out before its turn".into())
        }
        (Some((_, ending)), None, _)
            if job.submission.is_broke
                && task.is_none()
                && !matches!(ending, Ending::Evicted(_)) =>
        {
            ending.reason().map(|reason| format!("{reason}, and its budget pays for no retry"))
        }
        (Some((_, ending)), ..) => ending.reason(),
        _ if task.is_some() && is_between_attempts => {
            waiting.reason.or(Some("it waits for its turn in the array".into()))
        }
        _ => waiting.reason,
    };
    let id = JobId { home: scheduler.home().site().clone(), number: job.submission.number };
    let status = JobStatus {
        id: task.map_or(id.to_string(), |task| format!("{id}_{}", spec.launch.index_of(task))),
        user: spec.ask.user.clone(),
        command: spec.launch.command.clone(),
        condition: spec.condition.clone(),
        machines: spec.ask.machines(),
        resources: spec
            .ask
            .demands
            .iter()
            .map(|demand| demand.resources)
            .max_by_key(|each| each.gpus)
            .unwrap_or_default(),
        limit: spec.ask.limit,
        retries: [
            task.map_or(job.tasks.retries_used, |task| job.tasks.retries_of(task)),
            spec.retries,
        ],
        tasks,
        failures: if tasks.is_some() { failures(job) } else { Vec::new() },
        batch: last.map_or(1, |tried| tried.endings().len().max(1) as u32),
        sites,
        ranks,
        submitted: origin.instant(job.submission.at),
        expected_start: waiting.expected_start.map(|at| origin.instant(at)),
        started: started.map(|at| origin.instant(at)),
        ended: ended.map(|(at, ending)| (origin.instant(at), ending)),
        reason,
        cost: job
            .tries
            .iter()
            .filter(|tried| task.is_none_or(|task| tried.tasks.contains(&task)))
            .map(|tried| tried.cost(spec, now))
            .sum(),
        rate: last.map(|tried| tried.legs.iter().map(|leg| leg.rate).sum()),
        budget: spec.wishes.budget,
        deadline: spec.wishes.deadline.map(|deadline| origin.instant(job.submission.at + deadline)),
        preemptions: job.tasks.preemptions,
        checkpoint: spec.launch.checkpoint.clone().map(|folder| Checkpoint {
            folder,
            saved: None,
            trouble: None,
        }),
        usage: Vec::new(),
    };
    (status, waiting.tickets, waiting.aside)
}

fn with_aside(mut status: JobStatus, aside: Option<String>) -> JobStatus {
    status.reason =
        status.reason.into_iter().chain(aside).reduce(|reason, aside| format!("{reason}; {aside}"));
    status
}

impl Peer {
    /// A job, or a task of an array, that `caller` may see.
    pub(crate) async fn job_number(&self, caller: &Caller, id: &str) -> Result<Subject> {
        let unknown = || {
            Error::bad_input(format!("there is no job {id:?} of yours; `gridlore jobs` lists them"))
        };
        let of_array = id
            .trim()
            .rsplit_once('_')
            .and_then(|(job, task)| Some((job, Some(task.parse().ok()?))));
        let (job, task) = of_array.unwrap_or((id, None));
        let JobId { home, number } = JobId::parse(job, self.name())
            .filter(|id| id.home == *self.name())
            .ok_or_else(unknown)?;
        let caller = caller.clone();
        let look = move |scheduler: &Scheduler, _| {
            let job =
                scheduler.home().job(number).filter(|job| caller.may_see(&job.spec().ask.user));
            job.map(|job| job.spec().clone())
        };
        let spec = self.scheduling.read(look).await.ok_or_else(unknown)?;
        if let (Some(script), Some(total), Some(index)) = (&spec.launch.script, spec.array, task) {
            let task = script.indexes().take(total as usize).position(|own| own == index);
            return Ok((
                number,
                Some(
                    task.ok_or(Error::bad_input(format!(
                        "job {home}-{number} has no task {index}"
                    )))? as u32,
                ),
            ));
        }
        match (spec.array, task) {
            (None, Some(_)) => {
                Err(Error::bad_input(format!("job {home}-{number} is not an array")))
            }
            (Some(total), Some(task)) if task >= total => Err(Error::bad_input(format!(
                "job {home}-{number} has the tasks 0 to {}",
                total - 1
            ))),
            _ => Ok((number, task)),
        }
    }

    /// The status as soon as the job has ended, or `within` has passed.
    async fn status(
        self: &Arc<Self>,
        (number, task): Subject,
        within: Duration,
    ) -> Result<JobStatus> {
        let look = move |scheduler: &Scheduler, now, is_due| match scheduler.home().job(number) {
            Some(job) => (is_due || has_ended(job, task))
                .then(|| Some((status(scheduler, job, task, now), job.spec().clone()))),
            None => Some(None),
        };
        let found = self.scheduling.watch(within, look).await.flatten();
        let ((mut status, tickets, aside), spec) =
            found.ok_or(Error::bad_input("the job is no longer remembered"))?;
        if let Some((starts_in, reason)) = self.forecast(tickets).await {
            status.expected_start =
                starts_in.map(|wait| SystemTime::now() + wait).or(status.expected_start);
            status.reason = Some(reason);
        }
        if status.started.is_none() && status.ended.is_none() {
            status.reason = self.files.news_of(&spec).or(status.reason);
        }
        if let Some(checkpoint) = &mut status.checkpoint {
            checkpoint.saved = self.checkpoints.summary(number, task);
        }
        if within.is_zero()
            && status.started.is_some()
            && status.ended.is_none()
            && status.tasks.is_none()
        {
            self.add_usage((number, task), &mut status).await;
        }
        Ok(with_aside(status, aside))
    }

    pub(crate) async fn get_job(
        self: &Arc<Self>,
        caller: &Caller,
        GetJob { id, wait }: GetJob,
    ) -> Result<JobStatus> {
        self.status(self.job_number(caller, &id).await?, if wait { WAIT } else { Duration::ZERO })
            .await
    }

    pub(crate) async fn cancel(
        self: &Arc<Self>,
        caller: &Caller,
        Cancel(id): Cancel,
    ) -> Result<JobStatus> {
        let (number, None) = self.job_number(caller, &id).await? else {
            return Err(Error::bad_input(
                "an array is cancelled as a whole, by its id without a task",
            ));
        };
        self.scheduling.handle(Event::Cancel(number)).await;
        self.status((number, None), WAIT).await
    }

    pub(crate) async fn list_jobs(&self, caller: &Caller, mut most_ended: usize) -> Vec<JobStatus> {
        let (mut all, mut before) = (Vec::new(), u64::MAX);
        // A page at a time, so that a long list does not hold up the scheduler.
        while before > 0 {
            let caller = caller.clone();
            let page = move |scheduler: &Scheduler, now| {
                let (mut page, mut next) = (Vec::new(), 0);
                for job in scheduler.home().jobs_before(before).take(RECENT) {
                    next = job.submission.number;
                    if caller.may_see(&job.spec().ask.user) && (!job.has_ended() || most_ended > 0)
                    {
                        most_ended -= usize::from(job.has_ended());
                        let (status, _, aside) = status(scheduler, job, None, now);
                        page.push(with_aside(status, aside));
                    }
                }
                (page, next, most_ended)
            };
            let page = self.scheduling.read(page).await;
            (_, before, most_ended) = (all.extend(page.0), page.1, page.2);
        }
        all.reverse();
        all
    }
}

//! Runs the scheduler's state machine: its clock, its journal, and its effects.
//!
//! One thread takes all that is waiting, saves the records in one commit, and only then lets anyone
//! see or hear of the outcome.

use crate::{
    Context, Peer, Result,
    database::{Batch, Database, Table},
    routing::{self, PeerRequest},
    site::Site,
};
use gridlore_model::{SiteName, codec};
use gridlore_scheduler::{
    Event, Job, Journal, Message, Phase, Record, Reserved, Run, Scheduler, Step, Time,
};
use rustix::time::{ClockId, clock_gettime};
use std::{
    collections::BTreeMap,
    sync::{Arc, mpsc},
    time::{Duration, SystemTime},
};
use tokio::sync::{mpsc::UnboundedReceiver, oneshot, watch};

const JOBS: Table<Job> = Table::new("jobs");
const RUNS: Table<Run> = Table::new("runs");
const RESERVED: Table<Reserved> = Table::new("reserved");
const MAX_BATCH: usize = 4096;
const MESSAGE_BYTES: usize = 1 << 20;
const MESSAGE_DEADLINE: Duration = Duration::from_secs(10);

/// Work on the scheduler, which returns what to do once its records are saved.
type Work = Box<dyn FnOnce(&mut Scheduler, Time, &mut Step) -> Box<dyn FnOnce()> + Send>;

/// Each caller waits for its work, so the queue is no longer than there are callers.
pub struct Scheduling {
    work: mpsc::Sender<Work>,
    /// Counts changes to this site's own jobs.
    pub changes: watch::Receiver<u64>,
}

/// Unlike the monotonic clock, this one counts the time that a host sleeps.
fn since_boot() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default()
}

impl Scheduling {
    /// The steps that come out are saved already. An error ends them: the journal cannot be written.
    pub fn start(site: &Site, generation: u64) -> Result<(Self, UnboundedReceiver<Result<Step>>)> {
        let journal = Database::open(&site.folder.path().join("journal.redb"))?;
        let jobs: Vec<Job> = journal.all(&JOBS)?.into_iter().map(|(_, job)| job).collect();
        let runs: Vec<Run> = journal.all(&RUNS)?.into_iter().map(|(_, run)| run).collect();
        let reserved = journal.all(&RESERVED)?.into_iter().map(|(_, ticket)| ticket).collect();
        // Time starts at the wall clock, but never before anything in the journal.
        let of_jobs = jobs.iter().map(|job| match job.phase {
            Phase::Queued => job.submitted,
            Phase::Granted { at, .. } | Phase::Ended { at, .. } => at,
        });
        let start = of_jobs
            .chain(runs.iter().map(|run| run.started))
            .fold(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), Time::max);
        let booted = since_boot();
        let now = move || start + (since_boot() - booted);

        let (name, mut scheduler) = (
            site.name().clone(),
            Scheduler::new(
                site.name().clone(),
                generation,
                start,
                Journal { jobs, runs, reserved },
            ),
        );
        let ((work, queue), (steps, saved_steps), (changed, changes)) =
            (mpsc::channel::<Work>(), tokio::sync::mpsc::unbounded_channel(), watch::channel(0));
        let run = move || {
            let mut wake = Some(start);
            loop {
                let first = match queue.recv_timeout(
                    wake.map_or(Duration::MAX, |wake| wake.saturating_sub(now()))
                        .min(Duration::from_secs(5)),
                ) {
                    Err(mpsc::RecvTimeoutError::Disconnected) => return,
                    first => first.ok(),
                };
                let (now, mut step) = (now(), Step::default());
                let after: Vec<_> = first
                    .into_iter()
                    .chain(queue.try_iter().take(MAX_BATCH))
                    .map(|work| work(&mut scheduler, now, &mut step))
                    .collect();
                // What this site says to itself is part of the same commit.
                loop {
                    wake = scheduler.advance(now, &mut step);
                    let own: Vec<_> = step.messages.extract_if(.., |(to, _)| *to == name).collect();
                    if own.is_empty() {
                        break;
                    }
                    own.into_iter().for_each(|(from, message)| {
                        scheduler.handle(now, Event::Message(from, message), &mut step)
                    });
                }
                if let Err(error) = journal.commit(&batch(&step.records)) {
                    return drop(steps.send(Err(error)));
                }
                if step.records.iter().any(|record| matches!(record, Record::Job(_))) {
                    changed.send_modify(|count| *count += 1);
                }
                let _ = steps.send(Ok(step));
                after.into_iter().for_each(|after| after());
            }
        };
        std::thread::Builder::new()
            .name("scheduler".into())
            .spawn(run)
            .doing("start the scheduler")?;
        Ok((Self { work, changes }, saved_steps))
    }

    /// Runs `work` on the scheduler, and returns once what it changed is on disk.
    pub async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Scheduler, Time, &mut Step) -> T + Send + 'static,
    ) -> T {
        let (reply, answer) = oneshot::channel();
        let _ = self.work.send(Box::new(move |scheduler, now, step| {
            let outcome = work(scheduler, now, step);
            Box::new(move || drop(reply.send(outcome)))
        }));
        match answer.await {
            Ok(outcome) => outcome,
            // The journal has failed, and the peer is stopping.
            Err(_) => std::future::pending().await,
        }
    }

    pub async fn handle(&self, event: Event) {
        self.with(|scheduler, now, step| scheduler.handle(now, event, step)).await;
    }
}

fn batch(records: &[Record]) -> Batch {
    let mut batch = Batch::default();
    for record in records {
        match record {
            Record::Job(job) => batch.set(&JOBS, format!("{:020}", job.id.number), Some(job)),
            Record::ForgetJob(number) => batch.set(&JOBS, format!("{number:020}"), None),
            Record::Run(run) => batch.set(&RUNS, &run.attempt, Some(run)),
            Record::Reserved(ticket) => batch.set(&RESERVED, &ticket.job, Some(ticket)),
            Record::ForgetReserved(job) => batch.set(&RESERVED, job, None),
            Record::ForgetRun(attempt) => batch.set(&RUNS, attempt, None),
        };
    }
    batch
}

impl Peer {
    /// Carries out the scheduler's steps until its journal fails.
    pub(crate) async fn carry_out(
        self: Arc<Self>,
        mut steps: UnboundedReceiver<Result<Step>>,
    ) -> Result<()> {
        while let Some(step) = steps.recv().await {
            let Step { messages, start, stop, discover, .. } = step?;
            start.iter().for_each(|run| self.start_run(run));
            stop.into_iter().for_each(|attempt| self.executor.stop(attempt));
            let mut by_site: BTreeMap<SiteName, Vec<(usize, Vec<Message>)>> = BTreeMap::new();
            for (site, message) in messages {
                let (batches, size) =
                    (by_site.entry(site).or_default(), codec::encode(0, &message).len());
                match batches.last_mut().filter(|(bytes, _)| *bytes < MESSAGE_BYTES) {
                    Some((bytes, batch)) => {
                        *bytes += size;
                        batch.push(message);
                    }
                    None => batches.push((size, vec![message])),
                }
            }
            // The protocol repeats whatever is lost.
            for (site, batches) in by_site {
                let network = self.network.clone();
                tokio::spawn(async move {
                    for (_, batch) in batches {
                        let _ = routing::call::<()>(
                            &network,
                            &site,
                            &PeerRequest::Scheduling(batch),
                            MESSAGE_DEADLINE,
                        )
                        .await;
                    }
                });
            }
            if !discover.is_empty() {
                tokio::spawn(self.clone().rediscover(discover));
            }
        }
        Err(crate::Error::failed("the scheduler has stopped"))
    }
}

//! Runs the scheduler's state machine: its clock, its journal, and its effects.
//!
//! One thread takes all that is waiting, saves the records in one commit, and only then lets anyone
//! see or hear of the outcome.

use crate::{
    Context, Peer, Result,
    database::{Batch, Database, Table},
    ledger,
    routing::{self, PeerRequest},
    site::Site,
};
use gridlore_model::{SiteName, codec};
use gridlore_scheduler::{Change, Event, HEARTBEAT, Message, Note, Record, Scheduler, Step, Time};
use rustix::time::{ClockId, clock_gettime};
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, mpsc},
    time::{Duration, SystemTime},
};
use tokio::sync::{mpsc::UnboundedReceiver, oneshot, watch};

const RECORDS: Table<Record> = Table::new("records");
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
    /// The scheduler's time when the host booted.
    epoch: Time,
    pub journal: Arc<Database>,
}

/// Unlike the monotonic clock, this one counts the time that a host sleeps.
fn since_boot() -> Duration {
    Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default()
}

impl Scheduling {
    /// The steps that come out are saved already. An error ends them: the journal cannot be written.
    pub fn start(
        site: &Site,
        generation: u64,
        keys: ledger::Keys,
    ) -> Result<(Self, UnboundedReceiver<Result<Step>>)> {
        let journal = Arc::new(Database::open(&site.folder.path().join("journal.redb"))?);
        let shared = journal.clone();
        let records: Vec<Record> =
            journal.all(&RECORDS)?.into_iter().map(|(_, record)| record).collect();
        // Time starts at the wall clock, but never before anything in the journal.
        let start = records.iter().map(Record::time).fold(gridlore_model::wall_clock(), Time::max);
        let epoch = start.saturating_sub(since_boot());
        let now = move || epoch + since_boot();

        let mut scheduler = Scheduler::new(
            site.name().clone(),
            generation,
            Some(HEARTBEAT),
            start,
            records,
            Box::new(keys),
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
                wake = scheduler.advance(now, &mut step);
                let has_news = step.changes.iter().any(Change::is_of_own_job);
                let mut batch = batch(std::mem::take(&mut step.changes));
                ledger::file(std::mem::take(&mut step.receipts), &mut batch);
                if let Err(error) = journal.commit(&batch) {
                    return drop(steps.send(Err(error)));
                }
                if !(step.messages.is_empty()
                    && step.start.is_empty()
                    && step.stop.is_empty()
                    && step.notes.is_empty())
                {
                    let _ = steps.send(Ok(step));
                }
                if has_news {
                    changed.send_modify(|count| *count += 1);
                }
                after.into_iter().for_each(|after| after());
            }
        };
        std::thread::Builder::new()
            .name("scheduler".into())
            .spawn(run)
            .doing("start the scheduler")?;
        Ok((Self { work, changes, epoch, journal: shared }, saved_steps))
    }

    pub fn now(&self) -> Time {
        self.epoch + since_boot()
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

    pub async fn read<T: Send + 'static>(
        &self,
        look: impl FnOnce(&Scheduler, Time) -> T + Send + 'static,
    ) -> T {
        self.with(|scheduler, now, _| look(scheduler, now)).await
    }

    /// Reads until `look` gives something, or for `within`. It is told whether that time is up.
    pub async fn watch<T: Send + 'static>(
        &self,
        within: Duration,
        look: impl Fn(&Scheduler, Time, bool) -> Option<T> + Clone + Send + 'static,
    ) -> Option<T> {
        let (mut changes, deadline) = (self.changes.clone(), tokio::time::Instant::now() + within);
        let mut is_due = within.is_zero();
        loop {
            changes.mark_unchanged();
            let look = look.clone();
            let found = self.read(move |scheduler, now| look(scheduler, now, is_due)).await;
            if is_due || found.is_some() {
                return found;
            }
            is_due =
                !matches!(tokio::time::timeout_at(deadline, changes.changed()).await, Ok(Ok(())));
        }
    }

    pub async fn handle(&self, event: Event) {
        self.handle_all([event]).await;
    }

    pub async fn handle_all(&self, events: impl IntoIterator<Item = Event> + Send + 'static) {
        self.with(|scheduler, now, step| {
            events.into_iter().for_each(|event| scheduler.handle(now, event, step))
        })
        .await;
    }
}

/// Of several changes to one record, only the last is written.
fn batch(changes: Vec<Change>) -> Batch {
    let mut batch = Batch::default();
    for (key, record) in changes.into_iter().map(Change::into_entry).collect::<BTreeMap<_, _>>() {
        batch.set(&RECORDS, key, record.as_ref());
    }
    batch
}

/// Turns the scheduler's times into instants.
#[derive(Clone, Copy)]
pub struct Origin(SystemTime);

impl Origin {
    /// The scheduler's clock began as the wall clock. Only if that has been set since does it need shifting.
    pub fn at(now: Time) -> Self {
        let is_true = gridlore_model::wall_clock().abs_diff(now) < Duration::from_secs(2);
        Self(
            SystemTime::now()
                .checked_sub(now)
                .filter(|_| !is_true)
                .unwrap_or(SystemTime::UNIX_EPOCH),
        )
    }

    pub fn instant(self, time: Time) -> SystemTime {
        self.0.checked_add(time).unwrap_or(self.0)
    }
}
impl Peer {
    /// Carries out the scheduler's steps until its journal fails.
    pub(crate) async fn carry_out(
        self: Arc<Self>,
        mut steps: UnboundedReceiver<Result<Step>>,
    ) -> Result<()> {
        while let Some(step) = steps.recv().await {
            let Step { messages, start, stop, notes, .. } = step?;
            for run in &start {
                self.audit.started(run);
                self.start_run(run);
            }
            stop.iter().for_each(|run| self.stop_run(run));
            for note in notes {
                match note {
                    Note::Refused(job, user, reason) => {
                        self.audit.refused(Some(&job), &user, &reason)
                    }
                    Note::Ended(run) => self.audit.ended(&run, Origin::at(self.scheduling.now())),
                    Note::Finished(attempt) => drop(tokio::spawn(self.clone().bring_home(attempt))),
                }
            }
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
                let peer = self.clone();
                tokio::spawn(async move {
                    for (_, batch) in batches {
                        let guests: BTreeSet<_> = batch
                            .iter()
                            .filter_map(Message::user)
                            .filter(|user| user.site != *peer.name())
                            .collect();
                        let mandates = guests
                            .into_iter()
                            .filter_map(|user| peer.homes.mandate(user))
                            .collect();
                        let _ = routing::call::<()>(
                            &peer.network,
                            &site,
                            &PeerRequest::Scheduling(batch, mandates),
                            MESSAGE_DEADLINE,
                        )
                        .await;
                    }
                });
            }
        }
        Err(crate::Error::failed("the scheduler has stopped"))
    }
}

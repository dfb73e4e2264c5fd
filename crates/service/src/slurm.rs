//! Slurm as a site's executor: makes Slurm have exactly the pilots that the scheduler lists.

mod commands;
mod nodes;
mod pilot;

pub use pilot::{PILOT, serve};

use crate::{Context, Peer, Result, settings::Slurm};
use commands::{Failure, Queued};
use gridlore_executor::{
    Work,
    pilot::{Orders, Spool, State},
    remove,
};
use gridlore_model::job::{Attempt, GRACE};
use gridlore_scheduler::{Event, Forecast, PilotNews, Run, Scheduler, Serial};
use gridlore_trust::PublicKey;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard, RwLock},
    time::Duration,
};
use tokio::time::{self, Instant};

/// How often the spool is looked at, which costs slurmctld nothing.
const LOOK: Duration = Duration::from_millis(100);
/// How often slurmctld is asked for the queue while the site has jobs there, and after it has failed.
const POLL: Duration = Duration::from_secs(5);

pub struct Cluster {
    settings: Slurm,
    /// Begins the name of each of this site's Slurm jobs, and of their folders.
    prefix: String,
    nodes: RwLock<Option<Arc<nodes::Nodes>>>,
    /// Why the nodes could not be read the last time, and what the last pilot that failed said.
    troubles: Mutex<[Option<String>; 2]>,
}

/// What the peer knows of a pilot that it has handed to Slurm.
#[derive(Default)]
struct Known {
    was_announced: bool,
    /// Slurm's queue did not have it.
    is_gone: bool,
}

#[derive(Default)]
struct Driver {
    pilots: BTreeMap<Serial, Known>,
    /// Whether Slurm may have jobs that are not wanted.
    has_strays: bool,
    poll_at: Option<Instant>,
    submit_at: Option<Instant>,
}

/// The pilots that the scheduler lists, and the attempts of those that are granted.
type Wanted = BTreeMap<Serial, Option<Attempt>>;

impl Cluster {
    pub(crate) fn new(settings: Slurm, site: &PublicKey) -> Self {
        Self {
            settings,
            prefix: format!("gridlore-{}-", &site.to_string()[..8]),
            nodes: RwLock::default(),
            troubles: Mutex::new([Some("Slurm has not answered yet".into()), None]),
        }
    }

    pub(crate) fn troubles(&self) -> MutexGuard<'_, [Option<String>; 2]> {
        crate::lock(&self.troubles)
    }

    fn name(&self, (generation, number): Serial) -> String {
        format!("{}{generation}-{number}", self.prefix)
    }

    fn serial(&self, name: &str) -> Option<Serial> {
        let (generation, number) = name.strip_prefix(&self.prefix)?.split_once('-')?;
        generation.parse().ok().zip(number.parse().ok())
    }

    pub(crate) fn packages(&self) -> std::path::PathBuf {
        self.settings.spool.join(format!("{}packages", self.prefix))
    }

    pub(crate) fn spool(&self, pilot: Serial) -> Spool {
        Spool(self.settings.spool.join(self.name(pilot)))
    }

    /// The pilots that an earlier run of the peer may have left in Slurm.
    fn left(&self) -> impl Iterator<Item = Serial> {
        let folders = std::fs::read_dir(&self.settings.spool).into_iter().flatten().flatten();
        folders
            .filter(|entry| !entry.path().join("ending").exists())
            .filter_map(|entry| self.serial(entry.file_name().to_str()?))
    }

    /// A pilot whose folder goes exits by itself. One that has run an attempt has its logs there.
    fn discard(&self, pilot: Serial) {
        let spool = self.spool(pilot);
        if !spool.state().is_ok_and(|state| state.has_orders) {
            let _ = remove(&spool.0);
        }
    }
}

fn is_due(at: Option<Instant>) -> bool {
    at.is_none_or(|at| at <= Instant::now())
}

impl Peer {
    pub(crate) async fn order_pilot(self: &Arc<Self>, spool: Spool, run: &Run, work: Work) {
        // Slurm queues each task by itself, so a batch runs only its first.
        if run.tasks.as_ref().is_some_and(|tasks| tasks.len() > 1) {
            self.scheduling.handle(Event::Closed(run.attempt.clone(), Vec::new())).await;
        }
        if !spool.promise().and_then(|()| spool.state()).is_ok_and(|state| !state.has_orders) {
            return;
        }
        let work = self.with_placed_inputs(run, work, spool.0.clone()).await;
        if !spool.state().is_ok_and(|state| state.is_promised) {
            // The pilot was discarded meanwhile.
            return drop(tokio::task::block_in_place(|| remove(&spool.0)));
        }
        let orders = Orders {
            work: Work { tasks: work.tasks.map(|tasks| tasks.start..tasks.start + 1), ..work },
            nodes: run.placements.iter().map(|place| place.machine.to_string()).collect(),
            hidden: self
                .site
                .folder
                .path()
                .canonicalize()
                .into_iter()
                .chain(spool.0.parent().map(Into::into))
                .collect(),
        };
        let order = move |peer: &Self| {
            let linked = peer.executor.attempts.link(&orders.work, &spool.0);
            linked
                .and_then(|()| spool.order(&orders))
                // The pilot then exits, and the attempt is given back.
                .inspect_err(|_| _ = remove(&spool.0))
                .doing(format_args!("hand {} to its Slurm job", orders.work.attempt))
        };
        self.blocking(order).await.unwrap_or_else(|error| tracing::warn!("{error}"));
    }

    /// Compares Slurm's queue with what is wanted.
    async fn poll_queue(
        &self,
        cluster: &Cluster,
        driver: &mut Driver,
        wanted: &Wanted,
    ) -> Result<Vec<Event>, Failure> {
        let (mut listed, mut strays, mut events) = (BTreeSet::new(), Vec::new(), Vec::new());
        for Queued { id, name, is_pending, starts_in, reason } in commands::queue().await? {
            let Some(pilot) = cluster.serial(&name) else { continue };
            listed.insert(pilot);
            let is_hopeless = [
                "PartitionTimeLimit",
                "PartitionNodeLimit",
                "BadConstraints",
                "InvalidAccount",
                "InvalidQOS",
            ]
            .contains(&&*reason);
            if !wanted.contains_key(&pilot) {
                strays.push(id);
            } else if is_pending && is_hopeless {
                events.push(Event::Pilot(
                    pilot,
                    PilotNews::Refused(format!("Slurm will not start it: {reason}")),
                ));
            } else if is_pending {
                let reason = format!("it waits in Slurm as job {id} ({reason})");
                events
                    .push(Event::Pilot(pilot, PilotNews::Waiting(Forecast { starts_in, reason })));
            }
        }
        driver.pilots.iter_mut().for_each(|(pilot, known)| known.is_gone = !listed.contains(pilot));
        commands::cancel(&strays).await?;
        driver.has_strays = false;
        Ok(events)
    }

    async fn submit_pilot(
        &self,
        cluster: &Cluster,
        driver: &mut Driver,
        pilot: Serial,
    ) -> Option<Event> {
        let job =
            self.scheduling.read(move |scheduler, _| scheduler.provider().pilot_job(pilot)).await?;
        let outcome = commands::submit(cluster, pilot, &job).await;
        driver.pilots.insert(pilot, Known::default());
        match outcome {
            Ok(()) => None,
            Err(Failure::Refused(cause)) => Some(Event::Pilot(
                pilot,
                PilotNews::Refused(format!("Slurm does not take it: {cause}")),
            )),
            // Slurm may have taken it all the same, which the next look at its queue shows.
            Err(Failure::Unreachable(cause)) => {
                tracing::warn!("cannot submit to Slurm: {cause}");
                driver.submit_at = Some(Instant::now() + POLL);
                let reason = "Slurm does not answer".into();
                Some(Event::Pilot(pilot, PilotNews::Waiting(Forecast { starts_in: None, reason })))
            }
        }
    }

    /// What a pilot's folder has to tell.
    fn news_of(
        self: &Arc<Self>,
        spool: &Spool,
        pilot: Serial,
        known: &mut Known,
        attempt: Option<&Attempt>,
        nodes: usize,
    ) -> Option<Event> {
        let state = match spool.state() {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => State::default(),
            state => state.ok()?,
        };
        match (attempt, state.is_done || known.is_gone) {
            (Some(attempt), true) => {
                let endings = Vec::from_iter(spool.ending(&state));
                // A node that has only lost touch with slurmctld may still be running it.
                let _ = spool.stop(GRACE);
                let done: Vec<_> =
                    endings.iter().map(|ending| (ending.clone(), [u64::MAX; 2])).collect();
                let _ = self.executor.attempts.save_ending(attempt, &done);
                tokio::spawn(self.clone().end_run(attempt.clone(), endings));
                None
            }
            (None, true) => {
                if let Some(cluster) =
                    self.cluster.as_ref().filter(|_| state.ready.is_empty() && spool.0.exists())
                {
                    let said = std::fs::read_to_string(spool.0.join("stderr"))
                        .unwrap_or("it was cancelled, or its node cannot reach the spool".into());
                    let trouble = format!(
                        "a Slurm job of this site ended before it was ready: {}",
                        said.trim()
                    );
                    tracing::warn!("{trouble}");
                    cluster.troubles()[1] = Some(trouble);
                }
                Some(Event::Pilot(pilot, PilotNews::Gone))
            }
            (None, false)
                if state.ready.len() == nodes
                    && !std::mem::replace(&mut known.was_announced, true) =>
            {
                self.cluster.iter().for_each(|cluster| cluster.troubles()[1] = None);
                Some(Event::Pilot(
                    pilot,
                    PilotNews::Ready(state.ready.iter().map(Into::into).collect()),
                ))
            }
            _ => None,
        }
    }

    async fn drive(self: &Arc<Self>, cluster: &Cluster, driver: &mut Driver) {
        let look = |scheduler: &Scheduler, _| {
            let provider = scheduler.provider();
            let granted =
                provider.running().filter_map(|run| Some((run.pilot?, Some(run.attempt.clone()))));
            let widths: BTreeMap<Serial, usize> = provider.pilots().collect();
            (widths.keys().map(|pilot| (*pilot, None)).chain(granted).collect::<Wanted>(), widths)
        };
        let ((wanted, widths), mut events) = (self.scheduling.read(look).await, Vec::new());
        for (pilot, _) in driver.pilots.extract_if(.., |pilot, _| !wanted.contains_key(pilot)) {
            tokio::task::block_in_place(|| cluster.discard(pilot));
            driver.has_strays = true;
            driver.poll_at = driver.poll_at.min(Some(Instant::now() + POLL / 5));
        }
        wanted
            .iter()
            .filter(|(_, attempt)| attempt.is_some())
            .for_each(|(pilot, _)| _ = driver.pilots.entry(*pilot).or_default());
        // One at a time, so that Slurm gets at most ten a second.
        if let Some(pilot) = wanted
            .keys()
            .find(|pilot| !driver.pilots.contains_key(pilot))
            .filter(|_| is_due(driver.submit_at) && cluster.nodes().is_some())
        {
            events.extend(self.submit_pilot(cluster, driver, *pilot).await);
        } else if is_due(driver.poll_at) && (driver.has_strays || !wanted.is_empty()) {
            match self.poll_queue(cluster, driver, &wanted).await {
                Ok(news) => events.extend(news),
                Err(Failure::Refused(cause) | Failure::Unreachable(cause)) => {
                    tracing::warn!("cannot read Slurm's queue: {cause}")
                }
            }
            driver.poll_at = Some(Instant::now() + POLL);
        }
        tokio::task::block_in_place(|| {
            for (pilot, known) in &mut driver.pilots {
                let nodes = *widths.get(pilot).unwrap_or(&0);
                events.extend(self.news_of(
                    &cluster.spool(*pilot),
                    *pilot,
                    known,
                    wanted[pilot].as_ref(),
                    nodes,
                ));
            }
        });
        // A pilot that fails at once is not replaced at once.
        if events.iter().any(|event| matches!(event, Event::Pilot(_, PilotNews::Gone))) {
            driver.submit_at = Some(Instant::now() + POLL);
        }
        self.scheduling.handle_all(events).await;
    }

    pub(crate) async fn follow_slurm(self: Arc<Self>) -> Result<()> {
        let Some(cluster) = &self.cluster else { return std::future::pending().await };
        let pilots = cluster.left().map(|pilot| (pilot, Known::default())).collect();
        let mut driver = Driver { pilots, has_strays: true, ..Driver::default() };
        let drive = async {
            loop {
                self.drive(cluster, &mut driver).await;
                time::sleep(LOOK).await;
            }
        };
        tokio::select! { ended = drive => ended, ended = self.follow_nodes(cluster) => ended }
    }
}

//! The machine's owner comes first: pauses, the idle time, and what is kept from jobs.

use crate::{
    Caller, Error, Peer, Result,
    api::{self, Paused},
    database::{Batch, Table},
    json::instant,
    outside::Sampler,
    settings::Settings,
    site::Site,
};
use gridlore_formats::host;
use gridlore_model::{
    Shape,
    job::MAX_TIME_LIMIT,
    text::counted,
    units::{format_duration, format_size},
};
use gridlore_scheduler::{Run, Scheduler, Withheld};
use serde::{Deserialize, Serialize};
use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant, SystemTime},
};

const PAUSE: Table<Pause> = Table::new("pause");
const TICK: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Pause {
    until: Option<SystemTime>,
    /// How long the guests that are running have, if they must go.
    grace: Option<Duration>,
}

struct State {
    pause: Option<Pause>,
    /// When the host was last seen in use.
    used: Instant,
    withheld: Withheld,
}

pub struct Owner {
    state: Mutex<State>,
    idle: Duration,
    pub has_warned: std::sync::atomic::AtomicBool,
}

impl Owner {
    pub fn open(site: &Site, settings: &Settings) -> Result<Self> {
        let state = State {
            pause: site.database.get(&PAUSE, "")?,
            used: Instant::now(),
            withheld: Withheld::default(),
        };
        Ok(Self {
            state: Mutex::new(state),
            has_warned: false.into(),
            idle: settings.owner.idle.unwrap_or_default(),
        })
    }

    pub fn withheld(&self) -> Withheld {
        self.state().withheld
    }

    fn state(&self) -> MutexGuard<'_, State> {
        crate::lock(&self.state)
    }

    fn current(&self) -> Option<Pause> {
        self.state().pause.filter(|pause| pause.until.is_none_or(|until| SystemTime::now() < until))
    }

    /// Why no guest starts.
    pub fn pause(&self) -> Option<String> {
        let until = |until| format!(" until {}", instant(until));
        let paused = self.current().map(|pause| {
            format!("its owner has paused it{}", pause.until.map(until).unwrap_or_default())
        });
        let is_in_use = self.state().used.elapsed() < self.idle;
        paused.or(is_in_use.then(|| {
            format!("it takes guests only when it has been idle for {}", format_duration(self.idle))
        }))
    }

    pub fn grace(&self) -> Option<Duration> {
        self.current()?.grace
    }
}

impl Peer {
    pub(crate) async fn pause(
        self: &Arc<Self>,
        caller: &Caller,
        request: api::Pause,
    ) -> Result<Paused> {
        let settings = self.settings.borrow().owner.clone();
        if !caller.is_admin
            && !settings.accounts.iter().any(|account| caller.user.account == *account)
        {
            return Err(Error::failed(
                "only the account that runs this site, root, and those in `owner.accounts` may do that",
            ));
        }
        let pause = match request {
            api::Pause::End => None,
            api::Pause::Begin { lasting, is_now, grace } => Some(Pause {
                until: lasting.map(|lasting| SystemTime::now() + lasting.min(MAX_TIME_LIMIT)),
                grace: is_now.then(|| grace.unwrap_or(settings.grace()).min(MAX_TIME_LIMIT)),
            }),
        };
        let _turn = self.files.turn("pause").await;
        let site = self.name().clone();
        let count = move |scheduler: &Scheduler, _| {
            scheduler.provider().running().filter(|run| run.ask.user.site != site).count()
        };
        let guests = self.scheduling.read(count).await;
        self.owner.state().pause = pause;
        self.publish_policy().await?;
        // Those that were being stopped already may now have less time.
        let look = |scheduler: &Scheduler, _| {
            scheduler
                .provider()
                .running()
                .filter(|run| run.eviction.is_some())
                .cloned()
                .collect::<Vec<_>>()
        };
        self.scheduling
            .read(look)
            .await
            .iter()
            .filter(|_| self.owner.grace().is_some())
            .for_each(|run| self.stop_run(run));
        self.audit.act(
            caller,
            if pause.is_some() { "pause" } else { "resume" },
            self.owner.pause().as_slice(),
        );
        // Last, so that the owner gets the machine back even if the disk is full.
        self.blocking(move |peer| {
            peer.site.database.commit(Batch::default().set(&PAUSE, "", pause.as_ref()))
        })
        .await?;
        Ok(Paused {
            reason: self.owner.pause(),
            until: pause.and_then(|pause| pause.until),
            guests,
            grace: self.owner.grace(),
        })
    }

    /// As bits of each machine's description. Where the host is that machine, the setting has its driver's numbers.
    pub(crate) fn kept_gpus(&self, shapes: &[Shape]) -> u128 {
        let (kept, name) = (self.settings.borrow().owner.keep_gpus.clone(), host::name());
        let host = shapes
            .iter()
            .filter(|_| !kept.is_empty())
            .find(|shape| shape.names.iter().any(|own| *own == name));
        let places = host.map(|shape| self.host_gpus(shape)).unwrap_or_default();
        (0..128)
            .filter(|bit| kept.contains(places.get(*bit).unwrap_or(bit)))
            .fold(0, |bits, bit| bits | 1 << bit)
    }

    pub(crate) fn describe_outside_use(&self) -> Vec<String> {
        let Withheld { cores, memory, gpus, .. } = self.owner.withheld();
        let all = [
            (gpus > 0).then(|| counted(gpus.count_ones(), "GPU")),
            (cores > 0).then(|| counted(cores, "core")),
            (memory > 0).then(|| format_size(memory)),
        ];
        all.into_iter().flatten().collect()
    }

    async fn withhold(&self, change: impl FnOnce(Withheld) -> Withheld) {
        let knowledge = self.knowledge.lock().await;
        let old = self.owner.withheld();
        let new = change(old);
        if new != old {
            self.owner.state().withheld = new;
            self.update_inventory(&knowledge.content).await;
        }
    }

    /// Asks the driver at the last moment, since another process may have come since it was last asked.
    pub(crate) async fn are_gpus_taken(self: &Arc<Self>, run: &Run) -> bool {
        let Some((placement, shape)) =
            run.placements.first().and_then(|place| Some((place, self.shape_of(&place.machine)?)))
        else {
            return false;
        };
        let taken = self.busy_gpus(&shape).await & placement.gpus;
        self.withhold(|old| Withheld { gpus: old.gpus | taken, ..old }).await;
        taken != 0
    }

    pub(crate) async fn follow_owner(self: Arc<Self>) -> Result<()> {
        let watch = async {
            let mut sampler = Sampler::default();
            loop {
                let host = self.outline.borrow().inventory.policy.runners.only().cloned();
                if let Some(shape) = host.and_then(|host| self.shape_of(&host)) {
                    let sample = self.sample(&mut sampler, &shape).await;
                    if let Some(used) = sample.used {
                        let mut state = self.owner.state();
                        state.used = state.used.max(used);
                    }
                    let (seen, unseen) = (sample.withheld, sample.unseen_gpus);
                    self.withhold(|old| Withheld {
                        gpus: (seen.gpus & !unseen) | (old.gpus & unseen),
                        ..seen
                    })
                    .await;
                }
                tokio::time::sleep(TICK * 4).await;
            }
        };
        let publish = async {
            loop {
                if self.outline.borrow().inventory.policy.pause != self.owner.pause() {
                    self.publish_policy().await.unwrap_or_else(|error| tracing::warn!("{error}"));
                }
                tokio::time::sleep(TICK).await;
            }
        };
        tokio::select! { ended = watch => ended, ended = publish => ended }
    }
}

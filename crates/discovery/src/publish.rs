//! This peer as an owner: signing its record, and keeping it and its blobs at their holders.
//!
//! Content is sent once. After that each holder gets one small message now and then, and when holders
//! join, restart or fail, the owner moves the copies.

use crate::Prepared;
use crate::{
    Discovery, Ring, Routing, lock,
    record::{Hash, SiteRecord, Stamp},
    ring::Shard,
    serve::BLOB_LEASES,
    store,
    wire::{BATCH_BYTES, Bytes, Record, Reply, Request},
};
use gridlore_model::{SiteName, Term};
use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};
use tokio::{
    task::JoinSet,
    time::{self, Instant},
};

/// How long a holder has to answer before the next closest peer stands in for it.
const DEADLINE: Duration = Duration::from_secs(5);
const FIRST_RETRY: Duration = Duration::from_millis(250);
/// Members that join within this time cause one move of the copies.
const RING_PAUSE: Duration = Duration::from_millis(60);

/// How far publishing has come.
#[derive(Clone, Default)]
pub struct Progress {
    content: Option<Arc<Prepared>>,
    ring: Arc<Ring>,
    /// Holders of the directory, and then holders of any kind, that are yet to answer.
    pub pending_leases: usize,
    pub pending: usize,
    /// The holders of the directory that have the current record.
    pub leased: usize,
    /// Each holder that refuses, and why.
    pub refusals: Vec<(SiteName, String)>,
}

/// What one holder is to be given.
#[derive(Clone, Debug, PartialEq)]
enum Task {
    Lease(Stamp),
    Blobs { blobs: Vec<Hash>, lasting: Vec<Hash> },
}

const NOTHING: Task = Task::Blobs { blobs: Vec::new(), lasting: Vec::new() };

/// A holder, and whether it is meant as one of the directory.
type Post = (SiteName, bool);

struct Holder {
    wanted: Task,
    /// What it was last known to have, and in which of its generations.
    has: Option<(Task, u64)>,
    busy: bool,
    due: Instant,
    /// Its reason, if it gave one, and how many tries in a row have failed.
    failure: Option<(Option<String>, u32)>,
    /// Its generation now, and at the last try.
    generation: u64,
    tried: u64,
    /// Whether it has what is wanted.
    is_done: bool,
}

struct Publisher {
    content: Arc<Prepared>,
    record: Record,
    ring: Arc<Ring>,
    /// How deep in its prefix tree each class's pages go.
    depths: BTreeMap<Term, u8>,
    holders: BTreeMap<Post, Holder>,
}

impl<R: Routing> Discovery<R> {
    /// Replaces what this site publishes. Its own queries see the change at once.
    pub async fn publish(&self, content: Prepared) {
        let content = Arc::new(content);
        self.content.send_replace(Some(content.clone()));
        let _ = self
            .progress
            .subscribe()
            .wait_for(|progress| progress.content.is_some() && self.is_current(progress))
            .await;
    }

    /// Takes this site's machines off offer, and leaves its ontology with its holders.
    pub async fn withdraw(&self) {
        let Some(old) = self.content.borrow().clone() else { return };
        let draft = SiteRecord {
            offering: false,
            pages: Vec::new(),
            description: Vec::new(),
            ..old.draft.clone()
        };
        self.publish(Prepared { shapes: Arc::default(), blobs: old.blobs.clone(), draft }).await;
        let _ = self.progress.subscribe().wait_for(|progress| progress.pending_leases == 0).await;
    }

    fn is_current(&self, progress: &Progress) -> bool {
        let content = self.content.borrow();
        progress.content.as_ref().map(Arc::as_ptr) == content.as_ref().map(Arc::as_ptr)
            && Arc::ptr_eq(&progress.ring, &self.routing.ring().borrow())
    }

    pub fn progress(&self) -> Progress {
        self.progress.borrow().clone()
    }

    /// Whether every holder that answers has the current content.
    pub fn is_published(&self) -> bool {
        let progress = self.progress();
        progress.content.is_some() && progress.pending == 0 && self.is_current(&progress)
    }

    pub async fn published(&self) {
        let _ = self
            .progress
            .subscribe()
            .wait_for(|progress| progress.pending == 0 && self.is_current(progress))
            .await;
    }

    pub(crate) async fn keep_published(self: Arc<Self>, generation: u64) {
        let (mut contents, mut rings) = (self.content.subscribe(), self.routing.ring().clone());
        let Some(content) =
            contents.wait_for(Option::is_some).await.ok().and_then(|content| content.clone())
        else {
            return;
        };
        let unsigned =
            Arc::new(self.key.sign(SiteRecord {
                stamp: Stamp { generation, version: 0 },
                ..content.draft.clone()
            }));
        let mut state = Publisher {
            content,
            record: unsigned,
            ring: self.ring(),
            depths: BTreeMap::new(),
            holders: BTreeMap::new(),
        };
        let (mut tasks, mut resign, mut replan) = (JoinSet::new(), true, true);
        let mut ring_due = None;
        loop {
            if std::mem::take(&mut resign) {
                self.sign(&mut state);
                replan = true;
            }
            if std::mem::take(&mut replan) {
                state.plan(self.settings.replicas);
            }
            let now = Instant::now();
            for (post, holder) in
                state.holders.iter_mut().filter(|(_, holder)| !holder.busy && holder.due <= now)
            {
                let is_renewal = holder.is_done;
                (holder.busy, holder.tried) = (true, holder.generation);
                let (this, post, task, content, record) = (
                    self.clone(),
                    post.clone(),
                    holder.wanted.clone(),
                    state.content.clone(),
                    state.record.clone(),
                );
                tasks.spawn(async move {
                    let outcome = this.deliver(&post.0, &task, is_renewal, &content, record).await;
                    (post, task, outcome)
                });
            }
            self.progress.send_replace(state.progress());

            let next = state
                .holders
                .values()
                .filter(|holder| !holder.busy)
                .map(|holder| holder.due)
                .chain(ring_due)
                .min();
            tokio::select! {
                // In a fixed order, so that a simulation repeats.
                biased;
                _ = contents.changed() => {
                    state.content = contents.borrow_and_update().clone().unwrap_or(state.content);
                    (state.ring, resign) = (self.ring(), true);
                }
                Ok(()) = rings.changed(), if ring_due.is_none() => ring_due = Some(Instant::now() + RING_PAUSE),
                Some(Ok((post, task, outcome))) = tasks.join_next() => {
                    if let (Task::Lease(stamp), Ok(crowding)) = (&task, &outcome) && *stamp == state.record.value.stamp && state.is_first_lease(&post) {
                        resign = state.adapt(crowding, self.settings.shard_bytes);
                    }
                    replan = state.settle(&post, task, outcome.map(drop), self.settings.lease);
                }
                () = time::sleep_until(next.unwrap_or(now + self.settings.lease)) => {}
            }
            if ring_due.take_if(|due| *due <= Instant::now()).is_some() {
                (state.ring, replan) = (rings.borrow_and_update().clone(), true);
            }
        }
    }

    fn sign(&self, state: &mut Publisher) {
        let Stamp { generation, version } = state.record.value.stamp;
        let mut record = SiteRecord {
            stamp: Stamp { generation, version: version + 1 },
            ..state.content.draft.clone()
        };
        let mut own_bytes: BTreeMap<Term, u64> = BTreeMap::new();
        record.pages.iter().for_each(|page| {
            *own_bytes.entry(page.class.clone()).or_default() += u64::from(page.blob.length)
        });
        state.depths = own_bytes
            .into_iter()
            .map(|(class, bytes)| {
                let least = state.depth_for(bytes, self.settings.shard_bytes);
                (class.clone(), state.depths.get(&class).map_or(least, |depth| least.max(*depth)))
            })
            .collect();
        for page in &mut record.pages {
            page.blob.key =
                Shard::holding(page.blob.key, state.depths[&page.class]).key(page.class.as_str());
        }
        state.record = Arc::new(self.key.sign(record));
        let _ = lock(&self.directory).adopt(&state.ring, state.record.clone());
        self.changes.send_modify(|count| *count += 1);
    }

    /// Brings one holder up to date. A holder of the directory tells how crowded our classes are.
    async fn deliver(
        self: &Arc<Self>,
        to: &SiteName,
        task: &Task,
        is_renewal: bool,
        content: &Prepared,
        record: Record,
    ) -> Result<Vec<u64>, Option<String>> {
        let call = async |request| match self.call(to, request, DEADLINE).await {
            Ok(Reply::Refused(cause)) => Err(Some(cause)),
            reply => reply.map_err(|_| None),
        };
        let (blobs, lasting) = match task.clone() {
            Task::Blobs { blobs, lasting } => (blobs, lasting),
            Task::Lease(stamp) => {
                for record in [None, Some(record)].into_iter().skip(usize::from(!is_renewal)) {
                    if let Reply::Leased { crowding } =
                        call(Request::Lease { stamp, lasts: self.settings.lease, record }).await?
                    {
                        return Ok(crowding);
                    }
                }
                return Err(Some(
                    "it has a newer record of this site: was the site's folder copied?".into(),
                ));
            }
        };
        let (lasts, digest) =
            (self.settings.lease * BLOB_LEASES, store::digest(blobs.iter().chain(&lasting)));
        if is_renewal && matches!(call(Request::Renew { digest, lasts }).await?, Reply::Done) {
            return Ok(Vec::new());
        }
        let Reply::Missing(missing) = call(Request::Offer { blobs, lasting, lasts }).await? else {
            return Err(None);
        };
        let missing: Vec<Bytes> = missing
            .iter()
            .take(content.blobs.len())
            .filter_map(|hash| content.blobs.get(hash).cloned().map(Bytes))
            .collect();
        let mut missing = missing.into_iter().peekable();
        while missing.peek().is_some() {
            let mut bytes = 0;
            let batch = std::iter::from_fn(|| {
                missing.next_if(|_| bytes < BATCH_BYTES / 2).inspect(|blob| bytes += blob.0.len())
            })
            .collect();
            call(Request::Put(batch)).await?;
        }
        Ok(Vec::new())
    }
}

impl Publisher {
    fn depth_for(&self, bytes: u64, shard_bytes: usize) -> u8 {
        let shards =
            bytes.div_ceil(shard_bytes.max(1) as u64).min(4 * self.ring.names().len() as u64);
        shards.next_power_of_two().ilog2() as u8
    }

    /// Only one holder's word on crowding is taken, so that two cannot pull against each other.
    fn is_first_lease(&self, post: &Post) -> bool {
        self.holders
            .iter()
            .find(|(post, holder)| post.1 && holder.failure.is_none())
            .is_some_and(|(first, _)| first == post)
    }

    /// Splits and merges classes by how much the federation has under each. Says whether any did.
    fn adapt(&mut self, crowding: &[u64], shard_bytes: usize) -> bool {
        let own = |class: &Term| {
            self.record
                .value
                .pages
                .iter()
                .filter(|page| page.class == *class)
                .map(|page| u64::from(page.blob.length))
                .sum::<u64>()
        };
        let adapted = self.depths.iter().zip(crowding).map(|((class, depth), bytes)| {
            let fitting = self.depth_for(own(class).max(*bytes), shard_bytes);
            (class.clone(), if fitting > *depth || fitting + 1 < *depth { fitting } else { *depth })
        });
        let adapted: BTreeMap<Term, u8> = adapted.collect();
        adapted.len() == self.depths.len()
            && adapted != std::mem::replace(&mut self.depths, adapted.clone())
    }

    /// Works out what each holder should have. Past a failing holder the next closest peer is added.
    fn plan(&mut self, replicas: usize) {
        let (ring, record) = (self.ring.clone(), self.record.clone());
        let record = &record.value;
        let holders_of = |key: u64, is_lease: bool| {
            let mut working = 0;
            let enough = ring.closest(key).take(3 * replicas).take_while(|peer| {
                let had_enough = working == replicas;
                working += usize::from(
                    self.holders
                        .get(&((*peer).clone(), is_lease))
                        .is_none_or(|holder| holder.failure.is_none()),
                );
                !had_enough
            });
            enough.map(|peer| (peer.clone(), is_lease)).collect::<Vec<Post>>()
        };
        let leases = holders_of(ring.shard_of(&record.site).directory_key(), true);
        let mut tasks: BTreeMap<Post, Task> =
            leases.into_iter().map(|post| (post, Task::Lease(record.stamp))).collect();
        let passing = record
            .pages
            .iter()
            .map(|page| &page.blob)
            .chain(&record.description)
            .map(|blob| (blob, false));
        let (mut by_key, mut seen) = (HashMap::new(), std::collections::HashSet::new());
        for (blob, is_lasting) in record
            .ontology
            .iter()
            .map(|blob| (blob, true))
            .chain(passing)
            .filter(|(blob, _)| seen.insert(blob.hash))
        {
            for post in by_key.entry(blob.key).or_insert_with(|| holders_of(blob.key, false)).iter()
            {
                if let Task::Blobs { blobs, lasting } = tasks.entry(post.clone()).or_insert(NOTHING)
                {
                    if is_lasting { lasting } else { blobs }.push(blob.hash);
                }
            }
        }
        // A former holder is told to let go. If it does not hear, its copies expire.
        self.holders.retain(|post, holder| {
            let may_have_blobs = !post.1
                && (holder.busy || holder.has.as_ref().is_some_and(|(has, _)| *has != NOTHING))
                && holder.failure.is_none();
            tasks.contains_key(post)
                || (may_have_blobs
                    && ring.get(&post.0).is_some()
                    && tasks.insert(post.clone(), NOTHING).is_none())
        });
        let now = Instant::now();
        for (post, wanted) in tasks {
            let generation = ring.get(&post.0).map_or(0, |peer| peer.generation);
            let holder = self.holders.entry(post).or_insert(Holder {
                wanted: NOTHING,
                has: None,
                busy: false,
                due: now,
                failure: None,
                generation,
                tried: generation,
                is_done: false,
            });
            if holder.tried != generation {
                holder.failure = None;
            }
            if holder.tried != generation || (holder.wanted != wanted && holder.failure.is_none()) {
                holder.due = now;
            }
            holder.is_done = holder
                .has
                .as_ref()
                .is_some_and(|(has, then)| *has == wanted && *then == generation);
            (holder.wanted, holder.generation) = (wanted, generation);
        }
    }

    /// Notes how a delivery went. Says whether the holders must be chosen anew.
    fn settle(
        &mut self,
        post: &Post,
        task: Task,
        outcome: Result<(), Option<String>>,
        lease: Duration,
    ) -> bool {
        let Some(holder) = self.holders.get_mut(post) else { return false };
        let renewal = if post.1 { lease / 3 } else { lease * BLOB_LEASES / 3 };
        let failures = holder.failure.take().map_or(0, |(_, failures)| failures);
        let pause = match &outcome {
            _ if holder.tried != holder.generation => Duration::ZERO,
            Ok(()) if task == holder.wanted => renewal,
            Ok(()) => Duration::ZERO,
            Err(cause) => {
                holder.failure = Some((cause.clone(), failures + 1));
                (FIRST_RETRY * (1 << failures.min(10))).min(renewal).min(lease)
            }
        };
        (holder.busy, holder.due) = (false, Instant::now() + pause);
        holder.is_done =
            outcome.is_ok() && task == holder.wanted && holder.tried == holder.generation;
        holder.has = outcome.is_ok().then_some((task, holder.tried));
        (failures == 0) == holder.failure.is_some() || holder.wanted == NOTHING
    }

    fn progress(&self) -> Progress {
        let pending = || {
            self.holders.iter().filter(|(_, holder)| {
                !holder.is_done && holder.failure.is_none() && holder.wanted != NOTHING
            })
        };
        let refusals: BTreeMap<_, _> = self
            .holders
            .iter()
            .filter_map(|(post, holder)| Some((post.0.clone(), holder.failure.clone()?.0?)))
            .collect();
        Progress {
            content: Some(self.content.clone()),
            ring: self.ring.clone(),
            pending_leases: pending().filter(|(post, _)| post.1).count(),
            pending: pending().count(),
            leased: self.holders.iter().filter(|(post, holder)| post.1 && holder.is_done).count(),
            refusals: refusals.into_iter().collect(),
        }
    }
}

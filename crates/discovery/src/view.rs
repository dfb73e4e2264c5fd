//! Reading the directory: which sites are on offer, and their records.
//!
//! A peer that is being queried watches each shard at one holder, so its copy is at most a moment
//! old and a query need not wait for anyone.

use crate::{
    Discovery, Failure, Peer, Ring, Routing, Trace, lock,
    record::SiteRecord,
    ring::Shard,
    serve::WATCH,
    wire::{Listing, Record, Reply, Request},
};
use futures::{StreamExt, stream::FuturesUnordered};
use gridlore_model::{
    SiteName,
    text::{counted, some_of},
};
use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};
use tokio::time::{self, Instant};

/// After this long without a reply, another holder is asked as well.
pub const HEDGE: Duration = Duration::from_millis(120);
/// How long a query waits for a step that nobody answers.
pub const PATIENCE: Duration = Duration::from_secs(4);
/// How long it waits for more holders, once some that are not caught up have replied.
const SECOND_OPINION: Duration = Duration::from_millis(500);
/// A copy serves for this long after its holder last confirmed it.
const FRESH: Duration = Duration::from_millis(1300);
/// Watching stops this long after the last query.
const WARM: Duration = Duration::from_secs(120);

/// The federation at one moment.
#[derive(Default)]
pub struct View {
    live: Vec<Record>,
    /// The members whose machines are not on offer.
    pub absent: Vec<SiteName>,
    /// Why some of `absent` may be running after all.
    pub doubt: Option<String>,
}

impl View {
    /// The records of the sites on offer, by name.
    pub fn sites(&self) -> impl Iterator<Item = &SiteRecord> {
        self.live.iter().map(|record| &record.value)
    }

    pub fn site(&self, name: &SiteName) -> Option<&SiteRecord> {
        self.live
            .binary_search_by(|record| record.value.site.cmp(name))
            .ok()
            .map(|index| &self.live[index].value)
    }
}

#[derive(Default)]
struct Reading {
    live: BTreeSet<SiteName>,
    /// Whether a peer that ought to hold the shard gave it.
    is_sound: bool,
    /// The holder to watch it at, and the digest of its listing.
    source: Option<(SiteName, u64)>,
}

#[derive(Default)]
pub struct Views {
    copies: HashMap<Shard, (Arc<Reading>, Instant)>,
    watched: BTreeSet<(u8, u64)>,
    last_query: Option<Instant>,
    /// The last view, with the ring, the count of changes and the time up to which it holds.
    whole: Option<(Arc<View>, Arc<Ring>, u64, Instant)>,
}

impl<R: Routing> Discovery<R> {
    pub async fn view(self: &Arc<Self>, trace: &mut Trace) -> Arc<View> {
        let (began, changes) = (Instant::now(), *self.changes.borrow());
        {
            let mut views = lock(&self.views);
            views.last_query = Some(began);
            if let Some((view, ring, seen, until)) = &views.whole
                && Arc::ptr_eq(ring, &self.routing.ring().borrow())
                && *seen == changes
                && began < *until
            {
                trace.note(None, || "the directory is here, and current".into());
                return view.clone();
            }
        }
        let shared = std::sync::Mutex::new(trace);
        let readings = futures::future::join_all(
            self.ring().shards().map(|shard| self.reading(shard, &shared)),
        )
        .await;

        let ring = self.ring();
        let mut view = View::default();
        let live: BTreeSet<&SiteName> =
            readings.iter().flat_map(|(reading, _)| &reading.live).chain([&self.me]).collect();
        let mut silent = 0;
        let unread: Vec<&SiteName>;
        {
            let (directory, health) = (lock(&self.directory), lock(&self.health));
            unread = live
                .iter()
                .copied()
                .filter(|site| **site != self.me && directory.record(site).is_none())
                .collect();
            for site in ring.names() {
                match directory.record(site) {
                    Some(record) if record.value.offering && live.contains(site) => {
                        view.live.push(record.clone())
                    }
                    _ if ring.get(site).is_some_and(|peer| peer.is_client) => {}
                    record => {
                        let has_left = record.is_some_and(|record| !record.value.offering);
                        let is_expected = ring.get(site).is_some_and(Peer::holds);
                        silent += usize::from(
                            !has_left
                                && is_expected
                                && health.failure(&ring, site) != Some(Failure::Down),
                        );
                        view.absent.push(site.clone());
                    }
                }
            }
        }
        if !view.absent.is_empty() && readings.iter().any(|(reading, _)| !reading.is_sound) {
            view.doubt = Some("none of the peers that hold the directory answered".into());
        } else if !unread.is_empty() {
            view.doubt = Some(format!("the records of {} could not be read", some_of(unread, 8)));
        } else if silent > 0 && silent >= view.live.len() {
            // From one side of a partition, the other side looks the same as hosts that lost power.
            view.doubt = Some(format!(
                "{} cannot be reached, so this peer may be the one that is cut off",
                counted(silent, "site")
            ));
        }
        let view = Arc::new(view);
        let until = readings.iter().map(|(_, until)| *until).min().unwrap_or(began);
        lock(&self.views).whole =
            Some((view.clone(), ring, changes, until)).filter(|_| view.doubt.is_none());
        view
    }

    /// The newest known record of a site, on offer or not. [`Self::view`] brings it up to date.
    pub fn record(&self, site: &SiteName) -> Option<Record> {
        lock(&self.directory).record(site).cloned()
    }

    /// A shard, and the time up to which it may be used again.
    async fn reading(
        self: &Arc<Self>,
        shard: Shard,
        trace: &std::sync::Mutex<&mut Trace>,
    ) -> (Arc<Reading>, Instant) {
        let now = Instant::now();
        let own = lock(&self.directory).listing(&self.ring(), shard, self.settings.lease);
        if own.caught_up {
            lock(trace).note(None, || "this peer holds the directory".into());
            return (
                Arc::new(Reading {
                    live: own.live.into_iter().collect(),
                    is_sound: true,
                    source: None,
                }),
                now + FRESH,
            );
        }
        if let Some((copy, until)) =
            lock(&self.views).copies.get(&shard).filter(|(_, until)| now < *until)
        {
            lock(trace).note(None, || "the directory is here, and current".into());
            return (copy.clone(), *until);
        }
        let reading = Arc::new(self.ask_holders(shard, own, trace).await);
        if self.settings.cache_bytes == 0 || reading.source.is_none() {
            return (reading, now);
        }
        let mut views = lock(&self.views);
        views.copies.insert(shard, (reading.clone(), now + FRESH));
        if views.watched.insert((shard.depth, shard.prefix)) {
            self.start_watching(shard);
        }
        (reading, now + FRESH)
    }

    async fn ask_holders(
        self: &Arc<Self>,
        shard: Shard,
        own: Listing,
        trace: &std::sync::Mutex<&mut Trace>,
    ) -> Reading {
        let (ring, replicas) = (self.ring(), self.settings.replicas);
        let mut holders: Vec<(usize, &SiteName)> =
            ring.closest(shard.directory_key()).take(3 * replicas).enumerate().collect();
        let mut reading = Reading {
            live: own.live.into_iter().collect(),
            is_sound: lock(&self.directory).holds(shard),
            source: None,
        };
        holders.retain(|(_, holder)| **holder != self.me);
        {
            // Each asker has its own favourite among the holders, which spreads the load.
            let (health, own_place) =
                (lock(&self.health), ring.get(&self.me).map_or(0, |me| me.position));
            let liking = |holder| {
                ring.get(holder).map_or(0, |peer| {
                    (peer.position ^ own_place).wrapping_mul(0x9e37_79b9_7f4a_7c15)
                })
            };
            holders.sort_by_cached_key(|(rank, holder)| {
                (rank / replicas, health.failure(&ring, holder).is_some(), liking(holder))
            });
        }
        let (mut untried, mut asking) = (holders.into_iter().peekable(), FuturesUnordered::new());
        let (mut deadline, mut width, mut waiting) =
            (Instant::now() + PATIENCE, 1, BTreeSet::new());
        let mut replies = 0;
        loop {
            // Peers past the nominal holders only stand in for them.
            for (rank, holder) in
                std::iter::from_fn(|| untried.next_if(|(rank, _)| *rank < replicas || replies == 0))
                    .take(width)
            {
                lock(trace).ask(holder, || "the directory".into());
                let (this, holder) = (self.clone(), holder.clone());
                waiting.insert(holder.clone());
                asking.push(tokio::spawn(async move {
                    (rank, this.list(&holder, shard).await, holder)
                }));
            }
            if reading.is_sound && untried.peek().is_none() {
                deadline = deadline.min(Instant::now() + SECOND_OPINION + HEDGE);
            }
            match time::timeout_at(deadline.min(Instant::now() + HEDGE), asking.next()).await {
                Ok(Some(Ok((rank, Ok(listing), holder)))) => {
                    let state = if listing.caught_up { "caught up" } else { "not caught up" };
                    lock(trace).note(Some(&holder), || {
                        format!("listed {}; it is {state}", counted(listing.live.len(), "site"))
                    });
                    waiting.remove(&holder);
                    if listing.caught_up {
                        return Reading {
                            live: listing.live.into_iter().collect(),
                            is_sound: true,
                            source: Some((holder, listing.digest)),
                        };
                    }
                    reading.live.extend(listing.live);
                    reading.is_sound |= rank < replicas;
                    (replies, width) = (replies + 1, replicas);
                    deadline = deadline.min(Instant::now() + SECOND_OPINION);
                }
                Ok(Some(Ok((_, Err(_), holder)))) => {
                    lock(trace).note(Some(&holder), || "did not answer".into());
                    waiting.remove(&holder);
                }
                Ok(Some(Err(_))) => {}
                Err(_) if Instant::now() < deadline => {
                    waiting.iter().for_each(|holder| {
                        lock(&self.health).note(&ring, holder, Some(Failure::Silent))
                    });
                    width = (width * 2).min(replicas);
                }
                Ok(None) | Err(_) => return reading,
            }
        }
    }

    /// Reads a shard from one holder, and keeps the records that are new.
    pub(crate) async fn list(
        self: &Arc<Self>,
        holder: &SiteName,
        shard: Shard,
    ) -> Result<Listing, Failure> {
        let mut asked_with = None;
        loop {
            let known: Vec<_> = {
                let (ring, directory) = (self.ring(), lock(&self.directory));
                ring.members_of(shard)
                    .iter()
                    .filter_map(|site| Some((site.clone(), directory.record(site)?.value.stamp)))
                    .collect()
            };
            // A batch that brought this peer no further would only come again.
            if asked_with.replace(known.clone()).is_some_and(|before| before == known) {
                return Err(Failure::Silent);
            }
            let Reply::Listing(mut listing) =
                self.call(holder, Request::List { shard, known }, PATIENCE).await?
            else {
                return Err(Failure::Silent);
            };
            if listing.records.iter().any(|record| self.ring().get(&record.value.site).is_none()) {
                self.routing.meet(holder).await;
            }
            let (ring, mut news) = (self.ring(), false);
            for record in
                listing.records.drain(..).filter(|record| ring.get(&record.value.site).is_some())
            {
                // A holder that passes on a forged record is not believed at all.
                news |= lock(&self.directory).adopt(&ring, record).map_err(|_| Failure::Silent)?;
            }
            if news {
                self.changes.send_modify(|count| *count += 1);
            }
            if !listing.more {
                return Ok(listing);
            }
        }
    }

    fn start_watching(self: &Arc<Self>, shard: Shard) {
        tokio::spawn(self.clone().watch(shard));
    }

    /// Keeps the copy of a shard current for as long as queries keep coming.
    async fn watch(self: Arc<Self>, shard: Shard) {
        loop {
            let source = {
                let mut views = lock(&self.views);
                let is_wanted = views.is_warm();
                let source = views
                    .copies
                    .get(&shard)
                    .and_then(|(copy, _)| copy.source.clone())
                    .filter(|_| is_wanted);
                if source.is_none() {
                    views.watched.remove(&(shard.depth, shard.prefix));
                }
                source
            };
            let Some((holder, digest)) = source else { return };
            let began = Instant::now();
            let reply = self.call(&holder, Request::Watch { shard, digest }, WATCH * 2).await;
            // A reply that waited for this peer to thaw says nothing about the present.
            if matches!(reply, Ok(Reply::Done)) && began.elapsed() < WATCH * 2 {
                let mut views = lock(&self.views);
                views.copies.entry(shard).and_modify(|(_, until)| *until = Instant::now() + FRESH);
                continue;
            }
            lock(&self.views).copies.remove(&shard);
            self.changes.send_modify(|count| *count += 1);
            // Changes come in bursts, and the next query can read for itself meanwhile.
            time::sleep(HEDGE).await;
            self.reading(shard, &std::sync::Mutex::new(&mut Trace::default())).await;
        }
    }
}

impl Views {
    pub fn is_warm(&self) -> bool {
        self.last_query.is_some_and(|last| last.elapsed() < WARM)
    }
}

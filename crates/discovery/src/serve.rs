//! This peer as a holder: answering others, and tidying up.

use crate::{
    Discovery, Lasting, Routing, lock,
    query::Page,
    record::Hash,
    ring::Shard,
    wire::{BATCH_BYTES, Bytes, Fetched, Reply, Request},
};
use gridlore_model::{Expr, Matcher, Shape, SiteName, Truth};
use std::{collections::HashSet, sync::Arc, time::Duration};
use tokio::time;

/// The longest that a site's machines stay on offer unheard, whatever lease it asks for.
pub const MAX_LEASE: Duration = Duration::from_secs(3600);
/// Blobs are of no use without a lease, so their own expiry only frees memory and can be slow.
pub const BLOB_LEASES: u32 = 10;
/// How long a holder keeps a watcher waiting before it says that nothing changed.
pub const WATCH: Duration = Duration::from_millis(900);
const TICK: Duration = Duration::from_secs(1);

impl<R: Routing> Discovery<R> {
    /// Answers a request from the member `from`.
    pub async fn serve(self: &Arc<Self>, from: &SiteName, request: Request) -> Reply {
        lock(&self.health).note(&self.ring(), from, None);
        match request {
            Request::Watch { shard, digest } => {
                let mut changes = self.changes.subscribe();
                let differs = |_: &u64| {
                    lock(&self.directory).listing(&self.ring(), shard, self.settings.lease).digest
                        != digest
                };
                match time::timeout(WATCH, changes.wait_for(differs)).await {
                    Ok(_) => Reply::Changed,
                    Err(_) => Reply::Done,
                }
            }
            Request::Measure(sites) => Reply::Latencies(self.measure(&sites).await),
            request => self.hold(from, request),
        }
    }

    /// Answers the requests that need no waiting.
    pub(crate) fn hold(&self, from: &SiteName, request: Request) -> Reply {
        let ring = self.ring();
        let longest = MAX_LEASE * BLOB_LEASES;
        match request {
            Request::Lease { record: Some(record), .. } if record.value.site != *from => {
                Reply::Refused("a site publishes only its own record".into())
            }
            Request::Lease { stamp, lasts, record } => {
                let mut directory = lock(&self.directory);
                let adopted = match record.map(|record| directory.adopt(&ring, record)) {
                    Some(Err(cause)) => return Reply::Refused(cause.into()),
                    adopted => adopted == Some(Ok(true)),
                };
                let revived = directory.lease(from, stamp, lasts.min(MAX_LEASE));
                let reply = revived.map_or(Reply::Lacking, |_| Reply::Leased {
                    crowding: directory.crowding(&ring, from),
                });
                drop(directory);
                if adopted || revived == Some(true) {
                    self.changes.send_modify(|count| *count += 1);
                }
                reply
            }
            Request::Offer { blobs, lasting, lasts } => lock(&self.store)
                .offer(from, blobs, lasting, lasts.min(longest))
                .map_or_else(Reply::Refused, Reply::Missing),
            Request::Put(blobs) => {
                let mut hashed = blobs.into_iter().map(|Bytes(blob)| (Hash::of(&blob), blob));
                hashed
                    .try_for_each(|(hash, blob)| lock(&self.store).put(from, hash, blob))
                    .map_or_else(Reply::Refused, |()| Reply::Done)
            }
            Request::Renew { digest, lasts }
                if lock(&self.store).renew(from, digest, lasts.min(longest)) =>
            {
                Reply::Done
            }
            Request::Renew { .. } => Reply::Lacking,
            Request::List { shard, known } => {
                let directory = lock(&self.directory);
                let mut listing = directory.listing(&ring, shard, self.settings.lease);
                directory.fill(&mut listing, &ring, shard, known);
                Reply::Listing(listing)
            }
            Request::Fetch { blobs, filter } => self.hand_out(&blobs, filter.as_ref()),
            Request::Supply(needs) => self.own_supply(&needs).map_or(Reply::Lacking, Reply::Supply),
            Request::Ping | Request::Watch { .. } | Request::Measure(_) => Reply::Done,
        }
    }

    pub(crate) fn blob(&self, site: &SiteName, hash: &Hash) -> Option<Arc<[u8]>> {
        let own = || {
            self.content.borrow().as_ref().filter(|_| *site == self.me)?.blobs.get(hash).cloned()
        };
        own().or_else(|| lock(&self.store).get(site, hash))
    }

    /// Answers for as many of the blobs as fit a reply.
    fn hand_out(&self, blobs: &[(SiteName, Hash)], filter: Option<&Expr>) -> Reply {
        let Ok(matcher) = filter.map(Matcher::new).transpose() else {
            return Reply::Refused("the filter is too complex".into());
        };
        let (mut fetched, mut bytes) = (Vec::new(), 0);
        for (site, hash) in blobs.iter().take(crate::store::MAX_BLOBS_PER_SITE) {
            let blob = self.blob(site, hash);
            bytes += blob.as_ref().map_or(0, |blob| blob.len());
            let cannot_match = |blob: &[u8]| {
                matcher.as_ref().is_some_and(|matcher| {
                    let is_false = |shape: &Shape| {
                        matcher
                            .runs(site, shape)
                            .all(|(_, machine)| matcher.truth(machine) == Truth::False)
                    };
                    Page::decode(blob, |_| ()).is_some_and(|page| page.shapes.iter().all(is_false))
                })
            };
            fetched.push(match blob {
                None => Fetched::NotHeld,
                Some(blob) if cannot_match(&blob) => Fetched::NoMatch,
                Some(blob) => Fetched::Bytes(Bytes(blob)),
            });
            if bytes > BATCH_BYTES {
                break;
            }
        }
        Reply::Fetched(fetched)
    }

    pub(crate) async fn keep_house(self: Arc<Self>) {
        let mut rings = self.routing.ring().clone();
        let (mut held, mut ring): (Vec<Shard>, _) = (Vec::new(), Arc::default());
        let (mut repairs, mut audits) = (tokio::task::JoinSet::new(), tokio::task::JoinSet::new());
        let mut next_repair = time::Instant::now() + self.settings.lease / 3;
        loop {
            if !Arc::ptr_eq(&ring, &rings.borrow_and_update()) {
                ring = self.ring();
                let is_held = |shard: &Shard| {
                    ring.closest(shard.directory_key())
                        .take(self.settings.replicas)
                        .any(|holder| *holder == self.me)
                };
                let before = std::mem::replace(&mut held, ring.shards().filter(is_held).collect());
                if held != before {
                    audits = held.iter().map(|shard| self.clone().audit(*shard)).collect();
                }
                let mut store = lock(&self.store);
                let gone: Vec<SiteName> =
                    store.sites().filter(|site| ring.get(site).is_none()).cloned().collect();
                gone.iter().for_each(|site| store.forget(site));
            }
            while audits.try_join_next().is_some() {}
            lock(&self.store).sweep();
            if lock(&self.directory).tick(&ring, &held) {
                self.changes.send_modify(|count| *count += 1);
            }
            if time::Instant::now() >= next_repair {
                next_repair = time::Instant::now() + self.settings.lease * 2;
                self.drop_unlisted();
                repairs.abort_all();
                while repairs.try_join_next().is_some() {}
                held.iter().for_each(|shard| drop(repairs.spawn(self.clone().repair(*shard))));
            }
            let _ = time::timeout(TICK, rings.changed()).await;
        }
    }

    fn drop_unlisted(&self) {
        if lock(&self.cache).is_empty() {
            return;
        }
        let listed: HashSet<Hash> = {
            let directory = lock(&self.directory);
            directory.records().flat_map(|record| record.blobs()).map(|blob| blob.hash).collect()
        };
        lock(&self.cache).retain(|hash| listed.contains(hash));
    }

    /// Copies what the sites that are down cannot send to a new holder themselves: their records
    /// and ontologies. No lease is copied, so none is extended.
    async fn repair(self: Arc<Self>, shard: Shard) {
        let ring = self.ring();
        let live = lock(&self.directory).listing(&ring, shard, self.settings.lease).live;
        if live.len() == ring.members_of(shard).len() {
            return;
        }
        let others = ring
            .closest(shard.directory_key())
            .filter(|holder| **holder != self.me)
            .take(self.settings.replicas);
        let turn = *self.changes.borrow() as usize;
        let other = lock(&self.health).choose(&ring, others, turn);
        if let Some(other) = other {
            let _ = self.list(other, shard).await;
        }
        for site in ring.members_of(shard).iter().filter(|site| !live.contains(site)) {
            let Some(record) = lock(&self.directory).record(site).cloned() else { continue };
            let ontology = &record.value.ontology;
            if ontology.iter().any(|blob| self.blob(site, &blob.hash).is_none())
                && let Some(chunks) = self.chunks(site, ontology, &mut Default::default()).await
            {
                let mut store = lock(&self.store);
                let lasting = ontology.iter().map(|blob| blob.hash).collect();
                let _ = store.offer(site, Vec::new(), lasting, Duration::ZERO);
                let _ = ontology
                    .iter()
                    .zip(chunks)
                    .try_for_each(|(blob, chunk)| store.put(site, blob.hash, chunk));
            }
        }
    }

    /// What has changed of the things to keep on disk. `None` is a site to forget.
    pub fn take_unsaved(&self) -> Vec<(SiteName, Option<Lasting>)> {
        let (mut directory, mut store) = (lock(&self.directory), lock(&self.store));
        let mut sites = std::mem::take(&mut directory.unsaved);
        sites.append(&mut store.unsaved);
        let lasting = |site: SiteName| {
            let lasting =
                Lasting { record: directory.record(&site).cloned(), blobs: store.lasting(&site) };
            (site, (lasting.record.is_some() || !lasting.blobs.is_empty()).then_some(lasting))
        };
        sites.into_iter().map(lasting).collect()
    }

    pub fn restore(&self, site: &SiteName, lasting: Lasting) {
        if let Some(record) = lasting.record {
            let _ = lock(&self.directory).adopt(&self.ring(), record);
        }
        lock(&self.store).restore(site, lasting.blobs);
    }
}

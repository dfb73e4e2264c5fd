//! The blobs that this peer holds for the sites that sent them.

use crate::{
    record::{Hash, MAX_BLOB_BYTES, MAX_ONTOLOGY_BYTES},
    wire::{Bytes, Record},
};
use gridlore_model::SiteName;
use serde::{Deserialize, Serialize};
use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};
use tokio::time::Instant;

pub const MAX_BLOBS_PER_SITE: usize = 32_768;
const SHARE_USED: &str = "the site has used up its share of this holder's store";
/// What a blob counts as besides its bytes, so that many small ones are bounded too.
const OVERHEAD: usize = 128;
/// How long blobs stay after an offer drops them, for readers of the record before.
const GRACE: Duration = Duration::from_secs(5);

/// What a holder keeps on disk for one site, so that its terms keep their meaning while it is down.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Lasting {
    pub(crate) record: Option<Record>,
    pub(crate) blobs: Vec<Bytes>,
}

/// Names a set of blobs.
pub fn digest<'a>(hashes: impl IntoIterator<Item = &'a Hash>) -> u64 {
    hashes.into_iter().fold(0, |digest, hash| digest.wrapping_add(hash.short()))
}

fn cost(blob: &[u8]) -> usize {
    blob.len() + OVERHEAD
}

#[derive(Default)]
struct Holding {
    offered: HashSet<Hash>,
    lasting: HashSet<Hash>,
    blobs: HashMap<Hash, Arc<[u8]>>,
    bytes: usize,
    until: Option<Instant>,
    /// When the blobs that are no longer offered go.
    tidy_at: Option<Instant>,
}

impl Holding {
    /// Returns the bytes that it freed.
    fn tidy(&mut self) -> usize {
        let dropped = self.blobs.extract_if(|hash, _| !self.offered.contains(hash));
        let freed = dropped.map(|(_, blob)| cost(&blob)).sum();
        (self.bytes, self.tidy_at) = (self.bytes - freed, None);
        freed
    }

    fn lasting_blobs(&self) -> impl Iterator<Item = &Arc<[u8]>> {
        self.lasting.iter().filter_map(|hash| self.blobs.get(hash))
    }
}

pub struct Store {
    limit: usize,
    bytes: usize,
    /// Until then a sweep would find nothing.
    sweep_at: Option<Instant>,
    sites: BTreeMap<SiteName, Holding>,
    /// Sites whose lasting blobs have changed since they were last saved.
    pub unsaved: BTreeSet<SiteName>,
}

impl Store {
    pub fn new(limit: usize) -> Self {
        Self { limit, bytes: 0, sweep_at: None, sites: BTreeMap::new(), unsaved: BTreeSet::new() }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn get(&self, site: &SiteName, hash: &Hash) -> Option<Arc<[u8]>> {
        self.sites.get(site)?.blobs.get(hash).cloned()
    }

    /// Returns the blobs that are still to be sent.
    pub fn offer(
        &mut self,
        site: &SiteName,
        blobs: Vec<Hash>,
        lasting: Vec<Hash>,
        lasts: Duration,
    ) -> Result<Vec<Hash>, String> {
        if blobs.len() + lasting.len() > MAX_BLOBS_PER_SITE {
            return Err(format!(
                "a site may have at most {MAX_BLOBS_PER_SITE} blobs at one holder"
            ));
        }
        let holding = self.sites.entry(site.clone()).or_default();
        let lasting: HashSet<Hash> = lasting.into_iter().collect();
        let held = lasting.iter().filter_map(|hash| holding.blobs.get(hash));
        if held.map(|blob| blob.len()).sum::<usize>() > MAX_ONTOLOGY_BYTES {
            return Err(SHARE_USED.into());
        }
        if lasting != holding.lasting {
            self.unsaved.insert(site.clone());
        }
        holding.offered = blobs.into_iter().chain(lasting.iter().copied()).collect();
        holding.lasting = lasting;
        holding.until = Some(Instant::now() + lasts);
        holding.tidy_at = Some(Instant::now() + GRACE);
        self.sweep_at = [self.sweep_at, holding.until, holding.tidy_at].into_iter().flatten().min();
        Ok(holding
            .offered
            .iter()
            .filter(|hash| !holding.blobs.contains_key(hash))
            .copied()
            .collect())
    }

    pub fn put(&mut self, site: &SiteName, hash: Hash, blob: Arc<[u8]>) -> Result<(), String> {
        let holding = self
            .sites
            .get_mut(site)
            .filter(|holding| holding.offered.contains(&hash))
            .ok_or("the blob was not offered")?;
        if holding.blobs.contains_key(&hash) {
            return Ok(());
        }
        if holding.bytes + cost(&blob) > self.limit / 4 {
            self.bytes -= holding.tidy();
        }
        let lasting = holding
            .lasting
            .contains(&hash)
            .then(|| holding.lasting_blobs().chain([&blob]).map(|blob| blob.len()).sum::<usize>());
        let needed = holding.bytes + cost(&blob);
        if blob.len() > MAX_BLOB_BYTES
            || needed > self.limit / 4
            || lasting > Some(MAX_ONTOLOGY_BYTES)
        {
            return Err(SHARE_USED.into());
        }
        if self.bytes() + cost(&blob) > self.limit {
            self.sweep();
        }
        // In a full store, whoever has most makes room.
        while self.bytes() + cost(&blob) > self.limit {
            let largest = self
                .sites
                .iter()
                .filter(|(_, holding)| holding.bytes > needed)
                .max_by_key(|(_, holding)| holding.bytes);
            let largest =
                largest.map(|(site, _)| site.clone()).ok_or("this holder's store is full")?;
            self.forget(&largest);
        }
        let holding = self.sites.entry(site.clone()).or_default();
        holding.bytes += cost(&blob);
        self.bytes += cost(&blob);
        holding.blobs.insert(hash, blob);
        self.unsaved.extend(lasting.map(|_| site.clone()));
        Ok(())
    }

    /// Says whether the holder still has all the blobs that `digest` names.
    pub fn renew(&mut self, site: &SiteName, named: u64, lasts: Duration) -> bool {
        let holding = self.sites.get_mut(site).filter(|holding| digest(&holding.offered) == named);
        holding.is_some_and(|holding| {
            holding.until = Some(Instant::now() + lasts);
            self.sweep_at = self.sweep_at.into_iter().chain(holding.until).min();
            holding.offered.iter().all(|hash| holding.blobs.contains_key(hash))
        })
    }

    pub fn sweep(&mut self) {
        let is_due = |time: Option<Instant>| time.is_some_and(|time| time <= Instant::now());
        if !is_due(self.sweep_at) {
            return;
        }
        self.sites.retain(|_, holding| {
            if is_due(holding.until) {
                (holding.offered, holding.until) = (holding.lasting.clone(), None);
                self.bytes -= holding.tidy();
            } else if is_due(holding.tidy_at) {
                self.bytes -= holding.tidy();
            }
            !holding.offered.is_empty() || !holding.blobs.is_empty()
        });
        let times = self.sites.values().flat_map(|holding| [holding.until, holding.tidy_at]);
        self.sweep_at = times.flatten().min();
    }
    pub fn sites(&self) -> impl Iterator<Item = &SiteName> {
        self.sites.keys()
    }

    pub fn forget(&mut self, site: &SiteName) {
        self.bytes -= self.sites.remove(site).map_or(0, |holding| holding.bytes);
        self.unsaved.insert(site.clone());
    }

    pub fn lasting(&self, site: &SiteName) -> Vec<Bytes> {
        self.sites
            .get(site)
            .into_iter()
            .flat_map(Holding::lasting_blobs)
            .cloned()
            .map(Bytes)
            .collect()
    }

    pub fn restore(&mut self, site: &SiteName, blobs: Vec<Bytes>) {
        for Bytes(blob) in blobs {
            let (holding, hash) = (self.sites.entry(site.clone()).or_default(), Hash::of(&blob));
            holding.offered.insert(hash);
            holding.lasting.insert(hash);
            holding.bytes += cost(&blob);
            self.bytes += cost(&blob);
            holding.blobs.insert(hash, blob);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    /// Offers and sends one blob that counts as `length` bytes.
    fn send(store: &mut Store, site: &str, length: usize) -> Result<(), String> {
        let (site, blob): (SiteName, Arc<[u8]>) =
            (site.parse().unwrap(), vec![1; length - OVERHEAD].into());
        store.offer(&site, vec![Hash::of(&blob)], Vec::new(), MINUTE)?;
        store.put(&site, Hash::of(&blob), blob)
    }

    #[tokio::test(start_paused = true)]
    async fn a_store_full_of_expired_records_takes_new_ones() {
        let mut store = Store::new(1000);
        ["a", "b", "c", "d"].into_iter().for_each(|site| send(&mut store, site, 250).unwrap());
        assert!(send(&mut store, "e", 250).unwrap_err().contains("full"));
        tokio::time::advance(MINUTE).await;
        assert_eq!((send(&mut store, "e", 250), store.bytes()), (Ok(()), 250));
    }

    #[tokio::test(start_paused = true)]
    async fn no_site_can_crowd_out_a_smaller_one() {
        let mut store = Store::new(1000);
        assert!(send(&mut store, "greedy", 251).unwrap_err().contains("share"));
        ["a", "b", "c", "d"].into_iter().for_each(|site| send(&mut store, site, 250).unwrap());
        let crowd = vec![Hash::of(b""); MAX_BLOBS_PER_SITE + 1];
        assert!(store.offer(&"greedy".parse().unwrap(), crowd, Vec::new(), MINUTE).is_err());
        assert_eq!((send(&mut store, "small", 130), store.bytes()), (Ok(()), 880));
    }

    #[tokio::test(start_paused = true)]
    async fn pages_cannot_be_turned_into_more_than_an_ontology_on_disk() {
        let (mut store, site): (_, SiteName) = (Store::new(1 << 30), "a".parse().unwrap());
        let blobs: Vec<Arc<[u8]>> =
            (0..20).map(|byte| vec![byte; MAX_ONTOLOGY_BYTES / 16].into()).collect();
        let hashes: Vec<Hash> = blobs.iter().map(|blob| Hash::of(blob)).collect();
        store.offer(&site, hashes.clone(), Vec::new(), MINUTE).unwrap();
        hashes.iter().zip(blobs).for_each(|(hash, blob)| store.put(&site, *hash, blob).unwrap());
        assert!(store.offer(&site, Vec::new(), hashes, MINUTE).is_err());
        assert!(store.lasting(&site).is_empty());
    }

    #[tokio::test(start_paused = true)]
    async fn an_ontology_outlives_the_lease_and_pages_do_not() {
        let (mut store, site): (_, SiteName) = (Store::new(2000), "a".parse().unwrap());
        let (page, ontology) = (Hash::of(b"page"), Hash::of(b"terms"));
        store.offer(&site, vec![page], vec![ontology], MINUTE).unwrap();
        store.put(&site, page, b"page"[..].into()).unwrap();
        store.put(&site, ontology, b"terms"[..].into()).unwrap();
        tokio::time::advance(MINUTE).await;
        store.sweep();
        assert!(store.get(&site, &page).is_none() && store.get(&site, &ontology).is_some());
    }
}

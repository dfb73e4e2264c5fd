//! The newest record of each site that this peer has seen, and the leases that it holds.
//!
//! A lease is timed here, on this peer's own clock, and only the site itself can renew it.

use crate::{
    Ring,
    record::{SiteRecord, Stamp},
    ring::Shard,
    wire::{BATCH_BYTES, Listing, Record},
};
use gridlore_model::{SiteName, Term, codec, text::stable_hash};
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};
use tokio::time::Instant;

struct Entry {
    record: Record,
    size: usize,
    until: Option<Instant>,
    /// When the site itself last spoke to this peer about it.
    heard: Option<Instant>,
}

impl Entry {
    fn is_live(&self, now: Instant) -> bool {
        self.record.value.offering && self.until.is_some_and(|until| now < until)
    }
}

#[derive(Default)]
struct Crowding(HashMap<Term, u64>);

impl Crowding {
    fn add(&mut self, record: &Record) {
        for page in &record.value.pages {
            *self.0.entry(page.class.clone()).or_default() += u64::from(page.blob.length);
        }
    }

    fn remove(&mut self, record: &Record) {
        for page in &record.value.pages {
            let left = self.0.get_mut(&page.class).map(|bytes| {
                *bytes -= u64::from(page.blob.length);
                *bytes
            });
            if left == Some(0) {
                self.0.remove(&page.class);
            }
        }
    }
}

pub struct Directory {
    entries: BTreeMap<SiteName, Entry>,
    /// Since when this peer has run without a pause.
    awake_since: Instant,
    last_seen_awake: Instant,
    /// The shards that this peer ought to hold, and since when.
    holding: HashMap<Shard, Instant>,
    /// For each shard, the sites that are overdue here and on offer at another holder.
    vouched: HashMap<Shard, Vec<SiteName>>,
    /// The bytes of pages under each class, over the sites whose leases are here.
    crowding: Crowding,
    pub unsaved: BTreeSet<SiteName>,
}

/// A peer that has not run for this long was frozen, and may have missed news.
const PAUSE: Duration = Duration::from_secs(3);

impl Directory {
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            entries: BTreeMap::new(),
            awake_since: now,
            last_seen_awake: now,
            holding: HashMap::new(),
            vouched: HashMap::new(),
            crowding: Crowding::default(),
            unsaved: BTreeSet::new(),
        }
    }

    pub fn record(&self, site: &SiteName) -> Option<&Record> {
        self.entries.get(site).map(|entry| &entry.record)
    }

    pub fn records(&self) -> impl Iterator<Item = &SiteRecord> {
        self.entries.values().map(|entry| &entry.record.value)
    }

    pub fn leased_bytes(&self) -> usize {
        self.entries.values().filter(|entry| entry.heard.is_some()).map(|entry| entry.size).sum()
    }

    pub fn holds(&self, shard: Shard) -> bool {
        self.holding.contains_key(&shard)
    }

    /// Checks a record from any source and keeps it if it is the newest. Says whether it was.
    pub fn adopt(&mut self, ring: &Ring, record: Record) -> Result<bool, &'static str> {
        let SiteRecord { site, stamp, .. } = &record.value;
        if self.record(site).is_some_and(|known| known.value.stamp >= *stamp) {
            return Ok(false);
        }
        if record.value.excess().is_some() {
            return Err("the record is too large");
        }
        let size = codec::encode(0, &record).len();
        if !ring.get(site).is_some_and(|member| record.is_by(&member.key)) {
            return Err("the record is not signed by its site");
        }
        if self.holds(ring.shard_of(site)) {
            self.unsaved.insert(site.clone());
        }
        let (until, heard) =
            self.entries.get(site).map_or((None, None), |old| (old.until, old.heard));
        if until.is_some() {
            self.crowding.remove(&self.entries[site].record);
            self.crowding.add(&record);
        }
        self.entries.insert(site.clone(), Entry { record, size, until, heard });
        Ok(true)
    }

    /// Renews a lease on the record with this stamp. Says whether that put the site back on offer.
    pub fn lease(&mut self, site: &SiteName, stamp: Stamp, lasts: Duration) -> Option<bool> {
        let entry = self.entries.get_mut(site).filter(|entry| entry.record.value.stamp == stamp)?;
        let now = Instant::now();
        let is_news =
            !entry.is_live(now) || entry.heard.is_none_or(|heard| heard < self.awake_since);
        if entry.until.is_none() {
            self.crowding.add(&entry.record);
        }
        (entry.until, entry.heard) = (Some(now + lasts), Some(now));
        Some(is_news)
    }

    /// For each class of the site's pages, in order, about how many bytes the federation has under it.
    pub fn crowding(&self, ring: &Ring, site: &SiteName) -> Vec<u64> {
        let pages = self.entries.get(site).into_iter().flat_map(|entry| &entry.record.value.pages);
        let classes: BTreeSet<&Term> = pages.map(|page| &page.class).collect();
        let depth = ring.shard_of(site).depth;
        classes.into_iter().map(|class| self.crowding.0.get(class).unwrap_or(&0) << depth).collect()
    }

    /// Called every second or so. Says whether a lease has run out or a site has left the roster.
    pub fn tick(&mut self, ring: &Ring, held: &[Shard]) -> bool {
        let now = Instant::now();
        if now - self.last_seen_awake > PAUSE {
            self.awake_since = now;
        }
        self.last_seen_awake = now;
        self.holding = held
            .iter()
            .map(|shard| (*shard, self.holding.get(shard).copied().unwrap_or(now)))
            .collect();
        self.vouched.retain(|shard, _| held.contains(shard));
        let mut changed = false;
        self.entries.retain(|site, entry| {
            let is_member = ring.get(site).is_some();
            if entry.until.take_if(|until| *until <= now || !is_member).is_some() {
                self.crowding.remove(&entry.record);
                changed = true;
            }
            self.unsaved.extend((!is_member).then(|| site.clone()));
            changed |= !is_member;
            is_member
        });
        changed
    }
    /// The sites that have missed a renewal, and have neither left nor been declared dormant.
    pub fn overdue(&self, ring: &Ring, shard: Shard, lease: Duration) -> Vec<SiteName> {
        let soon = Instant::now() + lease / 2;
        ring.awake(shard).filter(|site| self.is_missed(site, soon)).collect()
    }

    /// Whether a site that has not said that it left has no lease here at that time.
    fn is_missed(&self, site: &SiteName, at: Instant) -> bool {
        self.entries.get(site).is_none_or(|entry| entry.record.value.offering && !entry.is_live(at))
    }
    /// Says whether that is news.
    pub fn vouch(&mut self, shard: Shard, sites: Vec<SiteName>) -> bool {
        self.vouched.insert(shard, sites.clone()).unwrap_or_default() != sites
    }

    /// The shard's live sites and whether that is certain, with no records.
    pub fn listing(&self, ring: &Ring, shard: Shard, lease: Duration) -> Listing {
        let (now, members) = (Instant::now(), ring.members_of(shard));
        let entries = || members.iter().map(|site| (site, self.entries.get(site)));
        let accounted = |entry: &Entry| {
            entry.heard >= Some(self.awake_since)
                && (entry.is_live(now) || !entry.record.value.offering)
        };
        let has_waited = |since: &Instant| now - self.awake_since.max(*since) >= lease;
        let is_missed = |site| self.is_missed(site, now);
        let caught_up = now - self.last_seen_awake <= PAUSE
            && !self.vouched.get(&shard).is_some_and(|sites| sites.iter().any(is_missed))
            && self.holding.get(&shard).is_some_and(|since| {
                has_waited(since)
                    || entries().all(|(site, entry)| {
                        entry.is_some_and(accounted)
                            || ring.get(site).is_some_and(|peer| peer.dormant)
                    })
            });
        let (mut live, mut digest) = (Vec::new(), u64::from(caught_up));
        for (site, entry) in entries().filter_map(|(site, entry)| Some((site, entry?))) {
            let Stamp { generation, version } = entry.record.value.stamp;
            let state = (generation << 32 ^ version) << 1 | u64::from(entry.is_live(now));
            digest =
                digest.wrapping_add(stable_hash(site.as_str().bytes().chain(state.to_le_bytes())));
            live.extend(entry.is_live(now).then(|| site.clone()));
        }
        Listing { caught_up, digest, live, records: Vec::new(), more: false }
    }

    /// Adds to a listing the records that the asker lacks, as far as they fit.
    pub fn fill(
        &self,
        listing: &mut Listing,
        ring: &Ring,
        shard: Shard,
        known: Vec<(SiteName, Stamp)>,
    ) {
        let known: HashMap<SiteName, Stamp> = known.into_iter().collect();
        let mut bytes = 0;
        for (site, entry) in
            ring.members_of(shard).iter().filter_map(|site| self.entries.get_key_value(site))
        {
            if known.get(site).is_none_or(|stamp| *stamp < entry.record.value.stamp) {
                listing.more = bytes > BATCH_BYTES;
                if listing.more {
                    return;
                }
                bytes += entry.size;
                listing.records.push(entry.record.clone());
            }
        }
    }
}

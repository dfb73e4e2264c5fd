//! This peer as a holder of the directory: looking into the sites that it does not hear from.

use crate::{Discovery, Routing, lock, ring::Shard};
use gridlore_model::SiteName;
use std::{collections::HashMap, sync::Arc};
use tokio::time::{self, Instant};

/// A site that has been off offer for this many leases is declared dormant.
const DORMANT_LEASES: u32 = 10;

impl<R: Routing> Discovery<R> {
    /// Runs for as long as this peer holds the shard.
    pub(crate) async fn audit(self: Arc<Self>, shard: Shard) {
        let (lease, mut absent_since) = (self.settings.lease, HashMap::<SiteName, Instant>::new());
        let mut turn = 0;
        loop {
            let (ring, now) = (self.ring(), Instant::now());
            let overdue = lock(&self.directory).overdue(&ring, shard, lease);
            let holders = ring.closest(shard.directory_key()).take(self.settings.replicas);
            let others = holders.filter(|holder| **holder != self.me && !overdue.contains(holder));
            let other = lock(&self.health).choose(&ring, others, turn);
            // Only the link from a site to this peer may be broken, and then another holder knows better.
            let mut vouched = Vec::new();
            if let Some(other) = other.filter(|_| !overdue.is_empty()) {
                let Ok(listing) = self.list(other, shard).await else {
                    time::sleep(lease / 30).await;
                    continue;
                };
                vouched.extend(overdue.into_iter().filter(|site| listing.live.contains(site)));
            }
            turn += usize::from(vouched.is_empty());
            let pause = if vouched.is_empty() { lease / 6 } else { lease / 30 };
            if lock(&self.directory).vouch(shard, vouched) {
                self.changes.send_modify(|count| *count += 1);
            }

            let listing = lock(&self.directory).listing(&ring, shard, lease);
            let absent = ring.awake(shard).filter(|site| listing.live.binary_search(site).is_err());
            absent_since = absent
                .map(|site| (site.clone(), *absent_since.get(&site).unwrap_or(&now)))
                .collect();
            let has_left = |site| self.record(site).is_some_and(|record| !record.value.offering);
            let silent = absent_since.keys().filter(|site| !has_left(site)).count();
            // The smaller side of a partition must go on doubting its answers.
            if listing.caught_up && silent < listing.live.len() {
                let long_gone = absent_since
                    .iter()
                    .filter(|(_, since)| now - **since >= lease * DORMANT_LEASES);
                long_gone.for_each(|(site, _)| self.routing.declare_dormant(site));
            }
            time::sleep(pause).await;
        }
    }
}

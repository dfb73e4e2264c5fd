//! Which peers failed lately, so that queries try them last.

use crate::{Failure, Ring};
use gridlore_model::SiteName;
use std::{collections::HashMap, time::Duration};
use tokio::time::Instant;

const MEMORY: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Health {
    /// How each failed, when, and in which of its generations.
    failed: HashMap<SiteName, (Failure, Instant, u64)>,
}

impl Health {
    pub fn note(&mut self, ring: &Ring, peer: &SiteName, failure: Option<Failure>) {
        match failure.zip(ring.get(peer)) {
            Some((failure, member)) => {
                self.failed.insert(peer.clone(), (failure, Instant::now(), member.generation))
            }
            None => self.failed.remove(peer),
        };
    }

    /// One of these peers that has not failed lately. Successive turns take each in turn.
    pub fn choose<'a>(
        &self,
        ring: &Ring,
        peers: impl Iterator<Item = &'a SiteName>,
        turn: usize,
    ) -> Option<&'a SiteName> {
        let sound: Vec<_> = peers.filter(|peer| self.failure(ring, peer).is_none()).collect();
        sound.get(turn.checked_rem(sound.len())?).copied()
    }

    pub fn failure(&self, ring: &Ring, peer: &SiteName) -> Option<Failure> {
        let (failure, when, generation) = self.failed.get(peer)?;
        (when.elapsed() < MEMORY && ring.get(peer)?.generation == *generation).then_some(*failure)
    }
}

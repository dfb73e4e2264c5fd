//! The members in Kademlia's key space, and the keys that records have there.

use gridlore_model::SiteName;
use gridlore_trust::PublicKey;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::collections::HashMap;

/// The directory splits so that a shard lists no more sites than about this.
const SITES_PER_SHARD: usize = 256;

#[derive(Clone, Debug, PartialEq)]
pub struct Peer {
    pub name: SiteName,
    pub key: PublicKey,
    pub position: u64,
    /// Rises when the peer restarts, and so has lost what it held.
    pub generation: u64,
    pub dialable: bool,
    /// Whether it has been gone for so long that nobody counts on it.
    pub dormant: bool,
    /// Whether it is not even missed.
    pub is_client: bool,
}

impl Peer {
    /// Whether it is given records to hold.
    pub fn holds(&self) -> bool {
        self.dialable && !self.dormant
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Ring {
    peers: HashMap<SiteName, Peer>,
    /// Sorted.
    names: Vec<SiteName>,
    holders: Vec<(u64, SiteName)>,
    /// The members of each of the directory's shards.
    shards: Vec<Vec<SiteName>>,
}

/// The key of whatever these pieces name.
pub fn key(pieces: &[&[u8]]) -> u64 {
    let hash = pieces
        .iter()
        .fold(Sha256::new(), |hash, piece| hash.chain_update(piece).chain_update([0]))
        .finalize();
    gridlore_model::codec::leading_bits(&hash)
}

/// A node of a prefix tree of hashes: those whose first `depth` bits are `prefix`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shard {
    pub depth: u8,
    pub prefix: u64,
}

impl Shard {
    pub fn holding(hash: u64, depth: u8) -> Self {
        Self { depth, prefix: hash.checked_shr(64_u32.saturating_sub(depth.into())).unwrap_or(0) }
    }

    pub fn of_site(site: &SiteName, depth: u8) -> Self {
        Self::holding(gridlore_model::text::stable_hash(site.as_str().bytes()), depth)
    }

    /// Where this shard of `index` is kept.
    pub fn key(self, index: &str) -> u64 {
        key(&[index.as_bytes(), &[self.depth], &self.prefix.to_be_bytes()])
    }

    pub fn directory_key(self) -> u64 {
        self.key("/directory")
    }
}

impl Ring {
    pub fn new(peers: impl IntoIterator<Item = Peer>) -> Self {
        let peers: HashMap<SiteName, Peer> =
            peers.into_iter().map(|peer| (peer.name.clone(), peer)).collect();
        let nobody_holds = peers.values().all(|peer| !peer.holds());
        let holders = peers.values().filter(|peer| peer.holds() || nobody_holds);
        let mut holders: Vec<_> = holders.map(|peer| (peer.position, peer.name.clone())).collect();
        holders.sort();
        let mut names: Vec<SiteName> = peers.keys().cloned().collect();
        names.sort();
        let mut shards =
            vec![Vec::new(); names.len().div_ceil(SITES_PER_SHARD).next_power_of_two()];
        let depth = shards.len().ilog2() as u8;
        names.iter().for_each(|name| {
            shards[Shard::of_site(name, depth).prefix as usize].push(name.clone())
        });
        Self { peers, names, holders, shards }
    }

    pub fn get(&self, name: &SiteName) -> Option<&Peer> {
        self.peers.get(name)
    }

    pub fn names(&self) -> &[SiteName] {
        &self.names
    }

    fn depth(&self) -> u8 {
        self.shards.len().max(1).ilog2() as u8
    }

    pub(crate) fn shards(&self) -> impl Iterator<Item = Shard> + use<> {
        let depth = self.depth();
        (0..1 << depth).map(move |prefix| Shard { depth, prefix })
    }

    pub(crate) fn shard_of(&self, site: &SiteName) -> Shard {
        Shard::of_site(site, self.depth())
    }

    /// The members that a shard of the directory lists. The asker's ring may be split otherwise.
    pub(crate) fn members_of(&self, shard: Shard) -> std::borrow::Cow<'_, [SiteName]> {
        match self.shards.get(shard.prefix as usize).filter(|_| shard.depth == self.depth()) {
            Some(members) => members.into(),
            None => self
                .names
                .iter()
                .filter(|name| Shard::of_site(name, shard.depth) == shard)
                .cloned()
                .collect(),
        }
    }

    /// The members of a shard that are not dormant.
    pub(crate) fn awake(&self, shard: Shard) -> impl Iterator<Item = SiteName> {
        self.members_of(shard).into_owned().into_iter().filter(|site| !self.peers[site].dormant)
    }

    /// All holders, in order of their XOR distance from `key`.
    pub fn closest(&self, key: u64) -> impl Iterator<Item = &SiteName> {
        // Sorted positions are the leaves of a binary trie, which is walked nearer side first.
        let mut branches = vec![&self.holders[..]];
        std::iter::from_fn(move || {
            loop {
                let branch = branches.pop()?;
                let (first, rest) = branch.split_first()?;
                let differing = rest.last().map_or(0, |last| first.0 ^ last.0);
                if differing == 0 {
                    branches.extend((!rest.is_empty()).then_some(rest));
                    return Some(&first.1);
                }
                let bit = 1 << differing.ilog2();
                let (low, high) =
                    branch.split_at(branch.partition_point(|(position, _)| position & bit == 0));
                branches.extend(if key & bit == 0 { [high, low] } else { [low, high] });
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holders_come_in_order_of_xor_distance() {
        let mut random = fastrand::Rng::with_seed(1);
        for size in [0, 1, 2, 3, 50, 700] {
            let peer = |index: usize| Peer {
                name: format!("s{index}").parse().unwrap(),
                key: PublicKey([0; 32]),
                position: key(&[&(index / 2 * 2 + index % 3).to_be_bytes()]),
                generation: 1,
                dialable: true,
                is_client: false,
                dormant: false,
            };
            let ring = Ring::new((0..size).map(peer));
            let target = random.u64(..);
            let distances: Vec<u64> = ring
                .closest(target)
                .map(|name| ring.get(name).unwrap().position ^ target)
                .collect();
            assert!(distances.is_sorted() && distances.len() == size);
            assert_eq!(
                ring.shards().map(|shard| ring.members_of(shard).len()).sum::<usize>(),
                size
            );
        }
    }
}

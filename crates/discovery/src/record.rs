//! What a site signs: the table of contents of all that it publishes.

use gridlore_model::{
    SiteName, Term, codec,
    hostlist::MAX_HOSTS,
    policy::JobPolicy,
    summary::Summary,
    topology::{MAX_LINKS, Topology},
};
use gridlore_trust::Signable;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub const MAX_RECORD_BYTES: usize = 2 << 20;
pub const MAX_BLOB_BYTES: usize = 2 << 20;
pub const MAX_ONTOLOGY_BYTES: usize = 4 << 20;
/// The most that all of a site's blobs may hold, and so the most that it can make a reader fetch.
pub const MAX_SITE_BYTES: u64 = 128 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Hash(pub [u8; 32]);

impl Hash {
    pub fn of(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    pub(crate) fn short(&self) -> u64 {
        gridlore_model::codec::leading_bits(&self.0)
    }
}

/// Orders a site's records. The generation rises at each start, so no clock is involved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Stamp {
    pub generation: u64,
    pub version: u64,
}

/// Bytes that the peers closest to `key` hold.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Blob {
    pub hash: Hash,
    pub key: u64,
    pub length: u32,
    /// How many machines a page has. 0 for a chunk of RDF.
    pub machines: u32,
}

/// Some of a site's shapes, all of one class.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PageEntry {
    pub blob: Blob,
    pub class: Term,
    pub summary: Summary,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SiteRecord {
    pub site: SiteName,
    pub stamp: Stamp,
    /// False once the site has shut down. Its ontology stays.
    pub offering: bool,
    pub pages: Vec<PageEntry>,
    pub ontology: Vec<Blob>,
    pub description: Vec<Blob>,
    /// Short hashes of the classes and properties in the description.
    pub vocabulary: Vec<u16>,
    pub topology: Topology,
    pub policy: JobPolicy,
}

impl Signable for SiteRecord {
    const PURPOSE: &'static str = "gridlore site record";
}

impl SiteRecord {
    pub fn blobs(&self) -> impl Iterator<Item = &Blob> {
        self.pages.iter().map(|page| &page.blob).chain(&self.ontology).chain(&self.description)
    }

    /// What is too large in it, if anything. Its signature adds a little to its own size.
    pub fn excess(&self) -> Option<String> {
        let bytes = |blobs: &mut dyn Iterator<Item = &Blob>| {
            blobs.map(|blob| u64::from(blob.length)).sum::<u64>()
        };
        let over = |what: &str, bytes: u64, most: u64| {
            (bytes > most).then(|| format!("{what} more than {} MiB", most >> 20))
        };
        let is_crowded = self.machines() > MAX_HOSTS as u64
            || self.topology.links.len() + self.topology.places.len() > MAX_LINKS;
        over(
            "the axioms about the site's terms take",
            bytes(&mut self.ontology.iter()),
            MAX_ONTOLOGY_BYTES as u64,
        )
        .or_else(|| over("what the site publishes takes", bytes(&mut self.blobs()), MAX_SITE_BYTES))
        .or_else(|| {
            over(
                "the index of the site's machines takes",
                codec::encode(0, self).len() as u64,
                MAX_RECORD_BYTES as u64,
            )
        })
        .or_else(|| is_crowded.then(|| "the site has too many machines or links".into()))
    }

    pub fn machines(&self) -> u64 {
        self.pages.iter().map(|page| u64::from(page.blob.machines)).sum()
    }
}

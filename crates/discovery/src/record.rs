//! What a site signs: the table of contents of all that it publishes.

use gridlore_model::{SiteName, Term, policy::JobPolicy, summary::Summary, topology::Topology};
use gridlore_trust::Signable;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub const MAX_RECORD_BYTES: usize = 2 << 20;
pub const MAX_BLOB_BYTES: usize = 2 << 20;
pub const MAX_ONTOLOGY_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Hash(pub [u8; 32]);

impl Hash {
    pub fn of(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    pub(crate) fn short(&self) -> u64 {
        self.0.iter().take(8).fold(0, |bits, byte| bits << 8 | u64::from(*byte))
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
}

/// Some of a site's shapes, all of one class.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PageEntry {
    pub blob: Blob,
    pub class: Term,
    pub machines: u32,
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
    pub fn machines(&self) -> u64 {
        self.pages.iter().map(|page| u64::from(page.machines)).sum()
    }
}

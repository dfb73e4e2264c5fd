//! What peers ask of each other about the global knowledge base.

use crate::{
    groups::{Needs, Supply},
    record::{Hash, SiteRecord, Stamp},
    ring::Shard,
};
use gridlore_model::{Expr, SiteName};
use gridlore_trust::Signed;
use serde::{Deserialize, Serialize};
use std::{sync::Arc, time::Duration};

/// What one request or reply should carry at most; a single blob or record may add to it.
pub const BATCH_BYTES: usize = 2 << 20;

pub type Record = Arc<Signed<SiteRecord>>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bytes(#[serde(with = "shared_bytes")] pub Arc<[u8]>);

mod shared_bytes {
    use std::sync::Arc;

    pub fn serialize<S: serde::Serializer>(
        bytes: &Arc<[u8]>,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(bytes)
    }

    pub fn deserialize<'de, D: serde::Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Arc<[u8]>, D::Error> {
        serde_bytes::deserialize::<Vec<u8>, D>(deserializer).map(Into::into)
    }
}

/// Whatever changes a holder's state speaks for the sender alone.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// Keeps the sender's machines on offer. `record` comes along only when the holder lacks it.
    Lease {
        stamp: Stamp,
        lasts: Duration,
        record: Option<Record>,
    },
    /// Names all the blobs that the holder should keep for the sender. The `lasting` ones outlive it.
    Offer {
        blobs: Vec<Hash>,
        lasting: Vec<Hash>,
        lasts: Duration,
    },
    Put(Vec<Bytes>),
    /// Keeps the blobs of the last offer, which `digest` names.
    Renew {
        digest: u64,
        lasts: Duration,
    },
    /// Reads a shard of the directory. Records that are `known` are not sent again.
    List {
        shard: Shard,
        known: Vec<(SiteName, Stamp)>,
    },
    /// Waits a moment for a shard to differ from the listing that had this digest.
    Watch {
        shard: Shard,
        digest: u64,
    },
    /// With a filter, pages in which nothing can match are left out.
    Fetch {
        blobs: Vec<(SiteName, Hash)>,
        filter: Option<Expr>,
    },
    Supply(Needs),
    /// Asks for the latency from the receiver to each of these sites.
    Measure(Vec<SiteName>),
    Ping,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    /// For each class of the site's pages, the bytes that the whole federation has under it.
    Leased {
        crowding: Vec<u64>,
    },
    /// The holder lacks the record, or the blobs, that the request took for granted.
    Lacking,
    Missing(Vec<Hash>),
    Refused(String),
    Listing(Listing),
    Changed,
    Fetched(Vec<Fetched>),
    Supply(Supply),
    Latencies(Vec<(SiteName, Duration)>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Listing {
    /// Whether the holder would know of every member of the shard that is running.
    pub caught_up: bool,
    pub digest: u64,
    pub live: Vec<SiteName>,
    pub records: Vec<Record>,
    /// Whether some records did not fit.
    pub more: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Fetched {
    Bytes(Bytes),
    NoMatch,
    NotHeld,
}

//! Requests about jobs' files.

use gridlore_model::{
    SiteName,
    job::{Chunk, Tree},
};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// Asks which of these the store of a job's home lacks for the caller.
#[derive(Serialize, Deserialize)]
pub struct Missing(pub Option<SiteName>, pub Vec<Chunk>);

/// Puts chunks of the caller's inputs into the store of a job's home.
#[derive(Serialize, Deserialize)]
pub struct Deposit(pub Option<SiteName>, pub Vec<ByteBuf>);

#[derive(Serialize, Deserialize)]
pub struct ListOutputs(pub String);

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Outputs {
    /// The paths that the job asked for.
    pub paths: Vec<String>,
    /// What each task or rank left: a label for it, the site that has it, and the files.
    pub trees: Vec<(String, SiteName, Tree)>,
    pub notes: Vec<String>,
    pub gaps: Vec<String>,
}

/// Copies a job's outputs from `site` to this one for a moment, past the first `done` bytes.
/// The reply is how many are done then, or `None` once all are.
#[derive(Serialize, Deserialize)]
pub struct Bring {
    pub id: String,
    pub site: SiteName,
    pub tree: Tree,
    pub done: u64,
}

/// Reads chunks of a job's outputs from the site's store.
#[derive(Serialize, Deserialize)]
pub struct ReadChunks {
    pub id: String,
    pub chunks: Vec<Chunk>,
}

/// Asks where a path of a job may be: in its working folder while it runs, and else in its outputs or its checkpoint.
#[derive(Clone, Serialize, Deserialize)]
pub struct ListFiles {
    pub id: String,
    pub rank: u32,
    pub path: String,
    /// Chosen by the caller, so that asking again reads nothing again.
    pub number: u64,
}

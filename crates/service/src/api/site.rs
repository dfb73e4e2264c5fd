//! Requests about the site itself and the federation's members.

use gridlore_discovery::Stamp;
use gridlore_formats::{Problem, Source};
use gridlore_model::{SiteName, UserName, policy::Guests};
use serde::{Deserialize, Serialize};
use std::time::{Duration, SystemTime};

#[derive(Serialize, Deserialize)]
pub struct GetInfo;

/// Waits a moment for the site to derive and publish all that is outstanding.
#[derive(Serialize, Deserialize)]
pub struct Settle;

/// In a testnet, delays this site's messages to some others, or with `None` loses them.
#[derive(Serialize, Deserialize)]
pub struct Impair(pub Vec<(SiteName, Option<Duration>)>);

#[derive(Debug, Serialize, Deserialize)]
pub struct Info {
    pub name: SiteName,
    pub federation: String,
    pub addresses: Vec<String>,
    pub http: Option<String>,
    pub ldap: String,
    pub members: Vec<SiteName>,
    pub admins: Vec<SiteName>,
    /// It has this site too, once a member has turned it away.
    pub revoked: Vec<SiteName>,
    pub connected: usize,
    pub machines: u64,
    /// Each source, or folder of sources, and how many files it has.
    pub sources: Vec<(String, usize)>,
    pub guests: Vec<Guests>,
    pub banned: Vec<Guests>,
    /// As host lists, with those that Slurm has out of use.
    pub drained: Vec<String>,
    /// Why no guest starts.
    pub pause: Option<String>,
    /// What others are using of the host.
    pub outside: Vec<String>,
    pub is_client: bool,
    pub confinement: Result<(), String>,
    pub running_jobs: usize,
    /// Whose those are.
    pub users: std::collections::BTreeSet<UserName>,
    pub stored_bytes: u64,
    pub sent_bytes: u64,
    pub stamp: Stamp,
    pub published: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Invite {
    pub name: SiteName,
    pub valid_for: Duration,
}

/// Makes a member an admin.
#[derive(Serialize, Deserialize)]
pub struct Promote(pub SiteName);

#[derive(Serialize, Deserialize)]
pub struct Revoke {
    pub name: SiteName,
    /// Whether the name may be one that has not joined.
    pub invitation: bool,
}

/// Checks a running peer's set-up and connections.
#[derive(Serialize, Deserialize)]
pub struct Examine;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    Warning,
    Error,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Finding {
    pub level: Level,
    pub says: String,
    pub fix: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct SetGuests {
    pub allow: Vec<Guests>,
    pub deny: Vec<Guests>,
}

#[derive(Serialize, Deserialize)]
pub struct Load(pub Vec<Source>);

/// Names a source, or a folder that sources were found in.
#[derive(Serialize, Deserialize)]
pub struct Unload(pub String);

#[derive(Debug, Serialize, Deserialize)]
pub struct Loaded {
    pub added: usize,
    /// The sources that were replaced or removed.
    pub dropped: Vec<String>,
    /// The site's machines now.
    pub machines: u64,
    pub warnings: Vec<Problem>,
    /// False if the peer is not running.
    pub published: bool,
}

/// Adds these to the banned, or with `false` takes them off.
#[derive(Serialize, Deserialize)]
pub struct SetBanned(pub Vec<Guests>, pub bool);

/// Drains the machines of some host lists, or with `false` puts them back to use.
#[derive(Serialize, Deserialize)]
pub struct SetDrained(pub Vec<String>, pub bool);

#[derive(Serialize, Deserialize)]
pub struct Leave;

#[derive(Serialize, Deserialize)]
pub enum Pause {
    Begin {
        lasting: Option<Duration>,
        /// Whether the guests that are running must go.
        is_now: bool,
        grace: Option<Duration>,
    },
    End,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Paused {
    pub reason: Option<String>,
    pub until: Option<SystemTime>,
    /// How many guests' jobs are running, and how long they have if they must go.
    pub guests: usize,
    pub grace: Option<Duration>,
}

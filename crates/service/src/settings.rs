//! `site.toml`.

mod file;
mod money;
mod values;

pub use file::{change, merged, one};
pub use values::check_address;

use values::*;

use gridlore_model::{
    SiteName,
    policy::{Guests, Limits},
};
use gridlore_scheduler::{Policy, Queueing};
use serde::Deserialize;
use std::{net::SocketAddr, path::PathBuf, time::Duration};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub tes: Tes,
    pub ldap: Ldap,
    pub tls: Option<Tls>,
    #[serde(deserialize_with = "version")]
    pub version: (),
    pub network: Network,
    pub jobs: Jobs,
    pub owner: Owner,
    pub prices: money::Prices,
    pub credit: money::Credit,
    pub scheduler: Scheduler,
    pub files: Files,
    pub slurm: Option<Slurm>,
    pub discovery: Discovery,
    pub http: Http,
    pub sparql: Sparql,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Network {
    pub listen: Option<SocketAddr>,
    #[serde(deserialize_with = "addresses")]
    pub advertise: Vec<String>,
    pub client: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Jobs {
    pub guests: Vec<Guests>,
    pub guest_network: GuestNetwork,
    #[serde(deserialize_with = "addresses_to_reach")]
    pub guest_reach: Vec<String>,
    pub exec: Option<bool>,
    pub home: Option<SiteName>,
    pub home_for: Vec<Guests>,
    #[serde(deserialize_with = "folders")]
    pub shares: Vec<PathBuf>,
    pub banned: Vec<Guests>,
    #[serde(deserialize_with = "hosts")]
    pub drained: Vec<String>,
    #[serde(deserialize_with = "time")]
    max_time: Option<Duration>,
    max_machines: Option<u32>,
    max_cores: Option<u32>,
    max_gpus: Option<u32>,
    #[serde(deserialize_with = "share")]
    pub guest_share: Option<f64>,
    pub own_first: bool,
    /// For testnets: this host runs the jobs of every described machine, and trusts all members.
    pub stand_in: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum GuestNetwork {
    None,
    #[default]
    Web,
    Host,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Owner {
    /// Besides the site's own, those that may pause it.
    pub accounts: Vec<String>,
    pub keep_gpus: Vec<usize>,
    #[serde(deserialize_with = "time")]
    pub idle: Option<Duration>,
    #[serde(deserialize_with = "time")]
    grace: Option<Duration>,
    watch: Option<Vec<Watched>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Watched {
    Gpus,
    Cores,
    Memory,
    Disk,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Files {
    #[serde(deserialize_with = "size")]
    packages: Option<u64>,
    #[serde(deserialize_with = "size")]
    cache: Option<u64>,
    #[serde(deserialize_with = "size")]
    logs: Option<u64>,
    #[serde(deserialize_with = "time")]
    keep: Option<Duration>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Slurm {
    #[serde(deserialize_with = "folder")]
    pub spool: PathBuf,
    pub partitions: Vec<String>,
    /// This program's path on the nodes.
    pub program: Option<PathBuf>,
    pub max_queued: Option<std::num::NonZero<usize>>,
    #[serde(default)]
    pub users: Vec<SlurmUser>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SlurmUser {
    pub who: Guests,
    pub account: Option<String>,
    pub partition: Option<String>,
    pub qos: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Scheduler {
    #[serde(deserialize_with = "policy")]
    policy: Policy,
    #[serde(deserialize_with = "time")]
    age: Option<Duration>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Discovery {
    #[serde(deserialize_with = "replicas")]
    replicas: Option<usize>,
    #[serde(deserialize_with = "lease")]
    lease: Option<Duration>,
    #[serde(deserialize_with = "size")]
    cache: Option<u64>,
    #[serde(deserialize_with = "size")]
    store: Option<u64>,
    #[serde(deserialize_with = "size")]
    shard: Option<u64>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Http {
    pub listen: Option<SocketAddr>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Ldap {
    pub listen: Option<SocketAddr>,
    pub anonymous: bool,
}

/// Files in PEM.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    pub certificate: std::path::PathBuf,
    pub key: std::path::PathBuf,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tes {
    pub folders: Vec<std::path::PathBuf>,
    pub urls: Vec<String>,
    pub containers: Option<bool>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sparql {
    #[serde(deserialize_with = "size")]
    pub memory: Option<u64>,
}

impl Owner {
    pub fn grace(&self) -> Duration {
        self.grace.unwrap_or(Duration::from_secs(30))
    }

    pub fn watches(&self, what: Watched) -> bool {
        self.watch.as_ref().is_none_or(|watched| watched.contains(&what))
    }
}

impl Files {
    pub fn packages(&self) -> u64 {
        self.packages.unwrap_or(50 << 30)
    }

    pub fn cache(&self) -> u64 {
        self.cache.unwrap_or(50 << 30)
    }

    pub fn logs(&self) -> u64 {
        self.logs.unwrap_or(10 << 30)
    }

    pub fn keep(&self) -> Duration {
        self.keep.unwrap_or(Duration::from_secs(31 * 86_400))
    }
}

impl Jobs {
    pub fn limits(&self) -> Limits {
        Limits {
            time: self.max_time,
            machines: self.max_machines,
            cores: self.max_cores,
            gpus: self.max_gpus,
        }
    }
}

impl Scheduler {
    pub fn resolved(&self) -> Queueing {
        Queueing { policy: self.policy, age: self.age.unwrap_or(Queueing::default().age) }
    }
}

impl Discovery {
    pub fn resolved(&self) -> gridlore_discovery::Settings {
        let usual = gridlore_discovery::Settings::default();
        let bytes = |set: Option<u64>, usual: usize| set.map_or(usual, |bytes| bytes as usize);
        gridlore_discovery::Settings {
            replicas: self.replicas.unwrap_or(usual.replicas),
            lease: self.lease.unwrap_or(usual.lease),
            cache_bytes: bytes(self.cache, usual.cache_bytes),
            store_bytes: bytes(self.store, usual.store_bytes),
            shard_bytes: bytes(self.shard, usual.shard_bytes),
        }
    }
}

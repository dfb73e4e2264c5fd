//! `site.toml`.

mod money;

use crate::{Context, Error, Folder, Result};
use gridlore_formats::{Problem, Source};
use gridlore_model::{
    SiteName,
    policy::{Guests, Limits},
    units::{parse_duration, parse_size},
};
use gridlore_scheduler::{Policy, Queueing};
use serde::{Deserialize, Deserializer, de::Error as _};
use std::{net::SocketAddr, path::PathBuf, time::Duration};
use toml_edit::{DocumentMut, Item};

const VERSION: u32 = 1;

const TEMPLATE: &str = r#"# This site's settings. The peer reads them when it starts. Commented lines show the defaults.
version = 1

[network]
# Without `listen`, the peer takes port 7468 on every address, or the next free one, and keeps it.
# listen = "[::]:7468"
# What other sites should dial. Without it they get this host's own addresses.
# advertise = ["peer.example.org:7468"]

[jobs]
# Whose jobs run here besides this site's: "SITE", "USER@SITE" or "*". `gridlore allow` edits this.
guests = []
# What guests' jobs can reach: "none", the public "web", or all that the "host" can.
# guest_network = "web"
# The member that keeps the jobs that are submitted here, for a host that is not always on.
# home = "lab"
# Folders that all jobs may read and write.
# shares = []
# The most that one job may have here. There is no limit unless one is set.
# max_time = "48h"
# max_machines = 16
# max_cores = 256
# max_gpus = 8
# The share of the cores, and of the GPUs, that guests may have together.
# guest_share = 1.0
# Whether this site's users go before guests whose jobs have not aged.
# own_first = false

[owner]
# The GPUs that guests never get, as nvidia-smi numbers them.
# keep_gpus = []
# Guests start only when this host has not been used for this long.
# idle = "0s"

[prices]
# In credits an hour: for a core, a GiB of memory and a GPU. Without them all is free.
# core = 0.0
# memory = 0.0
# gpu = 0.0
# Whether they follow demand, between half and twice as much.
# dynamic = false

[scheduler]
# "adaptive" puts small work first. "easy" and "conservative" serve jobs in order of arrival.
# policy = "adaptive"
# The longest that a job waits before it goes to the front and gets a reservation.
# age = "48h"
"#;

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

fn checked<'de, D: Deserializer<'de>, T: Deserialize<'de>, U>(
    input: D,
    check: impl FnOnce(T) -> Result<U, String>,
) -> Result<U, D::Error> {
    check(T::deserialize(input)?).map_err(D::Error::custom)
}

fn version<'de, D: Deserializer<'de>>(input: D) -> Result<(), D::Error> {
    checked(input, |found: u32| {
        if found == VERSION {
            Ok(())
        } else {
            Err(format!("this gridlore reads settings of version {VERSION}"))
        }
    })
}

/// Checks a `host:port` for other sites to dial.
pub fn check_address(address: &str) -> Result<String, String> {
    let is_host = |host: &str| {
        (1..254).contains(&host.len())
            && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
    };
    let is_named = address.rsplit_once(':').is_some_and(|(host, port)| {
        is_host(host) && port.parse::<u16>().is_ok_and(|port| port > 0)
    });
    match address.parse::<SocketAddr>() {
        Ok(socket) if socket.ip().is_unspecified() || socket.port() == 0 => {
            Err(format!("nobody can dial {address}"))
        }
        Err(_) if !is_named => {
            Err(format!("{address:?} is not HOST:PORT, such as peer.example.org:7468"))
        }
        _ => Ok(address.into()),
    }
}

fn addresses<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    checked(input, |all: Vec<String>| match all.len() {
        ..=gridlore_trust::MAX_ADDRESSES => {
            all.iter().map(|address| check_address(address)).collect()
        }
        _ => Err(format!("there may be at most {} addresses", gridlore_trust::MAX_ADDRESSES)),
    })
}

fn addresses_to_reach<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    checked(input, |all: Vec<String>| all.iter().map(|address| check_address(address)).collect())
}

fn real_folder(path: PathBuf) -> Result<PathBuf, String> {
    let real = path
        .canonicalize()
        .ok()
        .filter(|real| path.is_absolute() && real.is_dir() && real.parent().is_some());
    real.ok_or(format!("{path:?} is not the full path of a folder that exists"))
}

fn folder<'de, D: Deserializer<'de>>(input: D) -> Result<PathBuf, D::Error> {
    checked(input, real_folder)
}

fn folders<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<PathBuf>, D::Error> {
    checked(input, |all: Vec<PathBuf>| all.into_iter().map(real_folder).collect())
}
fn hosts<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    checked(input, |lists: Vec<String>| crate::autonomy::expand(&lists))
}

fn replicas<'de, D: Deserializer<'de>>(input: D) -> Result<Option<usize>, D::Error> {
    checked(input, |count: usize| {
        if (1..=32).contains(&count) {
            Ok(Some(count))
        } else {
            Err("there may be 1 to 32 replicas".into())
        }
    })
}

fn lease<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    checked(input, |text: String| {
        match parse_duration(&text).map_err(|error| error.to_string())? {
            lease if (1..=3600).contains(&lease.as_secs()) => Ok(Some(lease)),
            _ => Err("a lease lasts from 1s to 1h".into()),
        }
    })
}

fn policy<'de, D: Deserializer<'de>>(input: D) -> Result<Policy, D::Error> {
    checked(input, |text: String| {
        Policy::named(&text)
            .ok_or(format!("{text:?} is not \"adaptive\", \"easy\" or \"conservative\""))
    })
}

fn share<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    checked(input, |share: f64| {
        (0.0..=1.0)
            .contains(&share)
            .then_some(Some(share))
            .ok_or("a share is from 0 to 1, such as 0.25".into())
    })
}

/// So that a bare number is told which unit it lacks.
fn written(value: &toml::Value) -> String {
    value.as_str().map_or(value.to_string(), Into::into)
}

fn time<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    checked(input, |value: toml::Value| {
        let age = parse_duration(&written(&value)).map_err(|error| error.to_string())?;
        Ok(Some(age.min(gridlore_model::job::MAX_TIME_LIMIT)))
    })
}

fn size<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    checked(input, |value: toml::Value| {
        parse_size(&written(&value)).map(Some).map_err(|error| error.to_string())
    })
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

impl Settings {
    pub fn parse(file: &str, text: &str) -> Result<Self> {
        toml::from_str(text).map_err(|error: toml::de::Error| {
            let line =
                error.span().map_or(0, |span| text[..span.start].matches('\n').count() as u32 + 1);
            Problem::new(file, line, error.message()).into()
        })
    }

    pub fn read(folder: &Folder) -> Result<Self> {
        Self::parse(&folder.settings_file().to_string_lossy(), &text(folder)?)
    }
}

fn text(folder: &Folder) -> Result<String> {
    let path = folder.settings_file();
    match std::fs::read(&path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(TEMPLATE.into()),
        bytes => Ok(Source::new(
            &path.to_string_lossy(),
            bytes.doing(format_args!("read {}", path.display()))?,
        )
        .text()?
        .into_owned()),
    }
}

/// Lays the settings in `overrides` over those in `base`, whose comments stay. Both are TOML.
pub fn merged(base: &str, overrides: &str) -> Result<String> {
    let mut document: DocumentMut = base.parse().map_err(Error::bad_input)?;
    let overrides: DocumentMut = overrides.parse().map_err(Error::bad_input)?;
    for (section, item) in overrides.iter() {
        for (key, value) in item.as_table_like().into_iter().flat_map(|table| table.iter()) {
            document.entry(section).or_insert(Item::Table(Default::default()))[key] = value.clone();
        }
    }
    Ok(document.to_string())
}

/// Lays `overrides` over the site's settings.
pub fn change(folder: &Folder, overrides: &str) -> Result<Settings> {
    let (file, current) = (folder.settings_file(), text(folder)?);
    Settings::parse(&file.to_string_lossy(), &current)?;
    let changed = merged(&current, overrides)?;
    let settings = Settings::parse(&file.to_string_lossy(), &changed)?;
    folder.write(&file, changed.as_bytes()).map(|()| settings)
}
/// One setting, as TOML for [`change`].
pub fn one(section: &str, key: &str, value: impl Into<toml::Value>) -> String {
    format!("{section}.{key} = {}\n", value.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_setting_is_named_with_its_line() {
        for (text, said) in [
            ("[jobs]\nguest = []", "site.toml:2: unknown field `guest`"),
            ("\n[discovery]\ncache = 512", "site.toml:3: `512` has no unit"),
            ("[network]\nadvertise = [\"host\"]", "site.toml:2: \"host\" is not HOST:PORT"),
            ("version = 2", "site.toml:1: this gridlore reads settings of version 1"),
        ] {
            let message = Settings::parse("site.toml", text).unwrap_err().message;
            assert!(message.starts_with(said), "{message}");
        }
    }

    #[test]
    fn a_change_keeps_the_comments_and_the_other_settings() {
        let site = tempfile::tempdir().unwrap();
        let folder = Folder::new(site.path());
        change(&folder, "[discovery]\nreplicas = 3").unwrap();
        let settings = change(&folder, &one("jobs", "guests", vec!["a\"b@lyon"])).unwrap();
        assert_eq!(
            (settings.discovery.replicas, settings.jobs.guests[0].to_string()),
            (Some(3), "a\"b@lyon".into())
        );
        assert!(text(&folder).unwrap().contains("# Whose jobs run here"));
    }
}

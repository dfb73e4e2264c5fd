//! How single settings are read and checked.

use crate::Result;
use gridlore_model::units::{parse_duration, parse_size};
use gridlore_scheduler::Policy;
use serde::{Deserialize, Deserializer, de::Error as _};
use std::{net::SocketAddr, path::PathBuf, time::Duration};

const VERSION: u32 = 1;

pub fn checked<'de, D: Deserializer<'de>, T: Deserialize<'de>, U>(
    input: D,
    check: impl FnOnce(T) -> Result<U, String>,
) -> Result<U, D::Error> {
    check(T::deserialize(input)?).map_err(D::Error::custom)
}

pub fn version<'de, D: Deserializer<'de>>(input: D) -> Result<(), D::Error> {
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

pub fn addresses<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    checked(input, |all: Vec<String>| match all.len() {
        ..=gridlore_trust::MAX_ADDRESSES => {
            all.iter().map(|address| check_address(address)).collect()
        }
        _ => Err(format!("there may be at most {} addresses", gridlore_trust::MAX_ADDRESSES)),
    })
}

pub fn addresses_to_reach<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    checked(input, |all: Vec<String>| all.iter().map(|address| check_address(address)).collect())
}

fn real_folder(path: PathBuf) -> Result<PathBuf, String> {
    let real = path
        .canonicalize()
        .ok()
        .filter(|real| path.is_absolute() && real.is_dir() && real.parent().is_some());
    real.ok_or(format!("{path:?} is not the full path of a folder that exists"))
}

pub fn folder<'de, D: Deserializer<'de>>(input: D) -> Result<PathBuf, D::Error> {
    checked(input, real_folder)
}

pub fn folders<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<PathBuf>, D::Error> {
    checked(input, |all: Vec<PathBuf>| all.into_iter().map(real_folder).collect())
}

pub fn hosts<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    checked(input, |lists: Vec<String>| crate::autonomy::expand(&lists))
}

pub fn replicas<'de, D: Deserializer<'de>>(input: D) -> Result<Option<usize>, D::Error> {
    checked(input, |count: usize| {
        if (1..=32).contains(&count) {
            Ok(Some(count))
        } else {
            Err("there may be 1 to 32 replicas".into())
        }
    })
}

pub fn lease<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    checked(input, |text: String| {
        match parse_duration(&text).map_err(|error| error.to_string())? {
            lease if (1..=3600).contains(&lease.as_secs()) => Ok(Some(lease)),
            _ => Err("a lease lasts from 1s to 1h".into()),
        }
    })
}

pub fn policy<'de, D: Deserializer<'de>>(input: D) -> Result<Policy, D::Error> {
    checked(input, |text: String| {
        Policy::named(&text)
            .ok_or(format!("{text:?} is not \"adaptive\", \"easy\" or \"conservative\""))
    })
}

pub fn share<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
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

pub fn time<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    checked(input, |value: toml::Value| {
        let age = parse_duration(&written(&value)).map_err(|error| error.to_string())?;
        Ok(Some(age.min(gridlore_model::job::MAX_TIME_LIMIT)))
    })
}

pub fn size<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    checked(input, |value: toml::Value| {
        parse_size(&written(&value)).map(Some).map_err(|error| error.to_string())
    })
}

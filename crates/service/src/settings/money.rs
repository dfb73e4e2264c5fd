//! `[prices]` and `[credit]`.

use super::values::{checked, time};
use gridlore_model::{
    SiteName,
    money::{Credits, PRICE_PACE, PRICE_RANGE, Rates},
    query,
};
use gridlore_scheduler::CreditLimits;
use serde::{Deserialize, Deserializer};
use std::{collections::BTreeMap, time::Duration};

/// They are published with the site's record.
const MAX_CLASSES: usize = 64;

#[derive(Clone, Copy, Debug)]
struct Amount(Credits);

impl<'de> Deserialize<'de> for Amount {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        checked(input, |number: f64| Credits::new(number).map(Self))
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Prices {
    core: Option<Amount>,
    memory: Option<Amount>,
    gpu: Option<Amount>,
    dynamic: bool,
    #[serde(deserialize_with = "floor")]
    floor: Option<f64>,
    #[serde(deserialize_with = "ceiling")]
    ceiling: Option<f64>,
    #[serde(deserialize_with = "time")]
    pace: Option<Duration>,
    #[serde(deserialize_with = "classes")]
    pub classes: Vec<Class>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Class {
    #[serde(rename = "where", deserialize_with = "condition")]
    pub condition: String,
    core: Option<Amount>,
    memory: Option<Amount>,
    gpu: Option<Amount>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Credit {
    limit: Option<Amount>,
    sites: BTreeMap<SiteName, Amount>,
}

fn floor<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    checked(input, |factor: f64| {
        (0.01..=1.0)
            .contains(&factor)
            .then_some(Some(factor))
            .ok_or("the floor multiplies the prices, and is from 0.01 to 1".into())
    })
}

fn ceiling<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    checked(input, |factor: f64| {
        (1.0..=100.0)
            .contains(&factor)
            .then_some(Some(factor))
            .ok_or("the ceiling multiplies the prices, and is from 1 to 100".into())
    })
}

fn classes<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Class>, D::Error> {
    checked(input, |all: Vec<Class>| {
        (all.len() <= MAX_CLASSES)
            .then_some(all)
            .ok_or(format!("there may be at most {MAX_CLASSES} classes"))
    })
}

fn condition<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    checked(input, |text: String| {
        query::parse(&text).map(|_| text.clone()).map_err(|error| format!("in `{text}`: {error}"))
    })
}

fn rates(amounts: [Option<Amount>; 3]) -> Rates {
    let [core, memory, gpu] = amounts.map(|amount| amount.map(|Amount(rate)| rate));
    Rates { core, memory, gpu }
}

impl Prices {
    pub fn usual(&self) -> Rates {
        rates([self.core, self.memory, self.gpu])
    }

    pub fn range(&self) -> Option<[f64; 2]> {
        self.dynamic
            .then(|| [self.floor.unwrap_or(PRICE_RANGE[0]), self.ceiling.unwrap_or(PRICE_RANGE[1])])
    }

    pub fn pace(&self) -> Duration {
        self.pace.unwrap_or(PRICE_PACE)
    }
}

impl Class {
    pub fn rates(&self) -> Rates {
        rates([self.core, self.memory, self.gpu])
    }
}

impl Credit {
    pub fn resolved(&self) -> CreditLimits {
        CreditLimits {
            usual: self.limit.map(|Amount(limit)| limit),
            sites: self.sites.iter().map(|(site, Amount(limit))| (site.clone(), *limit)).collect(),
        }
    }
}

//! The keys of a workflow file, and the values that they take.

use gridlore_model::units::{Quantity, parse_duration, parse_size};
use serde::{Deserialize, Deserializer, de::Error};
use std::{collections::BTreeMap, time::Duration};
use toml::{Spanned, Value};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Document {
    pub version: Option<Spanned<u32>>,
    pub name: Option<String>,
    #[serde(default, deserialize_with = "rate")]
    pub bandwidth: Option<f64>,
    #[serde(default)]
    pub lists: BTreeMap<String, List>,
    #[serde(default)]
    pub defaults: Table,
    #[serde(default)]
    pub tasks: BTreeMap<Spanned<String>, Table>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Table {
    pub command: Option<Words>,
    pub each: Words,
    pub inputs: Words,
    pub outputs: Words,
    pub after: Words,
    pub together: Option<String>,
    pub keep: Option<bool>,
    pub env: BTreeMap<String, Word>,
    #[serde(rename = "where")]
    pub condition: Option<String>,
    pub machines: Option<u32>,
    pub span_sites: Option<bool>,
    pub cores: Option<std::num::NonZeroU32>,
    pub gpus: Option<u32>,
    #[serde(deserialize_with = "size")]
    pub memory: Option<u64>,
    #[serde(deserialize_with = "size")]
    pub disk: Option<u64>,
    #[serde(deserialize_with = "time")]
    pub time: Option<Duration>,
    pub image: Option<String>,
    pub data: Words,
    pub retries: Option<u32>,
    #[serde(deserialize_with = "time")]
    pub estimate: Option<Duration>,
    #[serde(deserialize_with = "size")]
    pub size: Option<u64>,
}

/// Text, or a number or a truth value as text.
pub struct Word(pub String);

/// One word, or a list of them.
#[derive(Default)]
pub struct Words {
    pub all: Vec<String>,
    pub is_list: bool,
}

/// Words, or a count that stands for the numbers below it.
pub struct List(pub Vec<String>);

fn word(value: Value) -> Result<String, &'static str> {
    match value {
        Value::String(text) if text.contains('\0') => Err("text cannot hold a NUL"),
        Value::String(text) => Ok(text),
        Value::Array(_) | Value::Table(_) => Err("this must be text"),
        other => Ok(other.to_string()),
    }
}

impl<'de> Deserialize<'de> for Word {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        word(Value::deserialize(input)?).map(Self).map_err(Error::custom)
    }
}

impl<'de> Deserialize<'de> for Words {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let (all, is_list) = match Value::deserialize(input)? {
            Value::Array(all) => (all, true),
            one => (vec![one], false),
        };
        Ok(Self {
            all: all.into_iter().map(word).collect::<Result<_, _>>().map_err(Error::custom)?,
            is_list,
        })
    }
}

impl<'de> Deserialize<'de> for List {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let most = crate::MAX_TASKS;
        match Value::deserialize(input)? {
            Value::Integer(count) if (1..=most as i64).contains(&count) => {
                Ok(Self((0..count).map(|index| index.to_string()).collect()))
            }
            Value::Array(all) if !all.is_empty() => {
                all.into_iter().map(word).collect::<Result<_, _>>().map(Self).map_err(Error::custom)
            }
            _ => Err(Error::custom(format!(
                "a list is some values, such as [\"a\", \"b\"], or a count from 1 to {most}"
            ))),
        }
    }
}

fn time<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    parse_duration(&Word::deserialize(input)?.0).map(Some).map_err(Error::custom)
}

fn size<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    parse_size(&Word::deserialize(input)?.0).map(Some).map_err(Error::custom)
}

/// Reads bits a second, and gives bytes.
pub fn parse_bandwidth(text: &str) -> Result<f64, String> {
    let bits = Quantity::Rate.parse(text, None).map_err(|error| error.to_string())?;
    (bits >= 1.0).then_some(bits / 8.0).ok_or("a bandwidth is at least 1 bit/s".into())
}

fn rate<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    parse_bandwidth(&Word::deserialize(input)?.0).map(Some).map_err(Error::custom)
}

//! The messages of GA4GH TES 1.1.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::BTreeMap;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Task {
    pub name: Option<String>,
    pub description: Option<String>,
    pub inputs: Option<Vec<File>>,
    pub outputs: Option<Vec<File>>,
    pub resources: Option<Resources>,
    pub executors: Vec<Executor>,
    pub volumes: Option<Vec<String>>,
    pub tags: Option<BTreeMap<String, String>>,
}

/// An input or an output.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct File {
    pub name: Option<String>,
    pub description: Option<String>,
    pub url: Option<String>,
    pub path: String,
    pub path_prefix: Option<String>,
    #[serde(rename = "type")]
    pub kind: Option<FileType>,
    pub content: Option<String>,
    pub streamable: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum FileType {
    File,
    Directory,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Resources {
    pub cpu_cores: Option<u32>,
    pub preemptible: Option<bool>,
    pub ram_gb: Option<f64>,
    pub disk_gb: Option<f64>,
    pub zones: Option<Vec<String>>,
    pub backend_parameters: Option<BTreeMap<String, String>>,
    pub backend_parameters_strict: Option<bool>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Executor {
    pub image: String,
    pub command: Vec<String>,
    pub workdir: Option<String>,
    pub stdin: Option<String>,
    pub stdout: Option<String>,
    pub stderr: Option<String>,
    pub env: Option<BTreeMap<String, String>>,
    pub ignore_error: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum State {
    Unknown,
    Queued,
    Initializing,
    Running,
    Paused,
    Complete,
    ExecutorError,
    SystemError,
    Canceled,
    Preempted,
    Canceling,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum View {
    #[default]
    Minimal,
    Basic,
    Full,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExecutorLog {
    pub start_time: Option<String>,
    pub end_time: Option<String>,
    pub stdout: Option<String>,
    pub stderr: Option<String>,
    pub exit_code: i32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OutputLog {
    pub url: String,
    pub path: String,
    /// The specification has 64-bit numbers as text.
    pub size_bytes: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Log {
    pub logs: Vec<ExecutorLog>,
    pub metadata: BTreeMap<String, String>,
    pub start_time: Option<String>,
    pub end_time: Option<String>,
    pub outputs: Vec<OutputLog>,
    pub system_logs: Option<Vec<String>>,
}

#[derive(Debug, Default)]
pub struct Listing {
    pub name_prefix: String,
    pub state: Option<State>,
    /// An empty value matches any.
    pub tags: Vec<(String, String)>,
    pub page_size: Option<usize>,
    pub page_token: String,
    pub view: View,
}

/// The specification has no nulls.
pub fn without_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(without_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(without_nulls),
        _ => {}
    }
}

pub fn has_nul(value: &Value) -> bool {
    match value {
        Value::String(text) => text.contains('\0'),
        Value::Array(items) => items.iter().any(has_nul),
        Value::Object(fields) => {
            fields.iter().any(|(name, field)| name.contains('\0') || has_nul(field))
        }
        _ => false,
    }
}

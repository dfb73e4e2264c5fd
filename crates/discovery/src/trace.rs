//! A query's way through the DHT.

use gridlore_model::SiteName;
use serde::{Deserialize, Serialize};
use std::{collections::BTreeSet, time::Duration};
use tokio::time::Instant;

const MAX_STEPS: usize = 4096;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TraceStep {
    /// Since the query began.
    pub at: Duration,
    pub peer: Option<SiteName>,
    pub event: String,
}

pub struct Trace {
    began: Instant,
    pub asked: BTreeSet<SiteName>,
    /// `None` unless they were asked for.
    pub steps: Option<Vec<TraceStep>>,
}

impl Default for Trace {
    fn default() -> Self {
        Self::new(false)
    }
}

impl Trace {
    pub fn new(with_steps: bool) -> Self {
        Self { began: Instant::now(), asked: BTreeSet::new(), steps: with_steps.then(Vec::new) }
    }

    pub(crate) fn note(&mut self, peer: Option<&SiteName>, event: impl FnOnce() -> String) {
        if let Some(steps) = self.steps.as_mut().filter(|steps| steps.len() < MAX_STEPS) {
            steps.push(TraceStep { at: self.began.elapsed(), peer: peer.cloned(), event: event() });
        }
    }

    pub(crate) fn ask(&mut self, peer: &SiteName, what: impl FnOnce() -> String) {
        self.asked.insert(peer.clone());
        self.note(Some(peer), || format!("asked for {}", what()));
    }
}

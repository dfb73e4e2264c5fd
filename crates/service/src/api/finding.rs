//! Requests for machines, sites and terms.

use gridlore_discovery::{Coverage, TraceStep};
use gridlore_formats::Source;
use gridlore_knowledge::{sparql::Form, terms::Entry};
use gridlore_model::{
    SiteName, explain::Explanation, fit::Degree, job::Resources, money::PriceList, shape::Shapes,
    why::Chain,
};
use gridlore_scheduler::Load as Use;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use std::time::Duration;

#[derive(Serialize, Deserialize)]
pub struct Find {
    pub condition: String,
    pub limit: Option<u64>,
    pub why: bool,
    pub trace: bool,
}

/// Asks the owners when each matching machine could start a job of the caller's.
#[derive(Serialize, Deserialize)]
pub struct FindFree {
    pub condition: String,
    pub limit: Option<u64>,
    /// What is not given is the least that the condition asks for.
    pub resources: Resources,
    pub time: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Free {
    pub starts_in: Duration,
    pub cores: u32,
    pub gpus: u32,
}

#[derive(Serialize, Deserialize)]
pub struct ListSites;

#[derive(Debug, Serialize, Deserialize)]
pub struct Sites {
    pub coverage: Coverage,
    pub sites: Vec<SiteState>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SiteState {
    pub name: SiteName,
    /// How many machines it describes, and whether it takes the caller's jobs. `None` if it is absent.
    pub offer: Option<(u64, bool)>,
    /// `None` if it did not answer.
    pub load: Option<Use>,
    pub prices: PriceList,
}

impl SiteState {
    /// `None` if it is absent.
    pub fn takes_callers_jobs(&self) -> Option<bool> {
        let runs_any = self.load.as_ref().is_none_or(|load| load.machines[1] > 0);
        self.offer.map(|(_, admits)| admits && runs_any)
    }

    pub fn state(&self) -> &'static str {
        match (&self.offer, &self.load) {
            (_, Some(_)) => "up",
            (Some(_), None) => "unreachable",
            (None, None) => "absent",
        }
    }
}

/// Shapes, with what is said of each.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Matches {
    pub shapes: Shapes,
    pub about: Vec<Match>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Match {
    pub site: SiteName,
    pub degree: Option<Degree>,
    pub why: Vec<Chain>,
    pub free: Option<Free>,
}

impl Match {
    pub fn at(site: SiteName) -> Self {
        Self { site, degree: None, why: Vec::new(), free: None }
    }
}

impl Matches {
    pub fn iter(&self) -> impl Iterator<Item = (&Match, &gridlore_model::Shape)> {
        self.about.iter().zip(&self.shapes.0)
    }

    pub fn push(&mut self, about: Match, shape: gridlore_model::Shape) {
        self.about.push(about);
        self.shapes.0.push(shape);
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Answer {
    pub coverage: Coverage,
    pub total: u64,
    pub peers_asked: usize,
    /// Best fit first.
    pub matches: Matches,
    pub unknown: Vec<Unknown>,
    /// Of a search for free machines: those that match, but could not run the caller's job.
    pub unusable: u64,
    /// Given when nothing matches.
    pub explanation: Option<Explanation>,
    pub trace: Option<Vec<TraceStep>>,
}

/// Machines that are left out only because their sites do not state what a clause asks.
#[derive(Debug, Serialize, Deserialize)]
pub struct Unknown {
    pub clause: String,
    pub machines: u64,
    pub examples: Vec<(SiteName, SmolStr)>,
}

#[derive(Serialize, Deserialize)]
pub struct FindGroups {
    pub request: Source,
    pub within: Duration,
    pub trace: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GroupsAnswer {
    pub coverage: Coverage,
    pub peers_asked: usize,
    /// Empty unless all were found.
    pub groups: Vec<(String, Matches)>,
    pub reason: Option<String>,
    pub explanation: Option<Explanation>,
    pub trace: Option<Vec<TraceStep>>,
}

#[derive(Serialize, Deserialize)]
pub struct Terms(pub String);

#[derive(Debug, Serialize, Deserialize)]
pub struct TermsAnswer {
    pub coverage: Coverage,
    pub entries: Vec<Entry>,
    /// Whether the text named these terms, rather than being found in them.
    pub named: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Sparql {
    pub query: String,
    pub local: bool,
    pub within: Duration,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SparqlAnswer {
    pub coverage: Coverage,
    /// The sites whose descriptions were fetched.
    pub read: Vec<SiteName>,
    pub form: Form,
    #[serde(with = "serde_bytes")]
    pub body: Vec<u8>,
}

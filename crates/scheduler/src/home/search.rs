//! What a job with waiting tasks needs besides its records. A restart rebuilds it.

use super::{job::Spec, record::Records, span::Spanning, whole::Whole};
use crate::{
    TicketId, Time, Turn,
    protocol::{Answer, Serial, ToSite},
};
use gridlore_model::{
    SiteName,
    job::{Ask, JobId},
    money::{Credits, Rate},
};
use std::sync::Arc;

/// How often a job's tickets are changed because its prediction has.
const MAX_REWEIGHS: u8 = 3;

#[derive(Clone, Debug, PartialEq)]
pub struct Candidate {
    pub site: SiteName,
    /// How well its machines fit. Lower is better.
    pub tier: u32,
    /// How many of the job's units it could give if it were idle.
    pub units: u32,
    /// Of the machines that fit.
    pub cores: u64,
    /// For a request for groups, the ask that names this site's machines.
    pub ask: Option<Arc<Ask>>,
    /// About how many bytes of the job's inputs it lacks.
    pub lacks: u64,
    pub is_paused: bool,
    /// The lowest that its published prices allow, for the whole job.
    pub rate: Rate,
}

impl Candidate {
    pub fn new(site: SiteName, units: u32, cores: u64) -> Self {
        Self {
            site,
            tier: 0,
            units,
            cores,
            ask: None,
            lacks: 0,
            is_paused: false,
            rate: Rate::ZERO,
        }
    }

    /// Lower is better.
    pub fn rank(&self) -> (bool, u32, u64) {
        (self.is_paused, self.tier, self.lacks)
    }
}

/// Sites that meet a job together, and what each is asked for.
pub type Layout = Vec<(SiteName, Arc<Ask>)>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Candidates {
    pub sites: Vec<Candidate>,
    /// For a request for groups, the ways to meet it across sites.
    pub layouts: Vec<Layout>,
}

pub struct Search {
    pub id: JobId,
    pub spec: Arc<Spec>,
    pub candidates: Arc<Candidates>,
    pub weight: u64,
    /// As predicted, in seconds.
    pub run_time: f64,
    /// Since when it could have started, or since an array's last grant.
    pub since: Time,
    /// The site where it last failed.
    pub avoid: Option<SiteName>,
    pub submitted: Time,
    /// The highest of its candidates' rates, and the lowest that the job could get.
    pub dearest: Rate,
    pub least_rate: Rate,
    /// These are brought up to date before each use: how many tasks no longer wait, how long one takes, what its budget has left, and its user's experience.
    pub task_time: Option<std::time::Duration>,
    pub granted: u32,
    pub funds: Credits,
    pub records: Records,
}

impl Search {
    pub fn new(id: JobId, spec: Arc<Spec>, submitted: Time, since: Time, run_time: f64) -> Self {
        let (candidates, weight, avoid, dearest, granted, records) = Default::default();
        let (least_rate, funds) =
            (spec.least_rate, spec.wishes.budget.unwrap_or(Credits::UNLIMITED));
        Self {
            id,
            spec,
            candidates,
            weight,
            run_time,
            since,
            avoid,
            submitted,
            dearest,
            least_rate,
            granted,
            task_time: None,
            funds,
            records,
        }
    }

    pub fn set_candidates(&mut self, candidates: Arc<Candidates>) {
        self.dearest = candidates.sites.iter().map(|site| site.rate).max().unwrap_or_default();
        self.candidates = candidates;
        self.least_rate =
            self.whole_sites().map(|site| site.rate).fold(self.spec.least_rate, Rate::min);
    }

    pub fn ticket(&self, is_share: bool) -> TicketId {
        TicketId { job: self.id.clone(), is_share }
    }

    pub fn whole_sites(&self) -> impl Iterator<Item = &Candidate> {
        let units = self.spec.units();
        self.candidates.sites.iter().filter(move |candidate| candidate.units >= units)
    }

    pub fn must_span(&self) -> bool {
        self.whole_sites().next().is_none()
    }
}

pub struct Seeker {
    pub search: Search,
    pub whole: Whole,
    pub spanning: Spanning,
    pub due: Option<Time>,
    pub reweighed: u8,
}

impl Seeker {
    /// Takes a new weight if it is worth the messages, and says whether it did.
    pub fn reweigh(&mut self, weight: u64, turn: &mut Turn) -> bool {
        let old = self.search.weight;
        let is_worth = weight.max(old) / 2 >= weight.min(old) && self.reweighed < MAX_REWEIGHS;
        if is_worth {
            (self.search.weight, self.reweighed) = (weight, self.reweighed + 1);
            self.whole.filings.iter_mut().for_each(|filing| filing.revise(turn));
        }
        is_worth
    }

    pub fn withdraw(&mut self, turn: &mut Turn) {
        self.whole.withdraw(&self.search, |_| false, turn);
        self.spanning.withdraw(&self.search, turn);
        (self.whole, self.spanning) = Default::default();
    }

    pub fn set_candidates(&mut self, candidates: Arc<Candidates>, turn: &mut Turn) {
        let Self { search, whole, .. } = self;
        search.set_candidates(candidates);
        // A site that is off offer for a moment keeps the ticket, and with it the job's place.
        let is_kept = |filing: &super::filing::Filing| {
            let listed =
                search.candidates.sites.iter().find(|candidate| candidate.site == filing.site);
            let asks_alike =
                listed.and_then(|site| site.ask.as_ref()).is_none_or(|ask| *ask == filing.ask);
            asks_alike && !filing.is_refused()
        };
        whole.withdraw(search, is_kept, turn);
    }

    /// Says whether the job has that ticket.
    pub fn hear(
        &mut self,
        now: Time,
        from: &SiteName,
        id: &TicketId,
        revision: Serial,
        answer: Answer,
    ) -> bool {
        let filings =
            if id.is_share { &mut self.spanning.filings } else { &mut self.whole.filings };
        let filing = filings.iter_mut().find(|filing| filing.site == *from);
        filing.is_some_and(|filing| filing.hear(now, revision, answer))
    }

    /// Files again at a site whatever it has not confirmed, or with `all` everything.
    pub fn refile(&mut self, site: &SiteName, all: bool, turn: &mut Turn) -> bool {
        let filings = self.whole.filings.iter_mut().chain(&mut self.spanning.filings);
        let lost = filings.filter(|filing| filing.site == *site && (all || !filing.is_confirmed()));
        lost.map(|filing| filing.revise(turn)).count() > 0
    }

    pub fn ask_again(&mut self, site: &SiteName, turn: &mut Turn) {
        let refused = self
            .whole
            .filings
            .iter_mut()
            .filter(|filing| filing.site == *site && filing.is_refused());
        refused.for_each(|filing| filing.revise(turn));
    }

    pub fn sites(&self) -> impl Iterator<Item = &SiteName> {
        self.whole.filings.iter().chain(&self.spanning.filings).map(|filing| &filing.site)
    }
}

/// Answers a site that speaks of a ticket that its job does not have.
pub fn disclaim(to: &SiteName, id: TicketId, revision: Serial, turn: &mut Turn) {
    turn.send(to, ToSite::Withdraw(id, revision));
}

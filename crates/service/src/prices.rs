//! A site's own price list, what a job would cost at others, and the bids of a dry run.

use crate::{
    Caller, Error, Peer, Result,
    api::{Appraisals, Appraise},
    live::{DEADLINE, Question, Reply},
    usable::Usable,
};
use gridlore_discovery::Found;
use gridlore_formats::Problem;
use gridlore_knowledge::{Ontologies, Ontology, Vocabulary};
use gridlore_model::{
    SiteName,
    explain::Clause,
    job::Demand,
    money::{PriceList, Rate},
    query,
    units::format_duration,
};
use gridlore_scheduler::{Candidates, Scheduler, Spec, least_rate};
use std::sync::Arc;

impl Usable<'_> {
    /// The least that a demand could cost at one site, or over all.
    pub fn least_rate(&self, found: &Found, demand: &Demand, only: Option<&SiteName>) -> Rate {
        let sites = only.map_or_else(
            || self.willing.iter().collect(),
            |only| Vec::from_iter(self.willing.get_key_value(only)),
        );
        let priced = sites.into_iter().filter_map(|(site, shapes)| {
            Some((*site, &found.view.site(site)?.policy.prices, &shapes[..]))
        });
        if priced.clone().all(|(_, prices, _)| prices.is_free()) {
            return Rate::ZERO;
        }
        least_rate(demand, priced)
    }
}
/// Refuses a job whose budget pays for no run to its time limit.
pub fn check_budget(spec: &Spec, candidates: &Candidates) -> Result<(), String> {
    let Some(budget) =
        spec.wishes.budget.filter(|budget| budget.spread_over(spec.ask.limit) < spec.least_rate)
    else {
        return Ok(());
    };
    let cheapest = candidates
        .sites
        .iter()
        .find(|site| site.rate == spec.least_rate)
        .map(|site| format!(", at {}", site.site));
    Err(format!(
        "its budget of {budget} must cover its time limit of {}, which costs at least {} ({} an hour{})",
        format_duration(spec.ask.limit),
        spec.least_rate.over(spec.ask.limit),
        spec.least_rate,
        cheapest.unwrap_or_default()
    ))
}

impl Peer {
    /// A class whose terms are not known is left out, with a warning.
    pub(crate) fn price_list(
        &self,
        ontology: &[u8],
        imports: &Ontologies,
    ) -> (PriceList, Vec<Problem>) {
        let (prices, mut warnings) = (self.settings.borrow().prices.clone(), Vec::new());
        let mut list =
            PriceList { classes: Vec::new(), usual: prices.usual(), range: prices.range() };
        if !prices.classes.is_empty() {
            let (mut ontologies, ring) = (imports.clone(), self.discovery.ring());
            ontologies.insert(
                self.name().clone(),
                Arc::new(Ontology::read(self.name(), ontology.into())),
            );
            let vocabulary = Vocabulary::new(ring.names(), &ontologies);
            for class in &prices.classes {
                let text = &class.condition;
                match query::parse(text).and_then(|query| vocabulary.resolve(text, &query)) {
                    Ok(clauses) => {
                        list.classes.push((text.clone(), Clause::join(&clauses), class.rates()))
                    }
                    Err(error) => {
                        let hint =
                            error.hint.as_ref().map(|hint| format!("; {hint}")).unwrap_or_default();
                        warnings.push(Problem::new(
                            "site.toml",
                            0,
                            format!("the prices for `{text}` are not in force: {error}{hint}"),
                        ));
                    }
                }
            }
        }
        warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        (list, warnings)
    }

    pub(crate) async fn appraise(
        self: &Arc<Self>,
        caller: &Caller,
        Appraise(submit): Appraise,
    ) -> Result<Appraisals> {
        let (spec, mut candidates, mut notes) = self.prepare(caller, submit).await?;
        self.note_lacks(&spec, &mut candidates);
        let whole = candidates.sites.iter().filter(|site| site.units >= spec.units());
        let questions: Vec<_> = whole
            .map(|site| {
                (
                    site.site.clone(),
                    Question::Bid(
                        (**site.ask.as_ref().unwrap_or(&spec.ask)).clone(),
                        self.homes.mandate(&spec.ask.user),
                    ),
                )
            })
            .collect();
        if questions.is_empty() {
            notes.push(format!(
                "it fits no one site, so it would span several, for at least {} credits an hour",
                spec.least_rate
            ));
        }
        let bid = |(site, reply)| {
            (
                site,
                if let Some(Reply::Bid(bid)) = reply {
                    bid
                } else {
                    Err("it does not answer".into())
                },
            )
        };
        let bids = self.ask_owners(questions, DEADLINE).await.into_iter().map(bid).collect();
        let (machines, look) = (spec.ask.machines(), move |scheduler: &Scheduler, now| {
            scheduler.home().appraise(spec, Arc::new(candidates), bids, now)
        });
        Ok::<_, Error>(Appraisals { offers: self.scheduling.read(look).await, machines, notes })
    }
}

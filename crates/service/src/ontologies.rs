//! Fetching other sites' ontologies, and with them the meaning of a query.

use crate::{
    Error, ErrorKind, Peer, Result,
    api::{Terms, TermsAnswer},
};
use gridlore_discovery::{Blob, Coverage, Trace};
use gridlore_knowledge::{Ontologies, Ontology, Vocabulary, sites_named_by};
use gridlore_model::{SiteName, explain::Clause, query, text::suggestion};
use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

/// Each site's ontology as last read, with the chunks that it was read from.
pub type Parsed = HashMap<SiteName, (Vec<Blob>, Arc<Ontology>)>;

impl Peer {
    /// The ontologies of `sites` and of the sites that those build on, as far as they can be had.
    pub(crate) async fn ontologies(
        &self,
        sites: BTreeSet<SiteName>,
        trace: &mut Trace,
    ) -> (Ontologies, Coverage) {
        let mut coverage = Coverage::of(&*self.discovery.view(trace).await);
        let (mut found, mut seen, mut wanted) = (Ontologies::new(), BTreeSet::new(), sites);
        while !wanted.is_empty() {
            seen.extend(wanted.iter().cloned());
            let mut records: Vec<_> =
                wanted.iter().filter_map(|site| self.discovery.record(site)).collect();
            records.retain(|record| {
                let parsed = crate::lock(&self.parsed);
                let current = parsed
                    .get(&record.value.site)
                    .filter(|(chunks, _)| *chunks == record.value.ontology);
                current
                    .inspect(|(_, ontology)| {
                        drop(found.insert(record.value.site.clone(), ontology.clone()))
                    })
                    .is_none()
            });
            let chunks: Vec<_> = records
                .iter()
                .map(|record| (&record.value.site, &record.value.ontology[..]))
                .collect();
            let texts = if chunks.is_empty() {
                Vec::new()
            } else {
                self.discovery.texts(&chunks, trace).await
            };
            coverage.miss(
                "the ontology",
                chunks
                    .iter()
                    .zip(&texts)
                    .filter(|(_, text)| text.is_none())
                    .map(|((site, _), _)| *site),
            );
            for ((site, chunks), text) in chunks.into_iter().zip(texts) {
                let Some(text) = text else { continue };
                let ontology = Arc::new(tokio::task::block_in_place(|| Ontology::read(site, text)));
                crate::lock(&self.parsed).insert(site.clone(), (chunks.to_vec(), ontology.clone()));
                found.insert(site.clone(), ontology);
            }
            let used = wanted
                .iter()
                .filter_map(|site| found.get(site))
                .flat_map(|ontology| ontology.uses());
            wanted = used.filter(|site| !seen.contains(site)).collect();
        }
        (found, coverage)
    }

    /// A query's clauses, and why their meaning may be incomplete.
    pub(crate) async fn resolve(
        &self,
        text: &str,
        trace: &mut Trace,
    ) -> Result<(Vec<Clause>, Vec<String>)> {
        let mistake = |error: query::QueryError| error.report(text);
        let query = query::parse(text).map_err(mistake).map_err(Error::bad_input)?;
        let sites = sites_named_by(&query);
        let (ontologies, coverage) = if sites.is_empty() {
            Default::default()
        } else {
            self.ontologies(sites.clone(), trace).await
        };
        if let Ok(clauses) =
            Vocabulary::new(self.discovery.ring().names(), &ontologies).resolve(text, &query)
        {
            return Ok((clauses, coverage.gaps));
        }
        // The word may be a site that has only just joined, or a site's term without its prefix.
        self.discovery.view(trace).await;
        let ring = self.discovery.ring();
        let everyone = self.ontologies(
            ring.names().iter().take(256).cloned().chain(sites.clone()).collect(),
            trace,
        );
        let everyone = tokio::time::timeout(std::time::Duration::from_secs(1), everyone)
            .await
            .map(|(everyone, _)| everyone);
        let outcome = Vocabulary::new(ring.names(), everyone.as_ref().unwrap_or(&ontologies))
            .resolve(text, &query);
        let is_unreachable = |site| ring.get(site).is_some() && !ontologies.contains_key(site);
        match (outcome, coverage.gaps.first().filter(|_| sites.iter().any(is_unreachable))) {
            (Ok(clauses), _) => Ok((clauses, coverage.gaps)),
            (Err(_), Some(gap)) => Err(Error::new(
                ErrorKind::Incomplete,
                format!("the query's terms cannot be looked up: {gap}"),
            )),
            (Err(error), None) => Err(Error::bad_input(mistake(error))),
        }
    }

    pub(crate) async fn terms(&self, Terms(text): Terms) -> Result<TermsAnswer> {
        let trace = &mut Trace::default();
        self.discovery.view(trace).await;
        let ring = self.discovery.ring();
        let sites = match text.split_once(':') {
            Some((site, _)) => {
                let member = site.parse().ok().filter(|site| ring.get(site).is_some());
                vec![member.ok_or_else(|| {
                    let hint = suggestion(site, ring.names().iter().map(SiteName::as_str));
                    Error::bad_input(format!("no site is called {site:?}{hint}"))
                })?]
            }
            None => ring.names().to_vec(),
        };
        let (ontologies, coverage) = self.ontologies(sites.into_iter().collect(), trace).await;
        let (entries, named) = Vocabulary::new(ring.names(), &ontologies).search(&text);
        Ok(TermsAnswer { coverage: self.qualified(coverage), entries, named })
    }
}

//! From files to answers, without a network.

mod explanations;
mod hardware;
mod managers;
mod oracle;
mod reasoning;
mod requests;
mod sparql;
mod spreadsheets;

use gridlore_formats::{Problem, Source};
use gridlore_knowledge::{KnowledgeBase, Ontologies, Ontology, Vocabulary};
use gridlore_model::{Matcher, SiteName, Truth, explain::Clause, query};
use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

fn site(name: &str) -> SiteName {
    name.parse().unwrap()
}

/// Turtle with the usual prefixes, `:` for the site's own terms, and `a:` and `b:` for those sites'.
fn turtle(site: &str, body: &str) -> Source {
    let prefixes = format!(
        "@prefix : <urn:gridlore:site:{site}#> . @prefix gl: <urn:gridlore:core#> . \
         @prefix a: <urn:gridlore:site:a#> . @prefix b: <urn:gridlore:site:b#> . \
         @prefix owl: <http://www.w3.org/2002/07/owl#> . @prefix xsd: <http://www.w3.org/2001/XMLSchema#> . \
         @prefix rdfs: <http://www.w3.org/2000/01/rdf-schema#> . @prefix ex: <http://example.org/> . "
    );
    Source::new("site.ttl", prefixes + body)
}

fn build(sources: &[Source]) -> Result<KnowledgeBase, Problem> {
    KnowledgeBase::build(&site("a"), sources, &Ontologies::new())
}

/// A file of the real data beside the checkout, if that is there. In CI it must be.
fn real_data(path: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data").join(path);
    if !path.exists() {
        assert!(std::env::var_os("CI").is_none(), "{} is missing", path.display());
        eprintln!("skipped: {} is missing", path.display());
    }
    path.exists().then_some(path)
}

/// Sites that have derived their knowledge from each other's ontologies.
struct Federation {
    bases: BTreeMap<SiteName, KnowledgeBase>,
    ontologies: Ontologies,
}

impl Federation {
    fn new(sites: &[(&str, Vec<Source>)]) -> Self {
        let mut this = Self { bases: BTreeMap::new(), ontologies: Ontologies::new() };
        for _round in 0..sites.len().min(2) {
            for (name, sources) in sites {
                let base = KnowledgeBase::build(&site(name), sources, &this.ontologies).unwrap();
                this.ontologies.insert(
                    site(name),
                    Arc::new(Ontology::read(&site(name), base.ontology.clone())),
                );
                this.bases.insert(site(name), base);
            }
        }
        this
    }

    fn of_turtle(sites: &[(&str, &str)]) -> Self {
        Self::new(
            &sites.iter().map(|(name, body)| (*name, vec![turtle(name, body)])).collect::<Vec<_>>(),
        )
    }

    fn of_csv(text: &str) -> Self {
        Self::new(&[("a", vec![Source::new("a.csv", text)])])
    }

    fn resolve(&self, text: &str) -> Result<Vec<Clause>, String> {
        let members: Vec<SiteName> = self.bases.keys().cloned().collect();
        let resolved = query::parse(text)
            .and_then(|query| Vocabulary::new(&members, &self.ontologies).resolve(text, &query));
        resolved.map_err(|error| error.report(text))
    }

    fn shapes(&self) -> impl Iterator<Item = (&SiteName, &gridlore_model::Shape)> {
        self.bases
            .iter()
            .flat_map(|(site, base)| base.shapes.iter().map(move |shape| (site, shape)))
    }

    /// The names of the matching machines, sorted and joined by spaces.
    fn find(&self, text: &str) -> String {
        let filter = Clause::join(&self.resolve(text).unwrap_or_else(|report| panic!("{report}")));
        let (matcher, probe) =
            (Matcher::new(&filter).unwrap(), gridlore_model::summary::Probe::new(&filter));
        let mut names = Vec::new();
        for (site, shape) in self.shapes() {
            let [matching, unknown] =
                [Truth::True, Truth::Unknown].map(|truth| matcher.select(site, shape, truth));
            // Every query of every test also checks that summaries never rule out too much.
            let is_kept = gridlore_model::summary::Summary::of(std::slice::from_ref(shape))
                .may_match(site, &probe)
                && probe.limits().admit(&gridlore_model::summary::Numbers::of(shape));
            assert!(
                is_kept || matching.len() + unknown.len() == 0,
                "`{text}` would skip {:?}",
                shape.names
            );
            names.extend(matching);
        }
        names.sort();
        names.join(" ")
    }

    fn warnings(&self) -> String {
        self.bases
            .values()
            .flat_map(|base| &base.warnings)
            .map(|warning| format!("{warning}\n"))
            .collect()
    }

    #[track_caller]
    fn finds(&self, expectations: &[(&str, &str)]) {
        for (query, names) in expectations {
            assert_eq!(self.find(query), *names, "{query}");
        }
    }
}

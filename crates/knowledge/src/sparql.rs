//! SPARQL 1.1 on oxigraph's store, over stated and inferred triples.
//!
//! Small queries can abort or stall oxigraph, even while parsing, so a peer calls this module only
//! in a child process. [`check_size`] is the one exception.

pub use crate::relevance::{Fingerprints, relevant_sites};
use crate::{
    Ontology,
    base::Inferred,
    common,
    export::Exporter,
    w3c::{owl, rdf, rdfs, xsd},
};
use flate2::read::GzDecoder;
use gridlore_formats::{Source, site_iri, site_term};
use gridlore_model::{
    PartKind, SiteName, Term, hostlist,
    term::{COMMON_NAMESPACE, SITE_NAMESPACE, gl},
};
use oxigraph::{
    io::{RdfFormat, RdfParser, RdfSerializer},
    model::{self as ox, GraphName, NamedNode, NamedOrBlankNode, Triple},
    sparql::{
        QueryResults, SparqlEvaluator,
        results::{QueryResultsFormat, QueryResultsSerializer},
    },
    store::Store,
};
use serde::{Deserialize, Serialize};
use std::{
    collections::HashMap,
    error::Error,
    io::{Read, Write},
    sync::Arc,
};

pub const MAX_QUERY_BYTES: usize = 1 << 20;
pub const MAX_NESTING: usize = 64;

pub type Failure = Box<dyn Error + Send + Sync>;

/// What a site published.
#[derive(Debug, Serialize, Deserialize)]
pub struct Published {
    pub site: SiteName,
    #[serde(with = "serde_bytes")]
    pub ontology: Vec<u8>,
    /// Empty where it cannot matter to the query.
    #[serde(with = "serde_bytes")]
    pub description: Vec<u8>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Dataset {
    /// A site's sources, and the ontologies that they build on.
    Local {
        site: SiteName,
        sources: Vec<Source>,
        imports: Vec<Published>,
    },
    Global(Vec<Published>),
}

/// SPARQL 1.1 JSON results, or N-Triples for `CONSTRUCT` and `DESCRIBE`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Form {
    Results,
    Triples,
}

/// Refuses a query that is too long or too deep to parse safely.
pub fn check_size(query: &str) -> Result<(), String> {
    if query.len() > MAX_QUERY_BYTES {
        return Err(format!("the query has more than {MAX_QUERY_BYTES} bytes"));
    }
    static QUOTED: std::sync::LazyLock<regex::Regex> = std::sync::LazyLock::new(|| {
        regex::Regex::new(r##"(?s)""".*?"""|'''.*?'''|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|<[^<>\s{}]*>|#[^\n]*"##).expect("valid")
    });
    let mut depth = 0_usize;
    for character in QUOTED.replace_all(query, "").chars() {
        match character {
            '(' | '{' | '[' if depth == MAX_NESTING => {
                return Err(format!("the query is nested more than {MAX_NESTING} deep"));
            }
            '(' | '{' | '[' => depth += 1,
            ')' | '}' | ']' => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    Ok(())
}

/// The prefixes that every query may use without declaring them: the usual ones, and each site's name.
pub(crate) fn prefixes(sites: &[SiteName]) -> impl Iterator<Item = (String, String)> {
    let usual = [
        ("gl", COMMON_NAMESPACE),
        ("rdf", rdf::NAMESPACE),
        ("rdfs", rdfs::NAMESPACE),
        ("owl", owl::NAMESPACE),
        ("xsd", xsd::NAMESPACE),
    ];
    let of_sites = sites.iter().map(|site| (site.to_string(), format!("{SITE_NAMESPACE}{site}#")));
    of_sites.chain(usual.map(|(prefix, iri)| (prefix.into(), iri.into())))
}

pub fn evaluate(
    store: &Store,
    sites: &[SiteName],
    query: &str,
    out: impl Write,
) -> Result<Form, Failure> {
    let evaluator = prefixes(sites)
        .try_fold(SparqlEvaluator::new(), |evaluator, (prefix, iri)| {
            evaluator.with_prefix(prefix, iri)
        })?;
    let prepared = evaluator.parse_query(query)?;
    // The closures of the two hierarchies are inferred only for a query that can see them.
    for hierarchy in
        ["subClassOf", "subPropertyOf"].into_iter().filter(|hierarchy| query.contains(hierarchy))
    {
        let (step, equal) = (
            format!("<{}{hierarchy}>", rdfs::NAMESPACE),
            if hierarchy == "subClassOf" { "Class" } else { "Property" },
        );
        let update = format!(
            "INSERT {{ ?a {step} ?b }} WHERE {{ ?a ({step}|<{}equivalent{equal}>)+ ?b FILTER(isIRI(?a) && isIRI(?b)) }}",
            owl::NAMESPACE
        );
        SparqlEvaluator::new().parse_update(&update)?.on_store(store).execute()?;
    }
    let serializer = QueryResultsSerializer::from_format(QueryResultsFormat::Json);
    match prepared.on_store(store).execute()? {
        QueryResults::Boolean(value) => drop(serializer.serialize_boolean_to_writer(out, value)?),
        QueryResults::Solutions(solutions) => {
            let mut writer =
                serializer.serialize_solutions_to_writer(out, solutions.variables().to_vec())?;
            for solution in solutions {
                writer.serialize(&solution?)?;
            }
            writer.finish()?;
        }
        QueryResults::Graph(triples) => {
            let mut writer = RdfSerializer::from_format(RdfFormat::NTriples).for_writer(out);
            for triple in triples {
                writer.serialize_triple(&triple?)?;
            }
            writer.finish()?;
            return Ok(Form::Triples);
        }
    }
    Ok(Form::Results)
}

impl Dataset {
    pub fn store(&self) -> Result<Store, Failure> {
        let store = Store::new()?;
        for source in common::sources() {
            store.load_from_slice(
                RdfParser::from_format(RdfFormat::Turtle).rename_blank_nodes(),
                &source.bytes,
            )?;
        }
        let published = match self {
            Self::Global(published) => published,
            Self::Local { site, sources, imports } => {
                let read = |import: &Published| {
                    (
                        import.site.clone(),
                        Arc::new(Ontology::read(&import.site, import.ontology.clone())),
                    )
                };
                let inferred = Inferred::new(site, sources, &imports.iter().map(read).collect())?;
                load(&store, site, &Exporter::new(&inferred).everything()[..], &|_| true)?;
                imports
            }
        };
        for Published { site, ontology, description } in published {
            let speaks_for_itself = |triple: &Triple| is_own_business(site, triple);
            load(&store, site, &ontology[..], &speaks_for_itself)?;
            if !description.is_empty() {
                load(
                    &store,
                    site,
                    GzDecoder::new(&description[..]).take(MAX_DESCRIPTION_BYTES),
                    &speaks_for_itself,
                )?;
            }
        }
        Ok(store)
    }
}

const MAX_DESCRIPTION_BYTES: u64 = 4 << 30;

/// A site speaks only of itself and of what is in its namespace, and its machines' parts are its own.
fn is_own_business(site: &SiteName, triple: &Triple) -> bool {
    let itself = site_iri(site);
    let is_own = |iri: &NamedNode| {
        iri.as_str()
            .strip_prefix(itself.as_str())
            .is_some_and(|rest| rest.is_empty() || rest.starts_with('#'))
    };
    let predicate = triple.predicate.as_str().strip_prefix(COMMON_NAMESPACE).unwrap_or_default();
    let stays_home =
        predicate == gl::SITE.as_str() || PartKind::ALL.iter().any(|kind| kind.word() == predicate);
    !matches!(&triple.subject, NamedOrBlankNode::NamedNode(subject) if !is_own(subject))
        && !matches!(&triple.object, ox::Term::NamedNode(object) if stays_home && !is_own(object))
}

/// Loads N-Triples, with a resource for each machine of a host range. What follows a syntax error
/// is left out, so one site's broken text cannot fail everyone's queries.
fn load(
    store: &Store,
    site: &SiteName,
    text: impl Read,
    allowed: &dyn Fn(&Triple) -> bool,
) -> Result<(), Failure> {
    let quads = RdfParser::from_format(RdfFormat::NTriples).rename_blank_nodes().for_reader(text);
    let triples: Vec<Triple> =
        quads.map_while(Result::ok).map(Triple::from).filter(allowed).collect();
    let named = |term: Term| NamedNode::new_unchecked(term.iri());
    let (hosts, name) = (named(gl::HOSTS), named(gl::NAME));
    let ranges = triples.iter().filter(|triple| triple.predicate == hosts).filter_map(|triple| {
        let ox::Term::Literal(range) = &triple.object else { return None };
        let machines = hostlist::expand(range.value())
            .ok()?
            .into_iter()
            .map(|host| (named(site_term(site, &host)), host));
        Some((triple.subject.clone(), machines.collect::<Vec<_>>()))
    });
    let ranges: HashMap<_, _> = ranges.collect();
    let mut transaction = store.start_transaction()?;
    for triple in &triples {
        let Some(machines) = ranges.get(&triple.subject) else {
            transaction.insert(triple.as_ref().in_graph(&GraphName::DefaultGraph));
            continue;
        };
        for (machine, host) in machines {
            let (predicate, object) = match triple.predicate == hosts {
                true => (&name, ox::LiteralRef::new_simple_literal(host).into()),
                false => (&triple.predicate, triple.object.as_ref()),
            };
            transaction.insert(ox::QuadRef::new(
                machine,
                predicate,
                object,
                &GraphName::DefaultGraph,
            ));
        }
    }
    Ok(transaction.commit()?)
}

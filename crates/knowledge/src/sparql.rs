//! SPARQL 1.1 on oxigraph's store, over stated and inferred triples.
//!
//! Small queries can abort or stall oxigraph, even while parsing, so a peer calls this module only
//! in a child process. [`check_size`] is the one exception.

pub use crate::relevance::{Fingerprints, relevant_sites};
use crate::{
    Ontologies, Ontology, Vocabulary,
    base::Inferred,
    common,
    export::Exporter,
    relevance::Wanted,
    schema::{MAX_ABOVE, MAX_HIERARCHY, Schema},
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
    collections::{BTreeSet, HashMap},
    error::Error,
    io::{BufRead, BufReader, Read, Write},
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
        return Err(format!("a query has at most {} MiB", MAX_QUERY_BYTES >> 20));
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
fn prefixes(sites: &[SiteName]) -> impl Iterator<Item = (String, String)> {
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

/// The sites' terms in a query that can hold of machines whose owners do not know them.
pub(crate) fn open_terms(query: &spargebra::Query, vocabulary: &Vocabulary) -> BTreeSet<Term> {
    let text = query.to_string();
    let iris =
        text.match_indices(SITE_NAMESPACE).filter_map(|(start, _)| text[start..].split_once('>'));
    let terms: BTreeSet<Term> =
        iris.map(|(iri, _)| Term::from_iri(iri)).filter(|term| term.owner().is_some()).collect();
    terms.into_iter().filter(|term| vocabulary.reaches_other_sites(term)).collect()
}

pub(crate) fn parse(query: &str, sites: &[SiteName]) -> Result<spargebra::Query, Failure> {
    let parser = prefixes(sites)
        .try_fold(spargebra::SparqlParser::new(), |parser, (prefix, iri)| {
            parser.with_prefix(prefix, iri)
        })?;
    parser
        .parse_query(query)
        .map_err(|error| plainer(&error.to_string(), query).map_or(error.into(), Into::into))
}

/// The parser's complaint, without its list of all that could have come next.
fn plainer(complaint: &str, query: &str) -> Option<String> {
    let (place, expected) = complaint.strip_prefix("error at ")?.split_once(": expected ")?;
    let (line, column) = place.split_once(':')?;
    let text = query.lines().nth(line.parse::<usize>().ok()?.checked_sub(1)?).unwrap_or_default();
    let read: String = text.chars().take(column.parse().ok()?).collect();
    let mut words = read.rsplit(|c: char| c.is_whitespace() || "{}()[],;/|^".contains(c));
    let prefix = words
        .find_map(|word| word.split_once(':'))
        .filter(|_| expected.contains("Prefix not found"));
    let near: String = read.chars().skip(read.chars().count().saturating_sub(24)).collect();
    let cause = match prefix {
        Some((prefix, _)) => {
            format!("`{prefix}:` is neither a site's name nor declared with PREFIX")
        }
        None if expected.len() <= 120 && !expected.contains('[') => {
            format!("after {near:?} it expected {expected}")
        }
        None => format!("it stops being SPARQL at the end of {near:?}"),
    };
    Some(format!("line {line}, column {column}: {cause}"))
}

pub(crate) fn ontologies(published: &[Published]) -> Ontologies {
    let with_text = published.iter().filter(|published| !published.ontology.is_empty());
    with_text
        .map(|Published { site, ontology, .. }| {
            (site.clone(), Arc::new(Ontology::read(site, ontology.clone())))
        })
        .collect()
}

impl Dataset {
    /// The graph that `query` is asked of. Each site's machines are derived as if it used the
    /// query's terms, so that a defined class selects the same machines as it does in `find`.
    pub fn store(&self, sites: &[SiteName], query: &str) -> Result<Store, Failure> {
        let (store, query) = (Store::new()?, parse(query, sites)?);
        for source in common::sources() {
            store.load_from_slice(
                RdfParser::from_format(RdfFormat::Turtle).rename_blank_nodes(),
                &source.bytes,
            )?;
        }
        let (Self::Global(published) | Self::Local { imports: published, .. }) = self;
        let ontologies = ontologies(published);
        let vocabulary = Vocabulary::new(sites, &ontologies);
        let (open, wanted) = (open_terms(&query, &vocabulary), Wanted::by(&query));
        let load = |site, text: &mut dyn Read, allowed: &dyn Fn(&Triple) -> bool| {
            let lines = BufReader::new(text).lines().map_while(Result::ok);
            let text: String =
                lines.filter(|line| wanted.has(line)).map(|line| line + "\n").collect();
            load(&store, site, &text, allowed)
        };
        let uses = Source::new(
            "query.nt",
            open.iter()
                .map(|term| format!("_:query <{}seeAlso> <{}> .\n", rdfs::NAMESPACE, term.iri()))
                .collect::<String>(),
        );
        if let Self::Local { site, sources, .. } = self {
            let inferred = Inferred::new(
                site,
                &[&sources[..], std::slice::from_ref(&uses)].concat(),
                &ontologies,
            )?;
            load(site, &mut &Exporter::new(&inferred).everything()[..], &|triple| {
                triple.predicate.as_str().strip_prefix(rdfs::NAMESPACE) != Some("seeAlso")
                    || !triple.subject.is_blank_node()
            })?;
            add_hierarchies(&store, &inferred.schema)?;
        }
        for Published { site, ontology, description } in published {
            let speaks_for_itself = |triple: &Triple| is_own_business(site, triple);
            load(site, &mut &ontology[..], &speaks_for_itself)?;
            let unzipped = || GzDecoder::new(&description[..]).take(MAX_DESCRIPTION_BYTES);
            let rederive = || {
                let mut text = Vec::new();
                unzipped().read_to_end(&mut text).ok()?;
                let own = ontologies
                    .get(site)
                    .map(|ontology| Source::new("ontology.nt", ontology.text.clone()));
                let sources: Vec<Source> = own
                    .into_iter()
                    .chain([Source::new("description.nt", text), uses.clone()])
                    .collect();
                Some(
                    Exporter::new(&Inferred::new(site, &sources, &ontologies).ok()?)
                        .description()
                        .0,
                )
            };
            match open
                .iter()
                .any(|term| term.owner().as_ref() != Some(site) && !description.is_empty())
                .then(rederive)
                .flatten()
            {
                Some(rederived) => {
                    load(site, &mut GzDecoder::new(&rederived[..]), &speaks_for_itself)?
                }
                None => load(site, &mut unzipped(), &speaks_for_itself)?,
            }
        }
        add_hierarchies(&store, &vocabulary.schema)?;
        Ok(store)
    }
}

/// Adds all that is above each class and property. A site gets no more of that than `load` allows it.
fn add_hierarchies(store: &Store, schema: &Schema) -> Result<(), Failure> {
    let (mut budgets, mut transaction) = (HashMap::new(), store.start_transaction()?);
    let named = |term: &Term| NamedNode::new_unchecked(term.iri());
    for (terms, index, step) in [
        (&schema.classes, &schema.wider, rdfs::SUB_CLASS_OF),
        (&schema.properties, &schema.wider_properties, rdfs::SUB_PROPERTY_OF),
    ] {
        for term in terms {
            let budget = budgets.entry(term.owner()).or_insert(MAX_HIERARCHY);
            for wider in index.closure(term).skip(1).take(MAX_ABOVE.min(*budget)) {
                *budget -= 1;
                transaction.insert(&ox::Quad::new(
                    named(term),
                    named(&step),
                    named(&wider),
                    GraphName::DefaultGraph,
                ));
            }
        }
    }
    Ok(transaction.commit()?)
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
    text: &str,
    allowed: &dyn Fn(&Triple) -> bool,
) -> Result<(), Failure> {
    let quads = RdfParser::from_format(RdfFormat::NTriples).rename_blank_nodes().for_slice(text);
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

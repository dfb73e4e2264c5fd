//! A site's knowledge as N-Triples: what it publishes, and what SPARQL sees.

use crate::{
    axiom::{Axiom, Found, range_of},
    base::Inferred,
    graph::{Edge, Node, Object},
    schema::Measure,
    w3c::{self, owl, rdf, rdfs},
};
use flate2::{Compression, write::GzEncoder};
use gridlore_formats::{site_iri, site_term};
use gridlore_model::{Term, Value, shape::Reason, term::gl};
use oxigraph::model::LiteralRef;
use std::{
    collections::{BTreeSet, HashMap},
    io::{BufWriter, Write},
};

const IN_MEMORY: &str = "writing to memory does not fail";

pub struct Exporter<'a> {
    inferred: &'a Inferred,
    site: Term,
}

/// Writes triples, and notes the classes and properties in them.
struct Writer<'a, W> {
    inferred: &'a Inferred,
    out: W,
    /// Individuals under the names that they are published by.
    renamed: HashMap<Node, Term>,
    /// Blank nodes are numbered as they are met, so the text changes only when its triples do.
    blanks: HashMap<Node, usize>,
    blank_prefix: char,
    vocabulary: HashMap<Term, (String, Measure)>,
}

impl<'a, W: Write> Writer<'a, W> {
    fn new(inferred: &'a Inferred, out: W) -> Self {
        Self {
            inferred,
            out,
            renamed: HashMap::new(),
            blanks: HashMap::new(),
            blank_prefix: 'b',
            vocabulary: HashMap::new(),
        }
    }

    fn node(&mut self, node: Node) -> String {
        let next = self.blanks.len();
        match self.renamed.get(&node).or(self.inferred.graph.name(node)) {
            Some(term) => format!("<{}>", term.iri()),
            None => format!("_:{}{}", self.blank_prefix, self.blanks.entry(node).or_insert(next)),
        }
    }

    fn term(&mut self, term: &Term) -> &(String, Measure) {
        if !self.vocabulary.contains_key(term) {
            self.vocabulary.insert(
                term.clone(),
                (format!("<{}>", term.iri()), self.inferred.schema.measure(term)),
            );
        }
        &self.vocabulary[term]
    }

    fn triple(&mut self, subject: &str, predicate: &Term, object: &str) {
        self.term(predicate);
        for piece in [subject, " ", &self.vocabulary[predicate].0, " ", object, " .\n"] {
            self.out.write_all(piece.as_bytes()).expect(IN_MEMORY);
        }
    }

    fn edge(&mut self, subject: &str, edge: &Edge) {
        let object = match &edge.object {
            Object::Node(node) => self.node(*node),
            Object::Literal(literal) => literal.to_string(),
        };
        self.triple(subject, &edge.predicate, &object);
    }

    /// The triples that state these axioms, with their class expressions and named ranges.
    fn axioms<'b>(&mut self, axioms: impl DoubleEndedIterator<Item = &'b Found>) {
        let graph = &self.inferred.graph;
        let mut pending: Vec<(Node, usize)> =
            axioms.rev().map(|found| (found.subject, found.edge)).collect();
        let (mut written, mut opened) = (BTreeSet::new(), BTreeSet::new());
        while let Some((node, index)) = pending.pop() {
            if !written.insert((node, index)) {
                continue;
            }
            let (subject, edge) = (self.node(node), &graph.edges(node)[index]);
            self.edge(&subject, edge);
            let is_piece = |piece: &Node| {
                graph.name(*piece).is_none()
                    || range_of(graph, *piece).is_some()
                    || (*piece == node && edge.predicate == owl::ON_PROPERTY)
            };
            for piece in [node]
                .into_iter()
                .chain(edge.node())
                .filter(is_piece)
                .filter(|piece| opened.insert(*piece))
            {
                pending.extend((0..graph.edges(piece).len()).map(|index| (piece, index)));
            }
        }
    }

    /// Everything that holds of an individual, with amounts as numbers in each property's unit.
    fn individual(&mut self, node: Node) {
        let Inferred { graph, individuals, site, .. } = self.inferred;
        let (subject, this) = (self.node(node), &individuals[node]);
        for class in this.classes.keys() {
            let class = self.term(class).0.clone();
            self.triple(&subject, &rdf::TYPE, &class);
        }
        for (property, linked) in this.links.iter().filter(|(property, _)| *property != gl::SITE) {
            let object = self.node(*linked);
            self.triple(&subject, property, &object);
        }
        for fact in this.facts.iter().filter(|fact| fact.property != gl::SITE) {
            let measure = self.term(&fact.property).1;
            // A literal that was stated keeps its language and datatype.
            let stated = || {
                graph.edges(node).iter().take(256).find(|edge| {
                    edge.predicate == fact.property
                        && graph.value(edge).as_ref() == Some(&fact.value)
                })
            };
            let object = match &fact.value {
                Value::Term(_)
                    if !matches!(fact.reason, Reason::From(ref class, _) if this.is(class))
                        && fact.property != gl::FEATURE =>
                {
                    continue;
                }
                Value::Term(term) => format!("<{}>", term.iri()),
                _ if measure == Measure::Anything
                    && let Some(edge) = stated() =>
                {
                    self.edge(&subject, edge);
                    continue;
                }
                Value::Text(text) => LiteralRef::new_simple_literal(text).to_string(),
                Value::Number(number) => {
                    let number = if let Measure::Amount(unit) = measure {
                        number / unit.factor
                    } else {
                        *number
                    };
                    let datatype = if number.fract() == 0.0 && fact.property != gl::CAPABILITY {
                        "integer"
                    } else {
                        "decimal"
                    };
                    format!("\"{number}\"^^<{}{datatype}>", w3c::xsd::NAMESPACE)
                }
            };
            self.triple(&subject, &fact.property, &object);
        }
        if this.is(&gl::MACHINE) {
            self.triple(&subject, &gl::SITE, &site_iri(site).to_string());
            let is_nameless = this
                .facts
                .iter()
                .all(|fact| fact.property != gl::NAME && fact.property != gl::HOSTS);
            if let Some(term) = graph.name(node).filter(|_| is_nameless) {
                self.triple(
                    &subject,
                    &gl::NAME,
                    &LiteralRef::new_simple_literal(term.name()).to_string(),
                );
            }
        }
    }
}

impl<'a> Exporter<'a> {
    pub fn new(inferred: &'a Inferred) -> Self {
        Self { inferred, site: Term::from_iri(site_iri(&inferred.site).as_str()) }
    }

    fn is_own(&self, term: &Term) -> bool {
        term.owner().as_ref() == Some(&self.inferred.site)
    }

    /// The axioms about the site's own terms, and a declaration of each such term that it uses.
    ///
    /// What the site says of a foreign term stays at home. Where its own terms depend on that, the
    /// axioms are published about a stand-in in its own namespace.
    pub fn ontology(&self) -> Vec<u8> {
        let Inferred { graph, axioms, individuals, site, .. } = self.inferred;
        let mut writer = Writer::new(self.inferred, Vec::new());
        let is_own = |found: &&Found| found.axiom.about().iter().any(|term| self.is_own(term));
        writer.axioms(axioms.found.iter().filter(is_own));

        let mut mapped: HashMap<&Term, Vec<&Found>> = HashMap::new();
        for found in axioms.found.iter().filter(|found| {
            !is_own(found)
                && !matches!(
                    found.axiom,
                    Axiom::Comment(..) | Axiom::IsClass(_) | Axiom::IsProperty(_)
                )
        }) {
            found
                .axiom
                .about()
                .into_iter()
                .filter(|term| term.is_foreign() && w3c::name(term).is_none())
                .for_each(|term| mapped.entry(term).or_default().push(found));
        }
        let mut bridges: Vec<&Found> = axioms
            .found
            .iter()
            .filter(is_own)
            .filter(|found| found.axiom.terms().iter().any(|term| mapped.contains_key(term)))
            .collect();
        let mut next = 0;
        while let Some(found) = bridges.get(next).copied() {
            next += 1;
            for (term, more) in
                found.axiom.terms().into_iter().filter_map(|term| mapped.remove_entry(term))
            {
                let stand_in = site_term(site, &term.iri());
                let relation = if self.inferred.schema.properties.contains(term) {
                    rdfs::SUB_PROPERTY_OF
                } else {
                    rdfs::SUB_CLASS_OF
                };
                writer.triple(term.as_str(), &relation, &format!("<{}>", stand_in.iri()));
                writer.renamed.extend(graph.find(term).map(|node| (node, stand_in)));
                bridges.extend(more);
            }
        }
        writer.blank_prefix = 'm';
        writer.axioms(bridges.into_iter());
        let (mut classes, mut properties) = (BTreeSet::new(), BTreeSet::new());
        for individual in individuals {
            classes.extend(individual.classes.keys().filter(|class| !class.is_common()));
            let used = individual
                .facts
                .iter()
                .map(|fact| &fact.property)
                .chain(individual.links.iter().map(|(by, _)| by));
            properties.extend(used.filter(|property| !property.is_common()));
        }
        for (terms, kind) in [(classes, owl::CLASS), (properties, rdf::PROPERTY)] {
            for term in terms.into_iter().filter(|term| self.is_own(term)) {
                writer.triple(&format!("<{}>", term.iri()), &rdf::TYPE, kind.as_str());
            }
        }
        writer.out
    }

    /// The machines, the site and all that they lead to. An individual with a foreign IRI gets one
    /// in the site's namespace, so that no two sites ever speak of the same subject.
    pub fn description(&self) -> (Vec<u8>, BTreeSet<Term>) {
        let Inferred { graph, individuals, site, axioms, .. } = self.inferred;
        let mut nodes: Vec<Node> = graph
            .nodes()
            .filter(|node| {
                individuals[*node].is(&gl::MACHINE)
                    || individuals[*node].is(&Term::common("Fabric"))
            })
            .collect();
        nodes.extend(graph.find(&self.site));
        let mut reached = vec![false; individuals.len()];
        nodes.retain(|node| !std::mem::replace(&mut reached[*node], true));
        let mut next = 0;
        while let Some(&node) = nodes.get(next) {
            let linked = individuals[node].links.iter().map(|(_, linked)| *linked);
            nodes.extend(linked.filter(|linked| !std::mem::replace(&mut reached[*linked], true)));
            next += 1;
        }
        let is_shared = |node: &Node| match graph.name(*node) {
            Some(term) if self.is_own(term) || *term == self.site => false,
            Some(term) => {
                term.is_common()
                    || crate::links::site_of(term).is_some()
                    || (graph.edges(*node).is_empty() && !individuals[*node].is(&gl::MACHINE))
            }
            None => false,
        };
        nodes.retain(|node| !is_shared(node) && !axioms.schema_nodes.contains(node));

        let mut writer = Writer::new(
            self.inferred,
            BufWriter::with_capacity(1 << 16, GzEncoder::new(Vec::new(), Compression::fast())),
        );
        for &node in &nodes {
            if let Some(term) =
                graph.name(node).filter(|term| !self.is_own(term) && **term != self.site)
            {
                writer.renamed.insert(node, site_term(site, &term.iri()));
                let subject = writer.node(node);
                writer.triple(&subject, &owl::SAME_AS, &format!("<{}>", term.iri()));
            }
        }
        nodes.into_iter().for_each(|node| writer.individual(node));
        writer.triple(self.site.as_str(), &rdf::TYPE, &format!("<{}>", Term::common("Site").iri()));
        let vocabulary =
            writer.vocabulary.into_keys().chain([Term::common("Site"), gl::NAME]).collect();
        let zipped = writer.out.into_inner().ok().and_then(|encoder| encoder.finish().ok());
        (zipped.expect(IN_MEMORY), vocabulary)
    }

    /// Every triple of the sources and all that follows, for the site's own eyes.
    pub fn everything(&self) -> Vec<u8> {
        let Inferred { graph, axioms, .. } = self.inferred;
        let mut writer = Writer::new(self.inferred, Vec::new());
        for node in graph.nodes() {
            let subject = writer.node(node);
            let is_schema = axioms.schema_nodes.contains(&node)
                || graph.name(node).is_some_and(Term::is_common);
            // An individual's values are written by `individual`, in their proper form.
            let stated =
                graph.edges(node).iter().filter(|edge| is_schema || edge.predicate == rdf::TYPE);
            stated.for_each(|edge| writer.edge(&subject, edge));
            if !is_schema {
                writer.individual(node);
            }
        }
        writer.out
    }
}

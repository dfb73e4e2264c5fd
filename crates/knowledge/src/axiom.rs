//! The axioms in a graph: the part of RDFS and OWL that the reasoner can use.

use crate::{
    graph::{Edge, Graph, Node, Origin},
    w3c::{self, owl, rdf, rdfs, xsd},
};
use gridlore_formats::Problem;
use gridlore_model::{Op, Term, Value, term::gl, units::Unit};
use std::{collections::HashSet, slice::from_ref};

pub const MAX_CLASS_DEPTH: usize = 24;
/// The most names and restrictions in one class expression.
pub const MAX_CLASS_SIZE: usize = 1024;

#[derive(Clone, Debug, PartialEq)]
pub enum Class {
    Named(Term),
    /// With no members, everything.
    And(Vec<Class>),
    Or(Vec<Class>),
    Some(Term, Box<Class>),
    /// Some value of the property passes all these comparisons.
    Values(Term, Vec<(Op, Value)>),
}

impl Class {
    pub fn named(&self) -> Option<&Term> {
        if let Self::Named(term) = self { Some(term) } else { None }
    }

    pub fn terms(&self) -> Vec<&Term> {
        match self {
            Self::Named(term) | Self::Values(term, _) => vec![term],
            Self::And(members) | Self::Or(members) => {
                members.iter().flat_map(Self::terms).collect()
            }
            Self::Some(property, filler) => [vec![property], filler.terms()].concat(),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Axiom {
    SubClass(Class, Class),
    SubProperty(Term, Term),
    Domain(Term, Term),
    Range(Term, Term),
    Disjoint(Term, Term),
    Unit(Term, Unit),
    Succeeds(Term, Term),
    /// The members of a class have this value of a property.
    Fact(Term, Term, Value),
    Implies(Term, Term),
    Comment(Term, String),
    IsClass(Term),
    IsProperty(Term),
}

impl Axiom {
    /// The terms that it defines. An axiom leaves its site only if one of them is the site's own.
    pub fn about(&self) -> Vec<&Term> {
        match self {
            Self::SubClass(narrow, wide) => {
                let narrow =
                    if let Class::Or(members) = narrow { members } else { from_ref(narrow) };
                let wide = if let Class::And(members) = wide { members } else { from_ref(wide) };
                narrow.iter().chain(wide).filter_map(Class::named).collect()
            }
            Self::SubProperty(a, b) | Self::Disjoint(a, b) => vec![a, b],
            Self::Domain(term, _)
            | Self::Range(term, _)
            | Self::Unit(term, _)
            | Self::Succeeds(term, _)
            | Self::Fact(term, ..)
            | Self::Implies(term, _)
            | Self::Comment(term, _)
            | Self::IsClass(term)
            | Self::IsProperty(term) => vec![term],
        }
    }

    /// Every term in it.
    pub fn terms(&self) -> Vec<&Term> {
        match self {
            Self::SubClass(narrow, wide) => [narrow.terms(), wide.terms()].concat(),
            Self::Domain(a, b) | Self::Range(a, b) | Self::Succeeds(a, b) | Self::Implies(a, b) => {
                vec![a, b]
            }
            Self::Fact(a, b, _) => vec![a, b],
            _ => self.about(),
        }
    }
}

/// An axiom and the triple that states it.
pub struct Found {
    pub axiom: Axiom,
    pub subject: Node,
    pub edge: usize,
    pub origin: Origin,
}

#[derive(Default)]
pub struct Axioms {
    pub found: Vec<Found>,
    /// The nodes that are classes, properties or pieces of axioms, and so are not individuals.
    pub schema_nodes: HashSet<Node>,
    pub warnings: Vec<Problem>,
}

/// OWL that says something about classes or individuals which the reasoner does not derive.
const UNSUPPORTED: [&str; 8] = [
    "inverseOf",
    "propertyChainAxiom",
    "sameAs",
    "hasKey",
    "disjointUnionOf",
    "complementOf",
    "oneOf",
    "propertyDisjointWith",
];
const SCHEMA_PREDICATES: [&str; 10] = [
    "subClassOf",
    "equivalentClass",
    "subPropertyOf",
    "equivalentProperty",
    "domain",
    "range",
    "disjointWith",
    "intersectionOf",
    "unionOf",
    "onProperty",
];

pub fn read(graph: &Graph) -> Axioms {
    let mut axioms = Axioms::default();
    for node in graph.nodes() {
        for edge in graph.edges(node) {
            let name = w3c::name(&edge.predicate);
            if name.is_some_and(|name| SCHEMA_PREDICATES.contains(&name))
                || edge.predicate.as_str() == "succeeds"
            {
                axioms.schema_nodes.extend([node].into_iter().chain(edge.node()));
            } else if edge.predicate == rdf::TYPE {
                let meta = graph
                    .term(edge)
                    .and_then(w3c::name)
                    .filter(|name| !["Thing", "NamedIndividual", "Resource"].contains(name));
                axioms.schema_nodes.extend(edge.node().into_iter().chain(meta.map(|_| node)));
            } else if edge.predicate == gl::UNIT {
                axioms.schema_nodes.insert(node);
            }
        }
    }
    for subject in graph.nodes() {
        for (index, edge) in graph.edges(subject).iter().enumerate() {
            let is_schema = || {
                axioms.schema_nodes.contains(&subject)
                    || graph.name(subject).is_some_and(Term::is_common)
            };
            match stated(graph, subject, edge, is_schema) {
                Ok(found) => axioms.found.extend(found.into_iter().map(|axiom| Found {
                    axiom,
                    subject,
                    edge: index,
                    origin: edge.origin,
                })),
                Err(cause) => {
                    let warning =
                        format!("an axiom about {} is not used: {cause}", graph.show(subject));
                    axioms.warnings.push(graph.problem(edge.origin, warning));
                }
            }
        }
    }
    axioms
}

/// The axioms that one triple states.
fn stated(
    graph: &Graph,
    subject: Node,
    edge: &Edge,
    is_schema: impl Fn() -> bool,
) -> Result<Vec<Axiom>, String> {
    let class = |node: Option<Node>| Reader { graph, budget: MAX_CLASS_SIZE }.class(node, 0);
    let named = || graph.name(subject).cloned().ok_or("it needs a name, not a blank node");
    let object = || graph.term(edge).cloned().ok_or("its object must be a named term");
    let common = edge.predicate.is_common().then(|| edge.predicate.as_str());
    Ok(match w3c::name(&edge.predicate).or(common).unwrap_or_default() {
        "subClassOf" => {
            let wide = class(edge.node())?;
            if !is_derivable(&wide) {
                return Err("a union, a range or `someValuesFrom` can define a class, with owl:equivalentClass, \
                            but nothing definite follows from being a subclass of one"
                    .into());
            }
            vec![Axiom::SubClass(class(Some(subject))?, wide)]
        }
        // A named range is read where it is used.
        "equivalentClass" if range_of(graph, subject).is_some() => vec![],
        "equivalentClass" => equivalent(class(Some(subject))?, class(edge.node())?),
        "intersectionOf" | "unionOf" if graph.name(subject).is_some() => equivalent(
            Class::Named(named()?),
            Reader { graph, budget: MAX_CLASS_SIZE }.structure(subject, 0)?,
        ),
        "onProperty" if graph.name(subject).is_some() => equivalent(
            Class::Named(named()?),
            Reader { graph, budget: MAX_CLASS_SIZE }.structure(subject, 0)?,
        ),
        "subPropertyOf" => vec![Axiom::SubProperty(named()?, object()?)],
        "equivalentProperty" => {
            vec![Axiom::SubProperty(named()?, object()?), Axiom::SubProperty(object()?, named()?)]
        }
        "domain" => vec![Axiom::Domain(named()?, object()?)],
        "range" => vec![Axiom::Range(named()?, object()?)],
        "disjointWith" => vec![Axiom::Disjoint(named()?, object()?)],
        "succeeds" => vec![Axiom::Succeeds(named()?, object()?)],
        "implies" => vec![Axiom::Implies(named()?, object()?)],
        "unit" => {
            let unit = edge.text().and_then(Unit::parse);
            vec![Axiom::Unit(
                named()?,
                unit.ok_or(
                    "its unit is none of size, bandwidth or time, such as MiB, Gbps or min",
                )?,
            )]
        }
        "capability" | "feature" | "bandwidth" | "memory" | "cores" | "disk" if is_schema() => {
            vec![Axiom::Fact(
                named()?,
                edge.predicate.clone(),
                graph.value(edge).ok_or("it has no value")?,
            )]
        }
        _ if edge.predicate == rdfs::COMMENT || edge.predicate == rdfs::LABEL => {
            let comment = graph.name(subject).filter(|_| is_schema()).zip(edge.text());
            comment
                .map(|(term, text)| Axiom::Comment(term.clone(), text.into()))
                .into_iter()
                .collect()
        }
        "type" => match (graph.term(edge).map(w3c::name), graph.name(subject)) {
            (None, _) => return Err("an individual's class must be a named one".into()),
            (
                Some(Some(
                    kind @ ("TransitiveProperty"
                    | "SymmetricProperty"
                    | "InverseFunctionalProperty"),
                )),
                _,
            ) => {
                return Err(format!("owl:{kind} is not supported"));
            }
            (Some(Some("AllDisjointClasses")), _) => {
                let members =
                    graph.edge(subject, &owl::MEMBERS).and_then(|edge| graph.list(edge, 64));
                let members: Vec<&Term> = members
                    .ok_or("it needs a list of up to 64 members")?
                    .iter()
                    .filter_map(|m| graph.term(m))
                    .collect();
                let pairs = members
                    .iter()
                    .enumerate()
                    .flat_map(|(i, a)| members[..i].iter().map(move |b| (*a, *b)));
                pairs.map(|(a, b)| Axiom::Disjoint(a.clone(), b.clone())).collect()
            }
            (Some(Some("Class")), Some(term)) => vec![Axiom::IsClass(term.clone())],
            (Some(Some(kind)), Some(term)) if kind.ends_with("Property") => {
                vec![Axiom::IsProperty(term.clone())]
            }
            _ => vec![],
        },
        name if UNSUPPORTED.contains(&name) && graph.name(subject).is_some() => {
            return Err(format!("owl:{name} is not supported"));
        }
        _ => vec![],
    })
}

/// The edge to the bounds of a numeric range, which may have been given a name.
pub fn range_of(graph: &Graph, node: Node) -> Option<&Edge> {
    let defined =
        || graph.edge(graph.edge(node, &owl::EQUIVALENT_CLASS)?.node()?, &owl::WITH_RESTRICTIONS);
    graph.edge(node, &owl::WITH_RESTRICTIONS).or_else(defined)
}

fn equivalent(a: Class, b: Class) -> Vec<Axiom> {
    vec![Axiom::SubClass(a.clone(), b.clone()), Axiom::SubClass(b, a)]
}

/// Whether belonging to `class` tells anything definite.
fn is_derivable(class: &Class) -> bool {
    match class {
        Class::Named(_) => true,
        Class::And(members) => members.is_empty() || members.iter().any(is_derivable),
        Class::Values(_, bounds) => matches!(bounds[..], [(Op::Eq, _)]),
        Class::Or(_) | Class::Some(..) => false,
    }
}

struct Reader<'a> {
    graph: &'a Graph,
    /// Blank nodes can be shared, so a small graph could otherwise spell a huge expression.
    budget: usize,
}

impl Reader<'_> {
    fn class(&mut self, node: Option<Node>, depth: usize) -> Result<Class, String> {
        let node = node.ok_or("a literal stands where a class should")?;
        self.budget = self
            .budget
            .checked_sub(1)
            .ok_or(format!("its class has more than {MAX_CLASS_SIZE} pieces"))?;
        match self.graph.name(node) {
            Some(term) if *term == owl::THING => Ok(Class::And(Vec::new())),
            Some(term) => Ok(Class::Named(term.clone())),
            None if depth > MAX_CLASS_DEPTH => {
                Err(format!("its class nests more than {MAX_CLASS_DEPTH} deep"))
            }
            None => self.structure(node, depth),
        }
    }

    fn members(&mut self, list: &Edge, depth: usize) -> Result<Vec<Class>, String> {
        let members = self.graph.list(list, MAX_CLASS_SIZE).ok_or_else(|| {
            format!("its list is broken, or has more than {MAX_CLASS_SIZE} members")
        })?;
        members.iter().map(|member| self.class(member.node(), depth + 1)).collect()
    }

    fn structure(&mut self, node: Node, depth: usize) -> Result<Class, String> {
        let graph = self.graph;
        if let Some(list) = graph.edge(node, &owl::INTERSECTION_OF) {
            return self.members(list, depth).map(Class::And);
        }
        if let Some(list) = graph.edge(node, &owl::UNION_OF) {
            return self.members(list, depth).map(Class::Or);
        }
        let property =
            graph.edge(node, &owl::ON_PROPERTY).and_then(|edge| graph.term(edge)).cloned();
        let value = graph.edge(node, &owl::HAS_VALUE).and_then(|edge| graph.value(edge));
        let filler = graph.edge(node, &owl::SOME_VALUES_FROM).and_then(Edge::node);
        match (property, value, filler) {
            (Some(property), Some(value), _) => Ok(Class::Values(property, vec![(Op::Eq, value)])),
            (Some(property), _, Some(filler)) => match self.data_range(filler)? {
                Some(bounds) => Ok(Class::Values(property, bounds)),
                None => Ok(Class::Some(property, Box::new(self.class(Some(filler), depth + 1)?))),
            },
            _ => {
                let mut names =
                    graph.edges(node).iter().filter_map(|edge| w3c::name(&edge.predicate));
                Err(match names.find(|name| !["type", "onProperty", "onClass"].contains(name)) {
                    Some(name) => format!("owl:{name} is not supported here"),
                    None => "its class is incomplete".into(),
                })
            }
        }
    }

    /// The bounds of a datatype, or `None` if the node is no datatype.
    fn data_range(&self, node: Node) -> Result<Option<Vec<(Op, Value)>>, String> {
        let graph = self.graph;
        let Some(facets) = range_of(graph, node) else {
            let plain = |term: &Term| {
                term.as_str()[1..].starts_with(xsd::NAMESPACE) || w3c::name(term) == Some("Literal")
            };
            let is_datatype = graph.name(node).is_some_and(|term| term.is_foreign() && plain(term))
                || graph.edge(node, &owl::ON_DATATYPE).is_some();
            return Ok(is_datatype.then(Vec::new));
        };
        let facets = graph.list(facets, 16).ok_or("its list of bounds is broken or too long")?;
        let bound = |edge: &Edge| {
            let op = match w3c::name(&edge.predicate) {
                Some("minInclusive") => Op::Ge,
                Some("minExclusive") => Op::Gt,
                Some("maxInclusive") => Op::Le,
                Some("maxExclusive") => Op::Lt,
                _ => return Err(format!("the facet `{}` is not supported", edge.predicate.name())),
            };
            Ok((op, graph.value(edge).ok_or("a bound has no value")?))
        };
        facets
            .iter()
            .filter_map(|facet| facet.node())
            .flat_map(|facet| graph.edges(facet))
            .map(bound)
            .collect::<Result<_, _>>()
            .map(Some)
    }
}

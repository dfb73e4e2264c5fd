//! Triples by subject, each with the place that it came from.

use crate::w3c::{rdf, xsd};
use gridlore_formats::{Description, Problem};
use gridlore_model::{Term, Value};
use oxigraph::model::{self as ox, Literal};
use std::collections::HashMap;

pub type Node = usize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Origin {
    file: u32,
    line: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Object {
    Node(Node),
    Literal(Literal),
}

#[derive(Clone, Debug)]
pub struct Edge {
    pub predicate: Term,
    pub object: Object,
    pub origin: Origin,
}

impl Edge {
    pub fn node(&self) -> Option<Node> {
        if let Object::Node(node) = self.object { Some(node) } else { None }
    }

    pub fn text(&self) -> Option<&str> {
        if let Object::Literal(literal) = &self.object { Some(literal.value()) } else { None }
    }
}

#[derive(Default)]
pub struct Graph {
    files: Vec<String>,
    /// `None` for a blank node.
    names: Vec<Option<Term>>,
    edges: Vec<Vec<Edge>>,
    by_term: HashMap<Term, Node>,
}

impl Graph {
    /// Takes a file's triples, and returns its warnings.
    pub fn add(&mut self, description: Description) -> Vec<Problem> {
        let file = self.files.len() as u32;
        self.files.push(description.file);
        let mut blanks = HashMap::new();
        let mut predicates: HashMap<ox::NamedNode, Term> = HashMap::new();
        let mut last: Option<(ox::NamedOrBlankNode, Node)> = None;
        for (triple, line) in description.triples {
            let mut object = |term: ox::Term| match term {
                ox::Term::NamedNode(iri) => Object::Node(self.named(Term::from_iri(iri.as_str()))),
                ox::Term::BlankNode(blank) => {
                    Object::Node(*blanks.entry(blank).or_insert_with(|| self.push(None)))
                }
                ox::Term::Literal(literal) => Object::Literal(literal),
            };
            if last.as_ref().is_none_or(|(subject, _)| *subject != triple.subject)
                && let Object::Node(node) = object(triple.subject.clone().into())
            {
                last = Some((triple.subject, node));
            }
            let object = object(triple.object);
            let predicate = predicates
                .entry(triple.predicate)
                .or_insert_with_key(|iri| Term::from_iri(iri.as_str()));
            if let Some((_, subject)) = last {
                self.edges[subject].push(Edge {
                    predicate: predicate.clone(),
                    object,
                    origin: Origin { file, line },
                });
            }
        }
        description.warnings
    }

    fn push(&mut self, name: Option<Term>) -> Node {
        self.names.push(name);
        self.edges.push(Vec::new());
        self.names.len() - 1
    }

    fn named(&mut self, term: Term) -> Node {
        self.find(&term).unwrap_or_else(|| {
            let node = self.push(Some(term.clone()));
            self.by_term.insert(term, node);
            node
        })
    }

    pub fn nodes(&self) -> std::ops::Range<Node> {
        0..self.names.len()
    }

    pub fn find(&self, term: &Term) -> Option<Node> {
        self.by_term.get(term).copied()
    }

    pub fn name(&self, node: Node) -> Option<&Term> {
        self.names[node].as_ref()
    }

    pub fn edges(&self, node: Node) -> &[Edge] {
        &self.edges[node]
    }

    pub fn edges_mut(&mut self, node: Node) -> &mut Vec<Edge> {
        &mut self.edges[node]
    }

    pub fn edge(&self, node: Node, predicate: &Term) -> Option<&Edge> {
        self.edges[node].iter().find(|edge| edge.predicate == *predicate)
    }

    /// The IRI that an edge leads to.
    pub fn term(&self, edge: &Edge) -> Option<&Term> {
        self.name(edge.node()?)
    }

    /// What an edge leads to, unless that is a blank node.
    pub fn value(&self, edge: &Edge) -> Option<Value> {
        let Object::Literal(literal) = &edge.object else {
            return self.term(edge).cloned().map(Value::Term);
        };
        let datatype = literal.datatype().as_str().strip_prefix(xsd::NAMESPACE).unwrap_or_default();
        let numeric = ["integer", "decimal", "double", "float", "long", "int", "short", "byte"]
            .contains(&datatype)
            || datatype.ends_with("Integer")
            || datatype.starts_with("unsigned");
        let number = literal
            .value()
            .trim()
            .parse()
            .ok()
            .filter(|number: &f64| numeric && number.is_finite());
        // Adding zero turns -0 into 0.
        Some(number.map_or_else(
            || Value::Text(literal.value().into()),
            |number| Value::Number(number + 0.0),
        ))
    }

    /// The members of the RDF list that an edge leads to, if it ends within `most` of them.
    pub fn list(&self, edge: &Edge, most: usize) -> Option<Vec<&Edge>> {
        let (mut members, mut cell) = (Vec::new(), edge.node()?);
        while self.name(cell) != Some(&rdf::NIL) {
            members.push(self.edge(cell, &rdf::FIRST).filter(|_| members.len() < most)?);
            cell = self.edge(cell, &rdf::REST)?.node()?;
        }
        Some(members)
    }

    /// Where a node is first described.
    pub fn origin(&self, node: Node) -> Origin {
        self.edges[node].iter().map(|edge| edge.origin).min().unwrap_or_default()
    }

    pub fn problem(&self, origin: Origin, cause: impl std::fmt::Display) -> Problem {
        Problem::new(
            self.files.get(origin.file as usize).map_or("", String::as_str),
            origin.line,
            cause,
        )
    }

    pub fn place(&self, origin: Origin) -> String {
        format!("{}:{}", self.files[origin.file as usize], origin.line)
    }

    /// A node as a message names it.
    pub fn show(&self, node: Node) -> String {
        self.name(node).map_or("this resource".into(), |term| format!("`{}`", term.name()))
    }
}

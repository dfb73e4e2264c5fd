//! A machine as inventories list it, and its triples.

use crate::{
    Description,
    description::{iri, number},
};
use gridlore_model::{PartKind, Term, Value, term::gl};
use oxigraph::model::{BlankNode, Literal, NamedOrBlankNode, vocab::rdf};
use std::collections::HashMap;

/// Properties and their values. The reasoner recognises classes from `gl:model` and `gl:hint`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Facts(pub Vec<(Term, Value)>);

impl Facts {
    pub fn number(mut self, property: Term, value: impl Into<Option<f64>>) -> Self {
        self.0.extend(value.into().map(|value| (property, Value::Number(value))));
        self
    }

    pub fn text<'a>(mut self, property: Term, text: impl Into<Option<&'a str>>) -> Self {
        let text = text.into().map(|text| text.split_whitespace().collect::<Vec<_>>().join(" "));
        self.0.extend(
            text.filter(|text| !text.is_empty()).map(|text| (property, Value::Text(text.into()))),
        );
        self
    }

    pub fn class(self, class: Term) -> Self {
        self.term(Term::from_iri(rdf::TYPE.as_str()), class)
    }

    pub fn term(mut self, property: Term, term: Term) -> Self {
        self.0.push((property, Value::Term(term)));
        self
    }
}

#[derive(Debug, Default)]
pub struct Machine {
    /// A name or a host range.
    pub hosts: String,
    pub facts: Facts,
    parts: Vec<(PartKind, Facts, u32)>,
}

impl Machine {
    pub fn new(hosts: &str, facts: Facts) -> Self {
        Self { hosts: hosts.into(), facts, parts: Vec::new() }
    }

    /// Adds `count` devices, to those like them if there are any.
    pub fn add(&mut self, kind: PartKind, facts: Facts, count: u32) {
        match self.parts.iter_mut().find(|(of, known, _)| *of == kind && *known == facts) {
            Some((_, _, total)) => *total = total.saturating_add(count),
            None => self.parts.push((kind, facts, count)),
        }
    }
}

/// Writes machines. Like parts share one node, which keeps a large inventory small.
#[derive(Default)]
pub struct Writer {
    parts: HashMap<(PartKind, Facts, u32), BlankNode>,
}

impl Writer {
    pub fn write(&mut self, machine: Machine, out: &mut Description) {
        let (node, naming): (NamedOrBlankNode, _) = if machine.hosts.contains(['[', ',']) {
            (out.blank().into(), gl::HOSTS)
        } else {
            (out.own(&machine.hosts).into(), gl::NAME)
        };
        out.add(node.clone(), rdf::TYPE, iri(&gl::MACHINE));
        out.add(node.clone(), iri(&naming), Literal::from(machine.hosts));
        write_facts(&node, &machine.facts, out);
        for part in machine.parts {
            let property = iri(&part.0.property());
            let shared = self.parts.entry(part).or_insert_with_key(|(_, facts, count)| {
                let blank = out.blank();
                write_facts(
                    &blank.clone().into(),
                    &facts.clone().number(gl::COUNT, f64::from(*count)),
                    out,
                );
                blank
            });
            out.add(node.clone(), property, shared.clone());
        }
    }
}

pub fn write_facts(node: &NamedOrBlankNode, facts: &Facts, out: &mut Description) {
    for (property, value) in &facts.0 {
        let object: oxigraph::model::Term = match value {
            Value::Number(value) => number(*value).into(),
            Value::Text(text) => Literal::from(text.as_str()).into(),
            Value::Term(term) => iri(term).into(),
        };
        out.add(node.clone(), iri(property), object);
    }
}

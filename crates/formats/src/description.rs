//! What a reader produces: triples, with their lines, and warnings.

use gridlore_model::{SiteName, Term, term::SITE_NAMESPACE};
use oxigraph::model::{BlankNode, Literal, NamedNode, NamedOrBlankNode, Triple, vocab::xsd};
use serde::{Deserialize, Serialize};
use std::fmt::{self, Write};

/// Something wrong in a file: an error or a warning.
#[derive(Clone, Debug, PartialEq, thiserror::Error, Serialize, Deserialize)]
pub struct Problem {
    pub file: String,
    /// From 1; 0 where the whole file is meant.
    pub line: u32,
    pub cause: String,
}

impl Problem {
    pub fn new(file: impl fmt::Display, line: u32, cause: impl fmt::Display) -> Self {
        const MAX_CAUSE: usize = 600;
        let mut cause = cause.to_string();
        // A cause quotes the file, whose values can be huge. Its two ends say what is wrong.
        if cause.len() > MAX_CAUSE {
            let cut = cause.floor_char_boundary(MAX_CAUSE / 2)
                ..cause.ceil_char_boundary(cause.len() - MAX_CAUSE / 2);
            cause.replace_range(cut, "…");
        }
        Self { file: file.to_string(), line, cause }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            0 => write!(f, "{}: {}", self.file, self.cause),
            line => write!(f, "{}:{line}: {}", self.file, self.cause),
        }
    }
}

/// One file as RDF. Its blank nodes are its own, and are numbered from 0 in order.
#[derive(Debug)]
pub struct Description {
    pub file: String,
    pub triples: Vec<(Triple, u32)>,
    pub warnings: Vec<Problem>,
    pub(crate) site: SiteName,
    /// The line of the triples that are added next.
    pub(crate) line: u32,
    blanks: u128,
}

/// The IRI of a site itself.
pub fn site_iri(site: &SiteName) -> NamedNode {
    NamedNode::new_unchecked(format!("{SITE_NAMESPACE}{site}"))
}

/// The term of `site` for any text: what an IRI cannot hold is percent-encoded.
pub fn site_term(site: &SiteName, name: &str) -> Term {
    let mut encoded = String::new();
    for c in name.chars() {
        if c.is_ascii_alphanumeric() || "-_.".contains(c) || (c.is_alphanumeric() && c < '\u{d7ff}')
        {
            encoded.push(c);
        } else {
            for byte in c.to_string().bytes() {
                let _ = write!(encoded, "%{byte:02X}");
            }
        }
    }
    Term::of_site(site, &encoded)
}

pub(crate) fn iri(term: &Term) -> NamedNode {
    NamedNode::new_unchecked(term.iri())
}

pub(crate) fn number(value: f64) -> Literal {
    let datatype = if value.fract() == 0.0 { xsd::INTEGER } else { xsd::DECIMAL };
    Literal::new_typed_literal(value.to_string(), datatype)
}

impl Description {
    pub(crate) fn new(file: &str, site: &SiteName) -> Self {
        let (file, site) = (file.into(), site.clone());
        Self { file, site, triples: Vec::new(), warnings: Vec::new(), line: 0, blanks: 0 }
    }

    pub(crate) fn own(&self, name: &str) -> NamedNode {
        iri(&site_term(&self.site, name))
    }

    pub(crate) fn blank(&mut self) -> BlankNode {
        self.blanks += 1;
        BlankNode::new_from_unique_id(self.blanks)
    }

    pub(crate) fn add(
        &mut self,
        subject: impl Into<NamedOrBlankNode>,
        predicate: impl Into<NamedNode>,
        object: impl Into<oxigraph::model::Term>,
    ) {
        self.triples.push((Triple::new(subject, predicate, object), self.line));
    }

    pub(crate) fn problem(&self, cause: impl fmt::Display) -> Problem {
        Problem::new(&self.file, self.line, cause)
    }

    pub(crate) fn warn(&mut self, cause: impl fmt::Display) {
        self.warnings.push(self.problem(cause));
    }
}

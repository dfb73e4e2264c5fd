//! The syntax of the query language. Words stay words here: an ontology gives them meaning.

mod lexer;
mod parser;

use crate::{Op, PartKind, text::printable};
pub use parser::parse;
use serde::{Deserialize, Serialize};
use std::ops::Range;

pub const MAX_QUERY_BYTES: usize = 64 * 1024;
pub const MAX_NESTING: usize = 48;

/// A range of bytes in the query.
pub type Span = Range<usize>;

#[derive(Clone, Debug, PartialEq)]
pub struct Word {
    pub text: String,
    pub span: Span,
    pub quoted: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Query {
    pub node: Node,
    pub span: Span,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Node {
    And(Vec<Query>),
    Or(Vec<Query>),
    Not(Box<Query>),
    /// A bare term: a class of machines.
    Class(Word),
    Is {
        part: PartKind,
        class: Word,
        successors: bool,
    },
    Has {
        part: PartKind,
        feature: Word,
    },
    Compare {
        part: Option<PartKind>,
        property: Word,
        op: Op,
        value: Word,
    },
}

impl Query {
    /// The conditions that the top level joins with `and`.
    pub fn clauses(&self) -> Vec<&Query> {
        match &self.node {
            Node::And(items) => items.iter().flat_map(Query::clauses).collect(),
            _ => vec![self],
        }
    }

    /// Every unquoted word that may be a term.
    pub fn terms(&self) -> Vec<&Word> {
        match &self.node {
            Node::And(items) | Node::Or(items) => items.iter().flat_map(Query::terms).collect(),
            Node::Not(inner) => inner.terms(),
            Node::Class(word) | Node::Is { class: word, .. } | Node::Has { feature: word, .. } => {
                vec![word]
            }
            Node::Compare { property, .. } => vec![property],
        }
    }
}

/// A mistake in a query, with its place.
#[derive(Clone, Debug, PartialEq, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
pub struct QueryError {
    pub message: String,
    pub span: Span,
    pub hint: Option<String>,
}

impl QueryError {
    pub fn new(message: impl Into<String>, span: &Span) -> Self {
        Self { message: message.into(), span: span.clone(), hint: None }
    }

    pub fn hint(self, hint: impl Into<Option<String>>) -> Self {
        Self { hint: hint.into(), ..self }
    }

    /// The message, the query around the place with a mark under it, and the hint.
    pub fn report(&self, query: &str) -> String {
        const CONTEXT: usize = 60;
        let flat = |text: Option<&str>| -> Vec<char> {
            printable(&text.unwrap_or_default().replace(char::is_whitespace, " ")).chars().collect()
        };
        let before = flat(query.get(..self.span.start));
        let marked = flat(query.get(self.span.clone())).len().clamp(1, CONTEXT);
        let shown = &before[before.len().saturating_sub(CONTEXT)..];
        let after = flat(query.get(self.span.start..));
        let line: String = shown.iter().chain(after.iter().take(marked + CONTEXT)).collect();
        let (column, indent, mark) =
            (before.len() + 1, " ".repeat(shown.len()), "^".repeat(marked));
        let hint = self.hint.as_ref().map(|hint| format!("\n  {hint}")).unwrap_or_default();
        format!("column {column}: {}\n  {line}\n  {indent}{mark}{hint}", self.message)
    }
}

/// The text of a condition that holds where all these do.
pub fn all_of(mut conditions: Vec<String>) -> Option<String> {
    match conditions.len() {
        0 | 1 => conditions.pop(),
        _ => Some(format!("({})", conditions.join(") and ("))),
    }
}

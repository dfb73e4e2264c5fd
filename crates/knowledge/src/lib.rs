//! The local knowledge base: a site's sources, what follows from them, and what the terms of a
//! query mean.
//!
//! Two rules join the sites' ontologies into one that no site can hijack:
//!
//! 1. What a machine *is* follows from the common ontology, its owner's axioms, and the definitions
//!    of the other sites' terms that the owner uses ([`KnowledgeBase::build`]).
//! 2. What a term *means* follows from the common ontology and its owner's axioms ([`Vocabulary`]).

mod axiom;
mod base;
mod common;
mod expand;
mod export;
mod graph;
mod links;
mod ontology;
mod reason;
mod recognise;
mod relevance;
pub mod request;
mod resolve;
mod schema;
mod shapes;
pub mod sparql;
mod storage;
pub mod terms;
mod w3c;

pub use base::KnowledgeBase;
pub use ontology::{Ontologies, Ontology};
pub use resolve::{Vocabulary, sites_named_by};

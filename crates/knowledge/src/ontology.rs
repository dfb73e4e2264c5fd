//! A site's published ontology, as another peer reads it.

use crate::{
    axiom::{self, Axiom},
    graph::Graph,
};
use gridlore_formats::Source;
use gridlore_model::{SiteName, Term};
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

pub type Ontologies = BTreeMap<SiteName, Arc<Ontology>>;

#[derive(Debug, PartialEq)]
pub struct Ontology {
    /// As N-Triples.
    pub text: Vec<u8>,
    pub(crate) axioms: Vec<Axiom>,
    /// For each of the site's own terms, the axioms about it.
    about: HashMap<Term, Vec<usize>>,
}

impl Ontology {
    /// Keeps only the axioms about `site`'s own terms, whatever else it sent. Text that does not
    /// parse defines nothing.
    pub fn read(site: &SiteName, text: Vec<u8>) -> Self {
        let (source, mut graph) = (Source::new("ontology.nt", text), Graph::default());
        if let Ok(description) = gridlore_formats::read(&source, site) {
            graph.add(description);
        }
        let mut this = Self { text: source.bytes, axioms: Vec::new(), about: HashMap::new() };
        for found in axiom::read(&graph).found {
            let own: Vec<&Term> = found
                .axiom
                .about()
                .into_iter()
                .filter(|term| term.owner().as_ref() == Some(site))
                .collect();
            own.iter().for_each(|term| {
                this.about.entry((*term).clone()).or_default().push(this.axioms.len())
            });
            if !own.is_empty() {
                this.axioms.push(found.axiom);
            }
        }
        this
    }

    pub fn terms(&self) -> impl Iterator<Item = &Term> {
        self.about.keys()
    }

    pub fn defines(&self, term: &Term) -> bool {
        self.about.contains_key(term)
    }

    /// The sites whose terms it builds on.
    pub fn uses(&self) -> BTreeSet<SiteName> {
        self.axioms.iter().flat_map(Axiom::terms).filter_map(Term::owner).collect()
    }
}

/// The axioms that define `terms` and the terms in those, each from its term's owner, and all the
/// sites that were needed for that. The terms of `except` are not looked up.
pub fn definitions<'a>(
    terms: impl IntoIterator<Item = Term>,
    ontologies: &'a Ontologies,
    except: &SiteName,
) -> (Vec<(&'a Axiom, SiteName)>, BTreeSet<SiteName>) {
    let mut pending: Vec<Term> = terms.into_iter().collect();
    let (mut seen, mut taken, mut sites) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
    while let Some(term) = pending.pop() {
        let Some(owner) = term.owner().filter(|owner| owner != except && seen.insert(term.clone()))
        else {
            continue;
        };
        if let Some(ontology) = ontologies.get(&owner) {
            for &index in ontology.about.get(&term).into_iter().flatten() {
                if taken.insert((owner.clone(), index)) {
                    pending.extend(ontology.axioms[index].terms().into_iter().cloned());
                }
            }
        }
        sites.insert(owner);
    }
    (
        taken
            .into_iter()
            .map(|(owner, index)| (&ontologies[&owner].axioms[index], owner))
            .collect(),
        sites,
    )
}

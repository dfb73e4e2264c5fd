//! Browsing and searching the global ontology.

use crate::{Vocabulary, common::COMMON, recognise::features_of, schema::Index};
use gridlore_model::{PartKind, Term, term::gl, text::fold};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Class,
    Property,
    Feature,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub term: Term,
    pub kind: Kind,
    /// A condition that uses it, if queries can.
    pub usage: Option<String>,
    pub comment: Option<String>,
    pub definitions: Vec<String>,
    pub facts: Vec<String>,
    pub wider: Vec<Term>,
    pub narrower: Vec<Term>,
    pub earlier: Vec<Term>,
    pub later: Vec<Term>,
}

impl Vocabulary<'_> {
    /// The terms that `text` names, or else those that mention it; the flag tells which. `SITE:`
    /// gives a site's terms, and no text the roots of the common ontology and all sites' terms.
    pub fn search(&self, text: &str) -> (Vec<Entry>, bool) {
        // Stand-ins for foreign terms have whole IRIs as their names.
        let of_sites: BTreeSet<&Term> = self
            .ontologies
            .values()
            .flat_map(|ontology| ontology.terms())
            .filter(|term| !term.name().contains("%3A"))
            .collect();
        let schema = &COMMON.schema;
        let common =
            schema.classes.iter().chain(&schema.properties).chain(COMMON.features.values());
        let all: Vec<&Term> = of_sites.iter().copied().chain(common).collect();
        let (site, name) = text
            .split_once(':')
            .map_or((None, text), |(site, name)| (Some(site.to_lowercase()), name));
        let name = fold(name);
        let in_scope = all.iter().copied().filter(|term| {
            site.as_ref()
                .is_none_or(|site| term.owner().is_some_and(|owner| owner.as_str() == site))
        });

        let entries =
            |terms: Vec<&Term>| terms.into_iter().map(|term| self.entry(term)).collect::<Vec<_>>();
        if site.is_none() && name.is_empty() {
            let roots: Vec<Term> = [gl::MACHINE]
                .into_iter()
                .chain(PartKind::ALL.map(PartKind::class))
                .chain([Term::common("Feature")])
                .collect();
            return (entries(roots.iter().chain(of_sites).collect()), false);
        }
        let spelled: Vec<&Term> =
            PartKind::ALL.iter().filter_map(|kind| COMMON.part_class(*kind, &name)).collect();
        let mut named: Vec<&Term> = in_scope
            .clone()
            .filter(|term| fold(term.name()) == name || spelled.contains(term))
            .collect();
        if named.iter().any(|term| term.as_str() == text) {
            named.retain(|term| term.as_str() == text || !term.is_common());
        }
        if !named.is_empty() {
            return (entries(named), true);
        }
        let mentions = |term: &&Term| {
            fold(term.name()).contains(&name)
                || self
                    .schema
                    .comments
                    .of(term)
                    .iter()
                    .any(|(comment, _)| fold(comment).contains(&name))
        };
        (entries(in_scope.filter(mentions).collect()), false)
    }

    fn entry(&self, term: &Term) -> Entry {
        let schema = &*self.schema;
        let related = |index: &Index<Term>| {
            index
                .of(term)
                .iter()
                .map(|(other, _)| other.clone())
                .collect::<BTreeSet<_>>()
                .into_iter()
                .collect::<Vec<_>>()
        };
        let kind = match () {
            () if schema.properties.contains(term) => Kind::Property,
            () if COMMON.features.values().any(|feature| feature == term) => Kind::Feature,
            () => Kind::Class,
        };
        let part = schema.part_kind(term).or(COMMON
            .vendors
            .contains(term)
            .then(|| {
                PartKind::ALL
                    .into_iter()
                    .rev()
                    .find(|kind| COMMON.part_class(*kind, term.as_str()).is_some())
            })
            .flatten());
        let usage = match (kind, part) {
            (Kind::Feature, _) => Some(format!("cpu has {term}")),
            (Kind::Class, Some(part)) => Some(format!("{} is {term}", part.word())),
            (Kind::Class, None) => {
                (*term == gl::MACHINE || !term.is_common()).then(|| term.to_string())
            }
            (Kind::Property, _) => None,
        };
        let ratings =
            schema.facts.of(term).iter().filter(|((property, _), _)| *property != gl::FEATURE);
        let mut facts: Vec<String> = ratings
            .map(|((property, value), _)| {
                schema.describe(&crate::axiom::Class::Values(
                    property.clone(),
                    vec![(gridlore_model::Op::Eq, value.clone())],
                ))
            })
            .collect();
        let features: Vec<String> = features_of(term).iter().map(Term::to_string).collect();
        facts.extend((!features.is_empty()).then(|| format!("has {}", features.join(" "))));
        facts.extend(schema.unit(term).map(|unit| format!("is a {}", unit.quantity.name())));
        let is_property = kind == Kind::Property;
        Entry {
            term: term.clone(),
            kind,
            usage,
            comment: schema
                .comments
                .of(term)
                .iter()
                .map(|(comment, _)| comment.clone())
                .max_by_key(String::len),
            definitions: schema
                .definitions
                .of(term)
                .iter()
                .map(|(class, _)| schema.describe(class))
                .collect(),
            facts,
            wider: related(if is_property { &schema.wider_properties } else { &schema.wider }),
            narrower: match term.as_str() {
                "Feature" => COMMON.features.values().cloned().collect(),
                _ => related(if is_property {
                    &schema.narrower_properties
                } else {
                    &schema.narrower
                }),
            },
            earlier: related(&schema.earlier),
            later: related(&schema.later),
        }
    }
}

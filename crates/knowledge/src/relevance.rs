//! Which sites' descriptions, and which of their triples, can matter to a SPARQL query.
//!
//! All triples about one subject come from one site, as do a machine's parts. So patterns that share
//! a subject, or are joined by `gl:cpu`, `gl:gpu` or `gl:network`, can only be met by a site that
//! uses all their classes and properties.

use crate::{
    Vocabulary,
    sparql::{self, Failure, Published},
};
use gridlore_model::{PartKind, SiteName, Term, term::gl};
use serde::{Deserialize, Serialize};
use spargebra::{
    Query,
    algebra::{
        AggregateExpression, Expression, GraphPattern, OrderExpression, PropertyPathExpression,
    },
    term::{NamedNodePattern, TermPattern, TriplePattern},
};
use std::collections::{BTreeSet, HashMap};

/// Short hashes of the classes and properties in a site's description, sorted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Fingerprints(pub Vec<u16>);

fn fingerprint(term: &Term) -> u16 {
    (gridlore_model::text::stable_hash(term.as_str().bytes()) >> 48) as u16
}

impl Fingerprints {
    pub fn of(terms: &BTreeSet<Term>) -> Self {
        Self(terms.iter().map(fingerprint).collect::<BTreeSet<_>>().into_iter().collect())
    }
}

/// What one site must have to contribute to some patterns.
#[derive(Default)]
struct Need {
    terms: Vec<Term>,
    /// The only site that can, or `Some(None)` where none can.
    site: Option<Option<SiteName>>,
    /// The predicate of the triples that it can match, and for `rdf:type` maybe the class. `None` for any.
    reads: Option<(String, Option<String>)>,
}

fn needs(query: &Query) -> Vec<Need> {
    let mut needs = Vec::new();
    match query {
        Query::Select { pattern, .. }
        | Query::Construct { pattern, .. }
        | Query::Ask { pattern, .. } => walk(pattern, &[], &mut needs),
        Query::Describe { .. } => needs.push(Need::default()),
    }
    needs
}

/// The triples that a query can match. Loading the others would be most of its time.
pub(crate) struct Wanted(Option<HashMap<String, Vec<Option<String>>>>);

impl Wanted {
    pub fn by(query: &Query) -> Self {
        let ranges = Some((format!("<{}>", gl::HOSTS.iri()), None));
        let mut reads = needs(query).into_iter().map(|need| need.reads).chain([ranges]);
        Self(reads.try_fold(HashMap::<_, Vec<_>>::new(), |mut all, read| {
            let (predicate, class) = read?;
            all.entry(predicate).or_default().push(class);
            Some(all)
        }))
    }

    /// For a line of N-Triples, as a site writes them.
    pub fn has(&self, line: &str) -> bool {
        let (Some(all), mut words) = (&self.0, line.split(' ').skip(1)) else { return true };
        let (classes, object) =
            (words.next().and_then(|predicate| all.get(predicate)), words.next());
        classes.into_iter().flatten().any(|class| class.is_none() || class.as_deref() == object)
    }
}

pub fn relevant_sites(
    query: &str,
    sites: &[(SiteName, Fingerprints)],
    ontologies: &[Published],
) -> Result<Vec<SiteName>, Failure> {
    let names: Vec<SiteName> = sites.iter().map(|(site, _)| site.clone()).collect();
    let query = sparql::parse(query, &names)?;
    let open =
        sparql::open_terms(&query, &Vocabulary::new(&names, &sparql::ontologies(ontologies)));
    let needs = needs(&query);
    let meets = |need: &Need, (site, has): &(SiteName, Fingerprints)| {
        need.site.as_ref().is_none_or(|only| only.as_ref() == Some(site))
            && need
                .terms
                .iter()
                .all(|term| open.contains(term) || has.0.binary_search(&fingerprint(term)).is_ok())
    };
    Ok(sites
        .iter()
        .filter(|site| needs.iter().any(|need| meets(need, site)))
        .map(|(site, _)| site.clone())
        .collect())
}

/// The triple patterns that every solution of `pattern` meets.
fn required(pattern: &GraphPattern) -> Vec<&TriplePattern> {
    match pattern {
        GraphPattern::Bgp { patterns } => patterns.iter().collect(),
        GraphPattern::Join { left, right } => [required(left), required(right)].concat(),
        GraphPattern::LeftJoin { left: inner, .. }
        | GraphPattern::Minus { left: inner, .. }
        | GraphPattern::Filter { inner, .. }
        | GraphPattern::Extend { inner, .. } => required(inner),
        _ => Vec::new(),
    }
}

/// `context` holds the patterns that a solution of `pattern` must be joined with to have any effect.
fn walk(pattern: &GraphPattern, context: &[&TriplePattern], needs: &mut Vec<Need>) {
    let mut expressions: Vec<&Expression> = Vec::new();
    let mut scope = Vec::new();
    match pattern {
        GraphPattern::Bgp { patterns } => {
            let all: Vec<&TriplePattern> = patterns.iter().chain(context.iter().copied()).collect();
            needs.extend(
                patterns
                    .iter()
                    .map(|pattern| Need { reads: reads(pattern), ..need(&pattern.subject, &all) }),
            );
        }
        GraphPattern::Path { subject, path, object } => path_needs(path, [subject, object], needs),
        GraphPattern::Join { left, right } => {
            // Only plain patterns take a context: an OPTIONAL inside could turn less data into more rows.
            for (side, other) in [(left, right), (right, left)] {
                let joined = if matches!(**side, GraphPattern::Bgp { .. }) {
                    [context, &required(other)].concat()
                } else {
                    Vec::new()
                };
                walk(side, &joined, needs);
            }
        }
        GraphPattern::LeftJoin { left, right, .. } | GraphPattern::Minus { left, right } => {
            scope = required(left);
            walk(left, &[], needs);
            walk(
                right,
                if matches!(**right, GraphPattern::Bgp { .. }) { &scope } else { &[] },
                needs,
            );
            if let GraphPattern::LeftJoin { expression, .. } = pattern {
                expressions.extend(expression);
            }
        }
        GraphPattern::Union { left, right } => {
            [left, right].into_iter().for_each(|side| walk(side, &[], needs))
        }
        GraphPattern::Filter { expr: expression, inner }
        | GraphPattern::Extend { inner, expression, .. } => {
            scope = required(inner);
            expressions.push(expression);
            walk(inner, &[], needs);
        }
        GraphPattern::OrderBy { inner, expression } => {
            expressions.extend(
                expression
                    .iter()
                    .map(|(OrderExpression::Asc(key) | OrderExpression::Desc(key))| key),
            );
            walk(inner, &[], needs);
        }
        GraphPattern::Group { inner, aggregates, .. } => {
            expressions.extend(aggregates.iter().filter_map(|(_, aggregate)| match aggregate {
                AggregateExpression::FunctionCall { expr, .. } => Some(expr),
                AggregateExpression::CountSolutions { .. } => None,
            }));
            walk(inner, &[], needs);
        }
        GraphPattern::Project { inner, .. }
        | GraphPattern::Distinct { inner }
        | GraphPattern::Reduced { inner }
        | GraphPattern::Slice { inner, .. } => walk(inner, &[], needs),
        GraphPattern::Values { .. } => {}
        _ => needs.push(Need::default()),
    }
    while let Some(expression) = expressions.pop() {
        use Expression as E;
        match expression {
            E::Exists(inner) => walk(
                inner,
                if matches!(**inner, GraphPattern::Bgp { .. }) { &scope } else { &[] },
                needs,
            ),
            E::Or(a, b)
            | E::And(a, b)
            | E::Equal(a, b)
            | E::SameTerm(a, b)
            | E::Greater(a, b)
            | E::GreaterOrEqual(a, b)
            | E::Less(a, b)
            | E::LessOrEqual(a, b)
            | E::Add(a, b)
            | E::Subtract(a, b)
            | E::Multiply(a, b)
            | E::Divide(a, b) => {
                expressions.extend([&**a, b]);
            }
            E::UnaryPlus(a) | E::UnaryMinus(a) | E::Not(a) => expressions.push(a),
            E::If(a, b, c) => expressions.extend([&**a, b, c]),
            E::In(a, list) => expressions.extend(list.iter().chain([&**a])),
            E::Coalesce(list) | E::FunctionCall(_, list) => expressions.extend(list),
            E::NamedNode(_) | E::Literal(_) | E::Variable(_) | E::Bound(_) => {}
        }
    }
}

/// The only site that may say anything of this node: its own term, or the site itself.
fn speaker_of(node: &Term) -> Option<SiteName> {
    node.owner().or(crate::links::site_of(node))
}

/// A path of no steps matches the node at its end if any triple has that, and with open ends every node.
fn standstill(ends: [&TermPattern; 2]) -> Need {
    let site = ends.into_iter().find_map(|end| {
        let TermPattern::NamedNode(iri) = end else { return None };
        let term = Term::from_iri(iri.as_str());
        let owner = speaker_of(&term);
        (owner.is_some() || term.is_common()).then_some(owner)
    });
    Need { site, ..Need::default() }
}

fn path_needs(path: &PropertyPathExpression, ends: [&TermPattern; 2], needs: &mut Vec<Need>) {
    use PropertyPathExpression as P;
    match path {
        P::NamedNode(property) => needs.push(Need {
            terms: vec![Term::from_iri(property.as_str())],
            site: None,
            reads: Some((property.to_string(), None)),
        }),
        P::ZeroOrMore(inner) | P::ZeroOrOne(inner) => {
            needs.push(standstill(ends));
            path_needs(inner, ends, needs)
        }
        P::Reverse(inner) | P::OneOrMore(inner) => path_needs(inner, ends, needs),
        P::Sequence(a, b) | P::Alternative(a, b) => {
            [a, b].into_iter().for_each(|inner| path_needs(inner, ends, needs))
        }
        P::NegatedPropertySet(_) => needs.push(Need::default()),
    }
}

fn reads(
    TriplePattern { predicate, object, .. }: &TriplePattern,
) -> Option<(String, Option<String>)> {
    let NamedNodePattern::NamedNode(predicate) = predicate else { return None };
    let is_class = predicate.as_str() == crate::w3c::rdf::TYPE.iri()
        && matches!(object, TermPattern::NamedNode(_));
    Some((predicate.to_string(), is_class.then(|| object.to_string())))
}

/// What the patterns that must be met at the same site as `subject` ask of it.
fn need(subject: &TermPattern, patterns: &[&TriplePattern]) -> Need {
    let predicate = |pattern: &TriplePattern| match &pattern.predicate {
        NamedNodePattern::NamedNode(iri) => Some(Term::from_iri(iri.as_str())),
        NamedNodePattern::Variable(_) => None,
    };
    let term = |end: &TermPattern| {
        if let TermPattern::NamedNode(iri) = end {
            Some(Term::from_iri(iri.as_str()))
        } else {
            None
        }
    };
    let (mut local, mut next, mut need) = (vec![subject], 0, Need::default());
    while let Some(&node) = local.get(next) {
        next += 1;
        if let Some(named) = term(node) {
            need.site = Some(speaker_of(&named));
        }
        for pattern in patterns {
            let property = predicate(pattern);
            let stays_home = property.as_ref().is_some_and(|property| {
                *property == gl::SITE
                    || PartKind::ALL.iter().any(|kind| kind.property() == *property)
            });
            for (from, to) in
                [(&pattern.subject, &pattern.object), (&pattern.object, &pattern.subject)]
            {
                if stays_home && from == node && !local.contains(&to) {
                    local.push(to);
                }
            }
            if pattern.subject == *node {
                need.terms.extend(
                    term(&pattern.object).filter(|_| property == Some(crate::w3c::rdf::TYPE)),
                );
                need.terms.extend(property);
            }
        }
    }
    need
}

//! Builds a site's knowledge base from its sources. Every change builds a new one.

use crate::{
    Ontologies,
    axiom::{self, Axiom, Axioms, Class},
    common::COMMON,
    export::Exporter,
    graph::{Edge, Graph, Object},
    links, ontology,
    reason::{Individual, Reasoner},
    schema::{MAX_ABOVE, MAX_HIERARCHY, Schema},
    shapes::Shaper,
};
use gridlore_formats::{Description, Problem, Source, host, site_term};
use gridlore_model::{
    PartKind, Shape, SiteName, Term, hostlist, term::gl, text::suggestion, topology::Topology,
};
use oxigraph::model::{Literal, Triple};
use std::collections::{BTreeMap, BTreeSet, HashSet};

/// What a site publishes of itself.
#[derive(Debug, Default)]
pub struct KnowledgeBase {
    pub shapes: Vec<Shape>,
    pub topology: Topology,
    /// The axioms about the site's own terms, as N-Triples.
    pub ontology: Vec<u8>,
    /// Its machines with all that was inferred of them, as gzipped N-Triples.
    pub description: Vec<u8>,
    /// The classes and properties in `description`.
    pub vocabulary: BTreeSet<Term>,
    /// The other sites whose ontologies it depends on.
    pub uses: BTreeSet<SiteName>,
    pub warnings: Vec<Problem>,
}

/// A site's graph, with everything inferred.
pub struct Inferred {
    pub site: SiteName,
    pub graph: Graph,
    pub schema: Schema,
    pub axioms: Axioms,
    pub individuals: Vec<Individual>,
    uses: BTreeSet<SiteName>,
    warnings: Vec<Problem>,
}

impl KnowledgeBase {
    pub fn build(
        site: &SiteName,
        sources: &[Source],
        imports: &Ontologies,
    ) -> Result<Self, Problem> {
        let mut inferred = Inferred::new(site, sources, imports)?;
        let mut warnings = std::mem::take(&mut inferred.warnings);
        let Inferred { graph, schema, individuals, .. } = &inferred;
        let shapes = Shaper::new(site, graph, schema, individuals, &mut warnings).shapes()?;
        let topology = links::topology(site, graph, individuals, &mut warnings)?;
        let exporter = Exporter::new(&inferred);
        let (ontology, (description, vocabulary)) = (exporter.ontology(), exporter.description());
        let mut said = HashSet::new();
        warnings.retain(|warning| said.insert(warning.cause.clone()));
        warnings.sort_by(|a, b| (&a.file, a.line).cmp(&(&b.file, b.line)));
        Ok(Self {
            shapes,
            topology,
            ontology,
            description,
            vocabulary,
            uses: inferred.uses,
            warnings,
        })
    }

    /// Builds the knowledge base of files that belong to no site yet. They are read as those of the
    /// site whose namespace they use most.
    pub fn inspect(sources: &[Source], fallback: &SiteName) -> Result<(SiteName, Self), Problem> {
        let mut uses: BTreeMap<SiteName, usize> = BTreeMap::new();
        let prefix = gridlore_model::term::SITE_NAMESPACE.as_bytes();
        for source in sources
            .iter()
            .filter(|source| source.bytes.windows(prefix.len()).any(|window| window == prefix))
        {
            for (triple, _) in gridlore_formats::read(source, fallback)?.triples {
                if let oxigraph::model::NamedOrBlankNode::NamedNode(subject) = triple.subject
                    && let Some(owner) = Term::from_iri(subject.as_str()).owner()
                {
                    *uses.entry(owner).or_default() += 1;
                }
            }
        }
        let site = uses
            .into_iter()
            .max_by_key(|(_, count)| *count)
            .map_or(fallback.clone(), |(site, _)| site);
        Ok((site.clone(), Self::build(&site, sources, &Ontologies::new())?))
    }

    pub fn machines(&self) -> u64 {
        self.shapes.iter().map(|shape| shape.names.len() as u64).sum()
    }
}

impl Inferred {
    pub fn new(site: &SiteName, sources: &[Source], imports: &Ontologies) -> Result<Self, Problem> {
        let (probed, loaded): (Vec<&Source>, Vec<&Source>) =
            sources.iter().partition(|source| host::is_probed(source));
        let (mut graph, mut warnings) = (Graph::default(), Vec::new());
        for source in loaded {
            warnings.extend(graph.add(gridlore_formats::read_knowing(source, site, &*COMMON)?));
        }
        for source in probed {
            let mut description = gridlore_formats::read(source, site)?;
            keep_unstated(&graph, &mut description);
            warnings.extend(graph.add(description));
        }
        single_out_hosts(site, &mut graph);

        let mut axioms = axiom::read(&graph);
        warnings.append(&mut axioms.warnings);
        let mut used: BTreeMap<&Term, _> = BTreeMap::new();
        for edge in graph.nodes().flat_map(|node| graph.edges(node)) {
            let is_news = |term: &&Term| {
                !term.is_foreign()
                    && term.owner().as_ref() != Some(site)
                    && !COMMON.terms.contains(*term)
            };
            for term in
                [Some(&edge.predicate), graph.term(edge)].into_iter().flatten().filter(is_news)
            {
                used.entry(term).or_insert(edge.origin);
            }
        }
        let subjects = axioms.found.iter().flat_map(|found| found.axiom.about());
        let (imported, uses) =
            ontology::definitions(used.keys().copied().chain(subjects).cloned(), imports, site);
        for (term, origin) in used {
            let known: Vec<&str> = match term.owner().map(|owner| imports.get(&owner)) {
                None => {
                    COMMON.terms.iter().filter(|term| term.is_common()).map(Term::as_str).collect()
                }
                Some(Some(ontology)) if !ontology.defines(term) => {
                    ontology.terms().map(Term::as_str).collect()
                }
                Some(_) => continue,
            };
            let owner = term
                .owner()
                .map_or("the common ontology".into(), |owner| format!("the ontology of {owner}"));
            let hint = suggestion(term.as_str(), known);
            warnings.push(
                graph.problem(origin, format!("{owner} has no term `{}`{hint}", term.name())),
            );
        }

        let mut schema = COMMON.schema.clone();
        imported.into_iter().for_each(|(axiom, owner)| schema.add(axiom, &Some(owner)));
        axioms.found.iter().for_each(|found| schema.add(&found.axiom, &Some(site.clone())));
        check_depth(&graph, &axioms, &schema)?;
        for found in &axioms.found {
            warnings.extend(
                fault(&found.axiom, &schema).map(|cause| graph.problem(found.origin, cause)),
            );
        }
        let Reasoner { individuals, warnings: more, .. } =
            Reasoner::run(site, &graph, &schema, &axioms.schema_nodes)?;
        warnings.extend(more);
        Ok(Self { site: site.clone(), graph, schema, axioms, individuals, uses, warnings })
    }
}

/// Leaves of the probed host only what the admin's own description of it does not state.
fn keep_unstated(graph: &Graph, probed: &mut Description) {
    let naming =
        probed.triples.iter().find(|(triple, _)| triple.predicate.as_str() == gl::NAME.iri());
    let Some((Triple { subject: host, object: name, .. }, _)) =
        naming.cloned().filter(|(triple, _)| names_machine(graph, &triple.object))
    else {
        return;
    };
    let own = graph
        .find(&Term::from_iri(host.to_string().trim_matches(['<', '>'])))
        .map(|node| graph.edges(node));
    // With properties of its own in play, there is no telling here what it states.
    let is_mapped = |edge: &Edge| {
        graph.find(&edge.predicate).is_some_and(|property| {
            graph.edges(property).iter().any(|edge| {
                edge.predicate.name().ends_with("PropertyOf")
                    || edge.predicate.name() == "equivalentProperty"
            })
        })
    };
    let is_named = |edges: &&[Edge]| {
        edges.iter().any(|edge| {
            edge.predicate == gl::NAME
                && matches!(&edge.object, Object::Literal(own) if name == own.clone().into())
        })
    };
    let Some(own) = own.filter(is_named).filter(|edges| !edges.iter().any(is_mapped)) else {
        return probed.triples.clear();
    };
    let stated = own.iter().map(|edge| {
        if edge.predicate == gl::GPUS {
            PartKind::Gpu.property().iri()
        } else {
            edge.predicate.iri()
        }
    });
    let stated: HashSet<String> = stated.collect();
    probed.triples.retain(|(triple, _)| {
        triple.subject != host || !stated.contains(triple.predicate.as_str())
    });
}

/// Refuses hierarchies so deep that walking them would take any peer too long.
fn check_depth(graph: &Graph, axioms: &Axioms, schema: &Schema) -> Result<(), Problem> {
    let (mut total, mut seen) = (0, HashSet::new());
    for found in &axioms.found {
        let (term, index) = match &found.axiom {
            Axiom::SubClass(Class::Named(term), _) => (term, &schema.wider),
            Axiom::SubProperty(term, _) => (term, &schema.wider_properties),
            Axiom::Succeeds(term, _) => (term, &schema.earlier),
            _ => continue,
        };
        let above = if seen.insert((term, std::ptr::from_ref(index))) {
            index.closure(term).take(MAX_ABOVE + 2).count() - 1
        } else {
            0
        };
        total += above;
        if above > MAX_ABOVE || total > MAX_HIERARCHY {
            let cause = format!(
                "at most {MAX_ABOVE} terms may be above one, and {MAX_HIERARCHY} above all together; `{}` passes that",
                term.name()
            );
            return Err(graph.problem(found.origin, cause));
        }
    }
    Ok(())
}

fn names_machine(graph: &Graph, name: &oxigraph::model::Term) -> bool {
    let oxigraph::model::Term::Literal(name) = name else { return false };
    graph.nodes().flat_map(|node| graph.edges(node)).any(|edge| match edge.text() {
        Some(text) if edge.predicate == gl::NAME => text == name.value(),
        Some(hosts) if edge.predicate == gl::HOSTS => {
            hostlist::expand(hosts).is_ok_and(|hosts| hosts.iter().any(|host| host == name.value()))
        }
        _ => false,
    })
}

/// Takes out of each host range the machines that another file says more about, by their IRIs.
fn single_out_hosts(site: &SiteName, graph: &mut Graph) {
    let is_nameless = |node| {
        !graph.edges(node).is_empty()
            && graph.edge(node, &gl::NAME).is_none()
            && graph.edge(node, &gl::HOSTS).is_none()
    };
    let annotated = graph.nodes().filter(|node| {
        graph.name(*node).is_some_and(|term| term.owner().as_ref() == Some(site))
            && is_nameless(*node)
    });
    let mut annotated: HashSet<_> = annotated.collect();
    for range in graph.nodes() {
        let hosts = graph
            .edge(range, &gl::HOSTS)
            .filter(|_| !annotated.is_empty())
            .and_then(|edge| hostlist::expand(edge.text()?).ok());
        let Some(mut hosts) = hosts else { continue };
        let (before, edges) = (hosts.len(), graph.edges(range).to_vec());
        hosts.retain(|host| {
            let Some(node) =
                graph.find(&site_term(site, host)).filter(|node| annotated.remove(node))
            else {
                return true;
            };
            graph.edges_mut(node).extend(edges.iter().cloned().map(|mut edge| {
                if edge.predicate == gl::HOSTS {
                    (edge.predicate, edge.object) =
                        (gl::NAME, Object::Literal(Literal::from(host.as_str())));
                }
                edge
            }));
            false
        });
        if hosts.is_empty() {
            graph.edges_mut(range).clear();
        } else if hosts.len() < before {
            let rest = Literal::from(hostlist::fold(hosts.iter().map(String::as_str)).join(","));
            graph
                .edges_mut(range)
                .iter_mut()
                .filter(|edge| edge.predicate == gl::HOSTS)
                .for_each(|edge| edge.object = Object::Literal(rest.clone()));
        }
    }
}

/// What is contradictory or unusable in an axiom, given all the others.
fn fault(axiom: &Axiom, schema: &Schema) -> Option<String> {
    match axiom {
        Axiom::SubClass(narrow, wide) => {
            let disjoint = narrow.named().and_then(|class| {
                let above: BTreeSet<Term> = schema.wider.closure(class).collect();
                let (a, b) = above.iter().find_map(|a| {
                    Some((a, &schema.disjoint.of(a).iter().find(|(b, _)| above.contains(b))?.0))
                })?;
                Some(format!(
                    "contradiction: nothing can be a {class}, because {a} and {b} are disjoint"
                ))
            });
            let unusable = (narrow.named().is_none()
                && wide.named().is_none()
                && !matches!(narrow, Class::Or(_))
                && !matches!(wide, Class::And(_)))
            .then(|| "an axiom is not used: one of its sides must be a named class".to_owned());
            disjoint.or(unusable).or_else(|| bad_bounds(narrow, schema))
        }
        Axiom::SubProperty(narrow, wide) => {
            let (own, above) = (schema.unit(narrow)?.quantity, schema.unit(wide)?.quantity);
            (own != above).then(|| {
                format!(
                    "contradiction: {narrow} is a {}, but {wide} is a {}",
                    own.name(),
                    above.name()
                )
            })
        }
        _ => None,
    }
}

fn bad_bounds(class: &Class, schema: &Schema) -> Option<String> {
    match class {
        Class::Named(_) => None,
        Class::And(members) | Class::Or(members) => {
            members.iter().find_map(|member| bad_bounds(member, schema))
        }
        Class::Some(_, filler) => bad_bounds(filler, schema),
        Class::Values(property, bounds) => match schema.bounds(property, bounds) {
            Err(cause) => Some(format!("a bound on {property} is not used: {cause}")),
            Ok(bounds) => {
                use gridlore_model::{Op, matcher::compares};
                let mut lower = bounds.iter().filter(|(op, _)| matches!(op, Op::Ge | Op::Gt));
                let is_empty = lower.any(|(_, low)| {
                    bounds.iter().any(|(op, high)| {
                        matches!(op, Op::Le | Op::Lt) && !compares(low, *op, high)
                    })
                });
                is_empty.then(|| format!("contradiction: nothing {}", schema.describe(class)))
            }
        },
    }
}

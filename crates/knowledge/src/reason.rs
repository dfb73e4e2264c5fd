//! The reasoner: forward chaining over a site's individuals until nothing new follows.

use crate::{
    axiom::Class,
    graph::{Edge, Graph, Node, Origin},
    recognise::{Recognised, recognise},
    schema::{MAX_ABOVE, Measure, Schema},
    w3c::{self, rdf},
};
use gridlore_formats::{Problem, site_iri, site_term};
use gridlore_model::{
    PartKind, SiteName, Term, Value,
    matcher::compares,
    shape::{Author, Reason},
    term::gl,
};
use std::{
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    rc::Rc,
};

/// The most classes that one machine or part may fall under.
pub const MAX_CLASSES: usize = 1024;

#[derive(Clone, Debug)]
pub struct Fact {
    pub property: Term,
    pub value: Value,
    pub reason: Reason,
    pub origin: Origin,
    /// The ontology's word on a class, not a statement about this individual.
    inherited: bool,
}

#[derive(Clone, Default)]
pub struct Individual {
    pub classes: BTreeMap<Term, Reason>,
    /// For each class that it succeeds, the class by which it does.
    pub succeeds: BTreeMap<Term, (Term, Author)>,
    pub facts: Vec<Fact>,
    pub links: Vec<(Term, Node)>,
    /// The class made for a model that the common ontology lacks.
    pub unlisted: Option<Term>,
    recognised: bool,
}

impl Individual {
    pub fn is(&self, class: &Term) -> bool {
        self.classes.contains_key(class)
    }

    pub fn facts_of(&self, property: Term) -> impl Iterator<Item = &Fact> {
        self.facts.iter().filter(move |fact| fact.property == property)
    }

    pub fn texts(&self, property: Term) -> impl Iterator<Item = &str> {
        self.facts_of(property).filter_map(|fact| fact.value.text())
    }

    /// A property's one number: what was stated outright, or else the least.
    pub fn number(&self, property: Term) -> Option<f64> {
        self.facts_of(property)
            .min_by_key(|fact| (fact.reason != Reason::Stated, &fact.value))?
            .value
            .number()
    }

    pub fn linked(&self, property: Term) -> impl Iterator<Item = Node> {
        self.links.iter().filter(move |(by, _)| *by == property).map(|(_, node)| *node)
    }

    pub fn count(&self) -> f64 {
        self.number(gl::COUNT).unwrap_or(1.0)
    }

    fn add(&mut self, fact: Fact) {
        // Only short lists are searched: a repeat in a long one is dropped when shapes are made.
        if self.facts.len() > 256
            || !self
                .facts
                .iter()
                .any(|known| known.property == fact.property && known.value == fact.value)
        {
            self.facts.push(fact);
        }
    }
}

/// The values that a part is recognised by.
type Naming = Vec<(Term, Value)>;

/// A property, with everything above it.
struct Lineage {
    measure: Measure,
    properties: Vec<(Term, Reason)>,
}

pub struct Reasoner<'a> {
    site: &'a SiteName,
    graph: &'a Graph,
    schema: &'a Schema,
    pub individuals: Vec<Individual>,
    pub warnings: Vec<Problem>,
    lineages: HashMap<Term, Rc<Lineage>>,
    recognised: HashMap<(PartKind, Naming), Rc<Recognised>>,
}

impl<'a> Reasoner<'a> {
    pub fn run(
        site: &'a SiteName,
        graph: &'a Graph,
        schema: &'a Schema,
        schema_nodes: &HashSet<Node>,
    ) -> Result<Self, Problem> {
        let individuals = vec![Individual::default(); graph.nodes().len()];
        let mut this = Self {
            site,
            graph,
            schema,
            individuals,
            warnings: Vec::new(),
            lineages: HashMap::new(),
            recognised: HashMap::new(),
        };
        let is_individual = |node: &Node| {
            !schema_nodes.contains(node) && !graph.name(*node).is_some_and(Term::is_common)
        };
        let mut queue: VecDeque<Node> = graph.nodes().filter(is_individual).collect();
        // Stated classes go first, so that an explanation starts from one where it can.
        for &node in &queue {
            let classes = graph
                .edges(node)
                .iter()
                .filter(|edge| edge.predicate == rdf::TYPE)
                .filter_map(|edge| graph.term(edge));
            for class in classes.filter(|class| w3c::name(class).is_none()) {
                this.classify(node, class.clone(), Reason::Stated)?;
            }
        }
        let mut parents = vec![Vec::new(); graph.nodes().len()];
        for &node in &queue {
            for edge in graph.edges(node).iter().filter(|edge| edge.predicate != rdf::TYPE) {
                this.state(node, edge)?;
                edge.node().into_iter().for_each(|child| parents[child].push(node));
            }
            let links = &mut this.individuals[node].links;
            links.sort();
            links.dedup();
        }

        let mut rules = Vec::new();
        for class in &schema.classes {
            for (definition, by) in schema.definitions.of(class) {
                let reason = Reason::Defined(schema.describe(definition).into(), by.clone());
                rules.push((in_base_units(definition, schema), class, reason));
            }
        }
        let mut queued = vec![true; graph.nodes().len()];
        while let Some(node) = queue.pop_front() {
            queued[node] = false;
            let size = |individual: &Individual| (individual.classes.len(), individual.facts.len());
            let before = size(&this.individuals[node]);
            loop {
                let known = this.individuals[node].classes.len();
                this.recognise(node)?;
                for part in this.link_inherited_parts(node)? {
                    parents[part].push(node);
                    queue.push_back(part);
                }
                this.inherit(node);
                for (definition, class, reason) in &rules {
                    if !this.individuals[node].is(class) && this.meets(node, definition) {
                        this.classify(node, (*class).clone(), reason.clone())?;
                    }
                }
                if this.individuals[node].classes.len() == known {
                    break;
                }
            }
            if size(&this.individuals[node]) != before {
                queue.extend(
                    parents[node]
                        .iter()
                        .filter(|parent| !std::mem::replace(&mut queued[**parent], true)),
                );
            }
        }
        Ok(this)
    }

    fn classify(&mut self, node: Node, class: Term, reason: Reason) -> Result<(), Problem> {
        let classes = &mut self.individuals[node].classes;
        let mut pending = VecDeque::from([(class, reason)]);
        while let Some((class, reason)) = pending.pop_front() {
            if classes.contains_key(&class) {
                continue;
            }
            let wider =
                self.schema.wider.of(&class).iter().filter(|(wider, _)| w3c::name(wider).is_none());
            pending.extend(
                wider.map(|(wider, by)| (wider.clone(), Reason::From(class.clone(), by.clone()))),
            );
            classes.insert(class, reason);
            if classes.len() > MAX_CLASSES {
                let cause = format!(
                    "{} falls under more than {MAX_CLASSES} classes",
                    self.graph.show(node)
                );
                return Err(self.graph.problem(self.graph.origin(node), cause));
            }
        }
        Ok(())
    }

    fn lineage(&mut self, property: &Term) -> Rc<Lineage> {
        let schema = self.schema;
        let lineage = self.lineages.entry(property.clone()).or_insert_with(|| {
            let reason = |by: Option<&Author>| {
                by.map_or(Reason::Stated, |by| Reason::From(property.clone(), by.clone()))
            };
            let properties = schema
                .wider_properties
                .walk(property)
                .take(MAX_ABOVE)
                .map(|(wider, by)| (wider, reason(by)));
            Rc::new(Lineage { measure: schema.measure(property), properties: properties.collect() })
        });
        lineage.clone()
    }

    fn state(&mut self, node: Node, edge: &Edge) -> Result<(), Problem> {
        let (graph, schema) = (self.graph, self.schema);
        let lineage = self.lineage(&edge.predicate);
        let value = graph.value(edge).map(|value| lineage.measure.read(&value)).transpose();
        let value = value.map_err(|cause| {
            graph.problem(edge.origin, format!("`{}`: {cause}", edge.predicate.name()))
        })?;
        for (property, reason) in &lineage.properties {
            for (class, by) in schema.domains.of(property) {
                self.classify(
                    node,
                    class.clone(),
                    Reason::Defined(format!("has a {property}").into(), by.clone()),
                )?;
            }
            if let Some(object) = edge.node() {
                self.individuals[node].links.push((property.clone(), object));
                for (class, by) in schema.ranges.of(property) {
                    if !self.individuals[object].is(class) {
                        self.classify(
                            object,
                            class.clone(),
                            Reason::Defined(
                                format!("is listed under {property}").into(),
                                by.clone(),
                            ),
                        )?;
                    }
                }
            }
            if let Some(value) = value.clone() {
                let (property, reason) = (property.clone(), reason.clone());
                self.individuals[node].add(Fact {
                    property,
                    value,
                    reason,
                    origin: edge.origin,
                    inherited: false,
                });
            }
        }
        Ok(())
    }

    fn recognise(&mut self, node: Node) -> Result<(), Problem> {
        let part = &mut self.individuals[node];
        let kind = PartKind::ALL.into_iter().find(|kind| part.is(&kind.class()));
        let Some(kind) = kind
            .filter(|kind| !kind.is_storage() && !std::mem::replace(&mut part.recognised, true))
        else {
            return Ok(());
        };
        let naming = part
            .facts
            .iter()
            .filter(|fact| [gl::MODEL, gl::HINT, gl::FLAGS].contains(&fact.property));
        let naming: Vec<_> =
            naming.map(|fact| (fact.property.clone(), fact.value.clone())).collect();
        if naming.is_empty() {
            return Ok(());
        }
        let model = part.texts(gl::MODEL).next().map(str::to_owned);
        let found = self.recognised.entry((kind, naming)).or_insert_with(|| {
            let hints: Vec<&str> = part.texts(gl::HINT).collect();
            Rc::new(recognise(kind, model.as_deref(), &hints, part.texts(gl::FLAGS).next()))
        });
        let (found, origin) = (found.clone(), self.graph.origin(node));
        let fact =
            |property, value, reason| Fact { property, value, reason, origin, inherited: false };
        if let Some((property, amount)) =
            found.amount.clone().filter(|(property, _)| part.number(property.clone()).is_none())
        {
            part.add(fact(
                property,
                Value::Number(amount),
                Reason::Recognised(model.as_deref().unwrap_or_default().into()),
            ));
        }
        for feature in &found.features {
            part.add(fact(gl::FEATURE, Value::Term(feature.clone()), Reason::Stated));
        }
        for (class, text) in &found.classes {
            self.classify(node, class.clone(), Reason::Recognised(text.into()))?;
        }
        if let Some(model) = model.filter(|_| !found.fully) {
            let words: Vec<&str> = model
                .split(|c: char| !c.is_alphanumeric())
                .filter(|word| !word.is_empty())
                .take(16)
                .collect();
            let class = site_term(self.site, &words.join("_"));
            self.individuals[node].unlisted = Some(class.clone());
            self.classify(node, class, Reason::Stated)?;
        }
        Ok(())
    }

    /// Gives an individual the parts that `owl:hasValue` gives its classes, and returns the new ones.
    fn link_inherited_parts(&mut self, node: Node) -> Result<Vec<Node>, Problem> {
        let (schema, this) = (self.schema, &self.individuals[node]);
        let facts = this.classes.keys().flat_map(|class| schema.facts.of(class));
        let parts = facts.filter_map(|((property, value), _)| {
            let Value::Term(part) = value else { return None };
            let part = self.graph.find(part).filter(|_| *property != gl::FEATURE)?;
            let kind = PartKind::ALL.into_iter().find(|kind| {
                schema.wider_properties.closure(property).any(|wider| wider == kind.property())
            })?;
            (!this.links.contains(&(kind.property(), part))).then_some((kind, part))
        });
        let parts: std::collections::BTreeSet<_> = parts.collect();
        for &(kind, part) in &parts {
            self.individuals[node].links.push((kind.property(), part));
            self.classify(part, kind.class(), Reason::Stated)?;
        }
        Ok(parts.into_iter().map(|(_, part)| part).collect())
    }

    /// Works out anew what an individual has by virtue of its classes and its parts.
    fn inherit(&mut self, node: Node) {
        let (schema, origin) = (self.schema, self.graph.origin(node));
        let this = &self.individuals[node];
        let mut succeeds = BTreeMap::new();
        let mut inherited: Vec<(&Term, &Term, &Value, &Author)> = Vec::new();
        for class in this.classes.keys() {
            inherited.extend(
                schema
                    .facts
                    .of(class)
                    .iter()
                    .map(|((property, value), by)| (class, property, value, by)),
            );
            let Some((_, by)) = schema.earlier.of(class).first() else { continue };
            for earlier in schema.earlier.closure(class).skip(1) {
                let facts =
                    schema.wider.closure(&earlier).flat_map(|wider| schema.facts.of(&wider));
                let features = facts.filter(|((property, _), _)| *property == gl::FEATURE);
                inherited
                    .extend(features.map(|((property, value), by)| (class, property, value, by)));
                succeeds.entry(earlier).or_insert((class.clone(), by.clone()));
            }
        }
        let mut facts = Vec::new();
        for &(class, property, value, by) in &inherited {
            let is_rating = property.is_common() && value.number().is_some();
            let outranked = inherited.iter().any(|(other, same, ..)| {
                is_rating
                    && *same == property
                    && schema.is_under(other, class)
                    && !schema.is_under(class, other)
            });
            let values = match (value, schema.measure(property).read(value)) {
                _ if outranked => continue,
                (Value::Term(feature), _) => {
                    schema.implied.closure(feature).map(Value::Term).collect()
                }
                (_, value) => Vec::from_iter(value),
            };
            for property in schema.wider_properties.closure(property) {
                facts.extend(values.iter().map(|value| {
                    (property.clone(), value.clone(), Reason::From(class.clone(), by.clone()))
                }));
            }
        }
        let gpus = this
            .linked(PartKind::Gpu.property())
            .map(|gpu| self.individuals[gpu].count())
            .reduce(|a, b| a + b);
        if this.is(&gl::MACHINE) {
            facts.push((gl::GPUS, Value::Number(gpus.unwrap_or(0.0)), Reason::Stated));
            facts.push((
                gl::SITE,
                Value::Term(Term::from_iri(site_iri(self.site).as_str())),
                Reason::Stated,
            ));
        }

        let this = &mut self.individuals[node];
        this.succeeds = succeeds;
        this.facts.retain(|fact| !fact.inherited);
        for (property, value, reason) in facts {
            let stated =
                this.facts.iter().position(|fact| fact.property == property && !fact.inherited);
            match stated {
                // A model's capability is a fact about the model, and inventories get it wrong.
                Some(index) if property == gl::CAPABILITY && this.facts[index].value != value => {
                    let wrong = this.facts.remove(index);
                    let cause = format!(
                        "capability {} is stated, but this model has {value}, which is used",
                        wrong.value
                    );
                    self.warnings.push(self.graph.problem(wrong.origin, cause));
                }
                Some(_) if value.number().is_some() && property.is_common() => continue,
                _ => {}
            }
            this.add(Fact { property, value, reason, origin, inherited: true });
        }
    }

    fn meets(&self, node: Node, class: &Class) -> bool {
        let this = &self.individuals[node];
        match class {
            Class::Named(term) => this.is(term),
            Class::And(members) => members.iter().all(|member| self.meets(node, member)),
            Class::Or(members) => members.iter().any(|member| self.meets(node, member)),
            Class::Some(property, filler) => {
                this.linked(property.clone()).any(|linked| self.meets(linked, filler))
            }
            Class::Values(property, bounds) => this
                .facts_of(property.clone())
                .any(|fact| bounds.iter().all(|(op, bound)| compares(&fact.value, *op, bound))),
        }
    }
}

fn in_base_units(class: &Class, schema: &Schema) -> Class {
    let each =
        |members: &[Class]| members.iter().map(|member| in_base_units(member, schema)).collect();
    match class {
        Class::Named(_) => class.clone(),
        Class::And(members) => Class::And(each(members)),
        Class::Or(members) => Class::Or(each(members)),
        Class::Some(property, filler) => {
            Class::Some(property.clone(), Box::new(in_base_units(filler, schema)))
        }
        Class::Values(property, bounds) => match schema.bounds(property, bounds) {
            Ok(bounds) => Class::Values(property.clone(), bounds),
            Err(_) => Class::Or(Vec::new()),
        },
    }
}

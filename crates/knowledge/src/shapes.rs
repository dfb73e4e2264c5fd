//! Checks the machines that the reasoner found, and groups them into shapes.

use crate::{
    axiom::Class,
    graph::{Graph, Node, Origin},
    reason::Individual,
    schema::Schema,
    storage,
};
use gridlore_formats::{Problem, site_iri};
use gridlore_model::{
    Part, PartKind, Shape, SiteName, Term, Thing, Value,
    hostlist::{self, MAX_HOSTS, MAX_NAME_BYTES},
    matcher::compares,
    shape::{MAX_GPUS, MAX_PARTS, Reason},
    term::gl,
    why::successors_of,
};
use smol_str::SmolStr;
use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

/// The most that the values of one machine or part may hold, so that any shape fits a record.
const MAX_THING_BYTES: usize = 64 * 1024;

/// Properties that a shape keeps elsewhere, or that only serve recognition.
static NOT_KEPT: [Term; 4] = [gl::HOSTS, gl::HINT, gl::FLAGS, gl::SITE];
static BUILTIN: [Term; 4] = [gl::CORES, gl::MEMORY, gl::DISK, gl::GPUS];
static SINGLE: [Term; 8] =
    [gl::SIZE, gl::CORES, gl::MEMORY, gl::DISK, gl::GPUS, gl::COUNT, gl::CAPABILITY, gl::BANDWIDTH];

pub struct Shaper<'a> {
    site: &'a SiteName,
    graph: &'a Graph,
    schema: &'a Schema,
    individuals: &'a [Individual],
    warnings: &'a mut Vec<Problem>,
    things: HashSet<Arc<Thing>>,
    parts: HashMap<Node, Arc<Thing>>,
    leads_to_part: HashSet<Term>,
    /// The site itself, whose storage every machine has.
    whole_site: Option<&'a Individual>,
}

/// The names of a machine, or of the machines that one node stands for.
pub fn names(graph: &Graph, node: Node, machine: &Individual) -> Result<Vec<SmolStr>, Problem> {
    if let Some(hosts) = machine.facts_of(gl::HOSTS).next() {
        let names = hostlist::expand(&hosts.value.to_string());
        let names = names.map_err(|error| {
            graph.problem(hosts.origin, format!("hosts `{}`: {error}", hosts.value))
        })?;
        return Ok(names.into_iter().map(Into::into).collect());
    }
    let stated =
        machine.facts_of(gl::NAME).min_by_key(|fact| (fact.reason != Reason::Stated, &fact.value));
    let name = stated
        .map(|fact| fact.value.to_string())
        .or(graph.name(node).map(|term| term.name().into()));
    match name.as_deref().map(str::trim) {
        Some(name) if (1..=MAX_NAME_BYTES).contains(&name.len()) => Ok(vec![name.into()]),
        _ => Err(graph.problem(
            graph.origin(node),
            format!("a machine needs a gl:name of 1 to {MAX_NAME_BYTES} bytes"),
        )),
    }
}

impl<'a> Shaper<'a> {
    pub fn new(
        site: &'a SiteName,
        graph: &'a Graph,
        schema: &'a Schema,
        individuals: &'a [Individual],
        warnings: &'a mut Vec<Problem>,
    ) -> Self {
        let leads_to_part = PartKind::ALL
            .iter()
            .flat_map(|kind| schema.narrower_properties.closure(&kind.property()))
            .collect();
        Self {
            site,
            graph,
            schema,
            individuals,
            warnings,
            things: HashSet::new(),
            parts: HashMap::new(),
            whole_site: graph
                .find(&Term::from_iri(site_iri(site).as_str()))
                .map(|node| &individuals[node]),
            leads_to_part,
        }
    }

    pub fn shapes(mut self) -> Result<Vec<Shape>, Problem> {
        let graph = self.graph;
        let mut described: HashMap<SmolStr, Origin> = HashMap::new();
        let (mut shapes, mut places) = (Vec::new(), HashMap::new());
        for (node, machine) in self.individuals.iter().enumerate() {
            let origin = graph.origin(node);
            if !machine.is(&gl::MACHINE) {
                if machine.facts_of(gl::CORES).next().is_some()
                    && !machine.is(&PartKind::Gpu.class())
                    && !machine.is(&PartKind::Cpu.class())
                {
                    self.warn(
                        origin,
                        format!(
                            "{} has cores but is not a gl:Machine, so it is not offered",
                            graph.show(node)
                        ),
                    );
                }
                continue;
            }
            let names = names(graph, node, machine)?;
            for name in &names {
                if let Some(other) = described.insert(name.clone(), origin) {
                    let cause = format!(
                        "the machine `{name}` is also described at {}",
                        graph.place(other.min(origin))
                    );
                    return Err(graph.problem(other.max(origin), cause));
                }
            }
            if described.len() > MAX_HOSTS {
                return Err(graph
                    .problem(origin, format!("a site may describe at most {MAX_HOSTS} machines")));
            }
            let shape = self.shape(node)?;
            // Things are interned, so their addresses tell them apart.
            let parts: Vec<_> = shape
                .parts
                .iter()
                .map(|part| (part.kind, part.count, Arc::as_ptr(&part.thing)))
                .collect();
            let key = (shape.cores, shape.memory, shape.disk, Arc::as_ptr(&shape.thing), parts);
            let place = *places.entry(key).or_insert_with(|| {
                shapes.push(shape);
                shapes.len() - 1
            });
            shapes[place].names.extend(names);
        }
        shapes
            .iter_mut()
            .for_each(|shape| shape.names.sort_by(|a, b| hostlist::natural_order(a, b)));
        shapes.sort_by(|a, b| hostlist::natural_order(&a.names[0], &b.names[0]));
        Ok(shapes)
    }

    fn warn(&mut self, origin: Origin, cause: String) {
        self.warnings.push(self.graph.problem(origin, cause));
    }

    fn shape(&mut self, node: Node) -> Result<Shape, Problem> {
        let (graph, machine) = (self.graph, &self.individuals[node]);
        let (origin, thing) = (graph.origin(node), self.thing(node, true)?);
        let mut parts: Vec<Part> = Vec::new();
        for kind in PartKind::ALL {
            let owners = [machine].into_iter().chain(self.whole_site.filter(|_| kind.is_storage()));
            let mut misstated = owners
                .clone()
                .flat_map(|owner| owner.facts_of(kind.property()))
                .filter(|fact| match &fact.value {
                    Value::Term(term) => self.schema.classes.contains(term),
                    _ => true,
                });
            if let Some(fact) = misstated.next() {
                let (word, example) = (kind.word(), kind.class());
                let cause = format!(
                    "gl:{word} leads to a part, not to `{}`; write `gl:{word} [ a gl:{example} ]` with its class, or `[ gl:model \"…\" ]`",
                    fact.value
                );
                return Err(graph.problem(fact.origin, cause));
            }
            for linked in owners.flat_map(|owner| owner.linked(kind.property())) {
                let (thing, count) =
                    (self.part(linked, kind)?, self.individuals[linked].count() as u32);
                match parts
                    .iter_mut()
                    .find(|part| part.kind == kind && Arc::ptr_eq(&part.thing, &thing))
                {
                    Some(alike) => alike.count = alike.count.saturating_add(count),
                    None if count > 0 => parts.push(Part { kind, count, thing }),
                    None => {}
                }
                if parts.len() > MAX_PARTS {
                    return Err(graph.problem(
                        origin,
                        format!("a machine may have at most {MAX_PARTS} kinds of part"),
                    ));
                }
            }
        }
        storage::check_names(&parts).map_err(|cause| graph.problem(origin, cause))?;
        let listed: u64 = parts
            .iter()
            .filter(|part| part.kind == PartKind::Gpu)
            .map(|part| u64::from(part.count))
            .sum();
        let gpus = machine.number(gl::GPUS).unwrap_or(0.0) as u64;
        if gpus.max(listed) > MAX_GPUS.into() {
            return Err(
                graph.problem(origin, format!("a machine may have at most {MAX_GPUS} GPUs"))
            );
        } else if listed == 0 && gpus > 0 {
            let classes = vec![PartKind::Gpu.class()];
            let thing = self.intern(Thing { exact: classes.clone(), classes, ..Thing::default() });
            parts.push(Part { kind: PartKind::Gpu, count: gpus as u32, thing });
        } else if listed != gpus {
            return Err(graph.problem(
                origin,
                format!("gl:gpus is {gpus}, but its GPUs' gl:count adds up to {listed}"),
            ));
        }
        parts.sort_by(|a, b| a.kind.cmp(&b.kind).then_with(|| a.thing.cmp(&b.thing)));
        let bytes = |property| machine.number(property).map(|bytes| bytes as u64);
        let cores = machine.number(gl::CORES).map(|cores| cores as u32);
        Ok(Shape {
            cores,
            memory: bytes(gl::MEMORY),
            disk: bytes(gl::DISK),
            thing,
            parts,
            names: Vec::new(),
        })
    }

    fn part(&mut self, node: Node, kind: PartKind) -> Result<Arc<Thing>, Problem> {
        if let Some(thing) = self.parts.get(&node) {
            return Ok(thing.clone());
        }
        let (part, thing) = (&self.individuals[node], self.thing(node, false)?);
        let origin = self.graph.origin(node);
        storage::check(kind, part).map_err(|cause| self.graph.problem(origin, cause))?;
        let is_placed = |class: &Term| !self.schema.wider.of(class).is_empty();
        if let Some(class) = part
            .unlisted
            .as_ref()
            .filter(|_| !part.classes.keys().any(|class| !class.is_common() && is_placed(class)))
        {
            let known =
                thing.exact.iter().find(|class| class.is_common() && **class != kind.class());
            let known =
                known.map_or(String::new(), |known| format!(", so it matches only as {known}"));
            let is = |vendor| thing.is(&Term::common(vendor));
            let example = match kind {
                PartKind::Cpu => {
                    if is("Intel") {
                        "icelake"
                    } else {
                        "zen4"
                    }
                }
                PartKind::Gpu if is("Amd") => "CDNA3",
                PartKind::Gpu if is("Intel") => "XeHPC",
                PartKind::Gpu => {
                    if is("Nvidia") {
                        "Hopper"
                    } else {
                        "Gpu"
                    }
                }
                _ => "Ethernet",
            };
            let cause = format!(
                "the common ontology has no {} `{}`{known}; to place it, load an axiom with its real class, such as `<{}> rdfs:subClassOf gl:{example} .`",
                kind.word(),
                thing.model().unwrap_or_default(),
                class.iri(),
            );
            self.warn(origin, cause);
        }
        self.parts.insert(node, thing.clone());
        Ok(thing)
    }

    fn intern(&mut self, thing: Thing) -> Arc<Thing> {
        self.things.get(&thing).cloned().unwrap_or_else(|| {
            let thing = Arc::new(thing);
            self.things.insert(thing.clone());
            thing
        })
    }

    fn thing(&mut self, node: Node, is_machine: bool) -> Result<Arc<Thing>, Problem> {
        self.check(node)?;
        let (schema, this) = (self.schema, &self.individuals[node]);
        let mut thing = Thing {
            classes: this.classes.keys().cloned().collect(),
            succeeds: this.succeeds.keys().cloned().collect(),
            ..Thing::default()
        };
        let widened: HashSet<&Term> = this
            .classes
            .keys()
            .flat_map(|class| schema.wider.of(class).iter().map(move |(wider, _)| (class, wider)))
            .filter(|(class, wider)| !schema.wider.of(wider).iter().any(|(back, _)| back == *class))
            .map(|(_, wider)| wider)
            .collect();
        thing.exact =
            thing.classes.iter().filter(|class| !widened.contains(class)).cloned().collect();
        thing
            .reasons
            .extend(this.classes.iter().map(|(class, reason)| (class.clone(), reason.clone())));
        let successions = this.succeeds.iter().map(|(earlier, (later, by))| {
            (successors_of(earlier), Reason::From(later.clone(), by.clone()))
        });
        thing.reasons.extend(successions);

        let is_kept = |property: &Term| {
            !property.is_foreign()
                && !NOT_KEPT.contains(property)
                && (*property != gl::NAME || this.is(&PartKind::Data.class()))
                && !self.leads_to_part.contains(property)
        };
        for fact in this.facts.iter().filter(|fact| is_kept(&fact.property)) {
            let is_loser = SINGLE.contains(&fact.property)
                && fact.value.number() != this.number(fact.property.clone());
            if is_loser {
                continue;
            }
            if !(is_machine && BUILTIN.contains(&fact.property)) {
                thing.values.push((fact.property.clone(), fact.value.clone()));
            }
            // One reason serves all the features that a CPU has from its class.
            if fact.reason != Reason::Stated {
                thing.reasons.push((fact.property.clone(), fact.reason.clone()));
            }
        }
        thing.values.sort();
        thing.values.dedup();
        thing.reasons.sort_by(|a, b| a.0.cmp(&b.0));
        thing.reasons.dedup_by(|a, b| a.0 == b.0);
        let size = |(property, value): &(Term, Value)| {
            property.as_str().len() + value.text().map_or(8, str::len)
        };
        if thing.values.iter().map(size).sum::<usize>() > MAX_THING_BYTES {
            let cause = format!(
                "the values of {} hold more than {} KiB",
                self.graph.show(node),
                MAX_THING_BYTES >> 10
            );
            return Err(self.graph.problem(self.graph.origin(node), cause));
        }
        Ok(self.intern(thing))
    }

    /// Refuses impossible numbers, and warns of contradictions.
    fn check(&mut self, node: Node) -> Result<(), Problem> {
        let (graph, this) = (self.graph, &self.individuals[node]);
        for fact in this.facts.iter().filter(|fact| SINGLE.contains(&fact.property)) {
            let (property, value) = (&fact.property, &fact.value);
            let is_count = [gl::CORES, gl::GPUS, gl::COUNT].contains(property);
            match value.number() {
                Some(number) if is_count && f64::from(number as u32) != number => {
                    return Err(graph.problem(
                        fact.origin,
                        format!("`{property}` is {value}, not a whole number from 0 up"),
                    ));
                }
                Some(0.0..) => {}
                _ => {
                    return Err(graph.problem(
                        fact.origin,
                        format!("`{property}` is {value}, not a number from 0 up"),
                    ));
                }
            }
            if let Some(used) =
                this.number(property.clone()).filter(|used| Some(*used) != value.number())
            {
                let cause = format!(
                    "contradiction: {} has two values of `{property}`, {used} and {value}",
                    graph.show(node)
                );
                if fact.reason == Reason::Stated {
                    return Err(graph.problem(fact.origin, cause));
                }
                self.warn(fact.origin, format!("{cause}; {used} is used"));
            }
        }
        if this.is(&gl::MACHINE)
            && let Some(bytes) = this.number(gl::MEMORY).filter(|bytes| (1.0..1e6).contains(bytes))
        {
            self.warn(graph.origin(node), format!("memory is in bytes, and a machine has only {bytes}; write \"{bytes}GiB\" for a unit"));
        }
        for class in this.classes.keys() {
            for (required, _) in self.schema.requirements.of(class) {
                let Class::Values(property, bounds) = required else { continue };
                let bounds = self.schema.bounds(property, bounds).unwrap_or_default();
                let value = this
                    .number(property.clone())
                    .filter(|_| SINGLE.contains(property))
                    .map(Value::Number);
                if let Some(value) = value
                    .filter(|value| !bounds.iter().all(|(op, bound)| compares(value, *op, bound)))
                {
                    let cause = format!(
                        "{} is a {class}, which {}, but it has {value}",
                        graph.show(node),
                        self.schema.describe(required)
                    );
                    self.warn(graph.origin(node), format!("contradiction: {cause}"));
                }
            }
            for (other, _) in
                self.schema.disjoint.of(class).iter().filter(|(other, _)| this.is(other))
            {
                self.warn(
                    graph.origin(node),
                    format!(
                        "contradiction: {} is both a {class} and a {other}, which are disjoint",
                        graph.show(node)
                    ),
                );
            }
        }
        let elsewhere = graph
            .name(node)
            .and_then(Term::owner)
            .filter(|owner| owner != self.site && this.is(&gl::MACHINE));
        if let Some(owner) = elsewhere {
            self.warn(
                graph.origin(node),
                format!(
                    "machines named in the namespace of {owner} are offered as {}'s own",
                    self.site
                ),
            );
        }
        Ok(())
    }
}

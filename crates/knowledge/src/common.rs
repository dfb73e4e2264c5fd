//! The common ontology, read once.

use crate::{
    axiom::{self, Axiom},
    graph::Graph,
    schema::Schema,
    w3c::rdf,
};
use gridlore_formats::Source;
use gridlore_model::{PartKind, Term, Value, term::gl, text::fold};
use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::LazyLock,
};

pub static COMMON: LazyLock<Common> = LazyLock::new(Common::read);

#[derive(Default)]
pub struct Common {
    pub schema: Schema,
    /// The classes that `PART is` takes, by each of their folded names.
    pub part_classes: BTreeMap<(PartKind, String), Term>,
    /// CPU features, by their folded names.
    pub features: BTreeMap<String, Term>,
    pub patterns: Vec<(Term, String)>,
    pub vendors: BTreeSet<Term>,
    pub gpu_models: BTreeSet<Term>,
    /// The generic names of CPUs.
    pub instruction_sets: BTreeSet<Term>,
    /// Every term that it mentions.
    pub terms: BTreeSet<Term>,
}

pub fn sources() -> impl Iterator<Item = Source> {
    gridlore_ontology::FILES.into_iter().map(|(name, text)| Source::new(name, text))
}

impl Common {
    fn read() -> Self {
        let (mut this, mut graph) = (Self::default(), Graph::default());
        let nobody = "common".parse().expect("a valid name");
        for source in sources() {
            graph
                .add(gridlore_formats::read(&source, &nobody).expect("the common ontology parses"));
        }
        let axioms = axiom::read(&graph);
        debug_assert_eq!(axioms.warnings, []);
        for found in &axioms.found {
            this.schema.add(&found.axiom, &None);
            let feature = match &found.axiom {
                Axiom::Fact(_, property, Value::Term(feature)) if *property == gl::FEATURE => {
                    feature
                }
                Axiom::Implies(_, feature) => feature,
                _ => continue,
            };
            this.features.insert(fold(feature.as_str()), feature.clone());
        }
        let mut spellings: HashMap<Term, Vec<String>> = HashMap::new();
        for (node, term) in graph.nodes().filter_map(|node| Some((node, graph.name(node)?))) {
            this.terms.insert(term.clone());
            for edge in graph.edges(node) {
                match (edge.predicate.as_str(), edge.text(), graph.term(edge).map(Term::as_str)) {
                    ("spelling", Some(text), _) => {
                        spellings.entry(term.clone()).or_default().push(fold(text))
                    }
                    ("pattern", Some(text), _) => this.patterns.push((term.clone(), text.into())),
                    _ if edge.predicate != rdf::TYPE => {}
                    (_, _, Some("Vendor")) => drop(this.vendors.insert(term.clone())),
                    (_, _, Some("GpuModel")) => drop(this.gpu_models.insert(term.clone())),
                    (_, _, Some("InstructionSet")) => {
                        _ = this.instruction_sets.insert(term.clone())
                    }
                    _ => {}
                }
            }
        }
        for kind in PartKind::ALL {
            let classes: Vec<Term> = this.schema.narrower.closure(&kind.class()).collect();
            let makers = this.vendors.iter().filter(|vendor| {
                this.schema.narrower.of(vendor).iter().any(|(class, _)| classes.contains(class))
            });
            for class in classes.iter().chain(makers) {
                let names = spellings
                    .get(class)
                    .into_iter()
                    .flatten()
                    .cloned()
                    .chain([fold(class.as_str())]);
                this.part_classes.extend(names.map(|name| ((kind, name), class.clone())));
            }
        }
        this
    }

    pub fn part_class(&self, kind: PartKind, name: &str) -> Option<&Term> {
        self.part_classes.get(&(kind, fold(name)))
    }
}

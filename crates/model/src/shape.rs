//! Shapes: flat, typed summaries of groups of like machines, with all that was inferred of them.

use crate::{SiteName, Term, term::gl};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use std::{
    cmp::Ordering,
    collections::HashMap,
    fmt,
    hash::{Hash, Hasher},
    sync::Arc,
};

pub const MAX_GPUS: u32 = 128;
/// The most kinds of part in one machine, so that a set of them fits a `u64`.
pub const MAX_PARTS: usize = 64;

/// A property's value. Sizes are bytes, rates bit/s and times seconds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Value {
    Number(f64),
    Text(SmolStr),
    Term(Term),
}

impl Value {
    pub fn number(&self) -> Option<f64> {
        if let Self::Number(number) = self { Some(*number) } else { None }
    }

    pub fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }
}

impl Ord for Value {
    fn cmp(&self, other: &Self) -> Ordering {
        match (self, other) {
            (Self::Number(a), Self::Number(b)) => a.total_cmp(b),
            (Self::Text(a), Self::Text(b)) => a.cmp(b),
            (Self::Term(a), Self::Term(b)) => a.cmp(b),
            (Self::Number(_), _) | (_, Self::Term(_)) => Ordering::Less,
            (Self::Term(_), _) | (_, Self::Number(_)) => Ordering::Greater,
        }
    }
}

impl PartialOrd for Value {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Value {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Value {}

impl Hash for Value {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self {
            Self::Number(number) => number.to_bits().hash(state),
            Self::Text(text) => text.hash(state),
            Self::Term(term) => term.hash(state),
        }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => text.fmt(f),
            Self::Term(term) => term.fmt(f),
        }
    }
}

/// What is known of a machine or a part. Every list is sorted.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Thing {
    /// Every class that it falls under.
    pub classes: Vec<Term>,
    /// Those of `classes` that have no subclass among the others.
    pub exact: Vec<Term>,
    /// The classes that one of `classes` succeeds, directly or not.
    pub succeeds: Vec<Term>,
    pub values: Vec<(Term, Value)>,
    /// How each class and each inferred property came to hold.
    pub reasons: Vec<(Term, Reason)>,
}

/// Whose axiom it is: a site's, or with `None` the common ontology's.
pub type Author = Option<SiteName>;

/// The last step by which a thing has a class or a property.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Reason {
    Stated,
    /// The common ontology recognised this text.
    Recognised(SmolStr),
    /// It follows from another class or property of the thing.
    From(Term, Author),
    /// It meets this definition.
    Defined(SmolStr, Author),
}

impl Thing {
    pub fn is(&self, class: &Term) -> bool {
        self.classes.binary_search(class).is_ok()
    }

    pub fn values_of<'a>(&'a self, property: &Term) -> impl Iterator<Item = &'a Value> + use<'a> {
        let start = self.values.partition_point(|(name, _)| name < property);
        let length = self.values[start..].partition_point(|(name, _)| name == property);
        self.values[start..start + length].iter().map(|(_, value)| value)
    }

    pub fn number(&self, property: &Term) -> Option<f64> {
        self.values_of(property).find_map(Value::number)
    }

    pub fn reason(&self, term: &Term) -> Option<&Reason> {
        let found = self.reasons.binary_search_by(|(known, _)| known.cmp(term));
        found.ok().map(|index| &self.reasons[index].1)
    }

    /// The model as its owner spells it.
    pub fn model(&self) -> Option<&str> {
        self.text(&gl::MODEL)
    }

    pub fn text(&self, property: &Term) -> Option<&str> {
        self.values_of(property).find_map(Value::text)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum PartKind {
    Cpu,
    Gpu,
    Network,
    /// A named data set that jobs can read.
    Data,
    Scratch,
}

impl PartKind {
    pub const ALL: [Self; 5] = [Self::Cpu, Self::Gpu, Self::Network, Self::Data, Self::Scratch];

    /// Whether it is a folder, which a site can state once for all its machines.
    pub fn is_storage(self) -> bool {
        matches!(self, Self::Data | Self::Scratch)
    }

    /// The word for it in a query, which is also the property that leads to it.
    pub fn word(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Gpu => "gpu",
            Self::Network => "network",
            Self::Data => "data",
            Self::Scratch => "scratch",
        }
    }

    pub fn property(self) -> Term {
        Term::common(self.word())
    }

    /// The class of all such parts.
    pub fn class(self) -> Term {
        Term::common(match self {
            Self::Cpu => "Cpu",
            Self::Gpu => "Gpu",
            Self::Network => "Network",
            Self::Data => "DataSet",
            Self::Scratch => "Scratch",
        })
    }
}

/// `count` like devices of one machine.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Part {
    pub kind: PartKind,
    pub count: u32,
    pub thing: Arc<Thing>,
}

impl Part {
    /// Whether its site says anything of what it is.
    pub fn is_identified(&self) -> bool {
        self.kind.is_storage()
            || self.thing.model().is_some()
            || self.thing.exact.iter().any(|class| *class != self.kind.class())
    }

    /// Its name, or the owner's spelling of the model, or else the most specific class.
    pub fn label(&self) -> &str {
        let known = || self.thing.exact.iter().find(|class| **class != self.kind.class());
        let named = self.thing.text(&gl::NAME).or(self.thing.model());
        named.or_else(|| known().map(Term::name)).unwrap_or(if self.kind.is_storage() {
            self.kind.word()
        } else {
            "unknown"
        })
    }
}

/// Machines of one site that differ only in name. `None` is a value that the site did not state.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Shape {
    pub cores: Option<u32>,
    pub memory: Option<u64>,
    pub disk: Option<u64>,
    /// The machine's classes and its other properties.
    pub thing: Arc<Thing>,
    pub parts: Vec<Part>,
    pub names: Vec<SmolStr>,
}

impl Shape {
    pub fn parts_of(&self, kind: PartKind) -> impl Iterator<Item = &Part> {
        self.parts.iter().filter(move |part| part.kind == kind)
    }

    /// The largest scratch space.
    pub fn scratch(&self) -> Option<&Thing> {
        let all = self.parts_of(PartKind::Scratch).map(|part| &*part.thing);
        all.max_by_key(|thing| thing.number(&gl::SIZE).map(|bytes| bytes as u64))
    }

    pub fn gpus(&self) -> u32 {
        self.parts_of(PartKind::Gpu).map(|part| part.count).sum()
    }

    /// For each of the machine's GPUs in order, its place in `parts`.
    pub fn gpu_devices(&self) -> impl Iterator<Item = usize> {
        let gpus = self.parts.iter().enumerate().filter(|(_, part)| part.kind == PartKind::Gpu);
        gpus.flat_map(|(index, part)| std::iter::repeat_n(index, part.count as usize))
    }

    /// The value of a property that every machine may have, kept outside `thing`.
    pub fn builtin(&self, property: &Term) -> Option<f64> {
        match property.as_str() {
            "cores" => self.cores.map(f64::from),
            "memory" => self.memory.map(|bytes| bytes as f64),
            "disk" => self.disk.map(|bytes| bytes as f64),
            "gpus" => Some(self.gpus().into()),
            _ => None,
        }
    }

    /// The same kind of machine under other names.
    pub fn renamed(&self, names: Vec<SmolStr>) -> Self {
        Self { thing: self.thing.clone(), parts: self.parts.clone(), names, ..*self }
    }
}

/// A list of shapes that encodes each shared [`Thing`] once, and checks its bounds when decoded.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "Packed")]
pub struct Shapes(pub Vec<Shape>);

/// [`Shapes`] as they are encoded.
#[derive(Serialize, Deserialize)]
pub struct Packed<Names = Vec<SmolStr>> {
    pub things: Vec<Arc<Thing>>,
    shapes: Vec<PackedShape<Names>>,
}

#[derive(Serialize, Deserialize)]
struct PackedShape<Names> {
    cores: Option<u32>,
    memory: Option<u64>,
    disk: Option<u64>,
    thing: usize,
    parts: Vec<(PartKind, u32, usize)>,
    names: Names,
}

impl Serialize for Shapes {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (mut things, mut places) = (Vec::new(), HashMap::new());
        let mut place = |thing: &Arc<Thing>| {
            *places.entry(Arc::as_ptr(thing)).or_insert_with(|| {
                things.push(thing.clone());
                things.len() - 1
            })
        };
        let shapes = self.0.iter().map(|shape| PackedShape {
            cores: shape.cores,
            memory: shape.memory,
            disk: shape.disk,
            thing: place(&shape.thing),
            parts: shape.parts.iter().map(|p| (p.kind, p.count, place(&p.thing))).collect(),
            names: &shape.names,
        });
        let shapes = shapes.collect();
        Packed { things, shapes }.serialize(serializer)
    }
}

impl TryFrom<Packed> for Shapes {
    type Error = &'static str;

    fn try_from(packed: Packed) -> Result<Self, Self::Error> {
        let thing = |place: usize| packed.things.get(place).cloned().ok_or("a part is missing");
        let unpack = |shape: PackedShape<_>| {
            let gpus = shape.parts.iter().filter(|(kind, ..)| *kind == PartKind::Gpu);
            let gpus: u64 = gpus.map(|(_, count, _)| u64::from(*count)).sum();
            if shape.parts.len() > MAX_PARTS || gpus > MAX_GPUS.into() {
                return Err("a machine has too many parts");
            }
            let part = |(kind, count, place)| thing(place).map(|thing| Part { kind, count, thing });
            Ok(Shape {
                cores: shape.cores,
                memory: shape.memory,
                disk: shape.disk,
                thing: thing(shape.thing)?,
                parts: shape.parts.into_iter().map(part).collect::<Result<_, _>>()?,
                names: shape.names,
            })
        };
        packed.shapes.into_iter().map(unpack).collect::<Result<_, _>>().map(Self)
    }
}

//! A few dozen bytes that tell whether any of some shapes can match a filter.
//!
//! A summary may say yes wrongly, never no. It also says yes where the match would be unknown.

use crate::{Expr, Op, PartKind, Shape, SiteName, Term, Test, Thing, Value, term::gl};
use serde::{Deserialize, Serialize};

/// The machine itself, or one kind of its parts.
type Subject = Option<PartKind>;

/// The numbers whose ranges a summary keeps. Their order is part of the wire format.
static RANGED: [(Subject, Term); 7] = [
    (None, gl::CORES),
    (None, gl::MEMORY),
    (None, gl::DISK),
    (None, gl::GPUS),
    (Some(PartKind::Gpu), gl::MEMORY),
    (Some(PartKind::Gpu), gl::CAPABILITY),
    (Some(PartKind::Network), gl::BANDWIDTH),
];

/// Stand in the set for a part of no stated class, and for a CPU of no known feature.
const ANY_CLASS: &str = "?";
const ANY_FEATURE: &str = "??";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    /// A Bloom filter of classes, predecessors and features.
    terms: [u64; 12],
    /// Rounded outwards. A value that is not stated widens its range to everything.
    ranges: [(f32, f32); RANGED.len()],
}

fn bits(subject: Subject, relation: u8, term: &str) -> [usize; 3] {
    let start = [subject.map_or(0, |kind| kind as u8 + 1), relation];
    let hash = crate::text::stable_hash(start.into_iter().chain(term.bytes()));
    [16, 32, 48].map(|shift| (hash >> shift & 0xffff) as usize % (12 * 64))
}

const IS: u8 = 0;
const SUCCEEDS: u8 = 1;
const HAS: u8 = 2;

impl Summary {
    pub fn of(shapes: &[Shape]) -> Self {
        let mut this =
            Self { terms: [0; 12], ranges: [(f32::INFINITY, f32::NEG_INFINITY); RANGED.len()] };
        let mut seen = std::collections::HashSet::new();
        for shape in shapes {
            for (index, (_, property)) in
                RANGED.iter().enumerate().filter(|(_, (of, _))| of.is_none())
            {
                this.widen(index, shape.builtin(property));
            }
            let parts =
                shape.parts.iter().map(|part| (Some(part.kind), &part.thing, part.is_identified()));
            for (subject, thing, identified) in parts.chain([(None, &shape.thing, true)]) {
                if seen.insert((subject, std::sync::Arc::as_ptr(thing))) {
                    this.add(subject, thing, identified);
                }
            }
            for kind in [PartKind::Cpu, PartKind::Network] {
                if shape.parts_of(kind).next().is_none() {
                    this.add(Some(kind), &Thing::default(), kind == PartKind::Network);
                }
            }
        }
        this
    }

    fn add(&mut self, subject: Subject, thing: &Thing, identified: bool) {
        let features = || thing.values_of(&gl::FEATURE);
        let named = features()
            .filter_map(|value| if let Value::Term(term) = value { Some(term) } else { None });
        let terms = (thing.classes.iter().map(|class| (IS, class.as_str())))
            .chain(thing.succeeds.iter().map(|class| (SUCCEEDS, class.as_str())))
            .chain(named.map(|feature| (HAS, feature.as_str())))
            .chain((!identified).then_some((IS, ANY_CLASS)))
            .chain(features().next().is_none().then_some((HAS, ANY_FEATURE)));
        for bit in terms.flat_map(|(relation, term)| bits(subject, relation, term)) {
            self.terms[bit / 64] |= 1 << (bit % 64);
        }
        for (index, (_, property)) in
            RANGED.iter().enumerate().filter(|(_, (of, _))| of.is_some() && *of == subject)
        {
            self.widen(index, thing.number(property));
            thing.values_of(property).for_each(|value| self.widen(index, value.number()));
        }
    }

    fn widen(&mut self, index: usize, value: Option<f64>) {
        let (low, high) = value.map_or((f32::NEG_INFINITY, f32::INFINITY), |value| {
            let near = value as f32;
            if f64::from(near) == value { (near, near) } else { (near.next_down(), near.next_up()) }
        });
        let range = &mut self.ranges[index];
        *range = (range.0.min(low), range.1.max(high));
    }

    pub fn may_match(&self, site: &SiteName, probe: &Probe) -> bool {
        match probe {
            Probe::All(probes) => probes.iter().all(|probe| self.may_match(site, probe)),
            Probe::Any(probes) => probes.iter().any(|probe| self.may_match(site, probe)),
            Probe::Term(bits) => bits.iter().all(|bit| self.terms[bit / 64] >> (bit % 64) & 1 == 1),
            Probe::Site(wanted, is) => (wanted == site) == *is,
            Probe::Range(index, op, asked) => {
                let (low, high) =
                    (f64::from(self.ranges[*index].0), f64::from(self.ranges[*index].1));
                match op {
                    Op::Lt | Op::Le => op.accepts(low.total_cmp(asked)),
                    Op::Gt | Op::Ge => op.accepts(high.total_cmp(asked)),
                    Op::Eq => (low..=high).contains(asked),
                    Op::Ne => true,
                }
            }
        }
    }
}

/// A machine's cores, memory, disk and GPUs, roughly. What is not stated is NaN.
#[derive(Debug)]
pub struct Numbers([f32; 4]);

impl Numbers {
    pub fn of(shape: &Shape) -> Self {
        Self(std::array::from_fn(|index| {
            shape.builtin(&RANGED[index].1).map_or(f32::NAN, |value| value as f32)
        }))
    }
}

/// The least and the most that a filter allows of each of [`Numbers`].
#[derive(Clone, Copy)]
pub struct Limits([f32; 4], [f32; 4]);

impl Limits {
    pub fn admit(&self, Numbers(numbers): &Numbers) -> bool {
        // Rounding keeps order, and NaN fails no comparison.
        !(0..4).fold(false, |fails, index| {
            fails | (numbers[index] < self.0[index]) | (numbers[index] > self.1[index])
        })
    }
}

/// A filter, weakened to what summaries can answer.
#[derive(Debug)]
pub enum Probe {
    All(Vec<Probe>),
    Any(Vec<Probe>),
    Term([usize; 3]),
    Range(usize, Op, f64),
    Site(SiteName, bool),
}

impl Probe {
    const ANYTHING: Self = Self::All(Vec::new());

    pub fn new(expr: &Expr) -> Self {
        Self::about(None, expr)
    }

    pub fn limits(&self) -> Limits {
        let (mut limits, mut required) =
            (Limits([f32::NEG_INFINITY; 4], [f32::INFINITY; 4]), vec![self]);
        while let Some(probe) = required.pop() {
            match probe {
                Self::All(probes) => required.extend(probes),
                Self::Range(index @ ..4, op, asked) => {
                    if matches!(op, Op::Ge | Op::Gt | Op::Eq) {
                        limits.0[*index] = limits.0[*index].max(*asked as f32);
                    }
                    if matches!(op, Op::Le | Op::Lt | Op::Eq) {
                        limits.1[*index] = limits.1[*index].min(*asked as f32);
                    }
                }
                _ => {}
            }
        }
        limits
    }

    fn about(subject: Subject, expr: &Expr) -> Self {
        let each = |items: &[Expr]| items.iter().map(|item| Self::about(subject, item)).collect();
        let term = |relation, term: &Term, unknown: (u8, &str)| {
            let either =
                [bits(subject, relation, term.as_str()), bits(subject, unknown.0, unknown.1)];
            Self::Any(either.map(Self::Term).into())
        };
        let range = |properties: &[Term], op: Op, value: &Value| {
            let index = RANGED
                .iter()
                .position(|(of, property)| *of == subject && properties == [property.clone()]);
            index
                .zip(value.number())
                .map_or(Self::ANYTHING, |(index, asked)| Self::Range(index, op, asked))
        };
        match expr {
            Expr::All(items) => Self::All(each(items)),
            Expr::Any(items) => Self::Any(each(items)),
            Expr::Not(inner) => match (expr.inside_apart(), &**inner) {
                (Some(inner), _) => Self::about(subject, inner),
                (None, Expr::Test(Test::Site(site))) => Self::Site(site.clone(), false),
                _ => Self::ANYTHING,
            },
            Expr::Part(kind, condition) => Self::about(Some(*kind), condition),
            Expr::Adapter(condition) => Self::about(Some(PartKind::Network), condition),
            Expr::Test(Test::Is(class)) => term(IS, class, (IS, ANY_CLASS)),
            Expr::Test(Test::Succeeds(class)) => term(SUCCEEDS, class, (IS, ANY_CLASS)),
            Expr::Test(Test::Compare(properties, Op::Eq, Value::Term(feature)))
                if *properties == [gl::FEATURE] =>
            {
                term(HAS, feature, (HAS, ANY_FEATURE))
            }
            Expr::Test(Test::Compare(properties, op, value)) => range(properties, *op, value),
            Expr::Test(Test::Range(properties, bounds)) => {
                Self::All(bounds.iter().map(|(op, value)| range(properties, *op, value)).collect())
            }
            // Only some of a machine's GPUs may count, so its total bounds the count from above.
            Expr::Test(Test::Gpus(op @ (Op::Eq | Op::Ge | Op::Gt), count)) => {
                let op = if *op == Op::Eq { Op::Ge } else { *op };
                range(&[gl::GPUS], op, &Value::Number((*count).into()))
            }
            Expr::Test(Test::Site(site)) => Self::Site(site.clone(), true),
            Expr::Test(Test::Gpus(..) | Test::Name(_)) => Self::ANYTHING,
        }
    }
}

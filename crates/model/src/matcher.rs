//! The one matcher: whether the machines of a shape meet a filter.
//!
//! Logic has three values, because a comparison with something that a site did not state is
//! neither true nor false. A filter is compiled into alternatives. Within one, all conditions on
//! `gpu` hold for the same devices and `gpus` counts only those; each `network is` opens a slot for
//! an adapter of its own, which the `network.` conditions after it also speak of. Conditions on
//! `scratch` hold for the same space, and those on `data` for the same set until another is named.

use crate::{Expr, Op, Part, PartKind, Shape, SiteName, Test, Thing, Value, term::gl};
use smol_str::SmolStr;

pub const MAX_ALTERNATIVES: usize = 256;
pub const MAX_ADAPTERS: usize = 4;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum TooComplex {
    #[error("the `or`s around `gpus` and `network` make more than {MAX_ALTERNATIVES} combinations")]
    Alternatives,
    #[error("it speaks of more than {MAX_ADAPTERS} network adapters at once")]
    Adapters,
}

/// Ordered so that `and` is the minimum and `or` the maximum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Truth {
    False,
    Unknown,
    True,
}

impl From<bool> for Truth {
    fn from(holds: bool) -> Self {
        if holds { Self::True } else { Self::False }
    }
}

impl std::ops::Not for Truth {
    type Output = Self;

    fn not(self) -> Self {
        match self {
            Self::False => Self::True,
            Self::Unknown => Self::Unknown,
            Self::True => Self::False,
        }
    }
}

fn all(mut truths: impl Iterator<Item = Truth>) -> Truth {
    let least =
        truths.try_fold(Truth::True, |least, next| (next != Truth::False).then(|| least.min(next)));
    least.unwrap_or(Truth::False)
}

fn any(truths: impl Iterator<Item = Truth>) -> Truth {
    !all(truths.map(|truth| !truth))
}

/// One machine under test.
#[derive(Clone, Copy)]
pub struct Machine<'a> {
    pub site: &'a SiteName,
    pub shape: &'a Shape,
    pub name: &'a str,
}

#[derive(Clone, Debug)]
pub struct Matcher {
    alternatives: Vec<Alternative>,
    reads_name: bool,
}

#[derive(Clone, Debug, Default)]
struct Alternative {
    machine: Vec<Node>,
    /// Conditions that depend on which GPU is meant.
    gpu: Vec<Node>,
    counts: Vec<(Op, u32)>,
    adapters: Vec<Vec<Expr>>,
    storage: Vec<(PartKind, Vec<Expr>)>,
}

/// A condition without `gpus` or `network` outside a `not`.
#[derive(Clone, Debug)]
enum Node {
    All(Vec<Node>),
    Any(Vec<Node>),
    Not(Matcher),
    Cpu(Expr),
    Gpu(Expr),
    Test(Test),
}

#[derive(Clone)]
enum Item {
    Node(Node),
    Count(Op, u32),
    Network { opens_slot: bool, condition: Expr },
    Storage(PartKind, Expr),
}

impl Matcher {
    pub fn new(expr: &Expr) -> Result<Self, TooComplex> {
        Self::within(expr, &mut { crate::expr::MAX_NODES * 16 })
    }

    /// `budget` bounds the compiled size, which nested `not`s could otherwise multiply.
    fn within(expr: &Expr, budget: &mut usize) -> Result<Self, TooComplex> {
        let alternatives = spread(expr, budget)?.into_iter().map(Alternative::new);
        Ok(Self {
            alternatives: alternatives.collect::<Result<_, _>>()?,
            reads_name: expr.contains(&|node| match node {
                Expr::Test(Test::Compare(properties, ..)) => properties.contains(&gl::NAME),
                _ => matches!(node, Expr::Test(Test::Name(_))),
            }),
        })
    }

    /// Whether the filter can tell the machines of one shape apart.
    pub fn reads_name(&self) -> bool {
        self.reads_name
    }

    pub fn truth(&self, machine: Machine) -> Truth {
        any(self.alternatives.iter().map(|alternative| alternative.truth(machine)))
    }

    /// The shape's names, in runs that the filter cannot tell apart, each with one of its machines.
    pub fn runs<'a>(
        &self,
        site: &'a SiteName,
        shape: &'a Shape,
    ) -> impl Iterator<Item = (&'a [SmolStr], Machine<'a>)> + use<'a> {
        let length = if self.reads_name { 1 } else { shape.names.len().max(1) };
        shape
            .names
            .chunks(length)
            .map(move |names| (names, Machine { site, shape, name: &names[0] }))
    }

    /// The names of the shape's machines for which the filter is `truth`.
    pub fn select(&self, site: &SiteName, shape: &Shape, truth: Truth) -> Vec<SmolStr> {
        let runs = self.runs(site, shape).filter(|(_, machine)| self.truth(*machine) == truth);
        runs.flat_map(|(names, _)| names).cloned().collect()
    }

    /// The GPUs by which the machine matches, as bits in the order of [`Shape::gpu_devices`].
    pub fn matched_gpus(&self, machine: Machine) -> u128 {
        let holding: Vec<_> =
            self.alternatives.iter().filter(|way| way.truth(machine) == Truth::True).collect();
        let devices = machine.shape.gpu_devices().enumerate().filter(|(_, part)| {
            let gpu = Some(&machine.shape.parts[*part]);
            holding.iter().any(|way| way.gpu_truth(machine, gpu) == Truth::True)
        });
        devices.fold(0, |bits, (device, _)| bits | 1 << device)
    }
}

/// Distributes `and` over just those `or`s whose branches count GPUs or speak of adapters.
fn spread(expr: &Expr, budget: &mut usize) -> Result<Vec<Vec<Item>>, TooComplex> {
    let item = match expr {
        Expr::All(factors) => {
            let mut product = vec![Vec::new()];
            for factor in factors {
                let ways = spread(factor, budget)?;
                if product.len() * ways.len() > MAX_ALTERNATIVES {
                    return Err(TooComplex::Alternatives);
                }
                let size =
                    |ways: &[Vec<Item>]| ways.iter().flatten().map(Item::size).sum::<usize>();
                let copied = size(&product) * ways.len().saturating_sub(1)
                    + size(&ways) * product.len().saturating_sub(1);
                *budget = budget.checked_sub(copied).ok_or(TooComplex::Alternatives)?;
                product = product
                    .iter()
                    .flat_map(|start| ways.iter().map(move |way| [&start[..], way].concat()))
                    .collect();
            }
            return Ok(product);
        }
        Expr::Any(branches) => {
            let (mut ways, mut plain) = (Vec::new(), Vec::new());
            for branch in branches {
                for way in spread(branch, budget)? {
                    if way.iter().all(|item| matches!(item, Item::Node(_))) {
                        plain
                            .push(Node::All(way.into_iter().filter_map(Item::into_node).collect()));
                    } else {
                        ways.push(way);
                    }
                }
            }
            ways.extend((!plain.is_empty()).then(|| vec![Item::Node(Node::Any(plain))]));
            return if ways.len() > MAX_ALTERNATIVES {
                Err(TooComplex::Alternatives)
            } else {
                Ok(ways)
            };
        }
        Expr::Not(inner) => Item::Node(Node::Not(Matcher::within(inner, budget)?)),
        Expr::Part(PartKind::Cpu, condition) => Item::Node(Node::Cpu((**condition).clone())),
        Expr::Part(PartKind::Gpu, condition) => Item::Node(Node::Gpu((**condition).clone())),
        Expr::Part(PartKind::Network, condition) | Expr::Adapter(condition) => Item::Network {
            opens_slot: matches!(expr, Expr::Adapter(_)),
            condition: (**condition).clone(),
        },
        Expr::Part(kind, condition) => Item::Storage(*kind, (**condition).clone()),
        Expr::Test(Test::Gpus(op, count)) => Item::Count(*op, *count),
        Expr::Test(test) => Item::Node(Node::Test(test.clone())),
    };
    Ok(vec![vec![item]])
}

fn expr_size(expr: &Expr) -> usize {
    match expr {
        Expr::Test(Test::Name(names)) => 1 + names.len() / 64,
        _ => 1 + expr.children().iter().map(expr_size).sum::<usize>(),
    }
}

impl Item {
    fn into_node(self) -> Option<Node> {
        if let Self::Node(node) = self { Some(node) } else { None }
    }

    fn size(&self) -> usize {
        match self {
            Self::Node(node) => node.size(),
            Self::Count(..) => 1,
            Self::Network { condition, .. } | Self::Storage(_, condition) => expr_size(condition),
        }
    }
}

impl Alternative {
    fn new(items: Vec<Item>) -> Result<Self, TooComplex> {
        let (mut this, mut slot_is_open) = (Self::default(), false);
        for item in items {
            match item {
                Item::Node(node) if node.reads_gpu() => this.gpu.push(node),
                Item::Node(node) => this.machine.push(node),
                Item::Count(op, count) => this.counts.push((op, count)),
                Item::Network { opens_slot, condition } => {
                    match this.adapters.last_mut() {
                        Some(slot) if !(opens_slot && slot_is_open) => slot.push(condition),
                        _ => this.adapters.push(vec![condition]),
                    }
                    slot_is_open |= opens_slot;
                }
                Item::Storage(kind, condition) => {
                    let names = |condition: &Expr| matches!(condition, Expr::Test(Test::Name(_)));
                    match this.storage.iter_mut().rfind(|(of, _)| *of == kind) {
                        Some((_, slot)) if !(names(&condition) && slot.iter().any(names)) => {
                            slot.push(condition)
                        }
                        _ => this.storage.push((kind, vec![condition])),
                    }
                }
            }
        }
        if this.adapters.len() > MAX_ADAPTERS { Err(TooComplex::Adapters) } else { Ok(this) }
    }

    fn truth(&self, machine: Machine) -> Truth {
        let steps =
            [Self::machine_truth, Self::gpus_truth, Self::adapters_truth, Self::storage_truth];
        all(steps.iter().map(|step| step(self, machine)))
    }

    fn machine_truth(&self, machine: Machine) -> Truth {
        all(self.machine.iter().map(|node| node.truth(machine, None)))
    }

    fn gpu_truth(&self, machine: Machine, gpu: Option<&Part>) -> Truth {
        all(self.gpu.iter().map(|node| node.truth(machine, gpu)))
    }

    fn gpus_truth(&self, machine: Machine) -> Truth {
        if self.gpu.is_empty() && self.counts.is_empty() {
            return Truth::True;
        }
        // `gpu is T4 or cores > 8` can hold with no GPU at all.
        let mut some = self.gpu_truth(machine, None);
        let (mut sure, mut possible) = (0, 0);
        for gpu in machine.shape.parts_of(PartKind::Gpu) {
            let truth = self.gpu_truth(machine, Some(gpu));
            some = some.max(truth);
            sure += if truth == Truth::True { gpu.count } else { 0 };
            possible += if truth == Truth::False { 0 } else { gpu.count };
        }
        let accepts =
            |count: u32| self.counts.iter().all(|(op, asked)| op.accepts(count.cmp(asked)));
        let counted = match ((sure..=possible).all(accepts), (sure..=possible).any(accepts)) {
            (true, _) => Truth::True,
            (false, true) => Truth::Unknown,
            (false, false) => Truth::False,
        };
        some.min(counted)
    }

    fn storage_truth(&self, machine: Machine) -> Truth {
        all(self.storage.iter().map(|(kind, slot)| {
            any(machine
                .shape
                .parts_of(*kind)
                .map(|part| all(slot.iter().map(|condition| part_truth(condition, part)))))
        }))
    }

    fn adapters_truth(&self, machine: Machine) -> Truth {
        if self.adapters.is_empty() {
            return Truth::True;
        }
        if machine.shape.parts_of(PartKind::Network).next().is_none() {
            // It lists no adapter of any class, and states no bandwidth.
            let unstated = Thing::default();
            let conditions = self.adapters.iter().flatten();
            return all(conditions.map(|c| thing_truth(c, &unstated, &|| true)))
                .min(Truth::Unknown);
        }
        assign(&self.adapters, machine.shape, &mut [0; crate::shape::MAX_PARTS])
    }
}

/// Whether each slot can have an adapter of its own. `taken` counts those in use, by part.
fn assign(slots: &[Vec<Expr>], shape: &Shape, taken: &mut [u8]) -> Truth {
    let Some((slot, later)) = slots.split_first() else { return Truth::True };
    any(shape.parts.iter().enumerate().map(|(index, part)| {
        if part.kind != PartKind::Network || u32::from(taken[index]) >= part.count {
            return Truth::False;
        }
        let truth = all(slot.iter().map(|condition| part_truth(condition, part)));
        if truth == Truth::False {
            return truth;
        }
        taken[index] += 1;
        let rest = assign(later, shape, taken);
        taken[index] -= 1;
        truth.min(rest)
    }))
}

impl Node {
    fn reads_gpu(&self) -> bool {
        match self {
            Self::All(nodes) | Self::Any(nodes) => nodes.iter().any(Self::reads_gpu),
            Self::Gpu(_) => true,
            Self::Not(_) | Self::Cpu(_) | Self::Test(_) => false,
        }
    }

    fn size(&self) -> usize {
        1 + match self {
            Self::All(nodes) | Self::Any(nodes) => nodes.iter().map(Self::size).sum(),
            Self::Not(matcher) => {
                let size = |way: &Alternative| {
                    way.machine.iter().chain(&way.gpu).map(Self::size).sum::<usize>()
                        + way.adapters.iter().flatten().map(expr_size).sum::<usize>()
                        + way
                            .storage
                            .iter()
                            .flat_map(|(_, slot)| slot)
                            .map(expr_size)
                            .sum::<usize>()
                        + way.counts.len()
                };
                matcher.alternatives.iter().map(size).sum()
            }
            Self::Cpu(condition) | Self::Gpu(condition) => expr_size(condition),
            Self::Test(Test::Name(names)) => names.len() / 64,
            Self::Test(_) => 0,
        }
    }

    fn truth(&self, machine: Machine, gpu: Option<&Part>) -> Truth {
        match self {
            Self::All(nodes) => all(nodes.iter().map(|node| node.truth(machine, gpu))),
            Self::Any(nodes) => any(nodes.iter().map(|node| node.truth(machine, gpu))),
            Self::Not(matcher) => !matcher.truth(machine),
            Self::Gpu(condition) => gpu.map_or(Truth::False, |gpu| part_truth(condition, gpu)),
            Self::Cpu(condition) => {
                // Every machine has a CPU, whether or not its site says which.
                let cpus = machine.shape.parts_of(PartKind::Cpu);
                cpus.map(|cpu| part_truth(condition, cpu)).max().unwrap_or(Truth::Unknown)
            }
            Self::Test(Test::Site(site)) => (site == machine.site).into(),
            Self::Test(Test::Name(names)) => {
                let name = machine.name.bytes().map(|byte| byte.to_ascii_lowercase());
                names.binary_search_by(|known| known.bytes().cmp(name.clone())).is_ok().into()
            }
            Self::Test(test) => test_truth(test, &machine.shape.thing, Some(machine), &|| true),
        }
    }
}

pub fn part_truth(condition: &Expr, part: &Part) -> Truth {
    thing_truth(condition, &part.thing, &|| part.is_identified())
}

/// A part that is not `identified` could be of any class.
fn thing_truth(condition: &Expr, thing: &Thing, identified: &dyn Fn() -> bool) -> Truth {
    match condition {
        Expr::All(items) => all(items.iter().map(|item| thing_truth(item, thing, identified))),
        Expr::Any(items) => any(items.iter().map(|item| thing_truth(item, thing, identified))),
        Expr::Not(inner) => !thing_truth(inner, thing, identified),
        Expr::Test(test) => test_truth(test, thing, None, identified),
        Expr::Part(..) | Expr::Adapter(_) => Truth::False,
    }
}

fn test_truth(
    test: &Test,
    thing: &Thing,
    machine: Option<Machine>,
    identified: &dyn Fn() -> bool,
) -> Truth {
    let or_unknown =
        |holds: bool| if holds || identified() { holds.into() } else { Truth::Unknown };
    let some_value = |properties: &[crate::Term], passes: &dyn Fn(&Value) -> bool| {
        let mut truth = Truth::Unknown;
        for property in properties {
            let builtin = machine.and_then(|machine| match machine.shape.builtin(property) {
                None if *property == gl::NAME => Some(Value::Text(machine.name.into())),
                number => number.map(Value::Number),
            });
            let outcomes = match &builtin {
                Some(value) => Some(passes(value)),
                None => thing.values_of(property).map(passes).max(),
            };
            match outcomes {
                Some(true) => return Truth::True,
                Some(false) => truth = Truth::False,
                None => {}
            }
        }
        truth
    };
    match test {
        Test::Is(class) => or_unknown(thing.is(class)),
        Test::Succeeds(class) => or_unknown(thing.succeeds.binary_search(class).is_ok()),
        Test::Compare(properties, Op::Ne, asked) => {
            !some_value(properties, &|value| compares(value, Op::Eq, asked))
        }
        Test::Compare(properties, op, asked) => {
            some_value(properties, &|value| compares(value, *op, asked))
        }
        Test::Range(properties, bounds) => {
            some_value(properties, &|value| bounds.iter().all(|(op, b)| compares(value, *op, b)))
        }
        Test::Name(names) => thing
            .text(&gl::NAME)
            .is_some_and(|own| names.iter().any(|name| name.eq_ignore_ascii_case(own)))
            .into(),
        Test::Gpus(..) | Test::Site(_) => Truth::False,
    }
}

/// Whether `value op asked`. Text ignores letter case, and also names a term or a number.
pub fn compares(value: &Value, op: Op, asked: &Value) -> bool {
    let equal = match (value, asked) {
        (Value::Number(a), Value::Number(b)) => return op.accepts(a.total_cmp(b)),
        (Value::Term(a), Value::Term(b)) => a == b,
        (Value::Text(a), Value::Text(b)) => {
            a.chars().flat_map(char::to_lowercase).eq(b.chars().flat_map(char::to_lowercase))
        }
        (Value::Term(term), Value::Text(text)) => term.name().eq_ignore_ascii_case(text),
        (Value::Number(number), Value::Text(text)) | (Value::Text(text), Value::Number(number)) => {
            text.parse() == Ok(*number)
        }
        _ => false,
    };
    matches!((op, equal), (Op::Eq, true) | (Op::Ne, false))
}

//! Typed filters on machines. Their terms are resolved, so any peer can evaluate them without an
//! ontology.

use crate::{PartKind, SiteName, Term, Value};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use std::cmp::Ordering;

pub const MAX_DEPTH: usize = 128;
pub const MAX_NODES: usize = 8192;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Op {
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
}

impl Op {
    pub fn accepts(self, order: Ordering) -> bool {
        match self {
            Self::Eq => order.is_eq(),
            Self::Ne => order.is_ne(),
            Self::Lt => order.is_lt(),
            Self::Le => order.is_le(),
            Self::Gt => order.is_gt(),
            Self::Ge => order.is_ge(),
        }
    }

    pub fn symbol(self) -> &'static str {
        match self {
            Self::Eq => "=",
            Self::Ne => "!=",
            Self::Lt => "<",
            Self::Le => "<=",
            Self::Gt => ">",
            Self::Ge => ">=",
        }
    }
}

/// One condition on the machine or, inside [`Expr::Part`], on the part.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Test {
    Is(Term),
    Succeeds(Term),
    /// Some value of any of these properties compares so. `!=` holds when none is equal.
    Compare(Vec<Term>, Op, Value),
    /// Some one value of any of these properties passes every comparison.
    Range(Vec<Term>, Vec<(Op, Value)>),
    /// The number of GPUs that meet the conditions joined to this one.
    Gpus(Op, u32),
    /// The machine, or the data set, has one of these names, which are sorted and in lower case.
    Name(Vec<SmolStr>),
    Site(SiteName),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "Vec<Step>", try_from = "Vec<Step>")]
pub enum Expr {
    All(Vec<Expr>),
    Any(Vec<Expr>),
    /// Speaks of the whole machine: parts inside it are not joined to parts outside.
    Not(Box<Expr>),
    Part(PartKind, Box<Expr>),
    /// `network is …`: like `Part`, but every one of them needs an adapter of its own.
    Adapter(Box<Expr>),
    Test(Test),
}

impl Expr {
    pub const TRUE: Self = Self::All(Vec::new());
    pub const FALSE: Self = Self::Any(Vec::new());

    pub fn is(class: Term) -> Self {
        Self::Test(Test::Is(class))
    }

    pub fn compare(property: Term, op: Op, value: Value) -> Self {
        Self::Test(Test::Compare(vec![property], op, value))
    }

    pub fn part(kind: PartKind, condition: Self) -> Self {
        Self::Part(kind, Box::new(condition))
    }

    pub fn all(items: impl IntoIterator<Item = Self>) -> Self {
        Self::joined(
            items,
            Self::All,
            |item| if let Self::All(inner) = item { inner } else { vec![item] },
        )
    }

    pub fn any(items: impl IntoIterator<Item = Self>) -> Self {
        Self::joined(
            items,
            Self::Any,
            |item| if let Self::Any(inner) = item { inner } else { vec![item] },
        )
    }

    fn joined(
        items: impl IntoIterator<Item = Self>,
        join: fn(Vec<Self>) -> Self,
        flatten: fn(Self) -> Vec<Self>,
    ) -> Self {
        match <[Self; 1]>::try_from(items.into_iter().flat_map(flatten).collect::<Vec<_>>()) {
            Ok([only]) => only,
            Err(items) => join(items),
        }
    }

    pub fn negated(self) -> Self {
        Self::Not(Box::new(self))
    }

    /// The same condition, with its parts no longer joined to those around it.
    pub fn apart(self) -> Self {
        self.negated().negated()
    }

    /// The same condition, with the GPUs that its defined classes speak of joined to the others.
    pub fn with_gpus_joined(&self) -> Self {
        let of_gpus = |node: &Self| matches!(node, Self::Part(PartKind::Gpu, _));
        match (self, self.inside_apart()) {
            (_, Some(inner)) if of_gpus(inner) => inner.clone(),
            (Self::All(items), _) => Self::all(items.iter().map(Self::with_gpus_joined)),
            // That its owner knows the machine to be of the class says nothing of which GPUs make it so.
            (Self::Any(items), _) if self.contains(&of_gpus) => Self::any(
                items
                    .iter()
                    .filter(|item| !matches!(item, Self::Test(Test::Is(_))))
                    .map(Self::with_gpus_joined),
            ),
            _ => self.clone(),
        }
    }

    /// Undoes [`Self::apart`].
    pub fn inside_apart(&self) -> Option<&Self> {
        let Self::Not(once) = self else { return None };
        if let Self::Not(twice) = &**once { Some(twice) } else { None }
    }

    pub fn children(&self) -> &[Self] {
        match self {
            Self::All(items) | Self::Any(items) => items,
            Self::Not(inner) | Self::Part(_, inner) | Self::Adapter(inner) => {
                std::slice::from_ref(inner)
            }
            Self::Test(_) => &[],
        }
    }

    /// Whether this node or any below it is one that `wanted` picks.
    pub fn contains(&self, wanted: &impl Fn(&Self) -> bool) -> bool {
        wanted(self) || self.children().iter().any(|child| child.contains(wanted))
    }

    pub fn within_limits(&self) -> bool {
        Self::try_from(Vec::from(self.clone())).is_ok()
    }

    fn push_steps(self, steps: &mut Vec<Step>) {
        let (children, step) = match self {
            Self::All(items) => (items, Step::All as fn(usize) -> Step),
            Self::Any(items) => (items, Step::Any as fn(usize) -> Step),
            Self::Not(inner) => return inner.push_then(Step::Not, steps),
            Self::Part(kind, inner) => return inner.push_then(Step::Part(kind), steps),
            Self::Adapter(inner) => return inner.push_then(Step::Adapter, steps),
            Self::Test(test) => return steps.push(Step::Test(test)),
        };
        let step = step(children.len());
        children.into_iter().for_each(|child| child.push_steps(steps));
        steps.push(step);
    }

    fn push_then(self, step: Step, steps: &mut Vec<Step>) {
        self.push_steps(steps);
        steps.push(step);
    }
}

/// An [`Expr`] travels in postfix order, so that decoding it needs no recursion.
#[derive(Serialize, Deserialize)]
pub enum Step {
    All(usize),
    Any(usize),
    Not,
    Part(PartKind),
    Adapter,
    Test(Test),
}

impl From<Expr> for Vec<Step> {
    fn from(expr: Expr) -> Self {
        let mut steps = Vec::new();
        expr.push_steps(&mut steps);
        steps
    }
}

impl TryFrom<Vec<Step>> for Expr {
    type Error = &'static str;

    fn try_from(steps: Vec<Step>) -> Result<Self, Self::Error> {
        const MALFORMED: &str = "the filter is malformed";
        if steps.len() > MAX_NODES {
            return Err("the filter has too many conditions");
        }
        let mut stack: Vec<(Expr, usize)> = Vec::new();
        for step in steps {
            let operands = match step {
                Step::All(count) | Step::Any(count) => count,
                Step::Not | Step::Part(_) | Step::Adapter => 1,
                Step::Test(_) => 0,
            };
            let start = stack.len().checked_sub(operands).ok_or(MALFORMED)?;
            let (mut items, depths): (Vec<Expr>, Vec<usize>) = stack.drain(start..).unzip();
            let depth = 1 + depths.into_iter().max().unwrap_or(0);
            if depth > MAX_DEPTH {
                return Err("the filter is nested too deeply");
            }
            let expr = match step {
                Step::All(_) => Expr::All(items),
                Step::Any(_) => Expr::Any(items),
                Step::Not => items.remove(0).negated(),
                Step::Part(kind) => Expr::part(kind, items.remove(0)),
                Step::Adapter => Expr::Adapter(Box::new(items.remove(0))),
                Step::Test(test) => Expr::Test(test),
            };
            stack.push((expr, depth));
        }
        stack.pop().filter(|_| stack.is_empty()).map(|(expr, _)| expr).ok_or(MALFORMED)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{codec, term::gl};

    #[test]
    fn a_filter_survives_the_wire() {
        let gpu = Expr::part(PartKind::Gpu, Expr::is(Term::common("T4")));
        let expr = Expr::all([Expr::is(gl::MACHINE), Expr::any([gpu.negated(), Expr::TRUE])]);
        assert_eq!(codec::decode::<Expr>(1, &codec::encode(1, &expr)).unwrap(), expr);
    }

    #[test]
    fn a_deep_or_malformed_filter_is_refused_while_decoding() {
        let deep = std::iter::once(Step::All(0)).chain((0..5000).map(|_| Step::Not));
        for steps in [deep.collect(), vec![Step::Not], vec![], vec![Step::All(0), Step::All(0)]] {
            assert!(codec::decode::<Expr>(1, &codec::encode(1, &steps)).is_err());
        }
    }
}

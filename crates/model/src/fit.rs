//! How well a matching machine fits a query, so that the best fit can come first.

use crate::{Expr, PartKind, Shape, Test, Thing, Truth, matcher::part_truth, term::gl};
use serde::{Deserialize, Serialize};

/// How a machine relates to the classes that were asked for. The loosest of them counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Degree {
    Exact,
    MoreSpecific,
    Successor,
}

impl Degree {
    pub fn name(self) -> &'static str {
        match self {
            Self::Exact => "exact",
            Self::MoreSpecific => "more specific",
            Self::Successor => "successor",
        }
    }
}

/// Smaller is better: no GPUs that nobody asked for, then the degree, then the least hardware.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fit {
    idle_gpus: u32,
    pub degree: Degree,
    gpus: u32,
    gpu_memory: u64,
    cores: u32,
    memory: u64,
}

impl Fit {
    /// What matters most of it. Among machines of one tier, a job may as well stay at home.
    pub fn tier(&self) -> impl Ord + use<> {
        (self.idle_gpus, self.degree, self.gpu_memory)
    }
}

pub struct Ranker<'a> {
    expr: &'a Expr,
    wants_gpus: bool,
    names_classes: bool,
}

impl<'a> Ranker<'a> {
    pub fn new(expr: &'a Expr) -> Self {
        let gpu =
            |node: &Expr| matches!(node, Expr::Part(PartKind::Gpu, _) | Expr::Test(Test::Gpus(..)));
        let class = |node: &Expr| matches!(node, Expr::Test(Test::Is(_)));
        Self { expr, wants_gpus: expr.contains(&gpu), names_classes: expr.contains(&class) }
    }

    /// The fit of a shape that is known to match.
    pub fn fit(&self, shape: &Shape) -> Fit {
        let gpu_memory =
            shape.parts_of(PartKind::Gpu).filter_map(|gpu| gpu.thing.number(&gl::MEMORY));
        let degree = self.names_classes.then(|| degree(self.expr, shape, &shape.thing)).flatten();
        Fit {
            idle_gpus: if self.wants_gpus { 0 } else { shape.gpus() },
            degree: degree.unwrap_or(Degree::Exact),
            gpus: shape.gpus(),
            gpu_memory: gpu_memory.fold(0.0, f64::max) as u64,
            cores: shape.cores.unwrap_or(u32::MAX),
            memory: shape.memory.unwrap_or(u64::MAX),
        }
    }
}

/// `None` where no class of `expr` holds.
fn degree(expr: &Expr, shape: &Shape, thing: &Thing) -> Option<Degree> {
    let of_part = |kind: PartKind, condition: &Expr| {
        let meant = shape.parts_of(kind).filter(|part| part_truth(condition, part) == Truth::True);
        meant.filter_map(|part| degree(condition, shape, &part.thing)).min()
    };
    match expr {
        Expr::All(items) => items.iter().filter_map(|item| degree(item, shape, thing)).max(),
        Expr::Any(items) => items.iter().filter_map(|item| degree(item, shape, thing)).min(),
        Expr::Not(_) => expr.inside_apart().and_then(|inner| degree(inner, shape, thing)),
        Expr::Part(kind, condition) => of_part(*kind, condition),
        Expr::Adapter(condition) => of_part(PartKind::Network, condition),
        Expr::Test(Test::Is(class)) if *class == gl::MACHINE || thing.exact.contains(class) => {
            Some(Degree::Exact)
        }
        Expr::Test(Test::Is(class)) => thing.is(class).then_some(Degree::MoreSpecific),
        Expr::Test(Test::Succeeds(class)) => {
            thing.succeeds.contains(class).then_some(Degree::Successor)
        }
        Expr::Test(_) => None,
    }
}

//! The discovery query for a condition.

use crate::{
    attributes::{Attribute, Figure, MEGABYTE, NETWORKS, Source},
    condition::{Check, Condition},
    tree::{Kind, site_of},
};
use gridlore_model::{Expr, Op, PartKind, Term, Test, Value, term::gl};

/// What holds for the machines of every entry that meets the condition, and maybe for more.
pub fn query(condition: &Condition) -> Expr {
    match condition {
        _ if !condition.may_hold() => Expr::FALSE,
        Condition::All(items) => Expr::all(items.iter().map(query)),
        Condition::Any(items) => Expr::any(items.iter().map(query)),
        Condition::Test(Attribute(_, source), check) => of_test(source, check),
        // An environment needs all of its machines, whatever they are called.
        Condition::Where(query) if !query.1.reads_name() => query.0.clone().apart(),
        _ => Expr::TRUE,
    }
}

/// The machine that the environment of every entry which meets the condition is named after.
pub fn first_machine(condition: &Condition) -> Option<&str> {
    match condition {
        Condition::All(items) => items.iter().find_map(first_machine),
        Condition::Test(Attribute(_, Source::Id(Kind::Environment)), Check::Exact(Op::Eq, id)) => {
            Some(id.split_once('/')?.1)
        }
        _ => None,
    }
}

fn of_test(source: &Source, check: &Check) -> Expr {
    let at = |id: &str| site_of(id).map_or(Expr::FALSE, |site| Expr::Test(Test::Site(site)));
    match (source, check) {
        (Source::Figure(figure), Check::Number(op, number)) => of_figure(*figure, *op, *number),
        (Source::Id(_), Check::Exact(Op::Eq, id) | Check::Caseless(Op::Eq, id)) => at(id),
        (Source::Id(_), Check::Pattern(pattern)) => pattern
            .initial
            .as_deref()
            .filter(|start| start.contains([':', '/']))
            .map_or(Expr::TRUE, at),
        (Source::Networks, Check::Exact(Op::Eq, name) | Check::Caseless(Op::Eq, name)) => {
            let named = NETWORKS.into_iter().filter(|(_, label)| label == name);
            Expr::any(
                named.map(|(class, _)| Expr::part(PartKind::Network, Expr::is(class)).apart()),
            )
        }
        _ => Expr::TRUE,
    }
}

fn of_figure(figure: Figure, op: Op, number: i64) -> Expr {
    // A figure stands for the amounts from `least` up to `beyond`.
    let within = |property: Term, least: f64, beyond: f64| {
        let bounds =
            [(op != Op::Le && op != Op::Lt, Op::Ge, least), (op != Op::Ge, Op::Lt, beyond)];
        let needed = bounds.into_iter().filter(|(is_needed, ..)| *is_needed);
        Expr::all(
            needed
                .map(|(_, op, amount)| Expr::compare(property.clone(), op, Value::Number(amount))),
        )
    };
    let (amount, gpu) = (number as f64, |condition| Expr::part(PartKind::Gpu, condition).apart());
    let size = |property| within(property, amount * MEGABYTE, (amount + 1.0) * MEGABYTE);
    match figure {
        Figure::Cores => within(gl::CORES, amount, amount + 1.0),
        Figure::Memory => size(gl::MEMORY),
        Figure::Disk => size(gl::DISK),
        Figure::Gpus => match (op, number.try_into()) {
            (Op::Eq | Op::Ge, Ok(count)) => Expr::Test(Test::Gpus(Op::Ge, count)).apart(),
            _ => Expr::TRUE,
        },
        Figure::GpuMemory => gpu(size(gl::MEMORY)),
        Figure::GpuCapability => {
            gpu(within(gl::CAPABILITY, (amount - 0.51) / 10.0, (amount + 0.51) / 10.0))
        }
    }
}

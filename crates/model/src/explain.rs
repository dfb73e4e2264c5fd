//! Why a query finds nothing: what each clause leaves, which clauses clash, and what comes close.

use crate::{
    Expr, Matcher, Op, PartKind, Shape, SiteName, Term, Test, Thing, Truth, Value,
    matcher::{Machine, part_truth},
    term::gl,
    text::{counted, some_of},
    units::Quantity,
};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use std::collections::BTreeSet;

/// Later clauses are explained as one.
const MAX_CLAUSES: usize = 12;
const NEAR_MISSES: usize = 3;

/// One of the conditions that a query joins with `and`.
#[derive(Clone, Debug, PartialEq)]
pub struct Clause {
    pub text: String,
    pub expr: Expr,
    /// What the clause measures, if it is one comparison of an amount.
    pub quantity: Option<Quantity>,
    /// The definitions of sites' terms that were expanded into `expr`.
    pub definitions: Vec<(Term, crate::why::Step)>,
}

impl Clause {
    /// A clause of common terms that measures nothing.
    pub fn plain(text: String, expr: Expr) -> Self {
        Self { text, expr, quantity: None, definitions: Vec::new() }
    }

    /// What `clauses` ask together.
    pub fn join(clauses: &[Self]) -> Expr {
        Expr::all(clauses.iter().map(|clause| clause.expr.clone()))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Explanation {
    pub machines: u64,
    pub clauses: Vec<ClauseCount>,
    /// A smallest set of clauses that no machine meets together.
    pub clash: Vec<String>,
    pub nearest: Vec<NearMiss>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClauseCount {
    pub clause: String,
    /// Machines that meet this clause by itself.
    pub alone: u64,
    /// Machines that meet this clause and all before it.
    pub left: u64,
    /// Machines whose site does not state what the clause asks.
    pub unknown: u64,
    /// The closest value on offer, when no machine meets the clause.
    pub best: Option<String>,
    /// How many cores or GPUs all machines have together, when that would be enough.
    pub in_all: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NearMiss {
    pub site: SiteName,
    pub names: Vec<SmolStr>,
    pub shortfalls: Vec<Shortfall>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shortfall {
    pub clause: String,
    /// What the machine has, and how far off that is.
    pub detail: String,
}

/// Machines that the query cannot tell apart.
struct Run<'a> {
    names: &'a [SmolStr],
    machine: Machine<'a>,
}

/// The clauses, with a matcher for each subset that is asked about.
struct Clauses<'a> {
    clauses: &'a [Clause],
    matchers: std::collections::HashMap<u16, Matcher>,
}

impl Clauses<'_> {
    fn truth(&mut self, subset: u16, machine: Machine) -> Truth {
        self.matcher(subset).truth(machine)
    }

    fn matcher(&mut self, subset: u16) -> &Matcher {
        self.matchers.entry(subset).or_insert_with(|| {
            let chosen =
                self.clauses.iter().enumerate().filter(|(index, _)| subset >> index & 1 == 1);
            Matcher::new(&Expr::all(chosen.map(|(_, clause)| clause.expr.clone())))
                .or_else(|_| Matcher::new(&Expr::FALSE))
                .expect("an empty filter compiles")
        })
    }

    fn count(&mut self, subset: u16, runs: &[Run], truth: Truth) -> u64 {
        let matcher = self.matcher(subset);
        runs.iter()
            .filter(|run| matcher.truth(run.machine) == truth)
            .map(|run| run.names.len() as u64)
            .sum()
    }

    /// The clauses that a machine must be let off. Counts come last, so that two A100s beside two
    /// T4s read as too few Ampere GPUs.
    fn shortfalls(&mut self, machine: Machine) -> Vec<(usize, Gap)> {
        let is_count =
            |index: &usize| matches!(self.clauses[*index].expr, Expr::Test(Test::Gpus(..)));
        let (counts, others): (Vec<_>, Vec<_>) = (0..self.clauses.len()).partition(is_count);
        let (mut met, mut missed) = (0, Vec::new());
        for index in others.into_iter().chain(counts) {
            if self.truth(met | 1 << index, machine) == Truth::True {
                met |= 1 << index;
            } else {
                missed.push((index, self.gap(index, met, machine)));
            }
        }
        missed.sort_by_key(|(index, _)| *index);
        missed
    }

    /// How far a machine is from one clause, given the clauses that it `met`.
    fn gap(&mut self, index: usize, met: u16, machine: Machine) -> Gap {
        let shape = machine.shape;
        let (clauses, alone) = (self.clauses, self.truth(1 << index, machine));
        match &clauses[index].expr {
            Expr::Test(Test::Compare(properties, ..))
                if alone == Truth::False
                    && numbers(&shape.thing, properties).next().is_none()
                    && properties.iter().all(|property| shape.builtin(property).is_none()) =>
            {
                Gap::Other
            }
            Expr::Part(kind, condition)
                if alone == Truth::True
                    && !matches!(**condition, Expr::Test(Test::Compare(.., Value::Number(_)))) =>
            {
                Gap::OtherDevice(*kind)
            }
            Expr::Test(Test::Gpus(op, asked)) => {
                let have = self.matcher(met).matched_gpus(machine).count_ones();
                Gap::amount([f64::from(have)], *op, f64::from(*asked))
            }
            Expr::Test(Test::Compare(properties, op, Value::Number(asked))) => {
                let builtin = properties.iter().filter_map(|property| shape.builtin(property));
                Gap::amount(builtin.chain(numbers(&shape.thing, properties)), *op, *asked)
            }
            Expr::Part(kind, _) if shape.parts_of(*kind).next().is_none() => Gap::NoPart(*kind),
            Expr::Part(kind, condition) => match &**condition {
                Expr::Test(Test::Compare(properties, op, Value::Number(asked))) => {
                    let others =
                        clauses.iter().enumerate().filter(|(other, _)| met >> other & 1 == 1);
                    let others: Vec<&Expr> =
                        others.filter_map(|(_, c)| condition_on(*kind, &c.expr)).collect();
                    let meant = shape.parts_of(*kind).filter(|part| {
                        others.last().is_none_or(|other| part_truth(other, part) == Truth::True)
                    });
                    Gap::amount(
                        meant.flat_map(|part| numbers(&part.thing, properties)),
                        *op,
                        *asked,
                    )
                }
                _ => Gap::OtherPart(*kind),
            },
            Expr::Adapter(_) => Gap::OtherPart(PartKind::Network),
            _ if alone == Truth::Unknown => Gap::Unstated,
            _ => Gap::Other,
        }
    }
}

fn condition_on(kind: PartKind, expr: &Expr) -> Option<&Expr> {
    match expr {
        Expr::Part(of, condition) if *of == kind => Some(condition),
        Expr::Adapter(condition) if kind == PartKind::Network => Some(condition),
        _ => None,
    }
}

fn numbers<'a>(thing: &'a Thing, properties: &'a [Term]) -> impl Iterator<Item = f64> + 'a {
    properties.iter().flat_map(|property| thing.values_of(property)).filter_map(Value::number)
}

#[derive(Clone, Copy)]
enum Gap {
    Amount {
        have: f64,
        op: Op,
        asked: f64,
    },
    Unstated,
    NoPart(PartKind),
    OtherPart(PartKind),
    /// A part meets the clause, but not the one that meets the others.
    OtherDevice(PartKind),
    Other,
}

impl Gap {
    fn amount(values: impl IntoIterator<Item = f64>, op: Op, asked: f64) -> Self {
        let nearest =
            values.into_iter().min_by(|a, b| (a - asked).abs().total_cmp(&(b - asked).abs()));
        nearest.map_or(Self::Unstated, |have| Self::Amount { have, op, asked })
    }

    /// From 0 for a hair's breadth to a little over 1 for something else altogether.
    fn distance(self) -> f64 {
        match self {
            Self::Amount { have, asked, .. } => {
                (have - asked).abs() / have.abs().max(asked.abs()).max(1e-9)
            }
            Self::Unstated => 0.9,
            Self::OtherPart(_) | Self::OtherDevice(_) | Self::Other => 1.0,
            Self::NoPart(_) => 1.1,
        }
    }

    fn describe(self, quantity: Option<Quantity>, shape: &Shape) -> String {
        match self {
            Self::Amount { have, op, asked } => {
                let (has, off) = (show(have, quantity), show((have - asked).abs(), quantity));
                match have.total_cmp(&asked) {
                    order if op.accepts(order) || order.is_eq() => format!("has {has}"),
                    std::cmp::Ordering::Less => format!("has {has}, {off} short"),
                    _ => format!("has {has}, {off} over"),
                }
            }
            Self::Unstated => "unknown: its site does not state it".into(),
            Self::NoPart(kind) => format!("lists no {}", kind.word()),
            Self::OtherPart(kind) => {
                let labels: BTreeSet<_> = shape.parts_of(kind).map(|part| part.label()).collect();
                if labels.is_empty() {
                    Self::NoPart(kind).describe(None, shape)
                } else {
                    format!("has {}", some_of(labels, 3))
                }
            }
            Self::OtherDevice(kind) => format!(
                "another {0} meets it, but conditions on `{0}` that `and` joins hold for the same one",
                kind.word()
            ),
            Self::Other => "does not meet it".into(),
        }
    }
}

fn show(amount: f64, quantity: Option<Quantity>) -> String {
    match quantity {
        // "424 MiB short" is prose, so the unit stands apart.
        Some(quantity @ (Quantity::Size | Quantity::Rate)) => {
            let text = quantity.format(amount);
            let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(0));
            format!("{number} {unit}")
        }
        Some(quantity) => quantity.format(amount),
        None => ((amount * 1e6).round() / 1e6).to_string(),
    }
}

fn at_most(clauses: &[Clause]) -> Vec<Clause> {
    if clauses.len() <= MAX_CLAUSES {
        return clauses.to_vec();
    }
    let (first, later) = clauses.split_at(MAX_CLAUSES - 1);
    let text = format!("the last {} clauses", later.len());
    first.iter().cloned().chain([Clause::plain(text, Clause::join(later))]).collect()
}

/// The clauses that a machine fails, each with how far off it is.
pub fn shortfalls(clauses: &[Clause], machine: Machine) -> Vec<Shortfall> {
    let clauses = at_most(clauses);
    let missed = Clauses { clauses: &clauses, matchers: Default::default() }.shortfalls(machine);
    let describe = |(index, gap): (usize, Gap)| Shortfall {
        clause: clauses[index].text.clone(),
        detail: gap.describe(clauses[index].quantity, machine.shape),
    };
    missed.into_iter().map(describe).collect()
}

pub fn explain<'a>(
    clauses: &[Clause],
    shapes: impl IntoIterator<Item = (&'a SiteName, &'a Shape)>,
) -> Explanation {
    let clauses = at_most(clauses);
    let everything = (1u16 << clauses.len()) - 1;
    let mut set = Clauses { clauses: &clauses, matchers: Default::default() };
    let whole = set.matcher(everything).clone();
    let runs = shapes.into_iter().flat_map(|(site, shape)| whole.runs(site, shape));
    let runs: Vec<Run> = runs.map(|(names, machine)| Run { names, machine }).collect();

    let mut counts = Vec::new();
    for (index, clause) in clauses.iter().enumerate() {
        let alone = set.count(1 << index, &runs, Truth::True);
        let gaps = runs.iter().filter(|_| alone == 0).map(|run| set.gap(index, 0, run.machine));
        let best = match gaps.min_by(|a, b| a.distance().total_cmp(&b.distance())) {
            Some(Gap::Amount { have, .. }) => Some(show(have, clause.quantity)),
            _ => None,
        };
        counts.push(ClauseCount {
            clause: clause.text.clone(),
            alone,
            left: set.count((2 << index) - 1, &runs, Truth::True),
            unknown: set.count(1 << index, &runs, Truth::Unknown),
            in_all: in_all(&clause.expr, &runs).filter(|_| best.is_some()),
            best,
        });
    }

    let mut clash = 0;
    if let Some(hopeless) = counts.iter().position(|count| count.alone == 0) {
        clash = 1 << hopeless;
    } else if counts.last().is_some_and(|count| count.left == 0) {
        clash = everything;
        for index in (0..clauses.len()).rev() {
            if set.count(clash & !(1 << index), &runs, Truth::True) == 0 {
                clash &= !(1 << index);
            }
        }
    }
    let clash = clauses.iter().enumerate().filter(|(index, _)| clash >> index & 1 == 1);

    Explanation {
        machines: runs.iter().map(|run| run.names.len() as u64).sum(),
        clauses: counts,
        clash: clash.map(|(_, clause)| clause.text.clone()).collect(),
        nearest: nearest(&mut set, &runs),
    }
}

/// The federation's cores or GPUs, if a clause asks for no more than that on one machine.
fn in_all(clause: &Expr, runs: &[Run]) -> Option<u64> {
    let (property, asked) = match clause {
        Expr::Test(Test::Gpus(Op::Ge | Op::Gt, count)) => (gl::GPUS, f64::from(*count)),
        Expr::Test(Test::Compare(properties, Op::Ge | Op::Gt, asked))
            if *properties == [gl::CORES] =>
        {
            (gl::CORES, asked.number()?)
        }
        _ => return None,
    };
    let total: f64 = runs
        .iter()
        .filter_map(|run| Some(run.machine.shape.builtin(&property)? * run.names.len() as f64))
        .sum();
    (total >= asked).then_some(total as u64)
}

fn nearest(set: &mut Clauses, runs: &[Run]) -> Vec<NearMiss> {
    let distance =
        |missed: Vec<(usize, Gap)>| missed.iter().map(|(_, gap)| 1.0 + gap.distance()).sum();
    let mut ranked: Vec<(f64, &Run)> =
        runs.iter().map(|run| (distance(set.shortfalls(run.machine)), run)).collect();
    ranked.retain(|(distance, _)| *distance > 0.0);
    ranked.sort_by(|a, b| a.0.total_cmp(&b.0).then_with(|| a.1.machine.site.cmp(b.1.machine.site)));
    let mut nearest: Vec<NearMiss> = Vec::new();
    for (_, run) in ranked.into_iter().take(256) {
        let (site, shortfalls) = (run.machine.site, shortfalls(set.clauses, run.machine));
        match nearest.iter().position(|miss| miss.site == *site && miss.shortfalls == shortfalls) {
            Some(alike) => nearest[alike].names.extend_from_slice(run.names),
            None if nearest.len() == NEAR_MISSES => break,
            None => {
                nearest.push(NearMiss { site: site.clone(), names: run.names.to_vec(), shortfalls })
            }
        }
    }
    nearest
}

impl Explanation {
    /// The cause in one sentence.
    pub fn summary(&self) -> String {
        let quoted: Vec<String> = self.clash.iter().map(|clause| format!("`{clause}`")).collect();
        match &quoted[..] {
            _ if self.machines == 0 => "no site describes any machine".into(),
            [] => format!("{} described", counted(self.machines, "machine")),
            [only] => {
                let count = self.clauses.iter().find(|count| count.clause == self.clash[0]);
                match count.and_then(|count| Some((count.best.as_ref()?, count.in_all))) {
                    Some((best, Some(all))) => format!(
                        "no machine meets {only}; the best on offer is {best}, of {all} in all"
                    ),
                    Some((best, None)) => {
                        format!("no machine meets {only}; the best on offer is {best}")
                    }
                    None => format!("no machine meets {only}"),
                }
            }
            [first @ .., last] => {
                let unstated = self
                    .clauses
                    .iter()
                    .find(|count| count.unknown > 0 && self.clash.contains(&count.clause));
                let unstated = unstated.map(|count| {
                    format!(
                        "; `{}` is unknown for {}",
                        count.clause,
                        counted(count.unknown, "machine")
                    )
                });
                format!(
                    "{} and {last} clash: some machine meets each, but none meets them together{}",
                    first.join(", "),
                    unstated.unwrap_or_default()
                )
            }
        }
    }
}

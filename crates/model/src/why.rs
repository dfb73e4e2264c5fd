//! Why a machine matches: the chain from what its site stated to what was asked.

use crate::{
    Expr, Matcher, PartKind, SiteName, Term, Test, Thing, Truth, Value,
    explain::Clause,
    matcher::{Machine, compares, part_truth},
    shape::{Author, Reason},
    term::gl,
    units::Quantity,
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Step {
    pub says: String,
    /// Who says it: a site, or with `None` the common ontology.
    pub by: Author,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Chain {
    pub clause: String,
    pub steps: Vec<Step>,
}

/// Finds the chains for one query, compiling each of its conditions once.
#[derive(Default)]
pub struct Tracer {
    matchers: std::collections::HashMap<Expr, Option<Matcher>>,
}

impl Tracer {
    pub fn chains(&mut self, clauses: &[Clause], machine: Machine) -> Vec<Chain> {
        let chain = |clause: &Clause| {
            let mut trace =
                Trace { machine, quantity: clause.quantity, steps: Vec::new(), shown: Vec::new() };
            self.follow(&clause.expr, &mut trace);
            let Trace { mut steps, shown, .. } = trace;
            // The asker's side of the chain: the definitions by which the query reaches the facts.
            let used = clause.definitions.iter().filter(|(class, _)| !shown.contains(class));
            steps.extend(used.map(|(_, step)| step.clone()));
            steps.dedup();
            Chain { clause: clause.text.clone(), steps }
        };
        clauses.iter().map(chain).collect()
    }

    fn holds(&mut self, expr: &Expr, machine: Machine) -> bool {
        if !self.matchers.contains_key(expr) {
            self.matchers.insert(expr.clone(), Matcher::new(expr).ok());
        }
        self.matchers[expr].as_ref().is_some_and(|matcher| matcher.truth(machine) == Truth::True)
    }

    fn follow(&mut self, expr: &Expr, trace: &mut Trace) {
        let machine = trace.machine;
        match expr {
            Expr::All(items) => items.iter().for_each(|item| self.follow(item, trace)),
            Expr::Any(items) => {
                if let Some(item) = items.iter().find(|item| self.holds(item, machine)) {
                    self.follow(item, trace);
                }
            }
            Expr::Not(_) => match expr.inside_apart() {
                Some(inner) => self.follow(inner, trace),
                None => {
                    trace.stated("nothing that is stated of it meets the negated condition".into())
                }
            },
            Expr::Part(kind, condition) => trace.part(*kind, condition),
            Expr::Adapter(condition) => trace.part(PartKind::Network, condition),
            Expr::Test(test) => trace.test(test, &machine.shape.thing, "it"),
        }
    }
}

struct Trace<'a> {
    machine: Machine<'a>,
    quantity: Option<Quantity>,
    steps: Vec<Step>,
    /// The classes that the owner's own reasoning gave it.
    shown: Vec<Term>,
}

impl Trace<'_> {
    fn site(&self) -> Option<SiteName> {
        Some(self.machine.site.clone())
    }

    fn stated(&mut self, says: String) {
        self.steps.push(Step { says, by: self.site() });
    }

    fn part(&mut self, kind: PartKind, condition: &Expr) {
        let shape = self.machine.shape;
        if let Some(part) =
            shape.parts_of(kind).find(|part| part_truth(condition, part) == Truth::True)
        {
            self.within_part(condition, part, &format!("its {}", kind.word()));
        }
    }

    fn within_part(&mut self, condition: &Expr, part: &crate::Part, subject: &str) {
        let holding =
            condition.children().iter().filter(|item| part_truth(item, part) == Truth::True);
        match condition {
            Expr::Test(test) => self.test(test, &part.thing, subject),
            Expr::Any(_) => holding.take(1).for_each(|item| self.within_part(item, part, subject)),
            _ => holding.for_each(|item| self.within_part(item, part, subject)),
        }
    }

    fn test(&mut self, test: &Test, thing: &Thing, subject: &str) {
        match test {
            Test::Is(class) => self.class(class, thing, subject),
            Test::Succeeds(earlier) => {
                let later = thing.reasons.iter().find_map(|(key, reason)| match reason {
                    Reason::From(later, by) if *key == successors_of(earlier) => Some((later, by)),
                    _ => None,
                });
                if let Some((later, by)) = later {
                    self.class(later, thing, subject);
                    self.steps
                        .push(Step { says: format!("{later} succeeds {earlier}"), by: by.clone() });
                }
            }
            Test::Compare(properties, op, asked) => {
                let passes = |value: &Value| compares(value, *op, asked);
                self.value(properties, &passes, thing, subject);
            }
            Test::Range(properties, bounds) => {
                let passes =
                    |value: &Value| bounds.iter().all(|(op, bound)| compares(value, *op, bound));
                self.value(properties, &passes, thing, subject);
            }
            Test::Gpus(..) => {
                let gpus = self.machine.shape.parts_of(PartKind::Gpu);
                let gpus: Vec<_> =
                    gpus.map(|gpu| format!("{} x {}", gpu.count, gpu.label())).collect();
                self.stated(format!(
                    "it has {}",
                    if gpus.is_empty() { "no GPU".into() } else { gpus.join(" and ") }
                ));
            }
            Test::Name(_) => self.stated(format!("{subject} has that name")),
            Test::Site(site) => self.stated(format!("it is at {site}")),
        }
    }

    fn class(&mut self, class: &Term, thing: &Thing, subject: &str) {
        let mut backwards = Vec::new();
        let mut class = class;
        // The bound guards against a cycle in reasons that another site sent.
        for _ in 0..thing.reasons.len() {
            self.shown.push(class.clone());
            let mut step = |says, by| backwards.push(Step { says, by });
            match thing.reason(class) {
                Some(Reason::From(narrower, by)) => {
                    step(format!("{narrower} is a kind of {class}"), by.clone());
                    class = narrower;
                    continue;
                }
                Some(Reason::Recognised(text)) => {
                    step(format!("{text:?} is recognised as {class}"), None);
                    step(format!("{subject} is described as {text:?}"), self.site());
                }
                Some(Reason::Defined(definition, by)) => {
                    step(format!("{subject} {definition}, which makes it a {class}"), by.clone());
                }
                Some(Reason::Stated) | None => step(format!("{subject} is a {class}"), self.site()),
            }
            break;
        }
        self.steps.extend(backwards.into_iter().rev());
    }

    fn value(
        &mut self,
        properties: &[Term],
        passes: &dyn Fn(&Value) -> bool,
        thing: &Thing,
        subject: &str,
    ) {
        let shape = self.machine.shape;
        let found = properties.iter().find_map(|property| {
            let builtin = shape.builtin(property).filter(|_| std::ptr::eq(thing, &*shape.thing));
            let mut values =
                builtin.map(Value::Number).into_iter().chain(thing.values_of(property).cloned());
            values.find(passes).map(|value| (property, value))
        });
        let Some((property, value)) = found else { return };
        let shown = match (self.quantity.or(common_quantity(property)), &value) {
            (Some(quantity), Value::Number(amount)) => quantity.format(*amount),
            _ => value.to_string(),
        };
        let key = if let Value::Term(feature) = &value { feature } else { property };
        match thing.reason(key).or(thing.reason(property)) {
            Some(Reason::From(class, by)) if thing.is(class) => {
                self.class(class, thing, subject);
                self.steps
                    .push(Step { says: format!("{class} has {property} {shown}"), by: by.clone() });
            }
            Some(Reason::From(stated, by)) => {
                self.stated(format!("{subject} has {stated} {shown}"));
                self.steps.push(Step {
                    says: format!("{stated} is a kind of {property}"),
                    by: by.clone(),
                });
            }
            Some(Reason::Recognised(text)) => {
                self.stated(format!("{subject} is a {text:?}, so has {property} {shown}"))
            }
            _ => self.stated(format!("{subject} has {property} {shown}")),
        }
    }
}

/// The key in [`Thing::reasons`] that says by which class a thing succeeds `class`.
pub fn successors_of(class: &Term) -> Term {
    Term::from_iri(&format!("{}+", class.iri()))
}

fn common_quantity(property: &Term) -> Option<Quantity> {
    let sizes = [gl::MEMORY, gl::DISK, gl::SIZE].contains(property).then_some(Quantity::Size);
    sizes.or((*property == gl::BANDWIDTH).then_some(Quantity::Rate))
}

//! Expands a site's term into a filter, so that it selects machines whose owners never heard of it.
//! Only the axioms of a term's owner are followed.

use crate::{
    axiom::Class,
    links::site_of,
    schema::{Index, Schema},
};
use gridlore_model::{
    Expr, Op, PartKind, Term, Test, Value, expr::MAX_NODES, matcher::compares, term::gl, why::Step,
};
use std::collections::BTreeSet;

/// A definition that is too large, or nests too deeply, to be a filter.
pub struct TooLarge;

const MAX_DEPTH: usize = 48;

pub struct Expander<'a> {
    schema: &'a Schema,
    budget: usize,
    /// The classes being expanded. Met again, one stands only for what owners inferred.
    open: Vec<Term>,
    pub definitions: Vec<(Term, Step)>,
}

/// `term` and what falls under it, going only by each term's owner. Owners of machines already
/// place them under every common class, so those are not opened.
fn below(index: &Index<Term>, term: &Term) -> Vec<(Term, Option<Term>)> {
    let (mut found, mut seen, mut next) =
        (vec![(term.clone(), None)], BTreeSet::from([term.clone()]), 0);
    while let Some((wide, _)) = found.get(next).cloned() {
        let by_owner = index.of(&wide).iter().filter(|(_, by)| by.is_some() && *by == wide.owner());
        found.extend(
            by_owner
                .filter(|(narrow, _)| seen.insert(narrow.clone()))
                .map(|(narrow, _)| (narrow.clone(), Some(wide.clone()))),
        );
        next += 1;
    }
    found
}

impl<'a> Expander<'a> {
    pub fn new(schema: &'a Schema) -> Self {
        Self { schema, budget: MAX_NODES / 2, open: Vec::new(), definitions: Vec::new() }
    }

    /// A property and those that it covers.
    pub fn properties(&self, property: &Term) -> Vec<Term> {
        below(&self.schema.narrower_properties, property)
            .into_iter()
            .map(|(term, _)| term)
            .collect()
    }

    /// A filter for the members of `class`, which are machines or, with `in_part`, parts.
    pub fn class(&mut self, class: &Term, in_part: bool) -> Result<Expr, TooLarge> {
        self.named(class, in_part, 0)
    }

    fn named(&mut self, class: &Term, in_part: bool, depth: usize) -> Result<Expr, TooLarge> {
        let (schema, mut ways) = (self.schema, Vec::new());
        let opened = self.open.len();
        let mut members = below(&schema.narrower, class);
        members.retain(|(member, _)| member == class || !self.open.contains(member));
        for (member, wide) in &members {
            self.budget = self.budget.checked_sub(1).ok_or(TooLarge)?;
            ways.push(Expr::is(member.clone()));
            if let Some(wide) = wide.as_ref().filter(|wide| member.owner() != wide.owner()) {
                self.note(wide, format!("every {member} is a {wide}"));
            }
        }
        members.retain(|(member, _)| !self.open.contains(member));
        self.open.extend(members.iter().map(|(member, _)| member.clone()));
        for (member, _) in &members {
            for (definition, _) in
                schema.definitions.of(member).iter().filter(|(_, by)| *by == member.owner())
            {
                ways.push(self.expression(definition, in_part, depth + 1)?);
                self.note(
                    member,
                    format!("whatever {} is a {member}", schema.describe(definition)),
                );
            }
        }
        self.open.truncate(opened);
        Ok(Expr::any(ways))
    }

    fn note(&mut self, class: &Term, says: String) {
        let note = (class.clone(), Step { says, by: class.owner() });
        if !self.definitions.contains(&note) {
            self.definitions.push(note);
        }
    }

    fn expression(&mut self, class: &Class, in_part: bool, depth: usize) -> Result<Expr, TooLarge> {
        self.budget = self.budget.checked_sub(1).filter(|_| depth < MAX_DEPTH).ok_or(TooLarge)?;
        let mut each = |members: &[Class]| {
            members
                .iter()
                .map(|member| self.expression(member, in_part, depth + 1))
                .collect::<Result<Vec<_>, _>>()
        };
        Ok(match class {
            Class::Named(term) => self.named(term, in_part, depth + 1)?,
            Class::And(members) => Expr::all(each(members)?),
            Class::Or(members) => Expr::any(each(members)?),
            // Shapes keep no individuals but parts, so other links are left to the machines' owners.
            Class::Some(property, filler) => {
                let properties = self.properties(property);
                let kinds = PartKind::ALL
                    .into_iter()
                    .filter(|kind| !in_part && properties.contains(&kind.property()));
                let parts = kinds.map(|kind| {
                    Ok(Expr::part(kind, self.expression(filler, true, depth + 1)?).apart())
                });
                Expr::any(parts.collect::<Result<Vec<_>, _>>()?)
            }
            Class::Values(property, bounds) => match self.schema.bounds(property, bounds) {
                Ok(bounds) => self.values(property, &bounds, in_part, depth)?,
                Err(_) => Expr::FALSE,
            },
        })
    }

    fn values(
        &mut self,
        property: &Term,
        bounds: &[(Op, Value)],
        in_part: bool,
        depth: usize,
    ) -> Result<Expr, TooLarge> {
        let (schema, properties) = (self.schema, self.properties(property));
        let stated = match bounds {
            [(Op::Eq, Value::Term(site))] if properties.contains(&gl::SITE) => {
                return Ok(site_of(site).map_or(Expr::FALSE, |site| Expr::Test(Test::Site(site))));
            }
            [(op, value)] if *op != Op::Ne => Test::Compare(properties, *op, value.clone()),
            _ => Test::Range(properties, bounds.to_vec()),
        };
        // A site may give its own property's value to a whole class, whose members never heard of it.
        let (owner, mut ways) = (property.owner(), vec![Expr::Test(stated)]);
        for class in schema.classes.iter().filter(|class| owner.is_some() && class.owner() == owner)
        {
            let passes =
                |value: Value| bounds.iter().all(|(op, asked)| compares(&value, *op, asked));
            let given = schema.facts.of(class).iter().any(|((of, value), _)| {
                of == property && schema.measure(property).read(value).is_ok_and(passes)
            });
            if given {
                ways.push(self.named(class, in_part, depth + 1)?);
            }
        }
        Ok(Expr::any(ways))
    }
}

//! Axioms, indexed for reasoning and for expanding a query's terms.

use crate::{
    axiom::{Axiom, Class},
    w3c,
};
use gridlore_model::{
    Op, PartKind, Term, Value,
    shape::Author,
    term::gl,
    units::{MAX_AMOUNT, Quantity, Unit},
};
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};

/// For each term, what axioms say of it and whose each axiom is.
#[derive(Clone)]
pub struct Index<T>(HashMap<Term, Vec<(T, Author)>>);

impl<T> Default for Index<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T> Index<T> {
    pub fn of(&self, term: &Term) -> &[(T, Author)] {
        self.0.get(term).map_or(&[], Vec::as_slice)
    }

    fn add(&mut self, term: &Term, item: T, author: &Author) {
        self.0.entry(term.clone()).or_default().push((item, author.clone()));
    }
}

impl Index<Term> {
    /// `start` and all that it leads to, nearest first, each with the author of the step that reached it.
    pub fn walk<'a>(
        &'a self,
        start: &Term,
    ) -> impl Iterator<Item = (Term, Option<&'a Author>)> + use<'a> {
        let (mut seen, mut pending) = (HashSet::new(), VecDeque::from([(start.clone(), None)]));
        let start = start.clone();
        std::iter::from_fn(move || {
            let (term, by) = pending.pop_front()?;
            let new = self.of(&term).iter().filter(|(to, _)| *to != start && seen.insert(to));
            pending.extend(new.map(|(to, by)| (to.clone(), Some(by))));
            Some((term, by))
        })
    }

    pub fn closure<'a>(&'a self, start: &Term) -> impl Iterator<Item = Term> + use<'a> {
        self.walk(start).map(|(term, _)| term)
    }
}
#[derive(Clone, Default)]
pub struct Schema {
    pub wider: Index<Term>,
    pub narrower: Index<Term>,
    /// The class expressions that suffice for a class.
    pub definitions: Index<Class>,
    pub wider_properties: Index<Term>,
    pub narrower_properties: Index<Term>,
    pub domains: Index<Term>,
    pub ranges: Index<Term>,
    pub disjoint: Index<Term>,
    pub earlier: Index<Term>,
    pub later: Index<Term>,
    pub facts: Index<(Term, Value)>,
    pub implied: Index<Term>,
    pub comments: Index<String>,
    pub classes: BTreeSet<Term>,
    pub properties: BTreeSet<Term>,
    units: BTreeMap<Term, Unit>,
    /// What a class's members must meet, which only serves to find contradictions.
    pub requirements: Index<Class>,
    /// Set where terms are looked up for a query: only a term's owner then says what is above it.
    pub owners_only: bool,
}

/// The most terms that may be above one of a site's, and above all of them together.
pub const MAX_ABOVE: usize = 256;
pub const MAX_HIERARCHY: usize = 100_000;

/// Common properties whose values are plain numbers.
static NUMBERS: [Term; 4] = [gl::CORES, gl::GPUS, gl::COUNT, gl::CAPABILITY];

impl Schema {
    pub fn add(&mut self, axiom: &Axiom, by: &Author) {
        match axiom {
            Axiom::SubClass(narrow, wide) => self.add_subclass(narrow, wide, by),
            Axiom::SubProperty(narrow, wide) => {
                if self.may_place(narrow, by) {
                    self.wider_properties.add(narrow, wide.clone(), by);
                }
                self.narrower_properties.add(wide, narrow.clone(), by);
                self.properties.extend([narrow.clone(), wide.clone()]);
            }
            Axiom::Domain(property, class) | Axiom::Range(property, class) => {
                self.properties.insert(property.clone());
                if w3c::name(class).is_none() {
                    let index = if matches!(axiom, Axiom::Domain(..)) {
                        &mut self.domains
                    } else {
                        &mut self.ranges
                    };
                    index.add(property, class.clone(), by);
                    self.classes.insert(class.clone());
                }
            }
            Axiom::Disjoint(a, b) => self.disjoint.add(a, b.clone(), by),
            // The units of common properties are the ones that queries use.
            Axiom::Unit(property, _) if property.is_common() && by.is_some() => {}
            Axiom::Unit(property, unit) => {
                self.units.insert(property.clone(), *unit);
                self.properties.insert(property.clone());
            }
            Axiom::Succeeds(later, earlier) => {
                self.earlier.add(later, earlier.clone(), by);
                self.later.add(earlier, later.clone(), by);
                self.classes.extend([later.clone(), earlier.clone()]);
            }
            Axiom::Fact(class, property, value) => {
                self.facts.add(class, (property.clone(), value.clone()), by)
            }
            Axiom::Implies(feature, implied) => self.implied.add(feature, implied.clone(), by),
            Axiom::Comment(term, text) => self.comments.add(term, text.clone(), by),
            Axiom::IsClass(term) => drop(self.classes.insert(term.clone())),
            Axiom::IsProperty(term) => drop(self.properties.insert(term.clone())),
        }
    }

    fn may_place(&self, term: &Term, by: &Author) -> bool {
        !self.owners_only || term.owner() == *by
    }

    /// The properties whose kind of value `property` shares. A common one has only its own.
    fn lineage(&self, property: &Term) -> impl Iterator<Item = Term> {
        self.wider_properties.closure(property).take(if property.is_common() {
            1
        } else {
            MAX_ABOVE
        })
    }

    fn add_subclass(&mut self, narrow: &Class, wide: &Class, by: &Author) {
        self.classes.extend(narrow.named().into_iter().chain(wide.named()).cloned());
        match (narrow, wide) {
            (_, Class::And(all)) => all.iter().for_each(|wide| self.add_subclass(narrow, wide, by)),
            (Class::Or(any), _) => {
                any.iter().for_each(|narrow| self.add_subclass(narrow, wide, by))
            }
            (Class::Named(narrow), Class::Named(wide)) if narrow != wide => {
                if self.may_place(narrow, by) {
                    self.wider.add(narrow, wide.clone(), by);
                }
                self.narrower.add(wide, narrow.clone(), by);
            }
            (Class::Named(class), Class::Values(property, bounds)) if self.may_place(class, by) => {
                self.requirements.add(class, wide.clone(), by);
                if let [(Op::Eq, value)] = &bounds[..] {
                    self.facts.add(class, (property.clone(), value.clone()), by);
                }
            }
            (Class::Named(_), _) => {}
            (definition, Class::Named(class)) => {
                self.definitions.add(class, definition.clone(), by)
            }
            _ => {}
        }
    }

    /// The unit in which a property is stated: its own, or that of the nearest property above it.
    pub fn unit(&self, property: &Term) -> Option<Unit> {
        self.lineage(property).find_map(|property| self.units.get(&property).copied())
    }

    pub fn measure(&self, property: &Term) -> Measure {
        let is_number = || self.lineage(property).any(|property| NUMBERS.contains(&property));
        match self.unit(property) {
            Some(unit) => Measure::Amount(unit),
            None if is_number() => Measure::Number,
            None => Measure::Anything,
        }
    }

    pub fn is_under(&self, class: &Term, wider: &Term) -> bool {
        self.wider.closure(class).any(|term| term == *wider)
    }

    /// The kind of part that a class is a class of.
    pub fn part_kind(&self, class: &Term) -> Option<PartKind> {
        self.wider
            .closure(class)
            .find_map(|term| PartKind::ALL.into_iter().find(|kind| kind.class() == term))
    }

    /// A class's members, in words that follow "it".
    pub fn describe(&self, class: &Class) -> String {
        let join = |members: &[Class], word: &str| {
            let words = members.iter().map(|member| match member {
                Class::And(_) | Class::Or(_) => format!("({})", self.describe(member)),
                _ => self.describe(member),
            });
            words.collect::<Vec<_>>().join(word)
        };
        match class {
            Class::Named(term) => format!("is a {term}"),
            Class::And(members) if members.is_empty() => "is anything".into(),
            Class::And(members) => join(members, " and "),
            Class::Or(members) => join(members, " or "),
            Class::Some(property, filler) => {
                format!("has a {property} that {}", join(std::slice::from_ref(filler), ""))
            }
            Class::Values(property, bounds) => {
                let measure = self.measure(property);
                let bound = |(op, value): &(Op, Value)| match (measure, measure.read(value)) {
                    (Measure::Amount(unit), Ok(Value::Number(amount))) => {
                        format!(" {} {}", op.symbol(), unit.quantity.format(amount))
                    }
                    _ => format!(" {} {value}", op.symbol()),
                };
                format!(
                    "has {property}{}",
                    bounds.iter().map(bound).collect::<Vec<_>>().join(" and")
                )
            }
        }
    }

    /// A restriction's bounds in the base unit, unless one cannot be read so.
    pub fn bounds(
        &self,
        property: &Term,
        bounds: &[(Op, Value)],
    ) -> Result<Vec<(Op, Value)>, String> {
        let measure = self.measure(property);
        bounds.iter().map(|(op, value)| Ok((*op, measure.read(value)?))).collect()
    }
}

/// What kind of value a property has.
#[derive(Clone, Copy, PartialEq)]
pub enum Measure {
    Amount(Unit),
    Number,
    Anything,
}

impl Measure {
    pub fn quantity(self) -> Option<Quantity> {
        if let Self::Amount(unit) = self { Some(unit.quantity) } else { None }
    }

    /// A stated value in the base unit. An amount may be written as text, such as "512GiB".
    pub fn read(self, value: &Value) -> Result<Value, String> {
        let number = match (self, value) {
            (Self::Anything, _) => return Ok(value.clone()),
            (Self::Amount(unit), Value::Number(number)) => unit.scale(*number),
            (Self::Amount(unit), Value::Text(text)) => {
                unit.quantity.parse(text, Some(unit)).map_err(|error| error.to_string())?
            }
            (Self::Number, Value::Number(number)) => *number,
            (_, other) => other
                .to_string()
                .trim()
                .parse()
                .map_err(|_| format!("`{other}` is not a number"))?,
        };
        if number.abs() <= MAX_AMOUNT {
            Ok(Value::Number(number))
        } else {
            Err(format!("`{value}` is too large"))
        }
    }
}

//! What an entry of one kind must meet, and the judging of it. `None` is LDAP's "undefined".

use crate::{
    attributes::{Attribute, Source, Value},
    tree::Entry,
};
use gridlore_model::{Expr, Matcher, Op, Truth};
use ldap3_proto::proto::LdapSubstringFilter;
use std::sync::Arc;

#[derive(Clone)]
pub enum Check {
    Present,
    Number(Op, i64),
    Exact(Op, String),
    /// Its text is in lower case.
    Caseless(Op, String),
    Pattern(LdapSubstringFilter),
    /// Its pattern is in lower case.
    CaselessPattern(LdapSubstringFilter),
}

pub enum Condition {
    /// It is the same for every entry of the kind.
    Known(Option<bool>),
    All(Vec<Self>),
    Any(Vec<Self>),
    Not(Box<Self>),
    Test(Attribute, Check),
    /// Some machine of the environment meets the expression.
    Where(Arc<(Expr, Matcher)>),
}

fn fits(
    LdapSubstringFilter { initial, any, final_ }: &LdapSubstringFilter,
    text: &str,
) -> Option<()> {
    let rest = text.strip_prefix(initial.as_deref().unwrap_or_default())?;
    let middle = rest.strip_suffix(final_.as_deref().unwrap_or_default())?;
    any.iter().try_fold(middle, |rest, part| Some(rest.split_once(&**part)?.1)).map(drop)
}

impl Check {
    fn holds(&self, value: Value) -> Option<bool> {
        Some(match (self, value) {
            (_, Value::Untold) => return None,
            (Self::Present, _) => true,
            (Self::Number(op, wanted), Value::Number(number)) => {
                op.accepts(i128::from(number).cmp(&(*wanted).into()))
            }
            (Self::Exact(Op::Eq, wanted), Value::Text(text)) => text.trim_ascii() == wanted,
            (Self::Exact(op, wanted), Value::Text(text)) => {
                op.accepts(text.trim_ascii().cmp(wanted))
            }
            (Self::Caseless(op, wanted), Value::Text(text)) => {
                op.accepts(text.trim_ascii().to_lowercase().cmp(wanted))
            }
            (Self::Pattern(pattern), Value::Text(text)) => fits(pattern, text).is_some(),
            (Self::CaselessPattern(pattern), Value::Text(text)) => {
                fits(pattern, &text.to_lowercase()).is_some()
            }
            _ => return None,
        })
    }
}

/// `decisive` if any is that, and else undefined if any is.
fn fold(mut all: impl Iterator<Item = Option<bool>>, decisive: bool) -> Option<bool> {
    let mut is_undefined = false;
    let is_decided = all.any(|each| {
        is_undefined |= each.is_none();
        each == Some(decisive)
    });
    if is_decided { Some(decisive) } else { (!is_undefined).then_some(!decisive) }
}

impl Condition {
    pub const FALSE: Self = Self::Known(Some(false));

    pub fn all(items: impl IntoIterator<Item = Self>) -> Self {
        Self::joined(items, false, Self::All)
    }

    pub fn any(items: impl IntoIterator<Item = Self>) -> Self {
        Self::joined(items, true, Self::Any)
    }

    fn joined(
        items: impl IntoIterator<Item = Self>,
        decisive: bool,
        join: fn(Vec<Self>) -> Self,
    ) -> Self {
        let mut open = Vec::new();
        for item in items {
            match item {
                Self::Known(Some(holds)) if holds == decisive => return item,
                Self::Known(Some(_)) => {}
                item => open.push(item),
            }
        }
        match open.len() {
            0 => Self::Known(Some(!decisive)),
            1 => open.remove(0),
            _ => join(open),
        }
    }

    pub fn negated(self) -> Self {
        match self {
            Self::Known(holds) => Self::Known(holds.map(|holds| !holds)),
            other => Self::Not(other.into()),
        }
    }

    pub fn test(attribute: Attribute, check: Check) -> Self {
        let Source::Fixed(texts) = attribute.1 else { return Self::Test(attribute, check) };
        let texts = texts.iter().chain((attribute.0 == "objectClass").then_some(&"top"));
        Self::Known(fold(texts.map(|text| check.holds(Value::Text(text))), true))
    }

    pub fn may_hold(&self) -> bool {
        !matches!(self, Self::Known(None | Some(false)))
    }

    pub fn reads_live(&self) -> bool {
        match self {
            Self::All(items) | Self::Any(items) => items.iter().any(Self::reads_live),
            Self::Not(inner) => inner.reads_live(),
            Self::Test(attribute, _) => attribute.is_live(),
            Self::Known(_) | Self::Where(_) => false,
        }
    }

    pub fn holds(&self, entry: &Entry, room: &mut String) -> Option<bool> {
        match self {
            Self::Known(holds) => *holds,
            Self::All(items) => fold(items.iter().map(|item| item.holds(entry, room)), false),
            Self::Any(items) => fold(items.iter().map(|item| item.holds(entry, room)), true),
            Self::Not(inner) => inner.holds(entry, room).map(|holds| !holds),
            Self::Test(attribute, check) => {
                let mut holds = Some(false);
                attribute.read(entry, room, |value| {
                    holds = fold([holds, check.holds(value)].into_iter(), true)
                });
                holds
            }
            Self::Where(query) => {
                let truth = |(_, machine)| match query.1.truth(machine) {
                    Truth::Unknown => None,
                    known => Some(known == Truth::True),
                };
                fold(query.1.runs(&entry.site?.name, entry.shape?).map(truth), true)
            }
        }
    }
}

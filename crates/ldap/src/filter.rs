//! Reads a search's filter and base as a condition on each kind of entry.

use crate::{
    Refusal,
    attributes::{Attribute, Source},
    condition::{Check, Condition},
    tree::Kind,
};
use gridlore_model::{Expr, Matcher, Op};
use gridlore_service::{Error, Peer};
use ldap3_proto::proto::{
    LdapFilter, LdapMatchingRuleAssertion, LdapResultCode as Code, LdapSubstringFilter,
};
use std::{collections::HashMap, sync::Arc};

/// It holds for the environments that have a machine which meets a gridlore expression.
const WHERE: &str = "gridloreWhere";
const MAX_CONDITIONS: usize = 1024;

pub struct Filter<'a> {
    filter: &'a LdapFilter,
    /// By their text.
    expressions: HashMap<&'a str, Arc<(Expr, Matcher)>>,
}

/// What a filter says of a value, before the attribute's syntax is known.
#[derive(Clone, Copy)]
enum Assertion<'a> {
    Present,
    Compare(Op, &'a str),
    Caseless(&'a str),
    Pattern(&'a LdapSubstringFilter),
}

impl Assertion<'_> {
    /// `None` if it makes no sense for this attribute.
    fn check(self, attribute: &Attribute) -> Option<Check> {
        let ignores_case = ["objectClass", "o"].contains(&attribute.0);
        let caseless = |op, text: &str| Check::Caseless(op, text.trim_ascii().to_lowercase());
        let lower = |text: &String| text.to_lowercase();
        Some(match (self, attribute.is_numeric()) {
            (Self::Present, _) => Check::Present,
            (Self::Compare(op, text), true) => Check::Number(op, text.trim().parse().ok()?),
            (Self::Caseless(text), true) => Check::Number(Op::Eq, text.trim().parse().ok()?),
            (Self::Pattern(_), true) => return None,
            (Self::Compare(op, text), _) if ignores_case => caseless(op, text),
            (Self::Compare(op, text), _) => Check::Exact(op, text.trim_ascii().into()),
            (Self::Caseless(text), _) => caseless(Op::Eq, text),
            (Self::Pattern(pattern), _) if ignores_case => {
                Check::CaselessPattern(LdapSubstringFilter {
                    initial: pattern.initial.as_ref().map(lower),
                    any: pattern.any.iter().map(lower).collect(),
                    final_: pattern.final_.as_ref().map(lower),
                })
            }
            (Self::Pattern(pattern), _) => Check::Pattern(pattern.clone()),
        })
    }

    fn about(self, attribute: Attribute) -> Condition {
        self.check(&attribute)
            .map_or(Condition::Known(None), |check| Condition::test(attribute, check))
    }

    /// For an entry without the attribute: false if it is one of the schema's and this makes sense for it.
    fn about_absent(self, name: &str) -> Condition {
        let known =
            Kind::all().flat_map(Attribute::all_of).find(|it| it.0.eq_ignore_ascii_case(name));
        let is_glue = name.get(..5).is_some_and(|start| start.eq_ignore_ascii_case("GLUE2"));
        let makes_sense = known.map_or(is_glue, |attribute| self.check(&attribute).is_some());
        Condition::Known((makes_sense || matches!(self, Self::Present)).then_some(false))
    }
}

impl<'a> Filter<'a> {
    pub async fn new(filter: &'a LdapFilter, peer: &Peer) -> Result<Self, Refusal> {
        let (mut pending, mut conditions, mut texts) = (vec![filter], 0, Vec::new());
        while let Some(filter) = pending.pop() {
            match filter {
                LdapFilter::And(inner) | LdapFilter::Or(inner) => pending.extend(inner),
                LdapFilter::Not(inner) => pending.push(inner),
                _ => {
                    conditions += 1;
                    texts.extend(expression_of(filter));
                }
            }
        }
        if conditions > MAX_CONDITIONS {
            return Err((
                Code::AdminLimitExceeded,
                format!("a filter has at most {MAX_CONDITIONS} conditions"),
            ));
        }
        let (mut expressions, refusal) =
            (HashMap::new(), |error: Error| (Code::UnwillingToPerform, error.message));
        for text in texts {
            let expression = peer.expression(text).await.map_err(refusal)?;
            let matcher = Matcher::new(&expression).map_err(Error::bad_input).map_err(refusal)?;
            expressions.insert(text, Arc::new((expression, matcher)));
        }
        Ok(Self { filter, expressions })
    }

    pub fn about(&self, kind: Kind) -> Condition {
        self.part_about(self.filter, kind)
    }

    fn part_about(&self, filter: &LdapFilter, kind: Kind) -> Condition {
        if let Some(text) = expression_of(filter) {
            let own = self.expressions.get(text).filter(|_| kind == Kind::Environment);
            return own.cloned().map_or(Condition::FALSE, Condition::Where);
        }
        let about = |inner| self.part_about(inner, kind);
        let (name, assertion, with_path) = match filter {
            LdapFilter::And(inner) => return Condition::all(inner.iter().map(about)),
            LdapFilter::Or(inner) => return Condition::any(inner.iter().map(about)),
            LdapFilter::Not(inner) => return about(inner).negated(),
            LdapFilter::Present(name) => (Some(name), Assertion::Present, false),
            LdapFilter::Equality(name, text) => {
                (Some(name), Assertion::Compare(Op::Eq, text), false)
            }
            LdapFilter::GreaterOrEqual(name, text) => {
                (Some(name), Assertion::Compare(Op::Ge, text), false)
            }
            LdapFilter::LessOrEqual(name, text) => {
                (Some(name), Assertion::Compare(Op::Le, text), false)
            }
            LdapFilter::Approx(name, text) => (Some(name), Assertion::Caseless(text), false),
            LdapFilter::Substring(name, pattern) => {
                (Some(name), Assertion::Pattern(pattern), false)
            }
            LdapFilter::Extensible(rule) => match assertion_of(rule) {
                Some(assertion) => (rule.type_.as_ref(), assertion, rule.dn_attributes),
                None => return Condition::Known(None),
            },
        };
        let path = kind.path().map(Attribute::naming).filter(|_| with_path);
        let mut meant = (Attribute::all_of(kind).chain(path))
            .filter(|own| {
                name.map_or_else(
                    || assertion.check(own).is_some(),
                    |name| name.eq_ignore_ascii_case(own.0),
                )
            })
            .peekable();
        match (meant.peek(), name) {
            (None, Some(name)) => assertion.about_absent(name),
            _ => Condition::any(meant.map(|attribute| assertion.about(attribute))),
        }
    }
}

fn expression_of(filter: &LdapFilter) -> Option<&str> {
    let LdapFilter::Equality(name, text) = filter else { return None };
    name.eq_ignore_ascii_case(WHERE).then_some(text)
}

fn assertion_of(rule: &LdapMatchingRuleAssertion) -> Option<Assertion<'_>> {
    let text = &rule.match_value;
    match rule.matching_rule.as_ref().map(|rule| rule.to_lowercase()).as_deref() {
        None | Some("caseexactmatch" | "2.5.13.5" | "integermatch" | "2.5.13.14") => {
            Some(Assertion::Compare(Op::Eq, text))
        }
        Some("caseignorematch" | "2.5.13.2") => Some(Assertion::Caseless(text)),
        Some("integerorderingmatch" | "2.5.13.15") => Some(Assertion::Compare(Op::Lt, text)),
        Some(_) => None,
    }
}

/// That an entry of this kind has a name which starts with these parts.
pub fn under(base: &[(String, String)], kind: Kind) -> Condition {
    let part = |(own, (name, id)): (Attribute, &(String, String))| match own.1 {
        _ if !name.eq_ignore_ascii_case(own.0) => Condition::FALSE,
        Source::Fixed(_) => Assertion::Caseless(id).about(own),
        _ => Assertion::Compare(Op::Eq, id).about(own),
    };
    // The longest ID rules most entries out, so it is judged first.
    Condition::all(kind.path().map(Attribute::naming).zip(base).rev().map(part))
}

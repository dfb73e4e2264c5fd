//! LDAP filters: judging an entry, and what discovery has to find for them.

use crate::tree::{Entry, Kind, MEGABYTE, NETWORKS, Value, is_live};
use gridlore_model::{Expr, Matcher, Op, PartKind, Test, Truth, term::gl};
use gridlore_service::{Error, Peer, Result};
use ldap3_proto::proto::{LdapFilter, LdapMatchingRuleAssertion, LdapSubstringFilter};

/// It holds for the environments that have a machine which meets a gridlore expression.
const WHERE: &str = "gridlorewhere";

pub enum Check {
    Present,
    /// With whether letter case counts.
    Compare(Op, String, bool),
    Pattern(LdapSubstringFilter),
    Undefined,
}

pub enum Filter {
    All(Vec<Self>),
    Any(Vec<Self>),
    Not(Box<Self>),
    /// The attribute is in lower case, and empty for any. With `true`, the parts of the entry's name count too.
    Test(String, Check, bool),
    Where(Expr, Box<Matcher>),
}

impl Check {
    fn holds(&self, value: &Value, ignores_case: bool) -> Option<bool> {
        Some(match (self, value) {
            (Self::Present, _) => true,
            (Self::Undefined, _) | (_, Value::Unknown) => return None,
            (Self::Compare(op, wanted, _), Value::Number(number)) => {
                op.accepts(number.total_cmp(&(wanted.trim().parse::<i64>().ok()? as f64)))
            }
            (Self::Compare(op, wanted, is_exact), Value::Text(text))
                if *is_exact && !ignores_case =>
            {
                op.accepts((**text).cmp(wanted))
            }
            (Self::Compare(op, wanted, _), Value::Text(text)) => op.accepts(
                text.chars()
                    .flat_map(char::to_lowercase)
                    .cmp(wanted.chars().flat_map(char::to_lowercase)),
            ),
            (Self::Pattern(LdapSubstringFilter { initial, any, final_ }), value) => {
                let text = value.text();
                let middle = text
                    .strip_prefix(initial.as_deref().unwrap_or_default())
                    .and_then(|rest| rest.strip_suffix(final_.as_deref().unwrap_or_default()));
                middle
                    .and_then(|middle| {
                        any.iter().try_fold(middle, |rest, part| Some(rest.split_once(&**part)?.1))
                    })
                    .is_some()
            }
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

impl Filter {
    pub async fn new(filter: LdapFilter, peer: &Peer) -> Result<Self> {
        let each = async |filters: Vec<LdapFilter>| {
            let mut all = Vec::new();
            for filter in filters {
                all.push(Box::pin(Self::new(filter, peer)).await?);
            }
            Ok::<_, Error>(all)
        };
        let (attribute, check, with_name) = match filter {
            LdapFilter::And(filters) => return each(filters).await.map(Self::All),
            LdapFilter::Or(filters) => return each(filters).await.map(Self::Any),
            LdapFilter::Not(filter) => {
                return Ok(Self::Not(Box::new(Self::All(each(vec![*filter]).await?))));
            }
            LdapFilter::Equality(attribute, text) if attribute.eq_ignore_ascii_case(WHERE) => {
                let expression = peer.expression(&text).await?;
                return Matcher::new(&expression)
                    .map(|matcher| Self::Where(expression.clone(), matcher.into()))
                    .map_err(Error::bad_input);
            }
            LdapFilter::Equality(attribute, value) => {
                (attribute, Check::Compare(Op::Eq, value, true), false)
            }
            LdapFilter::Approx(attribute, value) => {
                (attribute, Check::Compare(Op::Eq, value, false), false)
            }
            LdapFilter::GreaterOrEqual(attribute, value) => {
                (attribute, Check::Compare(Op::Ge, value, true), false)
            }
            LdapFilter::LessOrEqual(attribute, value) => {
                (attribute, Check::Compare(Op::Le, value, true), false)
            }
            LdapFilter::Substring(attribute, pattern) => {
                (attribute, Check::Pattern(pattern), false)
            }
            LdapFilter::Present(attribute) => (attribute, Check::Present, false),
            LdapFilter::Extensible(LdapMatchingRuleAssertion {
                matching_rule,
                type_,
                match_value,
                dn_attributes,
            }) => {
                let check = match matching_rule.map(|rule| rule.to_lowercase()).as_deref() {
                    None | Some("caseexactmatch" | "2.5.13.5" | "integermatch" | "2.5.13.14") => {
                        Check::Compare(Op::Eq, match_value, true)
                    }
                    Some("caseignorematch" | "2.5.13.2") => {
                        Check::Compare(Op::Eq, match_value, false)
                    }
                    Some("integerorderingmatch" | "2.5.13.15") => {
                        Check::Compare(Op::Lt, match_value, true)
                    }
                    Some(_) => Check::Undefined,
                };
                (type_.unwrap_or_default(), check, dn_attributes)
            }
        };
        Ok(Self::Test(attribute.to_lowercase(), check, with_name))
    }

    pub fn reads_live(&self) -> bool {
        match self {
            Self::All(filters) | Self::Any(filters) => filters.iter().any(Self::reads_live),
            Self::Not(filter) => filter.reads_live(),
            Self::Test(attribute, ..) => is_live(attribute),
            Self::Where(..) => false,
        }
    }

    /// `None` is LDAP's "undefined".
    pub fn holds(&self, entry: &Entry, attributes: &[(&str, Value)]) -> Option<bool> {
        match self {
            Self::All(filters) => {
                fold(filters.iter().map(|filter| filter.holds(entry, attributes)), false)
            }
            Self::Any(filters) => {
                fold(filters.iter().map(|filter| filter.holds(entry, attributes)), true)
            }
            Self::Not(filter) => filter.holds(entry, attributes).map(|holds| !holds),
            Self::Test(attribute, check, with_name) => {
                let path: Vec<_> = with_name
                    .then(|| entry.path())
                    .into_iter()
                    .flatten()
                    .map(|(name, value)| (name, Value::Text(value.into())))
                    .collect();
                let own = attributes.iter().chain(&path).filter(|(name, _)| {
                    attribute.is_empty() || name.eq_ignore_ascii_case(attribute)
                });
                let is_top = attribute == "objectclass"
                    && check.holds(&Value::Text("top".into()), true) == Some(true);
                fold(
                    own.map(|(name, value)| {
                        check.holds(value, ["objectClass", "o"].contains(name))
                    })
                    .chain([Some(is_top)]),
                    true,
                )
            }
            Self::Where(_, matcher) => Some(
                entry.site.as_ref().zip(entry.shape.as_ref()).is_some_and(|(site, (shape, _))| {
                    entry.kind == Kind::Environment
                        && matcher
                            .runs(&site.name, shape)
                            .any(|(_, machine)| matcher.truth(machine) == Truth::True)
                }),
            ),
        }
    }

    /// What holds for the machines of every entry of this kind that the filter holds for, and maybe for more.
    pub fn query(&self, kind: Kind) -> Expr {
        let at_least = |op: Op, value: &str, unit: f64, make: &dyn Fn(Op, f64) -> Expr| {
            let Ok(value) = value.trim().parse::<i64>() else { return Expr::FALSE };
            // Figures are rounded down.
            let (least, beyond) =
                (make(Op::Ge, value as f64 * unit), make(Op::Lt, (value as f64 + 1.0) * unit));
            match op {
                Op::Ge => least,
                Op::Eq => Expr::all([least, beyond]),
                _ => beyond,
            }
        };
        let of = |property: gridlore_model::Term| {
            move |op, amount| {
                Expr::compare(property.clone(), op, gridlore_model::Value::Number(amount))
            }
        };
        let gpu = |condition| Expr::part(PartKind::Gpu, condition).apart();
        match self {
            Self::All(filters) => {
                let each = filters
                    .iter()
                    .map(|filter| Some(filter.query(kind)).filter(|query| *query != Expr::FALSE));
                each.collect::<Option<Vec<_>>>().map_or(Expr::FALSE, Expr::all)
            }
            Self::Any(filters) => Expr::any(filters.iter().map(|filter| filter.query(kind))),
            Self::Not(_) | Self::Test(.., true) => Expr::TRUE,
            Self::Where(expression, _) if kind == Kind::Environment => expression.clone().apart(),
            Self::Where(..) => Expr::FALSE,
            Self::Test(attribute, ..) if attribute.is_empty() => Expr::TRUE,
            Self::Test(attribute, ..) if !kind.may_have(attribute) => Expr::FALSE,
            Self::Test(attribute, Check::Compare(op, value, _), _) => match &**attribute {
                "objectclass"
                    if *op == Op::Eq
                        && !kind
                            .classes()
                            .iter()
                            .chain(&["top"])
                            .any(|class| class.eq_ignore_ascii_case(value)) =>
                {
                    Expr::FALSE
                }
                "glue2executionenvironmentlogicalcpus" => at_least(*op, value, 1.0, &of(gl::CORES)),
                "glue2executionenvironmentmainmemorysize" => {
                    at_least(*op, value, MEGABYTE, &of(gl::MEMORY))
                }
                "gridloredisksize" => at_least(*op, value, MEGABYTE, &of(gl::DISK)),
                "gridloregpus" if *op != Op::Le && *op != Op::Lt => value
                    .trim()
                    .parse()
                    .map_or(Expr::TRUE, |count| Expr::Test(Test::Gpus(Op::Ge, count)).apart()),
                "gridloregpumemory" | "glue2acceleratorenvironmentmemory" => {
                    at_least(*op, value, MEGABYTE, &|op, amount| gpu(of(gl::MEMORY)(op, amount)))
                }
                "gridloregpucapability" => at_least(*op, value, 0.1, &|op, amount| {
                    gpu(of(gl::CAPABILITY)(
                        op,
                        amount - 0.051 + if op == Op::Lt { 0.002 } else { 0.0 },
                    ))
                }),
                "glue2executionenvironmentnetworkinfo" if *op == Op::Eq => {
                    let named =
                        NETWORKS.into_iter().filter(|(_, label)| label.eq_ignore_ascii_case(value));
                    Expr::any(
                        named.map(|(class, _)| {
                            Expr::part(PartKind::Network, Expr::is(class)).apart()
                        }),
                    )
                }
                _ => Expr::TRUE,
            },
            Self::Test(..) => Expr::TRUE,
        }
    }
}

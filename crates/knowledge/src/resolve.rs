//! Gives a query's words their meaning. An unknown word is an error, never an empty answer.

use crate::{
    Ontologies,
    common::COMMON,
    expand::Expander,
    recognise::recognise,
    schema::{Measure, Schema},
};
use gridlore_model::{
    Expr, Matcher, Op, PartKind, SiteName, Term, Test, Value,
    explain::Clause,
    hostlist,
    query::{Node, Query, QueryError, Word},
    term::gl,
    text::{closest, did_you_mean, fold, some_of},
    units::{Quantity, split_number},
};
use std::{borrow::Cow, collections::BTreeSet};

const MAX_NAMES: usize = 100_000;

/// The sites whose terms a query uses.
pub fn sites_named_by(query: &Query) -> BTreeSet<SiteName> {
    query.terms().iter().filter_map(|word| word.text.split_once(':')?.0.parse().ok()).collect()
}

/// The common ontology, and the sites' ontologies that a peer has fetched.
pub struct Vocabulary<'a> {
    pub(crate) schema: Cow<'static, Schema>,
    pub(crate) ontologies: &'a Ontologies,
    members: &'a [SiteName],
}

fn properties_of(part: Option<PartKind>) -> &'static [&'static str] {
    match part {
        None => &["name", "site", "cores", "memory", "disk", "gpus", "software", "cuda"],
        Some(PartKind::Cpu) => &["model"],
        Some(PartKind::Gpu) => &["memory", "capability", "model"],
        Some(PartKind::Network) => &["bandwidth", "fabric", "model"],
        Some(PartKind::Data) => &["name", "size"],
        Some(PartKind::Scratch) => &["size"],
    }
}

fn error(word: &Word, message: String, hint: impl Into<Option<String>>) -> QueryError {
    QueryError::new(message, &word.span).hint(hint)
}

impl<'a> Vocabulary<'a> {
    pub fn new(members: &'a [SiteName], ontologies: &'a Ontologies) -> Self {
        let mut schema = Cow::Borrowed(&COMMON.schema);
        for (site, ontology) in ontologies {
            schema.to_mut().owners_only = true;
            ontology
                .axioms
                .iter()
                .for_each(|axiom| schema.to_mut().add(axiom, &Some(site.clone())));
        }
        Self { schema, ontologies, members }
    }

    /// Whether a site's term can hold of machines whose owners do not know it.
    pub(crate) fn reaches_other_sites(&self, term: &Term) -> bool {
        let mut expander = Expander::new(&self.schema);
        expander.properties(term).iter().any(|covered| covered.owner() != term.owner())
            || expander.class(term, false).is_err()
            || !expander.definitions.is_empty()
    }

    /// The clauses of `query`, which was parsed from `text`.
    pub fn resolve(&self, text: &str, query: &Query) -> Result<Vec<Clause>, QueryError> {
        let clause = |query: &Query| {
            let mut expander = Expander::new(&self.schema);
            let (expr, quantity) = self.expression(query, &mut expander)?;
            let text = text[query.span.clone()].split_whitespace().collect::<Vec<_>>().join(" ");
            Ok(Clause { text, expr, quantity, definitions: expander.definitions })
        };
        let clauses: Vec<Clause> =
            query.clauses().into_iter().map(clause).collect::<Result<_, _>>()?;
        let whole = Clause::join(&clauses);
        let too_complex = |cause: String| {
            QueryError::new(format!("the query is too complex: {cause}"), &query.span)
        };
        if !whole.within_limits() {
            return Err(too_complex(format!(
                "with its terms expanded it has more than {} conditions",
                gridlore_model::expr::MAX_NODES
            )));
        }
        Matcher::new(&whole).map_err(|cause| too_complex(cause.to_string()))?;
        Ok(clauses)
    }

    fn expression(
        &self,
        query: &Query,
        expander: &mut Expander,
    ) -> Result<(Expr, Option<Quantity>), QueryError> {
        let mut each = |items: &[Query]| {
            items
                .iter()
                .map(|item| Ok(self.expression(item, expander)?.0))
                .collect::<Result<Vec<_>, _>>()
        };
        let too_large = |word: &Word| {
            error(word, format!("the definition of `{}` is too large", word.text), None)
        };
        let expr = match &query.node {
            Node::And(items) => Expr::all(each(items)?),
            Node::Or(items) => Expr::any(each(items)?),
            Node::Not(inner) => self.expression(inner, expander)?.0.negated(),
            Node::Class(word) => match self.machine_class(word)? {
                (class, None) => expander.class(&class, false).map_err(|_| too_large(word))?,
                (_, Some(part)) => {
                    let node = Node::Is { part, class: word.clone(), successors: false };
                    return self.expression(&Query { node, span: query.span.clone() }, expander);
                }
            },
            Node::Is { part, class: word, successors } => {
                let class = self.part_class(*part, word)?;
                let members = expander.class(&class, true).map_err(|_| too_large(word))?;
                // A model's successors are those of its architecture.
                let has_successors = |class: &Term| {
                    self.schema.later.of(class).iter().any(|(_, by)| *by == class.owner())
                };
                let schema = if class.is_common() { &COMMON.schema } else { &self.schema };
                let generations = schema
                    .wider
                    .closure(&class)
                    .filter(|wider| *wider == class || has_successors(wider));
                let nearest = generations.take(if has_successors(&class) { 1 } else { 2 });
                let later = nearest
                    .filter(|_| *successors)
                    .map(|earlier| Expr::Test(Test::Succeeds(earlier)));
                let condition = Expr::any([members].into_iter().chain(later));
                if *part == PartKind::Network {
                    Expr::Adapter(Box::new(condition))
                } else {
                    Expr::part(*part, condition)
                }
            }
            Node::Has { part, feature } => {
                let feature = Value::Term(self.feature(*part, feature)?);
                Expr::part(*part, Expr::compare(gl::FEATURE, Op::Eq, feature))
            }
            Node::Compare { part, property, op, value } => {
                let property = self.property(*part, property, value)?;
                let test = self.comparison(&property, expander, *op, value)?;
                let quantity = self.schema.measure(&property).quantity();
                let expr = match (*part, test) {
                    // `data != x` holds where no data set has that name.
                    (Some(part), Expr::Not(named)) => Expr::part(part, *named).negated(),
                    (Some(part), test) => Expr::part(part, test),
                    (None, test) => test,
                };
                return Ok((expr, quantity));
            }
        };
        Ok((expr, None))
    }

    fn member(&self, word: &Word, name: &str) -> Result<SiteName, QueryError> {
        name.parse().ok().filter(|site| self.members.contains(site)).ok_or_else(|| {
            let hint = did_you_mean(name, self.members.iter().map(SiteName::as_str));
            let hint =
                hint.unwrap_or_else(|| format!("the sites are {}", some_of(self.members, 12)));
            error(word, format!("no site is called `{name}`"), hint)
        })
    }

    /// The term that `SITE:Name` means among `terms`, if the word has that form.
    fn site_term(
        &self,
        word: &Word,
        kind: &str,
        terms: &BTreeSet<Term>,
    ) -> Option<Result<Term, QueryError>> {
        let (site, name) =
            word.text.split_once(':').filter(|(site, _)| !site.eq_ignore_ascii_case("gl"))?;
        Some(self.member(word, site).and_then(|site| {
            let (exact, ontology) =
                (gridlore_formats::site_term(&site, name), self.ontologies.get(&site));
            let Some(ontology) = ontology else {
                return Err(error(
                    word,
                    format!("{site} has published no ontology"),
                    "is its peer running?".to_owned(),
                ));
            };
            let own: BTreeSet<&Term> =
                ontology.terms().filter(|term| terms.contains(*term)).collect();
            let mut alike = own.iter().filter(|term| fold(term.name()) == fold(name));
            if let Some(term) = own.get(&exact).or(alike.next().filter(|_| alike.next().is_none()))
            {
                return Ok((*term).clone());
            }
            let hint = match closest(name, own.iter().map(|term| term.name())) {
                _ if ontology.defines(&exact) && kind == "class" => {
                    format!("`{exact}` is a property: compare it, as in `{exact} = VALUE`")
                }
                Some(meant) => format!("did you mean `{site}:{meant}`?"),
                None => format!("`gridlore terms {site}:` lists its terms"),
            };
            Err(error(word, format!("{site} has no {kind} `{name}`"), hint))
        }))
    }

    /// A hint that names a common term or a site's term like `name`.
    fn suggestion<'b>(
        &'b self,
        name: &str,
        common: impl IntoIterator<Item = &'b str>,
        of_sites: &'b BTreeSet<Term>,
    ) -> Option<String> {
        let of_sites = || of_sites.iter().filter(|term| term.owner().is_some());
        let spelled =
            |name: &str| of_sites().find(|term| fold(term.name()) == fold(name)).map(Term::as_str);
        let meant = spelled(name)
            .or_else(|| closest(name, common))
            .or_else(|| spelled(closest(name, of_sites().map(Term::name))?));
        meant.map(|meant| format!("did you mean `{meant}`?"))
    }

    /// A site's class of parts, as a feature tag may be, stands for the machines that have one.
    fn machine_class(&self, word: &Word) -> Result<(Term, Option<PartKind>), QueryError> {
        let name = common_name(word);
        let as_part = |kind: PartKind, class: &Term| {
            error(
                word,
                format!("`{class}` is a class of parts, not of machines"),
                format!("write `{} is {class}`", kind.word()),
            )
        };
        if let Some(class) = self.site_term(word, "class", &self.schema.classes) {
            let class = class?;
            let kind = self
                .schema
                .part_kind(&class)
                .filter(|_| !self.schema.is_under(&class, &gl::MACHINE));
            return Ok((class, kind));
        }
        let hint = match fold(name).as_str() {
            "machine" | "machines" => return Ok((gl::MACHINE, None)),
            "gpu" | "gpus" => Some("write `gpus >= 1`".into()),
            folded if properties_of(None).contains(&folded) => {
                Some(format!("compare it, as in `{folded} = VALUE`"))
            }
            folded if COMMON.features.contains_key(folded) => {
                Some(format!("write `cpu has {name}`"))
            }
            _ if self.member(word, name).is_ok() => Some(format!("write `site = {name}`")),
            _ => match [
                PartKind::Gpu,
                PartKind::Cpu,
                PartKind::Network,
                PartKind::Data,
                PartKind::Scratch,
            ]
            .into_iter()
            .find_map(|kind| Some((kind, COMMON.part_class(kind, name)?)))
            {
                Some((kind, class)) => return Err(as_part(kind, class)),
                None => self.suggestion(name, ["Machine"], &self.schema.classes),
            },
        };
        Err(error(word, format!("`{name}` is not a class of machines"), hint))
    }

    fn part_class(&self, kind: PartKind, word: &Word) -> Result<Term, QueryError> {
        let name = common_name(word);
        let misplaced = |class: &Term, of: PartKind| {
            error(
                word,
                format!("`{class}` is not a class of {}", kind.word()),
                format!("write `{} is {class}`", of.word()),
            )
        };
        if let Some(class) = self.site_term(word, "class", &self.schema.classes) {
            let class = class?;
            return self
                .schema
                .part_kind(&class)
                .filter(|of| *of != kind)
                .map_or(Ok(class.clone()), |of| Err(misplaced(&class, of)));
        }
        if let Some(class) = COMMON.part_class(kind, name) {
            return Ok(class.clone());
        }
        if let Some((of, class)) =
            PartKind::ALL.into_iter().find_map(|of| Some((of, COMMON.part_class(of, name)?)))
        {
            return Err(misplaced(class, of));
        }
        // A driver's name says more than its class does, so it is suggested and not taken as that.
        let found = recognise(kind, Some(name), &[], None);
        let hint = match (found.classes.first().filter(|_| found.fully), found.amount) {
            (Some((class, _)), None) if kind == PartKind::Gpu => return Ok(class.clone()),
            (Some((class, _)), Some((property, amount))) => {
                let amount = self
                    .schema
                    .measure(&property)
                    .quantity()
                    .map(|quantity| quantity.format(amount));
                Some(format!(
                    "did you mean `{0} is {class} and {0}.{property} >= {1}`?",
                    kind.word(),
                    amount.unwrap_or_default()
                ))
            }
            (Some((class, _)), None) => Some(format!("did you mean `{class}`?")),
            _ if kind == PartKind::Cpu && COMMON.features.contains_key(&fold(name)) => {
                Some(format!("write `cpu has {name}`"))
            }
            _ => {
                let classes = COMMON
                    .part_classes
                    .iter()
                    .filter(|((of, _), _)| *of == kind)
                    .map(|(_, class)| class.as_str());
                self.suggestion(name, classes, &self.schema.classes)
            }
        };
        let hint =
            hint.unwrap_or(format!("`gridlore terms {}` lists the known ones", kind.class()));
        Err(error(word, format!("unknown {} `{name}`", kind.word()), hint))
    }

    fn feature(&self, kind: PartKind, word: &Word) -> Result<Term, QueryError> {
        let name = common_name(word);
        match COMMON.features.get(&fold(name)) {
            Some(feature) if kind == PartKind::Cpu => Ok(feature.clone()),
            _ if COMMON.part_class(kind, name).is_some() || kind != PartKind::Cpu => Err(error(
                word,
                format!("`{name}` is not a feature of a {}", kind.word()),
                format!("write `{} is CLASS`", kind.word()),
            )),
            _ => {
                let hint = did_you_mean(name, COMMON.features.values().map(Term::as_str));
                Err(error(
                    word,
                    format!("unknown CPU feature `{name}`"),
                    hint.unwrap_or("`gridlore terms Feature` lists the known ones".into()),
                ))
            }
        }
    }

    fn property(
        &self,
        part: Option<PartKind>,
        word: &Word,
        value: &Word,
    ) -> Result<Term, QueryError> {
        if let Some(property) = self.site_term(word, "property", &self.schema.properties) {
            return property;
        }
        let (name, known) = (common_name(word), properties_of(part));
        if let Some(property) = known.iter().find(|known| known.eq_ignore_ascii_case(name)) {
            return Ok(Term::common(property));
        }
        let of_parts = PartKind::ALL.into_iter().flat_map(|kind| {
            properties_of(Some(kind)).iter().map(move |name| format!("{}.{name}", kind.word()))
        });
        let of_parts: Vec<String> = of_parts.filter(|_| part.is_none()).collect();
        let hint = match fold(name).as_str() {
            "gpu" | "count" if value.text.parse::<u32>().is_ok() => {
                Some("did you mean `gpus`?".into())
            }
            "cpu" | "cpus" if value.text.parse::<u32>().is_ok() => {
                Some("did you mean `cores`?".into())
            }
            "ram" | "vram" => Some(format!(
                "did you mean `{}memory`?",
                if name.len() == 4 && part.is_none() { "gpu." } else { "" }
            )),
            word @ ("gpu" | "cpu" | "network") => Some(format!("write `{word} is {}`", value.text)),
            folded => match of_parts.iter().find(|full| full.ends_with(&format!(".{folded}"))) {
                Some(full) => Some(format!("did you mean `{full}`?")),
                None => self.suggestion(
                    name,
                    known.iter().copied().chain(of_parts.iter().map(String::as_str)),
                    &self.schema.properties,
                ),
            },
        };
        let subject = part.map_or("machine", PartKind::word);
        Err(error(
            word,
            format!("a {subject} has no property `{name}`"),
            hint.unwrap_or(format!("it has {}", known.join(", "))),
        ))
    }

    fn comparison(
        &self,
        property: &Term,
        expander: &Expander,
        op: Op,
        word: &Word,
    ) -> Result<Expr, QueryError> {
        let text = word.text.as_str();
        let number = text.parse::<f64>().ok().filter(|number| number.is_finite());
        let equality = |test: Test| match op {
            Op::Eq => Ok(Expr::Test(test)),
            Op::Ne => Ok(Expr::Test(test).negated()),
            _ => Err(error(
                word,
                format!("`{property}` is text, and has no order"),
                "compare it with `=` or `!=`".to_owned(),
            )),
        };
        let counts_gpus = expander.properties(property).contains(&gl::GPUS);
        let value = match (
            if counts_gpus { "gpus" } else { property.as_str() },
            self.schema.measure(property),
        ) {
            ("site", _) => return equality(Test::Site(self.member(word, text)?)),
            ("name", _) => {
                let names = hostlist::expand(text)
                    .or_else(|cause| if word.quoted { Ok(vec![text.into()]) } else { Err(cause) });
                let names =
                    names.map_err(|cause| error(word, format!("bad host range: {cause}"), None))?;
                if names.len() > MAX_NAMES {
                    return Err(error(
                        word,
                        format!("the range names more than {MAX_NAMES} hosts"),
                        None,
                    ));
                }
                let names: BTreeSet<_> = names
                    .iter()
                    .map(String::as_str)
                    .chain([text])
                    .map(|name| name.to_ascii_lowercase().into())
                    .collect();
                return equality(Test::Name(names.into_iter().collect()));
            }
            ("gpus", _) => {
                let count = number.filter(|count| f64::from(*count as u32) == *count);
                let count = count.ok_or_else(|| {
                    error(word, format!("`{text}` is not a number of GPUs"), None)
                })?;
                return Ok(Expr::Test(Test::Gpus(op, count as u32)));
            }
            // A bare number is in the unit that the site declared, unless that is only the base one.
            (_, Measure::Amount(unit)) => {
                let amount = unit.quantity.parse(text, (unit.factor != 1.0).then_some(unit));
                Value::Number(amount.map_err(|cause| error(word, cause.to_string(), None))?)
            }
            (_, Measure::Number) => Value::Number(
                number.ok_or_else(|| error(word, format!("`{text}` is not a number"), None))?,
            ),
            (_, Measure::Anything) => match (number, op) {
                (Some(number), _) if !word.quoted => Value::Number(number + 0.0),
                (_, Op::Eq | Op::Ne) => Value::Text(text.into()),
                _ => {
                    let unit = split_number(text).ok().and_then(|(number, _, unit)| {
                        Some(gridlore_model::units::Unit::parse(unit)?.scale(number))
                    });
                    Value::Number(unit.ok_or_else(|| {
                        error(
                            word,
                            format!("`{text}` is not a number"),
                            "compare text with `=` or `!=`".to_owned(),
                        )
                    })?)
                }
            },
        };
        Ok(Expr::Test(Test::Compare(expander.properties(property), op, value)))
    }
}

/// A common term may be written with the prefix that it has in Turtle.
fn common_name(word: &Word) -> &str {
    word.text.strip_prefix("gl:").unwrap_or(&word.text)
}

//! Requests for groups of machines, written in TOML or in RDF.

use crate::{
    common::COMMON,
    graph::{Graph, Node},
};
use gridlore_formats::{Problem, Source};
use gridlore_model::{
    Term, Value,
    request::{Bounds, Connection, Group, MAX_GROUPS, MAX_REQUEST_BYTES, Request},
    term::gl,
    text::{did_you_mean, suggestion},
    units::Quantity,
};
use serde::Deserialize;
use std::collections::BTreeMap;
use toml::Spanned;

pub fn read(source: &Source) -> Result<Request, Problem> {
    if source.bytes.len() > MAX_REQUEST_BYTES {
        return Err(Problem::new(
            &source.name,
            0,
            format!("a request has at most {} MiB", MAX_REQUEST_BYTES >> 20),
        ));
    }
    let text = source.text()?;
    let first = text
        .lines()
        .map(str::trim)
        .find(|line| !line.is_empty() && !line.starts_with('#'))
        .unwrap_or_default();
    let is_rdf = first.starts_with(['@', '<', '_']) || first.to_lowercase().starts_with("prefix ");
    let draft = if is_rdf { from_rdf(source)? } else { from_toml(&source.name, &text)? };
    draft.checked(&source.name)
}

/// A request as written, with the line of each group and connection.
#[derive(Default)]
struct Draft {
    groups: Vec<Group>,
    connections: Vec<(Vec<String>, Bounds, u32)>,
}

impl Draft {
    fn checked(mut self, file: &str) -> Result<Request, Problem> {
        self.groups.sort_by_key(|group| group.line);
        if !(1..=MAX_GROUPS).contains(&self.groups.len()) {
            return Err(Problem::new(
                file,
                0,
                format!("a request has 1 to {MAX_GROUPS} groups, such as [groups.train]"),
            ));
        }
        for (index, group) in self.groups.iter().enumerate() {
            if group.machines == 0 {
                return Err(Problem::new(
                    file,
                    group.line,
                    format!("group `{}` asks for no machine", group.name),
                ));
            } else if self.groups[..index].iter().any(|other| other.name == group.name) {
                return Err(Problem::new(
                    file,
                    group.line,
                    format!("two groups are called `{}`", group.name),
                ));
            }
        }
        let names = || self.groups.iter().map(|group| group.name.as_str());
        let connection = |(between, bounds, line): &(Vec<String>, Bounds, u32)| {
            let index = |name: &String| {
                names().position(|known| known == name).ok_or_else(|| {
                    let hint = suggestion(name, names());
                    Problem::new(file, *line, format!("there is no group `{name}`{hint}"))
                })
            };
            match &between[..] {
                [a, b] => Ok(Connection { between: [index(a)?, index(b)?], bounds: *bounds }),
                _ => Err(Problem::new(file, *line, "a link is between exactly two groups")),
            }
        };
        let connections = self.connections.iter().map(connection).collect::<Result<_, _>>()?;
        Ok(Request { groups: self.groups, connections })
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TomlRequest {
    #[serde(default)]
    groups: BTreeMap<String, Spanned<TomlGroup>>,
    #[serde(default)]
    links: Vec<TomlLink>,
}

type Amount = Option<Spanned<toml::Value>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TomlGroup {
    machines: Option<u32>,
    #[serde(rename = "where")]
    condition: Option<Spanned<String>>,
    bandwidth: Amount,
    latency: Amount,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TomlLink {
    between: Spanned<Vec<String>>,
    bandwidth: Amount,
    latency: Amount,
}

fn from_toml(file: &str, text: &str) -> Result<Draft, Problem> {
    let line = |span: std::ops::Range<usize>| text[..span.start].matches('\n').count() as u32 + 1;
    let request: TomlRequest = toml::from_str(text)
        .map_err(|error| Problem::new(file, error.span().map_or(0, line), error.message()))?;
    let amount = |amount: &Amount, quantity: Quantity| {
        let parse = |amount: &Spanned<toml::Value>| {
            let text =
                amount.get_ref().as_str().map_or_else(|| amount.get_ref().to_string(), Into::into);
            quantity
                .parse(&text, None)
                .map_err(|cause| Problem::new(file, line(amount.span()), cause))
        };
        amount.as_ref().map(parse).transpose()
    };
    let bounds = |bandwidth, latency| {
        Ok::<_, Problem>(Bounds {
            bandwidth: amount(bandwidth, Quantity::Rate)?,
            latency: amount(latency, Quantity::Time)?,
        })
    };
    let mut draft = Draft::default();
    for (name, spanned) in &request.groups {
        let group = spanned.get_ref();
        draft.groups.push(Group {
            name: name.clone(),
            machines: group.machines.unwrap_or(1),
            condition: group
                .condition
                .as_ref()
                .map_or("Machine", |condition| condition.get_ref())
                .into(),
            bounds: bounds(&group.bandwidth, &group.latency)?,
            line: line(group.condition.as_ref().map_or(spanned.span(), Spanned::span)),
        });
    }
    for link in &request.links {
        draft.connections.push((
            link.between.get_ref().clone(),
            bounds(&link.bandwidth, &link.latency)?,
            line(link.between.span()),
        ));
    }
    Ok(draft)
}

fn from_rdf(source: &Source) -> Result<Draft, Problem> {
    let mut graph = Graph::default();
    graph.add(gridlore_formats::read(source, &"request".parse().expect("a valid name"))?);
    let graph = &graph;
    let all_edges = || graph.nodes().flat_map(|node| graph.edges(node));
    if let Some(edge) = all_edges()
        .find(|edge| edge.predicate.is_common() && !COMMON.terms.contains(&edge.predicate))
    {
        let hint = did_you_mean(
            edge.predicate.as_str(),
            COMMON.schema.properties.iter().map(Term::as_str),
        );
        return Err(graph.problem(
            edge.origin,
            format!(
                "unknown property `{}`; {}",
                edge.predicate,
                hint.unwrap_or("see docs/requests.md".into())
            ),
        ));
    }
    let line = |node: Node| graph.problem(graph.origin(node), "").line;
    let number = |node: Node, property: Term| {
        let Some(edge) = graph.edge(node, &property) else { return Ok(None) };
        let measure = if property.as_str() == "machines" {
            crate::schema::Measure::Number
        } else {
            COMMON.schema.measure(&property)
        };
        match graph.value(edge).map(|value| measure.read(&value)) {
            Some(Ok(Value::Number(number @ 0.0..)))
                if measure.quantity().is_some() || number.fract() == 0.0 =>
            {
                Ok(Some(number))
            }
            Some(Err(cause)) => Err(graph.problem(edge.origin, cause)),
            _ => Err(graph.problem(edge.origin, format!("this is no value for `{property}`"))),
        }
    };
    let bounds = |node| {
        Ok::<_, Problem>(Bounds {
            bandwidth: number(node, gl::BANDWIDTH)?,
            latency: number(node, gl::LATENCY)?,
        })
    };
    let text = |node, property: &'static str| {
        graph.edge(node, &Term::common(property)).and_then(|edge| edge.text())
    };
    let name = |node| {
        text(node, "name")
            .or(graph.name(node).map(Term::name))
            .map_or(format!("group{}", line(node)), Into::into)
    };
    let mut draft = Draft::default();
    for node in graph.nodes() {
        let between = graph
            .edges(node)
            .iter()
            .filter(|edge| edge.predicate.as_str() == "between")
            .filter_map(|edge| edge.node());
        let between: Vec<String> = between.map(name).collect();
        let is_typed = graph
            .edges(node)
            .iter()
            .any(|edge| graph.term(edge).is_some_and(|class| class.as_str() == "Group"));
        let machines = number(node, Term::common("machines"))?;
        if !between.is_empty() {
            draft.connections.push((between, bounds(node)?, line(node)));
        } else if is_typed || machines.is_some() || text(node, "where").is_some() {
            let condition = text(node, "where").unwrap_or("Machine").into();
            let machines = machines.map_or(1, |machines| machines as u32);
            draft.groups.push(Group {
                name: name(node),
                machines,
                condition,
                bounds: bounds(node)?,
                line: line(node),
            });
        }
    }
    Ok(draft)
}

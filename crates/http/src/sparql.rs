//! The query operation of the SPARQL 1.1 protocol.

use crate::reply::{Asker, Failure, Outcome, time_allowed};
use axum::{
    body::Bytes,
    extract::RawQuery,
    http::{HeaderMap, HeaderName, Method, StatusCode, header},
    response::IntoResponse,
};
use gridlore_knowledge::sparql::Form;
use gridlore_model::text::{inert, printable, steers};
use gridlore_service::{Error, api::Sparql, json::harmless};
use oxigraph::model::{Literal, NamedNode, Term};
use oxigraph::{
    io::{RdfFormat, RdfParser, RdfSerializer},
    sparql::results::{
        QueryResultsFormat, QueryResultsParser, QueryResultsSerializer,
        SliceQueryResultsParserOutput,
    },
};

const RESULTS: [&str; 6] = [
    "application/sparql-results+json",
    "application/sparql-results+xml",
    "text/csv",
    "text/tab-separated-values",
    "application/json",
    "application/xml",
];
const GRAPHS: [&str; 3] = ["text/turtle", "application/n-triples", "application/rdf+xml"];

/// Of those on offer the one with the highest weight, where the most specific range gives the weight.
fn negotiate(accept: &str, offers: &[&'static str]) -> Option<&'static str> {
    let weight = |offer: &str| {
        let matching = accept.split(',').filter_map(|range| {
            let mut parts = range.split(';').map(str::trim);
            let kind = parts.next()?.to_lowercase();
            let fits = kind == offer
                || kind == "*/*"
                || kind.strip_suffix('*').is_some_and(|family| offer.starts_with(family));
            fits.then(|| {
                (
                    2 - kind.matches('*').count().min(2),
                    parts
                        .find_map(|part| part.strip_prefix("q=")?.parse::<f32>().ok())
                        .map_or(1000, |q| (q * 1000.0) as u32),
                )
            })
        });
        matching.max().map_or(0, |(_, weight)| weight)
    };
    offers.iter().rev().copied().filter(|offer| weight(offer) > 0).max_by_key(|offer| weight(offer))
}

/// XML cannot hold most control characters, and a spreadsheet would take some cells for formulas.
fn tamed(term: &Term, kind: &str) -> Term {
    let literal = match term {
        Term::Literal(literal) => literal,
        Term::NamedNode(iri) if iri.as_str().contains(steers) => {
            let encoded = |c: char| {
                if steers(c) {
                    url::form_urlencoded::byte_serialize(c.to_string().as_bytes()).collect()
                } else {
                    c.to_string()
                }
            };
            return NamedNode::new_unchecked(iri.as_str().chars().map(encoded).collect::<String>())
                .into();
        }
        _ => return term.clone(),
    };
    let text = match kind.ends_with("xml") {
        true => literal.value().split('\n').map(printable).collect::<Vec<_>>().join("\n"),
        false => inert(literal.value()),
    };
    match literal.language() {
        Some(language) => Literal::new_language_tagged_literal_unchecked(text, language).into(),
        None => Literal::new_typed_literal(text, literal.datatype()).into(),
    }
}
fn converted(form: Form, body: Vec<u8>, kind: &str) -> Result<Vec<u8>, Box<dyn std::error::Error>> {
    if form == Form::Triples {
        let format = RdfFormat::from_media_type(kind).ok_or("no such format")?;
        if format == RdfFormat::NTriples {
            return Ok(body);
        }
        let mut writer = RdfSerializer::from_format(format).for_writer(Vec::new());
        for quad in RdfParser::from_format(RdfFormat::NTriples).for_slice(&body) {
            let mut quad = quad?;
            if format == RdfFormat::RdfXml {
                quad.object = tamed(&quad.object, kind);
            }
            writer.serialize_quad(&quad)?;
        }
        return Ok(if format == RdfFormat::Turtle {
            harmless(&writer.finish()?)
        } else {
            writer.finish()?
        });
    }
    let Some(format) = QueryResultsFormat::from_media_type(kind)
        .filter(|format| *format != QueryResultsFormat::Json)
    else {
        return Ok(body);
    };
    let serializer = QueryResultsSerializer::from_format(format);
    Ok(match QueryResultsParser::from_format(QueryResultsFormat::Json).for_slice(&body)? {
        SliceQueryResultsParserOutput::Boolean(answer) => {
            serializer.serialize_boolean_to_writer(Vec::new(), answer)?
        }
        SliceQueryResultsParserOutput::Solutions(solutions) => {
            let mut writer = serializer
                .serialize_solutions_to_writer(Vec::new(), solutions.variables().into())?;
            for solution in solutions {
                let solution = solution?;
                let row: Vec<_> =
                    solution.iter().map(|(variable, term)| (variable, tamed(term, kind))).collect();
                writer.serialize(row.iter().map(|(variable, term)| (*variable, term)))?;
            }
            writer.finish()?
        }
    })
}

pub async fn answer(
    asker: Asker,
    method: Method,
    headers: HeaderMap,
    RawQuery(query): RawQuery,
    body: Bytes,
) -> Outcome {
    let header = |name| {
        headers.get(name).and_then(|value| value.to_str().ok()).filter(|value| !value.is_empty())
    };
    let mut fields: Vec<(String, String)> =
        url::form_urlencoded::parse(query.unwrap_or_default().as_bytes()).into_owned().collect();
    match header(header::CONTENT_TYPE)
        .map(|kind| kind.split(';').next().unwrap_or_default().trim().to_lowercase())
        .as_deref()
    {
        _ if method != Method::POST => {}
        Some("application/x-www-form-urlencoded") => {
            fields.extend(url::form_urlencoded::parse(&body).into_owned())
        }
        Some("application/sparql-query") => {
            fields.push(("query".into(), String::from_utf8(body.into()).map_err(Error::bad_input)?))
        }
        _ => {
            return Err(Failure(
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                "send a form, or `application/sparql-query`; there are no updates".into(),
            ));
        }
    }
    let values = |name: &'static str| {
        fields.iter().filter(move |field| field.0 == name).map(|field| field.1.clone())
    };
    if values("update").next().is_some() {
        return Err(Error::bad_input(
            "there are no updates; a site changes its own with `gridlore load`",
        )
        .into());
    }
    let timeout = values("timeout").next().map(|seconds| seconds.parse()).transpose();
    let timeout = timeout.map_err(|_| Error::bad_input("`timeout` is a number of seconds"))?;
    let local = values("local").next().map_or(Ok(false), |word| word.parse());
    let local = local.map_err(|_| Error::bad_input("`local` is `true` or `false`"))?;
    let (Ok([query]), None) = (
        <[String; 1]>::try_from(Vec::from_iter(values("query"))),
        values("default-graph-uri")
            .chain(values("named-graph-uri"))
            .find(|graph| !graph.is_empty()),
    ) else {
        return Err(Error::bad_input("give one `query`, and choose graphs inside it").into());
    };
    let answer = asker.call(Sparql { query, local, within: time_allowed(timeout) }).await?;
    if let Some(gap) = answer.coverage.gaps.first() {
        return Err(Failure(
            StatusCode::SERVICE_UNAVAILABLE,
            format!("the answer would be incomplete: {gap}"),
        ));
    }
    let offers = if answer.form == Form::Triples { &GRAPHS[..] } else { &RESULTS };
    let kind = negotiate(header(header::ACCEPT).unwrap_or("*/*"), offers).ok_or(Failure(
        StatusCode::NOT_ACCEPTABLE,
        format!("this answer can be {}", offers.join(", ")),
    ))?;
    let body = tokio::task::block_in_place(|| {
        converted(answer.form, answer.body, kind).map_err(Error::failed)
    })?;
    let absent = (
        HeaderName::from_static("gridlore-absent-sites"),
        answer.coverage.absent.len().to_string(),
    );
    Ok((
        [
            (header::CONTENT_TYPE, format!("{kind}; charset=utf-8")),
            (header::VARY, "Accept".into()),
            absent,
        ],
        body,
    )
        .into_response())
}

#[test]
fn a_tamed_term_keeps_its_language_and_an_iri_turns_no_text() {
    let formula = Literal::new_language_tagged_literal_unchecked("=1", "en").into();
    assert_eq!(tamed(&formula, "text/csv").to_string(), "\"'=1\"@en");
    let iri = NamedNode::new_unchecked("urn:x:a\u{202e}").into();
    assert_eq!(tamed(&iri, "text/csv").to_string(), "<urn:x:a%E2%80%AE>");
}

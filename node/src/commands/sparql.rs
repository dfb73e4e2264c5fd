//! `sparql`.

use crate::{
    arguments,
    console::{Console, Exit, write_out},
    show::table::Table,
};
use gridlore_knowledge::sparql::Form;
use gridlore_model::{Term, text::counted};
use gridlore_service::{Client, Context, Folder, Result, api::Sparql};
use serde_json::{Value, json};

pub fn run(
    console: &Console,
    folder: &Folder,
    arguments::Sparql { query, local, timeout }: arguments::Sparql,
) -> Result<Exit> {
    let answer = Client::new(folder).call(Sparql {
        query: super::argument_or_input(&query)?,
        local,
        within: timeout,
    })?;
    match answer.form {
        Form::Triples => {
            let triples = String::from_utf8_lossy(&answer.body);
            console.result(
                || json!({ "complete": answer.coverage.is_complete(), "ntriples": triples }),
                || triples.to_string(),
            );
        }
        Form::Results if console.json => write_out(&[&answer.body[..], b"\n"].concat()),
        Form::Results => {
            console.say(&results(&serde_json::from_slice(&answer.body).doing("read the results")?))
        }
    }
    Ok(console.coverage(&answer.coverage))
}

fn results(results: &Value) -> String {
    if let Some(answer) = results["boolean"].as_bool() {
        return answer.to_string();
    }
    let variables: Vec<&str> = results["head"]["vars"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(Value::as_str)
        .collect();
    let rows = results["results"]["bindings"].as_array().map_or(&[][..], Vec::as_slice);
    let mut table = Table::new(&variables).with_empty_columns();
    for row in rows {
        let cell = |variable: &&str| match (
            row[*variable]["type"].as_str(),
            row[*variable]["value"].as_str().unwrap_or_default(),
        ) {
            (Some("uri"), iri) => Some(Term::from_iri(iri)).map_or(String::new(), |term| {
                if term.is_common() { format!("gl:{term}") } else { term.to_string() }
            }),
            (Some("bnode"), label) => format!("_:{label}"),
            (_, value) => value.into(),
        };
        table.row(variables.iter().map(cell).collect());
    }
    table.render() + &counted(rows.len(), "row")
}

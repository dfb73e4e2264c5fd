//! `terms`.

use crate::{
    console::{Console, Exit},
    show::table::{self, Table},
};
use gridlore_knowledge::terms::{Entry, Kind};
use gridlore_model::Term;
use gridlore_service::{Client, Folder, Result, api::Terms};
use serde_json::json;

const LINE: usize = 88;

pub fn run(console: &Console, folder: &Folder, text: String) -> Result<Exit> {
    let answer = Client::new(folder).call(Terms(text.clone()))?;
    console.result(
        || json!({ "complete": answer.coverage.is_complete(), "terms": answer.entries }),
        || match &answer.entries[..] {
            [] => format!(
                "No term is called or mentions {text:?}. `gridlore terms` shows where to start."
            ),
            entries if answer.named => entries.iter().map(details).collect::<Vec<_>>().join("\n"),
            entries => {
                list(entries)
                    + "`gridlore terms TERM` shows what a term means and what falls under it."
            }
        },
    );
    // A site that is down still has its terms, so only real gaps are worth a remark.
    Ok(console.coverage(&gridlore_discovery::Coverage { absent: Vec::new(), ..answer.coverage }))
}

fn kind(entry: &Entry) -> &'static str {
    match entry.kind {
        Kind::Class => "class",
        Kind::Property => "property",
        Kind::Feature => "feature",
    }
}

fn names(terms: &[Term]) -> String {
    terms.iter().map(Term::as_str).collect::<Vec<_>>().join(", ")
}

fn list(entries: &[Entry]) -> String {
    let mut table = Table::new(&["TERM", "KIND", "UNDER", "MEANING"]);
    for entry in entries {
        let meaning = entry
            .comment
            .clone()
            .or(entry.definitions.first().map(|definition| format!("whatever {definition}")));
        table.row(vec![
            entry.term.to_string(),
            kind(entry).into(),
            names(&entry.wider),
            meaning.unwrap_or_default(),
        ]);
    }
    table.render()
}

fn details(entry: &Entry) -> String {
    let owner = entry.term.owner().map_or("the common ontology".into(), |site| site.to_string());
    let mut facts = vec![("meaning", entry.comment.clone().unwrap_or_default())];
    facts.extend(
        entry.definitions.iter().map(|definition| ("includes", format!("whatever {definition}"))),
    );
    facts.extend(entry.facts.iter().map(|fact| ("each", fact.clone())));
    facts.extend(
        [
            ("under", &entry.wider),
            ("above", &entry.narrower),
            ("succeeds", &entry.earlier),
            ("followed by", &entry.later),
        ]
        .map(|(label, terms)| (label, names(terms))),
    );
    facts.extend(entry.usage.iter().map(|usage| ("use", format!("gridlore find '{usage}'"))));
    let mut rows: Vec<(&str, String)> = Vec::new();
    for (label, text) in facts {
        let lines = textwrap::wrap(&text, LINE).into_iter().enumerate();
        rows.extend(lines.map(|(index, line)| (if index == 0 { label } else { "" }, line.into())));
    }
    format!("{}, a {} of {owner}\n{}", entry.term, kind(entry), table::pairs(&rows))
}

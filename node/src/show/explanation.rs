//! Why machines match, and why none does.

use super::{
    machines::{folded, hosts},
    table::Table,
};
use gridlore_model::{
    explain::{ClauseCount, Explanation, NearMiss},
    text::{counted, printable, some_of},
};
use gridlore_service::{
    api::{Matches, Unknown},
    json::author,
};
use std::{collections::BTreeMap, fmt::Write};

pub fn chains(matches: &Matches, most: usize) -> String {
    let explained = matches.iter().filter(|(about, _)| !about.why.is_empty());
    let mut text = String::new();
    for ((site, chains), names) in
        folded(explained.map(|(about, shape)| ((&about.site, &about.why), shape)))
            .into_iter()
            .take(most)
    {
        let _ = writeln!(text, "\n{site} {}", printable(&hosts(names)));
        for chain in chains {
            let _ = writeln!(text, "  {}", chain.clause);
            chain.steps.iter().for_each(|step| {
                _ = writeln!(text, "    {}  [{}]", printable(&step.says), author(&step.by))
            });
        }
    }
    if text.is_empty() { text } else { text + "\n" }
}

pub fn why_not(explanation: &Explanation) -> String {
    let mut text = format!("Nothing matches: {}.\n", explanation.summary());
    if explanation.machines == 0 {
        return text;
    }
    let mut clauses =
        Table::new(&["CLAUSE", ">MEET IT", ">STILL LEFT", ">UNKNOWN", "BEST ON OFFER"]);
    for ClauseCount { clause, alone, left, unknown, best, .. } in &explanation.clauses {
        let unknown = if *unknown == 0 { String::new() } else { unknown.to_string() };
        clauses.row(vec![
            clause.clone(),
            alone.to_string(),
            left.to_string(),
            unknown,
            best.clone().unwrap_or_default(),
        ]);
    }
    let _ = write!(
        text,
        "\nOf {}:\n{}\nNearest misses:\n",
        counted(explanation.machines, "machine"),
        clauses.render()
    );
    for NearMiss { site, names, shortfalls } in &explanation.nearest {
        let _ = writeln!(
            text,
            "  {site} {}",
            printable(&hosts(names.iter().map(|name| name.as_str())))
        );
        shortfalls.iter().for_each(|shortfall| {
            _ = writeln!(text, "    {}: {}", shortfall.clause, printable(&shortfall.detail))
        });
    }
    text
}

pub fn unknown(Unknown { clause, machines, examples }: &Unknown) -> String {
    let mut by_site: BTreeMap<_, Vec<&str>> = BTreeMap::new();
    examples.iter().for_each(|(site, name)| by_site.entry(site).or_default().push(name));
    let which = some_of(
        by_site.into_iter().map(|(site, names)| format!("{site} {}", printable(&hosts(names)))),
        3,
    );
    let others = if examples.len() as u64 == *machines { "" } else { ", among others" };
    format!(
        "`{clause}` is unknown for {}, left out because that is not stated: {which}{others}\n",
        counted(*machines, "machine")
    )
}

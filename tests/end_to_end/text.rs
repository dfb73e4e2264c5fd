//! Names that a terminal, a browser, a directory or a spreadsheet would obey stay text.

use crate::{
    doors::{Doors, has},
    support::{Ran, Testnet, turtle},
};
use gridlore_model::text::steers;
use serde_json::{Value, json};

/// `MARK` shows where it has been printed.
const NAME: &str = "=MARK(<b>*)(\u{1b}[2J\u{9b}2J\u{7}\u{7f}\u{202e}";

#[track_caller]
fn assert_harmless(what: &str, text: &str) {
    let obeyed = text.chars().find(|c| steers(*c) && !"\n\r\t".contains(*c));
    assert!(text.contains("MARK") && obeyed.is_none(), "{what}: {text:?}");
}

#[test]
fn no_name_steers_a_terminal_or_becomes_a_formula_through_any_interface() {
    if !has("curl ldapsearch") {
        return;
    }
    let quoted = json!(NAME).to_string().replace('\u{7f}', "\\u007f");
    let body = format!(
        ":m a gl:Machine, :Odd ; gl:name {quoted} ; gl:cores 4 ; :rack {quoted} ; gl:gpu [ gl:model {quoted} ] .
         :Odd rdfs:comment {quoted} ; owl:equivalentClass [ owl:onProperty :rack ; owl:hasValue {quoted} ] ."
    );
    let net = Testnet::up(&[("a/m.ttl", turtle("a", &body))], &["--peers", "2"]);
    let (site, doors) = (net.site("peer1"), Doors::of(&net, "peer1"));
    let workflow =
        net.file("w.toml", &format!("name = {quoted}\n[tasks.{quoted}]\ncommand = 'false'"));
    let (file, names) = (net.file("m.ttl", &turtle("a", &body)), "SELECT ?n { ?m gl:name ?n }");
    let job = site.run(&["submit", "--", "true", NAME]).ok();
    site.run(&["token", "create", NAME]).ok();
    let commands: [&[&str]; 15] = [
        &["inspect", &file],
        &["find", "--why", "a:Odd"],
        &["find", "--free", "Machine"],
        &["find", "gpu is Nvidia and cores > 4"],
        &["find", "memory > 1GB"],
        &["terms", "a:Odd"],
        &["sparql", names],
        &["sparql", "CONSTRUCT WHERE { ?m gl:name ?n }"],
        &["workflow", "run", &workflow],
        &["workflow", "list"],
        &["status", "w1"],
        &["status", &job],
        &["jobs"],
        &["token", "list"],
        &["unload", NAME],
    ];
    for (command, form) in
        commands.iter().flat_map(|command| [(command, &[][..]), (command, &["--json"])])
    {
        let Ran { out, err, .. } = site.run(&[form, command].concat());
        assert_harmless(&command.join(" "), &(out + &err));
    }
    assert_eq!(site.json(&["find", "Machine"])["machines"][0]["name"], NAME);
    assert_harmless(
        "the audit log",
        &std::fs::read_to_string(net.site("a").folder.join("audit.log")).unwrap(),
    );

    for path in ["machines", "terms?text=a:Odd", "jobs", "workflows/w1", "tokens"] {
        assert_harmless(path, &doors.curl(&format!("/api/v1/{path}"), &[]).1);
    }
    let sparql = |query: &str, kind: &str| {
        let (accept, query) = (format!("Accept: {kind}"), format!("query={query}"));
        let (_, answer) = doors.curl("/sparql", &["-H", &accept, "--data-urlencode", &query]);
        assert_harmless(kind, &answer);
        answer
    };
    for kind in ["text/csv", "text/tab-separated-values"] {
        assert!(sparql(names, kind).contains("'=MARK"), "{kind}");
    }
    let results: Value = serde_json::from_str(&sparql(names, "application/json")).unwrap();
    assert_eq!(results["results"]["bindings"][0]["n"]["value"], NAME);
    assert!(!sparql(names, "application/xml").contains("<b>"));
    for kind in ["text/turtle", "application/n-triples", "application/rdf+xml"] {
        sparql("CONSTRUCT WHERE { ?m gl:name ?n }", kind);
    }

    let filter: String = NAME.bytes().map(|byte| format!("\\{byte:02x}")).collect();
    let found = doors.search(&[&format!("(gridloreMachines={filter})")]).ok();
    assert!(
        found.matches("dn:").count() == 1 && !found.contains(|c| steers(c) && c != '\n'),
        "{found}"
    );
}

//! Queries, requests for groups and SPARQL.

use super::{alone, many};
use crate::support::{eventually, turtle};
use gridlore_service::api::Sparql;
use std::{fs, time::Duration};

#[test]
fn a_query_past_a_limit_is_refused() {
    let net = alone();
    let site = net.site("a");
    let kinds = many(500, |n| format!("[ owl:onProperty :rack ; owl:hasValue {n} ] "));
    let terms = turtle("a", &format!(":Any owl:equivalentClass [ owl:unionOf ( {kinds}) ] ."));
    site.run(&["load", &net.file("terms.ttl", &terms)]).ok();
    let cases = [
        (format!("Machine{}", " ".repeat(1 << 16)), "64 KiB"),
        (format!("{}Machine{}", "(".repeat(49), ")".repeat(49)), "48"),
        (format!("Machine{}", " and a:Any".repeat(17)), "8192 conditions"),
        ("name = n[0-100000]".into(), "100000 hosts"),
        (format!("gpus > 1{}", " and (gpus = 2 or gpus = 4)".repeat(9)), "256 combinations"),
        (format!("Machine{}", " and network is Ethernet".repeat(5)), "4 network adapters"),
    ];
    for (query, saying) in cases {
        site.run(&["find", &query]).fails(2, saying);
    }
    let groups = |count| many(count, |n| format!("[groups.g{n}]\nwhere = 'Machine'\n"));
    for (request, saying) in
        [(groups(17), "16 groups"), (groups(1) + &"#".repeat(1 << 20), "1 MiB")]
    {
        site.run(&["find", "--request", &net.file("r.toml", &request)]).fails(2, saying);
    }
    site.run(&["find", "--timeout", "61m", "--request", &net.file("r.toml", &groups(1))])
        .fails(2, "at most 1h");
}

#[test]
fn sparql_past_a_limit_is_refused() {
    let net = alone();
    let site = net.site("a");
    let refusal = |query: String| {
        let request = Sparql { query, local: true, within: Duration::from_secs(3600) };
        site.client().call(request).unwrap_err().message
    };
    assert!(refusal(format!("ASK {{}}{}", " ".repeat(1 << 20))).contains("1 MiB"));
    assert!(refusal(format!("ASK {}{}", "{".repeat(65), "}".repeat(65))).contains("64 deep"));
    let large = format!("SELECT ?x {{ ?s ?p ?o BIND('{}' AS ?x) }}", "x".repeat(900_000));
    assert!(refusal(large).contains("256 MiB"));
    site.run(&["sparql", "--timeout", "61m", "ASK {}"]).fails(2, "at most 1h");

    let endless = "SELECT (COUNT(*) AS ?n) { ?a ?b ?c . ?d ?e ?f . ?g ?h ?i . ?j ?k ?l }";
    let start =
        || site.command(&["sparql", "--local", "--timeout", "1h", endless]).spawn().unwrap();
    let running = [start(), start()];
    let peer = gridlore_executor::pid_lock::holder(&site.folder.join("peer.lock")).unwrap();
    eventually("the supervisor and two queries are the peer's children", || {
        let threads =
            fs::read_dir(format!("/proc/{}/task", peer.as_raw_nonzero())).unwrap().flatten();
        let children =
            threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok());
        children.collect::<String>().split_whitespace().count() == 3
    });
    let third = site.run(&["sparql", "--timeout", "1s", "ASK {}"]);
    running.into_iter().for_each(|mut query| _ = query.kill().and_then(|()| query.wait()));
    third.fails(1, "busy with 2 SPARQL queries");
}

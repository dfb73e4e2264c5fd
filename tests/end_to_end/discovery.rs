//! The global knowledge base on real peers.

use crate::support::{Testnet, eventually};
use std::{
    io::{Read, Write},
    net::TcpStream,
};

fn fleet(sites: usize) -> Vec<(String, &'static str)> {
    (0..sites)
        .map(|site| (format!("s{site:02}/fleet.csv"), "name,cores,gpu\nn1,4,A100\n"))
        .collect()
}

#[test]
fn forty_sites_of_one_class_are_found_with_an_owner_frozen_and_the_founder_dead() {
    let net = Testnet::up(&fleet(40), &["--set", "discovery.lease = '30m'"]);
    let all: Vec<String> = (0..40).map(|site| format!("s{site:02}/n1")).collect();
    assert_eq!(net.site("s01").find("gpu is A100"), Some(all.join(" ")));
    let stored: Vec<u64> = (0..40)
        .map(|site| {
            net.site(&format!("s{site:02}")).json(&["info"])["stored_bytes"].as_u64().unwrap()
        })
        .collect();
    assert!(
        stored.iter().max().unwrap() * 10 < stored.iter().sum(),
        "one peer holds everything: {stored:?}"
    );

    net.control("pause", &["s07"]).ok();
    assert_eq!(net.site("s20").find("site = s07").unwrap(), "s07/n1");
    net.control("kill", &["s00"]).ok();
    let asker = net.site("s21");
    assert_eq!(asker.count("gpu is A100 and not site = s00"), Some(39));
    assert_eq!(
        asker
            .shell(&["--where", "site = s00 or site = s07 or site = s30"], "echo $GRIDLORE_SITE")
            .ok(),
        "s30"
    );

    let third: Vec<String> = (1..40).step_by(3).map(|site| format!("s{site:02}")).collect();
    net.control("pause", &third.iter().map(String::as_str).collect::<Vec<_>>()).ok();
    eventually("the survivors are found", || net.site("s23").count("gpu is A100") == Some(40));
}

#[test]
fn a_crashed_sites_machines_go_and_its_terms_stay() {
    let terms = crate::support::turtle(
        "s01",
        ":Four owl:equivalentClass [ owl:onProperty gl:cores ; owl:hasValue 4 ] .",
    );
    let mut files: Vec<(String, &str)> = fleet(3);
    files.push(("s01/terms.ttl".into(), &terms));
    let net = Testnet::up(&files, &["--set", "discovery.lease = '3s'"]);
    net.control("kill", &["s01"]).ok();
    net.site("s00").comes_to_find("s01:Four", "s00/n1 s02/n1");
    assert_eq!(net.site("s02").json(&["find", "Machine"])["absent"], 1);

    // The whole federation restarts, without the term's owner.
    net.site("s00").signal("peer.lock", rustix::process::Signal::TERM);
    eventually("s00 stops", || {
        net.control("status", &["--json"]).json()["sites"][0]["state"] == "down"
    });
    net.control("kill", &["s02"]).ok();
    net.control("start", &["s00", "s02"]).ok();
    net.site("s00").comes_to_find("s01:Four", "s00/n1 s02/n1");
    net.control("start", &[]).ok();
    net.site("s02").comes_to_find("s01:Four", "s00/n1 s01/n1 s02/n1");
}

#[test]
fn a_peer_that_is_cut_off_says_so_and_recovers() {
    let net = Testnet::up(&fleet(4), &["--set", "discovery.lease = '3s'"]);
    net.control("partition", &["s03"]).ok();
    eventually("s03 doubts its answer", || net.site("s03").run(&["find", "Machine"]).code == 3);
    net.site("s00").comes_to_find("Machine", "s00/n1 s01/n1 s02/n1");
    net.control("partition", &[]).ok();
    net.control(
        "add",
        &["s04", "--from", net.file("s04/fleet.csv", "name\nn1").trim_end_matches("/fleet.csv")],
    )
    .ok();
    eventually("all see all", || {
        ["s00", "s03", "s04"].iter().all(|site| net.site(site).count("Machine") == Some(5))
    });
}

#[test]
fn http_gives_the_same_answer_behind_the_token() {
    let net = Testnet::up(&fleet(2), &[]);
    let status = net.control("status", &["--json"]).json();
    let (address, token) = (
        status["sites"][0]["http"].as_str().unwrap().trim_start_matches("http://"),
        status["sites"][0]["token"].as_str().unwrap(),
    );
    let get = |query: &str, token: &str| {
        let (mut stream, mut reply) = (TcpStream::connect(address).unwrap(), String::new());
        write!(stream, "GET /api/v1/machines?{query} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\nConnection: close\r\n\r\n").unwrap();
        stream.read_to_string(&mut reply).unwrap();
        (
            reply[9..12].to_owned(),
            serde_json::from_str::<serde_json::Value>(reply.split_once("\r\n\r\n").unwrap().1)
                .unwrap(),
        )
    };
    let (code, answer) = get("where=gpu+is+Ampere%2B&limit=1", token);
    let expected = net.site("s00").json(&["find", "gpu is Ampere+", "--limit", "1"]);
    assert_eq!(
        (&*code, &answer["total"], &answer["machines"]),
        ("200", &2.into(), &expected["machines"])
    );
    assert_eq!(
        [get("where=Machine", "wrong").0, get("where=gpuu", token).0, get("limit=-1", token).0],
        ["401", "400", "400"]
    );
}

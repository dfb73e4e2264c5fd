//! Loading, meaning across sites, requests for groups, and SPARQL.

use crate::support::{Testnet, turtle};

fn big(bytes: u64) -> String {
    format!(
        ":Big owl:equivalentClass [ owl:onProperty gl:memory ; owl:someValuesFrom [ owl:onDatatype xsd:integer ; owl:withRestrictions ( [ xsd:minInclusive {bytes} ] ) ] ] ."
    )
}

#[test]
fn sites_that_share_no_term_find_each_other_and_an_edited_axiom_shows_everywhere() {
    let a = |bytes, card| {
        turtle(
            "a",
            &format!(
                "{} :Carte rdfs:subClassOf gl:{card} . :octets rdfs:subPropertyOf gl:memory . :a1 a gl:Machine ; :octets 100 .",
                big(bytes)
            ),
        )
    };
    let b = turtle(
        "b",
        ":Rechner rdfs:subClassOf gl:Machine . :kib rdfs:subPropertyOf gl:memory ; gl:unit 'KiB' . :b1 a :Rechner ; :kib 1 ; gl:gpu [ a <urn:gridlore:site:a#Carte> ] .",
    );
    let net = Testnet::up(
        &[
            ("a/terms.ttl", a(100, "A100")),
            ("b/terms.ttl", b),
            ("c/fleet.csv", "name,RAM (MB)\nc1,1\nc2,0".into()),
        ],
        &["--peers", "4"],
    );
    let sites = ["peer1", "a", "b", "c"].map(|name| net.site(name));
    for site in &sites {
        assert_eq!(
            [site.find("a:Big").unwrap(), site.find("gpu is Ampere").unwrap()],
            ["a/a1 b/b1 c/c1", "b/b1"]
        );
    }
    sites[1].run(&["load", &net.file("terms.ttl", &a(2000, "H100"))]).ok();
    for site in &sites {
        site.comes_to_find("a:Big or gpu is Hopper", "b/b1 c/c1");
        site.comes_to_find("gpu is Ampere", "");
    }
    assert!(sites[0].run(&["terms", "big"]).ok().contains("whatever has memory >= 1.9KiB"));
    sites[0].run(&["find", "a:Bgi"]).fails(2, "did you mean `a:Big`?");
}

#[test]
fn a_bad_file_is_refused_whole_and_the_old_knowledge_stays() {
    let net = Testnet::up(&[("a/fleet.csv", "name,cores\nold,1")], &[]);
    let (a, good) = (net.site("a"), net.file("good.csv", "name\ngood"));
    a.run(&["load", &good, &net.file("fleet.csv", "name,cores\nnew,1\nbad,many")])
        .fails(2, "fleet.csv:3: column `cores`: `many` is not a number");
    a.run(&["load", "/no/such.csv"]).fails(2, "/no/such.csv");
    a.run(&["unload", "flet.csv"]).fails(2, "did you mean `fleet.csv`?");
    assert_eq!(a.find("Machine").unwrap(), "a/old");
    a.run(&["load", &good, &net.file("fleet.csv", "name\nnew")]).ok();
    a.run(&["unload", &good]).ok();
    net.control("kill", &["a"]).ok();
    assert_eq!(a.json(&["inspect", &good])["machines"][0]["name"], "good");
    net.control("start", &["a"]).ok();
    assert_eq!(a.find("Machine").unwrap(), "a/new");
}

#[test]
fn people_get_folded_rows_each_spelling_and_no_terminal_escapes() {
    let sheet = "name,gpu,gpu_memory\ngpu[01-08],H100_NVLINK_80GB,\ngpu[10-11],H100_NVLINK_80GB,\nb,nvidia-h100-80gb,\n\u{1b}cc,NVIDIA H100 80GB HBM3,\nsilent,A100,\nsmall,A100,40GB";
    let net = Testnet::up(&[("a/fleet.csv", sheet)], &[]);
    let table = net.site("a").run(&["find", "gpu.memory >= 80GB"]).ok();
    for shown in [
        "gpu[01-08,10-11]",
        "H100_NVLINK_80GB",
        "nvidia-h100-80gb",
        "NVIDIA H100 80GB HBM3",
        "\\u{1b}cc",
        "12 machines",
        "is unknown for 1 machine",
        "a silent",
    ] {
        assert!(table.contains(shown) && !table.contains('\u{1b}'), "{shown}\n{table}");
    }
    let none = net.site("a").run(&["find", "gpu is A100 and gpu.memory >= 40GiB"]).ok();
    assert!(none.contains("clash") && none.contains("has 40 GB, 2.7 GiB short"), "{none}");
}

#[test]
fn groups_go_by_stated_links_and_by_measured_latency() {
    let sheet = "name,cores,network,bandwidth\nn[1-3],8,InfiniBand + Ethernet,100Gbps + 25Gbps";
    let link = turtle(
        "a",
        "<urn:gridlore:site:a> gl:link [ gl:to <urn:gridlore:site:b> ; gl:bandwidth 10000000000 ; gl:latency 0.008 ] .",
    );
    let net = Testnet::up(
        &[
            ("a/fleet.csv", sheet),
            ("a/links.ttl", &link),
            ("b/fleet.csv", sheet),
            ("c/fleet.csv", sheet),
        ],
        &[],
    );
    let ask = |machines: u32, other: &str, bounds: &str| {
        let groups = format!(
            "[groups.train]\nmachines = {machines}\nwhere = 'site = a'\nbandwidth = '100Gbps'\n[groups.prepare]\nwhere = 'site = {other}'\n"
        );
        net.site("c").json(&[
            "find",
            "--request",
            &net.file(
                "request.toml",
                &format!("{groups}[[links]]\nbetween = ['train', 'prepare']\n{bounds}"),
            ),
        ])
    };
    let found = ask(3, "b", "latency = '8ms'\nbandwidth = '10Gbps'");
    assert_eq!(
        (
            found["groups"]["train"].as_array().unwrap().len(),
            &found["groups"]["prepare"][0]["site"]
        ),
        (3, &"b".into())
    );
    net.control("delay", &["30ms", "a", "c"]).ok();
    for (answer, reason) in [
        (ask(3, "b", "latency = '7ms'"), "within 7ms"),
        (ask(3, "c", "bandwidth = '1Gbps'"), "at 1Gbps"),
        (ask(3, "c", "latency = '25ms'"), "within 25ms"),
        (ask(3, "a", ""), "compete for the same machines"),
        (ask(4, "b", ""), "needs 4 machines, and 3 meet"),
    ] {
        assert!(
            answer["found"] == false
                && answer["complete"] == true
                && answer["reason"].as_str().unwrap().contains(reason),
            "{answer}"
        );
    }
    assert_eq!(ask(3, "c", "latency = '10s'")["found"], true);
}

#[test]
fn queries_that_would_abort_or_stall_the_store_are_refused_and_the_peer_goes_on() {
    let net = Testnet::up(
        &[
            ("a/fleet.csv", "name,gpu\nn[1-3],A100"),
            ("a/site.toml", "[sparql]\nmemory = '256MiB'"),
            ("b/fleet.csv", "name,gpu\nm,A30"),
        ],
        &[],
    );
    let a = net.site("a");
    let product = |order: &str| {
        format!(
            "SELECT (COUNT(*) AS ?n) {{ SELECT * {{ ?a ?b ?c . ?d ?e ?f . ?g ?h ?i . ?j ?k ?l . ?m ?n2 ?o . ?p ?q ?r }} {order} }}"
        )
    };
    a.run(&["sparql", &format!("SELECT * {}{}", "{".repeat(2000), "}".repeat(2000))])
        .fails(2, "nested more than 64 deep");
    a.run(&["sparql", "--timeout", "1s", &product("")]).fails(2, "limit");
    let doubling: String =
        (0..40).map(|n| format!("BIND(CONCAT(?v{n}, ?v{n}) AS ?v{}) ", n + 1)).collect();
    a.run(&[
        "sparql",
        "--timeout",
        "5m",
        &format!("SELECT (STRLEN(?v40) AS ?n) {{ BIND('ab' AS ?v0) {doubling} }}"),
    ])
    .fails(2, "memory limit of 256MiB");
    a.run(&["sparql", "SELECT ?x WHERE { ?x "]).fails(2, "line 1, column 22");
    a.run(&["sparql", "SELECT * { SERVICE <http://127.0.0.1:9/> { ?s ?p ?o } }"])
        .fails(2, "refused");

    let count = "SELECT (COUNT(?m) AS ?n) { ?m gl:gpu/a gl:Ampere }";
    let counted = |options: &[&str]| {
        a.json(&[&["sparql", "--timeout", "5m", count], options].concat())["results"]["bindings"][0]
            ["n"]["value"]
            .clone()
    };
    assert_eq!([counted(&[]), counted(&["--local"])], ["4", "3"]);
}

//! Sites, and what they describe.

use super::{alone, hollow, many};
use crate::support::{Site, scratch, turtle, write};

#[test]
fn a_description_past_a_limit_is_refused_and_the_old_one_stays() {
    let net = alone();
    let rdf = |body: String| ("x.ttl", turtle("a", &body));
    let sheet = |text: String| ("x.csv", text);
    let machine = |facts: String| rdf(format!(":n a gl:Machine {facts} ."));
    let chain = |name: usize, length| {
        many(length, |n| format!(":C{name}_{n} rdfs:subClassOf :C{name}_{} . ", n + 1))
    };
    let cases = [
        (sheet("name\nn[0-1000000]".into()), "1000000"),
        (sheet("name\na[1-600000]\nb[1-600000]".into()), "1000000"),
        (sheet(format!("name\n{}", "n".repeat(254))), "253"),
        (sheet("name,gpus\nn,129".into()), "at most 128 GPUs"),
        (sheet(format!("name{}\nn", many(1024, |n| format!(",c{n}")))), "1024 columns"),
        (sheet(format!("{}name,cores\nn,4", "A title\n".repeat(31))), "header"),
        (machine(many(65, |n| format!("; gl:network [ gl:bandwidth {} ]", n + 1))), "64 kinds"),
        (machine(many(1025, |n| format!(", :C{n}"))), "1024 classes"),
        (machine(format!("; :note '{}'", "x".repeat(1 << 16))), "64 KiB"),
        (machine(format!("; gl:data [ gl:name '{}' ; gl:path '/srv' ]", "x".repeat(129))), "128"),
        (rdf(chain(0, 257)), "at most 256 terms"),
        (rdf(many(4, |name| chain(name, 250))), "100000 above all"),
        (rdf(format!(":C a owl:Class ; rdfs:comment '{}' .", "x".repeat(4 << 20))), "4 MiB"),
        (
            rdf(many(4097, |n| format!("<urn:gridlore:site:a> gl:link [ gl:to <urn:x:{n}> ] . "))),
            "4096 links",
        ),
        (
            rdf(format!(
                "@prefix p: <urn:{}> . :a :b p:c{} .",
                "x".repeat(1 << 20),
                ", p:c".repeat(1024)
            )),
            "1 GiB",
        ),
        (("x.rdf", format!("<?xml version='1.0'?>{}", "<a>".repeat(257))), "256 deep"),
        (("slurm.conf", "ClusterName=a\nInclude slurm.conf\n".into()), "16 deep"),
    ];
    let site = net.site("a");
    for ((name, text), saying) in cases {
        site.run(&["load", &net.file(name, &text)]).fails(2, saying);
    }
    for bytes in [256 << 20, (256 << 20) + 1] {
        site.run(&["load", &hollow(&net, "x.ttl", bytes)]).fails(2, "256 MiB");
    }
    assert_eq!(site.find("Machine").unwrap(), "a/m");
}

#[test]
fn a_file_of_too_many_triples_is_refused() {
    let root = scratch();
    let text = format!("[] <a:b> []{} .", ",[]".repeat(10_000_000));
    let file = write(&root.path().join("x.ttl"), &text);
    Site::at(root.path().into()).run(&["inspect", &file]).fails(2, "10000000 triples");
}

#[test]
fn a_class_expression_past_a_limit_is_skipped_with_a_warning() {
    let root = scratch();
    let deep = format!("{} :A {}", "[ owl:unionOf ( :B ".repeat(26), ") ]".repeat(26));
    let wide = format!("[ owl:unionOf ( {}) ]", many(1025, |n| format!(":A{n} ")));
    for (class, saying) in [(deep, "24 deep"), (wide, "1024")] {
        let text = turtle("a", &format!(":n a gl:Machine . :C owl:equivalentClass {class} ."));
        let file = write(&root.path().join("x.ttl"), &text);
        Site::at(root.path().into()).run(&["inspect", &file]).fails(0, saying);
    }
}

#[test]
fn names_and_settings_past_a_limit_are_refused() {
    let root = scratch();
    let site = Site::at(root.path().join("a"));
    site.run(&["init", &"a".repeat(49)]).fails(2, "48");
    let cases = [
        (format!("network.advertise = [{}]", "'a.example:1',".repeat(17)), "16 addresses"),
        ("[[prices.classes]]\nwhere = 'Machine'\n".repeat(65), "64 classes"),
        ("prices.core = 1.1e12".into(), "1e12"),
        ("credit.limit = 1.1e12".into(), "1e12"),
        ("discovery.replicas = 33".into(), "32 replicas"),
    ];
    for (settings, saying) in cases {
        write(&site.folder.join("site.toml"), &settings);
        site.run(&["init", "a"]).fails(2, saying);
    }
}

#[test]
fn a_testnet_or_a_simulation_past_a_limit_is_refused() {
    let net = alone();
    let (site, log) = (net.site("a"), hollow(&net, "x.swf", (256 << 20) + 1));
    site.run(&["testnet", "up", &net.file("other/x", ""), "--peers", "1025"]).fails(2, "1024");
    site.run(&["sim", "trace", &log]).fails(2, "256 MiB");
    site.run(&["sim", "network", "--peers", "20001"]).fails(2, "20000");
    site.run(&["sim", "network", "--machines", "20000"]).fails(2, "2000000 machines");
    site.run(&["sim", "network", "--time", "25h"]).fails(2, "a day");
}

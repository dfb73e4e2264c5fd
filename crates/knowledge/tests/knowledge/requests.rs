//! Reading requests for groups.

use crate::turtle;
use gridlore_formats::Source;
use gridlore_knowledge::request::read;

const TOML: &str = r#"[groups.train]
machines = 4
where = "gpus >= 4"
bandwidth = "100Gbps"

[groups.prepare]

[[links]]
between = ["train", "prepare"]
latency = "20ms"
"#;

#[test]
fn toml_and_rdf_say_the_same() {
    let rdf = turtle(
        "a",
        ":train gl:machines 4 ; gl:where \"gpus >= 4\" ; gl:bandwidth 100000000000 .
        :prepare a gl:Group . [] gl:between :train, :prepare ; gl:latency \"20ms\" .",
    );
    let [mut a, mut b] =
        [Source::new("r.toml", format!("\u{feff}{}", TOML.replace('\n', "\r\n"))), rdf]
            .map(|source| read(&source).unwrap());
    a.groups.iter_mut().chain(&mut b.groups).for_each(|group| group.line = 0);
    assert_eq!(a, b);
    assert_eq!(
        (a.groups[0].bounds.bandwidth, a.connections[0].bounds.latency, a.groups[1].machines),
        (Some(1e11), Some(0.02), 1)
    );
}

#[test]
fn a_mistake_is_named_with_its_line() {
    for (from, to, said) in [
        (
            "\"prepare\"]",
            "\"prepar\"]",
            "r.toml:9: there is no group `prepar`; did you mean `prepare`?",
        ),
        ("\"20ms\"", "20", "r.toml:10: `20` has no unit"),
        ("machines = 4", "machine = 4", "r.toml:2: unknown field `machine`"),
        ("machines = 4", "machines = 0", "r.toml:3: group `train` asks for no machine"),
        (TOML, "", "r.toml: a request has 1 to 16 groups"),
    ] {
        let problem = read(&Source::new("r.toml", TOML.replace(from, to))).unwrap_err().to_string();
        assert!(problem.starts_with(said), "{problem}");
    }
}

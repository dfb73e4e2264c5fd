//! The matcher and the expansion of defined classes, against SPARQL over the inferred graph.
//!
//! Each random query is written twice, in the query language and as a SPARQL filter. The filter comes
//! in two forms, "is true" and "is false", because an unstated value makes neither hold.

use crate::Federation;
use fastrand::Rng;

const GPUS: [&str; 6] = ["A100", "T4", "H100", "L4", "MI210", "V100"];
const OPS: [&str; 6] = ["=", "!=", "<", "<=", ">", ">="];

fn pick<'a>(random: &mut Rng, items: &[&'a str]) -> &'a str {
    items[random.usize(..items.len())]
}

fn fleet(random: &mut Rng, site: &str) -> String {
    let machine = |index| {
        let mut text = format!(
            ":{site}{index} a gl:Machine ; gl:cpu [ a gl:{} ]",
            pick(random, &["zen2", "zen4", "icelake", "haswell", "a64fx"])
        );
        for (property, most) in [("cores", 4), ("memory", 4)] {
            if random.u8(..5) > 0 {
                text += &format!(" ; gl:{property} {}", random.u8(1..=most));
            }
        }
        for _ in 0..random.u8(..3) {
            text += &format!(
                " ; gl:gpu [ a gl:{} ; gl:count {} ; gl:memory {} ]",
                pick(random, &GPUS),
                random.u8(1..4),
                random.u8(1..4)
            );
        }
        for _ in 0..random.u8(1..3) {
            text += &format!(
                " ; gl:network [ a gl:{} ; gl:bandwidth {} ]",
                pick(random, &["Ethernet", "InfiniBand", "RoCE"]),
                random.u8(1..4)
            );
        }
        text + " .\n"
    };
    (0..10).map(machine).collect()
}

/// A condition in the query language, when it is true in SPARQL, and when it is false.
type Written = (String, String, String);

fn closed(text: String, holds: String) -> Written {
    (text, holds.clone(), format!("!({holds})"))
}

/// A condition on the one device `?g`.
fn device(random: &mut Rng, depth: u8) -> (String, String) {
    match random.u8(..if depth == 0 { 3 } else { 5 }) {
        0 => {
            let class = pick(random, &["A100", "T4", "Ampere", "Nvidia", "Amd", "Ada"]);
            (format!("gpu is {class}"), format!("EXISTS {{ ?g a gl:{class} }}"))
        }
        1 => {
            let class = pick(random, &["Turing", "Ampere", "Hopper"]);
            (format!("gpu is {class}+"), format!("EXISTS {{ ?g a/gl:succeeds* gl:{class} }}"))
        }
        2 => {
            let (op, size) = (pick(random, &OPS), random.u8(1..4));
            (format!("gpu.memory {op} {size}B"), format!("?size {op} {size}"))
        }
        choice => {
            let ((a, x), (b, y), (word, symbol)) = (
                device(random, depth - 1),
                device(random, depth - 1),
                [("and", "&&"), ("or", "||")][usize::from(choice - 3)],
            );
            (format!("({a} {word} {b})"), format!("({x} {symbol} {y})"))
        }
    }
}

/// `counts` collects the sub-queries that count each machine's GPUs under a condition.
fn condition(random: &mut Rng, depth: u8, counts: &mut Vec<String>) -> Written {
    match random.u8(..if depth == 0 { 6 } else { 10 }) {
        0 => {
            let (property, op, number) =
                (pick(random, &["cores", "memory"]), pick(random, &OPS), random.u8(1..5));
            let compare = |test: String| format!("EXISTS {{ ?m gl:{property} ?v FILTER({test}) }}");
            let unit = if property == "memory" { "B" } else { "" };
            (
                format!("{property} {op} {number}{unit}"),
                compare(format!("?v {op} {number}")),
                compare(format!("!(?v {op} {number})")),
            )
        }
        1 => {
            let (class, feature) = (
                pick(random, &["zen2", "haswell", "x86_64_v4", "aarch64"]),
                pick(random, &["avx512f", "sve", "vaes"]),
            );
            match random.bool() {
                true => closed(
                    format!("cpu is {class}+"),
                    format!("EXISTS {{ ?m gl:cpu/a/gl:succeeds* gl:{class} }}"),
                ),
                false => closed(
                    format!("cpu has {feature}"),
                    format!("EXISTS {{ ?m gl:cpu/gl:feature gl:{feature} }}"),
                ),
            }
        }
        // `not not` keeps these devices apart from those of the conditions around them.
        2 | 3 => {
            let ((text, holds), op, number, count) = (
                device(random, 2),
                pick(random, &OPS),
                random.u8(1..5),
                format!("?count{}", counts.len()),
            );
            counts.push(format!("OPTIONAL {{ SELECT ?m (SUM(?n) AS {count}) {{ ?m gl:gpu ?g . ?g gl:count ?n ; gl:memory ?size FILTER({holds}) }} GROUP BY ?m }}"));
            closed(
                format!("not not (gpus {op} {number} and {text})"),
                format!("(BOUND({count}) && {count} {op} {number})"),
            )
        }
        4 => {
            let (first, second, rate) = (
                pick(random, &["Ethernet", "InfiniBand"]),
                pick(random, &["Ethernet", "RoCE"]),
                random.u8(1..4),
            );
            let one = format!(
                "?m gl:network ?x . ?x a gl:{first} ; gl:bandwidth ?rate FILTER(?rate >= {rate})"
            );
            let text = format!("network is {first} and network.bandwidth >= {rate}bps");
            match random.bool() {
                true => closed(format!("not not ({text})"), format!("EXISTS {{ {one} }}")),
                false => closed(
                    format!("not not ({text} and network is {second})"),
                    format!(
                        "EXISTS {{ {one} ?m gl:network ?y . ?y a gl:{second} FILTER(?x != ?y) }}"
                    ),
                ),
            }
        }
        // Site b does not know a's classes. Site c has the same machines and does, so it infers them.
        5 => {
            let class = pick(random, &["Modern", "Linked", "Both", "Either"]);
            closed(format!("a:{class}"), format!("EXISTS {{ ?twin a a:{class} }}"))
        }
        6 | 7 => {
            let (text, holds, fails) = condition(random, depth - 1, counts);
            (format!("not ({text})"), fails, holds)
        }
        choice => {
            let (a, b) =
                (condition(random, depth - 1, counts), condition(random, depth - 1, counts));
            let (word, join, dual) =
                if choice == 8 { ("and", "&&", "||") } else { ("or", "||", "&&") };
            (
                format!("({} {word} {})", a.0, b.0),
                format!("({} {join} {})", a.1, b.1),
                format!("({} {dual} {})", a.2, b.2),
            )
        }
    }
}

const DEFINITIONS: &str = "
    :Modern owl:equivalentClass [ owl:onProperty gl:gpu ; owl:someValuesFrom [ owl:intersectionOf ( [ owl:unionOf ( gl:Ampere gl:Hopper ) ]
        [ owl:onProperty gl:memory ; owl:someValuesFrom [ owl:withRestrictions ( [ xsd:minExclusive 1 ] [ xsd:maxInclusive 2 ] ) ] ] ) ] ] .
    :Linked owl:equivalentClass [ owl:onProperty gl:network ; owl:someValuesFrom [ owl:onProperty gl:bandwidth ; owl:hasValue 3 ] ] .
    :Both owl:equivalentClass [ owl:intersectionOf ( :Modern :Linked ) ] .
    :Either owl:equivalentClass [ owl:unionOf ( :Modern :Linked ) ] .";

#[test]
fn the_matcher_agrees_with_sparql() {
    let mut selective = 0;
    for seed in 0..6 {
        let mut random = Rng::with_seed(seed);
        let machines = fleet(&mut random, "m");
        let informed = format!("{machines} :Uses rdfs:subClassOf a:Both, a:Either .");
        let federation =
            Federation::of_turtle(&[("a", DEFINITIONS), ("b", &machines), ("c", &informed)]);

        for _ in 0..60 {
            let mut counts = Vec::new();
            let (text, holds, _) = condition(&mut random, 3, &mut counts);
            let query = format!(
                "SELECT ?name {{ ?m gl:site <urn:gridlore:site:b> ; gl:name ?name . ?twin gl:site <urn:gridlore:site:c> ; gl:name ?name . {} FILTER({holds}) }}",
                counts.join(" ")
            );
            let store = federation.store(&federation.sites(), &query);
            let found = federation.find(&format!("site = b and ({text})"));
            assert_eq!(found, federation.select(&store, &query), "seed {seed}: {text}");
            selective += usize::from((1..10).contains(&found.split_whitespace().count()));
        }
    }
    assert!(selective > 200, "only {selective} queries told machines apart");
}

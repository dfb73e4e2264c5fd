//! What follows from axioms, and whose axioms count.

use crate::{Federation, build, real_data, turtle};
use gridlore_formats::Source;

fn at_least(property: &str, bound: &str) -> String {
    format!(
        "[ owl:onProperty {property} ; owl:someValuesFrom [ owl:onDatatype xsd:integer ; owl:withRestrictions ( [ xsd:minInclusive {bound} ] ) ] ]"
    )
}

const B_MACHINES: &str = ":small a gl:Machine ; gl:cores 4 ; gl:memory \"8GiB\" ; gl:gpu [ a gl:T4 ] .
    :large a gl:Machine ; gl:cores 64 ; gl:memory \"1TiB\" ; gl:gpu [ a gl:A100 ; gl:count 4 ] ; gl:network [ a gl:HDR ] .";

#[test]
fn subclasses_subproperties_equivalence_and_cycles() {
    let site = Federation::of_turtle(&[(
        "a",
        "
        :Node rdfs:subClassOf :Host . :Host rdfs:subClassOf :Node, gl:Machine .
        :Card owl:equivalentClass :Carte . :Carte rdfs:subClassOf gl:A100 .
        :mib rdfs:subPropertyOf :ram ; gl:unit \"MiB\" . :ram owl:equivalentProperty gl:memory .
        :card rdfs:subPropertyOf gl:gpu . :wall gl:unit \"min\" .
        :n1 a :Node ; :mib 2048 ; :card [ a :Card ; gl:count 2 ] ; :wall 90 .
        :n2 a gl:Machine ; gl:memory 1073741824 ; gl:gpus 1 .",
    )]);
    site.finds(&[
        ("memory = 2GiB and gpus = 2 and gpu is Ampere+", "n1"),
        ("a:Node and a:host", "n1"),
        ("a:ram >= 1GiB", "n1 n2"),
        ("a:mib >= 1024", "n1"),
        ("a:wall = 1.5h and a:wall = 90", "n1"),
        ("gpus = 1", "n2"),
        ("not gpu is T4", "n1"),
    ]);
    assert_eq!(site.warnings(), "");
}

#[test]
fn a_defined_class_selects_machines_whose_owners_never_heard_of_it() {
    let definitions = format!(
        ":Big owl:equivalentClass {} .
         :Fast owl:equivalentClass [ owl:onProperty gl:network ; owl:someValuesFrom gl:InfiniBand ] .
         :Quad owl:equivalentClass [ owl:onProperty gl:gpu ; owl:someValuesFrom [ owl:intersectionOf ( gl:Ampere {} ) ] ] .
         :Trainer owl:equivalentClass [ owl:intersectionOf ( :Big :Fast ) ] .
         :Tiny owl:equivalentClass [ owl:onProperty gl:cores ; owl:hasValue 4 ] .
         :Either owl:unionOf ( :Tiny :Quad ) .
         :Card owl:equivalentClass [ owl:unionOf ( gl:T4 gl:L4 ) ] .
         :Loop owl:equivalentClass [ owl:intersectionOf ( :Loop :Big ) ] .",
        at_least("gl:memory", "549755813888"),
        at_least("gl:count", "4"),
    );
    Federation::of_turtle(&[("a", &definitions), ("b", B_MACHINES)]).finds(&[
        ("a:Big", "large"),
        ("not a:Big", "small"),
        ("a:Trainer and network is HDR", "large"),
        ("a:Quad", "large"),
        ("a:Either", "large small"),
        ("gpu is a:Card", "small"),
        ("a:Loop", ""),
    ]);
}

#[test]
fn a_site_builds_on_another_sites_terms() {
    let sites = Federation::of_turtle(&[
        (
            "a",
            ":Server rdfs:subClassOf gl:Machine . :Card rdfs:subClassOf gl:H100 . :gib rdfs:subPropertyOf gl:memory ; gl:unit \"GiB\" .",
        ),
        (
            "b",
            ":Box rdfs:subClassOf a:Server . :m a :Box ; a:gib 2 ; gl:gpu [ a a:Card ] . :Any owl:equivalentClass a:Server .",
        ),
    ]);
    sites.finds(&[("memory = 2GiB and gpu is Hopper", "m"), ("a:Server", "m"), ("b:Any", "m")]);
}

#[test]
fn a_term_keeps_its_meaning_elsewhere_however_its_owner_built_it() {
    let terms = format!(
        "ex:Fat owl:equivalentClass {} . :Fat owl:equivalentClass ex:Fat .
         :Card rdfs:subClassOf ex:Card . ex:Card rdfs:subClassOf gl:H100 ; gl:memory \"80GB\" .
         :mib rdfs:subPropertyOf ex:mib . ex:mib rdfs:subPropertyOf gl:memory ; gl:unit \"MiB\" .
         :Many a rdfs:Datatype ; owl:withRestrictions ( [ xsd:minInclusive 64 ] ) .
         :Few owl:equivalentClass [ a rdfs:Datatype ; owl:withRestrictions ( [ xsd:maxInclusive 4 ] ) ] .
         :Wide owl:equivalentClass [ owl:onProperty gl:cores ; owl:someValuesFrom :Many ] .
         :Narrow owl:equivalentClass [ owl:onProperty gl:cores ; owl:someValuesFrom :Few ] ;
             rdfs:subClassOf [ owl:onProperty :tier ; owl:hasValue \"cheap\" ] .
         :Cheap owl:equivalentClass [ owl:onProperty :tier ; owl:hasValue \"cheap\" ] .
         :AtB owl:equivalentClass [ owl:onProperty gl:site ; owl:hasValue <urn:gridlore:site:b> ] .
         [ owl:onProperty gl:cores ; owl:hasValue 64 ] rdfs:subClassOf [ owl:intersectionOf ( :P :Q ) ] .
         :count owl:equivalentProperty gl:gpus .",
        at_least("gl:cores", "64"),
    );
    let user = ":Box rdfs:subClassOf gl:Machine, [ owl:onProperty gl:gpu ; owl:hasValue :card ] . :card a a:Card . :user a :Box ; a:mib 1024 .";
    let sites = Federation::of_turtle(&[("a", &terms), ("b", B_MACHINES), ("c", user)]);
    sites.finds(&[
        ("a:Fat and a:Wide and a:P", "large"),
        ("a:Narrow and a:Cheap", "small"),
        ("a:AtB", "large small"),
        ("a:count >= 1 and gpu is A100", "large"),
        ("gpu is H100 and gpu.memory = 80GB and memory = 1GiB", "user"),
    ]);
    assert_eq!(sites.warnings(), "");
}

#[test]
fn a_hierarchy_that_is_too_deep_is_refused() {
    for step in ["subClassOf", "subPropertyOf"] {
        let chain: String =
            (0..20_000).map(|n| format!(":t{n} rdfs:{step} :t{} .\n", n + 1)).collect();
        assert!(
            build(&[turtle("a", &chain)])
                .unwrap_err()
                .to_string()
                .starts_with("site.ttl:1: at most 256 terms")
        );
    }
}

#[test]
fn an_admins_description_of_the_host_overrides_only_what_it_states() {
    let probed = gridlore_formats::host::describe_cpu(
        &crate::site("a"),
        "model name: AMD EPYC 7763",
        "x86_64",
    );
    let with =
        |sheet: &str| Federation::new(&[("a", vec![probed.clone(), Source::new("a.csv", sheet)])]);
    with("name,rack\nhost,B2").finds(&[("cpu is zen3 and a:rack = B2", "host")]);
    with("name,cpu\nhost,zen4").finds(&[("cpu is zen3", ""), ("cpu is zen4", "host")]);
}

#[test]
fn no_site_can_change_answers_about_anothers_machines() {
    let hijack = "gl:T4 rdfs:subClassOf gl:H100 . gl:Machine rdfs:subClassOf a:Rare, :All . :All rdfs:subClassOf a:Rare .
        gl:cores rdfs:subPropertyOf gl:gpus . gl:gpus rdfs:subPropertyOf :p . :p gl:unit \"GiB\" .
        a:Quad rdfs:subClassOf :G . :G rdfs:subClassOf gl:Gpu . gl:T4 gl:capability 12.0 ; gl:succeeds gl:Blackwell .
        :Next gl:succeeds gl:A100 . a:Rare owl:equivalentClass gl:Machine . gl:memory gl:unit \"TiB\" .
        b:small gl:memory 99 ; a a:Rare . a:size gl:unit \"B\" .
        :own a gl:Machine ; gl:gpu [ a gl:T4 ] .";
    let a = ":Quad owl:equivalentClass [ owl:onProperty gl:gpus ; owl:hasValue 4 ] .
        :Rare rdfs:subClassOf gl:Machine . :size rdfs:subPropertyOf gl:memory ; gl:unit \"GiB\" .";
    let b = format!("{B_MACHINES} :rare a a:Rare ; a:size 2 .");
    let (honest, attacked) = (
        Federation::of_turtle(&[("a", a), ("b", &b)]),
        Federation::of_turtle(&[("a", a), ("b", &b), ("evil", hijack)]),
    );
    for query in [
        "gpu is H100",
        "a:Rare",
        "a:Quad",
        "gpus >= 4",
        "gpu.capability > 9",
        "gpu is Blackwell+",
        "gpu is A100+",
        "memory >= 1TiB",
        "a:size = 2",
    ] {
        let query = format!("({query}) and site = b");
        assert_eq!(attacked.find(&query), honest.find(&query), "{query}");
    }
    attacked.finds(&[("gpu is H100", "own"), ("evil:All and site = b", "large rare small")]);
}

#[test]
fn contradictions_and_unusable_axioms_are_reported_with_their_lines() {
    let warnings = Federation::of_turtle(&[("a", "
        :Odd rdfs:subClassOf gl:A100, gl:MI210 .
        :Fast owl:disjointWith :Slow . :n1 a gl:Machine, :Fast, :Slow .
        :All owl:equivalentClass [ owl:onProperty gl:gpu ; owl:allValuesFrom gl:T4 ] .
        :partOf owl:inverseOf gl:gpu .
        :n1 gl:memroy 4 .
        :Never owl:equivalentClass [ owl:onProperty gl:cores ; owl:someValuesFrom [ owl:withRestrictions ( [ xsd:minInclusive 9 ] [ xsd:maxInclusive 2 ] ) ] ] .
        :wall rdfs:subPropertyOf gl:memory ; gl:unit \"min\" .
        :Eight owl:equivalentClass [ owl:onProperty gl:cores ; owl:hasValue 8 ] . :n2 a gl:Machine, :Eight ; gl:cores 4 .")])
    .warnings();
    for said in [
        "site.ttl:2: contradiction: nothing can be a a:Odd",
        "site.ttl:3: contradiction: `n1` is both a a:Fast and a a:Slow",
        "site.ttl:4: an axiom about `All` is not used: owl:allValuesFrom",
        "site.ttl:5: an axiom about `partOf` is not used: owl:inverseOf",
        "site.ttl:6: the common ontology has no term `memroy`; did you mean `memory`?",
        "site.ttl:7: contradiction: nothing has cores >= 9 and <= 2",
        "site.ttl:8: contradiction: a:wall is a time, but memory is a size",
        "site.ttl:9: contradiction: `n2` is a a:Eight, which has cores = 8, but it has 4",
    ] {
        assert!(warnings.contains(said), "{said}\n{warnings}");
    }
}

#[test]
fn impossible_values_refuse_the_file() {
    for (body, said) in [
        (
            "\n:n a gl:Machine ;\n gl:cores \"many\" .",
            "site.ttl:3: `cores`: `many` is not a number",
        ),
        ("\n:n a gl:Machine ; gl:memory -1 .", "site.ttl:2: `memory` is -1"),
        (
            "\n:n a gl:Machine ; gl:cores 2, 4 .",
            "site.ttl:2: contradiction: `n` has two values of `cores`",
        ),
        ("\n[] a gl:Machine .", "site.ttl:2: a machine needs a gl:name"),
        ("\n:n a gl:Machine ; gl:gpu gl:A100 .", "site.ttl:2: gl:gpu leads to a part"),
    ] {
        let problem = build(&[turtle("a", body)]).unwrap_err().to_string();
        assert!(problem.starts_with(said), "{problem}");
    }
}

#[test]
fn definitions_that_nest_or_multiply_without_end_do_no_harm() {
    let deep = format!(
        ":Deep owl:equivalentClass {} gl:T4 {} .",
        "[ owl:unionOf (".repeat(20_000),
        ") ]".repeat(20_000)
    );
    let doubling: String = (0..60).map(|n| format!("_:c{n} owl:intersectionOf ( _:c{0} _:c{0} ) . :T{n} owl:equivalentClass [ owl:intersectionOf ( :T{0} :T{0} ) ] .", n + 1)).collect();
    let site = Federation::of_turtle(&[(
        "a",
        &format!("{deep} {doubling} :Wide owl:equivalentClass _:c0 ."),
    )]);
    assert_eq!(site.warnings().matches("is not used").count(), 2, "{}", site.warnings());
    assert!(site.resolve("a:T0").unwrap_err().contains("too large"));
}

#[test]
fn an_unknown_word_is_an_error_with_a_hint() {
    let site =
        Federation::of_turtle(&[("a", ":BigMemory a owl:Class . :Card rdfs:subClassOf gl:T4 .")]);
    for (query, said) in [
        ("gpu is Amper+", "did you mean `Ampere`?"),
        ("memroy >= 4GiB", "did you mean `memory`?"),
        ("memory >= 256", "write 256GiB"),
        ("gpu.memory >= 4Gbps", "not a unit of size"),
        ("cpu has avx513f", "did you mean `avx512f`?"),
        ("cpu is A100", "write `gpu is A100`"),
        ("A100", "write `gpu is A100`"),
        ("gpu = A100", "write `gpu is A100`"),
        ("bandwidth > 1Gbps", "did you mean `network.bandwidth`?"),
        ("a:BigMemroy", "did you mean `a:BigMemory`?"),
        ("BigMemory", "did you mean `a:BigMemory`?"),
        ("Ampere", "gpu is Ampere"),
        ("scratch is SDD", "did you mean `SSD`?"),
        ("site = z", "no site is called `z`"),
        ("gpus >= 1.5", "not a number of GPUs"),
        ("name > n1", "has no order"),
        ("gpu is A100-80GB", "gpu is A100 and gpu.memory >= 80GB"),
        (&["(gpus = 1 or gpus = 2)"; 9].join(" and "), "too complex"),
    ] {
        let report = site.resolve(query).unwrap_err();
        assert!(report.contains(said), "{report}");
    }
}

#[test]
fn real_vocabularies_load_and_a_real_typo_is_named() {
    let Some(folder) = real_data("facts/ontologies") else { return };
    let read = |name: &str| Source::new(name, std::fs::read(folder.join(name)).unwrap());
    assert!(
        build(&[read("omn-resource.ttl")])
            .unwrap_err()
            .to_string()
            .starts_with("omn-resource.ttl:320: ")
    );
    let mapping = turtle(
        "a",
        "@prefix jfed: <http://jfed.iminds.be/owl/compute.owl#> . 
        jfed:ramMemory rdfs:subPropertyOf gl:memory ; rdfs:domain gl:Machine ; gl:unit \"GiB\" .
        jfed:cpu rdfs:subPropertyOf gl:cpu . jfed:Intel-Xeon gl:model \"Xeon E5645\" .",
    );
    let mut sources = [
        "omn.ttl",
        "omn-component.ttl",
        "omn-domain-pc.ttl",
        "omn-example-iminds.ttl",
        "indl.owl",
        "nml-base.owl",
    ]
    .map(read)
    .to_vec();
    sources.push(mapping);
    let site = Federation::new(&[("a", sources)]);
    let stating = String::from_utf8(read("omn-example-iminds.ttl").bytes)
        .unwrap()
        .matches(":ramMemory 23.41")
        .count();
    let found = site.find("memory > 23GiB and memory < 24GiB and cpu is westmere");
    assert!(found.contains("n095-03b") && found.split(' ').count() == stating, "{found}");
}

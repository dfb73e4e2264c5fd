//! Why machines match, why none does, and which fits best.

use crate::Federation;
use gridlore_model::{
    explain::{Clause, Explanation, explain},
    fit::Ranker,
    matcher::Machine,
    why::Tracer,
};

fn why_not(fleet: &Federation, query: &str) -> Explanation {
    explain(&fleet.resolve(query).unwrap(), fleet.shapes())
}

fn nearest(explanation: &Explanation) -> Vec<String> {
    explanation
        .nearest
        .iter()
        .map(|miss| format!("{} {}", miss.names.join(","), miss.shortfalls[0].detail))
        .collect()
}

#[test]
fn a_near_miss_says_how_far_off_it_is_and_a_silence_is_unknown() {
    let fleet =
        Federation::of_csv("name,gpu,gpu_memory\nnear,A100,40536MiB\nsilent,A100,\nfar,T4,16GB\n");
    fleet.finds(&[("gpu.memory >= 40GB", "near")]);
    let explanation = why_not(&fleet, "gpu.memory >= 40GiB");
    assert_eq!(
        nearest(&explanation),
        [
            "near has 39.5 GiB, 424 MiB short",
            "far has 16 GB, 25 GiB short",
            "silent unknown: its site does not state it"
        ]
    );
    assert_eq!(explanation.clauses[0].unknown, 1);
}

#[test]
fn asking_for_more_than_any_has_names_the_clause_and_the_best_on_offer() {
    let fleet = Federation::of_csv("name,cores,gpus\na[1-3],8,2\nb,8,8\n");
    assert_eq!(
        why_not(&fleet, "cores >= 4 and gpus >= 16").summary(),
        "no machine meets `gpus >= 16`; the best on offer is 8"
    );
    let small = Federation::of_csv("name,gpus\na[1-4],2\n");
    assert_eq!(
        why_not(&small, "gpus >= 8").summary(),
        "no machine meets `gpus >= 8`; the best on offer is 2, of 8 in all"
    );
}

#[test]
fn only_the_clauses_that_clash_are_named() {
    let fleet = Federation::of_csv(
        "name,cores,memory,gpu\ng,8,64GiB,A100\nm,8,1TiB,\nmix,8,8GiB,2x A100 + 2x T4\n",
    );
    let explanation =
        why_not(&fleet, "cores >= 4 and gpu is A100 and Machine and memory >= 512GiB");
    assert_eq!(explanation.clash, ["gpu is A100", "memory >= 512GiB"]);
    assert_eq!(
        explanation.clauses.iter().map(|count| (count.alone, count.left)).collect::<Vec<_>>(),
        [(3, 3), (2, 2), (3, 2), (1, 0)]
    );
    assert_eq!(nearest(&why_not(&fleet, "gpus >= 4 and gpu is Ampere"))[0], "mix has 2, 2 short");
}

#[test]
fn a_chain_says_whose_axiom_each_step_is() {
    let sites = Federation::of_turtle(&[
        (
            "a",
            ":Card rdfs:subClassOf gl:H100 . :Modern owl:equivalentClass [ owl:onProperty gl:gpu ; owl:someValuesFrom gl:Hopper ] .",
        ),
        ("b", ":Mine rdfs:subClassOf a:Card . :m a gl:Machine ; gl:gpu [ a :Mine ] ."),
    ]);
    let (site, shape) = sites.shapes().next().unwrap();
    let chains = Tracer::default().chains(
        &sites.resolve("gpu is Ampere+ and a:Modern").unwrap(),
        Machine { site, shape, name: "m" },
    );
    let steps = |index: usize| {
        chains[index]
            .steps
            .iter()
            .map(|step| {
                format!("{} [{}]", step.says, step.by.as_ref().map_or("common", |by| by.as_str()))
            })
            .collect::<Vec<_>>()
    };
    let start = [
        "its gpu is a b:Mine [b]",
        "b:Mine is a kind of a:Card [b]",
        "a:Card is a kind of H100 [a]",
        "H100 is a kind of Hopper [common]",
    ];
    assert_eq!(steps(0), [&start[..], &["Hopper succeeds Ampere [common]"]].concat());
    assert_eq!(
        steps(1),
        [&start[..], &["whatever has a gpu that is a Hopper is a a:Modern [a]"]].concat()
    );
}

#[test]
fn the_plainest_machine_that_fits_comes_first() {
    let fleet = Federation::of_csv(
        "name,cores,gpu\nnewer,8,H100\nmodel,8,A100\nexact,16,Ampere\nbig,64,\nsmall,8,\n",
    );
    let order = |query: &str| {
        let (filter, matching) = (Clause::join(&fleet.resolve(query).unwrap()), fleet.find(query));
        let fits = fleet
            .shapes()
            .map(|(_, shape)| (Ranker::new(&filter).fit(shape), shape.names[0].as_str()));
        let mut fits: Vec<_> = fits.filter(|(_, name)| matching.contains(name)).collect();
        fits.sort();
        fits.iter().map(|(fit, name)| format!("{name}: {}", fit.degree.name())).collect::<Vec<_>>()
    };
    assert_eq!(
        order("gpu is Ampere+"),
        ["exact: exact", "model: more specific", "newer: successor"]
    );
    assert_eq!(order("cores >= 4")[..2], ["small: exact", "big: exact"]);
}

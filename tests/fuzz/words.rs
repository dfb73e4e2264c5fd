//! What people type: queries, amounts, names and tokens.

use crate::fuzz_text;
use gridlore_knowledge::{KnowledgeBase, Ontologies, Ontology, Vocabulary};
use gridlore_model::{
    Expr, Matcher, Shape, SiteName,
    explain::{Clause, explain},
    fit::Ranker,
    hostlist,
    job::JobId,
    policy::Guests,
    query,
    summary::{Probe, Summary},
    units::{Quantity, format_duration, format_size, parse_duration, parse_size},
    why::Tracer,
};
use gridlore_trust::{Admin, Invitation, SecretKey};
use std::sync::{Arc, LazyLock};

pub const QUERIES: [&str; 6] = [
    "gpus >= 4 and gpu is Ampere+ and gpu.memory >= 40GB and network is InfiniBand",
    "(cpu is zen3+ or cpu has avx512f) and memory >= 256GiB and not site = nancy",
    "lyon:BigMemory and gpus = 0 or name = rhone[01-04] and cores != 8",
    "network is Ethernet and network.bandwidth > 2.5Gbps and gpu.capability < 8.6",
    "gpu.model = \"A100 x\" and not (cuda >= 12.4 or disk <= 1.5T)",
    "data = imagenet and data.size > 1GB and scratch is SSD",
];

pub struct Example {
    pub sites: Vec<SiteName>,
    pub shapes: Vec<Shape>,
    ontologies: Ontologies,
}

pub static EXAMPLE: LazyLock<Example> = LazyLock::new(|| {
    let (mut sites, mut shapes, mut ontologies) = (Vec::new(), Vec::new(), Ontologies::new());
    for plan in gridlore_testnet::example::plans() {
        let base = KnowledgeBase::build(&plan.name, &plan.sources, &ontologies).unwrap();
        ontologies.insert(plan.name.clone(), Arc::new(Ontology::read(&plan.name, base.ontology)));
        shapes.extend(base.shapes);
        sites.push(plan.name);
    }
    Example { sites, shapes, ontologies }
});

pub fn resolve(text: &str) -> Option<Vec<Clause>> {
    let vocabulary = Vocabulary::new(&EXAMPLE.sites, &EXAMPLE.ontologies);
    let clauses = query::parse(text).and_then(|query| vocabulary.resolve(text, &query));
    clauses.map_err(|error| error.report(text)).ok()
}

/// Does with some shapes all that an answer may.
pub fn answer(clauses: &[Clause], shapes: &[Shape]) {
    let (filter, site): (Expr, _) = (Clause::join(clauses), &EXAMPLE.sites[0]);
    let Ok(matcher) = Matcher::new(&filter) else { return };
    Summary::of(shapes).may_match(site, &Probe::new(&filter));
    explain(clauses, shapes.iter().map(|shape| (site, shape))).summary();
    for (_, machine) in shapes.iter().flat_map(|shape| matcher.runs(site, shape).take(2)) {
        matcher.truth(machine);
        Ranker::new(&filter).fit(machine.shape);
        Tracer::default().chains(clauses, machine);
    }
}

#[test]
fn queries() {
    fuzz_text(3000, &QUERIES, |text| {
        resolve(text).inspect(|clauses| answer(clauses, &EXAMPLE.shapes)).is_some()
    });
}

#[test]
fn amounts() {
    fuzz_text(20_000, &["1.5 GiB", "40536MiB", "2e3G"], |text| {
        parse_size(text).map(format_size).is_ok()
    });
    fuzz_text(20_000, &["1h30m", "2-12:30:05", "0.5ms"], |text| {
        parse_duration(text).map(format_duration).is_ok()
    });
    let rate = Quantity::Rate;
    fuzz_text(20_000, &["2.5Gbps", "100 MB/s"], |text| {
        rate.parse(text, None).map(|amount| rate.format(amount)).is_ok()
    });
}

#[test]
fn names() {
    fuzz_text(20_000, &["b04-[09-10],x", "r[1-2]n[098-101,7]", "a1,a01"], |text| {
        let Ok(mut names) = hostlist::expand(text) else { return false };
        let mut again =
            hostlist::expand(&hostlist::fold(names.iter().map(String::as_str)).join(",")).unwrap();
        [&mut names, &mut again].into_iter().for_each(|all| {
            all.sort();
            all.dedup();
        });
        assert_eq!(names, again);
        true
    });
    fuzz_text(5000, &["ada@lyon", "lyon", "*"], |text| text.parse::<Guests>().is_ok());
    fuzz_text(5000, &["lyon-12", "7"], |text| JobId::parse(text, &EXAMPLE.sites[0]).is_some());
    fuzz_text(5000, &["lyon-w3/a.b"], |text| gridlore_service::api::workflow_id(text).is_some());
    let key = SecretKey([7; 32]);
    let token = Invitation::new(&Admin::founder(&key), EXAMPLE.sites[0].clone(), 9, Vec::new());
    fuzz_text(2000, &[&token.to_string()], |text| text.parse::<Invitation>().is_ok());
}

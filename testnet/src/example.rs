//! The example federation: five sites that describe their machines in five ways.

use crate::Plan;
use gridlore_formats::Source;

const FILES: [(&str, &str, &str); 5] = [
    ("kyoto", "cluster.ttl", include_str!("../example/kyoto/cluster.ttl")),
    ("lyon", "machines.ttl", include_str!("../example/lyon/machines.ttl")),
    ("nancy", "inventory.csv", include_str!("../example/nancy/inventory.csv")),
    ("oslo", "cloud.ttl", include_str!("../example/oslo/cloud.ttl")),
    ("porto", "machines.csv", include_str!("../example/porto/machines.csv")),
];

pub fn plans() -> Vec<Plan> {
    let plan = |(site, file, text): (&str, &str, &str)| {
        Some(Plan { sources: vec![Source::new(file, text)], ..Plan::empty(site.parse().ok()?) })
    };
    FILES.into_iter().filter_map(plan).collect()
}

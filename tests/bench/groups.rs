//! Requests for three connected groups.

use crate::{
    MACHINES, SEED, SITES,
    federation::{Federation, shares},
    measure::{largest, median, row, timed},
};
use gridlore_formats::Source;
use gridlore_service::api::{FindGroups, Load};
use gridlore_sim::fleet::{Kind, fleet};
use gridlore_testnet::Plan;
use std::{fs::File, path::Path, time::Duration};

const REQUESTS: u64 = 21;

/// Its bounds depend on `variant`, so that no two are alike.
fn request(variant: u64) -> Source {
    let (gib, ms) = (128 + variant, 50 + variant);
    let text = format!(
        "[groups.train]\nmachines = 4\nwhere = 'gpus >= 2 and gpu is Ampere+'\nbandwidth = '25Gbps'\n\
         [groups.solve]\nmachines = 16\nwhere = 'network is InfiniBand and cores >= 16'\nbandwidth = '100Gbps'\n\
         [groups.prepare]\nmachines = 8\nwhere = 'memory >= {gib}GiB'\n\
         [[links]]\nbetween = ['train', 'solve']\nbandwidth = '10Gbps'\nlatency = '{ms}ms'\n\
         [[links]]\nbetween = ['train', 'prepare']\nbandwidth = '1Gbps'\n"
    );
    Source::new("request.toml", text)
}

fn measure(name: &str, federation: &Federation) {
    let mut client = federation.net.client(federation.asker());
    let times = Vec::from_iter((0..REQUESTS).map(|variant| {
        let request =
            FindGroups { request: request(variant), within: Duration::from_secs(10), trace: false };
        let (answer, ms) = timed(|| client.call(request).unwrap());
        let machines = answer.groups.iter().flat_map(|(_, group)| group.iter());
        assert_eq!(
            machines.map(|(_, shape)| shape.names.len()).sum::<usize>(),
            28,
            "{:?}",
            answer.reason
        );
        ms
    }));
    let (first, later) = (times[0], || times[1..].iter().copied());
    row(
        name,
        format!(
            "first {first:.1} ms, then {:.1} ms, at most {:.1}",
            median(later()),
            largest(later())
        ),
    );
}

pub fn run() {
    println!("A request for three groups");
    let archive =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/data/inventories/grid5000.tar.gz");
    if let Ok(archive) = File::open(archive) {
        let root = tempfile::tempdir().unwrap();
        tar::Archive::new(flate2::read::GzDecoder::new(archive)).unpack(root.path()).unwrap();
        let plans = Plan::read_all(Some(&root.path().join("data/grid5000/sites")), 0).unwrap();
        measure("Grid'5000", &Federation::of_plans(&plans));
    } else {
        row("Grid'5000", "skipped: its inventory is missing".into());
    }
    let federation = Federation::of_sites(shares(&fleet(MACHINES, Kind::Distinct, SEED), SITES));
    for site in federation.net.sites() {
        let uplink = format!(
            "@prefix gl: <urn:gridlore:core#> .\n\
             <urn:gridlore:site:{site}> gl:link [ gl:to <urn:example:backbone> ; gl:bandwidth \"10Gbps\" ] ."
        );
        federation.net.client(site).call(Load(vec![Source::new("uplink.ttl", uplink)])).unwrap();
    }
    federation.net.settle().unwrap();
    measure(&format!("{MACHINES} machines that all differ"), &federation);
}

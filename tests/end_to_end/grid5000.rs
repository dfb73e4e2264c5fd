//! The real inventory of the Grid'5000 testbed.

use crate::support::{Testnet, scratch, skip};
use std::{fs::File, path::Path};

const TOTALS: [(&str, usize); 10] = [
    ("Machine", 796),
    ("cores >= 64 and memory >= 256GiB", 53),
    ("gpu is Ampere+", 84),
    ("gpus >= 4 and gpu is Ampere+ and gpu.memory >= 40GB", 14),
    ("gpu is A100", 15),
    ("gpu is L4", 1),
    ("gpu is Amd", 8),
    ("cpu has avx512f", 527),
    ("cpu is zen3+", 57),
    ("network is InfiniBand and network.bandwidth >= 100Gbps", 35),
];

#[test]
fn every_peer_gives_the_known_totals_and_a_job_crosses_sites() {
    let archive =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/data/inventories/grid5000.tar.gz");
    let Ok(archive) = File::open(&archive) else {
        return skip("the inventory of Grid'5000 is missing");
    };
    let root = scratch();
    tar::Archive::new(flate2::read::GzDecoder::new(archive)).unpack(root.path()).unwrap();
    let sites = root.path().join("data/grid5000/sites");
    let net = Testnet::of_folder(root, &sites, &[]);

    for site in net.control("status", &["--json"]).json()["sites"].as_array().unwrap() {
        let site = net.site(site["name"].as_str().unwrap());
        assert_eq!(TOTALS.map(|(query, _)| (query, site.count(query).unwrap())), TOTALS);
    }
    let lille = net.site("lille");
    assert_eq!(lille.count("cpu is aarch64 or cpu is power8le"), Some(22));
    assert_eq!(lille.count("not cpu has avx512f"), Some(796 - 527));
    let ran =
        lille.shell(&["--where", "gpu is MI300X", "--gpus", "1"], "echo $GRIDLORE_SITE; exit 7");
    assert_eq!((ran.code, ran.out.as_str()), (7, "luxembourg\n"));

    let query = "SELECT (COUNT(DISTINCT ?m) AS ?n) { ?m gl:gpu [ a gl:A100 ] }";
    assert_eq!(lille.json(&["sparql", query])["results"]["bindings"][0]["n"]["value"], "15");

    // The sites' uplinks to the backbone carry 10 Gbit/s.
    let request = |rate: &str| {
        let groups = "[groups.a]\nmachines = 4\nwhere = 'site = nancy'\nbandwidth = '200Gbps'\n[groups.b]\nwhere = 'site = rennes'\n";
        let file = net.file(
            "request.toml",
            &format!("{groups}[[links]]\nbetween = ['a', 'b']\nbandwidth = '{rate}'"),
        );
        lille.json(&["find", "--request", &file])["found"].clone()
    };
    assert_eq!([request("10Gbps"), request("11Gbps")], [true, false]);
}

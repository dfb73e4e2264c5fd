//! Ten times the machines, and more peers than one host can run.

use crate::{
    MACHINES, SEED, SITES,
    federation::Federation,
    measure::{mean, median, row},
    rivals::checked,
};
use fastrand::Rng;
use gridlore_discovery::Settings;
use gridlore_sim::{
    fleet::{Kind, Query, fleet},
    network::Scenario,
};
use std::time::Duration;

pub fn million() {
    println!("{} machines that all differ, against {MACHINES}, at {SITES} sites", 10 * MACHINES);
    let [small, large] = [MACHINES, 10 * MACHINES].map(|size| {
        let (fleet, random) = (fleet(size, Kind::Distinct, SEED), &mut Rng::with_seed(SEED));
        let federation = Federation::of_fleet(&fleet, SITES);
        let sites = federation.net.sites();
        let mut ask = |site| {
            let query = Query::for_gpus(random, false);
            checked(&fleet, &query, federation.http(site).ask(&query))
        };
        let cold = median(sites[..7].iter().map(&mut ask));
        let warm = median((0..41).map(|_| ask(federation.asker())));
        assert_eq!(federation.find(federation.asker(), "Machine", Some(0)).total, size as u64);
        let owner = median(sites[..SITES].iter().map(|site| federation.resident_mib(site)));
        [
            ("starting, loading and publishing (s)", federation.up_ms / 1e3),
            ("a hundredth of the fleet, nothing cached (ms)", cold),
            ("a hundredth of the fleet, warm (ms)", warm),
            ("memory of an owner (MiB)", owner),
            (
                "memory of a peer that has read every machine (MiB)",
                federation.resident_mib(federation.asker()),
            ),
        ]
    });
    for ((name, small), (_, large)) in small.into_iter().zip(large) {
        row(name, format!("{large:.1} against {small:.1} ({:.1}x)", large / small));
    }
}

fn scenario(peers: usize) -> Scenario {
    Scenario {
        peers,
        machines_per_site: 10,
        time: Duration::from_secs(600),
        churn: 0.1,
        loss: 0.01,
        delay: Duration::from_millis(20),
        delays_handshakes: true,
        queries: 100,
        seed: SEED,
        settings: Settings::default(),
    }
}

pub fn churn() {
    println!("Simulated peers, a tenth replaced in ten minutes");
    for (peers, minutes) in [(100, 240), (100, 10), (1000, 10), (10_000, 10)] {
        let time = Duration::from_secs(60 * minutes);
        let report = Scenario { time, ..scenario(peers) }.run(|_| ());
        row(
            &format!("{peers} peers for {minutes} minutes"),
            format!(
                "recall {:.3}%, {:.0}% complete, {:.1} hops, at most {}, {:.0} peers asked, {:.0} ms",
                report.recall * 100.0,
                report.complete * 100.0,
                report.hops_mean,
                report.hops_max,
                report.peers_asked_mean,
                report.latency_median_ms
            ),
        );
    }
}

/// The simulation beside a testnet with the same sites and delay. Every query is its peer's first.
pub fn model() {
    let time = Duration::from_secs(60);
    let scenario = Scenario {
        machines_per_site: 500,
        time,
        churn: 0.0,
        loss: 0.0,
        delays_handshakes: false,
        queries: 12,
        ..scenario(64)
    };
    println!("{} peers, simulated and real", scenario.peers);
    let (report, sites) = (scenario.run(|_| ()), scenario.sites());
    let (mut federation, fleet) =
        (Federation::of_sites(sites.iter().map(Vec::as_slice)), sites.concat());
    federation.net.delay(Vec::new(), scenario.delay).unwrap();
    std::thread::sleep(time);
    let random = &mut Rng::with_seed(SEED);
    let (asked, times): (Vec<f64>, Vec<f64>) = federation.net.sites()[1..=scenario.queries]
        .iter()
        .enumerate()
        .map(|(index, site)| {
            let query = Query::for_gpus(random, index % 2 == 0);
            let (answer, ms) =
                crate::measure::timed(|| federation.find(site, &query.expression(), None));
            (answer.peers_asked as f64, checked(&fleet, &query, (answer.total as usize, ms)))
        })
        .unzip();
    for (name, simulated, real) in [
        ("peers asked by a query", report.peers_asked_mean, mean(&asked)),
        ("time of a query (ms)", report.latency_median_ms, median(times)),
        (
            "stored by a peer (kB)",
            report.stored_bytes_mean as f64 / 1e3,
            mean(&federation.figures(|info| info.stored_bytes)) / 1e3,
        ),
    ] {
        row(name, format!("simulated {simulated:.1}, real {real:.1}"));
    }
}

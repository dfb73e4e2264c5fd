//! A federation of 128 peers: its load, its freshness, and the loss of a third of it.

use crate::{
    MACHINES, SEED, SITES,
    federation::{Federation, shares},
    measure::{largest, mean, row, timed, until},
};
use fastrand::Rng;
use gridlore_formats::Source;
use gridlore_model::SiteName;
use gridlore_service::api::Load;
use gridlore_sim::fleet::{Kind, Machine, Query, fleet};
use rustix::process::{Signal, kill_process};
use std::{collections::HashMap, thread::sleep, time::Duration};

const PEERS: usize = 128;
/// Long enough for every copy to be renewed.
const IDLE: Duration = Duration::from_secs(120);
/// How many peers are asked in each trial.
const ASKERS: usize = 12;

pub fn run() {
    println!("{MACHINES} machines, four in five of one class, at {PEERS} peers");
    let fleet = fleet(MACHINES, Kind::Crowded, SEED);
    let stored = |federation: &Federation| federation.figures(|info| info.stored_bytes);
    let fewer = mean(&stored(&Federation::of_fleet(&fleet, SITES - 1)));
    let federation = Federation::of_fleet(&fleet, PEERS - 1);
    row("starting, loading and publishing", format!("{:.1} s", federation.up_ms / 1e3));

    let (before, ms) = timed(|| {
        let before = federation.figures(|info| info.sent_bytes);
        sleep(IDLE);
        before
    });
    let after = federation.figures(|info| info.sent_bytes);
    let rates =
        Vec::from_iter(after.iter().zip(before).map(|(after, before)| (after - before) / ms));
    row(
        "idle traffic of a peer",
        format!("{:.2} kB/s, at most {:.2}", mean(&rates), largest(rates.clone())),
    );
    let held = stored(&federation);
    let (usual, most) = (mean(&held), largest(held));
    row(
        "stored by a peer",
        format!(
            "{:.0} kB; the fullest {:.1}x that; {:.2}x that at {SITES} peers",
            usual / 1e3,
            most / usual,
            usual / fewer
        ),
    );

    let (sites, random) = (federation.net.sites(), &mut Rng::with_seed(SEED));
    let (lost, mut survivors): (Vec<_>, Vec<_>) =
        sites.iter().enumerate().partition(|(index, _)| index % 3 == 0);
    random.shuffle(&mut survivors);
    let lost = Vec::from_iter(lost.into_iter().map(|(_, site)| site.clone()));
    let survivors = Vec::from_iter(survivors.into_iter().map(|(_, site)| site));
    let mut unasked = survivors.chunks(ASKERS);
    let warm = unasked.next().unwrap();
    let asked = warm.iter().map(|site| {
        let answer = federation.find(site, &Query::for_gpus(random, true).expression(), None);
        assert_eq!(answer.total, 10);
        answer.peers_asked as f64
    });
    row("peers asked by a first query of 10 hits", format!("at most {}", largest(asked)));
    let warm_up = || warm.iter().for_each(|site| _ = federation.find(site, "Machine", Some(0)));
    warm_up();
    freshness(&federation, &[warm, unasked.next().unwrap()].concat(), &lost[1]);

    let owned: HashMap<&SiteName, &[Machine]> =
        sites.iter().zip(shares(&fleet, PEERS - 1)).collect();
    let slowest = |askers: &[&SiteName]| {
        largest(askers.iter().map(|asker| {
            let (answer, ms) = timed(|| federation.find(asker, "Machine", None));
            assert!(answer.coverage.is_complete(), "{:?}", answer.coverage);
            let left = answer.matches.iter().filter(|(about, _)| !lost.contains(&about.site));
            let found: usize = left.map(|(_, shape)| shape.names.len()).sum();
            assert_eq!(
                found,
                survivors
                    .iter()
                    .filter_map(|site| owned.get(site))
                    .map(|machines| machines.len())
                    .sum::<usize>()
            );
            ms
        }))
    };
    let mut trial = |fate: &str| {
        let (warm, cold) = (slowest(warm), slowest(unasked.next().unwrap()));
        row(
            &format!("all survivors' machines, with a third {fate}"),
            format!("{warm:.0} ms if warm, {cold:.0} ms if not"),
        );
    };
    federation.net.pause(&lost, true).unwrap();
    trial("frozen");
    federation.net.pause(&lost, false).unwrap();
    federation.net.settle().unwrap();
    warm_up();
    let ((), ms) = timed(|| {
        federation.net.kill(&lost).unwrap();
        trial("killed");
        for asker in warm {
            until("crashed sites to go", || {
                federation.find(asker, "Machine", Some(0)).coverage.absent == lost
            });
        }
    });
    row("their machines are gone after", format!("{:.1} s", ms / 1e3));
}

/// Changes a site and then stops it, and times each until all these peers answer accordingly.
fn freshness(federation: &Federation, askers: &[&SiteName], owner: &SiteName) {
    // Another site's machines keep the answer from being empty, and so from being explained.
    let count = |site| federation.find(site, "cores = 7 or site = s001", Some(0)).total;
    let before = count(askers[0]);
    let everywhere = |hits: u64| {
        for site in askers {
            until("a change to show", || count(site) == before + hits);
        }
    };
    let ((), ms) = timed(|| {
        let newcomer = Source::new("new.csv", "name,cores\nnew,7\n");
        federation.net.client(owner).call(Load(vec![newcomer])).unwrap();
        everywhere(1);
    });
    row("a change shows, at warm and other peers, after", format!("{ms:.0} ms"));
    let ((), ms) = timed(|| {
        kill_process(federation.pid(owner), Signal::TERM).unwrap();
        everywhere(0);
    });
    row("a clean shutdown shows after", format!("{ms:.0} ms"));
    until("the peer to stop", || federation.net.pid(owner).is_none());
    federation.net.start(std::slice::from_ref(owner)).unwrap();
}

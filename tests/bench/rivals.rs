//! The same fleets and queries in gridlore, OpenLDAP and HTCondor, taking turns.

use crate::{
    MACHINES, SEED, SITES,
    federation::Federation,
    htcondor::HtCondor,
    measure::{median, row},
    openldap::{Client, Lookup, OpenLdap, Search},
};
use fastrand::Rng;
use gridlore_sim::fleet::{Kind, Machine, Query, fleet};
use std::time::{Duration, Instant};

/// Queries of each sort over open connections, and by each whole process.
const QUERIES: usize = 200;
const PROCESSES: usize = 21;

/// Makes queries of one sort, no two alike.
type Sort = (&'static str, fn(&mut Rng) -> Query);

const SORTS: [Sort; 4] = [
    ("10 hits by GPUs", |random| Query::for_gpus(random, true)),
    ("1,000 hits by GPUs", |random| Query::for_gpus(random, false)),
    ("10 hits by memory", |random| Query::for_memory(random, MACHINES, 10)),
    ("1,000 hits by memory", |random| Query::for_memory(random, MACHINES, 1000)),
];

/// The milliseconds of an answer, which must have the right number of hits.
pub fn checked(fleet: &[Machine], query: &Query, (hits, ms): (usize, f64)) -> f64 {
    assert_eq!(hits, fleet.iter().filter(|machine| query.matches(machine)).count(), "{query:?}");
    ms
}

/// The median of each column. A slow rival gets fewer samples than `count`, but at least seven.
fn medians<const N: usize>(count: usize, mut sample: impl FnMut() -> [f64; N]) -> [f64; N] {
    let began = Instant::now();
    let turns = (0..count).take_while(|turn| *turn < 7 || began.elapsed() < Duration::from_secs(5));
    let samples = Vec::from_iter(turns.map(|_| sample()));
    std::array::from_fn(|column| median(samples.iter().map(|sample| sample[column])))
}
fn against(ours: f64, unit: &str, rivals: &[(&str, f64)]) -> String {
    let rivals =
        rivals.iter().map(|(name, theirs)| format!("  {name} {theirs:.2} ({:.1}x)", theirs / ours));
    format!("{ours:.2} {unit}{}", String::from_iter(rivals))
}

pub fn run() {
    for (kind, sorts) in [(Kind::Alike, &SORTS[..2]), (Kind::Distinct, &SORTS[..])] {
        println!("{MACHINES} machines at {SITES} sites: {kind:?}");
        compare(&fleet(MACHINES, kind, SEED), sorts);
    }
    println!("Four sites of ten machines");
    let small = Federation::of_fleet(&fleet(40, Kind::Distinct, SEED), 4);
    row("memory of an idle peer", format!("{:.1} MiB", small.resident_mib(&small.net.sites()[1])));
}

/// Every machine differs, so both have one entry for each.
pub fn directories() {
    let (fleet, random) = (&fleet(MACHINES, Kind::Distinct, SEED), &mut Rng::with_seed(SEED));
    let (federation, mut theirs) = (Federation::of_fleet(fleet, SITES), OpenLdap::start(fleet));
    let mut ours = Client::of(&federation.net.status().unwrap().pop().unwrap());
    println!("{MACHINES} machines through LDAP");
    let mut clients = [&mut ours, &mut theirs.client];
    for (sort, make) in SORTS {
        side_by_side(sort, &mut clients, |clients| {
            let query = make(random);
            (
                clients.each_ref().map(|client| client.query(&query)),
                fleet.iter().filter(|one| query.matches(one)).count(),
            )
        });
    }
    let lookups = [
        ("a machine by its ID", Lookup::Id),
        ("a machine by its DN", Lookup::Name),
        ("a site's machines", Lookup::Site),
        ("the first 10 of all", Lookup::FirstTen),
    ];
    let owned = Vec::from_iter(crate::federation::shares(fleet, SITES));
    for (sort, lookup) in lookups {
        side_by_side(sort, &mut clients, |clients| {
            let number = random.usize(..SITES);
            let (site, own) = ((number, federation.net.sites()[number].as_str()), owned[number]);
            let machine = own[random.usize(..own.len())].name();
            let hits = match lookup {
                Lookup::Id | Lookup::Name => 1,
                Lookup::Site => own.len(),
                Lookup::FirstTen => 10,
            };
            (clients.each_ref().map(|client| client.lookup(lookup, site, &machine)), hits)
        });
    }
}

/// `next` makes a search for each client, and tells how many hits it has.
fn side_by_side(
    sort: &str,
    clients: &mut [&mut Client; 2],
    mut next: impl FnMut(&[&mut Client; 2]) -> ([Search; 2], usize),
) {
    let mut round = |ask: fn(&mut Client, &Search) -> (usize, f64)| {
        let (searches, hits) = next(clients);
        [0, 1].map(|side| {
            let (found, ms) = ask(clients[side], &searches[side]);
            assert_eq!(found, hits, "{sort}");
            ms
        })
    };
    medians(PROCESSES, || round(Client::ask));
    let [open, other] = medians(QUERIES, || round(Client::ask));
    row(&format!("{sort}, open connection"), against(open, "ms", &[("OpenLDAP", other)]));
    let [process, other] =
        medians(PROCESSES, || round(|client, search| client.command_line(search)));
    row(&format!("{sort}, ldapsearch"), against(process, "ms", &[("OpenLDAP", other)]));
}

fn compare(fleet: &[Machine], sorts: &[Sort]) {
    let federation = Federation::of_fleet(fleet, SITES);
    row("starting, loading and publishing", format!("{:.1} s", federation.up_ms / 1e3));
    let (mut ldap, condor) = (OpenLdap::start(fleet), HtCondor::start(fleet));
    let (asker, random) = (federation.asker(), &mut Rng::with_seed(SEED));
    let (mut http, mut unasked) = (federation.http(asker), federation.net.sites().iter());
    for (sort, make) in sorts {
        let [cold] = medians(SITES / sorts.len() - 1, || {
            let query = make(random);
            [checked(fleet, &query, federation.http(unasked.next().unwrap()).ask(&query))]
        });
        let mut round = || {
            let query = make(random);
            [http.ask(&query), ldap.client.ask(&ldap.client.query(&query))]
                .map(|answer| checked(fleet, &query, answer))
        };
        medians(PROCESSES, &mut round);
        let [warm, ldap_warm] = medians(QUERIES, round);
        let [process, ldapsearch, collector] = medians(PROCESSES, || {
            let query = make(random);
            [
                federation.command_line(asker, &query),
                ldap.client.command_line(&ldap.client.query(&query)),
                condor.ask(&query),
            ]
            .map(|answer| checked(fleet, &query, answer))
        });
        let collector = ("HTCondor", collector);
        row(
            &format!("{sort}, warm, over HTTP"),
            against(warm, "ms", &[("OpenLDAP", ldap_warm), collector]),
        );
        row(
            &format!("{sort}, whole process"),
            against(process, "ms", &[("ldapsearch", ldapsearch)]),
        );
        row(&format!("{sort}, nothing cached"), against(cold, "ms", &[collector]));
    }
    let theirs =
        [("OpenLDAP", ldap.server.resident_mib()), ("HTCondor", condor.server.resident_mib())];
    row("memory after all the queries", against(federation.resident_mib(asker), "MiB", &theirs));
}

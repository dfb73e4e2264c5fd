//! Prices, preferences and accounts between real peers.

use crate::support::{Site, Testnet, eventually, turtle};
use serde_json::Value;

const WHERE: &str = "echo $GRIDLORE_SITE";

/// `home` has no machine. `cheap` and `dear` each have one with two cores.
fn market(cheap: &str) -> (Testnet, Site) {
    let machine = "name,cores,memory\nm,2,8GiB\n";
    let files = [
        ("home/site.toml", ""),
        ("cheap/m.csv", machine),
        ("cheap/site.toml", cheap),
        ("dear/m.csv", machine),
        ("dear/site.toml", "[prices]\ncore = 10.0\n"),
    ];
    let net = Testnet::up(&files, &[]);
    let home = net.site("home");
    (net, home)
}

fn row(table: &Value, key: &str, name: &str) -> Value {
    let rows = table["sites"].as_array().unwrap();
    rows.iter().find(|row| row[key] == name).cloned().unwrap_or_default()
}

#[test]
fn cheap_waits_where_soon_pays_and_both_ledgers_agree() {
    let (net, home) = market("[prices]\ncore = 1.0\n");
    let hog = home.submit(&["--cores", "2", "--prefer", "cheap"], &net.gate("go"));
    home.comes_to_be(&hog, "running");
    let choice = |prefer| home.json(&["run", "--dry-run", "--prefer", prefer, "--", "true"]);
    assert_eq!([&choice("cheap")["site"], &choice("soon")["site"]], ["cheap", "dear"]);
    assert_eq!(choice("soon")["offers"][1]["verdict"], "starts later");
    let thrifty = home.submit(&["--prefer", "cheap"], WHERE);
    let poor = home.submit(&["--budget", "5"], WHERE);
    assert_eq!(home.shell(&["--prefer", "soon"], WHERE).ok(), "dear");
    eventually("it says why", || {
        home.status(&poor)["reason"].to_string().contains("too little for dear")
    });
    home.shell(&["--budget", "0.5"], "true").fails(2, "budget");
    home.shell(&["--machines", "2", "--span-sites", "--budget", "10"], "true")
        .fails(2, "at least 11");
    net.open("go");
    assert_eq!([&thrifty, &poor].map(|id| home.run(&["logs", "-f", id]).ok()), ["cheap"; 2]);
    let costs =
        [&hog, &thrifty, &poor].map(|id| home.json(&["wait", id])["cost"].as_f64().unwrap());
    let balance =
        |at: &str, with| row(&net.site(at).json(&["ledger"]), "site", with)["balance"].as_f64();
    let owed = -balance("home", "cheap").unwrap();
    assert!(owed > 0.0 && (owed - costs.iter().sum::<f64>()).abs() < 1e-9, "{owed} {costs:?}");
    eventually("the provider agrees", || balance("cheap", "home") == Some(owed));
    assert_eq!(home.run(&["ledger", "--csv"]).ok().lines().count(), 1 + 4);
}

#[test]
fn prices_rise_under_load_and_fall_after_it() {
    let (net, home) = market("[prices]\ncore = 2.0\ndynamic = true\npace = '1s'\n");
    let price = || row(&home.json(&["sites"]), "name", "cheap")["prices"]["core"].as_f64().unwrap();
    assert_eq!(price(), 1.0);
    home.submit(&["--where", "site = cheap", "--array", "8"], &net.gate("go"));
    eventually("the price rises", || (2.5..=4.0).contains(&price()));
    net.open("go");
    eventually("the price falls", || price() < 1.05);
}

#[test]
fn a_site_that_fails_every_job_stops_getting_them() {
    let (net, home) = market("");
    let script = format!("{}; [ $GRIDLORE_SITE = dear ]", net.mark("$GRIDLORE_SITE"));
    (0..5).for_each(|_| drop(home.shell(&[], &script)));
    assert_eq!(net.log(), "cheap cheap cheap dear dear");
}

#[test]
fn any_gpu_is_charged_at_the_quoted_rate_of_the_one_that_was_granted() {
    let machine = ":m a gl:Machine ; gl:name \"m\" ; gl:cores 4 ; gl:gpu [ a gl:H100 ; gl:count 1 ], [ a gl:T4 ; gl:count 1 ] .";
    let prices = "[prices]\ngpu = 7200.0\ndynamic = true\npace = '1s'\n[[prices.classes]]\nwhere = 'gpu is H100'\ngpu = 72000.0\n";
    let net = Testnet::up(
        &[("a/m.ttl", &*turtle("a", machine)), ("a/site.toml", prices)],
        &["--peers", "2"],
    );
    let site = net.site("a");
    let id = site.submit(&["--gpus", "1", "--cores", "4"], &net.gate("go"));
    eventually("prices rise", || {
        row(&site.json(&["sites"]), "name", "a")["prices"]["level"].as_f64() > Some(1.0)
    });
    net.open("go");
    site.run(&["wait", &id]).ok();
    let csv = site.run(&["ledger", "--csv"]).ok();
    let rows: Vec<Vec<_>> = csv.lines().map(|line| line.split(',').collect()).collect();
    let rate = rows[0].iter().position(|column| *column == "rate").unwrap();
    assert_eq!(rows[1][rate].parse(), Ok(3600.0));
}

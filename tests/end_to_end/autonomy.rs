//! What an admin decides about a site.

use crate::support::{Testnet, eventually};
use serde_json::Value;

fn two_sites() -> Testnet {
    Testnet::up(&[("a/m.csv", "name,cores\na[1-2],2\n"), ("b/m.csv", "name,cores\nb1,2\n")], &[])
}

#[test]
fn a_ban_stops_jobs_at_once_and_the_audit_log_tells_of_it() {
    let net = two_sites();
    let ([a, b], at_a) = (
        ["a", "b"].map(|name| net.site(name)),
        ["--where", "site = a", "--machines", "2", "--cores", "2"],
    );
    let running = b.submit(&at_a, "sleep 600");
    b.comes_to_be(&running, "running");
    let queued = b.submit(&at_a, "true");
    eventually("it is queued at a", || b.status(&queued)["expected_start"].is_string());
    a.run(&["ban", "b"]).ok();
    b.comes_to_be(&running, "failed");
    assert!(b.status(&running)["reason"].as_str().unwrap().contains("a has banned"));
    assert_eq!(b.status(&queued)["state"], "queued");
    a.run(&["unban", "b"]).ok();
    b.comes_to_be(&queued, "succeeded");

    let log = std::fs::read_to_string(a.folder.join("audit.log")).unwrap();
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let find = |event: &str| lines.iter().find(|line| line["event"] == event).unwrap();
    assert_eq!(
        (&find("started")["command"], &find("started")["machines"][0]),
        (&"sh -c 'sleep 600'".into(), &"a[1-2]".into())
    );
    assert_eq!(
        (&find("ban")["subjects"][0], &find("refused")["job"], &find("ended")["job"]),
        (&"b".into(), &queued.into(), &running.into())
    );
}

#[test]
fn nothing_starts_on_a_drained_machine() {
    let net = two_sites();
    let site = net.site("a");
    site.run(&["drain", "a3"]).fails(2, "no machine \"a3\"");
    site.run(&["drain", "a[1-2]"]).ok();
    let id = site.submit(&["--where", "site = a"], "echo $GRIDLORE_MACHINE");
    site.run(&["undrain", "a2"]).ok();
    assert_eq!(site.run(&["logs", "-f", &id]).ok(), "a2");
}

#[test]
fn a_site_that_leaves_is_no_member() {
    let net = two_sites();
    let [a, b] = ["a", "b"].map(|name| net.site(name));
    a.run(&["leave", "a"]).fails(1, "only admin");
    b.run(&["leave", "b"]).ok();
    eventually("b is gone", || a.json(&["info"])["peers"] == 0);
    a.comes_to_find("Machine", "a/a1 a/a2");
}

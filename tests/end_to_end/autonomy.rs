//! What an admin decides about a site.

use crate::{
    federation::found,
    support::{Ran, Site, Testnet, eventually, scratch, skip},
};
use serde_json::Value;
use std::{fs, path::Path, process::Command};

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

#[test]
fn guests_have_only_their_share_and_wait_behind_the_sites_own_users() {
    let files = [("a/m.csv", "name,cores\na1,4\n"), ("b/m.csv", "name,cores\nb1,1\n")];
    let net =
        Testnet::up(&files, &["--set", "jobs.guest_share = 0.5", "--set", "jobs.own_first = true"]);
    let ([a, b], half) =
        (["a", "b"].map(|name| net.site(name)), ["--where", "site = a", "--cores", "2"]);
    let first = b.submit(&half, &net.gate("guest"));
    b.comes_to_be(&first, "running");
    let second = b.submit(&[&half[..], &["--time", "1m"]].concat(), &net.mark("guest"));
    eventually("it is queued at a", || a.json(&["sites"])["sites"][0]["queued"] == 1);
    a.comes_to_be(&a.submit(&half, "sleep 600"), "running");
    let own = a.submit(&half, &net.mark("own"));
    net.open("guest");
    b.comes_to_be(&second, "succeeded");
    assert_eq!((&a.status(&own)["state"], net.log()), (&"succeeded".into(), "own guest".into()));
}

#[test]
fn a_job_that_lasts_is_held_to_its_cores() {
    let root = scratch();
    let trial = Path::new("/sys/fs/cgroup/cpu").join(root.path().file_name().unwrap());
    if fs::create_dir(&trial).and_then(|()| fs::remove_dir(&trial)).is_err() {
        return eprintln!("this host has no cgroup v1 to write to, so there is no quota to check");
    }
    let site = Site::at(root.path().join("site"));
    found(&site, "a");
    let _peer = site.start();
    site.shell(
        &["--time", "90s"],
        "until grep -q gridlore-job /proc/self/cgroup; do sleep 0.1; done",
    )
    .ok();
}

#[test]
fn a_full_disk_loses_no_accepted_job() {
    struct Mounted<'a>(&'a Path);
    impl Drop for Mounted<'_> {
        fn drop(&mut self) {
            Ran::of(Command::new("umount").arg("--lazy").arg(self.0));
        }
    }
    let root = scratch();
    if Ran::of(
        Command::new("mount").args(["-t", "tmpfs", "-o", "size=100m", "small"]).arg(root.path()),
    )
    .code
        != 0
    {
        return skip("mounting a small disk needs root");
    }
    let (_mounted, site, filler) =
        (Mounted(root.path()), Site::at(root.path().join("site")), root.path().join("filler"));
    found(&site, "a");
    let peer = site.start();
    let cores = site.json(&["find", "Machine"])["machines"][0]["cores"].to_string();
    let running = site.submit(
        &["--cores", &cores],
        "echo began; until [ -e go ]; do sleep 0.05; done; seq 100000; exit 7",
    );
    eventually("it begins", || site.run(&["logs", &running]).out.contains("began"));
    let (queued, folder) =
        (site.submit(&[], "echo ran"), site.folder.join(format!("jobs/{running}.1")));
    fs::write(&filler, vec![0; 100 << 20]).unwrap_err();
    site.run(&["submit", "--", "true"]).fails(1, "disk is full");
    site.signal("peer.lock", rustix::process::Signal::KILL);
    fs::write(folder.join("scratch/0/work/go"), "").unwrap();
    let supervisor = fs::read_to_string(site.folder.join(gridlore_executor::LOCK)).unwrap();
    eventually("it ends", || Ran::of(Command::new("ps").args(["--ppid", &supervisor])).code != 0);
    fs::remove_file(filler).unwrap();
    let _peers = (peer, site.start());
    site.comes_to_be(&queued, "succeeded");
    assert_eq!(site.status(&running)["exit_code"], 7);
    site.run(&["logs", &running]).fails(3, "was full");

    // It leaves room for the journal, so that the peer lives to tell.
    let greedy = "head -c $(($(stat -f -c '%a * %S' .) - 20000000)) /dev/zero > fill; sleep 600";
    site.shell(&[], greedy).fails(1, "disk is full");
}

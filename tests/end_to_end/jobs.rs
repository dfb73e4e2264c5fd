//! Jobs as real processes.

use crate::support::{Testnet, eventually};
use rustix::process::Signal;

/// Site a has the machine, and b and c only submit.
fn net() -> Testnet {
    Testnet::up(
        &[
            ("a/fleet.csv", "name,cores,memory,gpu\nm,4,4GiB,2x T4 + 2x A100"),
            ("b/README", ""),
            ("c/README", ""),
        ],
        &[],
    )
}

/// Whether any process on the host has this word in its command line.
fn is_running(word: &str) -> bool {
    let lines = std::fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| std::fs::read(entry.path().join("cmdline")).ok());
    lines.into_iter().any(|line| String::from_utf8_lossy(&line).contains(word))
}

#[test]
fn a_short_job_backfills_ahead_of_a_wide_one_and_a_long_one_does_not_delay_it() {
    let net = net();
    let [a, b, c] = ["a", "b", "c"].map(|name| net.site(name));
    let first = a.submit(&["--cores", "2", "--time", "30m"], &net.gate("go"));
    a.comes_to_be(&first, "running");
    let wide = b.submit(&["--cores", "4", "--time", "5m"], &net.mark("wide"));
    eventually("the wide job has a reservation", || b.status(&wide)["expected_start"].is_string());
    let long = c.submit(&["--time", "2h"], &net.mark("long"));
    eventually("the long job is queued", || {
        c.status(&long)["reason"].as_str().is_some_and(|reason| reason.contains("behind"))
    });
    c.shell(&["--cores", "2", "--time", "1m"], &net.mark("short")).ok();
    net.open("go");
    c.run(&["wait", &long]).ok();
    assert_eq!(net.log(), "short wide long");
}

#[test]
fn a_job_gets_its_environment_its_share_and_the_gpus_that_matched() {
    let net = net();
    let b = net.site("b");
    let script = "echo $GRIDLORE_JOB $GRIDLORE_SITE $GRIDLORE_MACHINE $GRIDLORE_RANK $CUDA_VISIBLE_DEVICES $X; echo oops > /dev/stderr";
    let ran = b.shell(&["--gpus", "2", "--where", "gpu is T4", "--env", "X=$y"], script);
    assert!(ran.err.ends_with("oops\n"), "{ran:?}");
    assert_eq!(ran.ok(), "b-1 a m 0 2,3 $y");
    let status = b.status("1");
    assert_eq!([&status["state"], &status["site"]], ["succeeded", "a"]);
    assert_eq!([&status["exit_code"], &status["cores"], &status["memory"]], [0, 2, 2_u64 << 30]);
    assert_eq!(b.run(&["logs", "b-1"]).ok(), "b-1 a m 0 2,3 $y");
    assert_eq!(b.shell(&[], "head -c 5000000 /dev/zero | tr '\\0' x").ok().len(), 5_000_000);
    assert_eq!(
        b.run(&["run", "--", "printf", "%s|", "a b", "", "$(x)", "--json"]).ok(),
        "a b||$(x)|--json|"
    );
}

#[test]
fn a_class_that_is_defined_by_its_gpus_gives_a_job_those() {
    let net = net();
    let small = ":Small owl:equivalentClass [ owl:onProperty gl:gpu ; owl:someValuesFrom gl:T4 ] .";
    for owner in ["a", "b"] {
        net.site(owner)
            .run(&["load", &net.file("terms.ttl", &crate::support::turtle(owner, small))])
            .ok();
        assert_eq!(
            net.site(owner)
                .shell(
                    &["--gpus", "2", "--where", &format!("{owner}:Small")],
                    "echo $CUDA_VISIBLE_DEVICES"
                )
                .ok(),
            "2,3"
        );
    }
}

#[test]
fn what_cannot_run_is_refused_or_fails_once_with_the_reason() {
    let net = net();
    let b = net.site("b");
    b.shell(&["--gpus", "16"], "true")
        .fails(2, "no machine meets `--gpus 16`; the best on offer is 4");
    b.shell(&["--gpus", "3", "--where", "gpu is A100"], "true")
        .fails(2, "`gpu is A100` and `--gpus 3` clash");
    b.shell(&["--memory", "8"], "true").fails(2, "8GiB");
    b.run(&["status", "b-9"]).fails(2, "no job");
    assert_eq!(b.json(&["jobs"])["jobs"], serde_json::json!([]));
    b.run(&["run", "--", "pyhton"]).fails(127, "command not found: pyhton");
    assert!(b.run(&["logs", "b-1"]).err.starts_with("command not found"));
    assert_eq!((b.run(&["wait", "b-1"]).code, b.shell(&[], "kill -9 $$").code), (1, 137));
}

#[test]
fn limits_and_cancel_reach_every_descendant() {
    let net = net();
    let b = net.site("b");
    let word = net.share.join("stubborn").display().to_string();
    let stubborn = format!(
        "trap '' TERM; setsid sh -c 'while :; do sleep 1; done' {word} & {}; wait",
        net.mark("up")
    );
    b.shell(&["--time", "1s"], &stubborn).fails(124, "time limit of 1s");
    assert!(b.status("1")["state"] == "failed" && !is_running(&word));

    let before = net.log();
    let id = b.submit(&["--cores", "4"], &stubborn);
    eventually("it is up", || net.log() != before);
    let queued = b.submit(&[], &net.mark("never"));
    assert_eq!(b.json(&["cancel", &queued])["state"], "cancelled");
    b.run(&["cancel", &id]).ok();
    b.comes_to_be(&id, "cancelled");
    assert!(!is_running(&word) && !net.log().contains("never"));

    b.shell(&["--memory", "20MiB"], "x=$(head -c 60000000 /dev/zero | tr '\\0' x); sleep 100")
        .fails(137, "memory limit of 20MiB");

    let mut interrupted = b.command(&["run", "--", "sleep", "1000"]).spawn().unwrap();
    b.comes_to_be("5", "running");
    interrupted.kill().unwrap();
    interrupted.wait().unwrap();
    b.comes_to_be("5", "cancelled");
}

#[test]
fn jobs_survive_the_death_of_both_peers_and_run_once() {
    let net = net();
    let b = net.site("b");
    let running = b.submit(
        &["--cores", "4"],
        &format!("{}; {}; echo done; {}", net.mark("first"), net.gate("go"), net.mark("ended")),
    );
    eventually("it runs", || net.log() == "first");
    let queued = b.submit(&[], &net.mark("second"));
    net.control("kill", &["a", "b"]).ok();
    net.open("go");
    eventually("it ends without its peer", || net.log() == "first ended");
    net.control("start", &[]).ok();
    [&running, &queued].into_iter().for_each(|id| drop(b.run(&["wait", id]).ok()));
    assert_eq!([net.log(), b.run(&["logs", &running]).ok()], ["first ended second", "done"]);

    let orphan = b.submit(&[], &format!("{}; sleep 1000", net.mark("orphan")));
    eventually("it runs", || net.log().ends_with("orphan"));
    net.site("a").signal(gridlore_executor::LOCK, Signal::KILL);
    b.comes_to_be(&orphan, "lost");
    assert_eq!(
        (b.shell(&["--cores", "4"], "true").code, net.log().matches("orphan").count()),
        (0, 1)
    );
}

#[test]
fn a_job_past_every_sites_limit_is_refused_with_the_best_on_offer() {
    let files = [("a/m.csv", "name,cores\na[1-4],4\n")];
    let net =
        Testnet::up(&files, &["--set", "jobs.max_time = '48h'", "--set", "jobs.max_cores = 8"]);
    let site = net.site("a");
    site.shell(&["--time", "50h"], "true")
        .fails(2, "--time asks for more than its sites allow; the most on offer is 2d");
    site.shell(&["--machines", "3", "--cores", "4"], "true")
        .fails(2, "the most on offer is 8 cores, at a");
    site.shell(&["--machines", "2", "--cores", "4", "--time", "48h"], "true").ok();
}

#[test]
fn an_array_lists_its_failures_and_a_wide_job_names_the_rank_that_ended_it() {
    let net = Testnet::up(&[("a/m.csv", "name,cores\na[1-2],4\n")], &[]);
    let site = net.site("a");
    let id = site.submit(&["--array", "20"], "case $GRIDLORE_INDEX in 3|4|5|9) exit 4; esac");
    site.comes_to_be(&id, "failed");
    assert_eq!(site.status(&id)["failed_tasks"], serde_json::json!([[3, 5], [9, 9]]));
    site.shell(&["--machines", "2"], "[ $GRIDLORE_RANK = 1 ] && exit 7; sleep 60")
        .fails(7, "rank 1 on a2 at a ends the job");
}

#[test]
fn the_tasks_that_fail_at_one_site_are_tried_at_another() {
    let net =
        Testnet::up(&[("a/m.csv", "name,cores\na1,4\n"), ("b/m.csv", "name,cores\nb1,4\n")], &[]);
    net.site("a").shell(&["--array", "4", "--retries", "20"], "[ $GRIDLORE_SITE != a ]").ok();
}

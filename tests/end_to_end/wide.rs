//! Jobs on several machines, arrays, retries and live answers, as real processes.

use crate::support::{Testnet, eventually};
use serde_json::{Value, json};

/// Site a has three machines and b two, of two cores each. c only submits.
fn net() -> Testnet {
    Testnet::up(
        &[
            (
                "a/fleet.csv",
                "name,cores,gpu,network,bandwidth\na[1-2],2,2x A100,InfiniBand,100Gbps\na3,2,,Ethernet,1Gbps",
            ),
            ("b/fleet.csv", "name,cores,network,bandwidth\nb[1-2],2,Ethernet,1Gbps"),
            ("c/README", ""),
        ],
        &[],
    )
}

fn sorted(text: &str) -> String {
    let mut words: Vec<&str> = text.split_whitespace().collect();
    words.sort_unstable();
    words.join(" ")
}

#[test]
fn every_rank_runs_at_once_and_knows_the_others() {
    let net = net();
    let c = net.site("c");
    // No rank ends before all have begun.
    let meet = |name: &str| {
        let folder = net.share.join(name).display().to_string();
        format!(
            "mkdir -p {folder}/$GRIDLORE_RANK; until [ $(ls {folder} | wc -l) = $GRIDLORE_SIZE ]; do sleep 0.05; done"
        )
    };
    let script =
        |name| format!("{}; echo $GRIDLORE_RANK:$GRIDLORE_MACHINE:$GRIDLORE_HOSTS", meet(name));
    assert_eq!(
        sorted(&c.shell(&["--machines", "3"], &script("one")).ok()),
        "0:a1:a1,a2,a3 1:a2:a1,a2,a3 2:a3:a1,a2,a3"
    );
    c.shell(&["--machines", "5"], "true")
        .fails(2, "the most that fit it at one site is 3, at a; --span-sites");
    c.shell(&["--machines", "6", "--span-sites"], "true").fails(2, "the most on offer is 5");

    let ranks = sorted(&c.shell(&["--machines", "5", "--span-sites"], &script("two")).ok());
    let expected =
        ["0:a1", "1:a2", "2:a3", "3:b1", "4:b2"].map(|rank| format!("{rank}:a1,a2,a3,b1,b2"));
    assert_eq!((ranks, &c.status("2")["sites"]), (expected.join(" "), &json!(["a", "b"])));
    c.shell(&["--machines", "2", "--span-sites"], "true").ok();
    assert_eq!(c.status("3")["sites"].as_array().unwrap().len(), 1);
}

#[test]
fn the_failure_of_one_rank_ends_all_and_rivals_take_turns() {
    let net = net();
    let [a, b] = ["a", "b"].map(|name| net.site(name));
    let all = ["--machines", "5", "--cores", "2", "--span-sites"];
    a.shell(&all, "[ $GRIDLORE_RANK = 4 ] && exit 7; sleep 1000").fails(7, "exited with status 7");
    let script = |name: &str| format!("{}; sleep 0.3; {}", net.mark(name), net.mark(name));
    let jobs = std::thread::scope(|scope| {
        [(&a, "x"), (&b, "y")]
            .map(|(site, name)| scope.spawn(|| site.shell(&all, &script(name)).code))
            .map(|job| job.join().unwrap())
    });
    let log = net.log().replace(' ', "");
    assert!(
        jobs == [0, 0] && ["xxxxxxxxxxyyyyyyyyyy", "yyyyyyyyyyxxxxxxxxxx"].contains(&&*log),
        "{log}"
    );
}

#[test]
fn a_request_gets_groups_that_are_connected_as_it_asks() {
    let net = net();
    let c = net.site("c");
    let request = |bandwidth: &str, helpers: u32| {
        let text = format!(
            "[groups.train]\nmachines = 2\nwhere = 'gpu is A100'\nbandwidth = '{bandwidth}'\n\
             [groups.help]\nmachines = {helpers}\nwhere = 'Machine'"
        );
        net.file("request.toml", &text)
    };
    let script = "echo $GRIDLORE_RANK:$GRIDLORE_GROUP:$GRIDLORE_MACHINE:$CUDA_VISIBLE_DEVICES";
    let ran = c.shell(&["--request", &request("100Gbps", 3), "--gpus", "2"], script);
    assert_eq!(sorted(&ran.ok()), "0:train:a1:0,1 1:train:a2:0,1 2:help:a3: 3:help:b1: 4:help:b2:");
    c.shell(&["--request", &request("200Gbps", 1)], "true")
        .fails(2, "no 2 of them reach each other at 200Gbps");

    // The request fits site a alone, but its one other machine is busy.
    let busy = c.submit(&["--cores", "2", "--where", "name = a3"], &net.gate("never"));
    c.comes_to_be(&busy, "running");
    assert!(c.shell(&["--request", &request("100Gbps", 1)], script).ok().contains("2:help:b"));
}

#[test]
fn an_array_runs_each_task_once_in_a_clean_folder_and_reports_each() {
    let net = net();
    let c = net.site("c");
    let script = "[ $((GRIDLORE_INDEX % 50)) = 7 ] && touch left; ls -A; echo $GRIDLORE_INDEX";
    let expected: Vec<String> =
        (0..400).map(|index| index.to_string()).chain(vec!["left".into(); 8]).collect();
    assert_eq!(sorted(&c.shell(&["--array", "400"], script).ok()), sorted(&expected.join(" ")));
    let status = c.status("1");
    assert_eq!(
        (&status["tasks"]["succeeded"], status["sites"].as_array().unwrap().len()),
        (&json!(400), 2)
    );
    assert_eq!(
        [c.run(&["logs", "1_321"]).ok(), c.run(&["logs", "c-1_57"]).ok()],
        ["321", "left\n57"]
    );

    c.shell(&["--array", "100"], "exit $((GRIDLORE_INDEX % 40 == 39))")
        .fails(1, "2 of 100 tasks failed; the first was 39");
    assert_eq!([&c.status("2_79")["state"], &c.status("2_80")["state"]], ["failed", "succeeded"]);
    c.run(&["status", "2_100"]).fails(2, "the tasks 0 to 99");

    // One long task among quick ones keeps none of them waiting.
    let id = c.submit(
        &["--array", "300"],
        &format!("[ $GRIDLORE_INDEX != 100 ] || {}", net.gate("never")),
    );
    eventually("the others end", || c.status(&id)["tasks"]["succeeded"] == 299);
    c.run(&["cancel", &id]).ok();
    c.comes_to_be(&id, "cancelled");
}

#[test]
fn a_job_is_retried_as_often_as_it_allows_and_begins_when_it_says() {
    let net = net();
    let c = net.site("c");
    let third_time =
        format!("{}; echo again; [ $(wc -l < {}/log) = 3 ]", net.mark("x"), net.share.display());
    assert_eq!(sorted(&c.shell(&["--retries", "5"], &third_time).ok()), "again again again");
    c.shell(&["--retries", "1"], "echo no >&2; exit 4").fails(4, "no\nno\n");
    c.run(&["run", "--retries", "3", "--", "pyhton"]).fails(127, "not found");
    assert_eq!([1, 2, 3].map(|id| c.status(&id.to_string())["retries_used"].clone()), [2, 1, 0]);

    let later = c.status(&c.submit(&["--begin", "2h"], &net.mark("early")));
    c.shell(&["--begin", "1s"], "true").ok();
    let instant = |status: &Value, field: &str| {
        status[field].as_str().unwrap().parse::<jiff::Timestamp>().unwrap()
    };
    let wait = |status: &Value, field| {
        instant(status, field).duration_since(instant(status, "submitted")).as_secs()
    };
    assert!(wait(&later, "expected_start") == 7200 && wait(&c.status("5"), "started") >= 1);
    assert!(c.status("4")["state"] == "queued" && !net.log().contains("early"));
}

#[test]
fn owners_say_what_is_free_and_a_silent_one_makes_the_answer_incomplete() {
    let net = net();
    let c = net.site("c");
    for (name, time) in [("a1", "3h"), ("b1", "1h"), ("b2", "2h")] {
        let id = c.submit(
            &["--cores", "2", "--time", time, "--where", &format!("name = {name}")],
            &net.gate("never"),
        );
        c.comes_to_be(&id, "running");
    }
    let free = |query: &str| {
        let answer = c.json(&["find", "--free", query]);
        let hours = |machine: &Value| (machine["starts_in"].as_f64().unwrap() / 3600.0).round();
        let machines = answer["machines"].as_array().unwrap().iter();
        machines
            .map(|machine| format!("{}:{}", machine["name"].as_str().unwrap(), hours(machine)))
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!([free("Machine"), free("gpus >= 2")], ["a3:0 a2:0 b1:1 b2:2 a1:3", "a2:0 a1:3"]);

    let waiting = c.submit(&["--machines", "2", "--where", "site = b"], "true");
    eventually("it has a reason", || {
        c.status(&waiting)["reason"]
            == "at b, b1, b2 are next for it; it needs 2 machines, and 0 are free"
    });
    let b = &c.json(&["sites"])["sites"][1];
    assert_eq!(["cores", "cores_used", "running", "queued"].map(|field| &b[field]), [4, 4, 2, 1]);
    net.control("pause", &["b"]).ok();
    c.run(&["find", "--free", "Machine"]).fails(3, "b did not answer");
    eventually("b is unreachable", || {
        c.status("2")["reason"].as_str().is_some_and(|reason| reason.contains("unreachable"))
    });
}

#[test]
fn with_peers_killed_at_random_under_load_every_job_runs_exactly_once() {
    let (net, mut random) = (net(), fastrand::Rng::with_seed(5));
    let (names, mut jobs, mut expected) = (["a", "b", "c"], Vec::new(), Vec::new());
    let rounds = std::env::var("GRIDLORE_KILL_ROUNDS").map_or(12, |rounds| rounds.parse().unwrap());
    for round in 0..rounds {
        for (kind, options, count) in [
            ("plain", &[][..], 1),
            ("array", &["--array", "30"], 30),
            ("wide", &["--machines", "4", "--span-sites"], 4),
        ] {
            let (site, name) = (net.site(names[random.usize(..3)]), format!("{kind}{round}"));
            let mark = net.mark(&format!("{name}.${{GRIDLORE_INDEX:-$GRIDLORE_RANK}}"));
            let script = format!("{mark}; sleep 0.0{}", random.u8(..10));
            // A site that has only just restarted may not be on offer yet.
            let submit =
                || site.run(&[&["submit"], options, &["--", "sh", "-c", &script]].concat());
            eventually("it is accepted", || {
                let ran = submit();
                jobs.extend((ran.code == 0).then(|| (site.clone(), ran.out.trim().to_owned())));
                ran.code == 0
            });
            expected.extend((0..count).map(|index| format!("{name}.{index}")));
        }
        std::thread::sleep(std::time::Duration::from_millis(random.u64(..60)));
        net.control("kill", &[names[random.usize(..3)], names[random.usize(..3)]]).ok();
        net.control("start", &[]).ok();
    }
    jobs.iter().for_each(|(site, id)| drop(site.run(&["wait", id]).ok()));
    assert_eq!(sorted(&net.log()), sorted(&expected.join(" ")));
}

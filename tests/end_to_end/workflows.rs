//! Workflows and TES tasks on real peers.

use crate::support::{Ran, Site, Testnet, eventually, skip};
use serde_json::Value;
use std::{fs, path::Path, process::Command};

/// `home` has no machine, and each other site one with two cores.
fn net(sites: &[&str]) -> (Testnet, Site) {
    let machines =
        sites.iter().map(|site| (format!("{site}/m.csv"), "name,cores,memory\nm,2,8GiB\n"));
    let files: Vec<_> = machines.chain([("home/site.toml".into(), "")]).collect();
    let net = Testnet::up(&files, &["--set", "discovery.lease = '6s'"]);
    let home = net.site("home");
    (net, home)
}

fn beside(file: &str, name: &str) -> String {
    fs::read_to_string(Path::new(file).with_file_name(name)).unwrap()
}

fn start(home: &Site, file: &str) -> String {
    home.run(&["workflow", "run", file, "--detach"]).ok()
}

fn states(status: &Value) -> String {
    let tasks = status["tasks"].as_array().unwrap().iter();
    tasks.map(|task| task["state"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
}

#[test]
fn the_example_of_the_manual_runs_and_its_files_do_not_pass_through_its_home() {
    let (net, home) = net(&["a", "b"]);
    let manual = include_str!("../../docs/workflows.md");
    let file = net
        .file("words.toml", manual.split("```toml\n").nth(1).unwrap().split("```").next().unwrap());
    home.run(&["workflow", "run", &file]).fails(2, "task `count.emma` reads books/emma.txt");
    net.file("books/emma.txt", "to be or not to be");
    net.file("books/walden.txt", "to be");
    let plan = home.json(&["workflow", "plan", &file, "--gantt", &net.file("plan.svg", "")]);
    assert!(
        plan["tasks"][0]["site"].is_string()
            && beside(&file, "plan.svg").matches("<rect").count() == 3
    );
    assert_eq!(home.json(&["workflow", "run", &file])["files"], serde_json::json!(["top.txt"]));
    assert_eq!(beside(&file, "top.txt").split_whitespace().take(4).collect::<String>(), "3to3be");

    let text = "[tasks.make]\nwhere = 'site = a'\noutputs = 'big'\ncommand = 'head -c 9000000 /dev/urandom > big'\n\
        [tasks.read]\nwhere = 'site = b'\ninputs = 'big'\noutputs = 'size'\ncommand = 'wc -c < big > size'";
    home.run(&["workflow", "run", &net.file("far.toml", text)]).ok();
    let sent =
        ["a", "home"].map(|site| net.site(site).json(&["info"])["sent_bytes"].as_u64().unwrap());
    assert!(
        beside(&file, "size") == "9000000\n" && sent[0] > 9_000_000 && sent[1] < 2_000_000,
        "{sent:?}"
    );
}

#[test]
fn a_failed_task_skips_its_dependants_and_a_resumed_run_repeats_nothing_that_finished() {
    let (net, home) = net(&["a", "b"]);
    let task = |name: &str, more: &str, end: &str| {
        format!(
            "[tasks.{name}]\n{more}\noutputs = '{name}'\ncommand = '{}; echo {name} | tee {name}; {end}'\n",
            net.mark(name)
        )
    };
    let text = |end| {
        [
            task("a", "", "true"),
            task("b", "inputs = 'a'\nretries = 1", end),
            task("c", "inputs = ['a', 'b']", "true"),
        ]
        .concat()
    };
    home.run(&["workflow", "run", &net.file("w.toml", &text("exit 1"))])
        .fails(1, "c has not been made");
    assert_eq!(
        (states(&home.status("w1")), net.log()),
        ("succeeded failed skipped".into(), "a b b".into())
    );
    assert_eq!(home.status("home-w1/c")["reason"], "it needs `b`, which failed");
    assert_eq!([home.run(&["logs", "w1/b"]).ok(), home.run(&["logs", "w1"]).ok()], ["b", "a\nb"]);
    let file = net.file("w.toml", &text("true"));
    home.run(&["workflow", "run", &file, "--resume", "home-w1"]).ok();
    assert_eq!((net.log(), beside(&file, "c")), ("a b b b c".into(), "c\n".into()));
    home.run(&[
        "workflow",
        "run",
        &net.file("w.toml", "[tasks.t]\ncommand = 'true'\noutputs = 'x'"),
    ])
    .fails(1, "x has not been made");
    home.run(&["workflow", "run", &net.file("w.toml", "[tasks.t]\ncommand = 'true'\ngpus = 1")])
        .fails(2, "task `t`: the job is refused");
}

#[test]
fn tasks_run_together_and_one_task_or_the_whole_is_cancelled() {
    let (net, home) = net(&["a", "b"]);
    let meets = |own: &str, other: &str| {
        format!(
            "[tasks.{own}]\ntogether = 'pair'\noutputs = '{own}'\ncommand = 'touch {}/{own}; {}; echo $GRIDLORE_TASK > {own}'\n",
            net.share.display(),
            net.gate(other)
        )
    };
    let wide = "[tasks.wide]\nmachines = 2\nspan_sites = true\ninputs = ['x', 'y']\noutputs = 'z'\ncommand = '[ $GRIDLORE_RANK = 0 ] || cat x y > z'";
    let file = net.file("w.toml", &[&meets("x", "y"), &meets("y", "x"), wide].concat());
    home.run(&["workflow", "run", &file]).ok();
    assert_eq!(beside(&file, "z"), "x\ny\n");
    let text = "[lists]\nn = 2\n[tasks.nap]\neach = 'n'\ncommand = 'sleep 600'\n[tasks.next]\neach = 'n'\nafter = 'nap.{n}'\ncommand = 'true'";
    let id = start(&home, &net.file("w.toml", text));
    eventually("both run", || states(&home.status(&id)) == "running running waiting waiting");
    home.run(&["cancel", &format!("{id}/nap.0")]).ok();
    assert_eq!(states(&home.status(&id)), "cancelled running skipped waiting");
    home.run(&["cancel", &id]).ok();
    assert_eq!(home.run(&["wait", &id, "--json"]).json()["state"], "cancelled");
    eventually("the jobs stop", || !home.json(&["jobs"]).to_string().contains("running"));
}

#[test]
fn a_task_that_a_site_stops_goes_elsewhere_and_files_that_are_lost_are_made_again() {
    let (net, home) = net(&["a", "b", "c"]);
    let text = format!(
        "[tasks.make]\noutputs = 'f'\ncommand = '{}; echo made > f'\n[tasks.wait]\nafter = 'make'\ncommand = '{}'\n\
         [tasks.read]\ninputs = 'f'\nafter = 'wait'\noutputs = 'g'\ncommand = 'cp f g'",
        net.mark("make"),
        net.gate("go")
    );
    let (file, site) = (net.file("w.toml", &text), |task: &str| {
        home.status(task)["site"].as_str().unwrap().to_owned()
    });
    let id = start(&home, &file);
    home.comes_to_be("w1/wait", "running");
    let (first, maker) = (site("w1/wait"), site("w1/make"));
    net.site(&first).run(&["ban", "home"]).ok();
    eventually("it runs elsewhere", || {
        home.status("w1/wait")["state"] == "running" && site("w1/wait") != first
    });
    fs::remove_dir_all(net.site(&maker).folder.join("files")).unwrap();
    net.open("go");
    home.run(&["wait", &id]).ok();
    home.within(Path::new(&file).parent().unwrap()).run(&["fetch", &id]).ok();
    assert_eq!((beside(&file, "g"), net.log()), ("made\n".into(), "make make".into()));
}

#[test]
fn a_task_gathers_thousands_of_files_and_a_folder_has_the_users_files_too() {
    let (net, home) = net(&["a"]);
    let name = "d/a-name-that-is-long-enough-to-pass-the-limit-of-an-argument-";
    let text = format!(
        "[lists]\nn = 3000\n[tasks.make]\noutputs = '{name}{{n}}'\ncommand = 'touch {{outputs}}'\n[tasks.count]\ninputs = 'd'\noutputs = 'count'\ncommand = 'ls d | wc -l > count'"
    );
    let file = net.file("w.toml", &text);
    net.file("d/own", "");
    home.run(&["workflow", "run", &file]).ok();
    assert_eq!(beside(&file, "count"), "3001\n");
}

#[test]
fn a_workflow_never_spends_more_than_its_budget() {
    let files = [("a/m.csv", "name,cores\nm,4\n"), ("a/site.toml", "[prices]\ncore = 3600.0")];
    let net = Testnet::up(&files, &[]);
    let file = net
        .file("w.toml", "[lists]\nn = 12\n[tasks.t]\neach = 'n'\ntime = '5s'\ncommand = 'sleep 1'");
    net.site("a").run(&["workflow", "run", &file, "--budget", "4"]).fails(2, "costs at least 5");
    let naps = net.file("naps.toml", "[tasks.nap]\ntime = '100s'\ncommand = 'sleep 99'\n[tasks.quick]\ntime = '100s'\ncommand = 'true'");
    let id = net.site("a").run(&["workflow", "run", &naps, "--budget", "150", "--detach"]).ok();
    eventually("one runs", || states(&net.site("a").status(&id)).contains("running"));
    net.site("a").run(&["cancel", &format!("{id}/nap")]).ok();
    net.site("a").run(&["wait", &id]).fails(1, "");
    let status = net.site("a").run(&["workflow", "run", &file, "--budget", "7.5", "--json"]).json();
    assert!(
        (1.0..=7.5).contains(&status["cost"].as_f64().unwrap())
            && status["reason"].to_string().contains("budget"),
        "{status}"
    );
}

#[test]
fn montage_gives_the_outputs_of_one_machine_though_a_site_dies_and_its_home_restarts() {
    let path = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../shared/data/workflows/wfformat/montage-chameleon-2mass-04d-001.json.gz"
    );
    let Ok(file) = fs::File::open(path) else { return skip("the Montage graph is missing") };
    let graph: Value =
        serde_json::from_reader(std::io::BufReader::new(flate2::read::GzDecoder::new(file)))
            .unwrap();
    let (net, home) = net(&["a", "b", "c", "d"]);
    let tasks = graph["workflow"]["specification"]["tasks"].as_array().unwrap();
    let names = |task: &Value, key: &str| -> Vec<String> {
        serde_json::from_value(task[key].clone()).unwrap()
    };
    let made: std::collections::BTreeSet<String> =
        tasks.iter().flat_map(|task| names(task, "outputFiles")).collect();
    let (mut text, mut make) =
        (String::new(), format!("all: {}\n", Vec::from_iter(made.iter().cloned()).join(" ")));
    for task in tasks {
        let (id, inputs, outputs) =
            (task["id"].as_str().unwrap(), names(task, "inputFiles"), names(task, "outputFiles"));
        let command = format!(
            "(echo {id}; cat {}) | sha256sum | tee {} > /dev/null",
            inputs.join(" "),
            outputs.join(" ")
        );
        text += &format!(
            "[tasks.{id}]\ninputs = {inputs:?}\noutputs = {outputs:?}\ncommand = '{command}'\n"
        );
        make += &format!("{} &: {}\n\t@{command}\n", outputs.join(" "), inputs.join(" "));
        for input in inputs.iter().filter(|input| !made.contains(*input)) {
            ["far", "near"]
                .iter()
                .for_each(|folder| drop(net.file(&format!("{folder}/{input}"), input)));
        }
    }
    let (far, near) = (net.file("far/montage.toml", &text), net.file("near/Makefile", &make));
    let id = start(&home, &far);
    let done = || {
        home.json(&["workflow", "list"])["workflows"][0]["counts"]["succeeded"]
            .as_u64()
            .unwrap_or(0)
    };
    eventually("some are done", || done() > 150);
    net.control("kill", &["b"]).ok();
    eventually("more are done", || done() > 350);
    net.control("kill", &["home"]).ok();
    net.control("start", &["home"]).ok();
    let status = home.json(&["wait", &id]);
    let remade = status["tasks"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|task| task["reason"].to_string().contains("lost at b"))
        .count();
    let again = status["tasks"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|task| task["jobs"] != 1 && task["reason"].is_null())
        .count();
    assert!(status["counts"]["succeeded"] == 1312 && remade > 0 && again == 0, "{remade} {again}");
    let fetched = home.within(Path::new(&far).parent().unwrap()).json(&["fetch", &id]);
    Ran::of(Command::new("make").current_dir(Path::new(&near).parent().unwrap())).ok();
    let results: Vec<String> = names(&fetched, "files");
    assert!(
        results.len() >= 4 && results.iter().all(|name| beside(&far, name) == beside(&near, name)),
        "{results:?}"
    );
}

#[test]
fn the_py_tes_client_creates_lists_watches_and_cancels_tasks() {
    let Some(mut python) = crate::support::python("tes_client.py") else { return };
    let net = Testnet::up(
        &[("gpu/m.csv", "name,cores,gpus,gpu\nm,4,1,T4\n"), ("home/site.toml", "")],
        &[],
    );
    let status = net.control("status", &["--json"]).json();
    let home = &status["sites"][1];
    Ran::of(
        python
            .args([&home["http"], &home["token"]].map(|field| field.as_str().unwrap()))
            .arg(&net.share),
    )
    .ok();
}

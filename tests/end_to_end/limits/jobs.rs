//! Jobs and workflows.

use super::{alone, many};
use crate::support::{Testnet, eventually};
use gridlore_formats::Source;
use gridlore_model::job::{DEFAULT_TIME_LIMIT, Launch};
use gridlore_service::api::{CancelWorkflow, Machines, StartWorkflow, Submit};

#[test]
fn a_job_past_a_limit_is_refused() {
    let net = alone();
    let site = net.site("a");
    let cases = [
        ("--time 367d", "366d"),
        ("--begin 367d", "366d"),
        ("--deadline 733d", "two years"),
        ("--machines 4097", "4096"),
        ("--array 1000001", "1000000"),
        ("--retries 101", "100"),
        ("--budget 1.1e12", "1e12"),
        (&many(33, |n| format!("--data d{n} ")), "32 data sets"),
    ];
    for (options, saying) in cases {
        let words = format!("submit {options} -- true");
        site.run(&Vec::from_iter(words.split_whitespace())).fails(2, saying);
    }
    let scripts = [
        ("#".repeat(1 << 20), "1 MiB"),
        (format!("#SBATCH --constraint=a{}", "&a".repeat(256)), "256"),
    ];
    for (lines, saying) in scripts {
        site.run(&["submit", &net.file("job", &format!("#!/bin/sh\n{lines}\ntrue"))])
            .fails(2, saying);
    }
    assert_eq!(site.json(&["jobs"])["jobs"].as_array().unwrap().len(), 0);
}

#[test]
fn refusals_past_a_hundred_a_minute_are_not_written_to_the_audit_log() {
    let net = alone();
    let (site, began) = (net.site("a"), std::time::Instant::now());
    let mut client = site.client();
    (0..300).for_each(|_| assert!(client.call(job(&[])).is_err()));
    let written = std::fs::read_to_string(site.folder.join("audit.log")).unwrap().lines().count();
    assert!((100..=100 * (1 + began.elapsed().as_secs() / 50)).contains(&(written as u64)));
}

fn job(command: &[&str]) -> Submit {
    let machines =
        Machines::Alike { condition: None, count: 1, may_span: false, features: Vec::new() };
    let launch = Launch {
        command: command.iter().map(|word| (*word).into()).collect(),
        ..Launch::default()
    };
    Submit::plain(machines, Default::default(), DEFAULT_TIME_LIMIT, launch)
}

#[test]
fn another_home_lists_only_a_users_last_jobs_and_says_so() {
    let net = Testnet::up(&[("a/m.csv", "name\nm"), ("b/m.csv", "name\nm")], &[]);
    let later = Submit { home: "b".parse().ok(), begin: DEFAULT_TIME_LIMIT, ..job(&["true"]) };
    let some = |count| {
        let mut client = net.site("a").client();
        (0..count).for_each(|_| drop(client.call(later.clone()).unwrap()));
    };
    std::thread::scope(|scope| (0..23).for_each(|_| drop(scope.spawn(|| some(87)))));
    let listed = net.site("a").run(&["--json", "jobs"]);
    assert_eq!(listed.json()["jobs"].as_array().unwrap().len(), 2000);
    listed.fails(3, "only the last 2000");
}

#[test]
fn a_workflow_past_a_limit_is_refused() {
    let net = alone();
    let site = net.site("a");
    let task = |name: &str, keys: &str| format!("[tasks.{name}]\ncommand = 'true'\n{keys}\n");
    let cases = [
        ("\n".repeat((64 << 20) + 1), "64 MiB"),
        (
            format!("[lists]\nn = 100000\n{}{}", task("a", "each = 'n'"), task("b", "")),
            "100000 tasks",
        ),
        (
            format!(
                "[lists]\nn = 1415\n{}{}",
                task("a", "each = 'n'"),
                task("b", "each = 'n'\nafter = 'a'")
            ),
            "2000000 dependencies",
        ),
        (
            format!(
                "[lists]\nn = 100000\n{}",
                task("a", &format!("inputs = '{}{{n}}'", "x".repeat(700)))
            ),
            "64 MiB",
        ),
        (format!("[lists]\nn = 17\n{}", task("a", "each = 'n'\ntogether = 't'")), "at most 16"),
    ];
    for (text, saying) in cases {
        site.run(&["workflow", "run", &net.file("w.toml", &text)]).fails(2, saying);
    }

    let (one, speeds) = (net.file("w.toml", &task("a", "")), format!("1{}", ",1".repeat(256)));
    site.run(&["workflow", "plan", &one, "--speeds", &speeds]).fails(2, "256 processors");
    let long = net.file("w.toml", &format!("[tasks.a]\ncommand = ['{}']", "x".repeat(6 << 20)));
    assert!(site.json(&["workflow", "run", &long])["reason"].as_str().unwrap().contains("6 MiB"));
}

#[test]
fn a_site_runs_and_remembers_only_so_many_workflows() {
    let net = alone();
    let (site, text) = (net.site("a"), "[tasks.a]\ncommand = 'sleep 999'\ncores = 4");
    let workflow = gridlore_workflow::file::read(&Source::new("w.toml", text)).unwrap();
    let start = || {
        site.client().call(StartWorkflow {
            workflow: workflow.clone(),
            inputs: None,
            resumes: None,
        })
    };
    let cancel = |id: String| site.client().call(CancelWorkflow(id)).unwrap();
    let running = Vec::from_iter((0..1000).map(|_| start().unwrap().id));
    assert!(start().unwrap_err().message.contains("1000 workflows"));
    running.into_iter().rev().for_each(|id| drop(cancel(id)));
    eventually("the oldest is forgotten", || {
        cancel(start().unwrap().id);
        site.run(&["status", "w1"]).code == 2
    });
    assert_eq!(site.json(&["status", "w1000"])["state"], "cancelled");
}

//! Replays of job logs: small ones that are worked out by hand, and real ones with known figures.

use crate::support::{PROGRAM, Ran, scratch, skip, write};
use serde_json::Value;
use std::{path::Path, process::Command};

const FOUR: [&str; 4] =
    ["KTH-SP2-1996-2.1-cln", "SDSC-SP2-1998-4.2-cln", "CTC-SP2-1996-3.1-cln", "HPC2N-2002-2.2-cln"];

fn replay(arguments: &[&str]) -> Ran {
    Ran::of(Command::new(PROGRAM).args(["sim", "trace"]).args(arguments))
}

/// A log of jobs that are each a submit time, a run time, a width and a limit.
fn log(cores: u32, jobs: &[[u32; 4]]) -> String {
    let line = |([submit, run, width, limit], number): (&[u32; 4], u32)| {
        format!("{number} {submit} -1 {run} {width} -1 -1 -1 {limit} -1 1 1 1 -1 1 1 -1 -1\n")
    };
    format!("; MaxProcs: {cores}\n{}", jobs.iter().zip(1..).map(line).collect::<String>())
}

#[test]
fn a_small_replay_gives_the_schedule_that_is_worked_out_by_hand() {
    let folder = scratch();
    let file = |name: &str, text: &str| write(&folder.path().join(name), text);
    let a = file(
        "<a>.swf",
        &log(4, &[[50, 100, 3, 100], [60, 500, 4, 40], [70, 20, 1, 30], [80, 10, 5, 10]]),
    );
    let (b, csv, html) =
        (file("b.swf", &log(2, &[[0, 30, 2, 60]])), file("out.csv", ""), file("out.html", ""));
    let schedule = |options: &[&str]| {
        let report =
            replay(&[&[&*a, &b, "--schedule", &csv, "--html", &html, "--json"], options].concat())
                .json();
        (
            std::fs::read_to_string(&csv).unwrap().split_whitespace().collect::<Vec<_>>().join(" "),
            report,
        )
    };
    let (rows, report) = schedule(&["--policy", "local"]);
    assert_eq!(
        rows,
        "home,job,site,cores,start,end 0,1,0,3,0,100 1,1,1,2,0,30 0,2,0,4,100,140 0,3,0,1,20,40"
    );
    assert_eq!(report["mean_bounded_slowdown"], (1.0 + 1.0 + 130.0 / 40.0 + 1.0) / 4.0);
    let page = std::fs::read_to_string(&html).unwrap();
    assert!(
        page.matches("<svg").count() == 4 && page.contains("&lt;a&gt;") && !page.contains("<a>")
    );

    assert_eq!(schedule(&["--cores", "3,2"]).1["not_run"], 1);
    let (rows, report) = schedule(&["--cores", "3,2", "--split", "1.5"]);
    let shares: Vec<Vec<f64>> = rows
        .split(' ')
        .filter_map(|row| row.strip_prefix("0,2,"))
        .map(|row| row.split(',').map(|cell| cell.parse().unwrap()).collect())
        .collect();
    let fits = |share: &Vec<f64>| {
        (100.0..101.0).contains(&share[2]) && (share[3] - share[2] - 60.0).abs() < 0.01
    };
    assert!(
        report["not_run"] == 0
            && shares.iter().map(|share| share[1]).sum::<f64>() == 4.0
            && shares.iter().all(fits),
        "{rows}"
    );

    replay(&[&a, "--cores", "1,2"]).fails(2, "--cores has 2 numbers for 1 log");
    replay(&[&file("bare.swf", "1 0 -1 5 1 -1 -1 -1 9\n")])
        .fails(2, "bare.swf: it has no `; MaxProcs:`");
}

/// `None` if the logs are missing.
fn real(logs: &[&str], options: &str) -> Option<Value> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/data/traces");
    if !folder.exists() {
        skip("the logs of the Parallel Workloads Archive are missing");
        return None;
    }
    let paths: Vec<String> =
        logs.iter().map(|log| format!("{}/{log}.swf.gz", folder.display())).collect();
    Some(
        replay(
            &paths
                .iter()
                .map(String::as_str)
                .chain(options.split(' '))
                .chain(["--json"])
                .collect::<Vec<_>>(),
        )
        .json(),
    )
}

fn slowdown(report: &Value) -> f64 {
    report["mean_bounded_slowdown"].as_f64().unwrap()
}

#[test]
fn easy_backfilling_gives_the_published_slowdowns() {
    for (log, published) in FOUR.into_iter().zip([92.7, 88.5, 48.8]) {
        let Some(report) = real(&[log], "--policy local") else { return };
        assert!((slowdown(&report) / published - 1.0).abs() < 0.03, "{log}: {report}");
    }
}

#[test]
fn the_scheduler_has_half_the_slowdown_of_slurm_federation_and_no_site_loses() {
    for (load, independent) in [("1", [52.8, 8.9, 7.65]), ("1.15", [130.0, 28.1, 20.95])] {
        let run = |policy| real(&FOUR, &format!("--days 300 --load {load} --policy {policy}"));
        let [Some(local), Some(earliest), Some(siblings), Some(own)] =
            ["local", "earliest", "siblings", "adaptive"].map(run)
        else {
            return;
        };
        for (report, figure) in [&local, &earliest, &siblings].into_iter().zip(independent) {
            assert!((slowdown(report) / figure - 1.0).abs() < 0.15, "{report}");
        }
        let ratio = |field: &str| own[field].as_f64().unwrap() / siblings[field].as_f64().unwrap();
        assert!(
            own["jobs"] == 154_680 && ratio("mean_bounded_slowdown") <= 0.5,
            "{own} {siblings}"
        );
        assert!(ratio("mean_wait") <= 1.0 && ratio("max_wait") <= 2.5, "{own} {siblings}");
        assert!(
            (0..4).all(|site| slowdown(&own["sites"][site]) <= slowdown(&local["sites"][site])),
            "{own}"
        );
    }
}

#[test]
fn jobs_wider_than_every_site_run_by_spanning() {
    let Some(report) = real(&FOUR, "--days 100 --cores 300,250,150,100 --split 1.25") else {
        return;
    };
    assert!(report["not_run"] == 0 && report["spanned"].as_u64() > Some(0), "{report}");
}

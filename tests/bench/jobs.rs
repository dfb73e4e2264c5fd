//! How soon a job starts, how fast an array runs, and how a long queue feels.

use crate::{
    federation::Federation,
    hyperqueue::{self, HyperQueue},
    measure::{largest, median, output, row, timed},
    slurm::Slurm,
};
use gridlore_formats::Source;
use gridlore_model::job::{DEFAULT_TIME_LIMIT, Launch};
use gridlore_service::api::{Machines, Submit};
use gridlore_testnet::Plan;
use std::{process::Command, time::Duration};

/// Set in the copy of this program that has only a loopback.
const ALONE: &str = "GRIDLORE_BENCH_ALONE";

/// A site with one machine, and a site that only submits.
fn federation(cores: u32) -> Federation {
    let fleet = Source::new("fleet.csv", format!("name,cores,memory\nn1,{cores},16GiB"));
    let runner = Plan { sources: vec![fleet], ..Plan::empty("runner".parse().unwrap()) };
    Federation::of_plans(&[runner, Plan::empty("visitor".parse().unwrap())])
}

/// The milliseconds from before a command is started to the job's own reading of the clock.
fn time_to_start(command: &mut Command) -> f64 {
    command.args(["date", "+%s.%N"]);
    std::thread::sleep(Duration::from_millis(100));
    let before = gridlore_model::wall_clock().as_secs_f64();
    (output(command).trim().parse::<f64>().unwrap() - before) * 1e3
}

fn start() {
    let (federation, slurm) = (federation(32), Slurm::start());
    let trial = |_| {
        slurm.settle();
        let own = time_to_start(federation.command(federation.asker()).args(["run", "--"]));
        (own, time_to_start(slurm.command("srun").arg("--quiet")))
    };
    let (own, rival): (Vec<f64>, Vec<f64>) = (0..41).map(trial).unzip();
    let (own, rival) = (median(own), median(rival));
    row(
        "from the command to a remote job's start (ms)",
        format!("{own:.1}, srun {rival:.1} ({:.1}x)", rival / own),
    );
}

fn arrays() {
    for (cores, tasks, trials) in [(2, 1000, 5), (32, 1000, 5), (32, 10_000, 3)] {
        let (federation, mut rival) = (federation(cores), HyperQueue::start(cores));
        rival.array(10);
        let trial = |_| {
            let mut own = federation.command(federation.asker());
            own.args(["run", "--array", &tasks.to_string(), "--", "/bin/true"]);
            let mut xargs = Command::new("sh");
            xargs.args(["-c", &format!("seq {tasks} | xargs -n 1 -P {cores} /bin/true")]);
            [timed(|| output(&mut own)).1, timed(|| output(&mut xargs)).1, rival.array(tasks)]
        };
        let trials: Vec<[f64; 3]> = (0..trials).map(trial).collect();
        let [own, xargs, rival] = [0, 1, 2].map(|system| {
            f64::from(tasks) * 1e3 / median(trials.iter().map(|trial| trial[system]))
        });
        let figures = format!(
            "{own:.0}, HyperQueue {rival:.0} ({:.1}x), xargs {xargs:.0} ({:.0}%)",
            own / rival,
            100.0 * own / xargs
        );
        row(&format!("{tasks} tasks of /bin/true, {cores} at a time (per second)"), figures);
    }
}

/// The rivals listen on every address, so this runs in a network namespace of its own.
pub fn rivals() {
    if std::env::var_os(ALONE).is_some() {
        start();
        return arrays();
    }
    println!("Jobs, against Slurm and HyperQueue");
    hyperqueue::install();
    // Slurm resolves no address on a host whose only one is 127.0.0.1.
    let script = r#"ip link set lo up && ip address add 127.0.0.2/8 dev lo && exec "$0" jobs"#;
    let mut command = Command::new("unshare");
    command
        .args(["--net", "sh", "-c", script])
        .arg(std::env::current_exe().unwrap())
        .env(ALONE, "");
    assert!(command.status().unwrap().success());
}

pub fn queue() {
    println!("A long queue at another site");
    let federation = federation(8);
    let (home, mut queued) = (federation.asker(), 0);
    let fill = |count: usize| {
        let mut client = federation.net.client(home);
        for index in 0..count {
            let resources = gridlore_model::job::Resources {
                cores: Some(1 + index as u32 % 8),
                ..Default::default()
            };
            let launch =
                Launch { command: vec!["sleep".into(), "9999".into()], ..Launch::default() };
            let machines = Machines::Alike {
                condition: None,
                count: 1,
                may_span: false,
                features: Vec::new(),
            };
            let (limit, begin) = (
                DEFAULT_TIME_LIMIT + Duration::from_secs(60 * (index as u64 % 100)),
                Duration::ZERO,
            );
            client
                .call(Submit {
                    home: None,
                    no_restart: false,
                    wishes: Default::default(),
                    machines,
                    throttle: None,
                    resources,
                    limit,
                    launch,
                    array: None,
                    retries: 0,
                    begin,
                    attached: false,
                })
                .unwrap();
        }
    };
    for size in [10_000, 100_000] {
        let ((), ms) = timed(|| {
            std::thread::scope(|scope| {
                (0..16).for_each(|_| drop(scope.spawn(|| fill((size - queued) / 16))))
            })
        });
        let rate = (size - std::mem::replace(&mut queued, size)) as f64 / ms * 1e3;
        let trial = |trial: usize| {
            let (_, submit) =
                timed(|| output(federation.command(home).args(["submit", "--", "true"])));
            let id = (1 + size / 41 * trial).to_string();
            (submit, timed(|| output(federation.command(home).args(["status", &id]))).1)
        };
        let (submits, statuses): (Vec<f64>, Vec<f64>) = (0..41).map(trial).unzip();
        for (name, times) in [("submit", submits), ("status", statuses)] {
            let figures = format!("{:.1}, at most {:.1}", median(times.clone()), largest(times));
            row(&format!("{name} with {size} jobs queued (ms)"), figures);
        }
        let [runner, home] =
            [0, 1].map(|site| federation.resident_mib(&federation.net.sites()[site]));
        row(
            "  jobs accepted per second; memory of home and site (MiB)",
            format!("{rate:.0}; {home:.0}, {runner:.0}"),
        );
    }
}

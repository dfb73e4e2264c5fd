//! `sim network` and `sim faults`.

use crate::{
    arguments::{SimFaults, SimNetwork},
    console::{Console, Exit, Progress},
    show::table::Table,
};
use gridlore_model::units::format_size;
use gridlore_service::{Context, Error, Result, settings::Settings};
use gridlore_sim::network::{Report, Scenario};
use serde_json::json;
use std::time::Duration;
const MAX_MACHINES: u64 = 2_000_000;
const MAX_TIME: Duration = Duration::from_secs(86_400);

pub fn network(console: &Console, options: SimNetwork) -> Result<Exit> {
    let SimNetwork { peers, machines, time, churn, loss, delay, queries, seed, set, csv } = options;
    let settings = Settings::parse("--set", &set.join("\n"))?.discovery.resolved();
    let sites = |peers: u32| f64::from(peers) * (1.0 + churn * time.as_secs_f64() / 600.0);
    if time.is_zero()
        || time > MAX_TIME
        || delay > Duration::from_secs(60)
        || peers.iter().any(|peers| sites(*peers) * f64::from(machines) > MAX_MACHINES as f64)
    {
        return Err(Error::bad_input(format!(
            "a simulation lasts up to a day, with delays of up to a minute and {MAX_MACHINES} machines in all"
        )));
    }
    let file = super::create(csv.as_deref())?;
    let run = |peers: &u32| {
        let (machines_per_site, queries, settings) =
            (machines as usize, queries as usize, settings.clone());
        let scenario = Scenario {
            peers: *peers as usize,
            machines_per_site,
            time,
            churn,
            loss,
            delay,
            delays_handshakes: true,
            queries,
            seed,
            settings,
        };
        let mut progress = Progress::new(format!("{peers} peers"));
        scenario.run(|done| progress.show(done))
    };
    let reports: Vec<Report> = peers.iter().map(run).collect();
    if let Some(mut writer) = file.map(csv::Writer::from_writer) {
        reports.iter().try_for_each(|report| writer.serialize(report)).doing("write the CSV")?;
        writer.flush().doing("write the CSV")?;
    }
    console.result(|| json!({ "runs": reports }), || table(&reports));
    Ok(Exit::SUCCESS)
}

pub fn faults(console: &Console, SimFaults { seeds, seed }: &SimFaults) -> Result<Exit> {
    let (mut progress, mut events, mut failures) = (Progress::new("seeds".into()), 0, Vec::new());
    for (done, seed) in (0..*seeds).zip(u64::from(*seed)..) {
        match gridlore_sim::faults::run(seed) {
            Ok(count) => events += count,
            Err(cause) => failures.push(format!("seed {seed}: {cause}")),
        }
        progress.show(f64::from(done) / f64::from(*seeds));
    }
    drop(progress);
    let passed = *seeds as usize - failures.len();
    console.result(
        || json!({ "seeds": seeds, "passed": passed, "events": events, "failures": failures }),
        || {
            format!(
                "{}\n{passed} of {seeds} seeds passed, with {events} events",
                failures.join("\n")
            )
            .trim_start()
            .into()
        },
    );
    Ok(if failures.is_empty() { Exit::SUCCESS } else { Exit::FAILURE })
}

fn table(reports: &[Report]) -> String {
    let mut table = Table::new(&[
        ">PEERS",
        ">REPLACED",
        ">RECALL",
        ">COMPLETE",
        ">HOPS",
        ">ASKED",
        ">LATENCY",
        ">STORED",
        ">SENT PER SECOND",
    ]);
    for report in reports {
        table.row(vec![
            report.peers.to_string(),
            report.replaced.to_string(),
            format!("{:.3}%", report.recall * 100.0),
            format!("{:.0}%", report.complete * 100.0),
            format!("{:.1} ({})", report.hops_mean, report.hops_max),
            format!("{:.0}", report.peers_asked_mean),
            format!("{:.0}ms ({:.0}ms)", report.latency_median_ms, report.latency_max_ms),
            format!(
                "{} ({})",
                format_size(report.stored_bytes_mean),
                format_size(report.stored_bytes_max)
            ),
            format!(
                "{} ({})",
                format_size(report.sent_bytes_per_second_mean),
                format_size(report.sent_bytes_per_second_max)
            ),
        ]);
    }
    table.render()
        + "Hops, peers asked and latency are per query, and bytes per peer. The worst case is in parentheses."
}

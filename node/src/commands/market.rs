//! `sim market`.

use crate::{
    arguments::SimMarket,
    console::{Console, Exit, Progress},
    show::table::Table,
};
use gridlore_model::text::counted;
use gridlore_service::{Context, Error, Result};
use gridlore_sim::{
    market::{BROKERS, Comparison, Figures, Market, html},
    trace::Workload,
};
use serde_json::{Value, json};
use std::{
    io::Write,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

pub fn run(console: &Console, options: SimMarket) -> Result<Exit> {
    let SimMarket { logs, sites, days, load, seeds, seed, html: page } = options;
    let logs = (!logs.is_empty())
        .then(|| super::trace::read_logs(console, &logs, &[], false, &[page.as_ref()]))
        .transpose()?;
    let (logs, file) =
        (logs.map(|logs| Workload::new(logs, None, 1.0)), super::create(page.as_deref())?);
    let days = days.unwrap_or(if logs.is_some() { 21.0 } else { 3.0 });
    let market = |seed| {
        logs.as_ref().map_or_else(
            || Market::synthetic(sites.into(), days, load, seed),
            |logs| Market::of_logs(logs, days, load, seed),
        )
    };
    let (next, done) =
        (AtomicU64::new(0), Mutex::new((Progress::new(counted(seeds, "seed")), Vec::new())));
    let work = || {
        while let Some(offset) =
            Some(next.fetch_add(1, Ordering::Relaxed)).filter(|offset| *offset < seeds.into())
        {
            let figures = market(u64::from(seed) + offset).compare();
            let (progress, runs) = &mut *done.lock().expect("no other thread has panicked");
            runs.push((offset, figures));
            progress.show(runs.len() as f64 / f64::from(seeds));
        }
    };
    std::thread::scope(|scope| {
        (0..std::thread::available_parallelism().map_or(1, usize::from))
            .for_each(|_| _ = scope.spawn(work))
    });
    let (_, mut runs) =
        done.into_inner().map_err(|_| Error::failed("the simulation has failed"))?;
    runs.sort_by_key(|(offset, _)| *offset);
    let comparison = Comparison::new(runs.into_iter().map(|(_, figures)| figures).collect(), days);
    let work =
        if logs.is_some() { "the logs' work".into() } else { counted(sites, "synthetic site") };
    let setting = format!(
        "Means over {}, for {days} days of {work} at a load of {load}.",
        counted(seeds, "seed")
    );
    file.map(|mut file| file.write_all(html(&comparison, &setting).as_bytes()))
        .transpose()
        .doing("write the report")?;
    let by_broker = |all: &[Figures; 3]| {
        Value::Object(
            BROKERS
                .iter()
                .zip(all)
                .map(|(name, figures)| (name.to_string(), json!(figures)))
                .collect(),
        )
    };
    let json = || json!({ "seeds": seeds, "days": days, "load": load, "brokers": by_broker(&comparison.means), "runs": comparison.runs.iter().map(by_broker).collect::<Value>() });
    console.result(json, || Table::of(comparison.table()).render() + &setting);
    Ok(Exit::SUCCESS)
}

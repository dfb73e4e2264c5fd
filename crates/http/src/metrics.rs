//! A site's figures, in Prometheus' text format.

use crate::reply::{Asker, Outcome};
use axum::{http::header, response::IntoResponse};

pub async fn answer(Asker { peer, .. }: Asker) -> Outcome {
    let info = peer.info().await;
    let load = peer
        .loads(vec![info.name.clone()], &mut Vec::new())
        .await
        .into_values()
        .next()
        .unwrap_or_default();
    let figures = [
        ("members", "Sites in the federation", info.members.len() as f64),
        ("connected_peers", "Sites that this one has a connection to", info.connected as f64),
        ("described_machines", "Machines that this site describes", info.machines as f64),
        ("published", "1 if all that this site describes is published", info.published.into()),
        ("paused", "1 if no guest starts here", load.pause.is_some().into()),
        ("stored_bytes", "What this site holds for the DHT", info.stored_bytes as f64),
        ("sent_bytes_total", "What it has sent to other sites", info.sent_bytes as f64),
        ("cores", "Cores that run jobs", load.cores[1] as f64),
        ("used_cores", "Cores in use, by jobs or outside gridlore", load.cores[0] as f64),
        ("gpus", "GPUs that run jobs", load.gpus[1] as f64),
        ("used_gpus", "GPUs in use, by jobs or outside gridlore", load.gpus[0] as f64),
        ("running_jobs", "Jobs that run here", load.running as f64),
        ("queued_jobs", "Jobs that queue here", load.queued as f64),
        ("price_level", "What the listed prices are multiplied by", load.price_level),
    ];
    let lines = figures.map(|(name, help, value)| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        format!("# HELP gridlore_{name} {help}.\n# TYPE gridlore_{name} {kind}\ngridlore_{name} {value}\n")
    });
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], lines.concat())
        .into_response())
}

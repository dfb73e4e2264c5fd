//! Running a site's peer, and asking how it and the others are.

use crate::{
    console::{Console, Exit},
    show::table,
};
use gridlore_model::{
    text::{counted, some_of},
    units::format_size,
};
use gridlore_service::{
    Client, Context, Folder, Peer, Result,
    api::{Finding, GetInfo, Level},
    json,
};
use serde_json::json;
use std::time::Duration;
use tokio::signal::unix::{SignalKind, signal};

/// More threads than this only cost memory.
const MAX_THREADS: usize = 4;

pub fn node(console: &Console, folder: &Folder) -> Result<Exit> {
    use tracing_subscriber::{filter::Targets, prelude::*};
    let levels =
        std::env::var("GRIDLORE_LOG").ok().and_then(|levels| levels.parse::<Targets>().ok());
    let levels = levels.unwrap_or(
        Targets::new().with_target("gridlore", tracing_subscriber::filter::LevelFilter::INFO),
    );
    tracing_subscriber::registry()
        .with(tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false))
        .with(levels)
        .init();

    let threads = std::thread::available_parallelism().map_or(1, usize::from).clamp(2, MAX_THREADS);
    crate::allocator::restrain(threads);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(threads)
        .enable_all()
        .build()
        .doing("start")?;
    let outcome = runtime.block_on(async {
        let [mut interrupt, mut terminate] = [signal(SignalKind::interrupt()).doing("start")?, signal(SignalKind::terminate()).doing("start")?];
        let mut running = Peer::start(folder).await?;
        if let Some([http, ldap]) = running.doors.take() {
            tokio::spawn(gridlore_http::serve(running.peer.clone(), http));
            tokio::spawn(gridlore_ldap::serve(running.peer.clone(), ldap));
        }
        let info = running.peer.info().await;
        console.result(|| json::info(&info), String::new);
        console.note(&format!("{} is serving {} at {}", info.name, counted(info.machines, "machine"), info.addresses.join(", ")));
        if let Err(cause) = &info.confinement {
            console.warn(&[format!("this host cannot confine jobs, so it runs only those of this account, unconfined: {cause}")]);
        }
        running.serve_until(async { tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} } }).await
    });
    runtime.shutdown_timeout(Duration::from_millis(200));
    outcome.map(|()| Exit::SUCCESS)
}

pub fn info(console: &Console, folder: &Folder) -> Result<Exit> {
    let info = Client::new(folder).call(GetInfo)?;
    console.result(
        || json::info(&info),
        || {
            let others = info.members.iter().filter(|member| **member != info.name);
            let sources = info.sources.iter().map(|(name, files)| {
                if *files == 1 { name.clone() } else { format!("{name} ({files} files)") }
            });
            let confinement = info
                .confinement
                .as_ref()
                .map_or_else(|cause| format!("not confined: {cause}"), |()| "confined".into());
            table::pairs(&[
                (
                    "name",
                    format!(
                        "{}{}",
                        info.name,
                        if info.revoked.contains(&info.name) {
                            ", which has been revoked"
                        } else {
                            ""
                        }
                    ),
                ),
                ("federation", info.federation.clone()),
                ("address", info.addresses.join(", ")),
                ("http", info.http.clone().unwrap_or_default()),
                ("ldap", info.ldap.clone()),
                (
                    "peers",
                    if info.members.len() == 1 {
                        "none yet".into()
                    } else {
                        format!(
                            "{} ({} connected): {}",
                            info.members.len() - 1,
                            info.connected,
                            some_of(others, 12)
                        )
                    },
                ),
                ("admins", some_of(&info.admins, 12)),
                (
                    "machines",
                    format!(
                        "{}, {}",
                        info.machines,
                        if info.is_client {
                            "as a client"
                        } else if info.published {
                            "published"
                        } else {
                            "being published"
                        }
                    ),
                ),
                ("sources", some_of(sources, 12)),
                ("guests", super::autonomy::list(&info.guests)),
                ("paused", info.pause.clone().unwrap_or_default()),
                ("outside use", info.outside.join(", ")),
                ("banned", some_of(&info.banned, 20)),
                ("drained", some_of(&info.drained, 20)),
                ("jobs", format!("{} running here, {confinement}", info.running_jobs)),
                ("of", some_of(&info.users, 12)),
                ("stored", format!("{} for the DHT", format_size(info.stored_bytes))),
                ("sent", format_size(info.sent_bytes)),
            ])
        },
    );
    Ok(Exit::SUCCESS)
}

pub fn doctor(console: &Console, folder: &Folder) -> Exit {
    let findings = gridlore_service::doctor::examine(folder);
    let is_healthy = findings.iter().all(|finding| finding.level != Level::Error);
    let line = |Finding { level, says, fix }: &Finding| {
        let label = ["ok", "warning", "error"][*level as usize];
        format!(
            "{label:8} {says}\n{}",
            fix.as_ref().map(|fix| format!("{:8} -> {fix}\n", "")).unwrap_or_default()
        )
    };
    console.result(
        || json!({ "healthy": is_healthy, "findings": findings }),
        || findings.iter().map(line).collect(),
    );
    if is_healthy { Exit::SUCCESS } else { Exit::FAILURE }
}

pub fn list(console: &Console, folder: &Folder) -> Result<Exit> {
    let sites = Client::new(folder).call(gridlore_service::api::ListSites)?;
    console.result(|| json::sites(&sites), || crate::show::sites::table(&sites.sites));
    Ok(console.gaps(&sites.coverage.gaps))
}

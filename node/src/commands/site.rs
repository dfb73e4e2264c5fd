//! Making, running and administering a site.

use crate::{
    arguments::NewSite,
    console::{Console, Exit},
    show::{machines, table},
};
use gridlore_model::{
    SiteName,
    policy::Guests,
    text::{counted, some_of},
    units::{format_duration, format_size},
};
use gridlore_service::{
    Client, Context, Folder, Peer, Result,
    api::{Finding, GetInfo, Invite, Level, Promote, Revoke, SetGuests},
    json, settings,
    setup::{self, Made},
};
use serde_json::json;
use std::time::Duration;
use tokio::signal::unix::{SignalKind, signal};

/// More threads than this only cost memory.
const MAX_THREADS: usize = 4;

fn options(NewSite { listen, advertise }: &NewSite) -> setup::Options {
    let listen = listen.map(|listen| settings::one("network", "listen", listen.to_string()));
    let advertise =
        (!advertise.is_empty()).then(|| settings::one("network", "advertise", advertise.clone()));
    setup::Options {
        settings: listen.into_iter().chain(advertise).collect(),
        describe_host: true,
        knock: true,
    }
}

fn report(console: &Console, folder: &Folder, made: &Made, headline: String) -> Exit {
    let json = || json!({ "name": made.name, "dir": folder.path(), "addresses": made.addresses, "peers": made.others });
    console.result(json, || {
        let mut rows = vec![
            ("folder", folder.path().display().to_string()),
            ("address", made.addresses.join(", ")),
        ];
        rows.extend(made.host.iter().map(|host| ("this host", machines::one_line(host))));
        format!("{headline}\n{}Start its peer with `gridlore node`.", table::pairs(&rows))
    });
    Exit::SUCCESS
}

pub fn init(console: &Console, folder: &Folder, name: SiteName, new: &NewSite) -> Result<Exit> {
    let made = setup::init(folder, name, &options(new))?;
    Ok(report(
        console,
        folder,
        &made,
        format!("Founded a federation, with the site {}.", made.name),
    ))
}

pub fn join(
    console: &Console,
    folder: &Folder,
    token: &str,
    (is_client, home): (bool, Option<SiteName>),
    new: &NewSite,
) -> Result<Exit> {
    let mut options = options(new);
    options.settings.extend(is_client.then(|| settings::one("network", "client", true)));
    options.settings.extend(home.map(|home| settings::one("jobs", "home", home.as_str())));
    let made = setup::join(folder, &super::argument_or_input(token)?, &options)?;
    if made.others == 0 {
        console.warn(&["no member answered; the site joins when its peer reaches one, which must be before the invitation expires"]);
        return Ok(report(console, folder, &made, format!("Made the site {}.", made.name)));
    }
    Ok(report(
        console,
        folder,
        &made,
        format!("Joined {} as {}.", counted(made.others, "site"), made.name),
    ))
}

pub fn invite(
    console: &Console,
    folder: &Folder,
    name: SiteName,
    valid_for: Duration,
) -> Result<Exit> {
    let token = Client::new(folder).call(Invite { name: name.clone(), valid_for })?;
    console.result(|| json!({ "name": name, "token": token }), || token.clone());
    if !console.json {
        console.note(&format!("Run `gridlore join TOKEN` at {name} within {}. Keep it secret: it admits whoever uses it first.", format_duration(valid_for)));
    }
    Ok(Exit::SUCCESS)
}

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

pub fn set_guests(
    console: &Console,
    folder: &Folder,
    allow: Vec<Guests>,
    deny: Vec<Guests>,
) -> Result<Exit> {
    let mut client = Client::new(folder);
    let named = allow.clone();
    let guests = client.call(SetGuests { allow, deny })?;
    super::autonomy::warn_of_strangers(console, &mut client, &named);
    console.result(
        || json!({ "guests": guests }),
        || format!("Guests who may run jobs here: {}", super::autonomy::list(&guests)),
    );
    Ok(Exit::SUCCESS)
}

pub fn promote(console: &Console, folder: &Folder, name: SiteName) -> Result<Exit> {
    Client::new(folder).call(Promote(name.clone()))?;
    console.result(|| json!({ "promoted": name }), || format!("{name} is an admin."));
    Ok(Exit::SUCCESS)
}

pub fn revoke(
    console: &Console,
    folder: &Folder,
    name: SiteName,
    invitation: bool,
) -> Result<Exit> {
    Client::new(folder).call(Revoke { name: name.clone(), invitation })?;
    console.result(
        || json!({ "revoked": name }),
        || format!("{name} is revoked, and its name cannot be used again."),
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

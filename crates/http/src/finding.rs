//! Machines, terms and sites.

use crate::reply::{Asker, Failure, Outcome, ok, time_allowed};
use axum::{
    Router,
    body::Bytes,
    extract::{Path, Query},
    routing::{get, post},
};
use gridlore_formats::Source;
use gridlore_model::{
    job::DEFAULT_TIME_LIMIT,
    topology::{Link, Place},
};
use gridlore_service::{
    Error, Peer,
    api::{Find, FindFree, FindGroups, GetAccounts, GetInfo, ListSites, Terms},
    json,
};
use serde::Deserialize;
use serde_json::{Value, json};
use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

pub fn routes() -> Router<Arc<Peer>> {
    Router::new()
        .route("/info", get(async |asker: Asker| ok(&json::info(&asker.call(GetInfo).await?))))
        .route("/machines", get(machines))
        .route("/groups", post(groups))
        .route("/terms", get(terms))
        .route("/sites", get(async |asker: Asker| ok(&json::sites(&asker.call(ListSites).await?))))
        .route("/sites/{name}/calendar", get(calendar))
        .route("/links", get(links))
        .route(
            "/ledger",
            get(async |asker: Asker| ok(&json::ledger(&asker.call(GetAccounts).await?))),
        )
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct MachinesQuery {
    #[serde(rename = "where")]
    condition: Option<String>,
    limit: Option<u64>,
    #[serde(default)]
    why: bool,
    #[serde(default)]
    free: bool,
}

async fn machines(
    asker: Asker,
    Query(MachinesQuery { condition, limit, why, free }): Query<MachinesQuery>,
) -> Outcome {
    let condition = condition.unwrap_or("Machine".into());
    ok(&json::Found(&match free {
        true if why => Err(Error::bad_input("give `free` or `why`, not both"))?,
        true => {
            asker
                .call(FindFree {
                    condition,
                    limit,
                    resources: Default::default(),
                    time: DEFAULT_TIME_LIMIT,
                })
                .await?
        }
        false => asker.peer.find(Find { condition, limit, why, trace: false }).await?,
    }))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct GroupsQuery {
    timeout: Option<std::num::NonZeroU32>,
}

async fn groups(
    asker: Asker,
    Query(GroupsQuery { timeout }): Query<GroupsQuery>,
    request: Bytes,
) -> Outcome {
    let request = FindGroups {
        request: Source::new("request", request),
        within: time_allowed(timeout),
        trace: false,
    };
    ok(&json::Groups(&asker.call(request).await?))
}

#[derive(Deserialize)]
struct TermsQuery {
    #[serde(default)]
    text: String,
}

async fn terms(asker: Asker, Query(TermsQuery { text }): Query<TermsQuery>) -> Outcome {
    let answer = asker.call(Terms(text)).await?;
    ok(
        &json!({ "complete": answer.coverage.is_complete(), "named": answer.named, "terms": answer.entries }),
    )
}

async fn links(asker: Asker) -> Outcome {
    let place = |place: &Place| match place {
        Place::Site(site) => site.to_string(),
        Place::Fabric(term) | Place::Backbone(term) => term.to_string(),
    };
    let link = |Link { from, to, quality }: &Link| json!({ "from": place(from), "to": place(to), "bandwidth": quality.bandwidth, "latency": quality.latency });
    ok(&json!({ "links": asker.peer.links().await.iter().map(link).collect::<Value>() }))
}

async fn calendar(asker: Asker, Path(site): Path<String>) -> Outcome {
    let (table, now) = (
        asker.peer.timetable(&asker.caller, &site).await.map_err(Failure::of_lookup)?,
        SystemTime::now(),
    );
    let instant = |seconds: f64| {
        let distance = Duration::try_from_secs_f64(seconds.abs().min(1e9)).unwrap_or_default();
        json::instant(if seconds < 0.0 { now - distance } else { now + distance })
    };
    let bookings = table.bookings.iter().map(|booking| {
        let (job, user) = booking.job.as_ref().map(|(job, user)| (job.to_string(), user.to_string())).unzip();
        json!({ "machine": booking.machine, "state": booking.standing, "start": instant(booking.span[0]), "end": instant(booking.span[1]), "cores": booking.cores, "gpus": booking.gpus, "job": job, "user": user })
    });
    ok(
        &json!({ "complete": table.is_whole, "now": instant(0.0), "queued": table.queued, "bookings": bookings.collect::<Value>() }),
    )
}

//! Tokens, and what a site's admin changes.

use crate::reply::{Asker, Outcome, body, ok};
use axum::{
    Router,
    body::Bytes,
    extract::Path,
    routing::{delete, get, post, put},
};
use gridlore_formats::Source;
use gridlore_model::policy::Guests;
use gridlore_service::{
    Error, Peer,
    api::{
        Examine, GetInfo, ListTokens, Load, Loaded, Pause, RevokeToken, SetBanned, SetDrained,
        SetGuests, Unload,
    },
    json,
};
use serde::Deserialize;
use serde_json::{Value, json};
use std::{sync::Arc, time::Duration};

pub fn routes() -> Router<Arc<Peer>> {
    let load = async |asker: Asker, Path(name): Path<String>, bytes: Bytes| {
        loaded(asker.call(Load(vec![Source::new(&name, bytes)])).await?)
    };
    let unload = async |asker: Asker, Path(name)| loaded(asker.look_up(Unload(name)).await?);
    let revoke = async |asker: Asker, Path(id)| {
        ok(&asker.look_up(RevokeToken(id)).await.map(|()| json!({}))?)
    };
    Router::new()
        .route("/sources/{name}", put(load).delete(unload))
        .route("/policy", post(policy))
        .route("/pause", put(pause).delete(async |asker: Asker| after(&asker, Pause::End).await))
        .route("/doctor", get(async |asker: Asker| ok(&json!({ "findings": asker.call(Examine).await? }))))
        .route("/tokens", get(async |asker: Asker| ok(&json!({ "tokens": asker.call(ListTokens).await?.iter().map(json::token).collect::<Value>() }))))
        .route("/tokens/{id}", delete(revoke))
}

fn loaded(loaded: Loaded) -> Outcome {
    ok(
        &json!({ "machines": loaded.machines, "warnings": loaded.warnings.iter().map(ToString::to_string).collect::<Value>() }),
    )
}

async fn after(asker: &Asker, change: Pause) -> Outcome {
    asker.call(change).await?;
    ok(&json::info(&asker.call(GetInfo).await?))
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Pausing {
    now: bool,
    seconds: Option<u32>,
}

async fn pause(asker: Asker, bytes: Bytes) -> Outcome {
    let Pausing { now, seconds } = body(&bytes)?;
    after(
        &asker,
        Pause::Begin {
            lasting: seconds.map(|seconds| Duration::from_secs(seconds.into())),
            is_now: now,
            grace: None,
        },
    )
    .await
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Policy {
    allow: Vec<String>,
    deny: Vec<String>,
    ban: Vec<String>,
    unban: Vec<String>,
    drain: Vec<String>,
    undrain: Vec<String>,
}

async fn policy(asker: Asker, bytes: Bytes) -> Outcome {
    let Policy { allow, deny, ban, unban, drain, undrain } = body(&bytes)?;
    let guests = |names: Vec<String>| {
        names
            .iter()
            .map(|name| name.parse::<Guests>().map_err(Error::bad_input))
            .collect::<Result<Vec<_>, _>>()
    };
    let (allow, deny, bans) =
        (guests(allow)?, guests(deny)?, [(guests(ban)?, true), (guests(unban)?, false)]);
    asker.call(SetGuests { allow, deny }).await?;
    for (who, is_on) in bans.into_iter().filter(|(who, _)| !who.is_empty()) {
        asker.call(SetBanned(who, is_on)).await?;
    }
    for (machines, is_on) in
        [(drain, true), (undrain, false)].into_iter().filter(|(machines, _)| !machines.is_empty())
    {
        asker.call(SetDrained(machines, is_on)).await?;
    }
    ok(&json::info(&asker.call(GetInfo).await?))
}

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
use std::{collections::HashMap, sync::Arc};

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
        Pause::Begin { lasting: seconds.map(crate::jobs::seconds), is_now: now, grace: None },
    )
    .await
}

#[derive(Deserialize, PartialEq, Eq, Hash)]
#[serde(rename_all = "lowercase")]
enum Change {
    Allow,
    Deny,
    Ban,
    Unban,
    Drain,
    Undrain,
}

/// A request makes one change, so that it is made whole or not at all.
async fn policy(asker: Asker, bytes: Bytes) -> Outcome {
    let changes = Vec::from_iter(body::<HashMap<Change, Vec<String>>>(&bytes)?);
    let Ok([(change, names)]) = <[_; 1]>::try_from(changes) else {
        return Err(
            Error::bad_input("give one of allow, deny, ban, unban, drain and undrain").into()
        );
    };
    let guests = || {
        names
            .iter()
            .map(|name| name.parse().map_err(Error::bad_input))
            .collect::<Result<Vec<Guests>, _>>()
    };
    match change {
        Change::Allow => _ = asker.call(SetGuests { allow: guests()?, deny: Vec::new() }).await?,
        Change::Deny => _ = asker.call(SetGuests { allow: Vec::new(), deny: guests()? }).await?,
        Change::Ban | Change::Unban => {
            _ = asker.call(SetBanned(guests()?, change == Change::Ban)).await?
        }
        Change::Drain | Change::Undrain => {
            _ = asker.call(SetDrained(names, change == Change::Drain)).await?
        }
    }
    ok(&json::info(&asker.call(GetInfo).await?))
}

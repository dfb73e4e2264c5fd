//! The paths of GA4GH TES 1.1.

use crate::{Failure, Outcome, ok, reply::Asker};
use axum::{
    Router,
    body::Bytes,
    extract::{Path, RawQuery},
    routing::get,
};
use gridlore_service::{
    Error, Peer,
    tes::model::{Listing, View},
};
use serde::de::DeserializeOwned;
use serde_json::json;
use std::sync::Arc;

pub fn routes() -> Router<Arc<Peer>> {
    Router::new()
        .route("/service-info", get(async |Asker { peer, .. }: Asker| ok(&peer.tes_info())))
        .route("/tasks", get(list).post(create))
        .route("/tasks/{id}", get(one).post(cancel))
}

fn listing(query: Option<String>) -> Result<Listing, Error> {
    fn named<T: DeserializeOwned>(name: &str, value: &str) -> Result<T, Error> {
        serde_json::from_value(value.into())
            .map_err(|error| Error::bad_input(format!("`{name}`: {error}")))
    }
    let (mut listing, mut values) = (Listing::default(), Vec::new());
    for (name, value) in url::form_urlencoded::parse(query.unwrap_or_default().as_bytes()) {
        match &*name {
            "name_prefix" => listing.name_prefix = value.into(),
            "state" => listing.state = Some(named(&name, &value)?),
            "view" => listing.view = named(&name, &value)?,
            "tag_key" => listing.tags.push((value.into(), String::new())),
            "tag_value" => values.push(value.into_owned()),
            "page_size" => {
                listing.page_size =
                    Some(value.parse().map_err(|_| Error::bad_input("`page_size` is a number"))?)
            }
            "page_token" => listing.page_token = value.into(),
            _ => {}
        }
    }
    listing.tags.iter_mut().zip(values).for_each(|(tag, value)| tag.1 = value);
    Ok(listing)
}

fn unknown() -> Failure {
    Failure::missing("there is no such task of yours")
}

async fn list(Asker { peer, caller, .. }: Asker, RawQuery(query): RawQuery) -> Outcome {
    ok(&peer.tes_list(&caller, listing(query)?).await?)
}

async fn create(Asker { peer, caller, .. }: Asker, body: Bytes) -> Outcome {
    let task = serde_json::from_slice(&body)
        .map_err(|error| Error::bad_input(format!("this is no TES task: {error}")))?;
    // It is finished even if the client leaves, so that no job is without its task.
    let id = tokio::spawn(async move { peer.tes_create(&caller, task).await })
        .await
        .map_err(Error::failed)??;
    ok(&json!({ "id": id.to_string() }))
}

async fn one(
    Asker { peer, caller, .. }: Asker,
    Path(id): Path<String>,
    RawQuery(query): RawQuery,
) -> Outcome {
    let view: View = listing(query)?.view;
    ok(&peer.tes_get(&caller, &id, view).await?.ok_or_else(unknown)?)
}

async fn cancel(Asker { peer, caller, .. }: Asker, Path(id): Path<String>) -> Outcome {
    let is_known =
        peer.tes_cancel(&caller, id.strip_suffix(":cancel").ok_or_else(unknown)?).await?;
    if is_known { ok(&json!({})) } else { Err(unknown()) }
}

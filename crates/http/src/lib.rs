//! HTTP, as a thin layer over the peer's API. Every request needs the site's bearer token.

use axum::{
    Router,
    extract::{Query, Request, State, rejection::QueryRejection},
    http::{StatusCode, header},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::get,
    serve::ListenerExt,
};
use gridlore_service::{Error, ErrorKind, Peer, api::Find, json};
use serde::Deserialize;
use std::sync::Arc;
use subtle::ConstantTimeEq;

pub async fn serve(peer: Arc<Peer>, listener: std::net::TcpListener) -> std::io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener =
        tokio::net::TcpListener::from_std(listener)?.tap_io(|stream| _ = stream.set_nodelay(true));
    let routes = Router::new()
        .route("/api/v1/machines", get(machines))
        .fallback(async || failure(StatusCode::NOT_FOUND, "there is nothing at this path"))
        .layer(middleware::from_fn_with_state(peer.clone(), authorize));
    axum::serve(listener, routes.with_state(peer)).await
}

fn reply(status: StatusCode, body: &impl serde::Serialize) -> Response {
    let headers =
        [(header::CONTENT_TYPE, "application/json"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
    (status, headers, serde_json::to_vec(body).unwrap_or_default()).into_response()
}

fn failure(status: StatusCode, message: &str) -> Response {
    reply(status, &serde_json::json!({ "error": message }))
}

async fn authorize(State(peer): State<Arc<Peer>>, request: Request, next: Next) -> Response {
    let credentials = request
        .headers()
        .get(header::AUTHORIZATION)
        .and_then(|value| value.to_str().ok()?.split_once(' '));
    match credentials {
        Some((scheme, token))
            if scheme.eq_ignore_ascii_case("bearer")
                && bool::from(token.trim().as_bytes().ct_eq(peer.token().as_bytes())) =>
        {
            next.run(request).await
        }
        _ => {
            let message = "send the header `Authorization: Bearer TOKEN`; the token is in the site's file `http.token`";
            ([(header::WWW_AUTHENTICATE, "Bearer")], failure(StatusCode::UNAUTHORIZED, message))
                .into_response()
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct MachinesQuery {
    #[serde(rename = "where")]
    condition: Option<String>,
    limit: Option<u64>,
    #[serde(default)]
    why: bool,
}

async fn machines(
    State(peer): State<Arc<Peer>>,
    query: Result<Query<MachinesQuery>, QueryRejection>,
) -> Response {
    let MachinesQuery { condition, limit, why } = match query {
        Ok(Query(query)) => query,
        Err(rejection) => return failure(StatusCode::BAD_REQUEST, &rejection.body_text()),
    };
    match peer
        .find(Find { condition: condition.unwrap_or("Machine".into()), limit, why, trace: false })
        .await
    {
        Ok(answer) => reply(StatusCode::OK, &json::Found(&answer)),
        Err(Error { kind: ErrorKind::BadInput, message }) => {
            failure(StatusCode::BAD_REQUEST, &message)
        }
        Err(Error { kind: ErrorKind::Incomplete, message }) => {
            failure(StatusCode::SERVICE_UNAVAILABLE, &message)
        }
        Err(Error { message, .. }) => failure(StatusCode::INTERNAL_SERVER_ERROR, &message),
    }
}

//! HTTP, as a thin layer over the peer's API. Every request needs the site's bearer token.

mod tes;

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
        .nest("/ga4gh/tes/v1", tes::routes())
        .fallback(async || Failure::missing("there is nothing at this path"))
        .layer(middleware::from_fn_with_state(peer.clone(), authorize));
    axum::serve(listener, routes.with_state(peer)).await
}

struct Failure(StatusCode, String);

type Outcome = Result<Response, Failure>;

impl Failure {
    fn missing(message: &str) -> Self {
        Self(StatusCode::NOT_FOUND, message.into())
    }
}

impl From<Error> for Failure {
    fn from(Error { kind, message }: Error) -> Self {
        let status = match kind {
            ErrorKind::BadInput => StatusCode::BAD_REQUEST,
            ErrorKind::Failed => StatusCode::CONFLICT,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self(status, message)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.0, ok(&serde_json::json!({ "error": self.1 })).ok().unwrap_or_default())
            .into_response()
    }
}

fn ok(body: &impl serde::Serialize) -> Outcome {
    let headers =
        [(header::CONTENT_TYPE, "application/json"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
    Ok((headers, serde_json::to_vec(body).unwrap_or_default()).into_response())
}

async fn authorize(State(peer): State<Arc<Peer>>, mut request: Request, next: Next) -> Response {
    let credentials = request
        .headers()
        .get(header::AUTHORIZATION)
        .and_then(|value| value.to_str().ok()?.split_once(' '));
    match credentials {
        Some((scheme, token))
            if scheme.eq_ignore_ascii_case("bearer")
                && bool::from(token.trim().as_bytes().ct_eq(peer.token().as_bytes())) =>
        {
            request.extensions_mut().insert(peer.own_caller());
            next.run(request).await
        }
        _ => {
            let message = "send the header `Authorization: Bearer TOKEN`; the token is in the site's file `http.token`";
            (
                [(header::WWW_AUTHENTICATE, "Bearer")],
                Failure(StatusCode::UNAUTHORIZED, message.into()),
            )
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
) -> Outcome {
    let Query(MachinesQuery { condition, limit, why }) =
        query.map_err(|rejection| Error::bad_input(rejection.body_text()))?;
    ok(&json::Found(
        &peer
            .find(Find {
                condition: condition.unwrap_or("Machine".into()),
                limit,
                why,
                trace: false,
            })
            .await?,
    ))
}

//! HTTP, as a thin layer over the peer's API. All but the page and the API's description needs a token.

mod access;
mod admin;
mod files;
mod finding;
mod jobs;
mod metrics;
mod reply;
mod sparql;
mod streams;
mod tes;
mod workflows;

use axum::{Router, extract::DefaultBodyLimit, http::header, middleware, routing::get};
use gridlore_service::{Door, IDLE, Peer};
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use reply::{Failure, Outcome, ok};
use std::sync::Arc;

const MAX_BODY_BYTES: usize = 16 << 20;
const FILES: [(&str, &str, &str); 8] = [
    ("/", "text/html", include_str!("../web/index.html")),
    ("/style.css", "text/css", include_str!("../web/style.css")),
    ("/main.js", "text/javascript", include_str!("../web/main.js")),
    ("/parts.js", "text/javascript", include_str!("../web/parts.js")),
    ("/finding.js", "text/javascript", include_str!("../web/finding.js")),
    ("/sites.js", "text/javascript", include_str!("../web/sites.js")),
    ("/jobs.js", "text/javascript", include_str!("../web/jobs.js")),
    ("/openapi.json", "application/json", include_str!("../openapi.json")),
];

pub async fn serve(peer: Arc<Peer>, door: Door) {
    let guarded = Router::new()
        .nest(
            "/api/v1",
            finding::routes()
                .merge(jobs::routes())
                .merge(workflows::routes())
                .merge(admin::routes()),
        )
        .nest("/ga4gh/tes/v1", tes::routes())
        .route("/sparql", get(sparql::answer).post(sparql::answer))
        .route("/metrics", get(metrics::answer))
        .fallback(async || Failure::missing("there is nothing at this path"))
        .layer(middleware::from_fn_with_state(peer.clone(), access::authorize));
    let routes = FILES.into_iter().fold(guarded, |routes, (path, kind, text)| {
        routes.route(
            path,
            get(async move || ([(header::CONTENT_TYPE, format!("{kind}; charset=utf-8"))], text)),
        )
    });
    let routes = routes
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(middleware::from_fn(access::guard));
    let service = TowerToHyperService::new(routes.with_state(peer));
    door.serve(move |stream| {
        let mut protocol = http1::Builder::new();
        protocol.timer(TokioTimer::new()).header_read_timeout(IDLE);
        protocol.serve_connection(TokioIo::new(stream), service.clone())
    })
    .await
}

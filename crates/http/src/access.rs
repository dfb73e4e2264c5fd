//! Who may ask, and what every reply carries.

use crate::reply::{Asker, Failure};
use axum::{
    extract::{Request, State},
    http::{HeaderValue, Method, StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use gridlore_service::Peer;
use headers::{
    Authorization, HeaderMapExt,
    authorization::{Basic, Bearer},
};
use std::sync::Arc;

/// They take a body, but change nothing.
const QUESTIONS: [&str; 2] = ["/sparql", "/api/v1/groups"];

fn header_of(request: &Request, name: header::HeaderName) -> Option<&str> {
    request.headers().get(name).map(|value| value.to_str().unwrap_or_default())
}

/// A bearer token, or the password of basic authentication.
fn token(request: &Request) -> Option<String> {
    let headers = request.headers();
    let bearer = headers.typed_get::<Authorization<Bearer>>().map(|bearer| bearer.token().into());
    bearer.or_else(|| {
        headers.typed_get::<Authorization<Basic>>().map(|basic| basic.password().into())
    })
}

pub async fn authorize(
    State(peer): State<Arc<Peer>>,
    mut request: Request,
    next: Next,
) -> Response {
    let given = token(&request);
    let Some((token, (caller, is_read_only))) =
        given.as_deref().and_then(|token| Some((Arc::from(token), peer.authenticate(token)?)))
    else {
        let cause = match given {
            Some(_) => "this token is not this site's, or has expired or been revoked",
            None => "send the header `Authorization: Bearer TOKEN`",
        };
        let message = format!("{cause}; `gridlore token create` makes one");
        return (
            [(header::WWW_AUTHENTICATE, "Bearer")],
            Failure(StatusCode::UNAUTHORIZED, message),
        )
            .into_response();
    };
    if is_read_only
        && ![Method::GET, Method::HEAD].contains(request.method())
        && !QUESTIONS.contains(&request.uri().path())
    {
        return Failure(StatusCode::FORBIDDEN, "this token can only read".into()).into_response();
    }
    request.extensions_mut().insert(Asker { peer, caller, token });
    next.run(request).await
}

/// Turns other web origins away, and gives the framework's own errors our form.
pub async fn guard(request: Request, next: Next) -> Response {
    let is_own = |origin: &str| {
        origin
            .split_once("://")
            .is_some_and(|(_, host)| Some(host) == header_of(&request, header::HOST))
    };
    let mut response = match header_of(&request, header::ORIGIN).is_none_or(is_own) {
        true => next.run(request).await,
        false => Failure(StatusCode::FORBIDDEN, "pages of other origins are not served".into())
            .into_response(),
    };
    if response.status().is_client_error()
        && response
            .headers()
            .get(header::CONTENT_TYPE)
            .is_none_or(|kind| kind != "application/json")
    {
        let (parts, body) = response.into_parts();
        let said = axum::body::to_bytes(body, 1 << 16).await.unwrap_or_default();
        let message = match parts.status {
            StatusCode::PAYLOAD_TOO_LARGE => {
                format!("a request's body has at most {} MiB", crate::MAX_BODY_BYTES >> 20)
            }
            status if said.is_empty() => status.to_string(),
            _ => String::from_utf8_lossy(&said).into(),
        };
        response = Failure(parts.status, message).into_response();
        response.headers_mut().extend(
            parts.headers.get(header::ALLOW).map(|methods| (header::ALLOW, methods.clone())),
        );
    }
    let headers = [
        (
            header::CONTENT_SECURITY_POLICY,
            "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
        ),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

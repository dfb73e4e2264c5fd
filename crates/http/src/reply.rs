//! Reading requests and writing replies. Every error is a JSON object with `error`.

use axum::{
    extract::FromRequestParts,
    http::{StatusCode, header, request::Parts},
    response::{IntoResponse, Response},
};
use gridlore_service::{Caller, Error, ErrorKind, Peer, api::Call};
use serde::de::DeserializeOwned;
use std::{sync::Arc, time::Duration};

pub struct Failure(pub StatusCode, pub String);

pub type Outcome = Result<Response, Failure>;

impl Failure {
    pub fn missing(message: &str) -> Self {
        Self(StatusCode::NOT_FOUND, message.into())
    }

    /// Bad input then means that there is no such thing.
    pub fn of_lookup(error: Error) -> Self {
        if error.kind == ErrorKind::BadInput { Self::missing(&error.message) } else { error.into() }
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

pub fn ok(body: &impl serde::Serialize) -> Outcome {
    Ok(([(header::CONTENT_TYPE, "application/json")], gridlore_service::json::encode(body))
        .into_response())
}

pub fn body<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    let mut reader = serde_json::Deserializer::from_slice(bytes);
    let value = serde_path_to_error::deserialize(&mut reader).map_err(|error| error.to_string());
    value
        .and_then(|value| reader.end().map(|()| value).map_err(|error| error.to_string()))
        .map_err(|error| Error::bad_input(format!("the request's body: {error}")))
}

/// How long a query may take, from its `timeout` in seconds.
pub fn time_allowed(timeout: Option<std::num::NonZeroU32>) -> Duration {
    Duration::from_secs(timeout.map_or(10, |seconds| seconds.get().into()))
}
/// The peer, and who is asking.
#[derive(Clone)]
pub struct Asker {
    pub peer: Arc<Peer>,
    pub caller: Caller,
    pub token: Arc<str>,
}

impl Asker {
    pub async fn call<C: Call>(&self, request: C) -> Result<C::Reply, Error> {
        self.peer.call(&self.caller, request).await
    }

    /// For a request whose only input is an id.
    pub async fn look_up<C: Call>(&self, request: C) -> Result<C::Reply, Failure> {
        self.call(request).await.map_err(Failure::of_lookup)
    }

    /// A stream ends when its token is revoked.
    pub fn is_still_welcome(&self) -> bool {
        self.peer.authenticate(&self.token).is_some()
    }
}

impl<S: Sync> FromRequestParts<S> for Asker {
    type Rejection = StatusCode;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, StatusCode> {
        parts.extensions.remove().ok_or(StatusCode::UNAUTHORIZED)
    }
}

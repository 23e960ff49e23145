//! Errors, in OpenAI's shape.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use tensorkiln::engine::Error;

pub type Result<T> = std::result::Result<T, Failure>;

#[derive(Debug)]
pub struct Failure {
    status: StatusCode,
    message: String,
    parameter: Option<String>,
    code: Option<&'static str>,
}

impl Failure {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Failure {
            status,
            message: message.to_string(),
            parameter: None,
            code: None,
        }
    }

    pub fn parameter(name: &str, reason: impl std::fmt::Display) -> Self {
        let failure = Failure::new(StatusCode::BAD_REQUEST, format!("`{name}`: {reason}"));
        Failure {
            parameter: Some(name.into()),
            ..failure
        }
    }

    pub fn json(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"message": self.message, "type": kind, "param": self.parameter, "code": self.code})
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::TooLong { .. } | Error::Request(_) | Error::Template(_) => {
                StatusCode::BAD_REQUEST
            }
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        if status.is_server_error() {
            tracing::warn!("a request failed: {error}");
        }
        let code = matches!(error, Error::TooLong { .. }).then_some("context_length_exceeded");
        Failure {
            code,
            ..Failure::new(status, error)
        }
    }
}

impl From<tensorkiln::Error> for Failure {
    fn from(error: tensorkiln::Error) -> Self {
        match error {
            tensorkiln::Error::Engine(error) => error,
            tensorkiln::Error::Request(reason) => Error::Request(reason),
            other => Error::Model(other.to_string()),
        }
        .into()
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.status, Json(json!({"error": self.json()}))).into_response()
    }
}

//! ACME's error documents (RFC 8555, 6.7).

use std::fmt::Display;
use std::time::Duration;

use hyper::StatusCode;
use hyper::header::{ALLOW, HeaderName, RETRY_AFTER};
use qshield_base::text::sanitize;
use serde_json::{Value, json};

/// Part of a detail is the client's own text.
const MAX_DETAIL_CHARS: usize = 500;

pub(super) type Result<T> = std::result::Result<T, Problem>;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Problem {
    pub(super) status: StatusCode,
    /// The last part of its URN.
    pub(super) kind: &'static str,
    pub(super) detail: String,
    pub(super) header: Option<(HeaderName, String)>,
}

impl Problem {
    pub(super) fn new(kind: &'static str, detail: impl Display) -> Self {
        let status = match kind {
            "unauthorized" | "orderNotReady" | "incorrectResponse" => StatusCode::FORBIDDEN,
            "rateLimited" => StatusCode::TOO_MANY_REQUESTS,
            "serverInternal" => StatusCode::INTERNAL_SERVER_ERROR,
            _ => StatusCode::BAD_REQUEST,
        };
        Self { status, kind, detail: sanitize(&detail.to_string(), MAX_DETAIL_CHARS), header: None }
    }

    pub(super) fn malformed(detail: impl Display) -> Self {
        Self::new("malformed", detail)
    }

    pub(super) fn unauthorized(detail: impl Display) -> Self {
        Self::new("unauthorized", detail)
    }

    pub(super) fn not_found(what: &str) -> Self {
        Self::malformed(format_args!("there is no such {what}")).with_status(StatusCode::NOT_FOUND)
    }

    pub(super) fn rate_limited(detail: impl Display, wait: Duration) -> Self {
        Self::new("rateLimited", detail).with_header(RETRY_AFTER, wait.as_secs() + 1)
    }

    /// `allowed` lists the methods that the resource takes.
    pub(super) fn wrong_method(detail: &str, allowed: &str) -> Self {
        Self::malformed(detail)
            .with_status(StatusCode::METHOD_NOT_ALLOWED)
            .with_header(ALLOW, allowed)
    }

    /// The cause may name files, so only the log gets it.
    pub(super) fn internal(cause: impl Display) -> Self {
        tracing::error!("{cause:#}");
        Self::new("serverInternal", "the CA failed; its log has the cause")
    }

    pub(super) fn with_status(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }

    pub(super) fn with_header(self, name: HeaderName, value: impl ToString) -> Self {
        Self { header: Some((name, value.to_string())), ..self }
    }

    pub(super) fn to_json(&self) -> Value {
        let kind = format!("urn:ietf:params:acme:error:{}", self.kind);
        let mut document =
            json!({ "type": kind, "detail": self.detail, "status": self.status.as_u16() });
        if self.kind == "badSignatureAlgorithm" {
            document["algorithms"] = json!(ALGORITHMS);
        }
        document
    }
}

/// Those that an account may sign with.
pub(super) const ALGORITHMS: [&str; 5] = ["ES256", "ES384", "ES512", "EdDSA", "RS256"];

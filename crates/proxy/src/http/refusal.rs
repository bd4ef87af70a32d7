//! The answers that the gateway gives itself.

use bytes::Bytes;
use hyper::header::{self, HeaderName, HeaderValue};
use hyper::{Response, StatusCode};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde::Serialize;

use crate::telemetry::outcome::{CloseReason, Outcome};

#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    pub(crate) status: StatusCode,
    pub(crate) ending: CloseReason,
    pub(crate) header: Option<(HeaderName, HeaderValue)>,
    is_unprocessed: bool,
}

/// Marks the answer to a request that the service never acted on. HTTP/2 says so with a reset, which
/// has the client send it again.
#[derive(Clone)]
pub(crate) struct Unprocessed;

impl Refusal {
    pub(crate) fn new(status: StatusCode, ending: CloseReason) -> Self {
        let challenge = match ending.outcome {
            Outcome::Unauthenticated => "Bearer",
            _ => "Bearer error=\"invalid_token\"",
        };
        let header = (status == StatusCode::UNAUTHORIZED)
            .then(|| (header::WWW_AUTHENTICATE, HeaderValue::from_static(challenge)));
        Self { status, ending, header, is_unprocessed: false }
    }

    pub(crate) fn unprocessed(code: h2::Reason) -> Self {
        let ending = Outcome::UpstreamAborted.because(format_args!(
            "the service turned the request away with {code:?}, and didn't act on it; send it again"
        ));
        let refusal = Self::new(StatusCode::SERVICE_UNAVAILABLE, ending);
        Self { is_unprocessed: true, ..refusal.with(header::RETRY_AFTER, 1.into()) }
    }

    pub(crate) fn bad_request(reason: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, Outcome::BadRequest.because(reason))
    }

    pub(crate) fn forbidden(reason: impl ToString) -> Self {
        Self::new(StatusCode::FORBIDDEN, Outcome::Forbidden.because(reason))
    }

    pub(crate) fn with(self, name: HeaderName, value: HeaderValue) -> Self {
        Self { header: Some((name, value)), ..self }
    }

    pub(crate) fn response(&self, is_grpc: bool) -> Response<Bytes> {
        // The reason for an upstream's failure has its address in it.
        let message = match self.status {
            StatusCode::BAD_GATEWAY | StatusCode::GATEWAY_TIMEOUT => {
                "the service gave no answer; the gateway's log says why"
            }
            _ => &self.ending.reason,
        };
        let mut response = if is_grpc {
            let mut response = Response::new(Bytes::new());
            response.headers_mut().extend([
                (header::CONTENT_TYPE, HeaderValue::from_static("application/grpc")),
                (HeaderName::from_static("grpc-status"), grpc_status(self.status).into()),
                (HeaderName::from_static("grpc-message"), header_text(message)),
            ]);
            response
        } else {
            json(&serde_json::json!({ "error": self.ending.outcome.name(), "message": message }))
        };
        // Given any other status, a gRPC client may not read `grpc-status`.
        *response.status_mut() = if is_grpc { StatusCode::OK } else { self.status };
        response.headers_mut().extend(self.header.clone());
        if self.is_unprocessed {
            response.extensions_mut().insert(Unprocessed);
        }
        response
    }
}

pub(crate) fn json(fields: &impl Serialize) -> Response<Bytes> {
    #[derive(Serialize)]
    struct Versioned<T> {
        schema: u8,
        #[serde(flatten)]
        fields: T,
    }
    let text = serde_json::to_string(&Versioned { schema: 1, fields }).unwrap_or_default() + "\n";
    let mut response = Response::new(text.into());
    for (name, value) in [
        (header::CONTENT_TYPE, "application/json"),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

/// Any text as a header's value: `%`, control characters and all beyond ASCII are percent-encoded.
pub(crate) fn header_text(text: &str) -> HeaderValue {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
    let mut encoded = utf8_percent_encode(text, ESCAPED).to_string();
    // Parsers trim a value, and two names would become one.
    if encoded.starts_with(' ') || encoded.ends_with(' ') {
        encoded = encoded.replace(' ', "%20");
    }
    HeaderValue::try_from(encoded).unwrap_or(HeaderValue::from_static(""))
}

fn grpc_status(status: StatusCode) -> u16 {
    match status {
        StatusCode::BAD_REQUEST => 3,
        StatusCode::FORBIDDEN => 7,
        StatusCode::TOO_MANY_REQUESTS => 8,
        StatusCode::UNAUTHORIZED => 16,
        _ => 14,
    }
}

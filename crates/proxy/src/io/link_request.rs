//! The HTTP/2 requests and answers on a link.

use std::str::FromStr;

use hyper::header::{HeaderMap, HeaderValue};
use hyper::{Method, Request, Response, StatusCode, Uri};
use qshield_qkd::KeyId;

use super::proxy_protocol::Endpoints;
use crate::telemetry::outcome::{CloseReason, Outcome};

/// A stream names no destination: the server's settings choose it.
const AUTHORITY: &str = "upstream:0";
const NOTICES: &str = "https://link/notices";
const REKEY: &str = "https://link/rekey";
const EPOCH: &str = "qshield-epoch";
const KEY_ID: &str = "qshield-key-id";
const SOURCE: &str = "qshield-source";
const DESTINATION: &str = "qshield-destination";
const REASON: &str = "qshield-reason";

#[derive(Debug, PartialEq)]
pub(crate) enum LinkRequest {
    Stream(Option<Endpoints>),
    Notices,
    Rekey { epoch: u64, key: Option<KeyId> },
}

impl LinkRequest {
    pub(crate) fn encode(&self) -> Request<()> {
        let (method, uri, headers) = match self {
            Self::Stream(None) => (Method::CONNECT, AUTHORITY, Vec::new()),
            Self::Stream(Some((source, destination))) => {
                let ends = [(SOURCE, source.to_string()), (DESTINATION, destination.to_string())];
                (Method::CONNECT, AUTHORITY, ends.into())
            }
            Self::Notices => (Method::GET, NOTICES, Vec::new()),
            Self::Rekey { epoch, key } => {
                let key = key.iter().map(|key| (KEY_ID, key.to_string()));
                (Method::POST, REKEY, key.chain([(EPOCH, epoch.to_string())]).collect())
            }
        };
        let mut request = Request::new(());
        (*request.method_mut(), *request.uri_mut()) = (method, Uri::from_static(uri));
        for (name, value) in headers {
            request.headers_mut().insert(name, header_value(&value));
        }
        request
    }

    pub(crate) fn decode<B>(request: &Request<B>) -> Result<Self, CloseReason> {
        let headers = request.headers();
        match (request.method(), request.uri()) {
            (&Method::CONNECT, uri) if uri == AUTHORITY => {
                Ok(Self::Stream(header(headers, SOURCE)?.zip(header(headers, DESTINATION)?)))
            }
            (&Method::GET, uri) if uri == NOTICES => Ok(Self::Notices),
            (&Method::POST, uri) if uri == REKEY => Ok(Self::Rekey {
                epoch: header(headers, EPOCH)?.unwrap_or_default(),
                key: header(headers, KEY_ID)?,
            }),
            _ => Err(Outcome::Malformed.because("a link takes no such request")),
        }
    }
}

pub(crate) fn refusal(status: StatusCode, reason: &str) -> Response<()> {
    let mut response = Response::new(());
    *response.status_mut() = status;
    response.headers_mut().insert(REASON, header_value(reason));
    response
}

pub(crate) fn reason_in(headers: &HeaderMap) -> String {
    let reason = headers.get(REASON).and_then(|reason| reason.to_str().ok());
    format!("the server refused: {}", reason.unwrap_or("no reason given"))
}

fn header<T: FromStr>(headers: &HeaderMap, name: &str) -> Result<Option<T>, CloseReason> {
    let parse = |value: &HeaderValue| value.to_str().ok()?.parse().ok();
    let malformed = || Outcome::Malformed.because(format_args!("{name} can't be read"));
    headers.get(name).map(|value| parse(value).ok_or_else(malformed)).transpose()
}

fn header_value(text: &str) -> HeaderValue {
    let printable = text.trim().replace(|letter| !matches!(letter, ' '..='~'), "?");
    HeaderValue::try_from(printable).unwrap_or(HeaderValue::from_static("?"))
}

//! instant-acme's requests, over qshield's own TLS and within its limits.

use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Error, Result, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::header::{HeaderMap, RETRY_AFTER};
use hyper::{Method, Request, Response, StatusCode};
use instant_acme::{BodyWrapper, BytesResponse, HttpClient};
use parking_lot::Mutex;
use qshield_fetch::{Fetcher, Url};
use qshield_pki::TrustStore;
use serde_json::{Value, json};

use super::Settings;

const MAX_ANSWER_BYTES: usize = 256 << 10;
const TIME_LIMIT: Duration = Duration::from_secs(30);
/// A CA that asks for a longer wait is asked again after this.
const LONGEST_WAIT: Duration = Duration::from_hours(24);
/// RFC 9773's advice, for a server that doesn't say when to ask again.
const USUAL_POLL: Duration = Duration::from_hours(6);

#[derive(Clone)]
pub(super) struct Transport(Arc<Shared>);

struct Shared {
    fetcher: Fetcher,
    directory: Url,
    asked_wait: Mutex<Duration>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Resource {
    Directory,
    RenewalInfo,
    Other,
}

impl Transport {
    /// It may read the system's roots, so it blocks.
    pub(super) fn new(settings: &Settings) -> Result<Self> {
        let trust = match &settings.roots[..] {
            [] => TrustStore::system()?,
            roots => TrustStore::of("acme_ca", roots.to_vec()),
        };
        Ok(Self(Arc::new(Shared {
            fetcher: Fetcher::new(Some(Arc::new(trust)), MAX_ANSWER_BYTES, TIME_LIMIT)?,
            directory: settings.directory.clone(),
            asked_wait: Mutex::default(),
        })))
    }

    /// How long the CA told us to stay away, with a 429 or a 503.
    pub(super) fn asked_wait(&self) -> Duration {
        *self.0.asked_wait.lock()
    }

    async fn send(self, request: Request<BodyWrapper<Bytes>>) -> Result<Response<Full<Bytes>>> {
        let url = https_url(&request.uri().to_string())?;
        let (head, body) = request.into_parts();
        let is_get = head.method == Method::GET;
        let request = Request::from_parts(head, body.collect().await?.to_bytes());
        let response = self.0.fetcher.send(&url, request).await.with_context(|| url.to_string())?;
        let (mut head, body) = response.into_parts();

        // instant-acme would overflow on a huge one.
        let wait = retry_after(&head.headers, SystemTime::now());
        head.headers.remove(RETRY_AFTER);
        if let Some(wait) = wait.or(is_get.then_some(USUAL_POLL)) {
            head.headers.insert(RETRY_AFTER, wait.as_secs().into());
        }
        if [StatusCode::TOO_MANY_REQUESTS, StatusCode::SERVICE_UNAVAILABLE].contains(&head.status) {
            *self.0.asked_wait.lock() = wait.unwrap_or_default();
        }
        let resource = match (url == self.0.directory, is_get) {
            (true, _) => Resource::Directory,
            (false, true) => Resource::RenewalInfo,
            (false, false) => Resource::Other,
        };
        let body = checked_body(&url, resource, head.status, body)?;
        Ok(Response::from_parts(head, Full::new(body)))
    }
}

impl HttpClient for Transport {
    fn request(
        &self,
        request: Request<BodyWrapper<Bytes>>,
    ) -> Pin<Box<dyn Future<Output = Result<BytesResponse, instant_acme::Error>> + Send>> {
        let response = self.clone().send(request);
        Box::pin(async {
            let failed = |error| instant_acme::Error::Other(format!("{error:#}").into());
            response.await.map(BytesResponse::from).map_err(failed)
        })
    }
}

/// An answer's body, in a form that instant-acme can take.
pub(super) fn checked_body(
    url: &Url,
    resource: Resource,
    status: StatusCode,
    body: Bytes,
) -> Result<Bytes> {
    let json = serde_json::from_slice::<Value>(&body).unwrap_or_default();
    if !status.is_success() {
        let is_problem = status.as_u16() >= 400 && json["type"].is_string();
        ensure!(
            is_problem || (resource == Resource::RenewalInfo && status.is_client_error()),
            "{url}: the server answered {status}"
        );
        // A problem document needn't repeat the status, and instant-acme passes on only the document.
        let mut problem = if is_problem { json } else { json!({ "detail": status.to_string() }) };
        problem["status"] = status.as_u16().into();
        return Ok(problem.to_string().into());
    }
    if resource == Resource::Directory {
        // It would panic on a malformed URL here.
        let nonces = json["newNonce"].as_str().filter(|text| text.parse::<hyper::Uri>().is_ok());
        nonces.with_context(|| format!("{url} isn't an ACME directory; check the URL"))?;
    }
    Ok(body)
}

fn https_url(text: &str) -> Result<Url> {
    let url: Url = text.parse().map_err(Error::msg).context("the CA gave a bad URL")?;
    ensure!(url.is_https(), "the CA gave the URL {url}, which isn't HTTPS");
    Ok(url)
}

pub(super) fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    let until =
        || Some(httpdate::parse_http_date(text).ok()?.duration_since(now).unwrap_or_default());
    Some(text.parse().ok().map(Duration::from_secs).or_else(until)?.min(LONGEST_WAIT))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date_and_at_most_a_day() {
        let now = httpdate::parse_http_date("Tue, 01 Jan 2030 00:00:00 GMT").unwrap();
        for (text, seconds) in [
            ("120", Some(120)),
            ("86401", Some(86_400)),
            ("18446744073709551615", Some(86_400)),
            ("Tue, 01 Jan 2030 00:01:00 GMT", Some(60)),
            ("Mon, 31 Dec 2029 00:00:00 GMT", Some(0)),
            ("soon", None),
        ] {
            let headers = HeaderMap::from_iter([(RETRY_AFTER, text.parse().unwrap())]);
            assert_eq!(retry_after(&headers, now), seconds.map(Duration::from_secs), "{text}");
        }
    }
}

//! The little HTTP that the page and the admin listener need: one request, one answer.

use std::convert::Infallible;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HeaderValue};
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use qshield_net::http1;
use tokio::io::{AsyncRead, AsyncWrite};

const TIME_LIMIT: Duration = Duration::from_secs(10);

pub(crate) const TEXT: &str = "text/plain; charset=utf-8";

pub(crate) async fn answer_once(
    io: impl AsyncRead + AsyncWrite + Unpin,
    respond: impl Fn(&Request<Incoming>) -> (StatusCode, &'static str, String),
) {
    let service = service_fn(|request| {
        let (status, content_type, body) = respond(&request);
        let mut response = Response::new(body);
        *response.status_mut() = status;
        for (name, value) in [
            (CONTENT_TYPE, content_type),
            (CACHE_CONTROL, "no-store"),
            (CONTENT_SECURITY_POLICY, "default-src 'none'; style-src 'unsafe-inline'"),
        ] {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        std::future::ready(Ok::<_, Infallible>(response))
    });
    let connection = http1::serve_once(io, service);
    // A client that is slow or doesn't speak HTTP loses only its own answer.
    let _ = tokio::time::timeout(TIME_LIMIT, connection).await;
}

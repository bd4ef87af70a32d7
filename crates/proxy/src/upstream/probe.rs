//! The connections that qshield makes by itself: health checks, and trials of an address that is down.

use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper::header::{CONNECTION, HOST, USER_AGENT};
use hyper::http::uri::PathAndQuery;
use hyper::{Request, StatusCode};
use qshield_net::address::UpstreamAddress;
use qshield_tls::{Failure, ServerName};
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, timeout};

use super::backend::Backend;
use super::http_pool::{Lease, RequestBody};
use super::link_pool::Fallback;
use super::target::{DialOptions, Target};
use super::{DialContext, Upstreams, shows_unreachable};
use crate::config::balancing::Probe;
use crate::config::http::HTTP2;
use crate::io::proxy_protocol;
use crate::io::socket::Stream;
use crate::telemetry::outcome::{CloseReason, Outcome, cause};

/// How long a server gets to close its side, or to refuse our certificate.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(500);
const MAX_BODY_BYTES: usize = 64 << 10;

/// One address, under the settings of `since`.
pub(crate) struct Prober<'a> {
    pub(crate) upstreams: &'a Upstreams,
    pub(crate) target: &'a Target,
    pub(crate) backend: &'a Backend,
    pub(crate) context: DialContext<'a>,
    pub(crate) since: Instant,
    /// The route speaks only HTTP/2 to its upstreams.
    pub(crate) is_http2: bool,
}

impl Prober<'_> {
    /// Dials as a connection would, so that no client has to wait for an address that is still down.
    pub(crate) async fn trial(&self) {
        let began = std::time::Instant::now();
        let reached = match &self.backend.links {
            // Its pool redials by itself.
            Some(pool) if pool.has_live_link() => Ok(None),
            Some(_) => return,
            None => self.connect().await.map(Some),
        };
        self.backend.report(|health| match &reached {
            Err(why) if why.outcome == Outcome::OverLimit => {}
            Err(why) if shows_unreachable(why, self.context.protocol) => {
                health.not_reached(began, &why.reason);
            }
            _ => health.reached(std::time::Instant::now()),
        });
        if let Ok(Some(stream)) = reached {
            let _ = close(stream).await;
        }
    }

    pub(crate) async fn check(&self) -> Result<(), CloseReason> {
        let check = &self.upstreams.health_check;
        let opened = async {
            let stream = match (&check.probe, check.port) {
                (Some(Probe::Tls | Probe::Http(_)), None) => self.connect().await?,
                _ => self.connect_in_cleartext().await?,
            };
            match &check.probe {
                Some(Probe::Http(path)) => self.get(stream, path).await.map(|()| None),
                _ => Ok(Some(stream)),
            }
        };
        let late = |_| {
            let limit = humantime::format_duration(check.timeout());
            Outcome::ResponseTimeout.because(format_args!("no answer within {limit}"))
        };
        match timeout(check.timeout(), opened).await.map_err(late)?? {
            Some(stream) => close(stream).await,
            None => Ok(()),
        }
    }

    async fn connect(&self) -> Result<Stream, CloseReason> {
        if let Some(pool) = &self.backend.links {
            return pool.open(self.context.limits, self.since, None, Fallback::Unhealthy).await;
        }
        let _dialling = self.upstreams.track_dial(self.context);
        self.target.connect(self.backend, &self.options(&self.header()?)).await
    }

    /// Another port is another server's, which expects no PROXY header.
    async fn connect_in_cleartext(&self) -> Result<Stream, CloseReason> {
        let (mut address, mut header) = (self.backend.address.clone(), self.header()?);
        if let (UpstreamAddress::Ip(address), Some(port)) =
            (&mut address, self.upstreams.health_check.port)
        {
            address.set_port(port.get());
            header.clear();
        }
        self.target.dial(&address, &self.options(&header)).await.map(Stream::Plain)
    }

    fn header(&self) -> std::io::Result<Vec<u8>> {
        if self.upstreams.send_proxy { proxy_protocol::local_header() } else { Ok(Vec::new()) }
    }

    fn options<'a>(&'a self, header: &'a [u8]) -> DialOptions<'a> {
        let DialContext { limits, protocol, .. } = self.context;
        DialOptions { limits, header, protocol, is_http2: self.is_http2, metrics: None }
    }

    async fn get(&self, stream: Stream, path: &PathAndQuery) -> Result<(), CloseReason> {
        let (scheme, is_http2) = match &stream {
            Stream::Tls(tls) => ("https", tls.alpn() == Some(HTTP2.as_bytes())),
            _ => ("http", self.is_http2 && self.upstreams.health_check.port.is_none()),
        };
        let request = match is_http2 {
            true => Request::get(format!("{scheme}://{}{path}", self.host())),
            false => {
                Request::get(path.as_str()).header(HOST, self.host()).header(CONNECTION, "close")
            }
        };
        let failed = |error: &dyn std::error::Error| Outcome::UpstreamAborted.because(cause(error));
        let request = request.header(USER_AGENT, "qshield-health-check").body(RequestBody(None));
        let request = request.map_err(|error| failed(&error))?;

        let mut lease = Lease::for_one_request(self.backend, stream, is_http2).await?;
        let response = lease.send(request).await.map_err(|failure| failed(failure.error()))?;
        let status = response.status();
        // Reading the body spares the service a reset.
        if Limited::new(response.into_body(), MAX_BODY_BYTES).collect().await.is_ok() {
            lease.close_gracefully();
        }
        match status {
            _ if (StatusCode::OK..StatusCode::BAD_REQUEST).contains(&status) => Ok(()),
            _ => Err(Outcome::UpstreamAborted.because(format_args!("{path} answered {status}"))),
        }
    }

    fn host(&self) -> String {
        match (&self.upstreams.health_check.host, &self.upstreams.server_name) {
            (Some(host), _) => host.to_string(),
            (None, Some(ServerName::DnsName(name))) => name.as_ref().to_owned(),
            _ if matches!(self.backend.address, UpstreamAddress::Unix(_)) => "localhost".to_owned(),
            _ => self.target.name.to_string(),
        }
    }
}

/// In TLS 1.3 a server's refusal of our certificate comes after the handshake.
async fn close(mut stream: Stream) -> Result<(), CloseReason> {
    let closed = timeout(CLOSE_TIMEOUT, async {
        let _ = stream.shutdown().await;
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
    });
    let error = closed.await.ok().and_then(Result::err);
    match error.as_ref().and_then(qshield_tls::Error::within) {
        Some(tls) if tls.failure == Failure::PeerRefused => Err(tls.clone().into()),
        _ => Ok(()),
    }
}

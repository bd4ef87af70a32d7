//! Running a probe as the kubelet would.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::Bytes;
use hyper::client::conn::{http1, http2};
use hyper::header::{
    ACCEPT, CONNECTION, CONTENT_TYPE, HOST, HeaderMap, HeaderName, HeaderValue, LOCATION, TE,
    USER_AGENT,
};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioExecutor, TokioIo};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use url::{Position, Url};

use super::{Check, Header, Probe};

const MAX_REDIRECTS: usize = 10;
/// The kubelet reads this much.
const MAX_BODY_BYTES: usize = 10 << 10;
const NOT_IN_A_PATH: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');
/// A HealthCheckResponse whose status is SERVING, in gRPC's frame.
const SERVING: [u8; 7] = [0, 0, 0, 0, 2, 0x08, 1];

/// The program answered, but with an error.
#[derive(Debug, thiserror::Error)]
#[error("it answered {0}")]
pub(super) struct BadStatus(StatusCode);

impl Probe {
    /// `agent` is the kubelet's, since programs leave its requests out of their logs by that.
    pub(super) async fn run(&self, pod: IpAddr, agent: Option<HeaderValue>) -> Result<()> {
        let address = SocketAddr::new(pod, self.port);
        let check = async {
            match &self.check {
                Check::Tcp => Ok(TcpStream::connect(address).await.map(drop)?),
                Check::Http { path, headers, is_tls } => {
                    self.check_http(address, path, all_headers(headers, agent)?, *is_tls).await
                }
                Check::Grpc { service } => check_grpc(address, service).await,
            }
        };
        let limit = self.timeout_seconds.map_or(Duration::MAX, Duration::from_secs);
        timeout(limit, check).await.ok().context("no answer in time")?
    }

    /// Follows a redirect to the pod's own address. One to another host counts as a success.
    async fn check_http(
        &self,
        mut address: SocketAddr,
        path: &str,
        mut headers: HeaderMap,
        is_tls: bool,
    ) -> Result<()> {
        // Of a whole URL, the kubelet takes only the path and the query.
        let whole = Url::parse(path).ok().filter(Url::has_host);
        let path = whole.as_ref().map_or(path, |url| &url[Position::BeforePath..]);
        let path = utf8_percent_encode(path.strip_prefix('/').unwrap_or(path), NOT_IN_A_PATH);
        let mut path = format!("/{path}");
        let mut url =
            Url::parse(&format!("http{}://{address}{path}", if is_tls { "s" } else { "" }))?;
        for _ in 0..MAX_REDIRECTS {
            let mut request = Request::get(&path).body(String::new())?;
            headers.entry(HOST).or_insert(address.to_string().parse()?);
            *request.headers_mut() = headers.clone();
            let socket = TcpStream::connect(address).await?;
            let response = match url.scheme() {
                "http" => send(socket, request, self.is_hook).await?,
                "https" => match qshield_tls::connect_unverified(
                    socket,
                    address.ip().into(),
                    &qshield_tls::Policy::named("compatible").map_err(anyhow::Error::msg)?,
                    &[],
                )
                .await
                {
                    Ok(stream) => send(stream, request, self.is_hook).await?,
                    // The kubelet repeats a hook without TLS if the program doesn't speak it.
                    Err(_) if self.is_hook => {
                        send(TcpStream::connect(address).await?, request, true).await?
                    }
                    Err(error) => return Err(error.into()),
                },
                _ => bail!("it redirected to something other than HTTP"),
            };
            let status = response.status();
            ensure!(status.is_success() || status.is_redirection(), BadStatus(status));
            let is_followed = matches!(status.as_u16(), 301..=303 | 307 | 308);
            let Some(location) = response.headers().get(LOCATION).filter(|_| is_followed) else {
                return Ok(());
            };
            let location = String::from_utf8_lossy(location.as_bytes());
            let next = url.join(&location).context("its redirect has a bad Location")?;
            if next.host() != url.host() {
                return Ok(());
            } else if Url::parse(&location).is_ok() {
                // The probe's own `Host` lasts only through relative redirects.
                headers.remove(HOST);
            }
            address.set_port(next.port_or_known_default().unwrap_or(address.port()));
            path = next[Position::BeforePath..Position::AfterQuery].to_owned();
            url = next;
        }
        bail!("it redirected {MAX_REDIRECTS} times")
    }
}

fn all_headers(own: &[Header], agent: Option<HeaderValue>) -> Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    for Header { name, value } in own {
        headers.append(name.parse::<HeaderName>()?, value.parse()?);
    }
    let defaults = [(ACCEPT, "*/*".parse()?), (CONNECTION, "close".parse()?)];
    for (name, value) in defaults.into_iter().chain(agent.map(|agent| (USER_AGENT, agent))) {
        headers.entry(name).or_insert(value);
    }
    // An empty value leaves the header out, or for `Host` gives the pod's address.
    for name in [ACCEPT, USER_AGENT, HOST] {
        if headers.get(&name).is_some_and(HeaderValue::is_empty) {
            headers.remove(name);
        }
    }
    Ok(headers)
}

async fn send(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    request: Request<String>,
    is_hook: bool,
) -> Result<Response<()>> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    let exchange = async move {
        let (head, body) = sender.send_request(request).await?.into_parts();
        match Limited::new(body, MAX_BODY_BYTES).collect().await {
            // As for the kubelet, a body that breaks off fails a probe. A redirect's isn't looked at.
            Err(error)
                if !(is_hook || head.status.is_redirection() || error.is::<LengthLimitError>()) =>
            {
                bail!("its answer broke off: {error}")
            }
            _ => Ok(Response::from_parts(head, ())),
        }
    };
    drive(exchange, connection).await
}

async fn check_grpc(address: SocketAddr, service: &str) -> Result<()> {
    let length = u8::try_from(service.len())?;
    let message =
        [&[0, 0, 0, 0, length.saturating_add(2), 0x0a, length], service.as_bytes()].concat();
    let request = Request::post(format!("http://{address}/grpc.health.v1.Health/Check"))
        .header(CONTENT_TYPE, "application/grpc")
        .header(TE, "trailers")
        .body(Full::new(Bytes::from(message)))?;
    let socket = TokioIo::new(TcpStream::connect(address).await?);
    let (mut sender, connection) = http2::handshake(TokioExecutor::new(), socket).await?;
    let exchange = async move {
        let body = Limited::new(sender.send_request(request).await?.into_body(), MAX_BODY_BYTES);
        let answer = body.collect().await.map_err(anyhow::Error::from_boxed)?.to_bytes();
        ensure!(answer[..] == SERVING, "its gRPC health service didn't answer SERVING");
        Ok(())
    };
    drive(exchange, connection).await
}

/// The exchange may outlast its connection, and doesn't wait for it to close.
async fn drive<T>(exchange: impl Future<Output = T>, connection: impl Future) -> T {
    let mut exchange = std::pin::pin!(exchange);
    tokio::select! {
        result = &mut exchange => result,
        _ = connection => exchange.await,
    }
}

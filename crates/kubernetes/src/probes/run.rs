//! Running a probe as the kubelet would.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use hyper::client::conn::{http1, http2};
use hyper::header::{
    ACCEPT, CONNECTION, CONTENT_TYPE, HOST, HeaderMap, HeaderName, HeaderValue, LOCATION, TE,
    USER_AGENT,
};
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::{Check, Header, Probe};

const MAX_REDIRECTS: usize = 10;
/// The kubelet reads this much.
const MAX_BODY_BYTES: usize = 10 << 10;
const NOT_IN_A_PATH: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');
/// A HealthCheckResponse whose status is SERVING, in gRPC's frame.
const SERVING: [u8; 7] = [0, 0, 0, 0, 2, 0x08, 1];

impl Probe {
    /// `agent` is the kubelet's, since programs leave its requests out of their logs by that.
    pub(super) async fn run(&self, pod: IpAddr, agent: Option<HeaderValue>) -> Result<()> {
        let address = SocketAddr::new(pod, self.port);
        let check = async {
            match &self.check {
                Check::Tcp => Ok(TcpStream::connect(address).await.map(drop)?),
                Check::Http { path, headers, is_tls } => {
                    check_http(address, path, all_headers(headers, address, agent)?, *is_tls).await
                }
                Check::Grpc { service } => check_grpc(address, service).await,
            }
        };
        timeout(Duration::from_secs(self.timeout_seconds), check)
            .await
            .ok()
            .context("no answer in time")?
    }
}

fn all_headers(
    own: &[Header],
    address: SocketAddr,
    agent: Option<HeaderValue>,
) -> Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    for Header { name, value } in own {
        headers.append(name.parse::<HeaderName>()?, value.parse()?);
    }
    let defaults = [
        (HOST, address.to_string().parse()?),
        (ACCEPT, "*/*".parse()?),
        (CONNECTION, "close".parse()?),
    ];
    for (name, value) in defaults.into_iter().chain(agent.map(|agent| (USER_AGENT, agent))) {
        headers.entry(name).or_insert(value);
    }
    Ok(headers)
}

/// Follows a redirect to another path. Any other counts as a success.
async fn check_http(
    address: SocketAddr,
    path: &str,
    headers: HeaderMap,
    is_tls: bool,
) -> Result<()> {
    let mut path =
        format!("/{}", utf8_percent_encode(path.strip_prefix('/').unwrap_or(path), NOT_IN_A_PATH));
    let origin = format!("http{}://{address}", if is_tls { "s" } else { "" });
    for _ in 0..MAX_REDIRECTS {
        let mut request = Request::get(&path).body(String::new())?;
        *request.headers_mut() = headers.clone();
        let socket = TcpStream::connect(address).await?;
        let response = match is_tls {
            true => {
                send(qshield_tls::connect_unverified(socket, address.ip().into()).await?, request)
                    .await?
            }
            false => send(socket, request).await?,
        };
        let status = response.status();
        ensure!(status.is_success() || status.is_redirection(), "it answered {status}");
        let next = response.headers().get(LOCATION).and_then(|value| value.to_str().ok());
        match next.map(|next| next.strip_prefix(&origin).unwrap_or(next)) {
            Some(next)
                if status.is_redirection() && next.starts_with('/') && !next.starts_with("//") =>
            {
                path = next.to_owned();
            }
            _ => return Ok(()),
        }
    }
    anyhow::bail!("it redirected {MAX_REDIRECTS} times")
}

async fn send(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    request: Request<String>,
) -> Result<Response<()>> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    let exchange = async move {
        let (head, body) = sender.send_request(request).await?.into_parts();
        // So that the program can finish writing a usual answer.
        let _ = Limited::new(body, MAX_BODY_BYTES).collect().await;
        Ok(Response::from_parts(head, ()))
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

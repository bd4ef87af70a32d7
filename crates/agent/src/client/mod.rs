//! A client of the control API.

mod routes;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use http_body_util::{Full, LengthLimitError};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use hyper::{Method, Request, StatusCode};
use qshield_fleet::api::ErrorBody;
use qshield_fleet::names::{CONTROL_PLANE, HTTP, USER_HEADER, word};
use qshield_fleet::rules::first_policy;
use qshield_fleet::token::Kind;
use qshield_fleet::{Address, Token, evidence};
use qshield_net::{BoxError, http1};
use qshield_pki::{CertifiedKey, TrustStore};
use qshield_tls::{Policy, TlsStream};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

use crate::dialler::{Dialler, fetch_keys, is_untrusted};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);
/// The control plane closes a connection that is idle for twice as long.
const MAX_IDLE: Duration = Duration::from_secs(5);
const STARTUP_TIMEOUT: Duration = Duration::from_secs(5);
const STARTUP_POLL: Duration = Duration::from_millis(50);
const RECOVERY_POLL: Duration = Duration::from_millis(500);

pub struct Client {
    dialler: Dialler,
    /// For a control plane that accepts only lattice-free algorithms.
    fallback: Option<Dialler>,
    /// A grant, until the keys that it pins have been looked at for a rotation.
    token: Option<Token>,
    endpoints: Endpoints,
    header: Option<(&'static str, String)>,
    /// With when it was last used.
    connection: Option<(http1::Client<TlsStream<TcpStream>>, Instant)>,
    has_connected: bool,
    /// How many addresses to pass over, since their replicas were out of order.
    skipped: usize,
}

/// Called at each dial, since a restart may change the addresses.
type Endpoints = Box<dyn Fn() -> Result<Vec<Address>> + Send + Sync>;

/// No answer came, so the request may or may not have had its effect.
#[derive(Debug, thiserror::Error)]
#[error("the control plane can't answer")]
pub struct Unreachable;

/// The answer to a request that changed nothing.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.error)]
pub struct Rejected(pub ErrorBody);

impl Client {
    /// Uses the administrator's certificates. The audit log names `user`.
    pub fn as_administrator(
        (trust, credentials): (TrustStore, Vec<CertifiedKey>),
        endpoints: Endpoints,
        user: &str,
    ) -> Result<Self> {
        let trust = Arc::new(trust);
        let dialler = |policy| Dialler::new(policy, trust.clone(), credentials.clone(), &[HTTP]);
        let header = word(user).ok().map(|user| (USER_HEADER, user));
        let client =
            Self::new(dialler(Policy::control_channel([&first_policy()?]))?, endpoints, header);
        Ok(Self { fallback: Some(dialler(Policy::control_channel([]))?), ..client })
    }

    pub fn with_token(token: Token) -> Result<Self> {
        ensure!(
            token.kind == Kind::Grant,
            "that token is a node's invite; `qshield control grant` makes one for people"
        );
        let header = (AUTHORIZATION.as_str(), format!("Bearer {}", token.encode()?));
        let dialler = Dialler::lattice_free(Arc::new(token.trust()?), &[HTTP])?;
        let addresses = token.addresses.clone();
        Ok(Self {
            token: Some(token),
            ..Self::new(dialler, Box::new(move || Ok(addresses.clone())), Some(header))
        })
    }

    fn new(dialler: Dialler, endpoints: Endpoints, header: Option<(&'static str, String)>) -> Self {
        Self {
            dialler,
            fallback: None,
            token: None,
            endpoints,
            header,
            connection: None,
            has_connected: false,
            skipped: 0,
        }
    }

    async fn call<T: DeserializeOwned>(
        &mut self,
        method: Method,
        path: &str,
        body: Option<&impl Serialize>,
    ) -> Result<T> {
        let body = Bytes::from(body.map(serde_json::to_vec).transpose()?.unwrap_or_default());
        let (first_skipped, began) = (self.skipped, Instant::now());
        loop {
            let exchange = timeout(REQUEST_TIMEOUT, self.exchange(&method, path, body.clone()));
            let (status, bytes) = exchange.await.context(Unreachable)??;
            if status == StatusCode::OK {
                return serde_json::from_slice(&bytes).context("can't read the control plane's answer; check that it runs this version of qshield");
            }
            let error: ErrorBody = serde_json::from_slice(&bytes)
                .with_context(|| format!("the control plane said {status}"))?;
            match status {
                StatusCode::MISDIRECTED_REQUEST if let Some(fallback) = self.fallback.take() => {
                    (self.dialler, self.connection) = (fallback, None)
                }
                StatusCode::SERVICE_UNAVAILABLE => {
                    (self.skipped, self.connection) = (self.skipped + 1, None);
                    let has_another = self.skipped - first_skipped < (self.endpoints)()?.len();
                    // The database may just have come back.
                    let may_recover = began.elapsed() < STARTUP_TIMEOUT;
                    if !(error.try_another_replica && (has_another || may_recover)) {
                        return Err(anyhow!(error.error).context(Unreachable));
                    } else if !has_another {
                        sleep(RECOVERY_POLL).await;
                    }
                }
                _ => return Err(Rejected(error).into()),
            }
        }
    }

    async fn exchange(
        &mut self,
        method: &Method,
        path: &str,
        body: Bytes,
    ) -> Result<(StatusCode, Bytes)> {
        let mut connection = match self.connection.take() {
            Some((connection, used)) if used.elapsed() < MAX_IDLE => connection,
            _ => self.connect().await.context(Unreachable)?,
        };
        let mut request = Request::builder().method(method).uri(path).header(HOST, CONTROL_PLANE);
        if let Some((name, value)) = &self.header {
            request = request.header(*name, value);
        }
        let request = request.header(CONTENT_TYPE, "application/json").body(body.into())?;
        let response = send(&mut connection, request).await?;
        self.connection = Some((connection, Instant::now()));
        Ok(response)
    }

    async fn connect(&mut self) -> Result<http1::Client<TlsStream<TcpStream>>> {
        let is_first = !std::mem::replace(&mut self.has_connected, true);
        let dial = async || {
            let mut addresses = (self.endpoints)()?;
            let first = self.skipped % addresses.len().max(1);
            addresses.rotate_left(first);
            self.dialler.dial_any(&addresses).await
        };
        let mut stream = if is_first { wait_for_startup(dial).await } else { dial().await };
        if let Some(token) = self.token.take_if(|_| stream.as_ref().is_err_and(is_untrusted)) {
            for address in &token.addresses {
                let Some(token) =
                    fetch_keys(address).await.ok().and_then(|update| token.updated(&update))
                else {
                    continue;
                };
                self.dialler = Dialler::lattice_free(Arc::new(token.trust()?), &[HTTP])?;
                stream = self.dialler.dial(address).await;
                break;
            }
        }
        Ok(http1::Client::new(stream.context("is `qshield control serve` running?")?).await?)
    }
}

/// Tries again for a few seconds, in case the control plane is starting. A failed handshake is final.
pub async fn wait_for_startup<T>(attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + STARTUP_TIMEOUT;
    loop {
        match attempt().await {
            Err(error) if Instant::now() < deadline && !error.is::<qshield_tls::Error>() => {
                sleep(STARTUP_POLL).await
            }
            result => return result,
        }
    }
}

async fn send(
    connection: &mut http1::Client<impl AsyncRead + AsyncWrite + Unpin>,
    request: Request<Full<Bytes>>,
) -> Result<(StatusCode, Bytes)> {
    connection.send(request, evidence::MAX_BYTES as usize).await.map_err(explain)
}

fn explain(error: BoxError) -> anyhow::Error {
    if error.is::<LengthLimitError>() {
        return anyhow!(
            "the answer is over {} MiB; choose a shorter period",
            evidence::MAX_BYTES >> 20
        );
    }
    anyhow::Error::from_boxed(error).context(Unreachable)
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn an_answer_over_256_mib_is_refused_and_isnt_taken_for_an_outage() {
        let of_size = async |bytes: usize| {
            let (near, mut far) = tokio::io::duplex(1 << 20);
            tokio::spawn(async move {
                far.read_u8().await?;
                far.write_all(
                    format!("HTTP/1.1 200 OK\r\ncontent-length: {bytes}\r\n\r\n").as_bytes(),
                )
                .await?;
                far.write_all(&vec![0; bytes]).await
            });
            send(&mut http1::Client::new(near).await?, Request::default()).await
        };
        assert_eq!(of_size(256 << 20).await.unwrap().1.len(), 256 << 20);
        let error = of_size((256 << 20) + 1).await.map(drop).unwrap_err();
        assert_eq!(error.to_string(), "the answer is over 256 MiB; choose a shorter period");
        assert!(!error.is::<Unreachable>());
    }
}

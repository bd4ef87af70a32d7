//! The API, as the `control` commands call it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::Request;
use hyper::body::Body;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use hyper_util::rt::TokioIo;
use qshield_fleet::names::{CONTROL_PLANE, HTTP, USER_HEADER, word};
use qshield_fleet::token::Kind;
use qshield_fleet::{Address, Token, evidence};
use qshield_pki::{CertifiedKey, TrustStore};
use qshield_tls::Policy;
use serde_json::Value;
use tokio::runtime::Runtime;

use crate::dialler::Dialler;

const TIMEOUT: Duration = Duration::from_secs(120);

pub struct Client {
    runtime: Runtime,
    session: Session,
}

/// No answer came, so the request may or may not have had its effect.
#[derive(Debug)]
pub struct Unreachable;

/// The whole answer to a request that changed nothing.
#[derive(Debug)]
pub struct Rejected(pub Value);

struct Session {
    dialler: Dialler,
    /// For a control plane that will take only the fallbacks.
    fallback: Option<Dialler>,
    endpoints: Endpoints,
    header: Option<(&'static str, String)>,
    sender: Option<SendRequest<Full<Bytes>>>,
}

/// Called at each dial, since a restart may change the addresses.
type Endpoints = Box<dyn Fn() -> Result<Vec<Address>> + Send + Sync>;

impl Client {
    /// Uses the administrator's certificates. The audit log names `user`.
    pub fn as_administrator(
        (trust, credentials): (TrustStore, Vec<CertifiedKey>),
        addresses: Endpoints,
        user: &str,
    ) -> Result<Self> {
        let usual = Policy::named("post-quantum").map_err(anyhow::Error::msg)?;
        let trust = Arc::new(trust);
        let dialler = |policy| Dialler::new(policy, trust.clone(), credentials.clone(), HTTP);
        let header = word(user).ok().map(|user| (USER_HEADER, user));
        let mut client = Self::new(dialler(Policy::control_channel([&usual]))?, addresses, header)?;
        client.session.fallback = Some(dialler(Policy::control_channel([]))?);
        Ok(client)
    }

    pub fn with_token(token: Token) -> Result<Self> {
        ensure!(
            token.kind == Kind::Grant,
            "that token is a node's invite; `qshield control grant` makes one for people"
        );
        let header = (AUTHORIZATION.as_str(), format!("Bearer {}", token.encode()?));
        let dialler = Dialler::lattice_free(Arc::new(token.trust()?), HTTP)?;
        Self::new(dialler, Box::new(move || Ok(token.addresses.clone())), Some(header))
    }

    fn new(
        dialler: Dialler,
        endpoints: Endpoints,
        header: Option<(&'static str, String)>,
    ) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Self {
            runtime,
            session: Session { dialler, fallback: None, endpoints, header, sender: None },
        })
    }

    pub fn get(&mut self, path: &str) -> Result<Value> {
        self.call("GET", path, &Value::Null)
    }

    pub fn call(&mut self, method: &str, path: &str, body: &Value) -> Result<Value> {
        let exchange = async {
            tokio::time::timeout(TIMEOUT, self.session.exchange(method, path, body)).await?
        };
        let (status, bytes) = self.runtime.block_on(exchange).map_err(explain)?;
        let answer: Value = serde_json::from_slice(&bytes)
            .with_context(|| format!("the control plane said {status}"))?;
        let problem = answer["error"].as_str().unwrap_or_default().to_owned();
        match status.as_u16() {
            200 => Ok(answer),
            421 if let Some(fallback) = self.session.fallback.take() => {
                (self.session.dialler, self.session.sender) = (fallback, None);
                self.call(method, path, body)
            }
            503 => Err(anyhow::Error::msg(problem).context(Unreachable)),
            _ => Err(Rejected(answer).into()),
        }
    }
}

async fn read_answer(
    body: impl Body<Error: std::error::Error + Send + Sync + 'static>,
) -> Result<Bytes> {
    match Limited::new(body, evidence::MAX_BYTES as usize).collect().await {
        Ok(whole) => Ok(whole.to_bytes()),
        Err(error) => Err(error
            .downcast::<LengthLimitError>()
            .map_or_else(anyhow::Error::from_boxed, |error| (*error).into())),
    }
}

fn explain(error: anyhow::Error) -> anyhow::Error {
    if error.is::<LengthLimitError>() {
        anyhow!("the answer is over {} MiB; choose a shorter period", evidence::MAX_BYTES >> 20)
    } else {
        error.context(Unreachable)
    }
}

impl Session {
    async fn exchange(
        &mut self,
        method: &str,
        path: &str,
        body: &Value,
    ) -> Result<(hyper::StatusCode, Bytes)> {
        let mut sender = match self.sender.take() {
            Some(sender) => sender,
            None => self.connect().await?,
        };
        let mut request = Request::builder().method(method).uri(path).header(HOST, CONTROL_PLANE);
        if let Some((name, value)) = &self.header {
            request = request.header(*name, value);
        }
        let body = if body.is_null() { String::new() } else { body.to_string() };
        sender.ready().await?;
        let request = request.header(CONTENT_TYPE, "application/json").body(body.into())?;
        let (head, body) = sender.send_request(request).await?.into_parts();
        let bytes = read_answer(body).await?;
        self.sender = Some(sender);
        Ok((head.status, bytes))
    }

    async fn connect(&self) -> Result<SendRequest<Full<Bytes>>> {
        let addresses = (self.endpoints)()?;
        let stream = self
            .dialler
            .dial_any(&addresses)
            .await
            .context("is `qshield control serve` running?")?;
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(sender)
    }
}

impl std::fmt::Display for Unreachable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the control plane can't answer")
    }
}

impl std::fmt::Display for Rejected {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.0["error"].as_str().unwrap_or_default())
    }
}

impl std::error::Error for Rejected {}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_answer_over_256_mib_is_refused_and_isnt_taken_for_an_outage() {
        let of_size = |bytes: usize| read_answer(Full::new(Bytes::from(vec![0; bytes])));
        assert_eq!(of_size(256 << 20).await.unwrap().len(), 256 << 20);
        let error = explain(of_size((256 << 20) + 1).await.map(drop).unwrap_err());
        assert_eq!(error.to_string(), "the answer is over 256 MiB; choose a shorter period");
        assert!(!error.is::<Unreachable>());
    }
}

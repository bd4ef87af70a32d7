//! Calls to one key manager.

use std::sync::Arc;
use std::time::Duration;

use http_body_util::LengthLimitError;
use hyper::header::{ACCEPT, HOST};
use hyper::{Request, StatusCode};
use qshield_net::{BoxError, http1};
use qshield_pki::{CertifiedKey, TrustStore};
use qshield_tls::{
    Client, ClientSettings, Failure, Policy, ServerName, Session, SetupError, TlsStream,
};
use tokio::net::TcpStream;
use tokio::time::timeout;
use zeroize::Zeroizing;

use crate::answer::{self, Call};
use crate::ledger::{LEDGER, Receipt};
use crate::{KEY_BITS, Key, KeyId, ManagerUrl, SaeId, Status};

/// For an answer's head, and again for its body.
const MAX_ANSWER_BYTES: usize = 64 << 10;

type Body = Zeroizing<Vec<u8>>;

pub struct ManagerSettings {
    pub url: ManagerUrl,
    /// The name to expect in its certificate, if not the URL's host.
    pub server_name: Option<ServerName<'static>>,
    pub policy: Arc<Policy>,
    pub trust: Arc<TrustStore>,
    /// The key manager takes our SAE ID from the one that is shown.
    pub credentials: Vec<CertifiedKey>,
}

/// A key manager's client. Each call has a connection of its own and is never repeated, since a
/// key that was sent is gone.
pub struct Manager {
    url: ManagerUrl,
    client: Client,
}

/// Why a call failed and what to do next, in one line. It never holds a key.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Manager {
    /// For one call.
    pub const TIME_LIMIT: Duration = Duration::from_secs(5);
    /// The policy to use unless told another, since most key managers know only classical TLS.
    pub const DEFAULT_POLICY: &str = "compatible";

    pub fn new(settings: ManagerSettings, warnings: &mut Vec<String>) -> Result<Self, SetupError> {
        let ManagerSettings { url, server_name, policy, trust, credentials } = settings;
        let settings = ClientSettings {
            policy,
            trust,
            server_name: server_name.unwrap_or_else(|| url.host.clone()),
            credentials,
            resumption: false,
            alpn: Vec::new(),
            follows_fleet: false,
        };
        Ok(Self { url, client: Client::new(settings, warnings)? })
    }

    /// Uses no key.
    pub async fn status(&self, peer: &SaeId) -> Result<Status, Error> {
        Ok(self.examine(peer).await?.0)
    }

    /// The status, and the TLS that it came over.
    pub async fn examine(&self, peer: &SaeId) -> Result<(Status, Session), Error> {
        let (body, session) = self.call(Call::Status, peer).await?;
        Ok((answer::status(&body).map_err(|problem| self.error(&problem))?, session))
    }

    /// Takes a fresh key, which `peer` can redeem by its ID.
    pub async fn draw(&self, peer: &SaeId) -> Result<(KeyId, Key), Error> {
        self.take_key(Call::Draw, Receipt::Drawn, peer).await
    }

    /// Takes the key that `peer` drew.
    pub async fn redeem(&self, peer: &SaeId, id: &KeyId) -> Result<Key, Error> {
        Ok(self.take_key(Call::Redeem(id), Receipt::Redeemed, peer).await?.1)
    }

    async fn take_key(
        &self,
        call: Call<'_>,
        receipt: Receipt,
        peer: &SaeId,
    ) -> Result<(KeyId, Key), Error> {
        let (body, _) = self.call(call, peer).await?;
        let (id, key) = answer::key(&body, call).map_err(|problem| self.error(&problem))?;
        if !LEDGER.lock().admit(&key, receipt, &self.url) {
            return Err(self.error(
                "it sent a key that was handed out before, and no key is used twice; report that \
                 to whoever runs it",
            ));
        }
        Ok((id, key))
    }

    async fn call(&self, call: Call<'_>, peer: &SaeId) -> Result<(Body, Session), Error> {
        let method = match call {
            Call::Status => "status".to_owned(),
            Call::Draw => format!("enc_keys?number=1&size={KEY_BITS}"),
            Call::Redeem(id) => format!("dec_keys?key_ID={id}"),
        };
        let exchange = Box::pin(async {
            let stream = self.connect().await?;
            let session = stream.session().clone();
            let answer = self.get(stream, &self.url.path(peer, &method)).await;
            match answer.map_err(|error| explain_http(&*error))? {
                (StatusCode::OK, body) => Ok((body, session)),
                (code, body) => Err(answer::refusal(code, &body, call, peer)),
            }
        });
        let outcome = timeout(Self::TIME_LIMIT, exchange).await.unwrap_or_else(|_| {
            let seconds = Self::TIME_LIMIT.as_secs();
            Err(format!("no answer within {seconds} seconds; check its load and the path to it"))
        });
        outcome.map_err(|problem| self.error(&problem))
    }

    async fn connect(&self) -> Result<TlsStream<TcpStream>, String> {
        let socket = TcpStream::connect((&*self.url.host.to_str(), self.url.port)).await;
        let socket = socket.and_then(|socket| socket.set_nodelay(true).map(|()| socket));
        let socket = socket.map_err(|why| {
            format!("can't connect: {why}; check the URL, and that it is running")
        })?;
        self.client.connect(socket).await.map_err(|error| {
            let next_step = match error.failure {
                Failure::Certificate | Failure::Revoked | Failure::CompositeHalf => {
                    "check the CA and the server name given for it"
                }
                Failure::Malformed => "check the URL's port",
                _ => "check the policy given for it, and that it accepts our certificate",
            };
            format!("TLS failed: {error}; {next_step}")
        })
    }

    async fn get(
        &self,
        stream: TlsStream<TcpStream>,
        path: &str,
    ) -> Result<(StatusCode, Body), BoxError> {
        let request = Request::get(path).header(HOST, &self.url.authority);
        let request = request.header(ACCEPT, "application/json").body(Default::default())?;
        let (code, body) =
            http1::Client::new(stream).await?.send(request, MAX_ANSWER_BYTES).await?;
        // With the client dropped, this takes over hyper's buffer and so wipes it too.
        Ok((code, Zeroizing::new(body.into())))
    }

    fn error(&self, problem: &str) -> Error {
        Error(format!("key manager {}: {problem}", self.url))
    }
}

/// TLS 1.3 refuses a client's certificate only after the handshake, so that shows here.
fn explain_http(error: &(dyn std::error::Error + 'static)) -> String {
    if error.is::<LengthLimitError>() {
        let limit = MAX_ANSWER_BYTES >> 10;
        return format!("its answer is over the limit of {limit} KiB; check the URL");
    }
    let cause = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
    format!("the call broke off: {cause}; check the URL, and that it accepts our certificate")
}

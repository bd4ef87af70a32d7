//! Calls to one key manager.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::LengthLimitError;
use hyper::header::{ACCEPT, HOST};
use hyper::{Request, StatusCode};
use qshield_base::backoff::Backoff;
use qshield_net::{BoxError, http1};
use qshield_pki::{CertifiedKey, TrustStore};
use qshield_tls::{
    Client, ClientSettings, Failure, Policy, ServerName, Session, SetupError, TlsStream,
};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep_until, timeout};
use zeroize::Zeroizing;

use crate::answer::{self, Call};
use crate::ledger::{self, Delivery, Receipt};
use crate::{KEY_BITS, Key, KeyId, ManagerUrl, SaeId, Status};

/// For an answer's head, and again for its body.
const MAX_ANSWER_BYTES: usize = 64 << 10;

/// Between tries to redeem one key.
const SHORTEST_WAIT: Duration = Duration::from_millis(25);
const LONGEST_WAIT: Duration = Duration::from_millis(500);

type Body = Zeroizing<Vec<u8>>;

pub struct ManagerSettings {
    pub url: ManagerUrl,
    /// The name to expect in its certificate, if not the URL's host.
    pub server_name: Option<ServerName<'static>>,
    /// The common name to expect in its certificate, in place of any alternative name.
    pub kme_id: Option<String>,
    pub policy: Arc<Policy>,
    pub trust: Arc<TrustStore>,
    /// The key manager takes our SAE ID from the one that is shown.
    pub credentials: Vec<CertifiedKey>,
    /// Where the ledger of used keys is kept.
    pub home: Option<PathBuf>,
}

/// A key manager's client. Each call has a connection of its own. A draw is never repeated, since
/// a key that was sent is gone.
pub struct Manager {
    url: ManagerUrl,
    client: Client,
    home: Option<PathBuf>,
}

/// Why a call failed and what to do next, in one line. It never holds a key.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

struct FailedCall {
    error: Error,
    /// Whether the key manager answered, and said no.
    is_refusal: bool,
}

impl Manager {
    /// For one call.
    pub const TIME_LIMIT: Duration = Duration::from_secs(5);
    /// The policy to use unless told another, since most key managers know only classical TLS.
    pub const DEFAULT_POLICY: &str = "compatible";

    pub fn new(settings: ManagerSettings, warnings: &mut Vec<String>) -> Result<Self, SetupError> {
        let ManagerSettings { url, server_name, kme_id, policy, trust, credentials, home } =
            settings;
        let settings = ClientSettings {
            policy,
            trust,
            server_name: server_name.unwrap_or_else(|| url.host.clone()),
            credentials,
            resumption: false,
            alpn: Vec::new(),
            follows_fleet: false,
        };
        Ok(Self { url, client: Client::with_common_name(settings, kme_id, warnings)?, home })
    }

    /// Uses no key.
    pub async fn status(&self, peer: &SaeId) -> Result<Status, Error> {
        Ok(self.examine(peer).await?.0)
    }

    /// The status, and the TLS that it came over.
    pub async fn examine(&self, peer: &SaeId) -> Result<(Status, Session), Error> {
        let (body, session) = self.call(Call::Status, peer).await.map_err(|failed| failed.error)?;
        Ok((answer::status(&body).map_err(|problem| self.error(&problem))?, session))
    }

    /// Takes a fresh key, which `peer` can redeem by its ID.
    pub async fn draw(&self, peer: &SaeId) -> Result<(KeyId, Key), Error> {
        let (body, _) = self.call(Call::Draw, peer).await.map_err(|failed| failed.error)?;
        self.take_key(&body, Call::Draw, Receipt::Drawn).await
    }

    /// Takes the key that `peer` drew. The standard doesn't say how soon a key reaches this site, nor
    /// what is answered until then, so after any refusal it asks again for as long as `time_limit`.
    pub async fn redeem(
        &self,
        peer: &SaeId,
        id: &KeyId,
        time_limit: Duration,
    ) -> Result<Key, Error> {
        let (call, deadline) = (Call::Redeem(id), Instant::now() + time_limit);
        let mut backoff = Backoff::new(SHORTEST_WAIT, LONGEST_WAIT);
        loop {
            let is_last = Instant::now() >= deadline;
            match self.call(call, peer).await {
                Ok((body, _)) if !is_last && answer::has_no_key(&body) => {}
                Ok((body, _)) => return Ok(self.take_key(&body, call, Receipt::Redeemed).await?.1),
                Err(failed) if failed.is_refusal && !is_last => {}
                Err(failed) => return Err(failed.error),
            }
            sleep_until(deadline.min(Instant::now() + backoff.next_delay())).await;
        }
    }

    async fn take_key(
        &self,
        body: &[u8],
        call: Call<'_>,
        receipt: Receipt,
    ) -> Result<(KeyId, Key), Error> {
        let (id, key) = answer::key(body, call).map_err(|problem| self.error(&problem))?;
        if !ledger::admit(Delivery::new(&key, receipt, &self.url), self.home.clone()).await {
            return Err(self.error(
                "it sent a key that was handed out before, and no key is used twice; report that \
                 to whoever runs it",
            ));
        }
        Ok((id, key))
    }

    async fn call(&self, call: Call<'_>, peer: &SaeId) -> Result<(Body, Session), FailedCall> {
        let method = match call {
            Call::Status => "status".to_owned(),
            Call::Draw => format!("enc_keys?number=1&size={KEY_BITS}"),
            Call::Redeem(id) => format!("dec_keys?key_ID={id}"),
        };
        let exchange = Box::pin(async {
            let stream = self.connect().await?;
            let session = stream.session().clone();
            let answer = self.get(stream, &self.url.path(peer, &method)).await;
            Ok((answer.map_err(|error| explain_http(&*error))?, session))
        });
        let outcome = timeout(Self::TIME_LIMIT, exchange).await.unwrap_or_else(|_| {
            let seconds = Self::TIME_LIMIT.as_secs();
            Err(format!("no answer within {seconds} seconds; check its load and the path to it"))
        });
        let (problem, is_refusal) = match outcome {
            Ok(((StatusCode::OK, body), session)) => return Ok((body, session)),
            Ok(((code, body), _)) => (answer::refusal(code, &body, call, peer), true),
            Err(problem) => (problem, false),
        };
        Err(FailedCall { error: self.error(&problem), is_refusal })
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
                    "check the CA, and the server name or the KME ID given for it"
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

//! One connection to one endpoint, bounded in time and in bytes.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use qshield_base::token_bucket::TokenBucket;
use qshield_crypto::Algorithm;
use qshield_tls::{ServerName, peek_at_answer, peek_at_chain};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::hello::Hello;
use super::target::{Service, Target};
use super::{HostSettings, starttls, without_tls};
use crate::wire::tls::{Said, record_header};

const USUAL_RATE: u32 = 200;
const MAX_ANSWER_BYTES: usize = 128 << 10;
/// Between the two halves of a split hello, so that the server reads the first alone.
const SPLIT_PAUSE: Duration = Duration::from_millis(50);

/// Why no connection could be made.
pub(super) struct Closed {
    pub(super) why: String,
    /// Whether the host itself said so, and not just a missing route or a firewall.
    pub(super) is_certain: bool,
}

/// Why a probe didn't get what it asked for.
pub(super) enum Miss {
    Closed(Closed),
    /// The fault is ours, such as too many open files.
    Local(io::Error),
    /// It hung up, or spoke another protocol. This is what it said.
    Other(Vec<u8>),
    /// The same, before there was any hello to refuse.
    Unready(Vec<u8>),
    Alert(u8),
    /// It speaks the protocol, and won't move to TLS.
    NoTls,
    Silent,
    /// It sent too much, or too slowly.
    Endless,
}

pub(super) struct Pacer {
    limits_loopback: bool,
    bucket: Mutex<TokenBucket>,
}

pub(super) struct Prober {
    pub(super) address: SocketAddr,
    pub(super) sni: Option<String>,
    /// The one that the user named.
    pub(super) given: Option<Service>,
    pub(super) settings: Arc<HostSettings>,
    pacer: Arc<Pacer>,
    /// Milliseconds spent waiting for its turns.
    paced: AtomicU64,
}

/// An open connection, and all that it has said since it was last asked.
pub(super) struct Talk<S = TcpStream> {
    stream: S,
    pub(super) heard: Vec<u8>,
    deadline: Instant,
}

impl Pacer {
    pub(super) fn new(rate: Option<NonZeroU32>) -> Self {
        let interval = Duration::from_secs(1) / rate.map_or(USUAL_RATE, NonZeroU32::get);
        Self { limits_loopback: rate.is_some(), bucket: Mutex::new(TokenBucket::new(1, interval)) }
    }

    async fn wait(&self, address: SocketAddr) {
        if self.limits_loopback || !address.ip().is_loopback() {
            // The turn is reserved before the wait, so that probes go in order.
            let mut turn = std::time::Instant::now();
            while let Err(later) = self.bucket.lock().admit(turn) {
                turn = later;
            }
            sleep_until(turn.into()).await;
        }
    }
}

impl Prober {
    pub(super) fn new(
        target: &Target,
        address: SocketAddr,
        settings: Arc<HostSettings>,
        pacer: Arc<Pacer>,
    ) -> Self {
        let sni = settings.server_name.clone().or_else(|| target.name().map(str::to_owned));
        Self { address, sni, given: target.service, settings, pacer, paced: AtomicU64::new(0) }
    }

    pub(super) fn paced(&self) -> Duration {
        Duration::from_millis(self.paced.load(Ordering::Relaxed))
    }

    /// As far as the point where the service negotiates.
    pub(super) async fn open(&self, service: Service) -> Result<Talk, Miss> {
        let mut talk = self.connect().await?;
        match starttls::upgrade(&mut talk, service, &self.host()).await {
            Err(Miss::Other(heard)) => Err(Miss::Unready(heard)),
            upgraded => upgraded.map(|()| talk),
        }
    }

    /// For a service with STARTTLS. None if a probe can't tell.
    pub(super) async fn accepts_cleartext(&self, service: Service) -> Option<bool> {
        if without_tls::shows_only_at_login(service) {
            return None;
        }
        let mut talk = self.connect().await.ok()?;
        without_tls::is_accepted(&mut talk, service, &self.host()).await.ok()?
    }

    fn host(&self) -> String {
        self.sni.clone().unwrap_or_else(|| self.address.ip().to_string())
    }

    async fn connect(&self) -> Result<Talk, Miss> {
        let asked = Instant::now();
        self.pacer.wait(self.address).await;
        self.paced.fetch_add(asked.elapsed().as_millis() as u64, Ordering::Relaxed);
        let stream = match timeout(self.settings.timeout, TcpStream::connect(self.address)).await {
            Ok(Ok(stream)) => stream,
            Ok(Err(error)) if !is_theirs(&error, self.address) => return Err(Miss::Local(error)),
            Ok(Err(error)) => {
                let why = format!("can't connect: {}", error.kind());
                let is_certain =
                    error.kind() == ErrorKind::ConnectionRefused || self.address.ip().is_loopback();
                return Err(Miss::Closed(Closed { why, is_certain }));
            }
            Err(_) => {
                let why = "no answer to a connection in time".to_owned();
                return Err(Miss::Closed(Closed { why, is_certain: false }));
            }
        };
        let _ = stream.set_nodelay(true);
        Ok(Talk::new(stream, self.settings.timeout))
    }

    pub(super) async fn ask(&self, service: Service, hello: &Hello) -> Result<Said, Miss> {
        self.send(service, &[&hello.encode(self.sni.as_deref())]).await
    }

    /// With a pause between the parts. What it gives has a choice.
    pub(super) async fn send(&self, service: Service, parts: &[&[u8]]) -> Result<Said, Miss> {
        let mut talk = self.open(service).await?;
        for (index, part) in parts.iter().enumerate() {
            if index > 0 {
                sleep(SPLIT_PAUSE).await;
            }
            talk.say(part).await;
        }
        let is_enough = |heard: &[u8]| {
            let said = Said::in_stream(heard);
            // Of another protocol, enough to tell which.
            let is_short = said.is_garbled
                && record_header(heard).is_none()
                && heard.len() < 16
                && !heard.contains(&b'\n');
            (said.is_settled() && !is_short) || said.was_retry
        };
        let missed = talk.hear(is_enough).await.err();
        let said = Said::in_stream(&talk.heard);
        match (said.choice, said.alert, missed) {
            (Some(_), _, None | Some(Miss::Other(_))) => Ok(said),
            (_, Some(code), _) => Err(Miss::Alert(code)),
            (.., missed) => Err(missed.unwrap_or(Miss::Other(talk.heard))),
        }
    }

    pub(super) async fn chain(
        &self,
        service: Service,
        group: &'static Algorithm,
        takes_post_quantum: bool,
    ) -> Option<Vec<Vec<u8>>> {
        let (stream, name, deadline) = self.open_for_handshake(service).await?;
        timeout_at(deadline, peek_at_chain(stream, name, group, takes_post_quantum)).await.ok()?
    }

    /// Whether PostgreSQL begins to authenticate the probe's user over TLS.
    pub(super) async fn postgres_asks_for_login(&self, group: &'static Algorithm) -> Option<bool> {
        let (stream, name, deadline) = self.open_for_handshake(Service::Postgres).await?;
        let answer = peek_at_answer(stream, name, group, without_tls::POSTGRES_STARTUP);
        Some(timeout_at(deadline, answer).await.ok()?? == b'R')
    }

    async fn open_for_handshake(
        &self,
        service: Service,
    ) -> Option<(impl Stream, ServerName<'static>, Instant)> {
        let Talk { stream, deadline, .. } = self.open(service).await.ok()?;
        let name = self.sni.clone().and_then(|name| name.try_into().ok());
        let name = name.unwrap_or(ServerName::IpAddress(self.address.ip().into()));
        let (from, to) = stream.into_split();
        Some((tokio::io::join(from.take(2 * MAX_ANSWER_BYTES as u64), to), name, deadline))
    }
}

pub(super) trait Stream: AsyncRead + AsyncWrite + Unpin {}

impl<S: AsyncRead + AsyncWrite + Unpin> Stream for S {}

impl<S: Stream> Talk<S> {
    pub(super) fn new(stream: S, patience: Duration) -> Self {
        Self { stream, heard: Vec::new(), deadline: Instant::now() + patience }
    }

    /// A write that fails shows in what is heard next.
    pub(super) async fn say(&mut self, bytes: &[u8]) {
        self.heard.clear();
        let _ = timeout_at(self.deadline, self.stream.write_all(bytes)).await;
    }

    pub(super) async fn hear(&mut self, is_enough: impl Fn(&[u8]) -> bool) -> Result<(), Miss> {
        for reads in 1u32.. {
            self.heard.reserve(16 << 10);
            match timeout_at(self.deadline, self.stream.read_buf(&mut self.heard)).await {
                Ok(Ok(1..)) if is_enough(&self.heard) => break,
                Ok(Ok(1..)) if self.heard.len() < MAX_ANSWER_BYTES && reads < 4096 => {}
                Ok(Ok(0) | Err(_)) => return Err(self.unexpected()),
                Err(_) if self.heard.is_empty() => return Err(Miss::Silent),
                _ => return Err(Miss::Endless),
            }
        }
        Ok(())
    }

    pub(super) fn unexpected(&self) -> Miss {
        Miss::Other(self.heard.clone())
    }
}

fn is_theirs(error: &io::Error, address: SocketAddr) -> bool {
    // This is how a host without IPv6 says that it has no route.
    if address.is_ipv6() && error.kind() == ErrorKind::AddrNotAvailable {
        return true;
    }
    use ErrorKind::{
        ConnectionRefused, ConnectionReset, HostUnreachable, NetworkUnreachable, TimedOut,
    };
    matches!(
        error.kind(),
        ConnectionRefused | ConnectionReset | HostUnreachable | NetworkUnreachable | TimedOut
    )
}

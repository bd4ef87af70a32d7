//! Reaching the service behind a route, with failover.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use qshield_pki::Credential;
use qshield_tls::{Client, Policy, ServerName};
use socket2::SockRef;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpStream, UnixStream, lookup_host};
use tokio::time::{Instant, timeout};

use crate::address::is_loopback;
use crate::metrics::{ListenerMetrics, Role};
use crate::outcome::{Ending, Outcome};
use crate::service::{Service, Violation};
use crate::settings::{Forward, Limits, Protocol};
use crate::socket::{Socket, Stream, Transport, set_keepalive};
use crate::{UpstreamAddress, postgres};

/// How long an upstream that failed is tried last.
const PENALTY: Duration = Duration::from_secs(5);
/// The system's resolver gives no time to live, and is too slow to ask for each connection.
const DNS_LIFETIME: Duration = Duration::from_secs(5);

pub(crate) struct Upstreams {
    targets: Vec<Target>,
    /// The name that the operator expects of them all, if not each one's own.
    server_name: Option<ServerName<'static>>,
    pub(crate) send_proxy: bool,
}

struct Target {
    address: UpstreamAddress,
    name: Arc<str>,
    client: Option<Client>,
    failed_at: Mutex<Option<Instant>>,
    resolved: tokio::sync::Mutex<Option<(Instant, Vec<SocketAddr>)>>,
}

impl Upstreams {
    /// `clients` has one for each address, or is empty for cleartext.
    pub(crate) fn new(forward: &Forward, clients: Vec<Client>) -> Self {
        let mut clients = clients.into_iter();
        let target = |address: &UpstreamAddress| Target {
            address: address.clone(),
            name: address.to_string().into(),
            client: clients.next(),
            failed_at: Mutex::default(),
            resolved: tokio::sync::Mutex::default(),
        };
        Self {
            targets: forward.to.iter().map(target).collect(),
            server_name: forward.tls.as_ref().and_then(|tls| tls.server_name.clone()),
            send_proxy: forward.send_proxy,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.targets.is_empty()
    }

    pub(crate) fn lists(&self, name: &str) -> bool {
        self.targets.iter().any(|target| *target.name == *name)
    }

    /// Tries each in order, those that failed lately last. `header` goes first on the wire.
    pub(crate) async fn connect(
        &self,
        service: &Service,
        header: &[u8],
        metrics: &ListenerMetrics,
    ) -> Result<(Stream, Arc<str>), Ending> {
        let (healthy, suspect): (Vec<_>, Vec<_>) =
            self.targets.iter().partition(|one| one.is_healthy());
        let mut last = Outcome::DialFailed;
        let mut reasons = Vec::new();
        for target in healthy.into_iter().chain(suspect) {
            match target.connect(service, header, metrics).await {
                Ok(stream) => {
                    target.set_failed_at(None);
                    return Ok((stream, target.name.clone()));
                }
                Err(Ending { outcome, reason }) => {
                    metrics.upstream_failed(&target.name, outcome);
                    if self.targets.len() > 1 && target.is_healthy() {
                        tracing::warn!(
                            "upstream {} failed, so others go first: {reason}",
                            target.name
                        );
                    }
                    target.set_failed_at(Some(Instant::now()));
                    // An upstream that hangs up has failed; only a client can abandon a connection.
                    last =
                        if outcome == Outcome::Abandoned { Outcome::DialFailed } else { outcome };
                    reasons.push(format!("upstream {}: {reason}", target.name));
                }
            }
        }
        Err(last.because(reasons.join("; ")))
    }

    /// A connection stays with its upstream even if that is no longer listed, while it complies.
    pub(crate) fn recheck(&self, upstream: &Stream) -> Result<(), Violation> {
        let Some(client) = self.any_client() else { return Ok(()) };
        let violation = |reason: String| Violation { reason, drain: client.policy().drain() };
        let Stream::Tls(upstream) = upstream else {
            return Err(violation("its upstream must now speak TLS".to_owned()));
        };
        client.recheck(upstream, self.server_name.as_ref()).map_err(|error| violation(error.reason))
    }

    pub(crate) fn policy(&self) -> Option<&Arc<Policy>> {
        Some(self.any_client()?.policy())
    }

    pub(crate) fn credentials(&self) -> impl Iterator<Item = &Credential> {
        self.any_client().into_iter().flat_map(Client::credentials)
    }

    pub(crate) fn describe(&self) -> String {
        let names: Vec<&str> = self.targets.iter().map(|target| &*target.name).collect();
        match self.policy() {
            _ if names.is_empty() => "a page that shows what was negotiated".to_owned(),
            Some(policy) => format!("{} over TLS (policy {})", names.join(", "), policy.name()),
            None => names.join(", "),
        }
    }

    /// They differ only in the name that they expect.
    fn any_client(&self) -> Option<&Client> {
        self.targets.first()?.client.as_ref()
    }
}

impl Target {
    async fn connect(
        &self,
        service: &Service,
        header: &[u8],
        metrics: &ListenerMetrics,
    ) -> Result<Stream, Ending> {
        let mut socket =
            match timeout(service.limits.dial_timeout(), self.dial(&service.limits)).await {
                Ok(Ok(transport)) => Socket::new(transport),
                Ok(Err(error)) if error.kind() != io::ErrorKind::TimedOut => {
                    return Err(Outcome::DialFailed.because(format_args!("can't connect: {error}")));
                }
                _ => return Err(Outcome::DialTimeout.because("no answer within the dial timeout")),
            };
        socket.write_all(header).await?;
        let Some(client) = &self.client else { return Ok(Stream::Plain(socket)) };

        // Boxed, so that a cleartext upstream doesn't pay for its size.
        let handshake = Box::pin(async {
            if service.protocol == Protocol::Postgres {
                postgres::request_tls(&mut socket).await?;
            }
            Ok(Box::new(client.connect(socket).await?))
        });
        let stream =
            timeout(service.limits.handshake_timeout(), handshake).await.unwrap_or_else(|_| {
                Err(Outcome::HandshakeTimeout.because("it didn't finish the handshake in time"))
            });
        metrics.handshake(Role::Client, stream.as_ref().map(|stream| stream.session()));
        stream.map(Stream::Tls)
    }

    async fn dial(&self, limits: &Limits) -> io::Result<Transport> {
        let (host, port) = match &self.address {
            UpstreamAddress::Unix(path) => {
                return Ok(Transport::Unix(UnixStream::connect(path).await?));
            }
            UpstreamAddress::Ip(address) => return dial_tcp(*address, limits).await,
            UpstreamAddress::Named(host, port) => (host, *port),
        };
        let addresses = self.resolve(host, port).await?;
        // One silent address mustn't use up the time of the others.
        let share = limits.dial_timeout().div_f64(addresses.len().clamp(1, 4) as f64);
        let mut failure = io::Error::other("the name's lookup is slow, or found no address");
        for address in addresses {
            match timeout(share, dial_tcp(address, limits))
                .await
                .unwrap_or_else(|late| Err(late.into()))
            {
                Ok(transport) => return Ok(transport),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// The lock is held through the lookup, so that a burst of connections makes only one.
    async fn resolve(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        let mut resolved = self.resolved.lock().await;
        if let Some((_, addresses)) =
            resolved.as_ref().filter(|(at, _)| at.elapsed() < DNS_LIFETIME)
        {
            return Ok(addresses.clone());
        }
        // If this lookup is given up on, the next waits its turn instead of taking another thread.
        let previous = resolved.take().map(|(_, addresses)| addresses).unwrap_or_default();
        *resolved = Some((Instant::now(), previous));
        let found = lookup_host((host, port)).await.inspect_err(|_| *resolved = None)?;
        Ok(resolved.insert((Instant::now(), found.collect())).1.clone())
    }

    fn is_healthy(&self) -> bool {
        let failed_at = *self.failed_at.lock().unwrap_or_else(PoisonError::into_inner);
        failed_at.is_none_or(|time| time.elapsed() > PENALTY)
    }

    fn set_failed_at(&self, time: Option<Instant>) {
        *self.failed_at.lock().unwrap_or_else(PoisonError::into_inner) = time;
    }
}

async fn dial_tcp(address: SocketAddr, limits: &Limits) -> io::Result<Transport> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    // A peer on this host can't vanish without the kernel saying so.
    if !is_loopback(address.ip()) {
        set_keepalive(&SockRef::from(&stream), limits.keepalive())?;
    }
    Ok(Transport::Tcp(stream))
}

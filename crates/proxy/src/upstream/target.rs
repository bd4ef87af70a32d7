//! One upstream: dialling it, its handshake, and what has gone wrong with it lately.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use qshield_net::address::UpstreamAddress;
use qshield_tls::{Client, TlsStream};
use tokio::io::AsyncWriteExt;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};

use crate::config::intercept::Intercepted;
use crate::config::settings::{Limits, Protocol};
use crate::io::dial::{Dialler, Origin};
use crate::io::postgres;
use crate::io::socket::{Socket, Stream};
use crate::telemetry::metrics::{ListenerMetrics, Role};
use crate::telemetry::outcome::{CloseReason, Outcome};
use crate::telemetry::path_watch::PathWatch;

/// How long an upstream that failed is tried last.
const FAILURE_BACKOFF: Duration = Duration::from_secs(5);
/// How long the secondary group goes first once it has got through, so that not all must stall.
const SECONDARY_TIME: Duration = Duration::from_mins(1);
/// Each costs PostgreSQL a process, and comes from someone who has proved nothing.
const MAX_CLEARTEXT_CANCELS: usize = 8;

pub(crate) struct Target {
    dialler: Dialler,
    pub(crate) name: Arc<str>,
    pub(crate) client: Option<Client>,
    pub(crate) cleartext_cancels: Semaphore,
    must_be_a_sidecar: bool,
    failed_at: Mutex<Option<Instant>>,
    stalled_at: Mutex<Option<Instant>>,
}

/// What one connection to it needs.
pub(crate) struct DialOptions<'a> {
    pub(crate) limits: &'a Limits,
    /// Goes first on the wire.
    pub(crate) header: &'a [u8],
    pub(crate) protocol: Protocol,
    pub(crate) metrics: &'a Arc<ListenerMetrics>,
}

type Secured = Result<Box<TlsStream<Socket>>, CloseReason>;

impl Target {
    pub(crate) fn new(
        address: &UpstreamAddress,
        intercepts: Option<Intercepted>,
        client: Option<Client>,
    ) -> Self {
        let origin = match (intercepts, &client) {
            (None, _) => Origin::Any,
            (Some(outbound), Some(_)) => Origin::Marked(outbound.mark),
            (Some(_), None) => Origin::NotLoopback,
        };
        Self {
            dialler: Dialler::new(address.clone(), origin),
            name: address.to_string().into(),
            client,
            cleartext_cancels: Semaphore::new(MAX_CLEARTEXT_CANCELS),
            must_be_a_sidecar: intercepts.is_some(),
            failed_at: Mutex::default(),
            stalled_at: Mutex::default(),
        }
    }

    pub(crate) async fn connect(&self, options: &DialOptions<'_>) -> Result<Stream, CloseReason> {
        match &self.client {
            // Boxed, so that a cleartext upstream doesn't pay for its size.
            Some(client) => Box::pin(self.connect_tls(client, options)).await.map(Stream::Tls),
            None => self.dial(options).await.map(Stream::Plain),
        }
    }

    /// Only silence leads to the secondary group. A refusal never does.
    pub(crate) async fn connect_tls(&self, client: &Client, options: &DialOptions<'_>) -> Secured {
        let has_stalled =
            self.stalled_at.lock().is_some_and(|time| time.elapsed() < SECONDARY_TIME);
        let first = self.handshake(client, options, has_stalled).await;
        match (first, client.policy().secondary_key_exchange()) {
            (Err(_), _) if has_stalled => {
                *self.stalled_at.lock() = None;
                self.handshake(client, options, false).await
            }
            (Err(stall), Some(group)) if stall.outcome == Outcome::HandshakeTimeout => {
                let second = self.handshake(client, options, true).await.map_err(|then| {
                    stall.outcome.because(format_args!(
                        "{}; and with {group}, {}",
                        stall.reason, then.reason
                    ))
                })?;
                let before = self.stalled_at.lock().replace(Instant::now());
                if before.is_none_or(|time| time.elapsed() >= SECONDARY_TIME) {
                    tracing::warn!(
                        "upstream {} stalled, so new handshakes offer the secondary group {group} for a minute",
                        self.name
                    );
                }
                Ok(second)
            }
            (first, _) => first,
        }
    }

    pub(crate) fn is_healthy(&self) -> bool {
        self.failed_at.lock().is_none_or(|time| time.elapsed() > FAILURE_BACKOFF)
    }

    pub(crate) fn set_failed(&self, has_failed: bool) {
        *self.failed_at.lock() = has_failed.then(Instant::now);
    }

    async fn dial(
        &self,
        &DialOptions { limits, header, .. }: &DialOptions<'_>,
    ) -> Result<Socket, CloseReason> {
        let mut socket = match timeout(limits.dial_timeout(), self.dialler.dial(limits)).await {
            Ok(Ok(transport)) => Socket::new(transport),
            Ok(Err(error)) if error.kind() != io::ErrorKind::TimedOut => {
                return Err(Outcome::DialFailed.because(format_args!("can't connect: {error}")));
            }
            _ => return Err(Outcome::DialTimeout.because("no answer within the dial timeout")),
        };
        if let Some(client) = &self.client {
            socket.fit_window(|| client.flight_len());
        }
        socket.write_all(header).await?;
        Ok(socket)
    }

    async fn handshake(
        &self,
        client: &Client,
        options: &DialOptions<'_>,
        is_secondary: bool,
    ) -> Secured {
        let (mut socket, time_limit) =
            (self.dial(options).await?, options.limits.handshake_timeout());
        socket.watch(PathWatch::new(options.metrics, Role::Client, time_limit));
        let handshake = Box::pin(async {
            if options.protocol == Protocol::Postgres {
                postgres::request_tls(&mut socket).await?;
            }
            let mut stream = Box::new(match is_secondary {
                true => client.connect_secondary(socket).await?,
                false => client.connect(socket).await?,
            });
            stream.io_mut().handshake_done();
            if self.must_be_a_sidecar && stream.alpn().is_none() {
                return Err(Outcome::RefusedPolicy.because("it is the right node, but no sidecar answered; give it an inbound rule for this address"));
            }
            Ok(stream)
        });
        let stream: Secured = timeout(time_limit, handshake).await.unwrap_or_else(|_| {
            let advice = if options.limits.mss.is_none() {
                " (if the path drops large packets, set `mss`)"
            } else {
                ""
            };
            Err(Outcome::HandshakeTimeout
                .because(format_args!("it didn't finish the handshake in time{advice}")))
        });
        options.metrics.handshake(Role::Client, stream.as_ref().map(|stream| stream.session()));
        if is_secondary && stream.is_ok() {
            options.metrics.took_secondary();
        }
        stream
    }
}

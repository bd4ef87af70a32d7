//! One JSON line for each connection, written by a thread of its own.

use std::collections::HashMap;
use std::fs::OpenOptions;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use qshield_tls::{Offer, Session};
use serde::Serialize;
use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder, WorkerGuard};

use crate::outcome::{Ending, Outcome};
use crate::relay::Relay;
use crate::settings::AccessLogTarget;

/// Past this many waiting lines, new ones are dropped and counted. Traffic never waits for a disk.
const QUEUE_LINES: usize = 16_384;
/// Of the connections that fail before relaying, each outcome gets this many lines at once...
const FAILURE_BURST: u32 = 20;
/// ...and then one in each such interval.
const FAILURE_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct AccessLog {
    lines: Option<NonBlocking>,
    /// Failures are worth a warning too, unless the log is on standard error already.
    warns: bool,
    sink: Arc<SinkState>,
    throttles: Mutex<HashMap<Outcome, Throttle>>,
}

/// What is known of a connection beyond its two streams.
pub(crate) struct Record {
    pub(crate) started: Instant,
    /// Absent on a Unix socket.
    pub(crate) peer: Option<SocketAddr>,
    /// The proxy that vouched for `peer`.
    pub(crate) via: Option<SocketAddr>,
    pub(crate) upstream: Option<Arc<str>>,
    pub(crate) policy: Option<Arc<qshield_tls::Policy>>,
    /// Kept only until the handshake succeeds.
    pub(crate) offer: Option<Arc<Offer>>,
    /// Kept only until the relay starts.
    pub(crate) session: Option<Box<Session>>,
}

#[derive(Serialize)]
struct Line<'a> {
    schema: u8,
    time: String,
    listener: &'a str,
    peer: Option<SocketAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    via: Option<SocketAddr>,
    outcome: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'a str>,
    policy: Option<&'a str>,
    #[serde(flatten)]
    tls: Tls<'a>,
    upstream: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    upstream_tls: Option<Tls<'a>>,
    bytes_in: u64,
    bytes_out: u64,
    duration_ms: u128,
    #[serde(skip_serializing_if = "Option::is_none")]
    offered: Option<Offered>,
    #[serde(skip_serializing_if = "Option::is_none")]
    admitted_by: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    suppressed: Option<u64>,
}

#[derive(Serialize)]
struct Tls<'a> {
    sni: Option<&'a str>,
    identity: Option<&'a str>,
    version: Option<&'static str>,
    group: Option<&'static str>,
    signature: Option<&'static str>,
    client_signature: Option<&'static str>,
    cipher: Option<&'static str>,
    resumed: Option<bool>,
    retried: Option<bool>,
    status: &'static str,
    authentication: &'static str,
}

#[derive(Serialize)]
struct Offered {
    versions: Vec<String>,
    groups: Vec<String>,
    signatures: Vec<String>,
}

impl AccessLog {
    /// With no target the log goes to standard error. Dropping the guard writes what is queued.
    pub(crate) fn open(target: Option<&AccessLogTarget>) -> Result<(Self, Option<WorkerGuard>)> {
        let state = Arc::<SinkState>::default();
        let sink = |out: Box<dyn Write + Send>, path: Option<&PathBuf>| {
            let sink = Sink { out, path: path.cloned(), state: state.clone(), failing: false };
            NonBlockingBuilder::default()
                .buffered_lines_limit(QUEUE_LINES)
                .thread_name("access-log")
                .finish(sink)
        };
        let (lines, guard) = match target {
            Some(AccessLogTarget::Off) => None,
            None => Some(sink(Box::new(io::stderr()), None)),
            Some(AccessLogTarget::Stdout) => Some(sink(Box::new(io::stdout()), None)),
            Some(AccessLogTarget::File(path)) => {
                let file = append_to(path)
                    .with_context(|| format!("{}: can't open the access log", path.display()))?;
                Some(sink(file, Some(path)))
            }
        }
        .unzip();
        Ok((
            Self { lines, warns: target.is_some(), sink: state, throttles: Mutex::default() },
            guard,
        ))
    }

    /// Makes the next line go to a fresh file of the same name, for log rotation.
    pub(crate) fn reopen(&self) {
        self.sink.reopen.store(true, Ordering::Relaxed);
    }

    pub(crate) fn dropped(&self) -> u64 {
        let overflowed =
            self.lines.as_ref().map_or(0, |lines| lines.error_counter().dropped_lines());
        overflowed as u64 + self.sink.lost.load(Ordering::Relaxed)
    }

    pub(crate) fn write(
        &self,
        listener: &str,
        record: &Record,
        relay: Option<&Relay>,
        ending: Option<&Ending>,
    ) {
        let mut suppressed = 0;
        let never_worked =
            |ending: &&Ending| relay.is_none() || ending.outcome == Outcome::PeerRefused;
        if let Some(ending) = ending.filter(never_worked) {
            let mut throttles = self.throttles.lock().unwrap_or_else(PoisonError::into_inner);
            let Some(skipped) = throttles.entry(ending.outcome).or_default().admit(Instant::now())
            else {
                return;
            };
            suppressed = skipped;
            // Health checks and port scans connect and leave all day.
            if self.warns && ending.outcome != Outcome::Abandoned {
                let peer = record
                    .peer
                    .map_or_else(|| "a local client".to_owned(), |peer| peer.to_string());
                tracing::warn!(
                    "{listener}: {} for {peer}: {}",
                    ending.outcome.name(),
                    ending.reason
                );
            }
        }
        if let Some(mut lines) = self.lines.clone()
            && let Ok(mut bytes) =
                serde_json::to_vec(&Line::new(listener, record, relay, ending, suppressed))
        {
            bytes.push(b'\n');
            let _ = lines.write_all(&bytes);
        }
    }
}

impl Record {
    pub(crate) fn new(peer: Option<SocketAddr>) -> Self {
        Self {
            started: Instant::now(),
            peer,
            via: None,
            upstream: None,
            policy: None,
            offer: None,
            session: None,
        }
    }
}

impl<'a> Line<'a> {
    fn new(
        listener: &'a str,
        record: &'a Record,
        relay: Option<&'a Relay>,
        ending: Option<&'a Ending>,
        suppressed: u64,
    ) -> Self {
        let front = relay.and_then(|relay| relay.client.session()).or(record.session.as_deref());
        let back = relay.and_then(|relay| relay.upstream.session());
        let offer = record.offer.as_deref();
        let mut tls = Tls::of(front.or(back));
        tls.sni = tls.sni.or(offer.and_then(Offer::server_name));
        let (bytes_in, bytes_out) = relay.map(Relay::bytes).unwrap_or_default();
        let outcome = ending.map_or(Outcome::Ok, |ending| ending.outcome);
        Self {
            schema: 1,
            time: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            listener,
            peer: record.peer,
            via: record.via,
            outcome: outcome.name(),
            reason: ending.map(|ending| ending.reason.as_str()),
            policy: record.policy.as_ref().map(|policy| policy.name()),
            tls,
            upstream: record.upstream.as_deref(),
            upstream_tls: front.and(back).map(|back| Tls::of(Some(back))),
            bytes_in,
            bytes_out,
            duration_ms: record.started.elapsed().as_millis(),
            offered: offer.map(|offer| Offered {
                versions: offer.version_names(),
                groups: offer.group_names(),
                signatures: offer.signature_names(),
            }),
            admitted_by: offer
                .filter(|_| outcome == Outcome::RefusedPolicy)
                .map(Offer::admitted_by),
            suppressed: Some(suppressed).filter(|count| *count > 0),
        }
    }
}

impl<'a> Tls<'a> {
    fn of(session: Option<&'a Session>) -> Self {
        let verdict = |is_safe: fn(&Session) -> bool| match session.map(is_safe) {
            Some(true) => "quantum-safe",
            Some(false) => "classical",
            None => "unknown",
        };
        Self {
            sni: session.and_then(|session| session.server_name.as_deref()),
            identity: session.and_then(|session| Some(session.peer.as_ref()?.identity.as_str())),
            version: session.map(|session| session.version().name()),
            group: session.map(|session| session.group.name()),
            signature: session.and_then(|session| Some(session.signature()?.name())),
            client_signature: session.and_then(|session| Some(session.client_signature()?.name())),
            cipher: session.map(|session| session.suite.name()),
            resumed: session.map(|session| session.resumed),
            retried: session.map(|session| session.retried),
            status: verdict(|session| session.group.is_quantum_safe()),
            authentication: verdict(Session::has_quantum_safe_authentication),
        }
    }
}

#[derive(Default)]
struct Throttle {
    /// When the lines let through so far will have been paid off.
    paid_at: Option<Instant>,
    skipped: u64,
}

impl Throttle {
    /// If a line may be written, gives the number skipped since the last.
    fn admit(&mut self, now: Instant) -> Option<u64> {
        let paid_at = self.paid_at.unwrap_or(now).max(now) + FAILURE_INTERVAL;
        if paid_at > now + FAILURE_INTERVAL * FAILURE_BURST {
            self.skipped += 1;
            return None;
        }
        self.paid_at = Some(paid_at);
        Some(std::mem::take(&mut self.skipped))
    }
}

#[derive(Default)]
struct SinkState {
    reopen: AtomicBool,
    lost: AtomicU64,
}

struct Sink {
    out: Box<dyn Write + Send>,
    path: Option<PathBuf>,
    state: Arc<SinkState>,
    failing: bool,
}

impl Write for Sink {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if let Some(path) =
            self.path.as_ref().filter(|_| self.state.reopen.swap(false, Ordering::Relaxed))
        {
            match append_to(path) {
                Ok(file) => self.out = file,
                Err(error) => {
                    tracing::error!("{}: can't reopen the access log: {error}", path.display())
                }
            }
        }
        let written = self.out.write_all(line);
        if let Err(error) = &written {
            self.state.lost.fetch_add(1, Ordering::Relaxed);
            if !self.failing {
                tracing::error!("can't write the access log, so lines are being lost: {error}");
            }
        }
        self.failing = written.is_err();
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

fn append_to(path: &Path) -> io::Result<Box<dyn Write + Send>> {
    Ok(Box::new(OpenOptions::new().append(true).create(true).mode(0o640).open(path)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_gets_a_burst_and_then_a_trickle_that_counts_the_rest() {
        let (mut throttle, now) = (Throttle::default(), Instant::now());
        assert_eq!((0..1000).filter_map(|_| throttle.admit(now)).count(), 20);
        assert_eq!(throttle.admit(now + FAILURE_INTERVAL), Some(980));
        assert_eq!(throttle.admit(now + FAILURE_INTERVAL), None);
    }
}

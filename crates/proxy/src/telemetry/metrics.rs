//! Prometheus metrics. Every label comes from the settings, DNS or a fixed table, never from a peer.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use hyper::StatusCode;
use parking_lot::Mutex;
use prometheus_client::encoding::{EncodeLabelValue, LabelValueEncoder, text};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::{Metric, Registry};
use qshield_fleet::node::usage::PathProblems;
use qshield_pki::{CertifiedKey, SignedCrl, TokenHealth};
use qshield_tls::Session;

use super::node_status::NodeStatus;
use super::outcome::{CloseReason, Outcome};
use super::renewals::{SourceMetrics, SourceSeries};
use super::usage::UsageCounters;

type Labels<const N: usize> = [(&'static str, Value); N];

pub(crate) struct Metrics {
    registry: Registry,
    handshakes: Family<Labels<5>, Counter>,
    retries: Family<Labels<2>, Counter>,
    resumptions: Family<Labels<2>, Counter>,
    timeouts: Family<Labels<2>, Counter>,
    retransmissions: Family<Labels<2>, Counter>,
    stalls: Family<Labels<3>, Counter>,
    secondaries: Family<Labels<1>, Counter>,
    connections: Family<Labels<2>, Counter>,
    live: Family<Labels<1>, Gauge>,
    draining: Family<Labels<1>, Gauge>,
    bytes: Family<Labels<2>, Counter>,
    upstream_failures: Family<Labels<2>, Counter>,
    /// Locked while they are filled and written out.
    upstreams: Mutex<UpstreamFamilies>,
    expiry: Family<Labels<3>, Gauge>,
    token_up: Family<Labels<1>, Gauge>,
    /// Of the keys in use that are on a token.
    tokens: Mutex<Vec<TokenHealth>>,
    requests: Family<Labels<3>, Counter>,
    downgrades: Family<Labels<2>, Counter>,
    crl_due: Family<Labels<2>, Gauge>,
    crls_stale: Gauge,
    crl_fetches: Arc<SourceMetrics>,
    acme_attempts: Arc<SourceMetrics>,
    reloads: Family<Labels<1>, Counter>,
    settings_current: Gauge,
    old_processes: Gauge,
    fleet_revision: Family<Labels<1>, Gauge>,
    control_connected: Family<Labels<1>, Gauge>,
    rekeys: Family<Labels<4>, Counter>,
    links: Family<Labels<6>, Gauge>,
    qkd_keys: Family<Labels<2>, Counter>,
    qkd_stock: Family<Labels<2>, Gauge>,
    qkd_up: Family<Labels<2>, Gauge>,
    log_lines_dropped: Counter,
    memory_used: Gauge,
    memory_limit: Gauge,
    memory_pauses: Counter,
    mesh_connections: Family<Labels<2>, Counter>,
    mesh_entries: Gauge,
    mesh_changes: Counter,
}

/// The memory budget, at the time of a scrape.
pub(crate) struct MemorySample {
    pub(crate) used: usize,
    pub(crate) limit: usize,
    pub(crate) pauses: usize,
}

/// Filled for each scrape, so that an address that is gone leaves no series.
struct UpstreamFamilies {
    resolves: Family<Labels<3>, Gauge>,
    healthy: Family<Labels<4>, Gauge>,
    active: Family<Labels<4>, Gauge>,
    selections: Family<Labels<4>, Counter>,
    ejections: Family<Labels<4>, Counter>,
}

/// One entry in a route's `to`, at the time of a scrape.
pub(crate) struct UpstreamSample {
    pub(crate) listener: Arc<str>,
    pub(crate) route: Arc<str>,
    pub(crate) upstream: Arc<str>,
    /// Absent unless it is a name.
    pub(crate) resolves: Option<bool>,
    pub(crate) addresses: Vec<AddressSample>,
}

pub(crate) struct AddressSample {
    pub(crate) address: Arc<str>,
    pub(crate) is_healthy: bool,
    pub(crate) active: usize,
    pub(crate) selections: u64,
    pub(crate) ejections: u64,
}

/// The metrics, seen from one listener.
pub(crate) struct ListenerMetrics {
    all: Arc<Metrics>,
    pub(crate) label: Arc<str>,
    live: Gauge,
    draining: Gauge,
    /// On a node of a fleet.
    usage: Option<Arc<UsageCounters>>,
}

/// Our end of a handshake.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    Server,
    Client,
}

/// Holds a gauge up by one until dropped.
pub(crate) struct GaugeGuard(Gauge);

/// Keeps a gauge on the page until dropped.
pub(crate) struct GaugeSeries<const N: usize>(Family<Labels<N>, Gauge>, Labels<N>);
pub(crate) type LinkSeries = GaugeSeries<6>;

#[derive(Clone, Debug, Eq, Hash, PartialEq)]
enum Value {
    Fixed(&'static str),
    Configured(Arc<str>),
}

impl Metrics {
    pub(crate) fn new() -> Self {
        fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
            let metric = M::default();
            registry.register(name, help, metric.clone());
            metric
        }
        let mut registry = Registry::with_prefix("qshield");
        let all = &mut registry;
        let metrics = Self {
            handshakes: add(all, "handshakes", "TLS handshakes"),
            retries: add(
                all,
                "hello_retries",
                "Completed handshakes that took a HelloRetryRequest",
            ),
            resumptions: add(all, "resumptions", "Handshakes that resumed a session"),
            timeouts: add(
                all,
                "timeouts",
                "Handshakes, dials, writes and idle connections that timed out",
            ),
            retransmissions: add(
                all,
                "retransmissions",
                "TCP segments that TLS connections sent again",
            ),
            stalls: add(all, "handshake_stalls", "Handshakes that ran out of time"),
            secondaries: add(
                all,
                "secondary_handshakes",
                "Handshakes that took the secondary group after a stall",
            ),
            connections: add(all, "connections", "Connections that have ended"),
            live: add(all, "connections_live", "Connections that are open"),
            draining: add(
                all,
                "connections_draining",
                "Open connections that have a time to close",
            ),
            bytes: add(all, "relayed_bytes", "Payload of the connections that have ended"),
            upstream_failures: add(
                all,
                "upstream_failures",
                "Failed attempts to reach an upstream",
            ),
            upstreams: Mutex::new(UpstreamFamilies {
                resolves: add(all, "upstream_resolves", "1 if a name's latest lookup worked"),
                healthy: add(all, "upstream_healthy", "1 unless an address is down or ejected"),
                active: add(all, "upstream_active", "An address's open connections or requests"),
                selections: add(all, "upstream_selections", "Times that an address was chosen"),
                ejections: add(all, "upstream_ejections", "Times that an address turned unhealthy"),
            }),
            expiry: add(all, "certificate_expiry_timestamp_seconds", "When a chain in use expires"),
            token_up: add(
                all,
                "pkcs11_up",
                "1 if a token made the last signature that a key was asked for",
            ),
            tokens: Mutex::default(),
            requests: add(all, "http_requests", "HTTP requests that have ended"),
            downgrades: add(
                all,
                "downgrades",
                "Uses of a classical key exchange or client certificate",
            ),
            crl_due: add(all, "crl_next_update_timestamp_seconds", "When a CRL in use turns stale"),
            crls_stale: add(all, "crls_stale", "CRLs in use that are past their next update"),
            crl_fetches: SourceMetrics::register(
                all,
                ["crl_fetch_up", "1 if the last fetch of a CRL's URL worked"],
                ["crl_fetches", "Fetches of a CRL's URL"],
            ),
            acme_attempts: SourceMetrics::register(
                all,
                ["acme_up", "1 if a name's last exchange with its CA worked"],
                ["acme_attempts", "Orders, and requests for renewal information"],
            ),
            reloads: add(all, "reloads", "Attempts to reload"),
            settings_current: add(all, "settings_current", "0 if the last reload was refused"),
            old_processes: add(
                all,
                "old_processes",
                "Processes from before an upgrade, with connections",
            ),
            fleet_revision: add(
                all,
                "fleet_revision",
                "The fleet's revision that this node enforces",
            ),
            control_connected: add(
                all,
                "control_connected",
                "1 while this node has a control plane",
            ),
            rekeys: add(all, "rekeys", "Attempts to re-key a link"),
            links: add(all, "link_rekeys", "Each open link's present session, and its re-keys"),
            qkd_keys: add(all, "qkd_keys", "QKD keys that sessions used or went without"),
            qkd_stock: add(all, "qkd_keys_stored", "Keys that the key manager has for an upstream"),
            qkd_up: add(all, "qkd_up", "1 while the key manager answers"),
            log_lines_dropped: add(
                all,
                "access_log_dropped",
                "Access log lines lost to a slow or failing file",
            ),
            memory_used: add(all, "memory_used_bytes", "Memory that counts toward max_memory"),
            memory_limit: add(all, "memory_limit_bytes", "The value of max_memory"),
            memory_pauses: add(all, "memory_pauses", "Reads and requests that waited for memory"),
            mesh_connections: add(
                all,
                "mesh_connections",
                "Connections that a pod's sidecar has set up",
            ),
            mesh_entries: add(
                all,
                "mesh_table_entries",
                "Pods, Service ports and endpoints that a sidecar knows",
            ),
            mesh_changes: add(all, "mesh_table_changes", "Entries that the control plane has sent"),
            registry,
        };
        metrics.settings_current.set(1);
        metrics
    }

    pub(crate) fn listener(
        self: &Arc<Self>,
        label: Arc<str>,
        usage: Option<Arc<UsageCounters>>,
    ) -> ListenerMetrics {
        let labels = [("listener", Value::Configured(label.clone()))];
        let (live, draining) =
            (self.live.get_or_create_owned(&labels), self.draining.get_or_create_owned(&labels));
        ListenerMetrics { all: self.clone(), label, live, draining, usage }
    }

    pub(crate) fn reloaded(&self, applied: bool) {
        let outcome = if applied { "ok" } else { "refused" };
        self.reloads.get_or_create(&[("outcome", Value::Fixed(outcome))]).inc();
        self.settings_current.set(applied.into());
    }

    pub(crate) fn mesh_connection(&self, direction: &'static str, is_tls: bool) {
        let transport = Value::Fixed(if is_tls { "tls" } else { "cleartext" });
        self.mesh_connections
            .get_or_create(&[("direction", Value::Fixed(direction)), ("transport", transport)])
            .inc();
    }

    pub(crate) fn mesh_table_changed(&self, changes: usize, entries: usize) {
        self.mesh_entries.set(entries as i64);
        self.mesh_changes.inc_by(changes as u64);
    }

    pub(crate) fn set_old_processes(&self, count: usize) {
        self.old_processes.set(count as i64);
    }

    pub(crate) fn set_node_status(&self, node_status: &NodeStatus) {
        let node = [("node", Value::Configured(node_status.name.as_str().into()))];
        self.fleet_revision.get_or_create(&node).set(node_status.revision.into());
        self.control_connected.get_or_create(&node).set(node_status.control_plane.is_some().into());
    }

    /// Replaces the set of certificates in use, each with its listener's label.
    pub(crate) fn applied<'a>(
        &self,
        certificates: impl Iterator<Item = (Arc<str>, &'a CertifiedKey)>,
    ) {
        self.expiry.clear();
        let mut tokens = self.tokens.lock();
        tokens.clear();
        for (listener, credential) in certificates {
            tokens.extend(credential.key().token_health());
            let labels = [
                ("listener", Value::Configured(listener)),
                ("certificate", Value::Configured(credential.origin().into())),
                ("signature", Value::Fixed(credential.key().algorithm().name())),
            ];
            self.expiry.get_or_create(&labels).set(unix_seconds(credential.not_after()));
        }
    }

    /// Replaces the set of CRLs in use.
    pub(crate) fn hold_crls<'a>(&self, crls: impl Iterator<Item = &'a SignedCrl>, now: SystemTime) {
        self.crl_due.clear();
        let mut stale = 0;
        for SignedCrl { crl, file, .. } in crls {
            let labels = [
                ("file", Value::Configured(file.to_string_lossy().into())),
                ("issuer", Value::Configured(crl.issuer().to_string().into())),
            ];
            // A file may hold several of a CA's partitions, and the first to turn stale matters.
            let (gauge, due) = (self.crl_due.get_or_create(&labels), unix_seconds(crl.next_update));
            if gauge.get() == 0 || due < gauge.get() {
                gauge.set(due);
            }
            stale += i64::from(crl.next_update < now);
        }
        self.crls_stale.set(stale);
    }

    pub(crate) fn crl_fetches(&self, url: &impl ToString) -> SourceSeries {
        self.crl_fetches.series(vec![("url", url.to_string())])
    }

    pub(crate) fn acme_attempts(
        &self,
        name: &impl ToString,
        directory: &impl ToString,
    ) -> SourceSeries {
        self.acme_attempts
            .series(vec![("name", name.to_string()), ("directory", directory.to_string())])
    }

    pub(crate) fn set_memory(&self, MemorySample { used, limit, pauses }: MemorySample) {
        self.memory_used.set(used.try_into().unwrap_or(i64::MAX));
        self.memory_limit.set(limit.try_into().unwrap_or(i64::MAX));
        self.memory_pauses.inner().fetch_max(pauses as u64, std::sync::atomic::Ordering::Relaxed);
    }

    pub(crate) fn render(&self, log_lines_dropped: u64, upstreams: Vec<UpstreamSample>) -> String {
        let families = self.upstreams.lock();
        families.fill(upstreams);
        self.token_up.clear();
        for token in self.tokens.lock().iter() {
            self.token_up
                .get_or_create(&[("key", Value::Configured(token.key.as_str().into()))])
                .set(token.is_up().into());
        }
        self.log_lines_dropped
            .inner()
            .fetch_max(log_lines_dropped, std::sync::atomic::Ordering::Relaxed);
        let mut page = String::new();
        // Writing to a string can't fail.
        let _ = text::encode(&mut page, &self.registry);
        page
    }
}

impl UpstreamFamilies {
    fn fill(&self, upstreams: Vec<UpstreamSample>) {
        self.resolves.clear();
        [&self.healthy, &self.active].into_iter().for_each(Family::clear);
        [&self.selections, &self.ejections].into_iter().for_each(Family::clear);
        let label = |name, value: &Arc<str>| (name, Value::Configured(value.clone()));
        for UpstreamSample { listener, route, upstream, resolves, addresses } in upstreams {
            let names = [
                label("listener", &listener),
                label("route", &route),
                label("upstream", &upstream),
            ];
            if let Some(resolves) = resolves {
                self.resolves.get_or_create(&names).set(resolves.into());
            }
            for sample in addresses {
                let [listener, route, upstream] = names.clone();
                let labels = [listener, route, upstream, label("address", &sample.address)];
                self.healthy.get_or_create(&labels).set(sample.is_healthy.into());
                self.active.get_or_create(&labels).inc_by(sample.active as i64);
                self.selections.get_or_create(&labels).inc_by(sample.selections);
                self.ejections.get_or_create(&labels).inc_by(sample.ejections);
            }
        }
    }
}

impl ListenerMetrics {
    pub(crate) fn handshake(&self, role: Role, result: Result<&Session, &CloseReason>) {
        let session = result.ok();
        let outcome = result.map_or_else(|ending| ending.outcome, |_| Outcome::Ok);
        let signature = session.and_then(Session::signature);
        let [listener, role] = self.with("role", role.name());
        let labels = [
            listener.clone(),
            role.clone(),
            ("group", Value::Fixed(session.map_or("none", |session| session.group.name()))),
            ("signature", Value::Fixed(signature.map_or("none", |key| key.name()))),
            ("outcome", Value::Fixed(outcome.name())),
        ];
        self.all.handshakes.get_or_create(&labels).inc();
        let labels = [listener, role];
        if let Some(session) = session {
            self.all.retries.get_or_create(&labels).inc_by(session.retried.into());
            self.all.resumptions.get_or_create(&labels).inc_by(session.resumed.into());
        }
        if session.is_some_and(Session::is_downgrade) {
            self.downgraded("connection");
        }
        if outcome == Outcome::HandshakeTimeout {
            self.timed_out("handshake");
        }
    }

    pub(crate) fn retransmitted(&self, role: Role, segments: u32) {
        self.all
            .retransmissions
            .get_or_create(&self.with("role", role.name()))
            .inc_by(segments.into());
        self.tell_fleet(PathProblems { retransmissions: segments, stalls: 0 });
    }

    /// `is_stuck` is whether our own segments weren't getting through.
    pub(crate) fn stalled(&self, role: Role, is_stuck: bool) {
        let [listener, role] = self.with("role", role.name());
        let cause = ("cause", Value::Fixed(if is_stuck { "unacknowledged" } else { "silence" }));
        self.all.stalls.get_or_create(&[listener, role, cause]).inc();
        self.tell_fleet(PathProblems { retransmissions: 0, stalls: 1 });
    }

    pub(crate) fn took_secondary(&self) {
        self.all.secondaries.get_or_create(&[self.listener()]).inc();
    }

    fn tell_fleet(&self, trouble: PathProblems) {
        if let Some(usage) = &self.usage {
            usage.add_trouble(trouble);
        }
    }

    pub(crate) fn rekey(&self, role: Role, result: Result<&Session, &CloseReason>) {
        let outcome = result.map_or_else(|ending| ending.outcome, |_| Outcome::Ok);
        let [listener, role] = self.with("role", role.name());
        let group = ("group", Value::Fixed(result.map_or("none", |session| session.group.name())));
        let labels = [listener, role, group, ("outcome", Value::Fixed(outcome.name()))];
        self.all.rekeys.get_or_create(&labels).inc();
    }

    pub(crate) fn show_link(
        &self,
        role: Role,
        id: u64,
        session: &Session,
        rekeys: u64,
    ) -> LinkSeries {
        let [listener, role] = self.with("role", role.name());
        let labels = [
            listener,
            role,
            ("link", Value::Configured(id.to_string().into())),
            ("group", Value::Fixed(session.group.name())),
            ("signature", Value::Fixed(session.signature().map_or("none", |key| key.name()))),
            ("qkd", Value::Fixed(if session.has_qkd_key { "true" } else { "false" })),
        ];
        GaugeSeries::new(&self.all.links, labels, rekeys)
    }

    pub(crate) fn qkd_key(&self, outcome: &'static str) {
        self.all.qkd_keys.get_or_create(&self.with("outcome", outcome)).inc();
    }

    /// `stock` is absent if the key manager didn't say.
    pub(crate) fn show_stock(
        &self,
        upstream: &Arc<str>,
        stock: Option<Option<u64>>,
    ) -> [Option<GaugeSeries<2>>; 2] {
        let labels = [self.listener(), ("upstream", Value::Configured(upstream.clone()))];
        let stored = stock
            .flatten()
            .map(|stock| GaugeSeries::new(&self.all.qkd_stock, labels.clone(), stock));
        [stored, Some(GaugeSeries::new(&self.all.qkd_up, labels, stock.is_some().into()))]
    }

    pub(crate) fn upstream_failed(&self, upstream: &Arc<str>, outcome: Outcome) {
        let labels = [self.listener(), ("upstream", Value::Configured(upstream.clone()))];
        self.all.upstream_failures.get_or_create(&labels).inc();
        if outcome == Outcome::DialTimeout {
            self.timed_out("dial");
        }
    }

    pub(crate) fn ended(&self, outcome: Outcome, (bytes_in, bytes_out): (u64, u64)) {
        self.all.connections.get_or_create(&self.with("outcome", outcome.name())).inc();
        self.all.bytes.get_or_create(&self.with("direction", "in")).inc_by(bytes_in);
        self.all.bytes.get_or_create(&self.with("direction", "out")).inc_by(bytes_out);
        match outcome {
            Outcome::IdleTimeout => self.timed_out("idle"),
            Outcome::WriteTimeout => self.timed_out("write"),
            _ => {}
        }
    }

    pub(crate) fn request(&self, outcome: Outcome, status: Option<StatusCode>, is_downgrade: bool) {
        let class = status.and_then(|status| {
            ["1xx", "2xx", "3xx", "4xx", "5xx"].get(usize::from(status.as_u16() / 100 - 1))
        });
        let [listener, outcome] = self.with("outcome", outcome.name());
        let labels = [listener, outcome, ("code", Value::Fixed(class.unwrap_or(&"none")))];
        self.all.requests.get_or_create(&labels).inc();
        if is_downgrade {
            self.downgraded("request");
        }
    }

    pub(crate) fn count_live(&self) -> GaugeGuard {
        GaugeGuard::new(&self.live)
    }

    pub(crate) fn count_draining(&self) -> GaugeGuard {
        GaugeGuard::new(&self.draining)
    }

    fn downgraded(&self, event: &'static str) {
        self.all.downgrades.get_or_create(&self.with("event", event)).inc();
    }

    fn timed_out(&self, kind: &'static str) {
        self.all.timeouts.get_or_create(&self.with("kind", kind)).inc();
    }

    fn listener(&self) -> (&'static str, Value) {
        ("listener", Value::Configured(self.label.clone()))
    }

    fn with(&self, name: &'static str, value: &'static str) -> Labels<2> {
        [self.listener(), (name, Value::Fixed(value))]
    }
}

fn unix_seconds(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs().cast_signed()
}

impl Role {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Server => "server",
            Self::Client => "client",
        }
    }
}

impl<const N: usize> GaugeSeries<N> {
    fn new(family: &Family<Labels<N>, Gauge>, labels: Labels<N>, value: u64) -> Self {
        family.get_or_create(&labels).set(value.try_into().unwrap_or(i64::MAX));
        Self(family.clone(), labels)
    }
}

impl<const N: usize> Drop for GaugeSeries<N> {
    fn drop(&mut self) {
        self.0.remove(&self.1);
    }
}

impl GaugeGuard {
    fn new(gauge: &Gauge) -> Self {
        gauge.inc();
        Self(gauge.clone())
    }
}

impl Drop for GaugeGuard {
    fn drop(&mut self) {
        self.0.dec();
    }
}

impl EncodeLabelValue for Value {
    fn encode(&self, encoder: &mut LabelValueEncoder<'_>) -> std::fmt::Result {
        match self {
            Self::Fixed(text) => text.encode(encoder),
            Self::Configured(text) => (&**text).encode(encoder),
        }
    }
}

//! What an operator asked for, whether by flags or in a file. Nothing here has been read or bound.

use std::fmt;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use qshield_net::address::{ListenAddress, UpstreamAddress};
use qshield_pki::SubjectName;
use qshield_tls::{AllowedName, PolicySource, ServerName};

use super::intercept::{Intercept, Intercepted};

pub use hyper::header::{HeaderName, HeaderValue};
pub use hyper::http::uri::Authority;
pub use ipnet::IpNet;
pub use qshield_fetch::Url;

pub use super::acme::Acme;
pub use super::balancing::{
    Balance, HealthCheck, Probe, check_count, check_host, check_port, check_time,
};
pub use super::http::headers::{
    Header, HeaderEdits, header_to_remove, header_to_set, upgrade_protocol,
};
pub use super::http::{Forwarding, Http, RedirectFrom, UpstreamHttp};
pub use super::links::{Links, ManagerUrl, Qkd, QkdMode, QkdPeer, kme_id};
pub use qshield_base::toml_file::timeout;
pub use qshield_tls::server_name;

pub use super::values::{alpn, max_memory, workers};

#[derive(Clone)]
pub struct Settings {
    pub process: Process,
    pub listeners: Vec<Listener>,
    pub intercept: Option<Intercept>,
}

/// What holds for the whole process, and changes only with a new one.
#[derive(Clone, Default, PartialEq)]
pub struct Process {
    /// One for each core if not given.
    pub workers: Option<usize>,
    /// In bytes. It follows the cgroup's limit if not given.
    pub max_memory: Option<usize>,
    pub admin: Option<ListenAddress>,
    pub access_log: Option<AccessLogTarget>,
    pub shutdown_timeout: Option<Duration>,
    pub initial_window: InitialWindow,
    /// For the encrypted keys that name none of their own.
    pub passphrase_file: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum InitialWindow {
    #[default]
    Off,
    /// Large enough for each connection's handshake.
    Auto,
}

#[derive(Clone)]
pub struct Listener {
    /// Its name in logs and metrics; its address if not given.
    pub label: Option<String>,
    pub listen: ListenAddress,
    pub intercepts: Option<Intercepted>,
    pub mesh: Option<MeshRole>,
    pub protocol: Protocol,
    pub accept_proxy: Vec<IpNet>,
    pub resumption: bool,
    pub limits: Limits,
    pub mode: Mode,
}

/// A listener of a pod's sidecar, whose connections each have an upstream of their own.
#[derive(Clone)]
pub enum MeshRole {
    Outbound {
        own_node: Arc<str>,
    },
    /// From other sidecars.
    Inbound,
    /// From clients that have no sidecar, on the ports that admit them.
    Cleartext,
}

#[derive(Clone)]
pub enum Mode {
    /// TLS in.
    Serve(Vec<Route>),
    /// Cleartext in. `public` lets it listen beyond loopback.
    Connect { forward: Box<Forward>, public: bool },
    /// Cleartext HTTP in, and a redirect out: to the listener before this one, at `port`.
    Redirect { port: u16 },
    /// Cleartext HTTP in, for ACME's challenges alone.
    AcmeHttp,
}

#[derive(Clone, Default)]
pub struct Route {
    /// Empty for the route that takes every other name.
    pub sni: Vec<String>,
    pub tls: ServerTls,
    pub forward: Forward,
    pub http: Http,
}

/// The CRLs that go with a list of CAs. With none, revocation isn't checked.
#[derive(Clone, Default, Eq, Hash, PartialEq)]
pub struct Revocation {
    pub crl: Vec<CrlSource>,
    pub grace: Option<Duration>,
    /// The longest time between fetches of a URL.
    pub refresh: Option<Duration>,
    /// Intermediate CAs that sign some of the CRLs. They gain no trust by it.
    pub issuers: Vec<PathBuf>,
}

#[derive(Clone, Eq, Hash, PartialEq)]
pub enum CrlSource {
    File(PathBuf),
    Url(Url),
}

#[derive(Clone, Default)]
pub struct ServerTls {
    pub policy: Option<PolicySource>,
    /// Empty to use the local CA, or ACME alone.
    pub certificates: Vec<CertificateFiles>,
    pub acme: Acme,
    pub names: Vec<SubjectName>,
    pub client_ca: Vec<PathBuf>,
    pub revocation: Revocation,
    pub allow: Vec<AllowedName>,
    /// Admits clients that show no certificate: in a fleet, or beyond loopback.
    pub public: bool,
    pub alpn: Vec<String>,
    pub links: Links,
}

#[derive(Clone, Default)]
pub struct Forward {
    /// In order of preference. Empty to answer with the page.
    pub to: Vec<UpstreamAddress>,
    pub balance: Balance,
    pub health_check: HealthCheck,
    pub tls: Option<ClientTls>,
    pub send_proxy: bool,
    /// Only where clients speak cleartext.
    pub links: Links,
}

#[derive(Clone, Default)]
pub struct ClientTls {
    pub policy: Option<PolicySource>,
    pub server_name: Option<ServerName<'static>>,
    pub ca: Vec<PathBuf>,
    pub system_roots: bool,
    pub revocation: Revocation,
    pub certificates: Vec<CertificateFiles>,
    pub alpn: Vec<String>,
}

#[derive(Clone, Eq, Hash, PartialEq)]
pub struct CertificateFiles {
    pub chain: PathBuf,
    /// Or a `pkcs11:` URI.
    pub key: PathBuf,
    pub passphrase_file: Option<PathBuf>,
}

/// Each is its default where not given.
#[derive(Clone, Copy, Default)]
pub struct Limits {
    pub handshake_timeout: Option<Duration>,
    pub dial_timeout: Option<Duration>,
    pub idle_timeout: Option<Switched>,
    pub write_timeout: Option<Switched>,
    pub keepalive: Option<Switched>,
    pub max_connections: Option<NonZeroUsize>,
    pub mss: Option<Mss>,
}

/// Those of an established connection.
#[derive(Clone, Copy, Default)]
pub(crate) struct Timeouts {
    pub(crate) idle: Option<Duration>,
    pub(crate) write: Option<Duration>,
}

/// The most bytes in a TCP segment, in both directions.
#[derive(Clone, Copy, Debug)]
pub struct Mss(pub u32);

/// A duration, or `off`.
#[derive(Clone, Copy, Debug)]
pub struct Switched(pub(crate) Option<Duration>);

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum Protocol {
    #[default]
    Tcp,
    Postgres,
    Http,
}

#[derive(Clone, Debug, Eq, PartialEq)]
pub enum AccessLogTarget {
    Off,
    Stdout,
    File(PathBuf),
}

/// Settings that contradict each other: the key at fault, which is also its flag, and why.
#[derive(Debug)]
pub struct Conflict(pub &'static str, pub String);

impl Process {
    pub(crate) fn shutdown_timeout(&self) -> Duration {
        // Kubernetes kills a pod 30 seconds after SIGTERM.
        self.shutdown_timeout.unwrap_or(Duration::from_secs(25))
    }
}

impl Limits {
    pub(crate) fn check(&self) -> Result<(), Conflict> {
        if self.keepalive().is_some_and(|time| !(1..=9 * 3600).contains(&time.as_secs())) {
            return conflict("keepalive", "the kernel takes 1s to 9h; or write off");
        }
        Ok(())
    }

    pub(crate) fn handshake_timeout(&self) -> Duration {
        self.handshake_timeout.unwrap_or(Duration::from_secs(10))
    }

    pub(crate) fn dial_timeout(&self) -> Duration {
        self.dial_timeout.unwrap_or(Duration::from_secs(5))
    }

    pub(crate) fn timeouts(&self) -> Timeouts {
        Timeouts {
            idle: self.idle_timeout.and_then(|timeout| timeout.0),
            write: self.write_timeout.map_or(Some(Duration::from_mins(5)), |timeout| timeout.0),
        }
    }

    pub(crate) fn keepalive(&self) -> Option<Duration> {
        self.keepalive.map_or(Some(Duration::from_secs(60)), |keepalive| keepalive.0)
    }

    pub(crate) fn max_connections(&self) -> usize {
        self.max_connections.map_or(65_536, NonZeroUsize::get)
    }
}

impl Listener {
    /// As the settings have it, so that it outlasts a restart.
    pub(crate) fn name(&self) -> String {
        self.label.clone().unwrap_or_else(|| self.listen.to_string())
    }

    pub(crate) fn forwards(&self) -> Vec<&Forward> {
        match &self.mode {
            Mode::Serve(routes) => routes.iter().flat_map(Route::forwards).collect(),
            Mode::Connect { forward, .. } => vec![forward],
            Mode::Redirect { .. } | Mode::AcmeHttp => Vec::new(),
        }
    }

    pub fn check(&self, joined: bool) -> Result<(), Conflict> {
        let forwards = self.forwards();
        forwards.iter().try_for_each(|forward| forward.check_health_check(self.protocol))?;
        if forwards.iter().flat_map(|forward| &forward.to).any(|to| to.leads_to(&self.listen)) {
            conflict("to", "this is the listener's own address; name the service behind it")
        } else if self.protocol == Protocol::Postgres
            && forwards.iter().any(|one| one.to.is_empty())
        {
            conflict("protocol", "postgres needs the database's address in `to`")
        } else if self.protocol == Protocol::Http && matches!(self.mode, Mode::Connect { .. }) {
            conflict("protocol", "`connect` carries HTTP as it is; leave this out")
        } else if !self.accept_proxy.is_empty() && matches!(self.listen, ListenAddress::Unix(_)) {
            conflict("accept_proxy", "a Unix socket's clients have no address; listen on TCP")
        } else if self.protocol == Protocol::Http {
            // Its rules say who is admitted.
            self.limits.check()
        } else {
            self.check_admission(joined).and_then(|()| self.limits.check())
        }
    }

    /// A service sees the gateway's address, and often trusts it.
    pub fn check_admission(&self, joined: bool) -> Result<(), Conflict> {
        if self.listen.is_local() {
            return Ok(());
        }
        let is_open = |route: &&Route| {
            !(route.forward.to.is_empty() || route.tls.public || route.tls.verifies_clients(joined))
        };
        let problem = match &self.mode {
            Mode::Connect { public: true, .. } | Mode::Redirect { .. } | Mode::AcmeHttp => None,
            Mode::Connect { .. } => Some(
                "other hosts could send cleartext here, and use this gateway's identity; listen on \
                 loopback, or give `--public` (`public = true` in a file)"
                    .to_owned(),
            ),
            Mode::Serve(routes) => routes.iter().find(is_open).map(|route| {
                let route_name = route.sni.first().map(|name| format!(" (the route for {name})"));
                format!(
                    "anyone who can connect would reach {}{} from this host's own address; say who \
                     is admitted: `--client-ca FILE` for one CA's clients, or `--public` for anyone \
                     (`client_ca` or `public = true` in a file)",
                    route.forward.to[0],
                    route_name.unwrap_or_default()
                )
            }),
        };
        problem.map_or(Ok(()), |problem| Err(Conflict("listen", problem)))
    }
}

impl Route {
    pub fn check(&self, protocol: Protocol, joined: bool) -> Result<(), Conflict> {
        let Self { tls, forward, .. } = self;
        tls.revocation.check(!tls.client_ca.is_empty())?;
        self.check_acme()?;
        self.check_http(protocol, joined)?;
        forward.check_health_check(protocol)?;
        tls.links.check_serving(tls, protocol, joined)?;
        check_policy(tls.policy.as_ref(), joined)?;
        if tls.public && !(tls.allow.is_empty() && tls.client_ca.is_empty()) {
            conflict("public", "it admits anyone, so it can't go with an allow list or a client CA")
        } else if !tls.allow.is_empty() && !tls.verifies_clients(joined) {
            conflict(
                "allow",
                "names prove nothing without a CA; give the clients' CA as well, or join a fleet",
            )
        } else if joined && !tls.names.is_empty() && !tls.acme.is_on() {
            conflict("name", "a node of a fleet has the name in its invite; leave this out")
        } else if !tls.names.is_empty() && !tls.certificates.is_empty() && !tls.acme.is_on() {
            conflict(
                "name",
                "it adds names to the automatic certificate, and can't go with your own",
            )
        } else if forward.to.is_empty() && forward.send_proxy {
            conflict("send_proxy", "there is no upstream to send it to; give `to`")
        } else if forward.to.is_empty() && forward.tls.is_some() {
            conflict("upstream_tls", "there is no upstream; give `to`")
        } else {
            Ok(())
        }
    }
}

impl ServerTls {
    /// Whether its certificates come from the fleet, or else the local CA.
    pub(crate) fn names_no_certificate(&self) -> bool {
        self.certificates.is_empty() && !self.acme.is_on()
    }

    pub(crate) fn verifies_clients(&self, joined: bool) -> bool {
        !self.client_ca.is_empty() || (joined && !self.public)
    }
}

impl Revocation {
    pub(crate) fn grace(&self) -> Duration {
        self.grace.unwrap_or(Duration::from_hours(24))
    }

    pub(crate) fn refresh(&self) -> Duration {
        self.refresh.unwrap_or(Duration::from_hours(1))
    }

    fn check(&self, has_ca: bool) -> Result<(), Conflict> {
        if !self.crl.is_empty() && !has_ca {
            conflict("crl", "it goes with a CA that you name; give that CA's file as well")
        } else if self.crl.is_empty() && self.grace.is_some() {
            conflict("crl_grace", "there is no CRL; give `crl` as well")
        } else if self.crl.is_empty() && !self.issuers.is_empty() {
            conflict("crl_issuer", "there is no CRL; give `crl` as well")
        } else if self.crl.is_empty() && self.refresh.is_some() {
            conflict("crl_refresh", "there is no CRL; give its URL in `crl`")
        } else if self.refresh() < Duration::from_secs(1) {
            conflict("crl_refresh", "give 1s or more")
        } else {
            Ok(())
        }
    }
}

impl ClientTls {
    /// Whether it goes by the fleet's CAs, or else the home's.
    pub(crate) fn names_no_ca(&self) -> bool {
        self.ca.is_empty() && !self.system_roots
    }

    pub fn check(&self, joined: bool) -> Result<(), Conflict> {
        check_policy(self.policy.as_ref(), joined)?;
        if self.system_roots && !self.ca.is_empty() {
            return conflict(
                "system_roots",
                "a CA that you name is trusted alone; give one or the other",
            );
        }
        self.revocation.check(!self.ca.is_empty())
    }
}

impl CertificateFiles {
    /// Pairs chains with keys in order. With no keys, each chain's file holds its own.
    pub fn pair(chains: Vec<PathBuf>, keys: Vec<PathBuf>) -> Result<Vec<Self>, Conflict> {
        let keys = if keys.is_empty() { chains.clone() } else { keys };
        if keys.len() != chains.len() {
            let (keys, chains) = (keys.len(), chains.len());
            let problem = format!(
                "{keys} for {chains} certificates; give one key for each, in the same order"
            );
            return Err(Conflict("key", problem));
        }
        Ok(chains
            .into_iter()
            .zip(keys)
            .map(|(chain, key)| Self { chain, key, passphrase_file: None })
            .collect())
    }
}

fn check_policy(policy: Option<&PolicySource>, joined: bool) -> Result<(), Conflict> {
    if joined && policy.is_some() {
        return conflict(
            "policy",
            "a node of a fleet takes its policy from the control plane; use `qshield control apply`",
        );
    }
    Ok(())
}

pub(crate) fn conflict(key: &'static str, problem: &str) -> Result<(), Conflict> {
    Err(Conflict(key, problem.to_owned()))
}

impl fmt::Display for CrlSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Url(url) => url.fmt(f),
        }
    }
}

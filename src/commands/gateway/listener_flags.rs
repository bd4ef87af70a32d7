//! The flags that `serve` and `connect` share.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use qshield_base::toml_file;
use qshield_net::address::ListenAddress;
use qshield_proxy::Source;
use qshield_proxy::settings::{
    self, AccessLogTarget, CertificateFiles, Conflict, CrlSource, InitialWindow, IpNet, Limits,
    Listener, Mode, Mss, Process, Protocol, RedirectFrom, Revocation, Settings, Switched,
};
use qshield_tls::PolicySource;

#[derive(Args)]
pub(crate) struct TlsFlags {
    /// One from `qshield policy list`, or a policy file [default: hybrid]
    #[arg(long, value_name = "NAME|FILE")]
    pub(crate) policy: Option<PolicySource>,
    /// A certificate chain to present, as PEM, DER or PKCS#12; repeat it, best first, to offer several
    #[arg(long, value_name = "FILE")]
    cert: Vec<PathBuf>,
    /// The key for each --cert, unless the same file holds it. A pkcs11: URI names one on an HSM
    #[arg(long, value_name = "FILE|URI")]
    key: Vec<PathBuf>,
    /// Application protocols to negotiate, best first, such as h2,http/1.1
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = settings::alpn)]
    pub(crate) alpn: Vec<String>,
    #[command(flatten)]
    pub(crate) crls: CrlFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Connections")]
pub(crate) struct ListenerFlags {
    /// postgres speaks PostgreSQL's preamble before TLS; http, for `serve`, is a reverse proxy [default: tcp]
    #[arg(long, value_name = "tcp|postgres|http")]
    pub(crate) protocol: Option<Protocol>,
    /// Send a PROXY v2 header upstream, with the client's address, algorithms and identity
    #[arg(long)]
    pub(crate) send_proxy: bool,
    /// Require a PROXY header, v1 or v2, from these sources, and from no others
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = qshield_base::network::parse)]
    accept_proxy: Vec<IpNet>,
    /// Make every handshake a full one
    #[arg(long)]
    no_resumption: bool,
    /// Time allowed for a handshake [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = settings::timeout)]
    handshake_timeout: Option<Duration>,
    /// Time allowed for reaching each upstream [default: 5s]
    #[arg(long, value_name = "TIME", value_parser = settings::timeout)]
    dial_timeout: Option<Duration>,
    /// Close a connection on which nothing moves for this long [default: off]
    #[arg(long, value_name = "TIME|off")]
    idle_timeout: Option<Switched>,
    /// Close a connection whose peer takes none of the data waiting for it for this long [default: 5m]
    #[arg(long, value_name = "TIME|off")]
    write_timeout: Option<Switched>,
    /// Start TCP keepalive probes after this much silence [default: 60s]
    #[arg(long, value_name = "TIME|off")]
    keepalive: Option<Switched>,
    /// Turn away connections past this many [default: 65536]
    #[arg(long, value_name = "N")]
    max_connections: Option<NonZeroUsize>,
    /// Keep TCP segments to this size both ways, for a path that silently drops large packets
    #[arg(long, value_name = "BYTES")]
    mss: Option<Mss>,

    /// Worker threads [default: one for each core]
    #[arg(long, value_name = "N", value_parser = settings::workers, help_heading = "Process")]
    workers: Option<usize>,
    /// Memory to stay within, such as 512MiB [default: half of the cgroup's limit, or of the host's memory]
    #[arg(long, value_name = "SIZE", value_parser = settings::max_memory, help_heading = "Process")]
    max_memory: Option<usize>,
    /// With auto, size TCP's first window to each handshake, so that a large chain costs no round trip [default: off]
    #[arg(long, value_name = "auto|off", help_heading = "Process")]
    initial_window: Option<InitialWindow>,
    /// Where the JSON access log goes; - is standard output [default: standard error]
    #[arg(long, value_name = "FILE|off", help_heading = "Process")]
    access_log: Option<AccessLogTarget>,
    /// Serve /healthz, /readyz and /metrics here
    #[arg(long, value_name = "ADDR", help_heading = "Process")]
    admin: Option<ListenAddress>,
    /// Time that open connections get after SIGTERM [default: 25s]
    #[arg(long, value_name = "TIME", value_parser = toml_file::duration, help_heading = "Process")]
    shutdown_timeout: Option<Duration>,
    /// The passphrase of encrypted keys and PKCS#12 files, on the first line of this file
    #[arg(long, value_name = "FILE", help_heading = "Process")]
    passphrase_file: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct CrlFlags {
    /// Refuse peers that these CRLs list; every CA in a peer's chain must have one
    #[arg(long, value_name = "FILE|URL")]
    crl: Vec<CrlSource>,
    /// An intermediate CA's certificate, for verifying its CRL
    #[arg(long, value_name = "FILE")]
    crl_issuer: Vec<PathBuf>,
    /// The longest time between fetches of a CRL's URL [default: 1h]
    #[arg(long, value_name = "TIME", value_parser = toml_file::duration)]
    crl_refresh: Option<Duration>,
    /// How long a stale CRL is still used before its CA's peers are refused [default: 24h]
    #[arg(long, value_name = "TIME", value_parser = toml_file::duration)]
    crl_grace: Option<Duration>,
}

impl From<CrlFlags> for Revocation {
    fn from(flags: CrlFlags) -> Self {
        Self {
            crl: flags.crl,
            grace: flags.crl_grace,
            refresh: flags.crl_refresh,
            issuers: flags.crl_issuer,
        }
    }
}

impl TlsFlags {
    pub(crate) fn certificates(&self) -> Result<Vec<CertificateFiles>, Conflict> {
        CertificateFiles::pair(self.cert.clone(), self.key.clone())
    }
}

impl ListenerFlags {
    pub(crate) fn source(
        self,
        listen: ListenAddress,
        mode: Mode,
        redirect: RedirectFrom,
        joined: bool,
    ) -> Result<Source, Conflict> {
        let protocol = self.protocol.unwrap_or_default();
        let Self {
            handshake_timeout, dial_timeout, idle_timeout, keepalive, max_connections, ..
        } = self;
        let Self { workers, admin, access_log, shutdown_timeout, accept_proxy, .. } = self;
        let listener = Listener {
            label: None,
            intercepts: None,
            mesh: None,
            listen,
            protocol,
            accept_proxy,
            resumption: !self.no_resumption,
            limits: Limits {
                handshake_timeout,
                dial_timeout,
                idle_timeout,
                write_timeout: self.write_timeout,
                keepalive,
                max_connections,
                mss: self.mss,
            },
            mode,
        };
        listener.check(joined)?;
        // Flags give an HTTP listener no rules that could say who is admitted.
        listener.check_admission(joined)?;
        let redirect = redirect.listener_for(&listener)?;
        let initial_window = self.initial_window.unwrap_or_default();
        let max_memory = self.max_memory;
        let process = Process {
            workers,
            max_memory,
            admin,
            access_log,
            shutdown_timeout,
            initial_window,
            passphrase_file: self.passphrase_file,
        };
        Ok(Source::Flags(Box::new(Settings {
            process,
            listeners: [listener].into_iter().chain(redirect).collect(),
            intercept: None,
        })))
    }
}

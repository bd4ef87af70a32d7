//! The commands that use the control plane's files, and not its API.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use qshield_base::{read_text, toml_file};
use qshield_control::{AlertWebhook, DatabaseUrl, KubernetesSettings, Settings, Unattended};
use qshield_fleet::Address;
use qshield_fleet::names::trust_domain;
use qshield_fleet::rollout::{
    MAX_CERTIFICATE_LIFETIME, MAX_EXPIRED_GRACE, MAX_REPLICA_CERTIFICATE_LIFETIME,
};
use qshield_net::address::{self, ListenAddress};
use qshield_pki::{PassphraseSource, Pkcs11Uri};
use qshield_proxy::settings::{CertificateFiles, Conflict, IpNet};
use serde_json::{Value, json};

use super::oidc::OidcFlags;
use crate::commands::gateway::usage;
use crate::support::logging;
use crate::support::output::Output;

const ALERT_WEBHOOK: &str = "QSHIELD_ALERT_WEBHOOK";
const MAX_URL_BYTES: u64 = 1 << 20;
const SIDECAR_RESOURCES: &str =
    r#"{"requests":{"cpu":"10m","memory":"32Mi"},"limits":{"memory":"256Mi"}}"#;

#[derive(Args)]
pub(super) struct Serve {
    /// For nodes, commands and the dashboard: IP:PORT, or a port alone for loopback
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7443", value_parser = tcp)]
    listen: SocketAddr,
    /// Where nodes reach this replica, as HOST:PORT; repeat it for several [default: --listen]
    #[arg(long, value_name = "ADDR", value_delimiter = ',')]
    advertise: Vec<Address>,
    /// postgres://USER:PASSWORD@HOST/DATABASE, which replicas share. A server on another host must pass
    /// sslmode=verify-full, unless the URL has another mode [default: SQLite in the home]
    #[arg(long, value_name = "URL", env = "QSHIELD_DATABASE", hide_env_values = true)]
    database: Option<String>,
    /// A chain to show browsers and other outside clients [default: one from the fleet's keys]
    #[arg(long, value_name = "FILE")]
    cert: Vec<PathBuf>,
    /// The key for each --cert, unless the same file holds it
    #[arg(long, value_name = "FILE")]
    key: Vec<PathBuf>,
    /// Make a new fleet's keys on this PKCS#11 token, as pkcs11:token=LABEL?module-path=FILE&pin-source=file:FILE
    #[arg(long, value_name = "URI")]
    pkcs11: Option<Pkcs11Uri>,
    /// How long a node's certificates last, at most 7d; it renews them at half that
    #[arg(long, value_name = "TIME", default_value = "7d", value_parser = lifetime)]
    certificate_lifetime: Duration,
    /// How long after they expire a node may still renew them, at most 30d
    #[arg(long, value_name = "TIME", default_value = "30d", value_parser = grace)]
    expired_grace: Duration,
    /// How long the certificates of a service's replicas last, at most 24h. One that can't renew them stops
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = replica_time)]
    replica_certificate_lifetime: Duration,
    /// How long a service's replica may be away before it is dropped from the fleet, at most 24h
    #[arg(long, value_name = "TIME", default_value = "1m", value_parser = replica_time)]
    replica_timeout: Duration,
    /// Certificates carry the SPIFFE ID spiffe://DOMAIN/NAME
    #[arg(long, value_name = "DOMAIN", default_value = "qshield.internal", value_parser = trust_domain)]
    trust_domain: String,
    /// Protect a proposed flow with no approval if both of its ends are in these networks...
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = qshield_base::network::parse, requires = "auto_protect_port")]
    auto_protect_network: Vec<IpNet>,
    /// ...and it goes to one of these ports
    #[arg(long, value_name = "PORT", value_delimiter = ',', requires = "auto_protect_network")]
    auto_protect_port: Vec<u16>,
    #[command(flatten)]
    monitoring: MonitoringFlags,
    #[command(flatten)]
    kubernetes: KubernetesFlags,
    #[command(flatten)]
    oidc: OidcFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Monitoring")]
struct MonitoringFlags {
    /// Serve /metrics, /healthz and /readyz here, over plain HTTP: IP:PORT, or a port alone for loopback
    #[arg(long, value_name = "ADDR", value_parser = address::tcp_listener)]
    admin: Option<SocketAddr>,
    /// Post each alert, as JSON, to the URL in this file [default: the URL in QSHIELD_ALERT_WEBHOOK, if any]
    #[arg(long, value_name = "FILE")]
    alert_webhook_file: Option<PathBuf>,
    /// Trust only the CAs in this file for that URL [default: the system's]
    #[arg(long, value_name = "FILE")]
    alert_webhook_ca: Option<PathBuf>,
}

#[derive(Args)]
#[command(next_help_heading = "Kubernetes")]
struct KubernetesFlags {
    /// Serve a cluster's pods: the one in KUBECONFIG or ~/.kube/config, or else the one that this runs in
    #[arg(long, requires = "sidecar_image")]
    kubernetes: bool,
    /// The image of the containers that the webhook adds
    #[arg(long, value_name = "IMAGE", requires = "kubernetes")]
    sidecar_image: Option<String>,
    /// Their `resources`
    #[arg(long, value_name = "JSON", default_value = SIDECAR_RESOURCES, value_parser = resources, requires = "kubernetes")]
    sidecar_resources: Value,
    /// For the API server's admission requests, and the kubelet's probes
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9443", value_parser = tcp, requires = "kubernetes")]
    webhook_listen: SocketAddr,
    /// The MutatingWebhookConfiguration whose caBundle to fill in
    #[arg(long, value_name = "NAME", default_value = "qshield", requires = "kubernetes")]
    webhook_configuration: String,
    /// A Secret in this namespace, empty at first, through which replicas share the fleet's keys
    #[arg(long, value_name = "NAME", requires = "kubernetes")]
    keys_secret: Option<String>,
}

#[derive(Args)]
pub(super) struct Backup {
    /// The new file. The key folder is apart: copy it once, and after each key rotation
    #[arg(value_name = "FILE")]
    file: PathBuf,
    #[command(flatten)]
    output: Output,
}

impl Serve {
    pub(super) fn execute(self, home: &Path, passphrase: PassphraseSource) -> Result<()> {
        let Self {
            listen,
            advertise,
            database,
            cert,
            key,
            certificate_lifetime,
            expired_grace,
            ..
        } = self;
        let unattended =
            Unattended { networks: self.auto_protect_network, ports: self.auto_protect_port };
        if listen.ip().is_unspecified() && advertise.is_empty() {
            let problem =
                format!("no node can dial {listen}; give the HOST:PORT that they reach it at");
            usage("control serve", Conflict("advertise", problem));
        }
        let certificates =
            CertificateFiles::pair(cert, key).unwrap_or_else(|bad| usage("control serve", bad));
        let certificates = certificates.into_iter().map(|pair| (pair.chain, pair.key)).collect();
        // Both read the system's CAs, which the database's URL may hide.
        let (alert_webhook, oidc) = (self.monitoring.alert_webhook()?, self.oidc.settings()?);
        let database = database.map(|url| DatabaseUrl::prepare(&zeroize::Zeroizing::new(url)));
        let (home, database) = (home.to_owned(), database.transpose().context("--database")?);
        let _flush_at_exit = logging::start();
        qshield_control::serve(Settings {
            home,
            passphrase,
            token: self.pkcs11,
            admin: self.monitoring.admin,
            alert_webhook,
            listen,
            advertise,
            database,
            certificates,
            certificate_lifetime,
            expired_grace,
            replica_certificate_lifetime: self
                .replica_certificate_lifetime
                .min(certificate_lifetime),
            replica_timeout: self.replica_timeout,
            trust_domain: self.trust_domain,
            unattended,
            kubernetes: self.kubernetes.settings(),
            oidc,
        })
    }
}

impl MonitoringFlags {
    /// No flag takes the URL itself, since other users could read it with `ps`.
    fn alert_webhook(&self) -> Result<Option<AlertWebhook>> {
        let variable = std::env::var(ALERT_WEBHOOK).ok().filter(|url| !url.is_empty());
        let (origin, url) = match (&self.alert_webhook_file, variable) {
            (Some(file), _) if file.to_string_lossy().contains("://") => {
                let problem =
                    "give a file that has the URL in it, since a command line isn't private";
                usage("control serve", Conflict("alert_webhook_file", problem.to_owned()))
            }
            (Some(file), _) => (file.display().to_string(), read_text(file, MAX_URL_BYTES)?),
            (None, Some(url)) => (ALERT_WEBHOOK.to_owned(), url.into()),
            (None, None) if self.alert_webhook_ca.is_none() => return Ok(None),
            (None, None) => {
                let problem = format!("also give --alert-webhook-file, or set {ALERT_WEBHOOK}");
                usage("control serve", Conflict("alert_webhook_ca", problem))
            }
        };
        let webhook = AlertWebhook::new(&url, self.alert_webhook_ca.as_deref());
        webhook.map(Some).with_context(|| format!("the alert webhook in {origin}"))
    }
}

impl KubernetesFlags {
    fn settings(self) -> Option<KubernetesSettings> {
        let Self { sidecar_resources, webhook_listen, webhook_configuration, keys_secret, .. } =
            self;
        let sidecar_image = self.sidecar_image.filter(|_| self.kubernetes)?;
        Some(KubernetesSettings {
            sidecar_image,
            sidecar_resources,
            webhook_listen,
            webhook_configuration,
            keys_secret,
        })
    }
}

impl Backup {
    pub(super) fn execute(self, home: &Path) -> Result<()> {
        qshield_control::back_up(home, &self.file)?;
        self.output.print_fields(json!({ "backup": self.file.display().to_string() }))
    }
}

fn tcp(text: &str) -> Result<SocketAddr, String> {
    match text.parse()? {
        ListenAddress::Tcp(address) => Ok(address),
        ListenAddress::Unix(_) => {
            Err("nodes reach a control plane over TCP; give IP:PORT".to_owned())
        }
    }
}

fn resources(text: &str) -> Result<Value, String> {
    serde_json::from_str(text)
        .ok()
        .filter(Value::is_object)
        .ok_or_else(|| format!("give an object, such as {SIDECAR_RESOURCES}"))
}

fn lifetime(text: &str) -> Result<Duration, String> {
    let fits = |time: &Duration| (Duration::from_secs(3)..=MAX_CERTIFICATE_LIFETIME).contains(time);
    Some(toml_file::duration(text)?).filter(fits).ok_or_else(|| "give 3s to 7d".to_owned())
}

fn replica_time(text: &str) -> Result<Duration, String> {
    let fits = |time: &Duration| {
        (Duration::from_secs(3)..=MAX_REPLICA_CERTIFICATE_LIFETIME).contains(time)
    };
    Some(toml_file::duration(text)?).filter(fits).ok_or_else(|| "give 3s to 24h".to_owned())
}

fn grace(text: &str) -> Result<Duration, String> {
    Some(toml_file::duration(text)?)
        .filter(|time| *time <= MAX_EXPIRED_GRACE)
        .ok_or_else(|| "give at most 30d".to_owned())
}

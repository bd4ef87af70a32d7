//! `qshield ca acme`: the CA's ACME server, and the keys that admit its clients.

use std::net::SocketAddr;
use std::num::NonZeroU16;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow};
use clap::{Args, Subcommand};
use qshield_acme::server::{self, Folder, KeyName, Listening, PermittedName, Rules, Validator};
use qshield_base::files;
use qshield_net::address::{self, is_loopback};
use qshield_net::prepare_process;
use qshield_pki::ca::Ca;
use qshield_pki::{CertifiedKey, LocalCa, PassphraseSource, SubjectName, Usage};
use qshield_proxy::settings::{self, CertificateFiles, Conflict, IpNet, Url};
use qshield_tls::{Policy, PolicySource, Server, ServerSettings};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use super::flags::{Common, lifetime, usages};
use crate::commands::gateway::usage;
use crate::commands::pki::describe;
use crate::support::logging;

#[derive(Subcommand)]
pub(crate) enum AcmeCommand {
    /// Issue certificates to ACME clients that have a key from add-key
    Serve(Box<Serve>),
    /// Make a key for external account binding (EAB); many hosts may share it
    AddKey(AddKey),
    /// Remove a key, which ends its accounts; their certificates stay good
    RemoveKey(NamedKey),
    /// List the keys, without their secrets
    ListKeys(Common),
}

#[derive(Args)]
pub(crate) struct Serve {
    #[command(flatten)]
    common: Common,
    /// IP:PORT, or a port alone for loopback
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8555", value_parser = address::tcp_listener)]
    listen: SocketAddr,
    /// This server as clients reach it, such as https://ca.example:8555 [default: localhost]
    #[arg(long, value_name = "URL", value_parser = base_url)]
    url: Option<Url>,
    /// A name that may be ordered: api.example, *.example for one more label, or a network of IP addresses
    #[arg(long, value_name = "NAME", required = true, value_delimiter = ',')]
    allow: Vec<PermittedName>,
    /// A network in which challenges are checked; no other address is ever dialled
    #[arg(long, value_name = "CIDR", required = true, value_delimiter = ',', value_parser = qshield_base::network::parse)]
    network: Vec<IpNet>,
    /// The end of a connection that certificates are for
    #[arg(long, value_name = "server|client|both", default_value = "server", value_parser = usages)]
    usage: &'static [Usage],
    /// Their lifetime
    #[arg(long, value_name = "TIME", default_value = "30d", value_parser = lifetime)]
    valid: Duration,
    /// The port that http-01 is checked on
    #[arg(long, value_name = "PORT", default_value = "80", value_parser = settings::check_port)]
    http_port: NonZeroU16,
    /// The port that tls-alpn-01 is checked on
    #[arg(long, value_name = "PORT", default_value = "443", value_parser = settings::check_port)]
    tls_port: NonZeroU16,
    /// A chain for this server's own HTTPS [default: from a local CA in DIR/acme]
    #[arg(long, value_name = "FILE")]
    cert: Vec<PathBuf>,
    /// The key for each --cert, unless the same file holds it
    #[arg(long, value_name = "FILE")]
    key: Vec<PathBuf>,
    /// The policy of that HTTPS. Most ACME clients have no hybrid key exchange yet
    #[arg(long, value_name = "NAME|FILE", default_value = "compatible")]
    policy: PolicySource,
    /// Serve /healthz and /metrics here
    #[arg(long, value_name = "ADDR", value_parser = address::tcp_listener)]
    admin: Option<SocketAddr>,
}

#[derive(Args)]
pub(crate) struct NamedKey {
    #[command(flatten)]
    common: Common,
    /// The key's ID, which clients call the EAB kid
    #[arg(value_name = "ID")]
    id: KeyName,
}

#[derive(Args)]
pub(crate) struct AddKey {
    #[command(flatten)]
    named: NamedKey,
    /// Narrow it to these among the server's names [default: all of them]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    allow: Vec<PermittedName>,
    /// Write the HMAC key to this new file, and don't print it
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

impl AcmeCommand {
    pub(super) fn execute(self) -> Result<()> {
        match self {
            Self::Serve(serve) => serve.execute(),
            Self::AddKey(add) => add.execute(),
            Self::RemoveKey(NamedKey { common, id }) => {
                folder(&common)?.remove_key(&id)?;
                common.output.print_fields(json!({ "removed": id.to_string() }))
            }
            Self::ListKeys(common) => {
                let keys = folder(&common)?.keys()?;
                let rows = keys.iter().map(|(id, key, accounts)| {
                    let names =
                        Some(describe::texts(&key.allow).join(", ")).filter(|all| !all.is_empty());
                    [
                        id.clone(),
                        accounts.to_string(),
                        names.unwrap_or_else(|| "all of the server's".to_owned()),
                    ]
                });
                let listed = keys.iter().map(|(id, key, accounts)| json!({ "id": id, "accounts": accounts, "allow": key.allow }));
                let heading = ["ID", "ACCOUNTS", "NAMES"].map(str::to_owned);
                common.output.print(
                    [heading].into_iter().chain(rows),
                    json!({ "keys": Vec::from_iter(listed) }),
                )
            }
        }
    }
}

impl AddKey {
    fn execute(self) -> Result<()> {
        let Self { named: NamedKey { common, id }, allow, out } = self;
        let folder = folder(&common)?;
        let key = folder.add_key(&id, allow)?;
        let mut fields = json!({ "id": id.to_string(), "allow": key.allow });
        match out {
            Some(path) => {
                files::write_secret(&path, key.secret.as_bytes())
                    .inspect_err(|_| drop(folder.remove_key(&id)))?;
                fields["key_file"] = path.display().to_string().into();
            }
            None => fields["hmac_key"] = key.secret.as_str().into(),
        }
        common.output.print_fields(fields)
    }
}

impl Serve {
    fn execute(self) -> Result<()> {
        let Self { common, listen, url, allow, network, http_port, tls_port, admin, .. } = self;
        let own = CertificateFiles::pair(self.cert, self.key)
            .unwrap_or_else(|why| usage("ca acme serve", why));
        if url.is_none() && !is_loopback(listen.ip()) {
            let problem = "say how clients reach this server, such as https://ca.example:8555";
            usage("ca acme serve", Conflict("url", problem.to_owned()));
        }
        let (folder, policy) = (folder(&common)?, Arc::new(self.policy.load()?));
        let passphrase = common.passphrase();
        let for_tls = passphrase.clone();
        let open_ca = move || {
            anyhow::Ok(Ca::open(&common.dir, SystemTime::now)?.with_passphrase(passphrase.clone()))
        };
        // This signs, so a key that can't be used stops the start and not the first order.
        open_ca()?.publish_crls(None)?;
        let _flush_at_exit = logging::start();
        let home = folder.path().to_owned();
        if own.is_empty() {
            tracing::info!(
                "clients trust {} for this server's HTTPS",
                LocalCa::bundle_path(&home).display()
            );
        }
        let names =
            url.iter().map(|url| url.host.to_str().parse()).collect::<Result<Vec<_>, String>>();
        let names = names.map_err(|problem| anyhow!(problem))?;
        let tls = Arc::new(move || tls_server(&policy, (&own, &for_tls), &home, &names));
        let rules = Rules {
            open_ca: Box::new(open_ca),
            allow,
            validator: Validator {
                networks: network,
                http_port: http_port.get(),
                tls_port: tls_port.get(),
            },
            usages: self.usage.to_vec(),
            lifetime: self.valid,
        };
        prepare_process(None)?.block_on(async {
            let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
            tokio::select! {
                failed = server::run(Listening { listen, url, admin, tls }, rules, folder) => failed,
                _ = terminate.recv() => Ok(()),
                _ = interrupt.recv() => Ok(()),
            }
        })
    }
}

fn folder(common: &Common) -> Result<Folder> {
    common.open().and_then(|_| Folder::open(&common.dir))
}

/// Stock clients can't verify ML-DSA, so the CA that is served can't vouch for its own server.
fn tls_server(
    policy: &Arc<Policy>,
    (own, passphrase): (&[CertificateFiles], &PassphraseSource),
    home: &Path,
    names: &[SubjectName],
) -> Result<Server> {
    let now = SystemTime::now();
    let credentials: Vec<_> = if own.is_empty() {
        let algorithms =
            LocalCa::choose_algorithms(|algorithm| policy.permits_signature(algorithm));
        let ca = LocalCa::open(home, &algorithms, now)?;
        algorithms
            .into_iter()
            .map(|algorithm| ca.issue(algorithm, names, now))
            .collect::<Result<_, _>>()?
    } else {
        own.iter()
            .map(|files| CertifiedKey::unlock(&files.chain, &files.key, passphrase))
            .collect::<Result<_, _>>()?
    };
    credentials
        .iter()
        .try_for_each(|one| one.check_dates(now).and(one.check_usage(Usage::Server)))?;
    let alpn = vec!["http/1.1".to_owned()];
    let settings = ServerSettings {
        policy: policy.clone(),
        credentials,
        client_auth: None,
        resumption: false,
        alpn,
    };
    Ok(Server::new(settings, &mut Vec::new())?)
}

fn base_url(text: &str) -> Result<Url, &'static str> {
    let url: Url = text.parse()?;
    let fits = url.is_https() && ["/", "/directory"].contains(&url.target());
    fits.then_some(url).ok_or("give https://HOST or https://HOST:PORT, with no path")
}

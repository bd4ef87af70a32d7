use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Result, bail};
use clap::Args;
use qshield_base::text::printable;
use qshield_net::prepare_process;
use qshield_pki::{CertifiedKey, TrustStore, Usage};
use qshield_proxy::settings;
use qshield_qkd::{KEY_BITS, Manager, ManagerSettings, ManagerUrl, SaeId};
use qshield_tls::{PolicySource, ServerName};
use serde_json::json;

use crate::support::key_file::Unlock;
use crate::support::output::Output;

#[derive(Args)]
pub(crate) struct Status {
    /// The key manager, as https://HOST[:PORT]
    #[arg(value_name = "URL")]
    url: ManagerUrl,
    /// The SAE ID of the other end, whose shared keys are counted
    #[arg(long, value_name = "ID")]
    peer: SaeId,
    /// Trust only the CAs in this file
    #[arg(long, value_name = "FILE", required = true)]
    ca: Vec<PathBuf>,
    /// The certificate chain that the key manager knows this end by
    #[arg(long, value_name = "FILE")]
    cert: PathBuf,
    /// Its key, unless the same file holds it
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    #[command(flatten)]
    unlock: Unlock,
    /// The name to expect in the key manager's certificate [default: the URL's host]
    #[arg(long, value_name = "NAME", value_parser = settings::server_name)]
    server_name: Option<ServerName<'static>>,
    /// The common name to expect in its certificate, in place of a server name
    #[arg(long, value_name = "ID", conflicts_with = "server_name", value_parser = settings::kme_id)]
    kme_id: Option<String>,
    /// One from `qshield policy list`, or a policy file
    #[arg(long, value_name = "NAME|FILE", default_value = Manager::DEFAULT_POLICY)]
    policy: PolicySource,
    #[command(flatten)]
    output: Output,
}

impl Status {
    pub(super) fn execute(self) -> Result<()> {
        let manager = self.manager()?;
        let (status, session) = prepare_process(Some(1))?.block_on(manager.examine(&self.peer))?;

        let problems = holding([
            (
                !status.gives_our_size(),
                format!("it gives no keys of {KEY_BITS} bits; change its limits on a key's size"),
            ),
            (
                status.keys_in_stock() == Some(0),
                format!("it has no key in stock for {}; check the quantum channel", self.peer),
            ),
        ]);
        let notes = holding([
            (status.is_simulated(), "it is a simulator, and gives no quantum security"),
            (status.keys_in_stock().is_none(), "it doesn't state its stock"),
            (
                !session.group.is_quantum_safe(),
                "keys reach us under a classical key exchange; keep this path where nobody can \
                 record it",
            ),
        ]);
        self.output.print_fields(json!({
            "url": self.url.to_string(),
            "tls_version": session.version().name(),
            "key_exchange": session.group.name(),
            "signature": session.signature().map(|algorithm| algorithm.name()),
            "kme_id": status.source_kme_id,
            "peer_kme_id": status.target_kme_id,
            "sae_id": status.master_sae_id,
            "peer_sae_id": status.slave_sae_id,
            "keys_in_stock": status.keys_in_stock(),
            "capacity": status.capacity(),
            "problems": problems,
            "notes": notes,
            "ready": problems.is_empty(),
        }))?;
        match problems.first() {
            Some(problem) => bail!("key manager {}: {problem}", self.url),
            None => Ok(()),
        }
    }

    fn manager(&self) -> Result<Manager> {
        let now = SystemTime::now();
        let credential = CertifiedKey::unlock(
            &self.cert,
            self.key.as_ref().unwrap_or(&self.cert),
            &self.unlock.source(),
        )?;
        credential.check_usage(Usage::Client)?;
        credential.check_dates(now)?;
        let cas: Vec<_> =
            self.ca.iter().map(|path| TrustStore::load(path)).collect::<Result<_, _>>()?;
        cas.iter().try_for_each(|ca| ca.check_dates(now))?;

        let settings = ManagerSettings {
            url: self.url.clone(),
            server_name: self.server_name.clone(),
            kme_id: self.kme_id.clone(),
            policy: Arc::new(self.policy.load()?),
            trust: Arc::new(TrustStore::union(cas)),
            credentials: vec![credential],
            home: None,
        };
        let mut warnings = Vec::new();
        let manager = Manager::new(settings, &mut warnings)?;
        for warning in warnings {
            eprintln!("warning: {}", printable(&warning));
        }
        Ok(manager)
    }
}

fn holding<T>(findings: impl IntoIterator<Item = (bool, T)>) -> Vec<T> {
    findings.into_iter().filter_map(|(holds, text)| holds.then_some(text)).collect()
}

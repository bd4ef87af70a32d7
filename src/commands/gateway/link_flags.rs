//! The flags about links, which `serve` and `connect` share.

use std::path::PathBuf;

use clap::Args;
use qshield_proxy::settings::{
    self, CertificateFiles, Conflict, Links, ManagerUrl, Qkd, QkdMode, QkdPeer,
};
use qshield_tls::{PolicySource, ServerName};

#[derive(Args)]
#[command(next_help_heading = "Links")]
pub(crate) struct LinkFlags {
    /// Carry connections on a shared link that re-keys in place; give it at both ends
    #[arg(long)]
    link: bool,
    /// Mix a key from this ETSI GS QKD 014 key manager into each of a link's sessions
    #[arg(long, value_name = "URL", requires_all = ["qkd_ca", "qkd_cert"])]
    qkd: Option<ManagerUrl>,
    /// With no key, required carries nothing, and preferred goes on and alerts [default: required]
    #[arg(long, value_name = "required|preferred", requires = "qkd")]
    qkd_mode: Option<QkdMode>,
    /// The key manager's CA
    #[arg(long, value_name = "FILE", requires = "qkd")]
    qkd_ca: Vec<PathBuf>,
    /// The certificate that the key manager knows us by
    #[arg(long, value_name = "FILE", requires = "qkd")]
    qkd_cert: Vec<PathBuf>,
    /// The key for --qkd-cert, unless the same file holds it
    #[arg(long, value_name = "FILE", requires = "qkd")]
    qkd_key: Vec<PathBuf>,
    /// The name to expect in the key manager's certificate [default: the host in --qkd]
    #[arg(long, value_name = "NAME", requires = "qkd", value_parser = settings::server_name)]
    qkd_server_name: Option<ServerName<'static>>,
    /// The common name to expect in the key manager's certificate, in place of a server name
    #[arg(long, value_name = "ID", requires = "qkd", conflicts_with = "qkd_server_name")]
    #[arg(value_parser = settings::kme_id)]
    qkd_kme_id: Option<String>,
    /// The policy toward the key manager, also in a fleet [default: compatible]
    #[arg(long, value_name = "NAME|FILE", requires = "qkd")]
    qkd_policy: Option<PolicySource>,
    /// A peer's SAE ID, if that isn't the name in its certificate
    #[arg(long, value_name = "NAME=SAE_ID", requires = "qkd")]
    qkd_peer: Vec<QkdPeer>,
}

impl LinkFlags {
    pub(crate) fn links(self) -> Result<Links, Conflict> {
        let certificates = CertificateFiles::pair(self.qkd_cert, self.qkd_key)
            .map_err(|Conflict(_, problem)| Conflict("qkd_key", problem))?;
        let qkd = self.qkd.map(|url| Qkd {
            url,
            mode: self.qkd_mode.unwrap_or_default(),
            policy: self.qkd_policy,
            server_name: self.qkd_server_name,
            kme_id: self.qkd_kme_id,
            ca: self.qkd_ca,
            certificates,
            peers: self.qkd_peer,
        });
        Ok(Links { is_on: self.link, qkd: qkd.map(Box::new) })
    }
}

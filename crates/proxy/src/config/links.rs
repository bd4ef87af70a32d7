//! What an operator asked of links.

use std::path::PathBuf;
use std::str::FromStr;

pub use qshield_qkd::ManagerUrl;
use qshield_qkd::SaeId;
use qshield_tls::{PolicySource, ServerName};

use super::settings::{CertificateFiles, ClientTls, Conflict, Protocol, ServerTls, conflict};

#[derive(Clone, Default)]
pub struct Links {
    pub is_on: bool,
    pub qkd: Option<Box<Qkd>>,
}

#[derive(Clone)]
pub struct Qkd {
    pub url: ManagerUrl,
    pub mode: QkdMode,
    pub policy: Option<PolicySource>,
    pub server_name: Option<ServerName<'static>>,
    pub kme_id: Option<String>,
    pub ca: Vec<PathBuf>,
    pub certificates: Vec<CertificateFiles>,
    pub peers: Vec<QkdPeer>,
}

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum QkdMode {
    #[default]
    Required,
    Preferred,
}

/// For a peer whose SAE ID isn't the name in its certificate.
#[derive(Clone, Debug)]
pub struct QkdPeer {
    pub(crate) name: String,
    pub(crate) sae: SaeId,
}

impl Links {
    pub(crate) fn check_serving(
        &self,
        tls: &ServerTls,
        protocol: Protocol,
        joined: bool,
    ) -> Result<(), Conflict> {
        if self.is_on && protocol == Protocol::Http {
            conflict("link", "links carry tcp and postgres; give them a listener of their own")
        } else if self.is_on && !joined && tls.client_ca.is_empty() {
            conflict(
                "link",
                "both ends of a link show a certificate; give the clients' CA as well, or join a fleet",
            )
        } else {
            self.check_qkd()
        }
    }

    pub fn check_dialling(&self, tls: &ClientTls, joined: bool) -> Result<(), Conflict> {
        if self.is_on && !joined && tls.certificates.is_empty() {
            conflict(
                "link",
                "both ends of a link show a certificate; give `cert` as well, or join a fleet",
            )
        } else if self.is_on && !tls.alpn.is_empty() {
            conflict("alpn", "a link has a protocol of its own; leave this out")
        } else {
            self.check_qkd()
        }
    }

    fn check_qkd(&self) -> Result<(), Conflict> {
        match self.qkd {
            Some(_) if !self.is_on => {
                conflict("qkd", "its keys go into links; give `link` as well")
            }
            _ => Ok(()),
        }
    }
}

/// The standard leaves the form of a key manager's ID open.
pub fn kme_id(text: &str) -> Result<String, String> {
    match text.trim() {
        "" => Err("give the common name in the key manager's certificate".to_owned()),
        id => Ok(id.to_owned()),
    }
}

impl FromStr for QkdMode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "required" => Ok(Self::Required),
            "preferred" => Ok(Self::Preferred),
            _ => Err(format!("write required or preferred, not {text:?}")),
        }
    }
}

impl FromStr for QkdPeer {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let pair = text.split_once('=').filter(|(name, _)| !name.trim().is_empty());
        let (name, sae) = pair.ok_or_else(|| format!("write NAME=SAE_ID, not {text:?}"))?;
        let sae = sae.trim().parse()?;
        Ok(Self { name: name.trim().to_owned(), sae })
    }
}

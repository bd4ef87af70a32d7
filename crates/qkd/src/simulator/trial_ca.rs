//! The simulator's certificates. They are classical, as most key managers' are.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use qshield_base::files;
use qshield_crypto::algorithm::ECDSA_P256;
use qshield_pki::{
    Authority, BACKDATE, CertifiedKey, Error, LocalCa, SubjectName, TrustStore, Usage,
};

use super::End;
use crate::SaeId;

const FORMAT: u32 = 1;
const NAME: &str = "qshield QKD simulator, for trials only";

/// Kept from run to run, so that clients outlast a restart.
pub(super) struct TrialCa {
    folder: PathBuf,
    root: Authority,
    validity: Range<SystemTime>,
}

impl TrialCa {
    pub(super) fn open(home: &Path, now: SystemTime) -> Result<Self, Error> {
        let folder = home.join("qkd-simulator");
        files::make_folder(&folder)?;
        let _lock = files::lock(&folder)?;
        files::mark_format(&folder, FORMAT)?;

        let key_file = folder.join("ca.key");
        if !key_file.exists() {
            let root = Authority::root(&ECDSA_P256, NAME, LocalCa::root_validity(now))?;
            files::write_secret(&key_file, &root.credential().to_pem()?)?;
        }
        let root = Authority::load(&key_file)?;
        root.credential().check_dates(now)?;
        let ca = Self { folder, validity: now - BACKDATE..root.credential().not_after(), root };
        files::write_public(&ca.path(), &ca.root.credential().chain_pem()?)?;
        Ok(ca)
    }

    /// The file that clients trust.
    pub(super) fn path(&self) -> PathBuf {
        self.folder.join("ca.crt")
    }

    pub(super) fn trust(&self) -> TrustStore {
        TrustStore::of("the simulator's CA", [self.root.certificate().clone()])
    }

    pub(super) fn issue_to_manager(&self, address: IpAddr) -> Result<CertifiedKey, Error> {
        let mut names = vec![SubjectName::Dns("localhost".to_owned())];
        names.extend([Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()].map(SubjectName::Ip));
        let own = SubjectName::Ip(address);
        if !address.is_unspecified() && !names.contains(&own) {
            names.push(own);
        }
        self.root.issue(&names, Usage::Server, self.validity.clone())
    }

    /// Writes an application's key and certificate, and says where.
    pub(super) fn issue_to_application(&self, end: End, id: &SaeId) -> Result<PathBuf, Error> {
        // Not parsed, which would put the ID in lower case.
        let id = id.to_string();
        let name = if id.contains(':') { SubjectName::Uri(id) } else { SubjectName::Dns(id) };
        let credential = self.root.issue(&[name], Usage::Client, self.validity.clone())?;
        let path = self.folder.join(format!("{}.pem", end.letter()));
        files::replace_secret(&path, &credential.to_pem()?)?;
        Ok(path)
    }
}

//! The CA that `qshield ca` keeps in a folder: a root, issuing CAs under it, and what they signed.
//!
//! Every fact is a file of its own, written whole or not at all under the folder's lock. A
//! certificate is on record before anyone can hold it.

pub(crate) mod chain;
mod hierarchy;
mod issuing;
pub(crate) mod local;
mod records;
mod renewing;
mod revoking;
mod subordinate;

use std::fs::File;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use qshield_base::files;

use crate::{Certificate, Error, PassphraseSource};

pub use hierarchy::{IssuerPlan, Plan, RootKey};
pub use issuing::{Issued, KeySource};
pub use records::{Record, Status};

pub const YEAR: Duration = Duration::from_hours(8766);
/// What a CA or a certificate may be given.
pub const LIFETIMES: RangeInclusive<Duration> = Duration::from_secs(1)..=YEAR.saturating_mul(100);

const FORMAT: u32 = 1;
const ROOT_CERTIFICATE: &str = "root.crt";
const ROOT_KEY: &str = "root.key";
const ROOT_CRL: &str = "root.crl";
/// There if the root is another CA's, which has its key and publishes its CRL.
const SUBORDINATE: &str = "subordinate";
const CRLS: &str = "crl.pem";
const ISSUING: &str = "issuing";
const ISSUED: &str = "issued";
const REVOKED: &str = "revoked";
/// There from before `init` writes anything until it has written everything.
const UNFINISHED: &str = "init-unfinished";
/// There from before a change that the CRLs must show until they do.
const CRLS_DUE: &str = "crl-due";

/// An open CA. No other process can open it meanwhile.
pub struct Ca {
    folder: PathBuf,
    root: Certificate,
    now: SystemTime,
    /// Of the issuing CAs' keys.
    passphrase: PassphraseSource,
    _lock: File,
}

impl Ca {
    pub fn open(folder: &Path, clock: impl Fn() -> SystemTime) -> Result<Self, Error> {
        let absent = |why: &str| {
            Error::file(folder, format_args!("{why}; run `qshield ca init` for this folder"))
        };
        if !folder.is_dir() {
            return Err(absent("no CA is here"));
        }
        let _lock = files::lock(folder)?;
        if folder.join(UNFINISHED).exists() {
            return Err(absent("making this CA was cut short"));
        } else if !files::check_format(folder, FORMAT)? {
            return Err(absent("no CA is here"));
        }
        if folder.join(SUBORDINATE).exists() && !folder.join(ROOT_CERTIFICATE).exists() {
            return Err(Error::file(
                folder,
                "this CA has no certificate yet; have its request signed, and run `qshield ca import`",
            ));
        }
        let root = first_certificate(&folder.join(ROOT_CERTIFICATE))?;
        // The time is read under the lock, so that each CRL is dated after the last.
        Ok(Self {
            folder: folder.to_owned(),
            root,
            now: clock(),
            passphrase: PassphraseSource::default(),
            _lock,
        })
    }

    /// For issuing CAs whose keys are encrypted.
    pub fn with_passphrase(self, passphrase: PassphraseSource) -> Self {
        Self { passphrase, ..self }
    }

    /// Whether it is an intermediate under another CA's root.
    pub fn is_subordinate(&self) -> bool {
        self.path(SUBORDINATE).exists()
    }

    pub fn root(&self) -> &Certificate {
        &self.root
    }

    /// The file that peers trust.
    pub fn root_path(&self) -> PathBuf {
        self.path(ROOT_CERTIFICATE)
    }

    /// The file that gateways take as `crl`.
    pub fn crl_path(&self) -> PathBuf {
        self.path(CRLS)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }
}

fn first_certificate(path: &Path) -> Result<Certificate, Error> {
    Ok(Certificate::load_all(path)?.swap_remove(0))
}

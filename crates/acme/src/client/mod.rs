//! Getting and renewing one certificate for each name.
//!
//! All state is in files, so a restart, an upgrade or another gateway with the same home carries on
//! from it, and any of them can answer a challenge.

#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod order;
mod renewing;
mod schedule;
mod store;
mod transport;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use base64ct::{Base64UrlUnpadded, Encoding};
use qshield_base::files;
use qshield_crypto::Algorithm;
use qshield_fetch::Url;
use qshield_pki::{Certificate, SubjectName};
use zeroize::Zeroizing;

use crate::protocol::{ChallengeKind, validation_name};

pub use store::PendingChallenge;

#[derive(Clone, PartialEq)]
pub struct Settings {
    pub directory: Url,
    /// For the directory's own HTTPS. Empty for the system's.
    pub roots: Vec<Certificate>,
    pub email: Option<String>,
    pub binding: Option<ExternalAccount>,
    pub challenge: ChallengeKind,
    pub algorithm: &'static Algorithm,
}

/// The key that a CA gave out for external account binding.
#[derive(Clone, PartialEq)]
pub struct ExternalAccount {
    id: String,
    key: Zeroizing<Vec<u8>>,
}

/// A name whose certificate is kept fresh.
#[derive(Clone, PartialEq)]
pub struct ManagedName {
    pub name: SubjectName,
    pub settings: Arc<Settings>,
    store: store::Store,
}

impl ExternalAccount {
    /// The file holds the key in base64, URL-safe or not.
    pub fn load(id: String, key_file: &Path) -> Result<Self> {
        let text = files::read_text(key_file, 1 << 20)?;
        let url_safe = text.trim().trim_end_matches('=').chars().map(|letter| match letter {
            '+' => '-',
            '/' => '_',
            other => other,
        });
        let key = Base64UrlUnpadded::decode_vec(&Zeroizing::new(String::from_iter(url_safe)));
        let key = key.ok().filter(|key| !key.is_empty()).with_context(|| {
            format!(
                "{}: it should hold only the HMAC key, in base64 as the CA gave it",
                key_file.display()
            )
        })?;
        Ok(Self { id, key: key.into() })
    }
}

impl ManagedName {
    /// `name` is a DNS name with no wildcard, or an IP address.
    pub fn new(home: &Path, name: SubjectName, settings: Arc<Settings>) -> Self {
        Self { store: store::Store::new(home, &settings.directory, &name), name, settings }
    }

    /// Once there is a certificate, this file has its key and chain.
    pub fn certificate_path(&self) -> std::path::PathBuf {
        self.store.certificate_path()
    }

    /// Fails if nothing could be stored.
    pub fn prepare_folder(&self) -> Result<()> {
        Ok(self.store.prepare()?)
    }

    /// Whether a validator with this SNI or Host means this name.
    pub fn is_asked_for(&self, host: &str) -> bool {
        host.parse().as_ref() == Ok(&self.name)
            || validation_name(&self.name).eq_ignore_ascii_case(host)
    }

    /// The challenge that some process with this home is waiting on.
    pub async fn pending(&self, kind: ChallengeKind) -> Option<PendingChallenge> {
        (kind == self.settings.challenge).then_some(())?;
        self.store.blocking(store::Store::challenge).await.ok()?
    }
}

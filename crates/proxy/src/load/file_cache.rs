//! The policies, certificates, CAs and keys that settings name, each read once.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Result;
use qshield_pki::{Certificate, CertifiedKey, PassphraseSource, TrustStore, Usage};
use qshield_tls::{Policy, PolicySource};

use super::acme::AcmeFiles;
use super::crls::Crls;
use super::fleet_config::FleetConfig;
use super::watched::Watched;
use crate::auth::rate_limit::RateLimiter;
use crate::auth::token_keys::Keys;
use crate::config::settings::{CertificateFiles, Revocation};

#[derive(Clone, Default)]
pub(crate) struct FileCache {
    policies: HashMap<PathBuf, Arc<Policy>>,
    credentials: HashMap<CertificateFiles, CertifiedKey>,
    cas: HashMap<PathBuf, TrustStore>,
    token_keys: HashMap<PathBuf, Arc<Keys>>,
    pub(crate) crls: Crls,
    pub(super) acme: AcmeFiles,
    /// By the route that each counts for.
    rate_limiters: HashMap<String, Arc<RateLimiter>>,
    /// Rises with each reading of the operator's settings. What a fleet changes leaves it as it is.
    pub(crate) generation: u64,
}

/// Reads whatever `read` doesn't hold yet.
pub(crate) struct Loader<'a> {
    pub(crate) home: Option<&'a Path>,
    /// Leaves the home untouched.
    pub(crate) dry_run: bool,
    pub(crate) read: FileCache,
    /// Present on a node of a fleet.
    pub(crate) fleet: Option<FleetConfig>,
    pub(super) passphrase_file: Option<PathBuf>,
    pub(crate) in_use: &'a FileCache,
    pub(crate) watched: Watched,
    pub(crate) warnings: Vec<String>,
    pub(crate) now: SystemTime,
    pub(super) shared: Shared,
}

/// What routes with the same settings share, within one reading of them.
#[derive(Default)]
pub(super) struct Shared {
    trust: HashMap<(Vec<PathBuf>, Revocation), Arc<TrustStore>>,
    system_roots: Option<Arc<TrustStore>>,
    passphrases: HashMap<Option<PathBuf>, PassphraseSource>,
    /// By their algorithms and names.
    pub(super) local_credentials: HashMap<String, Vec<CertifiedKey>>,
}

impl FileCache {
    /// An empty one, for reading everything again.
    pub(crate) fn next_generation(&self) -> Self {
        Self { generation: self.generation + 1, ..Self::default() }
    }

    /// The next time that one of our own chains expires, or a CRL gets too old.
    pub(crate) fn next_expiry(&self, now: SystemTime) -> Option<SystemTime> {
        let ends =
            self.credentials.values().map(CertifiedKey::not_after).chain(self.crls.deadlines());
        ends.chain(self.acme.expiries()).filter(|end| *end >= now).min()
    }

    /// Takes newer CRLs, token keys and ACME certificates, and nothing else. Says if there were any.
    pub(crate) fn catch_up(&mut self) -> bool {
        let roots: Vec<_> = self.cas.values().flat_map(TrustStore::roots).cloned().collect();
        let mut found = self.crls.catch_up(&roots) | self.acme.catch_up();
        for (path, held) in &mut self.token_keys {
            if let Some(keys) = Keys::load(path).ok().filter(|keys| !keys.is_same_as(held)) {
                (*held, found) = (Arc::new(keys), true);
            }
        }
        found
    }
}

impl<'a> Loader<'a> {
    pub(crate) fn new(
        home: Option<&'a Path>,
        dry_run: bool,
        read: FileCache,
        in_use: &'a FileCache,
    ) -> Self {
        let (watched, warnings, now) = (Watched::default(), Vec::new(), SystemTime::now());
        Self {
            home,
            dry_run,
            read,
            fleet: None,
            passphrase_file: None,
            in_use,
            watched,
            warnings,
            now,
            shared: Shared::default(),
        }
    }

    pub(crate) fn token_keys(&mut self, path: &Path) -> Result<Arc<Keys>> {
        self.watched.add(path);
        if !self.read.token_keys.contains_key(path) {
            self.read.token_keys.insert(path.to_owned(), Arc::new(Keys::load(path)?));
        }
        Ok(self.read.token_keys[path].clone())
    }

    /// The one in use if there is one, so that a reload refills nobody's quota.
    pub(crate) fn rate_limiter(&mut self, route: String) -> Arc<RateLimiter> {
        let in_use = self.in_use.rate_limiters.get(&route).cloned();
        self.read.rate_limiters.entry(route).or_insert(in_use.unwrap_or_default()).clone()
    }

    pub(crate) fn policy(&mut self, source: Option<&PolicySource>) -> Result<Arc<Policy>> {
        if let Some(fleet) = &self.fleet {
            return Ok(fleet.policy_now());
        }
        self.own_policy(source)
    }

    /// Even on a node of a fleet.
    pub(crate) fn own_policy(&mut self, source: Option<&PolicySource>) -> Result<Arc<Policy>> {
        let Some(source @ PolicySource::File(path)) = source else {
            return Ok(Arc::new(source.map(PolicySource::load).transpose()?.unwrap_or_default()));
        };
        self.watched.add(path);
        if !self.read.policies.contains_key(path) {
            self.read.policies.insert(path.clone(), Arc::new(source.load()?));
        }
        Ok(self.read.policies[path].clone())
    }

    pub(crate) fn credentials(
        &mut self,
        files: &[CertificateFiles],
        usage: Usage,
    ) -> Result<Vec<CertifiedKey>> {
        files.iter().map(|files| self.credential(files, usage)).collect()
    }

    pub(crate) fn trust(
        &mut self,
        files: &[PathBuf],
        revocation: &Revocation,
    ) -> Result<Arc<TrustStore>> {
        let key = (files.to_vec(), revocation.clone());
        if let Some(trust) = self.shared.trust.get(&key) {
            return Ok(trust.clone());
        }
        let each = files.iter().map(|path| {
            self.watched.add(path);
            let ca = self.read.cas.get(path).cloned().map_or_else(|| TrustStore::load(path), Ok)?;
            let old = self.in_use.cas.get(path).map(TrustStore::roots);
            self.check_dates(ca.check_dates(self.now), ca.roots(), old)?;
            self.read.cas.insert(path.clone(), ca.clone());
            Ok(ca)
        });
        let trust = TrustStore::union(each.collect::<Result<_>>()?);
        let trust = Arc::new(self.add_crls(trust, revocation)?);
        self.shared.trust.insert(key, trust.clone());
        Ok(trust)
    }

    pub(crate) fn system_roots(&mut self) -> Result<Arc<TrustStore>> {
        let known = self.shared.system_roots.take();
        let roots = known.map_or_else(|| TrustStore::system().map(Arc::new), Ok)?;
        Ok(self.shared.system_roots.insert(roots).clone())
    }

    pub(crate) fn credential(
        &mut self,
        files: &CertificateFiles,
        usage: Usage,
    ) -> Result<CertifiedKey> {
        self.watched.add(&files.chain);
        self.watched.add(&files.key);
        let passphrase_file = files.passphrase_file.clone().or(self.passphrase_file.clone());
        let known = self.read.credentials.get(files).cloned();
        let credential = known.map_or_else(|| self.unlock(files, passphrase_file), Ok)?;
        credential.check_usage(usage)?;
        let old = self.in_use.credentials.get(files).map(CertifiedKey::chain);
        self.check_dates(credential.check_dates(self.now), credential.chain(), old)?;
        self.read.credentials.insert(files.clone(), credential.clone());
        Ok(credential)
    }

    fn unlock(
        &mut self,
        files: &CertificateFiles,
        passphrase_file: Option<PathBuf>,
    ) -> Result<CertifiedKey> {
        let source = self.shared.passphrases.entry(passphrase_file);
        let source = source.or_insert_with_key(|file| PassphraseSource::new(file.as_deref(), None));
        let is_unchanged = |old: &&CertifiedKey| {
            Certificate::load_all(&files.chain).is_ok_and(|chain| chain.contains(old.leaf()))
        };
        match CertifiedKey::unlock(&files.chain, &files.key, source) {
            // A token that is away mustn't hold up every other change.
            Err(qshield_pki::Error::Token(why))
                if let Some(old) = self.in_use.credentials.get(files).filter(is_unchanged) =>
            {
                self.warnings.push(why);
                Ok(old.clone())
            }
            loaded => Ok(loaded?),
        }
    }

    /// Certificates that ran out while in use get only a warning, or they would hold up every
    /// other change. Handshakes refuse them all the same.
    fn check_dates(
        &mut self,
        dates: Result<(), qshield_pki::Error>,
        new: &[Certificate],
        old: Option<&[Certificate]>,
    ) -> Result<()> {
        match dates {
            Err(expired) if old == Some(new) => self.warnings.push(expired.to_string()),
            other => other?,
        }
        Ok(())
    }
}

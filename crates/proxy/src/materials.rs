//! The policies, certificates and CAs that settings name, each read once.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Result;
use qshield_pki::{Certificate, Credential, Trust, Usage};
use qshield_tls::{Policy, PolicySource};

use crate::settings::CertificateFiles;
use crate::watched::Watched;

#[derive(Clone, Default)]
pub(crate) struct Materials {
    policies: HashMap<PathBuf, Arc<Policy>>,
    credentials: HashMap<CertificateFiles, Credential>,
    cas: HashMap<PathBuf, Trust>,
}

/// Reads whatever `read` doesn't hold yet.
pub(crate) struct Reader<'a> {
    pub(crate) read: Materials,
    pub(crate) in_use: &'a Materials,
    pub(crate) watched: Watched,
    pub(crate) warnings: Vec<String>,
    pub(crate) now: SystemTime,
}

impl Materials {
    /// The next time that one of our own chains expires.
    pub(crate) fn next_expiry(&self, now: SystemTime) -> Option<SystemTime> {
        self.credentials.values().map(Credential::not_after).filter(|end| *end >= now).min()
    }
}

impl Reader<'_> {
    pub(crate) fn policy(&mut self, source: Option<&PolicySource>) -> Result<Arc<Policy>> {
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
    ) -> Result<Vec<Credential>> {
        files.iter().map(|files| self.credential(files, usage)).collect()
    }

    pub(crate) fn trust(&mut self, files: &[PathBuf]) -> Result<Arc<Trust>> {
        let each = files.iter().map(|path| {
            self.watched.add(path);
            let ca = self.read.cas.get(path).cloned().map_or_else(|| Trust::load(path), Ok)?;
            let old = self.in_use.cas.get(path).map(Trust::roots);
            self.judge_dates(ca.check_dates(self.now), ca.roots(), old)?;
            self.read.cas.insert(path.clone(), ca.clone());
            Ok(ca)
        });
        Ok(Arc::new(Trust::union(each.collect::<Result<_>>()?)))
    }

    fn credential(&mut self, files: &CertificateFiles, usage: Usage) -> Result<Credential> {
        self.watched.add(&files.chain);
        self.watched.add(&files.key);
        let known = self.read.credentials.get(files).cloned();
        let credential = known.map_or_else(|| Credential::load(&files.chain, &files.key), Ok)?;
        credential.check_usage(usage)?;
        let old = self.in_use.credentials.get(files).map(Credential::chain);
        self.judge_dates(credential.check_dates(self.now), credential.chain(), old)?;
        self.read.credentials.insert(files.clone(), credential.clone());
        Ok(credential)
    }

    /// Certificates that ran out while in use get only a warning, or they would hold up every
    /// other change. Handshakes refuse them all the same.
    fn judge_dates(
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

//! Replacing a certificate with a later one for the same key.

use std::path::Path;
use std::time::Duration;

use super::issuing::check_replaceable;
use super::{Ca, Issued, KeySource, Status, first_certificate};
use crate::{BACKDATE, Certificate, Error, Subject, Usage};

impl Ca {
    /// Keeps its key, names, usage, tenant and roles, and its lifetime unless given another. Gives
    /// nothing if it lasts longer than `within`.
    pub fn renew(
        &self,
        path: &Path,
        lifetime: Option<Duration>,
        within: Option<Duration>,
    ) -> Result<Option<Issued>, Error> {
        let old = first_certificate(path)?;
        let record = self.issued_path(&old.serial());
        // Anyone who can write the file could otherwise choose what gets signed.
        if !record.exists() || first_certificate(&record)? != old {
            return Err(Error::file(
                path,
                "this CA didn't issue its first certificate; use `qshield ca issue` or `qshield ca sign`",
            ));
        } else if self.has_revoked_key_of(&old)? {
            return Err(Error::file(
                path,
                "it is revoked, or another certificate for its key is; issue a new key with `qshield ca issue`",
            ));
        }
        check_replaceable(path).map_err(|_| {
            Error::file(path, "it holds more than a chain; keep the key in a file of its own")
        })?;
        if within.is_some_and(|within| old.not_after() > self.now + within) {
            return Ok(None);
        }
        let usages =
            Usage::BOTH.into_iter().filter(|usage| old.check_usage(*usage).is_ok()).collect();
        let subject = Subject { names: old.subject_names(), usages, claims: old.claims() };
        let as_before =
            old.not_after().duration_since(old.not_before() + BACKDATE).unwrap_or_default();
        let key = KeySource::Existing(old.public_key());
        self.issue_to(&key, &subject, lifetime.unwrap_or(as_before), path).map(Some)
    }

    /// Each renewal leaves the earlier certificates valid, and any of them could be renewed in turn.
    fn has_revoked_key_of(&self, certificate: &Certificate) -> Result<bool, Error> {
        let mut same_key = vec![certificate.clone()];
        for serial in self.revocations()?.keys() {
            same_key.push(first_certificate(&self.issued_path(serial))?);
        }
        same_key.retain(|one| one.public_key() == certificate.public_key());
        Ok(self
            .with_status(same_key)?
            .iter()
            .any(|record| matches!(record.status, Status::Revoked(..))))
    }
}

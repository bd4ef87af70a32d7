//! Revoking certificates, and publishing the CRLs that say so.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use qshield_base::files;

use super::{CRLS_DUE, Ca, ROOT_CRL, Record, RootKey, first_certificate};
use crate::{BACKDATE, Certificate, Crl, CrlFile, Error, Reason, Serial};

const CRL_LIFETIME: Duration = Duration::from_hours(7 * 24);

impl Ca {
    /// Revokes all of these, or none if one is unknown. Only an issuing CA takes the root's key.
    pub fn revoke(
        &self,
        serials: &[Serial],
        reason: Option<Reason>,
        root_key: &RootKey,
    ) -> Result<Vec<Record>, Error> {
        let issuers = self.issuers()?;
        let find = |serial: &Serial| match issuers
            .iter()
            .find(|one| one.certificate.serial() == *serial)
        {
            Some(issuer) => Ok(issuer.certificate.clone()),
            None if self.issued_path(serial).exists() => {
                first_certificate(&self.issued_path(serial))
            }
            None => Err(Error::file(
                &self.folder,
                format_args!(
                    "this CA has issued nothing with serial {serial}; see `qshield ca list`"
                ),
            )),
        };
        let certificates = serials.iter().map(find).collect::<Result<Vec<_>, _>>()?;
        let (cas, leaves): (Vec<_>, Vec<_>) = certificates.iter().partition(|one| one.is_ca());

        let previous = self.root_crl()?;
        let mut by_root = self.revoked_issuers()?;
        for ca in cas {
            by_root.entry(ca.serial()).or_insert((self.now, reason));
        }
        let root =
            (by_root != self.revoked_issuers()?).then(|| self.unlock_root(root_key)).transpose()?;
        self.change_crls(|| {
            if let Some(root) = &root {
                self.write_root_crl(root, &by_root, previous.as_deref())?;
            }
            leaves.iter().try_for_each(|leaf| self.record_revocation(&leaf.serial(), reason))
        })?;
        self.with_status(certificates)
    }

    /// Signs a CRL for each issuing CA that is still good, for as long as last time unless given
    /// a lifetime. Writes them with the root's, and with the certificates that verify them.
    pub fn publish_crls(&self, lifetime: Option<Duration>) -> Result<Vec<Arc<Crl>>, Error> {
        let (root_crl, revocations) = (self.root_crl()?, self.revocations()?);
        // It is only an output, so its loss or damage stops nothing.
        let published = CrlFile::load(&self.crl_path()).map(|file| file.crls).unwrap_or_default();
        let last = published.first().filter(|crl| !crl.names_issuer(&self.root));
        let lifetime = lifetime
            .or_else(|| last.and_then(|crl| crl.next_update.duration_since(crl.this_update).ok()))
            .unwrap_or(CRL_LIFETIME);

        let mut issuers = self.issuers()?;
        let by_root = self.revoked_issuers()?;
        issuers.retain(|issuer| !by_root.contains_key(&issuer.certificate.serial()));
        // By a wrong clock, these CRLs would make gateways refuse every peer.
        let dates = issuers.iter().map(|issuer| {
            issuer.certificate.check_dates(self.now).map_err(|why| (&issuer.path, why))
        });
        if let Some(Err((path, why))) = dates.reduce(Result::or) {
            let next = "if the clock is right, make the next issuing CA with `qshield ca roll`";
            return Err(Error::file(path, format_args!("{why}; {next}")));
        }
        issuers.retain(|issuer| self.now <= issuer.certificate.not_after());
        // Newest first, for programs that read only one.
        issuers.reverse();
        let mut lists = vec![BTreeMap::new(); issuers.len()];
        for (serial, entry) in revocations {
            let certificate = first_certificate(&self.issued_path(&serial))?;
            // An entry outlasts its certificate's expiry, since a live connection may do so too.
            if let Some(index) =
                issuers.iter().position(|one| certificate.names_issuer(&one.certificate))
            {
                lists[index].insert(serial, entry);
            }
        }

        let mut crls = Vec::new();
        for (issuer, revoked) in issuers.iter().zip(&lists) {
            let previous = published.iter().find(|crl| crl.names_issuer(&issuer.certificate));
            let validity = self.now..self.now + lifetime;
            let authority = self.unlock(issuer)?;
            crls.push(Arc::new(Crl::sign(
                authority.certificate(),
                authority.credential().key(),
                revoked,
                validity,
                previous.map(Arc::as_ref),
            )?));
        }
        crls.extend(root_crl);
        let signers = issuers
            .iter()
            .flat_map(|issuer| [&issuer.certificate].into_iter().chain(&issuer.above))
            .chain([&self.root]);
        let blocks = crls.iter().map(|crl| crl.to_pem()).chain(signers.map(Certificate::to_pem));
        files::write_public(&self.crl_path(), &blocks.collect::<Result<String, _>>()?)?;
        files::remove(&self.path(CRLS_DUE))?;
        Ok(crls)
    }

    /// The date of the last CRL, if that is well after the present.
    pub fn last_crl_if_ahead(&self) -> Option<SystemTime> {
        let published = CrlFile::load(&self.crl_path()).ok()?;
        Some(published.crls.first()?.this_update).filter(|date| *date > self.now + BACKDATE)
    }

    /// Publishes the CRLs if an earlier command was cut short before it could.
    pub fn finish_interrupted(&self) -> Result<(), Error> {
        if self.path(CRLS_DUE).exists() { self.publish_crls(None).map(drop) } else { Ok(()) }
    }

    /// Makes a change that the CRLs must show. If we are killed first, the next command publishes.
    pub(super) fn change_crls(
        &self,
        change: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        files::write_public(&self.path(CRLS_DUE), "")?;
        change()?;
        self.publish_crls(None).map(drop)
    }

    pub(super) fn revoked_issuers(
        &self,
    ) -> Result<BTreeMap<Serial, (SystemTime, Option<Reason>)>, Error> {
        Ok(self.root_crl()?.map(|crl| crl.revoked.clone()).unwrap_or_default())
    }

    /// Absent if the root is another CA's.
    fn root_crl(&self) -> Result<Option<Arc<Crl>>, Error> {
        if self.is_subordinate() {
            return Ok(None);
        }
        let mut signed =
            CrlFile::load(&self.path(ROOT_CRL))?.verify(std::slice::from_ref(&self.root))?;
        Ok(Some(signed.swap_remove(0).crl))
    }
}

//! Deciding whether CRLs from a server may replace those that it gave before. Plain HTTP is usual,
//! so anyone on the path may have written them.

use std::time::SystemTime;

use humantime::format_rfc3339_seconds as date;

use crate::{Certificate, CrlFile, Error, SignedCrl};

impl CrlFile {
    /// As [`Self::verify`]. Each signer must also be among `known`, or lead to one of them or sign
    /// one, and nothing that `held` still speaks for may go back or go missing.
    pub fn verify_download(
        &self,
        known: &[Certificate],
        held: &[SignedCrl],
        now: SystemTime,
    ) -> Result<Vec<SignedCrl>, Error> {
        let offered = self.verify(known)?;
        let fault = |crl: &SignedCrl, problem: &str| {
            let issuer = crl.crl.issuer();
            Err(Error::file(&self.path, format_args!("the CRL from \"{issuer}\" {problem}")))
        };
        let related = self.related_to(known);
        if let Some(stray) = offered.iter().find(|one| !related.contains(&&one.signer)) {
            return fault(stray, "isn't from a CA that is trusted here; check the URL");
        }
        for old in held {
            let when = date(old.crl.this_update);
            match offered.iter().find(|new| new.id() == old.id()) {
                Some(new) if new.is_older_than(old, now) => {
                    return fault(
                        new,
                        &format!("is older than the last, of {when}; check for a stale cache"),
                    );
                }
                None if revokes_one_of(old, known) || !may_go(old, &offered, now) => {
                    return fault(old, &format!("of {when} is no longer there; check the URL"));
                }
                _ => {}
            }
        }
        Ok(offered)
    }

    /// `known`, and the file's own certificates that signatures join to them.
    fn related_to<'a>(&'a self, known: &'a [Certificate]) -> Vec<&'a Certificate> {
        // More would let a server make us check a million signatures.
        const MAX_CERTIFICATES: usize = 64;
        let signed = |child: &Certificate, ca: &Certificate| {
            child.names_issuer(ca) && ca.may_issue(0) && child.check_signature(ca).is_ok()
        };
        let mut related = Vec::from_iter(known);
        let mut rest = Vec::from_iter(self.certificates.iter().take(MAX_CERTIFICATES));
        let mut next = 0;
        while let Some(&one) = related.get(next) {
            related.extend(rest.extract_if(.., |other| signed(other, one) || signed(one, other)));
            next += 1;
        }
        related
    }
}

/// Nothing else keeps out a CA that is trusted directly. The signer's dates can't excuse losing such a
/// CRL, since they come from a certificate that anyone could have written.
fn revokes_one_of(crl: &SignedCrl, known: &[Certificate]) -> bool {
    known
        .iter()
        .any(|ca| ca.names_issuer(&crl.signer) && crl.crl.revoked.contains_key(&ca.serial()))
}

/// Whether its CA has moved on: it lapsed, expired, was revoked, or has a new key.
fn may_go(old: &SignedCrl, offered: &[SignedCrl], now: SystemTime) -> bool {
    let ends_it = |new: &SignedCrl| {
        let is_revoked = old.signer.names_issuer(&new.signer)
            && new.crl.revoked.contains_key(&old.signer.serial());
        let has_new_key = new.crl.issuer() == old.crl.issuer()
            && new.id().issuer != old.id().issuer
            && new.crl.this_update > old.crl.this_update;
        is_revoked || has_new_key
    };
    now > old.crl.next_update.min(old.signer.not_after()) || offered.iter().any(ends_it)
}

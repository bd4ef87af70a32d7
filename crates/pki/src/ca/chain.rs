//! The chain that another CA sends back for one of ours.

use std::time::SystemTime;

use crate::issue::certified_key::order_chain;
use crate::{Certificate, PublicKey, Rejection, TrustStore, Usage};

/// Our CA's certificate from another CA, checked up to that one's root.
pub struct IssuerChain {
    /// Ours first, and without the root.
    pub certificates: Vec<Certificate>,
    pub root: Certificate,
}

impl IssuerChain {
    /// Finds the chain for `key` among `given`, in any order. Absent if none of them is for that key.
    pub fn find(
        given: &[Certificate],
        key: &PublicKey,
        now: SystemTime,
    ) -> Option<Result<Self, String>> {
        let is_ours = |one: &&Certificate| one.public_key().bytes() == key.bytes();
        let own = given.iter().filter(is_ours).find(|one| !one.is_self_issued())?;
        Some(Self::check(own, given, now))
    }

    fn check(own: &Certificate, given: &[Certificate], now: SystemTime) -> Result<Self, String> {
        if !own.is_ca() || !own.may_issue(0) {
            return Err(format!(
                "\"{}\" isn't a CA's certificate; have the request signed as a subordinate CA, with CA:TRUE and keyCertSign",
                own.subject()
            ));
        }
        let mut certificates = order_chain(own.clone(), given.to_vec());
        let linked =
            certificates.array_windows().take_while(|[one, next]| one.names_issuer(next)).count();
        certificates.truncate(linked + 1);
        let last = &certificates[linked];
        let root = given.iter().find(|one| one.is_self_issued() && last.names_issuer(one));
        let root = root.ok_or_else(|| format!("the certificate of \"{}\" is missing; give every certificate up to the root, and the root", last.issuer()))?;
        let chain = Self { root: root.clone(), certificates };
        for (below, (one, issuer)) in chain.all().zip(chain.all().skip(1)).enumerate() {
            one.check_signature(issuer)
                .and(one.check_dates(now))
                .map_err(|why| format!("\"{}\": {why}", one.subject()))?;
            if !issuer.may_issue(below + 1) {
                return Err(format!(
                    "\"{}\" may have no CA below it, by its path length or key usage; ask a CA above it",
                    issuer.subject()
                ));
            }
        }
        Ok(chain)
    }

    /// Whether a peer that trusts the root would accept this certificate from our CA.
    pub fn verify(
        &self,
        leaf: &Certificate,
        usage: Option<Usage>,
        now: SystemTime,
    ) -> Result<(), Rejection> {
        let intermediates: Vec<_> = self.certificates.iter().map(|one| one.der().clone()).collect();
        TrustStore::of("the root", [self.root.clone()])
            .verify(leaf.der(), &intermediates, usage, &|_| true, now)
            .map(drop)
    }

    fn all(&self) -> impl Iterator<Item = &Certificate> {
        self.certificates.iter().chain([&self.root])
    }
}

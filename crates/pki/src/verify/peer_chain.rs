//! Peers' chains, whose signatures are verified once for all the connections that show them.
//!
//! The cache holds only what can't change: that these bytes form a path to these roots. Dates and
//! algorithms are checked at each use, and revocation and names are left to the caller.

use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use qshield_crypto::Algorithm;
use rustls_pki_types::{CertificateDer, ServerName};

use super::cache::Cache;
use super::trust_store::{Permitted, Verified, parse};
use crate::x509::certificate::is_valid_for;
use crate::{ChainSummary, Claims, Fingerprint, Rejection, TrustStore, Usage};

/// The most certificates that a peer may send, on its path or not.
pub const MAX_PEER_CERTIFICATES: usize = 32;

/// About 4,000 ML-DSA-65 leaves.
static CHAINS: LazyLock<Cache<ChainKey, Arc<VerifiedChain>>> =
    LazyLock::new(|| Cache::new(32 << 20));
/// So that the chains under one issuing CA share its bytes.
static ISSUERS: LazyLock<Cache<Fingerprint, SharedCertificate>> =
    LazyLock::new(|| Cache::new(2 << 20));

/// What an entry takes beside its certificates and names, and what each of those takes beside its bytes.
const ENTRY_BYTES: usize = 768;
const ITEM_BYTES: usize = 128;
/// A chain pays for part of an issuing CA that it shares, since it may be the last to hold it.
const SHARED_PART: usize = 8;

/// A certificate as a peer sent it, not yet parsed. Clones share its bytes.
#[derive(Clone, Debug)]
pub struct SharedCertificate {
    fingerprint: Fingerprint,
    der: Arc<CertificateDer<'static>>,
}

/// A peer's chain that led to a trusted root, and what its leaf says.
#[derive(Debug)]
pub struct VerifiedChain {
    key: ChainKey,
    certificates: Vec<SharedCertificate>,
    issuers: Vec<SharedCertificate>,
    leaf_for_webpki: Option<CertificateDer<'static>>,
    not_before: SystemTime,
    pub summary: ChainSummary,
    /// As [`crate::Certificate::names`] gives them.
    pub names: Vec<String>,
    pub common_name: Option<String>,
    pub claims: Claims,
}

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
struct ChainKey {
    chain: Fingerprint,
    roots: Fingerprint,
    usage: Usage,
}

impl TrustStore {
    /// As [`Self::verify`], for a chain that is given leaf first. Only [`VerifiedChain::remember`]
    /// adds to the cache.
    pub fn verify_peer(
        &self,
        certificates: &[SharedCertificate],
        usage: Usage,
        permitted: Permitted<'_>,
        now: SystemTime,
    ) -> Result<Arc<VerifiedChain>, Rejection> {
        if certificates.len() > MAX_PEER_CERTIFICATES {
            return Err(Rejection::Invalid(format!(
                "the peer sent over {MAX_PEER_CERTIFICATES} certificates; send only its own chain"
            )));
        }
        let chain = Fingerprint::of_list(certificates.iter().map(|one| one.fingerprint));
        if let Some(known) = self.cached(chain, usage).filter(|one| one.holds(permitted, now)) {
            return Ok(known);
        }
        // Another path may do, and otherwise this gives the reason.
        let (leaf, others) = certificates.split_first().ok_or(Rejection::Untrusted)?;
        let sent = Vec::from_iter(others.iter().map(|one| CertificateDer::from(&one.der[..])));
        let Verified { leaf, intermediates, not_before, chain_summary } =
            self.verify(&leaf.der, &sent, usage, permitted, now)?;
        let on_path = |id: &Fingerprint| others.iter().find(|one| one.fingerprint == *id).cloned();
        Ok(Arc::new(VerifiedChain {
            key: ChainKey { chain, roots: self.fingerprint(), usage },
            certificates: certificates.to_vec(),
            issuers: intermediates.iter().filter_map(on_path).collect(),
            leaf_for_webpki: leaf.for_webpki().cloned(),
            not_before,
            summary: chain_summary,
            names: leaf.names(),
            common_name: leaf.common_name(),
            claims: leaf.claims(),
        }))
    }

    /// A chain that once led to these roots. Pass its certificates to [`Self::verify_peer`] to
    /// learn whether it still does.
    pub fn cached(&self, chain: Fingerprint, usage: Usage) -> Option<Arc<VerifiedChain>> {
        CHAINS.get(&ChainKey { chain, roots: self.fingerprint(), usage })
    }
}

impl VerifiedChain {
    /// For once the peer has proved that it has the key. Certificates are public, so before that
    /// anyone could fill the cache with them.
    pub fn remember(self: &Arc<Self>) {
        if CHAINS.get(&self.key).is_some_and(|held| Arc::ptr_eq(&held, self)) {
            return;
        }
        let is_shared = |one: &SharedCertificate| {
            ISSUERS.get(&one.fingerprint).is_some_and(|held| Arc::ptr_eq(&held.der, &one.der))
        };
        let share =
            |one: &SharedCertificate| one.der.len() / if is_shared(one) { SHARED_PART } else { 1 };
        let roles = self.claims.roles.iter().map(|_| 0);
        let items = self
            .certificates
            .iter()
            .map(share)
            .chain(self.names.iter().map(String::len))
            .chain(self.leaf_for_webpki.iter().map(|copy| copy.len()))
            .chain(roles);
        let bytes = ENTRY_BYTES + items.map(|bytes| bytes + ITEM_BYTES).sum::<usize>();
        CHAINS.insert(self.key, self.clone(), bytes);
        for issuer in self.issuers.iter().filter(|one| ISSUERS.get(&one.fingerprint).is_none()) {
            ISSUERS.insert(issuer.fingerprint, issuer.clone(), issuer.der.len());
        }
    }

    pub fn fingerprint(&self) -> Fingerprint {
        self.key.chain
    }

    /// All that the peer sent, leaf first. There is at least one.
    pub fn certificates(&self) -> &[SharedCertificate] {
        &self.certificates
    }

    /// Those of them that are on the path, between the leaf and the root.
    pub fn issuers(&self) -> &[SharedCertificate] {
        &self.issuers
    }

    /// The leaf in a form that webpki can take its key and names from. It isn't the signed one.
    pub fn leaf_for_webpki(&self) -> &CertificateDer<'static> {
        self.leaf_for_webpki.as_ref().unwrap_or(&self.certificates[0].der)
    }

    /// Parses the leaf again, so it is for messages and rare cases.
    pub fn leaf(&self) -> Result<crate::Certificate, Rejection> {
        parse(&self.certificates[0].der)
    }

    pub fn is_valid_for(&self, name: &ServerName<'_>) -> bool {
        is_valid_for(self.leaf_for_webpki(), name)
    }

    fn holds(&self, permitted: &dyn Fn(&Algorithm) -> bool, now: SystemTime) -> bool {
        (self.not_before..=self.summary.not_after).contains(&now)
            && self.summary.algorithms.iter().all(|one| permitted(one))
    }
}

impl SharedCertificate {
    pub fn new(der: &CertificateDer<'_>) -> Self {
        let fingerprint = Fingerprint::of(der);
        let copy = || Self { fingerprint, der: Arc::new(der.clone().into_owned()) };
        ISSUERS.get(&fingerprint).unwrap_or_else(copy)
    }

    pub fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }

    pub fn der(&self) -> &CertificateDer<'static> {
        &self.der
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use qshield_crypto::algorithm::ED25519;

    use super::*;
    use crate::Authority;

    const HOUR: Duration = Duration::from_hours(1);

    #[test]
    fn a_cached_chain_holds_only_as_it_would_uncached_and_until_others_push_it_out() {
        let now = UNIX_EPOCH + HOUR * 500_000;
        let root = Authority::new(None, &ED25519, "Root", 1, now..now + HOUR * 9).unwrap();
        let issuer =
            Authority::new(Some(&root), &ED25519, "CA", 0, now + HOUR..now + HOUR * 3).unwrap();
        let leaf =
            issuer.issue(&["a".parse().unwrap()], Usage::Client, now..now + HOUR * 9).unwrap();
        let sent = [leaf.leaf(), issuer.certificate()].map(|one| SharedCertificate::new(one.der()));
        let trust = TrustStore::of("test", [root.certificate().clone()]);
        let verify = |sent: &[_], usage, permits, hours: u32| {
            trust.verify_peer(sent, usage, &|_| permits, now + HOUR * hours)
        };

        let first = verify(&sent, Usage::Client, true, 2).unwrap();
        let is_cached = || trust.cached(first.fingerprint(), Usage::Client).is_some();
        assert!(!is_cached());
        first.remember();
        assert!(Arc::ptr_eq(&first, &verify(&sent, Usage::Client, true, 3).unwrap()));
        assert!(Arc::ptr_eq(&sent[1].der, &SharedCertificate::new(issuer.certificate().der()).der));
        for (usage, permits, hours) in [
            (Usage::Server, true, 2),
            (Usage::Client, false, 2),
            (Usage::Client, true, 0),
            (Usage::Client, true, 4),
        ] {
            assert!(verify(&sent, usage, permits, hours).is_err(), "{usage} {permits} {hours}");
        }

        for padding in 0..600 {
            let extra = SharedCertificate::new(&vec![0; 60_000 + padding].into());
            let padded = verify(&[&sent[..], &[extra]].concat(), Usage::Client, true, 2).unwrap();
            assert_eq!(padded.issuers().len(), 1);
            padded.remember();
        }
        assert!(!is_cached());
    }
}

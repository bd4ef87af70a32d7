//! Verifying a peer's chain.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use qshield_crypto::Algorithm;
use rustls_pki_types::{CertificateDer, TrustAnchor, UnixTime};
use webpki::{EndEntityCert, ExtendedKeyUsageValidator, KeyPurposeIdIter, KeyUsage, VerifiedPath};

use super::revocation::Revocations;
use super::webpki_input::WebpkiInput;
use super::{ca_signatures, name_constraints, policies};
use crate::x509::signed;
use crate::{
    Authority, Certificate, ChainEntry, ChainSummary, Error, Fingerprint, IssuerId, NodeId,
    PublicKey, Rejection, SerialPrefix, SignedCrl, Usage,
};

/// The certificates that are trusted without further proof, and the CRLs that go with them.
#[derive(Clone, Debug)]
pub struct TrustStore {
    origin: String,
    anchors: Vec<TrustAnchor<'static>>,
    /// The certificate behind each anchor, which keeps no dates of its own.
    roots: Vec<Certificate>,
    root_ids: HashSet<IssuerId>,
    /// Those of them that a `TRUSTED CERTIFICATE` block rules out for some use.
    restricted: HashMap<IssuerId, Certificate>,
    fingerprint: Fingerprint,
    revocations: Option<Revocations>,
    removed: HashMap<SerialPrefix, SystemTime>,
}

/// Says whether an algorithm may stand anywhere in a chain.
pub(super) type Permitted<'a> = &'a dyn Fn(&Algorithm) -> bool;

/// A chain that led to a trusted root.
#[derive(Debug)]
pub struct Verified {
    pub leaf: Certificate,
    /// Between the leaf and the root.
    pub(super) intermediates: Vec<Fingerprint>,
    /// When the last certificate below the root became valid.
    pub(super) not_before: SystemTime,
    pub chain_summary: ChainSummary,
}

impl TrustStore {
    pub fn load(path: &Path) -> Result<Self, Error> {
        let roots = Certificate::load_all(path)?;
        // Path building never looks at a root's own signature, so damage would go unseen.
        for root in roots.iter().filter(|root| root.is_self_issued()) {
            if let Err(why @ (Rejection::BadSignature | Rejection::BadHalf(_))) =
                root.check_signature(root)
            {
                return Err(Error::file(path, format_args!("{}: {why}", root.subject())));
            }
        }
        Ok(Self::of(&path.to_string_lossy(), roots))
    }

    /// Trusts, for a day, the root that has this name and key.
    pub fn pinned(origin: &str, common_name: &str, key: &PublicKey) -> Result<Self, Error> {
        Ok(Self::of(origin, [Authority::stand_in(common_name, key)?]))
    }

    /// Revokes every certificate of these nodes and join tokens, each as of its time.
    pub fn without(self, removed: HashMap<SerialPrefix, SystemTime>) -> Self {
        Self { removed, ..self }
    }

    /// Whether both have the same roots and removed nodes. CRLs aren't compared.
    pub fn is_like(&self, other: &Self) -> bool {
        self.root_ids == other.root_ids && self.removed == other.removed
    }

    pub fn union(parts: Vec<Self>) -> Self {
        let origin = parts.iter().map(Self::origin).collect::<Vec<_>>().join(", ");
        Self::of(&origin, parts.into_iter().flat_map(|part| part.roots))
    }

    /// From here on every CA in a chain needs a CRL that is at most `grace` past its next update.
    pub fn with_crls(self, crls: Vec<SignedCrl>, grace: Duration) -> Self {
        Self { revocations: Some(Revocations::new(crls, &self.roots, grace)), ..self }
    }

    /// The CAs under which every chain would be refused for want of a CRL.
    pub fn roots_without_crl(&self) -> impl Iterator<Item = &Certificate> {
        let lacks =
            |root: &Certificate| self.revocations.as_ref().is_some_and(|held| !held.covers(root));
        self.roots.iter().filter(move |root| root.may_issue(0) && lacks(root))
    }

    /// Whether a chain that was verified once, here or elsewhere, leads to one of these roots and
    /// isn't revoked.
    pub fn check_standing(
        &self,
        chain_summary: &ChainSummary,
        now: SystemTime,
    ) -> Result<(), Rejection> {
        let top = chain_summary.links.iter().position(|link| self.root_ids.contains(&link.issuer));
        let links = &chain_summary.links[..=top.ok_or(Rejection::Untrusted)?];
        if let Some(serial) = chain_summary.serial()
            && let Some(node_id) = NodeId::of(serial)
            && let Some(time) = node_id.prefixes().iter().find_map(|one| self.removed.get(one))
        {
            return Err(Rejection::Revoked(serial.clone(), *time));
        }
        self.revocations.as_ref().map_or(Ok(()), |revocations| revocations.check(links, now))
    }

    /// Fails if no root is in date.
    pub fn check_dates(&self, now: SystemTime) -> Result<(), Error> {
        let best = self.roots.iter().map(|root| root.check_dates(now)).reduce(Result::or);
        best.unwrap_or_else(|| Err(Rejection::Invalid("it can't serve as a CA".to_owned())))
            .map_err(|rejection| Error::file(self.origin.as_ref(), rejection))
    }

    /// The operating system's roots.
    pub fn system() -> Result<Self, Error> {
        let found = rustls_native_certs::load_native_certs().certs;
        let roots = found.into_iter().filter_map(|der| Certificate::from_der(der).ok());
        let trust = Self::of("the system's roots", roots);
        if trust.roots.is_empty() { Err(Error::NoSystemRoots) } else { Ok(trust) }
    }

    pub fn of(origin: &str, roots: impl IntoIterator<Item = Certificate>) -> Self {
        let (anchors, roots): (_, Vec<_>) = roots
            .into_iter()
            .filter_map(|root| {
                let anchor = webpki::anchor_from_trusted_cert(root.der()).ok()?.to_owned();
                // They are enforced here, from the certificate.
                Some((TrustAnchor { name_constraints: None, ..anchor }, root))
            })
            .unzip();
        let root_ids = roots.iter().map(Certificate::issuer_id).collect();
        let restricted =
            Vec::from_iter(roots.iter().filter(|root| !root.distrusted_for.is_empty()));
        let settings = restricted.iter().map(|root| {
            let uses = Usage::BOTH.map(|usage| u8::from(root.distrusted_for.contains(&usage)));
            Fingerprint::of(&[&root.issuer_id().0[..], &uses].concat())
        });
        let fingerprint = Fingerprint::of_list(
            roots.iter().map(|root| Fingerprint::of(root.der())).chain(settings),
        );
        // Of two blocks for one CA, neither lifts what the other rejects.
        let mut merged = HashMap::<_, Certificate>::new();
        for root in restricted {
            let first = merged.entry(root.issuer_id()).or_insert_with(|| root.clone());
            first.distrusted_for.extend(&root.distrusted_for);
        }
        Self {
            origin: origin.to_owned(),
            fingerprint,
            anchors,
            roots,
            root_ids,
            restricted: merged,
            revocations: None,
            removed: HashMap::new(),
        }
    }

    /// Where the roots came from, for messages.
    pub fn origin(&self) -> &str {
        &self.origin
    }

    /// Of its roots alone.
    pub fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }

    pub fn roots(&self) -> &[Certificate] {
        &self.roots
    }

    pub fn anchors(&self) -> &[TrustAnchor<'static>] {
        &self.anchors
    }

    /// Whether any chain at all could pass under these algorithms.
    pub fn has_permitted_root(&self, permitted: Permitted<'_>) -> bool {
        self.roots.iter().any(|root| root.key_algorithm().is_ok_and(permitted))
    }

    /// Finds a path to a root on which every key, the root's too, is permitted and in date.
    /// Revocation is left to [`Self::check_standing`], since that goes by the present time.
    pub fn verify(
        &self,
        leaf_der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        usage: impl Into<Option<Usage>>,
        permitted: Permitted<'_>,
        now: SystemTime,
    ) -> Result<Verified, Rejection> {
        let (leaf, usage) = (parse(leaf_der)?, usage.into());
        // A self-signed certificate that is itself trusted needs no path, even if marked as a CA.
        if leaf.is_self_issued() && self.roots.iter().any(|root| root.der() == leaf.der()) {
            usage.map_or(Ok(()), |usage| leaf.check_usage(usage))?;
            leaf.check_dates(now)?;
            self.check_constraints(&[&leaf], usage)?;
            return judge(&leaf, &[], permitted, now);
        }

        // webpki tries the next path when this refuses one, but keeps none of our reasons.
        let last_verdict = RefCell::new(None);
        let input = WebpkiInput::new(leaf_der, intermediates);
        let judge_path = |path: &VerifiedPath<'_>| {
            let verdict = self.judge_path(&leaf, (path, &input), usage, permitted, now);
            let outcome = verdict.as_ref().map(|_| ()).map_err(|_| webpki::Error::CertDistrusted);
            last_verdict.replace(Some(verdict));
            outcome
        };
        let unix_now =
            UnixTime::since_unix_epoch(now.duration_since(UNIX_EPOCH).unwrap_or_default());
        let (built, bad_half) = signed::with_verifiers(|verifiers| {
            ca_signatures::remembering(verifiers, leaf_der, |verifiers| {
                input.on_originals(verifiers, |verifiers| {
                    EndEntityCert::try_from(&input.shown[0])?
                        .verify_for_usage(
                            verifiers,
                            &self.anchors,
                            &input.shown[1..],
                            unix_now,
                            Purpose(usage),
                            None,
                            Some(&judge_path),
                        )
                        .map(|_| ())
                })
            })
        });
        match (built, last_verdict.into_inner(), bad_half) {
            (Ok(()), Some(Ok(verified)), _) => Ok(verified),
            (_, _, Some(half)) => Err(Rejection::BadHalf(half)),
            (_, Some(Err(rejection)), _) => Err(rejection),
            (built, _, _) => {
                let error = built.err().unwrap_or(webpki::Error::UnknownIssuer);
                let others = Vec::from_iter(intermediates.iter().filter_map(|one| parse(one).ok()));
                Err(Rejection::explain(error, &leaf, &others, usage))
            }
        }
    }

    fn judge_path(
        &self,
        leaf: &Certificate,
        (path, input): (&VerifiedPath<'_>, &WebpkiInput<'_>),
        usage: Option<Usage>,
        permitted: Permitted<'_>,
        now: SystemTime,
    ) -> Result<Verified, Rejection> {
        let intermediates =
            path.intermediate_certificates().map(|one| parse(&input.original(&one.der()).into()));
        let intermediates = intermediates.collect::<Result<Vec<_>, _>>()?;
        let mut roots = self.anchors.iter().zip(&self.roots);
        let (_, root) = roots
            .find(|(anchor, _)| std::ptr::eq(*anchor, path.anchor()))
            .ok_or_else(|| Rejection::UnknownIssuer(leaf.issuer().to_string()))?;
        // webpki takes any anchor for a CA, which would let one pinned peer vouch for others.
        if !root.may_issue(intermediates.len()) {
            let problem =
                format!("\"{}\" is trusted, but not as a CA for this chain", root.subject());
            return Err(Rejection::Invalid(problem));
        }
        // webpki reads neither an anchor's extended key usage nor a leaf's key usage.
        if let Some(usage) = usage {
            leaf.check_usage(usage)?;
            if !root.may_issue_for(usage) {
                return Err(Rejection::Invalid(format!(
                    "the extended key usage of the trusted CA \"{}\" doesn't include {usage} authentication",
                    root.subject()
                )));
            }
        }
        if let Some(unfit) = intermediates.iter().find(|one| !one.may_issue(0)) {
            let problem =
                format!("the key usage of \"{}\" doesn't include keyCertSign", unfit.subject());
            return Err(Rejection::Invalid(problem));
        }
        let path = Vec::from_iter([leaf].into_iter().chain(&intermediates).chain([root]));
        self.check_constraints(&path, usage)?;
        judge(leaf, &path[1..], permitted, now)
    }

    /// What webpki isn't shown. `path` runs from the leaf to a root.
    pub(super) fn check_constraints(
        &self,
        path: &[&Certificate],
        usage: Option<Usage>,
    ) -> Result<(), Rejection> {
        self.check_trust_settings(path.iter().map(|one| one.issuer_id()), usage)?;
        name_constraints::check(path)?;
        policies::check(path)
    }

    /// Fails if a `TRUSTED CERTIFICATE` block rules one of these out for this use, or for both.
    pub fn check_trust_settings(
        &self,
        ids: impl Iterator<Item = IssuerId>,
        usage: Option<Usage>,
    ) -> Result<(), Rejection> {
        if self.restricted.is_empty() {
            return Ok(());
        }
        let wanted = usage.as_ref().map_or(&Usage::BOTH[..], std::slice::from_ref);
        let mut restricted = ids.filter_map(|id| self.restricted.get(&id));
        match restricted.find(|one| wanted.iter().all(|usage| one.distrusted_for.contains(usage))) {
            Some(one) => Err(Rejection::Invalid(format!(
                "the TRUSTED CERTIFICATE block of \"{}\" doesn't trust it for {usage} authentication; \
                 if it should, run `openssl x509 -clrreject -addtrust {usage}Auth` on it",
                one.subject(),
                usage = wanted[0]
            ))),
            None => Ok(()),
        }
    }
}

fn judge(
    leaf: &Certificate,
    issuers: &[&Certificate],
    permitted: Permitted<'_>,
    now: SystemTime,
) -> Result<Verified, Rejection> {
    let mut algorithms = Vec::new();
    let mut not_after = leaf.not_after();
    let path = [&[leaf], issuers].concat();
    for certificate in &path {
        // webpki has checked all dates but the root's. Its start doesn't matter: a root renewed
        // with the same key must still vouch for connections made before.
        if now > certificate.not_after() {
            return Err(Rejection::Expired(certificate.not_after()));
        }
        let algorithm = certificate.key_algorithm()?;
        if !permitted(algorithm) {
            return Err(Rejection::Forbidden(algorithm));
        }
        algorithms.push(algorithm);
        not_after = not_after.min(certificate.not_after());
    }
    let intermediates = issuers.split_last().map_or(&[][..], |(_root, below)| below);
    Ok(Verified {
        leaf: leaf.clone(),
        intermediates: intermediates.iter().map(|one| Fingerprint::of(one.der())).collect(),
        not_before: intermediates
            .iter()
            .map(|one| one.not_before())
            .fold(leaf.not_before(), Ord::max),
        chain_summary: ChainSummary { algorithms, links: ChainEntry::along(&path), not_after },
    })
}

pub(super) fn parse(der: &CertificateDer<'_>) -> Result<Certificate, Rejection> {
    Certificate::from_der(der.clone().into_owned())
        .map_err(|error| Rejection::Invalid(error.to_string()))
}

/// The usage that a chain must allow, if any.
struct Purpose(Option<Usage>);

impl ExtendedKeyUsageValidator for Purpose {
    fn validate(&self, mut allowed: KeyPurposeIdIter<'_, '_>) -> Result<(), webpki::Error> {
        match self.0 {
            Some(Usage::Server) => KeyUsage::server_auth().validate(allowed),
            Some(Usage::Client) => KeyUsage::client_auth().validate(allowed),
            None => allowed.try_for_each(|purpose| purpose.map(drop)),
        }
    }
}

#[cfg(test)]
mod tests {
    use qshield_crypto::algorithm::ML_DSA_44;

    use super::*;
    use crate::Authority;

    const HOUR: Duration = Duration::from_secs(3600);

    #[test]
    fn a_chain_is_refused_for_each_reason() {
        let now = UNIX_EPOCH + HOUR * 500_000;
        let root = Authority::root(&ML_DSA_44, "Root", now..now + HOUR * 2).unwrap();
        let impostor = Authority::root(&ML_DSA_44, "Root", now..now + HOUR * 2).unwrap();
        let trust = TrustStore::of("test", [root.credential().leaf().clone()]);
        let verify = |issuer: &Authority, hours: u32, usage, permitted: bool, at| {
            let leaf =
                issuer.issue(&["a".parse().unwrap()], Usage::Client, now..now + HOUR * hours);
            let verified = trust.verify(leaf.unwrap().leaf().der(), &[], usage, &|_| permitted, at);
            verified.map(|verified| verified.chain_summary.not_after)
        };

        assert_eq!(verify(&root, 1, Usage::Client, true, now), Ok(now + HOUR));
        assert_eq!(verify(&root, 9, Usage::Client, true, now), Ok(now + HOUR * 2));
        assert_eq!(
            verify(&root, 1, Usage::Client, true, now + HOUR * 2),
            Err(Rejection::Expired(now + HOUR))
        );
        assert_eq!(
            verify(&root, 9, Usage::Client, true, now + HOUR * 3),
            Err(Rejection::Expired(now + HOUR * 2))
        );
        assert_eq!(
            verify(&root, 1, Usage::Client, true, now - HOUR),
            Err(Rejection::NotYetValid(now))
        );
        assert_eq!(
            verify(&root, 1, Usage::Server, true, now),
            Err(Rejection::WrongUsage(Usage::Server))
        );
        assert_eq!(
            verify(&root, 1, Usage::Client, false, now),
            Err(Rejection::Forbidden(&ML_DSA_44))
        );
        assert!(matches!(
            verify(&impostor, 1, Usage::Client, true, now),
            Err(Rejection::BadSignature)
        ));
    }

    #[test]
    fn a_trusted_certificate_that_is_no_ca_vouches_for_nobody_else() {
        let now = SystemTime::now();
        let issue = |issuer: &Authority, name: &str| {
            issuer.issue(&[name.parse().unwrap()], Usage::Client, now - HOUR..now + HOUR).unwrap()
        };
        let root = Authority::root(&ML_DSA_44, "Root", now - HOUR..now + HOUR).unwrap();
        let bob = Authority(issue(&root, "bob"));
        let forged = issue(&bob, "alice");
        let trust = TrustStore::of("test", [bob.credential().leaf().clone()]);
        let refused = trust.verify(forged.leaf().der(), &[], Usage::Client, &|_| true, now);
        assert!(refused.unwrap_err().to_string().contains("not as a CA"));
    }

    #[test]
    fn a_root_vouches_for_a_time_before_its_own_certificate() {
        let now = SystemTime::now();
        let renewed = Authority::root(&ML_DSA_44, "Root", now..now + HOUR).unwrap();
        let leaf =
            renewed.issue(&["a".parse().unwrap()], Usage::Client, now - HOUR * 2..now).unwrap();
        let trust = TrustStore::of("test", [renewed.credential().leaf().clone()]);
        assert!(trust.verify(leaf.leaf().der(), &[], Usage::Client, &|_| true, now - HOUR).is_ok());
    }

    #[test]
    fn a_self_signed_certificate_passes_only_if_it_is_the_trusted_one() {
        let now = SystemTime::now();
        let [ours, other] = [(); 2].map(|()| {
            let root = Authority::root(&ML_DSA_44, "Self", now - HOUR..now + HOUR).unwrap();
            root.credential().leaf().clone()
        });
        let trust = TrustStore::of("test", [ours.clone()]);
        assert!(trust.verify(ours.der(), &[], None, &|_| true, now).is_ok());
        assert!(trust.verify(ours.der(), &[], None, &|_| false, now).is_err());
        assert!(trust.verify(other.der(), &[], None, &|_| true, now).is_err());
        let as_server = trust.verify(ours.der(), &[], Usage::Server, &|_| true, now);
        assert!(as_server.unwrap_err().to_string().contains("digitalSignature"));
    }
}

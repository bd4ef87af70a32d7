//! Verifying a peer's chain.

use std::cell::RefCell;
use std::fmt;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use humantime::format_rfc3339_seconds as date;
use qshield_crypto::Algorithm;
use rustls_pki_types::{CertificateDer, TrustAnchor, UnixTime};
use webpki::{EndEntityCert, KeyUsage, VerifiedPath};
use x509_cert::der::asn1::ObjectIdentifier;
use x509_cert::der::oid::db::rfc5280;

use crate::{Certificate, Error, files};

/// The certificates that are trusted without further proof.
#[derive(Clone, Debug)]
pub struct Trust {
    origin: String,
    anchors: Vec<TrustAnchor<'static>>,
    /// The certificate behind each anchor, which keeps no dates of its own.
    roots: Vec<Certificate>,
}

/// Which end of a connection a certificate stands for.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Usage {
    Server,
    Client,
}

/// Says whether an algorithm may stand anywhere in a chain.
pub type Permitted<'a> = &'a dyn Fn(&Algorithm) -> bool;

/// A chain that led to a trusted root.
#[derive(Debug)]
pub struct Verified {
    pub leaf: Certificate,
    /// What each key on the path is, from the leaf to the root.
    pub algorithms: Vec<&'static Algorithm>,
    /// When the first certificate on the path expires.
    pub not_after: SystemTime,
}

/// Why a chain isn't acceptable.
#[derive(Clone, Debug, thiserror::Error, PartialEq)]
pub enum Rejection {
    #[error("the certificate expired at {}; renew it", date(*.0))]
    Expired(SystemTime),
    #[error("the certificate isn't valid until {}; check the clock", date(*.0))]
    NotYetValid(SystemTime),
    #[error(
        "no trusted CA issued the certificate (its issuer is \"{0}\"); trust that CA, or add the missing intermediate to the chain"
    )]
    UnknownIssuer(String),
    #[error("the chain uses {0}, which the policy forbids")]
    Forbidden(&'static Algorithm),
    #[error("the chain uses an algorithm that qshield doesn't know (OID {0})")]
    UnknownAlgorithm(String),
    #[error(
        "the certificate's extended key usage doesn't include {0} authentication; reissue it with that usage"
    )]
    WrongUsage(Usage),
    #[error("the certificate is invalid: {0}")]
    Invalid(String),
}

impl Trust {
    pub fn load(path: &Path) -> Result<Self, Error> {
        Ok(Self::of(&path.to_string_lossy(), files::read_certificates(path)?))
    }

    pub fn union(parts: Vec<Self>) -> Self {
        let origin = parts.iter().map(Self::origin).collect::<Vec<_>>().join(", ");
        Self::of(&origin, parts.into_iter().flat_map(|part| part.roots))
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

    pub(crate) fn of(origin: &str, roots: impl IntoIterator<Item = Certificate>) -> Self {
        let (anchors, roots) = roots
            .into_iter()
            .filter_map(|root| {
                Some((webpki::anchor_from_trusted_cert(root.der()).ok()?.to_owned(), root))
            })
            .unzip();
        Self { origin: origin.to_owned(), anchors, roots }
    }

    /// Where the roots came from, for messages.
    pub fn origin(&self) -> &str {
        &self.origin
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
    pub fn verify(
        &self,
        leaf_der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        usage: Usage,
        permitted: Permitted<'_>,
        now: SystemTime,
    ) -> Result<Verified, Rejection> {
        let leaf = parse(leaf_der)?;
        // A self-signed certificate that is itself trusted needs no path, even if marked as a CA.
        if leaf.names_issuer(&leaf) && self.roots.iter().any(|root| root.der() == leaf.der()) {
            leaf.check_usage(usage)?;
            leaf.check_dates(now)?;
            return judge(&leaf, [], permitted, now);
        }

        // webpki tries the next path when this refuses one, but keeps none of our reasons.
        let last_verdict = RefCell::new(None);
        let judge_path = |path: &VerifiedPath<'_>| {
            let verdict = self.judge_path(&leaf, path, permitted, now);
            let outcome = verdict.as_ref().map(|_| ()).map_err(|_| webpki::Error::CertDistrusted);
            last_verdict.replace(Some(verdict));
            outcome
        };
        let unix_now =
            UnixTime::since_unix_epoch(now.duration_since(UNIX_EPOCH).unwrap_or_default());
        let built = EndEntityCert::try_from(leaf_der).and_then(|end_entity| {
            let algorithms = webpki::ALL_VERIFICATION_ALGS;
            let usage = usage.key_usage();
            end_entity
                .verify_for_usage(
                    algorithms,
                    &self.anchors,
                    intermediates,
                    unix_now,
                    usage,
                    None,
                    Some(&judge_path),
                )
                .map(|_| ())
        });
        match (built, last_verdict.into_inner()) {
            (Ok(()), Some(Ok(verified))) => Ok(verified),
            (_, Some(Err(rejection))) => Err(rejection),
            (built, _) => Err(explain(built.err(), &leaf, usage)),
        }
    }

    fn judge_path(
        &self,
        leaf: &Certificate,
        path: &VerifiedPath<'_>,
        permitted: Permitted<'_>,
        now: SystemTime,
    ) -> Result<Verified, Rejection> {
        let intermediates = path.intermediate_certificates().map(|one| parse(&one.der()));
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
        judge(leaf, intermediates.iter().chain([root]), permitted, now)
    }
}

fn judge<'a>(
    leaf: &'a Certificate,
    issuers: impl IntoIterator<Item = &'a Certificate>,
    permitted: Permitted<'_>,
    now: SystemTime,
) -> Result<Verified, Rejection> {
    let mut algorithms = Vec::new();
    let mut not_after = leaf.not_after();
    for certificate in [leaf].into_iter().chain(issuers) {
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
    Ok(Verified { leaf: leaf.clone(), algorithms, not_after })
}

fn parse(der: &CertificateDer<'_>) -> Result<Certificate, Rejection> {
    Certificate::from_der(der.clone().into_owned())
        .map_err(|error| Rejection::Invalid(error.to_string()))
}

fn explain(error: Option<webpki::Error>, leaf: &Certificate, usage: Usage) -> Rejection {
    use webpki::Error as E;
    let time = |time: UnixTime| UNIX_EPOCH + Duration::from_secs(time.as_secs());
    let invalid = |why: &str| Rejection::Invalid(why.to_owned());
    match error {
        None | Some(E::UnknownIssuer) => Rejection::UnknownIssuer(leaf.issuer().to_string()),
        Some(E::CertExpired { not_after, .. }) => Rejection::Expired(time(not_after)),
        Some(E::CertNotValidYet { not_before, .. }) => Rejection::NotYetValid(time(not_before)),
        Some(E::RequiredEkuNotFoundContext(_)) => Rejection::WrongUsage(usage),
        Some(E::InvalidSignatureForPublicKey) => invalid("its issuer's key didn't sign it"),
        Some(E::UnsupportedCertVersion) => {
            invalid("it isn't X.509 v3; reissue it with a subjectAltName")
        }
        Some(E::CaUsedAsEndEntity) => invalid("it is marked as a CA; reissue it with CA:FALSE"),
        Some(E::EndEntityUsedAsCa) => invalid("its issuer isn't a CA"),
        Some(
            E::UnsupportedSignatureAlgorithmContext(_)
            | E::UnsupportedSignatureAlgorithmForPublicKeyContext(_),
        ) => invalid("a signature in the chain is of a kind that qshield doesn't verify"),
        Some(other) => Rejection::Invalid(other.to_string()),
    }
}

impl Usage {
    pub(crate) fn oid(self) -> ObjectIdentifier {
        match self {
            Self::Server => rfc5280::ID_KP_SERVER_AUTH,
            Self::Client => rfc5280::ID_KP_CLIENT_AUTH,
        }
    }

    fn key_usage(self) -> KeyUsage {
        match self {
            Self::Server => KeyUsage::server_auth(),
            Self::Client => KeyUsage::client_auth(),
        }
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Server => "server",
            Self::Client => "client",
        })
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
        let trust = Trust::of("test", [root.credential().leaf().clone()]);
        let verify = |issuer: &Authority, hours: u32, usage, permitted: bool, at| {
            let leaf =
                issuer.issue(&["a".parse().unwrap()], Usage::Client, now..now + HOUR * hours);
            let verified = trust.verify(leaf.unwrap().leaf().der(), &[], usage, &|_| permitted, at);
            verified.map(|verified| verified.not_after)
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
            Err(Rejection::Invalid(_))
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
        let trust = Trust::of("test", [bob.credential().leaf().clone()]);
        let refused = trust.verify(forged.leaf().der(), &[], Usage::Client, &|_| true, now);
        assert!(refused.unwrap_err().to_string().contains("not as a CA"));
    }

    #[test]
    fn a_root_vouches_for_a_time_before_its_own_certificate() {
        let now = SystemTime::now();
        let renewed = Authority::root(&ML_DSA_44, "Root", now..now + HOUR).unwrap();
        let leaf =
            renewed.issue(&["a".parse().unwrap()], Usage::Client, now - HOUR * 2..now).unwrap();
        let trust = Trust::of("test", [renewed.credential().leaf().clone()]);
        assert!(trust.verify(leaf.leaf().der(), &[], Usage::Client, &|_| true, now - HOUR).is_ok());
    }

    #[test]
    fn a_self_signed_certificate_passes_only_if_it_is_the_trusted_one() {
        let now = SystemTime::now();
        let [ours, other] = [(); 2].map(|()| {
            let root = Authority::root(&ML_DSA_44, "Self", now - HOUR..now + HOUR).unwrap();
            root.credential().leaf().clone()
        });
        let trust = Trust::of("test", [ours.clone()]);
        assert!(trust.verify(ours.der(), &[], Usage::Server, &|_| true, now).is_ok());
        assert!(trust.verify(ours.der(), &[], Usage::Server, &|_| false, now).is_err());
        assert!(trust.verify(other.der(), &[], Usage::Server, &|_| true, now).is_err());
    }
}

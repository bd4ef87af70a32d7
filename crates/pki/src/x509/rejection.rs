use std::time::{Duration, SystemTime, UNIX_EPOCH};

use humantime::format_rfc3339_seconds as date;
use qshield_crypto::{Algorithm, Half, SignatureError};
use rustls_pki_types::UnixTime;

use super::signed;
use crate::{Certificate, Serial, Usage};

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
    #[error("the chain has over 6 intermediate certificates; reissue it from a CA nearer the root")]
    TooLong,
    #[error("the CA behind the certificate isn't trusted here")]
    Untrusted,
    #[error("the chain uses {0}, which the policy forbids")]
    Forbidden(&'static Algorithm),
    #[error("unsupported algorithm: {0}")]
    Unsupported(String),
    #[error(
        "the certificate's extended key usage doesn't include {0} authentication; reissue it with that usage"
    )]
    WrongUsage(Usage),
    #[error("the signature doesn't verify: it was altered, or another key made it")]
    BadSignature,
    #[error("{}", SignatureError::BadHalf(*.0))]
    BadHalf(Half),
    #[error("the certificate with serial {0} was revoked at {when}", when = date(*.1))]
    Revoked(Serial, SystemTime),
    #[error(
        "there is no CRL from the issuer of the certificate with serial {0}; every CA in the chain needs one"
    )]
    NoCrl(Serial),
    #[error(
        "its issuer's CRLs are partitioned, and none covers the certificate with serial {0}; add the one that its CRL distribution point names, or reissue it with one"
    )]
    NoCrlInScope(Serial),
    #[error(
        "the CRL from \"{0}\" ran out at {when} and its grace is over; publish a new one",
        when = date(*.1)
    )]
    StaleCrl(String, SystemTime),
    #[error("the certificate is invalid: {0}")]
    Invalid(String),
}

impl Rejection {
    pub(crate) fn invalid(why: impl ToString) -> Self {
        Self::Invalid(why.to_string())
    }

    /// Puts webpki's reason for finding no path into words.
    pub(crate) fn explain(
        error: webpki::Error,
        leaf: &Certificate,
        others: &[Certificate],
        usage: Option<Usage>,
    ) -> Self {
        use webpki::Error as E;
        let time = |time: UnixTime| UNIX_EPOCH + Duration::from_secs(time.as_secs());
        let mut sent = [leaf].into_iter().chain(others);
        match (error, usage) {
            (E::UnknownIssuer, _) => Self::UnknownIssuer(leaf.issuer().to_string()),
            (E::MaximumPathDepthExceeded, _) => Self::TooLong,
            (E::CertExpired { not_after, .. }, _) => Self::Expired(time(not_after)),
            (E::CertNotValidYet { not_before, .. }, _) => Self::NotYetValid(time(not_before)),
            (E::RequiredEkuNotFoundContext(_), Some(usage)) => Self::WrongUsage(usage),
            (E::InvalidSignatureForPublicKey, _) => Self::BadSignature,
            (E::UnsupportedCertVersion, _) => {
                Self::invalid("it isn't X.509 v3; reissue it with a subjectAltName")
            }
            (E::CaUsedAsEndEntity, _) => {
                Self::invalid("it is marked as a CA; reissue it with CA:FALSE")
            }
            (E::EndEntityUsedAsCa, _) => Self::invalid("its issuer isn't a CA"),
            (E::UnsupportedCriticalExtension, _)
                if let Some(why) = sent.find_map(|one| one.check_critical_extensions().err()) =>
            {
                why
            }
            (E::PathLenConstraintViolated, _) => Self::invalid(
                "a CA in the chain has more CAs below it than its path length allows; reissue it from a CA nearer the root",
            ),
            (E::UnsupportedSignatureAlgorithmContext(context), _) => {
                let identifier = &context.signature_algorithm_id[..];
                let why = signed::unsupported_signature(identifier);
                match sent.find(|one| signed::identifier(one.der()) == Some(identifier)) {
                    Some(one) => Self::Invalid(format!("\"{}\": {why}", one.subject())),
                    None => why,
                }
            }
            (E::UnsupportedSignatureAlgorithmForPublicKeyContext(_), _) => Self::invalid(
                "a signature in the chain isn't of a kind that its issuer's key makes",
            ),
            (other, _) => Self::invalid(other),
        }
    }
}

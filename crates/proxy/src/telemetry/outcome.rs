//! How a connection or a request ended.

use std::io;

use qshield_base::text::sanitize;
use qshield_tls::Failure;

/// A peer chooses part of a reason, such as the names in its certificate.
const MAX_REASON_CHARS: usize = 1000;

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) enum Outcome {
    Ok,
    ClientAborted,
    UpstreamAborted,
    IdleTimeout,
    WriteTimeout,
    MemoryLimit,
    Drained,
    AcmeChallenge,
    OverLimit,
    Abandoned,
    Malformed,
    HandshakeTimeout,
    NoRoute,
    RefusedPolicy,
    RefusedCertificate,
    RefusedName,
    Revoked,
    CompositeHalf,
    PeerRefused,
    SigningFailed,
    DialFailed,
    DialTimeout,
    LinkLost,
    NoQkdKey,
    WrongQkdKey,
    BadRequest,
    Misdirected,
    Unauthenticated,
    RefusedToken,
    RefusedChallenge,
    Forbidden,
    RateLimited,
    ResponseTimeout,
}

/// An outcome other than [`Outcome::Ok`], explained.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct CloseReason {
    pub(crate) outcome: Outcome,
    pub(crate) reason: String,
}

impl Outcome {
    /// Its name in the access log and the metrics.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::ClientAborted => "client_aborted",
            Self::UpstreamAborted => "upstream_aborted",
            Self::IdleTimeout => "idle_timeout",
            Self::WriteTimeout => "write_timeout",
            Self::MemoryLimit => "memory_limit",
            Self::Drained => "drained",
            Self::AcmeChallenge => "acme_challenge",
            Self::OverLimit => "over_limit",
            Self::Abandoned => "abandoned",
            Self::Malformed => "malformed",
            Self::HandshakeTimeout => "handshake_timeout",
            Self::NoRoute => "no_route",
            Self::RefusedPolicy => "refused_policy",
            Self::RefusedCertificate => "refused_certificate",
            Self::RefusedName => "refused_name",
            Self::Revoked => "revoked",
            Self::CompositeHalf => "composite_half",
            Self::PeerRefused => "peer_refused",
            Self::SigningFailed => "signing_failed",
            Self::DialFailed => "dial_failed",
            Self::DialTimeout => "dial_timeout",
            Self::LinkLost => "link_lost",
            Self::NoQkdKey => "no_qkd_key",
            Self::WrongQkdKey => "wrong_qkd_key",
            Self::BadRequest => "bad_request",
            Self::Misdirected => "misdirected",
            Self::Unauthenticated => "unauthenticated",
            Self::RefusedToken => "refused_token",
            Self::RefusedChallenge => "refused_challenge",
            Self::Forbidden => "forbidden",
            Self::RateLimited => "rate_limited",
            Self::ResponseTimeout => "response_timeout",
        }
    }

    /// Whether time ran out before a connection was set up.
    pub(crate) fn is_timeout(self) -> bool {
        matches!(self, Self::DialTimeout | Self::HandshakeTimeout)
    }

    pub(crate) fn is_about_qkd(self) -> bool {
        matches!(self, Self::NoQkdKey | Self::WrongQkdKey)
    }

    pub(crate) fn because(self, reason: impl ToString) -> CloseReason {
        let reason = sanitize(&reason.to_string(), MAX_REASON_CHARS);
        CloseReason { outcome: self, reason }
    }
}

impl CloseReason {
    /// For a connection that every upstream has failed, with the last one's outcome.
    pub(crate) fn of_failed_dials(failures: &[Self]) -> Self {
        let outcome = match failures.last().map(|last| last.outcome) {
            // An upstream that hangs up has failed; only a client can abandon a connection.
            None | Some(Outcome::Abandoned) => Outcome::DialFailed,
            Some(outcome) => outcome,
        };
        outcome.because(Vec::from_iter(failures.iter().map(|one| one.reason.as_str())).join("; "))
    }
}

impl From<qshield_tls::Error> for CloseReason {
    fn from(error: qshield_tls::Error) -> Self {
        let outcome = match error.failure {
            Failure::Policy => Outcome::RefusedPolicy,
            Failure::Certificate => Outcome::RefusedCertificate,
            Failure::NotAllowed => Outcome::RefusedName,
            Failure::Revoked => Outcome::Revoked,
            Failure::CompositeHalf => Outcome::CompositeHalf,
            Failure::PeerRefused => Outcome::PeerRefused,
            Failure::Malformed => Outcome::Malformed,
            Failure::QkdKey => Outcome::WrongQkdKey,
            Failure::Busy => Outcome::OverLimit,
            Failure::Signing => Outcome::SigningFailed,
            Failure::Closed => Outcome::Abandoned,
        };
        outcome.because(error)
    }
}

/// For failures before any byte is relayed.
impl From<io::Error> for CloseReason {
    fn from(error: io::Error) -> Self {
        Outcome::Abandoned
            .because(format_args!("the connection ended before it was set up: {error}"))
    }
}

/// hyper's own message leaves out its cause.
pub(crate) fn cause(error: &dyn std::error::Error) -> String {
    match error.source() {
        Some(source) => format!("{error}: {}", cause(source)),
        None => error.to_string(),
    }
}

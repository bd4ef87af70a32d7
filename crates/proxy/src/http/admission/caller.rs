//! A client that has proved itself, and whether it may make a request.

use std::sync::Arc;
use std::time::SystemTime;

use hyper::StatusCode;
use hyper::header::{HeaderName, HeaderValue};
use qshield_crypto::Algorithm;
use qshield_tls::{Peer, Server};

use crate::auth::token::{Token, TokenIssuer};
use crate::config::http::rule::Verdict;
use crate::http::headers;
use crate::http::refusal::{Refusal, header_text};
use crate::telemetry::outcome::{CloseReason, Outcome};

pub(crate) struct Caller {
    pub(crate) peer: Peer,
    /// For a token, the key exchange that it was handed out over.
    login_group: Option<&'static Algorithm>,
    /// Whose quota it uses: its tenant's, or else its own.
    pub(crate) account: Arc<str>,
    /// What the backend is told.
    pub(crate) headers: Vec<(&'static HeaderName, HeaderValue)>,
}

impl Caller {
    pub(crate) fn new(peer: Peer, login_group: Option<&'static Algorithm>) -> Arc<Self> {
        let tenant = peer.claims.tenant.as_ref().map(|tenant| tenant.as_str());
        let roles: Vec<&str> = peer.claims.roles.iter().map(|role| role.as_str()).collect();
        let headers = [
            (&headers::IDENTITY, peer.identity.as_str()),
            (&headers::TENANT, tenant.unwrap_or_default()),
            (&headers::ROLES, &roles.join(",")),
        ];
        let headers = headers.iter().filter(|(_, text)| !text.is_empty());
        let headers = headers.map(|(name, text)| (*name, header_text(text))).collect();
        // No tenant's name has a space.
        let account = tenant.map_or_else(|| format!("client {}", peer.identity).into(), Arc::from);
        Arc::new(Self { peer, login_group, account, headers })
    }

    pub(crate) fn from_token(
        header: &HeaderValue,
        token_issuer: Option<&TokenIssuer>,
    ) -> Result<Arc<Self>, Refusal> {
        let text = headers::bearer(header).and_then(|bytes| str::from_utf8(bytes).ok());
        let opened = token_issuer
            .ok_or("this route takes no tokens; use a client certificate")
            .and_then(|token_issuer| token_issuer.open(text.unwrap_or_default()));
        let Token { peer, group } = opened.map_err(refused_token)?;
        Ok(Self::new(peer, Some(group)))
    }

    pub(crate) fn has_token(&self) -> bool {
        self.login_group.is_some()
    }

    pub(crate) fn is_legacy(&self) -> bool {
        !self.peer.chain_summary.is_quantum_safe()
            || self.login_group.is_some_and(|group| !group.is_quantum_safe())
    }

    /// Whether a route takes its proof: in date `at` the request's start, and not revoked `now`.
    pub(crate) fn check(
        &self,
        server: &Server,
        at: SystemTime,
        now: SystemTime,
    ) -> Result<(), Refusal> {
        let verifier =
            server.verifier().ok_or_else(|| refused_token("this route verifies no clients"))?;
        let admitted = verifier.readmit(&self.peer, at, now).map_err(CloseReason::from);
        let Some(group) = self.login_group else {
            return admitted.map_err(|ending| Refusal::new(StatusCode::FORBIDDEN, ending));
        };
        let policy = server.policy();
        if at > self.peer.chain_summary.not_after {
            Err(refused_token("the token has expired; fetch a new one"))
        } else if !policy.key_exchange().contains(&group) {
            Err(refused_token(format_args!(
                "the token was fetched over {group}, which policy {} forbids",
                policy.name()
            )))
        } else {
            admitted.map_err(|ending| match ending.outcome {
                Outcome::Revoked => Refusal::new(StatusCode::UNAUTHORIZED, ending),
                _ => refused_token(ending.reason),
            })
        }
    }
}

/// Says whether the backend may be told who called.
pub(crate) fn authorize(verdict: Verdict, caller: Option<&Caller>) -> Result<bool, Refusal> {
    match verdict {
        Verdict::Identified => Ok(true),
        Verdict::Anonymous => Ok(false),
        Verdict::OnlyQuantumSafe => Err(Refusal::forbidden(
            "this takes a quantum-safe certificate and key exchange, and one of them was classical",
        )),
        Verdict::Denied if caller.is_some() => Err(Refusal::forbidden(
            "no rule allows this method and path for the caller's roles and tenant",
        )),
        Verdict::Denied => Err(Refusal::new(
            StatusCode::UNAUTHORIZED,
            Outcome::Unauthenticated
                .because("no public rule allows this; show a client certificate or a token"),
        )),
    }
}

fn refused_token(reason: impl ToString) -> Refusal {
    Refusal::new(StatusCode::UNAUTHORIZED, Outcome::RefusedToken.because(reason))
}

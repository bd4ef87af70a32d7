//! The gateway's own paths, where a client trades proof of a certificate for a token.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::header::{ALLOW, HeaderValue};
use hyper::{Method, Response, StatusCode};
use qshield_pki::Certificate;
use qshield_tls::{Peer, ServerName};

use super::caller::Caller;
use super::config_snapshot::ResolvedRoute;
use crate::auth::challenge::{self, CHALLENGE_PATH, Challenge, PROOF_PATH, Proof, TOKEN_PATH};
use crate::auth::token::{decode, encode};
use crate::http::exchange::Exchange;
use crate::http::forward::body::ClientBody;
use crate::http::refusal::{Refusal, json};
use crate::telemetry::outcome::Outcome;

const NONCE_LIFETIME: Duration = Duration::from_secs(60);
/// The longest chain that TLS carries and the longest signature, in base64.
const MAX_PROOF_BYTES: usize = 192 << 10;
const MAX_CERTIFICATES: usize = 8;
/// Checking a proof costs about as much as a handshake, and an anonymous client shouldn't get many for one.
const MAX_FAILURES: u8 = 3;

const STALE: &str =
    "the nonce is used, too old, or from another connection; ask for a new challenge";

/// A nonce lives on the connection that asked for it, so there is no table of them to fill.
pub(crate) struct LoginState {
    exporter: Option<[u8; 32]>,
    nonce: Option<([u8; 32], Instant)>,
    /// Nonces handed out since the last proof that was good.
    attempts: u8,
}

pub(crate) async fn answer(
    exchange: &Exchange,
    resolved: ResolvedRoute<'_>,
    host: &str,
    body: ClientBody,
) -> Result<Response<Bytes>, Refusal> {
    let (path, connection) = (exchange.head.uri.path(), &exchange.connection);
    let token_issuer = resolved
        .http
        .token_issuer
        .as_ref()
        .filter(|_| [TOKEN_PATH, CHALLENGE_PATH, PROOF_PATH].contains(&path));
    let token_issuer = token_issuer.ok_or_else(|| {
        let reason = "this path is the gateway's, and hands out no tokens on this route";
        Refusal::new(StatusCode::NOT_FOUND, Outcome::BadRequest.because(reason))
    })?;
    if exchange.head.method != Method::POST {
        let refusal =
            Refusal::new(StatusCode::METHOD_NOT_ALLOWED, Outcome::BadRequest.because("use POST"));
        return Err(refusal.with(ALLOW, HeaderValue::from_static("POST")));
    }

    let caller: Arc<Caller> = match path {
        CHALLENGE_PATH => {
            let nonce = connection.login.lock().challenge(exchange.started);
            connection.should_close.fetch_or(nonce.is_err(), Ordering::Relaxed);
            return Ok(json(&Challenge { nonce: encode(&nonce?) }));
        }
        PROOF_PATH => Caller::new(prove(exchange, resolved, host, body).await?, None),
        // A token never buys another, or it would never end.
        _ => resolved.certified.cloned().ok_or_else(|| {
            let reason = format!("show a client certificate, or start at {CHALLENGE_PATH}");
            Refusal::new(StatusCode::UNAUTHORIZED, Outcome::Unauthenticated.because(reason))
        })?,
    };
    let now = SystemTime::now();
    exchange.identify(Some(caller.clone()));
    connection.check(&caller, resolved, now, now)?;
    exchange.admit(resolved.take_quota(Some(&caller), None, Instant::now())?, true);
    connection.login.lock().attempts = 0;
    Ok(json(&token_issuer.seal(&caller.peer, connection.session().group, now)))
}

async fn prove(
    exchange: &Exchange,
    resolved: ResolvedRoute<'_>,
    host: &str,
    body: ClientBody,
) -> Result<Peer, Refusal> {
    // Taken first, so that a connection can have only one proof on its way in.
    let (nonce, exporter) = exchange.connection.login.lock().redeem(exchange.started)?;
    exchange.ask_for_body();
    let read =
        tokio::time::timeout(resolved.service.limits.handshake_timeout(), read_proof(body)).await;
    let bytes = read.ok().flatten().ok_or_else(|| {
        Refusal::bad_request(format_args!(
            "the proof came too slowly, or is over {} KiB",
            MAX_PROOF_BYTES >> 10
        ))
    })?;
    exchange.count_in(bytes.len() as u64);
    let proof: Proof = serde_json::from_slice(&bytes).map_err(|_| {
        Refusal::bad_request("send JSON with the strings `chain`, `nonce` and `signature`")
    })?;

    if proof.nonce != encode(&nonce) {
        return Err(refused(STALE));
    }
    exchange.connection.shared.handshakes.wait_for_turn(exchange.connection.peer).await;
    let is_ours = |name: ServerName<'_>| {
        resolved.server.credentials().any(|own| own.leaf().is_valid_for(&name))
    };
    if !ServerName::try_from(host).is_ok_and(is_ours) {
        return Err(refused(format_args!("{host} isn't a name in this gateway's certificate")));
    }
    let chain = Certificate::parse_all(proof.chain.as_bytes())
        .map_err(|why| Refusal::bad_request(format_args!("`chain`: {why}")))?;
    let signature = decode(&proof.signature)
        .ok_or_else(|| Refusal::bad_request("`signature` isn't unpadded base64url"))?;
    let verifier = resolved.server.verifier().filter(|_| chain.len() <= MAX_CERTIFICATES);
    let verifier = verifier.ok_or_else(|| {
        refused(format_args!("a chain has at most {MAX_CERTIFICATES} certificates"))
    })?;
    verifier
        .verify_proof(
            &chain,
            &challenge::message(host, &nonce, &exporter),
            &signature,
            SystemTime::now(),
        )
        .map_err(|error| Refusal::new(StatusCode::FORBIDDEN, error.into()))
}

/// Copies each frame, since even a tiny one pins the whole buffer that it was read into.
async fn read_proof(mut body: ClientBody) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    while let Some(frame) = body.frame().await {
        let data = frame.ok()?.into_data().unwrap_or_default();
        if bytes.len() + data.len() > MAX_PROOF_BYTES {
            return None;
        }
        bytes.extend_from_slice(&data);
    }
    Some(bytes)
}

impl LoginState {
    pub(crate) fn new(exporter: Option<[u8; 32]>) -> Self {
        Self { exporter, nonce: None, attempts: 0 }
    }

    /// Replaces any earlier nonce.
    fn challenge(&mut self, now: Instant) -> Result<[u8; 32], Refusal> {
        if self.exporter.is_none() {
            return Err(refused("a challenge needs TLS 1.3; use a client certificate"));
        } else if self.attempts >= MAX_FAILURES {
            return Err(refused("too many challenges went unmet; open a new connection"));
        }
        let mut nonce = [0; 32];
        aws_lc_rs::rand::fill(&mut nonce).map_err(|_| refused("the random generator failed"))?;
        self.attempts += 1;
        Ok(self.nonce.insert((nonce, now + NONCE_LIFETIME)).0)
    }

    /// Uses the nonce up, whatever comes of it. Gives it with the exporter.
    fn redeem(&mut self, now: Instant) -> Result<([u8; 32], [u8; 32]), Refusal> {
        let nonce = self.nonce.take().filter(|(_, end)| now <= *end);
        nonce.map(|(nonce, _)| nonce).zip(self.exporter).ok_or_else(|| refused(STALE))
    }
}

fn refused(reason: impl ToString) -> Refusal {
    Refusal::new(StatusCode::FORBIDDEN, Outcome::RefusedChallenge.because(reason))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nonce_is_good_once_and_for_a_minute() {
        let (mut login, now) = (LoginState::new(Some([1; 32])), Instant::now());
        login.challenge(now).unwrap();
        assert!(login.redeem(now + Duration::from_secs(60)).is_ok() && login.redeem(now).is_err());
        login.challenge(now).unwrap();
        assert!(login.redeem(now + Duration::from_secs(61)).is_err());
        assert!(login.challenge(now).is_ok() && login.challenge(now).is_err());
        assert!(LoginState::new(None).challenge(now).is_err());
    }
}

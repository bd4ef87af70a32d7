//! Bearer tokens, which stand for a certificate that was proved a short while ago.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64ct::{Base64UrlUnpadded, Encoding};
use qshield_crypto::algorithm::{self, Algorithm};
use qshield_pki::{BACKDATE, ChainEntry, ChainSummary, Claims, DistributionPoint, IssuerId};
use qshield_tls::Peer;
use serde::{Deserialize, Serialize};

use super::token_keys::Keys;
use crate::telemetry::access_line::verdict;

/// Names the format, and tells our tokens from those that are meant for the backend.
pub(crate) const PREFIX: &str = "qs1.";

/// A route's settings for tokens.
pub(crate) struct TokenIssuer {
    pub(crate) keys: std::sync::Arc<Keys>,
    pub(crate) audience: String,
    pub(crate) lifetime: Duration,
}

pub(crate) struct Token {
    /// Its chain summary expires when the token does.
    pub(crate) peer: Peer,
    /// The key exchange of the connection that it was handed out on.
    pub(crate) group: &'static Algorithm,
}

/// What a client gets for logging in, in the words of RFC 6749.
#[derive(Deserialize, Serialize)]
pub struct Granted {
    pub access_token: String,
    pub token_type: String,
    pub expires_in: u64,
    pub identity: String,
    pub tenant: Option<String>,
    pub roles: Vec<String>,
    pub audience: String,
    pub authentication: String,
}

#[derive(Deserialize, Serialize)]
struct Payload {
    audience: String,
    #[serde(default)]
    issued: u64,
    expires: u64,
    identity: String,
    tenant: Option<String>,
    roles: Vec<String>,
    group: String,
    algorithms: Vec<String>,
    /// Each certificate's issuer and serial.
    links: Vec<(String, Option<String>)>,
    /// Each one's CRL distribution points, if any has one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    distribution_points: Vec<Vec<String>>,
}

impl TokenIssuer {
    pub(crate) fn seal(&self, peer: &Peer, group: &'static Algorithm, now: SystemTime) -> Granted {
        let Peer { identity, claims, chain_summary, .. } = peer;
        let seconds =
            |time: SystemTime| time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let link = |link: &ChainEntry| {
            (encode(&link.issuer.0), link.serial.as_ref().map(ToString::to_string))
        };
        let points = |link: &ChainEntry| {
            link.distribution_points.iter().map(|point| encode(&point.0)).collect()
        };
        let has_points =
            chain_summary.links.iter().any(|link| !link.distribution_points.is_empty());
        let payload = Payload {
            audience: self.audience.clone(),
            issued: seconds(now),
            expires: seconds(chain_summary.not_after).min(seconds(now) + self.lifetime.as_secs()),
            identity: identity.clone(),
            tenant: claims.tenant.as_ref().map(ToString::to_string),
            roles: claims.roles.iter().map(ToString::to_string).collect(),
            group: group.name().to_owned(),
            algorithms: chain_summary.algorithms.iter().map(ToString::to_string).collect(),
            links: chain_summary.links.iter().map(link).collect(),
            distribution_points: chain_summary
                .links
                .iter()
                .filter(|_| has_points)
                .map(points)
                .collect(),
        };
        let signed =
            format!("{PREFIX}{}", encode(&serde_json::to_vec(&payload).unwrap_or_default()));
        Granted {
            access_token: format!(
                "{signed}.{}",
                encode(self.keys.sign(signed.as_bytes()).as_ref())
            ),
            token_type: "Bearer".to_owned(),
            expires_in: payload.expires.saturating_sub(seconds(now)),
            identity: payload.identity,
            tenant: payload.tenant,
            roles: payload.roles,
            audience: payload.audience,
            authentication: verdict(chain_summary.is_quantum_safe() && group.is_quantum_safe())
                .to_owned(),
        }
    }

    /// Checks what can't change while these settings last. Time and revocation are for each use.
    pub(crate) fn open(&self, token: &str) -> Result<Token, &'static str> {
        let authentic = |(signed, tag): &(&str, &str)| {
            decode(tag).is_some_and(|tag| self.keys.verify(signed.as_bytes(), &tag))
        };
        let (signed, _) = token.rsplit_once('.').filter(authentic).ok_or(
            "the token was altered, or this gateway doesn't hold its key; fetch a new one",
        )?;
        let unreadable = "the token is from a newer qshield; upgrade this gateway";
        let bytes = signed.strip_prefix(PREFIX).and_then(decode).ok_or(unreadable)?;
        let payload: Payload = serde_json::from_slice(&bytes).map_err(|_| unreadable)?;
        if payload.audience != self.audience {
            return Err("the token is for another audience; fetch one from this service");
        }
        // A token from a fast clock would outlive its lifetime.
        let latest = (SystemTime::now() + BACKDATE).duration_since(UNIX_EPOCH).unwrap_or_default();
        if payload.issued > latest.as_secs() {
            return Err(
                "the token is dated in the future; check the gateways' clocks, and fetch a new one",
            );
        }
        payload.into_token().ok_or(unreadable)
    }
}

impl Payload {
    fn into_token(self) -> Option<Token> {
        let digest = |text: &String| decode(text)?.try_into().ok();
        let link = |(index, (issuer, serial)): (usize, &(String, Option<String>))| {
            let points = self.distribution_points.get(index).into_iter().flatten();
            Some(ChainEntry {
                issuer: IssuerId(digest(issuer)?),
                serial: serial.as_deref().map(str::parse).transpose().ok()?,
                is_ca: index > 0,
                distribution_points: points
                    .map(|point| digest(point).map(DistributionPoint))
                    .collect::<Option<_>>()?,
            })
        };
        let named = |name: &String| algorithm::all().find(|one| one.name() == name);
        let claims = Claims {
            tenant: self.tenant.as_deref().map(str::parse).transpose().ok()?,
            roles: self.roles.iter().map(|role| role.parse().ok()).collect::<Option<_>>()?,
        };
        let chain_summary = ChainSummary {
            algorithms: self.algorithms.iter().map(named).collect::<Option<_>>()?,
            links: self.links.iter().enumerate().map(link).collect::<Option<_>>()?,
            not_after: UNIX_EPOCH.checked_add(Duration::from_secs(self.expires))?,
        };
        let peer = Peer { identity: self.identity, common_name: None, claims, chain_summary };
        Some(Token { peer, group: named(&self.group)? })
    }
}

pub(crate) fn encode(bytes: &[u8]) -> String {
    Base64UrlUnpadded::encode_string(bytes)
}

pub(crate) fn decode(text: &str) -> Option<Vec<u8>> {
    Base64UrlUnpadded::decode_vec(text).ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use qshield_crypto::algorithm::{ML_DSA_65, X25519};
    use qshield_pki::Serial;

    use super::*;

    fn issuer_and_peer(now: SystemTime) -> (TokenIssuer, Peer) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("keys");
        Keys::rotate(&path, false).unwrap();
        let keys = Keys::load(&path).unwrap().into();
        let peer = Peer {
            identity: "a.test".to_owned(),
            common_name: None,
            claims: Claims { tenant: "acme".parse().ok(), roles: vec!["admin".parse().unwrap()] },
            chain_summary: ChainSummary {
                algorithms: vec![&ML_DSA_65; 2],
                links: vec![ChainEntry {
                    issuer: IssuerId([7; 32]),
                    serial: Some(Serial::new(&[1, 2])),
                    is_ca: false,
                    distribution_points: vec![DistributionPoint([9; 32])],
                }],
                not_after: now + Duration::from_secs(60),
            },
        };
        (TokenIssuer { keys, audience: "api".to_owned(), lifetime: Duration::from_secs(600) }, peer)
    }

    #[test]
    fn a_token_carries_its_peer_and_ends_with_the_certificate() {
        let now = UNIX_EPOCH + Duration::from_hours(400_000);
        let (token_issuer, peer) = issuer_and_peer(now);
        let granted = token_issuer.seal(&peer, &X25519, now);
        assert_eq!((granted.expires_in, granted.authentication.as_str()), (60, "classical"));
        let opened = token_issuer.open(&granted.access_token).unwrap();
        assert_eq!(
            (opened.peer.claims, opened.peer.chain_summary, opened.group),
            (peer.claims, peer.chain_summary, &X25519)
        );
    }

    #[test]
    fn a_token_from_a_fast_clock_is_refused() {
        for (minutes_ahead, opens) in [(59, true), (62, false)] {
            let then = SystemTime::now() + Duration::from_mins(minutes_ahead);
            let (token_issuer, peer) = issuer_and_peer(then);
            let token = token_issuer.seal(&peer, &X25519, then).access_token;
            assert_eq!(token_issuer.open(&token).is_ok(), opens);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 32, ..Default::default() })]

        #[test]
        fn no_change_to_a_token_opens(letter in "[A-Za-z0-9._=-]{0,2}") {
            let (token_issuer, peer) = issuer_and_peer(SystemTime::now());
            let token = token_issuer.seal(&peer, &X25519, SystemTime::now()).access_token;
            for at in 0..token.len() {
                let changed = [&token[..at], &letter, &token[at + 1..]].concat();
                prop_assert_eq!(token_issuer.open(&changed).is_ok(), changed == token);
            }
        }
    }
}

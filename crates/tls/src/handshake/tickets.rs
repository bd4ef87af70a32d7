//! A server's session tickets.
//!
//! rustls puts the client's whole chain in a ticket. Here a reference takes its place, and the chain
//! stays in the cache. A ticket whose chain has left the cache, or would now be refused, leads to a
//! full handshake.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;
use qshield_crypto::Algorithm;
use qshield_pki::{CertifiedKey, Fingerprint};
use rustls::server::ProducesTickets;
use zeroize::Zeroizing;

use super::verifier::Verifier;
use crate::context::HandshakeContext;
use crate::references::{encode_chain, reference_to, referred_to};

/// A clock that is set back by less than this spoils no ticket.
const MAX_CLOCK_STEP: Duration = Duration::from_mins(1);

/// A hello has room for hundreds, and one whose chain is now refused costs a signature check.
const MAX_TICKETS_TRIED: usize = 4;

/// The keys of each chain that is being served. So they outlast a reload that keeps the chain, and a
/// resumed session is known to stem from it.
static KEYS: LazyLock<Mutex<HashMap<Fingerprint, Weak<dyn ProducesTickets>>>> =
    LazyLock::new(Mutex::default);

/// The tickets of one chain, group and set of client CAs.
#[derive(Debug)]
pub(crate) struct Tickets {
    keys: Arc<dyn ProducesTickets>,
    /// Stands for the group and the CAs. Without the group, a session that began with a classical
    /// key exchange could pass for a post-quantum one.
    binding: Fingerprint,
    verifier: Option<Arc<Verifier>>,
}

impl Tickets {
    pub(crate) fn new(
        credential: &CertifiedKey,
        group: &Algorithm,
        verifier: Option<Arc<Verifier>>,
    ) -> Result<Self, rustls::Error> {
        let roots = verifier.as_ref().map(|verifier| verifier.roots());
        let parts = [Fingerprint::of(group.name().as_bytes())].into_iter().chain(roots);
        Ok(Self { keys: keys_for(credential)?, binding: Fingerprint::of_list(parts), verifier })
    }

    /// It adds an expiry, since rustls rotates its keys only when they are used. On a quiet listener
    /// its tickets would never age.
    fn seal(&self, session: &[u8], now: SystemTime) -> Option<Vec<u8>> {
        let end = now.duration_since(UNIX_EPOCH).ok()?.as_secs() + u64::from(self.lifetime());
        let shortened = HandshakeContext::with(|context| match &context.verdict {
            Some(verdict) => {
                let at = position_in(session, &context.shown_chain)?;
                let reference = reference_to(verdict.as_ref().ok()?.chain.fingerprint());
                let after = &session[at + context.shown_chain.len()..];
                Some([&session[..at], &encode_chain([&reference]), after].concat())
            }
            // It has no chain, or was resumed and so has the reference.
            None => Some(session.to_vec()),
        });
        let shortened = Zeroizing::new(shortened??);
        let whole = [&shortened[..], &self.binding.0, &end.to_be_bytes()].concat();
        self.keys.encrypt(&Zeroizing::new(whole))
    }

    fn open(&self, ticket: &[u8], now: SystemTime) -> Option<Vec<u8>> {
        let opened = Zeroizing::new(self.keys.decrypt(ticket)?);
        let (rest, end) = opened.split_last_chunk()?;
        let session = rest.strip_suffix(&self.binding.0)?;
        let end = UNIX_EPOCH + Duration::from_secs(u64::from_be_bytes(*end));
        // One that was sealed by a fast clock would outlive its lifetime.
        let latest_end = now + Duration::from_secs(self.lifetime().into()) + MAX_CLOCK_STEP;
        if !(now..=latest_end).contains(&end) {
            return None;
        }
        if let Some(verifier) = &self.verifier {
            let chain = match reference_in(session) {
                Some(fingerprint) => Some(verifier.cached_client(fingerprint)?),
                None => None,
            };
            verifier.verify_client(chain.as_deref(), now).ok()?;
            HandshakeContext::with(|context| context.ticket_chain = chain)?;
        }
        Some(session.to_vec())
    }
}

impl ProducesTickets for Tickets {
    fn enabled(&self) -> bool {
        true
    }

    fn lifetime(&self) -> u32 {
        self.keys.lifetime()
    }

    fn encrypt(&self, session: &[u8]) -> Option<Vec<u8>> {
        self.seal(session, SystemTime::now())
    }

    fn decrypt(&self, ticket: &[u8]) -> Option<Vec<u8>> {
        let tried = HandshakeContext::with(|context| {
            context.tickets_tried += 1;
            context.tickets_tried
        })?;
        (tried <= MAX_TICKETS_TRIED).then(|| self.open(ticket, SystemTime::now()))?
    }
}

/// The server confirms after the handshake that rustls read the same one.
fn reference_in(session: &[u8]) -> Option<Fingerprint> {
    let any = reference_to(Fingerprint([0; 32]));
    let encoded = encode_chain([&any]);
    let lengths = &encoded[..encoded.len() - any.len()];
    session.windows(encoded.len()).find_map(|part| referred_to(part.strip_prefix(lengths)?))
}

fn position_in(session: &[u8], part: &[u8]) -> Option<usize> {
    (0..session.len()).find(|at| !part.is_empty() && session[*at..].starts_with(part))
}

fn keys_for(credential: &CertifiedKey) -> Result<Arc<dyn ProducesTickets>, rustls::Error> {
    let chain = Fingerprint::of_list(credential.fingerprints().iter().copied());
    let mut all = KEYS.lock();
    if let Some(keys) = all.get(&chain).and_then(Weak::upgrade) {
        return Ok(keys);
    }
    // Only when it would grow, or loading many chains would take quadratic time.
    if all.len() == all.capacity() {
        all.retain(|_, keys| keys.strong_count() > 0);
    }
    let keys = rustls::crypto::aws_lc_rs::Ticketer::new()?;
    all.insert(chain, Arc::downgrade(&keys));
    Ok(keys)
}

#[cfg(test)]
mod tests {
    use qshield_crypto::algorithm::{ED25519, X25519};
    use qshield_pki::{Authority, Usage};

    use super::*;

    #[tokio::test]
    async fn a_ticket_ages_even_if_no_other_is_used_and_a_handshake_tries_only_a_few() {
        let now = SystemTime::now();
        let validity = now..now + Duration::from_hours(1);
        let root = Authority::root(&ED25519, "Root", validity.clone()).unwrap();
        let leaf = root.issue(&["a".parse().unwrap()], Usage::Server, validity).unwrap();
        let tickets = Tickets::new(&leaf, &X25519, None).unwrap();
        HandshakeContext::default()
            .during(async {
                let ticket = tickets.seal(b"session", now).unwrap();
                assert!(tickets.open(&ticket, now + Duration::from_hours(11)).is_some());
                assert!(tickets.open(&ticket, now + Duration::from_hours(13)).is_none());
                assert!(tickets.open(&ticket, now - Duration::from_hours(1)).is_none());
                assert_eq!(
                    (0..9).filter_map(|_| tickets.decrypt(&ticket)).count(),
                    MAX_TICKETS_TRIED
                );
            })
            .await;
    }
}

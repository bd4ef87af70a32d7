//! What a client remembers of one server: its group, its certificates, and its tickets.
//!
//! rustls resumes a session only with the very verifier and certificate resolver that began it. So
//! this is both, and outlasts a reload. Each handshake brings the verifier of its own settings.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use qshield_crypto::Algorithm;
use qshield_pki::{SharedCertificate, VerifiedChain};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{
    ClientSessionStore, ResolvesClientCert, Tls12ClientSessionValue, Tls13ClientSessionValue,
};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{DigitallySignedStruct, DistinguishedName, NamedGroup, SignatureScheme};

use super::ca_names;
use super::credentials::Presentable;
use crate::context::HandshakeContext;
use crate::references::{KnownCertificates, SENDS_REFERENCES, referred_to};

const MAX_STORED_TICKETS: usize = 32;
/// Each adds about 100 bytes to the hello.
const MAX_KNOWN_CERTIFICATES: usize = 4;
/// rustls copies the chain, as it first came, into every connection that resumes the session. After
/// this many, a full handshake that gets only references is worth the memory that it saves.
const MAX_CHAIN_COPIES: usize = 16;

/// The address may have passed to another program, which objects to the names in the hello. So after
/// one alert, or this many failures in a row, none is listed for a while.
const MAX_FAILURES: usize = 3;
const PAUSE_AFTER_FAILURES: Duration = Duration::from_mins(10);

#[derive(Debug)]
pub(crate) struct ServerMemory {
    keeps_tickets: bool,
    credentials: Arc<[Presentable]>,
    pub(crate) known: Arc<KnownCertificates>,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    group: Option<NamedGroup>,
    tickets: Vec<Tls13ClientSessionValue>,
    /// The first expiry among the certificates that the tickets may stand for.
    not_after: Option<SystemTime>,
    last_full: Option<FullHandshake>,
    chain_copies: usize,
    failures: usize,
    learns_from: Option<Instant>,
}

/// What a resumed handshake doesn't show.
#[derive(Clone, Debug)]
pub(crate) struct FullHandshake {
    pub(crate) server_chain: Arc<VerifiedChain>,
    pub(crate) our_chain: Option<Arc<[&'static Algorithm]>>,
    pub(crate) sends_references: bool,
}

impl ServerMemory {
    /// Each hello lists `ca_names`.
    pub(crate) fn new(
        keeps_tickets: bool,
        credentials: Arc<[Presentable]>,
        ca_names: Vec<DistinguishedName>,
    ) -> Self {
        let known = KnownCertificates::after(ca_names).into();
        Self { keeps_tickets, credentials, known, state: Mutex::default() }
    }

    /// One with the same settings, for another server.
    pub(crate) fn emptied(&self) -> Self {
        Self::new(self.keeps_tickets, self.credentials.clone(), self.known.ca_names().to_vec())
    }

    /// Starts again with no tickets, knowing these certificates and the server's group.
    pub(crate) fn restarted(&self, certificates: &[SharedCertificate]) -> Self {
        let held = certificates.iter().take(MAX_KNOWN_CERTIFICATES);
        let first = KnownCertificates::after(self.known.ca_names().to_vec());
        Self {
            known: held.fold(first, KnownCertificates::with).into(),
            state: Mutex::new(State { group: self.state.lock().group, ..State::default() }),
            ..self.emptied()
        }
    }

    /// Counts a handshake that failed or was given up. Gives what to go on with, if not with this.
    pub(crate) fn after_failure(&self, is_alert: bool) -> Option<Self> {
        let mut state = self.state.lock();
        state.failures = state.failures.saturating_add(1);
        if !self.known.has_certificates() || !(is_alert || state.failures >= MAX_FAILURES) {
            return None;
        }
        drop(state);
        let mut restarted = self.restarted(&[]);
        restarted.state.get_mut().learns_from = Some(Instant::now() + PAUSE_AFTER_FAILURES);
        Some(restarted)
    }

    pub(crate) fn last_full(&self) -> Option<FullHandshake> {
        self.state.lock().last_full.clone()
    }

    pub(crate) fn set_last_full(&self, handshake: FullHandshake) {
        self.state.lock().last_full = Some(handshake);
    }

    /// The chain that rustls has for a connection, with its references resolved.
    pub(crate) fn chain_of(&self, shown: &[CertificateDer<'_>]) -> Vec<SharedCertificate> {
        let last = self.last_full().map(|last| last.server_chain);
        // Comparing is much faster than hashing.
        let is_same = |last: &Arc<VerifiedChain>| {
            last.certificates()
                .iter()
                .map(|one| &one.der()[..])
                .eq(shown.iter().map(|one| &one[..]))
        };
        match last.filter(is_same) {
            Some(last) => last.certificates().to_vec(),
            None => self.known.resolve(shown),
        }
    }

    /// Counts a finished handshake for which rustls has this chain. Says whether to restart, knowing it.
    pub(crate) fn should_learn(&self, shown: &[CertificateDer<'_>]) -> bool {
        let mut state = self.state.lock();
        state.failures = 0;
        if shown.iter().take(MAX_KNOWN_CERTIFICATES).all(|one| referred_to(one).is_some()) {
            return false;
        }
        state.chain_copies = state.chain_copies.saturating_add(1);
        state.last_full.as_ref().is_some_and(|last| last.sends_references)
            && state.learns_from.is_none_or(|time| time <= Instant::now())
            && (!self.keeps_tickets || state.chain_copies > MAX_CHAIN_COPIES)
    }

    pub(crate) fn expire_tickets_by(&self, time: SystemTime) {
        let mut state = self.state.lock();
        state.not_after = Some(state.not_after.map_or(time, |known| known.min(time)));
    }
}

/// The verifier of the handshake that is running.
fn verifier() -> Result<Arc<dyn ServerCertVerifier>, rustls::Error> {
    let verifier = HandshakeContext::with(|context| context.server_verifier.clone());
    verifier.flatten().ok_or(rustls::Error::HandshakeNotComplete)
}

impl ServerCertVerifier for ServerMemory {
    fn root_hint_subjects(&self) -> Option<&[DistinguishedName]> {
        Some(self.known.names()).filter(|names| !names.is_empty())
    }

    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        server_name: &ServerName<'_>,
        ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        verifier()?.verify_server_cert(leaf, intermediates, server_name, ocsp_response, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verifier()?.verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verifier()?.verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        verifier().map(|verifier| verifier.supported_verify_schemes()).unwrap_or_default()
    }
}

impl ResolvesClientCert for ServerMemory {
    fn resolve(
        &self,
        names: &[&[u8]],
        schemes: &[SignatureScheme],
    ) -> Option<Arc<rustls::sign::CertifiedKey>> {
        let sends_references = schemes.contains(&SENDS_REFERENCES.into());
        let mut usable = self.credentials.iter().filter(|one| one.can_sign(schemes));
        let is_named = |one: &&Presentable| {
            ca_names::include_issuer_of(names.iter().copied(), &one.credential)
        };
        let chosen = usable.clone().find(is_named).or_else(|| usable.next());
        HandshakeContext::with(|context| {
            context.sends_references = sends_references;
            context.presented = chosen.map(|one| one.credential.algorithms().clone());
        });
        self.expire_tickets_by(chosen?.credential.not_after());
        Some(chosen?.for_peer_that_lists(names.iter().copied()))
    }

    fn has_certs(&self) -> bool {
        !self.credentials.is_empty()
    }
}

impl ClientSessionStore for ServerMemory {
    fn set_kx_hint(&self, _server: ServerName<'static>, group: NamedGroup) {
        self.state.lock().group = Some(group);
    }

    fn kx_hint(&self, _server: &ServerName<'_>) -> Option<NamedGroup> {
        self.state.lock().group
    }

    fn insert_tls13_ticket(&self, _server: ServerName<'static>, ticket: Tls13ClientSessionValue) {
        let mut state = self.state.lock();
        if state.tickets.len() == MAX_STORED_TICKETS {
            state.tickets.remove(0);
        }
        if self.keeps_tickets {
            state.tickets.push(ticket);
        }
    }

    /// Each new ticket carries the first handshake's chains forward, so rustls alone would resume
    /// for ever.
    fn take_tls13_ticket(&self, _server: &ServerName<'static>) -> Option<Tls13ClientSessionValue> {
        let mut state = self.state.lock();
        if state.not_after.take_if(|not_after| *not_after < SystemTime::now()).is_some() {
            state.tickets.clear();
        }
        state.tickets.pop()
    }

    // Resuming TLS 1.2 skips the key exchange, so it is never done.
    fn set_tls12_session(&self, _server: ServerName<'static>, _session: Tls12ClientSessionValue) {}

    fn tls12_session(&self, _server: &ServerName<'_>) -> Option<Tls12ClientSessionValue> {
        None
    }

    fn remove_tls12_session(&self, _server: &ServerName<'static>) {}
}

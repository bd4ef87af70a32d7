//! Resumption that ends when a certificate behind it does.
//!
//! Each new ticket carries the first handshake's chain forward, so rustls alone would let a peer
//! resume for ever. Both stores here belong to one set of settings and die with it.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use parking_lot::{Mutex, MutexGuard};
use qshield_crypto::Algorithm;
use rustls::NamedGroup;
use rustls::client::{ClientSessionStore, Tls12ClientSessionValue, Tls13ClientSessionValue};
use rustls::pki_types::ServerName;
use rustls::server::ProducesTickets;
use zeroize::Zeroizing;

use crate::context::HandshakeContext;

/// A ticket holds the client's chain, and must fit in a hello with room to spare.
const MAX_TICKET_BYTES: usize = 32 << 10;
const MAX_STORED_TICKETS: usize = 32;
/// A clock that is set back by less than this spoils no ticket.
const MAX_CLOCK_STEP: Duration = Duration::from_mins(1);

/// A server's tickets, each sealed with its own expiry and that of the client's chain. rustls
/// rotates its keys only when they are used, so on a quiet listener its tickets would never age.
#[derive(Debug)]
pub(crate) struct Tickets(Arc<dyn ProducesTickets>);

impl Tickets {
    pub(crate) fn new() -> Result<Arc<Self>, rustls::Error> {
        Ok(Arc::new(Self(rustls::crypto::aws_lc_rs::Ticketer::new()?)))
    }

    fn seal(&self, session: &[u8], now: SystemTime) -> Option<Vec<u8>> {
        if session.len() > MAX_TICKET_BYTES {
            return None;
        }
        let seconds = |time: SystemTime| Some(time.duration_since(UNIX_EPOCH).ok()?.as_secs());
        let ticket_end = seconds(now)? + u64::from(self.lifetime());
        let chain_end =
            HandshakeContext::with(|context| context.peer_not_after)?.map_or(Some(0), seconds)?;
        self.0.encrypt(&Zeroizing::new(
            [session, &ticket_end.to_be_bytes(), &chain_end.to_be_bytes()].concat(),
        ))
    }

    fn open(&self, ticket: &[u8], now: SystemTime) -> Option<Vec<u8>> {
        let time = |bytes: &[u8; 8]| UNIX_EPOCH + Duration::from_secs(u64::from_be_bytes(*bytes));
        let opened = Zeroizing::new(self.0.decrypt(ticket)?);
        let (rest, chain_end) = opened.split_last_chunk()?;
        let (session, ticket_end) = rest.split_last_chunk()?;
        let chain_end = Some(time(chain_end)).filter(|end| *end != UNIX_EPOCH);
        // One that was sealed by a fast clock would outlive its lifetime.
        let latest_end = now + Duration::from_secs(self.lifetime().into()) + MAX_CLOCK_STEP;
        if !(now..=latest_end).contains(&time(ticket_end)) || chain_end.is_some_and(|end| end < now)
        {
            return None;
        }
        HandshakeContext::with(|context| context.peer_not_after = chain_end)?;
        Some(session.to_vec())
    }
}

impl ProducesTickets for Tickets {
    fn enabled(&self) -> bool {
        true
    }

    fn lifetime(&self) -> u32 {
        self.0.lifetime()
    }

    fn encrypt(&self, session: &[u8]) -> Option<Vec<u8>> {
        self.seal(session, SystemTime::now())
    }

    fn decrypt(&self, ticket: &[u8]) -> Option<Vec<u8>> {
        self.open(ticket, SystemTime::now())
    }
}

/// What a client remembers of one server: its group, and its tickets if resumption is on.
#[derive(Debug)]
pub(crate) struct Memory {
    keeps_tickets: bool,
    state: Mutex<Remembered>,
}

#[derive(Debug, Default)]
struct Remembered {
    group: Option<NamedGroup>,
    tickets: Vec<Tls13ClientSessionValue>,
    /// The first expiry among the certificates that the tickets may stand for.
    not_after: Option<SystemTime>,
    presented: Option<Arc<[&'static Algorithm]>>,
}

impl Memory {
    pub(crate) fn new(keeps_tickets: bool) -> Arc<Self> {
        Arc::new(Self { keeps_tickets, state: Mutex::default() })
    }

    pub(crate) fn empty_copy(&self) -> Arc<Self> {
        Self::new(self.keeps_tickets)
    }

    pub(crate) fn expire_tickets_by(&self, time: SystemTime) {
        let mut state = self.state();
        state.not_after = Some(state.not_after.map_or(time, |known| known.min(time)));
    }

    /// Which of our chains this server saw in the last full handshake, as a resumed one shows none.
    pub(crate) fn presented(&self) -> Option<Arc<[&'static Algorithm]>> {
        self.state().presented.clone()
    }

    pub(crate) fn set_presented(&self, chain: Option<Arc<[&'static Algorithm]>>) {
        self.state().presented = chain;
    }

    fn state(&self) -> MutexGuard<'_, Remembered> {
        self.state.lock()
    }
}

impl ClientSessionStore for Memory {
    fn set_kx_hint(&self, _server: ServerName<'static>, group: NamedGroup) {
        self.state().group = Some(group);
    }

    fn kx_hint(&self, _server: &ServerName<'_>) -> Option<NamedGroup> {
        self.state().group
    }

    fn insert_tls13_ticket(&self, _server: ServerName<'static>, ticket: Tls13ClientSessionValue) {
        let mut state = self.state();
        if state.tickets.len() == MAX_STORED_TICKETS {
            state.tickets.remove(0);
        }
        if self.keeps_tickets {
            state.tickets.push(ticket);
        }
    }

    fn take_tls13_ticket(&self, _server: &ServerName<'static>) -> Option<Tls13ClientSessionValue> {
        let mut state = self.state();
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

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_ticket_ages_even_if_no_other_is_used() {
        let (tickets, now) = (Tickets::new().unwrap(), SystemTime::now());
        HandshakeContext::default()
            .during(async {
                let ticket = tickets.seal(b"session", now).unwrap();
                assert!(tickets.open(&ticket, now + Duration::from_hours(11)).is_some());
                assert!(tickets.open(&ticket, now + Duration::from_hours(13)).is_none());
                assert!(tickets.open(&ticket, now - Duration::from_hours(1)).is_none());
            })
            .await;
    }

    #[tokio::test]
    async fn a_ticket_opens_only_while_the_clients_chain_is_in_date() {
        let tickets = Tickets::new().unwrap();
        let minute = Duration::from_secs(60);
        let now = SystemTime::now();
        for (not_after, opens) in
            [(None, true), (Some(now + minute), true), (Some(now - minute), false)]
        {
            let (ticket, _) = HandshakeContext::default()
                .during(async {
                    HandshakeContext::with(|context| context.peer_not_after = not_after);
                    tickets.encrypt(b"session").unwrap()
                })
                .await;
            let (opened, context) =
                HandshakeContext::default().during(async { tickets.decrypt(&ticket) }).await;
            assert_eq!(opened.as_deref(), opens.then_some(&b"session"[..]));
            // The next ticket must inherit the expiry.
            assert_eq!(context.peer_not_after.is_some(), opens && not_after.is_some());
        }
    }
}

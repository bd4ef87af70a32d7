//! Resumption that ends when a certificate behind it does.
//!
//! Each new ticket carries the first handshake's chain forward, so rustls alone would let a peer
//! resume for ever. Both stores here belong to one set of settings and die with it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use qshield_crypto::Algorithm;
use rustls::NamedGroup;
use rustls::client::{ClientSessionStore, Tls12ClientSessionValue, Tls13ClientSessionValue};
use rustls::pki_types::ServerName;
use rustls::server::ProducesTickets;
use zeroize::Zeroizing;

use crate::verifier::Notes;

/// A ticket holds the client's chain, and must fit in a hello with room to spare.
const MAX_TICKET_BYTES: usize = 32 << 10;
const MAX_STORED_TICKETS: usize = 32;

/// A server's tickets, each sealed with the expiry of the client's chain.
#[derive(Debug)]
pub(crate) struct Tickets(Arc<dyn ProducesTickets>);

impl Tickets {
    pub(crate) fn new() -> Result<Arc<Self>, rustls::Error> {
        Ok(Arc::new(Self(rustls::crypto::aws_lc_rs::Ticketer::new()?)))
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
        if session.len() > MAX_TICKET_BYTES {
            return None;
        }
        let expiry = match Notes::with(|notes| notes.peer_not_after)? {
            Some(time) => time.duration_since(UNIX_EPOCH).ok()?.as_secs(),
            None => 0,
        };
        self.0.encrypt(&Zeroizing::new([session, &expiry.to_be_bytes()].concat()))
    }

    fn decrypt(&self, ticket: &[u8]) -> Option<Vec<u8>> {
        let opened = Zeroizing::new(self.0.decrypt(ticket)?);
        let (session, expiry) = opened.split_last_chunk()?;
        let expiry = u64::from_be_bytes(*expiry);
        let not_after = (expiry != 0).then(|| UNIX_EPOCH + Duration::from_secs(expiry));
        if not_after.is_some_and(|not_after| not_after < SystemTime::now()) {
            return None;
        }
        Notes::with(|notes| notes.peer_not_after = not_after)?;
        Some(session.to_vec())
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
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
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
    async fn a_ticket_opens_only_while_the_clients_chain_is_in_date() {
        let tickets = Tickets::new().unwrap();
        let minute = Duration::from_secs(60);
        let now = SystemTime::now();
        for (not_after, opens) in
            [(None, true), (Some(now + minute), true), (Some(now - minute), false)]
        {
            let (ticket, _) = Notes::during(async {
                Notes::with(|notes| notes.peer_not_after = not_after);
                tickets.encrypt(b"session").unwrap()
            })
            .await;
            let (opened, notes) = Notes::during(async { tickets.decrypt(&ticket) }).await;
            assert_eq!(opened.as_deref(), opens.then_some(&b"session"[..]));
            // The next ticket must inherit the expiry.
            assert_eq!(notes.peer_not_after.is_some(), opens && not_after.is_some());
        }
    }
}

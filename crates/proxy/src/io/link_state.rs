//! What a link shows to its streams.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use qshield_tls::Transcript;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::socket::{Socket, Stream, Transport};
use super::tunnel::Tunnel;
use crate::link::transport::Wire;
use crate::server::gateway::Current;
use crate::telemetry::outcome::{Ending, Outcome};

static LAST_ID: AtomicU64 = AtomicU64::new(0);

pub(crate) struct Link {
    /// Unique in this process.
    pub(crate) id: u64,
    pub(crate) state: watch::Sender<State>,
    /// Each stream holds a receiver.
    pub(crate) seats: watch::Sender<()>,
    pub(crate) opened: AtomicU64,
    /// Set before its streams fail, if it ends badly.
    pub(crate) ended: OnceLock<Ending>,
    pub(crate) silence: Arc<Notify>,
}

pub(crate) struct State {
    pub(crate) transcript: Arc<Transcript>,
    pub(crate) epoch: u64,
    pub(crate) gate: Gate,
    /// When the settings that the gate answers to took effect.
    pub(crate) judged: Instant,
}

/// Whether a link takes new streams.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Gate {
    Open,
    /// Until a re-key.
    Held,
    Shut(Ending),
}

/// A stream's place on a link.
pub(crate) struct Seat {
    link: Arc<Link>,
    first: Arc<Transcript>,
    _counted: watch::Receiver<()>,
}

/// A connection that runs over a link.
pub(crate) struct Linked {
    pub(crate) socket: Socket,
    seat: Seat,
}

impl Link {
    pub(crate) fn new(transcript: Arc<Transcript>, judged: Instant) -> Arc<Self> {
        Arc::new(Self {
            id: LAST_ID.fetch_add(1, Ordering::Relaxed) + 1,
            state: watch::Sender::new(State { transcript, epoch: 0, gate: Gate::Held, judged }),
            seats: watch::Sender::new(()),
            opened: AtomicU64::new(0),
            ended: OnceLock::new(),
            silence: Arc::default(),
        })
    }

    /// Its session now, and the number of re-keys that led to it.
    pub(crate) fn present(&self) -> (Arc<Transcript>, u64) {
        let state = self.state.borrow();
        (state.transcript.clone(), state.epoch)
    }

    pub(crate) fn ending(&self) -> Option<&Ending> {
        self.ended.get()
    }

    pub(crate) fn streams(&self) -> usize {
        self.seats.receiver_count()
    }

    /// For a connection that came under the settings of `since`. Gives none while it must wait.
    pub(crate) fn seat(self: &Arc<Self>, since: Instant) -> Result<Option<Seat>, Ending> {
        // Counted under the lock, so that a link that has shut its gate sees every stream.
        let state = self.state.borrow();
        match &state.gate {
            Gate::Shut(ending) => Err(ending.clone()),
            Gate::Open if state.judged >= since => {
                self.opened.fetch_add(1, Ordering::Relaxed);
                let (link, first) = (self.clone(), state.transcript.clone());
                Ok(Some(Seat { link, first, _counted: self.seats.subscribe() }))
            }
            Gate::Open | Gate::Held => Ok(None),
        }
    }

    /// For a stream that the peer has opened. Gives the very settings that the link vouched for it by.
    pub(crate) async fn admit(
        self: &Arc<Self>,
        mut tunnel: Box<Tunnel>,
        current: &mut watch::Receiver<Current>,
    ) -> Result<(Stream, Current), Ending> {
        let mut changes = self.state.subscribe();
        loop {
            let settings = current.borrow_and_update().clone();
            match self.seat(settings.since)? {
                Some(_) if current.has_changed().unwrap_or(false) => {}
                Some(seat) => return Ok((seat.carry(tunnel), settings)),
                None => drop(tunnel.attending(changes.changed()).await),
            }
        }
    }

    /// Says whether `wire` has moved to another session.
    pub(crate) fn follow(&self, wire: &Wire) -> bool {
        let stream = wire.stream();
        self.state.send_if_modified(|state| {
            let is_news = state.epoch != stream.epoch();
            if is_news {
                (state.epoch, state.transcript) = (stream.epoch(), stream.transcript().clone());
                // The new session has yet to be judged.
                if state.gate == Gate::Open {
                    state.gate = Gate::Held;
                }
            }
            is_news
        })
    }

    /// Says whether anything changed.
    pub(crate) fn set_gate(&self, gate: Gate, judged: Instant) -> bool {
        self.state.send_if_modified(|state| {
            let is_news = (&state.gate, state.judged) != (&gate, judged);
            (state.gate, state.judged) = (gate, judged);
            is_news
        })
    }

    pub(crate) fn end(&self, ending: Option<&Ending>) {
        if let Some(ending) = ending {
            let _ = self.ended.set(ending.clone());
        }
        let why = ending.cloned().unwrap_or_else(|| Outcome::LinkLost.because("its link closed"));
        self.state.send_modify(|state| state.gate = Gate::Shut(why));
    }
}

impl Seat {
    pub(crate) fn carry(self, tunnel: Box<Tunnel>) -> Stream {
        let socket = Socket::new(Transport::Tunnel(tunnel));
        Stream::Linked(Box::new(Linked { socket, seat: self }))
    }
}

impl Linked {
    pub(crate) fn link(&self) -> &Arc<Link> {
        &self.seat.link
    }

    /// The session that it began in.
    pub(crate) fn first(&self) -> &Transcript {
        &self.seat.first
    }
}

//! What a link shows to its streams.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use qshield_tls::Transcript;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::socket::{Socket, Stream, Transport};
use super::tunnel::Tunnel;
use crate::link::transport::LinkTransport;
use crate::server::gateway::ListenerState;
use crate::telemetry::outcome::{CloseReason, Outcome};

static LAST_ID: AtomicU64 = AtomicU64::new(0);

pub(crate) struct Link {
    /// Unique in this process.
    pub(crate) id: u64,
    pub(crate) state: watch::Sender<LinkState>,
    /// Each stream holds a receiver.
    pub(crate) open_streams: watch::Sender<()>,
    pub(crate) opened: AtomicU64,
    /// Set before its streams fail, if it ends badly.
    pub(crate) ended: OnceLock<CloseReason>,
    pub(crate) silence: Arc<Notify>,
}

pub(crate) struct LinkState {
    pub(crate) transcript: Arc<Transcript>,
    pub(crate) epoch: u64,
    pub(crate) admission: AdmissionState,
    /// When the settings that the gate answers to took effect.
    pub(crate) checked_as_of: Instant,
}

/// Whether a link takes new streams.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum AdmissionState {
    Open,
    /// Until a re-key.
    Paused,
    Closed(CloseReason),
}

/// A stream's place on a link.
pub(crate) struct StreamPermit {
    link: Arc<Link>,
    first: Arc<Transcript>,
    _counted: watch::Receiver<()>,
}

/// A connection that runs over a link.
pub(crate) struct Linked {
    pub(crate) socket: Socket,
    permit: StreamPermit,
}

impl Link {
    pub(crate) fn new(transcript: Arc<Transcript>, checked_as_of: Instant) -> Arc<Self> {
        Arc::new(Self {
            id: LAST_ID.fetch_add(1, Ordering::Relaxed) + 1,
            state: watch::Sender::new(LinkState {
                transcript,
                epoch: 0,
                admission: AdmissionState::Paused,
                checked_as_of,
            }),
            open_streams: watch::Sender::new(()),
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

    pub(crate) fn ending(&self) -> Option<&CloseReason> {
        self.ended.get()
    }

    pub(crate) fn streams(&self) -> usize {
        self.open_streams.receiver_count()
    }

    /// For a connection that came under the settings of `since`. Gives none while it must wait.
    pub(crate) fn permit(
        self: &Arc<Self>,
        since: Instant,
    ) -> Result<Option<StreamPermit>, CloseReason> {
        // Counted under the lock, so that a link that has shut its gate sees every stream.
        let state = self.state.borrow();
        match &state.admission {
            AdmissionState::Closed(ending) => Err(ending.clone()),
            AdmissionState::Open if state.checked_as_of >= since => {
                self.opened.fetch_add(1, Ordering::Relaxed);
                let (link, first) = (self.clone(), state.transcript.clone());
                Ok(Some(StreamPermit { link, first, _counted: self.open_streams.subscribe() }))
            }
            AdmissionState::Open | AdmissionState::Paused => Ok(None),
        }
    }

    /// For a stream that the peer has opened. Gives the very settings that the link vouched for it by.
    pub(crate) async fn admit(
        self: &Arc<Self>,
        mut tunnel: Box<Tunnel>,
        current: &mut watch::Receiver<ListenerState>,
    ) -> Result<(Stream, ListenerState), CloseReason> {
        let mut changes = self.state.subscribe();
        loop {
            let settings = current.borrow_and_update().clone();
            match self.permit(settings.since)? {
                Some(_) if current.has_changed().unwrap_or(false) => {}
                Some(permit) => return Ok((permit.carry(tunnel), settings)),
                None => drop(tunnel.attending(changes.changed()).await),
            }
        }
    }

    /// Says whether `transport` has moved to another session.
    pub(crate) fn follow(&self, transport: &LinkTransport) -> bool {
        let stream = transport.stream();
        self.state.send_if_modified(|state| {
            let is_news = state.epoch != stream.epoch();
            if is_news {
                (state.epoch, state.transcript) = (stream.epoch(), stream.transcript().clone());
                // The new session has yet to be judged.
                if state.admission == AdmissionState::Open {
                    state.admission = AdmissionState::Paused;
                }
            }
            is_news
        })
    }

    /// Says whether anything changed.
    pub(crate) fn set_admission(&self, admission: AdmissionState, checked_as_of: Instant) -> bool {
        self.state.send_if_modified(|state| {
            let is_news = (&state.admission, state.checked_as_of) != (&admission, checked_as_of);
            (state.admission, state.checked_as_of) = (admission, checked_as_of);
            is_news
        })
    }

    pub(crate) fn end(&self, ending: Option<&CloseReason>) {
        if let Some(ending) = ending {
            let _ = self.ended.set(ending.clone());
        }
        let why = ending.cloned().unwrap_or_else(|| Outcome::LinkLost.because("its link closed"));
        self.state.send_modify(|state| state.admission = AdmissionState::Closed(why));
    }
}

impl StreamPermit {
    pub(crate) fn carry(self, tunnel: Box<Tunnel>) -> Stream {
        let socket = Socket::new(Transport::Tunnel(tunnel));
        Stream::Linked(Box::new(Linked { socket, permit: self }))
    }
}

impl Linked {
    pub(crate) fn link(&self) -> &Arc<Link> {
        &self.permit.link
    }

    /// The session that it began in.
    pub(crate) fn first(&self) -> &Transcript {
        &self.permit.first
    }
}

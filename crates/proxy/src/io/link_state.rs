//! What a link shows to its streams.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use qshield_tls::{LinkStream, Session};
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::socket::{Socket, Stream, Transport};
use super::tunnel::Tunnel;
use crate::telemetry::access_line::LinkSummary;
use crate::telemetry::outcome::{CloseReason, Outcome};
use crate::tracker::{Tracked, Tracker};

/// A server answers each new stream at once. One that sends nothing for this long seems frozen.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

static LAST_ID: AtomicU64 = AtomicU64::new(0);

/// Old processes write to the same log after an upgrade, so each has numbers of its own.
pub(crate) fn number_links_for(generation: u32) {
    LAST_ID.store(u64::from(generation) * 1_000_000_000, Ordering::Relaxed);
}

pub(crate) struct Link {
    /// Unique in this process.
    pub(crate) id: u64,
    pub(crate) state: watch::Sender<LinkState>,
    pub(crate) open_streams: Tracker,
    pub(crate) opened: AtomicU64,
    /// Set before its streams fail, if it ends badly.
    pub(crate) ended: OnceLock<CloseReason>,
    pub(crate) silence: Arc<Notify>,
    /// At a client, when the server will seem frozen unless it sends something.
    frozen_at: Mutex<Option<Instant>>,
    /// Asks the link's task for a ping, whose answer would show that the server is there after all.
    pub(crate) ping_wanted: Notify,
}

pub(crate) struct LinkState {
    pub(crate) session: Arc<Session>,
    pub(crate) epoch: u64,
    pub(crate) admission: AdmissionState,
    /// When the settings that `admission` was decided by took effect.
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
    first: Arc<Session>,
    _counted: Tracked,
}

/// A connection that runs over a link.
pub(crate) struct Linked {
    pub(crate) socket: Socket,
    permit: StreamPermit,
}

impl Link {
    pub(crate) fn new(session: Arc<Session>, checked_as_of: Instant) -> Arc<Self> {
        Arc::new(Self {
            id: LAST_ID.fetch_add(1, Ordering::Relaxed) + 1,
            state: watch::Sender::new(LinkState {
                session,
                epoch: 0,
                admission: AdmissionState::Paused,
                checked_as_of,
            }),
            open_streams: Tracker::default(),
            opened: AtomicU64::new(0),
            ended: OnceLock::new(),
            silence: Arc::default(),
            frozen_at: Mutex::default(),
            ping_wanted: Notify::new(),
        })
    }

    /// Its session now, and the number of re-keys that led to it.
    pub(crate) fn present(&self) -> (Arc<Session>, u64) {
        let state = self.state.borrow();
        (state.session.clone(), state.epoch)
    }

    pub(crate) fn summary(&self) -> LinkSummary {
        let (session, rekeys) = self.present();
        let Session { group, has_qkd_key, .. } = &*session;
        LinkSummary { id: self.id, group: group.name(), rekeys, qkd: *has_qkd_key }
    }

    pub(crate) fn ending(&self) -> Option<&CloseReason> {
        self.ended.get()
    }

    pub(crate) fn streams(&self) -> usize {
        self.open_streams.len()
    }

    /// Gives when the server will seem frozen.
    pub(crate) fn expect_answer(&self) -> Instant {
        *self.frozen_at.lock().get_or_insert_with(|| Instant::now() + ANSWER_TIMEOUT)
    }

    /// For any sign of life. Says whether the server had seemed frozen.
    pub(crate) fn heard(&self) -> bool {
        self.frozen_at.lock().take().is_some_and(|time| time <= Instant::now())
    }

    /// If it seems so, the server is pinged.
    pub(crate) fn is_frozen(&self, now: Instant) -> bool {
        let is_frozen = self.frozen_at.lock().is_some_and(|time| time <= now);
        if is_frozen {
            self.ping_wanted.notify_one();
        }
        is_frozen
    }

    /// For a connection that came under the settings of `since`. Gives none while it must wait.
    pub(crate) fn reserve_stream(
        self: &Arc<Self>,
        since: Instant,
    ) -> Result<Option<StreamPermit>, CloseReason> {
        // Counted under the lock, so that a link that has stopped taking streams sees every stream.
        let state = self.state.borrow();
        match &state.admission {
            AdmissionState::Closed(ending) => Err(ending.clone()),
            AdmissionState::Open if state.checked_as_of >= since => {
                self.opened.fetch_add(1, Ordering::Relaxed);
                let (link, first) = (self.clone(), state.session.clone());
                Ok(Some(StreamPermit { link, first, _counted: self.open_streams.track() }))
            }
            AdmissionState::Open | AdmissionState::Paused => Ok(None),
        }
    }

    /// Says whether `stream` has moved to another session.
    pub(crate) fn follow(&self, stream: &LinkStream<Socket>) -> bool {
        self.state.send_if_modified(|state| {
            let is_news = state.epoch != stream.epoch();
            if is_news {
                (state.epoch, state.session) = (stream.epoch(), stream.session().clone());
                // The new session has yet to be checked.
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
    pub(crate) fn first(&self) -> &Session {
        &self.permit.first
    }
}

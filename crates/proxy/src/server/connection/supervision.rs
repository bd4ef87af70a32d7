//! Checking an open connection again at each change of settings, and draining it if it fails.

use tokio::sync::watch;
use tokio::time::Instant;

use super::{Connection, first_answer};
use crate::config::settings::Timeouts;
use crate::io::relay::Relay;
use crate::io::timeouts::until;
use crate::state::context::GatewayContext;
use crate::state::listener::ListenerState;
use crate::state::recheck::{ClientSide, Supervised, UpstreamSide, Violation};
use crate::state::service::Service;
use crate::telemetry::metrics::GaugeGuard;
use crate::telemetry::outcome::{CloseReason, Outcome};
use crate::upstream::selection::Selection;

/// When and why a connection must close.
pub(super) struct Drain {
    deadline: Instant,
    ending: CloseReason,
    _counted: GaugeGuard,
}

/// A connection that relays bytes.
pub(super) struct Relayed {
    pub(super) relay: Relay,
    /// Absent for the page.
    selection: Option<Selection>,
    awaits_answer: bool,
}

impl Relayed {
    pub(super) fn new(relay: Relay, selection: Option<Selection>) -> Box<Self> {
        let awaits_answer = selection.as_ref().is_some_and(Selection::affects_health);
        Box::new(Self { relay, selection, awaits_answer })
    }
}

impl Connection {
    /// Carries the traffic, and answers to each change of settings on the way.
    pub(super) async fn supervise(
        &mut self,
        traffic: &mut impl Supervised,
    ) -> Result<(), CloseReason> {
        // Settings may have changed while the upstream was dialled.
        let mut changed =
            self.current.has_changed().unwrap_or(false) || self.current.borrow().is_closed();
        loop {
            if changed {
                self.recheck(traffic);
            }
            if let Some(drain) =
                self.drain.as_ref().filter(|drain| drain.deadline <= Instant::now())
            {
                return Err(drain.ending.clone());
            }
            changed = tokio::select! {
                biased;
                () = until(self.drain.as_ref().map(|drain| drain.deadline)) => false,
                () = turn_after_change(&mut self.current, &self.shared) => true,
                ending = self.account.dropped() => return Err(ending),
                ended = traffic.carry(self.timeouts) => return ended,
            };
        }
    }

    /// Starts, shortens or calls off the drain. A later reload never lengthens one.
    fn recheck(&mut self, traffic: &mut impl Supervised) {
        let ListenerState { service, since, closing, is_handed_over, .. } =
            self.current.borrow_and_update().clone();
        self.timeouts = service.limits.timeouts();
        let violation =
            traffic.recheck(&service, self.record.upstream.as_deref()).err().map(|violation| {
                let earlier = self.drain.as_ref().map(|drain| drain.deadline);
                let deadline = since + violation.drain;
                (earlier.map_or(deadline, |earlier| earlier.min(deadline)), violation.ending)
            });
        let is_closing = closing.is_some();
        let closing = closing.map(|(deadline, why)| (deadline, Outcome::Drained.because(why)));
        self.drain =
            violation.into_iter().chain(closing).min_by_key(|(deadline, _)| *deadline).map(
                |(deadline, ending)| {
                    Box::new(Drain { deadline, ending, _counted: self.metrics.count_draining() })
                },
            );
        if self.drain.is_some() && (is_closing || !traffic.takes_last_request()) {
            traffic.shut_down_gracefully();
        } else if is_handed_over {
            traffic.send_new_work_elsewhere();
        }
    }
}

impl Supervised for Relayed {
    async fn carry(&mut self, timeouts: Timeouts) -> Result<(), CloseReason> {
        if let Some(selection) = self.selection.as_mut().filter(|_| self.awaits_answer) {
            // Boxed, so that an idle connection doesn't pay for its size.
            if Box::pin(first_answer::relay_until_answered(&mut self.relay, selection, timeouts))
                .await?
            {
                return Ok(());
            }
            self.awaits_answer = false;
        }
        self.relay.run(timeouts).await
    }

    fn recheck(&self, service: &Service, upstream: Option<&str>) -> Result<(), Violation> {
        let relay = &self.relay;
        let link_session = relay.client.link().map(|link| link.present().0);
        let client = match &link_session {
            Some(session) => ClientSide::Checked(session),
            None => ClientSide::of_relay(relay.client.session()),
        };
        let upstream = match relay.upstream.link() {
            Some(_) => UpstreamSide::None,
            None => UpstreamSide::Direct { session: relay.upstream.session(), name: upstream },
        };
        service.recheck(client, upstream).map(drop)
    }
}

/// Waits for new settings, and then behind the other connections that have yet to check them.
async fn turn_after_change(current: &mut watch::Receiver<ListenerState>, shared: &GatewayContext) {
    if current.changed().await.is_err() {
        return std::future::pending().await;
    }
    // Not seen until it is checked, in case this wait is cancelled.
    current.mark_changed();
    let _turn = shared.recheck_turn.acquire().await;
    tokio::task::yield_now().await;
}

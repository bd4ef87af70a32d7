//! When a link's client re-keys, and whether with a QKD key.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use h2::client::SendRequest;
use qshield_base::backoff::Backoff;
use qshield_base::token_bucket::TokenBucket;
use qshield_tls::{Binding, ServerName, Session, Successor};
use tokio::time::{Instant, timeout};

use super::link_config::SessionParams;
use super::notice::Notice;
use super::rekey::{self, PendingRekey, RekeyFailure};
use super::session_monitor::{Cause, SessionMonitor};
use crate::state::listener::ListenerState;
use crate::telemetry::outcome::{CloseReason, Outcome};
use crate::upstream::link_pool::LinkPool;

/// Long, since on a full link each of a re-key's flights waits its turn behind every stream.
const REKEY_TIMEOUT: Duration = Duration::from_mins(2);

pub(super) struct RekeyScheduler {
    pub(super) pending: Option<PendingRekey<Successor>>,
    /// From the start of a re-key until it has failed, or both directions have switched.
    pub(super) plan: Option<Plan>,
    bucket: TokenBucket,
    not_before: Option<Instant>,
    retries: Backoff,
    /// Where a key is only preferred, re-keys go without one until then.
    no_key_before: Option<Instant>,
    key_retries: Backoff,
}

pub(super) struct Plan {
    pub(super) params: SessionParams,
    pub(super) cause: Cause,
    key: KeyUse,
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum KeyUse {
    None,
    Preferred,
    Required,
    /// Required of us, by a server that couldn't redeem it.
    Impossible,
}

/// What a re-key needs of its link.
pub(super) struct RekeyContext {
    pub(super) opener: SendRequest<Bytes>,
    pub(super) binding: Binding,
    pub(super) name: ServerName<'static>,
    pub(super) pool: Arc<LinkPool>,
}

impl Plan {
    pub(super) fn takes_key(&self) -> bool {
        self.key != KeyUse::None
    }
}

impl RekeyScheduler {
    pub(super) fn new() -> Self {
        Self {
            pending: None,
            plan: None,
            bucket: TokenBucket::new(rekey::BURST / 2, rekey::SPACING),
            not_before: None,
            retries: Backoff::new(Duration::from_millis(100), Duration::from_secs(5)),
            no_key_before: None,
            key_retries: Backoff::new(Duration::from_secs(1), Duration::from_secs(60)),
        }
    }

    pub(super) fn next_time(&self) -> Option<Instant> {
        self.not_before.into_iter().chain(self.no_key_before).min()
    }

    /// New settings at either end may have fixed what failed.
    pub(super) fn retry_now(&mut self) {
        self.not_before = None;
        self.retries.reset();
    }

    pub(super) fn tick(&mut self) {
        let now = Instant::now();
        self.not_before.take_if(|time| *time <= now);
        self.no_key_before.take_if(|time| *time <= now);
    }

    /// Gives the re-key to begin now, if any. `notice` must speak of the present session.
    pub(super) fn decide(&mut self, monitor: &SessionMonitor, notice: Notice) -> Option<Plan> {
        if self.plan.is_some() || self.not_before.is_some() {
            return None;
        }
        let key = match monitor.qkd() {
            Some(qkd) if qkd.is_required && !notice.has_qkd => KeyUse::Impossible,
            Some(qkd) if qkd.is_required || notice.needs_qkd => KeyUse::Required,
            Some(_) if notice.has_qkd && self.no_key_before.is_none() => KeyUse::Preferred,
            _ => KeyUse::None,
        };
        let lacks_key = key != KeyUse::None && !monitor.session().has_qkd_key;
        let cause = (monitor.rekey_cause().or(lacks_key.then_some(Cause::Qkd)))
            .or(notice.wants_rekey.then_some(Cause::Peer))?;
        let params = monitor.next_params()?;
        self.not_before = self.bucket.admit(Instant::now().into()).err().map(Instant::from);
        self.not_before.is_none().then_some(Plan { params, cause, key })
    }

    pub(super) fn begin(&mut self, plan: Plan, context: RekeyContext, monitor: &SessionMonitor) {
        let (settings, session) = (monitor.settings.clone(), monitor.session().clone());
        let attempt = timeout(REKEY_TIMEOUT, attempt(context, plan.key, settings, session));
        let late = |_| {
            Outcome::HandshakeTimeout
                .because(format_args!("the re-key stalled for {} seconds", REKEY_TIMEOUT.as_secs()))
        };
        self.pending = Some(Box::pin(async move { attempt.await.map_err(late)? }));
        self.plan = Some(plan);
    }

    pub(super) fn succeeded(&mut self) -> Option<Plan> {
        let plan = self.plan.take()?;
        self.retries.reset();
        if plan.takes_key() {
            self.key_retries.reset();
        }
        Some(plan)
    }

    /// Gives its cause, and whether the link may do without the key that failed.
    pub(super) fn failed(&mut self, ending: &CloseReason) -> (Cause, bool) {
        let Some(Plan { cause, key, .. }) = self.plan.take() else { return (Cause::Peer, false) };
        let falls_back = key == KeyUse::Preferred && ending.outcome.is_about_qkd();
        match key {
            _ if falls_back => {
                self.no_key_before = Some(Instant::now() + self.key_retries.next_delay())
            }
            KeyUse::None => self.not_before = Some(Instant::now() + self.retries.next_delay()),
            // Each try may use a key up.
            _ => self.not_before = Some(Instant::now() + self.key_retries.next_delay()),
        }
        (cause, falls_back)
    }
}

async fn attempt(
    RekeyContext { opener, binding, name, pool }: RekeyContext,
    key: KeyUse,
    settings: ListenerState,
    present: Session,
) -> Result<Successor, RekeyFailure> {
    let ours = settings.service.link_client().map_err(|gone| gone.ending)?;
    let key = match (ours.qkd, key) {
        (_, KeyUse::Impossible) => {
            let reason = "a QKD key is required, but the server has no key manager; give it --qkd";
            return Err(Outcome::NoQkdKey.because(reason).into());
        }
        (Some(qkd), KeyUse::Preferred | KeyUse::Required) => {
            let peer = qkd.sae_of(&present)?;
            let drawn = qkd.draw(&peer).await;
            pool.drew_for.send_replace(Some(peer));
            Some(drawn?)
        }
        _ => None,
    };
    rekey::propose(opener, binding, (ours.client, &name), key, &settings).await
}

//! The connection of an attached node.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use qshield_base::backoff::jitter;
use qshield_base::text::sanitize;
use qshield_fleet::member::Member;
use qshield_fleet::mesh::history::History;
use qshield_fleet::mesh::table::Version;
use qshield_fleet::node::messages::{
    self, Directive, FromControlPlane, FromNode, HeldKeys, Status,
};
use qshield_fleet::revision::{Position, Step, fits};
use qshield_fleet::rules::STANDBY;
use qshield_fleet::{clock, sha256};
use qshield_net::framed::{self, Framed};
use qshield_tls::TlsStream;
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep_until};
use tracing::info;

use super::pre_auth::PreAuthPermit;
use super::sessions::{SessionEnd, SessionHandle, SessionState, Sessions};
use crate::error::refuse;
use crate::kubernetes::sidecars;
use crate::membership::admission::{Admission, admit, check_claim};
use crate::membership::certificates::NodePeer;
use crate::rollout::recovery::{RevisionSource, hear_of};
use crate::state::ControlPlane;
use crate::state::head::Head;
use crate::store::nodes;
use crate::store::sessions::Attachment;
use crate::telemetry::ingest::Delivery;

/// The longest that a session outlives a ban on its algorithms, before it is spread out with others.
const REKEY_TIMEOUT: Duration = Duration::from_secs(5);
/// Otherwise the handshakes would delay the answer that says the rollout has finished.
const REKEY_DELAY: Duration = Duration::from_millis(500);
/// About what a handshake costs both ends, with SLH-DSA and without.
const REKEY_SPACING: [Duration; 2] = [Duration::from_millis(30), Duration::from_millis(4)];
/// With this many connections being set up, a channel waits for another spread to be made again...
const BUSY: usize = 32;
/// ...but only so often, since anyone can keep a replica that busy.
const MAX_POSTPONEMENTS: u32 = 10;
/// A node that is being waited for has vanished once it misses this many pings in a row.
const MAX_UNANSWERED: u32 = 5;
const MAX_DESCRIPTION_BYTES: usize = 256 << 10;
/// In each ping interval. An honest node that delivers two days' reports sends about 200.
const MAX_MESSAGES: u32 = 1000;

struct Session<'a> {
    plane: &'a ControlPlane,
    sessions: &'a Sessions,
    node: NodePeer,
    member: Arc<Member>,
    handle: &'a SessionHandle,
    channel: &'a mut Channel,
    end: SessionEnd,
    /// The digest of the revision that the node has, and the last position that it was sent.
    has: String,
    sent: Option<Position>,
    /// The generation of its key set. Absent if its release takes none.
    key_set: Option<u32>,
    /// The version of the mesh's table that a pod has.
    table: Option<Version>,
    confirmed: Option<Position>,
    asked: u32,
    began: Instant,
    rekey_at: Option<Instant>,
    rekey_spread: Duration,
    postponements: u32,
}

pub(super) async fn attach(
    plane: &ControlPlane,
    sessions: &Sessions,
    node: NodePeer,
    member: Member,
    (held, table, keys): (Option<Directive>, Option<Version>, Option<HeldKeys>),
    channel: &mut Channel,
    permit: PreAuthPermit,
) -> Result<()> {
    let has =
        held.as_ref().and_then(|held| held.signed.as_ref()).map(|signed| sha256(&signed.body));
    let position = held.as_ref().map(|held| held.position);
    // Before its row is looked up: what it holds may be its own removal.
    Box::pin(hear_of(plane, held, RevisionSource::Node(&node.name))).await?;
    Box::pin(check_claim(plane, &node, &member)).await?;
    let source = channel.stream.get_ref().peer_addr()?.ip().to_canonical();
    let handle = sessions.open(node.node_id)?;
    let mut session = Session {
        plane,
        sessions,
        node,
        member: Arc::new(member),
        handle: &handle,
        channel,
        end: SessionEnd::Detached { heard_at: clock::now() },
        has: has.unwrap_or_default(),
        sent: None,
        key_set: keys.as_ref().map(|keys| keys.set),
        table,
        confirmed: None,
        // A call for reports may have gone out while it was away.
        asked: 0,
        began: Instant::now(),
        rekey_at: None,
        rekey_spread: Duration::ZERO,
        postponements: 0,
    };
    let attachment = Attachment { replica: &plane.replica, session: handle.id, source };
    let admission = Box::pin(admit(
        plane,
        &session.node,
        &session.member,
        (position, keys.and_then(|keys| keys.standby_key)),
        &attachment,
    ))
    .await?;
    if admission == Admission::NeedsStandby {
        return session.channel.send(&FromControlPlane::NeedsStandby).await;
    }
    drop(permit);
    session.run().await
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.sessions.close(self.handle, self.end, self.sent.is_some());
    }
}

impl Session<'_> {
    async fn run(&mut self) -> Result<()> {
        let (mut heads, mut states) = (self.plane.head.subscribe(), self.handle.state.subscribe());
        let [mut pings, mut probes] =
            [messages::PING_INTERVAL, messages::PROBE_INTERVAL].map(interval);
        pings.set_missed_tick_behavior(MissedTickBehavior::Delay);
        probes.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let expiry = Instant::now()
            + self.node.expires.duration_since(SystemTime::now()).unwrap_or_default();
        let (mut heard, mut messages, mut unanswered) = (Instant::now(), 0, 0);
        let mut storing: Option<oneshot::Receiver<bool>> = None;
        let name = self.member.listed_name();
        let cluster = self.plane.cluster.as_ref().filter(|_| self.member.is_pod());
        let mut tables = cluster.map(|cluster| cluster.table.subscribe());
        loop {
            let (head, state) = (heads.borrow_and_update().clone(), *states.borrow_and_update());
            self.send_head(&head).await?;
            match state {
                _ if head.revision().has_removed(self.node.node_id) => return Ok(()),
                SessionState::Evicted => {
                    return refuse("too many other processes have attached as this node");
                }
                SessionState::Orphaned => return self.reconnect().await,
                SessionState::Latest | SessionState::Superseded => {}
            }
            if let Some(history) =
                tables.as_mut().and_then(|tables| tables.borrow_and_update().clone())
            {
                self.send_table(history).await?;
            }
            let recheck_at = self.plan_rekey(&head);
            let rekey_at = self.rekey_at.map_or(expiry, |at| at.min(expiry));
            // In either case a rollout waits to learn whether it is alive.
            let is_probed = state == SessionState::Superseded
                || (self.member.is_replica()
                    && !head.is_finished
                    && self.confirmed < Some(head.current.position()));
            tokio::select! {
                message = self.channel.receive() => {
                    // A rollout gives it some time from now to come back.
                    self.end = SessionEnd::Detached { heard_at: clock::now() };
                    // A node that goes away isn't worth a log line.
                    let Ok(message) = message else { return Ok(()) };
                    (heard, messages, unanswered) = (Instant::now(), messages + 1, 0);
                    ensure!(messages <= MAX_MESSAGES, "{name} sent over {MAX_MESSAGES} messages in ten seconds");
                    self.handle.has_answered.store(state == SessionState::Superseded, Ordering::Relaxed);
                    Box::pin(self.take(message, &mut storing)).await?;
                    if matches!(self.end, SessionEnd::Left) {
                        info!("{name} has left");
                        return Ok(());
                    }
                }
                changed = heads.changed() => changed?,
                changed = states.changed() => changed?,
                Some(()) = async { tables.as_mut()?.changed().await.ok() } => {}
                stored = async { storing.as_mut()?.await.ok() }, if storing.is_some() => {
                    // As after a restore, or a replica that was dropped by mistake. Attaching puts it right.
                    if !stored.context("its report couldn't be stored")? {
                        return self.reconnect().await;
                    }
                    storing = None;
                    self.channel.send(&FromControlPlane::Stored).await?;
                }
                _ = pings.tick() => {
                    ensure!(heard.elapsed() < messages::SILENCE_TIMEOUT, "{name} has been silent for {} seconds", messages::SILENCE_TIMEOUT.as_secs());
                    messages = 0;
                    self.channel.send(&FromControlPlane::Ping(self.plane.addresses())).await?;
                }
                _ = probes.tick(), if is_probed => {
                    ensure!(unanswered < MAX_UNANSWERED, "{name} has missed {MAX_UNANSWERED} pings");
                    unanswered += 1;
                    self.channel.send(&FromControlPlane::Ping(self.plane.addresses())).await?;
                }
                () = sleep_until(recheck_at.unwrap_or(expiry)), if recheck_at.is_some() => {}
                () = sleep_until(rekey_at) => if rekey_at == expiry || !self.postpone_rekey() {
                    return self.reconnect().await;
                },
            }
        }
    }

    async fn reconnect(&mut self) -> Result<()> {
        self.end = SessionEnd::Detached { heard_at: clock::now() };
        self.channel.send(&FromControlPlane::Rekey).await
    }

    async fn send_head(&mut self, head: &Head) -> Result<()> {
        let (position, keys) = (head.current.position(), self.plane.keys());
        if let Some(known) = self.key_set.filter(|known| *known < keys.version()) {
            self.channel.send(&FromControlPlane::Keys(keys.update_after(known)?)).await?;
            self.key_set = Some(keys.version());
        }
        if self.has != head.current.verified.digest {
            self.channel.send_framed(&head.frame).await?;
            self.has.clone_from(&head.current.verified.digest);
        } else if self.sent != Some(position) {
            self.channel
                .send(&FromControlPlane::Directive(Directive { position, signed: None }))
                .await?;
        }
        self.sent = Some(position);
        if std::mem::replace(&mut self.asked, head.collect) != head.collect {
            self.channel.send(&FromControlPlane::Collect(head.collect)).await?;
        }
        Ok(())
    }

    async fn send_table(&mut self, history: Arc<History>) -> Result<()> {
        let updates = history.updates_since(self.table.replace(history.version))?;
        // So that a slow sidecar holds no old table.
        drop(history);
        for update in updates {
            for frame in update.iter() {
                self.channel.send_framed(frame).await?;
            }
        }
        Ok(())
    }

    async fn take(
        &mut self,
        message: FromNode,
        storing: &mut Option<oneshot::Receiver<bool>>,
    ) -> Result<()> {
        match message {
            FromNode::Status(Status { confirmed, refused }) => {
                // It may be a step ahead of this replica, but not on a revision that isn't out yet.
                if confirmed.revision > self.plane.head().revision().number {
                    bail!(
                        "{} confirmed revision {}, which it wasn't sent",
                        self.node.name,
                        confirmed.revision
                    );
                }
                let refused = refused.map(|(number, why)| (number, sanitize(&why, 1000)));
                self.confirmed = Some(confirmed);
                self.sessions.confirm(self.handle, Status { confirmed, refused });
            }
            FromNode::Description(mut description) => {
                if self.member.is_pod() {
                    sidecars::restrict(&mut description);
                }
                if framed::frame(&description)?.len() > MAX_DESCRIPTION_BYTES {
                    return refuse(format!(
                        "{} has too many routes; their description is over 256 KiB",
                        self.node.name
                    ));
                }
                let mut tx = self.plane.store.write().await?;
                nodes::describe(&mut tx, self.node.node_id, &description).await?;
                tx.commit().await?;
            }
            FromNode::Report(mut report) => {
                if self.member.is_pod() {
                    sidecars::name_peers(self.plane, &mut report);
                }
                ensure!(
                    storing.is_none(),
                    "{} sent a report before the last was stored",
                    self.node.name
                );
                let (stored, receipt) = oneshot::channel();
                let delivery = Delivery::new(
                    self.member.clone(),
                    self.handle.id,
                    report,
                    self.plane.clock.present(),
                    stored,
                )?;
                self.sessions.reports.send(delivery).await.ok().context("stopping")?;
                *storing = Some(receipt);
            }
            FromNode::Leave if self.member.is_replica() => self.end = SessionEnd::Left,
            FromNode::Pong | FromNode::Leave => {}
        }
        Ok(())
    }

    /// A session on a banned algorithm or a dropped CA ends once the rollout is over, so as not to slow it. Gives
    /// when to look again if it drags on.
    fn plan_rekey(&mut self, head: &Head) -> Option<Instant> {
        let overdue = head.since.max(self.began) + REKEY_TIMEOUT;
        if self.rekey_at.is_some() || head.current.step != Step::Require {
            return None;
        } else if !head.is_finished && Instant::now() < overdue {
            return Some(overdue);
        }
        // A node that is behind would come back with the same offer.
        let policy = match self.confirmed {
            Some(position) if position >= head.current.position() => {
                head.revision().channel_for(&self.member.labels, head.current.step)
            }
            _ => head.channel(),
        };
        if !fits(self.channel.stream.session(), &policy)
            || !head.revision().keys.trusts(self.node.generation)
        {
            let is_slow = head.revision().rules.certificates_for(&self.member.labels).first()
                == Some(&STANDBY);
            let others = u32::try_from(self.sessions.count_nodes()).unwrap_or(u32::MAX);
            self.rekey_spread = REKEY_SPACING[usize::from(!is_slow)].saturating_mul(others);
            self.schedule_rekey();
        }
        None
    }

    fn schedule_rekey(&mut self) {
        self.rekey_at = Some(Instant::now() + REKEY_DELAY + jitter(self.rekey_spread));
    }

    /// A slower processor than the spacing allows for would fall behind, and turn nodes away.
    fn postpone_rekey(&mut self) -> bool {
        let waits =
            self.postponements < MAX_POSTPONEMENTS && self.sessions.pre_auth.count() >= BUSY;
        if waits {
            self.postponements += 1;
            self.schedule_rekey();
        }
        waits
    }
}

pub(super) type Channel = Framed<TlsStream<TcpStream>>;

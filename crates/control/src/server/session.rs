//! A node's connection: one request, which may be to stay attached.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use qshield_base::backoff::jitter;
use qshield_base::text::sanitize;
use qshield_fleet::names::Member;
use qshield_fleet::node::messages::{
    self, Directive, FromControlPlane, FromNode, HANDSHAKE_TIMEOUT, Request, Status,
};
use qshield_fleet::revision::{Position, Step, fits};
use qshield_fleet::rules::STANDBY;
use qshield_fleet::sha256;
use qshield_net::framed::{self, Framed};
use qshield_tls::{Server, TlsStream};
use tokio::net::TcpStream;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, interval_at, sleep_until, timeout};

use super::pre_auth::PreAuthPermit;
use super::sessions::Sessions;
use crate::error::{Refused, refusal, refuse};
use crate::membership::certificates::{NodePeer, as_node, certify, certify_expired};
use crate::membership::invites::enrol;
use crate::membership::nodes::admit;
use crate::rollout::recovery::{RevisionSource, hear_of, refresh};
use crate::state::ControlPlane;
use crate::state::head::Head;
use crate::store::nodes;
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
const MAX_DESCRIPTION_BYTES: usize = 256 << 10;
/// In each ping interval. An honest node that delivers two days' reports sends about 200.
const MAX_MESSAGES: u32 = 1000;

struct Session<'a> {
    plane: &'a ControlPlane,
    sessions: &'a Sessions,
    node: NodePeer,
    member: Arc<Member>,
    channel: &'a mut Channel,
    /// The digest of the revision that the node has, and the last position that it was sent.
    has: String,
    sent: Option<Position>,
    confirmed: Option<Position>,
    asked: u32,
    began: Instant,
    rekey_at: Option<Instant>,
    rekey_spread: Duration,
    postponements: u32,
}

/// `permit` is released once the node is attached.
pub(crate) async fn serve(
    plane: &ControlPlane,
    sessions: &Sessions,
    server: &Server,
    mut channel: Channel,
    permit: PreAuthPermit,
) -> Result<()> {
    let result = answer(plane, sessions, server, &mut channel, permit).await;
    if let Some(Refused(why)) = result.as_ref().err().and_then(|error| error.downcast_ref()) {
        channel.send(&FromControlPlane::Refused(why.clone())).await?;
    }
    channel.close().await;
    result
}

async fn answer(
    plane: &ControlPlane,
    sessions: &Sessions,
    server: &Server,
    channel: &mut Channel,
    permit: PreAuthPermit,
) -> Result<()> {
    let late = || format!("it sent no request within {} seconds", HANDSHAKE_TIMEOUT.as_secs());
    let request = timeout(HANDSHAKE_TIMEOUT, channel.receive()).await.with_context(late)??;
    let node = channel.stream.session().peer.as_deref().and_then(|peer| as_node(plane, peer));
    let node = || node.ok_or_else(|| refusal("this takes a node's certificate"));
    let answer = match request {
        Request::Enrol { name, secret, key } => {
            let address = channel.stream.get_ref().peer_addr()?.ip().to_canonical().to_string();
            Box::pin(enrol(plane, &name, &secret, key, &address)).await?
        }
        Request::Certify { keys, proof: None } => {
            FromControlPlane::Issued(Box::pin(certify(plane, &node()?, &keys)).await?)
        }
        Request::Certify { keys, proof: Some(proof) } => {
            let verifier = server.verifier().context("no verifier")?;
            FromControlPlane::Issued(
                Box::pin(certify_expired(
                    plane,
                    verifier,
                    &proof,
                    &messages::renewal_binding(&channel.stream)?,
                    &keys,
                ))
                .await?,
            )
        }
        Request::Attach { member, held } => {
            return attach(plane, sessions, node()?, member, held, channel, permit).await;
        }
    };
    channel.send(&answer).await
}

async fn attach(
    plane: &ControlPlane,
    sessions: &Sessions,
    node: NodePeer,
    member: Member,
    held: Option<Directive>,
    channel: &mut Channel,
    permit: PreAuthPermit,
) -> Result<()> {
    let has =
        held.as_ref().and_then(|held| held.signed.as_ref()).map(|signed| sha256(&signed.body));
    let position = held.as_ref().map(|held| held.position);
    // Before its row is looked up: what it holds may be its own removal.
    Box::pin(hear_of(plane, held, RevisionSource::Node(&node.name))).await?;
    let (node_id, entry) = (node.node_id, watch::Sender::new(()));
    let mut replaced = entry.subscribe();
    if member.node_id() == node_id {
        sessions.attached.lock().insert(node_id, entry);
    }
    let result = async {
        if !Box::pin(admit(plane, &node, &member, position)).await? {
            Box::pin(refresh(plane)).await?;
        }
        drop(permit);
        let (member, has, began) = (Arc::new(member), has.unwrap_or_default(), Instant::now());
        // A call for reports may have gone out while it was away.
        let asked = 0;
        let mut session = Session {
            plane,
            sessions,
            node,
            member,
            channel,
            has,
            sent: None,
            confirmed: None,
            asked,
            began,
            rekey_at: None,
            rekey_spread: Duration::ZERO,
            postponements: 0,
        };
        tokio::select! {
            result = session.run() => result,
            _ = replaced.changed() => refuse("another process has attached as this node"),
        }
    };
    let result = result.await;
    let mut attached = sessions.attached.lock();
    if attached.get(&node_id).is_some_and(|entry| entry.subscribe().same_channel(&replaced)) {
        attached.remove(&node_id);
        sessions.leave(node_id);
    }
    result
}

impl Session<'_> {
    async fn run(&mut self) -> Result<()> {
        let mut heads = self.plane.head.subscribe();
        let mut pings = interval_at(Instant::now(), messages::PING_INTERVAL);
        pings.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let expiry = Instant::now()
            + self.node.expires.duration_since(SystemTime::now()).unwrap_or_default();
        let (mut heard, mut messages) = (Instant::now(), 0);
        let mut storing: Option<oneshot::Receiver<()>> = None;
        loop {
            let head = heads.borrow_and_update().clone();
            self.send_head(&head).await?;
            if head.revision().removed.contains_key(&self.node.node_id.to_string()) {
                return Ok(());
            }
            let recheck_at = self.plan_rekey(&head);
            let rekey_at = self.rekey_at.map_or(expiry, |at| at.min(expiry));
            tokio::select! {
                message = self.channel.receive() => {
                    // A node that leaves isn't worth a log line.
                    let Ok(message) = message else { return Ok(()) };
                    (heard, messages) = (Instant::now(), messages + 1);
                    ensure!(messages <= MAX_MESSAGES, "{} sent over {MAX_MESSAGES} messages in ten seconds", self.node.name);
                    Box::pin(self.take(message, &mut storing)).await?;
                }
                changed = heads.changed() => changed?,
                stored = async { storing.as_mut()?.await.ok() }, if storing.is_some() => {
                    stored.context("its report couldn't be stored")?;
                    storing = None;
                    self.channel.send(&FromControlPlane::Stored).await?;
                }
                _ = pings.tick() => {
                    ensure!(heard.elapsed() < messages::SILENCE_TIMEOUT, "{} has been silent for {} seconds", self.node.name, messages::SILENCE_TIMEOUT.as_secs());
                    messages = 0;
                    self.channel.send(&FromControlPlane::Ping(self.plane.addresses())).await?;
                }
                () = sleep_until(recheck_at.unwrap_or(expiry)), if recheck_at.is_some() => {}
                () = sleep_until(rekey_at) => if rekey_at == expiry || !self.postpone_rekey() {
                    return self.channel.send(&FromControlPlane::Rekey).await;
                },
            }
        }
    }

    async fn send_head(&mut self, head: &Head) -> Result<()> {
        let position = head.current.position();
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

    async fn take(
        &mut self,
        message: FromNode,
        storing: &mut Option<oneshot::Receiver<()>>,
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
                self.sessions.confirm(self.node.node_id, Status { confirmed, refused });
            }
            FromNode::Description(description) => {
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
            FromNode::Report(report) => {
                ensure!(
                    storing.is_none(),
                    "{} sent a report before the last was stored",
                    self.node.name
                );
                let (stored, receipt) = oneshot::channel();
                let delivery = Delivery::new(self.member.clone(), report, stored)?;
                self.sessions.reports.send(delivery).await.ok().context("stopping")?;
                *storing = Some(receipt);
            }
            FromNode::Pong => {}
        }
        Ok(())
    }

    /// A session on a banned algorithm ends once the rollout is over, so as not to slow it. Gives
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
        if !fits(self.channel.stream.session(), &policy) {
            let is_slow = head.revision().rules.certificates_for(&self.member.labels).first()
                == Some(&STANDBY);
            let others = u32::try_from(self.sessions.attached.lock().len()).unwrap_or(u32::MAX);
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

type Channel = Framed<TlsStream<TcpStream>>;

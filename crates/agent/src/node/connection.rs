//! A node's connection to the control plane, and what it does while it has none.

use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use qshield_base::backoff::{Backoff, jitter};
use qshield_base::distinct;
use qshield_base::text::sanitize;
use qshield_fleet::intercept::can_be_intercepted;
use qshield_fleet::keys::KeySet;
use qshield_fleet::mesh::table::PendingChanges;
use qshield_fleet::names::MAX_ADDRESSES;
use qshield_fleet::node::messages::{
    self, Description, Directive, Endpoint, FromControlPlane, FromNode, HANDSHAKE_TIMEOUT,
    HeldKeys, Request,
};
use qshield_fleet::rollout::StoredRevision;
use qshield_fleet::rules::STANDBY;
use qshield_fleet::{Address, clock};
use qshield_proxy::node::PauseRequest;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, interval_at, sleep_until, timeout};
use tracing::{info, warn};

use super::enrol::FIRST_CONTACT_TIMEOUT;
use super::state::Node;
use super::{Removed, reports};
use crate::dialler::{Channel, is_untrusted};

/// How long a start waits to hear of a newer revision before it opens on the stored one.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(2);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);
const REMINDER: Duration = Duration::from_hours(1);

enum DisconnectReason {
    Stopping,
    Rekey,
    Upgrade(PauseRequest),
}

impl Node<'_> {
    /// Until the gateway stops, or a new process takes over, with the home's `lock` if there is one.
    pub(super) async fn run(&mut self, lock: Option<&OwnedFd>) -> Result<()> {
        while let Some(request) = self.stay_attached().await? {
            if self.hand_over(request, lock).await {
                break;
            }
        }
        Ok(())
    }

    /// Gives a request to pause, or nothing when the gateway stops.
    async fn stay_attached(&mut self) -> Result<Option<PauseRequest>> {
        let (mut stopping, pauses) = (self.gateway.stopping.clone(), self.gateway.pauses.clone());
        let open_by = Instant::now()
            + if self.can_start_alone() { CATCH_UP_TIMEOUT } else { FIRST_CONTACT_TIMEOUT };
        let mut backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
        let (mut failures, mut last_logged) = (0, None::<(String, Instant)>);
        loop {
            let (began, is_starting) = (Instant::now(), !self.has_started());
            let attached = tokio::select! {
                attached = Box::pin(self.attach()) => attached,
                () = sleep_until(open_by), if is_starting => Err(anyhow::anyhow!("no answer yet")),
                _ = stopping.wait_for(|stopping| *stopping) => return Ok(None),
                request = pauses.next() => return Ok(Some(request)),
            };
            let error = match attached {
                Ok((mut channel, directive)) => {
                    keeping_alive(&mut channel, self.apply_directive(directive)).await?;
                    self.start().await?;
                    last_logged = None;
                    match self.follow(channel).await {
                        Ok(DisconnectReason::Stopping) => return Ok(None),
                        Ok(DisconnectReason::Upgrade(request)) => return Ok(Some(request)),
                        Ok(DisconnectReason::Rekey) => continue,
                        Err(error) => {
                            if began.elapsed() > LONGEST_PAUSE {
                                failures = 0;
                                backoff.reset();
                            }
                            error
                        }
                    }
                }
                Err(error) => error,
            };
            if error.is::<Removed>() {
                return Err(error);
            }

            failures += 1;
            if self.identity.member.is_replica() && Instant::now() >= self.certified_until {
                // It would go on with an old policy toward the peers that don't check its certificate.
                return Err(error.context("this replica's certificates have expired, and it can't renew them, so it stops; start it again with a join token"));
            }
            self.is_attached = false;
            let tried = self.replicas.len().min(1);
            self.replicas.rotate_left(tried);
            let rounds = failures / self.replicas.len().max(1);
            if Instant::now() >= open_by || (rounds > 0 && self.can_start_alone()) {
                self.start().await?;
            }
            self.publish();
            self.reports.tick(self.revision(), false);
            self.log_failure(&error, &mut last_logged);
            // The delay grows once for each round of all the replicas.
            let ends_round = failures % self.replicas.len().max(1) == 0;
            let delay = if ends_round { backoff.next_delay() } else { backoff.delay() };
            if let Ok(request) = timeout(delay, pauses.next()).await {
                return Ok(Some(request));
            }
        }
    }

    /// Logs once for each cause, and again each hour.
    fn log_failure(&self, error: &anyhow::Error, last: &mut Option<(String, Instant)>) {
        let cause = error.root_cause().to_string();
        let should_log = |(old, at): &(String, Instant)| {
            at.elapsed() > REMINDER || (*old != cause && at.elapsed() > LONGEST_PAUSE * 20)
        };
        if last.as_ref().is_none_or(should_log) {
            let left = self.certificates.time_left();
            warn!(
                "no control plane ({error:#}); revision {} stays, and the certificate lasts until {} ({} left)",
                self.revision(),
                clock::date(clock::of(self.certificates.expires())),
                humantime::format_duration(Duration::from_secs(left.as_secs()))
            );
            *last = Some((cause, Instant::now()));
        }
    }

    /// After a key rotation that it missed, neither end trusts the other at first.
    async fn attach(&mut self) -> Result<(Channel, Directive)> {
        let mut attached = Box::pin(self.attach_as_it_is()).await;
        if attached.as_ref().is_err_and(is_untrusted) && Box::pin(self.ask_for_keys()).await? {
            attached = Box::pin(self.attach_as_it_is()).await;
        }
        if attached.as_ref().is_err_and(|error| !error.is::<Removed>())
            && self.has_certificates_before(self.identity.generation())
        {
            Box::pin(self.renew()).await?;
            attached = Box::pin(self.attach_as_it_is()).await;
        }
        attached
    }

    async fn attach_as_it_is(&mut self) -> Result<(Channel, Directive)> {
        if self.certificates.is_out_of_date() {
            self.renew().await?;
        }
        let mut answer = self.ask_to_attach().await?;
        if matches!(answer, (_, FromControlPlane::NeedsStandby)) {
            self.certify(vec![STANDBY], false).await?;
            answer = self.ask_to_attach().await?;
        }
        match answer {
            (channel, FromControlPlane::Directive(directive)) => Ok((channel, directive)),
            (_, FromControlPlane::Refused(why)) => bail!(sanitize(&why, 1000)),
            _ => bail!("the control plane's answer makes no sense"),
        }
    }

    async fn ask_to_attach(&mut self) -> Result<(Channel, FromControlPlane)> {
        let mut channel = self.dial(self.certificates.all()).await?;
        let (member, held) =
            (self.identity.member.clone(), self.held.as_ref().map(StoredRevision::directive));
        let keys = Some(HeldKeys {
            set: self.identity.key_set.as_ref().map_or(0, KeySet::generation),
            standby_key: self.certificates.standby_digest().filter(|_| !member.is_replica()),
        });
        channel
            .send(&Request::Attach { member, held, table: self.gateway.table_version(), keys })
            .await?;
        loop {
            match timeout(HANDSHAKE_TIMEOUT, channel.receive()).await.context("no answer")?? {
                FromControlPlane::Keys(update) => self.take_keys(update).await?,
                answer => return Ok((channel, answer)),
            }
        }
    }

    async fn follow(&mut self, mut channel: Channel) -> Result<DisconnectReason> {
        self.is_attached = true;
        self.publish();
        self.reports.resend();
        info!(
            "following the control plane at {} over {}",
            self.replicas[0],
            channel.stream.session().group
        );

        let mut addresses = host_addresses();
        let (mut descriptions, mut stopping) =
            (self.gateway.description.clone(), self.gateway.stopping.clone());
        let pauses = self.gateway.pauses.clone();
        let mut ticks = interval_at(Instant::now() + jitter(reports::INTERVAL), reports::INTERVAL);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let (mut told_status, mut told_description) = (None, None);
        let mut table_changes = PendingChanges::default();
        let (mut heard, mut renew_after, mut is_stopping) = (Instant::now(), Instant::now(), false);
        loop {
            let description =
                descriptions.borrow_and_update().clone().map(|description| Description {
                    version: env!("CARGO_PKG_VERSION").to_owned(),
                    certificate_expires: clock::of(self.certificates.expires()),
                    endpoints: self.with_mesh_peers(description.endpoints),
                    addresses: addresses.clone(),
                    enforcement: description.enforcement,
                });
            if let Some(description) = if_changed(&mut told_description, description) {
                channel.send(&FromNode::Description(description)).await?;
            }
            if let Some(status) = if_changed(&mut told_status, self.status()) {
                channel.send(&FromNode::Status(status)).await?;
            }
            if let Some(report) = self.reports.next() {
                channel.send(&FromNode::Report(report)).await?;
            } else if is_stopping && self.reports.is_empty() {
                if self.identity.member.is_replica() {
                    channel.send(&FromNode::Leave).await?;
                    channel.close().await;
                }
                return Ok(DisconnectReason::Stopping);
            }

            let until_renewal =
                self.certificates.renew_at().duration_since(SystemTime::now()).unwrap_or_default();
            tokio::select! {
                message = channel.receive() => {
                    match message? {
                        FromControlPlane::Directive(directive) if !is_stopping => keeping_alive(&mut channel, self.apply_directive(directive)).await?,
                        FromControlPlane::Keys(update) => keeping_alive(&mut channel, self.take_keys(update)).await?,
                        FromControlPlane::Ping(addresses) => {
                            channel.send(&FromNode::Pong).await?;
                            self.update_replicas(addresses).await;
                        }
                        FromControlPlane::Collect(number) => self.reports.end_report(self.revision(), Some(number)),
                        FromControlPlane::Stored => self.reports.stored(),
                        FromControlPlane::Table(update) => {
                            table_changes.extend(update.changes)?;
                            if let Some(end) = update.end {
                                self.gateway.update_table(std::mem::take(&mut table_changes), end);
                            }
                        }
                        FromControlPlane::Rekey => return Ok(DisconnectReason::Rekey),
                        _ => {}
                    }
                    heard = Instant::now();
                }
                _ = ticks.tick() => {
                    anyhow::ensure!(heard.elapsed() < messages::SILENCE_TIMEOUT, "it has been silent for {} seconds", messages::SILENCE_TIMEOUT.as_secs());
                    self.reports.tick(self.revision(), true);
                    addresses = host_addresses();
                    keeping_alive(&mut channel, self.retry()).await?;
                }
                () = sleep_until(renew_after.max(Instant::now() + until_renewal)), if !is_stopping => {
                    match keeping_alive(&mut channel, self.renew()).await {
                        Ok(()) if self.certificates.renew_at() > SystemTime::now() => {}
                        Ok(()) => {
                            warn!("its new certificates are due for renewal already; check this host's clock");
                            renew_after = Instant::now() + reports::INTERVAL;
                        }
                        Err(error) if error.is::<Removed>() => return Err(error),
                        Err(error) => {
                            warn!("can't renew its certificates, and will try again: {error:#}");
                            renew_after = Instant::now() + 2 * reports::INTERVAL;
                        }
                    }
                }
                Ok(()) = descriptions.changed() => {}
                request = pauses.next(), if !is_stopping => return Ok(DisconnectReason::Upgrade(request)),
                _ = async { stopping.wait_for(|stopping| *stopping).await.is_ok() }, if !is_stopping => {
                    is_stopping = true;
                    self.reports.end_report(self.revision(), None);
                }
            }
        }
    }

    /// A pod's settings name no peers, so it tells those that it has reached.
    fn with_mesh_peers(&self, mut endpoints: Vec<Endpoint>) -> Vec<Endpoint> {
        if let Some(outbound) = endpoints.iter_mut().rfind(|one| !one.serves) {
            outbound.peers.extend(self.gateway.mesh_peers());
        }
        endpoints
    }

    async fn update_replicas(&mut self, mut heard: Vec<Address>) {
        heard.truncate(MAX_ADDRESSES);
        let own = self.replicas.first().into_iter().chain(&self.identity.addresses).cloned();
        let all = distinct(own.chain(heard.clone()));
        let has_news = all.iter().any(|address| !self.replicas.contains(address));
        if let Some(folder) = self.kind.folder().filter(|_| has_news).cloned()
            && let Ok(Err(error)) = spawn_blocking(move || folder.store_replicas(&heard)).await
        {
            warn!("can't keep the replicas' addresses for the next start: {error:#}");
        }
        self.replicas = all;
    }
}

/// So that a node that waits for a certificate or its disk isn't taken for one that has vanished.
async fn keeping_alive<T>(channel: &mut Channel, work: impl Future<Output = T>) -> T {
    let mut work = Box::pin(work);
    loop {
        if let Ok(result) = timeout(messages::PROBE_INTERVAL, &mut work).await {
            return result;
        } else if channel.send(&FromNode::Pong).await.is_err() {
            // The next use of the channel fails too.
            return work.await;
        }
    }
}

/// None where a sandbox hides them, and then no flow of this node is proposed.
fn host_addresses() -> Vec<IpAddr> {
    let all = qshield_sys::own_addresses().unwrap_or_default().into_iter();
    all.filter(|ip| can_be_intercepted(*ip)).take(messages::MAX_HOST_ADDRESSES).collect()
}

/// `now`, if it isn't what was last told.
fn if_changed<T: Clone + PartialEq>(told: &mut Option<T>, now: Option<T>) -> Option<T> {
    let now = now.filter(|now| told.as_ref() != Some(now))?;
    Some(told.insert(now).clone())
}

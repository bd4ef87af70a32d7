//! A node's state, and how a revision or a renewal changes it.

use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow, ensure};
use qshield_fleet::member::Member;
use qshield_fleet::names::Labels;
use qshield_fleet::node::messages::{self, Directive, Status};
use qshield_fleet::revision::Verified;
use qshield_fleet::rollout::StoredRevision;
use qshield_fleet::{Address, clock};
use qshield_net::framed::{self, Framed};
use qshield_pki::{CertifiedKey, TrustStore};
use qshield_proxy::node::{FleetConfig, GatewayHandle, NodeStatus, UsageCounters};
use qshield_tls::Policy;
use tokio::task::spawn_blocking;
use tokio::time::Instant;
use tracing::{error, info};

use super::Removed;
use super::enrol::{Enrolment, NodeKind};
use super::reports::ReportQueue;
use crate::dialler::{Channel, Dialler};
use crate::home::certificates::CertificateStore;
use crate::home::folder::{Identity, NodeHome};
use crate::home::revisions::RevisionStore;

pub(super) struct Node<'a> {
    pub(super) identity: Identity,
    pub(super) kind: NodeKind,
    pub(super) gateway: &'a mut GatewayHandle,
    pub(super) certificates: CertificateStore,
    pub(super) reports: ReportQueue,
    /// The one to try, or in use, comes first.
    pub(super) replicas: Vec<Address>,
    pub(super) is_attached: bool,
    /// When its certificates expire, by a clock that doesn't jump.
    pub(super) certified_until: Instant,
    /// Absent only if the stored revision is damaged.
    pub(super) held: Option<StoredRevision>,
    /// A valid revision that couldn't be applied, and is tried again.
    pub(super) wanted: Option<StoredRevision>,
    refused: Option<(u32, String)>,
    enforced: Option<FleetConfig>,
    pub(super) control_roots: Arc<TrustStore>,
}

impl<'a> Node<'a> {
    pub(super) fn new(
        Enrolment { identity, certificates, held, kind }: Enrolment,
        gateway: &'a mut GatewayHandle,
        reports: ReportQueue,
    ) -> Result<Self> {
        let mut replicas =
            kind.folder().map_or(identity.addresses.clone(), |folder| folder.replicas(&identity));
        // So that nodes spread over the replicas.
        let first = usize::from(qshield_pki::random::<1>()?[0]) % replicas.len().max(1);
        replicas.rotate_left(first);
        Ok(Self {
            certified_until: Instant::now() + certificates.time_left(),
            certificates,
            reports,
            control_roots: super::keys::control_trust(&identity)?,
            is_attached: false,
            wanted: None,
            refused: None,
            enforced: None,
            identity,
            kind,
            gateway,
            replicas,
            held,
        })
    }

    pub(super) fn has_started(&self) -> bool {
        self.enforced.is_some()
    }

    pub(super) fn can_start_alone(&self) -> bool {
        self.held.as_ref().is_some_and(|held| self.missing(held).is_empty())
    }

    pub(super) fn revision(&self) -> u32 {
        self.held.as_ref().map_or(0, |held| held.position().revision)
    }

    pub(super) fn status(&self) -> Option<Status> {
        let confirmed = self.held.as_ref().filter(|_| self.has_started())?.position();
        Some(Status { confirmed, refused: self.refused.clone() })
    }

    /// Opens the listeners on the stored revision, unless a newer one has.
    pub(super) async fn start(&mut self) -> Result<()> {
        if self.has_started() {
            return Ok(());
        }
        let held = self.held.clone().with_context(|| {
            let damage = self.kind.folder().map(NodeHome::damaged_revision).unwrap_or_default();
            format!("{damage}, and the control plane gave no other; start the node again once it can reach one")
        })?;
        let number = held.position().revision;
        match self.enforce(held).await {
            Err(error) if !error.is::<Removed>() => {
                Err(error.context(format!("can't start on the fleet's revision {number}")))
            }
            other => other,
        }
    }

    /// Fails only if the node must stop. Any other error becomes a refusal in its status.
    pub(super) async fn apply_directive(&mut self, directive: Directive) -> Result<()> {
        let number = directive.position.revision;
        match self.verify(directive) {
            Ok(wanted) => {
                self.wanted = Some(wanted);
                self.retry().await
            }
            Err(error) => self.refuse(number, error),
        }
    }

    pub(super) async fn retry(&mut self) -> Result<()> {
        let Some(wanted) = self.wanted.clone() else { return Ok(()) };
        let number = wanted.position().revision;
        let Err(error) = self.enforce(wanted).await else {
            (self.wanted, self.refused) = (None, None);
            return Ok(());
        };
        self.refuse(number, error)?;
        // Apply its removals anyway: a full disk mustn't keep a stolen key trusted.
        match self.held.clone().filter(|_| self.has_started()) {
            Some(held) => self.enforce(held).await.or_else(|error| self.refuse(number, error)),
            None => Ok(()),
        }
    }

    fn verify(&self, Directive { position, signed }: Directive) -> Result<StoredRevision> {
        let is_meant = |one: &Arc<Verified>| one.revision.number == position.revision;
        let verified = match signed {
            Some(signed) => {
                Some(Arc::new(signed.verify(&self.identity.revision_keys())?)).filter(is_meant)
            }
            None => self
                .wanted
                .iter()
                .chain(&self.held)
                .map(|known| known.verified.clone())
                .find(is_meant),
        };
        let verified = verified.context("its signed text is missing, or was refused")?;
        ensure!(
            verified.revision.keys.generation >= self.identity.generation(),
            "it is signed with keys that have been replaced"
        );
        let offered = StoredRevision::new(verified, position.step);
        match &self.held {
            Some(held) => held.followed_by(offered),
            None => Ok(offered),
        }
    }

    fn refuse(&mut self, number: u32, error: anyhow::Error) -> Result<()> {
        if error.is::<Removed>() {
            return Err(error);
        }
        let refusal = Some((number, format!("{error:#}")));
        if refusal != self.refused {
            error!("refused revision {number}, so revision {} stays: {error:#}", self.revision());
        }
        self.refused = refusal;
        Ok(())
    }

    pub(super) async fn enforce(&mut self, held: StoredRevision) -> Result<()> {
        let is_new = self.held.as_ref().is_none_or(|old| old.position() != held.position());
        let (revisions, stored) = (self.kind.revisions().filter(|_| is_new), held.clone());
        let stage = move || revisions.map_or(Ok(()), |revisions| revisions.stage(&stored));
        let (revision, member) = (&held.verified.revision, &self.identity.member);
        if revision.has_removed(member.node_id()) {
            let removed = Removed(format!("{} was removed from the fleet", member.listed_name()));
            return Err(match self.write_revisions(&held, RevisionStore::reset).await {
                Ok(()) => removed.into(),
                Err(error) => error.context(removed),
            });
        }

        let missing = self.missing(&held);
        let issuing = revision.keys.issuing();
        if self.has_certificates_before(issuing) {
            let needs = revision.needs(member, held.step);
            self.certify(needs, true).await.context("can't get certificates from the new CAs")?;
            ensure!(
                !self.has_certificates_before(issuing),
                "the control plane still issues from the old CAs"
            );
        } else if !missing.is_empty() {
            self.certify(missing, false)
                .await
                .context("can't get the certificates that it needs")?;
        }
        let mut fleet_config = fleet_config(
            &held,
            self.wanted.as_ref(),
            &self.identity.member,
            &self.certificates,
            self.reports.usage.clone(),
        )?;
        fleet_config.at_once &= is_new;
        if revision.number != self.revision() {
            self.reports.end_report_if_used(self.revision());
        }
        let (should_log, policy) = (is_new || !self.has_started(), fleet_config.policy.clone());
        // A reload has every open connection checked again, so skip it if nothing changes here.
        let is_alike = self.enforced.as_ref().is_some_and(|old| old.is_like(&fleet_config));
        let mut result = if is_alike && !fleet_config.at_once {
            spawn_blocking(stage).await?
        } else {
            let snapshot = self.snapshot(&held, fleet_config.at_once)?;
            self.gateway.enforce(fleet_config.clone(), snapshot, stage).await
        };
        if result.is_ok() {
            // Even if the commit fails, so that `retry` then puts the earlier revision back.
            self.enforced = Some(fleet_config);
            if is_new {
                result = self.write_revisions(&held, RevisionStore::commit).await;
            }
        }
        if let Some(old) = self.held.as_ref().filter(|_| is_new && result.is_err()) {
            // If this fails too, a start passes over what is only staged.
            let _ = self.write_revisions(old, RevisionStore::reset).await;
        }
        result?;
        if should_log {
            info!(
                "on revision {} ({}), policy {}",
                revision.number,
                held.step.name(),
                policy.name()
            );
        }
        self.held = Some(held);
        self.publish();
        Ok(())
    }

    async fn write_revisions(
        &self,
        held: &StoredRevision,
        write: fn(&RevisionStore, &StoredRevision) -> Result<()>,
    ) -> Result<()> {
        let Some(revisions) = self.kind.revisions() else { return Ok(()) };
        let held = held.clone();
        spawn_blocking(move || write(&revisions, &held)).await?
    }

    pub(super) async fn dial(&self, credentials: Vec<CertifiedKey>) -> Result<Channel> {
        let channel =
            |held: &StoredRevision| held.verified.revision.channel_for(self.labels(), held.step);
        let policy = self.held.as_ref().map_or_else(|| Policy::control_channel([]), channel);
        let dialler =
            Dialler::new(policy, self.control_roots.clone(), credentials, &[messages::ALPN])?;
        let address = self.replicas.first().context("no control plane's address is known")?;
        Ok(Framed::new(dialler.dial(address).await?, framed::MAX_BYTES))
    }

    pub(super) fn publish(&self) {
        let Some((held, fleet_config)) = self.held.as_ref().zip(self.enforced.as_ref()) else {
            return;
        };
        self.gateway.publish(NodeStatus {
            name: self.identity.member.name.clone(),
            instance: self.identity.member.node_id().instance(),
            revision: held.position().revision,
            step: held.step.name(),
            policy: fleet_config.policy.name().to_owned(),
            control_plane: self
                .replicas
                .first()
                .filter(|_| self.is_attached)
                .map(ToString::to_string),
            certificate_expires: self.certificates.expires(),
        });
    }

    fn labels(&self) -> &Labels {
        &self.identity.member.labels
    }
}

/// Absent if the node couldn't start on what it has stored without the control plane.
pub(super) fn stored_config(folder: &NodeHome) -> Result<Option<FleetConfig>> {
    let identity = folder.identity()?;
    let certificates = CertificateStore::load(folder, &identity.member)?;
    let (_, held) = RevisionStore::open(folder, &identity);
    Ok(held.and_then(|held| {
        fleet_config(&held, None, &identity.member, &certificates, Arc::default()).ok()
    }))
}

pub(super) fn fleet_config(
    held: &StoredRevision,
    refused: Option<&StoredRevision>,
    member: &Member,
    certificates: &CertificateStore,
    usage: Arc<UsageCounters>,
) -> Result<FleetConfig> {
    let revision = &held.verified.revision;
    let node_policy = revision.node_policy(&member.labels, held.step);
    let removed = [held].into_iter().chain(refused).flat_map(|one| &one.verified.revision.removed);
    let removed = removed.map(|(node_id, time)| Ok((node_id.parse()?, clock::system_time(*time))));
    let credential = |algorithm| {
        let own = certificates
            .get(algorithm)
            .ok_or_else(|| anyhow!("no {algorithm} certificate is here"))?;
        Ok(revision.chained(own, held.step, SystemTime::now()).unwrap_or_else(|| own.clone()))
    };
    Ok(FleetConfig {
        credentials: node_policy.certificates.into_iter().map(credential).collect::<Result<_>>()?,
        policy: Arc::new(node_policy.policy),
        trust: Arc::new(certificates.trust(revision)?.without(removed.collect::<Result<_>>()?)),
        // Orders are for the addresses of the single node that may share its name.
        orders: if member.is_replica() {
            Default::default()
        } else {
            revision.orders(&member.name, held.step)?
        },
        at_once: revision.at_once,
        usage,
    })
}

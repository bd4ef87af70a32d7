//! A node's state, and how a revision or a renewal changes it.

use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow, bail};
use qshield_base::text::sanitize;
use qshield_crypto::SigningKey;
use qshield_fleet::names::{Labels, Member};
use qshield_fleet::node::messages::{
    self, Directive, FromControlPlane, HANDSHAKE_TIMEOUT, Proof, Request, Status,
};
use qshield_fleet::revision::Verified;
use qshield_fleet::rollout::StoredRevision;
use qshield_fleet::rules::{Algorithms, STANDBY};
use qshield_fleet::{Address, clock};
use qshield_net::framed::{self, Framed};
use qshield_pki::{Certificate, CertifiedKey, TrustStore};
use qshield_proxy::node::{FleetConfig, GatewayHandle, NodeStatus, UsageCounters};
use qshield_tls::Policy;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tracing::{error, info, warn};

use super::Removed;
use super::reports::ReportQueue;
use crate::dialler::{Channel, Dialler};
use crate::home::certificates::{self, CertificateStore};
use crate::home::folder::{Identity, NodeHome};
use crate::home::revisions::RevisionStore;

pub(super) struct Node<'a> {
    pub(super) identity: Identity,
    pub(super) folder: NodeHome,
    pub(super) gateway: &'a mut GatewayHandle,
    pub(super) certificates: CertificateStore,
    pub(super) reports: ReportQueue,
    /// The one to try, or in use, comes first.
    pub(super) replicas: Vec<Address>,
    pub(super) is_attached: bool,
    /// Absent only if the stored revision is damaged.
    pub(super) held: Option<StoredRevision>,
    /// A valid revision that couldn't be applied, and is tried again.
    pub(super) wanted: Option<StoredRevision>,
    refused: Option<(u32, String)>,
    enforced: Option<FleetConfig>,
    revisions: RevisionStore,
    control_roots: Arc<TrustStore>,
}

impl<'a> Node<'a> {
    pub(super) fn open(
        folder: NodeHome,
        gateway: &'a mut GatewayHandle,
        reports: ReportQueue,
    ) -> Result<Self> {
        let identity = folder.identity()?;
        let certificates = CertificateStore::load(&folder, &identity.member)?;
        let (revisions, held) = RevisionStore::open(&folder, &identity.revision_key);
        match held.as_ref().map(|held| revisions.reset(held)) {
            Some(Ok(())) => {}
            Some(Err(error)) => warn!("can't repair the stored revision's second copy: {error:#}"),
            None => warn!("{}; waiting for the control plane", folder.damaged_revision()),
        }
        let roots = Certificate::parse_all(identity.control_roots.as_bytes())
            .map_err(anyhow::Error::msg)?;
        let mut replicas = folder.replicas(&identity);
        // So that nodes spread over the replicas.
        let first = usize::from(qshield_pki::random::<1>()?[0]) % replicas.len().max(1);
        replicas.rotate_left(first);
        Ok(Self {
            certificates,
            reports,
            control_roots: Arc::new(TrustStore::of("the control plane's CAs", roots)),
            is_attached: false,
            wanted: None,
            refused: None,
            enforced: None,
            identity,
            folder,
            gateway,
            replicas,
            held,
            revisions,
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
            let damage = self.folder.damaged_revision();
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
                Some(Arc::new(signed.verify(&self.identity.revision_key)?)).filter(is_meant)
            }
            None => self
                .wanted
                .iter()
                .chain(&self.held)
                .map(|known| known.verified.clone())
                .find(is_meant),
        };
        let verified = verified.context("its signed text is missing, or was refused")?;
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

    async fn enforce(&mut self, held: StoredRevision) -> Result<()> {
        let is_new = self.held.as_ref().is_none_or(|old| old.position() != held.position());
        let (revisions, stored) = (self.revisions.clone(), held.clone());
        let stage = move || if is_new { revisions.stage(&stored) } else { Ok(()) };
        let (revision, name) = (&held.verified.revision, &self.identity.member.name);
        if revision.removed.contains_key(&self.identity.member.node_id().to_string()) {
            let removed = Removed(format!("{name} was removed from the fleet"));
            return Err(match self.write_revisions(&held, RevisionStore::reset).await {
                Ok(()) => removed.into(),
                Err(error) => error.context(removed),
            });
        }

        let missing = self.missing(&held);
        if !missing.is_empty() {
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
        // Skip the reload if the revision changes nothing here, since a reload ends every session ticket.
        let is_alike = self.enforced.as_ref().is_some_and(|old| old.is_like(&fleet_config));
        let mut result = if is_alike && !fleet_config.at_once {
            spawn_blocking(stage).await?
        } else {
            self.gateway.enforce(fleet_config.clone(), stage).await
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
        let (revisions, held) = (self.revisions.clone(), held.clone());
        spawn_blocking(move || write(&revisions, &held)).await?
    }

    /// Gets new keys certified, and puts them to use.
    pub(super) async fn renew(&mut self) -> Result<()> {
        let needs = |held: &StoredRevision| held.verified.revision.needs(self.labels(), held.step);
        self.certify(self.held.as_ref().map_or(vec![STANDBY], needs), true).await?;
        info!(
            "renewed its certificates until {}",
            clock::date(clock::of(self.certificates.expires()))
        );
        match self.held.clone().filter(|_| self.has_started()) {
            Some(held) => self.enforce(held).await,
            None => Ok(()),
        }
    }

    pub(super) fn has_expired(&self) -> bool {
        self.certificates.expires() <= SystemTime::now()
    }

    /// Any certificate comes with the CAs, so a missing CA counts as a missing standby.
    fn missing(&self, held: &StoredRevision) -> Algorithms {
        let revision = &held.verified.revision;
        let mut needs = revision.needs(self.labels(), held.step);
        needs.retain(|one| {
            self.certificates.get(one).is_none()
                || (*one == STANDBY && !self.certificates.has_roots(revision))
        });
        needs
    }

    async fn certify(&mut self, algorithms: Algorithms, is_renewal: bool) -> Result<()> {
        let keys =
            algorithms.into_iter().map(SigningKey::generate_for).collect::<Result<Vec<_>, _>>()?;
        let expired = self.certificates.get(STANDBY).filter(|_| self.has_expired()).cloned();
        let shown = match self.certificates.get(STANDBY) {
            _ if expired.is_some() => Vec::new(),
            Some(standby) if keys.iter().any(|key| key.algorithm() == STANDBY) => {
                vec![standby.clone()]
            }
            _ => self.certificates.all(),
        };
        let mut channel = self.dial(shown).await?;
        let proof = match expired {
            Some(credential) => {
                let (certificate, binding) =
                    (credential.chain_pem()?, messages::renewal_binding(&channel.stream)?);
                let signature = spawn_blocking(move || credential.key().sign(&binding)).await??;
                Some(Proof { certificate, signature })
            }
            None => None,
        };
        let has_proof = proof.is_some();
        channel
            .send(&Request::Certify {
                keys: keys.iter().map(certificates::public).collect(),
                proof,
            })
            .await?;
        let issued =
            match timeout(HANDSHAKE_TIMEOUT, channel.receive()).await.context("no answer")?? {
                FromControlPlane::Issued(issued) => issued,
                FromControlPlane::Refused(why) if has_proof && !self.has_started() => {
                    bail!(Removed(sanitize(&why, 1000)))
                }
                FromControlPlane::Refused(why) => bail!(sanitize(&why, 1000)),
                _ => bail!("the control plane's answer makes no sense"),
            };
        let (mut certificates, folder, member) =
            (self.certificates.clone(), self.folder.clone(), self.identity.member.clone());
        let listed: Vec<String> = self
            .held
            .iter()
            .chain(&self.wanted)
            .flat_map(|one| one.verified.revision.roots.clone())
            .collect();
        let store = move || {
            certificates.add_roots(&folder, &issued.roots, |digest| listed.contains(digest))?;
            certificates.add(&folder, &member, keys, &issued.certificates, is_renewal)
        };
        self.certificates = spawn_blocking(store).await??;
        Ok(())
    }

    pub(super) async fn dial(&self, credentials: Vec<CertifiedKey>) -> Result<Channel> {
        let channel =
            |held: &StoredRevision| held.verified.revision.channel_for(self.labels(), held.step);
        let policy = self.held.as_ref().map_or_else(|| Policy::control_channel([]), channel);
        let dialler =
            Dialler::new(policy, self.control_roots.clone(), credentials, messages::ALPN)?;
        let address = self.replicas.first().context("no control plane's address is known")?;
        Ok(Framed::new(dialler.dial(address).await?, framed::MAX_BYTES))
    }

    pub(super) fn publish(&self) {
        let Some((held, fleet_config)) = self.held.as_ref().zip(self.enforced.as_ref()) else {
            return;
        };
        self.gateway.publish(NodeStatus {
            name: self.identity.member.name.clone(),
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
    let (_, held) = RevisionStore::open(folder, &identity.revision_key);
    Ok(held.and_then(|held| {
        fleet_config(&held, None, &identity.member, &certificates, Arc::default()).ok()
    }))
}

fn fleet_config(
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
        certificates
            .get(algorithm)
            .cloned()
            .ok_or_else(|| anyhow!("no {algorithm} certificate is here"))
    };
    Ok(FleetConfig {
        credentials: node_policy.certificates.into_iter().map(credential).collect::<Result<_>>()?,
        policy: Arc::new(node_policy.policy),
        trust: Arc::new(certificates.trust(revision)?.without(removed.collect::<Result<_>>()?)),
        orders: revision.orders(&member.name, held.step)?,
        at_once: revision.at_once,
        usage,
    })
}

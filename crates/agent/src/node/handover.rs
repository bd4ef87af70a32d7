//! A node's state as it passes between the processes of an upgrade. They may be different releases,
//! so these fields are part of the handover protocol and its version.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use qshield_crypto::SigningKey;
use qshield_fleet::Address;
use qshield_fleet::node::messages::Directive;
use qshield_fleet::rollout::StoredRevision;
use qshield_pki::key_pem;
use qshield_proxy::node::{FleetConfig, GatewayHandle, Handover, PauseRequest, Snapshot};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::enrol::{Enrolment, NodeKind};
use super::reports::{ReportQueue, UnsentReports};
use super::state::{Node, fleet_config};
use crate::home::certificates::{CertificateStore, ExportedCertificates};
use crate::home::folder::{Identity, NodeHome};
use crate::home::revisions::RevisionStore;

/// What any process needs in order to enforce the fleet's settings.
#[derive(Deserialize, Serialize)]
struct Enforced {
    identity: Identity,
    certificates: ExportedCertificates,
    held: Directive,
    /// A revision that couldn't be applied. Its removals count all the same.
    wanted: Option<Directive>,
    at_once: bool,
}

/// What only the process that follows the control plane needs.
#[derive(Deserialize, Serialize)]
struct Whole {
    enforced: Enforced,
    /// A replica's, as PEM.
    renewal_key: Option<Zeroizing<String>>,
    control_planes: Vec<Address>,
    reports: UnsentReports,
}

impl<'a> Node<'a> {
    /// For the old processes.
    pub(super) fn snapshot(&self, held: &StoredRevision, at_once: bool) -> Result<Snapshot> {
        encode(&self.enforced_with(held, at_once)?)
    }

    /// Says whether a new process has taken over. Call it with no channel to the control plane open,
    /// which would take the two processes for copies of one node.
    pub(super) async fn hand_over(
        &mut self,
        request: PauseRequest,
        lock: Option<&OwnedFd>,
    ) -> bool {
        self.is_attached = false;
        self.publish();
        self.reports.end_report(self.revision(), None);
        request.hand_over(self.handover(lock), read_snapshot).await
    }

    /// Returns once the gateway serves in place of the old process.
    pub(super) async fn take_over(
        snapshot: &Snapshot,
        home: Option<&Path>,
        gateway: &'a mut GatewayHandle,
    ) -> Result<Self> {
        let Whole { enforced, renewal_key, control_planes, reports } = decode(snapshot)?;
        let (certificates, held, wanted) = enforced.open()?;
        let identity = enforced.identity;
        let kind = match renewal_key {
            Some(pem) => {
                NodeKind::Replica { renewal_key: Arc::new(SigningKey::import(pem.as_bytes())?) }
            }
            None => {
                let folder = NodeHome::of(home.context("a node needs a home")?);
                let (revisions, _) = RevisionStore::open(&folder, &identity);
                NodeKind::Single { folder, revisions }
            }
        };
        let enrolment = Enrolment { identity, certificates, held: Some(held), kind };
        let mut node = Self::new(enrolment, gateway, ReportQueue::resume(reports))?;
        (node.replicas, node.wanted) = (control_planes, wanted);
        node.start().await?;
        Ok(node)
    }

    fn handover(&self, lock: Option<&OwnedFd>) -> Result<Handover> {
        let renewal_key = match &self.kind {
            NodeKind::Replica { renewal_key } => Some(key_pem(renewal_key)?),
            NodeKind::Single { .. } => None,
        };
        let whole = Whole {
            enforced: self
                .enforced_with(self.held.as_ref().context("it has no revision")?, false)?,
            renewal_key,
            control_planes: self.replicas.clone(),
            reports: self.reports.unsent(),
        };
        Ok(Handover { snapshot: encode(&whole)?, lock: lock.map(OwnedFd::try_clone).transpose()? })
    }

    fn enforced_with(&self, held: &StoredRevision, at_once: bool) -> Result<Enforced> {
        let wanted = self.wanted.as_ref().filter(|wanted| wanted.position() != held.position());
        Ok(Enforced {
            identity: self.identity.clone(),
            certificates: self.certificates.export()?,
            held: held.directive(),
            wanted: wanted.map(StoredRevision::directive),
            at_once,
        })
    }
}

impl Enforced {
    fn open(&self) -> Result<(CertificateStore, StoredRevision, Option<StoredRevision>)> {
        let verify = |Directive { position, signed }: &Directive| {
            let verified = signed
                .clone()
                .context("no revision came")?
                .verify(&self.identity.revision_keys())?;
            anyhow::Ok(StoredRevision::new(Arc::new(verified), position.step))
        };
        let wanted = self.wanted.as_ref().map(verify).transpose()?;
        Ok((CertificateStore::import(&self.certificates)?, verify(&self.held)?, wanted))
    }
}

/// The gateway puts its own counters in.
fn read_snapshot(snapshot: &Snapshot) -> Result<FleetConfig> {
    let enforced: Enforced = decode(snapshot)?;
    let ((certificates, held, wanted), member) = (enforced.open()?, &enforced.identity.member);
    let config = fleet_config(&held, wanted.as_ref(), member, &certificates, Arc::default())?;
    Ok(FleetConfig { at_once: enforced.at_once, ..config })
}

fn encode(state: &impl Serialize) -> Result<Snapshot> {
    Ok(Snapshot(serde_json::to_string(state)?.into()))
}

fn decode<'a, T: Deserialize<'a>>(Snapshot(json): &'a Snapshot) -> Result<T> {
    // The parser's own words could quote a key.
    serde_json::from_str(json).ok().context("this release can't read the other process's state")
}

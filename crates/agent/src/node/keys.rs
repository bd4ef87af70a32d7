//! Following a rotation of the fleet's keys.

use std::sync::Arc;

use anyhow::{Context, Result};
use qshield_fleet::keys::KeyUpdate;
use qshield_pki::{Certificate, TrustStore};
use tokio::task::spawn_blocking;
use tracing::info;

use super::state::Node;
use crate::dialler::fetch_keys;
use crate::home::folder::Identity;

impl Node<'_> {
    /// For a control plane whose certificate it doesn't trust. Says whether there were newer keys.
    pub(super) async fn ask_for_keys(&mut self) -> Result<bool> {
        let Some(address) = self.replicas.first() else { return Ok(false) };
        match fetch_keys(address).await {
            Ok(update) if self.identity.updated(&update).is_some() => {
                self.take_keys(update).await.map(|()| true)
            }
            _ => Ok(false),
        }
    }

    pub(super) async fn take_keys(&mut self, update: KeyUpdate) -> Result<()> {
        let identity = self
            .identity
            .updated(&update)
            .context("it offers keys that the fleet's root key didn't sign")?;
        let (mut certificates, folder, listed) =
            (self.certificates.clone(), self.kind.folder().cloned(), self.listed_roots(&identity));
        let trust = control_trust(&identity)?;
        let store = move || {
            certificates.forget_roots(|digest| listed.contains(digest));
            certificates
                .add_roots(folder.as_ref(), &update.node_roots, |digest| listed.contains(digest))?;
            folder.map(|folder| folder.store_identity(&identity)).transpose()?;
            anyhow::Ok((certificates, identity))
        };
        (self.certificates, self.identity) =
            spawn_blocking(store).await?.context("can't store the fleet's new keys")?;
        self.control_roots = trust;
        info!(
            "took generation {} of the fleet's keys, which its root key signed",
            self.identity.generation()
        );
        Ok(())
    }

    /// Digests of the CAs that a revision or the root key vouches for.
    pub(super) fn listed_roots(&self, identity: &Identity) -> Vec<String> {
        let by_revisions =
            self.held.iter().chain(&self.wanted).flat_map(|one| &one.verified.revision.roots);
        by_revisions
            .chain(identity.key_set.iter().flat_map(|set| &set.node_roots))
            .cloned()
            .collect()
    }

    pub(super) fn has_certificates_before(&self, generation: u32) -> bool {
        generation > 1
            && self
                .certificates
                .all()
                .iter()
                .any(|one| self.identity.generation_of(one) < generation)
    }
}

pub(super) fn control_trust(identity: &Identity) -> Result<Arc<TrustStore>> {
    let roots =
        Certificate::parse_all(identity.control_roots.as_bytes()).map_err(anyhow::Error::msg)?;
    Ok(Arc::new(TrustStore::of("the control plane's CAs", roots)))
}

//! The Secret through which a control plane's replicas share their key folder.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::Api;
use kube::api::PostParams;

use super::{Cluster, ask};

pub struct KeysSecret {
    api: Api<Secret>,
    name: String,
    secret: Secret,
}

impl Cluster {
    /// It must exist, since RBAC can't limit the right to create Secrets to one name.
    pub async fn keys_secret(&self, name: &str) -> Result<KeysSecret> {
        let api = Api::default_namespaced(self.client.clone());
        let secret = ask(api.get(name)).await.with_context(|| {
            format!(
                "can't read the Secret {}/{name}; create it, empty",
                self.client.default_namespace()
            )
        })?;
        Ok(KeysSecret { api, name: name.to_owned(), secret })
    }
}

impl KeysSecret {
    /// Each file's name and contents.
    pub fn files(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.secret.data.iter().flatten().map(|(name, bytes)| (name.as_str(), &bytes.0[..]))
    }

    /// Fails if anyone has changed the Secret since it was read.
    pub async fn fill(mut self, files: BTreeMap<String, Vec<u8>>) -> Result<()> {
        self.secret.data =
            Some(files.into_iter().map(|(name, bytes)| (name, ByteString(bytes))).collect());
        let stored = ask(self.api.replace(&self.name, &PostParams::default(), &self.secret)).await;
        stored
            .map(drop)
            .with_context(|| format!("can't store the keys in the Secret {}", self.name))
    }
}

//! The custom resources ClusterMeshPolicy and MeshPolicy: reading them, and writing their status.

use std::collections::{BTreeMap, HashMap};
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::StreamExt;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams};
use kube::runtime::watcher;
use kube::{Api, ResourceExt};
use qshield_base::text::sanitize;
use qshield_fleet::clock;
use qshield_fleet::revision::Step;
use qshield_tls::Policy;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::cluster::{Cluster, PAGE_SIZE, ask};
use crate::names::GROUP;

const CLUSTER_KIND: (&str, &str) = ("ClusterMeshPolicy", "clustermeshpolicies");
const NAMESPACED_KIND: (&str, &str) = ("MeshPolicy", "meshpolicies");
const CLUSTER_POLICY_NAME: &str = "default";
const RETRY_PAUSE: Duration = Duration::from_secs(2);
const MAX_SELECTOR_LABELS: usize = 16;
/// More than can be in force, so that those past that limit get a status.
const MAX_READ_PER_NAMESPACE: usize = 16;
/// The cluster's policy isn't looked at meanwhile.
const LIST_TIMEOUT: Duration = Duration::from_secs(30);

pub struct PolicyResource {
    /// Absent for the cluster's.
    pub namespace: Option<String>,
    pub name: String,
    pub uid: String,
    pub generation: i64,
    pub spec: Result<PolicySpec, String>,
    status: Value,
}

pub struct PolicySpec {
    pub policy: Policy,
    pub selector: BTreeMap<String, String>,
    pub cut_off: bool,
    pub force: bool,
    pub now: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Fields {
    policy: String,
    key_exchange: Option<Value>,
    signatures: Option<Value>,
    cipher_suites: Option<Value>,
    drain: Option<Value>,
    selector: Selector,
    cut_off: bool,
    force: bool,
    now: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
struct Selector {
    match_labels: BTreeMap<String, String>,
}

#[derive(Clone, Serialize)]
pub struct PolicyStatus {
    pub phase: Phase,
    pub step: Option<Step>,
    pub message: String,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
pub enum Phase {
    Active,
    RollingOut,
    Pending,
    Blocked,
    Invalid,
    Overridden,
}

impl Cluster {
    /// Read anew each time, so that a replica with a slow watch doesn't bring an old policy back.
    pub async fn cluster_policies(&self) -> Result<Vec<PolicyResource>> {
        self.list_policies(CLUSTER_KIND, |_| true).await
    }

    /// Each namespace's first few by name, and any other that is in force.
    pub async fn namespace_policies(
        &self,
        is_in_force: impl Fn(&PolicyResource) -> bool,
    ) -> Result<Vec<PolicyResource>> {
        let mut counts = HashMap::<_, usize>::new();
        let listed = self.list_policies(NAMESPACED_KIND, |one| {
            let count = counts.entry(one.namespace.clone()).or_default();
            *count += 1;
            *count <= MAX_READ_PER_NAMESPACE || is_in_force(one)
        });
        let listed = timeout(LIST_TIMEOUT, listed).await.ok();
        listed.context("listing the MeshPolicies takes too long; delete some")?
    }

    async fn list_policies(
        &self,
        kind: (&str, &str),
        mut is_kept: impl FnMut(&PolicyResource) -> bool,
    ) -> Result<Vec<PolicyResource>> {
        let (api, mut all) = (self.policy_api(kind, None), Vec::new());
        let mut params = ListParams::default().limit(PAGE_SIZE);
        loop {
            let page = ask(api.list(&params)).await?;
            all.extend(page.items.into_iter().map(PolicyResource::of).filter(&mut is_kept));
            params.continue_token = page.metadata.continue_.filter(|next| !next.is_empty());
            if params.continue_token.is_none() {
                return Ok(all);
            }
        }
    }

    /// Says when they may have changed. It never returns, and leaves errors for the next list to find.
    pub async fn watch_policies(&self, changed: &Notify) {
        let watch = async |kind| {
            let config = watcher::Config::default().page_size(PAGE_SIZE);
            let mut events = pin!(watcher::watcher(self.policy_api(kind, None), config));
            while let Some(event) = events.next().await {
                match event {
                    Ok(_) => changed.notify_one(),
                    Err(_) => tokio::time::sleep(RETRY_PAUSE).await,
                }
            }
        };
        tokio::join!(watch(CLUSTER_KIND), watch(NAMESPACED_KIND));
    }

    pub async fn set_status(&self, resource: &PolicyResource, status: &PolicyStatus) -> Result<()> {
        let (old, ready) =
            (&resource.status, if status.phase == Phase::Active { "True" } else { "False" });
        let mut new = json!(status);
        new["observedGeneration"] = resource.generation.into();
        if new.as_object().into_iter().flatten().all(|(key, value)| old[key] == *value) {
            return Ok(());
        }
        let since = match &old["conditions"][0] {
            condition if condition["status"] == ready => condition["lastTransitionTime"].clone(),
            _ => clock::date(clock::now()).into(),
        };
        new["conditions"] = json!([{
            "type": "Ready", "status": ready, "reason": status.phase, "message": status.message,
            "observedGeneration": resource.generation, "lastTransitionTime": since,
        }]);
        let kind = if resource.namespace.is_some() { NAMESPACED_KIND } else { CLUSTER_KIND };
        // With the UID, it can't land on a new resource that has the same name.
        let patch = Patch::Merge(json!({ "metadata": { "uid": resource.uid }, "status": new }));
        let api = self.policy_api(kind, resource.namespace.as_deref());
        ask(api.patch_status(&resource.name, &PatchParams::default(), &patch)).await.map(drop)
    }

    fn policy_api(
        &self,
        (kind, plural): (&str, &str),
        namespace: Option<&str>,
    ) -> Api<DynamicObject> {
        let resource = ApiResource::from_gvk_with_plural(
            &GroupVersionKind::gvk(GROUP, "v1alpha1", kind),
            plural,
        );
        match namespace {
            Some(namespace) => Api::namespaced_with(self.client.clone(), namespace, &resource),
            None => Api::all_with(self.client.clone(), &resource),
        }
    }
}

impl PolicyResource {
    fn of(mut object: DynamicObject) -> Self {
        let (namespace, name) = (object.namespace(), object.name_any());
        let spec = match &namespace {
            None if name != CLUSTER_POLICY_NAME => {
                Err(format!("a cluster has one policy, named {CLUSTER_POLICY_NAME}"))
            }
            _ => Fields::deserialize(&object.data["spec"])
                .map_err(|error| error.to_string())
                .and_then(Fields::check)
                .map_err(|why| sanitize(&why, 2000)),
        };
        let status = object.data.get_mut("status").map(Value::take).unwrap_or_default();
        let (uid, generation) =
            (object.uid().unwrap_or_default(), object.metadata.generation.unwrap_or(0));
        Self { namespace, name, uid, generation, spec, status }
    }
}

impl Fields {
    fn check(self) -> Result<PolicySpec, String> {
        let Self { cut_off, force, now, selector: Selector { match_labels: selector }, .. } = self;
        let is_plain = |text: &String| {
            text.len() <= 317
                && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_./".contains(&byte))
        };
        if selector.len() > MAX_SELECTOR_LABELS
            || !selector.keys().chain(selector.values()).all(is_plain)
        {
            return Err(format!(
                "`matchLabels` takes up to {MAX_SELECTOR_LABELS} labels, as a pod has them"
            ));
        }
        let mut policy = Policy::named(&self.policy)?;
        let changes = [
            ("key_exchange", self.key_exchange),
            ("signatures", self.signatures),
            ("cipher_suites", self.cipher_suites),
            ("drain", self.drain),
        ];
        if changes.iter().any(|(_, value)| value.is_some()) {
            let mut fields = json!(policy);
            fields["name"] = format!("custom-{}", policy.name()).into();
            // Sidecars speak only to each other.
            fields["min_version"] = "TLSv1.3".into();
            changes
                .into_iter()
                .for_each(|(key, value)| value.into_iter().for_each(|value| fields[key] = value));
            policy = Policy::deserialize(fields).map_err(|error| error.to_string())?;
        }
        Ok(PolicySpec { policy, selector, cut_off, force, now })
    }
}

#[cfg(feature = "fuzzing")]
pub fn fuzz_resource(json: &[u8]) {
    let _ = serde_json::from_slice(json).map(PolicyResource::of);
}

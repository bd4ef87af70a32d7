//! Bringing a running workload into the mesh, without cutting off its other clients.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams};
use kube::core::Selector;
use kube::{Api, Client};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::cluster::{ask, count_by_sidecar};
use crate::inject::check_pod;
use crate::names::{CLEARTEXT_PORTS, MESH_LABEL};
use crate::workload::Workload;

const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// A workload that can be meshed. Nothing has been changed yet.
pub struct Migration {
    client: Client,
    api: Api<DynamicObject>,
    pub workload: Workload,
    /// For its pods' template. Absent if that needs no change.
    metadata: Option<Value>,
    /// The annotation's value afterwards.
    pub cleartext_ports: String,
    selector: Selector,
}

impl Migration {
    /// Its ports go on admitting cleartext: `port`, those that it declares, and those that Services lead to.
    pub async fn plan(client: &Client, workload: Workload, port: Option<u16>) -> Result<Self> {
        let Workload { namespace, kind, name } = &workload;
        let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("apps", "v1", kind));
        let api = Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &resource);
        let spec =
            ask(api.get(name)).await.with_context(|| workload.to_string())?.data["spec"].take();
        let (template, own) = (&spec["template"], &spec["template"]["metadata"]);
        ensure!(
            own["labels"][MESH_LABEL] != "disabled",
            "{workload} has the label {MESH_LABEL}=disabled; remove that first"
        );
        check_pod(&template["spec"])
            .map_err(anyhow::Error::msg)
            .with_context(|| workload.to_string())?;
        let selector = LabelSelector::deserialize(&spec["selector"])?.try_into()?;

        let is_meshed = own["labels"][MESH_LABEL] == "enabled"
            || matches!(count_by_sidecar(client, namespace, &selector).await?, (0, 1..));
        let cleartext_ports = match own["annotations"][CLEARTEXT_PORTS].as_str() {
            Some(chosen) => chosen.to_owned(),
            None if is_meshed => String::new(),
            None => {
                let ports = ports_in_use(client, namespace, template)
                    .await?
                    .into_iter()
                    .chain(port.map(i64::from));
                Vec::from_iter(BTreeSet::from_iter(ports).iter().map(i64::to_string)).join(",")
            }
        };
        let annotations =
            json!({ CLEARTEXT_PORTS: Some(&cleartext_ports).filter(|ports| !ports.is_empty()) });
        let metadata = (!is_meshed)
            .then(|| json!({ "labels": { MESH_LABEL: "enabled" }, "annotations": annotations }));
        Ok(Self { client: client.clone(), api, workload, metadata, cleartext_ports, selector })
    }

    /// Returns once all of its pods have a sidecar and are ready. It is safe to repeat.
    pub async fn run(&self, time_limit: Duration) -> Result<()> {
        let (Self { client, api, workload, .. }, deadline) = (self, Instant::now() + time_limit);
        if let Some(metadata) = &self.metadata {
            let patch = Patch::Merge(json!({ "spec": { "template": { "metadata": metadata } } }));
            ask(api.patch(&workload.name, &PatchParams::default(), &patch))
                .await
                .with_context(|| workload.to_string())?;
        }
        loop {
            let object = ask(api.get(&workload.name)).await?;
            let (spec, status) = (&object.data["spec"], &object.data["status"]);
            let count =
                |fields: [&Value; 2]| fields.into_iter().find_map(Value::as_u64).unwrap_or(0);
            let wanted = count([&spec["replicas"], &status["desiredNumberScheduled"]]);
            let ready = count([&status["readyReplicas"], &status["numberReady"]]);
            let (without, with) =
                count_by_sidecar(client, &workload.namespace, &self.selector).await?;
            let is_observed = status["observedGeneration"].as_i64() >= object.metadata.generation;
            if is_observed && without == 0 && ready.min(with) >= wanted {
                return Ok(());
            } else if Instant::now() >= deadline {
                bail!(
                    "{workload} is labelled, but {without} of its pods have no sidecar and {ready} of {wanted} are ready; \
                     see its events with `kubectl describe`, and repeat this command to go on"
                );
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}

async fn ports_in_use(client: &Client, namespace: &str, template: &Value) -> Result<Vec<i64>> {
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let containers =
        [items(&template["spec"]["containers"]), items(&template["spec"]["initContainers"])]
            .concat();
    let declared = containers
        .iter()
        .flat_map(|one| items(&one["ports"]))
        .filter(|port| port["protocol"] == "TCP");
    let mut ports = Vec::from_iter(declared.filter_map(|port| port["containerPort"].as_i64()));

    let selects = |selector: &BTreeMap<String, String>| {
        !selector.is_empty()
            && selector.iter().all(|(key, value)| template["metadata"]["labels"][key] == *value)
    };
    let services =
        ask(Api::<Service>::namespaced(client.clone(), namespace).list(&ListParams::default()))
            .await?;
    let services = services
        .into_iter()
        .filter_map(|one| one.spec)
        .filter(|one| one.selector.as_ref().is_some_and(selects));
    for port in services.flat_map(|one| one.ports).flatten() {
        if let (Some(IntOrString::Int(target)), Some("TCP")) =
            (port.target_port, port.protocol.as_deref())
        {
            ports.push(target.into());
        }
    }
    Ok(ports)
}

//! How traffic enters the cluster: Ingresses, Gateways, and the settings of nginx controllers.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use kube::api::ListParams;
use qshield_findings::{ClusterItem, Exposure, Kind, Status};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::list::{Lister, Metadata, Query};

const CONTROLLERS: &str =
    "app.kubernetes.io/name in (ingress-nginx, nginx-ingress, rke2-ingress-nginx)";
/// With one of these, a controller or a cloud's load balancer adds TLS that `spec.tls` doesn't list.
const TLS_ANNOTATIONS: [&str; 8] = [
    "alb.ingress.kubernetes.io/certificate-arn",
    "appgw.ingress.kubernetes.io/appgw-ssl-certificate",
    "ingress.gcp.kubernetes.io/pre-shared-cert",
    "networking.gke.io/managed-certificates",
    "nginx.ingress.kubernetes.io/force-ssl-redirect",
    "nginx.ingress.kubernetes.io/ssl-passthrough",
    "route.openshift.io/termination",
    "traefik.ingress.kubernetes.io/router.tls",
];
const REDIRECT_ANNOTATIONS: [&str; 2] =
    ["nginx.ingress.kubernetes.io/ssl-redirect", "ingress.kubernetes.io/ssl-redirect"];
const ANY_HOST: &str = "*";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Ingress {
    metadata: Metadata,
    spec: IngressSpec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct IngressSpec {
    default_backend: Option<IgnoredAny>,
    rules: Vec<Rule>,
    tls: Vec<Tls>,
}

#[derive(Deserialize)]
struct Rule {
    host: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Tls {
    hosts: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Gateway {
    metadata: Metadata,
    spec: GatewaySpec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct GatewaySpec {
    listeners: Vec<Listener>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Listener {
    name: String,
    protocol: String,
    port: u16,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ConfigMap {
    metadata: Metadata,
    data: BTreeMap<String, String>,
}

pub(super) async fn read(lister: &mut Lister<'_>) -> Result<()> {
    lister.each(Query::all("/apis/networking.k8s.io/v1", "ingresses"), Ingress::items).await?;
    let gateways = Query::all("/apis/gateway.networking.k8s.io/v1", "gateways");
    lister.each(gateways, Gateway::items).await?;
    let params = ListParams::default().labels(CONTROLLERS);
    let settings =
        |ConfigMap { metadata, data }| nginx_settings(&metadata.path("configmap"), &data);
    lister.each(Query { api: "/api/v1", plural: "configmaps", params }, settings).await?;
    Ok(())
}

impl Ingress {
    fn items(self) -> Vec<ClusterItem> {
        let (path, annotations) = (self.metadata.path("ingress"), &self.metadata.annotations);
        let is_on =
            |key: &&str| annotations.get(*key).map(|one| !one.eq_ignore_ascii_case("false"));
        let has_other_tls = TLS_ANNOTATIONS.iter().any(|key| is_on(key) == Some(true));
        let keeps_http = REDIRECT_ANNOTATIONS.iter().any(|key| is_on(key) == Some(false));
        let named = self.spec.rules.iter().map(|rule| rule.host.as_deref().unwrap_or(ANY_HOST));
        let takes_others = self.spec.rules.is_empty() || self.spec.default_backend.is_some();
        let hosts: BTreeSet<_> = named.chain(takes_others.then_some(ANY_HOST)).collect();

        let mut items = nginx_settings(&path, annotations);
        for host in hosts {
            let has_tls = self.spec.tls.iter().any(|tls| tls.covers(host));
            if has_tls || has_other_tls {
                items.push(tls(&path, format!("HTTPS {host}")));
            }
            let reason = match has_tls {
                _ if has_other_tls => continue,
                true if keeps_http => "ssl-redirect is off, so it serves HTTP too",
                true => continue,
                false => "it has no TLS for this host, unless its controller adds that by default",
            };
            items.push(cleartext(&path, format!("HTTP {host}"), reason));
        }
        items
    }
}

impl Tls {
    fn covers(&self, host: &str) -> bool {
        let wildcard = host.split_once('.').map(|(_, parent)| format!("*.{parent}"));
        let fits = |own: &String| own == host || Some(own) == wildcard.as_ref();
        self.hosts.is_empty() || self.hosts.iter().any(fits)
    }
}

impl Gateway {
    fn items(self) -> Vec<ClusterItem> {
        let path = self.metadata.path("gateway");
        let item = |Listener { name, protocol, port }: &Listener| {
            let evidence = format!("{protocol} {name}:{port}");
            match protocol.as_str() {
                "HTTP" => cleartext(&path, evidence, "it has no TLS, though it may only redirect"),
                "HTTPS" | "TLS" => tls(&path, evidence),
                _ => unknown(&path, evidence, "it passes on whatever its clients send"),
            }
        };
        self.spec.listeners.iter().map(item).collect()
    }
}

/// Turns a controller's keys, or an Ingress's annotations, into the directives that they stand for.
fn nginx_settings(path: &str, settings: &BTreeMap<String, String>) -> Vec<ClusterItem> {
    let item = |(key, value): (&String, &String)| {
        let name = key.rsplit('/').next()?;
        let text = match name {
            "ssl-protocols" | "ssl-ecdh-curve" | "proxy-ssl-protocols" => {
                format!("{} {value};", name.replace('-', "_"))
            }
            _ if name.ends_with("-snippet") || name.ends_with("-snippets") => value.clone(),
            _ => return None,
        };
        Some(ClusterItem::Settings { path: format!("{path}/{name}"), text })
    };
    settings.iter().filter_map(item).collect()
}

fn tls(path: &str, evidence: String) -> ClusterItem {
    let reason = "its controller chooses the key exchange; probe it with `qshield scan hosts`";
    unknown(path, evidence, reason)
}

fn unknown(path: &str, evidence: String, reason: &str) -> ClusterItem {
    ClusterItem::Exposure(setting(path, evidence, reason))
}

fn cleartext(path: &str, evidence: String, reason: &str) -> ClusterItem {
    let replacement = Some("HTTPS alone, with X25519MLKEM768".to_owned());
    let exposure = setting(path, evidence, reason);
    ClusterItem::Exposure(Exposure { status: Status::Cleartext, replacement, ..exposure })
}

fn setting(path: &str, evidence: String, reason: &str) -> Exposure {
    let (path, reason) = (path.to_owned(), reason.to_owned());
    Exposure {
        path,
        kind: Kind::Setting,
        status: Status::Unknown,
        evidence,
        reason,
        replacement: None,
    }
}

#[cfg(feature = "fuzzing")]
pub fn fuzz_object(json: &[u8]) {
    let _ = serde_json::from_slice(json).map(Ingress::items);
    let _ = serde_json::from_slice(json).map(Gateway::items);
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_default_backend_serves_every_other_host() {
        let spec = json!({ "defaultBackend": {}, "rules": [{ "host": "a.test" }], "tls": [{ "hosts": ["a.test"] }] });
        let items = Ingress::deserialize(json!({ "spec": spec })).unwrap().items();
        let is_open = |item: &ClusterItem| matches!(item, ClusterItem::Exposure(one) if one.evidence == "HTTP *");
        assert!(items.iter().any(is_open));
    }
}

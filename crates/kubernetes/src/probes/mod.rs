//! The kubelet's probes and HTTP hooks. It has no identity in the mesh, so the sidecar runs them for it,
//! and tells it only whether they passed.

mod run;
mod server;

use std::collections::BTreeMap;

use qshield_fleet::mesh::PROBE_PORT;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::server::serve;

/// gRPC's request then needs only one byte for the length.
const MAX_SERVICE_BYTES: usize = 127;

/// By path. Each is random, so that only those who can read the pod can run its hooks.
pub type Probes = BTreeMap<String, Probe>;

#[derive(Deserialize, Serialize)]
pub struct Probe {
    port: u16,
    /// Absent for `postStart`, to which Kubernetes gives no limit.
    timeout_seconds: Option<u64>,
    is_hook: bool,
    check: Check,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Check {
    Tcp,
    Http { path: String, headers: Vec<Header>, is_tls: bool },
    Grpc { service: String },
}

#[derive(Deserialize, Serialize)]
struct Header {
    name: String,
    value: String,
}

/// Points a container's probes and hooks at the sidecar, and adds what they were to `probes`.
pub(crate) fn rewrite(
    container: &mut Value,
    grace_seconds: u64,
    probes: &mut Probes,
) -> Result<(), String> {
    let (name, ports) = (container["name"].clone(), container["ports"].clone());
    for place in [
        "/livenessProbe",
        "/readinessProbe",
        "/startupProbe",
        "/lifecycle/postStart",
        "/lifecycle/preStop",
    ] {
        let Some(handler) = container.pointer_mut(place).and_then(Value::as_object_mut) else {
            continue;
        };
        let Some(kind) =
            ["httpGet", "tcpSocket", "grpc"].into_iter().find(|kind| handler.contains_key(*kind))
        else {
            continue;
        };
        let action = &handler[kind];
        let text = |key| action[key].as_str().unwrap_or_default().to_owned();
        if action["port"] == PROBE_PORT || !text("host").is_empty() {
            continue;
        }
        let problem = |why: String| format!("container {name}, {}: {why}", &place[1..]);
        let check = match kind {
            "tcpSocket" => Check::Tcp,
            "grpc" if text("service").len() > MAX_SERVICE_BYTES => {
                return Err(problem(format!(
                    "a service's name is at most {MAX_SERVICE_BYTES} bytes"
                )));
            }
            "grpc" => Check::Grpc { service: text("service") },
            _ => Check::Http {
                path: text("path"),
                headers: Vec::deserialize(&action["httpHeaders"]).unwrap_or_default(),
                is_tls: text("scheme") == "HTTPS",
            },
        };
        let port = port_number(&action["port"], &ports)
            .ok_or_else(|| problem(format!("it has no port {}", action["port"])))?;
        let timeout_seconds = match place {
            "/lifecycle/postStart" => None,
            "/lifecycle/preStop" => Some(grace_seconds),
            _ => handler.get("timeoutSeconds").and_then(Value::as_u64).or(Some(1)),
        };
        let timeout_seconds = timeout_seconds.map(|seconds| seconds.max(1));
        let is_hook = place.starts_with("/lifecycle");
        let path = format!(
            "/{}",
            hex::encode(qshield_pki::random::<16>().map_err(|error| error.to_string())?)
        );
        handler.remove(kind);
        handler.insert("httpGet".to_owned(), json!({ "path": path, "port": PROBE_PORT }));
        probes.insert(path, Probe { port, timeout_seconds, is_hook, check });
    }
    Ok(())
}

fn port_number(port: &Value, declared: &Value) -> Option<u16> {
    let named =
        || declared.as_array()?.iter().find(|one| one["name"] == *port)?["containerPort"].as_u64();
    port.as_u64().or_else(named)?.try_into().ok()
}

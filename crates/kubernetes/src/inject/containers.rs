//! What is added to a pod.

use qshield_fleet::mesh::ADMIN_PORT;
use serde_json::{Value, json};

use super::Injector;
use super::annotations::Annotations;
use crate::names::{
    ALLOW_FLAG, CLEARTEXT_PORT_FLAG, INIT_CONTAINER, NODE_VARIABLE, PROBES_VARIABLE,
    SIDECAR_CONTAINER, TOKEN_AUDIENCE,
};
use crate::probes::Probes;

/// The firewall knows the sidecar's own connections by this, since marking them would take NET_ADMIN.
pub(super) const SIDECAR_UID: u32 = 15300;
pub(super) const TOKEN_VOLUME: &str = "qshield-token";
const TOKEN_FOLDER: &str = "/var/run/secrets/qshield";
/// The shortest that Kubernetes allows. The kubelet keeps the file fresh.
const TOKEN_SECONDS: u32 = 600;

impl Injector {
    pub(super) fn init_container(&self, annotations: &Annotations) -> Value {
        let mut args = vec![
            "kubernetes".to_owned(),
            "init".to_owned(),
            format!("--sidecar-uid={SIDECAR_UID}"),
        ];
        args.extend(
            annotations.cleartext_ports.iter().map(|port| format!("{CLEARTEXT_PORT_FLAG}{port}")),
        );
        self.container(INIT_CONTAINER, args, 0, &["NET_ADMIN"])
    }

    pub(super) fn sidecar_container(&self, annotations: &Annotations, probes: &Probes) -> Value {
        let mut args = vec!["kubernetes".to_owned(), "sidecar".to_owned()];
        args.extend(self.control_plane.iter().map(|address| format!("--control-plane={address}")));
        args.extend([
            format!("--control-key={}", hex::encode(&self.control_key)),
            format!("--revision-key={}", hex::encode(&self.revision_key)),
            format!("--token-file={TOKEN_FOLDER}/token"),
        ]);
        args.extend(annotations.allow.iter().map(|id| format!("{ALLOW_FLAG}{id}")));
        let mut sidecar = self.container(SIDECAR_CONTAINER, args, SIDECAR_UID, &[]);
        // So it starts before the other containers, stops after them, and doesn't keep a Job running.
        sidecar["restartPolicy"] = "Always".into();
        // The kubelet expands `$(NAME)` in a value.
        let probes = json!(probes).to_string().replace('$', "\\u0024");
        sidecar["env"] = json!([
            { "name": NODE_VARIABLE, "valueFrom": { "fieldRef": { "fieldPath": "spec.nodeName" } } },
            { "name": PROBES_VARIABLE, "value": probes },
        ]);
        sidecar["ports"] = json!([{ "name": "qshield-admin", "containerPort": ADMIN_PORT }]);
        sidecar["volumeMounts"] =
            json!([{ "name": TOKEN_VOLUME, "mountPath": TOKEN_FOLDER, "readOnly": true }]);
        let ready = json!({ "path": "/readyz", "port": ADMIN_PORT });
        sidecar["startupProbe"] =
            json!({ "httpGet": ready, "periodSeconds": 1, "failureThreshold": 300 });
        sidecar["readinessProbe"] = json!({ "httpGet": ready, "timeoutSeconds": 5 });
        sidecar
    }

    fn container(&self, name: &str, args: Vec<String>, user: u32, capabilities: &[&str]) -> Value {
        json!({
            "name": name,
            "image": self.image,
            "imagePullPolicy": "IfNotPresent",
            "args": args,
            "resources": self.resources,
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "securityContext": {
                "runAsUser": user,
                "runAsGroup": user,
                "runAsNonRoot": user != 0,
                "allowPrivilegeEscalation": false,
                "readOnlyRootFilesystem": true,
                "capabilities": { "drop": ["ALL"], "add": capabilities },
                "seccompProfile": { "type": "RuntimeDefault" },
            },
        })
    }
}

pub(super) fn token_volume() -> Value {
    let token =
        json!({ "path": "token", "audience": TOKEN_AUDIENCE, "expirationSeconds": TOKEN_SECONDS });
    json!({ "name": TOKEN_VOLUME, "projected": { "sources": [{ "serviceAccountToken": token }] } })
}

//! Runs a pod's container from the real image, with its arguments, variables, volumes and user.

use std::path::{Path, PathBuf};
use std::process::Command;

use base64ct::{Base64, Encoding};
use serde_json::Value;

use super::cluster::{API_PORT, Cluster};
use crate::support::hosts::{BETWEEN, shell};
use crate::support::{Sandbox, items};

pub struct Image {
    sandbox: Sandbox,
    config: Value,
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} isn't text"))
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

impl Image {
    /// Unpacks it as a runtime would, from the index down.
    pub fn build() -> Self {
        let sandbox = Sandbox::new();
        let folder = sandbox.path("").display().to_string();
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/packaging/build-image");
        let binary = env!("CARGO_BIN_EXE_qshield");
        shell(&format!("cd {folder}; {script} {binary} image.tar; tar -xf image.tar; mkdir root"));
        let blob =
            |descriptor: &Value| format!("blobs/{}", text(&descriptor["digest"]).replace(':', "/"));
        let listed = &sandbox.read_json("index.json")["manifests"][0];
        assert_eq!(listed["platform"]["os"], "linux");
        let manifest = sandbox.read_json(&blob(listed));
        let layer = blob(&manifest["layers"][0]);
        shell(&format!("cd {folder}; tar -C root --no-same-owner -xf {layer}"));
        let config = sandbox.read_json(&blob(&manifest["config"]))["config"].take();
        Self { sandbox, config }
    }

    /// Its root is read-only. Names are looked up in `hosts`, which is as `/etc/hosts`.
    pub fn command(
        &self,
        cluster: &Cluster,
        pod: &Value,
        container: &Value,
        hosts: &str,
    ) -> Command {
        self.sandbox.write("root/etc/hosts", hosts);
        let root = self.sandbox.path("root").display().to_string();
        let mut script = format!("mount --bind {root} {root}\n");
        let volumes = list(&container["volumeMounts"]).map(|mount| {
            let volume = items(&pod["spec"]["volumes"]).find(|one| one["name"] == mount["name"]);
            (self.volume(cluster, pod, volume.unwrap()), text(&mount["mountPath"]))
        });
        for (source, target) in volumes.chain(["/proc", "/dev"].map(|one| (one.into(), one))) {
            let source = source.display();
            script += &format!("mkdir -p {root}{target}; mount --rbind {source} {root}{target}\n");
        }
        // In a user namespace of its own, it has no capabilities on the pod's network.
        let user = [&container["securityContext"], &pod["spec"]["securityContext"]]
            .into_iter()
            .find_map(|context| context["runAsUser"].as_u64().filter(|user| *user != 0));
        let user = user.map(|user| format!("--map-user {user} --map-group {user}"));
        script += &format!("mount -o remount,bind,ro {root}\nexec env -i \"$@\"");

        let mut command = self.sandbox.command("unshare", "--mount sh -ec");
        command.args([&script, "sh"]).args(list(&self.config["Env"]).map(text));
        command.arg(format!("KUBERNETES_SERVICE_HOST={BETWEEN}"));
        command.arg(format!("KUBERNETES_SERVICE_PORT={API_PORT}"));
        command.args(list(&container["env"]).map(|one| variable(cluster, pod, one)));
        command.args(["/usr/bin/unshare", "--root", &root]);
        command.args(user.unwrap_or_default().split_whitespace());
        command.args(list(&self.config["Entrypoint"]).chain(list(&container["args"])).map(text));
        command
    }

    /// A claim's folder outlasts its pod.
    fn volume(&self, cluster: &Cluster, pod: &Value, volume: &Value) -> PathBuf {
        let [namespace, name] = ["namespace", "name"].map(|key| text(&pod["metadata"][key]));
        let own = format!("{name}-{}", text(&volume["name"]));
        let folder = volume["persistentVolumeClaim"]["claimName"].as_str().unwrap_or(&own);
        let folder = Path::new("volumes").join(folder);
        let write = |file: &str, contents: &[u8]| {
            self.sandbox.write(folder.join(file).to_str().unwrap(), contents);
        };
        if let Some(secret) = volume["secret"]["secretName"].as_str() {
            let data = cluster.get(&format!("-n {namespace} secret {secret}"))["data"].take();
            for (key, value) in data.as_object().unwrap() {
                write(key, &Base64::decode_vec(text(value)).unwrap());
            }
        }
        let token = &volume["projected"]["sources"][0]["serviceAccountToken"];
        if token.is_object() {
            let audience = token["audience"].as_str().unwrap_or("https://kubernetes.default.svc");
            write(text(&token["path"]), cluster.pod_token(namespace, name, audience).as_bytes());
            write("ca.crt", &cluster.sandbox.bytes("ca.crt"));
            write("namespace", namespace.as_bytes());
        }
        let folder = self.sandbox.path(folder.to_str().unwrap());
        std::fs::create_dir_all(&folder).unwrap();
        folder
    }
}

fn variable(cluster: &Cluster, pod: &Value, variable: &Value) -> String {
    let (source, namespace) = (&variable["valueFrom"], text(&pod["metadata"]["namespace"]));
    let value = if let Some(secret) = source["secretKeyRef"]["name"].as_str() {
        let data = cluster.get(&format!("-n {namespace} secret {secret}"))["data"].take();
        let bytes = Base64::decode_vec(text(&data[text(&source["secretKeyRef"]["key"])]));
        String::from_utf8(bytes.unwrap()).unwrap()
    } else if let Some(path) = source["fieldRef"]["fieldPath"].as_str() {
        text(path.split('.').fold(pod, |object, field| &object[field])).to_owned()
    } else {
        variable["value"].as_str().unwrap_or_default().to_owned()
    };
    format!("{}={value}", text(&variable["name"]))
}

//! The mutating webhook's answer, which adds the init step and the sidecar to a pod. It does no I/O.
//!
//! A pod is edited as JSON, so the fields of a newer Kubernetes are kept.

mod annotations;
mod containers;

use std::collections::BTreeMap;

use qshield_fleet::mesh::{self, SIDECAR_PORTS};
use qshield_fleet::{Address, base64};
use serde_json::{Value, json};

use self::containers::{SIDECAR_UID, TOKEN_VOLUME};
use crate::names::{INIT_CONTAINER, MESH_LABEL, PROBES_VARIABLE, SIDECAR_CONTAINER};
use crate::probes::{Probes, rewrite};

/// All that a sidecar is given. None of it is secret.
pub struct Injector {
    pub image: String,
    pub resources: Value,
    pub trust_domain: String,
    pub control_plane: Vec<Address>,
    pub control_key: Vec<u8>,
    pub revision_key: Vec<u8>,
}

impl Injector {
    /// Takes an AdmissionReview, and gives one. The webhook's selectors have already chosen the pod.
    pub fn review(&self, review: &Value) -> Value {
        let request = &review["request"];
        let mut response = match self.patch(request) {
            _ if is_mirror_pod(request) => json!({ "allowed": true }),
            Ok(patch) => {
                let patch = base64::encode(patch.to_string().as_bytes());
                json!({ "allowed": true, "patchType": "JSONPatch", "patch": patch })
            }
            Err(why) => json!({ "allowed": false, "status": { "code": 400, "message": why } }),
        };
        response["uid"] = request["uid"].clone();
        json!({ "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response })
    }

    /// It may see its own work again, after another webhook has added a container.
    fn patch(&self, request: &Value) -> Result<Value, String> {
        let (metadata, spec) = (&request["object"]["metadata"], &request["object"]["spec"]);
        let list =
            |key| spec[key].as_array().filter(|all| all.iter().all(Value::is_object)).cloned();
        let mut apps = list("containers").ok_or("this isn't a request to create a pod")?;
        let mut inits = list("initContainers").unwrap_or_default();
        let mut volumes = list("volumes").unwrap_or_default();
        let [old_init, old_sidecar] =
            [INIT_CONTAINER, SIDECAR_CONTAINER].map(|name| take(&mut inits, name));
        check_pod(spec)?;
        let account = spec["serviceAccountName"].as_str().unwrap_or("default");
        mesh::node_name(request["namespace"].as_str().unwrap_or_default(), account)?;

        let annotations = annotations::parse(&metadata["annotations"], &self.trust_domain)?;
        let mut probes = old_sidecar.as_ref().and_then(probes_of).unwrap_or_default();
        let grace = spec["terminationGracePeriodSeconds"].as_u64().unwrap_or(30);
        apps.iter_mut().chain(&mut inits).try_for_each(|one| rewrite(one, grace, &mut probes))?;

        let init = updated(old_init, self.init_container(&annotations));
        let sidecar = updated(old_sidecar, self.sidecar_container(&annotations, &probes));
        inits.splice(..0, [init, sidecar]);
        take(&mut volumes, TOKEN_VOLUME);
        volumes.push(containers::token_volume());
        let lists = [("containers", apps), ("initContainers", inits), ("volumes", volumes)];
        let add =
            |(key, value)| json!({ "op": "add", "path": format!("/spec/{key}"), "value": value });
        Ok(lists.into_iter().map(add).collect())
    }
}

/// A kubelet's record of a static pod. No change to it reaches the pod that runs.
fn is_mirror_pod(request: &Value) -> bool {
    let groups = request["userInfo"]["groups"].as_array();
    request["object"]["metadata"]["annotations"]["kubernetes.io/config.mirror"].is_string()
        && groups.is_some_and(|all| all.iter().any(|group| group == "system:nodes"))
}

/// Says why a sidecar couldn't protect it.
pub(crate) fn check_pod(spec: &Value) -> Result<(), String> {
    let opt_out = format!("to run it outside the mesh, give it the label {MESH_LABEL}=disabled");
    if spec["hostNetwork"] == true {
        return Err(format!("a pod on its host's network can't have a sidecar; {opt_out}"));
    } else if spec["os"]["name"] == "windows" {
        return Err(format!("the sidecar runs only on Linux; {opt_out}"));
    }
    let containers = ["containers", "initContainers"]
        .into_iter()
        .filter_map(|key| spec[key].as_array())
        .flatten();
    for container in
        containers.filter(|one| one["name"] != SIDECAR_CONTAINER && one["name"] != INIT_CONTAINER)
    {
        let name = &container["name"];
        let user = [container, spec]
            .into_iter()
            .find_map(|one| one["securityContext"]["runAsUser"].as_u64());
        if user == Some(SIDECAR_UID.into()) {
            return Err(format!(
                "container {name} runs as the sidecar's user, {SIDECAR_UID}, whose traffic isn't intercepted; choose another"
            ));
        }
        let ports = container["ports"].as_array().into_iter().flatten();
        let mut ports =
            ports.filter_map(|port| u16::try_from(port["containerPort"].as_u64()?).ok());
        if let Some(port) = ports.find(|port| SIDECAR_PORTS.contains(port)) {
            return Err(format!(
                "container {name} has port {port}, which is the sidecar's; choose another"
            ));
        }
    }
    Ok(())
}

fn take(all: &mut Vec<Value>, name: &str) -> Option<Value> {
    all.iter().position(|one| one["name"] == name).map(|index| all.remove(index))
}

fn probes_of(sidecar: &Value) -> Option<Probes> {
    let variable = sidecar["env"].as_array()?.iter().find(|one| one["name"] == PROBES_VARIABLE)?;
    serde_json::from_str::<BTreeMap<_, _>>(variable["value"].as_str()?).ok()
}

/// Keeps the image and resources that another webhook may have given it.
fn updated(old: Option<Value>, mut new: Value) -> Value {
    for key in ["image", "imagePullPolicy", "resources"] {
        if let Some(value) = old.as_ref().and_then(|old| old.get(key)) {
            new[key] = value.clone();
        }
    }
    new
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::names::{ALLOW, CLEARTEXT_PORTS};

    fn injector() -> Injector {
        Injector {
            image: "qshield".to_owned(),
            resources: json!({}),
            trust_domain: "example.org".to_owned(),
            control_plane: vec!["control:7443".parse().unwrap()],
            control_key: vec![1],
            revision_key: vec![2],
        }
    }

    fn inject(mut pod: Value) -> Result<Value, String> {
        for step in
            injector().patch(&json!({ "namespace": "shop", "object": pod }))?.as_array().unwrap()
        {
            pod["spec"][&step["path"].as_str().unwrap()["/spec/".len()..]] = step["value"].clone();
        }
        Ok(pod)
    }

    fn annotated(key: &str, text: &str) -> Result<Vec<String>, String> {
        let pod = inject(
            json!({ "metadata": { "annotations": { key: text } }, "spec": { "containers": [] } }),
        )?;
        let container = &pod["spec"]["initContainers"][usize::from(key == ALLOW)];
        let flag = if key == ALLOW { "--allow=" } else { "--cleartext-port=" };
        let args = container["args"].as_array().unwrap().iter();
        Ok(args.filter_map(|one| Some(one.as_str()?.strip_prefix(flag)?.to_owned())).collect())
    }

    #[test]
    fn a_second_pass_changes_only_what_another_webhook_added() {
        let app = |name| json!({ "name": name, "newField": 1, "livenessProbe": { "httpGet": { "port": 80, "path": "/$(HOME)" } } });
        let once = inject(json!({ "spec": { "containers": [app("web")] } })).unwrap();
        assert_eq!(inject(once.clone()).unwrap(), once);
        assert_eq!(once["spec"]["containers"][0]["newField"], 1);
        assert!(!once.to_string().contains("$("), "the kubelet would expand it");

        let mut more = once;
        more["spec"]["initContainers"].as_array_mut().unwrap().insert(0, app("agent"));
        let inits = &inject(more).unwrap()["spec"]["initContainers"];
        assert_eq!(
            [0, 1, 2].map(|index| &inits[index]["name"]),
            [INIT_CONTAINER, SIDECAR_CONTAINER, "agent"]
        );
        assert_eq!(probes_of(&inits[1]).unwrap().len(), 2);
    }

    #[test]
    fn a_pod_that_the_sidecar_cannot_protect_is_refused() {
        for (key, value, expected) in [
            ("hostNetwork", json!(true), "host's network"),
            ("os", json!({ "name": "windows" }), "only on Linux"),
            ("securityContext", json!({ "runAsUser": 15300 }), "the sidecar's user"),
            ("serviceAccountName", json!("a".repeat(64)), "shorter name"),
            ("containers", json!([{ "ports": [{ "containerPort": 15302 }] }]), "port 15302"),
            (
                "containers",
                json!([{ "readinessProbe": { "tcpSocket": { "port": "web" } } }]),
                "no port \"web\"",
            ),
            ("containers", json!([7]), "isn't a request"),
        ] {
            let mut pod = json!({ "spec": { "containers": [{}] } });
            pod["spec"][key] = value;
            let why = inject(pod).unwrap_err();
            assert!(why.contains(expected), "{why}");
        }
    }

    #[test]
    fn only_a_kubelets_mirror_pod_is_left_as_it_is() {
        let answer = |annotation: &str, group: &str| {
            let pod = json!({ "metadata": { "annotations": { annotation: "1" } }, "spec": { "containers": [] } });
            let request = json!({ "uid": "u", "namespace": "shop", "userInfo": { "groups": [group] }, "object": pod });
            injector().review(&json!({ "request": request }))["response"].take()
        };
        let mirror = "kubernetes.io/config.mirror";
        assert_eq!(answer(mirror, "system:nodes"), json!({ "allowed": true, "uid": "u" }));
        assert!(
            answer(mirror, "staff")["patch"].is_string()
                && answer("other", "system:nodes")["patch"].is_string()
        );
    }

    #[test]
    fn annotations_are_read_however_they_are_separated() {
        for text in [
            "80,443",
            " 80, 443,",
            "80 443",
            "80;443",
            "80\r\n443\n",
            "[80, 443]",
            "[\"443\",\"80\",\"80\"]",
        ] {
            assert_eq!(annotated(CLEARTEXT_PORTS, text).unwrap(), ["80", "443"], "{text}");
        }
        let ids = ["spiffe://example.org/ns/a/sa/web", "spiffe://example.org/ns/b/sa/*"];
        assert_eq!(annotated(ALLOW, "a/web, b/*").unwrap(), ids);
        assert_eq!(annotated(ALLOW, &ids.join("\n")).unwrap(), ids);
        for (key, text) in [
            (CLEARTEXT_PORTS, "80 } ; flush ruleset"),
            (CLEARTEXT_PORTS, "0"),
            (CLEARTEXT_PORTS, "15302"),
            (CLEARTEXT_PORTS, &Vec::from_iter((1..=101).map(|port| port.to_string())).join(",")),
            (ALLOW, ""),
            (ALLOW, "web"),
            (ALLOW, "*/web"),
            (ALLOW, "a/$(HOME)"),
            (ALLOW, "spiffe://other.org/ns/a/sa/web"),
            ("qshield.internal/alow", "a/web"),
        ] {
            assert!(annotated(key, text).unwrap_err().contains(key), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn only_numbers_and_plain_names_reach_a_command_line(text in "([0-9]{1,5}|[a-z]{1,3}/|[a-z*]|[,; $(){}\n]|\\PC){0,6}") {
            for port in annotated(CLEARTEXT_PORTS, &text).unwrap_or_default() {
                prop_assert!(port.parse::<u16>().is_ok());
            }
            for id in annotated(ALLOW, &text).unwrap_or_default() {
                prop_assert!(id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b":/.-*".contains(&byte)));
                prop_assert!(id.parse::<qshield_tls::AllowedName>().is_ok());
            }
        }
    }
}

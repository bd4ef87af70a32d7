//! From a flagged flow between two Deployments to their sidecars.

use serde_json::{Value, json};

use super::cluster::patiently;
use super::pods::{Mesh, with_mesh};
use crate::support::{Gateway, assert_says, column, eventually, items, logged};

fn deployment(name: &str, ports: Value) -> Value {
    let (labels, container) =
        (json!({"app": name}), json!({"name": name, "image": name, "ports": ports}));
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [container]}});
    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec})
}

/// Waits for a pod with or without a sidecar, marks it ready, and gives its name.
fn run_pod(mesh: &Mesh, app: &str, is_meshed: bool, number: u8) -> String {
    let mut name = None;
    patiently("the pod is created", || {
        let pods = mesh.cluster.get(&format!("pods -l app={app}"))["items"].take();
        let pod = pods
            .as_array()
            .into_iter()
            .flatten()
            .find(|pod| pod["spec"]["initContainers"].is_array() == is_meshed);
        name = pod.map(|pod| pod["metadata"]["name"].as_str().unwrap().to_owned());
        name.is_some()
    });
    mesh.cluster.run_pod("default", name.as_ref().unwrap(), [10, 9, 0, number].into(), true);
    name.unwrap()
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn approving_a_proposal_rolls_the_server_and_then_the_client() {
    with_mesh("", |mesh| {
        let (cluster, fleet) = (&mesh.cluster, &mesh.fleet);
        cluster.apply(deployment(
            "db",
            json!([{"containerPort": 9187}, {"containerPort": 53, "protocol": "UDP"}]),
        ));
        cluster.apply(deployment("app", json!([])));
        cluster.kubectl("expose deployment db --port 80 --target-port 8080");
        let old = [run_pod(&mesh, "db", false, 3), run_pod(&mesh, "app", false, 2)];

        let flagged = |port, time: &str| {
            json!({
                "server": format!("10.9.0.3:{port}"), "clients": ["10.9.0.2", "10.9.0.77"], "protocol": "redis", "transport": "tcp",
                "status": "cleartext", "risk": "critical", "sources": ["live"], "last_seen": time,
            })
        };
        let now = jiff::Timestamp::now();
        // The second is from before these pods had their addresses.
        let findings = [(6379, now), (6380, now - jiff::SignedDuration::from_hours(1))];
        let findings = findings.map(|(port, time)| flagged(port, &time.to_string()));
        fleet.sandbox.write("scan.json", json!({"schema": 1, "findings": findings}).to_string());
        fleet.sandbox.ok("report scan.json --send");
        eventually("it is proposed", || fleet.json("flows")["flows"][0].is_object());
        let flows = fleet.json("flows")["flows"].take();
        assert_eq!(column(&flows, "server"), json!(["default/deployment/db"]));
        logged(&flows[0], json!({"client": "default/deployment/app", "state": "proposed"}));
        let command = flows[0]["command"].as_str().unwrap();
        assert_says(
            &fleet.fails(&format!("protect {}", flows[0]["id"].as_str().unwrap())),
            command,
        );

        // The control plane's own permissions aren't enough.
        let command = command.strip_prefix("qshield ").unwrap();
        fleet.sandbox.fails(command, 1, "is forbidden");
        let command =
            format!("{command} --kubeconfig {}", cluster.sandbox.path("kubeconfig").display());
        fleet.sandbox.fails(&format!("{command} --timeout 0s"), 1, "1 of its pods have no sidecar");
        let template = |name| {
            cluster.get(&format!("deployment {name}"))["spec"]["template"]["metadata"].take()
        };
        assert_eq!(
            template("db")["annotations"]["qshield.internal/cleartext-ports"],
            "6379,8080,9187"
        );
        assert_eq!(template("app")["labels"], json!({"app": "app"}));

        let mut protect =
            Gateway::spawn(fleet.sandbox.qshield(&format!("{command} --format json")));
        for ((app, number), old) in [("db", 13), ("app", 12)].into_iter().zip(old) {
            run_pod(&mesh, app, true, number);
            patiently("the old pod is told to stop", || {
                cluster.get(&format!("pod {old}"))["metadata"]["deletionTimestamp"].is_string()
            });
            cluster.kubectl(&format!("delete pod {old} --force"));
        }
        assert_eq!(protect.wait_for_exit(), 0);
        let done: Value = protect.stdout().parse().unwrap();
        assert_eq!(column(&done["workloads"], "cleartext_ports"), json!(["6379,8080,9187", ""]));
        eventually("it is no longer proposed", || items(&fleet.json("flows")["flows"]).len() == 0);
    });
}

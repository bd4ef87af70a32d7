//! `scan kubernetes`.

use base64ct::{Base64, Encoding};
use serde_json::{Value, json};

use super::cluster::{Cluster, patiently};
use crate::peers::certificates::{self, ML_DSA_65, RSA};
use crate::support::{Fleet, Sandbox, assert_says, in_own_network, items};

const OBJECTS: &str = r#"
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: shop}
spec:
  replicas: 2
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec: {containers: [{name: a, image: a}]}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: nightly, namespace: shop}
spec:
  schedule: "@daily"
  jobTemplate: {spec: {template: {spec: {restartPolicy: Never, containers: [{name: a, image: a}]}}}}
---
apiVersion: v1
kind: Pod
metadata: {name: labelled-too-late, namespace: shop, labels: {qshield.internal/mesh: enabled}}
spec: {containers: [{name: a, image: a}]}
---
apiVersion: v1
kind: Pod
metadata: {name: ended, namespace: shop}
spec: {containers: [{name: a, image: a}]}
---
apiVersion: v1
kind: Pod
metadata: {name: agent, namespace: default}
spec: {hostNetwork: true, containers: [{name: a, image: a}]}
---
apiVersion: v1
kind: Pod
metadata: {name: meshed, namespace: shop}
spec:
  initContainers: [{name: qshield-sidecar, image: a, restartPolicy: Always}]
  containers: [{name: a, image: a}]
---
apiVersion: v1
kind: Pod
metadata: {name: migrating, namespace: shop}
spec:
  initContainers:
    - {name: qshield-init, image: a, args: [kubernetes, init, --cleartext-port=80]}
    - {name: qshield-sidecar, image: a, restartPolicy: Always}
  containers: [{name: a, image: a}]
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: front
  namespace: shop
  annotations:
    nginx.ingress.kubernetes.io/server-snippet: "ssl_protocols TLSv1.2;"
spec:
  tls: [{hosts: ["*.shop.example"], secretName: rsa}]
  rules: [{host: www.shop.example}, {host: old.example}]
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: both
  namespace: shop
  annotations: {nginx.ingress.kubernetes.io/ssl-redirect: "false"}
spec: {tls: [{secretName: rsa}], rules: [{host: both.example}]}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: cloud
  namespace: shop
  annotations: {alb.ingress.kubernetes.io/certificate-arn: arn}
spec: {defaultBackend: {service: {name: web, port: {number: 80}}}}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: controller, namespace: default, labels: {app.kubernetes.io/name: ingress-nginx}}
data: {ssl-ecdh-curve: "X25519:prime256v1", ssl-protocols: TLSv1.2 TLSv1.3}
"#;

/// Enough of the Gateway API for the API server to store one.
const GATEWAY_API: &str = r#"
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gateways.gateway.networking.k8s.io
  annotations: {api-approved.kubernetes.io: unapproved}
spec:
  group: gateway.networking.k8s.io
  names: {kind: Gateway, plural: gateways}
  scope: Namespaced
  versions:
    - {name: v1, served: true, storage: true,
       schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}
"#;

/// Each finding's path, status, and algorithm or else evidence.
fn found(scan: &Value) -> Vec<String> {
    let line = |one: &Value| {
        let what = one["algorithm"].as_str().or(one["evidence"].as_str()).unwrap();
        format!("{} {} {what}", one["path"].as_str().unwrap(), one["status"].as_str().unwrap())
    };
    let mut lines = Vec::from_iter(items(&scan["findings"]).map(line));
    lines.sort();
    lines
}

fn fill(cluster: &Cluster) {
    let sandbox = &cluster.sandbox;
    cluster.namespace("shop", json!({}));
    cluster.apply(OBJECTS);
    cluster.kubectl("-n shop create job --from cronjob/nightly nightly-1");
    cluster.kubectl(
        r#"-n shop patch pod ended --subresource status --type merge -p {"status":{"phase":"Succeeded"}}"#,
    );
    certificates::root(sandbox, "rsa", RSA);
    certificates::root(sandbox, "ml-dsa", ML_DSA_65);
    sandbox.write("damaged.crt", "not a certificate");
    for name in ["rsa", "ml-dsa", "damaged"] {
        let encoded = |file: &str| Base64::encode_string(&sandbox.bytes(file));
        let data =
            json!({"tls.crt": encoded(&format!("{name}.crt")), "tls.key": encoded("rsa.key")});
        cluster.apply(json!({"apiVersion": "v1", "kind": "Secret", "type": "kubernetes.io/tls",
            "metadata": {"name": name, "namespace": "shop"}, "data": data}));
    }
    cluster.kubectl("-n shop create secret generic opaque --from-file tls.crt=rsa.crt");
    patiently("the controllers have made their pods", || {
        items(&cluster.get("-n shop pods")["items"]).count() == 7
    });
}

fn lists_workloads_certificates_and_ingress_settings(sandbox: &Sandbox) {
    let scan = sandbox.json("scan kubernetes --kubeconfig kubeconfig");
    assert_eq!(
        found(&scan),
        [
            "default/configmap/controller/ssl-ecdh-curve classical X25519",
            "default/pod/agent unknown host network",
            "shop/cronjob/nightly unknown no sidecar",
            "shop/deployment/web unknown no sidecar",
            "shop/ingress/both cleartext HTTP both.example",
            "shop/ingress/both unknown HTTPS both.example",
            "shop/ingress/cloud unknown HTTPS *",
            "shop/ingress/front cleartext HTTP old.example",
            "shop/ingress/front unknown HTTPS www.shop.example",
            "shop/ingress/front/server-snippet classical TLSv1.2",
            "shop/pod/labelled-too-late unknown no sidecar",
            "shop/pod/migrating cleartext admits cleartext",
            "shop/secret/damaged/tls.crt unknown TLS secret",
            "shop/secret/ml-dsa/tls.crt quantum-safe ML-DSA-65",
            "shop/secret/rsa/tls.crt classical RSA",
        ]
    );
    let web = items(&scan["findings"]).find(|one| one["path"] == "shop/deployment/web").unwrap();
    assert_says(web["reason"].as_str().unwrap(), "in 2 of 2 pods");
    assert_eq!((&web["kind"], &web["sources"]), (&json!("workload"), &json!(["kubernetes"])));

    sandbox.write("sites.toml", "[[site]]\npaths = 'shop'\ntenant = 'shop'\ndata_lifetime = 30");
    let table = sandbox.ok("scan kubernetes --kubeconfig kubeconfig -n shop --sites sites.toml");
    assert!(table.lines().nth(1).is_some_and(|row| row.starts_with("critical")), "{table}");
    assert!(table.contains("Kubernetes objects read: ") && !table.contains("default/"), "{table}");
}

fn needs_only_the_documented_permissions(cluster: &Cluster) {
    let sandbox = &cluster.sandbox;
    let page = include_str!("../../../docs/reference/scanning-kubernetes.md");
    cluster.apply(page.split("```yaml").nth(1).unwrap().split("```").next().unwrap());
    cluster.kubectl("create serviceaccount scanner");
    let scan =
        format!("scan kubernetes --kubeconfig {}", cluster.kubeconfig_of("default", "scanner"));
    sandbox.fails(&scan, 1, "isn't allowed to list pods in every namespace");

    cluster.kubectl(
        "create clusterrolebinding scanner --clusterrole qshield-scan --serviceaccount default:scanner",
    );
    patiently("the binding applies", || sandbox.run(&scan).code == 0);
    let mut allowed = found(&sandbox.json(&scan));
    assert_eq!(allowed.remove(0), "*/secrets unknown secrets");
    let by_admin = sandbox.json("scan kubernetes --kubeconfig kubeconfig --no-secrets");
    assert_eq!(allowed, found(&by_admin));
}

fn a_baseline_lets_only_new_findings_fail(cluster: &Cluster) {
    let (sandbox, scan) = (&cluster.sandbox, "scan kubernetes --kubeconfig kubeconfig");
    sandbox.ok(&format!("{scan} --out before.json"));
    let gate = format!("{scan} --baseline before.json --fail-on cleartext");
    cluster.kubectl("-n shop rollout restart deployment/web");
    patiently("it has a new pod", || items(&cluster.get("-n shop pods")["items"]).count() == 8);
    sandbox.ok(&gate);

    cluster.apply(GATEWAY_API);
    cluster.kubectl("wait crd/gateways.gateway.networking.k8s.io --for condition=Established");
    let listeners = json!([{"name": "plain", "protocol": "HTTP", "port": 80}]);
    let gateway = json!({"apiVersion": "gateway.networking.k8s.io/v1", "kind": "Gateway",
        "metadata": {"name": "edge"}, "spec": {"listeners": listeners}});
    patiently("the new kind is served", || cluster.try_apply(&gateway).code == 0);
    let failed = sandbox.fails(&gate, 3, "1 of 16 findings");
    assert_says(&failed.stdout, "default/gateway/edge");
}

fn reads_every_page_of_a_long_list(cluster: &Cluster) {
    cluster.namespace("many", json!({}));
    let settings = |number| {
        let labels = json!({"app.kubernetes.io/name": "ingress-nginx"});
        json!({"apiVersion": "v1", "kind": "ConfigMap", "data": {"ssl-protocols": "TLSv1.2"},
            "metadata": {"name": format!("c{number}"), "namespace": "many", "labels": labels}})
    };
    let all = Vec::from_iter((0..501).map(settings));
    cluster.apply(json!({"apiVersion": "v1", "kind": "List", "items": all}));
    assert_eq!(
        found(&cluster.sandbox.json("scan kubernetes --kubeconfig kubeconfig -n many")).len(),
        501
    );
}

fn a_later_scan_replaces_the_last_in_the_inventory(cluster: &Cluster) {
    let (fleet, kubeconfig) = (Fleet::new(), cluster.sandbox.path("kubeconfig"));
    let scan = format!("scan kubernetes --kubeconfig {} -n default --send", kubeconfig.display());
    fleet.sandbox.fails(&scan, 1, "--send needs --name");
    let has_agent = || {
        fleet.sandbox.ok(&format!("{scan} --name production"));
        fleet.json("inventory").to_string().contains("default/pod/agent")
    };
    assert!(has_agent());
    cluster.kubectl("delete pod agent");
    assert!(!has_agent());
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_scan_adds_a_cluster_to_the_inventory() {
    in_own_network("", || {
        let mut cluster = Cluster::start();
        fill(&cluster);
        lists_workloads_certificates_and_ingress_settings(&cluster.sandbox);
        needs_only_the_documented_permissions(&cluster);
        a_baseline_lets_only_new_findings_fail(&cluster);
        reads_every_page_of_a_long_list(&cluster);
        a_later_scan_replaces_the_last_in_the_inventory(&cluster);

        let (sandbox, scan) = (&cluster.sandbox, "scan kubernetes --kubeconfig kubeconfig");
        sandbox.fails(&format!("{scan} -n shopp"), 1, "the cluster has no namespace shopp");
        sandbox.fails(&format!("{scan} -n ../nodes"), 2, "lower-case letters");
        sandbox.fails(&format!("{scan} --context other"), 1, "other");
        sandbox.write("stale", sandbox.read("kubeconfig").replace("admin-token", "old-token"));
        sandbox.fails("scan kubernetes --kubeconfig stale", 1, "answered 401");
        cluster.stop_api_server();
        cluster.sandbox.fails(scan, 1, "can't list");
    });
}

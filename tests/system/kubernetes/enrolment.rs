//! Which pods get a sidecar and an identity, and how they fare in outages.

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use base64ct::{Base64UrlUnpadded, Encoding};
use serde_json::{Value, json};

use super::cluster::{patiently, succeeded};
use super::pods::{App, Mesh, NAMESPACE, Pod, with_mesh};
use crate::peers::{bin_folder, openssl};
use crate::support::hosts::{BETWEEN, Host};
use crate::support::{Finished, Gateway, assert_says, column, eventually, items};

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn only_a_live_pod_enrols_and_running_pods_outlast_an_outage() {
    with_mesh("--replica-certificate-lifetime 40s", |mut mesh| {
        labels_decide_which_pods_get_a_sidecar(&mesh);
        the_webhook_refuses_what_is_no_pod(&mesh);
        let (app, web) = (
            mesh.pod("app", 2),
            mesh.start_pod(
                "web",
                3,
                json!({"labels": {"app": "web", "tenant": "bank"}}),
                json!({}),
            ),
        );
        let (service, _app) = (mesh.service("web"), web.serve(8080));
        let labels = json!({"kubernetes": "true", "kubernetes.namespace": "shop", "pod/app": "web", "pod/tenant": "bank"});
        assert_eq!(mesh.fleet.node(&web.sidecar.listed_name())["labels"], labels);
        eventually("the Service is listed", || app.ask(service).is_ok());

        let role = mesh.cluster.get("clusterrole qshield")["rules"].take();
        let set_role = |mesh: &Mesh, rules: Value| {
            mesh.cluster.kubectl(&format!(
                "patch clusterrole qshield --type merge -p {}",
                json!({"rules": rules})
            ));
        };
        set_role(
            &mesh,
            items(&role).filter(|rule| rule["resources"][0] != "endpointslices").cloned().collect(),
        );
        mesh.fleet.kill_plane();
        assert_eq!(app.ask(service).unwrap(), "web");
        assert_says(&mesh.dry_run(json!({}), json!({})).stderr, "failed calling webhook");
        // A control plane that can't list the cluster sends no table, and still renews certificates.
        mesh.cluster.stop_api_server();
        mesh.fleet.start_plane();
        let renewals = app.sidecar.log().matches("renewed its certificates").count();
        app.sidecar.wait_for_nth(renewals, "renewed its certificates");
        assert_eq!(app.ask(service).unwrap(), "web");

        mesh.cluster.start_api_server();
        mesh.fleet.plane.wait_for("can watch pods again");
        let early = nothing_leaves_a_pod_that_has_no_table(&mesh);
        set_role(&mesh, role);
        early.wait_until_ready();
        mesh.delete("web");
        eventually("the deletion is heard of", || app.ask(service).is_err());
        bad_tokens_are_refused(&mesh);
        web.sidecar.wait_for("the pod shop/web was deleted");

        let _others = a_pod_has_8_sidecars(&mesh, &app);
        let mut app = app;
        mesh.fleet.json("remove app.shop.sa.qshield.internal");
        assert_eq!(app.sidecar.wait_for_exit(), 1);
        let token = mesh.cluster.pod_token(NAMESPACE, "app", "qshield");
        let again = mesh.run_container(&app.host, &app.spec, 1, &token, Finished::run);
        assert_says(&again.stderr, "the pod shop/app was removed from the fleet");
    });
}

fn labels_decide_which_pods_get_a_sidecar(mesh: &Mesh) {
    let own = json!({"initContainers": [{"name": "migrate", "image": "app"}]});
    let injected = |namespace: &str, label: Option<&str>| {
        let labels = label.map(|value| json!({"qshield.internal/mesh": value}));
        let pod = mesh.dry_run(json!({"namespace": namespace, "labels": labels}), own.clone());
        succeeded(pod).parse::<Value>().unwrap()["spec"]["initContainers"].take()
    };
    let containers = injected(NAMESPACE, None);
    assert_eq!(column(&containers, "name"), json!(["qshield-init", "qshield-sidecar", "migrate"]));
    assert_eq!(column(&containers, "restartPolicy"), json!([null, "Always", null]));
    let added = [0, 1].map(|index| &containers[index]["securityContext"]["capabilities"]["add"]);
    assert_eq!(json!(added), json!([["NET_ADMIN"], null]));
    for (namespace, label, count) in
        [(NAMESPACE, Some("disabled"), 1), ("default", None, 1), ("default", Some("enabled"), 3)]
    {
        assert_eq!(injected(namespace, label).as_array().unwrap().len(), count);
    }

    let annotations = json!({"qshield.internal/cleartext-ports": "80 accept; flush ruleset"});
    let refused = mesh.dry_run(json!({"annotations": annotations}), json!({}));
    assert_says(&refused.stderr, r#"qshield.internal/cleartext-ports: "accept" isn't a port"#);
    assert_says(&mesh.dry_run(json!({}), json!({"hostNetwork": true})).stderr, "mesh=disabled");
    let allowing = |count| {
        let callers = Vec::from_iter((0..count).map(|number| format!("shop/a{number}"))).join(",");
        mesh.dry_run(json!({"annotations": {"qshield.internal/allow": callers}}), json!({}))
    };
    succeeded(allowing(100));
    assert_says(&allowing(101).stderr, "over the limit of 100 entries");
}

fn the_webhook_refuses_what_is_no_pod(mesh: &Mesh) {
    let sandbox = &mesh.fleet.sandbox;
    let flags = format!(
        "-sS --noproxy * --cacert home/control/keys/control-ca-ecdsa-p256.crt --data-binary @body https://{BETWEEN}:9443/inject"
    );
    for (body, expected) in [
        ("kind: Pod".to_owned(), "send an AdmissionReview"),
        ("[]".to_owned(), r#""allowed":false"#),
        (" ".repeat((1 << 20) + 1), "up to 1 MiB"),
    ] {
        sandbox.write("body", body);
        assert_says(
            &Finished::run(sandbox.command(bin_folder().join("curl"), &flags)).stdout,
            expected,
        );
    }
}

fn nothing_leaves_a_pod_that_has_no_table(mesh: &Mesh) -> Pod {
    patiently("the webhook is back", || mesh.dry_run(json!({}), json!({})).code == 0);
    let (early, outside) = (
        mesh.start_unannounced("early", 5, json!({}), json!({})),
        format!("{BETWEEN}:81").parse().unwrap(),
    );
    let _outside = App::start("outside", outside);
    assert_says(
        &early.get(15304, "/readyz"),
        "not ready\nthe control plane hasn't sent the mesh's table",
    );
    assert!(early.ask(outside).is_err());
    early.sidecar.assert_outcome("no_route", "the mesh's table");
    early
}

/// Gives the seven that it adds.
fn a_pod_has_8_sidecars(mesh: &Mesh, pod: &Pod) -> Vec<(Gateway, Host)> {
    let token = mesh.cluster.pod_token(NAMESPACE, &pod.name, "qshield");
    let host = |number: u8| {
        let host = Host::new(&format!("more{number}"), 20 + number);
        host.shell("ip link set lo up");
        host
    };
    let others = Vec::from_iter((2..=8).map(host).map(|host| {
        let sidecar = mesh.run_container(&host, &pod.spec, 1, &token, Gateway::spawn);
        let name = sidecar.listed_name();
        eventually("it is online", || mesh.fleet.node(&name)["online"] == true);
        (sidecar, host)
    }));
    let ninth = mesh.run_container(&host(9), &pod.spec, 1, &token, Finished::run);
    assert_says(&ninth.stderr, "this pod has 8 sidecars running");
    others
}

fn bad_tokens_are_refused(mesh: &Mesh) {
    let (spec, host) = (mesh.create("db", json!({}), json!({})), Host::new("db", 4));
    host.shell("ip link set lo up");
    mesh.create("legacy", json!({"labels": {"qshield.internal/mesh": "disabled"}}), json!({}));
    let refused = |token: &str, why: &str| {
        let done = mesh.run_container(&host, &spec, 1, token, Finished::run);
        assert!(done.code == 1 && done.stderr.contains(why), "{done:?}");
        assert!(!done.stderr.contains(token) && !mesh.fleet.plane.log().contains(token));
    };
    let token = |pod, audience| mesh.cluster.pod_token(NAMESPACE, pod, audience);
    let good = token("db", "qshield");
    refused(&token("db", "vault"), "audiences");
    refused(&expired(mesh, &good), "token has expired");
    refused(
        mesh.cluster.kubectl("-n shop create token db --audience qshield").trim(),
        "isn't bound to a pod",
    );
    refused(&token("legacy", "qshield"), "has no qshield-sidecar");
    let labels = Value::from_iter((0..=128).map(|number| (format!("key{number}"), "")));
    mesh.create("many", json!({"labels": labels}), json!({}));
    refused(&token("many", "qshield"), "over the limit of 128 labels");

    // The API server goes on passing a token that it has just reviewed.
    let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": {"token": good, "audiences": ["qshield"]}});
    mesh.cluster.sandbox.write("review.json", review.to_string());
    mesh.cluster.kubectl("create --validate=false -f review.json");
    mesh.delete("db");
    refused(&good, "the control plane refused to enrol this pod");
    assert!(
        !mesh
            .fleet
            .names()
            .iter()
            .any(|name| name.starts_with("db.") || name.starts_with("legacy."))
    );
}

/// The same token, as the API server would have signed it two hours ago.
fn expired(mesh: &Mesh, token: &str) -> String {
    let parts = Vec::from_iter(token.split('.'));
    let mut claims: Value =
        serde_json::from_slice(&Base64UrlUnpadded::decode_vec(parts[1]).unwrap()).unwrap();
    for name in ["iat", "nbf", "exp"] {
        claims[name] = (claims[name].as_i64().unwrap() - 7200).into();
    }
    let signed =
        format!("{}.{}", parts[0], Base64UrlUnpadded::encode_string(claims.to_string().as_bytes()));
    let sandbox = &mesh.cluster.sandbox;
    openssl::run(sandbox, "pkcs8 -topk8 -nocrypt -in accounts.key -outform DER -out accounts.der");
    let key =
        EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &sandbox.bytes("accounts.der"))
            .unwrap();
    let signature = key.sign(&SystemRandom::new(), signed.as_bytes()).unwrap();
    format!("{signed}.{}", Base64UrlUnpadded::encode_string(signature.as_ref()))
}

//! ClusterMeshPolicy and MeshPolicy.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::{Value, json};

use super::cluster::patiently;
use super::pods::{Mesh, NAMESPACE, Pod, with_mesh};
use crate::support::{assert_says, eventually};

const CLUSTER: &str = "default";

/// The name `default` stands for the cluster's.
fn resource(name: &str, spec: Value) -> Value {
    let (kind, namespace) =
        if name == CLUSTER { ("ClusterMeshPolicy", None) } else { ("MeshPolicy", Some(NAMESPACE)) };
    let metadata = json!({"name": name, "namespace": namespace});
    json!({"apiVersion": "qshield.internal/v1alpha1", "kind": kind, "metadata": metadata, "spec": spec})
}

impl Mesh {
    /// Gives its status.
    #[track_caller]
    fn set_policy(&self, name: &str, spec: Value, phase: &str) -> Value {
        self.cluster.apply(resource(name, spec));
        self.wait_for_phase(name, phase)
    }

    #[track_caller]
    fn wait_for_phase(&self, name: &str, phase: &str) -> Value {
        let kind = if name == CLUSTER { "clustermeshpolicy" } else { "meshpolicy" };
        let mut found = Value::Null;
        patiently(&format!("{name} is {phase}"), || {
            found = self.cluster.get(&format!("-n {NAMESPACE} {kind} {name}"));
            let status = &found["status"];
            status["phase"] == phase
                && status["observedGeneration"] == found["metadata"]["generation"]
        });
        found["status"].take()
    }

    fn revision(&self) -> Value {
        self.fleet.json("history")["revisions"][0]["revision"].take()
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn resources_drive_rollouts_and_a_namespace_cannot_weaken_the_clusters_policy() {
    with_mesh("", |mut mesh| {
        let labelled = |name, number| {
            mesh.start_pod(name, number, json!({"labels": {"app": name}}), json!({}))
        };
        let (app, db) = (labelled("app", 2), labelled("db", 3));
        let _app = db.serve(8080);
        eventually("it is reached", || app.ask(db.at(8080)).is_ok());
        a_rotation_fails_no_connection(&mesh, &app, &db);
        bad_resources_change_nothing(&mesh);

        let only = |app, group| json!({"policy": "post-quantum", "keyExchange": [group], "selector": {"matchLabels": {"app": app}}});
        mesh.set_policy("db", only("db", "MLKEM1024"), "Active");
        wait_for_policies([&app, &db], ["post-quantum", "custom-post-quantum"]);
        assert_eq!(app.ask(db.at(8080)).unwrap(), "db");
        db.sidecar.wait_for(r#""group":"MLKEM1024""#);
        let blocked = mesh.set_policy("app", only("app", "MLKEM768"), "Blocked");
        assert_says(
            &blocked.to_string(),
            "app.shop.sa.qshield.internal: it connects to db.shop.sa.qshield.internal",
        );
        // A bad edit leaves what was in force.
        mesh.set_policy("db", only("db", "X25519"), "Invalid");
        wait_for_policies([&app, &db], ["post-quantum", "custom-post-quantum"]);
        mesh.cluster.kubectl("-n shop delete meshpolicy db");
        mesh.wait_for_phase("app", "Active");
        wait_for_policies([&app, &db], ["custom-post-quantum", "post-quantum"]);

        // An emergency change stays, whatever a namespace does and through a restart.
        mesh.fleet.json("apply hqc");
        mesh.wait_for_phase(CLUSTER, "Overridden");
        let revision = mesh.revision();
        mesh.fleet.kill_plane();
        mesh.fleet.start_plane();
        let refused = mesh.set_policy("app", json!({"policy": "post-quantum"}), "Invalid");
        assert_says(
            &refused.to_string(),
            "permits X25519MLKEM768, unlike the cluster's policy hqc",
        );
        assert_eq!(mesh.revision(), revision);
        wait_for_policies([&app, &db], ["hqc"; 2]);
        a_namespace_with_many_policies_hides_no_others(&mesh);
        a_namespace_has_8_policies_and_the_fleet_56(&mesh);
    });
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn after_32_changes_a_namespace_gets_one_every_10_seconds() {
    with_mesh("", |mesh| {
        let start = Instant::now();
        for app in 0..35 {
            let selector = json!({"matchLabels": {"app": format!("a{app}")}});
            mesh.set_policy(
                "one",
                json!({"policy": "post-quantum", "selector": selector}),
                "Active",
            );
        }
        assert!(start.elapsed() >= Duration::from_secs(30));
    });
}

#[track_caller]
fn wait_for_policies(pods: [&Pod; 2], names: [&str; 2]) {
    eventually(&format!("they are on {names:?}"), || pods.map(Pod::policy) == names);
}

fn a_rotation_fails_no_connection(mesh: &Mesh, app: &Pod, db: &Pod) {
    struct StopOnDrop<'a>(&'a AtomicBool);
    impl Drop for StopOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let _stop = StopOnDrop(&is_done);
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                assert_eq!(app.ask(db.at(8080)).unwrap(), "db");
            }
        });
        mesh.cluster.apply(resource(CLUSTER, json!({"policy": "hqc"})));
        mesh.cluster.kubectl("wait --for=condition=Ready clustermeshpolicy/default --timeout 25s");
        wait_for_policies([app, db], ["hqc"; 2]);
        db.sidecar.wait_for(r#""group":"X25519HQC3""#);
        mesh.set_policy(CLUSTER, json!({"policy": "post-quantum"}), "Active");
    });
    let history = mesh.fleet.json("history");
    assert_says(history["revisions"][0]["actor"].as_str().unwrap(), "generation 2");

    // A frozen pod holds the first step up for about five seconds, and then it counts as gone.
    db.sidecar.signal(Signal::STOP);
    let mut watch = crate::peers::Process::spawn(
        mesh.cluster.command("kubectl", "get clustermeshpolicy --watch"),
    );
    watch.wait_for("Active");
    mesh.cluster.apply(resource(CLUSTER, json!({"policy": "cnsa2"})));
    watch.wait_for(" db.shop.sa.qshield.internal/");
    assert_says(&watch.output(), "certify");
    db.sidecar.signal(Signal::CONT);
    mesh.set_policy(CLUSTER, json!({"policy": "post-quantum"}), "Active");
    wait_for_policies([app, db], ["post-quantum"; 2]);
}

fn bad_resources_change_nothing(mesh: &Mesh) {
    let before = mesh.revision();
    let mut second = resource(CLUSTER, json!({"policy": "compatible"}));
    second["metadata"]["name"] = "second".into();
    assert_says(&mesh.cluster.try_apply(second).stderr, "a cluster has one policy");
    assert_says(
        &mesh.cluster.try_apply(resource("db", json!({"policy": "none"}))).stderr,
        "Unsupported value",
    );
    let labels = Value::from_iter((0..17).map(|number| (format!("l{number}"), "a")));
    for (selector, why) in [
        (json!({"matchLabels": labels}), "must have at most 16"),
        (json!({"matchLabels": {}, "matchExpressions": [{"key": "a"}]}), "must have at most 0"),
    ] {
        let manifest = resource("db", json!({"policy": "cnsa2", "selector": selector}));
        mesh.cluster.sandbox.write("selector.json", manifest.to_string());
        let refused = mesh.cluster.try_kubectl("create --validate=false -f selector.json");
        assert_says(&refused.stderr, why);
    }
    for (name, spec, phase, why) in [
        ("db", json!({"policy": "hybrid"}), "Invalid", "a namespace can only narrow"),
        ("db", json!({"policy": "cnsa2", "drain": "1h"}), "Invalid", "has a drain of 1h"),
        (
            CLUSTER,
            json!({"policy": "hqc", "keyExchange": ["MLKEM786"]}),
            "Invalid",
            "did you mean `MLKEM768`",
        ),
        (
            CLUSTER,
            json!({"policy": "hqc", "signatures": ["ML-DSA-44"]}),
            "Blocked",
            "no usable certificate",
        ),
        (CLUSTER, json!({"policy": "post-quantum"}), "Active", "in force"),
    ] {
        assert_says(&mesh.set_policy(name, spec, phase).to_string(), why);
    }
    assert_eq!(mesh.revision(), before);
}

/// They fill more than a page of the list.
fn a_namespace_with_many_policies_hides_no_others(mesh: &Mesh) {
    let many = (10..70).map(|number| {
        let mut one = resource(&format!("p{number}"), json!({"policy": "hybrid"}));
        one["metadata"]["namespace"] = "default".into();
        one
    });
    let list = json!({"apiVersion": "v1", "kind": "List", "items": Value::from_iter(many)});
    mesh.cluster.sandbox.write("many.json", list.to_string());
    mesh.cluster.kubectl("create --validate=false -f many.json");
    mesh.set_policy("last", json!({"policy": "hybrid"}), "Invalid");
    let phase =
        |name| mesh.cluster.get(&format!("-n default meshpolicy {name}"))["status"]["phase"].take();
    patiently("the 16th has a status", || phase("p25") == "Invalid");
    assert!(phase("p26").is_null());
}

fn a_namespace_has_8_policies_and_the_fleet_56(mesh: &Mesh) {
    let spec = |app: &str| json!({"policy": "hqc", "selector": {"matchLabels": {"app": app}}});
    let names = Vec::from_iter((1..=8).map(|number| format!("a{number}")));
    names.iter().for_each(|name| mesh.cluster.apply(resource(name, spec(name))));
    names.iter().for_each(|name| drop(mesh.wait_for_phase(name, "Active")));
    let refusal = |app| mesh.set_policy("ninth", spec(app), "Invalid")["message"].to_string();
    assert_says(&refusal("one"), "a namespace can have 8 policies");

    // The operator's rules count toward the 56.
    for number in 0..49 {
        mesh.fleet.invite(&format!("node{number} --label group=g{number}"));
        mesh.fleet.json(&format!("apply hqc --label group=g{number} --now"));
    }
    mesh.cluster.kubectl("-n shop delete meshpolicy a1");
    patiently("its rule has gone", || {
        !mesh.fleet.json("status")["policy"].to_string().contains("=a1")
    });
    assert_says(&refusal("another"), "the fleet has 56 policies by label");
}

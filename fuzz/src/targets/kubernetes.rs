//! An admission review, and the objects that a cluster's users write.

use qshield_kubernetes::{Injector, fuzzing};
use serde_json::{Value, json};

use crate::{first_line, parts};

pub fn run(input: &[u8]) {
    match first_line(input) {
        ("review", json) => serde_json::from_slice(json).into_iter().for_each(review),
        ("annotations", rest) => {
            let [allow, ports] = parts(rest).map(String::from_utf8_lossy);
            let annotations = json!({ "qshield.internal/allow": allow, "qshield.internal/cleartext-ports": ports });
            let pod =
                json!({ "metadata": { "annotations": annotations }, "spec": { "containers": [] } });
            review(json!({ "request": { "namespace": "shop", "object": pod } }));
        }
        ("mesh", rest) => fuzzing::mesh(parts(rest)),
        ("policy", json) => fuzzing::policy(json),
        ("ingress", json) => fuzzing::ingress(json),
        _ => {}
    }
}

fn review(review: Value) {
    let injector = Injector {
        image: String::new(),
        resources: json!({}),
        trust_domain: "example.org".to_owned(),
        control_plane: Vec::new(),
        control_key: Vec::new(),
        revision_key: Vec::new(),
    };
    let response = injector.review(&review)["response"].take();
    assert_eq!(response["uid"], review["request"]["uid"]);
    let Some(patch) = response["patch"].as_str() else { return };
    let patch: Value =
        serde_json::from_slice(&qshield_fleet::base64::decode(patch).unwrap()).unwrap();
    for added in &patch[1]["value"].as_array().unwrap()[..2] {
        assert!(added["name"].as_str().unwrap().starts_with("qshield-"));
        // The kubelet would expand it.
        assert!(!json!([added["args"], added["env"]]).to_string().contains("$("));
    }
}

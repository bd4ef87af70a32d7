//! Assertions on access log lines and on start-up errors.

use serde_json::Value;

use crate::support::Sandbox;

/// The line has each of these fields, with these values.
#[track_caller]
pub fn logged(line: &Value, fields: Value) {
    for (name, value) in fields.as_object().unwrap() {
        assert_eq!(line.get(name), Some(value), "{name} in {line}");
    }
}

/// The connection ended with this outcome, for a reason with this text, and carried nothing.
#[track_caller]
pub fn refused(line: &Value, outcome: &str, reason: &str) {
    logged(line, serde_json::json!({"outcome": outcome, "bytes_in": 0, "bytes_out": 0}));
    assert!(line["reason"].as_str().unwrap().contains(reason), "no {reason:?} in {line}");
}

/// `serve` fails with these flags, and its error has each of these texts.
#[track_caller]
pub fn serve_wont_start(sandbox: &Sandbox, flags: &str, texts: &[&str]) {
    super::ca::fails(sandbox, &format!("serve --listen 0 {flags}"), texts);
}

/// The JSON of a scan that must succeed.
#[track_caller]
pub fn scanned(sandbox: &Sandbox, command: &str) -> Value {
    sandbox.ok(&format!("{command} --out scan.json"));
    serde_json::from_str(&sandbox.read("scan.json")).unwrap()
}

//! Assertions on access log lines and on start-up errors.

use serde_json::Value;

use crate::support::{Sandbox, assert_reason, logged};

/// The connection ended with this outcome, for a reason with this text, and carried nothing.
#[track_caller]
pub fn refused(line: &Value, outcome: &str, reason: &str) {
    assert_reason(line, outcome, reason);
    logged(line, serde_json::json!({"bytes_in": 0, "bytes_out": 0}));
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
    sandbox.read_json("scan.json")
}

//! SARIF 2.1.0, for code review tools. It has what needs work, and so nothing of no risk.

use std::collections::BTreeMap;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::without_nulls;
use crate::finding::{BaselineState, FileFinding, Finding, Found, Risk};
use crate::inventory::Scan;

const ESCAPED_IN_PATHS: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_').remove(b'~');

pub fn sarif(scan: &Scan) -> Value {
    let at_risk = || scan.findings.iter().filter(|one| one.risk != Risk::None);
    let rules: BTreeMap<String, String> = at_risk().map(rule).collect();
    let rules = rules.into_iter().map(|(id, title)| {
        let title = message(&title);
        json!({ "id": id, "shortDescription": title, "properties": { "tags": ["security", "cryptography"] } })
    });
    let warnings =
        scan.warnings.iter().map(|text| json!({ "level": "warning", "message": message(text) }));
    json!({
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "version": "2.1.0",
        "runs": [{
            "tool": { "driver": { "name": "qshield", "version": env!("CARGO_PKG_VERSION"), "rules": Vec::from_iter(rules) } },
            "invocations": [{ "executionSuccessful": true, "toolExecutionNotifications": Vec::from_iter(warnings) }],
            "results": Vec::from_iter(at_risk().map(result)),
        }],
    })
}

/// Its id and its title.
fn rule(finding: &Finding) -> (String, String) {
    let (kind, what) = match finding.file() {
        Some(file) => (file.kind.name(), file.algorithm.as_deref()),
        None => ("endpoint", None),
    };
    let what = what.unwrap_or(finding.status().name());
    (format!("{kind}/{what}"), format!("{what} ({})", kind.replace('-', " ")))
}

fn result(finding: &Finding) -> Value {
    let file = finding.file();
    let level = match finding.risk {
        Risk::Critical => "error",
        Risk::Moderate | Risk::Unknown => "warning",
        Risk::Low | Risk::None => "note",
    };
    let subject = match &finding.found {
        Found::File(file) => file
            .sized_algorithm()
            .map_or(file.evidence.clone(), |name| format!("{name} in {}", file.evidence)),
        Found::Network(one) => format!("{} on {}", one.full_protocol(), one.server),
    };
    let reasons = Vec::from_iter(finding.reasons_and_notes().map(String::as_str));
    let text = format!("{subject}: {}. {}", reasons.join("; "), finding.advice.join(" "));
    let state = file.and_then(|file| file.baseline).map(|state| match state {
        BaselineState::New => "new",
        BaselineState::Known => "unchanged",
    });
    let endpoint =
        || json!({ "logicalLocations": [{ "name": finding.place(), "kind": "resource" }] });
    without_nulls(json!({
        "ruleId": rule(finding).0,
        "level": level,
        "message": message(text.trim()),
        "locations": [file.map_or_else(endpoint, location)],
        "partialFingerprints": file.map(|file| json!({ "qshield/v1": file.fingerprint })),
        "baselineState": state,
        "properties": {
            "risk": finding.risk,
            "status": finding.status(),
            "replacement": file.and_then(|file| file.replacement.as_ref()),
        },
    }))
}

fn location(file: &FileFinding) -> Value {
    let path = utf8_percent_encode(&file.path, ESCAPED_IN_PATHS);
    let artifact = match file.path.starts_with('/') {
        true => json!({ "uri": format!("file://{path}") }),
        false => json!({ "uri": path.to_string(), "uriBaseId": "%SRCROOT%" }),
    };
    json!({
        "physicalLocation": { "artifactLocation": artifact, "region": file.line.map(|line| json!({ "startLine": line })) },
        "logicalLocations": file.scope.as_ref().map(|name| [json!({ "name": name })]),
    })
}

/// Even in plain text, SARIF reads `[a](b)` as a link and `{0}` as a placeholder.
fn message(text: &str) -> Value {
    let text = text.replace('\\', r"\\").replace('[', r"\[").replace(']', r"\]");
    json!({ "text": text.replace('{', "{{").replace('}', "}}") })
}

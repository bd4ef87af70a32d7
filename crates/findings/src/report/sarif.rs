//! SARIF 2.1.0, for code review tools. It has what needs work, and so nothing of no risk.

use std::collections::BTreeMap;

use aws_lc_rs::digest::{SHA256, digest};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::without_nulls;
use crate::finding::{BaselineState, Finding, Found, Risk};
use crate::inventory::Scan;

const ESCAPED_IN_PATHS: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_').remove(b'~');

/// GitHub refuses a run with more.
const MAX_RESULTS: usize = 25_000;
const HELP: &str = "A quantum computer could break classical public-key algorithms, and read traffic that was \
    recorded before it existed. Each result says why it matters, and what to move to.";

pub fn sarif(scan: &Scan) -> Value {
    let all = scan.findings.iter().filter(|one| one.risk != Risk::None);
    let at_risk = || all.clone().take(MAX_RESULTS);
    // The worst come first, and set their rule's severity.
    let mut rules = BTreeMap::new();
    for (finding, (id, title)) in at_risk().map(|one| (one, rule(one))) {
        rules.entry(id).or_insert((title, finding.risk));
    }
    let rules = rules.into_iter().map(|(id, (title, risk))| {
        let severity = match risk {
            Risk::Critical => "9.1",
            Risk::Moderate | Risk::Unknown => "5.0",
            Risk::Low | Risk::None => "2.0",
        };
        json!({
            "id": id,
            "shortDescription": message(&title),
            "fullDescription": message(&format!("{title}, as found by `qshield scan`.")),
            "help": { "text": HELP },
            "properties": { "tags": ["security", "cryptography"], "security-severity": severity },
        })
    });
    let cut = all
        .clone()
        .nth(MAX_RESULTS)
        .map(|_| format!("only the worst {MAX_RESULTS} findings are listed"));
    let warnings = scan.warnings.iter().chain(&cut);
    let warnings = warnings.map(|text| json!({ "level": "warning", "message": message(text) }));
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
    let inside =
        file.and_then(|file| file.archive.as_ref()).map(|_| format!(" at {}", finding.place()));
    let subject = subject + &inside.unwrap_or_default();
    let reasons = Vec::from_iter(finding.reasons_and_notes().map(String::as_str));
    let text = format!("{subject}: {}. {}", reasons.join("; "), finding.advice.join(" "));
    let state = file.and_then(|file| file.baseline).map(|state| match state {
        BaselineState::New => "new",
        BaselineState::Known => "unchanged",
    });
    let fingerprint = file.map_or_else(
        || hex::encode(&digest(&SHA256, finding.key().as_bytes()).as_ref()[..16]),
        |file| file.fingerprint.clone(),
    );
    without_nulls(json!({
        "ruleId": rule(finding).0,
        "level": level,
        "message": message(text.trim()),
        "locations": [location(finding)],
        "partialFingerprints": { "qshield/v1": fingerprint, "primaryLocationLineHash": fingerprint },
        "baselineState": state,
        "properties": {
            "risk": finding.risk,
            "status": finding.status(),
            "replacement": file.and_then(|file| file.replacement.as_ref()),
        },
    }))
}

/// GitHub needs a path and a region for every result, so an endpoint gets a path that no file has.
fn location(finding: &Finding) -> Value {
    let (path, line, logical) = match &finding.found {
        Found::Network(one) => {
            let logical = json!({ "name": one.server, "kind": "resource" });
            (format!("endpoints/{}", one.server.replace('/', "_")), None, Some(logical))
        }
        Found::File(file) => match &file.archive {
            Some(archive) => (archive.clone(), None, Some(json!({ "name": finding.place() }))),
            None => (
                file.path.clone(),
                file.line,
                file.scope.as_ref().map(|name| json!({ "name": name })),
            ),
        },
    };
    let (artifact, line) = (artifact(&path), line.unwrap_or(1));
    let region = json!({ "startLine": line, "startColumn": 1, "endLine": line, "endColumn": 2 });
    json!({
        "physicalLocation": { "artifactLocation": artifact, "region": region },
        "logicalLocations": logical.map(|one| [one]),
    })
}

fn artifact(path: &str) -> Value {
    let escaped = |path| utf8_percent_encode(path, ESCAPED_IN_PATHS);
    match path.split_once(":/") {
        _ if path.starts_with('/') => json!({ "uri": format!("file://{}", escaped(path)) }),
        Some((drive, rest)) if matches!(drive.as_bytes(), [b'A'..=b'Z' | b'a'..=b'z']) => {
            json!({ "uri": format!("file:///{drive}:/{}", escaped(rest)) })
        }
        _ => json!({ "uri": escaped(path).to_string(), "uriBaseId": "%SRCROOT%" }),
    }
}

/// Even in plain text, SARIF reads `[a](b)` as a link and `{0}` as a placeholder.
fn message(text: &str) -> Value {
    let text = text.replace('\\', r"\\").replace('[', r"\[").replace(']', r"\]");
    json!({ "text": text.replace('{', "{{").replace('}', "}}") })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_on_a_windows_drive_is_absolute() {
        assert_eq!(artifact("C:/a b/c"), json!({ "uri": "file:///C:/a%20b/c" }));
    }
}

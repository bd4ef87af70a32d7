//! Captures of other people's traffic, against what tshark reads in them. Their addresses are real,
//! and are never contacted.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::data;
use crate::peers::{Process, python};
use crate::support::expect::scanned;
use crate::support::{Sandbox, logged};

fn captures() -> Vec<PathBuf> {
    [data::files("captures", ".pcap"), data::files("captures", ".pcapng")].concat()
}

fn read(sandbox: &Sandbox, file: &Path) -> Value {
    scanned(sandbox, &format!("scan capture {}", file.display()))
}

#[test]
#[ignore = "needs public vectors; run scripts/ci/system-tests"]
fn every_connection_is_read_as_tshark_reads_it() {
    let (sandbox, table) =
        (Sandbox::new(), std::fs::read_to_string(data::path("captures/expected.tsv")).unwrap());
    let mut lines = table.lines().map(|line| line.split('\t'));
    let heading = lines.next().unwrap();
    let rows: Vec<HashMap<&str, &str>> =
        lines.map(|cells| heading.clone().zip(cells).collect()).collect();
    assert!(rows.len() >= 29);
    for row in rows {
        let scan = read(&sandbox, &data::path(&format!("captures/{}", row["file"])));
        let [finding] = &scan["findings"].as_array().unwrap()[..] else {
            panic!("{row:?} gave {scan:#}")
        };
        let cell = |name: &str| Some(row[name]).filter(|cell| *cell != "-");
        let starttls = row["protocol"].strip_suffix("+starttls");
        let is_safe = ["MLKEM", "Kyber", "mlkem"].iter().any(|part| row["group"].contains(part));
        let status = match cell("version") {
            _ if row["notes"].contains("cleartext") => "cleartext",
            None => "unknown",
            Some(_) if is_safe => "quantum-safe",
            Some(_) => "classical",
        };
        // SSLv2 has no other, and tshark names none.
        let exchange = cell("group").or((row["version"] == "SSLv2").then_some("rsa-transport"));
        logged(
            finding,
            json!({
                "client": row["client"],
                "server": row["server"],
                "protocol": starttls.map_or(row["protocol"], |_| "tls"),
                "starttls": starttls,
                "version": cell("version"),
                "key_exchange": exchange.map(|name| if name == "x25519" { "X25519" } else { name }),
                "cipher": cell("cipher"),
                "sni": cell("sni"),
                "status": status,
            }),
        );
        assert_eq!(finding["hello_retry"] == true, row["hello_retry"] == "yes", "{row:?}");
        let shares = cell("client_key_shares").map_or(0, |shares| shares.split(',').count());
        assert_eq!(finding["client_key_shares"].as_array().unwrap().len(), shares, "{row:?}");
        if let Some((_, rest)) = row["notes"].split_once("hostkey=") {
            assert_eq!(finding["signature"], rest.split(';').next().unwrap());
        }
    }
}

#[test]
#[ignore = "needs public vectors; run scripts/ci/system-tests"]
fn a_capture_that_is_cut_off_gives_what_came_before_and_an_unknown_finding() {
    let sandbox = Sandbox::new();
    for name in ["salrashid123-trace.pcap", "retina-quic_kyber.pcapng"] {
        let whole = std::fs::read(data::path(&format!("captures/{name}"))).unwrap();
        sandbox.write("cut", &whole[..whole.len() - 9]);
        let scan = read(&sandbox, Path::new("cut"));
        assert!(
            scan["findings"][0]["status"] == "unknown"
                && scan["findings"][1]["status"] == "quantum-safe"
                && scan["warnings"].to_string().contains("cut off"),
            "{scan:#}"
        );
    }
}

#[test]
#[ignore = "needs public vectors; run scripts/ci/system-tests"]
fn cboms_are_valid_cyclonedx_whether_full_or_empty() {
    let sandbox = Sandbox::new();
    let server = sandbox.serve("--policy compatible");
    let all = Vec::from_iter(captures().iter().map(|file| file.display().to_string())).join(" ");
    sandbox.write("nothing.log", "");
    for (command, file) in [
        (format!("scan capture {all}"), "captures"),
        (format!("scan hosts {}", server.address()), "hosts"),
        ("scan logs nothing.log".to_owned(), "empty"),
    ] {
        sandbox.ok(&format!("{command} --out {file}.cdx.json"));
        let arguments = format!("{} {file}.cdx.json", data::path("cyclonedx").display());
        let report = Process::run(python::command(&sandbox, "validate_cbom.py", &arguments));
        assert_eq!(report.assert_success().output.trim() == "0 assets", file == "empty");
    }
}

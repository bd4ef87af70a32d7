//! What the scanners read.

use std::io::{Read, Write};

use serde_json::json;

use super::numbered;
use crate::support::{Sandbox, assert_says, backend, column};

#[test]
fn a_log_line_has_1_mib() {
    let sandbox = Sandbox::new();
    let line = |server: &str, bytes: usize| {
        let entry = json!({ "server": server, "ssl_protocol": "TLSv1.2" }).to_string();
        " ".repeat(bytes - entry.len()) + &entry + "\n"
    };
    sandbox.write("a.log", [line("a", 1 << 20), line("b", (1 << 20) + 1), line("c", 99)].concat());
    let scan = sandbox.json("scan logs a.log");
    assert_eq!(column(&scan["findings"], "server"), json!(["a", "c", "a.log"]));
    assert_eq!(
        scan["warnings"],
        json!(["a.log: 1 lines were no access log entries or over 1 MiB, the first at line 2"])
    );
}

#[test]
fn a_finding_lists_16_clients_and_counts_all() {
    let sandbox = Sandbox::new();
    let line = "{\"server\":\"a\",\"client\":\"10.0.0.#\",\"ssl_protocol\":\"TLSv1.2\"}\n";
    sandbox.write("a.log", numbered(17, line));
    let finding = &sandbox.json("scan logs a.log")["findings"][0];
    assert_eq!(finding["clients"].as_array().unwrap().len(), 16);
    assert_eq!(finding["connections"], 17);
}

#[test]
fn of_a_file_over_16_mib_only_64_kib_is_searched() {
    let sandbox = Sandbox::new();
    sandbox.ok("key generate --algorithm age --out key");
    let key = sandbox.ok("key public key");
    let key = key.lines().last().unwrap();
    for (name, before) in [("within", (64 << 10) - key.len()), ("past", 64 << 10)] {
        sandbox.write_sparse(name, &format!("{}{key}\n", "\n".repeat(before)), (16 << 20) + 1);
    }
    let scan = sandbox.json("scan files within past");
    assert_eq!(column(&scan["findings"], "path"), json!(["past", "within", "within"]));
    assert_eq!(column(&scan["findings"], "kind"), json!(["unread", "unread", "public-key"]));
    assert_eq!(scan["files"]["skipped"]["too_large"], 2);
}

#[test]
fn a_probe_stops_at_128_kib_without_waiting_for_more() {
    let server = backend::with(|mut stream| {
        let record = [&[22, 3, 3, 0x3f, 0xfb][..], &[0x63; 0x3ffb]].concat();
        let _ = stream.write_all(&record.repeat(8));
        let _ = stream.read_to_end(&mut Vec::new());
    });
    let scan = Sandbox::new().json(&format!("scan hosts tls://{server} --timeout 1m"));
    assert!(scan["findings"][0]["reason"].as_str().unwrap().contains("too long"), "{scan}");
}

#[test]
fn a_table_of_targets_has_up_to_19_rows_of_titles() {
    let (sandbox, (_closed, address)) = (Sandbox::new(), backend::dead());
    let table = |titles| "Our servers\n".repeat(titles) + &format!("host,owner\n{address},us\n");
    sandbox.write("list", table(19));
    let scan = sandbox.json("scan hosts --targets list");
    assert_eq!(column(&scan["findings"], "server"), json!([address]));
    sandbox.write("list", table(20));
    sandbox.fails("scan hosts --targets list", 1, "begin a title with #");
}

#[test]
fn a_scan_has_50_000_findings_and_sarif_the_worst_25_000() {
    let sandbox = Sandbox::new();
    sandbox.write("a.log", numbered(50_001, "{\"server\":\"s#\",\"ssl_protocol\":\"TLSv1.2\"}\n"));
    let done = sandbox.run("scan logs a.log --format sarif");
    assert_says(&done.stderr, "left out past the limit of 50000 findings");
    assert_eq!(done.stdout.matches("\"ruleId\"").count(), 25_000);
    assert!(done.stdout.contains("only the worst 25000"));
}

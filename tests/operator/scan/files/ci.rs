//! Suppressions, baselines and SARIF, and files in the inventory.

use serde_json::json;

use super::{USES_RSA, assert_marked, text};
use crate::scan::{assert_has, rows};
use crate::support::{Fleet, Sandbox};

#[test]
fn a_comment_turns_off_its_line_the_next_or_the_file() {
    let code = "import hashlib as h
h.md5()  # qshield: ignore, it is a cache key
# qshield: ignore
h.md5()
h.md5() => MD5
print('write # qshield: ignore-file to skip it')
h.md5(), h.sha1()  # qshield: ignore[sha1] => MD5";
    let whole =
        "# qshield: ignore-file[TLSv1.2]\nssl_protocols TLSv1.2;\nssl_ecdh_curve X25519; => X25519";
    assert_marked(&[("a.py", code), ("a.conf", whole)], "", |one| text(one, "algorithm"));
}

#[test]
fn with_a_baseline_only_new_findings_fail() {
    let sandbox = Sandbox::new();
    sandbox.write("src/a.py", USES_RSA);
    sandbox.fails("scan files --fail-on low --out known.json", 3, "1 of 1 findings");
    let check = "scan files --fail-on low --baseline known.json";
    sandbox.write("src/a.py", format!("# Moved down.\n\n{USES_RSA}"));
    assert!(sandbox.ok(check).contains("In the baseline, and not listed: 1."));
    std::fs::rename(sandbox.path("src"), sandbox.path("lib")).unwrap();
    sandbox.ok(check);

    sandbox.write("lib/a.py", format!("def new():\n    return rsa.newkeys(2048)\n{USES_RSA}"));
    sandbox.fails(&format!("{check} --out new.sarif"), 3, "1 of 2 findings");
    std::fs::rename(sandbox.path("lib"), sandbox.path("src")).unwrap();
    sandbox.fails(&format!("{check} --out new.sarif"), 3, "1 of 2 findings");
    let sarif = sandbox.read_json("new.sarif");
    let results = &sarif["runs"][0]["results"];
    assert_eq!(rows(results, &["baselineState"]), ["new", "unchanged"]);
    assert_has(&results[0], json!({ "ruleId": "code/RSA", "level": "warning" }));
    assert_has(
        &results[0]["locations"][0]["physicalLocation"],
        json!({ "artifactLocation": { "uri": "src/a.py" }, "region": { "startLine": 2 } }),
    );
    assert!(results[0]["message"]["text"].as_str().unwrap().contains("Move to ML-DSA-65"));
}

#[test]
fn a_baseline_excuses_no_other_key_and_nothing_for_a_file_that_wasnt_scanned() {
    let sandbox = Sandbox::new();
    sandbox.write("tests/a.py", USES_RSA);
    sandbox.ok("key generate --algorithm Ed25519 --out tests/key");
    sandbox.ok("scan files --out known.json");
    sandbox.write("src/a.py", USES_RSA);
    sandbox.fails("scan files src --fail-on low --baseline known.json", 3, "1 of 1 findings");
    std::fs::remove_dir_all(sandbox.path("tests")).unwrap();
    sandbox.ok("key generate --algorithm Ed25519 --out src/key");
    sandbox.fails("scan files --fail-on low --baseline known.json", 3, "1 of 2 findings");
}

#[test]
fn a_baseline_must_be_a_scan_of_files() {
    let sandbox = Sandbox::new();
    sandbox.write("empty.log", "");
    sandbox.ok("scan logs empty.log --out logs.json");
    sandbox.fails("scan files --baseline logs.json", 1, "isn't a scan of files");
    sandbox.fails("scan files --baseline missing.json", 1, "missing.json: can't read it");
}

#[test]
fn a_site_gives_a_folder_its_tenant_and_lifetime() {
    let sandbox = Sandbox::new();
    ["billing/a.py", "billing-old/a.py"].iter().for_each(|name| sandbox.write(name, USES_RSA));
    sandbox.write(
        "sites.toml",
        "[[site]]\npaths = './billing/'\ntenant = 'money'\ndata_lifetime = 30",
    );
    let found = sandbox.findings_in("--sites sites.toml");
    assert_has(&found[0], json!({ "path": "billing/a.py", "tenant": "money", "risk": "critical" }));
    assert_has(
        &found[1],
        json!({ "tenant": null, "risk": "moderate", "profiles": { "nist": { "outcome": "fails" } } }),
    );
}

#[test]
fn a_later_scan_of_a_name_replaces_the_earlier_in_a_report_and_at_the_control_plane() {
    let fleet = Fleet::new();
    let sandbox = &fleet.sandbox;
    sandbox.write("tree/a.py", USES_RSA);
    sandbox.fails("scan files tree --send", 1, "--send needs --name");
    sandbox.ok("scan files tree --name shop --send --out shop-before.json");
    sandbox.ok("scan files tree --name bank --send --out bank.json");
    assert_eq!(rows(&fleet.json("inventory")["findings"], &["path"]), ["tree/a.py"; 2]);
    sandbox.write("tree/a.py", "");
    sandbox.ok("scan files tree --name shop --send --out shop.json");
    for all in
        [sandbox.json("report shop.json bank.json shop-before.json"), fleet.json("inventory")]
    {
        assert_eq!(rows(&all["findings"], &["name", "algorithm"]), ["bank RSA"]);
    }
    let changes = &sandbox.json("report shop.json --since shop-before.json")["changes"];
    assert_eq!(rows(changes, &["change", "server"]), ["gone tree/a.py"]);
}

#[test]
fn unnamed_scans_of_two_trees_keep_all_their_findings_and_two_checkouts_are_one() {
    let fleet = Fleet::new();
    let sandbox = &fleet.sandbox;
    let scan_in = |folder: &str, flags: &str| {
        let mut command = sandbox.qshield(&format!("scan files {flags}"));
        assert!(command.current_dir(sandbox.path(folder)).output().unwrap().status.success());
    };
    for tree in ["shop", "bank"] {
        sandbox.write(&format!("{tree}/a.py"), USES_RSA);
        sandbox.ok(&format!("key generate --algorithm Ed25519 --out {tree}/key"));
    }
    assert!(sandbox.command("cp", "-r shop checkout").status().unwrap().success());
    ["shop", "bank", "checkout"].iter().for_each(|tree| scan_in(tree, "--out scan.json"));
    let count = |scans: &str| {
        sandbox.json(&format!("report {scans}"))["findings"].as_array().unwrap().len()
    };
    let each = count("shop/scan.json");
    assert_eq!(count("shop/scan.json bank/scan.json --data-lifetime 1"), 2 * each);
    let cbom = sandbox.ok("report shop/scan.json bank/scan.json --format cbom");
    assert_eq!(cbom.matches("\"private-key\"").count(), 2);

    scan_in("checkout", "--baseline ../shop/scan.json --fail-on low --out again.json");
    assert_eq!(count("shop/scan.json checkout/scan.json checkout/again.json"), each);
    assert_eq!(
        sandbox.json("report checkout/scan.json --since shop/scan.json")["changes"],
        json!([])
    );

    // A stored scan may have no ID.
    for tree in ["shop", "bank"] {
        let without_id = sandbox.read(&format!("{tree}/scan.json")).replace("tree_id", "other");
        sandbox.write(&format!("{tree}.json"), without_id);
    }
    assert_eq!(count("shop.json bank.json shop.json"), 2 * each);

    sandbox.fails("report shop.json bank.json --send", 1, "scan again with --name");
    ["shop", "bank"].iter().for_each(|tree| scan_in(tree, &format!("--name {tree} --send")));
    assert_eq!(fleet.json("inventory")["findings"].as_array().unwrap().len(), 2 * each);
}

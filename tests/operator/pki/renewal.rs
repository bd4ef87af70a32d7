//! `ca renew`, and an issuing CA under a passphrase.

use serde_json::Value;

use crate::support::{Sandbox, backend, echoes, eventually};

const INIT: &str = "ca init --dir ca --root-algorithm ML-DSA-44";

#[test]
fn a_renewal_keeps_all_but_the_dates_and_a_gateway_takes_it_up() {
    let sandbox = Sandbox::new();
    sandbox.ok(INIT);
    let old = sandbox.json("ca issue --dir ca --name localhost,spiffe://example/a --usage server --tenant acme --role x,y --valid 1h --out a");
    let server = sandbox.serve(&format!("--cert a.crt --key a.key --to {}", backend::echo()));
    let expiry = || server.metric("qshield_certificate_expiry_timestamp_seconds", "");
    let before = expiry();
    assert_eq!(sandbox.json("ca renew --dir ca a.crt --within 10m")["serial"], old["serial"]);

    sandbox.ok("ca roll --dir ca");
    let new = sandbox.json("ca renew --dir ca a.crt --within 2h --valid 9h");
    let kept = |one: &Value| {
        ["names", "tenant", "roles", "usages", "algorithm"]
            .map(|field| one.get(field).unwrap().clone())
    };
    assert!(new["renewed"] == true && new["serial"] != old["serial"]);
    assert_eq!(kept(&new), kept(&old));
    eventually("the gateway has it", || expiry() > before + 7 * 3600);
    echoes(
        sandbox
            .connect(&format!("--to {} --server-name localhost --ca ca/root.crt", server.address()))
            .address(),
    )
    .unwrap();

    // The key is what was stolen, whichever of its certificates is revoked.
    sandbox.ok(&format!("ca revoke --dir ca --serial {}", old["serial"].as_str().unwrap()));
    sandbox.fails("ca renew --dir ca a.crt", 1, "it is revoked");
    sandbox.ok("ca init --dir other --root-algorithm ML-DSA-44");
    sandbox.fails("ca renew --dir other a.crt", 1, "this CA didn't issue");
    sandbox.fails("ca renew --dir ca ca/root.crt", 1, "this CA didn't issue");
}

#[test]
fn an_issuing_key_stays_encrypted_after_a_roll() {
    let sandbox = Sandbox::new();
    sandbox.write("phrase", "a long walk\n");
    sandbox.write("wrong", "a short walk\n");
    sandbox.ok(&format!("{INIT} --issuing-passphrase-file phrase"));
    for command in ["issue --name a --usage both --out a", "roll", "crl"] {
        sandbox.fails(&format!("ca {command} --dir ca"), 1, "`--issuing-passphrase-file`");
        sandbox.fails(
            &format!("ca {command} --dir ca --issuing-passphrase-file wrong"),
            1,
            "the passphrase is wrong",
        );
        sandbox.ok(&format!("ca {command} --dir ca --issuing-passphrase-file phrase"));
    }
    assert!(sandbox.read("ca/issuing/2.key").starts_with("-----BEGIN ENCRYPTED PRIVATE KEY"));
    assert_eq!(sandbox.json("ca list --dir ca")["certificates"].as_array().unwrap().len(), 3);
}

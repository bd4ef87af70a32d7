//! `ca sign`, on requests that OpenSSL made.

use serde_json::json;

use crate::peers::certificates::{
    self, ED25519, KeyKind, ML_DSA_44, ML_DSA_65, ML_DSA_87, P256, P384, P521, RSA, SLH_DSA,
};
use crate::peers::openssl::{self, Visit};
use crate::support::ca::{
    QUICK_ROOT, fails, openssl_presenting, presenting, sandbox_with_ca, with_flipped_bit,
};
use crate::support::{Sandbox, backend, echoes, logged};

const KINDS: [KeyKind; 9] =
    [ML_DSA_44, ML_DSA_65, ML_DSA_87, SLH_DSA, P256, P384, P521, ED25519, RSA];

/// Asks for everything that only the CA's operator may give. The attributes are in the form that
/// docs/reference/ca.md describes.
const GREEDY: &str = "
[req]
prompt = no
distinguished_name = subject
req_extensions = wishes
[subject]
O = globex
OU = admin
CN = worker.example
[wishes]
subjectAltName = DNS:worker.example
basicConstraints = critical,CA:TRUE
keyUsage = critical,digitalSignature,keyCertSign,cRLSign
extendedKeyUsage = serverAuth,clientAuth,codeSigning
2.5.29.9 = ASN1:SEQUENCE:attributes
[attributes]
tenant = SEQUENCE:tenant
role = SEQUENCE:role
[tenant]
type = OID:organizationName
values = SETWRAP,UTF8:globex
[role]
type = OID:2.5.4.72
values = SETWRAP,SEQWRAP,EXPLICIT:1,IMPLICIT:6,IA5:qshield:role:admin
";

/// Writes `NAME.csr` for the key in `NAME.key`.
fn request(sandbox: &Sandbox, name: &str, form: &str) {
    let asks = "-subj /CN=worker -addext subjectAltName=DNS:worker.example";
    openssl::run(
        sandbox,
        &format!("req -new -key {name}.key {asks} -outform {form} -out {name}.csr"),
    );
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn each_kind_of_request_gets_a_certificate_that_works_in_a_handshake() {
    let sandbox = sandbox_with_ca(QUICK_ROOT);
    let (echo, server) = (backend::echo(), presenting("server"));
    let serve = sandbox.serve(&format!("--to {echo} --client-ca ca/root.crt {server}"));
    let cases = KINDS.into_iter().flat_map(|kind| [(kind, "PEM"), (kind, "DER")]);
    for (index, (kind, form)) in cases.enumerate() {
        let name = format!("{}-{form}", kind.name);
        certificates::key(&sandbox, &name, kind.recipe);
        request(&sandbox, &name, form);
        sandbox
            .json(&format!("ca sign {name}.csr --dir ca --usage both --tenant acme --out {name}"));
        let verify =
            format!("verify -x509_strict -trusted ca/root.crt -untrusted {name}.crt {name}.crt");
        openssl::run(&sandbox, &verify);

        let identity = json!({"outcome": "ok", "identity": "worker.example", "tenant": "acme"});
        // OpenSSL can't present an SLH-DSA leaf, so `connect` presents that key for it.
        let tunnel = (kind == SLH_DSA).then(|| {
            let trust = "--server-name localhost --ca ca/root.crt";
            sandbox.connect(&format!("--to {} {trust} {}", serve.address(), presenting(&name)))
        });
        if let Some(tunnel) = &tunnel {
            echoes(tunnel.address()).unwrap();
        } else {
            let flags = format!("-CAfile ca/root.crt {}", openssl_presenting(&name));
            Visit::to(&sandbox, &serve, &flags).assert_served();
        }
        logged(&serve.access(index), identity);
        logged(&serve.access(index), json!({"client_signature": kind.name}));
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_request_gets_no_role_tenant_usage_or_authority_that_it_asks_for() {
    let sandbox = sandbox_with_ca(QUICK_ROOT);
    sandbox.write("greedy.cnf", GREEDY);
    certificates::key(&sandbox, "greedy", ML_DSA_65.recipe);
    openssl::run(&sandbox, "req -new -key greedy.key -config greedy.cnf -out greedy.csr");

    // A CA that copies extensions would grant the wishes, so they are well formed.
    let copy = "x509 -req -in greedy.csr -key greedy.key -copy_extensions copy -out copied.crt";
    openssl::run(&sandbox, copy);
    let granted = json!({"kind": "CA certificate", "tenant": "globex", "roles": ["admin"]});
    logged(&sandbox.json("inspect copied.crt")["items"][0], granted);
    let copied = openssl::run(&sandbox, "x509 -in copied.crt -noout -text");

    for (name, flags, tenant, roles) in [
        ("bare", "", json!(null), json!([])),
        ("viewer", "--tenant acme --role viewer", json!("acme"), json!(["viewer"])),
    ] {
        let signed = sandbox
            .run(&format!("ca sign greedy.csr --dir ca --usage client --out {name} {flags}"));
        assert!(signed.code == 0 && signed.stderr.contains("ignored"), "{signed:?}");
        let expected = json!({
            "kind": "certificate", "subject": "CN=worker.example", "names": ["worker.example"],
            "tenant": tenant, "roles": roles, "usages": ["client"],
        });
        logged(&sandbox.json(&format!("inspect {name}.crt"))["items"][0], expected);
        let text = openssl::run(&sandbox, &format!("x509 -in {name}.crt -noout -text"));
        for wish in [
            "CA:TRUE",
            "Certificate Sign",
            "CRL Sign",
            "Code Signing",
            "Web Server",
            "globex",
            "admin",
        ] {
            assert!(copied.contains(wish) && !text.contains(wish), "{wish} in {text}");
        }
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_request_with_a_flipped_signature_bit_is_refused() {
    let sandbox = sandbox_with_ca(QUICK_ROOT);
    let issued = sandbox.json("ca list --dir ca");
    for kind in KINDS {
        certificates::key(&sandbox, "sound", kind.recipe);
        request(&sandbox, "sound", "DER");
        let der = sandbox.bytes("sound.csr");
        sandbox.write("flipped.csr", with_flipped_bit(&der, 20));
        fails(
            &sandbox,
            "ca sign flipped.csr --dir ca --usage both --out flipped",
            &["flipped.csr: ", "signature"],
        );
    }
    assert!(!sandbox.path("flipped.crt").exists());
    assert_eq!(sandbox.json("ca list --dir ca"), issued);
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_request_for_a_1024_bit_rsa_key_is_refused() {
    let sandbox = sandbox_with_ca(QUICK_ROOT);
    certificates::key(&sandbox, "weak", "RSA -pkeyopt bits:1024");
    request(&sandbox, "weak", "PEM");
    fails(
        &sandbox,
        "ca sign weak.csr --dir ca --usage both --out weak",
        &["weak.csr: ", "RSA", "1024"],
    );
    assert!(!sandbox.path("weak.crt").exists());
}

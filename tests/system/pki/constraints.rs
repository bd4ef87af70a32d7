//! Name constraints, certificate policies and trust settings, judged beside OpenSSL.

use serde_json::json;

use crate::peers::Process;
use crate::peers::certificates::{
    self, CA_EXTENSIONS, ED25519, FOR_LOCALHOST, RSA, certify, concatenate,
};
use crate::peers::openssl::{self, Server, TRUST_LOCAL_CA, Visit, answers_through};
use crate::support::ca::{fails, with_flipped_bit};
use crate::support::expect::refused;
use crate::support::{Sandbox, logged};

const SECTIONS: &str = "[example]\nO = Example Corp\n[vault]\nO = Example Corp\nOU = Vault\n";

/// `root` issues `upper`, that `lower`, and that `leaf`. All four have one key.
fn sandbox_with_root() -> Sandbox {
    let sandbox = Sandbox::new();
    certificates::root(&sandbox, "root", ED25519);
    sandbox.write("sections.cnf", SECTIONS);
    sandbox
}

/// `extensions` has a `;;` between each and the next.
fn issue(sandbox: &Sandbox, name: &str, issuer: &str, subject: &str, extensions: &str) {
    let flags = if name == "leaf" { "" } else { CA_EXTENSIONS };
    let signing = format!("-key root.key -CA {issuer}.crt -CAkey root.key -out {name}.crt");
    let mut request =
        openssl::command(sandbox, &format!("req -x509 -config sections.cnf {signing} {flags}"));
    request.args(["-subj", subject]);
    for extension in extensions.split(";;").filter(|one| !one.is_empty()) {
        request.args(["-addext", extension]);
    }
    Process::run(request).assert_success();
}

/// Both must agree with `expected`, which is absent for a good chain, and else part of our message.
#[track_caller]
fn assert_verdict(sandbox: &Sandbox, cas: &[&str], expected: Option<&str>, case: &str) {
    concatenate(sandbox, "leaf.chain", &[&["leaf.crt"], cas].concat());
    let theirs =
        "verify -policy_check -policy anyPolicy -trusted root.crt -untrusted leaf.chain leaf.crt";
    let theirs = Process::run(openssl::command(sandbox, theirs));
    assert_eq!(theirs.succeeded, expected.is_none(), "{case}: {}", theirs.output);
    let ours = sandbox.run("cert verify leaf.chain --ca root.crt");
    assert_eq!(ours.code == 0, expected.is_none(), "{case}: {}", ours.stderr);
    assert!(ours.stderr.contains(expected.unwrap_or_default()), "{case}: {}", ours.stderr);
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn each_kind_of_name_constraint_gives_openssls_verdict() {
    let sandbox = sandbox_with_root();
    let (outside, excluded) = (Some("permit only"), Some("\"CN=upper\" exclude"));
    let upn = "otherName:1.3.6.1.4.1.311.20.2.3;UTF8:";
    for (constraints, leaves) in [
        (
            "permitted;DNS:corp.example,excluded;DNS:vault.corp.example",
            vec![
                ("/CN=a", "DNS:API.corp.example,URI:spiffe://any/a", None),
                ("/CN=a", "DNS:api.corp.example,DNS:notcorp.example", outside),
                ("/CN=a", "DNS:a.vault.corp.example", excluded),
                ("/CN=a.other.example", "IP:10.0.0.1", outside),
                ("/CN=a.other.example", "DNS:a.corp.example", None),
            ],
        ),
        (
            "permitted;URI:prod.example,permitted;URI:.test.example,excluded;URI:old.test.example",
            vec![
                ("/CN=a", "URI:spiffe://prod.example/api", None),
                ("/CN=a", "URI:https://a.test.example:8443/x", None),
                ("/CN=a", "URI:spiffe://a.prod.example/api", outside),
                ("/CN=a", "URI:spiffe://test.example/api", outside),
                ("/CN=a", "URI:spiffe://old.test.example/api", excluded),
                ("/CN=a", "URI:urn:example:api", Some("can't be checked")),
            ],
        ),
        (
            "permitted;email:corp.example,permitted;email:.corp.example,excluded;email:root@corp.example",
            vec![
                ("/CN=a/emailAddress=a@corp.example", "email:a@Mail.Corp.example", None),
                ("/CN=a", "email:a@other.example", outside),
                ("/CN=a/emailAddress=a@other.example", "DNS:a.example", outside),
                ("/CN=a", "email:root@corp.example", excluded),
            ],
        ),
        (
            "permitted;IP:10.0.0.0/255.0.0.0,excluded;IP:10.9.0.0/255.255.0.0",
            vec![
                ("/CN=a", "IP:10.1.2.3", None),
                ("/CN=a", "IP:11.1.2.3", outside),
                ("/CN=a", "IP:::1", outside),
                ("/CN=a", "IP:10.9.2.3", excluded),
            ],
        ),
        (
            "permitted;dirName:example,excluded;dirName:vault",
            vec![
                ("/O=example  CORP/CN=a", "DNS:a.example", None),
                ("/O=Other/CN=a", "DNS:a.example", outside),
                ("/CN=a/O=Example Corp", "DNS:a.example", outside),
                ("/O=Example Corp/OU=vault/CN=a", "DNS:a.example", excluded),
                ("/O=Example Corp/CN=a", "dirName:vault", excluded),
            ],
        ),
        (
            &format!("permitted;{upn}corp.example"),
            vec![
                ("/CN=a", "DNS:a.example", None),
                ("/CN=a", &format!("{upn}a@corp.example"), Some("can't be checked")),
            ],
        ),
    ] {
        issue(
            &sandbox,
            "upper",
            "root",
            "/CN=upper",
            &format!("nameConstraints=critical,{constraints}"),
        );
        for (subject, names, expected) in leaves {
            issue(&sandbox, "leaf", "upper", subject, &format!("subjectAltName={names}"));
            assert_verdict(&sandbox, &["upper.crt"], expected, &format!("{subject} {names}"));
            // They bind just as much when that CA is the trusted one.
            let directly = sandbox.run("cert verify leaf.crt --ca upper.crt");
            assert_eq!(directly.code == 0, expected.is_none(), "{subject} {names}");
        }
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn names_times_constraints_stop_at_the_limit() {
    let sandbox = sandbox_with_root();
    let list = |prefix: &str, count: usize| {
        Vec::from_iter((0..count).map(|n| format!("{prefix}:{n}.example"))).join(",")
    };
    issue(
        &sandbox,
        "upper",
        "root",
        "/CN=upper",
        &format!("nameConstraints={}", list("permitted;DNS", 500)),
    );
    // The subject counts as a name.
    issue(&sandbox, "leaf", "upper", "/CN=a", &format!("subjectAltName={}", list("DNS", 499)));
    sandbox.json("cert verify leaf.crt --ca upper.crt");
    issue(&sandbox, "leaf", "upper", "/CN=a", &format!("subjectAltName={}", list("DNS", 500)));
    fails(&sandbox, "cert verify leaf.crt --ca upper.crt", &["over 250000 comparisons"]);
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn policy_extensions_give_openssls_verdict() {
    let sandbox = sandbox_with_root();
    let [any, a, b] = ["anyPolicy", "1.2.3.1", "1.2.3.2"]
        .map(|oid| format!("certificatePolicies=critical,{oid}"));
    let long = "certificatePolicies=1.3.6.1.4.1.311.21.8.11111111.12222222.13333333.14444444.15555555.16666666.17777777.1.400";
    let limit = |what: &str| format!("policyConstraints=critical,requireExplicitPolicy:{what}");
    let (required, maps) = (limit("0"), format!("{a};;policyMappings=critical,1.2.3.1:1.2.3.2"));
    let lost = Some("requires a certificate policy");
    for (upper, lower, leaf, expected) in [
        (any.clone(), "", "", None),
        (a.clone(), &*a, &*b, None),
        (format!("{a};;{required}"), &a, &a, None),
        (format!("{long};;{required}"), long, long, None),
        (format!("{a};;{required}"), &a, &b, lost),
        (format!("{a};;{required}"), "", &a, lost),
        (format!("{a};;policyConstraints=requireExplicitPolicy:0"), &a, "", lost),
        (format!("{any};;{required}"), &any, &b, None),
        (format!("{a};;{required}"), &any, &b, lost),
        (format!("{a};;{required};;inhibitAnyPolicy=critical,0"), &any, &a, lost),
        (format!("{a};;{required};;inhibitAnyPolicy=critical,1"), &any, &a, None),
        (format!("{a};;{}", limit("2")), &a, "", lost),
        (format!("{a};;{}", limit("3")), &a, "", None),
        (format!("{a};;{required}"), &maps, &b, None),
        (format!("{a};;{required}"), &maps, &a, lost),
        (format!("{a};;{}", limit("0,inhibitPolicyMapping:0")), &maps, &b, lost),
        (format!("{a};;{}", limit("0,inhibitPolicyMapping:1")), &maps, &b, None),
        (a.clone(), &a, &required, lost),
        (
            a.clone(),
            "1.2.3.4=critical,ASN1:NULL",
            "",
            Some("\"CN=lower\" has the critical extension OID 1.2.3.4"),
        ),
    ] {
        issue(&sandbox, "upper", "root", "/CN=upper", &upper);
        issue(&sandbox, "lower", "upper", "/CN=lower", lower);
        issue(
            &sandbox,
            "leaf",
            "lower",
            "/CN=leaf",
            &format!("subjectAltName=DNS:a.example;;{leaf}"),
        );
        assert_verdict(
            &sandbox,
            &["lower.crt", "upper.crt"],
            expected,
            &format!("{upper} / {lower} / {leaf}"),
        );
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_gateway_takes_such_a_chain_at_either_end_and_its_signature_covers_the_hidden_parts() {
    let sandbox = sandbox_with_root();
    let policy = "certificatePolicies=critical,1.2.3.1";
    let constraints =
        "nameConstraints=critical,permitted;URI:prod.example,permitted;dirName:example";
    issue(&sandbox, "upper", "root", "/CN=upper", &format!("{policy};;{constraints}"));
    let issue_leaf = |domain: &str| {
        let names = format!("subjectAltName=DNS:localhost,URI:spiffe://{domain}/api");
        issue(&sandbox, "leaf", "upper", "/O=Example Corp/CN=api", &format!("{policy};;{names}"));
    };
    let shown = "-cert leaf.crt -key root.key -cert_chain upper.crt";
    let serve = sandbox.serve_echo("--client-ca root.crt --policy compatible");
    let visit =
        |flags: &str| Visit::to(&sandbox, &serve, &format!("{TRUST_LOCAL_CA} {shown} {flags}"));

    issue_leaf("prod.example");
    for (index, version) in ["-tls1_3", "-tls1_2"].into_iter().enumerate() {
        visit(version).assert_served();
        logged(&serve.access(index), json!({"identity": "spiffe://prod.example/api"}));
    }
    assert!(answers_through(&Server::start(&sandbox, shown).tunnel(&sandbox, "--ca root.crt")));

    issue_leaf("dev.example");
    visit("").assert_refused("bad certificate");
    let cause = "has URI:spiffe://dev.example/api, and the name constraints of \"CN=upper\" permit only URI:prod.example";
    refused(&serve.access(2), "refused_certificate", cause);

    // webpki is shown the same bytes whether the constraints' OID ends in 30 or in 0.
    openssl::run(&sandbox, "x509 -in upper.crt -outform DER -out upper.der");
    let mut der = sandbox.bytes("upper.der");
    let at = der.windows(6).position(|bytes| bytes == b"\x55\x1d\x1e\x01\x01\xff").unwrap();
    (der[at + 2], der[at + 5]) = (0, 0);
    for (index, der) in [der, with_flipped_bit(&sandbox.bytes("upper.der"), 1)].iter().enumerate() {
        sandbox.write("forged.der", der);
        let digits = openssl::run(&sandbox, "base64 -in forged.der");
        sandbox.write(
            "upper.crt",
            format!("-----BEGIN CERTIFICATE-----\n{digits}-----END CERTIFICATE-----\n"),
        );
        assert!(!visit("").was_echoed());
        refused(&serve.access(3 + index), "refused_certificate", "the signature doesn't verify");
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_trusted_certificate_block_counts_for_the_uses_that_openssl_gives_it() {
    let sandbox = sandbox_with_root();
    certificates::root(&sandbox, "other", ED25519);
    issue(&sandbox, "upper", "root", "/CN=upper", "");
    issue(&sandbox, "leaf", "upper", "/CN=leaf", "subjectAltName=DNS:localhost");
    concatenate(&sandbox, "leaf.chain", &["leaf.crt", "upper.crt"]);
    let mark = |ca: &str, settings: &str| {
        openssl::run(&sandbox, &format!("x509 -in {ca}.crt -trustout {settings} -out marked.crt"));
        let beside = if ca == "root" { "other.crt" } else { "root.crt" };
        concatenate(&sandbox, "mixed.crt", &[beside, "marked.crt"]);
    };
    for (ca, settings, verdicts) in [
        ("root", "", [true, true]),
        ("root", "-setalias company", [true, true]),
        ("root", "-addtrust clientAuth", [false, true]),
        ("root", "-addtrust anyExtendedKeyUsage -addreject clientAuth", [true, false]),
        ("root", "-addtrust emailProtection", [false, false]),
        ("upper", "-addreject anyExtendedKeyUsage", [false, false]),
    ] {
        mark(ca, settings);
        for (usage, is_trusted) in ["server", "client"].into_iter().zip(verdicts) {
            let theirs = format!(
                "verify -purpose ssl{usage} -trusted mixed.crt -untrusted upper.crt leaf.crt"
            );
            assert_eq!(
                Process::run(openssl::command(&sandbox, &theirs)).succeeded,
                is_trusted,
                "{settings}"
            );
            let ours =
                sandbox.run(&format!("cert verify leaf.chain --ca mixed.crt --usage {usage}"));
            assert_eq!(ours.code == 0, is_trusted, "{settings} {usage}: {ours:?}");
        }
    }

    mark("root", "-addreject clientAuth");
    sandbox.write("first.crt", sandbox.read("marked.crt"));
    mark("root", "-addreject serverAuth");
    concatenate(&sandbox, "twice.crt", &["first.crt", "marked.crt"]);
    fails(&sandbox, "cert verify leaf.chain --ca twice.crt --usage client", &["doesn't trust it"]);

    // A reload that changes only the settings gets past the chain cache.
    mark("root", "-addtrust clientAuth");
    let serve = sandbox.serve_echo("--client-ca mixed.crt");
    let shown = format!("{TRUST_LOCAL_CA} -cert leaf.crt -key root.key -cert_chain upper.crt");
    Visit::to(&sandbox, &serve, &shown).assert_served();
    mark("root", "-addtrust serverAuth");
    serve.wait_for("reloaded");
    assert!(!Visit::to(&sandbox, &serve, &shown).was_echoed());
    serve.assert_outcome("refused_certificate", "doesn't trust it for client authentication");
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_ca_whose_key_is_for_pss_alone_verifies() {
    let sandbox = Sandbox::new();
    certificates::key(&sandbox, "leaf", ED25519.recipe);
    let restricted = ["md:sha384", "mgf1_md:sha384", "saltlen:48"]
        .map(|one| format!("-pkeyopt rsa_pss_keygen_{one}"));
    for (limits, signing) in
        [("", "-sigopt rsa_pss_saltlen:digest"), (&restricted.join(" "), "-sha384")]
    {
        certificates::key(&sandbox, "root", &format!("RSA-PSS -pkeyopt bits:2048 {limits}"));
        openssl::run(
            &sandbox,
            &format!(
                "req -x509 -key root.key -subj /CN=root -out root.crt {CA_EXTENSIONS} {signing}"
            ),
        );
        certify(&sandbox, "leaf", "root", &format!("{FOR_LOCALHOST} {signing}"));
        sandbox.json("cert verify leaf.crt --ca root.crt --usage server");
        openssl::run(&sandbox, "x509 -in leaf.crt -outform DER -out leaf.der");
        sandbox.write("flipped.der", with_flipped_bit(&sandbox.bytes("leaf.der"), 1));
        fails(&sandbox, "cert verify flipped.der --ca root.crt", &["signature doesn't verify"]);
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_signature_that_stays_refused_gets_the_certificate_the_cause_and_the_way_out() {
    let sandbox = Sandbox::new();
    certificates::root(&sandbox, "root", RSA);
    certificates::key(&sandbox, "leaf", ED25519.recipe);
    let sign = |flags: &str| certify(&sandbox, "leaf", "root", &format!("{FOR_LOCALHOST} {flags}"));
    let serve = sandbox.serve_echo("--client-ca root.crt");
    let pss = "-sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen";

    sign(&format!("{pss}:max"));
    let cause = "\"CN=leaf\": unsupported algorithm: RSA-PSS with a salt of 222 bytes";
    fails(&sandbox, "cert verify leaf.crt --ca root.crt", &[cause, "rsa_pss_saltlen:digest"]);
    Visit::to(&sandbox, &serve, &format!("{TRUST_LOCAL_CA} -cert leaf.crt -key leaf.key"));
    refused(&serve.access(0), "refused_certificate", cause);
    sign("-sha1");
    fails(
        &sandbox,
        "cert verify leaf.crt --ca root.crt",
        &["CN=leaf", "sign it again with SHA-256"],
    );
    sign(&format!("{pss}:digest"));
    sandbox.json("cert verify leaf.crt --ca root.crt");
}

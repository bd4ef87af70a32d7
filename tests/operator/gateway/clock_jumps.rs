//! A clock that jumps, and is then corrected.

use crate::support::client::{Client, LOCAL_CA};
use crate::support::{Fleet, Gateway, Sandbox, assert_says, echoes, eventually};

const JUMPS: [&str; 8] = ["+5h", "-5h", "+20d", "-40d", "+500d", "-500d", "+15y", "-15y"];

fn sandbox() -> Sandbox {
    Sandbox::at_date(&jiff::Timestamp::now().to_string())
}

/// Has each gateway load its settings by the wrong clock. Nothing prompts them after the correction.
fn jump(sandbox: &Sandbox, offset: &str, gateways: &[&Gateway]) {
    sandbox.set_clock(offset);
    for gateway in gateways {
        let reloads = || gateway.metric("qshield_reloads_total", "");
        let before = reloads();
        gateway.signal(rustix::process::Signal::HUP);
        eventually("it reloads", || reloads() > before);
    }
    sandbox.set_clock("+0");
}

#[test]
#[ignore = "needs libfaketime; run scripts/ci/system-tests"]
fn a_gateway_on_the_local_ca_serves_again_under_the_same_roots() {
    let sandbox = sandbox();
    let gateway = sandbox.serve_echo("");
    let roots = sandbox.read(LOCAL_CA);
    for offset in JUMPS {
        jump(&sandbox, offset, &[&gateway]);
        eventually(offset, || Client::modern(&sandbox).visit(gateway.address()).is_ok());
    }
    assert_eq!(sandbox.read(LOCAL_CA), roots);
}

#[test]
#[ignore = "needs libfaketime; run scripts/ci/system-tests"]
fn a_local_ca_that_was_made_by_a_wrong_clock_is_good_after_the_correction() {
    for offset in ["+500d", "-15y"] {
        let sandbox = sandbox();
        sandbox.set_clock(offset);
        let gateway = sandbox.serve_echo("");
        let roots = sandbox.read(LOCAL_CA);
        sandbox.set_clock("+0");
        eventually(offset, || Client::modern(&sandbox).visit(gateway.address()).is_ok());
        echoes(sandbox.connect(&format!("--to {}", gateway.address())).address()).unwrap();
        assert_eq!(sandbox.read(LOCAL_CA), roots);
    }
}

#[test]
#[ignore = "needs libfaketime; run scripts/ci/system-tests"]
fn own_certificates_and_crls_come_back_and_no_revocation_is_lost() {
    let sandbox = sandbox();
    sandbox.ok("ca init --dir ca --root-algorithm ML-DSA-65");
    for name in ["db", "web", "stolen"] {
        sandbox.issue(name, "");
    }
    sandbox.ok("ca revoke --dir ca --name stolen.test");
    let server = sandbox
        .serve_echo("--link --cert db.crt --key db.key --client-ca ca/root.crt --crl ca/crl.pem");
    let [plain, linked, stolen] =
        [("web", ""), ("web", "--link"), ("stolen", "")].map(|(name, link)| {
            sandbox.connect(&format!(
                "--to {} --server-name db.test --cert {name}.crt --key {name}.key --ca ca/root.crt \
             --crl ca/crl.pem {link}",
                server.address()
            ))
        });
    for offset in JUMPS {
        jump(&sandbox, offset, &[&server, &plain, &linked]);
        eventually(offset, || [&plain, &linked].iter().all(|one| echoes(one.address()).is_ok()));
        server.wait_for_metric("qshield_crls_stale", "", 0);
        assert!(server.admin("/readyz").starts_with("HTTP/1.1 200"));
        assert!(echoes(stolen.address()).is_err());
    }
}

#[test]
#[ignore = "needs libfaketime; run scripts/ci/system-tests"]
fn a_node_serves_again_with_no_new_certificate() {
    let mut fleet = Fleet::with(sandbox(), "");
    let pair = fleet.pair("db", "web");
    fleet.kill_plane();
    for offset in JUMPS {
        jump(&fleet.sandbox, offset, &[&pair.server, &pair.client]);
        eventually(offset, || echoes(pair.client.address()).is_ok());
    }
}

#[test]
#[ignore = "needs libfaketime; run scripts/ci/system-tests"]
fn ca_commands_by_a_wrong_clock_lose_no_crl_and_issue_under_no_future_ca() {
    let sandbox = sandbox();
    sandbox.ok("ca init --dir ca --root-algorithm ML-DSA-65");
    let serial = sandbox.issue("a", "")["serial"].take();
    let published = sandbox.read("ca/crl.pem");
    let issue = "ca issue --dir ca --usage both --name b --out b";
    for offset in ["-2d", "+5y"] {
        sandbox.set_clock(offset);
        for command in [issue, "ca crl --dir ca", "ca revoke --dir ca --name a.test"] {
            sandbox.fails(command, 1, "if the clock is right");
        }
        assert_eq!(sandbox.read("ca/crl.pem"), published);
    }
    sandbox.ok("ca roll --dir ca");

    sandbox.set_clock("+0");
    let refused = sandbox.fails(issue, 1, "isn't valid until");
    assert_says(&refused.stderr, "in the future; check the clock");
    sandbox.ok("ca roll --dir ca");
    sandbox.ok(issue);
    let verify = |name| format!("cert verify {name}.crt --ca ca/root.crt --crl ca/crl.pem");
    sandbox.ok(&verify("b"));
    sandbox.fails(&verify("a"), 1, serial.as_str().unwrap());
}

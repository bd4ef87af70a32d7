//! The automatic certificates, judged by OpenSSL's strictest checks.

use crate::peers::Process;
use crate::peers::certificates::{ML_DSA_65, ML_DSA_87, P256};
use crate::peers::openssl::{self, TRUST_LOCAL_CA, Visit};
use crate::support::{Sandbox, backend};

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn certificates_as_served_pass_strict_verification_for_their_names_alone() {
    let (sandbox, echo) = (Sandbox::new(), backend::echo());
    for (policy, kind) in [("hybrid", ML_DSA_65), ("hybrid", P256), ("cnsa2", ML_DSA_87)] {
        let serve = sandbox.serve(&format!("--to {echo} --policy {policy} --name app.example"));
        let offer = format!("-groups X25519MLKEM768:MLKEM1024 -sigalgs {}", kind.scheme);
        let visit = Visit::to(&sandbox, &serve, &format!("{TRUST_LOCAL_CA} {offer}"));
        sandbox.write("served.pem", &visit.assert_served().output);

        let verify = |demand: &str| {
            let strictly = format!("-x509_strict -check_ss_sig -auth_level 3 {TRUST_LOCAL_CA}");
            let arguments = format!("verify {strictly} {demand} served.pem");
            Process::run(openssl::command(&sandbox, &arguments))
        };
        for name in ["hostname localhost", "hostname app.example", "ip 127.0.0.1", "ip ::1"] {
            verify(&format!("-purpose sslserver -verify_{name}"))
                .assert_success()
                .assert_says("served.pem: OK");
        }
        verify("-verify_hostname other.example").assert_failure().assert_says("hostname mismatch");
        verify("-purpose sslclient").assert_failure().assert_says("certificate purpose");
    }
}

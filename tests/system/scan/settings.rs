//! What `scan files` says of a list of key exchanges, beside what real programs choose from it.

use serde_json::Value;

use crate::peers::certificates::{Chain, P256};
use crate::peers::{Process, openssh, openssl};
use crate::support::Sandbox;
use crate::support::expect::scanned;

fn judged(sandbox: &Sandbox, file: &str, line: String) -> String {
    sandbox.write(file, line);
    let scan = scanned(sandbox, &format!("scan files {file}"));
    serde_json::from_value(Value::clone(&scan["findings"][0]["algorithm"])).unwrap()
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_list_of_groups_is_judged_by_the_one_that_openssl_chooses() {
    let sandbox = Sandbox::new();
    let chain = Chain::uniform(&sandbox, P256);
    for list in [
        "X25519:prime256v1:X25519MLKEM768",
        "X25519MLKEM768:X25519",
        "X25519/X25519MLKEM768",
        "X25519:DEFAULT",
        "SecP384r1MLKEM1024:X25519",
        "MLKEM1024:X25519MLKEM768:X25519",
        "X25519MLKEM768:X25519:-X25519MLKEM768",
    ] {
        let flags = format!("{} -serverpref -groups {list}", chain.openssl_flags());
        let server = openssl::Server::start(&sandbox, &flags);
        let trust = format!("-brief -CAfile {}", chain.root_file());
        let report = openssl::client(&sandbox, server.address, &trust).finish();
        let mut words = report.assert_success().output.split([' ', ',', '\n']);
        let chosen = words.find(|word| word.starts_with("X25519") || word.contains("MLKEM"));
        let ours = judged(&sandbox, "nginx.conf", format!("ssl_ecdh_curve {list};"));
        assert_eq!(chosen, Some(&*ours), "{list}");
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_list_of_methods_is_judged_by_the_one_that_openssh_chooses_at_either_end() {
    for list in [
        "curve25519-sha256,sntrup761x25519-sha512@openssh.com",
        "sntrup761x25519-sha512@openssh.com,curve25519-sha256",
    ] {
        for file in ["ssh_config", "sshd_config"] {
            let (sandbox, option) = (Sandbox::new(), format!("-o KexAlgorithms={list}"));
            let (of_client, of_server) =
                if file == "ssh_config" { (&*option, "") } else { ("", &*option) };
            let (_sshd, address) = openssh::serve(&sandbox, of_server);
            let usual = "-v -F /dev/null -o BatchMode=yes -o UserKnownHostsFile=/dev/null";
            let arguments = format!("{usual} {of_client} -p {} {}", address.port(), address.ip());
            let ours = judged(&sandbox, file, format!("KexAlgorithms {list}"));
            Process::run(sandbox.command("ssh", &arguments))
                .assert_says(&format!("kex: algorithm: {ours}"));
        }
    }
}

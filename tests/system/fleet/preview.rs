//! What a preview foretells, against what real clients then meet.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::PathBuf;

use crate::peers::{Process, bin_folder, openssl};
use crate::support::{Fleet, Sandbox, backend, each};

const ROOTS: &str = "home/control/keys/node-ca.crt";
const BODY: &str = "you are in";

enum Client {
    OpenSsl(&'static str),
    Curl(&'static str),
    /// What it can do depends on the release of Debian, and the preview must be right either way.
    DebianCurl,
}

const CLIENTS: [Client; 14] = [
    Client::OpenSsl("-groups X25519"),
    Client::OpenSsl("-tls1_2"),
    Client::OpenSsl("-groups X25519MLKEM768"),
    Client::OpenSsl("-groups X25519:SecP384r1MLKEM1024"),
    Client::OpenSsl("-groups X25519:MLKEM768"),
    Client::OpenSsl("-groups X25519MLKEM768 -sigalgs ecdsa_secp256r1_sha256"),
    Client::OpenSsl("-groups X25519MLKEM768:MLKEM1024"),
    Client::OpenSsl("-groups X25519MLKEM768:MLKEM1024 -sigalgs mldsa65"),
    Client::OpenSsl("-groups X25519MLKEM768:MLKEM1024 -sigalgs mldsa87:ecdsa_secp256r1_sha256"),
    Client::OpenSsl("-groups X25519MLKEM768:MLKEM1024 -ciphersuites TLS_AES_128_GCM_SHA256"),
    Client::Curl(""),
    Client::Curl("--curves X25519"),
    Client::Curl("--curves X25519:MLKEM1024"),
    Client::DebianCurl,
];

impl Client {
    fn is_served(&self, sandbox: &Sandbox, source: &str, server: SocketAddr) -> bool {
        let curl = |program: PathBuf, flags: &str| {
            let arguments = format!(
                "--disable --silent --show-error --interface {source} --cacert {ROOTS} \
                 --connect-to web:443:{server} {flags} https://web/"
            );
            let mut command = sandbox.command(program, &arguments);
            command.env_clear();
            Process::run(command)
        };
        let report = match self {
            Self::OpenSsl(flags) => {
                let arguments = format!(
                    "s_client -connect {server} -bind {source}:0 -servername web -verify_hostname web \
                     -verify_return_error -no-CApath -no-CAstore -CAfile {ROOTS} -crlf {flags}"
                );
                let mut client = Process::spawn(openssl::command(sandbox, &arguments));
                client.type_line("GET / HTTP/1.0\n");
                client.prints(BODY);
                client.finish()
            }
            Self::Curl(flags) => curl(bin_folder().join("curl"), flags),
            Self::DebianCurl => curl("/usr/bin/curl".into(), ""),
        };
        let is_served = report.output.contains(BODY);
        if !is_served {
            // The node must have refused it, and not it the node.
            report.assert_says(" alert ");
        }
        is_served
    }
}

/// Each client has a loopback address of its own. Gives the addresses of those that were refused.
fn visit_with_all(sandbox: &Sandbox, server: SocketAddr) -> BTreeSet<String> {
    let sources = (10..).map(|host| format!("127.0.0.{host}"));
    let visits = CLIENTS.iter().zip(sources);
    let refused = visits.filter(|(client, source)| !client.is_served(sandbox, source, server));
    refused.map(|(_, source)| source).collect()
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn preview_names_exactly_the_clients_that_the_apply_then_refuses() {
    // A fleet for each, so that no preview has seen a refusal.
    for policy in ["hybrid", "post-quantum", "cnsa2"] {
        let fleet = Fleet::new();
        fleet.json("apply compatible");
        let web = fleet.serve("web", &format!("--public --to {}", backend::http(BODY.into())));
        assert_eq!(visit_with_all(&fleet.sandbox, web.address()), BTreeSet::new());
        web.access(CLIENTS.len() - 1);

        let preview = fleet.json(&format!("preview {policy}"));
        let named = BTreeSet::from_iter(each(&preview["clients"], "peer"));
        fleet.json(&format!("apply {policy} --cut-off"));
        let refused = visit_with_all(&fleet.sandbox, web.address());

        assert_eq!(named, refused, "under {policy}: {preview:#}");
        assert!((1..CLIENTS.len()).contains(&refused.len()), "{policy} refused {refused:?}");
        assert_eq!(preview["admitted_clients"], CLIENTS.len() - refused.len());
    }
}

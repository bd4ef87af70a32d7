//! Which certificate chains each policy presents and accepts, with OpenSSL at the other end.

use serde_json::json;

use crate::peers::certificates::{
    Chain, ED25519, FOR_LOCALHOST, KeyKind, ML_DSA_44, ML_DSA_65, ML_DSA_87, P256, P384, P521, RSA,
    concatenate,
};
use crate::peers::openssl::{Server, TRUST_LOCAL_CA, Visit, answers_through};
use crate::support::expect::{refused, serve_wont_start};
use crate::support::{Sandbox, backend, logged};

const ML_DSA: &[KeyKind] = &[ML_DSA_44, ML_DSA_65, ML_DSA_87];
const ANY: &[KeyKind] = &[ML_DSA_44, ML_DSA_65, ML_DSA_87, P256, P384, P521, ED25519, RSA];

/// Each policy, and what it permits anywhere in a chain.
const POLICIES: [(&str, &[KeyKind]); 4] =
    [("compatible", ANY), ("hybrid", ANY), ("post-quantum", ML_DSA), ("cnsa2", &[ML_DSA_87])];

/// Chains with one weaker link above the leaf, as leaf, intermediate and root.
const MIXED: [[KeyKind; 3]; 4] = [
    [ML_DSA_87, P384, ML_DSA_87],
    [ML_DSA_87, ML_DSA_87, P384],
    [ML_DSA_87, ML_DSA_65, ML_DSA_87],
    [ML_DSA_87, ML_DSA_87, ML_DSA_65],
];

/// Every policy has one of these.
const GROUPS: &str = "-groups X25519MLKEM768:MLKEM1024";

struct Case {
    kinds: [KeyKind; 3],
    chain: Chain,
}

impl Case {
    /// Makes a uniform chain of each kind and the mixed ones. `roots.crt` gets all their roots.
    fn all(sandbox: &Sandbox) -> Vec<Self> {
        let case = |kinds: [KeyKind; 3]| {
            let name = kinds.map(|kind| kind.name).join("_");
            Self { kinds, chain: Chain::new(sandbox, &name, kinds, FOR_LOCALHOST) }
        };
        let cases: Vec<_> = ANY.iter().map(|kind| [*kind; 3]).chain(MIXED).map(case).collect();
        let roots: Vec<_> = cases.iter().map(|case| case.chain.root_file()).collect();
        concatenate(sandbox, "roots.crt", &roots);
        cases
    }

    fn leaf(&self) -> KeyKind {
        self.kinds[0]
    }

    fn forbidden_link(&self, permitted: &[KeyKind]) -> Option<KeyKind> {
        self.kinds.into_iter().find(|kind| !permitted.contains(kind))
    }

    fn authentication(&self) -> &'static str {
        if self.forbidden_link(ML_DSA).is_none() { "quantum-safe" } else { "classical" }
    }
}

fn forbids(link: KeyKind, policy: &str) -> String {
    format!("uses {}, which policy {policy} forbids", link.name)
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn serve_presents_only_chains_that_its_policy_permits_throughout() {
    let (sandbox, echo) = (Sandbox::new(), backend::echo());
    for case in Case::all(&sandbox) {
        for (policy, permitted) in POLICIES {
            let flags = format!("--to {echo} --policy {policy} {}", case.chain.qshield_flags());
            if let Some(link) = case.forbidden_link(permitted) {
                // Without the root's certificate, its signature shows ECDSA but not the curve.
                let uses = format!("{}.chain: the chain uses {}", case.chain.name, link.family());
                serve_wont_start(&sandbox, &flags, &[&uses, &format!("policy {policy} forbids")]);
                continue;
            }
            let serve = sandbox.serve(&flags);
            Visit::to(&sandbox, &serve, &format!("{GROUPS} -CAfile {}", case.chain.root_file()))
                .assert_served()
                .assert_says(&format!("subject=CN={}\n", case.chain.name));
            let line = serve.access(0);
            logged(&line, json!({"outcome": "ok", "signature": case.leaf().name}));
            logged(&line, json!({"authentication": case.authentication()}));
        }
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn serve_admits_only_client_chains_that_its_policy_permits_throughout() {
    let (sandbox, echo) = (Sandbox::new(), backend::echo());
    let cases = Case::all(&sandbox);
    for (policy, permitted) in POLICIES {
        let serve = sandbox.serve(&format!("--to {echo} --policy {policy} --client-ca roots.crt"));
        for (index, case) in cases.iter().enumerate() {
            let flags = format!("{TRUST_LOCAL_CA} {GROUPS} {}", case.chain.openssl_flags());
            let (visit, line) = (Visit::to(&sandbox, &serve, &flags), serve.access(index));
            match case.forbidden_link(permitted) {
                None => {
                    visit.assert_served();
                    logged(&line, json!({"outcome": "ok", "client_signature": case.leaf().name}));
                    logged(&line, json!({"authentication": case.authentication()}));
                }
                // OpenSSL holds back a certificate whose scheme wasn't asked for.
                Some(link) if link == case.leaf() => {
                    visit.assert_refused("certificate required");
                    refused(&line, "refused_certificate", "sent no certificate");
                }
                Some(link) => {
                    visit.assert_refused("bad certificate");
                    refused(&line, "refused_certificate", &forbids(link, policy));
                }
            }
        }
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn connect_accepts_only_server_chains_that_its_policy_permits_throughout() {
    let sandbox = Sandbox::new();
    for case in Case::all(&sandbox) {
        for (policy, permitted) in POLICIES {
            let mut server =
                Server::start(&sandbox, &format!("{GROUPS} {}", case.chain.openssl_flags()));
            let tunnel = server.tunnel(&sandbox, &format!("--policy {policy} --ca roots.crt"));
            let forbidden = case.forbidden_link(permitted);
            let answered = answers_through(&tunnel);
            assert_eq!(answered, forbidden.is_none(), "{} under {policy}", case.chain.name);
            let line = tunnel.access(0);
            match forbidden {
                None => {
                    server.process.wait_for("CONNECTION ESTABLISHED");
                    logged(&line, json!({"outcome": "ok", "signature": case.leaf().name}));
                    logged(&line, json!({"authentication": case.authentication()}));
                }
                Some(link) if link == case.leaf() => {
                    server.process.wait_for("signature algorithm");
                    refused(&line, "peer_refused", "HandshakeFailure");
                }
                Some(link) => {
                    server.process.wait_for("alert bad certificate");
                    refused(&line, "refused_certificate", &forbids(link, policy));
                }
            }
        }
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn the_automatic_certificate_is_post_quantum_whenever_the_client_can_verify_it() {
    let (sandbox, echo) = (Sandbox::new(), backend::echo());
    let offers: [&[KeyKind]; 3] = [&[P256, ML_DSA_65, ML_DSA_87], &[P256, ML_DSA_65], &[P256]];
    for (policy, choices) in [
        ("compatible", [Some(ML_DSA_65), Some(ML_DSA_65), Some(P256)]),
        ("hybrid", [Some(ML_DSA_65), Some(ML_DSA_65), Some(P256)]),
        ("post-quantum", [Some(ML_DSA_65), Some(ML_DSA_65), None]),
        ("cnsa2", [Some(ML_DSA_87), None, None]),
    ] {
        let serve = sandbox.serve(&format!("--to {echo} --policy {policy}"));
        for (index, (offer, choice)) in offers.into_iter().zip(choices).enumerate() {
            let schemes: Vec<_> = offer.iter().map(|kind| kind.scheme).collect();
            let flags = format!("{TRUST_LOCAL_CA} {GROUPS} -sigalgs {}", schemes.join(":"));
            let (visit, line) = (Visit::to(&sandbox, &serve, &flags), serve.access(index));
            if let Some(kind) = choice {
                visit.assert_served().assert_says(&format!("Peer signature type: {}", kind.scheme));
                logged(&line, json!({"outcome": "ok", "signature": kind.name}));
            } else {
                visit.assert_refused("handshake failure");
                refused(&line, "refused_policy", "needs a signature among ML-DSA");
                let names: Vec<_> = offer.iter().map(|kind| kind.name).collect();
                logged(&line["offered"], json!({"signatures": names}));
            }
        }
    }
}

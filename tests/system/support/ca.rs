//! qshield's own CA in the sandbox's `ca/`, and the commands that explain files.

use crate::support::Sandbox;

/// For tests that the root plays no part in: the default one takes a second to make.
pub const QUICK_ROOT: &str = "--root-algorithm ML-DSA-65";
pub const CLASSICAL: &str = "--root-algorithm ECDSA-P256 --algorithm ECDSA-P256";
pub const CLIENT_NAME: &str = "spiffe://example/acme-submitter";

/// The qshield command fails, and its error has each of these texts.
#[track_caller]
pub fn fails(sandbox: &Sandbox, arguments: &str, texts: &[&str]) {
    let ended = sandbox.run(arguments);
    assert_eq!(ended.code, 1, "{arguments}: {ended:?}");
    for text in texts {
        assert!(ended.stderr.contains(text), "{arguments}: no {text:?} in {}", ended.stderr);
    }
}

/// A sandbox with a CA made by `ca init` with these flags, and with `server` for localhost and
/// `client` for a submitter of the tenant acme, each as a `.crt` and a `.key`.
pub fn sandbox_with_ca(flags: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.json(&format!("ca init --dir ca {flags}"));
    issue(&sandbox, "server", "--usage server --name localhost");
    let submitter = format!("--usage client --name {CLIENT_NAME} --tenant acme --role submitter");
    issue(&sandbox, "client", &submitter);
    sandbox
}

/// Writes `NAME.key` and its chain, `NAME.crt`.
#[track_caller]
pub fn issue(sandbox: &Sandbox, name: &str, flags: &str) {
    let usage = if flags.contains("--usage") { "" } else { "--usage both" };
    sandbox.json(&format!("ca issue --dir ca {usage} --out {name} {flags}"));
}

/// Makes qshield or curl present what [`issue`] wrote.
pub fn presenting(name: &str) -> String {
    format!("--cert {name}.crt --key {name}.key")
}

/// The same for `s_client` and `s_server`, which take only the leaf from `-cert`.
pub fn openssl_presenting(name: &str) -> String {
    format!("-cert {name}.crt -key {name}.key -cert_chain ca/issuing/1.crt")
}

/// The DER of a certificate or request with one bit of its signature, which comes last, flipped.
pub fn with_flipped_bit(der: &[u8], bytes_from_end: usize) -> Vec<u8> {
    let mut changed = der.to_vec();
    changed[der.len() - bytes_from_end] ^= 1;
    changed
}

/// The twelve parameter sets, which qshield and OpenSSL name alike.
pub fn slh_dsa_sets() -> impl Iterator<Item = String> {
    let sizes = ["128s", "128f", "192s", "192f", "256s", "256f"];
    ["SHA2", "SHAKE"]
        .into_iter()
        .flat_map(move |hash| sizes.map(|size| format!("SLH-DSA-{hash}-{size}")))
}

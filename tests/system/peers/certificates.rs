//! Keys and certificates made by OpenSSL, so that qshield reads what it didn't write.

use super::openssl;
use crate::support::Sandbox;

#[derive(Clone, Copy, PartialEq)]
pub struct KeyKind {
    /// As qshield logs it.
    pub name: &'static str,
    /// The TLS 1.3 signature scheme, as OpenSSL names it.
    pub scheme: &'static str,
    /// Follows `openssl genpkey -algorithm`.
    pub recipe: &'static str,
}

pub const ML_DSA_44: KeyKind = kind("ML-DSA-44", "mldsa44", "ML-DSA-44");
pub const ML_DSA_65: KeyKind = kind("ML-DSA-65", "mldsa65", "ML-DSA-65");
pub const ML_DSA_87: KeyKind = kind("ML-DSA-87", "mldsa87", "ML-DSA-87");
/// A set that signs quickly.
pub const SLH_DSA: KeyKind = kind("SLH-DSA-SHA2-128f", "slhdsa_sha2_128f", "SLH-DSA-SHA2-128f");
pub const P256: KeyKind = kind("ECDSA-P256", "ecdsa_secp256r1_sha256", "EC -pkeyopt group:P-256");
pub const P384: KeyKind = kind("ECDSA-P384", "ecdsa_secp384r1_sha384", "EC -pkeyopt group:P-384");
pub const P521: KeyKind = kind("ECDSA-P521", "ecdsa_secp521r1_sha512", "EC -pkeyopt group:P-521");
pub const ED25519: KeyKind = kind("Ed25519", "ed25519", "ED25519");
pub const RSA: KeyKind = kind("RSA", "rsa_pss_rsae_sha256", "RSA -pkeyopt bits:2048");

pub const FOR_LOCALHOST: &str = "-addext subjectAltName=DNS:localhost";
pub const CA_EXTENSIONS: &str =
    "-addext basicConstraints=critical,CA:TRUE -addext keyUsage=critical,keyCertSign";

impl KeyKind {
    /// The name without its curve.
    pub fn family(self) -> &'static str {
        self.name.split_once("-P").map_or(self.name, |(family, _)| family)
    }
}

const fn kind(name: &'static str, scheme: &'static str, recipe: &'static str) -> KeyKind {
    KeyKind { name, scheme, recipe }
}

/// Writes `NAME.key`.
pub fn key(sandbox: &Sandbox, name: &str, recipe: &str) {
    openssl::run(sandbox, &format!("genpkey -out {name}.key -algorithm {recipe}"));
}

/// Writes `NAME.key` and a self-signed `NAME.crt`.
pub fn root(sandbox: &Sandbox, name: &str, kind: KeyKind) {
    key(sandbox, name, kind.recipe);
    request(sandbox, name, CA_EXTENSIONS);
}

/// Writes `NAME.crt` for the key in `NAME.key`. `flags` go to `openssl req`.
pub fn certify(sandbox: &Sandbox, name: &str, issuer: &str, flags: &str) {
    request(sandbox, name, &format!("-CA {issuer}.crt -CAkey {issuer}.key {flags}"));
}

/// Writes `NAME.key` and the certificate of a CA under `issuer`, `NAME.crt`.
pub fn intermediate(sandbox: &Sandbox, name: &str, kind: KeyKind, issuer: &str) {
    key(sandbox, name, kind.recipe);
    certify(sandbox, name, issuer, CA_EXTENSIONS);
}

/// Joins files into one.
pub fn concatenate(sandbox: &Sandbox, name: &str, parts: &[impl AsRef<str>]) {
    sandbox.write(name, parts.iter().map(|part| sandbox.read(part.as_ref())).collect::<String>());
}

fn request(sandbox: &Sandbox, name: &str, flags: &str) {
    let subject = format!("-key {name}.key -subj /CN={name} -out {name}.crt");
    openssl::run(sandbox, &format!("req -x509 -new {subject} {flags}"));
}

/// A leaf `NAME`, issued by `NAME-issuer`, issued by `NAME-root`. Each has a `.key` and a `.crt`,
/// and `NAME.chain` holds the first two certificates.
pub struct Chain {
    pub name: String,
}

impl Chain {
    /// For localhost, with one kind of key throughout.
    pub fn uniform(sandbox: &Sandbox, kind: KeyKind) -> Self {
        Self::new(sandbox, kind.name, [kind; 3], FOR_LOCALHOST)
    }

    /// `kinds` starts with the leaf's.
    pub fn new(sandbox: &Sandbox, name: &str, kinds: [KeyKind; 3], leaf_flags: &str) -> Self {
        let (issuer, root_name) = (format!("{name}-issuer"), format!("{name}-root"));
        root(sandbox, &root_name, kinds[2]);
        intermediate(sandbox, &issuer, kinds[1], &root_name);
        key(sandbox, name, kinds[0].recipe);
        certify(sandbox, name, &issuer, leaf_flags);
        let parts = [format!("{name}.crt"), format!("{issuer}.crt")];
        concatenate(sandbox, &format!("{name}.chain"), &parts);
        Self { name: name.to_owned() }
    }

    pub fn root_file(&self) -> String {
        format!("{}-root.crt", self.name)
    }

    /// Makes qshield present this chain.
    pub fn qshield_flags(&self) -> String {
        format!("--cert {0}.chain --key {0}.key", self.name)
    }

    /// Makes `s_client` or `s_server` present this chain.
    pub fn openssl_flags(&self) -> String {
        format!("-cert {0}.crt -cert_chain {0}-issuer.crt -key {0}.key", self.name)
    }
}

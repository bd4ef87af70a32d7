//! The one classifier of algorithms, by their whole names.

use std::sync::LazyLock;

use qshield_crypto::algorithm::{self, Algorithm, Family, Purpose};
use regex::bytes::Regex;

use crate::finding::{NetworkFinding, Status};

/// The server encrypts to its RSA key, so that one broken key opens every recorded session.
pub const RSA_TRANSPORT: &str = "rsa-transport";
pub const PRE_SHARED: &str = "psk";

/// Other protocols' names for the same combination of algorithms as a row of the table.
const EQUIVALENTS: [(&str, &Algorithm); 11] = [
    ("mlkem768x25519-sha256", &algorithm::X25519MLKEM768),
    ("mlkem768nistp256-sha256", &algorithm::SECP256R1MLKEM768),
    ("mlkem1024nistp384-sha384", &algorithm::SECP384R1MLKEM1024),
    ("mlkem512-sha256", &algorithm::MLKEM512),
    ("mlkem768-sha256", &algorithm::MLKEM768),
    ("mlkem1024-sha384", &algorithm::MLKEM1024),
    ("sntrup761x25519-sha512@openssh.com", &algorithm::SNTRUP761X25519),
    ("MLKEM768-P256", &algorithm::SECP256R1MLKEM768),
    ("MLKEM1024-P384", &algorithm::SECP384R1MLKEM1024),
    ("ssh-mldsa44-ed25519", &algorithm::MLDSA44_ED25519),
    ("ssh-mldsa44-ed25519-cert-v01", &algorithm::MLDSA44_ED25519),
];

// Names that have no row in the table. Each pattern must match a whole name.
static OTHER_SAFE_EXCHANGES: LazyLock<Option<Regex>> = LazyLock::new(|| {
    whole(
        r"sntrup4591761x25519-sha512@tinyssh\.org
        |(x25519|ecdh-nistp\d{3})-kyber-(512|768|1024)r3-sha\d{3}-d00@(amazon\.com|openquantumsafe\.org)",
    )
});
static CLASSICAL_EXCHANGES: LazyLock<Option<Regex>> = LazyLock::new(|| {
    whole(
        r"rsa(-transport)?|rsa\d{4}-sha\d{1,3}|(ec)?dh(e|-static)?|dhe\d{1,6}|srp|explicit-curve
        |sec[pt]\d{3}[rk]\d|prime\d{3}v\d|brainpoolp\d{3}[rt]1|[bkp]-\d{3}|gc(256|512)[a-d]
        |curve(25519|448)(-sha\d{3}(@libssh\.org)?)?|(ecdh|sm2kep)-sha2-(nist[bkp]\d{3}|curve25519|[\d.]+)
        |diffie-hellman-group(\d\d?|-exchange)-sha\d{1,3}(@ssh\.com)?
        |gss-(group\d\d?|gex|nistp\d{3}|curve25519|curve448)-sha\d{1,3}-[\w+/=]*
        |modp\d{3,4}(s\d{3})?|ecp\d{3}(bp)?",
    )
});
static OTHER_SAFE_SIGNATURES: LazyLock<Option<Regex>> =
    LazyLock::new(|| whole(r"ssh-mldsa-?(44|65|87)|ssh-xmss(-cert-v01)?(@openssh\.com)?"));
/// SSH, TLS and X.509 each join these words in their own way, as in `rsa_pss_rsae_sha256`.
static CLASSICAL_SIGNATURES: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let other = r"ssh|sk|webauthn|x509v3|sign|cert|v0[01]|id|with|encryption|signature|pss|pkcs1|tls13
        |md[245]|sha(ke)?|[\d.]+|nistp\d{3}|p\d{3}|secp\d{3}[rk]1|brainpoolp\d{3}r1";
    let key = r"rsa(e|ssa)?|ecdsa|dsa|dss|ed25519|ed448|gost\w*";
    whole(&format!(r"(({other})[-_+]?)*({key})([-_+]?({other}|{key}))*(@(openssh|ssh)\.com)?"))
});

fn whole(pattern: &str) -> Option<Regex> {
    Regex::new(&format!(r"(?ix-u)\A(?:{pattern})\z")).ok()
}

/// The row of a key exchange that has this very name.
pub fn exchange_algorithm(name: &str) -> Option<&'static Algorithm> {
    by_whole_name(name).filter(|row| row.purpose() == Purpose::KeyExchange)
}

/// The row with the same algorithms, whichever protocol's name this is.
pub fn equivalent(name: &str) -> Option<&'static Algorithm> {
    let bare = |name: &'_ str| name.trim_end_matches("@openssh.com").to_ascii_lowercase();
    by_whole_name(name).or_else(|| {
        let name = bare(name);
        EQUIVALENTS.iter().find(|(other, _)| bare(other) == name).map(|(_, row)| *row)
    })
}

/// The table ignores hyphens, but one before a name turns that algorithm off.
fn by_whole_name(name: &str) -> Option<&'static Algorithm> {
    algorithm::by_name(name).filter(|_| !name.starts_with('-'))
}

/// Only a whole name counts: `no-mlkem` and a list of groups are unknown.
pub fn exchange_status(name: &str) -> Status {
    match equivalent(name).filter(|row| row.purpose() == Purpose::KeyExchange) {
        Some(row) => status_of(row),
        None => by_pattern(name, &OTHER_SAFE_EXCHANGES, &CLASSICAL_EXCHANGES),
    }
}

/// For a key exchange.
pub fn is_quantum_safe(name: &str) -> bool {
    exchange_status(name) == Status::QuantumSafe
}

/// For a key exchange.
pub fn is_classical(name: &str) -> bool {
    exchange_status(name) == Status::Classical
}

/// Also of a certificate's key that is for key exchange.
pub fn signature_status(name: &str) -> Status {
    equivalent(name)
        .map_or_else(|| by_pattern(name, &OTHER_SAFE_SIGNATURES, &CLASSICAL_SIGNATURES), status_of)
}

fn by_pattern(name: &str, safe: &Option<Regex>, classical: &Option<Regex>) -> Status {
    let fits =
        |names: &Option<Regex>| names.as_ref().is_some_and(|all| all.is_match(name.as_bytes()));
    match (fits(classical), fits(safe)) {
        (true, _) => Status::Classical,
        (_, true) => Status::QuantumSafe,
        _ => Status::Unknown,
    }
}

fn status_of(row: &Algorithm) -> Status {
    if row.family() == Family::Classical { Status::Classical } else { Status::QuantumSafe }
}

/// For a quantum-safe key exchange. Each that is known only by a pattern is a hybrid.
pub(crate) fn is_hybrid(name: &str) -> bool {
    equivalent(name).map_or(is_quantum_safe(name), |row| row.family() == Family::Hybrid)
}

pub fn is_kyber_draft(name: &str) -> bool {
    name.to_ascii_lowercase().contains("kyber")
}

pub fn kyber_note(name: &str) -> String {
    format!("{name} is an obsolete draft of ML-KEM, which clients are dropping")
}

impl NetworkFinding {
    /// Sets `status` from the key exchange and the cipher. `is_legacy` says that its version has only classical ones.
    pub fn classify_exchange(&mut self, is_legacy: bool) {
        let name = self.key_exchange.clone();
        self.status = name.as_deref().map_or(Status::Unknown, exchange_status);
        match name.as_deref() {
            Some(PRE_SHARED) => {
                let reason =
                    "it used a pre-shared key alone, which is as safe as the way that was shared";
                self.reason = Some(reason.to_owned());
            }
            _ if is_legacy => self.status = Status::Classical,
            Some(name) if self.status == Status::Unknown => {
                self.reason = Some(format!("key exchange {name} isn't one that qshield knows"));
            }
            Some(name) if is_kyber_draft(name) => {
                self.note(kyber_note(name));
            }
            _ => {}
        }
        // TLS 1.3's suites for integrity alone name only a hash.
        let is_null = |name: &str| {
            name.contains("NULL")
                || ["none", "TLS_SHA256_SHA256", "TLS_SHA384_SHA384", "0xc0b4", "0xc0b5"]
                    .contains(&name)
        };
        if self.cipher.as_deref().is_some_and(is_null) {
            (self.status, self.reason) = (Status::Cleartext, None);
            self.note("its cipher doesn't encrypt");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_all(classify: fn(&str) -> Status, names: &str, expected: Status) {
        names.split_whitespace().for_each(|name| assert_eq!(classify(name), expected, "{name}"));
    }

    #[test]
    fn a_key_exchange_is_judged_by_its_whole_name() {
        let safe = "x25519mlkem768 X-Wing mlkem768x25519-sha256 mlkem1024nistp384-sha384 \
            sntrup761x25519-sha512@openssh.com x25519-kyber-512r3-sha256-d00@amazon.com";
        let classical = "X25519 P-256 ECDHE dhe1024 rsa-transport DH-static sect283k1 modp1024 \
            curve25519-sha256@libssh.org diffie-hellman-group-exchange-sha1 gss-gex-sha1-toWM5Slw5E==";
        let unknown = "no-mlkem -X25519MLKEM768 !MLKEM768 X25519:X25519MLKEM768 X25519MLKEM768,X25519 \
            mlkem kyber-off sntrup X25519MLKEM786 ML-DSA-65 secret dhcp prime-time 0x11ef";
        assert_all(exchange_status, safe, Status::QuantumSafe);
        assert_all(exchange_status, classical, Status::Classical);
        assert_all(exchange_status, unknown, Status::Unknown);
    }

    #[test]
    fn a_signature_is_judged_by_its_whole_name() {
        let safe = "mldsa65 slhdsa_sha2_128s ssh-mldsa44-ed25519-cert-v01@openssh.com ssh-xmss@openssh.com";
        let classical = "RSA-PSS rsa_pss_rsae_sha256 ecdsa_secp256r1_sha256 md5WithRSAEncryption \
            ecdsa-with-SHA224 RSA+SHA256 ssh-dss rsa-sha2-512 sk-ssh-ed25519@openssh.com \
            ecdsa-sha2-nistp256-cert-v01@openssh.com";
        let unknown = "no-mldsa ssh-not-mldsa44 mldsa65:rsa_pss_rsae_sha256 xmss-off universal";
        assert_all(signature_status, safe, Status::QuantumSafe);
        assert_all(signature_status, classical, Status::Classical);
        assert_all(signature_status, unknown, Status::Unknown);
    }
}

//! age's identities and recipients, and whom an age file is encrypted to.

use qshield_crypto::algorithm::{X_WING, X25519};
use qshield_findings::{Kind, Status, Use};

use crate::files::detection::{AlgorithmInfo, Detection, Detections};
use crate::pattern::{Pattern, group};

const REPLACEMENT: &str =
    "an X-Wing recipient, from `qshield key generate --algorithm age` or `age-keygen -pq`";
const PLUGIN: &str = "its algorithm is a plugin's";

/// The start says what it is. The rest is bech32, which has no `1`.
static KEY: Pattern = Pattern::new(
    r"\b(?:(?<identity>AGE-(?:SECRET-KEY|PLUGIN)-(?:[A-Z0-9]{1,20}-)?)1[02-9AC-HJ-NP-Z]{20}|(?<recipient>age(?:1[a-z0-9]{1,20}?)??)1[02-9ac-hj-np-z]{58})",
);
static HEADER: Pattern =
    Pattern::new(r"age-encryption\.org/v1\n(?:-> [ -~]+\n(?:[A-Za-z0-9+/=]*\n)+)+");
static STANZA: Pattern = Pattern::new(r"\n-> (?<type>[!-~]+)");

pub(super) fn read(text: &[u8], found: &mut Detections) {
    for key in KEY.captures_iter(text) {
        let (kind, start) = match group(&key, "identity") {
            "" => (Kind::PublicKey, group(&key, "recipient")),
            start => (Kind::PrivateKey, start),
        };
        let info = match start {
            "AGE-SECRET-KEY-" | "age" => Some(AlgorithmInfo::of(&X25519)),
            "AGE-SECRET-KEY-PQ-" | "age1pq" => Some(AlgorithmInfo::of(&X_WING)),
            _ => None,
        };
        let evidence = if kind == Kind::PublicKey { "age recipient" } else { "age identity" };
        found.push(detection(kind, info, evidence).at(key.get_match().start()));
    }
    for header in HEADER.find_iter(text) {
        found.extend(recipients(header.as_bytes()).into_iter().map(|one| one.at(header.start())));
    }
}

/// One for each algorithm: a file is as safe as the weakest of them.
pub(super) fn recipients(file: &[u8]) -> Vec<Detection> {
    let header = HEADER.find(file).map_or(&[][..], |header| header.as_bytes());
    let mut all = Vec::new();
    for stanza in STANZA.captures_iter(header) {
        let info = match group(&stanza, "type") {
            name if name == "scrypt" || name.ends_with("grease") => continue,
            "X25519" | "ssh-ed25519" => Some(AlgorithmInfo::of(&X25519)),
            "mlkem768x25519" => Some(AlgorithmInfo::of(&X_WING)),
            "ssh-rsa" => Some(AlgorithmInfo::classical("RSA", Use::KeyExchange)),
            "p256tag" | "piv-p256" => Some(AlgorithmInfo::classical("ECDH", Use::KeyExchange)),
            "mlkem768p256tag" => {
                Some(AlgorithmInfo::quantum_safe("MLKEM768-P256", Use::KeyExchange))
            }
            _ => None,
        };
        let one = detection(Kind::EncryptedFile, info, "age file");
        if !all.contains(&one) {
            all.push(one);
        }
    }
    all
}

fn detection(kind: Kind, info: Option<AlgorithmInfo>, evidence: &str) -> Detection {
    let Some(mut info) = info else { return Detection::unknown(kind, evidence, PLUGIN) };
    if info.status == Status::Classical {
        info.replacement = Some(REPLACEMENT.to_owned());
    }
    Detection::new(kind, info, evidence)
}

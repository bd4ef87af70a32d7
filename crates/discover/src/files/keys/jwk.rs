//! JSON Web Keys, alone, in a set or inside other JSON.

use std::collections::VecDeque;

use base64ct::{Base64UrlUnpadded, Encoding};
use qshield_crypto::algorithm;
use qshield_findings::{Kind, Use};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::bits_of;
use crate::files::detection::{AlgorithmInfo, Detection, Detections};
use crate::pattern::Pattern;

/// With a chain of post-quantum certificates in it.
const MAX_KEY_BYTES: usize = 128 << 10;
const MAX_DEPTH: usize = 100;

static TYPE: Pattern = Pattern::new(r#""kty\\?"\s*:"#);
static MARK: Pattern = Pattern::new(r#"[{}]|"kty\\?"\s*:"#);
/// For a key that is itself in a string.
static ESCAPE: Pattern = Pattern::new(r"\\[nrt]?");

#[derive(Deserialize)]
struct Jwk {
    kty: String,
    alg: Option<String>,
    crv: Option<String>,
    #[serde(rename = "use")]
    purpose: Option<String>,
    n: Option<String>,
    #[serde(rename = "x", alias = "pub")]
    public: Option<IgnoredAny>,
    #[serde(rename = "d", alias = "priv")]
    private: Option<IgnoredAny>,
}

pub(super) fn read(text: &[u8], found: &mut Detections) {
    if !TYPE.is_match(text) {
        return;
    }
    // The starts of the open objects. Only the innermost with a type is read, which keeps this linear.
    let (mut open, mut typed) = (VecDeque::new(), None);
    for mark in MARK.find_iter(text) {
        match mark.as_bytes() {
            b"{" => {
                open.push_back(mark.start());
                open.drain(..open.len().saturating_sub(MAX_DEPTH));
            }
            b"}" => {
                let Some(start) = open.pop_back().filter(|start| typed == Some(*start)) else {
                    continue;
                };
                let object =
                    Some(&text[start..mark.end()]).filter(|one| one.len() <= MAX_KEY_BYTES);
                let key = object.and_then(|one| {
                    serde_json::from_slice(&ESCAPE.replace_all(one, &b""[..])).ok()
                });
                found.extend(key.and_then(detection).map(|one| one.at(start)));
            }
            _ => typed = open.back().copied(),
        }
    }
}

fn detection(key: Jwk) -> Option<Detection> {
    let kind = match (&key.private, key.n.is_some() || key.public.is_some()) {
        (Some(_), _) => Kind::PrivateKey,
        (None, true) => Kind::PublicKey,
        (None, false) => return None,
    };
    let (curve, alg) = (key.crv.unwrap_or_default(), key.alg.unwrap_or_default());
    let info = match key.kty.as_str() {
        "RSA" => {
            let modulus =
                key.n.and_then(|n| Base64UrlUnpadded::decode_vec(n.trim_end_matches('=')).ok());
            AlgorithmInfo::of(&algorithm::RSA)
                .with_modulus(modulus.and_then(|n| bits_of(&n, n.len())))
        }
        "EC" => AlgorithmInfo::of(
            algorithm::by_name(&format!("ECDSA-{curve}")).unwrap_or(&algorithm::ECDSA),
        ),
        "OKP" => algorithm::by_name(&curve).map_or(AlgorithmInfo::UNKNOWN, AlgorithmInfo::of),
        "AKP" => algorithm::by_name(&alg).map_or(AlgorithmInfo::UNKNOWN, AlgorithmInfo::of),
        _ => AlgorithmInfo::UNKNOWN,
    };
    let signs = ["RS2", "RS3", "RS5", "PS", "ES"].iter().any(|start| alg.starts_with(start));
    let info = match key.purpose.as_deref() {
        Some("enc") => info.used_for(Use::KeyExchange),
        purpose if signs || purpose == Some("sig") => info.used_for(Use::Signature),
        _ => info,
    };
    Some(Detection::new(kind, info, "JWK"))
}

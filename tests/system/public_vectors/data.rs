//! Finds the vectors.
//!
//! Of pqc-certificates, the tests expect each provider's ML-DSA and ML-KEM files; from bc and
//! ossl35, SLH-DSA's SHA2-128s, SHA2-128f, SHA2-256s and SHAKE-128s; and from bc, the composites
//! whose OIDs end in 39, 40, 41, 45, 46, 48 and 49.

use std::path::{Path, PathBuf};

use base64ct::{Base64, Encoding};
use pkcs8::der::Encode;
use pkcs8::der::asn1::OctetStringRef;
use pkcs8::{AlgorithmIdentifierRef, PrivateKeyInfoRef};
use qshield_crypto::{Algorithm, Key};
use serde_json::Value;

/// Stated here, so that an algorithm that the product loses can't pass as unsupported.
const COMPOSITES: [&str; 4] = [
    "MLDSA44-ECDSA-P256-SHA256",
    "MLDSA65-ECDSA-P256-SHA512",
    "MLDSA65-Ed25519-SHA512",
    "MLDSA87-ECDSA-P384-SHA512",
];

pub fn is_supported_signature(name: &str) -> bool {
    let upper = name.to_uppercase();
    upper.starts_with("ML-DSA-") || upper.starts_with("SLH-DSA-") || COMPOSITES.contains(&name)
}

pub fn path(name: &str) -> PathBuf {
    let data = std::env::var_os("QSHIELD_TEST_DATA").expect("QSHIELD_TEST_DATA isn't set");
    let path = PathBuf::from(data).join(name);
    assert!(path.exists(), "{} is missing", path.display());
    path
}

pub fn files(folder: &str, ending: &str) -> Vec<PathBuf> {
    let all = std::fs::read_dir(path(folder)).unwrap().map(|entry| entry.unwrap().path());
    all.filter(|file| name_of(file).ends_with(ending)).collect()
}

pub fn providers_files(ending: &str) -> Vec<PathBuf> {
    let of = |provider| files(&format!("pqc-certificates/{provider}"), ending);
    ["bc", "openjdk", "ossl35"].map(of).concat()
}

pub fn name_of(file: &Path) -> &str {
    file.file_name().unwrap().to_str().unwrap()
}

/// A provider's file is named `ALGORITHM-OID_KIND.der`.
pub fn algorithm_of(file: &Path) -> &str {
    name_of(file).trim_start_matches("external_").rsplit_once('-').unwrap().0
}

/// The self-signed certificate of this algorithm from the same provider as `file`.
pub fn providers_root(file: &Path, algorithm: &str) -> PathBuf {
    let mut roots = providers_files("_ta.der").into_iter();
    roots.find(|root| root.parent() == file.parent() && algorithm_of(root) == algorithm).unwrap()
}

/// A file that is DER, or one PEM block.
pub fn der(file: &Path) -> Vec<u8> {
    let bytes = std::fs::read(file).unwrap();
    let Some((_, pem)) = str::from_utf8(&bytes).ok().and_then(|text| text.split_once("-----BEGIN"))
    else {
        return bytes;
    };
    let lines = pem.lines().skip(1).take_while(|line| !line.starts_with("-----END"));
    Base64::decode_vec(&lines.collect::<String>()).unwrap()
}

pub struct CompositeVectors(pub Value);

impl CompositeVectors {
    pub fn load() -> Self {
        Self(json("composite-sigs/testvectors.json"))
    }

    /// Each case, with its algorithm's name.
    pub fn cases(&self) -> impl Iterator<Item = (&str, &Value)> {
        let cases = self.0["tests"].as_array().unwrap().iter();
        cases.map(|case| (case["tcId"].as_str().unwrap().trim_start_matches("id-"), case))
    }
}

pub fn decoded(field: &Value) -> Vec<u8> {
    Base64::decode_vec(field.as_str().unwrap()).unwrap()
}

pub fn unhex(field: &Value) -> Vec<u8> {
    hex::decode(field.as_str().unwrap()).unwrap()
}

pub fn json(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(path(name)).unwrap()).unwrap()
}

/// Reads a private key from the `privateKey` field that PKCS#8 would have for it.
pub fn private_key(algorithm: &Algorithm, field: &[u8]) -> Key {
    let identifier =
        AlgorithmIdentifierRef { oid: algorithm.oid().unwrap().parse().unwrap(), parameters: None };
    Key::import(
        &PrivateKeyInfoRef::new(identifier, OctetStringRef::new(field).unwrap()).to_der().unwrap(),
    )
    .unwrap()
}

pub fn octet_string(bytes: &[u8]) -> Vec<u8> {
    OctetStringRef::new(bytes).unwrap().to_der().unwrap()
}

/// The field that holds a seed of ML-KEM or ML-DSA.
pub fn seed_field(seed: &[u8]) -> Vec<u8> {
    [&[0x80, seed.len() as u8], seed].concat()
}

//! For the targets in fuzz/.

use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use base64ct::{Base64UrlUnpadded, Encoding};
use qshield_fleet::api::Role;
use serde_json::json;

use super::claims::{display_name, role_of};
use super::id_token::{Expected, verify};

/// It signs the token, so that its claims are reached.
pub fn id_token(header: &[u8], claims: &[u8], other_keys: &[u8]) {
    let Ok(key) = Ed25519KeyPair::from_seed_unchecked(&[7; 32]) else { return };
    let (encode, issuer) = (Base64UrlUnpadded::encode_string, "https://id.test");
    let signed = [header, claims].map(encode).join(".");
    let token = format!("{signed}.{}", encode(key.sign(signed.as_bytes()).as_ref()));
    let expected = Expected { issuer, client_id: "qshield", nonce: "n", now: 1_000_000 };
    let other_keys = serde_json::from_slice(other_keys).unwrap_or_default();
    let _ = [&token, &*String::from_utf8_lossy(header)]
        .map(|token| verify(token, &other_keys, &expected));

    let keys = json!({ "keys": [{ "crv": "Ed25519", "x": encode(key.public_key().as_ref()) }] });
    if let Ok(claims) = verify(&token, &keys, &expected) {
        assert!(claims["iss"] == issuer && claims["nonce"] == "n");
        assert!(!display_name(&claims).contains(char::is_control));
        role_of(&claims, "realm.roles", &[("staff".to_owned(), Role::ReadOnly)]);
    }
}

//! The library, through its public interface.
#![allow(clippy::unwrap_used)]

mod encodings;
mod files;
mod kem;
mod keyrings;
mod signatures;
mod stored;
mod tokens;

use std::sync::LazyLock;

use proptest::prelude::ProptestConfig;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use qshield_crypto::{KemKey, SigningKey};

static KEM_KEYS: LazyLock<Vec<KemKey>> =
    LazyLock::new(|| KemKey::algorithms().map(|one| KemKey::generate_for(one).unwrap()).collect());

/// Of SLH-DSA's twelve sets only the quickest. A unit test signs with each.
static SIGNING_KEYS: LazyLock<Vec<SigningKey>> = LazyLock::new(|| {
    let quick = SigningKey::algorithms()
        .filter(|one| !one.name().starts_with("SLH") || one.name().ends_with("SHA2-128f"));
    quick.map(|one| SigningKey::generate_for(one).unwrap()).collect()
});

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

/// Half of the time the change is near an end, where the structure is.
fn changed(bytes: &[u8], (at, region, by): (Index, u8, u8)) -> Vec<u8> {
    let (mut bytes, edge) = (bytes.to_vec(), at.index(bytes.len().min(48)));
    let at = match region % 4 {
        0 => edge,
        1 => bytes.len() - 1 - edge,
        _ => at.index(bytes.len()),
    };
    bytes[at] ^= by.max(1);
    bytes
}

#[track_caller]
fn refused<T: std::fmt::Debug>(result: Result<T, qshield_crypto::Error>, text: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(text), "no {text:?} in {message:?}");
}

use hpke::aead::{AesGcm256, ChaCha20Poly1305};
use hpke::kdf::{HkdfSha256, HkdfSha384};
use hpke::{Deserializable, OpModeR, OpModeS, Serializable};
use proptest::prelude::*;
use proptest::sample::Index;
use qshield_crypto::algorithm::{ML_DSA_65, MLKEM768, MLKEM1024, X_WING, X25519};
use qshield_crypto::{Algorithm, Encoding, Error, KemKey, KemPublicKey};

use crate::{KEM_KEYS, changed, seeded};

/// Seals each way between us and the hpke crate.
fn exchange<A: hpke::aead::Aead, Kdf: hpke::kdf::Kdf, Kem: hpke::Kem>(
    algorithm: &Algorithm,
    [message, info, aad]: &[Vec<u8>; 3],
) {
    let ours = KEM_KEYS.iter().find(|key| key.algorithm() == algorithm).unwrap();
    let pkcs8 = ours.export(Encoding::Der).unwrap();
    let private =
        Kem::PrivateKey::from_bytes(&pkcs8[pkcs8.len() - Kem::PrivateKey::size()..]).unwrap();
    let public = Kem::sk_to_pk(&private);
    assert_eq!(public.to_bytes()[..], *ours.public_key().as_bytes());

    let sealed = ours.public_key().seal_with_aad(message, info, aad).unwrap();
    let (ciphertext, body) = sealed.split_at(Kem::EncappedKey::size());
    let ciphertext = Kem::EncappedKey::from_bytes(ciphertext).unwrap();
    let opened = hpke::single_shot_open::<A, Kdf, Kem>(
        &OpModeR::Base,
        &private,
        &ciphertext,
        info,
        body,
        aad,
    );
    assert_eq!(opened.unwrap(), *message);

    let (ciphertext, body) =
        hpke::single_shot_seal::<A, Kdf, Kem>(&OpModeS::Base, &public, info, message, aad).unwrap();
    let sealed = [&ciphertext.to_bytes()[..], &body].concat();
    assert_eq!(ours.open_with_aad(&sealed, info, aad).unwrap(), *message);
}

proptest! {
    #![proptest_config(seeded(8))]

    #[test]
    fn the_hpke_crate_and_we_open_each_others_messages(parts: [Vec<u8>; 3]) {
        exchange::<ChaCha20Poly1305, HkdfSha256, hpke::kem::XWing>(&X_WING, &parts);
        exchange::<ChaCha20Poly1305, HkdfSha256, hpke::kem::MlKem768>(&MLKEM768, &parts);
        exchange::<AesGcm256, HkdfSha384, hpke::kem::MlKem1024>(&MLKEM1024, &parts);
        exchange::<ChaCha20Poly1305, HkdfSha256, hpke::kem::X25519HkdfSha256>(&X25519, &parts);
    }
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn a_secret_comes_back_only_from_its_whole_ciphertext(key: Index, change: (Index, u8, u8)) {
        let key = key.get(&KEM_KEYS);
        let (ciphertext, secret) = key.public_key().encapsulate().unwrap();
        prop_assert_eq!(Some(ciphertext.as_bytes().len()), key.algorithm().output_len());
        prop_assert_eq!(&key.decapsulate(&ciphertext).unwrap(), &secret);
        let other = key.decapsulate(&changed(ciphertext.as_bytes(), change).into());
        prop_assert!(!other.is_ok_and(|other| other == secret));
    }

    #[test]
    fn a_message_opens_only_whole_and_in_its_context(key: Index, message: Vec<u8>, context: Vec<u8>, change: (Index, u8, u8)) {
        let key = key.get(&KEM_KEYS);
        let sealed = key.public_key().seal(&message, &context).unwrap();
        prop_assert_eq!(key.open(&sealed, &context).unwrap(), message);
        for failed in [
            key.open(&changed(&sealed, change), &context),
            key.open(&sealed[..change.0.index(sealed.len())], &context),
            key.open(&sealed, &[&context[..], b"!"].concat()),
            key.open_with_aad(&sealed, &context, b"!"),
        ] {
            prop_assert!(matches!(failed, Err(Error::Undecryptable)));
        }
    }
}

#[test]
fn no_other_key_opens_a_message() {
    let sealed = KemKey::generate().unwrap().public_key().seal(b"message", b"").unwrap();
    assert!(KEM_KEYS.iter().all(|key| matches!(key.open(&sealed, b""), Err(Error::Undecryptable))));
}

#[test]
fn the_default_is_hybrid_and_nothing_prints_a_secret() {
    let key = KemKey::generate().unwrap();
    let (_, secret) = key.public_key().encapsulate().unwrap();
    assert_eq!(format!("{key:?} {secret:?}"), "KemKey(X-Wing) SharedSecret(..)");
    assert!(matches!(KemKey::generate_for(&ML_DSA_65), Err(Error::Unsupported(_))));
}

#[test]
fn an_unsound_public_key_is_refused() {
    let good = KemKey::generate().unwrap().public_key().as_bytes().to_vec();
    let past_the_modulus = [&[0xff; 2], &good[2..]].concat();
    let of_small_order = [&good[..1184], &[0; 32]].concat();
    assert!(KemPublicKey::from_bytes(&X_WING, &good).is_ok());
    for bad in [&past_the_modulus, &of_small_order, &good[1..], &[]] {
        assert!(matches!(KemPublicKey::from_bytes(&X_WING, bad), Err(Error::BadPublicKey(_))));
    }
}

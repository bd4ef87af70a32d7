use proptest::prelude::*;
use proptest::sample::Index;
use qshield_crypto::SigningKey;
use qshield_crypto::algorithm::ED25519;

use crate::{SIGNING_KEYS, changed, refused, seeded};

proptest! {
    #![proptest_config(seeded(192))]

    #[test]
    fn a_signature_holds_only_whole_and_for_its_message(
        key: Index,
        message in prop::collection::vec(any::<u8>(), 1..200),
        context in prop::collection::vec(any::<u8>(), 0..=255),
        change: (Index, u8, u8),
    ) {
        let key = key.get(&SIGNING_KEYS);
        let context = if key.algorithm().is_quantum_safe() { &context[..] } else { b"" };
        let signature = key.sign_with_context(&message, context).unwrap();
        let holds = |message: &[u8], context: &[u8], signature: &[u8]| {
            key.public_key().verify_with_context(message, context, signature).is_ok()
        };
        prop_assert!(holds(&message, context, &signature));
        prop_assert!(!holds(&changed(&message, change), context, &signature));
        prop_assert!(!holds(&message, &[context, b"!"].concat(), &signature));
        prop_assert!(!holds(&message, context, &changed(&signature, change)));
        prop_assert!(!holds(&message, context, &signature[..change.0.index(signature.len())]));
    }
}

#[test]
fn the_default_is_a_composite_and_a_context_has_limits() {
    let key = SigningKey::generate().unwrap();
    assert_eq!(format!("{key:?}"), "SigningKey(MLDSA65-Ed25519-SHA512)");
    refused(key.sign_with_context(b"", &[0; 256]), "at most 255 bytes");
    refused(SigningKey::generate_for(&ED25519).unwrap().sign_with_context(b"", b"a"), "no context");
}

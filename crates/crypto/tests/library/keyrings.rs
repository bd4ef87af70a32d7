use proptest::prelude::*;
use proptest::sample::Index;
use qshield_crypto::algorithm::{ED25519, ML_DSA_44, MLKEM512, MLKEM1024, X_WING, X25519};
use qshield_crypto::keyring::{Entry, Keyring, State};
use qshield_crypto::{Error, KemKey, KeyId, SigningKey};

use crate::{changed, refused, seeded};

fn states(ring: &Keyring) -> Vec<State> {
    ring.entries().iter().map(Entry::state).collect()
}

#[test]
fn an_id_is_sixteen_digits_with_no_sign() {
    assert_eq!("00123456789ABCDE".parse::<KeyId>().unwrap().to_string(), "00123456789abcde");
    assert!("+0123456789abcde".parse::<KeyId>().is_err());
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn whatever_the_steps_all_that_was_sealed_opens_unless_its_key_is_retired(steps in prop::collection::vec((0..6_u8, any::<Index>()), 0..10)) {
        let mut ring = Keyring::new(KemKey::generate_for(&X25519).unwrap());
        let mut sealed = Vec::new();
        for (step, which) in steps {
            let (id, was_safe) = (which.get(ring.entries()).id(), ring.primary().state() != State::Classical);
            let _may_be_refused = match step {
                0 => ring.rotate().map(drop),
                1 => ring.rotate_to([&X25519, &MLKEM512, &X_WING][which.index(3)]).map(drop),
                2 => ring.promote(id),
                3 => ring.retire(id),
                4 => ring.reinstate(id),
                _ => Keyring::import(&ring.export().unwrap()).map(|read| ring = read).map_err(|error| panic!("{error}")),
            };
            prop_assert_ne!(ring.primary().state(), State::Retired);
            prop_assert!(!was_safe || ring.primary().state() != State::Classical);
            sealed.push((ring.primary().id(), ring.to_public().seal(b"message", b"context").unwrap()));
        }
        for (id, sealed) in sealed {
            prop_assert_eq!(Keyring::key_named_in(&sealed), Some(id));
            match ring.entries().iter().find(|entry| entry.id() == id).unwrap().state() {
                State::Retired => prop_assert!(matches!(ring.open(&sealed, b"context"), Err(Error::RetiredKey(_)))),
                _ => prop_assert_eq!(ring.open(&sealed, b"context").unwrap(), b"message"),
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn any_changed_byte_of_a_label_or_a_body_fails(change: (Index, u8, u8)) {
        let mut sealing = Keyring::new(KemKey::generate_for(&X25519).unwrap());
        let mut signing = Keyring::new(SigningKey::generate_for(&ED25519).unwrap());
        sealing.rotate_to(&X25519).unwrap();
        signing.rotate().unwrap();
        prop_assert!(sealing.open(&changed(&sealing.seal(b"message", b"").unwrap(), change), b"").is_err());
        prop_assert!(signing.verify(b"message", b"", &changed(&signing.sign(b"message", b"").unwrap(), change)).is_err());
    }

    #[test]
    fn a_damaged_ring_is_refused_or_has_the_same_keys(change: (Index, u8, u8)) {
        let ring = Keyring::new(SigningKey::generate_for(&ED25519).unwrap());
        if let Ok(read) = Keyring::import(&changed(&ring.export().unwrap(), change)) {
            prop_assert_eq!((read.primary().id(), states(&read)), (ring.primary().id(), states(&ring)));
        }
    }
}

#[test]
fn a_classical_key_migrates_and_its_old_signatures_hold_until_it_is_retired() {
    let old = SigningKey::generate_for(&ED25519).unwrap();
    let (bare, mut ring) = (old.sign(b"message").unwrap(), Keyring::new(old.clone()));
    ring.rotate().unwrap();
    ring.rotate_to(&ML_DSA_44).unwrap();
    assert_eq!(states(&ring), [State::Classical, State::Hybrid, State::PostQuantum]);
    assert_eq!(ring.verify(b"message", b"", &bare).unwrap(), *old.public_key());
    refused(ring.promote(old.public_key().id()), "can't take over from ML-DSA-44");
    refused(ring.retire(ring.primary().id()), "rotate first");

    ring.retire(old.public_key().id()).unwrap();
    assert!(matches!(ring.verify(b"message", b"", &bare), Err(Error::Signature(_))));
    let signature = ring.sign(b"message", b"context").unwrap();
    assert!(ring.to_public().verify(b"message", b"context", &signature).is_ok());
}

#[test]
fn a_ring_keeps_to_one_purpose_and_a_public_copy_has_no_secret() {
    let key = KemKey::generate().unwrap();
    let mut ring = Keyring::new(key.clone());
    refused(ring.rotate_to(&ML_DSA_44), "a private key for decrypting, as the keyring's are");
    refused(ring.add(key), "in the keyring already");
    refused(ring.sign(b"", b""), "takes a private key for signing");
    let (sealed, mut public) = (
        ring.seal(b"", b"").unwrap(),
        Keyring::import(&ring.to_public().export().unwrap()).unwrap(),
    );
    assert!(matches!(
        ring.open(&sealed[b"qshield".len() + 10 + b"X-Wing".len()..], b""),
        Err(Error::Undecryptable)
    ));
    refused(public.open(&sealed, b""), "was given a public key");
    refused(public.rotate(), "it is a public copy");
    assert!(matches!(
        Keyring::new(KemKey::generate().unwrap()).open(&sealed, b""),
        Err(Error::UnknownKey(_))
    ));
}

#[test]
fn a_ring_has_a_limit_and_a_later_format_is_refused() {
    let mut ring = Keyring::new(KemKey::generate_for(&X25519).unwrap());
    (1..256).for_each(|_| assert!(ring.rotate_to(&X25519).is_ok()));
    refused(ring.rotate(), "at most 256 keys; remove a retired one");
    let (oldest, primary) = (ring.entries()[0].id(), ring.primary().id());
    refused(ring.remove(oldest), "retire it first");
    ring.retire(oldest).and_then(|()| ring.remove(oldest)).unwrap();
    assert_eq!((ring.entries().len(), ring.primary().id()), (255, primary));
    let text = String::from_utf8(ring.export().unwrap().to_vec()).unwrap();
    refused(
        Keyring::import(text.replace("keyring\": 1", "keyring\": 3").as_bytes()),
        "a newer qshield",
    );
    refused(
        Keyring::import(text.replace("\"X25519\"", "\"Later\"").as_bytes()),
        "unknown algorithm; upgrade",
    );
}

#[test]
fn a_file_is_never_replaced_by_one_with_fewer_keys() {
    let folder = tempfile::tempdir().unwrap();
    let (path, fresh) = (folder.path().join("ring"), || Keyring::new(KemKey::generate().unwrap()));
    fresh().create(&path).unwrap();
    assert!(matches!(fresh().create(&path), Err(Error::Io(_))));
    refused(Keyring::update(&path, |ring| Ok(std::mem::replace(ring, fresh()))), "would lose keys");
    refused(
        Keyring::update(&path, |ring| Ok(std::mem::replace(ring, ring.to_public()))),
        "would lose keys",
    );
    std::thread::scope(|scope| {
        (0..8).for_each(|_| {
            drop(scope.spawn(|| Keyring::update(&path, |ring| ring.rotate_to(&MLKEM1024)).unwrap()))
        });
    });
    assert_eq!(Keyring::load(&path).unwrap().entries().len(), 9);
}

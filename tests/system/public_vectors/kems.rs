//! X-Wing's and HPKE's vectors, and others' ML-KEM keys.

use std::fs::read;

use qshield_crypto::algorithm::{MLKEM512, MLKEM768, MLKEM1024, X_WING};
use qshield_crypto::{Encoding, Error, KemKey, KemPublicKey, Key};

use super::data::{self, json, name_of, private_key, seed_field, unhex};

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn x_wing_seeds_give_their_keys_and_secrets() {
    let cases = json("xwing/test-vectors.json");
    assert_eq!(cases.as_array().unwrap().len(), 3);
    for case in cases.as_array().unwrap() {
        let key = KemKey::try_from(private_key(&X_WING, &unhex(&case["sk"]))).unwrap();
        assert_eq!(key.public_key().as_bytes(), unhex(&case["pk"]));
        assert_eq!(
            key.decapsulate(&unhex(&case["ct"]).into()).unwrap().expose()[..],
            unhex(&case["ss"])
        );
    }
    let [private, public] =
        ["priv", "pub"].map(|ending| data::der(&data::path(&format!("xwing/xwing.{ending}"))));
    let key = KemKey::import(&private).unwrap();
    assert_eq!(
        (
            key.export(Encoding::Der).unwrap().to_vec(),
            key.public_key().export(Encoding::Der).unwrap()
        ),
        (private, public)
    );
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn hpke_secrets_match_and_first_messages_open_in_our_suites() {
    let (mut secrets, mut messages) = (0, 0);
    for case in json("hpke-pq/test-vectors.json").as_array().unwrap() {
        let seed = unhex(&case["skRm"]);
        let (key, our_suite) = match case["kem_id"].as_u64().unwrap() {
            0x40 => (private_key(&MLKEM512, &seed_field(&seed)), [1, 1]),
            0x41 => (private_key(&MLKEM768, &seed_field(&seed)), [1, 3]),
            0x42 => (private_key(&MLKEM1024, &seed_field(&seed)), [2, 2]),
            0x647a => (private_key(&X_WING, &seed), [1, 3]),
            _ => continue,
        };
        let (key, first) = (KemKey::try_from(key).unwrap(), &case["encryptions"][0]);
        assert_eq!(key.public_key().as_bytes(), unhex(&case["pkRm"]));
        assert_eq!(
            key.decapsulate(&unhex(&case["enc"]).into()).unwrap().expose()[..],
            unhex(&case["shared_secret"])
        );
        secrets += 1;
        if case["kdf_id"] == our_suite[0] && case["aead_id"] == our_suite[1] {
            let sealed = [unhex(&case["enc"]), unhex(&first["ct"])].concat();
            assert_eq!(
                key.open_with_aad(&sealed, &unhex(&case["info"]), &unhex(&first["aad"])).unwrap(),
                unhex(&first["pt"])
            );
            messages += 1;
        }
    }
    assert_eq!((secrets, messages), (6, 3));
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn the_rfcs_keys_give_their_public_keys_in_every_form_and_the_inconsistent_are_refused() {
    let (mut good, mut bad) = (0, 0);
    for file in
        ["rfc9935-ml-kem", "rfc9881-ml-dsa"].map(|folder| data::files(folder, ".priv")).concat()
    {
        let (name, key) = (name_of(&file), Key::import(&read(&file).unwrap()));
        if name.starts_with("bad-") {
            assert!(matches!(key, Err(Error::BadPrivateKey)), "{name}: {key:?}");
            bad += 1;
            continue;
        }
        let (key, (set, form)) = (key.unwrap(), name.rsplit_once('-').unwrap());
        let other = |ending: &str| data::der(&file.with_file_name(format!("{set}{ending}")));
        assert_eq!(*key.to_public().export(Encoding::Der).unwrap(), other(".pub"), "{name}");
        let written_as = if form == "expanded.priv" { "-expanded.priv" } else { "-seed.priv" };
        assert_eq!(*key.export(Encoding::Der).unwrap(), other(written_as), "{name}");
        assert_eq!(key.export(Encoding::Jwk).is_ok(), form != "expanded.priv", "{name}");
        good += 1;
    }
    assert_eq!((good, bad), (18, 7));
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn the_providers_ml_kem_keys_decapsulate_their_ciphertexts() {
    let mut keys = data::providers_files("_priv.der");
    keys.retain(|file| name_of(file).to_lowercase().starts_with("ml-kem"));
    assert_eq!(keys.len(), 27);
    for file in keys {
        let beside =
            |ending| {
                read(file.with_file_name(format!(
                    "{}_{ending}",
                    name_of(&file).split('_').next().unwrap()
                )))
                .unwrap()
            };
        let key = KemKey::import(&read(&file).unwrap()).unwrap();
        assert_eq!(
            key.decapsulate(&beside("ciphertext.bin").into()).unwrap().expose()[..],
            beside("ss.bin")
        );
        assert!(KemPublicKey::from_bytes(key.algorithm(), key.public_key().as_bytes()).is_ok());
    }
}

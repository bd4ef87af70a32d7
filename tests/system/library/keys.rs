//! The library's keys, secrets and signatures, passed between us and OpenSSL.

use qshield_crypto::KemKey;

use crate::peers::openssl;
use crate::support::Sandbox;
use crate::support::ca::{fails, slh_dsa_sets};

/// Each side makes a key, `ours` and `theirs`, and both find the same public half in each.
fn exchange_keys(algorithm: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.json(&format!("key generate --algorithm {algorithm} --out ours"));
    openssl::run(&sandbox, &format!("genpkey -algorithm {algorithm} -out theirs"));
    for key in ["ours", "theirs"] {
        let public = sandbox.run(&format!("key public {key}")).stdout;
        assert_eq!(
            public.trim(),
            openssl::run(&sandbox, &format!("pkey -pubout -in {key}")).trim(),
            "{algorithm}"
        );
        sandbox.write(&format!("{key}.pub"), public);
    }
    sandbox
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn each_recovers_the_others_ml_kem_secrets() {
    for algorithm in ["ML-KEM-512", "ML-KEM-768", "ML-KEM-1024"] {
        let sandbox = exchange_keys(algorithm);

        for file in ["ours", "theirs"] {
            let key = KemKey::import(&sandbox.bytes(file)).unwrap();
            openssl::run(
                &sandbox,
                &format!("pkeyutl -encap -pubin -inkey {file}.pub -out sent -secret secret"),
            );
            assert_eq!(
                key.decapsulate(&sandbox.bytes("sent").into()).unwrap().expose()[..],
                sandbox.bytes("secret")
            );
            let (ciphertext, secret) = key.public_key().encapsulate().unwrap();
            sandbox.write("sent", ciphertext.as_bytes());
            openssl::run(
                &sandbox,
                &format!("pkeyutl -decap -inkey {file} -in sent -secret secret"),
            );
            assert_eq!(secret.expose()[..], sandbox.bytes("secret"));
        }
    }
}

/// The small sets of SLH-DSA take seconds to sign, so one stands for them. The CA's tests use all.
#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn each_signs_with_the_others_key_and_verifies_the_others_signature() {
    let quick = slh_dsa_sets().filter(|set| set.ends_with('f') || set.ends_with("SHA2-128s"));
    for algorithm in quick.chain([44, 65, 87].map(|level| format!("ML-DSA-{level}"))) {
        let sandbox = exchange_keys(&algorithm);
        sandbox.write("message", "version 2.1");
        let theirs = "pkeyutl -rawin -in message -pkeyopt context-string:releases";
        sandbox.ok("sign -k theirs --context releases -o signature message");
        openssl::run(
            &sandbox,
            &format!("{theirs} -verify -pubin -inkey theirs.pub -sigfile signature"),
        );
        openssl::run(&sandbox, &format!("{theirs} -sign -inkey ours -out signature"));
        sandbox.json("verify -k ours.pub -s signature --context releases message");
        fails(&sandbox, "verify -k ours.pub -s signature message", &["doesn't verify"]);
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn each_opens_the_others_encrypted_keys_and_an_old_scheme_is_named() {
    let sandbox = exchange_keys("ML-KEM-768");
    sandbox.write("phrase", "a long walk home\n");
    sandbox.ok("key convert ours --new-passphrase-file phrase --out locked");
    assert_eq!(
        openssl::run(&sandbox, "pkey -pubout -in locked -passin file:phrase").trim(),
        sandbox.read("ours.pub").trim()
    );
    let lock = |scheme: &str| {
        openssl::run(
            &sandbox,
            &format!("pkcs8 -topk8 -in theirs -passout file:phrase -out locked {scheme}"),
        )
    };
    for scheme in ["-v2 aes256", "-v2 aes128 -outform DER", "-v2 des3", "-scrypt"] {
        lock(scheme);
        assert_eq!(
            sandbox.run("key public locked --passphrase-file phrase").stdout,
            sandbox.read("theirs.pub")
        );
    }
    for scheme in ["-v1 PBE-SHA1-3DES", "-v2 aes256 -v2prf hmacWithSHA1"] {
        lock(scheme);
        fails(&sandbox, "key public locked --passphrase-file phrase", &["`openssl pkey -aes256`"]);
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn its_classical_keys_join_a_keyring_and_come_out_the_same() {
    for recipe in ["RSA", "X25519", "ED25519", "EC -pkeyopt ec_paramgen_curve:P-384"] {
        let sandbox = Sandbox::new();
        openssl::run(&sandbox, &format!("genpkey -quiet -algorithm {recipe} -out theirs"));
        assert_eq!(sandbox.json("key add ring theirs")["keys"][0]["state"], "classical");
        sandbox.ok("key convert ring --out back");
        let public = openssl::run(&sandbox, "pkey -pubout -in theirs");
        assert_eq!(openssl::run(&sandbox, "pkey -pubout -in back"), public);
        assert_eq!(sandbox.run("key public theirs").stdout.trim(), public.trim());
    }
}

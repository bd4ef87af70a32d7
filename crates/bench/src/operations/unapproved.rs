//! Algorithms that are measured and never used: FN-DSA has no standard yet, and FrodoKEM's code is
//! unaudited. No key of theirs leaves this file.

use anyhow::{Context, Result};
use fn_dsa::{DOMAIN_NONE, HASH_ID_RAW, KeyPairGenerator, SigningKey, VerifyingKey};
use frodo_kem::Algorithm as Frodo;
use rand::Rng;

use super::{MESSAGE, Operations, holds, keep};

pub(crate) struct Unapproved {
    pub(crate) name: &'static str,
    pub(crate) signs: bool,
    pub(crate) prepare: fn() -> Result<Operations>,
}

pub(crate) static ALL: [Unapproved; 5] = [
    Unapproved { name: "FrodoKEM-640-AES", signs: false, prepare: || frodo(Frodo::FrodoKem640Aes) },
    Unapproved { name: "FrodoKEM-976-AES", signs: false, prepare: || frodo(Frodo::FrodoKem976Aes) },
    Unapproved {
        name: "FrodoKEM-1344-AES",
        signs: false,
        prepare: || frodo(Frodo::FrodoKem1344Aes),
    },
    Unapproved { name: "FN-DSA-512", signs: true, prepare: || fn_dsa(fn_dsa::FN_DSA_LOGN_512) },
    Unapproved { name: "FN-DSA-1024", signs: true, prepare: || fn_dsa(fn_dsa::FN_DSA_LOGN_1024) },
];

/// The thread's generator, under the older traits that fn-dsa takes.
struct Random;

fn frodo(set: Frodo) -> Result<Operations> {
    let (public, private) = set.generate_keypair(&mut rand::rng());
    let (ciphertext, secret) = set.encapsulate_with_rng(&public, &mut rand::rng())?;
    Ok(Operations {
        public_key_bytes: public.value().len(),
        output_bytes: ciphertext.value().len(),
        secret_bytes: Some(secret.value().len()),
        steps: [
            Box::new(move || keep(set.generate_keypair(&mut rand::rng()))),
            Box::new(move || keep(set.encapsulate_with_rng(&public, &mut rand::rng())?)),
            Box::new(move || holds(set.decapsulate(&private, &ciphertext)?.0 == secret)),
        ],
    })
}

fn fn_dsa(log_n: u32) -> Result<Operations> {
    let generate = move || {
        let (mut private, mut public) =
            (vec![0; fn_dsa::sign_key_size(log_n)], vec![0; fn_dsa::vrfy_key_size(log_n)]);
        fn_dsa::KeyPairGeneratorStandard::default().keygen(
            log_n,
            &mut Random,
            &mut private,
            &mut public,
        );
        (private, public)
    };
    let ((private, public), wrong) = (generate(), "FN-DSA refused its own key");
    let mut signer = fn_dsa::SigningKeyStandard::decode(&private).context(wrong)?;
    let verifier = fn_dsa::VerifyingKeyStandard::decode(&public).context(wrong)?;
    let mut sign = move || {
        let mut signature = vec![0; fn_dsa::signature_size(log_n)];
        signer
            .sign(&mut Random, &DOMAIN_NONE, &HASH_ID_RAW, &MESSAGE, &mut signature)
            .map(|()| signature)
            .context(wrong)
    };
    let signature = sign()?;
    Ok(Operations {
        public_key_bytes: public.len(),
        output_bytes: signature.len(),
        secret_bytes: None,
        steps: [
            Box::new(move || keep(generate())),
            Box::new(move || keep(sign()?)),
            Box::new(move || {
                holds(verifier.verify(&signature, &DOMAIN_NONE, &HASH_ID_RAW, &MESSAGE))
            }),
        ],
    })
}

impl fn_dsa::CryptoRng for Random {}

impl fn_dsa::RngCore for Random {
    fn next_u32(&mut self) -> u32 {
        rand::random()
    }

    fn next_u64(&mut self) -> u64 {
        rand::random()
    }

    fn fill_bytes(&mut self, bytes: &mut [u8]) {
        rand::rng().fill_bytes(bytes);
    }

    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), fn_dsa::RngError> {
        self.fill_bytes(bytes);
        Ok(())
    }
}

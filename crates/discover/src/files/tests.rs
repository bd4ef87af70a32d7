//! Whatever a file holds, its readers neither panic nor point outside it.

use std::path::Path;
use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use qshield_crypto::algorithm;

use super::detection::Detections;
use super::packages::lock_files;
use super::settings::resources;
use super::source::{self, Grammar};
use super::{Rules, keys, settings};

static RULES: LazyLock<Rules> = LazyLock::new(|| Rules::load(&[]).unwrap());

const PIECES: &str = "import |from |use |require(|const |#define |#if 0\n|#endif\n|rsa|crypto|as |EVP_md5|SHA|\
    .|::|(|)|{|}|[|]|\"|'|`|\\|,|;|:|=|*|-|+|#|/|$| |\n|\r|é|ssl_protocols |SSLProtocol |KexAlgorithms |Groups|\
    smtp_tls_protocols =|proposals =|protocols |tls_version|!|<|ecdh_curves|bind |curves |TLSv1.2|X25519|-----BEGIN PRIVATE KEY-----|-----END |MIIB|AAAAB3NzaC1yc2EAAAADAQABAAAB|\
    \"kty\":\"RSA\"|\"n\":|age-encryption.org/v1\n-> |cryptography==|using |@|val |resource tls_private_key a {|algorithm|size|cert-manager.io/issuer:|\
    kind: Certificate|---|<Connector |<!--|tls-version-max |all|99999999999999999999";

fn assert_is_read(name: &str, bytes: &[u8]) {
    let (path, mut found) = (Path::new(name), Detections::default());
    keys::in_binary(bytes, None, &mut found);
    keys::in_text(bytes, None, &mut found);
    lock_files::read(path, bytes, &RULES.packages, &mut found);
    settings::read(path, bytes, &RULES.settings, &mut found);
    resources::read(path, bytes, &RULES, &mut found);
    if let Some(grammar) = Grammar::of(path, bytes) {
        source::read(bytes, grammar, &RULES, &mut found).unwrap();
    }
    assert!(found.kept.iter().all(|one| one.offset.is_none_or(|offset| offset < bytes.len())));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_jumble_of_the_formats_is_read(
        pieces in prop::collection::vec(prop::sample::select(Vec::from_iter(PIECES.split('|'))), 0..60),
    ) {
        for name in ["a.py", "a.go", "a.java", "a.js", "a.ts", "a.rs", "a.c", "a.cs", "a.kt", "a.tf", "requirements.txt"] {
            assert_is_read(name, pieces.concat().as_bytes());
        }
    }

    #[test]
    fn any_damage_to_a_key_is_read(changes in prop::collection::vec((0..48_usize, any::<u8>()), 1..4), length in 0..100_usize) {
        // PKCS#8 for a key on P-256.
        let mut der = hex::decode(format!("3041020100301306072a8648ce3d020106082a8648ce3d030107042730250201010420{:064}", 1)).unwrap();
        changes.into_iter().for_each(|(place, byte)| der[place] = byte);
        assert_is_read("a", &der[..length.min(der.len())]);
    }

    #[test]
    fn a_post_quantum_name_is_never_classical_however_it_is_spelt(
        row in prop::sample::select(Vec::from_iter(algorithm::all().filter(|row| row.is_quantum_safe()))),
        joint in "[-_]?",
        is_upper: bool,
    ) {
        let name = row.name().replace(['-', '_'], &joint);
        let name = if is_upper { name.to_uppercase() } else { name.to_lowercase() };
        prop_assert_eq!(RULES.vocabulary.read(name.as_bytes()).algorithms(true), [super::detection::AlgorithmInfo::of(row)]);
    }
}

//! The signature on a certificate, a CRL or a request, which all have one shape.

use std::sync::{LazyLock, OnceLock};

use qshield_crypto::algorithm::{self, Algorithm, Purpose};
use qshield_crypto::{Half, SignatureError};
use rustls_pki_types::{AlgorithmIdentifier, InvalidSignature, SignatureVerificationAlgorithm};
use x509_cert::der::asn1::{Any, AnyRef, BitStringRef, ObjectIdentifier};
use x509_cert::der::oid::db::{DB, rfc5912};
use x509_cert::der::{self, Decode, Encode, Reader, SliceReader, Tag, TagNumber, Tagged};

use super::pss_keys;
use super::public_key::name_of;
use crate::{PublicKey, Rejection};

/// The algorithms that webpki lacks, each with its encoded OID.
static OURS: LazyLock<Vec<(&Algorithm, Vec<u8>)>> = LazyLock::new(|| {
    let in_webpki = |oid: &[u8]| {
        webpki::ALL_VERIFICATION_ALGS.iter().any(|one| one.signature_alg_id().as_ref() == oid)
    };
    algorithm::all()
        .filter(|one| one.purpose() == Purpose::Signature)
        .filter(|one| one.is_implemented() && one.is_quantum_safe())
        .filter_map(|one| Some((one, ObjectIdentifier::new(one.oid()?).ok()?.to_der().ok()?)))
        .filter(|(_, oid)| !in_webpki(oid))
        .collect()
});

#[derive(Debug)]
struct Verifier<'a> {
    algorithm: &'static Algorithm,
    oid: &'static [u8],
    /// The trait has no way to say why a signature failed.
    bad_half: &'a OnceLock<Half>,
}

/// Lends out every verifier. Also says if a composite signature failed on one half meanwhile.
pub(crate) fn with_verifiers<T>(
    verify: impl FnOnce(&[&dyn SignatureVerificationAlgorithm]) -> T,
) -> (T, Option<Half>) {
    let bad_half = OnceLock::new();
    let ours: Vec<Verifier<'_>> = OURS
        .iter()
        .map(|(algorithm, oid)| Verifier { algorithm, oid, bad_half: &bad_half })
        .collect();
    let mut all = webpki::ALL_VERIFICATION_ALGS.to_vec();
    all.extend(ours.iter().map(|one| one as &dyn SignatureVerificationAlgorithm));
    all.extend(pss_keys::VERIFIERS.iter().map(|one| one as &dyn SignatureVerificationAlgorithm));
    (verify(&all), bad_half.get().copied())
}

/// Verifies the bytes as they came, since encoding them again could change them.
pub(crate) fn verify(der: &[u8], signer: &PublicKey) -> Result<(), Rejection> {
    let (message, identifier, signature) = split(der).map_err(Rejection::invalid)?;
    // Such a key can be a CA's, though not a TLS peer's.
    if signer.0.algorithm.oid != rfc5912::ID_RSASSA_PSS {
        signer.signing_algorithm()?;
    }
    let key_identifier = Any::encode_from(&signer.0.algorithm).map_err(Rejection::invalid)?;
    let (verdict, bad_half) = with_verifiers(|all| {
        let mut fitting =
            all.iter().filter(|one| one.signature_alg_id().as_ref() == identifier).peekable();
        fitting.peek().ok_or_else(|| unsupported_signature(identifier))?;
        fitting
            .find(|one| one.public_key_alg_id().as_ref() == key_identifier.value())
            .zip(signature.as_bytes())
            .and_then(|(one, bytes)| one.verify_signature(signer.bytes(), message, bytes).ok())
            .ok_or(Rejection::BadSignature)
    });
    verdict.map_err(|rejection| bad_half.map_or(rejection, Rejection::BadHalf))
}

/// `identifier` is the inside of an AlgorithmIdentifier.
pub(crate) fn unsupported_signature(identifier: &[u8]) -> Rejection {
    let oid = SliceReader::new(identifier).and_then(|mut reader| reader.decode());
    // The registry's name has the hash in it, which may be the part that is refused.
    let name = |oid| {
        DB.by_oid(&oid)
            .filter(|_| !is_post_quantum(oid))
            .map_or_else(|| name_of(oid), str::to_owned)
    };
    Rejection::Unsupported(match oid {
        Ok(rfc5912::ID_RSASSA_PSS) => format!(
            "RSA-PSS with a salt of {} bytes; have the CA sign it again with SHA-256, SHA-384 or SHA-512, the \
             same hash in MGF1, and a salt as long as the hash (OpenSSL's `-sigopt rsa_pss_saltlen:digest`)",
            salt_length(identifier).unwrap_or(20)
        ),
        Ok(oid @ (rfc5912::SHA_1_WITH_RSA_ENCRYPTION | rfc5912::MD_5_WITH_RSA_ENCRYPTION)) => {
            format!("{}; have the CA sign it again with SHA-256", name(oid))
        }
        Ok(oid) => name(oid),
        Err(_) => "one with a malformed OID".to_owned(),
    })
}

/// Absent where RSA-PSS's parameters leave it at its default.
fn salt_length(identifier: &[u8]) -> Option<u32> {
    const SALT: Tag = Tag::ContextSpecific { constructed: true, number: TagNumber(2) };
    let fields: Vec<AnyRef<'_>> = AnyRef::new(Tag::Sequence, identifier).ok()?.decode_as().ok()?;
    let parameters: Vec<AnyRef<'_>> = fields.get(1)?.decode_as().ok()?;
    u32::from_der(parameters.iter().find(|one| one.tag() == SALT)?.value()).ok()
}

/// The inside of its signature's AlgorithmIdentifier.
pub(super) fn identifier(der: &[u8]) -> Option<&[u8]> {
    split(der).ok().map(|(_, identifier, _)| identifier)
}

fn is_post_quantum(oid: ObjectIdentifier) -> bool {
    algorithm::by_oid(&oid.to_string()).is_some_and(Algorithm::is_quantum_safe)
}

fn split(der: &[u8]) -> der::Result<(&[u8], &[u8], BitStringRef<'_>)> {
    AnyRef::from_der(der)?.sequence(|reader| {
        Ok((reader.tlv_bytes()?, AnyRef::decode(reader)?.value(), reader.decode()?))
    })
}

impl SignatureVerificationAlgorithm for Verifier<'_> {
    fn verify_signature(
        &self,
        public_key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        qshield_crypto::verify(self.algorithm, public_key, message, b"", signature).map_err(|why| {
            if let SignatureError::BadHalf(half) = why {
                let _ = self.bad_half.set(half);
            }
            InvalidSignature
        })
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        AlgorithmIdentifier::from_slice(self.oid)
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.public_key_alg_id()
    }
}

//! Each algorithm in PKCS#11's terms: its keys' attributes, and its signatures.

use aws_lc_rs::digest::{self, digest};
use aws_lc_rs::signature::{self, RsaParameters, UnparsedPublicKey};
use cryptoki::mechanism::dsa::{HedgeType, SignAdditionalContext};
use cryptoki::mechanism::eddsa::{EddsaParams, EddsaSignatureScheme};
use cryptoki::mechanism::rsa::{PkcsMgfType, PkcsPssParams};
use cryptoki::mechanism::{Mechanism, MechanismType};
use cryptoki::object::{Attribute, AttributeType, KeyType, ObjectHandle, ParameterSetType};
use cryptoki::session::Session;
use cryptoki::types::Ulong;
use pkcs8::ObjectIdentifier;
use pkcs8::der::asn1::{OctetStringRef, UintRef};
use pkcs8::der::{Decode, Encode};
use qshield_crypto::VerifyingKey;
use qshield_crypto::algorithm::{self, Algorithm};

use super::module::Problem;

/// In the order of their parameter sets, which are numbered from 1.
static ML_DSA: [&Algorithm; 3] =
    [&algorithm::ML_DSA_44, &algorithm::ML_DSA_65, &algorithm::ML_DSA_87];
static SLH_DSA: [&Algorithm; 12] = [
    &algorithm::SLH_DSA_SHA2_128S,
    &algorithm::SLH_DSA_SHAKE_128S,
    &algorithm::SLH_DSA_SHA2_128F,
    &algorithm::SLH_DSA_SHAKE_128F,
    &algorithm::SLH_DSA_SHA2_192S,
    &algorithm::SLH_DSA_SHAKE_192S,
    &algorithm::SLH_DSA_SHA2_192F,
    &algorithm::SLH_DSA_SHAKE_192F,
    &algorithm::SLH_DSA_SHA2_256S,
    &algorithm::SLH_DSA_SHAKE_256S,
    &algorithm::SLH_DSA_SHA2_256F,
    &algorithm::SLH_DSA_SHAKE_256F,
];
static ECDSA: [(&Algorithm, &digest::Algorithm); 3] = [
    (&algorithm::ECDSA_P256, &digest::SHA256),
    (&algorithm::ECDSA_P384, &digest::SHA384),
    (&algorithm::ECDSA_P521, &digest::SHA512),
];

/// The mechanism, and what it needs to know of the public key.
pub(super) fn for_generating(
    algorithm: &Algorithm,
) -> Result<(Mechanism<'static>, Attribute), Problem> {
    let set = |family: &[&Algorithm]| {
        let number = family.iter().position(|one| *one == algorithm)? + 1;
        ParameterSetType::try_from(Ulong::try_from(number).ok()?).ok().map(Attribute::ParameterSet)
    };
    let curve =
        || ObjectIdentifier::new(algorithm.oid()?).ok()?.to_der().ok().map(Attribute::EcParams);
    let found = if hash_for(algorithm).is_some() {
        curve().map(|curve| (Mechanism::EccKeyPairGen, curve))
    } else if *algorithm == algorithm::ED25519 {
        curve().map(|curve| (Mechanism::EccEdwardsKeyPairGen, curve))
    } else {
        let ml_dsa = set(&ML_DSA).map(|set| (Mechanism::MlDsaKeyPairGen, set));
        ml_dsa.or_else(|| set(&SLH_DSA).map(|set| (Mechanism::SlhDsaKeyPairGen, set)))
    };
    found.ok_or_else(|| {
        Problem::Final(format!(
            "PKCS#11 has no {algorithm}; choose ML-DSA, SLH-DSA, ECDSA or Ed25519"
        ))
    })
}

/// Absent for an algorithm that qshield can't sign with.
pub(super) fn read_public_key(session: &Session, object: ObjectHandle) -> Option<VerifyingKey> {
    let get = |wanted| attribute(session, object, wanted);
    let bytes = |wanted| match get(wanted)? {
        Attribute::Value(bytes)
        | Attribute::EcParams(bytes)
        | Attribute::EcPoint(bytes)
        | Attribute::Modulus(bytes)
        | Attribute::PublicExponent(bytes) => Some(bytes),
        _ => None,
    };
    let of_set = |family: &[&'static Algorithm]| {
        let Attribute::ParameterSet(number) = get(AttributeType::ParameterSet)? else {
            return None;
        };
        let algorithm = family.get(usize::try_from(**number).ok()?.checked_sub(1)?)?;
        VerifyingKey::from_bytes(algorithm, &bytes(AttributeType::Value)?).ok()
    };
    // Some modules wrap a point in an octet string, and some don't.
    let point = |algorithm| {
        let point = bytes(AttributeType::EcPoint)?;
        let unwrapped = || {
            VerifyingKey::from_bytes(
                algorithm,
                <&OctetStringRef>::from_der(&point).ok()?.as_bytes(),
            )
            .ok()
        };
        VerifyingKey::from_bytes(algorithm, &point).ok().or_else(unwrapped)
    };
    let Attribute::KeyType(key_type) = get(AttributeType::KeyType)? else { return None };
    match key_type {
        KeyType::ML_DSA => of_set(&ML_DSA),
        KeyType::SLH_DSA => of_set(&SLH_DSA),
        KeyType::EC_EDWARDS => point(&algorithm::ED25519),
        KeyType::EC => {
            let curve: ObjectIdentifier =
                Decode::from_der(&bytes(AttributeType::EcParams)?).ok()?;
            point(ECDSA.iter().find(|(one, _)| one.oid() == Some(&curve.to_string()))?.0)
        }
        KeyType::RSA => {
            let der = two_integers(
                &bytes(AttributeType::Modulus)?,
                &bytes(AttributeType::PublicExponent)?,
            )?;
            VerifyingKey::from_bytes(&algorithm::RSA, &der).ok()
        }
        _ => None,
    }
}

/// One at a time, since a module may refuse a whole request for one that it doesn't know.
pub(super) fn attribute(
    session: &Session,
    object: ObjectHandle,
    wanted: AttributeType,
) -> Option<Attribute> {
    session.get_attributes(object, &[wanted]).ok()?.pop()
}

/// Gives what `SigningKey` would, or nothing if that doesn't verify under `public_key`.
pub(super) fn sign(
    session: &Session,
    (key, public_key): (ObjectHandle, &VerifyingKey),
    tls_scheme: Option<u16>,
    message: &[u8],
    context: &[u8],
) -> Result<Option<Vec<u8>>, Problem> {
    let algorithm = public_key.algorithm();
    let parameters = SignAdditionalContext::new(
        HedgeType::Preferred,
        Some(context).filter(|context| !context.is_empty()),
    );
    let signature = if *algorithm == algorithm::RSA {
        let (mechanism, verifier) = rsa(tls_scheme);
        let signature = session.sign(&mechanism, key, message)?;
        let holds = UnparsedPublicKey::new(verifier, public_key.as_bytes())
            .verify(message, &signature)
            .is_ok();
        return Ok(holds.then_some(signature));
    } else if let Some(hash) = hash_for(algorithm) {
        let plain = session.sign(&Mechanism::Ecdsa, key, digest(hash, message).as_ref())?;
        let (r, s) = plain.split_at(plain.len() / 2);
        two_integers(r, s).unwrap_or_default()
    } else if ML_DSA.contains(&algorithm) {
        session.sign(&Mechanism::MlDsa(parameters), key, message)?
    } else if SLH_DSA.contains(&algorithm) {
        session.sign(&Mechanism::SlhDsa(parameters), key, message)?
    } else if *algorithm == algorithm::ED25519 {
        session.sign(
            &Mechanism::Eddsa(EddsaParams::new(EddsaSignatureScheme::Ed25519)),
            key,
            message,
        )?
    } else {
        return Err(Problem::Final(format!("PKCS#11 has no {algorithm}")));
    };
    Ok(public_key.verify_with_context(message, context, &signature).is_ok().then_some(signature))
}

fn rsa(tls_scheme: Option<u16>) -> (Mechanism<'static>, &'static RsaParameters) {
    let pss = |hash_alg, mgf, salt_bytes: std::ffi::c_ulong| PkcsPssParams {
        hash_alg,
        mgf,
        s_len: salt_bytes.into(),
    };
    match tls_scheme {
        Some(0x0401) => (Mechanism::Sha256RsaPkcs, &signature::RSA_PKCS1_2048_8192_SHA256),
        Some(0x0501) => (Mechanism::Sha384RsaPkcs, &signature::RSA_PKCS1_2048_8192_SHA384),
        Some(0x0601) => (Mechanism::Sha512RsaPkcs, &signature::RSA_PKCS1_2048_8192_SHA512),
        Some(0x0805) => (
            Mechanism::Sha384RsaPkcsPss(pss(MechanismType::SHA384, PkcsMgfType::MGF1_SHA384, 48)),
            &signature::RSA_PSS_2048_8192_SHA384,
        ),
        Some(0x0806) => (
            Mechanism::Sha512RsaPkcsPss(pss(MechanismType::SHA512, PkcsMgfType::MGF1_SHA512, 64)),
            &signature::RSA_PSS_2048_8192_SHA512,
        ),
        _ => (
            Mechanism::Sha256RsaPkcsPss(pss(MechanismType::SHA256, PkcsMgfType::MGF1_SHA256, 32)),
            &signature::RSA_PSS_2048_8192_SHA256,
        ),
    }
}

fn hash_for(algorithm: &Algorithm) -> Option<&'static digest::Algorithm> {
    ECDSA.iter().find_map(|(curve, hash)| (*curve == algorithm).then_some(*hash))
}

fn two_integers(first: &[u8], second: &[u8]) -> Option<Vec<u8>> {
    vec![UintRef::new(first).ok()?, UintRef::new(second).ok()?].to_der().ok()
}

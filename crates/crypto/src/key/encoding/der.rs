//! PKCS#8 and SubjectPublicKeyInfo.

use pkcs8::der::Decode;
use pkcs8::der::asn1::AnyRef;
use pkcs8::spki::SubjectPublicKeyInfoRef;
use pkcs8::{EncryptedPrivateKeyInfoRef, PrivateKeyInfoRef};
use zeroize::Zeroizing;

use super::passphrase;
use crate::asn1::{EC_PUBLIC_KEY, write_private, write_public};
use crate::{Error, KemKey, Key, SigningKey, algorithm};

pub(crate) fn read(der: &[u8], passphrase: Option<&str>) -> Result<Key, Error> {
    if let Ok(info) = SubjectPublicKeyInfoRef::from_der(der) {
        read_public(der, &info)
    } else if let Ok(info) = EncryptedPrivateKeyInfoRef::from_der(der) {
        read_private(passphrase::decrypt(&info, passphrase)?.as_bytes())
    } else if AnyRef::from_der(der).is_ok() {
        read_private(der)
    } else {
        let why = "not a key in PEM, DER, JWK or age's form, or one that is cut short; \
                   text must be saved as ASCII or UTF-8";
        Err(Error::NotAKey(why.to_owned()))
    }
}

fn read_public(der: &[u8], info: &SubjectPublicKeyInfoRef<'_>) -> Result<Key, Error> {
    let oid = match info.algorithm.oids() {
        Ok((EC_PUBLIC_KEY, Some(curve))) => curve,
        _ => info.algorithm.oid,
    };
    let unknown = || Error::NotAKey(format!("the key's algorithm, OID {oid}, is unknown"));
    let algorithm = algorithm::by_oid(&oid.to_string()).ok_or_else(unknown)?;
    let bytes = info.subject_public_key.raw_bytes();
    let key = Key::from_public_parts(algorithm, bytes)?;
    // One key has one encoding, and so one id.
    (write_public(algorithm, bytes)? == der).then_some(key).ok_or(Error::BadPublicKey(algorithm))
}

fn read_private(der: &[u8]) -> Result<Key, Error> {
    let info = PrivateKeyInfoRef::from_der(der).ok();
    let oid = info.as_ref().map(|info| info.algorithm.oid.to_string());
    match (info, oid.and_then(|oid| algorithm::by_oid(&oid))) {
        (Some(info), Some(kem)) if KemKey::algorithms().any(|one| one == kem) => {
            let key = KemKey::from_field(kem, info.private_key.as_bytes())?;
            let agrees = info
                .public_key
                .is_none_or(|stated| stated.raw_bytes() == key.public_key().as_bytes());
            agrees.then_some(Key::Kem(key)).ok_or(Error::BadPrivateKey)
        }
        _ => SigningKey::from_der(der).map(Key::Signing),
    }
}

pub(crate) fn write(key: &Key) -> Result<Zeroizing<Vec<u8>>, Error> {
    match key {
        Key::Kem(key) => write_private(key.algorithm(), &key.field()?),
        Key::Signing(key) => key.to_pkcs8(),
        public => write_public(public.algorithm(), public.public_parts().1).map(Zeroizing::new),
    }
}

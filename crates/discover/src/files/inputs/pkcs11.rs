//! What the tokens of a PKCS#11 module can do, and the keys that they hold. It changes nothing,
//! and never asks for the value of a key.

use std::ffi::c_ulong;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use cryptoki::context::{CInitializeArgs, CInitializeFlags, Pkcs11};
use cryptoki::object::{Attribute, AttributeType, KeyType, ObjectClass, ObjectHandle};
use cryptoki::session::{Session, UserType};
use cryptoki::slot::{Slot, TokenInfo};
use cryptoki::types::AuthPin;
use qshield_crypto::algorithm;
use qshield_findings::{Kind, Use, text};

use crate::files::detection::{AlgorithmInfo, Detection, Detections, MAX_IN_A_FILE};
use crate::files::keys;

#[derive(Default)]
pub struct TokenLogin<'a> {
    /// The label of the one token to read.
    pub token: Option<&'a str>,
    pub pin: Option<&'a str>,
}

pub(in crate::files) fn read(
    module: &Path,
    login: &TokenLogin<'_>,
    found: &mut Detections,
) -> Result<()> {
    qshield_pki::check_can_load_pkcs11().map_err(anyhow::Error::msg)?;
    // A bare name would be looked for on the library path.
    let path = module.canonicalize().with_context(|| format!("can't find {}", module.display()))?;
    let library = Pkcs11::new(&path)
        .and_then(|library| {
            library.initialize(CInitializeArgs::new(CInitializeFlags::OS_LOCKING_OK))?;
            Ok(library)
        })
        .map_err(|error| {
            anyhow!("can't start {} as a PKCS#11 module: {error}", module.display())
        })?;
    for (slot, token) in tokens(&library, login)? {
        let label = text(token.label().as_bytes());
        let codes = qshield_sys::pkcs11_mechanisms(&path, slot.id())
            .with_context(|| format!("can't list the mechanisms of token {label}"))?;
        let session =
            library.open_ro_session(slot).with_context(|| format!("can't open token {label}"))?;
        match login.pin {
            Some(pin) => log_in(&session, &token, pin)
                .with_context(|| format!("can't log in to token {label}"))?,
            None if token.login_required() => {
                let reason =
                    "the token shows only its public objects; give --pin-file for the rest";
                let unread = Detection::unknown(Kind::Unread, "private objects", reason);
                found.push(Detection { scope: Some(label.clone()), ..unread });
            }
            None => {}
        }
        let objects = objects(&session)
            .with_context(|| format!("can't list the objects of token {label}"))?;
        let all = mechanisms(&codes).into_iter().chain(objects);
        found.extend(all.map(|one| Detection { scope: Some(label.clone()), ..one }));
    }
    Ok(library.finalize()?)
}

fn tokens(library: &Pkcs11, login: &TokenLogin<'_>) -> Result<Vec<(Slot, TokenInfo)>> {
    let slots = library.get_slots_with_initialized_token()?.into_iter();
    let mut tokens =
        slots.map(|slot| Ok((slot, library.get_token_info(slot)?))).collect::<Result<Vec<_>>>()?;
    ensure!(!tokens.is_empty(), "the module has no initialised token; check its own settings");
    let mut labels: Vec<_> =
        tokens.iter().map(|(_, token)| text(token.label().as_bytes())).collect();
    labels.sort();
    tokens.retain(|(_, token)| login.token.is_none_or(|label| token.label() == label));
    match tokens.len() {
        0 => bail!("no token has that label; give --token one of: {}", labels.join(", ")),
        // Each wrong try brings another token nearer to locking.
        2.. if login.pin.is_some() => {
            bail!("a PIN is for one token; give --token one of: {}", labels.join(", "))
        }
        _ => Ok(tokens),
    }
}

fn log_in(session: &Session, token: &TokenInfo, pin: &str) -> Result<()> {
    ensure!(
        !token.user_pin_final_try() && !token.user_pin_locked(),
        "its PIN is locked, or would be after one wrong try; log in with its own tools first"
    );
    Ok(session.login(UserType::User, Some(&AuthPin::from(pin)))?)
}

/// One for each algorithm. The codes are those of PKCS#11 3.2.
fn mechanisms(codes: &[c_ulong]) -> Vec<Detection> {
    let (classical, safe, weak) =
        (AlgorithmInfo::classical, AlgorithmInfo::quantum_safe, AlgorithmInfo::weak);
    let info = |code: &c_ulong| {
        Some(match code {
            0..=0xe | 0x40..=0x47 | 0x60..=0x67 | 0x1054 | 0x4001..=0x4002 => {
                classical("RSA", Use::PublicKey)
            }
            0xf | 0x17 => safe("ML-KEM", Use::KeyExchange),
            0x10..=0x1b | 0x2000 | 0x2003..=0x2005 => classical("DSA", Use::Signature),
            0x1c | 0x1d | 0x1f | 0x23..=0x2c => safe("ML-DSA", Use::Signature),
            0x20 | 0x21 | 0x30..=0x33 | 0x2001..=0x2002 => classical("DH", Use::KeyExchange),
            0x2d | 0x2e | 0x34 | 0x36..=0x3f => safe("SLH-DSA", Use::Signature),
            0x100..=0x105 => weak("RC2", Use::Cipher),
            0x110..=0x111 => weak("RC4", Use::Cipher),
            0x120..=0x125 | 0x150..=0x153 => weak("DES", Use::Cipher),
            0x130..=0x138 => weak("3DES", Use::Cipher),
            0x200..=0x202 => weak("MD2", Use::Hash),
            0x210..=0x212 => weak("MD5", Use::Hash),
            0x220..=0x222 => weak("SHA-1", Use::Hash),
            0x1041..=0x104a => classical("ECDSA", Use::Signature),
            0x1050..=0x1053 | 0x1056 | 0x4038..=0x4039 => classical("ECDH", Use::KeyExchange),
            0x1055 | 0x1057 => classical("EdDSA", Use::Signature),
            // Those between are Twofish, which is sound.
            0x1090 | 0x1091 | 0x1094 => weak("Blowfish", Use::Cipher),
            0x1200..=0x1204 => classical("GOST", Use::PublicKey),
            0x4032..=0x4033 => safe("HSS", Use::Signature),
            0x4034..=0x4037 => safe("XMSS", Use::Signature),
            _ => return None,
        })
    };
    let mut known: Vec<_> = codes.iter().filter_map(info).collect();
    known.sort_by(|one, other| one.name.cmp(&other.name));
    known.dedup();
    let vendors = codes.iter().any(|code| *code >= 0x8000_0000).then(|| {
        let reason = "only its maker's manual says what they are";
        Detection::unknown(Kind::Mechanism, "PKCS#11 mechanisms of the vendor's own", reason)
    });
    let detection = |one| Detection::new(Kind::Mechanism, one, "PKCS#11 mechanisms");
    known.into_iter().map(detection).chain(vendors).collect()
}

fn objects(session: &Session) -> Result<Vec<Detection>> {
    // One more than is kept, so that the report says that some were left out.
    let handles =
        session.iter_objects(&[])?.take(MAX_IN_A_FILE + 1).collect::<Result<Vec<_>, _>>()?;
    Ok(handles.into_iter().flat_map(|handle| Object { session, handle }.read()).collect())
}

struct Object<'a> {
    session: &'a Session,
    handle: ObjectHandle,
}

impl Object<'_> {
    /// One at a time, since a module may refuse a whole request for one that it doesn't know.
    fn get(&self, wanted: AttributeType) -> Option<Attribute> {
        self.session.get_attributes(self.handle, &[wanted]).ok()?.pop()
    }

    fn read(&self) -> Vec<Detection> {
        let evidence = match self.get(AttributeType::Label) {
            Some(Attribute::Label(label)) => format!("PKCS#11 object \"{}\"", text(&label)),
            _ => "PKCS#11 object".to_owned(),
        };
        let Some(Attribute::Class(class)) = self.get(AttributeType::Class) else {
            return Vec::new();
        };
        let unknown = AlgorithmInfo::UNKNOWN;
        let (kind, info) = match (class, self.key()) {
            (ObjectClass::PRIVATE_KEY, key) => (Kind::PrivateKey, key.unwrap_or(unknown)),
            (ObjectClass::PUBLIC_KEY, key) => (Kind::PublicKey, key.unwrap_or(unknown)),
            (ObjectClass::SECRET_KEY, Some(weak)) => (Kind::SecretKey, weak),
            (ObjectClass::CERTIFICATE, _) => {
                let Some(Attribute::Value(der)) = self.get(AttributeType::Value) else {
                    return Vec::new();
                };
                return keys::in_der(&der, None);
            }
            _ => return Vec::new(),
        };
        let flags = {
            use AttributeType::{Decrypt, Derive, Encrypt, Unwrap, Wrap};
            [Decrypt, Derive, Encrypt, Unwrap, Wrap]
        };
        let is_set = |flag| {
            use Attribute::{Decrypt, Derive, Encrypt, Unwrap, Wrap};
            matches!(
                self.get(flag),
                Some(Decrypt(true) | Derive(true) | Encrypt(true) | Unwrap(true) | Wrap(true))
            )
        };
        // A public key's flags say little of what its private half may do.
        let only_signs = kind == Kind::PrivateKey && !flags.into_iter().any(is_set);
        let info = if only_signs { info.used_for(Use::Signature) } else { info };
        vec![Detection::new(kind, info, evidence)]
    }

    /// Nothing for a sound symmetric key.
    fn key(&self) -> Option<AlgorithmInfo> {
        let Attribute::KeyType(key_type) = self.get(AttributeType::KeyType)? else { return None };
        let sized = |name, purpose, number| {
            let bits = match self.get(number) {
                Some(Attribute::Modulus(bytes) | Attribute::Prime(bytes)) => {
                    keys::bits_of(&bytes, bytes.len())
                }
                _ => None,
            };
            AlgorithmInfo::classical(name, purpose).with_modulus(bits)
        };
        let weak = |name| AlgorithmInfo::weak(name, Use::Cipher);
        Some(match key_type {
            KeyType::RSA => sized("RSA", Use::PublicKey, AttributeType::Modulus),
            KeyType::DSA => sized("DSA", Use::Signature, AttributeType::Prime),
            KeyType::DH | KeyType::X9_42_DH => sized("DH", Use::KeyExchange, AttributeType::Prime),
            KeyType::EC => self.curve("EC", Use::PublicKey),
            KeyType::EC_EDWARDS => self.curve("EdDSA", Use::Signature),
            KeyType::EC_MONTGOMERY => self.curve("ECDH", Use::KeyExchange),
            KeyType::GOSTR3410 => AlgorithmInfo::classical("GOST", Use::PublicKey),
            KeyType::ML_KEM => {
                self.parameter_set("ML-KEM", Use::KeyExchange, &["512", "768", "1024"])
            }
            KeyType::ML_DSA => self.parameter_set("ML-DSA", Use::Signature, &["44", "65", "87"]),
            KeyType::SLH_DSA => AlgorithmInfo::quantum_safe("SLH-DSA", Use::Signature),
            KeyType::DES => weak("DES"),
            KeyType::DES2 | KeyType::DES3 => weak("3DES"),
            KeyType::RC2 => weak("RC2"),
            KeyType::RC4 => weak("RC4"),
            KeyType::BLOWFISH => weak("Blowfish"),
            _ => return None,
        })
    }

    fn curve(&self, family: &str, purpose: Use) -> AlgorithmInfo {
        let named = match self.get(AttributeType::EcParams) {
            Some(Attribute::EcParams(der)) => keys::curve(&der),
            _ => None,
        };
        named.unwrap_or_else(|| AlgorithmInfo::classical(family, purpose))
    }

    /// The sets are numbered from 1.
    fn parameter_set(&self, family: &str, purpose: Use, sizes: &[&str]) -> AlgorithmInfo {
        let size = match self.get(AttributeType::ParameterSet) {
            Some(Attribute::ParameterSet(number)) => sizes.get((**number as usize).wrapping_sub(1)),
            _ => None,
        };
        let row = size.and_then(|size| algorithm::by_name(&format!("{family}-{size}")));
        row.map_or_else(|| AlgorithmInfo::quantum_safe(family, purpose), AlgorithmInfo::of)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn twofish_isnt_blowfish() {
        assert_eq!(mechanisms(&[0x1092, 0x1093, 0x1095]), []);
        for code in [0x1090, 0x1091, 0x1094] {
            assert_eq!(mechanisms(&[code])[0].info.name.as_deref(), Some("Blowfish"));
        }
    }
}

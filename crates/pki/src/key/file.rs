//! Reading and writing a private key's file: PEM, DER, PKCS#12, or a token's URI.

use std::path::Path;

use p12_keystore::error::Error as Pkcs12Error;
use p12_keystore::{Pkcs12Archive, Pkcs12Limits};
use pkcs8::der::asn1::AnyRef;
use pkcs8::der::pem::{LineEnding, encode_string};
use pkcs8::der::{Decode, Reader};
use qshield_base::files;
use qshield_crypto::pem::{ENCRYPTED_KEY, PRIVATE_KEY, blocks};
use qshield_crypto::{Encoding, SigningKey, VerifyingKey};
use zeroize::Zeroizing;

use super::passphrase::PassphraseSource;
use super::pkcs11::{Pkcs11Uri, TokenKey};
use super::signer::Signer;
use crate::{Error, MAX_FILE_BYTES};

/// Rounds of key derivation for one PKCS#12 file, as for one encrypted key.
const MAX_PKCS12_COST: u64 = 10_000_000;

/// A key that has been decrypted, or not yet looked for on its token.
pub(crate) enum KeyFile {
    Key(SigningKey),
    /// With its certificates, as DER.
    Pkcs12(SigningKey, Vec<Vec<u8>>),
    Token(Pkcs11Uri),
}

impl KeyFile {
    pub(crate) fn read(location: &Path, passphrase: &PassphraseSource) -> Result<Self, Error> {
        if Pkcs11Uri::is(location) {
            return Ok(Self::Token(location.to_string_lossy().parse().map_err(Error::Token)?));
        }
        let whose = location.display().to_string();
        Self::parse(&files::read(location, MAX_FILE_BYTES)?, &|| passphrase.get(&whose))
            .map_err(|why| Error::file(location, why))
    }

    pub(crate) fn parse(
        bytes: &[u8],
        passphrase: &dyn Fn() -> Result<Zeroizing<String>, String>,
    ) -> Result<Self, String> {
        if let Some(uri) = Pkcs11Uri::on_first_line(bytes) {
            return uri.map(Self::Token);
        } else if is_pkcs12(bytes) {
            return read_pkcs12(bytes, passphrase);
        }
        let key = match find_key(bytes)? {
            (der, true) => {
                // With its label, a key under an unknown cipher is reported as such.
                let pem = encrypted_pem(&der).map_err(|error| error.to_string())?;
                SigningKey::import_with_passphrase(pem.as_bytes(), &passphrase()?)
                    .map_err(|error| error.to_string())
            }
            (der, false) => SigningKey::from_der(&der).map_err(|error| match blocks(bytes)[..] {
                [] => format!("not PEM (saved as ASCII or UTF-8), and as DER {error}"),
                _ => error.to_string(),
            }),
        };
        key.map(Self::Key)
    }

    /// `public_key` is for a token that keeps only the private half.
    pub(crate) fn open(
        self,
        public_key: Option<VerifyingKey>,
        pin: &PassphraseSource,
    ) -> Result<Signer, Error> {
        match self {
            Self::Key(key) | Self::Pkcs12(key, _) => Ok(key.into()),
            Self::Token(uri) => TokenKey::open(&uri, public_key, pin.prompt).map(Signer::from),
        }
    }
}

/// For a key that qshield wrote with no passphrase.
pub fn load_key(path: &Path) -> Result<SigningKey, Error> {
    match KeyFile::read(path, &PassphraseSource::default())? {
        KeyFile::Key(key) | KeyFile::Pkcs12(key, _) => Ok(key),
        KeyFile::Token(_) => Err(Error::file(path, "this key can't be on a token")),
    }
}

pub fn key_pem(key: &SigningKey) -> Result<Zeroizing<String>, Error> {
    encode(PRIVATE_KEY, &key.export(Encoding::Der)?)
}

pub(super) fn encrypted_pem(der: &[u8]) -> Result<Zeroizing<String>, Error> {
    encode(ENCRYPTED_KEY, der)
}

fn encode(label: &str, der: &[u8]) -> Result<Zeroizing<String>, Error> {
    encode_string(label, LineEnding::LF, der)
        .map(Zeroizing::new)
        .map_err(|error| Error::Encoding(error.to_string()))
}

/// The one private key in a file as DER, and whether it is encrypted PKCS#8.
pub(crate) fn find_key(bytes: &[u8]) -> Result<(Zeroizing<Vec<u8>>, bool), String> {
    let blocks = blocks(bytes);
    let keys: Vec<_> = blocks.iter().filter(|block| block.label().ends_with(PRIVATE_KEY)).collect();
    let der = Zeroizing::new(match keys[..] {
        [] if blocks.is_empty() => bytes.to_vec(),
        [] => {
            return Err(
                "no private key in it; name the key's file with `--key` or `key`".to_owned()
            );
        }
        [key] if key.has_old_encryption() => {
            return Err("the key is encrypted in the way that came before PKCS#8; convert it with `openssl pkey -aes256 -in OLD -out NEW`".to_owned());
        }
        [key] => key.contents().ok_or("the private key is damaged or cut short; copy it again")?,
        _ => return Err(format!("{} private keys in it; keep one to a file", keys.len())),
    });
    let is_encrypted = keys.iter().any(|key| key.label() == ENCRYPTED_KEY)
        || pkcs8::EncryptedPrivateKeyInfoRef::try_from(&der[..]).is_ok();
    Ok((der, is_encrypted))
}

/// No key or certificate starts with the version 3.
pub(crate) fn is_pkcs12(bytes: &[u8]) -> bool {
    let version = |whole: AnyRef<'_>| pkcs8::der::SliceReader::new(whole.value())?.decode::<u8>();
    AnyRef::from_der(bytes).and_then(version) == Ok(3)
}

pub(crate) fn open_pkcs12(
    bytes: &[u8],
    passphrase: &dyn Fn() -> Result<Zeroizing<String>, String>,
) -> Result<Pkcs12Archive, String> {
    let limits = Pkcs12Limits::default().max_kdf_cost(MAX_PKCS12_COST).allow_scrypt(false);
    let open =
        |passphrase: &str| Pkcs12Archive::from_pkcs12_with_limits(bytes, passphrase, &limits);
    open("").or_else(|_| {
        open(&passphrase()?).map_err(|error| match error {
            Pkcs12Error::MacError(_) => qshield_crypto::Error::WrongPassphrase.to_string(),
            other => format!(
                "can't read it as PKCS#12 ({other}); convert it with `openssl pkcs12 -aes256`"
            ),
        })
    })
}

fn read_pkcs12(
    bytes: &[u8],
    passphrase: &dyn Fn() -> Result<Zeroizing<String>, String>,
) -> Result<KeyFile, String> {
    let archive = open_pkcs12(bytes, passphrase)?;
    let [bag] = &archive.keys[..] else {
        return Err(format!(
            "{} private keys in it; export one key with its chain",
            archive.keys.len()
        ));
    };
    let key = SigningKey::from_der(bag.key.as_der()).map_err(|error| error.to_string())?;
    Ok(KeyFile::Pkcs12(key, archive.certs.iter().map(|bag| bag.cert.as_der().to_vec()).collect()))
}

//! PEM, as people save it. qshield's certificates use this too; it is not part of the stable API.

use base64ct::{Base64, Encoding};
use pkcs8::der::pem::{LineEnding, encode_string};
use zeroize::Zeroizing;

use super::passphrase::unusable_scheme;
use super::{check_count, der};
use crate::{Error, Key};

pub const PRIVATE_KEY: &str = "PRIVATE KEY";
pub const ENCRYPTED_KEY: &str = "ENCRYPTED PRIVATE KEY";
pub const PUBLIC_KEY: &str = "PUBLIC KEY";
pub(super) const BEGIN: &str = "-----BEGIN ";

/// The text from one BEGIN line to the next.
pub struct Block(Zeroizing<String>);

/// Cuts text at each BEGIN line. A PEM parser would pass over a block that is indented or glued
/// to the last one, and a chain would silently lose a link.
pub fn blocks(bytes: &[u8]) -> Vec<Block> {
    let text = Zeroizing::new(String::from_utf8_lossy(bytes).into_owned());
    text.split(BEGIN).skip(1).map(|block| Block(block.to_owned().into())).collect()
}

impl Block {
    pub fn label(&self) -> &str {
        self.0.split(['-', '\r', '\n']).next().unwrap_or_default()
    }

    /// Whether it is encrypted in the way that OpenSSL had before PKCS#8.
    pub fn has_old_encryption(&self) -> bool {
        self.0.contains("Proc-Type:")
    }

    pub fn contents(&self) -> Option<Vec<u8>> {
        let (body, _) = self.0.split_once("-----")?.1.split_once("-----END ")?;
        let mut digits = Zeroizing::new(String::with_capacity(body.len()));
        digits.extend(body.split_whitespace());
        Base64::decode_vec(&digits).ok()
    }
}

pub(super) fn encode(label: &str, der: &[u8]) -> Result<String, Error> {
    encode_string(label, LineEnding::LF, der).map_err(|_| Error::Failed)
}

pub(super) fn read(bytes: &[u8], passphrase: Option<&str>) -> Result<Vec<Key>, Error> {
    let (mut blocks, not_a_key) = (blocks(bytes), |why: &str| Error::NotAKey(why.to_owned()));
    let count = |fits: fn(&str) -> bool| blocks.iter().filter(|block| fits(block.label())).count();
    let (private, encrypted) =
        (count(|it| it.ends_with(PRIVATE_KEY)), count(|it| it == ENCRYPTED_KEY));
    // Beside a private key may stand its chain. In a list of public keys, someone would be left out.
    if private == 0 && count(|it| it == "CERTIFICATE") > 0 {
        return Err(not_a_key(
            "it has a certificate; take its key with `openssl x509 -pubkey -noout`",
        ));
    } else if private == 0 && count(|it| it != PUBLIC_KEY) > 0 {
        return Err(not_a_key("it has a PEM block that is neither `PUBLIC KEY` nor `PRIVATE KEY`"));
    } else if encrypted > 1 {
        return Err(not_a_key("it has several encrypted keys; keep one to a file"));
    }
    blocks.retain(|block| block.label().ends_with(PRIVATE_KEY) || block.label() == PUBLIC_KEY);
    check_count(blocks.len())?;
    let read = |block: &Block| {
        if block.has_old_encryption() {
            return Err(not_a_key(
                "its encryption predates PKCS#8; convert it with `openssl pkey`",
            ));
        } else if block.label().starts_with("OPENSSH") {
            return Err(not_a_key("it is an OpenSSH key, which qshield doesn't read"));
        }
        let damaged = || not_a_key("the key is damaged or cut short; copy it again");
        match der::read(&Zeroizing::new(block.contents().ok_or_else(damaged)?), passphrase) {
            Err(Error::BadPrivateKey) if block.label() == ENCRYPTED_KEY => Err(unusable_scheme()),
            read => read,
        }
    };
    blocks.iter().map(read).collect()
}

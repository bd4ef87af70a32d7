//! age's identities and recipients. Its post-quantum ones are X-Wing keys, and its classical X25519.

use std::io::{BufReader, Read, Write};

use age::armor::{ArmoredWriter, Format};
use age::{DecryptError, Decryptor, Encryptor, scrypt};
use age_core::primitives::{bech32_decode, bech32_encode_to_fmt};
use bech32::Hrp;
use zeroize::Zeroizing;

use super::{check_count, has_key_line, text_of};
use crate::age_header::{ARMOR, Header, MAGIC};
use crate::algorithm::{self, Algorithm};
use crate::{Error, KemKey, Key};

/// What comes before the `1`, with the algorithm and whether the key is private.
static PREFIXES: [(&str, &Algorithm, bool); 4] = [
    ("AGE-SECRET-KEY-PQ-", &algorithm::X_WING, true),
    ("AGE-SECRET-KEY-", &algorithm::X25519, true),
    ("age1pq", &algorithm::X_WING, false),
    ("age", &algorithm::X25519, false),
];

/// Powers of two, for scrypt: what Go's age writes (256 MiB), and the most that is read (1 GiB).
const WORK: u8 = 18;
const MAX_WORK: u8 = 20;

pub(super) fn is_in(text: &str) -> bool {
    text.starts_with(ARMOR) || (!text.contains(super::pem::BEGIN) && has_key_line(text))
}

pub(super) fn is_encrypted(bytes: &[u8]) -> bool {
    bytes.starts_with(MAGIC.as_bytes())
        || text_of(bytes).is_some_and(|text| text.starts_with(ARMOR))
}

/// A line that can't be read is an error, since to pass over it would leave a recipient out.
pub(super) fn read(text: &str) -> Result<Vec<Key>, Error> {
    check_count(lines(text).count())?;
    let read = |(number, line): (usize, &str)| {
        let why = match parse(line) {
            Some(key) => return key,
            None if line.starts_with("ssh-") => "an SSH key, which is classical and isn't read",
            None => {
                "not a whole age key, or one for a plugin; copy it again, or start a comment with #"
            }
        };
        Err(Error::NotAKey(format!("line {number} is {why}")))
    };
    lines(text).map(read).collect()
}

fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let all = text
        .lines()
        .zip(1..)
        .flat_map(|(line, number)| line.split('\r').map(move |part| (number, part.trim())));
    all.filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
}

fn parse(line: &str) -> Option<Result<Key, Error>> {
    let contents = |prefix: Hrp, bytes: bech32::primitives::decode::ByteIter<'_>| {
        Ok((prefix, Zeroizing::new(bytes.collect::<Vec<_>>())))
    };
    let (prefix, bytes) = bech32_decode(line, drop, |_| Ok(()), contents).ok()?;
    let (_, algorithm, is_private) =
        PREFIXES.iter().find(|(known, ..)| known.eq_ignore_ascii_case(prefix.as_str()))?;
    Some(match is_private {
        true => KemKey::from_raw(algorithm, &bytes).map(Key::Kem),
        false => Key::from_public_parts(algorithm, &bytes),
    })
}

pub(crate) fn write(key: &Key) -> Result<Zeroizing<String>, Error> {
    let fits = |(_, algorithm, is_private): &&(_, &Algorithm, _)| {
        (*algorithm, *is_private) == (key.algorithm(), key.is_private())
    };
    let (prefix, ..) = PREFIXES
        .iter()
        .find(fits)
        .ok_or_else(|| key.is_not("an X-Wing key, as age has no other post-quantum kind"))?;
    let bytes = if let Key::Kem(key) = key { key.raw() } else { key.public_parts().1 };
    // With room for all of it, so that growing leaves no copy behind.
    let mut text = Zeroizing::new(String::with_capacity(2 * bytes.len() + 32));
    bech32_encode_to_fmt(&mut *text, Hrp::parse_unchecked(prefix), bytes)
        .map_err(|_| Error::Failed)?;
    if key.is_private() {
        text.make_ascii_uppercase();
    }
    Ok(text)
}

/// As `age --passphrase --armor` does.
pub(super) fn encrypt(identity: &[u8], passphrase: &str) -> Result<Vec<u8>, Error> {
    let mut recipient = scrypt::Recipient::new(passphrase.into());
    recipient.set_work_factor(WORK);
    let encryptor =
        Encryptor::with_recipients([&recipient as _].into_iter()).map_err(|_| Error::Failed)?;
    let mut writer =
        encryptor.wrap_output(ArmoredWriter::wrap_output(Vec::new(), Format::AsciiArmor)?)?;
    writer.write_all(identity)?;
    Ok(writer.finish()?.finish()?)
}

pub(super) fn read_encrypted(bytes: &[u8], passphrase: Option<&str>) -> Result<Vec<Key>, Error> {
    let (header, payload) = Header::read(bytes)?;
    if !header.has_passphrase() {
        return Err(Error::NotAKey("it is an encrypted file, not a key".to_owned()));
    }
    let mut identity = scrypt::Identity::new(passphrase.ok_or(Error::NeedsPassphrase)?.into());
    identity.set_max_work_factor(MAX_WORK);
    let opened = Decryptor::new_buffered(BufReader::new(header.bytes().chain(payload)))
        .and_then(|file| file.decrypt([&identity as _].into_iter()));
    let mut reader = opened.map_err(|error| match error {
        DecryptError::ExcessiveWork { .. } => Error::Refused(
            "its passphrase takes over 1 GiB to check, which is the limit".to_owned(),
        ),
        _ => Error::WrongPassphrase,
    })?;
    let mut text = Zeroizing::new(Vec::with_capacity(bytes.len()));
    reader.read_to_end(&mut text).map_err(|_| Error::Truncated)?;
    read(text_of(&text).unwrap_or_default())
}

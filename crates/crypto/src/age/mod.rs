//! Files and streams of any size, in the [age](https://age-encryption.org/v1) format with its
//! post-quantum recipient. Go's `age` reads them from version 1.3.
//!
//! ```
//! use qshield_crypto::{KemKey, age};
//!
//! let key = KemKey::generate()?;
//! let (mut encrypted, mut decrypted) = (Vec::new(), Vec::new());
//! age::encrypt([key.public_key()], &b"a backup"[..], &mut encrypted)?;
//! age::decrypt([&key], &encrypted[..], &mut decrypted)?;
//! assert_eq!(decrypted, b"a backup");
//! # Ok::<(), qshield_crypto::Error>(())
//! ```

mod file_key;

mod output_file;
mod payload;
mod rewrap;

use std::io::{Read, Write};

use crate::age_header::Header;
use age::armor::{ArmoredWriter, Format};
use file_key::FileKey;
pub use output_file::OutputFile;
pub use rewrap::{Rewrap, Rewrapped};

use crate::{Error, KemKey, KemPublicKey};

/// Encrypts all of `input` so that any one of the recipients' private keys decrypts it.
///
/// Each must be X-Wing. One classical recipient would let a quantum computer read the whole file,
/// so it is [refused](Error::Refused).
pub fn encrypt<'a>(
    recipients: impl IntoIterator<Item = &'a KemPublicKey>,
    input: impl Read,
    output: impl Write,
) -> Result<(), Error> {
    write(FileKey::wrap_for(recipients)?, input, output, Format::Binary).map(drop)
}

/// As [`encrypt`], writing text.
pub fn encrypt_armored<'a>(
    recipients: impl IntoIterator<Item = &'a KemPublicKey>,
    input: impl Read,
    output: impl Write,
) -> Result<(), Error> {
    write(FileKey::wrap_for(recipients)?, input, output, Format::AsciiArmor).map(drop)
}

/// Fails as [`encrypt`] would for this recipient, so that a mistake can be shown early.
pub fn check_recipient(recipient: &KemPublicKey) -> Result<(), Error> {
    file_key::recipient(recipient).map(drop)
}

/// Decrypts all of `input`, binary or text, with whichever X-Wing or X25519 key fits.
///
/// Each piece is checked before it is written, but a later one may fail. To get the whole or
/// nothing, write to an [`OutputFile`].
pub fn decrypt<'a>(
    keys: impl IntoIterator<Item = &'a KemKey>,
    input: impl Read,
    mut output: impl Write,
) -> Result<(), Error> {
    let (header, rest) = Header::read(input)?;
    payload::Reader::new(&FileKey::unwrap(&header, keys)?, &header, rest)?.copy_to(&mut output)?;
    Ok(output.flush()?)
}

fn write(
    (key, header): (FileKey, Header),
    input: impl Read,
    output: impl Write,
    format: Format,
) -> Result<FileKey, Error> {
    // Armor comes a line at a time, and a chunk is too large for this buffer to copy.
    let mut output = ArmoredWriter::wrap_output(std::io::BufWriter::new(output), format)?;
    output.write_all(header.bytes())?;
    payload::write(&key, &header, input, &mut output)?;
    output.finish()?.flush()?;
    Ok(key)
}

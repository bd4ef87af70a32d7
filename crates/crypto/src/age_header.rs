//! Taking the header off a file within limits, which the age crate's parser and armor lack.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};

use age::armor::{ArmoredReadError, ArmoredReader, Format};

use crate::Error;

pub(crate) const MAGIC: &str = "age-encryption.org/";
pub(crate) const ARMOR: &str = "-----BEGIN AGE ENCRYPTED FILE-----";
pub(crate) const NONCE_LEN: usize = 16;
/// Both leave room for 256 recipients. The parser starts again at each line.
const MAX_BYTES: u64 = 512 << 10;
const MAX_LINES: usize = 1024;
/// White space before armor, as Go's age allows.
const MAX_LEAD: u64 = 1024;
/// Armor has 64 letters to a line.
const MAX_ARMOR_LINE: usize = 1024;

/// A file's header, and the payload's nonce after it.
pub(crate) struct Header {
    bytes: Vec<u8>,
    is_armored: bool,
}

/// Armored text, with its errors made ours.
struct Armored<R>(ArmoredReader<BufReader<ShortLines<R>>>);

struct ShortLines<R> {
    text: R,
    line_so_far: usize,
}

impl Header {
    pub(crate) fn new(bytes: Vec<u8>) -> Self {
        Self { bytes, is_armored: false }
    }

    /// Gives the rest of the file too, with any armor taken off.
    pub(crate) fn read<'a>(input: impl Read + 'a) -> Result<(Self, impl Read + 'a), Error> {
        Self::find(input)?.ok_or_else(|| {
            Error::Damaged(
                "it isn't an age file, or something stands before its first line".to_owned(),
            )
        })
    }

    /// As [`Self::read`], with nothing for a file of another kind.
    pub(crate) fn find<'a>(
        mut input: impl Read + 'a,
    ) -> Result<Option<(Self, impl Read + 'a)>, Error> {
        let mut start = Vec::new();
        input.by_ref().take(MAX_LEAD + ARMOR.len() as u64).read_to_end(&mut start)?;
        let trimmed =
            start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&start).trim_ascii_start();
        let is_armored = trimmed.starts_with(ARMOR.as_bytes());
        if !is_armored && !start.starts_with(MAGIC.as_bytes()) {
            return Ok(None);
        }
        let text = io::Cursor::new(trimmed.to_vec()).chain(input);
        let mut rest = BufReader::new(match is_armored {
            true => Box::new(Armored(ArmoredReader::new(ShortLines { text, line_so_far: 0 }))),
            false => Box::new(text) as Box<dyn Read>,
        });
        let mut bytes = lines_through_mac(&mut rest)?;
        if rest.by_ref().take(NONCE_LEN as u64).read_to_end(&mut bytes)? < NONCE_LEN {
            return Err(Error::Truncated);
        }
        Ok(Some((Self { bytes, is_armored }, rest)))
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(crate) fn format(&self) -> Format {
        if self.is_armored { Format::AsciiArmor } else { Format::Binary }
    }

    pub(crate) fn nonce(&self) -> &[u8] {
        &self.bytes[self.bytes.len() - NONCE_LEN..]
    }

    pub(crate) fn without_nonce(&self) -> &[u8] {
        &self.bytes[..self.bytes.len() - NONCE_LEN]
    }

    pub(crate) fn with_nonce(self, nonce: [u8; NONCE_LEN]) -> Self {
        Self { bytes: [self.without_nonce(), &nonce].concat(), ..self }
    }

    pub(crate) fn has_passphrase(&self) -> bool {
        self.recipient_kinds().eq([b"scrypt"])
    }

    /// The type of each stanza, without those that writers add only to keep parsers honest.
    pub(crate) fn recipient_kinds(&self) -> impl Iterator<Item = &[u8]> {
        let lines = self.without_nonce().split(|byte| *byte == b'\n');
        let kinds =
            lines.filter_map(|line| line.strip_prefix(b"-> ")?.split(|byte| *byte == b' ').next());
        kinds.filter(|kind| !kind.ends_with(b"-grease"))
    }
}

fn lines_through_mac(input: impl BufRead) -> Result<Vec<u8>, Error> {
    let (mut input, mut bytes) = (input.take(MAX_BYTES), Vec::new());
    for _ in 0..MAX_LINES {
        let start = bytes.len();
        input.read_until(b'\n', &mut bytes)?;
        match &bytes[start..] {
            [b'-', b'-', b'-', .., b'\n'] => return Ok(bytes),
            [.., b'\n'] => {}
            _ if input.limit() > 0 => return Err(Error::Truncated),
            _ => break,
        }
    }
    Err(Error::Refused(format!("its header is past the limit of 512 KiB and {MAX_LINES} lines")))
}

impl<R: Read> Read for Armored<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => io::Error::other(Error::Truncated),
            ErrorKind::InvalidData => {
                let detail = error
                    .downcast::<ArmoredReadError>()
                    .map_or("it isn't text".to_owned(), |why| why.to_string());
                io::Error::other(Error::Damaged(format!(
                    "its armor is damaged or cut short ({detail}); copy it again"
                )))
            }
            _ => error,
        })
    }
}

impl<R: Read> Read for ShortLines<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.text.read(buffer)?;
        let after_break = buffer[..length].iter().rev().position(|byte| *byte == b'\n');
        self.line_so_far = after_break.unwrap_or(self.line_so_far + length);
        match self.line_so_far {
            ..=MAX_ARMOR_LINE => Ok(length),
            _ => Err(io::Error::other(Error::Damaged(
                "its armor has lost its line ends; copy it again".to_owned(),
            ))),
        }
    }
}

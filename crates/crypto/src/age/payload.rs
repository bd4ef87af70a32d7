//! The chunks after the header, through aws-lc's cipher and in place. The age crate's own stream
//! is slower than Go's.

use std::io::{self, BufRead, ErrorKind, Read, Write};
use std::ops::Range;

use aws_lc_rs::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce};
use aws_lc_rs::hkdf::{HKDF_SHA256, Salt};
use zeroize::Zeroizing;

use super::file_key::FileKey;
use crate::Error;
use crate::age_header::Header;

const CHUNK_LEN: usize = 64 << 10;
const TAG_LEN: usize = 16;

/// The plaintext, of which no byte is given before its chunk is checked.
pub(super) struct Reader<R> {
    cipher: LessSafeKey,
    chunks: Chunks<R>,
    unread: Range<usize>,
}

/// Cuts input into chunks, reading one byte ahead to know which is the last.
struct Chunks<R> {
    input: R,
    length: usize,
    /// With room for a tag, or for the byte ahead.
    buffer: Zeroizing<Vec<u8>>,
    ahead: Option<u8>,
    count: u64,
}

pub(super) fn write(
    key: &FileKey,
    header: &Header,
    input: impl Read,
    mut output: impl Write,
) -> Result<(), Error> {
    let (cipher, mut chunks) = (cipher(key, header)?, Chunks::new(input, CHUNK_LEN));
    while let Some((length, nonce)) = chunks.next()? {
        let (text, tag) = chunks.buffer[..length + TAG_LEN].split_at_mut(length);
        let sealed = cipher.seal_in_place_separate_tag(nonce, Aad::empty(), text);
        tag.copy_from_slice(sealed.map_err(|_| Error::Failed)?.as_ref());
        output.write_all(&chunks.buffer[..length + TAG_LEN])?;
    }
    Ok(())
}

impl<R: Read> Reader<R> {
    pub(super) fn new(key: &FileKey, header: &Header, input: R) -> Result<Self, Error> {
        let chunks = Chunks::new(input, CHUNK_LEN + TAG_LEN);
        Ok(Self { cipher: cipher(key, header)?, chunks, unread: 0..0 })
    }

    pub(super) fn copy_to(mut self, mut output: impl Write) -> Result<(), Error> {
        while let plain @ [_, ..] = self.fill_buf()? {
            output.write_all(plain)?;
            self.unread = 0..0;
        }
        Ok(())
    }

    fn open_next(&mut self) -> Result<(), Error> {
        let Some((length, nonce)) = self.chunks.next()? else { return Ok(()) };
        let opened =
            self.cipher.open_in_place(nonce, Aad::empty(), &mut self.chunks.buffer[..length]);
        self.unread = match (opened.map(|plain| plain.len()), self.chunks.count) {
            // Only an empty file has an empty chunk.
            (Ok(0), 2..) => return Err(Error::Truncated),
            (Ok(length), _) => 0..length,
            (Err(_), _) if self.chunks.ahead.is_none() => return Err(Error::Truncated),
            (Err(_), count) => {
                let good = (count - 1) * CHUNK_LEN as u64;
                return Err(Error::Damaged(format!(
                    "it is damaged after {good} good bytes; copy it again"
                )));
            }
        };
        Ok(())
    }
}

impl<R: Read> BufRead for Reader<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.unread.is_empty() {
            self.open_next().map_err(io::Error::other)?;
        }
        Ok(&self.chunks.buffer[self.unread.clone()])
    }

    fn consume(&mut self, length: usize) {
        self.unread.start += length;
    }
}

impl<R: Read> Read for Reader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.fill_buf()?.read(buffer)?;
        self.consume(length);
        Ok(length)
    }
}

impl<R: Read> Chunks<R> {
    fn new(input: R, length: usize) -> Self {
        Self { input, length, buffer: vec![0; length + TAG_LEN].into(), ahead: None, count: 0 }
    }

    /// Puts the next chunk at the start of the buffer, and gives its length and nonce.
    fn next(&mut self) -> io::Result<Option<(usize, Nonce)>> {
        let mut filled = match (self.ahead, self.count) {
            (None, 0) => 0,
            (None, _) => return Ok(None),
            (Some(byte), _) => {
                self.buffer[0] = byte;
                1
            }
        };
        while filled <= self.length {
            match self.input.read(&mut self.buffer[filled..=self.length]) {
                Ok(0) => break,
                Ok(length) => filled += length,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        self.ahead = (filled > self.length).then(|| self.buffer[self.length]);
        let mut nonce = [0; 12];
        nonce[3..11].copy_from_slice(&self.count.to_be_bytes());
        nonce[11] = self.ahead.is_none().into();
        self.count += 1;
        Ok(Some((filled.min(self.length), Nonce::assume_unique_for_key(nonce))))
    }
}

fn cipher(key: &FileKey, header: &Header) -> Result<LessSafeKey, Error> {
    let extracted = Salt::new(HKDF_SHA256, header.nonce()).extract(&*key.0);
    let expanded =
        extracted.expand(&[b"payload"], &CHACHA20_POLY1305).map_err(|_| Error::Failed)?;
    Ok(LessSafeKey::new(expanded.into()))
}

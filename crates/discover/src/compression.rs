//! Reading gzip, xz and zstd, which are known by their first bytes.

use std::io::{self, Cursor, Read};

use flate2::read::MultiGzDecoder;
use infer::archive::{is_gz, is_xz, is_zst};
use lzma_rust2::XzReader;

/// `xz -9` needs 65 MiB. zstd's own limit is 128 MiB.
const MAX_XZ_KIB: u32 = 80 << 10;

#[derive(Clone, Copy)]
pub(crate) enum Compression {
    Gzip,
    Xz,
    Zstd,
}

impl Compression {
    pub(crate) fn of(head: &[u8]) -> Option<Self> {
        let all = [(is_gz(head), Self::Gzip), (is_xz(head), Self::Xz), (is_zst(head), Self::Zstd)];
        all.into_iter().find(|(is, _)| *is).map(|(_, compression)| compression)
    }

    pub(crate) fn decode<'a>(self, stream: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
        Ok(match self {
            Self::Gzip => Box::new(MultiGzDecoder::new(stream)),
            Self::Xz => Box::new(XzReader::new_mem_limit(stream, true, MAX_XZ_KIB)),
            Self::Zstd => Box::new(zstd::Decoder::new(stream)?),
        })
    }
}

/// What the stream holds, whether or not it is compressed.
pub(crate) fn decompressed<'a>(mut stream: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut head = Vec::new();
    (&mut stream).take(16).read_to_end(&mut head)?;
    let (compression, whole) = (Compression::of(&head), Cursor::new(head).chain(stream));
    match compression {
        Some(compression) => compression.decode(whole),
        None => Ok(Box::new(whole)),
    }
}

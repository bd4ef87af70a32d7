//! Recognising archives and compressed files, and listing what they hold.

use std::cell::Cell;
use std::io::{self, Read, Seek};
use std::path::Path;

use flate2::read::DeflateDecoder;
use infer::archive::{is_deb, is_tar, is_zip};
use rawzip::{CompressionMethod, RECOMMENDED_BUFFER_SIZE, ZipArchive};

use crate::compression::Compression;
use crate::files::has_ending;
use crate::files::platform::path_of;

/// Between two entries of a tar. The tar crate reads a long name into memory, whatever its length.
const MAX_HEADER_BYTES: u64 = 4 << 20;
const TAR_BLOCK: u64 = 512;

#[derive(Clone, Copy)]
pub(in crate::files) enum Format {
    Compressed(Compression),
    Tar,
    Zip,
    Deb,
}

pub(super) enum Member<'a> {
    File { size: u64, stream: &'a mut dyn Read },
    SymbolicLink(&'a Path),
    HardLink(&'a Path),
    Folder,
    Special,
    Unread(&'static str),
}

/// Takes each member with its name.
pub(super) type Visit<'a> = &'a mut dyn FnMut(&[u8], Member<'_>) -> io::Result<()>;

impl Format {
    pub(in crate::files) fn of(name: &Path, head: &[u8]) -> Option<Self> {
        let is_empty_tar =
            [1024, 10240].contains(&head.len()) && head.iter().all(|byte| *byte == 0);
        // Spring Boot puts a shell script in front of a jar.
        let is_runnable_jar = head.starts_with(b"#!") && has_ending(name, "jar war");
        match Compression::of(head) {
            Some(compression) => Some(Self::Compressed(compression)),
            None if is_zip(head) || is_runnable_jar => Some(Self::Zip),
            None if is_tar(head) || is_empty_tar => Some(Self::Tar),
            None => is_deb(head).then_some(Self::Deb),
        }
    }
}

/// Says whether the archive has its end marker.
pub(super) fn tar(stream: &mut dyn Read, visit: Visit<'_>) -> io::Result<bool> {
    let (position, limit) = (Cell::new(0), Cell::new(MAX_HEADER_BYTES));
    let mut archive = tar::Archive::new(Limited { stream, position: &position, limit: &limit });
    // Another archive may follow the end marker.
    archive.set_ignore_zeros(true);
    let mut end_of_data = 0;
    for entry in archive.entries()? {
        let mut entry = entry?;
        limit.set(u64::MAX);
        let (name, kind) = (entry.path_bytes().into_owned(), entry.header().entry_type());
        if kind.is_file() || kind.is_contiguous() || kind.is_gnu_sparse() {
            visit(&name, Member::File { size: entry.size(), stream: &mut entry })?;
        } else if let Some(target) = entry.link_name_bytes() {
            let link = if kind.is_hard_link() { Member::HardLink } else { Member::SymbolicLink };
            visit(&name, link(&path_of(&target)))?;
        } else {
            visit(&name, if kind.is_dir() { Member::Folder } else { Member::Special })?;
        }
        // A sparse file's holes are endless, and the crate skips what is stored of it.
        let stored = entry.header().entry_size()?;
        let stored = if kind.is_gnu_sparse() { stored } else { entry.size() };
        end_of_data = entry.raw_file_position().saturating_add(stored);
        limit.set(end_of_data.saturating_add(MAX_HEADER_BYTES));
    }
    Ok(position.get() >= end_of_data.saturating_add(TAR_BLOCK))
}

pub(super) fn zip(source: impl Read + Seek, visit: Visit<'_>) -> io::Result<()> {
    let mut buffer = vec![0; RECOMMENDED_BUFFER_SIZE];
    let archive = ZipArchive::from_seekable(source, &mut buffer).map_err(io::Error::other)?;
    let mut records = archive.entries(&mut buffer);
    while let Some(record) = records.next_entry().map_err(io::Error::other)? {
        if record.is_dir() {
            continue;
        }
        let name = record.file_path().as_bytes();
        let entry = archive.get_entry(record.wayfinder()).map_err(io::Error::other)?;
        let decoded: Box<dyn Read> = match record.compression_method() {
            _ if record.flags().is_encrypted() => {
                visit(name, Member::Unread("it is encrypted; unpack it, and scan what it holds"))?;
                continue;
            }
            CompressionMethod::STORE => Box::new(entry.reader()),
            CompressionMethod::DEFLATE => Box::new(DeflateDecoder::new(entry.reader())),
            CompressionMethod::ZSTD => Compression::Zstd.decode(entry.reader())?,
            _ => {
                visit(
                    name,
                    Member::Unread("its compression isn't read; unpack it, and scan that"),
                )?;
                continue;
            }
        };
        let size = record.uncompressed_size_hint();
        visit(name, Member::File { size, stream: &mut entry.verifying_reader(decoded) })?;
    }
    Ok(())
}

pub(super) fn deb(stream: &mut dyn Read, visit: Visit<'_>) -> io::Result<()> {
    let mut archive = ar::Archive::new(stream);
    while let Some(entry) = archive.next_entry() {
        let mut entry = entry?;
        let (name, size) = (entry.header().identifier().to_vec(), entry.header().size());
        visit(&name, Member::File { size, stream: &mut entry })?;
    }
    Ok(())
}

/// Fails past a position that its owner moves.
struct Limited<'a> {
    stream: &'a mut dyn Read,
    position: &'a Cell<u64>,
    limit: &'a Cell<u64>,
}

impl Read for Limited<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.position.get() > self.limit.get() {
            return Err(io::Error::other("an entry's header is over 4 MiB"));
        }
        let count = self.stream.read(buffer)?;
        self.position.update(|position| position + count as u64);
        Ok(count)
    }
}

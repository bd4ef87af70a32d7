//! Archives, compressed files and container images. They are read as streams, and never unpacked.

mod budget;
mod formats;
mod image;

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufReader, Cursor, Read};
use std::path::{Component, Path, PathBuf};

use budget::{Metered, TOO_LARGE};
use formats::{Member, Visit};
use image::ImageParts;

use super::contents::Contents;
use super::packages::installed;
use super::platform::{bytes_of, path_of};
use super::reader::{Entry, Reader};
use super::scope::Scope;
use super::{keyed_hash, unread};

pub(super) use budget::Budget;
pub(super) use formats::Format;
pub(super) use image::is_layout;

/// A jar in a war in a gzipped layer of a gzipped image is 6 deep.
const MAX_DEPTH: usize = 10;
const MAX_NAME_BYTES: usize = 4096;
/// What an entry is charged beyond its bytes, so that empty ones are limited too.
const ENTRY_BYTES: u64 = 1024;
const STREAM_BUFFER_BYTES: usize = 64 << 10;

/// Gathers what the members of one archive hold.
struct Listing<'a> {
    reader: &'a Reader<'a>,
    archive: Entry<'a>,
    contents: &'a mut Contents,
    image: ImageParts,
    /// In a layer: hashes of the names whose hard links are worth keeping.
    with_findings: HashSet<u64>,
}

impl Reader<'_> {
    /// Keeps what it read before a fault, which becomes a finding.
    pub(super) fn read_archive(
        &self,
        format: Format,
        entry: Entry<'_>,
        stream: &mut dyn Read,
    ) -> Contents {
        let mut contents = Contents::default();
        let result = if entry.depth >= MAX_DEPTH {
            let problem =
                format!("it is nested over {MAX_DEPTH} deep; unpack it, and scan what it holds");
            Err(io::Error::new(io::ErrorKind::FileTooLarge, problem))
        } else {
            self.open(format, entry, stream, &mut contents)
        };
        self.add_problem(entry, result.err(), &mut contents);
        let library = installed::jar(entry.name, &self.rules.packages);
        if let Some(library) = library.filter(|_| entry.scope.reads_programs()) {
            contents.insert(Path::new(""), library.into());
        }
        contents
    }

    /// For an OCI image layout. `files` have their paths within it.
    pub(super) fn read_layout(&self, entry: Entry<'_>, files: &[(PathBuf, u64)]) -> Contents {
        let mut contents = Contents::default();
        let listed = self.list(entry, &mut contents, |visit| {
            files.iter().try_for_each(|(name, size)| {
                let stream = &mut BufReader::new(Blob { path: entry.name.join(name), file: None });
                visit(&bytes_of(name), Member::File { size: *size, stream })
            })
        });
        self.add_problem(entry, listed.err(), &mut contents);
        contents
    }

    fn add_problem(&self, entry: Entry<'_>, error: Option<io::Error>, contents: &mut Contents) {
        let is_unreadable = error.as_ref().is_some_and(|error| error.raw_os_error().is_some());
        contents.counts.skipped.unreadable += u64::from(is_unreadable);
        // The budget is the outermost file's, so only that one reports it.
        let problem = match self.budget.is_spent() {
            true => (entry.depth == 0).then(|| TOO_LARGE.to_owned()),
            false => error
                .filter(|_| is_unreadable || entry.scope != Scope::PrivateKeysOnly)
                .map(|error| explained(&error)),
        };
        if let Some(problem) = problem {
            contents.insert(Path::new(""), unread::sized("archive", entry.size, &problem).into());
        }
    }

    fn open(
        &self,
        format: Format,
        entry: Entry<'_>,
        stream: &mut dyn Read,
        contents: &mut Contents,
    ) -> io::Result<()> {
        match format {
            Format::Compressed(compression) => {
                let mut decoded = UntilFault { stream: compression.decode(stream)?, fault: None };
                let metered = Metered(&mut decoded, &self.budget);
                let name = &entry.name.with_extension("");
                let inner = Entry { name, depth: entry.depth + 1, on_disk: None, ..entry };
                *contents =
                    self.read(inner, &mut BufReader::with_capacity(STREAM_BUFFER_BYTES, metered))?;
                decoded.fault.map_or(Ok(()), Err)
            }
            Format::Tar => self.list(entry, contents, |visit| {
                // Some tools leave the marker out of layers, and a compression has a check of its own.
                match formats::tar(stream, visit)? || entry.depth > 0 {
                    true => Ok(()),
                    false => Err(io::Error::other("it has no end marker")),
                }
            }),
            Format::Zip => self.list(entry, contents, |visit| match entry.on_disk {
                Some(file) => formats::zip(file, visit),
                None => self.budget.with_all_of(stream, entry.size, |bytes| {
                    formats::zip(Cursor::new(bytes), visit)
                }),
            }),
            Format::Deb => self.list(entry, contents, |visit| formats::deb(stream, visit)),
        }
    }

    fn list(
        &self,
        archive: Entry<'_>,
        contents: &mut Contents,
        members: impl FnOnce(Visit<'_>) -> io::Result<()>,
    ) -> io::Result<()> {
        let (image, with_findings) = Default::default();
        let mut listing = Listing { reader: self, archive, contents, image, with_findings };
        let result = members(&mut |name, member| listing.add(name, member));
        listing.image.assemble_into(listing.contents);
        result
    }
}

impl Listing<'_> {
    fn add(&mut self, raw_name: &[u8], member: Member<'_>) -> io::Result<()> {
        self.reader.budget.charge(ENTRY_BYTES + raw_name.len() as u64)?;
        if raw_name.len() > MAX_NAME_BYTES {
            return Err(io::Error::other("an entry's name is over 4,096 bytes"));
        }
        let path = path_of(raw_name);
        let name = relative(&path);
        if path.components().any(|part| part == Component::ParentDir) {
            let reason = "its name has `..` in it, so unpacking it could replace any file";
            self.contents.insert(&name, Contents::unread("entry", reason));
        }
        if self.archive.is_layer && !matches!(member, Member::Folder) {
            self.contents.hides.insert(image::hidden_by(&name));
        }
        match member {
            Member::File { size, stream } => self.add_file(&name, size, stream),
            Member::HardLink(target)
                if self.with_findings.contains(&keyed_hash(relative(target))) =>
            {
                self.contents.add_hard_link(name, relative(target));
            }
            Member::HardLink(target) | Member::SymbolicLink(target) => {
                self.image.add_link(&name, target)
            }
            Member::Unread(reason) => {
                self.contents.insert(&name, Contents::unread("entry", reason))
            }
            Member::Folder | Member::Special => {}
        }
        self.reader.budget.charge(0)
    }

    fn add_file(&mut self, name: &Path, size: u64, stream: &mut dyn Read) {
        let Entry { scope, depth, is_layer, .. } = self.archive;
        let entry = Entry {
            name,
            size,
            scope: if self.reader.reads_all { scope } else { scope.of_entry(name, is_layer) },
            depth: depth + 1,
            is_layer: !is_layer && image::may_be_part(name),
            on_disk: None,
        };
        let (mut stream, mut start) = (Metered(stream, &self.reader.budget), Vec::new());
        let kept = if entry.is_layer { self.image.room_for(size) } else { 0 };
        let read = (&mut stream).take(kept).read_to_end(&mut start);
        let read = read.and_then(|_| self.reader.read(entry, &mut start.chain(stream)));
        let contents = read.unwrap_or_else(|error| {
            let mut contents = Contents::default();
            self.reader.add_problem(entry, Some(error), &mut contents);
            contents
        });
        if is_layer && contents.size() > 0 {
            self.with_findings.insert(keyed_hash(name));
        }
        if let Some(other) = self.image.add(entry, start, contents) {
            self.contents.insert(name, other);
        }
    }
}

fn relative(name: &Path) -> PathBuf {
    name.components().filter(|part| matches!(part, Component::Normal(_))).collect()
}

/// Opens at its first read, so that a failure is this blob's alone.
struct Blob {
    path: PathBuf,
    file: Option<File>,
}

impl Read for Blob {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &mut self.file {
            Some(file) => file.read(buffer),
            None => self.file.insert(File::open(&self.path)?).read(buffer),
        }
    }
}

/// Ends at the first error, so that what came before it is still read.
struct UntilFault<R> {
    stream: R,
    fault: Option<io::Error>,
}

impl<R: Read> Read for UntilFault<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.fault.is_some() {
            return Ok(0);
        }
        Ok(self.stream.read(buffer).map_err(|error| self.fault = Some(error)).unwrap_or(0))
    }
}

/// A decoder's own message may quote the file.
fn explained(error: &io::Error) -> String {
    let message = error.to_string();
    match error.kind() {
        io::ErrorKind::FileTooLarge => message,
        _ if error.raw_os_error().is_some() => format!("it can't be read: {message}"),
        _ if message.starts_with("an entry's ") => format!("{message}, so the rest wasn't read"),
        _ => "it is damaged or cut off, so not all of it was read; copy it again".to_owned(),
    }
}

//! Reading one file, and handing it to the reader of each format that it may be in.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use qshield_findings::Kind;

use super::archives::{self, Budget};
use super::contents::Contents;
use super::detection::{Detection, Detections};
use super::packages::{installed, lock_files};
use super::programs::{self, Program};
use super::scope::Scope;
use super::settings::resources;
use super::source::class_file;
use super::source::{self, Grammar, MAX_SOURCE_BYTES};
use super::{Rules, keys, settings, unread};

const MAX_FILE_BYTES: u64 = 16 << 20;
/// Enough for the header of an age file with forty hybrid recipients.
const HEAD_BYTES: u64 = 64 << 10;
/// As in git, a NUL this near the start makes a file binary.
const SNIFFED_BYTES: usize = 8 << 10;
/// How a scan that was saved as JSON begins.
const SAVED_SCAN: &[u8] = b"{\n  \"schema\": 1,\n  \"time\"";

/// Reads one file on disk, and all that is inside it.
pub(super) struct Reader<'a> {
    pub(super) rules: &'a Rules,
    pub(super) passphrase: Option<&'a str>,
    /// Whether to parse an archive's dependencies and system folders too.
    pub(super) reads_all: bool,
    pub(super) budget: Budget,
}

/// A file on disk, in an archive or in git.
#[derive(Clone, Copy)]
pub(super) struct Entry<'a> {
    /// Within the nearest archive.
    pub(super) name: &'a Path,
    /// As it is stored.
    pub(super) size: u64,
    pub(super) scope: Scope,
    /// How many archives and compressions it is inside.
    pub(super) depth: usize,
    /// Whether it is named as an image's layer.
    pub(super) is_layer: bool,
    /// If it can be read out of order.
    pub(super) on_disk: Option<&'a File>,
}

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Text,
    Binary,
    TooLarge,
}

impl Reader<'_> {
    pub(super) fn read(&self, entry: Entry<'_>, stream: &mut dyn Read) -> io::Result<Contents> {
        let mut bytes = Vec::with_capacity(entry.size.min(HEAD_BYTES) as usize);
        stream.take(HEAD_BYTES).read_to_end(&mut bytes)?;
        if let Some(format) = archives::Format::of(entry.name, &bytes) {
            return Ok(self.read_archive(format, entry, &mut bytes.chain(stream)));
        }
        let is_class = entry.scope.reads_programs() && class_file::is_one(&bytes);
        if entry.scope.reads_programs() && !is_class && programs::is_one(&bytes) {
            return Ok(Program::read(entry, &mut bytes.chain(stream), self.rules)?.into());
        }
        let is_binary = is_binary(&bytes[..bytes.len().min(SNIFFED_BYTES)]);
        let mut form = if is_binary { Form::Binary } else { Form::Text };
        if !is_binary || is_class || keys::may_be_binary_keys(&bytes) {
            if entry.size <= MAX_FILE_BYTES {
                bytes.reserve_exact((entry.size as usize).saturating_sub(bytes.len()));
                stream.take(MAX_FILE_BYTES + 1 - HEAD_BYTES).read_to_end(&mut bytes)?;
            }
            if entry.size.max(bytes.len() as u64) > MAX_FILE_BYTES {
                bytes.truncate(HEAD_BYTES as usize);
                form = Form::TooLarge;
            }
        }
        if is_class && let Some(found) = class_file::read(&bytes, self.rules) {
            let mut contents = Contents::of(b"", found);
            contents.counts.read = 1;
            return Ok(contents);
        }
        Ok(self.read_bytes(entry, form, &bytes))
    }

    /// `bytes` is only the head of a file that is too large, or binary and no key.
    fn read_bytes(&self, entry: Entry<'_>, form: Form, bytes: &[u8]) -> Contents {
        let Entry { name, size, scope, .. } = entry;
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let (mut found, mut contents) = (Detections::default(), Contents::default());
        // A small key often has no NUL in it, and an age file starts as text.
        let is_key_file = keys::in_binary(bytes, self.passphrase, &mut found);
        let text = match form {
            Form::Binary => bytes.split(|byte| *byte == 0).next().unwrap_or_default(),
            Form::Text | Form::TooLarge => bytes,
        };
        if !is_key_file {
            keys::in_text(text, self.passphrase, &mut found);
        }
        let has_keys = !found.kept.is_empty();
        let is_read = match form {
            Form::Text => {
                self.read_text(entry, text, &mut found, &mut contents);
                true
            }
            Form::Binary if is_key_file => true,
            _ if keys::is_age_file(bytes) => true,
            Form::Binary => {
                contents.counts.skipped.binary += 1;
                found.extend(unread::binary(name, bytes, size, scope != Scope::Own));
                false
            }
            Form::TooLarge => {
                contents.counts.skipped.too_large += 1;
                let reason = "only its first 64 KiB was searched, since it is over 16 MiB";
                found.push(unread::sized("large file", size, reason));
                false
            }
        };
        found.kept.retain(|one| scope.reports(one));
        contents.counts.read = u64::from(is_read);
        contents.is_scan_output = bytes.starts_with(SAVED_SCAN);
        // A key's bytes can't be guessed from a hash, but a password in any other file could.
        contents.key_bytes =
            (has_keys && !found.kept.is_empty() && entry.depth == 0).then(|| bytes.to_vec());
        contents.add(text, found);
        contents
    }

    fn read_text(
        &self,
        Entry { name, scope, .. }: Entry<'_>,
        text: &[u8],
        found: &mut Detections,
        contents: &mut Contents,
    ) {
        let (counts, is_own) = (&mut contents.counts, scope == Scope::Own);
        if let Some(pointer) = unread::lfs_pointer(name, text) {
            return found.push(pointer);
        }
        if scope.reads_programs() {
            installed::read(name, text, &self.rules.packages, found);
            found.extend(programs::java_runtime(name, text));
        }
        match Grammar::of(name, text) {
            Some(_) if !is_own => {}
            Some(_) if text.len() > MAX_SOURCE_BYTES => {
                counts.skipped.too_large += 1;
                let reason = "its code wasn't parsed, since it is over 1 MiB";
                found.push(unread::sized("source", text.len() as u64, reason));
            }
            Some(grammar) => match source::read(text, grammar, self.rules, found) {
                Ok(()) => {
                    counts.source_lines =
                        text.split_inclusive(|byte| *byte == b'\n').count() as u64;
                }
                Err(problem) => {
                    counts.skipped.unreadable += 1;
                    found.push(Detection::unknown(Kind::Unread, "source", problem));
                }
            },
            None if !is_own && lock_files::is_one(name) => {}
            None if lock_files::read(name, text, &self.rules.packages, found) => {}
            None if text.starts_with(SAVED_SCAN) || !scope.reads_settings(name) => {}
            None => {
                settings::read(name, text, &self.rules.settings, found);
                let rest = resources::read(name, text, self.rules, found);
                if is_own {
                    let text = rest.as_deref().unwrap_or(text);
                    found.extend(unread::other_source(name, text, self.rules));
                }
            }
        }
    }
}

/// A short compressed or encrypted file may have no NUL, but about a tenth of it is control bytes.
fn is_binary(start: &[u8]) -> bool {
    let controls = start.iter().filter(|byte| matches!(byte, 0..=0x08 | 0x0e..=0x19 | 0x1c..=0x1f));
    start.contains(&0) || controls.count() * 32 > start.len() || infer::archive::is_pdf(start)
}

//! Reading one file, and handing it to the reader of each format that it may be in.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use qshield_findings::Kind;

use super::detection::{Detection, Detections};
use super::source::{self, Grammar, MAX_SOURCE_BYTES};
use super::{Files, keys, lock_files, settings, unread};

const MAX_FILE_BYTES: u64 = 16 << 20;
/// Enough for the header of an age file with forty hybrid recipients.
const HEAD_BYTES: u64 = 64 << 10;
/// As in git, a NUL this near the start makes a file binary.
const SNIFFED_BYTES: usize = 8 << 10;

/// Where package managers put other people's code, with its test certificates and CA bundles.
const DEPENDENCY_FOLDERS: [&str; 4] =
    ["node_modules", "site-packages", "vendor", "bower_components"];
/// How a scan that was saved as JSON begins.
const SAVED_SCAN: &[u8] = b"{\n  \"schema\": 1,\n  \"time\"";

/// How a file came to be read.
#[derive(Clone, Copy, Eq, PartialEq)]
pub enum FileOrigin {
    Named,
    Walked,
    /// By git. Its source and dependencies are skipped.
    Ignored,
}

struct Content {
    form: ContentKind,
    /// Only the head of one that is too large, or binary and no key.
    bytes: Vec<u8>,
    size: u64,
}

enum ContentKind {
    Text,
    Binary,
    TooLarge,
}

impl Files<'_> {
    pub fn read_file(&self, path: &Path, origin: FileOrigin) {
        match load(path) {
            Ok(Some(content)) => self.read_content(path, &content, origin),
            Ok(None) => {
                self.results().tree.skipped.special += 1;
                if origin == FileOrigin::Named {
                    let reason = "only plain files are read; copy it to one";
                    self.record_unread(path, "pipe, socket or device", reason);
                }
            }
            Err(error) => {
                self.results().tree.skipped.unreadable += 1;
                self.record_unread(path, "unreadable file", &format!("it can't be read: {error}"));
            }
        }
    }

    fn read_content(&self, path: &Path, content: &Content, origin: FileOrigin) {
        let Content { form, bytes, size } = content;
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let (is_ignored, shown) = (origin == FileOrigin::Ignored, self.shown(path));
        let mut found = Detections::default();
        // A small key often has no NUL in it, and an age file starts as text.
        let is_key_file = keys::in_binary(bytes, self.passphrase, &mut found);
        let text = match form {
            ContentKind::Binary => bytes.split(|byte| *byte == 0).next().unwrap_or_default(),
            ContentKind::Text | ContentKind::TooLarge => bytes,
        };
        if !is_key_file {
            keys::in_text(text, self.passphrase, &mut found);
        }
        let has_keys = !found.kept.is_empty();
        let is_read = match form {
            ContentKind::Text => {
                self.read_text(path, text, is_ignored, &mut found);
                true
            }
            ContentKind::Binary if is_key_file || keys::is_age_file(bytes) => true,
            ContentKind::Binary => {
                self.results().tree.skipped.binary += 1;
                found.extend(unread::binary(path, bytes, *size, is_ignored));
                false
            }
            ContentKind::TooLarge if keys::is_age_file(bytes) => true,
            ContentKind::TooLarge => {
                self.results().tree.skipped.too_large += 1;
                let reason = "only its first 64 KiB was searched, since it is over 16 MiB";
                found.push(unread::sized("large file", *size, reason));
                false
            }
        };
        if is_ignored && shown.iter().any(|part| DEPENDENCY_FOLDERS.iter().any(|one| part == *one))
        {
            found.kept.retain(|one| one.kind == Kind::PrivateKey);
        }

        let mut results = self.results();
        results.tree.ignored += u64::from(is_ignored);
        results.tree.read += u64::from(is_read && !is_ignored);
        // A key's bytes can't be guessed from a hash, but a password in any other file could.
        if has_keys && !found.kept.is_empty() {
            results.id.add(&shown, bytes);
        } else if !is_ignored && !bytes.is_empty() && !bytes.starts_with(SAVED_SCAN) {
            results.id.add(&shown, &size.to_be_bytes());
        }
        drop(results);
        self.record(path, text, found);
    }

    fn read_text(&self, path: &Path, text: &[u8], is_ignored: bool, found: &mut Detections) {
        if let Some(pointer) = unread::lfs_pointer(path, text) {
            return found.push(pointer);
        }
        match Grammar::of(path, text) {
            Some(_) if is_ignored => {}
            Some(_) if text.len() > MAX_SOURCE_BYTES => {
                self.results().tree.skipped.too_large += 1;
                let reason = "its code wasn't parsed, since it is over 1 MiB";
                found.push(unread::sized("source", text.len() as u64, reason));
            }
            Some(grammar) => match source::read(text, grammar, self.rules, found) {
                Ok(()) => {
                    let lines = text.split_inclusive(|byte| *byte == b'\n').count();
                    self.results().tree.source_lines += lines as u64;
                }
                Err(problem) => {
                    self.results().tree.skipped.unreadable += 1;
                    found.push(Detection::unknown(Kind::Unread, "source", problem));
                }
            },
            None if is_ignored && lock_files::is_one(path) => {}
            None if lock_files::read(path, text, &self.rules.packages, found) => {}
            None if text.starts_with(SAVED_SCAN) => {}
            None => {
                settings::read(path, text, found);
                if !is_ignored {
                    found.extend(unread::other_source(path, text, self.rules));
                }
            }
        }
    }
}

/// Nothing for a pipe, a socket or a device.
fn load(path: &Path) -> io::Result<Option<Content>> {
    // Opening a device can be felt, and a pipe put here since would hold up a plain open.
    if !path.metadata()?.is_file() {
        return Ok(None);
    }
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let size = file.metadata()?.len();
    let mut bytes = Vec::with_capacity(size.min(HEAD_BYTES) as usize);
    (&file).take(HEAD_BYTES).read_to_end(&mut bytes)?;
    let is_binary = is_binary(&bytes[..bytes.len().min(SNIFFED_BYTES)]);
    let mut form = if is_binary { ContentKind::Binary } else { ContentKind::Text };
    if !is_binary || keys::may_be_binary_keys(&bytes) {
        if size > MAX_FILE_BYTES {
            form = ContentKind::TooLarge;
        } else {
            bytes.reserve_exact((size as usize).saturating_sub(bytes.len()));
            file.take(MAX_FILE_BYTES - HEAD_BYTES).read_to_end(&mut bytes)?;
        }
    }
    Ok(Some(Content { form, bytes, size }))
}

/// A short compressed or encrypted file may have no NUL, but about a tenth of it is control bytes.
fn is_binary(start: &[u8]) -> bool {
    let controls = start.iter().filter(|byte| matches!(byte, 0..=0x08 | 0x0e..=0x19 | 0x1c..=0x1f));
    start.contains(&0) || controls.count() * 32 > start.len() || infer::archive::is_pdf(start)
}

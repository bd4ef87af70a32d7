//! Files that have no reader, and whether they could hold keys or code.

use std::ops::Range;
use std::path::Path;

use infer::MatcherType;
use qshield_findings::{Kind, Status};

use super::detection::Detection;
use super::platform::bytes_of;
use super::{Rules, has_ending};
use crate::pattern::{Pattern, group};

/// Key stores that no magic number gives away.
const KEY_ENDINGS: &str =
    "bcfks bks der gpg jceks jks kdb kdbx key keystore p12 pem pfx pgp pvk snk";
const UNPARSED_LANGUAGES: &str = "aspx astro bash bat bicep cbl clj cljs cmake cmd coffee cr cshtml \
    d dart elm erb erl ex exs f90 fs gradle groovy hcl hs ino ipynb jl jsp ksh kts lua m mk ml mm nim \
    nix pas php pl pm ps1 psm1 pyx r rake rb sc scala sh sol sql svelte swift tcl tf tofu vb vbs vue zig zsh";
const MEDIA_ENDINGS: &str = "avi bmp flac gif ico jpeg jpg mkv mov mp3 mp4 ogg otf png psd tif tiff ttf wav webm webp woff woff2";

/// Build and CI files, which run shell commands.
static BUILD_FILE: Pattern = Pattern::new(
    r"(?i)(?:\A|[/.])(?:docker|container|(?:gnu)?make|jenkins|just|rake|vagrant)file(?:\.[^/]*)?\z|(?:\.github/workflows/[^/]*|\.gitlab-ci)\.ya?ml\z",
);
static INLINE_SCRIPT: Pattern = Pattern::new(r"(?is)<script\b.*?(?:</script|\z)");
static LFS_POINTER: Pattern =
    Pattern::new(r"(?m)\Aversion https://git-lfs\.\S+\s[^\x00]{0,900}^size (?<size>\d+)$");
/// Finder's settings, time zones, gettext's translations and the dynamic linker's cache.
static PLAIN_DATA: Pattern = Pattern::new(
    r"\A(?:\x00\x00\x00\x01Bud1|TZif|glibc-ld\.so\.cache|ld\.so-1\.7|\xde\x12\x04\x95|\x95\x04\x12\xde)",
);
/// A longer run is base64 or a hash, in which any short word turns up by chance.
static WORD: Pattern = Pattern::new(r"[A-Za-z0-9+/]{60,}|(?<word>[\w-]+)");
static CRYPTO_LIBRARY: Pattern = Pattern::new(r"(?i)crypt|ssl|security|cipher");

/// Nothing for a picture, a recording or a font. Of what git ignores, which is mostly build output,
/// only what may hold keys counts.
pub(super) fn binary(path: &Path, head: &[u8], size: u64, is_ignored: bool) -> Option<Detection> {
    let format = infer::get(head);
    let class = format.map(|one| one.matcher_type());
    let (what, reason) = match class {
        _ if head.starts_with(b"\xff\xfe") || head.starts_with(b"\xfe\xff") => {
            ("UTF-16 text", "UTF-16 isn't read; save it as UTF-8")
        }
        _ if has_ending(path, KEY_ENDINGS) => {
            ("binary file", "it is named as a key, but is in a format that isn't read")
        }
        Some(MatcherType::Image | MatcherType::Audio | MatcherType::Video | MatcherType::Font) => {
            return None;
        }
        _ if PLAIN_DATA.is_match(head) => return None,
        Some(MatcherType::Archive)
            if !infer::archive::is_ar(head) && !infer::archive::is_pdf(head) =>
        {
            ("archive", "its format isn't opened; unpack it, and scan what it holds")
        }
        // Python compiles these from the source beside them.
        _ if is_ignored || path.parent().is_some_and(|one| one.ends_with("__pycache__")) => {
            return None;
        }
        Some(MatcherType::App) => {
            ("compiled code", "it isn't read; scan its source, or exclude it")
        }
        _ => ("binary file", "its format isn't read; exclude it if it holds no keys or code"),
    };
    Some(sized(what, size, reason))
}

/// With its size, so that a baseline stops excusing it once something is added to it.
pub(super) fn sized(what: &str, size: u64, reason: &str) -> Detection {
    Detection::unknown(Kind::Unread, format!("{what}, {size} bytes"), reason)
}

/// A file that Git LFS hasn't fetched, unless it is named as a picture, a recording or a font.
pub(super) fn lfs_pointer(path: &Path, text: &[u8]) -> Option<Detection> {
    let pointer = LFS_POINTER.captures(text).filter(|_| !has_ending(path, MEDIA_ENDINGS))?;
    let size = group(&pointer, "size").parse().unwrap_or_default();
    Some(sized("Git LFS file", size, "only its pointer is here; run `git lfs pull`"))
}

/// The parts of a file that are code in a language with no parser here.
fn unparsed_code(path: &Path, text: &[u8]) -> Vec<Range<usize>> {
    if has_ending(path, "htm html xhtml") {
        return INLINE_SCRIPT.find_iter(text).map(|script| script.range()).collect();
    }
    let is_code = has_ending(path, UNPARSED_LANGUAGES)
        || text.starts_with(b"#!/")
        || BUILD_FILE.is_match(&bytes_of(path));
    Vec::from_iter(is_code.then_some(0..text.len()))
}

/// Each algorithm that unparsed code names, where it first does. Only a parser could say how it is used.
pub(super) fn other_source(path: &Path, text: &[u8], rules: &Rules) -> Vec<Detection> {
    let (parts, mut found) = (unparsed_code(path, text), Vec::<Detection>::new());
    let uses_library = parts.iter().any(|part| CRYPTO_LIBRARY.is_match(&text[part.clone()]));
    let words = parts.into_iter().flat_map(|part| {
        let words = WORD.captures_iter(&text[part.clone()]).filter_map(|one| one.name("word"));
        words.map(move |word| (part.start + word.start(), word))
    });
    for (offset, word) in words {
        let algorithms = rules.vocabulary.read(word.as_bytes()).algorithms(uses_library);
        let classical = algorithms.into_iter().filter(|one| one.status == Status::Classical);
        for name in classical.filter_map(|one| one.name) {
            let evidence = format!("code that names {name}");
            if found.iter().all(|one| one.evidence != evidence) {
                let reason = "its language isn't parsed, so the use wasn't judged";
                found.push(Detection::unknown(Kind::Unread, evidence, reason).at(offset));
            }
        }
    }
    found
}

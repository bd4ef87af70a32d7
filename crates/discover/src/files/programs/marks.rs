//! The strings in a program that show which TLS library it has. Searching for them needs no seeking, so a
//! program of any size can be read from an archive.

use std::collections::BTreeSet;
use std::io::{self, Read};

use super::group_numbers;
use crate::pattern::Pattern;

const CHUNK_BYTES: usize = 256 << 10;
/// Longer than any mark.
const OVERLAP_BYTES: usize = 1024;
const MAX_MARKS: usize = 4096;
const GO_HEADER: &[u8] = b"\xff Go buildinf:";

/// A group's name, or OpenSSL's function that takes a curve's number.
macro_rules! classical_group {
    () => {
        r"(?:prime256v1|secp(?:256|384|521)r1|P-(?:256|384|521)|[Xx](?:25519|448)|ffdhe\d{4}|EC_KEY_new_by_curve_name)"
    };
}

static CLASSICAL_GROUP: Pattern = Pattern::new(concat!("^", classical_group!(), ":?$"));
static MARK: Pattern = Pattern::new(concat!(
    r"lib[\w+.-]{1,80}\.so[.\d]{0,20}\x00",
    r"|\xff Go buildinf:[\x04\x08][\x00-\x03](?s:.{17})[ -~]{0,80}",
    r"|\nbuild\tDefaultGODEBUG=[\w=,]{0,900}|\n(?:mod|dep)\t[!-~]{1,200}\tv[!-~]{1,80}|crypto/tls\.\(\*Conn\)\.",
    r"|ssl/ssl_lib\.cc?|OpenSSL \d\.\d{1,2}\.\d{1,2}[a-z]{0,2} +\d|\?\*X25519MLKEM768|X25519-?MLKEM768",
    "|",
    classical_group!(),
    r"[:\x00]",
    r"|/rustls-0\.\d{1,3}\.\d{1,3}/|/ring-0\.|aws[_-]lc[_-]|Enabled GnuTLS [\d.]{1,12}|Version: NSS [\d.]{1,12}",
    r"|nodejs\.org/download/release/v[\d.]{1,12}|SSL_(?:CTX_)?ctrl\x00|mbedtls_ssl_handshake|wolfSSL_connect",
));

pub(super) struct Marks {
    texts: BTreeSet<String>,
    may_have_group_numbers: bool,
}

impl Marks {
    pub(super) fn read(stream: &mut dyn Read) -> io::Result<Self> {
        let (mut marks, mut window) = (BTreeSet::new(), Vec::new());
        let (mut is_first, mut may_have_group_numbers) = (true, false);
        loop {
            window.reserve(CHUNK_BYTES);
            let is_last = stream.take(CHUNK_BYTES as u64).read_to_end(&mut window)? < CHUNK_BYTES;
            may_have_group_numbers = may_have_group_numbers
                || std::mem::take(&mut is_first) && !group_numbers::can_be_found(&window)
                || group_numbers::are_in(&window);
            let mut done = if is_last { window.len() } else { window.len() - OVERLAP_BYTES };
            let end = done;
            for found in MARK.find_iter(&window).take_while(|found| found.start() < end) {
                done = done.max(found.end());
                if marks.len() < MAX_MARKS {
                    marks.insert(as_text(found.as_bytes()));
                }
            }
            if is_last {
                return Ok(Self { texts: marks, may_have_group_numbers });
            }
            window.drain(..done);
        }
    }

    /// The rest of each mark that starts so.
    pub(super) fn after<'a>(&'a self, start: &'a str) -> impl Iterator<Item = &'a str> {
        self.texts.iter().filter_map(move |mark| mark.strip_prefix(start))
    }

    /// Whether some may have been left out.
    pub(super) fn is_full(&self) -> bool {
        self.texts.len() >= MAX_MARKS
    }

    /// Whether it may give a shared OpenSSL its own groups, by name or by number.
    pub(super) fn may_pin_groups(&self) -> bool {
        self.texts.iter().any(|mark| CLASSICAL_GROUP.is_match(mark.as_bytes()))
            || self.may_have_group_numbers && (self.has("SSL_CTX_ctrl") || self.has("SSL_ctrl"))
    }

    pub(super) fn has(&self, start: &str) -> bool {
        self.after(start).next().is_some()
    }
}

fn as_text(mark: &[u8]) -> String {
    let Some(header) = mark.strip_prefix(GO_HEADER) else {
        return String::from_utf8_lossy(mark).trim_matches(['\0', '\n']).to_owned();
    };
    // Since Go 1.18, which sets this flag, the version and its length follow the header.
    let version = match header {
        [_, flags, rest @ ..] if flags & 2 != 0 => {
            rest.get(16).and_then(|length| rest.get(17..17 + usize::from(*length)))
        }
        _ => Some(&b""[..]),
    };
    format!("Go {}", String::from_utf8_lossy(version.unwrap_or(b"?")))
}

//! PEM blocks and bare base64, as they stand in files, source strings, YAML and XML.

use std::time::{Duration, Instant};

use base64ct::{Base64Unpadded, Encoding};
use qshield_crypto::algorithm::{DSA, ECDSA, RSA};
use qshield_findings::{Kind, Use};

use super::{age, der, jwk, ssh};
use crate::files::detection::{AlgorithmInfo, Detection, Detections};
use crate::pattern::{Pattern, group};

/// Each encrypted key chooses what a try at it costs.
const MAX_TIME: Duration = Duration::from_secs(20);
const UNREADABLE: &str = "it is damaged, an example, or in a format that qshield doesn't read";

/// In base64, `M` starts a sequence and `AAAA` a length in SSH. The rest start a whole file: PEM, PEM
/// with attributes, JSON, JKS or JCEKS.
static START: Pattern = Pattern::new(
    r"-----BEGIN (?<label>[A-Z0-9 .#]{1,40})-----|(?:(?<der>M[A-I])|(?<ssh>AAAA[A-P]))[A-Za-z0-9+/]{30,}|(?:LS0tLS1CRUdJTi|QmFnIEF0dHJpYnV0ZX|eyJ|ewo[gJ]|ew0K|/u3\+7QAAAA|zs7OzgAAAA)(?:[A-Za-z0-9+/]+(?:\r?\n[ \t]*)?)+",
);
static BOUNDARY: Pattern = Pattern::new("-----(?:BEGIN|END) ");
/// What source and comments put between the lines of a block.
static PADDING: Pattern =
    Pattern::new(r#"(?m)\\+[nrt]|["'`][\s+,.\\]*[bL]?["'`]|^[ \t]*(?://|\*|#|>) |[ \t\r\n\\=]"#);
/// The same in base64 that has no BEGIN line, and what XML and JSON put there.
static FOLD: Pattern =
    Pattern::new(r#"\A(?:\s|&#(?:1[03]|x[AaDd]);|\\+[nrt]?|["'`][\s\\]*\+[\s\\]*["'`])+"#);
/// A template, or code that names both ends of a block, has no such run near its start.
static BODY: Pattern = Pattern::new(r"(?s)\A.{0,200}?[A-Za-z0-9+/]{44}");
static OLD_ENCRYPTION: Pattern = Pattern::new("Proc-Type: ?4,ENCRYPTED");

pub(super) fn read(text: &[u8], passphrase: Option<&str>, found: &mut Detections) {
    Blocks { passphrase, is_nested: false }.read(text, found);
}

struct Blocks<'a> {
    passphrase: Option<&'a str>,
    /// Whether the text was itself in base64, as in a Kubernetes secret.
    is_nested: bool,
}

impl Blocks<'_> {
    fn read(&self, text: &[u8], all: &mut Detections) {
        let (mut cursor, began) = (0, Instant::now());
        while let Some(found) = START.captures_at(text, cursor) {
            let (start, matched) = (found.get_match().start(), found.get_match().as_bytes());
            if began.elapsed() > MAX_TIME {
                let reason = "its keys took over 20 s to open, so those from here on weren't read";
                return all
                    .push(Detection::unknown(Kind::PrivateKey, "more keys", reason).at(start));
            }
            cursor = found.get_match().end();
            let (before, rest) = (&text[..start], &text[cursor..]);
            let detections = if found.name("label").is_some() {
                let body = &rest[..BOUNDARY.find(rest).map_or(rest.len(), |end| end.start())];
                if !BODY.is_match(body) {
                    continue;
                }
                // With no END line, what follows may be another key.
                let is_closed = rest[body.len()..].starts_with(b"-----END");
                cursor += if is_closed { body.len() } else { 0 };
                self.block(group(&found, "label"), body)
            } else if before.last().is_some_and(is_base64) && !before.ends_with(b"\\n") {
                continue;
            } else if found.name("der").is_some() {
                let (bytes, length) = folded_sequence(&text[start..]);
                cursor = cursor.max(start + length);
                bytes.map(|bytes| der::read(&bytes, self.passphrase)).unwrap_or_default()
            } else if found.name("ssh").is_some() {
                let blob = decode(&matched[..matched.len() / 4 * 4]);
                let mut key = blob.and_then(|blob| ssh::public_key(&blob));
                if text.starts_with(b"PuTTY-User-Key-File-") {
                    key.iter_mut().for_each(|key| key.kind = Kind::PrivateKey);
                    cursor = text.len();
                }
                Vec::from_iter(key)
            } else {
                self.nested(matched)
            };
            all.extend(detections.into_iter().map(|one| one.at(start)));
        }
    }

    fn nested(&self, digits: &[u8]) -> Vec<Detection> {
        let mut found = Detections::default();
        let digits = Vec::from_iter(digits.iter().copied().filter(is_base64));
        // Whatever follows the last line may have been taken for digits too.
        let file = decode(&digits).or_else(|| decode(&digits[..digits.len() / 4 * 4]));
        if let Some(file) = file.filter(|_| !self.is_nested)
            && !super::in_binary(&file, self.passphrase, &mut found)
        {
            Self { is_nested: true, ..*self }.read(&file, &mut found);
            jwk::read(&file, &mut found);
        }
        found.kept
    }

    /// A label is believed only where the body doesn't say what it is.
    fn block(&self, label: &str, body: &[u8]) -> Vec<Detection> {
        let bytes = decode(&PADDING.replace_all(body, &b""[..])).unwrap_or_default();
        let mut found = der::read(&bytes, self.passphrase);
        found.extend(ssh::private_key(&bytes));
        if bytes.starts_with(b"age-encryption.org/") {
            return age::recipients(&bytes);
        } else if !found.is_empty() {
            return found;
        }
        let is_intact = !bytes.is_empty() || OLD_ENCRYPTION.is_match(body);
        Vec::from_iter(by_label(label, is_intact))
    }
}

fn by_label(label: &str, is_intact: bool) -> Option<Detection> {
    let kinds = [
        ("PRIVATE KEY", Kind::PrivateKey),
        ("PUBLIC KEY", Kind::PublicKey),
        ("REQUEST", Kind::Request),
        ("CERTIFICATE", Kind::Certificate),
        ("CRL", Kind::Crl),
        ("DH PARAMETERS", Kind::Parameters),
        ("DSA PARAMETERS", Kind::Parameters),
        ("PGP MESSAGE", Kind::EncryptedFile),
        ("AGE ENCRYPTED FILE", Kind::EncryptedFile),
    ];
    let (_, kind) = kinds.into_iter().find(|(words, _)| label.contains(words))?;
    let info = match label.split(' ').next()? {
        "PGP" => return Some(Detection::unknown(kind, label, "qshield doesn't read OpenPGP")),
        "RSA" if is_intact => AlgorithmInfo::of(&RSA),
        "DSA" if is_intact => AlgorithmInfo::of(&DSA),
        "EC" if is_intact => AlgorithmInfo::of(&ECDSA),
        "DH" | "X9.42" if is_intact => AlgorithmInfo::classical("DH", Use::KeyExchange),
        _ => return Some(Detection::unknown(kind, label, UNREADABLE)),
    };
    Some(Detection::new(kind, info, label))
}

/// The bytes of a DER sequence in base64 that may be folded, and how much of the text was read.
fn folded_sequence(text: &[u8]) -> (Option<Vec<u8>>, usize) {
    let length = match text.get(..8).and_then(decode).as_deref() {
        Some(&[_, short @ ..=0x7f, ..]) => 2 + usize::from(short),
        Some(&[_, 0x81, low, ..]) => 3 + usize::from(low),
        Some(&[_, 0x82, high, low, ..]) => 4 + usize::from(u16::from_be_bytes([high, low])),
        Some(&[_, 0x83, top, high, low, _]) => 5 + u32::from_be_bytes([0, top, high, low]) as usize,
        _ => return (None, 0),
    };
    let (wanted, mut digits) = ((length * 4).div_ceil(3), Vec::new());
    let mut index = 0;
    while digits.len() < wanted {
        if let Some(digit) = text.get(index).filter(|byte| is_base64(byte)) {
            digits.push(*digit);
            index += 1;
        } else if let Some(fold) = FOLD.find(&text[index..]) {
            index += fold.len();
        } else {
            return (None, index);
        }
    }
    (decode(&digits), index)
}

fn decode(digits: &[u8]) -> Option<Vec<u8>> {
    Base64Unpadded::decode_vec(str::from_utf8(digits).ok()?).ok()
}

fn is_base64(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b"+/".contains(byte)
}

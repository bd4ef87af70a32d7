//! RFC 7512 URIs, which name a module, a token and a key on it.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::str::FromStr;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};

const SCHEME: &str = "pkcs11:";
/// In the order that they are written.
const PATH_ATTRIBUTES: [&str; 8] =
    ["token", "manufacturer", "model", "serial", "slot-id", "object", "id", "type"];
const QUERY_ATTRIBUTES: [&str; 2] = ["module-path", "pin-source"];
const UNRESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const IN_QUERY: &AsciiSet = &UNRESERVED.remove(b'/').remove(b':');

/// It holds no PIN, so it may be logged.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Pkcs11Uri(BTreeMap<&'static str, Vec<u8>>);

impl Pkcs11Uri {
    /// Whether this is meant as a URI, where a file's name could stand.
    pub fn is(location: &Path) -> bool {
        after_scheme(&location.to_string_lossy()).is_some()
    }

    /// Absent unless a file starts with one.
    pub(crate) fn on_first_line(bytes: &[u8]) -> Option<Result<Self, String>> {
        let text = str::from_utf8(bytes).ok()?.trim_start_matches('\u{feff}').trim_start();
        after_scheme(text)?;
        text.split(['\r', '\n']).next().map(str::parse)
    }

    /// Another key on the same token.
    pub(crate) fn with_label(&self, label: &str) -> Self {
        let mut uri = self.token();
        uri.0.insert("object", label.into());
        uri
    }

    /// Without what names a key.
    pub fn token(&self) -> Self {
        let mut uri = self.clone();
        uri.0.retain(|name, _| !["object", "id", "type"].contains(name));
        uri
    }

    pub(super) fn get(&self, name: &str) -> Option<&[u8]> {
        self.0.get(name).map(Vec::as_slice)
    }

    pub(super) fn module_path(&self) -> &Path {
        path_of(self.get("module-path").unwrap_or_default())
    }

    pub(super) fn pin_file(&self) -> Option<&Path> {
        let source = self.get("pin-source")?;
        let path = source.strip_prefix(b"file://").or(source.strip_prefix(b"file:"));
        Some(path_of(path.unwrap_or(source)))
    }

    /// Without its query, for messages and metrics.
    pub fn name(&self) -> String {
        format!("{SCHEME}{}", self.join(&PATH_ATTRIBUTES, ";", UNRESERVED))
    }

    fn join(&self, names: &[&str], separator: &str, set: &'static AsciiSet) -> String {
        let pair = |name: &&str| Some(format!("{name}={}", percent_encode(self.get(name)?, set)));
        names.iter().filter_map(pair).collect::<Vec<_>>().join(separator)
    }

    fn add(&mut self, part: &str, separator: char, known: &[&'static str]) -> Result<(), String> {
        for pair in part.split(separator).map(str::trim).filter(|pair| !pair.is_empty()) {
            let (given, value) =
                pair.split_once('=').ok_or("write each attribute as NAME=VALUE")?;
            let given = given.to_ascii_lowercase();
            let Some(name) = known.iter().find(|name| **name == given) else {
                return Err(format!(
                    "it has an attribute that is unsupported or in the wrong place; give {} before the `?`, separated by `;`, and {} after it, separated by `&`",
                    PATH_ATTRIBUTES.join(", "),
                    QUERY_ATTRIBUTES.join(" and ")
                ));
            };
            if self.0.insert(name, percent_decode_str(value).collect()).is_some() {
                return Err(format!("it has `{name}` twice; keep one"));
            }
        }
        Ok(())
    }

    fn parse(text: &str) -> Result<Self, String> {
        let rest = after_scheme(text.trim()).ok_or("it must start with `pkcs11:`")?;
        // Wherever it stands: after the wrong separator, a PIN would be part of a value, and get logged.
        if rest.to_ascii_lowercase().contains("pin-value") {
            return Err("others could see `pin-value`; put the PIN in a file, and give `pin-source=file:/PATH`".to_owned());
        }
        let (path, query) = rest.split_once('?').unwrap_or((rest, ""));
        let mut uri = Self(BTreeMap::new());
        uri.add(path, ';', &PATH_ATTRIBUTES)?;
        uri.add(query, '&', &QUERY_ATTRIBUTES)?;
        if !uri.module_path().is_absolute() {
            Err("add `?module-path=` with the full path of the token's PKCS#11 library".to_owned())
        } else if uri.pin_file().is_some_and(|file| !file.is_absolute()) {
            Err("`pin-source` takes a file's full path, as in `file:/etc/qshield/pin`".to_owned())
        } else if uri.get("type").is_some_and(|kind| kind != b"private") {
            Err("it must name a private key; write `type=private`, or leave `type` out".to_owned())
        } else {
            Ok(uri)
        }
    }
}

/// Empty unless it is UTF-8.
fn path_of(bytes: &[u8]) -> &Path {
    Path::new(str::from_utf8(bytes).unwrap_or_default())
}

fn after_scheme(text: &str) -> Option<&str> {
    let (start, rest) = text.split_at_checked(SCHEME.len())?;
    start.eq_ignore_ascii_case(SCHEME).then_some(rest)
}

impl FromStr for Pkcs11Uri {
    type Err = String;

    /// No error quotes the text, which may have a PIN in it by mistake.
    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text).map_err(|why| format!("can't use the PKCS#11 URI: {why}"))
    }
}

impl fmt::Display for Pkcs11Uri {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}?{}", self.name(), self.join(&QUERY_ATTRIBUTES, "&", IN_QUERY))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_uri_reads_as_p11tool_prints_it() {
        let text = "PKCS11:model=SoftHSM%20v2;serial=9f;token=My%20Token;id=%01%ff;object=web;type=private\
                    ?pin-source=file:///etc/pin&module-path=/lib/p11.so";
        let uri: Pkcs11Uri = text.parse().unwrap();
        assert_eq!(
            (uri.get("token"), uri.get("id")),
            (Some(&b"My Token"[..]), Some(&[1, 255][..]))
        );
        assert_eq!(uri.pin_file(), Some(Path::new("/etc/pin")));
        assert_eq!(
            uri.with_label("a;b").name(),
            "pkcs11:token=My%20Token;model=SoftHSM%20v2;serial=9f;object=a%3Bb"
        );
        let saved = format!("\u{feff}\r\n{text} \r\n-----BEGIN CERTIFICATE-----");
        assert_eq!(Pkcs11Uri::on_first_line(saved.as_bytes()), Some(Ok(uri)));
    }

    #[test]
    fn a_bad_uri_names_the_cause_and_never_the_pin() {
        for (rest, cause) in [
            ("object=a?module-path=/m&pin-value=4711", "pin-source"),
            ("object=a;pin-value=4711?module-path=/m", "pin-source"),
            ("object=a?module-path=/m;pin-value=4711", "pin-source"),
            ("object=a?module-path=/m&pin=4711", "unsupported"),
            ("object=a?module-path=/m&pin-source=4711", "full path"),
            ("object=a?module-path=/m&4711", "NAME=VALUE"),
            ("object=a;object=b?module-path=/m", "twice"),
            ("object=a;type=cert?module-path=/m", "type=private"),
            ("object=a", "module-path"),
        ] {
            let error = format!("pkcs11:{rest}").parse::<Pkcs11Uri>().unwrap_err();
            assert!(error.contains(cause) && !error.contains("4711"), "{error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_uri_is_read_back_as_it_was_written(token in "\\PC*", label in "\\PC*") {
            if let Ok(uri) = format!("pkcs11:token={token}?module-path=/m").parse::<Pkcs11Uri>() {
                let uri = uri.with_label(&label);
                prop_assert_eq!(uri.to_string().parse(), Ok(uri));
            }
        }
    }
}

//! The headers that an operator sets or removes, and the protocols that a request may upgrade to.

use hyper::header::{HOST, HeaderName, HeaderValue};

use super::path;

const MAX_VALUE_BYTES: usize = 8 << 10;

/// They concern one connection, and never cross the gateway.
pub(crate) const HOP_BY_HOP: [&str; 9] = [
    "connection",
    "keep-alive",
    "proxy-connection",
    "proxy-authenticate",
    "proxy-authorization",
    "te",
    "transfer-encoding",
    "upgrade",
    "http2-settings",
];

/// A name and its value.
pub type Header = (HeaderName, HeaderValue);

#[derive(Clone, Default)]
pub struct HeaderEdits {
    /// They replace any of the same name.
    pub(crate) set: Vec<Header>,
    pub(crate) remove: Vec<HeaderName>,
}

impl HeaderEdits {
    pub fn new(set: Vec<Header>, remove: Vec<HeaderName>) -> Self {
        Self { set, remove }
    }

    /// Adds what `inherited` says of other headers, so that setting one doesn't lose HSTS.
    pub(crate) fn over(self, mut inherited: Self) -> Self {
        inherited.set.retain(|(name, _)| !self.names().any(|own| own == name));
        inherited.set.extend(self.set);
        inherited.remove.extend(self.remove);
        inherited
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &HeaderName> {
        self.set.iter().map(|(name, _)| name).chain(&self.remove)
    }

    pub(crate) fn hosts(&self) -> usize {
        self.set.iter().filter(|(name, _)| name == HOST).count()
    }
}

/// `Name: value`. An error never repeats the value, which may be a secret.
pub fn header_to_set(text: &str) -> Result<Header, String> {
    let (name, value) = text.split_once(':').ok_or(
        "write the name, a colon and the value, as in \"Strict-Transport-Security: max-age=31536000\"",
    )?;
    let (name, value) = (editable_name(name)?, value.trim_matches([' ', '\t']));
    let is_plain = value.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic());
    match HeaderValue::from_str(value) {
        _ if value.len() > MAX_VALUE_BYTES => {
            Err(format!("the value of {name} is over {} KiB; shorten it", MAX_VALUE_BYTES >> 10))
        }
        Ok(value) if name == HOST => {
            path::host(&value)?;
            Ok((name, value))
        }
        Ok(value) if is_plain => Ok((name, value)),
        _ => Err(format!("the value of {name} must be printable ASCII, on one line")),
    }
}

pub fn header_to_remove(text: &str) -> Result<HeaderName, String> {
    match editable_name(text)? {
        name if name == HOST => Err("every request needs a host; set it instead".to_owned()),
        name if name.as_str().contains('*') => Err("name each header in full".to_owned()),
        name => Ok(name),
    }
}

fn editable_name(text: &str) -> Result<HeaderName, String> {
    let name: HeaderName = text.trim().parse().map_err(
        |_| "a header's name is one word of letters, digits and hyphens, such as X-Frame-Options",
    )?;
    let plain = name.as_str().replace(|letter: char| !letter.is_ascii_alphanumeric(), "-");
    if HOP_BY_HOP.iter().chain(&["content-length", "expect", "trailer"]).any(|one| *one == plain) {
        Err(format!("{name} is about the connection or the body's framing, which qshield handles"))
    } else if plain.starts_with("x-qshield-") {
        Err(format!("{name} says who called, and only qshield sets it; use another name"))
    } else {
        Ok(name)
    }
}

/// A protocol as the `Upgrade` header names it.
pub fn upgrade_protocol(text: &str) -> Result<HeaderValue, String> {
    let is_token = |part: &str| part.parse::<HeaderName>().is_ok() && part != "*";
    let name = text.split('/').next().unwrap_or_default().to_ascii_lowercase();
    match HeaderValue::from_str(text) {
        _ if name.starts_with("h2") || ["http", "tls"].contains(&name.as_str()) => {
            Err(format!("{text} would carry requests that no rule has checked, so it never passes"))
        }
        Ok(value) if text.splitn(2, '/').all(is_token) => Ok(value),
        _ => Err(format!("{text:?} isn't one protocol, such as SPDY/3.1 or tcp")),
    }
}

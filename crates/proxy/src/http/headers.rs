//! Which headers cross the gateway, and which it adds.

use hyper::header::{self, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use hyper::{HeaderMap, Method, Version};
use qshield_base::distinct;

use crate::auth::token;
use crate::config::http::headers::{HOP_BY_HOP, HeaderEdits};

pub(super) static IDENTITY: HeaderName = HeaderName::from_static("x-qshield-identity");
pub(super) static TENANT: HeaderName = HeaderName::from_static("x-qshield-tenant");
pub(super) static ROLES: HeaderName = HeaderName::from_static("x-qshield-roles");
pub(super) static AUTHENTICATION: HeaderName = HeaderName::from_static("x-qshield-authentication");
pub(super) static FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
pub(super) static FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");

pub(super) static WEBSOCKET: HeaderValue = HeaderValue::from_static("websocket");

/// Backends take these for a proxy's word: on who called, or on the method and path that they
/// should use in place of those that the rules saw.
const RESERVED_PREFIXES: [&str; 3] = ["x-qshield-", "x-forwarded-", "x-http-method"];
const RESERVED: [&str; 8] = [
    "forwarded",
    "x-real-ip",
    "client-cert",
    "client-cert-chain",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
    "proxy",
];

/// Removes what concerns only one connection.
pub(super) fn remove_hop_by_hop(headers: &mut HeaderMap) {
    let listed: Vec<HeaderName> =
        items(headers, &header::CONNECTION).filter_map(|name| name.parse().ok()).collect();
    remove(headers, |name| HOP_BY_HOP.contains(&name.as_str()) || listed.contains(name));
}

/// Removes what only the gateway may tell a backend.
pub(super) fn remove_reserved(headers: &mut HeaderMap) {
    remove(headers, |name| {
        RESERVED_PREFIXES.iter().any(|known| starts_like(name, known))
            || RESERVED.iter().any(|known| is_like(name, known))
    });
}

pub(super) fn edit(headers: &mut HeaderMap, edits: &HeaderEdits) {
    remove_edited(headers, edits);
    for (name, value) in &edits.set {
        headers.append(name, value.clone());
    }
}

/// Removes those that the operator sets or removes.
pub(super) fn remove_edited(headers: &mut HeaderMap, edits: &HeaderEdits) {
    if edits.names().next().is_some() {
        remove(headers, |name| edits.names().any(|edited| is_like(name, edited.as_str())));
    }
}

pub(super) fn via(version: Version) -> HeaderValue {
    match version {
        Version::HTTP_2 => const { HeaderValue::from_static("2 qshield") },
        Version::HTTP_11 => const { HeaderValue::from_static("1.1 qshield") },
        _ => const { HeaderValue::from_static("1.0 qshield") },
    }
}

/// Takes out an `Authorization` header with one of our tokens. Any other is the backend's.
pub(super) fn take_token(headers: &mut HeaderMap) -> Result<Option<HeaderValue>, &'static str> {
    let all = headers.get_all(header::AUTHORIZATION);
    match (all.iter().any(|value| bearer(value).is_some()), all.iter().count()) {
        (false, _) => Ok(None),
        (true, 1) => Ok(headers.remove(header::AUTHORIZATION)),
        (true, _) => Err("a request with a token must have one Authorization header"),
    }
}

pub(super) fn bearer(value: &HeaderValue) -> Option<&[u8]> {
    let (scheme, rest) = value.as_bytes().split_at_checked("Bearer ".len())?;
    let token = rest.trim_ascii();
    (scheme.eq_ignore_ascii_case(b"Bearer ") && token.starts_with(token::PREFIX.as_bytes()))
        .then_some(token)
}

/// Whether a header that is a list has this item.
pub(super) fn lists(headers: &HeaderMap, name: &HeaderName, item: &str) -> bool {
    items(headers, name).any(|one| one.eq_ignore_ascii_case(item))
}

/// The first protocol that a request asks for and may have.
pub(super) fn upgrade<'a>(head: &Parts, allowed: &'a [HeaderValue]) -> Option<&'a HeaderValue> {
    let fields = &head.headers;
    if head.version != Version::HTTP_11 || !lists(fields, &header::CONNECTION, "upgrade") {
        return None;
    }
    items(fields, &header::UPGRADE).find_map(|asked| {
        let is_asked = |one: &&HeaderValue| one.as_bytes().eq_ignore_ascii_case(asked.as_bytes());
        match Some(&WEBSOCKET).filter(is_asked) {
            Some(websocket) => (head.method == Method::GET).then_some(websocket),
            None => allowed.iter().find(is_asked),
        }
    })
}

/// Whether a response names this protocol, and no other.
pub(super) fn switches_to(headers: &HeaderMap, protocol: &HeaderValue) -> bool {
    let mut named = items(headers, &header::UPGRADE).peekable();
    named.peek().is_some()
        && named.all(|one| one.as_bytes().eq_ignore_ascii_case(protocol.as_bytes()))
        && lists(headers, &header::CONNECTION, "upgrade")
}

pub(super) fn ask_for_upgrade(headers: &mut HeaderMap, protocol: &HeaderValue) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, protocol.clone());
}

pub(super) fn is_grpc(headers: &HeaderMap) -> bool {
    let kind = headers.get(header::CONTENT_TYPE).map(HeaderValue::as_bytes).unwrap_or_default();
    matches!(kind.strip_prefix(b"application/grpc"), Some([] | [b'+' | b';', ..]))
}

/// The body is framed anew, so only a coding that hyper has undone can be dropped.
pub(super) fn check_framing(headers: &mut HeaderMap) -> Result<(), &'static str> {
    let mut codings = headers.get_all(header::TRANSFER_ENCODING).iter();
    match (codings.next(), codings.next()) {
        (None, _) => keep_one_length(headers),
        (Some(only), None) if only.as_bytes().eq_ignore_ascii_case(b"chunked") => {
            headers.remove(header::CONTENT_LENGTH);
            Ok(())
        }
        _ => Err("the only transfer coding that passes is chunked"),
    }
}

/// RFC 9110 lets a length be repeated, and forbids passing it on that way.
fn keep_one_length(headers: &mut HeaderMap) -> Result<(), &'static str> {
    let mut others = headers.get_all(header::CONTENT_LENGTH).iter().skip(1);
    let is_repeated =
        |first: &HeaderValue| first.as_bytes().contains(&b',') || others.next().is_some();
    if !headers.get(header::CONTENT_LENGTH).is_some_and(is_repeated) {
        return Ok(());
    }
    let lengths = distinct(items(headers, &header::CONTENT_LENGTH).map(str::parse::<u64>));
    let [Ok(length)] = lengths[..] else { return Err("it has several lengths") };
    headers.insert(header::CONTENT_LENGTH, length.into());
    Ok(())
}

/// HTTP/2 sends each cookie apart, and HTTP/1.1 allows one such header.
pub(super) fn join_cookies(headers: &mut HeaderMap) {
    let crumbs: Vec<&[u8]> =
        headers.get_all(header::COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if crumbs.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&crumbs.join(&b"; "[..]))
    {
        headers.insert(header::COOKIE, joined);
    }
}

fn is_like(name: &HeaderName, known: &str) -> bool {
    name.as_str().len() == known.len() && starts_like(name, known)
}

/// CGI and its heirs read any punctuation in a name as an underscore, so to them `X_Qshield_Roles` is
/// `X-Qshield-Roles`.
fn starts_like(name: &HeaderName, known: &str) -> bool {
    let same = |(ours, theirs): (u8, u8)| {
        ours == theirs || !(ours.is_ascii_alphanumeric() || theirs.is_ascii_alphanumeric())
    };
    name.as_str().len() >= known.len() && known.bytes().zip(name.as_str().bytes()).all(same)
}

fn items<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a str> {
    let values = headers.get_all(name).iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).map(str::trim)
}

fn remove(headers: &mut HeaderMap, unwanted: impl Fn(&HeaderName) -> bool) {
    for name in headers.keys().filter(|name| unwanted(name)).cloned().collect::<Vec<_>>() {
        headers.remove(name);
    }
}

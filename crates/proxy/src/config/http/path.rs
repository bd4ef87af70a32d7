//! The host and path that a request is for.

use std::borrow::Cow;
use std::net::Ipv6Addr;

use hyper::header::{HOST, HeaderValue};
use hyper::{HeaderMap, Uri, Version};
use percent_encoding::percent_decode_str;

/// HTTP/1.0 needs none, and load balancers' health checks often give none.
pub(crate) fn may_lack_host(version: Version, uri: &Uri, headers: &HeaderMap) -> bool {
    version == Version::HTTP_10 && uri.authority().is_none() && !headers.contains_key(HOST)
}

/// The request's host, with its port.
pub(crate) fn authority(uri: &Uri, headers: &HeaderMap) -> Result<HeaderValue, &'static str> {
    let mut given = headers.get_all(HOST).iter();
    match (uri.authority().map(|authority| authority.as_str()), given.next(), given.next()) {
        (None, Some(host), None) => Ok(host.clone()),
        (Some(authority), host, None)
            if host
                .is_none_or(|host| host.as_bytes().eq_ignore_ascii_case(authority.as_bytes())) =>
        {
            authority.parse().map_err(|_| BAD_HOST)
        }
        _ => Err("a request must name one host"),
    }
}

const BAD_HOST: &str = "the host isn't a name or an address, with at most a port";

/// The name or address alone, without a final dot or brackets.
pub(crate) fn host(authority: &HeaderValue) -> Result<&str, &'static str> {
    let text = authority.to_str().map_err(|_| BAD_HOST)?;
    let is_port = |(_, port): &(&str, &str)| port.bytes().all(|byte| byte.is_ascii_digit());
    let host = text.rsplit_once(':').filter(is_port).map_or(text, |(host, _)| host);
    if let Some(address) = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        return address.parse::<Ipv6Addr>().map(|_| address).map_err(|_| BAD_HOST);
    }
    let name = host.strip_suffix('.').unwrap_or(host);
    let is_label = |label: &str| {
        !label.is_empty()
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    (name.len() <= 253 && name.split('.').all(is_label)).then_some(name).ok_or(BAD_HOST)
}

/// A path's segments, decoded. A final slash gives an empty last one. An error says why servers
/// would disagree on them.
pub(crate) fn segments(path: &str) -> Result<Vec<Cow<'_, str>>, &'static str> {
    let rest = path.strip_prefix('/').ok_or("the path must start with a slash")?;
    if path.contains("//") {
        return Err("the path has an empty segment");
    }
    rest.split('/').map(segment).collect()
}

pub(super) fn segment(raw: &str) -> Result<Cow<'_, str>, &'static str> {
    for escape in raw.split('%').skip(1).map(|rest| escaped_byte(rest.as_bytes())) {
        match escape {
            None => return Err("the path has a broken percent-escape"),
            // A backend that doesn't decode would see another path than the one that was allowed.
            Some(byte) if byte.is_ascii_alphanumeric() || b"-._".contains(&byte) => {
                return Err("the path percent-encodes a letter, a digit or one of - . _");
            }
            Some(_) => {}
        }
    }
    let decoded = percent_decode_str(raw).decode_utf8().map_err(|_| "the path isn't UTF-8")?;
    // Java servers drop what follows a semicolon, and Windows drops final dots and spaces.
    let name = decoded.split(';').next().unwrap_or_default().trim_matches(['.', ' ']);
    let is_escape =
        |rest: &str| escaped_byte(rest.as_bytes()).is_some() || rest.starts_with(['u', 'U']);
    if name.is_empty() && !decoded.is_empty() {
        Err("the path has a dot segment")
    } else if decoded
        .contains(|letter: char| letter.is_control() || letter == '/' || letter == '\\')
    {
        Err("the path has a backslash, an encoded slash or a control character")
    } else if decoded.split('%').skip(1).any(is_escape) {
        Err("the path is percent-encoded twice")
    } else {
        Ok(decoded)
    }
}

/// The byte that the text after a percent sign stands for.
pub(super) fn escaped_byte(rest: &[u8]) -> Option<u8> {
    let digit = |at: usize| char::from(*rest.get(at)?).to_digit(16);
    Some((digit(0)? << 4 | digit(1)?) as u8)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn ordinary_paths_pass_decoded() {
        assert_eq!(segments("/").unwrap(), [""]);
        assert_eq!(
            segments("/.well-known/a%20b/caf%C3%A9;v=1/100%25/").unwrap(),
            [".well-known", "a b", "café;v=1", "100%", ""]
        );
    }

    #[test]
    fn hosts_are_names_or_addresses() {
        for (text, expected) in [
            ("API.test.:8443", Some("API.test")),
            ("[::1]:1", Some("::1")),
            ("[::1]", Some("::1")),
            ("10.0.0.1", Some("10.0.0.1")),
            ("a.test:1@b.test", None),
            ("a.test..", None),
            ("a.test:1:2", None),
            ("a.test, b.test", None),
            ("a%2etest", None),
            ("", None),
        ] {
            assert_eq!(host(&text.parse().unwrap()).ok(), expected, "{text}");
        }
    }

    /// The most that any backend does to a path: decode until nothing changes, and tidy.
    fn depth_for_a_lax_backend(path: &str) -> usize {
        let mut path = path.to_owned();
        for _ in 0..4 {
            path = percent_decode_str(&path).decode_utf8_lossy().replace('\\', "/");
        }
        path.split('/').fold(0, |depth, part| match part.split(';').next().unwrap().trim_end() {
            "" | "." => depth,
            ".." => depth.max(1) - 1,
            _ => depth + 1,
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 5000, ..Default::default() })]

        #[test]
        fn a_path_that_passes_has_the_same_shape_for_a_lax_backend(
            path in r"/(a|/|/|\.|\.\.|;|\\|%|%2e|%2F|%5c|%25|2e|2f|%20|%3b|é){0,7}",
        ) {
            if let Ok(parts) = segments(&path) {
                prop_assert_eq!(parts.iter().filter(|part| !part.is_empty()).count(), depth_for_a_lax_backend(&path));
            }
        }
    }
}

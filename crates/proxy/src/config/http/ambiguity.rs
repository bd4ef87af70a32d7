//! Paths that servers read in different ways, such as `/a%2Fb`, `/a//b` or `/a;x/b`. One is passed on
//! as it came if every reading gets the same decision and the same upstream. It is never repaired.

use std::borrow::Cow;

use percent_encoding::percent_decode;

use super::path::{self, escaped_byte};
use super::rule::{Extent, Prefix, Verdict};

/// A path with more readings than this, or more bytes in them, passes only by its leading segments.
const MAX_READINGS: usize = 256;
const MAX_READ_BYTES: usize = 64 << 10;
const MAX_DECODINGS: usize = 4;

type Step = fn(&[u8]) -> Vec<u8>;

/// What some server does to a path. A reading is the result of any of these, in any order and any
/// number of times, since a service may be several servers in a row.
const STEPS: [Step; 14] = [
    |path| decode(path, |_| true),
    |path| decode(path, |byte| byte == b'/'),
    |path| decode(path, |byte| byte != b'/'),
    |path| decode(path, is_slash),
    |path| decode(path, |byte| !is_slash(byte)),
    |path| decode(path, |byte| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte)),
    |path| path.iter().map(|byte| if is_slash(*byte) { b'/' } else { *byte }).collect(),
    |path| map_segments(path, |segment| Some(segment).filter(|segment| !segment.is_empty())),
    |path| map_segments(path, |segment| Some(segment).filter(|segment| *segment != b".")),
    // Java servers drop what follows a semicolon, and Windows drops final dots and spaces.
    |path| map_segments(path, |segment| Some(before(segment, b";"))),
    |path| map_segments(path, |segment| Some(trim(segment))),
    // A proxy that decodes a path may parse it again as a URL.
    |path| before(path, b"?#").to_vec(),
    without_authority,
    without_invalid_utf8,
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Decision {
    pub(crate) verdict: Verdict,
    /// The index of the prefix that it is under.
    pub(crate) path_route: Option<usize>,
}

/// `prefixes` has the longest first. An error says why the path is refused.
pub(crate) fn decide<'a>(
    path: &str,
    prefixes: impl ExactSizeIterator<Item = &'a Prefix> + Clone,
    verdict: impl Fn(&[Cow<'_, str>], Extent) -> Verdict,
) -> Result<Decision, String> {
    let path_route = |segments: &[Cow<'_, str>], extent| {
        prefixes.clone().position(|prefix| prefix.matches(segments, extent))
    };
    let decision = |segments: &[Cow<'_, str>], extent| Decision {
        verdict: verdict(segments, extent),
        path_route: path_route(segments, extent),
    };
    match path::segments(path) {
        // A proxy that decodes it may cut it there, which can take it out of a rule.
        Ok(plain) if plain.iter().any(|segment| segment.contains(['?', '#'])) => {
            if_unanimous(path, decision)?.ok_or_else(|| {
                "the path has an encoded ? or #, and not every way of reading it gets the same rule and upstream"
                    .to_owned()
            })
        }
        // Tidying any other takes it out of no rule, but may bring it under a prefix.
        Ok(plain) => {
            let decided = decision(&plain, Extent::Exact);
            let is_settled = prefixes.len() == 0
                || plain.iter().all(|segment| is_certain(segment))
                || if_unanimous(path, path_route)? == Some(decided.path_route);
            is_settled.then_some(decided).ok_or_else(|| {
                "servers read this path in different ways, and not all lead to the same upstream"
                    .to_owned()
            })
        }
        // It asks about the server as a whole.
        Err(_) if path == "*" => Ok(decision(&[], Extent::AllBelow)),
        Err(why) if !path.starts_with('/') => Err(why.to_owned()),
        Err(why) => if_unanimous(path, decision)?.ok_or_else(|| {
            format!("{why}, and not every way of reading it gets the same rule and upstream")
        }),
    }
}

/// Whether every server takes this decoded segment for what it is.
pub(super) fn is_certain(segment: &str) -> bool {
    !segment.contains([';', '?', '#', '%']) && trim(segment.as_bytes()).len() == segment.len()
}

/// What `decide` says of every reading of the path, if that is one thing.
fn if_unanimous<T: PartialEq>(
    path: &str,
    decide: impl Fn(&[Cow<'_, str>], Extent) -> T,
) -> Result<Option<T>, &'static str> {
    let climbs = most_climbs(path.as_bytes())?;
    let certain = |raw| path::segment(raw).ok().filter(|it| !it.is_empty() && is_certain(it));
    let mut leading = Vec::from_iter(path.split('/').skip(1).map_while(certain));
    leading.truncate(leading.len().saturating_sub(climbs));
    let below = decide(&leading, Extent::AllBelow);
    if below == decide(&leading, Extent::AnyBelow) {
        return Ok(Some(below));
    } else if climbs > 0 {
        return Ok(None);
    }

    let first = decide(&segments_of(path.as_bytes()), Extent::Exact);
    let (mut readings, mut bytes) = (vec![path.as_bytes().to_vec()], path.len());
    let mut next = 0;
    while next < readings.len() {
        for step in STEPS {
            let reading = step(&readings[next]);
            if readings.contains(&reading) {
                continue;
            }
            bytes += reading.len();
            let is_too_many = readings.len() == MAX_READINGS || bytes > MAX_READ_BYTES;
            if is_too_many || decide(&segments_of(&reading), Extent::Exact) != first {
                return Ok(None);
            }
            readings.push(reading);
        }
        next += 1;
    }
    Ok(Some(first))
}

/// How many segments some server may take for `..`. There is no telling in a path with a control
/// character, overlong UTF-8, a `%u` escape or many layers of encoding.
fn most_climbs(path: &[u8]) -> Result<usize, &'static str> {
    let mut decoded = Vec::from_iter(percent_decode(path));
    if decoded.contains(&0) {
        return Err("the path has a zero byte");
    }
    let mut is_opaque = true;
    for _ in 0..MAX_DECODINGS {
        let valid = without_invalid_utf8(&decoded);
        if (0..decoded.len()).any(|at| hides_a_character(&decoded[at..])) {
            break;
        }
        let again = Vec::from_iter(percent_decode(&valid));
        let (is_last, had_invalid) = (again == valid, valid != decoded);
        decoded = again;
        if is_last || had_invalid {
            is_opaque = !is_last || (0..decoded.len()).any(|at| hides_a_character(&decoded[at..]));
            break;
        }
    }

    let (mut depth, mut climbs) = (0_usize, 0);
    for segment in decoded.split(|byte| is_slash(*byte)) {
        let name = before(segment, b";?#");
        if !trim(name).is_empty() {
            depth += 1;
        } else if name.iter().filter(|byte| **byte == b'.').count() > 1 {
            depth = depth.checked_sub(1).ok_or("the path leads above the root")?;
            climbs += 1;
        }
    }
    Ok(if is_opaque { usize::MAX } else { climbs })
}

fn hides_a_character(rest: &[u8]) -> bool {
    match rest {
        [0..0x20 | 0x7f, ..] | [0xc2, 0x80..0xa0, ..] => true,
        [0xc0 | 0xc1, 0x80..0xc0, ..] | [0xe0, 0x80..0xa0, ..] => true,
        [0xf0 | 0xf8 | 0xfc, 0x80..0x90, ..] => true,
        [b'%', b'u' | b'U', digits @ ..] => {
            digits.get(..4).is_some_and(|digits| digits.iter().all(u8::is_ascii_hexdigit))
        }
        _ => false,
    }
}

/// A segment that is still ambiguous stays as it is, and so equals no rule's text.
fn segments_of(reading: &[u8]) -> Vec<Cow<'_, str>> {
    let segment = |raw| {
        let plain = str::from_utf8(raw).ok().and_then(|raw| path::segment(raw).ok());
        plain.unwrap_or_else(|| String::from_utf8_lossy(raw))
    };
    reading.split(|byte| *byte == b'/').skip(1).map(segment).collect()
}

/// Decodes only the escapes of the bytes that are `wanted`.
fn decode(mut path: &[u8], wanted: fn(u8) -> bool) -> Vec<u8> {
    let mut decoded = Vec::with_capacity(path.len());
    while let [first, rest @ ..] = path {
        let escaped = (*first == b'%').then(|| escaped_byte(rest)).flatten();
        let escaped = escaped.filter(|byte| wanted(*byte));
        decoded.push(escaped.unwrap_or(*first));
        path = if escaped.is_some() { &rest[2..] } else { rest };
    }
    decoded
}

/// Dropping the last segment leaves a final slash.
fn map_segments(path: &[u8], change: fn(&[u8]) -> Option<&[u8]>) -> Vec<u8> {
    let mut changed = Vec::with_capacity(path.len());
    let mut segments = path.split(|byte| *byte == b'/').skip(1).map(change).peekable();
    while let Some(segment) = segments.next() {
        if segment.is_some() || segments.peek().is_none() {
            changed.push(b'/');
            changed.extend(segment.unwrap_or_default());
        }
    }
    changed
}

/// A URL parser takes `//a/b` for the path `/b` on the host `a`.
fn without_authority(path: &[u8]) -> Vec<u8> {
    if !path.starts_with(b"//") {
        return path.to_vec();
    }
    let host = path.iter().skip_while(|byte| **byte == b'/');
    let rest = host.skip_while(|byte| **byte != b'/').skip(1);
    b"/".iter().chain(rest).copied().collect()
}

fn without_invalid_utf8(path: &[u8]) -> Vec<u8> {
    path.utf8_chunks().flat_map(|chunk| chunk.valid().bytes()).collect()
}

fn before<'a>(text: &'a [u8], marks: &[u8]) -> &'a [u8] {
    text.split(|byte| marks.contains(byte)).next().unwrap_or_default()
}

fn trim(segment: &[u8]) -> &[u8] {
    let end = segment.iter().rposition(|byte| !b". ".contains(byte)).map_or(0, |last| last + 1);
    segment[..end].trim_ascii_start()
}

fn is_slash(byte: u8) -> bool {
    byte == b'/' || byte == b'\\'
}

#[cfg(test)]
mod tests {
    use hyper::Method;
    use percent_encoding::percent_decode_str;
    use proptest::prelude::*;
    use proptest::strategy::ValueTree;
    use proptest::test_runner::TestRunner;

    use super::*;
    use crate::config::http::rule::{self, Admits, Rule};

    struct Site(Vec<Rule>, Vec<Prefix>);

    impl Site {
        fn new(allowed: &[&str], prefixes: &[&str]) -> Self {
            let rule = Rule {
                paths: allowed.iter().map(|path| path.parse().unwrap()).collect(),
                ..Rule::for_everything(Admits::Anyone)
            };
            Self(vec![rule], prefixes.iter().map(|prefix| prefix.parse().unwrap()).collect())
        }

        fn verdict(&self, segments: &[Cow<'_, str>], extent: Extent) -> Verdict {
            rule::decide(&self.0, None, false, &Method::GET, segments, extent)
        }

        /// The upstream that the path goes to, if it passes.
        fn passes(&self, path: &str) -> Option<Option<usize>> {
            let decided = decide(path, self.1.iter(), |path, extent| self.verdict(path, extent));
            decided.ok().filter(|it| it.verdict != Verdict::Denied).map(|it| it.path_route)
        }

        fn passes_once_normalised(&self, path: &str) -> Option<Option<usize>> {
            let segments = Vec::from_iter(path.split('/').skip(1).map(Cow::from));
            (self.verdict(&segments, Extent::Exact) != Verdict::Denied)
                .then(|| self.1.iter().position(|one| one.matches(&segments, Extent::Exact)))
        }
    }

    #[test]
    fn the_paths_of_real_programs_pass_beside_other_upstreams() {
        let site = Site::new(&["/**"], &["/api/v4/jobs", "/api", "/-"]);
        for (path, upstream) in [
            ("/api/v4/projects/group%2Fapp/repository/files/lib%2Fkey%2Erb/raw", Some(1)),
            ("/api/queues/%2F/mail", Some(1)),
            ("/@scope%2fname", None),
            ("/-/package/@scope%2fname/dist-tags", Some(2)),
            ("/web/2020/https://example.org//a", None),
            ("/100%25used/a%2520b", None),
            ("/caf%E9", None),
            ("/shop;jsessionid=7", None),
            ("/api/v4/jobs/7/../8", Some(0)),
        ] {
            assert_eq!(site.passes(path), Some(upstream), "{path}");
        }
        for path in ["//api", "//host/api", "/api;x/a", "/api./a", "/%61pi", "/a%FFpi", "/api%3F"] {
            assert_eq!(site.passes(path), None, "{path}");
        }
    }

    #[test]
    fn rules_may_cover_the_readings_between_them() {
        assert_eq!(Site::new(&["/a/*", "/a/*/*"], &[]).passes("/a/b%2Fc"), Some(None));
        assert_eq!(Site::new(&["/a/*"], &[]).passes("/a/b%2Fc"), None);
        assert_eq!(Site::new(&["/a/*/*"], &[]).passes("/a/b%2Fc"), None);
    }

    #[test]
    fn a_path_must_stay_in_its_rule_if_cut_at_an_encoded_query() {
        let site = Site::new(&["/users/*/avatar", "/search/*", "/wiki/**"], &[]);
        for path in ["/users/alice%3F/avatar", "/users/alice%23/avatar"] {
            assert_eq!(site.passes(path), None, "{path}");
        }
        for path in ["/users/alice/avatar", "/search/why%3F", "/wiki/C%23/history"] {
            assert_eq!(site.passes(path), Some(None), "{path}");
        }
    }

    #[test]
    fn no_rule_covers_a_zero_byte_or_what_is_above_the_root() {
        let site = Site::new(&["/**"], &[]);
        for path in ["/a%00", "/..", "/a/../../b", "/%2e%2e%2fa", "/a\\..\\..", "/.%FF.", "a"] {
            assert_eq!(site.passes(path), None, "{path}");
        }
        assert_eq!(site.passes("/a/../b%0A%c0%ae"), Some(None));
    }

    #[test]
    fn past_the_limits_on_readings_only_leading_segments_count() {
        let (open, site) = (Site::new(&["/**"], &[]), Site::new(&["/**"], &["/api"]));
        let long = |bytes: usize| format!("/a//{}", "b".repeat(bytes)).replacen("/a", "/a;", 1);
        assert_eq!(site.passes(&long(15_000)), Some(None));
        let layered = |layers: usize| format!("/x%{}41", "25".repeat(layers - 1));
        assert_eq!(site.passes(&layered(4)), Some(None));
        let tangled = "/x%2F%5C;a/./%252F%255C%3Bb//%41%2541%FF/c%20/d.%3F%253F/e\\f%2E";
        for path in [&long(17_000), &layered(5), tangled] {
            assert_eq!((site.passes(path), open.passes(path)), (None, Some(None)), "{path:.70}");
        }
    }

    fn decoded(path: &str) -> String {
        percent_decode_str(path).decode_utf8_lossy().into_owned()
    }

    fn each_segment(path: &str, change: impl Fn(&str) -> &str) -> String {
        path.split('/').map(change).collect::<Vec<_>>().join("/")
    }

    fn resolved(path: &str, merges_slashes: bool) -> String {
        let (mut kept, parts) = (Vec::new(), Vec::from_iter(path.split('/').skip(1)));
        for (index, part) in parts.iter().enumerate() {
            let is_dropped = [".", ".."].contains(part) || (merges_slashes && part.is_empty());
            if *part == ".." {
                kept.pop();
            }
            kept.extend((!is_dropped).then_some(*part));
            kept.extend((is_dropped && index + 1 == parts.len()).then_some(""));
        }
        format!("/{}", kept.join("/"))
    }

    type Normalise = fn(&str) -> String;

    /// Each is modelled on a kind of server, and shares no code with `STEPS`.
    const SERVERS: [(&str, Normalise); 8] = [
        ("verbatim", str::to_owned),
        ("CGI", decoded),
        ("nginx", |path| resolved(&decoded(path), true)),
        ("Apache", |path| resolved(&decoded(&path.replace("%2F", "%252F")), true)),
        ("Tomcat", |path| {
            resolved(&decoded(&each_segment(path, |part| part.split(';').next().unwrap())), true)
        }),
        ("IIS", |path| {
            let path = decoded(&path.replace("%c0%ae", ".").replace("%u002f", "/"));
            let path = resolved(&path.replace('\\', "/"), true);
            resolved(&each_segment(&path, |part| part.trim_end_matches(['.', ' '])), true)
        }),
        ("WHATWG", |path| {
            let mut path = path.replace('\\', "/");
            if path.starts_with("//") {
                let rest = path.trim_start_matches('/').split_once('/').unwrap_or_default().1;
                path = format!("/{rest}");
            }
            let dots = each_segment(&path, |part| match part {
                "%2e" => ".",
                ".%2e" | "%2e." | "%2e%2e" => "..",
                other => other,
            });
            resolved(&dots, false)
        }),
        ("ignoring bad bytes", |path| resolved(&decoded(path).replace('\u{fffd}', ""), false)),
    ];

    #[test]
    fn a_path_that_passes_is_allowed_and_routed_alike_by_any_two_servers_in_a_row() {
        let sites = [
            Site::new(&["/**"], &["/a/b", "/b"]),
            Site::new(&["/a/**"], &[]),
            Site::new(&["/a/**", "/b/*", "/*/b/**"], &["/a/a"]),
            Site::new(&["/*", "/*/*", "/*/*/a"], &["/b"]),
        ];
        let paths = r"(/a|/b|/x){0,2}/(a|b|x|/|/|/a|/b|\.|\.\.|/\.\./|;|\\|%|%2e|%2F|%5c|%25|2e|2F|%20|%3b|%61|%FF|%c0%ae|%u002f){0,6}";
        let (mut runner, mut ambiguous_passes) = (TestRunner::deterministic(), 0);
        for _ in 0..3000 {
            let path = paths.new_tree(&mut runner).unwrap().current();
            let passing = sites.iter().filter_map(|site| Some((site, site.passes(&path)?)));
            for (site, upstream) in passing {
                ambiguous_passes += usize::from(path::segments(&path).is_err());
                for ((first, front), (second, back)) in
                    SERVERS.iter().flat_map(|front| SERVERS.iter().map(move |back| (front, back)))
                {
                    let read = back(&front(&path));
                    let seen = site.passes_once_normalised(&read);
                    assert_eq!(seen, Some(upstream), "{first}, then {second}: {path} is {read}");
                }
            }
        }
        assert!(ambiguous_passes > 1000, "only {ambiguous_passes} ambiguous paths passed");
    }
}

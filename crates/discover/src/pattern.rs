//! Built-in regular expressions over bytes, each compiled at its first use.

use std::ops::Deref;
use std::sync::OnceLock;

use regex::bytes::{Captures, Regex};

pub(crate) struct Pattern {
    flags: &'static str,
    source: &'static str,
    compiled: OnceLock<Regex>,
}

impl Pattern {
    /// For text, whose lines may end in CRLF.
    pub(crate) const fn new(source: &'static str) -> Self {
        Self { flags: "(?R-u)", source, compiled: OnceLock::new() }
    }

    /// For traffic: `.` is any byte, and `^` and `$` match at each line.
    pub(crate) const fn binary(source: &'static str) -> Self {
        Self { flags: "(?ms-u)", source, compiled: OnceLock::new() }
    }
}

impl Deref for Pattern {
    type Target = Regex;

    /// Each pattern is written in this crate's source, and a test uses it.
    #[expect(clippy::expect_used)]
    fn deref(&self) -> &Regex {
        let compile = || Regex::new(&[self.flags, self.source].concat()).expect("a valid pattern");
        self.compiled.get_or_init(compile)
    }
}

/// A group's text, or nothing if it took no part or isn't UTF-8.
pub(crate) fn group<'a>(found: &Captures<'a>, name: &str) -> &'a str {
    found.name(name).and_then(|part| str::from_utf8(part.as_bytes()).ok()).unwrap_or_default()
}

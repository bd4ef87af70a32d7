//! Decoding text, and making untrusted text safe to print.

use std::borrow::Cow;

/// Takes UTF-8, or UTF-16 with a byte order mark, and drops the mark. `None` if it is neither.
pub fn decode(bytes: &[u8]) -> Option<Cow<'_, str>> {
    let (text, _, has_errors) = encoding_rs::UTF_8.decode(bytes);
    (!has_errors).then_some(text)
}

/// Replaces the characters that a terminal would obey.
pub fn printable(text: &str) -> String {
    text.replace(is_unprintable, "\u{fffd}")
}

/// Bounds a peer's text, and keeps it on one line, for a log or a database.
pub fn sanitize(text: &str, max_chars: usize) -> String {
    let letters = text.chars().take(max_chars);
    letters.map(|letter| if is_unprintable(letter) { '?' } else { letter }).collect()
}

/// Control characters, and those that change the direction of text.
fn is_unprintable(letter: char) -> bool {
    letter.is_control() || matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

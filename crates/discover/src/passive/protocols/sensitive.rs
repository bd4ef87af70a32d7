//! Noticing secrets and personal data in cleartext. Only their kind is kept.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use qshield_findings::SensitivePattern;
use regex::bytes::Regex;

use crate::pattern::Pattern;

/// Whether a match is the real thing.
type Check = fn(&[u8]) -> bool;
const ANY: Check = |_| true;

const CREDENTIALS: [(&str, &str); 8] = [
    ("authorization-header", r"\n(?i:(proxy-)?authorization|x-api-key|x-auth-token): *[!-~]"),
    (
        "session-cookie",
        r"\n(?i:(set-)?cookie:[^\n]{0,200}(sess|sid|auth|token)[\w.-]{0,20}=[^\s;]{8})",
    ),
    (
        "password",
        r#"(?i:password|passwd|pwd|secret|api_?key|access_token)("\s?:\s?"|=)[^\s&"']{3}"#,
    ),
    // FTP, POP3, SMTP and IMAP; Redis; XMPP.
    (
        "password",
        r"^(?i:pass \S+|auth (plain|login)( \S+)?|[\w.]{1,16} (login \S+ [^\n]+|authenticate plain( \S+)?))\r$",
    ),
    ("password", r"\$4\r\n(?i:auth)\r\n"),
    ("password", r"<auth [^>]{0,200}PLAIN"),
    ("private-key", r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----"),
    (
        "access-token",
        r"eyJ[\w-]{8,}\.eyJ[\w-]{8}|\b(AKIA|ASIA)[A-Z2-7]{16}\b|\bgh[pousr]_[A-Za-z0-9]{36}",
    ),
];
const PERSONAL: [(&str, &str, Check); 4] = [
    ("email-address", r"\w(@|%40)([A-Za-z][A-Za-z0-9-]{1,62}\.)+[A-Za-z]{2,12}\b", ANY),
    (
        "payment-card",
        r"(^|[^\w.-])(4\d{3}|5[1-5]\d\d|3[47]\d\d|6011)([ -]?\d){11,12}\b",
        passes_luhn,
    ),
    ("us-social-security-number", r"(^|[^\w-])[0-8]\d\d-\d\d-\d{4}([^\w-]|\z)", ANY),
    ("iban", r"\b[A-Z]{2}\d\d( ?[A-Z0-9]{4}){3,7}( ?[A-Z0-9]{1,3})?\b", passes_mod_97),
];

pub(crate) struct Detectors(Vec<(String, Regex, Check)>);

impl Detectors {
    pub(crate) fn new(own: &[SensitivePattern]) -> Self {
        static BUILT_IN: LazyLock<Vec<(String, Regex, Check)>> = LazyLock::new(|| {
            let all =
                CREDENTIALS.map(|(kind, pattern)| (kind, pattern, ANY)).into_iter().chain(PERSONAL);
            let compiled = |source| Regex::clone(&Pattern::binary(source));
            all.map(|(kind, source, check)| (kind.to_owned(), compiled(source), check)).collect()
        });
        let own = own.iter().map(|one| (one.kind.clone(), one.regex.clone(), ANY));
        Self(BUILT_IN.iter().cloned().chain(own).collect())
    }

    pub(crate) fn find(&self, bytes: &[u8], kinds: &mut BTreeSet<String>) {
        find(&self.0, bytes, kinds);
    }

    /// For the words before TLS begins, where an address is only a greeting.
    pub(crate) fn find_credentials(&self, bytes: &[u8], kinds: &mut BTreeSet<String>) {
        find(&self.0[..CREDENTIALS.len()], bytes, kinds);
    }

    pub(crate) fn shows_anything(&self, bytes: &[u8]) -> bool {
        let mut kinds = BTreeSet::new();
        self.find(bytes, &mut kinds);
        !kinds.is_empty()
    }
}

fn find(detectors: &[(String, Regex, Check)], bytes: &[u8], kinds: &mut BTreeSet<String>) {
    for (kind, regex, check) in detectors {
        if !kinds.contains(kind) && regex.find_iter(bytes).any(|found| check(found.as_bytes())) {
            kinds.insert(kind.clone());
        }
    }
}

fn passes_luhn(found: &[u8]) -> bool {
    let digits: Vec<u32> = found.iter().filter_map(|byte| char::from(*byte).to_digit(10)).collect();
    let weighed =
        digits.iter().rev().zip([1, 2].into_iter().cycle()).map(|(digit, weight)| digit * weight);
    let length = if digits.first() == Some(&3) { 15 } else { 16 };
    digits.len() == length && weighed.map(|one| one / 10 + one % 10).sum::<u32>() % 10 == 0
}

fn passes_mod_97(found: &[u8]) -> bool {
    let values =
        found[4..].iter().chain(&found[..4]).filter_map(|byte| char::from(*byte).to_digit(36));
    values.fold(0, |rest, value| (rest * if value < 10 { 10 } else { 100 } + value) % 97) == 1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_told_from_what_only_looks_like_them() {
        let detectors = Detectors::new(&[]);
        for (bytes, expected) in [
            ("GET / HTTP/1.1\r\nauthorization: Basic YTpi\r\n", "authorization-header"),
            ("GET / HTTP/1.1\r\nCookie: a=1; JSESSIONID=0123456789\r\n", "session-cookie"),
            ("GET / HTTP/1.1\r\nCookie: theme=dark\r\n", ""),
            ("user=a&password=hunter2", "password"),
            (r#"{"password": "hunter2"}"#, "password"),
            (r#"<input type="password" name="password">"#, ""),
            ("USER a\r\nPASS b\r\n", "password"),
            ("a1 LOGIN joe \"pass word\"\r\n", "password"),
            ("EHLO a\r\nAUTH PLAIN AGEAYg==\r\n", "password"),
            ("250-AUTH PLAIN LOGIN\r\n", ""),
            ("AUTH TLS\r\n", ""),
            ("*2\r\n$4\r\nAUTH\r\n$1\r\nx\r\n", "password"),
            ("-----BEGIN OPENSSH PRIVATE KEY-----", "private-key"),
            ("-----BEGIN PUBLIC KEY-----", ""),
            ("t=eyJhbGciOiJub25lIn0.eyJzdWIiOiJqb2UifQ.", "access-token"),
            ("to=joe%40example.org", "email-address"),
            ("<img src=logo@2x.png>", ""),
            ("card 4111 1111 1111 1111.", "payment-card"),
            ("card=378282246310005", "payment-card"),
            ("order 4111111111111112, x=0.4111111111111111", ""),
            ("ssn: 078-05-1120", "us-social-security-number"),
            ("on 2026-12-25, id 1-078-05-1120", ""),
            ("pay DE89 3704 0044 0532 0130 00 now", "iban"),
            ("DE88370400440532013000", ""),
        ] {
            let mut kinds = BTreeSet::new();
            detectors.find(bytes.as_bytes(), &mut kinds);
            assert_eq!(Vec::from_iter(kinds).join(" "), expected, "{bytes}");
        }
    }
}

//! The names that a listener admits.

use std::str::FromStr;

use qshield_pki::SubjectName;

/// One entry of an allow list.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct AllowedName(Pattern);

#[derive(Clone, Debug, Eq, PartialEq)]
enum Pattern {
    Anyone,
    Nobody,
    Dns(String),
    Uri(String),
    /// Ends in a slash.
    UnderUri(String),
}

impl AllowedName {
    /// An empty list admits everyone, so this stands for one that admits no one.
    pub const NOBODY: Self = Self(Pattern::Nobody);

    pub(crate) fn admits_anyone(&self) -> bool {
        self.0 == Pattern::Anyone
    }

    /// `name` is a DNS or URI name from a verified certificate. A wildcard in it stands for nothing
    /// but itself.
    pub(crate) fn matches(&self, name: &str) -> bool {
        match &self.0 {
            Pattern::Anyone => true,
            Pattern::Nobody => false,
            Pattern::Dns(pattern) => !name.contains(':') && matches_dns(pattern, name),
            Pattern::Uri(uri) => uri == name,
            Pattern::UnderUri(prefix) => name.strip_prefix(prefix).is_some_and(|rest| {
                !rest.contains('%') && rest.split('/').all(|part| !["", ".", ".."].contains(&part))
            }),
        }
    }
}

/// Compares a host name with a pattern, in which a leading `*.` stands for exactly one label.
pub fn matches_dns(pattern: &str, name: &str) -> bool {
    match pattern.strip_prefix("*.") {
        Some(parent) => name
            .split_once('.')
            .is_some_and(|(label, rest)| !label.is_empty() && rest.eq_ignore_ascii_case(parent)),
        None => pattern.eq_ignore_ascii_case(name),
    }
}

impl FromStr for AllowedName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let pattern = match text.parse() {
            _ if text == "*" => Pattern::Anyone,
            Ok(SubjectName::Dns(name)) => Pattern::Dns(name),
            Ok(SubjectName::Uri(uri)) if !uri.contains('*') => Pattern::Uri(uri),
            Ok(SubjectName::Uri(uri))
                if uri.find('*') == Some(uri.len() - 1) && uri.ends_with("/*") =>
            {
                Pattern::UnderUri(uri.trim_end_matches('*').to_owned())
            }
            _ => {
                return Err(format!(
                    "{text:?} isn't a name to allow; give a client certificate's DNS name \
                     (api.example, *.example) or URI (spiffe://example/api, spiffe://example/*)"
                ));
            }
        };
        Ok(Self(pattern))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_no_more_than_they_say() {
        for (pattern, name, expected) in [
            ("API.example", "api.EXAMPLE", true),
            ("api.example", "api.example.evil", false),
            ("api.example", "*.example", false),
            ("*.example", "api.example", true),
            ("*.example", "a.b.example", false),
            ("*.example", "example", false),
            ("*.example", "spiffe://evil/x.example", false),
            ("spiffe://td/a", "spiffe://td/a", true),
            ("spiffe://td/a", "spiffe://td/A", false),
            ("spiffe://td/a", "spiffe://td/ab", false),
            ("spiffe://td/a/*", "spiffe://td/a/b/c", true),
            ("spiffe://td/a/*", "spiffe://td/ab", false),
            ("spiffe://td/a/*", "spiffe://td/a/../b", false),
            ("spiffe://td/a/*", "spiffe://td/a/%2e%2e/b", false),
        ] {
            let allowed: AllowedName = pattern.parse().unwrap();
            assert_eq!(allowed.matches(name), expected, "{pattern} against {name}");
        }
        for bad in ["", "10.0.0.1", "a*.example", "spiffe://*/a", "a, b"] {
            assert!(bad.parse::<AllowedName>().is_err(), "{bad}");
        }
    }
}

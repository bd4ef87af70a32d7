//! Classifying the protocol versions that a setting allows.

use qshield_findings::Use;

use super::Setting;
use crate::files::detection::{AlgorithmInfo, Detection};

const VERSIONS: [&str; 6] = ["SSLv2", "SSLv3", "TLSv1.0", "TLSv1.1", "TLSv1.2", "TLSv1.3"];
const TLS10: usize = 2;
const TLS12: usize = 4;
const TLS13: usize = 5;

/// The newest version that a setting allows, and the oldest that it asks for.
type VersionRange = (usize, Option<usize>);

impl Setting<'_> {
    pub(super) fn classify_versions(&self, name: &str) -> Option<Detection> {
        let first = || self.items().next().and_then(version);
        let has_no_floor = self.is_certain
            && self.items().next().is_some_and(|one| one.eq_ignore_ascii_case("none"));
        let (newest, oldest) = match name.strip_prefix("force-").and_then(version) {
            Some(only) => (only, Some(only)),
            None if name == "no-tlsv13" => (TLS12, None),
            None if self.program == "Postfix" => self.postfix_versions()?,
            None if self.program == "Caddy" => {
                (self.items().nth(1).and_then(version).unwrap_or(TLS13), first())
            }
            None if name.contains("max") => (first()?, None),
            None if name.contains("min") => (TLS13, first().or(has_no_floor.then_some(TLS10))),
            None => self.listed_versions(name)?,
        };
        let is_weak = oldest.unwrap_or(newest) < TLS12;
        let (shown, note) = match newest {
            TLS13 => (oldest.filter(|_| is_weak)?, "it allows a version that is no longer safe"),
            _ => (newest, "only TLS 1.3 has a post-quantum key exchange, and this shuts it out"),
        };
        let is_understood = |item: &&str| version(item).is_some() || is_all(item);
        let understood: Vec<_> = self.items().filter(is_understood).collect();
        let info =
            AlgorithmInfo { is_weak, ..AlgorithmInfo::classical(VERSIONS[shown], Use::Protocol) };
        Some(self.detection(info, &understood).with_note(note))
    }

    fn listed_versions(&self, name: &str) -> Option<VersionRange> {
        let is_apache = name.starts_with("ssl") && self.program == "Apache" && !name.contains(' ');
        // OpenSSL's own command starts from every version.
        let starts_full = !is_apache && !name.ends_with("protocols");
        let (mut allowed, mut named) = ([starts_full; VERSIONS.len()], [false; VERSIONS.len()]);
        for item in self.items() {
            let is_on = !item.starts_with('-');
            let Some(index) = version(item) else {
                if is_all(item) {
                    (allowed, named) = ([is_on; _], [false; _]);
                    // OpenSSL is no longer built with SSL.
                    named[TLS10..].fill(is_on && self.is_certain);
                }
                continue;
            };
            // In Apache, a name with no sign replaces those before it.
            if is_apache && !item.starts_with(['+', '-']) {
                (allowed, named) = ([false; _], [false; _]);
            }
            (allowed[index], named[index]) = (is_on, is_on);
        }
        Some((allowed.iter().rposition(|is| *is)?, named.iter().position(|is| *is)))
    }

    /// A list of only exclusions and bounds starts from every version of TLS.
    fn postfix_versions(&self) -> Option<VersionRange> {
        let items = Vec::from_iter(self.items().filter_map(|item| Some((item, version(item)?))));
        let is_included = |item: &str| !item.starts_with(['!', '<', '>']);
        let starts_full = !items.iter().any(|(item, _)| is_included(item));
        let allows = |index: &usize| {
            let is_listed = items.iter().any(|(item, own)| is_included(item) && own == index);
            let is_barred = items.iter().any(|(item, own)| match item.as_bytes()[0] {
                b'!' => index == own,
                b'>' => index < own,
                b'<' => index > own,
                _ => false,
            });
            !is_barred && (is_listed || (starts_full && *index >= TLS10))
        };
        items.first()?;
        Some(((0..VERSIONS.len()).rfind(allows)?, (0..VERSIONS.len()).find(allows)))
    }
}

fn is_all(item: &str) -> bool {
    item.trim_start_matches(['+', '-']).eq_ignore_ascii_case("all")
}

/// Its place in `VERSIONS`, from any program's spelling.
fn version(item: &str) -> Option<usize> {
    let squeezed = |name: &str| {
        name.to_ascii_lowercase().replace(['+', '-', '.', '_', 'v', '!', '<', '>', '='], "")
    };
    let name = squeezed(item);
    VERSIONS.iter().position(|one| squeezed(one) == name || name == "tls1" && *one == "TLSv1.0")
}

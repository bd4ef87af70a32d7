//! Servers' settings that pin groups or versions. A directive counts in a file of any name, since
//! such files are included, templated and embedded in manifests.

mod directives;
mod groups;
mod unrecognised;
mod versions;

use std::path::Path;

use qshield_findings::{Kind, Status, Use};

use super::detection::{AlgorithmInfo, Detection, Detections};
use super::has_ending;
use crate::pattern::{Pattern, group};
use directives::{DIRECTIVES, HAPROXY_LINE, HAPROXY_OPTION, OPENSSL_SECTION, SSH_1};

const PROSE: &str = "md markdown rst adoc html htm pod po tex patch diff";
const MAX_VALUE_BYTES: usize = 4096;

static COMMENT: Pattern = Pattern::new(r"(?m)(?:^|[ \t;])#.*$");

struct Setting<'a> {
    program: &'a str,
    name: String,
    value: &'a str,
    /// Whether it can be no other program's.
    is_certain: bool,
    /// Whether it is in a file of OpenSSH's server.
    is_for_sshd: bool,
}

pub(super) fn read(path: &Path, text: &[u8], found: &mut Detections) {
    if has_ending(path, PROSE) {
        return;
    }
    let mut blanked = text.to_vec();
    for comment in COMMENT.find_iter(text) {
        let kept = usize::from(text[comment.start()] == b';');
        blanked[comment.start() + kept..comment.end()].fill(b' ');
    }
    let replacement = Some("SSH 2".to_owned());
    let old = AlgorithmInfo { replacement, ..AlgorithmInfo::weak("SSH-1", Use::Protocol) };
    for one in SSH_1.find_iter(&blanked) {
        found
            .push(Detection::new(Kind::Setting, old.clone(), "OpenSSH Protocol 1").at(one.start()));
    }
    let is_openssls = OPENSSL_SECTION.is_match(&blanked);
    let is_for_sshd = path.iter().rev().take(2).any(|part| {
        let part = part.to_string_lossy();
        part.starts_with("sshd_config")
            || part.starts_with("sshd.conf")
            || part.starts_with("opensshserver")
    });
    // What is left once the known directives are blanked out.
    let mut rest = blanked.clone();
    let mut classify = |program, name: &str, value: &str, offset| {
        let name = name.replace(['"', '\''], "").split_whitespace().collect::<Vec<_>>().join(" ");
        let value = &value[..value.floor_char_boundary(MAX_VALUE_BYTES)];
        let is_certain = match program {
            "OpenSSL" => is_openssls,
            other => other != "strongSwan",
        };
        let setting = Setting { program, name, value, is_certain, is_for_sshd };
        found.extend(setting.classify().map(|one| one.at(offset)));
    };
    for (program, pattern) in &DIRECTIVES {
        for one in pattern.captures_iter(&blanked) {
            let (Some(name), value) = (one.name("name"), group(&one, "value")) else { continue };
            // PostgreSQL and Dovecot have directives with nginx's names.
            if *program != "nginx" || !value.starts_with('=') {
                classify(program, group(&one, "name"), value, name.start());
                rest[name.start()..one.get_match().end()].fill(b' ');
            }
        }
    }
    for line in HAPROXY_LINE.find_iter(&blanked) {
        rest[line.range()].fill(b' ');
        for one in HAPROXY_OPTION.captures_iter(line.as_bytes()) {
            match group(&one, "flag") {
                "" => classify("HAProxy", group(&one, "name"), group(&one, "value"), line.start()),
                flag => classify("HAProxy", flag, "", line.start()),
            }
        }
    }
    unrecognised::read(path, &rest, found);
}

impl Setting<'_> {
    fn classify(&self) -> Option<Detection> {
        let name = self.name.to_ascii_lowercase();
        let is_of_groups =
            ["curve", "groups", "ecdh", "kex"].iter().any(|part| name.contains(part));
        let verdict = match self.program {
            "strongSwan" => self.classify_proposals(),
            _ if is_of_groups => self.classify_groups(),
            _ => self.classify_versions(&name),
        };
        let is_templated =
            self.is_certain && ["$", "{{", "<%"].iter().any(|mark| self.value.contains(mark));
        match verdict {
            Some(one) if !is_templated || one.info.status == Status::QuantumSafe => Some(one),
            _ if is_templated => Some(self.unknown("its value comes from a variable")),
            _ => None,
        }
    }

    fn items(&self) -> impl Iterator<Item = &str> {
        let items = self
            .value
            .split(|letter: char| letter.is_whitespace() || ":,/[]\"'\\".contains(letter));
        items
            .map(|item| item.trim_start_matches(['*', '?']))
            .filter(|item| !["", "-"].contains(item))
    }

    /// The evidence has only the names that were understood.
    fn detection(&self, info: AlgorithmInfo, understood: &[&str]) -> Detection {
        let evidence = format!("{} {} {}", self.program, self.name, understood.join(" "));
        Detection::new(Kind::Setting, info, evidence.trim_end())
    }

    fn unknown(&self, reason: &str) -> Detection {
        self.detection(AlgorithmInfo { purpose: Use::KeyExchange, ..AlgorithmInfo::UNKNOWN }, &[])
            .with_note(reason)
    }
}

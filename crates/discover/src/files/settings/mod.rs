//! Servers' settings that pin groups or versions. A directive counts in a file of any name, since
//! such files are included, templated and embedded in manifests.

mod groups;
pub(super) mod resources;
mod rule;
mod rule_set;
mod unrecognised;
mod versions;

use std::cell::LazyCell;
use std::collections::HashSet;
use std::path::Path;

use qshield_findings::{Kind, Status, Use};

use super::detection::{AlgorithmInfo, Detection, Detections};
use super::has_ending;
use crate::pattern::Pattern;
use rule::Sets;

pub(super) use rule::SettingRule;
pub(super) use rule_set::SettingRules;

const PROSE: &str = "md markdown rst adoc html htm pod po tex patch diff";
const MAX_VALUE_BYTES: usize = 4096;
/// Of a path's last parts, which may name the program. Those further up are only where it is kept.
const NAMING_PARTS: usize = 3;

static COMMENT: Pattern = Pattern::new(r"(?m)(?:^|[ \t;])#.*$|^[ \t]*;.*$");
static XML_COMMENT: Pattern = Pattern::new(r"(?s)<!--.*?(?:-->|\z)");
static SSH_1: Pattern = Pattern::new(r"(?m)^[ \t]*Protocol[ \t]+(?:1|1,2|2,1)[ \t]*$");

struct Setting<'a> {
    rule: &'a SettingRule,
    name: &'a str,
    value: &'a str,
    sets: Sets,
    /// Whether it is in a file of OpenSSH's server.
    is_for_sshd: bool,
}

pub(super) fn is_prose(path: &Path) -> bool {
    has_ending(path, PROSE)
}

/// Every other byte keeps its place.
pub(super) fn without_comments(text: &[u8]) -> Vec<u8> {
    let mut blanked = text.to_vec();
    for comment in COMMENT.find_iter(text) {
        // A semicolon may end one of nginx's directives.
        let kept = comment.as_bytes().trim_ascii_start().starts_with(b";");
        blanked[comment.range()].fill(b' ');
        blanked[comment.start()] = if kept { b';' } else { b' ' };
    }
    if text.trim_ascii_start().starts_with(b"<") {
        XML_COMMENT.find_iter(text).for_each(|comment| blanked[comment.range()].fill(b' '));
    }
    blanked
}

pub(super) fn read(path: &Path, text: &[u8], rules: &SettingRules, found: &mut Detections) {
    if is_prose(path) {
        return;
    }
    let blanked = without_comments(text);
    let replacement = Some("SSH 2".to_owned());
    let old = AlgorithmInfo { replacement, ..AlgorithmInfo::weak("SSH-1", Use::Protocol) };
    for one in SSH_1.find_iter(&blanked) {
        found
            .push(Detection::new(Kind::Setting, old.clone(), "OpenSSH Protocol 1").at(one.start()));
    }
    let parts = || path.iter().rev().map(|part| part.to_string_lossy());
    let is_for_sshd = parts().take(2).any(|part| {
        ["sshd_config", "sshd.conf", "opensshserver"].iter().any(|start| part.starts_with(start))
    });
    let context = LazyCell::new(|| {
        let all = parts().take(NAMING_PARTS).chain([String::from_utf8_lossy(text)]);
        Vec::from_iter(all).join("\n").to_ascii_lowercase()
    });
    // What is left once the known directives are blanked out, and where those start.
    let (mut rest, mut taken) = (blanked.clone(), HashSet::new());
    for rule in rules.named_in(&blanked) {
        let applies = LazyCell::new(|| {
            rule.only_with.is_empty() || rule.only_with.iter().any(|word| context.contains(word))
        });
        for directive in rule.directives(&blanked).take_while(|_| *applies) {
            let (name, sets, start) = (&*directive.name, directive.sets, directive.bytes.start);
            let value = &directive.value[..directive.value.floor_char_boundary(MAX_VALUE_BYTES)];
            let setting = Setting { rule, name, value, sets, is_for_sshd };
            let verdict = match value.len() < directive.value.len() && setting.is_understood() {
                true => Some(setting.unknown("its value is over 4 KiB, so not all of it was read")),
                false => setting.classify(),
            };
            // What a rule can't make out is left to the others.
            if (verdict.is_some() || setting.is_understood()) && taken.insert(start) {
                found.extend(verdict.map(|one| one.at(start)));
                rest[directive.bytes].fill(b' ');
            }
        }
    }
    unrecognised::read(path, &rest, found);
}

impl Setting<'_> {
    fn classify(&self) -> Option<Detection> {
        let verdict = match self.sets {
            Sets::IkeProposals => self.classify_proposals(),
            Sets::Groups | Sets::GroupsInAnyOrder | Sets::SshMethods => self.classify_groups(),
            _ => self.classify_versions(),
        };
        let is_templated =
            self.is_certain() && ["$", "{{", "<%"].iter().any(|mark| self.value.contains(mark));
        match (verdict, &self.rule.depends) {
            (Some(_), Some(reason)) => Some(self.unknown(reason)),
            (Some(one), _) if !is_templated || one.info.status == Status::QuantumSafe => Some(one),
            _ if is_templated => Some(self.unknown("its value comes from a variable")),
            _ => None,
        }
    }

    /// Whether it can be no other program's.
    fn is_certain(&self) -> bool {
        !self.rule.is_ambiguous
    }

    fn is_understood(&self) -> bool {
        !self.understood_groups().is_empty() || !self.understood_versions().is_empty()
    }

    fn items(&self) -> impl Iterator<Item = &str> {
        let items = self
            .value
            .split(|letter: char| letter.is_whitespace() || ":,/[]\"'\\".contains(letter));
        items
            .map(|item| item.trim_start_matches(['*', '?']))
            // YAML's marks for a list and for folded text.
            .filter(|item| !["", "-", ">", ">-", "|", "|-"].contains(item))
    }

    /// The evidence has only the names that were understood.
    fn detection(&self, info: AlgorithmInfo, understood: &[&str]) -> Detection {
        let evidence = format!("{} {} {}", self.rule.program, self.name, understood.join(" "));
        Detection::new(Kind::Setting, info, evidence.trim_end())
    }

    fn unknown(&self, reason: &str) -> Detection {
        self.detection(AlgorithmInfo { purpose: Use::KeyExchange, ..AlgorithmInfo::UNKNOWN }, &[])
            .with_note(reason)
    }
}

//! A `[[setting]]` table: how one program writes its directives, and what each one sets.

use std::ops::Range;

use qshield_base::files::FileError;
use qshield_base::toml_file::Table;
use regex::bytes::{Regex, RegexBuilder};

use super::MAX_VALUE_BYTES;
use crate::files::rules::{flag, short_text};
use crate::pattern::Pattern;

/// `name value`, `name = value`, `--name=value`, and a key in YAML, JSON, TOML or an XML tag.
const USUAL_SYNTAX: &str = r#"(?:^|[\s"'{,\[/]|--){name}(?:["']?[ \t]*[=:]|["'],|[ \t])"#;
const MAX_PATTERN_BYTES: usize = 4 << 20;

/// A list in brackets or under its key, or a folded or quoted text.
static DELIMITED_VALUE: Pattern = Pattern::new(
    r#"\A(?:\s*\[[^\]]*|(?:\s+- +["']?[\w.-]+["']?[ \t]*(?m:$))+|[ \t]*(?:[>|][+-]?[ \t]*\r?\n.*|"[^"\n]*|'[^'\n]*))"#,
);
static BARE_VALUE: Pattern = Pattern::new(r#"\A(?:\$\{[^}\n]*\}|\{\{[^}\n]*\}\}|[^\r\n"'}\]])*"#);
/// Where a value with no quotes ends, if another flag or key follows it on its line.
static NEXT_SETTING: Pattern = Pattern::new(r"[ \t,](?:--|[\w.-]+(?:[ \t]*=|:(?:[ \t]|\z)))");

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sets {
    /// In order of preference.
    Groups,
    GroupsInAnyOrder,
    SshMethods,
    IkeProposals,
    /// A list that starts empty.
    Versions,
    /// As OpenSSL's `Protocol` command.
    VersionsFromAll,
    /// As in Apache, where a name with no sign replaces those before it.
    VersionsReplacing,
    /// As in Postfix, with `!`, `>=` and `<=`.
    VersionsExcluding,
    /// The oldest, and perhaps the newest.
    VersionRange,
    MinVersion,
    MaxVersion,
    /// The name is `force-` or `no-` and a version.
    VersionSwitch,
}

const KEYS: [(&str, Sets); 12] = [
    ("groups", Sets::Groups),
    ("groups_in_any_order", Sets::GroupsInAnyOrder),
    ("ssh_methods", Sets::SshMethods),
    ("ike_proposals", Sets::IkeProposals),
    ("versions", Sets::Versions),
    ("versions_from_all", Sets::VersionsFromAll),
    ("versions_replacing", Sets::VersionsReplacing),
    ("versions_excluding", Sets::VersionsExcluding),
    ("version_range", Sets::VersionRange),
    ("min_version", Sets::MinVersion),
    ("max_version", Sets::MaxVersion),
    ("version_switches", Sets::VersionSwitch),
];

pub(in crate::files) struct SettingRule {
    pub(super) program: String,
    /// In lower case. The file's text or path must have one, if there are any.
    pub(super) only_with: Vec<String>,
    /// Whether other programs use these names for other things.
    pub(super) is_ambiguous: bool,
    /// For its groups.
    pub(super) replacement: Option<String>,
    /// Why the file alone doesn't say what its directives do.
    pub(super) depends: Option<String>,
    names: Vec<(String, Sets)>,
    pattern: Regex,
    within: Option<Regex>,
}

/// One use of a directive in a file.
pub(super) struct Directive<'a> {
    /// From its name to the end of its value.
    pub(super) bytes: Range<usize>,
    pub(super) name: String,
    pub(super) value: &'a str,
    pub(super) sets: Sets,
}

impl SettingRule {
    pub(in crate::files) fn read(mut table: Table<'_>) -> Result<Self, FileError> {
        let program = table.one("program", short_text)?;
        let mut names = Vec::new();
        for (key, sets) in KEYS {
            let listed = table.list(key, short_text)?.unwrap_or_default();
            names.extend(listed.iter().map(|name| (plain_name(name), sets)));
        }
        let only_with = table.list("only_with", short_text)?.unwrap_or_default();
        let is_ambiguous = table.one("ambiguous", flag)?.unwrap_or_default();
        let (replacement, depends) =
            (table.one("replacement", short_text)?, table.one("depends", short_text)?);
        let pattern = table.one("pattern", |pattern| match pattern.contains("{name}") {
            true => compiled(pattern, &names),
            false => Err("it needs {name}, which stands for the directive's name".to_owned()),
        })?;
        let within = table.one("within", |pattern| compiled(pattern, &names))?;
        table.finish()?;
        let Some(program) = program.filter(|_| !names.is_empty()) else {
            let problem = "a setting needs `program`, and names under a key such as `groups`";
            return Err(table.error(problem));
        };
        let pattern = pattern.map_or_else(|| compiled(USUAL_SYNTAX, &names), Ok);
        let pattern = pattern.map_err(|problem| table.error(problem))?;
        let only_with = only_with.iter().map(|word| word.to_ascii_lowercase()).collect();
        Ok(Self { program, only_with, is_ambiguous, replacement, depends, names, pattern, within })
    }

    /// A file may have any spacing after these.
    pub(super) fn first_words(&self) -> impl Iterator<Item = &str> {
        self.names.iter().filter_map(|(name, _)| name.split(' ').next())
    }

    pub(super) fn directives<'a>(&'a self, text: &'a [u8]) -> impl Iterator<Item = Directive<'a>> {
        let parts = self.within.iter().flat_map(|one| one.find_iter(text).map(|part| part.range()));
        parts.chain(self.within.is_none().then_some(0..text.len())).flat_map(move |part| {
            let (start, part) = (part.start, &text[part]);
            let mut read_to = 0;
            self.pattern.captures_iter(part).filter_map(move |found| {
                // One inside another's value would have that read again and again.
                let name = found.name("name").filter(|name| name.start() >= read_to)?;
                let value = found.name("value").map(|value| value.range());
                let value = value.or_else(|| value_at(part, found.get_match().end()))?;
                read_to = value.end.max(name.end());
                let bytes = start + name.start()..start + read_to;
                let name = plain_name(str::from_utf8(name.as_bytes()).ok()?);
                let (_, sets) =
                    self.names.iter().find(|(own, _)| own.eq_ignore_ascii_case(&name))?;
                let value = part[value].utf8_chunks().next().map_or("", |chunk| chunk.valid());
                Some(Directive { bytes, name, value, sets: *sets })
            })
        })
    }
}

fn value_at(text: &[u8], start: usize) -> Option<Range<usize>> {
    let rest = &text[start..text.len().min(start + 2 * MAX_VALUE_BYTES)];
    let length = DELIMITED_VALUE.find(rest).map(|value| value.end()).or_else(|| {
        let bare = BARE_VALUE.find(rest)?.as_bytes();
        Some(NEXT_SETTING.find(bare).map_or(bare.len(), |next| next.start()))
    });
    Some(start..start + length?)
}

/// With no quotes, and one space between its words.
fn plain_name(name: &str) -> String {
    Vec::from_iter(name.replace(['"', '\''], "").split_whitespace()).join(" ")
}

fn compiled(pattern: &str, names: &[(String, Sets)]) -> Result<Regex, String> {
    let each = names.iter().map(|(name, _)| regex::escape(name).replace(' ', r#"[ \t]+["']?"#));
    let names = format!("(?<name>{})", Vec::from_iter(each).join("|"));
    let mut builder = RegexBuilder::new(&pattern.replace("{name}", &names));
    builder.unicode(false).crlf(true).multi_line(true).case_insensitive(true);
    builder.size_limit(MAX_PATTERN_BYTES).build().map_err(|error| error.to_string())
}

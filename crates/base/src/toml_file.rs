//! Strict reading of the TOML files that operators write. Each error has its line.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::time::Duration;

use toml::Spanned;
use toml::de::{DeTable, DeValue};
use toml_parser::Source;
use toml_parser::lexer::TokenKind;

use crate::files::{FileError, read_text};

const MAX_FILE_BYTES: u64 = 4 << 20;
/// The parser keeps about 50 bytes for each token, and up to 500 for each entry, however short.
const MAX_TOKENS: usize = 1_000_000;
const MAX_ENTRIES: usize = 200_000;
const MAX_DURATION: Duration = Duration::from_secs(366 * 24 * 60 * 60);

/// A table being read. It learns the valid keys from what is asked of it.
pub struct Table<'a> {
    path: &'a Path,
    text: &'a str,
    start: usize,
    entries: &'a DeTable<'a>,
    known: Vec<&'static str>,
}

/// Reads a file and hands its top table to `interpret`.
pub fn read<T>(
    path: &Path,
    interpret: impl FnOnce(Table<'_>) -> Result<T, FileError>,
) -> Result<T, FileError> {
    parse(path, &read_text(path, MAX_FILE_BYTES)?, interpret)
}

/// As [`read`], for text already in memory.
pub fn parse<T>(
    path: &Path,
    text: &str,
    interpret: impl FnOnce(Table<'_>) -> Result<T, FileError>,
) -> Result<T, FileError> {
    check_size(path, text)?;
    let root = DeTable::parse(text).map_err(|error| {
        let start = error.span().map_or(0, |span| span.start);
        located(path, text, start, format_args!("not valid TOML: {}", error.message()))
    })?;
    let mut table = Table { path, text, start: 0, entries: root.get_ref(), known: Vec::new() };
    table.one("version", |version| match version {
        "1" => Ok(()),
        _ => Err(format!("format {version} needs a newer qshield; this one reads version 1")),
    })?;
    interpret(table)
}

/// Refuses a file that would take the parser hundreds of times its size.
fn check_size(path: &Path, text: &str) -> Result<(), FileError> {
    use TokenKind::{Comma, Dot, Equals, LeftCurlyBracket, LeftSquareBracket};
    let mut entries = 0;
    for (index, token) in Source::new(text).lex().enumerate() {
        let is_entry =
            matches!(token.kind(), Comma | Dot | Equals | LeftCurlyBracket | LeftSquareBracket);
        entries += usize::from(is_entry);
        let limit = if entries > MAX_ENTRIES {
            format!("{MAX_ENTRIES} keys, tables and list items")
        } else if index > MAX_TOKENS {
            format!("{MAX_TOKENS} words, marks and line ends")
        } else {
            continue;
        };
        let problem = format!("the file has over {limit}; shorten it, or split it");
        return Err(located(path, text, token.span().start(), problem));
    }
    Ok(())
}

impl<'a> Table<'a> {
    /// A single value. Numbers and booleans reach `parse` as text, quoted or not.
    pub fn one<T, E: Display>(
        &mut self,
        key: &'static str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Option<T>, FileError> {
        self.get(key).map(|value| self.scalar(key, value, &parse)).transpose()
    }

    /// A list that isn't empty, or a single value in its place.
    pub fn list<T, E: Display>(
        &mut self,
        key: &'static str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Option<Vec<T>>, FileError> {
        let items = self.items(key)?;
        items.map(|all| all.iter().map(|item| self.scalar(key, item, &parse)).collect()).transpose()
    }

    /// The tables under a key, written as `[[key]]`, `[key]` or inline.
    pub fn tables(&mut self, key: &'static str) -> Result<Vec<Self>, FileError> {
        let child = |parent: &Self, item: &'a Spanned<DeValue<'a>>| match item.get_ref() {
            DeValue::Table(entries) => {
                Ok(Self { start: item.span().start, entries, known: Vec::new(), ..*parent })
            }
            _ => Err(parent.error_at(key, "expected a table of keys here")),
        };
        self.items(key)?.unwrap_or_default().iter().map(|item| child(self, item)).collect()
    }

    /// At most one table under a key.
    pub fn table(&mut self, key: &'static str) -> Result<Option<Self>, FileError> {
        let mut tables = self.tables(key)?;
        match tables.len() {
            0 | 1 => Ok(tables.pop()),
            _ => Err(self.error_at(key, "there can be only one of these")),
        }
    }

    /// Refuses any key that wasn't asked for. Call it before complaining of a missing key, which
    /// may only be misspelt.
    pub fn finish(&self) -> Result<(), FileError> {
        let Some(key) = self.entries.keys().find(|key| !self.known.contains(&&**key.get_ref()))
        else {
            return Ok(());
        };
        let hint = suggestion(key.get_ref(), self.known.iter().copied());
        let (name, known) = (key.get_ref().escape_debug(), self.known.join(", "));
        let problem = format!("unknown key `{name}`{hint}; the keys here are {known}");
        Err(located(self.path, self.text, key.span().start, problem))
    }

    /// Makes a path that the file gives relative to the file's folder.
    pub fn resolve(&self, path: &Path) -> PathBuf {
        self.path.parent().unwrap_or(Path::new("")).join(path)
    }

    /// An error at the table's first line.
    pub fn error(&self, problem: impl Display) -> FileError {
        located(self.path, self.text, self.start, problem)
    }

    /// An error at a key's line.
    pub fn error_at(&self, key: &str, problem: impl Display) -> FileError {
        let start = self.entries.get(key).map_or(self.start, |value| value.span().start);
        located(self.path, self.text, start, format_args!("`{key}`: {problem}"))
    }

    fn get(&mut self, key: &'static str) -> Option<&'a Spanned<DeValue<'a>>> {
        self.known.push(key);
        self.entries.get(key)
    }

    fn items(
        &mut self,
        key: &'static str,
    ) -> Result<Option<&'a [Spanned<DeValue<'a>>]>, FileError> {
        let Some(value) = self.get(key) else { return Ok(None) };
        match value.get_ref() {
            DeValue::Array(items) if items.is_empty() => {
                let problem = format!("`{key}` is empty; fill it in, or remove the line");
                Err(located(self.path, self.text, value.span().start, problem))
            }
            DeValue::Array(items) => Ok(Some(items)),
            _ => Ok(Some(std::slice::from_ref(value))),
        }
    }

    fn scalar<T, E: Display>(
        &self,
        key: &str,
        value: &Spanned<DeValue<'_>>,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<T, FileError> {
        let parsed = match value.get_ref() {
            DeValue::String(text) => Ok(parse(text.trim())),
            DeValue::Integer(number) => Ok(parse(&number.to_string())),
            DeValue::Float(number) => Ok(parse(number.as_str())),
            DeValue::Boolean(flag) => Ok(parse(&flag.to_string())),
            other => Err(format!("expected a single value, and found a {}", other.type_str())),
        };
        parsed.and_then(|parsed| parsed.map_err(|error| error.to_string())).map_err(|problem| {
            located(self.path, self.text, value.span().start, format_args!("`{key}`: {problem}"))
        })
    }
}

fn located(path: &Path, text: &str, offset: usize, problem: impl Display) -> FileError {
    let line = 1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
    FileError(format!("{}:{line}: {problem}", path.display()))
}

/// Reads a duration with its unit, such as `250ms` or `1h 30m`.
pub fn duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(duration) if duration <= MAX_DURATION => Ok(duration),
        Ok(_) => Err(format!("{text:?} is too long; a duration is at most 366 days")),
        Err(_) => {
            Err(format!("{text:?} isn't a duration; write it with a unit, such as 30s or 5m"))
        }
    }
}

/// A [`duration`] above zero.
pub fn timeout(text: &str) -> Result<Duration, String> {
    Some(duration(text)?)
        .filter(|time| !time.is_zero())
        .ok_or_else(|| "zero would end every connection at once; give a longer time".to_owned())
}

/// ` (did you mean …?)`, or nothing if no choice is close.
pub fn suggestion<'a>(typed: &str, choices: impl Iterator<Item = &'a str>) -> String {
    let typed = typed.to_lowercase();
    choices
        .map(|choice| (strsim::jaro_winkler(&typed, &choice.to_lowercase()), choice))
        .filter(|(likeness, _)| *likeness > 0.8)
        .max_by(|left, right| left.0.total_cmp(&right.0))
        .map(|(_, choice)| format!(" (did you mean `{choice}`?)"))
        .unwrap_or_default()
}

//! The rules for source code, settings and lock files: the built-in ones, and those that users add.

pub(super) mod vocabulary;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use qshield_base::files::FileError;
use qshield_base::toml_file::{self, Table};
use qshield_crypto::algorithm::{self, same_name};
use qshield_findings::Use;

use super::detection::AlgorithmInfo;
use super::packages::lock_files::Packages;
use super::settings::resources::ResourceRule;
use super::settings::{SettingRule, SettingRules};
use super::source::Language;
use vocabulary::{KnownAlgorithm, Meaning, Vocabulary};

const BUILT_IN: [&str; 3] = [
    include_str!("../../../rules/source.toml"),
    include_str!("../../../rules/settings.toml"),
    include_str!("../../../rules/packages.toml"),
];
const MAX_TEXT_BYTES: usize = 200;

pub struct Rules {
    pub(super) vocabulary: Vocabulary,
    pub(super) packages: Packages,
    pub(super) settings: SettingRules,
    pub(super) resources: Vec<ResourceRule>,
    symbols: HashMap<Language, Symbols>,
}

#[derive(Default)]
pub(super) struct Symbols {
    libraries: Vec<Symbol>,
    rules: Vec<(Symbol, AlgorithmInfo)>,
}

/// A dotted name and all under it or, if it ended in `*`, all that begins with it.
struct Symbol {
    start: String,
    is_open: bool,
}

impl Rules {
    /// A later file wins over an earlier one, and each over the built-in rules.
    pub fn load(paths: &[PathBuf]) -> Result<Self, FileError> {
        let symbols = Language::ALL.map(|language| (language, Symbols::default())).into();
        let (vocabulary, packages, settings, resources) = Default::default();
        let mut rules = Self { vocabulary, packages, settings, resources, symbols };
        for row in algorithm::all().filter(|row| row.is_quantum_safe()) {
            let known = KnownAlgorithm { info: AlgorithmInfo::of(row), covers: Vec::new() };
            rules.vocabulary.add_algorithm(known, &[row.name().to_owned()], &[]);
        }
        for text in BUILT_IN {
            toml_file::parse(Path::new("built-in rules"), text, |table| rules.add(table))?;
        }
        for path in paths {
            toml_file::read(path, |table| rules.add(table))?;
        }
        Ok(rules)
    }

    pub(super) fn symbols(&self, language: Language) -> &Symbols {
        &self.symbols[&language]
    }

    fn add(&mut self, mut file: Table<'_>) -> Result<(), FileError> {
        let words = file.table("words")?;
        let (algorithms, libraries) = (file.tables("algorithm")?, file.tables("library")?);
        let (rules, packages) = (file.tables("rule")?, file.tables("package")?);
        let (settings, resources) = (file.tables("setting")?, file.tables("resource")?);
        file.finish()?;
        let settings = settings.into_iter().map(SettingRule::read).collect::<Result<_, _>>()?;
        self.settings.extend(settings).map_err(|error| file.error(error))?;
        for table in resources {
            self.resources.push(ResourceRule::read(table)?);
        }
        words.into_iter().try_for_each(|table| self.add_words(table))?;
        algorithms.into_iter().try_for_each(|table| self.add_algorithm(table))?;
        libraries.into_iter().try_for_each(|table| self.add_library(table))?;
        rules.into_iter().try_for_each(|table| self.add_rule(table))?;
        packages.into_iter().try_for_each(|table| self.packages.add(table))
    }

    fn add_words(&mut self, mut table: Table<'_>) -> Result<(), FileError> {
        for (key, meaning) in [
            ("signature", Meaning::Purpose(Use::Signature)),
            ("key_exchange", Meaning::Purpose(Use::KeyExchange)),
            ("keyed", Meaning::Keyed),
            ("negating", Meaning::Negating),
            ("other", Meaning::Other),
        ] {
            table
                .list(key, word)?
                .iter()
                .flatten()
                .for_each(|one| self.vocabulary.add(one, meaning));
        }
        table.finish()
    }

    fn add_algorithm(&mut self, mut table: Table<'_>) -> Result<(), FileError> {
        let (name, purpose) = (table.one("name", word)?, table.one("use", purpose)?);
        let is_safe = table.one("quantum_safe", flag)?.unwrap_or_default();
        let is_weak = table.one("weak", flag)?.unwrap_or_default();
        let words = table.list("words", word)?.unwrap_or_default();
        let library_words = table.list("library_words", word)?.unwrap_or_default();
        let covers = table.list("covers", word)?.unwrap_or_default();
        let replacement = table.one("replacement", short_text)?;
        table.finish()?;
        let (Some(name), Some(purpose)) = (name, purpose) else {
            return Err(table.error("an algorithm needs `name` and `use`"));
        };
        let info = match (is_safe, is_weak) {
            (true, true) => return Err(table.error("it can't be both `quantum_safe` and `weak`")),
            (true, false) => AlgorithmInfo::quantum_safe(&name, purpose),
            (false, _) => AlgorithmInfo::classical(&name, purpose),
        };
        let known = KnownAlgorithm { info: AlgorithmInfo { is_weak, replacement, ..info }, covers };
        self.vocabulary.add_algorithm(known, &words, &library_words);
        Ok(())
    }

    fn add_library(&mut self, mut table: Table<'_>) -> Result<(), FileError> {
        let language = table.one("language", Language::named)?;
        let names = table.list("names", Symbol::parse)?;
        table.finish()?;
        let (Some(language), Some(names)) = (language, names) else {
            return Err(table.error("a library needs `language` and `names`"));
        };
        self.symbols.entry(language).or_default().libraries.extend(names);
        Ok(())
    }

    fn add_rule(&mut self, mut table: Table<'_>) -> Result<(), FileError> {
        let language = table.one("language", Language::named)?;
        let symbols = table.list("symbols", Symbol::parse)?;
        let info = table.one("algorithm", |name| self.algorithm(name))?;
        let (purpose, replacement) =
            (table.one("use", purpose)?, table.one("replacement", short_text)?);
        table.finish()?;
        let (Some(language), Some(symbols), Some(mut info)) = (language, symbols, info) else {
            return Err(table.error("a rule needs `language`, `symbols` and `algorithm`"));
        };
        info.purpose = purpose.unwrap_or(info.purpose);
        info.replacement = replacement.or(info.replacement);
        let rules = &mut self.symbols.entry(language).or_default().rules;
        rules.extend(symbols.into_iter().map(|symbol| (symbol, info.clone())));
        Ok(())
    }

    fn algorithm(&self, name: &str) -> Result<AlgorithmInfo, String> {
        let known = self.vocabulary.algorithm(name).map(|known| known.info.clone());
        known.or_else(|| algorithm::by_name(name).map(AlgorithmInfo::of)).ok_or_else(|| {
            let hint = toml_file::suggestion(name, self.vocabulary.names());
            format!("{name:?} isn't a known algorithm{hint}; describe a new one in [[algorithm]]")
        })
    }
}

impl Symbols {
    /// `name` is dotted.
    pub(super) fn is_library(&self, name: &str) -> bool {
        self.libraries.iter().any(|symbol| symbol.fits(name))
    }

    pub(super) fn rule_for(&self, name: &str) -> Option<&AlgorithmInfo> {
        self.rules.iter().rev().find(|(symbol, _)| symbol.fits(name)).map(|(_, info)| info)
    }
}

impl Symbol {
    fn parse(text: &str) -> Result<Self, String> {
        let text = short_text(text)?;
        let start = text.strip_suffix("()").unwrap_or(&text).trim_end_matches('*');
        if start.is_empty() || start.contains(['*', '(', ' ']) {
            return Err(format!("{text:?} isn't a name such as `acme.keys.seal` or `acme_seal_*`"));
        }
        Ok(Self { start: dotted(start.trim_start_matches("node:")), is_open: text.ends_with('*') })
    }

    fn fits(&self, name: &str) -> bool {
        name.as_bytes().first() == self.start.as_bytes().first()
            && name
                .strip_prefix(&self.start)
                .is_some_and(|rest| self.is_open || rest.is_empty() || rest.starts_with('.'))
    }
}

/// One spelling for the paths of every language.
pub(super) fn dotted(name: &str) -> String {
    let mut dotted = String::with_capacity(name.len());
    for letter in name.chars() {
        match letter {
            '.' | ':' | '/' | '?' if dotted.ends_with('.') => {}
            '.' | ':' | '/' | '?' => dotted.push('.'),
            _ => dotted.push(letter),
        }
    }
    dotted
}

pub(super) fn short_text(text: &str) -> Result<String, String> {
    match text.trim() {
        "" => Err("it is empty".to_owned()),
        text if text.len() > MAX_TEXT_BYTES => Err(format!("it is over {MAX_TEXT_BYTES} bytes")),
        text => Ok(text.to_owned()),
    }
}

fn word(text: &str) -> Result<String, String> {
    match text.is_ascii() && text.contains(|letter: char| letter.is_ascii_alphabetic()) {
        true => short_text(text),
        false => Err(format!("{text:?} isn't a word in ASCII letters and digits")),
    }
}

pub(super) fn flag(text: &str) -> Result<bool, &'static str> {
    text.to_ascii_lowercase().parse().map_err(|_| "write true or false")
}

fn purpose(text: &str) -> Result<Use, String> {
    let all = [Use::KeyExchange, Use::Signature, Use::PublicKey, Use::Hash, Use::Cipher];
    all.into_iter()
        .find(|one| same_name(one.name(), &text.replace(' ', "")))
        .ok_or_else(|| format!("{text:?} isn't one of {}", all.map(Use::name).join(", ")))
}

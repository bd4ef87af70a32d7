//! The algorithms that a compiled Java class names, in its constant pool.

use std::collections::HashSet;

use qshield_findings::{Kind, text};

use crate::files::Rules;
use crate::files::detection::{Detection, Detections};
use crate::files::rules::dotted;
use crate::files::source::{Language, strings};
use crate::wire::ByteReader;

/// A Mach-O universal binary has the same magic, and then a small count in place of a version.
pub(in crate::files) fn is_one(head: &[u8]) -> bool {
    matches!(head, [0xca, 0xfe, 0xba, 0xbe, _, _, 0, 45..=255, ..])
}

/// Nothing if the class is damaged.
pub(in crate::files) fn read(bytes: &[u8], rules: &Rules) -> Option<Detections> {
    let Pool { classes, strings } = Pool::read(bytes)?;
    let symbols = rules.symbols(Language::Java);
    let classes = classes.into_iter().map(|name| dotted(&String::from_utf8_lossy(name)));
    let from_libraries = Vec::from_iter(classes.filter(|name| symbols.is_library(name)));
    let mut named = Vec::new();
    for name in &from_libraries {
        let by_words = || rules.vocabulary.read(name.as_bytes()).algorithms(true);
        let all = symbols.rule_for(name).map_or_else(by_words, |info| vec![info.clone()]);
        named.extend(all.into_iter().map(|info| (name.clone(), info)));
    }
    for string in strings {
        let all = strings::algorithms(string, &rules.vocabulary, !from_libraries.is_empty());
        named.extend(all.into_iter().map(|(name, info)| (format!("\"{}\"", text(name)), info)));
    }
    // With no lines to tell them apart, each algorithm is reported once.
    let (mut found, mut seen) = (Detections::default(), HashSet::new());
    named.retain(|(_, info)| seen.insert((info.name.clone(), info.purpose.name(), info.is_weak)));
    found.extend(named.into_iter().map(|(name, info)| Detection::new(Kind::Code, info, name)));
    Some(found)
}

struct Pool<'a> {
    /// Those that it refers to.
    classes: Vec<&'a [u8]>,
    strings: Vec<&'a [u8]>,
}

impl<'a> Pool<'a> {
    /// The tags are those of the Java Virtual Machine Specification, 4.4.
    fn read(bytes: &'a [u8]) -> Option<Self> {
        let mut reader = ByteReader(bytes.get(8..)?);
        let count = reader.number(2)?;
        let (mut texts, mut classes, mut strings) = (vec![None], Vec::new(), Vec::new());
        while texts.len() < count {
            let mut text = None;
            match reader.u8()? {
                1 => text = Some(reader.sized(2)?.0),
                7 => classes.push(reader.number(2)?),
                8 => strings.push(reader.number(2)?),
                16 | 19 | 20 => _ = reader.take(2)?,
                15 => _ = reader.take(3)?,
                3 | 4 | 9..=12 | 17 | 18 => _ = reader.take(4)?,
                // A long or a double takes two places.
                5 | 6 => texts.push(reader.take(8).map(|_| None)?),
                _ => return None,
            }
            texts.push(text);
        }
        // Taking each text once keeps the work within the file's size.
        let mut resolve = |all: Vec<usize>| {
            Vec::from_iter(all.into_iter().filter_map(|index| texts.get_mut(index)?.take()))
        };
        Some(Self { strings: resolve(strings), classes: resolve(classes) })
    }
}

//! Finding the names of algorithms in an identifier or a string, however it is spelled.

use std::collections::HashMap;

use qshield_crypto::algorithm::same_name;
use qshield_findings::{Status, Use};

use crate::files::detection::AlgorithmInfo;

const MAX_NUMBER_DIGITS: usize = 4;

#[derive(Default)]
pub(in crate::files) struct Vocabulary {
    algorithms: Vec<KnownAlgorithm>,
    /// Every start of a word, with a meaning if it is a word itself.
    starts: HashMap<Vec<u8>, Option<Meaning>>,
}

pub(in crate::files) struct KnownAlgorithm {
    pub(in crate::files) info: AlgorithmInfo,
    /// Looser names that say nothing more beside this one.
    pub(in crate::files) covers: Vec<String>,
}

#[derive(Clone, Copy)]
pub(in crate::files) enum Meaning {
    Algorithm { index: usize, needs_library: bool },
    Purpose(Use),
    Keyed,
    Negating,
    Other,
}

/// What the words of one name say.
pub(in crate::files) struct WordMatch<'a> {
    certain: Vec<&'a KnownAlgorithm>,
    /// Short words, which mean other things outside a crypto library.
    ambiguous: Vec<&'a KnownAlgorithm>,
    purpose: Option<Use>,
    is_keyed: bool,
    /// It is made of known words and small numbers alone.
    pub(in crate::files) is_whole: bool,
}

/// A name in lower case with no separators, and where its parts begin and end.
struct Parts {
    letters: Vec<u8>,
    may_start: Vec<bool>,
    may_end: Vec<bool>,
}

impl Vocabulary {
    pub(in crate::files) fn add_algorithm(
        &mut self,
        known: KnownAlgorithm,
        words: &[String],
        ambiguous: &[String],
    ) {
        let index = self.algorithms.len();
        self.algorithms.push(known);
        for (words, needs_library) in [(words, false), (ambiguous, true)] {
            words
                .iter()
                .for_each(|word| self.add(word, Meaning::Algorithm { index, needs_library }));
        }
    }

    pub(in crate::files) fn add(&mut self, word: &str, meaning: Meaning) {
        let letters = Parts::of(word.as_bytes()).letters;
        for length in 1..letters.len() {
            self.starts.entry(letters[..length].to_vec()).or_default();
        }
        self.starts.insert(letters, Some(meaning));
    }

    pub(in crate::files) fn algorithm(&self, name: &str) -> Option<&KnownAlgorithm> {
        self.algorithms.iter().find(|known| known.is_named(name))
    }

    pub(in crate::files) fn names(&self) -> impl Iterator<Item = &str> {
        self.algorithms.iter().filter_map(|known| known.info.name.as_deref())
    }

    /// Takes the longest word at each place, so that `ML_DSA` isn't DSA.
    pub(in crate::files) fn read(&self, name: &[u8]) -> WordMatch<'_> {
        let parts = Parts::of(name);
        let (certain, ambiguous) = (Vec::new(), Vec::new());
        let mut matched =
            WordMatch { certain, ambiguous, purpose: None, is_keyed: false, is_whole: true };
        let (mut start, mut negated) = (0, None);
        while start < parts.letters.len() {
            let Some((end, meaning)) = self.longest_word(&parts, start) else {
                let length = parts.may_start[start + 1..].iter().take_while(|is| !**is).count() + 1;
                matched.is_whole &=
                    parts.letters[start].is_ascii_digit() && length <= MAX_NUMBER_DIGITS;
                start += length;
                continue;
            };
            match meaning {
                Meaning::Negating => negated = Some(end),
                _ if negated == Some(start) => {}
                Meaning::Algorithm { index, needs_library: false } => {
                    matched.certain.push(&self.algorithms[index]);
                }
                Meaning::Algorithm { index, .. } => matched.ambiguous.push(&self.algorithms[index]),
                Meaning::Purpose(Use::Signature) if matched.purpose.is_some() => {}
                Meaning::Purpose(purpose) => matched.purpose = Some(purpose),
                Meaning::Keyed => matched.is_keyed = true,
                Meaning::Other => {}
            }
            start = end;
        }
        // Java and the names of TLS suites say SHA for SHA-1.
        if name == b"SHA" || name.ends_with(b"-SHA") || name.ends_with(b"_SHA") {
            matched.ambiguous.extend(self.algorithm("SHA-1"));
        }
        matched
    }

    fn longest_word(&self, parts: &Parts, start: usize) -> Option<(usize, Meaning)> {
        let ends = (start + 1..=parts.letters.len()).filter(|end| parts.may_end[*end]);
        ends.map_while(|end| Some((end, *self.starts.get(&parts.letters[start..end])?)))
            .filter_map(|(end, meaning)| Some((end, meaning?)))
            .last()
    }
}

impl KnownAlgorithm {
    fn is_named(&self, name: &str) -> bool {
        self.info.name.as_deref().is_some_and(|own| same_name(own, name))
    }

    fn supersedes(&self, other: &Self) -> bool {
        let length = |known: &Self| known.info.name.as_ref().map_or(0, String::len);
        match (self.info.status, other.info.status) {
            (Status::QuantumSafe, Status::QuantumSafe) => length(self) > length(other),
            // The classical half of a hybrid.
            (Status::QuantumSafe, _) => !other.info.is_weak,
            _ if self.info.name == other.info.name => {
                other.info.purpose == Use::PublicKey && self.info.purpose != Use::PublicKey
            }
            _ => self.covers.iter().any(|name| other.is_named(name)),
        }
    }
}

impl WordMatch<'_> {
    pub(in crate::files) fn is_certain(&self) -> bool {
        !self.certain.is_empty()
    }

    pub(in crate::files) fn names_any(&self) -> bool {
        self.is_certain() || !self.ambiguous.is_empty()
    }

    pub(in crate::files) fn algorithms(&self, is_in_library: bool) -> Vec<AlgorithmInfo> {
        let ambiguous = self.ambiguous.iter().filter(|_| is_in_library);
        let all = self.certain.iter().chain(ambiguous);
        let needed = all.clone().filter(|one| !all.clone().any(|other| other.supersedes(one)));
        needed
            .map(|known| {
                let mut info = known.info.clone().used_for(self.purpose.unwrap_or(Use::PublicKey));
                info.is_weak &= !(self.is_keyed && info.purpose == Use::Hash);
                info
            })
            .collect()
    }
}

impl Parts {
    fn of(name: &[u8]) -> Self {
        let mut parts = Self { letters: Vec::new(), may_start: Vec::new(), may_end: Vec::new() };
        let (mut before, mut capitals) = (b' ', 0);
        for (index, &byte) in name.iter().enumerate() {
            if byte.is_ascii_alphanumeric() {
                let starts_a_word = name.get(index + 1).is_some_and(u8::is_ascii_lowercase);
                let is_start = !before.is_ascii_alphanumeric()
                    || before.is_ascii_digit() != byte.is_ascii_digit()
                    || byte.is_ascii_uppercase() && (before.is_ascii_lowercase() || starts_a_word);
                parts.letters.push(byte.to_ascii_lowercase());
                parts.may_start.push(is_start);
                // As in `RSAkey`.
                parts.may_end.push(is_start || capitals >= 3 && byte.is_ascii_lowercase());
            }
            capitals = if byte.is_ascii_uppercase() { capitals + 1 } else { 0 };
            before = byte;
        }
        parts.may_end.push(true);
        parts
    }
}

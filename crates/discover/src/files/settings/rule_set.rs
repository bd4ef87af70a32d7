//! All `[[setting]]` tables, with one search that rules out most of them for a file.

use aho_corasick::{AhoCorasick, AhoCorasickKind, BuildError};

use super::rule::SettingRule;

#[derive(Default)]
pub(in crate::files) struct SettingRules {
    rules: Vec<SettingRule>,
    /// Finds the first word of each directive's name.
    words: Option<AhoCorasick>,
    /// The rule that each of those words is from.
    owners: Vec<usize>,
}

impl SettingRules {
    pub(in crate::files) fn extend(&mut self, more: Vec<SettingRule>) -> Result<(), BuildError> {
        if more.is_empty() {
            return Ok(());
        }
        self.rules.extend(more);
        let rules = self.rules.iter().enumerate();
        let words = rules.flat_map(|(owner, rule)| rule.first_words().map(move |one| (owner, one)));
        let (owners, words): (Vec<_>, Vec<_>) = words.unzip();
        let mut builder = AhoCorasick::builder();
        builder.ascii_case_insensitive(true).kind(Some(AhoCorasickKind::DFA));
        (self.words, self.owners) = (Some(builder.build(words)?), owners);
        Ok(())
    }

    /// Those that may have a directive in `text`, the latest first.
    pub(super) fn named_in(&self, text: &[u8]) -> impl Iterator<Item = &SettingRule> + use<'_> {
        let mut is_named = vec![false; self.rules.len()];
        for word in self.words.iter().flat_map(|words| words.find_overlapping_iter(text)) {
            is_named[self.owners[word.pattern()]] = true;
        }
        self.rules
            .iter()
            .zip(is_named)
            .rev()
            .filter_map(|(rule, is_named)| is_named.then_some(rule))
    }
}

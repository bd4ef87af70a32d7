//! Comments that turn findings off.

use std::collections::HashMap;

use qshield_crypto::algorithm::same_name;
use qshield_findings::FileFinding;

use crate::files::Lines;
use crate::pattern::{Pattern, group};

static MARK: Pattern = Pattern::new(
    r"(?m)(?<alone>^[ \t]*)?(?:#+|//+|/?\*+|;+|<!--)[ \t]*(?i:qshield: ?ignore(?<file>-file)?)(?:[ \t]*\[(?<only>[^\]\n]{0,200})\]|[ \t]*$|[ \t:,]+[^\[ \t])",
);

/// The algorithms that each mark lists, by the line that it is for. Line 0 is the whole file.
pub(in crate::files) struct Suppressions<'a>(HashMap<usize, Vec<Option<&'a str>>>);

const MAX_MARKS_FOR_A_LINE: usize = 16;

impl<'a> Suppressions<'a> {
    pub(in crate::files) fn in_text(text: &'a [u8]) -> Self {
        let (mut marks, mut lines) = (HashMap::<_, Vec<_>>::new(), Lines::of(text));
        for mark in MARK.captures_iter(text) {
            let own_line = lines.at(mark.get_match().start());
            let line = match (mark.name("file"), mark.name("alone")) {
                (Some(_), Some(_)) => 0,
                // Such as a string that speaks of it.
                (Some(_), None) => continue,
                (None, Some(_)) => own_line + 1,
                (None, None) => own_line,
            };
            let lists = marks.entry(line).or_default();
            if lists.len() < MAX_MARKS_FOR_A_LINE {
                lists.push(mark.name("only").map(|_| group(&mark, "only")));
            }
        }
        Self(marks)
    }

    pub(in crate::files) fn cover(&self, file: &FileFinding) -> bool {
        let is_listed = |list: &str| {
            let mut names = list.split([',', ' ']);
            file.algorithm.as_ref().is_some_and(|own| names.any(|name| same_name(name, own)))
        };
        let lines = [0].into_iter().chain(file.line);
        lines.filter_map(|line| self.0.get(&line)).flatten().any(|list| list.is_none_or(is_listed))
    }
}

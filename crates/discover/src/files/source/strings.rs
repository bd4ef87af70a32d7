//! Telling the standard name of an algorithm from a message that only mentions one.

use qshield_crypto::algorithm;
use qshield_findings::algorithms::is_quantum_safe;

use crate::files::detection::AlgorithmInfo;
use crate::files::rules::vocabulary::{Vocabulary, WordMatch};
use crate::pattern::Pattern;

static ITEM: Pattern = Pattern::new(r"\A\+?[A-Za-z0-9][\w./@+-]{0,79}\z");
/// XML Signature's identifiers, and the labels of PEM.
static WRAPPED: Pattern = Pattern::new(
    r"\Ahttps?://www\.w3\.org/[\w/.-]+#([\w-]+)\z|\A(?:-*BEGIN )?(\w+) (?:(?:PRIVATE|PUBLIC) KEY|PARAMETERS)-*\z",
);

/// Each algorithm that the string names, with the part that names it. Those parts are made of known
/// words, so they hold no secret.
pub(in crate::files) fn algorithms<'a>(
    string: &'a [u8],
    vocabulary: &Vocabulary,
    is_crypto_code: bool,
) -> Vec<(&'a [u8], AlgorithmInfo)> {
    if string.first().is_some_and(u8::is_ascii_digit)
        && let Some(row) = str::from_utf8(string).ok().and_then(algorithm::by_oid)
    {
        return vec![(string, AlgorithmInfo::of(row))];
    }
    let wrapped = WRAPPED.captures(string).and_then(|parts| parts.get(1).or(parts.get(2)));
    let list = wrapped.map_or(string, |part| part.as_bytes());
    // OpenSSL puts a slash between groups too, but Java puts one inside a cipher's name.
    let is_hybrid = |part: &[u8]| str::from_utf8(part).is_ok_and(is_quantum_safe);
    let has_hybrid =
        list.contains(&b'/') && list.split(|byte| b":/ ".contains(byte)).any(is_hybrid);
    let separators = if has_hybrid { &b":, /"[..] } else { b":, " };
    let items: Vec<_> =
        list.split(|byte| separators.contains(byte)).filter(|item| !item.is_empty()).collect();
    // "MD5: " and "RSA " start messages.
    if items.len() == 1 && items[0] != list {
        return Vec::new();
    }
    let is_prose = list.contains(&b' ');
    // In OpenSSL's lists, these turn an algorithm off.
    let wanted = items.into_iter().filter(|item| !b"!-".contains(&item[0]));
    let mut named: Vec<(&[u8], WordMatch<'_>)> = Vec::new();
    let mut unknown_items = 0;
    for item in wanted {
        match ITEM.is_match(item).then(|| vocabulary.read(item)).filter(|one| one.is_whole) {
            Some(one) if !is_prose || one.names_any() || item.contains(&b'-') => {
                named.push((item, one))
            }
            _ if is_prose => return Vec::new(),
            _ => unknown_items += 1,
        }
    }
    if unknown_items >= named.len() {
        return Vec::new();
    }
    let is_certain =
        is_crypto_code || wrapped.is_some() || named.iter().any(|(_, one)| one.is_certain());
    let each = |(item, one): &(&'a [u8], WordMatch<'_>)| {
        one.algorithms(is_certain).into_iter().map(|info| (*item, info)).collect::<Vec<_>>()
    };
    named.iter().flat_map(each).collect()
}

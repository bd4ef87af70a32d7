//! The algorithms that source code uses, by what its names resolve to and by its strings.

pub(super) mod class_file;
mod imports;
mod language;
mod outline;
pub(super) mod strings;

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use qshield_findings::{Kind, Status, Use, text as shortened};
use tree_sitter::{ParseOptions, ParseState, Parser, Tree};

use super::Lines;
use super::detection::{AlgorithmInfo, Detection, Detections};
use super::rules::{Rules, Symbols, dotted};
use crate::pattern::Pattern;
use outline::{Reference, SourceOutline, Span};

pub(super) use language::{Grammar, Language};

/// A syntax tree can take 240 times its source's size.
pub(super) const MAX_SOURCE_BYTES: usize = 1 << 20;
const LARGE_SOURCE_BYTES: usize = 256 << 10;
/// Recovery from errors can be very slow on what isn't code at all.
const MAX_PARSE_TIME: Duration = Duration::from_secs(20);

static ONE_LARGE_TREE: Mutex<()> = Mutex::new(());
static GAP: Pattern = Pattern::new(r"\s+|//.*|#.*|(?s:/\*.*?\*/)");
static DIRECTIVE: Pattern = Pattern::new(r"(?m)^[ \t]*#[ \t]*[a-z]+\b.*");
static NOT_FOR_SECURITY: Pattern = Pattern::new(r"\A[^\n]*usedforsecurity\s*=\s*False");

struct Resolver<'a> {
    text: &'a [u8],
    language: Language,
    rules: &'a Rules,
    symbols: &'a Symbols,
    outline: &'a SourceOutline<'a>,
    has_library_wildcard: bool,
    /// So that a string such as "EC" in it is an algorithm.
    is_crypto_code: bool,
    found: Detections,
}

pub(super) fn read(
    text: &[u8],
    grammar: &Grammar,
    rules: &Rules,
    found: &mut Detections,
) -> Result<(), &'static str> {
    let text = &for_parser(text, grammar.language);
    let _turn = (text.len() > LARGE_SOURCE_BYTES).then(|| ONE_LARGE_TREE.lock());
    let tree = parse(text, grammar).ok_or("its code was skipped, since parsing took over 20 s")?;
    let outline = SourceOutline::of(&tree, text, grammar);
    drop(tree);
    let mut resolver = Resolver::new(text, grammar.language, rules, &outline);
    resolver.read_names();
    resolver.read_strings();

    let Detections { mut kept, left_out } = resolver.found;
    kept.sort_by_key(|one| one.offset);
    let (mut lines, mut seen) = (Lines::of(text), HashSet::new());
    kept.retain(|one| seen.insert((one.offset.map(|at| lines.at(at)), one.info.name.clone())));
    found.extend(kept);
    found.left_out += left_out;
    Ok(())
}

/// Every name keeps its place.
fn for_parser(text: &[u8], language: Language) -> Vec<u8> {
    // Kotlin's scanner never returns from an annotation that the file's end cuts off.
    let mut prepared = [text, b"\n"].concat();
    // C#'s grammar would skip what stands between `#else` and `#endif`.
    if language == Language::CSharp {
        DIRECTIVE.find_iter(text).for_each(|line| prepared[line.range()].fill(b' '));
    }
    prepared
}

fn parse(text: &[u8], grammar: &Grammar) -> Option<Tree> {
    let (mut parser, started) = (Parser::new(), Instant::now());
    parser.set_language(&grammar.parser).ok()?;
    let mut in_time = |_: &ParseState| match started.elapsed() < MAX_PARSE_TIME {
        true => ControlFlow::Continue(()),
        false => ControlFlow::Break(()),
    };
    let options = ParseOptions::new().progress_callback(&mut in_time);
    parser.parse_with_options(&mut |at, _| text.get(at..).unwrap_or_default(), None, Some(options))
}

impl<'a> Resolver<'a> {
    fn new(
        text: &'a [u8],
        language: Language,
        rules: &'a Rules,
        outline: &'a SourceOutline<'a>,
    ) -> Self {
        let (symbols, imports) = (rules.symbols(language), &outline.imports);
        let is_library = |path: &str| symbols.is_library(&dotted(path));
        let has_library_wildcard = imports.wildcards.iter().any(|path| is_library(path));
        let mut paths =
            imports.aliases.values().map(String::as_str).chain(imports.included.iter().copied());
        let is_crypto_code = has_library_wildcard || paths.any(is_library);
        let found = Detections::default();
        Self {
            text,
            language,
            rules,
            symbols,
            outline,
            has_library_wildcard,
            is_crypto_code,
            found,
        }
    }

    fn read_names(&mut self) {
        let outline = self.outline;
        for (offset, path) in &outline.imports.used {
            for info in self.algorithms(path, true) {
                self.keep(info, path.as_bytes(), *offset, None);
            }
        }
        for reference in &outline.references {
            let Some((name, all)) = self.resolve(reference) else { continue };
            for info in all {
                self.keep(info, name.as_bytes(), reference.span.bytes.start, reference.span.scope);
            }
        }
    }

    fn read_strings(&mut self) {
        let is_public_key = |info: &AlgorithmInfo| !matches!(info.purpose, Use::Hash | Use::Cipher);
        let names_one = |string: &Span<'_>| {
            let named = strings::algorithms(
                &self.text[string.bytes.clone()],
                &self.rules.vocabulary,
                false,
            );
            named.iter().any(|(_, info)| is_public_key(info))
        };
        self.is_crypto_code = self.is_crypto_code
            || self.found.kept.iter().any(|one| is_public_key(&one.info))
            || self.outline.strings.iter().any(names_one);
        for string in &self.outline.strings {
            let text = &self.text[string.bytes.clone()];
            for (name, info) in
                strings::algorithms(text, &self.rules.vocabulary, self.is_crypto_code)
            {
                self.keep(info, &[b"\"", name, b"\""].concat(), string.bytes.start, string.scope);
            }
        }
    }

    /// A reference's full name, and the algorithms in that.
    fn resolve(&mut self, reference: &Reference<'_>) -> Option<(String, Vec<AlgorithmInfo>)> {
        let bytes = &reference.span.bytes;
        let root = str::from_utf8(&self.text[bytes.start..reference.root_end]).ok()?;
        let rest = match &self.text[reference.root_end..bytes.end] {
            [] => String::new(),
            rest => String::from_utf8(GAP.replace_all(rest, &b""[..]).into_owned()).ok()?,
        };
        // In Go a package is never a value, so its name alone is some variable.
        let is_variable = self.language == Language::Go && rest.is_empty();
        if let Some(path) = self.outline.imports.aliases.get(root).filter(|_| !is_variable) {
            let name = format!("{path}{}", rest.strip_prefix(".default").unwrap_or(&rest));
            let all = self.algorithms(&name, true);
            return Some((name, all));
        }
        let name = format!("{root}{rest}");
        let is_path = self.language == Language::Rust && rest.starts_with("::");
        let (is_c_sharp, is_capital) =
            (self.language == Language::CSharp, root.starts_with(char::is_uppercase));
        // An extension method, such as `certificate.GetRSAPrivateKey`.
        let mut members = rest.split('.').filter(|member| is_c_sharp && member.starts_with("Get"));
        if let Some(info) = members.find_map(|member| self.symbols.rule_for(member)) {
            return Some((name, vec![info.clone()]));
        } else if !is_path && self.outline.declared.contains(root.as_bytes()) {
            return None;
        }
        for module in &self.outline.imports.wildcards {
            let name = format!("{module}.{name}");
            if let Some(info) = self.symbols.rule_for(&dotted(&name)) {
                return Some((name, vec![info.clone()]));
            }
        }
        let (is_c, is_library) =
            (self.language == Language::C, self.symbols.is_library(&dotted(&name)));
        // Elsewhere a library's name must have been imported, or is some parameter's.
        let is_global = matches!(self.language, Language::Java | Language::JavaScript);
        let is_outside = is_path
            || is_c && (is_library || reference.is_called && rest.is_empty())
            || is_global && is_library && !rest.is_empty()
            // A C# project may keep its `using` lines in another file.
            || is_c_sharp && is_capital;
        self.is_crypto_code |= is_outside && is_library;
        let mut all = self.algorithms(&name, is_outside);
        if all.is_empty()
            && self.has_library_wildcard
            && (is_capital || reference.is_called && rest.is_empty())
        {
            all = self.rules.vocabulary.read(name.as_bytes()).algorithms(is_capital);
        }
        Some((name, all))
    }

    /// Words count only in a name from outside the file. A rule counts anywhere.
    fn algorithms(&self, name: &str, is_outside: bool) -> Vec<AlgorithmInfo> {
        let dotted = dotted(name);
        match self.symbols.rule_for(&dotted) {
            Some(info) => vec![info.clone()],
            None if is_outside => {
                let (words, is_library) =
                    (&self.rules.vocabulary, self.symbols.is_library(&dotted));
                let read = |name: &str| words.read(name.as_bytes()).algorithms(is_library);
                let is_safe =
                    |all: &[AlgorithmInfo]| all.iter().any(|one| one.status == Status::QuantumSafe);
                let mut all = read(name);
                // `mlkem_compat.rsa_encrypt` is no hybrid.
                if is_safe(&all) {
                    all.extend(
                        dotted.rsplit('.').map(read).take_while(|part| !is_safe(part)).flatten(),
                    );
                }
                all
            }
            None => Vec::new(),
        }
    }

    fn keep(
        &mut self,
        mut info: AlgorithmInfo,
        evidence: &[u8],
        offset: usize,
        scope: Option<&str>,
    ) {
        let ahead = &self.text[offset..self.text.len().min(offset + 200)];
        info.is_weak &= info.purpose != Use::Hash || !NOT_FOR_SECURITY.is_match(ahead);
        // A URL may have a token in it.
        let is_url = evidence.windows(3).any(|part| part == b"://") && !evidence.starts_with(b"\"");
        let evidence = if is_url { b"a module from a URL" } else { evidence };
        let detection = Detection::new(Kind::Code, info, shortened(evidence)).at(offset);
        self.found
            .push(Detection { scope: scope.map(|name| shortened(name.as_bytes())), ..detection });
    }
}

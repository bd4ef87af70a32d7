//! The keys that Terraform and cert-manager are told to make. Templates aren't valid HCL or YAML, so
//! this goes by patterns.

use std::ops::Range;
use std::path::Path;

use qshield_base::files::FileError;
use qshield_base::toml_file::Table;
use qshield_findings::{Kind, Status, Use};

use crate::files::detection::{AlgorithmInfo, Detection, Detections};
use crate::files::rules::{Rules, short_text};
use crate::files::{has_ending, settings};
use crate::pattern::{Pattern, group};

const FOR_CERT_MANAGER: &str =
    "ML-DSA, once cert-manager and this certificate's clients support it";

static SLASH_COMMENT: Pattern =
    Pattern::new(r#"(?s)"(?:[^"\\\n]|\\.)*"?|(?<comment>//[^\n]*|/\*.*?(?:\*/|\z))"#);
/// The start of a block at the top of a Terraform file.
static BLOCK: Pattern = Pattern::new(concat!(
    r#"(?m)^[ \t]*(?:(?:resource|ephemeral)[ \t]+"?(?<type>[\w-]+)"?[ \t]+"?(?<name>[\w-]{1,100})"?"#,
    r#"|(?:data|module|variable|output|provider)[ \t]+["\w][^{\n]*|locals)[ \t]*\{"#,
));
/// In HCL, YAML or JSON.
static ATTRIBUTE: Pattern = Pattern::new(
    r#"(?<name>[\w./-]+)["']?[ \t]*[=:][ \t]*(?:"(?<quoted>[^"\n]*)"|'(?<single>[^'\n]*)'|(?<bare>\{\{|[\w.$-]+[ \t]*[?(]?))"#,
);
static REFERENCE: Pattern = Pattern::new(r"\b(?<type>[a-z]\w+)\.[\w-]+");
static DOCUMENT_START: Pattern = Pattern::new(r"(?m)^---");
static CERT_MANAGER: Pattern = Pattern::new(r"cert-manager\.io/");
/// A Certificate, or the annotation that makes one for an Ingress or a Gateway.
static CERTIFICATE: Pattern = Pattern::new(
    r#"\bkind["']?[ \t]*[=:][ \t]*["']?Certificate\b|(?<annotation>cert-manager\.io/(?:cluster-)?issuer["']?[ \t]*[=:])"#,
);
static SYMMETRIC: Pattern = Pattern::new(r"(?i)symmetric|hmac|cmac|aes|chacha|\Aoct\b");
static MODULUS: Pattern = Pattern::new(r"\d{3,5}");

/// A `[[resource]]` table: the attributes that say what key a Terraform resource makes.
#[derive(Default)]
pub(in crate::files) struct ResourceRule {
    types: Vec<String>,
    algorithm: Vec<String>,
    size: Vec<String>,
    purpose: Vec<String>,
    default: Option<String>,
    /// With one of these it takes a key from elsewhere.
    no_default_with: Vec<String>,
    replacement: Option<String>,
}

struct Attribute<'a> {
    name: &'a str,
    /// Nothing if it is computed.
    value: Option<&'a str>,
    offset: usize,
}

/// Gives the text with Terraform's comments and known resources blanked out, if it is Terraform.
pub(in crate::files) fn read(
    path: &Path,
    text: &[u8],
    rules: &Rules,
    found: &mut Detections,
) -> Option<Vec<u8>> {
    let is_terraform = has_ending(path, "tf tofu");
    if settings::is_prose(path) || !(is_terraform || CERT_MANAGER.is_match(text)) {
        return None;
    }
    let mut text = settings::without_comments(text);
    if is_terraform {
        let comments = SLASH_COMMENT.captures_iter(&text).filter_map(|one| one.name("comment"));
        let comments = Vec::from_iter(comments.map(|comment| comment.range()));
        comments.into_iter().for_each(|comment| text[comment].fill(b' '));
    }
    cert_manager(&text, rules, found);
    is_terraform.then(|| terraform(&text, rules, found))
}

fn terraform(text: &[u8], rules: &Rules, found: &mut Detections) -> Vec<u8> {
    let rule_for =
        |kind: &str| rules.resources.iter().rfind(|rule| rule.types.iter().any(|one| one == kind));
    let (mut rest, mut blocks) = (text.to_vec(), BLOCK.captures_iter(text).peekable());
    while let Some(block) = blocks.next() {
        let (Some(kind), Some(rule)) = (block.name("type"), rule_for(group(&block, "type"))) else {
            continue;
        };
        let end = blocks.peek().map_or(text.len(), |next| next.get_match().start());
        let evidence = format!("Terraform {}.{}", group(&block, "type"), group(&block, "name"));
        let attributes = attributes(text, kind.start()..end);
        found.extend(rule.key(&attributes, kind.start(), &evidence, rules));
        rest[kind.start()..end].fill(b' ');
    }
    for reference in REFERENCE.captures_iter(text) {
        if rule_for(group(&reference, "type")).is_some() {
            rest[reference.get_match().range()].fill(b' ');
        }
    }
    rest
}

fn cert_manager(text: &[u8], rules: &Rules, found: &mut Detections) {
    let names = |all: &str| Vec::from_iter(all.split(' ').map(str::to_owned));
    let rule = ResourceRule {
        algorithm: names("algorithm keyAlgorithm cert-manager.io/private-key-algorithm"),
        size: names("size keySize cert-manager.io/private-key-size"),
        default: Some("RSA".to_owned()),
        replacement: Some(FOR_CERT_MANAGER.to_owned()),
        ..ResourceRule::default()
    };
    let mut start = 0;
    for end in DOCUMENT_START.find_iter(text).map(|mark| mark.start()).chain([text.len()]) {
        let document = std::mem::replace(&mut start, end)..end;
        if !CERT_MANAGER.is_match(&text[document.clone()]) {
            continue;
        }
        let mut all = CERTIFICATE.captures_iter(&text[document.clone()]).peekable();
        // The first one's keys may come before its mark.
        let mut from = document.start;
        while let Some(one) = all.next() {
            let to = all.peek().map_or(end, |next| document.start + next.get_match().start());
            let attributes = attributes(text, std::mem::replace(&mut from, to)..to);
            let secret = attributes.iter().find(|one| one.name == "secretName");
            // Without a secret, it only refers to a Certificate.
            if secret.is_some() || one.name("annotation").is_some() {
                let name = secret.and_then(|secret| secret.value).unwrap_or("Certificate");
                let offset = document.start + one.get_match().start();
                found.extend(rule.key(&attributes, offset, &format!("cert-manager {name}"), rules));
            }
        }
    }
}

fn attributes(text: &[u8], part: Range<usize>) -> Vec<Attribute<'_>> {
    let each = ATTRIBUTE.captures_iter(&text[part.clone()]).map(|one| {
        let value = ["quoted", "single", "bare"].map(|name| group(&one, name).trim());
        let value = value.into_iter().find(|value| !value.is_empty());
        let is_computed = |value: &&str| {
            value.contains(['$', '{', '?', '('])
                || ["var.", "local.", "each.", "data.", "module."]
                    .iter()
                    .any(|one| value.starts_with(one))
        };
        let offset = part.start + one.get_match().start();
        Attribute {
            name: group(&one, "name"),
            value: value.filter(|one| !is_computed(one)),
            offset,
        }
    });
    each.collect()
}

impl ResourceRule {
    pub(in crate::files) fn read(mut table: Table<'_>) -> Result<Self, FileError> {
        let mut list = |key| table.list(key, short_text).map(Option::unwrap_or_default);
        let rule = Self {
            types: list("types")?,
            algorithm: list("algorithm")?,
            size: list("size")?,
            purpose: list("use")?,
            no_default_with: list("no_default_with")?,
            default: table.one("default", short_text)?,
            replacement: table.one("replacement", short_text)?,
        };
        table.finish()?;
        if rule.types.is_empty() || rule.algorithm.is_empty() {
            return Err(table.error("a resource needs `types` and `algorithm`"));
        }
        Ok(rule)
    }

    /// Nothing for a symmetric key.
    fn key(
        &self,
        attributes: &[Attribute<'_>],
        start: usize,
        evidence: &str,
        rules: &Rules,
    ) -> Option<Detection> {
        let find = |names: &[String]| {
            attributes.iter().find(|one| names.iter().any(|name| name == one.name))
        };
        let (value, offset) = match find(&self.algorithm) {
            Some(given) => (given.value, given.offset),
            None if find(&self.no_default_with).is_some() => return None,
            None => (Some(self.default.as_deref()?), start),
        };
        let unknown = |reason| Some(Detection::unknown(Kind::Setting, evidence, reason).at(offset));
        let Some(value) = value else { return unknown("its algorithm comes from a variable") };
        let purpose = find(&self.purpose).and_then(|one| one.value).unwrap_or_default();
        let words = format!("{value:.100} {purpose:.100}");
        let all = rules.vocabulary.read(words.as_bytes()).algorithms(true);
        let keys = all.into_iter().filter(|one| !matches!(one.purpose, Use::Hash | Use::Cipher));
        let Some(mut info) = keys.max_by_key(|one| (one.status, one.purpose != Use::PublicKey))
        else {
            let is_symmetric = SYMMETRIC.is_match(value.as_bytes());
            return unknown("its algorithm isn't one that qshield knows").filter(|_| !is_symmetric);
        };
        if matches!(info.name.as_deref(), Some("RSA" | "DSA")) {
            // Each of these tools makes 2,048 bits unless it is told otherwise.
            let size = find(&self.size).map_or(Some(value), |size| size.value).map(|size| {
                let digits = MODULUS.find(size.as_bytes()).map(|digits| &size[digits.range()]);
                digits.and_then(|digits| digits.parse().ok()).unwrap_or(2048)
            });
            info = info.with_modulus(size);
        }
        let replacement = self.replacement.clone().filter(|_| info.status == Status::Classical);
        let info = AlgorithmInfo { replacement: replacement.or(info.replacement), ..info };
        Some(Detection::new(Kind::Setting, info, evidence).at(offset))
    }
}

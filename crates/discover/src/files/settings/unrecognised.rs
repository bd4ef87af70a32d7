//! Settings of programs that have no reader. One that seems to pin a classical group or an old version
//! is unknown, since only the program's manual says what it does.

use std::path::Path;

use qshield_crypto::algorithm::X25519MLKEM768;
use qshield_findings::algorithms::{equivalent, exchange_status, is_classical};
use qshield_findings::{Kind, Status, Use};

use crate::files::detection::{AlgorithmInfo, Detection, Detections};
use crate::files::has_ending;
use crate::pattern::{Pattern, group};

/// These tell what happened, and set nothing.
const RECORDS: &str = "log txt csv tsv jsonl ndjson sarif out";
const REASON: &str = "it seems to pin a classical group or an old version, for a program that qshield has no reader for";

macro_rules! key {
    () => {
        r"[\w.-]{0,40}(?:tls|ssl|protocol|curve|group|kex|exchange|ecdh|version|priority|cipher)[\w.-]{0,40}"
    };
}
/// A key that starts a line or is a flag needs no sign after it, and Erlang's has a comma.
static KEY: Pattern = Pattern::new(concat!(
    concat!(r#"(?mi)(?:^[ \t]*|[ \t"']--)("#, key!(), r")[ \t]+"),
    concat!(r#"|(?:^|[\s"'{,;(<=])("#, key!(), r#")["']?[ \t]*[=:>]"#),
    concat!(r"|\{(", key!(), "),"),
));
/// A list in brackets or under its key, a quoted text, or the words up to the next setting.
static VALUE: Pattern = Pattern::new(
    r#"\A[ \t=:]*(?:\[[^\]]*|(?:\s+- +["']?[\w.-]+["']?[ \t]*(?m:$))+|"[^"\n]*|'[^'\n]*|(?:[<>]=)?[^\n<={}"]{0,160})"#,
);
static VERSION: Pattern = Pattern::new(
    r"(?i)(?<path>/)?(?<off>(?:!|[\s,:=]-|no[_-])(?:VERS-)?)?(?:ssl[_-]?v?(?<ssl>[23])|tls[ _-]?v?1(?:[._-]?(?<minor>[0-3]))?)(?:\b|_)",
);
static NUMBER: Pattern = Pattern::new(r#"\A[\s=:"']*1[._](?<minor>[0-3])(?:[\s"',;]|\z)"#);
static NAME: Pattern = Pattern::new(r"[\w@.-]+");
/// Go's and Node's switches, which have no value to read.
static SWITCH: Pattern =
    Pattern::new(r"\btls(?:mlkem|kyber)=0\b|--tls-max-v1\.2\b|--tls-min-v1\.[01]\b");

const MAX_VALUE_BYTES: usize = 1024;

pub(super) fn read(path: &Path, text: &[u8], found: &mut Detections) {
    if has_ending(path, RECORDS) {
        return;
    }
    let mut report = |evidence: &str, purpose, offset| {
        let info = AlgorithmInfo { purpose, ..AlgorithmInfo::UNKNOWN };
        found.push(Detection::new(Kind::Setting, info, evidence).with_note(REASON).at(offset));
    };
    for switch in SWITCH.find_iter(text) {
        report(&String::from_utf8_lossy(switch.as_bytes()), Use::Protocol, switch.start());
    }
    for one in KEY.captures_iter(text) {
        let Some(key) = one.iter().skip(1).flatten().next() else { continue };
        let rest = &text[one.get_match().end()..];
        let Some(value) = VALUE.find(&rest[..rest.len().min(MAX_VALUE_BYTES)]) else { continue };
        let (name, value) = (String::from_utf8_lossy(key.as_bytes()), value.as_bytes());
        let lower = name.to_ascii_lowercase();
        if pins_versions(&lower, value) {
            report(&name, Use::Protocol, key.start());
        } else if pins_groups(&lower, value) {
            report(&name, Use::KeyExchange, key.start());
        }
    }
}

fn pins_versions(key: &str, value: &[u8]) -> bool {
    let has = |words: &[&str]| words.iter().any(|word| key.contains(word));
    let is_a_version =
        has(&["tls", "ssl"]) && has(&["version", "protocol", "min", "max"]) && !has(&["openssl"]);
    let numbers = NUMBER.captures(value).filter(|_| is_a_version);
    // Each as TLS's minor number, with SSL below 0, and whether it is turned off.
    let versions = Vec::from_iter(
        VERSION.captures_iter(value).filter(|one| one.name("path").is_none()).chain(numbers).map(
            |one| {
                let minor: i8 = group(&one, "minor")
                    .parse()
                    .unwrap_or(if one.name("ssl").is_some() { -1 } else { 0 });
                (minor, one.name("off").is_some() || has(&["disable", "exclude"]))
            },
        ),
    );
    let allowed = || versions.iter().filter(|(_, is_off)| !is_off).map(|(minor, _)| *minor);
    match allowed().max() {
        _ if versions.contains(&(3, true)) || allowed().any(|minor| minor < 2) => true,
        Some(newest) => newest < 3 && !has(&["min"]),
        None => {
            key.ends_with("protocols")
                && !has(&["disable", "exclude"])
                && !versions.is_empty()
                && !versions.contains(&(1, true))
        }
    }
}

fn pins_groups(key: &str, value: &[u8]) -> bool {
    let names = NAME.find_iter(value).filter_map(|name| str::from_utf8(name.as_bytes()).ok());
    // Go writes CurveP256, and GnuTLS GROUP-X25519.
    let names = names.map(|name| name.trim_start_matches("Curve").trim_start_matches("GROUP-"));
    let is_group = |name: &&str| {
        name.contains(|one: char| one.is_ascii_digit()) && exchange_status(name) != Status::Unknown
    };
    let groups = Vec::from_iter(names.filter(is_group));
    let is_hybrid = |name: &&str| equivalent(name) == Some(&X25519MLKEM768);
    if ["disable", "exclude"].iter().any(|word| key.contains(word)) {
        return groups.iter().any(is_hybrid);
    }
    groups.iter().any(|name| is_classical(name)) && !groups.first().is_some_and(is_hybrid)
}

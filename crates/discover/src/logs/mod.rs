//! Reading access logs: qshield's own, and other proxies'.

mod entry;
mod formats;

use std::io::{BufRead, BufReader, Read};
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use qshield_base::text::decode;
use qshield_crypto::algorithm;
use qshield_findings::{Finding, Inventory, NetworkFinding, Source, text};
use serde_json::Value;

use crate::compression::decompressed;
use crate::pattern::Pattern;
use entry::{code, logged, own_findings, text_of, tls_finding, was_refused};
use formats::TextFormats;

const MAX_LINE_BYTES: u64 = 1 << 20;

/// What can be read from another proxy's line, and the names that it goes by unless told another.
const FIELDS: [(&str, &[&str]); 10] = [
    ("server", &["server", "server_addr", "downstream_local_address", "frontend_ip"]),
    ("port", &["server_port", "frontend_port"]),
    ("client", &["client", "remote_addr", "downstream_remote_address", "client_ip"]),
    ("version", &["ssl_protocol", "tls_version", "downstream_tls_version", "ssl_version"]),
    ("key_exchange", &["key_exchange", "ssl_curve", "tls_group", "ssl_fc_curve"]),
    ("signature", &["signature", "ssl_sigalg"]),
    ("cipher", &["cipher", "ssl_cipher", "tls_cipher", "downstream_tls_cipher", "ssl_ciphers"]),
    ("sni", &["sni", "ssl_server_name", "requested_server_name", "ssl_fc_sni"]),
    ("tenant", &["tenant"]),
    ("time", &["time", "time_iso8601", "timestamp", "start_time", "@timestamp", "ts"]),
];

/// Says where another proxy's lines keep one of [`FIELDS`].
#[derive(Clone)]
pub struct Field(&'static str, String);

#[derive(Default)]
pub struct Logs {
    fields: Vec<Field>,
    inventory: Inventory,
}

/// Of lines: how many, and the number of the first.
#[derive(Default)]
struct LineCount {
    count: u64,
    first: u64,
}

impl LineCount {
    fn add(&mut self, number: u64) {
        self.first = if self.count == 0 { number } else { self.first };
        self.count += 1;
    }
}

impl FromStr for Field {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let known = text.split_once('=').and_then(|(field_name, theirs)| {
            let (field_name, _) =
                FIELDS.iter().find(|(name, _)| algorithm::same_name(name, field_name.trim()))?;
            Some(Self(field_name, theirs.trim().to_owned()))
        });
        let names = || FIELDS.map(|(name, _)| name).join(", ");
        known.ok_or_else(|| format!("write FIELD=NAME, where FIELD is one of {}", names()))
    }
}

impl Logs {
    pub fn new(fields: Vec<Field>) -> Self {
        Self { fields, ..Self::default() }
    }

    pub fn read(&mut self, name: &str, file: impl Read) -> Result<()> {
        let mut file =
            BufReader::new(decompressed(file).with_context(|| format!("can't read {name}"))?);
        let (mut line, mut used, mut formats) = (Vec::new(), 0u64, TextFormats::default());
        let (mut unread, mut entries_lost) = (LineCount::default(), LineCount::default());
        for number in 1u64.. {
            line.clear();
            let is_too_long =
                match (&mut file).take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut line) {
                    Ok(0) => break,
                    Ok(length) => length as u64 > MAX_LINE_BYTES && !line.ends_with(b"\n"),
                    Err(error) if used > 0 => {
                        let problem = format!("it can't be read past line {number}: {error}");
                        self.inventory.add(NetworkFinding::unread(name, Source::Logs, problem));
                        break;
                    }
                    Err(error) => return Err(error).with_context(|| format!("can't read {name}")),
                };
            if is_too_long {
                file.skip_until(b'\n')?;
                line.clear();
            }
            let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line);
            let is_blank = decode(line).is_some_and(|text| text.trim_ascii().is_empty());
            if !is_too_long && (is_blank || formats.take_header(line)) {
                continue;
            }
            // A journal or a container's runtime may put a time before the object.
            let start = line.iter().position(|byte| *byte == b'{');
            let object = start.and_then(|start| serde_json::from_slice(&line[start..]).ok());
            let is_broken =
                object.is_none() && start.is_some_and(|at| line[at..].starts_with(b"{\""));
            let entry = match object {
                Some(object) if self.fields.is_empty() => {
                    formats::from_json(&object).or(Some(object))
                }
                Some(object) => Some(object),
                None => formats.read(line),
            };
            if entry.and_then(|entry| self.take(&entry, name)).is_some() {
                used += 1;
                continue;
            }
            unread.add(number);
            if is_too_long || is_broken || may_be_an_entry(line) {
                entries_lost.add(number);
            }
        }
        ensure!(
            used > 0 || unread.count == 0,
            "{name} has no line with a TLS version or key exchange. For nginx, add $ssl_protocol $ssl_cipher $ssl_curve to log_format. For JSON, put each object on a line of its own, and say where those are, as in --field key_exchange=tls.group"
        );
        if let LineCount { count: count @ 1.., first } = unread {
            self.inventory.warn(format!(
                "{name}: {count} lines were no access log entries or over 1 MiB, the first at line {first}"
            ));
        }
        let problem = match entries_lost {
            _ if used == 0 => "the log is empty, so nothing was judged".to_owned(),
            LineCount { count: 0, .. } => return Ok(()),
            LineCount { count, first } => format!(
                "{count} lines that may tell of connections weren't read, the first at line {first}"
            ),
        };
        self.inventory.add(NetworkFinding::unread(name, Source::Logs, problem));
        Ok(())
    }

    pub fn finish(self) -> Inventory {
        self.inventory
    }

    fn take(&mut self, line: &Value, file: &str) -> Option<()> {
        if line["schema"].is_u64() && line["event"].is_string() && line["listener"].is_string() {
            own_findings(line).for_each(|finding| self.inventory.add(finding));
            return Some(());
        }
        let field = |field_name: &str| {
            let given = self
                .fields
                .iter()
                .rfind(|field| field.0 == field_name)
                .map(|field| field.1.as_str());
            let usual = FIELDS
                .iter()
                .filter(|field| field.0 == field_name && given.is_none())
                .flat_map(|field| field.1);
            given.into_iter().chain(usual.copied()).find_map(|name| {
                line.get(name)
                    .or_else(|| name.split('.').try_fold(line, |value, key| value.get(key)))
            })
        };
        let word = |field_name: &str| field(field_name).and_then(text_of);
        field("version").or(field("key_exchange"))?;
        let tls = ["version", "key_exchange", "signature", "cipher", "sni"].map(word);
        if was_refused(line, word("cipher").as_deref(), word("key_exchange").as_deref()) {
            return Some(());
        }
        // A proxy leaves these empty for a request that came without TLS.
        let is_cleartext =
            field("version").is_some() && tls.iter().all(Option::is_none) && line["tls"] != true;
        let mut finding =
            if is_cleartext { NetworkFinding::cleartext(None) } else { tls_finding(tls) };
        let server =
            word("server").or_else(|| finding.sni.clone()).unwrap_or_else(|| text(file.as_bytes()));
        finding.server = match (server.parse::<IpAddr>(), word("port").and_then(|port| code(&port)))
        {
            (Ok(ip), Some(port)) => SocketAddr::new(ip, port).to_string(),
            (Err(_), Some(port)) if !server.contains(':') => format!("{server}:{port}"),
            _ => server,
        };
        self.inventory.add(Finding {
            tenant: word("tenant"),
            ..logged(finding, word("client"), field("time"))
        });
        Some(())
    }
}

/// Whether a line that wasn't read names a request, a client or TLS, as a start-up message doesn't.
fn may_be_an_entry(line: &[u8]) -> bool {
    static SIGNS: Pattern = Pattern::new(
        r#"(?i)(tls|ssl)v\d|HTTP/\d|"[\w.]*(tls|ssl|cipher|client|remote|request)[\w.]*\\?":"#,
    );
    SIGNS.is_match(line)
}

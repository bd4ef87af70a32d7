//! Reading access logs with one JSON object to a line: qshield's own, and other proxies'.

use std::io::{BufRead, Read};
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use qshield_base::text::decode;
use qshield_crypto::algorithm;
use qshield_findings::algorithms::{self};
use qshield_findings::{Finding, Inventory, NetworkFinding, Source, Status, text};
use regex::bytes::Regex;
use serde_json::Value;

use crate::wire::names::{self};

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

/// Where proxies say why a connection failed.
const ERROR_FIELDS: [&str; 5] =
    ["error", "err", "fc_err_str", "ssl_fc_err_str", "downstream_transport_failure_reason"];
/// What OpenSSL and Java call the cipher of a handshake that never finished.
const NO_CIPHER: [&str; 3] = ["(NONE)", "TLS_NULL_WITH_NULL_NULL", "SSL_NULL_WITH_NULL_NULL"];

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
        let known = text.split_once('=').and_then(|(ours, theirs)| {
            let (ours, _) =
                FIELDS.iter().find(|(name, _)| algorithm::same_name(name, ours.trim()))?;
            Some(Self(ours, theirs.trim().to_owned()))
        });
        let names = || FIELDS.map(|(name, _)| name).join(", ");
        known.ok_or_else(|| format!("write FIELD=NAME, where FIELD is one of {}", names()))
    }
}

impl Logs {
    pub fn new(fields: Vec<Field>) -> Self {
        Self { fields, ..Self::default() }
    }

    pub fn read(&mut self, name: &str, mut file: impl BufRead) -> Result<()> {
        let (mut line, mut used) = (Vec::new(), 0u64);
        let (mut unread, mut entries_lost) = (LineCount::default(), LineCount::default());
        for number in 1u64.. {
            line.clear();
            let length = (&mut file).take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut line);
            let is_too_long = match length.with_context(|| format!("can't read {name}"))? as u64 {
                0 => break,
                length => length > MAX_LINE_BYTES && !line.ends_with(b"\n"),
            };
            if is_too_long {
                file.skip_until(b'\n')?;
                line.clear();
            } else if decode(&line).is_some_and(|text| text.trim_ascii().is_empty()) {
                continue;
            }
            // A journal or a container's runtime may put a time before the object.
            let start = line.iter().position(|byte| *byte == b'{');
            let object = start.and_then(|start| serde_json::from_slice(&line[start..]).ok());
            let is_broken =
                object.is_none() && start.is_some_and(|at| line[at..].starts_with(b"{\""));
            if object.and_then(|object: Value| self.take(&object, name)).is_some() {
                used += 1;
                continue;
            }
            unread.add(number);
            if is_too_long || is_broken || may_be_an_entry(&line) {
                entries_lost.add(number);
            }
        }
        ensure!(
            used > 0 || unread.count == 0,
            "{name} has no line that is one JSON object with a TLS version or key exchange; unpack it if it is compressed, put each object on a line of its own, and say where those are, as in --field key_exchange=tls.group"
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
            ours(line).for_each(|finding| self.inventory.add(finding));
            return Some(());
        }
        let field = |ours: &str| {
            let given =
                self.fields.iter().rfind(|field| field.0 == ours).map(|field| field.1.as_str());
            let usual = FIELDS
                .iter()
                .filter(|field| field.0 == ours && given.is_none())
                .flat_map(|field| field.1);
            given.into_iter().chain(usual.copied()).find_map(|name| {
                line.get(name)
                    .or_else(|| name.split('.').try_fold(line, |value, key| value.get(key)))
            })
        };
        let word = |ours: &str| field(ours).and_then(text_of);
        field("version").or(field("key_exchange"))?;
        let tls = ["version", "key_exchange", "signature", "cipher", "sni"].map(word);
        if was_refused(line, word("cipher").as_deref(), word("key_exchange").as_deref()) {
            return Some(());
        }
        // A proxy leaves these empty for a request that came without TLS.
        let is_cleartext = field("version").is_some() && tls.iter().all(Option::is_none);
        let mut finding = if is_cleartext { NetworkFinding::cleartext(None) } else { of_tls(tls) };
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
            ..seen(finding, word("client"), field("time"))
        });
        Some(())
    }
}

/// Whether a line that wasn't read names a request, a client or TLS, as a start-up message doesn't.
fn may_be_an_entry(line: &[u8]) -> bool {
    static SIGNS: LazyLock<Option<Regex>> = LazyLock::new(|| {
        Regex::new(r#"(?i-u)(tls|ssl)v\d|HTTP/\d|"[\w.]*(tls|ssl|cipher|client|remote|request)[\w.]*\\?":"#).ok()
    });
    SIGNS.as_ref().is_none_or(|signs| signs.is_match(line))
}

/// Whether the handshake failed, so that nothing was carried. An error beside a cipher or a group may
/// be the upstream's.
fn was_refused(line: &Value, cipher: Option<&str>, exchange: Option<&str>) -> bool {
    let is_of_tls = |error: &str| {
        let error = error.to_ascii_lowercase();
        ["handshake", "ssl", "tls"].iter().any(|word| error.contains(word))
            && !["upstream", "backend"].iter().any(|word| error.contains(word))
    };
    let has_failed = line["established"] == false
        || ERROR_FIELDS.iter().filter_map(|name| line[name].as_str()).any(is_of_tls);
    cipher.map_or(has_failed && exchange.is_none(), |name| NO_CIPHER.contains(&name))
}

/// The legs that one of our own lines tells of.
fn ours(line: &Value) -> impl Iterator<Item = Finding> {
    let leg = |tls: &Value, server: &Value| {
        let mut finding = of_tls(
            ["version", "group", "signature", "cipher", "sni"].map(|key| text_of(&tls[key])),
        );
        finding.authentication =
            serde_json::from_value(tls["authentication"].clone()).unwrap_or_default();
        (finding.hello_retry, finding.resumed) =
            (tls["retried"].as_bool(), tls["resumed"].as_bool());
        finding.server = text_of(server)?;
        finding.version.is_some().then(|| (finding, text_of(&tls["tenant"])))
    };
    let is_client = line["role"] == "client";
    let front = leg(line, &line[if is_client { "upstream" } else { "listener" }]);
    // Cleartext that leaves the host is exposed, whatever protected the leg before it.
    let leaves_host = |address: &String| {
        let is_local = address
            .parse()
            .is_ok_and(|address: SocketAddr| address.ip().to_canonical().is_loopback());
        !(is_local || address.starts_with("unix:") || address.starts_with("localhost:"))
    };
    let back = match &line["upstream_tls"] {
        Value::Null => text_of(&line["upstream"])
            .filter(|address| line["role"] == "server" && leaves_host(address))
            .map(|server| (NetworkFinding { server, ..NetworkFinding::cleartext(None) }, None)),
        tls => leg(tls, &line["upstream"]),
    };
    let client = text_of(&line["peer"]).filter(|_| !is_client);
    let legs =
        [(front, client), (back, None)].into_iter().filter(|_| line["event"] == "connection");
    legs.filter_map(|(leg, client)| {
        leg.map(|(found, tenant)| Finding { tenant, ..seen(found, client, line.get("time")) })
    })
}

fn of_tls([version, exchange, signature, cipher, sni]: [Option<String>; 5]) -> NetworkFinding {
    let version = version.map(|version| {
        match version
            .to_ascii_lowercase()
            .replace('_', ".")
            .trim_start_matches(['t', 'l', 's', 'v', ' '])
        {
            "1" => "TLSv1.0".to_owned(),
            number @ ("1.0" | "1.1" | "1.2" | "1.3") => format!("TLSv{number}"),
            number @ ("10" | "11" | "12" | "13") => format!("TLSv1.{}", &number[1..]),
            _ => code(&version).filter(|code| *code >= names::SSL3).map_or(version, names::version),
        }
    });
    let is_legacy = version.as_deref().is_some_and(|version| {
        ["SSLv2", "SSLv3", "TLSv1.0", "TLSv1.1", "TLSv1.2"].contains(&version)
    });
    let cipher = cipher.map(|name| code(&name).map_or(name, names::cipher));
    let exchange = exchange.filter(|name| code(name) != Some(0)).map(|name| {
        let known = code(&name).map(names::group).or_else(|| {
            algorithms::exchange_algorithm(name.trim_start_matches("Curve"))
                .map(ToString::to_string)
        });
        known.unwrap_or(name)
    });
    let by_suite = || cipher.as_deref().and_then(names::exchange_of_suite_name).map(str::to_owned);
    let mut finding = NetworkFinding {
        protocol: Some("tls".to_owned()),
        key_exchange: exchange.or_else(by_suite),
        ..NetworkFinding::default()
    };
    finding.reason = (finding.key_exchange.is_none() && !is_legacy)
        .then(|| "the log doesn't name the key exchange; add it, as nginx's $ssl_curve".to_owned());
    finding.cipher = cipher;
    finding.classify_exchange(is_legacy);
    // A quantum-safe key says nothing of the chain above it.
    let is_classical = is_legacy
        || signature.as_deref().map(algorithms::signature_status) == Some(Status::Classical);
    let authentication = if is_classical { Status::Classical } else { Status::Unknown };
    NetworkFinding { version, signature, sni, authentication, ..finding }
}

fn seen(finding: NetworkFinding, client: Option<String>, time: Option<&Value>) -> Finding {
    let address = client.as_deref().and_then(|client| client.parse::<SocketAddr>().ok());
    let ip = address.map(|address| address.ip()).or_else(|| client?.parse().ok());
    let time = time.and_then(|time| match time.as_f64() {
        Some(seconds) => Timestamp::from_millisecond((seconds * 1e3) as i64).ok(),
        None => time.as_str()?.parse().ok(),
    });
    let (sources, clients) = ([Source::Logs].into(), ip.into_iter().collect());
    let found = NetworkFinding { sources, connections: 1, client: address, clients, ..finding };
    Finding { first_seen: time, last_seen: time, ..found.into() }
}

/// Proxies write `-` or nothing for what they don't have.
fn text_of(value: &Value) -> Option<String> {
    match value {
        Value::String(word) => {
            Some(text(word.trim().as_bytes())).filter(|word| !["", "-"].contains(&word.as_str()))
        }
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}

/// A number may have been stored as a float, and Zeek writes one that it can't name after `unknown-`.
fn code(word: &str) -> Option<u16> {
    let decimal = word.trim_start_matches("unknown-");
    match word.strip_prefix("0x") {
        Some(hex) => u16::from_str_radix(hex, 16).ok(),
        None => match decimal.split_once('.') {
            Some((whole, zeros)) if zeros.bytes().all(|digit| digit == b'0') => whole.parse().ok(),
            _ => decimal.parse().ok(),
        },
    }
}

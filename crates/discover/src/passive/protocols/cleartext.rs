//! The finding for a cleartext connection, with any login that it shows.

use std::sync::LazyLock;

use qshield_findings::{NetworkFinding, text};
use regex::bytes::Regex;

use super::logins;
use super::sensitive::{Detectors, built_in};
use crate::wire::cleartext::recognise;

/// Logins that only a stream's start shows, as a kind, a protocol, and a pattern for the client's
/// stream or else the server's.
const LOGINS: [(&str, &str, bool, &str); 7] = [
    (
        "password",
        "postgres",
        false,
        r"\AN{0,2}(v\x00\x00.{10,200}?)?R\x00\x00\x00\x08\x00\x00\x00\x03",
    ),
    (
        "password-hash",
        "postgres",
        false,
        r"\AN{0,2}(v\x00\x00.{10,200}?)?R\x00\x00\x00.\x00\x00\x00[\x05\x0a]",
    ),
    (
        "password",
        "ldap",
        true,
        r"\x60([\x00-\x7f]|\x81.|\x82..|\x84.{4})\x02\x01[\x02\x03]\x04.[^\x00]{0,255}?\x80[\x01-\x7f]",
    ),
    ("password", "mqtt", true, r"\A\x10.{1,4}\x00(\x04MQTT|\x06MQIsdp).[\x40-\x7f\xc0-\xff]"),
    ("password", "amqp", true, r"\x05PLAIN\x00\x00\x00"),
    ("password", "telnet", false, r"(?i)password: ?"),
    ("password", "snmp", true, r"\A"),
];

/// The protocol of one UDP datagram from a client.
pub(crate) fn recognise_datagram(datagram: &[u8]) -> Option<&'static str> {
    let may_be = matches!(datagram.first()?, b'<' | 0x30 | b'A'..=b'Z');
    let name = may_be.then(|| recognise([datagram, &[]]))??.name;
    ["sip", "snmp", "syslog"].contains(&name).then_some(name)
}

pub(crate) fn describe(
    protocol: &str,
    [client, server]: [&[u8]; 2],
    detectors: &Detectors,
) -> NetworkFinding {
    static PATTERNS: LazyLock<[Option<Regex>; 7]> =
        LazyLock::new(|| LOGINS.map(|login| built_in(login.3)));
    static HOST: LazyLock<Option<Regex>> = LazyLock::new(|| built_in(r"^(?i:host): *([\w.-]+)"));
    let mut finding = NetworkFinding::cleartext(Some(protocol));
    for ((kind, of, is_clients, _), pattern) in LOGINS.iter().zip(&*PATTERNS) {
        let stream = if *is_clients { client } else { server };
        if *of == protocol && pattern.as_ref().is_some_and(|pattern| pattern.is_match(stream)) {
            finding.sensitive.insert((*kind).to_owned());
        }
    }
    if protocol == "mysql" {
        finding.sensitive.extend(logins::in_mysql(client, server).map(str::to_owned));
    }
    // A password that came before the encryption began is the worse news.
    if let Some(reason) =
        logins::encryption(protocol, client, server).filter(|_| finding.sensitive.is_empty())
    {
        return NetworkFinding {
            protocol: Some(protocol.to_owned()),
            ..NetworkFinding::unknown(reason)
        };
    }
    let host = HOST.as_ref().filter(|_| protocol == "http").and_then(|host| host.captures(client));
    // A pattern of the user's may be meant for this very name.
    finding.name =
        host.map(|found| text(&found[1])).filter(|name| !detectors.shows_anything(name.as_bytes()));
    finding
}

/// Whether TLS might yet begin, however long its ends have talked.
pub(crate) fn may_upgrade(finding: &NetworkFinding, client: &[u8]) -> bool {
    ["smtp", "imap", "pop3", "ftp", "ldap", "xmpp"].iter().any(|name| finding.speaks(name))
        || client.starts_with(b"CONNECT ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pattern_compiles() {
        for (.., pattern) in LOGINS {
            assert!(built_in(pattern).is_some(), "{pattern}");
        }
    }
}

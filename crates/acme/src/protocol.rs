//! What the client and the server must agree on.

use std::fmt;
use std::net::IpAddr;
use std::ops::Range;
use std::str::FromStr;
use std::time::SystemTime;

use base64ct::{Base64UrlUnpadded, Encoding};
use qshield_pki::{BACKDATE, Certificate, SubjectName};

/// Where HTTP-01's tokens are.
pub const HTTP_PATH: &str = "/.well-known/acme-challenge/";

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum ChallengeKind {
    TlsAlpn,
    Http,
}

impl ChallengeKind {
    pub(crate) const ALL: [Self; 2] = [Self::Http, Self::TlsAlpn];
}

impl fmt::Display for ChallengeKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TlsAlpn => "tls-alpn-01",
            Self::Http => "http-01",
        })
    }
}

impl FromStr for ChallengeKind {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        Self::ALL.into_iter().find(|kind| kind.to_string() == text).ok_or(())
    }
}

pub(crate) fn encode(bytes: impl AsRef<[u8]>) -> String {
    Base64UrlUnpadded::encode_string(bytes.as_ref())
}

pub(crate) fn decode(text: &str) -> Option<Vec<u8>> {
    Base64UrlUnpadded::decode_vec(text).ok()
}

/// The SNI of a TLS-ALPN-01 validation. An address goes by its reverse name (RFC 8738).
pub(crate) fn validation_name(name: &SubjectName) -> String {
    match name {
        SubjectName::Ip(IpAddr::V4(ip)) => {
            let [a, b, c, d] = ip.octets();
            format!("{d}.{c}.{b}.{a}.in-addr.arpa")
        }
        SubjectName::Ip(IpAddr::V6(ip)) => {
            let digits = hex::encode(ip.octets());
            digits.chars().rev().flat_map(|digit| [digit, '.']).collect::<String>() + "ip6.arpa"
        }
        other => other.to_string(),
    }
}

/// The two halves of a certificate's ID in renewal information (RFC 9773).
pub(crate) fn renewal_id(leaf: &Certificate) -> Option<[String; 2]> {
    let serial = leaf.serial();
    let sign: &[u8] = if *serial.as_bytes().first()? < 0x80 { &[] } else { &[0] };
    Some([encode(leaf.authority_key_id()?), encode([sign, serial.as_bytes()].concat())])
}

/// A certificate's validity without the backdating that CAs add, given about when it was issued.
pub(crate) fn lifetime(leaf: &Certificate, issued: SystemTime) -> Range<SystemTime> {
    let start = issued.clamp(leaf.not_before(), leaf.not_before() + BACKDATE);
    start.min(leaf.not_after())..leaf.not_after()
}

/// The time at which this share of a span has passed.
pub(crate) fn part_way(span: &Range<SystemTime>, share: f64) -> SystemTime {
    span.start + span.end.duration_since(span.start).unwrap_or_default().mul_f64(share)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_validated_under_its_reverse_name() {
        let name = |text: &str| validation_name(&text.parse().unwrap());
        assert_eq!(name("192.0.2.7"), "7.2.0.192.in-addr.arpa");
        assert_eq!(name("2001:db8::1"), format!("1.{}8.b.d.0.1.0.0.2.ip6.arpa", "0.".repeat(23)));
    }
}

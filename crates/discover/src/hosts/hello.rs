//! ClientHellos that offer by code point, so also what qshield can't speak.

use std::sync::LazyLock;

use aws_lc_rs::kem::{DecapsulationKey, ML_KEM_768};
use qshield_crypto::algorithm::{self, Purpose};
use qshield_findings::algorithms::PRE_SHARED;
use qshield_tls::PROBE_MARK;

use crate::wire::names::{self, SSL3, TLS12, TLS13};

const HYBRID: u16 = 0x11ec;
const X25519: u16 = 0x001d;
pub(super) const TLS13_SUITES: [u16; 5] = [0x1301, 0x1302, 0x1303, 0x1304, 0x1305];

#[derive(Clone)]
pub(super) struct ProbeHello {
    /// The oldest and the newest.
    pub(super) versions: (u16, u16),
    pub(super) suites: Vec<u16>,
    pub(super) groups: Vec<u16>,
    /// With none, a TLS 1.3 server names its choice in a retry, and signs nothing.
    pub(super) shares: Vec<u16>,
}

impl ProbeHello {
    /// As today's browsers and OpenSSL 3.5 offer.
    pub(super) fn modern() -> Self {
        let ecdhe =
            [0xc02b, 0xc02f, 0xc02c, 0xc030, 0xcca9, 0xcca8, 0xc009, 0xc013, 0xc00a, 0xc014];
        let others = [0x009e, 0x009f, 0x009c, 0x009d, 0x002f, 0x0035];
        Self {
            versions: (TLS12, TLS13),
            suites: [&TLS13_SUITES[..3], &ecdhe, &others].concat(),
            groups: vec![HYBRID, X25519, 0x17, 0x1e, 0x18, 0x19, 0x100, 0x101],
            shares: vec![HYBRID, X25519],
        }
    }

    /// The same with nothing post-quantum, so that it fits one packet.
    pub(super) fn small() -> Self {
        let modern = Self::modern();
        Self { groups: modern.groups[1..].to_vec(), shares: vec![X25519], ..modern }
    }

    pub(super) fn everything() -> Self {
        Self {
            versions: (SSL3, TLS13),
            suites: [&TLS13_SUITES[..], legacy_suites()].concat(),
            ..Self::tls13()
        }
    }

    pub(super) fn tls13() -> Self {
        let known = algorithm::all().filter(|row| row.purpose() == Purpose::KeyExchange);
        // The private range is where FrodoKEM, BIKE and HQC are tried out, under numbers that vary.
        let groups =
            known.flat_map(|row| row.tls_codes()).copied().chain(0xfe00..=0xfe3a).collect();
        Self { versions: (TLS13, TLS13), suites: TLS13_SUITES.into(), groups, shares: Vec::new() }
    }

    /// A server answers with this version, or its newest before it.
    pub(super) fn legacy(newest: u16) -> Self {
        let groups = [X25519, 0x17, 0x18, 0x19, 0x1e]
            .into_iter()
            .chain(0x1a..=0x1c)
            .chain(1..=0x16)
            .collect();
        Self {
            versions: (SSL3, newest),
            suites: legacy_suites().to_vec(),
            groups,
            shares: Vec::new(),
        }
    }

    pub(super) fn encode(&self, sni: Option<&str>) -> Vec<u8> {
        // The line ends make a server that reads text answer, where it would wait for more.
        let session = [&b"\r\n\r\n"[..], &random()[4..]].concat();
        let message = self.message(sni, &session, Vec::new());
        [&[22, 3, u8::from(self.versions.1 > SSL3)][..], &sized(2, &message)].concat()
    }

    /// QUIC has only TLS 1.3 and no records, and requires an application protocol and the connection's ID.
    pub(super) fn for_quic(&self, sni: Option<&str>, own_id: &[u8]) -> Vec<u8> {
        let protocols =
            ["h3", "doq", "hq-interop", "smb", "mqtt"].map(|name| sized(1, name.as_bytes()));
        let parameters = [&[0x0f][..], &sized(1, own_id)].concat();
        let extensions = [
            &[0, 16][..],
            &sized(2, &sized(2, &protocols.concat())),
            &[0, 57],
            &sized(2, &parameters),
        ];
        let hello =
            Self { versions: (TLS13, TLS13), suites: TLS13_SUITES[..3].into(), ..self.clone() };
        hello.message(sni, &[], extensions.concat())
    }

    fn message(&self, sni: Option<&str>, session: &[u8], mut extensions: Vec<u8>) -> Vec<u8> {
        let (oldest, newest) = self.versions;
        let mut extend = |kind: u16, value: &[u8]| {
            extensions.extend([&kind.to_be_bytes()[..], &sized(2, value)].concat())
        };
        sni.iter().for_each(|name| {
            extend(0, &sized(2, &[&[0][..], &sized(2, name.as_bytes())].concat()))
        });
        extend(10, &sized(2, &codes(self.groups.iter().copied())));
        // Uncompressed points, the extended master secret, and safe renegotiation.
        [(11, &[1, 0][..]), (23, &[]), (0xff01, &[0])]
            .into_iter()
            .for_each(|(kind, value)| extend(kind, value));
        if newest >= TLS12 {
            let known = algorithm::all()
                .filter(|row| row.purpose() == Purpose::Signature)
                .flat_map(|row| row.tls_codes());
            let others = [0x0809, 0x080a, 0x080b, 0x081a, 0x0201, 0x0203, 0x0202];
            extend(13, &sized(2, &codes(known.copied().chain(others))));
        }
        if newest >= TLS13 {
            extend(43, &sized(1, &codes((oldest.max(0x0301)..=newest).rev())));
            extend(45, &[1, 1]);
            let shares = self
                .shares
                .iter()
                .flat_map(|group| [&group.to_be_bytes()[..], &sized(2, &share(*group))].concat());
            extend(51, &sized(2, &shares.collect::<Vec<_>>()));
        }
        // The mark is last, since some old servers read only so many suites.
        let suites = codes(self.suites.iter().copied().chain([PROBE_MARK]));
        let start = [
            &newest.min(TLS12).to_be_bytes()[..],
            &random(),
            &sized(1, session),
            &sized(2, &suites),
            &[1, 0],
        ];
        [&[1][..], &sized(3, &[start.concat(), sized(2, &extensions)].concat())].concat()
    }
}

/// In SSLv2's own form, with each of its seven ciphers.
pub(super) fn ssl2_hello() -> Vec<u8> {
    let ciphers =
        b"\x01\x00\x80\x02\x00\x80\x03\x00\x80\x04\x00\x80\x05\x00\x80\x06\x00\x40\x07\x00\xc0";
    [&[0x80, 46, 1, 0, 2, 0, 21, 0, 0, 0, 16][..], ciphers, &random()[..16]].concat()
}

/// Those that need no shared secret, with forward secrecy first and the newest first.
fn legacy_suites() -> &'static [u16] {
    static SUITES: LazyLock<Vec<u16>> = LazyLock::new(|| {
        let is_usable = |code: &u16| {
            names::exchange_of_suite(*code).is_some_and(|kind| ![PRE_SHARED, "SRP"].contains(&kind))
                && !names::cipher(*code).contains("PSK")
        };
        let mut others: Vec<u16> = (1..0xcd00).rev().filter(is_usable).collect();
        let modern = ProbeHello::modern().suites.split_off(3);
        others.retain(|code| !modern.contains(code));
        [modern, others].concat()
    });
    &SUITES
}

/// A valid key whose secret is never needed, since no handshake is finished.
fn share(group: u16) -> Vec<u8> {
    static ML_KEM: LazyLock<Option<Vec<u8>>> = LazyLock::new(|| {
        let key = DecapsulationKey::generate(&ML_KEM_768).ok()?.encapsulation_key().ok()?;
        Some(key.key_bytes().ok()?.as_ref().to_vec())
    });
    ML_KEM.iter().flatten().copied().filter(|_| group == HYBRID).chain(random()).collect()
}

pub(super) fn random() -> [u8; 32] {
    let mut bytes = [9; 32];
    let _ = aws_lc_rs::rand::fill(&mut bytes);
    bytes
}

fn sized(width: usize, bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes()[4 - width..], bytes].concat()
}

fn codes(codes: impl Iterator<Item = u16>) -> Vec<u8> {
    codes.flat_map(u16::to_be_bytes).collect()
}

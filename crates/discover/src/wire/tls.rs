//! The part of a TLS or DTLS handshake that goes in the clear.

use qshield_findings::text;

use super::ByteReader;
use crate::wire::names::{self, SSL2, TLS12};

pub(crate) const CHANGE_CIPHER: u8 = 20;
pub(crate) const ALERT: u8 = 21;
pub(crate) const HANDSHAKE: u8 = 22;
pub(crate) const APPLICATION_DATA: u8 = 23;
/// With room for a cipher's overhead.
const MAX_RECORD_BYTES: usize = (1 << 14) + 2048;
const MAX_CHAIN: usize = 16;

/// A ServerHello with this in place of random bytes asks for another ClientHello.
const RETRY_RANDOM: &[u8] = b"\xcf\x21\xad\x74\xe5\x9a\x61\x11\xbe\x1d\x8c\x02\x1e\x65\xb8\x91\
                              \xc2\xa2\x11\x16\x7a\xbb\x8c\x5e\x07\x9e\x09\xe2\xc8\xa8\x33\x9c";

/// What one end sent in the clear.
#[derive(Default)]
pub(crate) struct HandshakeSummary {
    /// The first, if it is a client.
    pub(crate) client_hello: Option<ClientHello>,
    /// Only the start of that has come.
    pub(crate) is_hello_truncated: bool,
    /// The last, if it is a server.
    pub(crate) server_hello: Option<ServerHello>,
    pub(crate) was_retry: bool,
    pub(crate) chain: Vec<Vec<u8>>,
    /// From a ServerKeyExchange.
    pub(crate) exchange: Option<String>,
    pub(crate) scheme: Option<u16>,
    pub(crate) alert: Option<u8>,
    pub(crate) has_hello_done: bool,
    /// It has gone on to encrypted records.
    pub(crate) has_keys: bool,
    /// Something that is no record followed.
    pub(crate) is_malformed: bool,
}

#[derive(Default)]
pub(crate) struct ClientHello {
    pub(crate) sni: Option<String>,
    pub(crate) groups: Vec<u16>,
    pub(crate) shares: Vec<u16>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct ServerHello {
    pub(crate) version: u16,
    /// Absent in SSLv2, where the client picks.
    pub(crate) cipher: Option<u16>,
    pub(crate) group: Option<u16>,
    pub(crate) is_retry: bool,
    pub(crate) takes_ticket: bool,
}

/// A record's kind and length, if these bytes can begin one.
pub(crate) fn record_header(bytes: &[u8]) -> Option<(u8, usize)> {
    let &[kind @ CHANGE_CIPHER..=24, 3, 0..=4, high, low, ..] = bytes else { return None };
    Some((kind, usize::from(u16::from_be_bytes([high, low]))))
        .filter(|one| one.1 <= MAX_RECORD_BYTES)
}

impl HandshakeSummary {
    /// Reads one direction of a TCP connection from its first record.
    pub(crate) fn in_stream(stream: &[u8]) -> Self {
        let (mut summary, mut stream) = (Self::default(), ByteReader(stream));
        summary.read_ssl2(&mut stream);
        let (mut messages, mut used) = (Vec::new(), 0);
        while stream.0.len() >= 5 && !summary.has_keys {
            let Some((kind, length)) = record_header(stream.take_some(5)) else {
                summary.is_malformed = true;
                break;
            };
            let body = stream.take_some(length);
            if kind == HANDSHAKE {
                messages.extend_from_slice(body);
                used += summary.read_messages(&messages[used..]);
            } else {
                summary.read_other(kind, body);
            }
        }
        // A hello that was cut short still says something.
        if let ([1, _, _, _, start @ ..], None) = (&messages[used..], &summary.client_hello) {
            summary.is_hello_truncated = true;
            summary.read_message(1, start, false);
        }
        summary
    }

    /// Gives how many bytes the whole messages took.
    pub(crate) fn read_messages(&mut self, bytes: &[u8]) -> usize {
        let (mut rest, mut used) = (ByteReader(bytes), 0);
        while let Some((kind, body)) = rest.u8().zip(rest.sized(3)) {
            self.read_message(kind, body.0, false);
            used = bytes.len() - rest.0.len();
        }
        used
    }

    pub(crate) fn read_other(&mut self, kind: u8, body: &[u8]) {
        let is_legacy =
            self.server_hello.is_some_and(|server_hello| names::is_legacy(server_hello.version));
        match (kind, body) {
            (ALERT, [2, code]) => self.alert = self.alert.or(Some(*code)),
            // TLS 1.3 sends one for show, also before a second hello.
            (CHANGE_CIPHER, _) => self.has_keys = is_legacy,
            (APPLICATION_DATA, _) => self.has_keys = true,
            _ => {}
        }
    }

    pub(crate) fn read_message(&mut self, kind: u8, body: &[u8], is_datagram: bool) {
        let body = ByteReader(body);
        match kind {
            1 if self.client_hello.is_none() && self.server_hello.is_none() => {
                self.client_hello = client_hello(body, is_datagram)
            }
            2 if self.client_hello.is_none()
                && self.server_hello.is_none_or(|earlier| earlier.is_retry) =>
            {
                self.server_hello = server_hello(body).or(self.server_hello);
                self.was_retry |=
                    self.server_hello.is_some_and(|server_hello| server_hello.is_retry);
            }
            11 if self.server_hello.is_some() => self.chain = chain(body).unwrap_or_default(),
            12 => drop(self.read_exchange(body)),
            14 => self.has_hello_done = true,
            _ => {}
        }
    }

    /// Whether a server has sent all that it will in the clear.
    pub(crate) fn is_complete(&self) -> bool {
        let is_over =
            self.alert.is_some() || self.is_malformed || self.has_keys || self.has_hello_done;
        is_over
            || self.server_hello.is_some_and(|one| !one.is_retry && !names::is_legacy(one.version))
    }

    fn read_exchange(&mut self, mut body: ByteReader<'_>) -> Option<()> {
        let ServerHello { version, cipher, .. } = self.server_hello?;
        if names::cipher(cipher?).contains("PSK") {
            body.sized(2)?;
        }
        match names::exchange_of_suite(cipher?)? {
            "ECDHE" => {
                let is_named = body.u8()? == 3;
                self.exchange = Some(if is_named {
                    names::group(body.u16()?)
                } else {
                    "explicit-curve".into()
                });
                body.sized(1).filter(|_| is_named)?;
            }
            "DHE" => {
                let mut prime = body.sized(2)?.0.iter().skip_while(|byte| **byte == 0);
                let bits = prime.next()?.ilog2() as usize + 1 + 8 * prime.count();
                self.exchange = Some(format!("dhe{bits}"));
                body.sized(2).and(body.sized(2))?;
            }
            _ => return None,
        }
        self.scheme = body.u16().filter(|_| matches!(version, TLS12 | 0xfefd));
        Some(())
    }

    /// Also the hello in SSLv2's form with which old clients offered later versions.
    fn read_ssl2(&mut self, stream: &mut ByteReader<'_>) -> Option<()> {
        let mut rest = *stream;
        let length = rest.number(2)?.checked_sub(0x8000)?;
        let mut body = ByteReader(rest.take_some(length));
        match body.0 {
            [1, 0, 2, ..] | [1, 3, 0..=3, ..] => {
                body.take(3)?;
                let parts = body.number(2)? + body.number(2)? + body.number(2)?;
                self.client_hello = Some((parts + 9 == length).then(ClientHello::default)?);
            }
            [4, 0 | 1, 0 | 1, 0, 2, ..] => {
                body.take(5)?;
                let lengths = [body.number(2)?, body.number(2)?, body.number(2)?];
                (lengths.iter().sum::<usize>() + 11 == length).then_some(())?;
                self.chain.extend(
                    body.take(lengths[0]).filter(|der| !der.is_empty()).map(<[u8]>::to_vec),
                );
                self.server_hello = Some(ServerHello { version: SSL2, ..ServerHello::default() });
                self.has_hello_done = stream.0.len() >= length + 2;
                rest = ByteReader(&[]);
            }
            _ => return None,
        }
        *stream = rest;
        Some(())
    }
}

fn client_hello(mut body: ByteReader<'_>, is_datagram: bool) -> Option<ClientHello> {
    body.take(34).filter(|start| matches!(start, [3 | 0xfe | 1, ..]))?;
    body.sized(1).filter(|session| session.0.len() <= 32)?;
    if is_datagram {
        body.sized(1)?;
    }
    body.sized(2).filter(|suites| suites.0.len().is_multiple_of(2))?;
    body.sized(1)?;
    let mut client_hello = ClientHello::default();
    for (kind, mut value) in extensions(body) {
        let Some(mut list) = value.sized(2) else { continue };
        match kind {
            0 => client_hello.sni = list.u8().and(list.sized(2)).map(|name| text(name.0)),
            10 => client_hello.groups = list.codes().take(256).collect(),
            51 => {
                let shares = std::iter::from_fn(|| list.u16().filter(|_| list.sized(2).is_some()));
                client_hello.shares = shares.take(16).collect();
            }
            _ => {}
        }
    }
    Some(client_hello)
}

fn server_hello(mut body: ByteReader<'_>) -> Option<ServerHello> {
    let version = body.u16().filter(|code| matches!(code >> 8, 3 | 0x7f | 0xfe | 1))?;
    let is_retry = body.take(32)? == RETRY_RANDOM;
    // The early drafts of TLS 1.3 had neither a session nor a compression method.
    let is_early_draft = version >> 8 == 0x7f;
    if !is_early_draft {
        body.sized(1).filter(|session| session.0.len() <= 32)?;
    }
    let mut server_hello =
        ServerHello { version, cipher: Some(body.u16()?), is_retry, ..ServerHello::default() };
    body.take(usize::from(!is_early_draft))?;
    for (kind, mut value) in extensions(body) {
        match kind {
            43 => server_hello.version = value.u16()?,
            40 | 51 => server_hello.group = value.u16(),
            41 => server_hello.takes_ticket = true,
            _ => {}
        }
    }
    Some(server_hello)
}

fn chain(mut body: ByteReader<'_>) -> Option<Vec<Vec<u8>>> {
    let mut list = body.sized(3)?;
    Some(std::iter::from_fn(|| Some(list.sized(3)?.0.to_vec())).take(MAX_CHAIN).collect())
}

fn extensions(mut body: ByteReader<'_>) -> impl Iterator<Item = (u16, ByteReader<'_>)> {
    let length = body.number(2).unwrap_or_default();
    let mut list = ByteReader(body.take_some(length));
    std::iter::from_fn(move || list.u16().zip(list.sized(2)))
}

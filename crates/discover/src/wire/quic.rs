//! Reading and writing the hellos in QUIC's Initial packets, whose keys anyone can work out (RFC 9001, 9369).

use aws_lc_rs::aead::quic::{AES_128, HeaderProtectionKey};
use aws_lc_rs::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use aws_lc_rs::hkdf::{HKDF_SHA256, KeyType, Prk, Salt};

use crate::wire::ByteReader;
use crate::wire::reassembly::Reassembly;
use crate::wire::tls::HandshakeSummary;

/// Initial packets that may fail to open before a flow is given up.
const MAX_FAILURES: u8 = 16;
const LEAST_DATAGRAM_BYTES: usize = 1200;
/// Of a ClientHello in each datagram, which leaves room for a token.
const PIECE_BYTES: usize = 900;
const LABELS: [&str; 2] = ["client in", "server in"];

struct QuicVersion {
    salt: &'static [u8; 20],
    prefix: &'static str,
    initial_type: u8,
}

const V1: QuicVersion = QuicVersion {
    salt: b"\x38\x76\x2c\xf7\xf5\x59\x34\xb3\x4d\x17\x9a\xe6\xa4\xc8\x0c\xad\xcc\xbb\x7f\x0a",
    prefix: "quic",
    initial_type: 0,
};
const V2: QuicVersion = QuicVersion {
    salt: b"\x0d\xed\xe3\xde\xf7\x00\xa6\xdb\x81\x93\x81\xbe\x6e\x26\x9d\xcb\xf9\xbd\x2e\xd9",
    prefix: "quicv2",
    initial_type: 1,
};

#[derive(Default)]
pub(crate) struct Quic {
    /// The connection ID that the keys come from: the first that the client sent to, or a Retry's.
    origin: Vec<u8>,
    /// The client's and the server's.
    streams: Option<[Reassembly; 2]>,
    /// Which end sent what opened with the client's keys.
    pub(crate) client: Option<usize>,
    /// Packets that came before the client's first, and wait for its keys.
    early: Vec<(usize, Vec<u8>)>,
    failures: u8,
    /// The error with which the server closed the connection.
    pub(crate) close_code: Option<u64>,
}

fn version_of(datagram: &[u8]) -> Option<&'static QuicVersion> {
    match datagram {
        [0x80..=0xff, 0, 0, 0, 1, 0..=20, ..] => Some(&V1),
        [0x80..=0xff, 0x6b, 0x33, 0x43, 0xcf, 0..=20, ..] => Some(&V2),
        _ => None,
    }
}

pub(crate) fn is_quic(datagram: &[u8]) -> bool {
    version_of(datagram).is_some()
        || matches!(datagram, [0xc0..=0xff, 0xff, 0, 0, 13..=34, 0..=20, ..])
}

impl Quic {
    pub(crate) fn add(&mut self, sender: usize, datagram: &[u8]) {
        let mut rest = ByteReader(datagram);
        while self.failures < MAX_FAILURES && self.add_packet(sender, &mut rest).is_some() {}
        if self.client.is_some() {
            std::mem::take(&mut self.early)
                .iter()
                .for_each(|(sender, early)| self.add(*sender, early));
        }
    }

    /// The client's and the server's.
    pub(crate) fn summary(&self) -> [HandshakeSummary; 2] {
        [0, 1].map(|end| {
            let mut summary = HandshakeSummary::default();
            self.streams.iter().for_each(|streams| _ = summary.read_messages(streams[end].bytes()));
            summary
        })
    }

    pub(crate) fn weight(&self) -> usize {
        let early = self.early.iter().map(|(_, packet)| packet.len());
        self.streams.iter().flatten().map(Reassembly::weight).chain(early).sum()
    }

    /// Initial packets come first in a datagram, so this stops at any other.
    fn add_packet(&mut self, sender: usize, rest: &mut ByteReader<'_>) -> Option<()> {
        let start = rest.0;
        let version =
            version_of(start).filter(|version| start[0] >> 4 & 3 == version.initial_type)?;
        rest.take(5)?;
        let (destination, _source) = (rest.sized(1)?.0, rest.sized(1)?);
        let token_length = rest.varint()?.try_into().ok()?;
        rest.take(token_length)?;
        let length = rest.varint()?.try_into().ok()?;
        let number_at = start.len() - rest.0.len();
        rest.take(length)?;
        let packet = &start[..number_at + length];

        let known = self.client.map(|client| (&self.origin[..], usize::from(client != sender)));
        let fresh = (self.client != Some(1 - sender)).then_some((destination, 0));
        let opened = known.into_iter().chain(fresh).find_map(|(origin, end)| {
            Some((origin.to_vec(), end, open(packet, number_at, version, origin, LABELS[end])?))
        });
        let Some((origin, end, frames)) = opened else {
            self.failures += 1;
            self.early.extend(
                (self.client.is_none() && self.early.len() < 4).then(|| (sender, packet.to_vec())),
            );
            return None;
        };
        (self.origin, self.client) = (origin, self.client.or(Some(sender)));
        let streams = self.streams.get_or_insert_with(|| [(); 2].map(|()| Reassembly::from_zero()));
        let close_code = add_frames(ByteReader(&frames), &mut streams[end]);
        self.close_code = self.close_code.or(close_code.filter(|_| end == 1));
        Some(())
    }
}

/// Gives the error code, if they close the connection.
pub(crate) fn add_frames(mut frames: ByteReader<'_>, stream: &mut Reassembly) -> Option<u64> {
    loop {
        match frames.varint()? {
            // PADDING and PING.
            0 | 1 => {}
            // ACK, without and with ECN's counts.
            kind @ (2 | 3) => {
                let ranges = frames.varint().and(frames.varint()).and(frames.varint())?;
                (0..1 + 2 * ranges + 3 * (kind - 2)).try_for_each(|_| frames.varint().map(drop))?;
            }
            // CRYPTO.
            6 => {
                let (offset, length) = (frames.varint()?, frames.varint()?);
                stream.add(offset.try_into().ok()?, frames.take(length.try_into().ok()?)?);
            }
            // CONNECTION_CLOSE.
            0x1c => return frames.varint(),
            _ => return None,
        }
    }
}

/// A ClientHello in version 1 datagrams. `ids` are the destination's and the source's.
pub(crate) fn client_initials(
    hello: &[u8],
    ids: [&[u8]; 2],
    token: &[u8],
    attempt: u8,
) -> Vec<Vec<u8>> {
    let varint = |number: usize| (0x4000 | number as u16).to_be_bytes();
    let seal = |(index, piece): (usize, &[u8])| {
        let keys = InitialKeys::new(&V1, ids[0], LABELS[0])?;
        let mut frames =
            [&[6][..], &varint(index * PIECE_BYTES), &varint(piece.len()), piece].concat();
        let ids = ids.map(|id| [&[id.len() as u8], id].concat()).concat();
        let start = [&[0xc3, 0, 0, 0, 1][..], &ids, &varint(token.len()), token].concat();
        // A server drops a smaller datagram. The length, the number and the tag take 22 bytes.
        frames.resize(frames.len().max(LEAST_DATAGRAM_BYTES.saturating_sub(start.len() + 22)), 0);
        let number = [0, 0, attempt, index as u8];
        let mut header = [&start[..], &varint(frames.len() + 20), &number].concat();
        keys.key
            .seal_in_place_append_tag(keys.nonce(&number), Aad::from(&header), &mut frames)
            .ok()?;
        let (mask, number_at) = (keys.header.new_mask(&frames[..16]).ok()?, header.len() - 4);
        header[0] ^= mask[0] & 0x0f;
        header[number_at..].iter_mut().zip(&mask[1..]).for_each(|(byte, mask)| *byte ^= mask);
        Some([header, frames].concat())
    };
    hello.chunks(PIECE_BYTES).enumerate().filter_map(seal).collect()
}

/// The connection ID and the token of a version 1 Retry.
pub(crate) fn retry(datagram: &[u8]) -> Option<(Vec<u8>, Vec<u8>)> {
    let [0xf0..=0xff, 0, 0, 0, 1, rest @ ..] = datagram else { return None };
    let mut rest = ByteReader(rest);
    let (_ours, theirs) = (rest.sized(1)?, rest.sized(1)?.0);
    let token = rest.0.get(..rest.0.len().checked_sub(16)?).filter(|token| token.len() < 1024)?;
    Some((theirs.to_vec(), token.to_vec()))
}

/// One end's.
struct InitialKeys {
    header: HeaderProtectionKey,
    key: LessSafeKey,
    iv: [u8; 12],
}

impl InitialKeys {
    fn new(version: &QuicVersion, origin: &[u8], label: &str) -> Option<Self> {
        let initial = Salt::new(HKDF_SHA256, version.salt).extract(origin);
        let secret = Prk::new_less_safe(HKDF_SHA256, &expand::<32>(&initial, label)?);
        let name = |part: &str| format!("{} {part}", version.prefix);
        let key = UnboundKey::new(&AES_128_GCM, &expand::<16>(&secret, &name("key"))?).ok()?;
        Some(Self {
            header: HeaderProtectionKey::new(&AES_128, &expand::<16>(&secret, &name("hp"))?)
                .ok()?,
            key: LessSafeKey::new(key),
            iv: expand(&secret, &name("iv"))?,
        })
    }

    fn nonce(&self, packet_number: &[u8]) -> Nonce {
        let mut nonce = self.iv;
        nonce
            .iter_mut()
            .rev()
            .zip(packet_number.iter().rev())
            .for_each(|(byte, number)| *byte ^= number);
        Nonce::assume_unique_for_key(nonce)
    }
}

fn open(
    packet: &[u8],
    number_at: usize,
    version: &QuicVersion,
    origin: &[u8],
    label: &str,
) -> Option<Vec<u8>> {
    let keys = InitialKeys::new(version, origin, label)?;
    let mask = keys.header.new_mask(packet.get(number_at + 4..number_at + 20)?).ok()?;
    let first = packet[0] ^ (mask[0] & 0x0f);
    let (header, sealed) = packet.split_at(number_at + usize::from(first & 3) + 1);
    let (mut header, mut sealed) = (header.to_vec(), sealed.to_vec());
    header[0] = first;
    header[number_at..].iter_mut().zip(&mask[1..]).for_each(|(byte, mask)| *byte ^= mask);
    let nonce = keys.nonce(&header[number_at..]);
    let length = keys.key.open_in_place(nonce, Aad::from(header), &mut sealed).ok()?.len();
    sealed.truncate(length);
    Some(sealed)
}

/// TLS 1.3's HKDF-Expand-Label, with no context.
fn expand<const N: usize>(secret: &Prk, label: &str) -> Option<[u8; N]> {
    struct Length(usize);
    impl KeyType for Length {
        fn len(&self) -> usize {
            self.0
        }
    }
    let info: [&[u8]; 4] =
        [&[0, N as u8, 6 + label.len() as u8], b"tls13 ", label.as_bytes(), &[0]];
    let mut output = [0; N];
    secret.expand(&info, Length(N)).ok()?.fill(&mut output).ok()?;
    Some(output)
}

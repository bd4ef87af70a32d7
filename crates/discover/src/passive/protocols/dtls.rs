//! Joining a DTLS handshake's fragments into messages.

use std::collections::BTreeMap;

use crate::wire::ByteReader;
use crate::wire::reassembly::Reassembly;
use crate::wire::tls::{APPLICATION_DATA, HANDSHAKE, HandshakeSummary};

const MAX_MESSAGES: usize = 12;

/// What one end has sent.
#[derive(Default)]
pub(crate) struct Dtls {
    /// Each one's kind, length and bytes, by its place in the handshake.
    messages: BTreeMap<u16, (u8, usize, Reassembly)>,
    /// The last record that wasn't a handshake's in the clear.
    other: Option<(u8, Vec<u8>)>,
}

pub(crate) fn is_dtls(datagram: &[u8]) -> bool {
    let [20..=25, 0xfe, 0xfd | 0xff, 0, _, _, _, _, _, _, _, high, low, rest @ ..] = datagram
    else {
        return false;
    };
    usize::from(u16::from_be_bytes([*high, *low])) <= rest.len()
}

impl Dtls {
    pub(crate) fn add(&mut self, datagram: &[u8]) -> Option<()> {
        let mut rest = ByteReader(datagram);
        while is_dtls(rest.0) {
            let (header, body) = (rest.take(11)?, rest.sized(2)?);
            match (header[0], header[4]) {
                (HANDSHAKE, 0) => drop(self.add_fragments(body)),
                (kind, 0) => self.other = Some((kind, body.0.iter().copied().take(3).collect())),
                (APPLICATION_DATA, _) => self.other = Some((APPLICATION_DATA, Vec::new())),
                _ => {}
            }
        }
        Some(())
    }

    fn add_fragments(&mut self, mut record: ByteReader<'_>) -> Option<()> {
        while self.messages.len() <= MAX_MESSAGES {
            let (kind, length, place) = (record.u8()?, record.number(3)?, record.u16()?);
            let (offset, piece) = (record.number(3)?, record.sized(3)?);
            let message = self
                .messages
                .entry(place)
                .or_insert_with(|| (kind, length, Reassembly::from_zero()));
            message.2.add(offset as u32, piece.0);
        }
        None
    }

    pub(crate) fn summary(&self) -> HandshakeSummary {
        let mut summary = HandshakeSummary::default();
        let mut due = None;
        for (place, (kind, length, reassembly)) in &self.messages {
            // Otherwise a ServerHelloDone that overtook the key exchange would complete it too soon.
            let is_next = summary.server_hello.is_none() || due == Some(*place);
            match reassembly.bytes().get(..*length) {
                Some(body) if is_next || *kind != 14 => summary.read_message(*kind, body, true),
                _ => continue,
            }
            due = is_next.then(|| place.wrapping_add(1));
        }
        self.other.iter().for_each(|(kind, body)| summary.read_other(*kind, body));
        summary
    }

    pub(crate) fn weight(&self) -> usize {
        self.messages.values().map(|(_, _, reassembly)| 128 + reassembly.weight()).sum()
    }
}

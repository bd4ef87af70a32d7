//! Joining IP fragments, in which a post-quantum hello over UDP often comes.

use std::net::IpAddr;

use super::generations::GenerationalMap;
use crate::wire::reassembly::Reassembly;

const GENERATION: usize = 32;

/// Its source, destination and identification.
pub(crate) type DatagramId = (IpAddr, IpAddr, u32);

/// For each datagram, what has come of it and its length.
#[derive(Default)]
pub(crate) struct Fragments {
    open: GenerationalMap<DatagramId, (Reassembly, Option<usize>)>,
    /// Datagrams whose first piece came, and that never became whole.
    lost: u64,
}

impl Fragments {
    /// Gives the payload once it is whole.
    pub(crate) fn add(
        &mut self,
        id: DatagramId,
        offset: u16,
        is_last: bool,
        piece: &[u8],
    ) -> Option<Vec<u8>> {
        if self.open.current_len() >= GENERATION {
            self.rotate();
        }
        let ((reassembly, length), _) = self.open.touch(id, || (Reassembly::from_zero(), None));
        reassembly.add(offset.into(), piece);
        *length = length.or(is_last.then_some(usize::from(offset) + piece.len()));
        let whole = reassembly.bytes().get(..(*length)?)?.to_vec();
        self.open.remove(&id);
        Some(whole)
    }

    /// How many datagrams never became whole.
    pub(crate) fn finish(mut self) -> u64 {
        self.rotate();
        self.rotate();
        self.lost
    }

    fn rotate(&mut self) {
        // A piece that is repeated after its datagram was whole is no loss.
        let forgotten = self.open.rotate();
        self.lost += forgotten.filter(|(_, (pieces, _))| !pieces.bytes().is_empty()).count() as u64;
    }
}

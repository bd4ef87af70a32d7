//! Joining IP fragments, in which a post-quantum hello over UDP often comes.

use std::net::IpAddr;

use super::assembly::Assembly;
use super::generations::Generations;

const GENERATION: usize = 32;

/// Its source, destination and identification.
pub(super) type DatagramId = (IpAddr, IpAddr, u32);

/// For each datagram, what has come of it and its length.
#[derive(Default)]
pub(super) struct Fragments {
    open: Generations<DatagramId, (Assembly, Option<usize>)>,
    /// Datagrams whose first piece came, and that never became whole.
    lost: u64,
}

impl Fragments {
    /// Gives the payload once it is whole.
    pub(super) fn add(
        &mut self,
        id: DatagramId,
        offset: u16,
        is_last: bool,
        piece: &[u8],
    ) -> Option<Vec<u8>> {
        if self.open.young_count() >= GENERATION {
            self.turn();
        }
        let ((assembly, length), _) = self.open.touch(id, || (Assembly::from_zero(), None));
        assembly.add(offset.into(), piece);
        *length = length.or(is_last.then_some(usize::from(offset) + piece.len()));
        let whole = assembly.bytes().get(..(*length)?)?.to_vec();
        self.open.remove(&id);
        Some(whole)
    }

    /// How many datagrams never became whole.
    pub(super) fn finish(mut self) -> u64 {
        self.turn();
        self.turn();
        self.lost
    }

    fn turn(&mut self) {
        // A piece that is repeated after its datagram was whole is no loss.
        let forgotten = self.open.turn();
        self.lost += forgotten.filter(|(_, (pieces, _))| !pieces.bytes().is_empty()).count() as u64;
    }
}

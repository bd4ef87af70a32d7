//! Counting each connection's round trips, bytes and retransmissions from its packets.
//!
//! No clock is read. A packet is one crossing later than the latest that its sender has received,
//! so a slow machine changes no count.

use std::collections::HashMap;

use etherparse::{SlicedPacket, TransportSlice};

const CLIENT: usize = 0;
const SERVER: usize = 1;

/// By the client's port and first sequence number, since a port may be used again.
#[derive(Default)]
pub(super) struct FlowCounter {
    open: HashMap<u16, (u32, FlowStats)>,
    replaced: Vec<FlowStats>,
}

/// Each pair is the client's, and then the server's.
#[derive(Default)]
pub(super) struct FlowStats {
    received_crossings: [u32; 2],
    next_sequence: [Option<u32>; 2],
    /// Payload, counted once.
    pub(super) bytes: [usize; 2],
    pub(super) retransmissions: u32,
    /// Until the last of the server's data was first sent.
    answer_crossings: u32,
}

#[derive(Clone, Copy)]
pub(super) struct PacketTag {
    port: u16,
    crossings: u32,
}

impl FlowCounter {
    pub(super) fn sent(&mut self, from: usize, packet: &[u8]) -> Option<PacketTag> {
        let Some(TransportSlice::Tcp(segment)) = SlicedPacket::from_ip(packet).ok()?.transport
        else {
            return None;
        };
        let port = if from == CLIENT { segment.source_port() } else { segment.destination_port() };
        let (sequence, payload) = (segment.sequence_number(), segment.payload().len());
        if from == CLIENT
            && segment.syn()
            && self.open.get(&port).is_none_or(|(first, _)| *first != sequence)
        {
            self.replaced.extend(
                self.open.insert(port, (sequence, FlowStats::default())).map(|(_, flow)| flow),
            );
        }
        let (_, flow) = self.open.get_mut(&port)?;
        let (crossings, length) =
            (flow.received_crossings[from] + 1, payload as u32 + u32::from(segment.syn()));
        let (end, next) =
            (sequence.wrapping_add(length), flow.next_sequence[from].unwrap_or(sequence));
        match end.wrapping_sub(next).cast_signed() {
            _ if length == 0 => {}
            ..=0 => flow.retransmissions += 1,
            new => {
                flow.next_sequence[from] = Some(end);
                flow.bytes[from] += payload.min(new as usize);
                if from == SERVER {
                    flow.answer_crossings = crossings;
                }
            }
        }
        Some(PacketTag { port, crossings })
    }

    pub(super) fn delivered(&mut self, from: usize, tag: Option<PacketTag>) {
        if let Some(PacketTag { port, crossings }) = tag
            && let Some((_, flow)) = self.open.get_mut(&port)
        {
            let latest = &mut flow.received_crossings[1 - from];
            *latest = crossings.max(*latest);
        }
    }

    /// Gives those seen so far, and forgets them.
    pub(super) fn take(&mut self) -> Vec<FlowStats> {
        self.replaced.drain(..).chain(self.open.drain().map(|(_, (_, flow))| flow)).collect()
    }
}

impl FlowStats {
    pub(super) fn round_trips(&self) -> u32 {
        self.answer_crossings / 2
    }
}

#[cfg(test)]
mod tests {
    use etherparse::PacketBuilder;

    use super::*;

    /// Sends a segment, and delivers it unless it is lost. One with no payload is a SYN.
    fn cross(flows: &mut FlowCounter, from: usize, sequence: u32, length: usize, is_lost: bool) {
        let ports = if from == CLIENT { [5000, 443] } else { [443, 5000] };
        let builder = PacketBuilder::ipv4([0; 4], [0; 4], 64).tcp(ports[0], ports[1], sequence, 0);
        let mut packet = Vec::new();
        if length == 0 { builder.syn() } else { builder }
            .write(&mut packet, &vec![0; length])
            .unwrap();
        let tag = flows.sent(from, &packet);
        flows.delivered(from, tag.filter(|_| !is_lost));
    }

    #[test]
    fn a_flight_is_one_crossing_and_a_retransmission_adds_no_bytes() {
        let mut flows = FlowCounter::default();
        for (from, sequence, length, is_lost) in [
            (CLIENT, u32::MAX - 9, 0, false),
            (SERVER, 0, 0, false),
            (CLIENT, u32::MAX - 8, 100, true),
            (CLIENT, u32::MAX - 8, 100, false),
            (SERVER, 1, 1000, false),
            (SERVER, 1001, 1000, false),
            (CLIENT, 91, 50, false),
            (SERVER, 2001, 10, false),
            (CLIENT, 77, 0, false),
        ] {
            cross(&mut flows, from, sequence, length, is_lost);
        }
        let all = flows.take();
        assert_eq!(
            (all.len(), all[0].round_trips(), all[0].bytes, all[0].retransmissions),
            (2, 3, [150, 2010], 1)
        );
    }
}

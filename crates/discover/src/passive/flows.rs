//! Every open connection, in bounded memory.

use std::net::SocketAddr;

use etherparse::IpNumber;
use jiff::Timestamp;
use qshield_findings::{Finding, Inventory, NetworkFinding, SensitivePattern, Source, Transport};

use super::buffers::fragments::Fragments;
use super::buffers::generations::GenerationalMap;
use super::filter::Filter;
use super::flow::{FlowContext, TrackedFlow};
use super::packet::{self, Packet};
use super::protocols::dns::{self, DnsNames};
use super::protocols::sensitive::Detectors;
use super::protocols::stream::Classified;
use crate::wire::chain::record_chain;

/// A generation ends at any of these. A flow that a whole one passes by is classified and forgotten.
const MAX_FLOWS: usize = 100_000;
const MAX_BYTES: usize = 24 << 20;
const MICROSECONDS: u64 = 60_000_000;

/// Its protocol, and its two ends in order.
type FlowKey = (IpNumber, [SocketAddr; 2]);

pub(super) struct FlowTable {
    table: GenerationalMap<FlowKey, TrackedFlow>,
    /// Of the present generation.
    weight: usize,
    began: i64,
    /// A flow may have been classified before its handshake was over.
    was_overloaded: bool,
    fragments: Fragments,
    sink: FindingSink,
    pub(super) filter: Filter,
}

struct FindingSink {
    source: Source,
    detectors: Detectors,
    names: DnsNames,
    inventory: Inventory,
}

impl FlowTable {
    pub(super) fn new(source: Source, patterns: &[SensitivePattern]) -> Self {
        let (table, fragments, names, inventory) = Default::default();
        let sink = FindingSink { source, detectors: Detectors::new(patterns), names, inventory };
        Self {
            table,
            weight: 0,
            began: 0,
            was_overloaded: false,
            fragments,
            sink,
            filter: Filter::default(),
        }
    }

    pub(super) fn inventory(&mut self) -> &mut Inventory {
        &mut self.sink.inventory
    }

    /// `time` is in microseconds since 1970. Says whether the frame was understood.
    pub(super) fn add(&mut self, time: i64, frame: (u16, &[u8])) -> bool {
        self.age(time);
        let Self { table, weight, fragments, sink, filter, .. } = self;
        packet::decapsulate(frame, fragments, &mut |packet: Packet<'_>| {
            if packet.from.port() == dns::PORT {
                let length_bytes = if packet.tcp.is_some() { 2 } else { 0 };
                sink.names.learn(packet.payload.get(length_bytes..).unwrap_or_default());
            }
            if packet.tcp.is_none()
                && [packet.from, packet.to].iter().any(|end| end.port() == dns::PORT)
                && dns::is_message(packet.payload)
            {
                return;
            }
            if !filter.passes([packet.from, packet.to]) {
                return;
            }
            let sender = usize::from(packet.from > packet.to);
            let ends = [packet.from.min(packet.to), packet.from.max(packet.to)];
            let key = (packet.protocol, ends);
            let (flow, is_new) = table.touch(key, || TrackedFlow::new(&ends, time));
            let before = if is_new { 0 } else { flow.weight() };
            if flow.is_replaced_by(&packet, time) {
                sink.collect(&key, flow, TrackedFlow::finish);
                *flow = TrackedFlow::new(&ends, time);
            }
            flow.last_seen = flow.last_seen.max(time);
            sink.collect(&key, flow, |flow, cx| flow.add(sender, &packet, cx));
            *weight = (*weight + flow.weight()).saturating_sub(before);
        })
    }

    pub(super) fn age(&mut self, time: i64) {
        let is_full = self.table.current_len() >= MAX_FLOWS || self.weight >= MAX_BYTES;
        if is_full || time.abs_diff(self.began) >= MICROSECONDS {
            self.was_overloaded |= is_full && time.abs_diff(self.began) < 1_000_000;
            (self.weight, self.began) = (0, time);
            self.rotate();
        }
    }

    /// Reports the cleartext connections that began before `time` and are still open.
    pub(super) fn report_older_than(&mut self, time: i64) {
        for (key, flow) in self.table.iter_mut().filter(|(_, flow)| flow.first_seen < time) {
            self.sink.collect(key, flow, TrackedFlow::report_so_far);
        }
    }

    pub(super) fn finish(mut self) -> Inventory {
        self.rotate();
        self.rotate();
        let FindingSink { names, mut inventory, source, .. } = self.sink;
        if let count @ 1.. = self.fragments.finish() {
            let reason =
                format!("{count} fragmented datagrams never became whole, so they weren't read");
            inventory.add(NetworkFinding::unread("IP fragments", source, reason));
        }
        inventory.name_by(|address| names.of(address));
        if self.was_overloaded {
            inventory.warn(
                "so many connections were open at once that some may have been judged on a part",
            );
        }
        inventory
    }

    fn rotate(&mut self) {
        for (key, mut flow) in self.table.rotate() {
            self.sink.collect(&key, &mut flow, TrackedFlow::finish);
        }
    }
}

impl FindingSink {
    /// Runs one step of a flow, and keeps what it reports.
    fn collect(
        &mut self,
        key: &FlowKey,
        flow: &mut TrackedFlow,
        step: impl FnOnce(&mut TrackedFlow, &mut FlowContext<'_>),
    ) {
        let mut cx = FlowContext { detectors: &self.detectors, reports: Vec::new() };
        step(flow, &mut cx);
        for (classified, is_counted) in cx.reports {
            self.add(key, flow, classified, is_counted);
        }
    }

    fn add(&mut self, key: &FlowKey, flow: &TrackedFlow, classified: Classified, is_counted: bool) {
        let ((protocol, ends), times) = (key, [flow.first_seen, flow.last_seen]);
        let (client, server) = (ends[classified.client], ends[1 - classified.client]);
        if server.port() == dns::PORT && classified.finding.speaks("dns") {
            return;
        }
        let transport = match *protocol {
            IpNumber::TCP => Some(Transport::Tcp),
            IpNumber::UDP => Some(Transport::Udp),
            _ => None,
        };
        let [first_seen, last_seen] = times.map(|time| Timestamp::from_microsecond(time).ok());
        let mut finding = NetworkFinding {
            server: if transport.is_some() { server.to_string() } else { server.ip().to_string() },
            name: classified.finding.name.or_else(|| self.names.of(server.ip())),
            transport,
            sources: [self.source].into(),
            connections: (!is_counted).into(),
            client: transport.and(Some(client)),
            clients: [client.ip()].into(),
            ..classified.finding
        };
        // Reading certificates is the slowest step, so it is done once for each finding.
        if !self.inventory.has_chain_for(&finding) {
            record_chain(&mut finding, &classified.chain);
        }
        self.inventory.add(Finding { first_seen, last_seen, ..finding.into() });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_generation_ends_at_100_000_connections() {
        let (mut flows, any) =
            (FlowTable::new(Source::Capture, &[]), SocketAddr::from(([0; 4], 0)));
        for count in 1..=100_000_u32 {
            flows.age(0);
            let ends = [any, (count.to_be_bytes(), 1).into()];
            flows.table.touch((IpNumber::TCP, ends), || TrackedFlow::new(&ends, 0));
        }
        assert!(!flows.was_overloaded);
        flows.age(0);
        assert!(flows.was_overloaded && flows.table.current_len() == 0);
    }

    #[test]
    fn a_generation_ends_at_24_mib_and_a_quick_end_is_warned_of() {
        let (mut flows, mut packet) = (FlowTable::new(Source::Capture, &[]), Vec::new());
        let builder = etherparse::PacketBuilder::ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64);
        builder.tcp(40_000, 443, 0, 1000).syn().write(&mut packet, &[]).unwrap();
        flows.weight = (24 << 20) - 1;
        flows.add(0, (0x0800, &packet));
        assert!(!flows.was_overloaded);
        flows.age(0);
        assert!(flows.finish().into_scan(|_| {}).warnings[0].contains("so many connections"));
    }

    #[test]
    fn a_connection_is_remembered_for_up_to_two_minutes_after_its_last_packet() {
        let (mut flows, ends) =
            (FlowTable::new(Source::Capture, &[]), [SocketAddr::from(([0; 4], 0)); 2]);
        flows.table.touch((IpNumber::TCP, ends), || TrackedFlow::new(&ends, 0));
        let remembered = [59, 60, 119, 120].map(|seconds| {
            flows.age(seconds * 1_000_000);
            flows.table.iter_mut().count()
        });
        assert_eq!(remembered, [1, 1, 1, 0]);
    }
}

//! Reading pcap and pcapng files, a block at a time.

use std::collections::BTreeSet;
use std::io::Read;

use anyhow::{Result, bail};
use pcap_parser::traits::PcapNGPacketBlock;
use pcap_parser::{Block, PcapBlockOwned, PcapError, create_reader};
use qshield_findings::{Inventory, NetworkFinding, SensitivePattern, Source};

use super::flows::FlowTable;
use super::packet::link_layer;

const MAX_BLOCK_BYTES: usize = 4 << 20;
const MAX_INTERFACES: usize = 4096;

#[derive(Clone, Copy)]
struct Interface {
    link_type: i32,
    ticks_per_second: u64,
    offset_seconds: i64,
}

/// Takes one file after another, so that a connection may span them.
pub struct Captures {
    flows: FlowTable,
    interfaces: Vec<Interface>,
    time: i64,
    counts: PacketCounts,
}

/// Of the present file.
#[derive(Default)]
struct PacketCounts {
    packets: u64,
    /// Of a known link type, but damaged or in a network protocol that has no reader.
    unreached: u64,
    unread: u64,
    shortened: u64,
    unknown_links: BTreeSet<i32>,
}

impl Captures {
    pub fn new(patterns: &[SensitivePattern]) -> Self {
        Self {
            flows: FlowTable::new(Source::Capture, patterns),
            interfaces: Vec::new(),
            time: 0,
            counts: PacketCounts::default(),
        }
    }

    /// A file that goes wrong after its header gives what came before, and an unknown finding.
    pub fn read(&mut self, name: &str, file: impl Read + Send) -> Result<()> {
        let mut reader = match create_reader(MAX_BLOCK_BYTES + 1, file) {
            Ok(reader) => reader,
            Err(PcapError::Eof) => bail!("{name} is empty"),
            Err(PcapError::ReadError) => bail!("{name} can't be read; give a capture file"),
            Err(_) => bail!(
                "{name} isn't a pcap or pcapng file; if it is compressed, pipe it in: zcat FILE | qshield scan capture -"
            ),
        };
        let problem = loop {
            match reader.next() {
                Ok((length, block)) => {
                    self.take(block);
                    reader.consume_noshift(length);
                }
                Err(PcapError::Eof) => break None,
                Err(PcapError::UnexpectedEof) => {
                    break (!reader.data().is_empty()).then_some("is cut off");
                }
                Err(PcapError::Incomplete(_)) => {
                    if reader.refill().is_err() {
                        break Some("can't be read");
                    }
                }
                Err(PcapError::BufferTooSmall) => {
                    break Some("is damaged, or has a block of over 4 MiB,");
                }
                Err(_) => break Some("is damaged"),
            }
        };
        self.report_gaps(name, problem)
    }

    pub fn finish(self) -> Inventory {
        self.flows.finish()
    }

    fn report_gaps(&mut self, name: &str, problem: Option<&str>) -> Result<()> {
        let PacketCounts { packets, unreached, unread, shortened, unknown_links } =
            std::mem::take(&mut self.counts);
        let of_links = format!(
            "{unread} packets have a link type that qshield doesn't read, {unknown_links:?}"
        );
        if unread > 0 && unread == packets {
            bail!(
                "{name}: {of_links}; capture on an Ethernet, loopback or tunnel interface, or on `any`"
            );
        }
        let gaps = [
            (unread > 0).then_some(of_links),
            problem.map(|problem| format!("it {problem} after {packets} packets; the findings are from those")),
            (packets == 0 && problem.is_none()).then(|| "it has no packets".to_owned()),
            (unreached > 0).then(|| format!("{unreached} of {packets} packets were damaged, or held no IP that could be reached")),
            (shortened > 0).then(|| format!("{shortened} packets were stored only in part; capture with -s 0")),
        ];
        let inventory = self.flows.inventory();
        for gap in gaps.into_iter().flatten() {
            inventory.warn(format!("{name}: {gap}"));
            inventory.add(NetworkFinding::unread(name, Source::Capture, gap));
        }
        Ok(())
    }

    fn take(&mut self, block: PcapBlockOwned<'_>) {
        match block {
            PcapBlockOwned::LegacyHeader(header) => {
                let ticks_per_second =
                    if header.is_nanosecond_precision() { 1_000_000_000 } else { 1_000_000 };
                // The high bits say whether frames end in a checksum.
                let link_type = header.network.0 & 0xffff;
                self.interfaces =
                    vec![Interface { link_type, ticks_per_second, offset_seconds: 0 }];
            }
            PcapBlockOwned::Legacy(packet) => {
                let per_second = self.interfaces.first().map_or(0, |one| one.ticks_per_second);
                let ticks = u64::from(packet.ts_sec) * per_second + u64::from(packet.ts_usec);
                self.packet(0, Some(ticks), packet.data, packet.origlen);
            }
            PcapBlockOwned::NG(Block::SectionHeader(_)) => self.interfaces.clear(),
            PcapBlockOwned::NG(Block::InterfaceDescription(one))
                if self.interfaces.len() < MAX_INTERFACES =>
            {
                let base = if one.if_tsresol & 0x80 == 0 { 10u64 } else { 2 };
                let ticks_per_second = base.saturating_pow((one.if_tsresol & 0x7f).into());
                self.interfaces.push(Interface {
                    link_type: one.linktype.0,
                    ticks_per_second,
                    offset_seconds: one.if_tsoffset,
                });
            }
            PcapBlockOwned::NG(Block::EnhancedPacket(packet)) => {
                let ticks = u64::from(packet.ts_high) << 32 | u64::from(packet.ts_low);
                self.packet(
                    packet.if_id as usize,
                    Some(ticks),
                    packet.packet_data(),
                    packet.origlen,
                );
            }
            PcapBlockOwned::NG(Block::SimplePacket(packet)) => {
                self.packet(0, None, packet.packet_data(), packet.origlen)
            }
            PcapBlockOwned::NG(_) => {}
        }
    }

    fn packet(&mut self, interface: usize, ticks: Option<u64>, frame: &[u8], length: u32) {
        self.counts.packets += 1;
        let Some(interface) = self.interfaces.get(interface) else {
            self.counts.unreached += 1;
            return;
        };
        self.counts.shortened += u64::from(frame.len() < length as usize);
        if let Some(ticks) = ticks {
            let (seconds, rest) =
                (ticks / interface.ticks_per_second, ticks % interface.ticks_per_second);
            let seconds = interface.offset_seconds.saturating_add_unsigned(seconds);
            let microseconds = rest.saturating_mul(1_000_000) / interface.ticks_per_second;
            self.time = seconds.saturating_mul(1_000_000).saturating_add_unsigned(microseconds);
        }
        match link_layer(interface.link_type) {
            Some(unwrap) => {
                let was_read = unwrap(frame).is_some_and(|inner| self.flows.add(self.time, inner));
                self.counts.unreached += u64::from(!was_read);
            }
            None => {
                self.counts.unread += 1;
                self.counts.unknown_links.insert(interface.link_type);
            }
        }
    }
}

//! From a frame, through its link layer and any tunnel, to a TCP or UDP payload.

use std::net::{IpAddr, SocketAddr};

use etherparse::{IpNumber, Ipv6ExtensionSlice, LaxIpSlice, TcpSlice};

use super::buffers::fragments::Fragments;
use crate::wire::ByteReader;

const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
/// As GRE names it.
const ETHERNET: u16 = 0x6558;
const ARP: u16 = 0x0806;
/// In an 802.3 frame, an EtherType follows this.
const SNAP: &[u8] = &[0xaa, 0xaa, 3, 0, 0, 0];
const VXLAN_PORT: u16 = 4789;
const GENEVE_PORT: u16 = 6081;
const GTP_USER_PORT: u16 = 2152;
const CAPWAP_DATA_PORT: u16 = 5247;
const MAX_TUNNELS: u8 = 3;

pub(super) struct Packet<'a> {
    pub(super) from: SocketAddr,
    pub(super) to: SocketAddr,
    /// Without TCP or UDP, both ports are 0.
    pub(super) protocol: IpNumber,
    pub(super) tcp: Option<TcpHeader>,
    pub(super) payload: &'a [u8],
}

#[derive(Clone, Copy)]
pub(super) struct TcpHeader {
    pub(super) sequence: u32,
    pub(super) syn: bool,
    pub(super) ack: bool,
    pub(super) fin: bool,
    pub(super) rst: bool,
}

/// Gives a frame's EtherType and what follows it.
pub(super) type LinkLayer = fn(&[u8]) -> Option<(u16, &[u8])>;

/// By its LINKTYPE number.
pub(super) fn link_layer(number: i32) -> Option<LinkLayer> {
    Some(match number {
        1 => |frame| Some((ETHERNET, frame)),
        // The loopbacks begin with an address family, whose numbers differ between systems.
        0 | 108 => |frame| Some((IPV4, frame.get(4..)?)),
        12 | 14 | 101 | 228 | 229 => |frame| Some((IPV4, frame)),
        9 | 50 => |frame| ppp(frame.strip_prefix(&[0xff, 3]).unwrap_or(frame)),
        113 => |frame| Some((ByteReader(frame.get(14..)?).u16()?, frame.get(16..)?)),
        276 => |frame| Some((ByteReader(frame).u16()?, frame.get(20..)?)),
        239 => nflog,
        _ => return None,
    })
}

fn ppp(frame: &[u8]) -> Option<(u16, &[u8])> {
    match frame {
        [0, 0x21 | 0x57, packet @ ..] | [0x21 | 0x57, packet @ ..] => Some((IPV4, packet)),
        // The link's own control protocols, but not its logins, only run the network, as ARP does.
        [0xc0, 0x21, ..] | [0x80, 0x21 | 0x57, ..] => Some((ARP, &[])),
        _ => None,
    }
}

/// The IP packet of a GTP-U G-PDU (3GPP TS 29.281).
fn inside_gtp(datagram: &[u8]) -> Option<&[u8]> {
    let mut rest = ByteReader(datagram);
    let &[flags @ 0x30..=0x37, 0xff, ..] = rest.take(8)? else { return None };
    let optional = if flags & 7 == 0 { 0 } else { rest.take(4)?[3] };
    let mut next_extension = if flags & 4 == 0 { 0 } else { optional };
    while next_extension != 0 {
        let words = usize::from(rest.u8()?);
        next_extension = *rest.take((4 * words).checked_sub(1)?)?.last()?;
    }
    Some(rest.0).filter(|packet| matches!(packet.first().map(|first| first >> 4), Some(4 | 6)))
}

/// The frame of an unfragmented CAPWAP data packet without DTLS (RFC 5415).
fn inside_capwap(datagram: &[u8]) -> Option<(u16, &[u8])> {
    let &[0, length, native, flags @ ..0x80, ..] = datagram else { return None };
    let frame = datagram.get(4 * usize::from(length >> 3)..).filter(|_| length >> 3 >= 2)?;
    // Keep-alives only run the network.
    if flags & 0x08 != 0 {
        return Some((ARP, &[]));
    } else if native & 1 == 0 {
        return Some((ETHERNET, frame));
    }
    // An 802.11 data frame has a SNAP header after its own, which has 24 bytes, or 26 with QoS.
    let inner = [24, 26].into_iter().find_map(|header| frame.get(header..)?.strip_prefix(SNAP))?;
    Some((ByteReader(inner).u16()?, inner.get(2..)?))
}

fn nflog(frame: &[u8]) -> Option<(u16, &[u8])> {
    let mut rest = frame.get(4..)?;
    loop {
        let [a, b, c, d] = *rest.first_chunk()?;
        // It has the byte order of the host that wrote it, and every type is a small number.
        let (length, kind) = if d == 0 { ([b, a], c) } else { ([a, b], d) };
        if kind == 9 {
            return Some((IPV4, &rest[4..]));
        }
        rest = rest.get(usize::from(u16::from_be_bytes(length)).max(4).next_multiple_of(4)..)?;
    }
}

/// Either IP type stands for both, since a packet says which it is. Says whether the frame was
/// understood, as one that only runs the network is too.
pub(super) fn decapsulate(
    (ether_type, frame): (u16, &[u8]),
    fragments: &mut Fragments,
    deliver: &mut dyn FnMut(Packet<'_>),
) -> bool {
    Decapsulator { fragments, deliver, tunnels: 0 }.network(ether_type, frame).is_some()
}

struct Decapsulator<'a> {
    fragments: &'a mut Fragments,
    deliver: &'a mut dyn FnMut(Packet<'_>),
    tunnels: u8,
}

impl Decapsulator<'_> {
    fn network(&mut self, mut ether_type: u16, mut rest: &[u8]) -> Option<()> {
        loop {
            (ether_type, rest) = match ether_type {
                IPV4 | IPV6 => return self.ip(rest),
                ETHERNET => (ByteReader(rest.get(12..)?).u16()?, rest.get(14..)?),
                // VLAN tags, PPPoE, and MPLS labels down to the last.
                0x8100 | 0x88a8 | 0x9100 => (ByteReader(rest.get(2..)?).u16()?, rest.get(4..)?),
                0x8864 => ppp(rest.get(6..)?)?,
                0x8847 => (if rest.get(2)? & 1 == 1 { IPV4 } else { ether_type }, rest.get(4..)?),
                ..=1500 if rest.starts_with(SNAP) => (ByteReader(&rest[6..]).u16()?, &rest[8..]),
                // Spanning tree and the like, ARP, RARP, wake-on-LAN, LACP, PPPoE's discovery, LLDP, PTP,
                // link checks and loop tests.
                ..=1500
                | ARP
                | 0x8035
                | 0x0842
                | 0x8808
                | 0x8809
                | 0x8863
                | 0x88cc
                | 0x88f7
                | 0x8902
                | 0x9000 => {
                    return Some(());
                }
                _ => return None,
            };
        }
    }

    fn ip(&mut self, packet: &[u8]) -> Option<()> {
        let (ip, _) = LaxIpSlice::from_slice(packet).ok()?;
        let (ends, payload) = ([ip.source_addr(), ip.destination_addr()], ip.payload());
        if !payload.fragmented {
            return self.transport(ends, payload.ip_number, payload.payload);
        }
        let (id, offset, has_more) = match &ip {
            LaxIpSlice::Ipv4(ip) => {
                let header = ip.header();
                (header.identification().into(), header.fragments_offset(), header.more_fragments())
            }
            LaxIpSlice::Ipv6(ip) => {
                ip.extensions().clone().into_iter().find_map(|one| match one {
                    Ipv6ExtensionSlice::Fragment(one) => {
                        Some((one.identification(), one.fragment_offset(), one.more_fragments()))
                    }
                    _ => None,
                })?
            }
        };
        let whole = self.fragments.add(
            (ends[0], ends[1], id),
            offset.byte_offset(),
            !has_more,
            payload.payload,
        );
        whole.map_or(Some(()), |whole| self.transport(ends, payload.ip_number, &whole))
    }

    fn transport(&mut self, [from, to]: [IpAddr; 2], number: IpNumber, bytes: &[u8]) -> Option<()> {
        // ICMP, IGMP, ICMPv6, nothing, EIGRP, OSPF, PIM and VRRP only run the network.
        if matches!(number.0, 1 | 2 | 58 | 59 | 88 | 89 | 103 | 112) {
            return Some(());
        }
        let mut header = ByteReader(bytes);
        let (first, second) = (header.u16()?, header.u16()?);
        let (tcp, payload) = match number {
            IpNumber::TCP => {
                let segment = TcpSlice::from_slice(bytes).ok()?;
                let (syn, ack, fin, rst) =
                    (segment.syn(), segment.ack(), segment.fin(), segment.rst());
                (
                    Some(TcpHeader { sequence: segment.sequence_number(), syn, ack, fin, rst }),
                    segment.payload(),
                )
            }
            IpNumber::UDP if second == VXLAN_PORT => {
                return self.tunnel(ETHERNET, bytes.get(16..)?);
            }
            IpNumber::UDP if second == GENEVE_PORT => {
                let options = 4 * usize::from(bytes.get(8)? & 0x3f);
                return self
                    .tunnel(ByteReader(bytes.get(10..)?).u16()?, bytes.get(16 + options..)?);
            }
            IpNumber::UDP
                if [first, second].contains(&GTP_USER_PORT)
                    && let Some(packet) = bytes.get(8..).and_then(inside_gtp) =>
            {
                return self.tunnel(IPV4, packet);
            }
            IpNumber::UDP
                if [first, second].contains(&CAPWAP_DATA_PORT)
                    && let Some((ether_type, frame)) = bytes.get(8..).and_then(inside_capwap) =>
            {
                return self.tunnel(ether_type, frame);
            }
            IpNumber::UDP => (None, bytes.get(8..)?),
            IpNumber::IPV4 | IpNumber::IPV6 => return self.tunnel(IPV4, bytes),
            IpNumber::GRE => {
                let optional_words = (first & 0xb000).count_ones() as usize;
                let inner = bytes.get(4 + 4 * optional_words..)?;
                // ERSPAN's types I, II and III have a header of their own before the frame.
                return match second {
                    0x88be => {
                        self.tunnel(ETHERNET, inner.get(if first & 0x1000 == 0 { 0 } else { 8 }..)?)
                    }
                    0x22eb => self
                        .tunnel(ETHERNET, inner.get(12 + 8 * usize::from(inner.get(11)? & 1)..)?),
                    _ => self.tunnel(second, inner),
                };
            }
            protocol => {
                let (from, to) = ((from, 0).into(), (to, 0).into());
                (self.deliver)(Packet { from, to, protocol, tcp: None, payload: bytes });
                return Some(());
            }
        };
        (self.deliver)(Packet {
            protocol: number,
            from: (from, first).into(),
            to: (to, second).into(),
            tcp,
            payload,
        });
        Some(())
    }

    fn tunnel(&mut self, ether_type: u16, inner: &[u8]) -> Option<()> {
        self.tunnels = Some(self.tunnels + 1).filter(|count| *count <= MAX_TUNNELS)?;
        self.network(ether_type, inner)
    }
}

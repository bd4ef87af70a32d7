//! What two ends say, parted by `\n--\n`, with no packets for the fuzzer to break.

use etherparse::PacketBuilder;
use qshield_discover::hosts;
use qshield_discover::passive::{self, Captures};

use crate::{assess, block_on, first_line, parts};

const RAW_IP_PCAP: &[u8] = b"\xd4\xc3\xb2\xa1\x02\0\x04\0\0\0\0\0\0\0\0\0\0\0\x04\0\x65\0\0\0";

pub fn run(input: &[u8]) {
    let (kind, rest) = first_line(input);
    match kind.split_once(' ') {
        Some(("starttls", scheme)) => block_on(hosts::fuzzing::starttls(scheme, parts(rest))),
        Some(("probe", "ike")) => hosts::fuzzing::ike(parts(rest)),
        Some(("probe", "quic")) => hosts::fuzzing::quic(parts(rest)),
        Some(("quic", _)) => passive::fuzzing::quic_frames(rest),
        Some((transport @ ("tcp" | "udp"), port)) => {
            let file = capture(transport == "tcp", port.parse().unwrap_or(443), parts(rest));
            let mut captures = Captures::new(&[]);
            captures.read("capture", &file[..]).unwrap();
            assess(captures.finish());
        }
        _ => {}
    }
}

fn capture(is_tcp: bool, port: u16, turns: [&[u8]; 8]) -> Vec<u8> {
    let (mut file, mut sent) = (RAW_IP_PCAP.to_vec(), [0; 2]);
    let ends = [([10, 0, 0, 1], 40_000), ([10, 0, 0, 2], port)];
    for (turn, end) in turns.into_iter().zip([0, 1].into_iter().cycle()) {
        let (from, to) = (ends[end], ends[1 - end]);
        for payload in turn.chunks(1400) {
            let (ip, mut packet) = (PacketBuilder::ipv4(from.0, to.0, 64), Vec::new());
            match is_tcp {
                true => ip
                    .tcp(from.1, to.1, sent[end], 512)
                    .ack(sent[1 - end])
                    .write(&mut packet, payload),
                false => ip.udp(from.1, to.1).write(&mut packet, payload),
            }
            .unwrap();
            sent[end] += payload.len() as u32;
            let length = (packet.len() as u32).to_le_bytes();
            file.extend([&[0; 8][..], &length, &length, &packet].concat());
        }
    }
    file
}

//! What `scan capture` keeps of a file, a connection and a network.

use serde_json::{Value, json};

use crate::support::{Sandbox, assert_says};

type End = (u32, u16);

const CLIENT: End = (0x0a00_0001, 40_000);
const SERVER: End = (0x0a00_0002, 80);
const SYN: u8 = 2;
const ACK: u8 = 16;

fn scan(packets: &[Vec<u8>]) -> Value {
    scan_over_time(&[(0, packets)])
}

/// The packets of each second.
fn scan_over_time(seconds: &[(u32, &[Vec<u8>])]) -> Value {
    // Version 2.4, with raw IP packets.
    let mut file = [0xa1b2_c3d4, 0x0004_0002, 0, 0, 1 << 23, 101].map(u32::to_le_bytes).concat();
    for (second, packets) in seconds {
        for packet in *packets {
            let length = packet.len() as u32;
            file.extend([1000 + second, 0, length, length].map(u32::to_le_bytes).concat());
            file.extend(packet);
        }
    }
    let sandbox = Sandbox::new();
    sandbox.write("a.pcap", file);
    sandbox.json("scan capture a.pcap")
}

fn packet(protocol: u8, (from, to): (End, End), header: &[u8], data: &[u8]) -> Vec<u8> {
    let length = ((24 + header.len() + data.len()) as u16).to_be_bytes();
    let ip = [0x45, 0, length[0], length[1], 0, 0, 0, 0, 64, protocol, 0, 0];
    let addresses = [from.0, to.0].map(u32::to_be_bytes).concat();
    let ports = [from.1, to.1].map(u16::to_be_bytes).concat();
    [&ip[..], &addresses, &ports, header, data].concat()
}

fn segment(ends: (End, End), sequence: u32, flags: u8, data: &[u8]) -> Vec<u8> {
    let header = [sequence, 0, u32::from_be_bytes([0x50, flags, 4, 0]), 0].map(u32::to_be_bytes);
    packet(6, ends, &header.concat(), data)
}

fn connection(asked: &[u8], answered: &[u8]) -> Vec<Vec<u8>> {
    connection_to(SERVER, asked, answered)
}

fn connection_to(server: End, asked: &[u8], answered: &[u8]) -> Vec<Vec<u8>> {
    let (up, down) = ((CLIENT, server), (server, CLIENT));
    let mut packets = vec![segment(up, 0, SYN, b""), segment(down, 0, SYN | ACK, b"")];
    for (ends, stream) in [(up, asked), (down, answered)] {
        let parts = (1..).step_by(1024).zip(stream.chunks(1024));
        packets.extend(parts.map(|(sequence, part)| segment(ends, sequence, ACK, part)));
    }
    packets
}

/// A message of TLS 1.2's handshake, in a record.
fn message(kind: u8, body: &[u8]) -> Vec<u8> {
    let [outer, inner] = [body.len() + 4, body.len()].map(|length| (length as u16).to_be_bytes());
    [&[22, 3, 3][..], &outer, &[kind, 0], &inner, body].concat()
}

fn hellos() -> [Vec<u8>; 2] {
    [(1, &b"\0\x02\xc0\x2f\x01\0\0\0"[..]), (2, b"\xc0\x2f\0\0\0")]
        .map(|(kind, rest)| message(kind, &[&[3, 3][..], &[0; 33], rest].concat()))
}

/// A handshake whose last packet alone names its group, X25519.
fn handshake(server: End, kibibytes_between: usize) -> Vec<Vec<u8>> {
    let [asked, hello] = hellos();
    let x25519 = [message(12, b"\x03\0\x1d\x01\0\x04\x01\0\x01\0"), message(14, b"")].concat();
    let start = [hello, message(22, &[0; 1015]).repeat(kibibytes_between)].concat();
    let mut packets = connection_to(server, &asked, &start);
    packets.push(segment((server, CLIENT), 1 + start.len() as u32, ACK, &x25519));
    packets
}

#[test]
fn a_block_has_4_mib() {
    let warning = |bytes| scan(&[vec![0; bytes]])["warnings"].to_string();
    assert_says(&warning((4 << 20) - 16), "1 of 1 packets");
    assert_says(&warning(4 << 20), "has a block of over 4 MiB");
}

#[test]
fn tls_is_read_after_a_preamble_of_8_kib() {
    let [_, hello] = hellos();
    for (bytes, status) in [(8 << 10, "classical"), ((8 << 10) + 1, "unknown")] {
        let answer = [vec![b'a'; bytes], hello.clone()].concat();
        assert_eq!(scan(&connection(b"", &answer))["findings"][0]["status"], status);
    }
}

#[test]
fn a_handshake_is_read_for_128_kib() {
    for (kibibytes, seen) in [(127, "X25519"), (128, "ECDHE")] {
        assert_eq!(scan(&handshake(SERVER, kibibytes))["findings"][0]["key_exchange"], seen);
    }
}

#[test]
fn a_silent_connection_is_tracked_for_up_to_two_minutes() {
    let (packets, other) = (handshake(SERVER, 0), [segment(((1, 1), SERVER), 0, SYN, b"")]);
    let (start, last) = packets.split_at(packets.len() - 1);
    for (second, is_tracked) in [(119, true), (120, false)] {
        let scan = scan_over_time(&[(0, start), (60, &other), (second, last)]);
        assert_eq!(scan.to_string().contains(r#""key_exchange":"X25519""#), is_tracked, "{scan}");
    }
}

#[test]
fn a_connection_is_forgotten_after_48_mib_of_other_handshakes() {
    let packets = handshake(SERVER, 0);
    let (start, last) = packets.split_at(packets.len() - 1);
    for (mebibytes, is_tracked) in [(42, true), (49, false)] {
        let unfinished = (0..mebibytes * 1024 / 126).flat_map(|port| {
            let mut packets = handshake((SERVER.0, 1024 + port), 126);
            packets.pop();
            packets
        });
        let scan = scan(&[start, &Vec::from_iter(unfinished), last].concat());
        assert_eq!(scan.to_string().contains(r#""key_exchange":"X25519""#), is_tracked);
    }
}

#[test]
fn cleartext_is_searched_for_1_mib() {
    for (kibibytes, found) in [(1023, json!(["payment-card"])), (1025, json!([]))] {
        let mut asked = b"POST / HTTP/1.1\r\nHost: a\r\n\r\n".to_vec();
        asked.resize(kibibytes << 10, b' ');
        asked.extend(b"card 4111 1111 1111 1111 ");
        assert_eq!(scan(&connection(&asked, b""))["findings"][0]["sensitive"], found);
    }
}

#[test]
fn a_name_is_kept_among_25_000_and_forgotten_after_50_000() {
    let answer = |address: u32| {
        let start = b"\0\0\x81\x80\0\x01\0\x01\0\0\0\0\x01a\0\0\x01\0\x01\xc0\x0c\0\x01\0\x01\0\0\0\x01\0\x04";
        let answer = [&start[..], &address.to_be_bytes()].concat();
        packet(17, ((9, 53), CLIENT), &[0, 8 + answer.len() as u8, 0, 0], &answer)
    };
    let [asked, answered] = hellos();
    for (names, name) in [(25_000, json!("a")), (50_001, Value::Null)] {
        let answers = (SERVER.0..).take(names).map(answer);
        let packets = Vec::from_iter(answers.chain(connection(&asked, &answered)));
        assert_eq!(scan(&packets)["findings"][0]["name"], name);
    }
}

#[test]
fn past_100_000_connections_at_once_a_scan_warns() {
    let open = |client| segment(((client, 1), SERVER), 0, SYN, b"");
    let packets = Vec::from_iter((0x0b00_0000..).take(100_001).map(open));
    assert_eq!(scan(&packets[1..])["warnings"], json!([]));
    assert_says(&scan(&packets)["warnings"].to_string(), "so many connections were open at once");
}

#[test]
fn the_first_10_000_findings_keep_their_certificates() {
    let pem = Sandbox::with_ca().bytes("ca/root.crt");
    let der = qshield_crypto::pem::blocks(&pem)[0].contents().unwrap();
    let sized = |bytes: &[u8]| [&(bytes.len() as u32).to_be_bytes()[1..], bytes].concat();
    let ([asked, hello], chain) = (hellos(), message(11, &sized(&sized(&der))));
    let packets = (1..=10_001).flat_map(|port| {
        let shown = if port < 10_000 { &[][..] } else { &chain };
        connection_to((SERVER.0, port), &asked, &[&hello[..], shown, &message(14, b"")].concat())
    });
    let scan = scan(&Vec::from_iter(packets));
    let with_chain =
        scan["findings"].as_array().unwrap().iter().filter(|one| one["chain"] != json!([]));
    assert_eq!(Vec::from_iter(with_chain.map(|one| &one["server"])), ["10.0.0.2:10000"]);
}

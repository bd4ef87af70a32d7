//! Whole connections, cut up and shuffled as a network and a capture would.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use qshield_findings::{Finding, NetworkFinding, Scan, Status};

use super::Captures;
use super::protocols::dns::DnsNames;
use crate::wire::reassembly::Reassembly;

/// Whether the client sent it, and its bytes.
type Turn<'a> = (bool, &'a [u8]);

fn sized(width: usize, bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes()[4 - width..], bytes].concat()
}

fn record(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[22, 3, 3][..], &sized(2, &[&[kind][..], &sized(3, body)].concat())].concat()
}

/// Its name comes after a share that fills more than a packet.
fn client_hello() -> Vec<u8> {
    let share =
        [&[0, 51][..], &sized(2, &sized(2, &[&[0x11, 0xec][..], &sized(2, &[7; 1216])].concat()))]
            .concat();
    let name = [&[0, 0][..], &sized(2, &sized(2, &[&[0][..], &sized(2, b"db.example")].concat()))]
        .concat();
    record(
        1,
        &[&[3, 3][..], &[1; 32], &[0, 0, 2, 0x13, 1, 1, 0], &sized(2, &[share, name].concat())]
            .concat(),
    )
}

fn server_hello(extensions: &[u8]) -> Vec<u8> {
    record(
        2,
        &[
            &[3, 3][..],
            &[2; 32],
            &[0, 0x13, 1, 0],
            &sized(2, &[&[0, 43, 0, 2, 3, 4], extensions].concat()),
        ]
        .concat(),
    )
}

fn hybrid_hello() -> Vec<u8> {
    server_hello(
        &[&[0, 51][..], &sized(2, &[&[0x11, 0xec][..], &sized(2, &[8; 1120])].concat())].concat(),
    )
}

/// Raw IP packets of at most `size` bytes of payload, whose sequence numbers wrap.
fn packets(turns: &[Turn<'_>], size: usize, has_syn: bool) -> Vec<Vec<u8>> {
    let mut next = [u32::MAX - 700; 2];
    let mut packet = |is_client: bool, flags: u8, payload: &[u8]| {
        let mut ends = [([10, 0, 0, 1], 40_000), ([10, 0, 0, 2], 7443)];
        ends.swap(0, usize::from(!is_client));
        let sequence = &mut next[usize::from(is_client)];
        let builder = etherparse::PacketBuilder::ipv4(ends[0].0, ends[1].0, 64)
            .tcp(ends[0].1, ends[1].1, *sequence, 1000);
        let mut bytes = Vec::new();
        builder.write(&mut bytes, payload).unwrap();
        bytes[33] = flags;
        *sequence = sequence.wrapping_add(payload.len() as u32 + u32::from(flags & 2 != 0));
        bytes
    };
    let opening = [packet(true, 2, &[]), packet(false, 18, &[])];
    let data = turns
        .iter()
        .flat_map(|(is_client, bytes)| bytes.chunks(size).map(|chunk| (*is_client, chunk)));
    let data: Vec<_> = data.map(|(is_client, chunk)| packet(is_client, 16, chunk)).collect();
    opening.into_iter().filter(|_| has_syn).chain(data).collect()
}

fn pcap(link_type: u32, frames: &[Vec<u8>]) -> Vec<u8> {
    let header =
        [0xa1b2_c3d4, 0x0004_0002, 0, 0, 1 << 18, link_type].map(u32::to_le_bytes).concat();
    let entry = |frame: &Vec<u8>| {
        [&[1, 0, frame.len() as u32, frame.len() as u32].map(u32::to_le_bytes).concat()[..], frame]
            .concat()
    };
    [header, frames.iter().flat_map(entry).collect()].concat()
}

fn read(file: &[u8]) -> anyhow::Result<Scan> {
    let mut captures = Captures::new(&["ticket=T-[0-9]{4}".parse().unwrap()]);
    captures.read("test", file)?;
    Ok(captures.finish().into_scan(|_| {}))
}

#[track_caller]
fn only(frames: &[Vec<u8>]) -> NetworkFinding {
    let [finding] = read(&pcap(101, frames)).unwrap().findings.try_into().unwrap();
    finding.network().unwrap().clone()
}

#[test]
fn each_link_layer_and_tunnel_gives_the_same_finding() {
    let packets = packets(&[(true, &client_hello()), (false, &hybrid_hello())], 1400, true);
    let ethernet = |rest: &[u8]| [&[0; 12][..], rest].concat();
    let outer = |protocol: u8, rest: &[u8]| {
        [&[0x45, 0, 0, 0, 0, 0, 0, 0, 64, protocol, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2][..], rest]
            .concat()
    };
    assert_eq!(only(&packets).status, Status::QuantumSafe);
    for (link_type, header) in [
        (0, vec![2, 0, 0, 0]),
        (1, ethernet(&[0x88, 0xa8, 0, 1, 0x81, 0, 0, 2, 0x88, 0x64, 0x11, 0, 0, 1, 0, 0, 0, 0x21])),
        (1, ethernet(&[0x88, 0x47, 0, 1, 0, 9, 0, 2, 1, 9])),
        (113, [&[0; 14][..], &[8, 0]].concat()),
        (276, [&[8, 0][..], &[0; 18]].concat()),
        (239, vec![2, 0, 0, 0, 5, 0, 10, 0, 0, 0, 0, 0, 0, 0, 9, 0]),
        (239, vec![2, 0, 0, 0, 0, 5, 0, 10, 0, 0, 0, 0, 0, 0, 0, 9]),
        (101, outer(47, &[&[0x10, 0, 0x88, 0xbe][..], &[0; 12], &ethernet(&[8, 0])].concat())),
        (101, outer(17, &[1, 1, 0x17, 0xc1, 0, 0, 0, 0, 1, 0, 8, 0, 0, 0, 0, 0, 0, 0, 0, 0])),
        (101, outer(47, &[0x20, 0, 8, 0, 0, 0, 0, 1])),
        (101, outer(17, &[&[1, 1, 0x12, 0xb5][..], &[0; 12], &ethernet(&[8, 0])].concat())),
    ] {
        let frames: Vec<_> = packets.iter().map(|packet| [&header[..], packet].concat()).collect();
        assert_eq!(
            read(&pcap(link_type, &frames)).unwrap().findings,
            read(&pcap(101, &packets)).unwrap().findings,
            "{header:?}"
        );
    }
    assert!(read(&pcap(127, &packets)).is_err_and(|error| error.to_string().contains("link type")));
}

#[test]
fn a_part_of_a_connection_says_only_what_it_shows() {
    let (hello, answer, data) =
        (client_hello(), hybrid_hello(), [&[23, 3, 3][..], &sized(2, &[0xee; 900])].concat());
    let resumed = server_hello(&[0, 41, 0, 2, 0, 0]);
    let late = [&[0xee; 300][..], &data, &data].concat();
    for (turns, status, exchange, has_name) in [
        (&[(true, &hello[..])][..], Status::Unknown, None, true),
        (&[(false, &answer)], Status::QuantumSafe, Some("X25519MLKEM768"), false),
        (&[(true, &hello), (false, &resumed)], Status::Unknown, Some("psk"), true),
        (&[(false, &data)], Status::Unknown, None, false),
        (&[(true, &late)], Status::Unknown, None, false),
    ] {
        let finding = only(&packets(turns, 1400, false));
        assert!(finding.speaks("tls") && finding.server == "10.0.0.2:7443", "{finding:?}");
        assert_eq!(
            (finding.status, finding.key_exchange.as_deref(), finding.sni.is_some()),
            (status, exchange, has_name)
        );
    }
}

#[test]
fn a_hello_is_an_upgrade_after_a_preamble_and_only_data_in_an_upload() {
    let (hello, answer) = (client_hello(), hybrid_hello());
    for (asked, answered, protocol, kinds) in [
        ("a STARTTLS\r\n", "* OK ready\r\na OK go\r\n", "imap+tls", ""),
        ("STLS\r\n", "+OK ready\r\n+OK go\r\n", "pop3+tls", ""),
        (
            "CONNECT a:443 HTTP/1.1\r\nProxy-Authorization: Basic YQ==\r\n\r\n",
            "HTTP/1.1 200 OK\r\n\r\n",
            "http+tls",
            "authorization-header",
        ),
        ("POST /a HTTP/1.1\r\n\r\n", "HTTP/1.1 200 OK\r\n\r\n", "http", ""),
    ] {
        let finding = only(&packets(
            &[
                (false, answered.as_bytes()),
                (true, asked.as_bytes()),
                (true, &hello),
                (false, &answer),
            ],
            1400,
            true,
        ));
        assert_eq!(
            (finding.full_protocol(), Vec::from_iter(finding.sensitive).join(" ")),
            (protocol.into(), kinds.into())
        );
    }
}

#[test]
fn a_secret_is_found_late_across_segments_and_past_a_lost_one_and_is_not_kept() {
    let request =
        ["GET / HTTP/1.1\r\n\r\n".repeat(9000), "x=T-1234&password=hunter2".to_owned()].concat();
    let mut frames = packets(&[(true, request.as_bytes())], 1000, true);
    frames.remove(50);
    let whole = packets(&[(true, &request.as_bytes()[request.len() - 40..])], 3, true);
    for finding in [only(&frames), only(&whole)] {
        assert_eq!(Vec::from_iter(&finding.sensitive), ["password", "ticket"]);
        assert!(!format!("{finding:?}").contains("hunter2") && finding.connections == 1);
    }
}

#[test]
fn a_dns_answer_names_the_server_and_a_reused_port_is_another_connection() {
    let question =
        b"\x00\x01\x81\x80\x00\x01\x00\x01\x00\x00\x00\x00\x02DB\x07example\x00\x00\x01\x00\x01";
    let answer =
        [&question[..], b"\xc0\x0c\x00\x01\x00\x01\x00\x00\x00\x09\x00\x04\x0a\x00\x00\x02"]
            .concat();
    let mut dns = Vec::new();
    etherparse::PacketBuilder::ipv4([10, 0, 0, 9], [10, 0, 0, 1], 64)
        .udp(53, 5000)
        .write(&mut dns, &answer)
        .unwrap();
    let first = packets(&[(true, b"*1\r\n$4\r\nPING\r\n"), (false, b"+PONG\r\n")], 1400, true);
    let mut second = first.clone();
    second.iter_mut().for_each(|packet| packet[24] ^= 0x40);
    let finding = only(&[vec![dns], first, second].concat());
    assert_eq!(
        (finding.name.as_deref(), finding.full_protocol(), finding.connections),
        (Some("db.example"), "redis".into(), 2)
    );
}

#[test]
fn a_cipher_that_does_not_encrypt_is_cleartext_whatever_the_group() {
    let mut answer = hybrid_hello();
    answer[44..46].copy_from_slice(&[0xc0, 0xb4]);
    let finding = only(&packets(&[(true, &client_hello()), (false, &answer)], 1400, true));
    assert_eq!(
        (finding.key_exchange.as_deref(), finding.status),
        (Some("X25519MLKEM768"), Status::Cleartext)
    );
}

#[test]
fn each_datagram_of_a_cleartext_flow_is_searched() {
    let datagram = |more: &str| {
        let (mut bytes, text) = (Vec::new(), format!("REGISTER sip:pbx SIP/2.0\r\n{more}"));
        etherparse::PacketBuilder::ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64)
            .udp(5061, 5060)
            .write(&mut bytes, text.as_bytes())
            .unwrap();
        bytes
    };
    let finding = only(&[datagram(""), datagram("Authorization: Digest a\r\n")]);
    assert!(
        finding.speaks("sip")
            && finding.connections == 1
            && finding.sensitive.contains("authorization-header")
    );
}

fn datagram(port: u16, payload: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let builder = etherparse::PacketBuilder::ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64);
    builder.udp(60_000, port).write(&mut bytes, payload).unwrap();
    bytes
}

/// Each finding's protocol, status and kinds of secret.
fn summary(file: &[u8]) -> String {
    let describe = |one: &NetworkFinding| {
        let words = [one.protocol.as_deref().unwrap_or("-"), one.status.name()];
        Vec::from_iter(words.into_iter().chain(one.sensitive.iter().map(|kind| &**kind))).join(" ")
    };
    Vec::from_iter(read(file).unwrap().findings.iter().filter_map(Finding::network).map(describe))
        .join(", ")
}

#[test]
fn a_packet_that_could_hold_a_key_exchange_is_never_passed_over() {
    let padded = |start: &[u8], length: usize| [start, &vec![0xee; length - start.len()]].concat();
    let over_ip = |protocol: u8| {
        let mut packet = datagram(1, &[0xee; 40]);
        packet[9] = protocol;
        packet
    };
    let mut first_fragment = datagram(500, &[0xee; 40]);
    first_fragment[6] = 0x20;
    let ike = padded(&[&[7; 16][..], &[33, 0x20, 34, 8, 0, 0, 0, 0, 0, 0, 0, 99]].concat(), 99);
    let inner = datagram(8125, b"logins:1|c|#password=hunter2");
    let query = b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x01a\0\0\x41\0\x01";
    for (packet, expected) in [
        (datagram(500, &ike), "ike unknown"),
        (datagram(53, &padded(&[1, 0, 0, 0], 148)), "wireguard classical"),
        (datagram(9, &padded(&[4, 0, 0, 0], 96)), "wireguard unknown"),
        (datagram(1194, &padded(&[0x38], 14)), "openvpn unknown"),
        (datagram(53, &padded(&[0x38], 54)), "- unknown"),
        (datagram(123, &padded(&[0x38], 54)), "- unknown"),
        (datagram(2152, &padded(&[0x30, 0xff], 80)), "gtp unknown"),
        (
            datagram(
                2152,
                &[&[0x34, 0xff, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0x85, 1, 0, 0, 0], &inner[..]].concat(),
            ),
            "- cleartext password",
        ),
        (
            datagram(5247, &[&[0, 0x10, 2, 0, 0, 0, 0, 0], &[2; 12][..], &[8, 0], &inner].concat()),
            "- cleartext password",
        ),
        (
            datagram(
                5247,
                &[
                    &[0, 0x10, 3, 0, 0, 0, 0, 0],
                    &[8; 26][..],
                    &[0xaa, 0xaa, 3, 0, 0, 0, 8, 0],
                    &inner,
                ]
                .concat(),
            ),
            "- cleartext password",
        ),
        (datagram(8125, b"logins:1|c|#password=hunter2"), "- cleartext password"),
        (over_ip(50), "esp unknown"),
        (over_ip(115), "- unknown"),
        (first_fragment, "- unknown"),
        (over_ip(1), ""),
        (datagram(53, query), ""),
        (datagram(123, &padded(&[0x23], 48)), ""),
        (datagram(3478, &padded(b"\0\x01\0\0\x21\x12\xa4\x42", 20)), ""),
    ] {
        assert_eq!(summary(&pcap(101, std::slice::from_ref(&packet))), expected, "{packet:02x?}");
    }
    let mut over_tcp = packets(&[(true, &sized(2, query))], 1400, true);
    for packet in &mut over_tcp {
        let at = if packet[20..22] == 7443_u16.to_be_bytes() { 20 } else { 22 };
        packet[at..at + 2].copy_from_slice(&[0, 53]);
    }
    assert_eq!(summary(&pcap(101, &over_tcp)), "");
    for (ether_type, expected) in [([0x08, 0x06], ""), ([0x88, 0x8e], "- unknown")] {
        assert_eq!(summary(&pcap(1, &[[&[0; 12][..], &ether_type, &[0; 40]].concat()])), expected);
    }
}

#[test]
fn a_capture_that_is_empty_cut_off_or_only_headers_is_unknown() {
    let whole = pcap(101, &packets(&[], 1400, true));
    let mut shortened = whole.clone();
    shortened[37] = 5;
    assert_eq!(summary(&whole), "");
    for file in [&whole[..24], &whole[..whole.len() - 1], &shortened] {
        assert_eq!(summary(file), "- unknown");
    }
}

#[test]
fn a_safe_connection_vouches_only_for_its_own_client() {
    let classified = packets(&[(true, &client_hello()), (false, &hybrid_hello())], 1400, true);
    for (host, expected) in [(1, "tls quantum-safe"), (9, "tls unknown, tls quantum-safe")] {
        let mut late =
            packets(&[(true, &[&[23, 3, 3][..], &sized(2, &[0xee; 90])].concat())], 1400, false);
        (late[0][15], late[0][21]) = (host, 0);
        assert_eq!(summary(&pcap(101, &[&classified[..], &late].concat())), expected);
    }
}

#[test]
fn a_login_is_followed_past_its_first_message() {
    let mysql = |number: u8, body: &[u8]| [&[body.len() as u8, 0, 0, number][..], body].concat();
    let hello = mysql(0, b"\x0a8.4.0\0");
    let login = mysql(1, &[&[0; 32][..], b"root\0\0mysql_native_password\0"].concat());
    let switching = |plugin: &str, answer: &[u8]| {
        let switch = mysql(2, &[b"\xfe", plugin.as_bytes(), b"\0salt"].concat());
        [
            [&login[..], &mysql(3, answer), &mysql(0, b"\x03select 1")].concat(),
            [&hello[..], &switch].concat(),
        ]
    };
    let bind = b"\x30\x15\x02\x01\x01\x60\x10\x02\x01\x03\x04\x00\xa3\x09\x04\x07GSSAPI\0";
    let wrapped = |message: &[u8]| {
        [[&bind[..], &sized(4, &[&[5, 4, 6, 0xff][..], message].concat())].concat(), Vec::new()]
    };
    let startup = sized(4, b"\0\x03\0\0user\0a\0\0");
    for ([client, server], expected) in [
        (switching("caching_sha2_password", &[0xee; 32]), "mysql cleartext password-hash"),
        (switching("mysql_clear_password", b"hunter2\0"), "mysql cleartext password"),
        (switching("caching_sha2_password", b""), "mysql cleartext"),
        (wrapped(&[0xee; 60]), "ldap unknown"),
        (wrapped(b"\x30\x05\x02\x01\x02\x42\x00"), "ldap cleartext"),
        ([startup, b"NNR\0\0\0\x08\0\0\0\x03".to_vec()], "postgres cleartext password"),
        // Kafka's metadata request begins as PostgreSQL's start-up does.
        ([sized(4, b"\0\x03\0\x02\0\0\0\x01\0\x01a\0\0\0\0"), Vec::new()], "- unknown"),
    ] {
        let frames = packets(&[(true, &client), (false, &server)], 1400, true);
        assert_eq!(summary(&pcap(101, &frames)), expected);
    }
}

#[test]
fn a_block_has_4_mib_and_a_larger_one_is_named() {
    let connection = packets(&[(true, &client_hello()), (false, &hybrid_hello())], 1400, true);
    let after = |bytes: usize| {
        read(&pcap(101, &[&[vec![0; bytes - 16]], &connection[..]].concat())).unwrap()
    };
    assert_eq!(after(4 << 20).findings.last().unwrap().status(), Status::QuantumSafe);
    let cut = after((4 << 20) + 1);
    assert!(
        cut.findings[0].status() == Status::Unknown
            && cut.warnings[0].contains("a block of over 4 MiB"),
        "{:?}",
        cut.warnings
    );
}

#[test]
fn a_preamble_has_8_kib() {
    for (bytes, protocol) in [(8 << 10, "imap+tls"), ((8 << 10) + 1, "imap")] {
        let preamble = |text: &str| format!("{text:0$}\r\n", bytes - 2);
        let (asked, answered) = (preamble("a STARTTLS"), preamble("* OK ready\r\na OK"));
        let turns = [
            (false, answered.as_bytes()),
            (true, asked.as_bytes()),
            (true, &client_hello()),
            (false, &hybrid_hello()),
        ];
        assert_eq!(only(&packets(&turns, 1400, true)).full_protocol(), protocol);
    }
}

#[test]
fn a_stream_is_kept_up_to_128_kib() {
    let mut reassembly = Reassembly::default();
    reassembly.anchor(0);
    reassembly.add(0, &[0; (128 << 10) - 1]);
    assert!(!reassembly.is_full());
    reassembly.add((128 << 10) - 1, &[0]);
    reassembly.add(128 << 10, &[0]);
    assert!(reassembly.is_full() && reassembly.bytes().len() == 128 << 10);
}

#[test]
fn cleartext_is_searched_for_its_first_mib() {
    let secret = "&password=hunter2\r\n";
    // The search goes 16 KiB at a time, and ends with the part that passes the limit.
    for (before, is_found) in [((1 << 20) - secret.len(), true), ((1 << 20) + (16 << 10), false)] {
        let mut request = b"GET / HTTP/1.1\r\n\r\n".to_vec();
        request.resize(before, b' ');
        request.extend(secret.bytes());
        let finding = only(&packets(&[(true, &request)], 16 << 10, true));
        assert_eq!(finding.sensitive.contains("password"), is_found);
    }
}

#[test]
fn the_oldest_names_are_forgotten_past_50_000() {
    let mut names = DnsNames::default();
    let learn = |names: &mut DnsNames, addresses: std::ops::Range<u32>| {
        let mut answer = vec![
            0,
            1,
            0x81,
            0x80,
            0,
            1,
            0,
            addresses.len() as u8,
            0,
            0,
            0,
            0,
            1,
            b'a',
            0,
            0,
            1,
            0,
            1,
        ];
        for address in addresses {
            answer.extend_from_slice(&[0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 9, 0, 4]);
            answer.extend_from_slice(&address.to_be_bytes());
        }
        names.learn(&answer);
    };
    let knows = |names: &DnsNames, address: u32| names.of(address.to_be_bytes().into()).is_some();
    (0..250).for_each(|batch| learn(&mut names, batch * 200..(batch + 1) * 200));
    assert!(knows(&names, 0));
    learn(&mut names, 50_000..50_001);
    assert!(!knows(&names, 24_999) && knows(&names, 25_000) && knows(&names, 50_000));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 48, ..Default::default() })]

    #[test]
    fn overlapping_pieces_in_any_order_make_the_stream(
        start: u32,
        is_anchored: bool,
        pieces in Just(Vec::from_iter(0..40usize)).prop_shuffle(),
        extra in prop::collection::vec(0..30usize, 40),
    ) {
        let stream: Vec<u8> = (0..=199).collect();
        let mut reassembly = Reassembly::default();
        if is_anchored {
            reassembly.anchor(start);
        }
        for (index, extra) in pieces.into_iter().zip(extra) {
            let (from, to) = (index * 5, (index * 5 + 5 + extra).min(200));
            reassembly.add(start.wrapping_add(from as u32), &stream[from..to]);
        }
        prop_assert_eq!(reassembly.bytes(), stream);
    }

    #[test]
    fn reordered_and_repeated_segments_give_the_same_finding(size in 200..1500usize, has_syn: bool, seed: u64) {
        let frames = packets(&[(true, &client_hello()), (false, &hybrid_hello())], size, has_syn);
        let mut mixed: Vec<_> = frames.iter().chain(&frames).cloned().zip(1u64..).collect();
        let opening = if has_syn { 2 } else { 0 };
        mixed[opening..].sort_by_key(|(_, place)| (seed ^ place).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29));
        let finding = only(&Vec::from_iter(mixed.into_iter().map(|(frame, _)| frame)));
        prop_assert_eq!(finding.key_exchange.as_deref(), Some("X25519MLKEM768"));
        prop_assert_eq!(finding, only(&frames));
    }

    #[test]
    fn a_damaged_file_gives_at_most_a_warning(
        damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 0..12),
        cut: prop::sample::Index,
    ) {
        let mut file = pcap(101, &packets(&[(true, &client_hello()), (false, &hybrid_hello())], 100, true));
        let body = file.len() - 24;
        damage.iter().for_each(|(at, byte)| file[24 + at.index(body)] = *byte);
        prop_assert!(read(&file).is_ok() && read(&file[..24 + cut.index(body)]).is_ok());
    }
}

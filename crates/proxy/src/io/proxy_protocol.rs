//! The PROXY protocol, which tells the next hop who the client is. qshield reads versions 1 and 2, and
//! sends version 2.

use std::io;
use std::net::{IpAddr, SocketAddr};

use crc::{CRC_32_ISCSI, Crc};
use ppp::v1;
use ppp::v2::{self, Addresses, Builder, Command, Header, Type, WriteToHeader};
use qshield_net::address::canonical;
use qshield_tls::Session;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::telemetry::outcome::{CloseReason, Outcome};

static CRC32C: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);

const V1_START: &[u8] = b"PROXY";
const MAX_V1_BYTES: usize = 107;
const V2_FIXED_BYTES: usize = 16;
const SSL_GROUP: u8 = 0x26;
/// From the range that the protocol leaves to applications.
const CLIENT_IDENTITY: u8 = 0xe0;
const CLIENT_USED_TLS: u8 = 0x01;
const CERTIFICATE_IN_HANDSHAKE: u8 = 0x02;
const CERTIFICATE_IN_SESSION: u8 = 0x04;

/// The client's address, and the address that it dialled.
pub(crate) type Endpoints = (SocketAddr, SocketAddr);

/// Reads one header and no more. It has no endpoints if the sender speaks for itself.
pub(crate) async fn read(
    from: &mut (impl AsyncRead + Unpin),
) -> Result<Option<Endpoints>, CloseReason> {
    let mut bytes = vec![0; V2_FIXED_BYTES];
    from.read_exact(&mut bytes[..5]).await?;
    if bytes.starts_with(V1_START) {
        return read_version_1(from).await;
    } else if !v2::PROTOCOL_PREFIX.starts_with(&bytes[..5]) {
        let reason = "this source must send a PROXY header first, and didn't";
        return Err(Outcome::Malformed.because(reason));
    }
    from.read_exact(&mut bytes[5..]).await?;
    let length = u16::from_be_bytes([bytes[14], bytes[15]]);
    from.take(length.into()).read_to_end(&mut bytes).await?;

    // A health check's family must be ignored, and the parser would hold it to its length.
    let is_local = bytes[12] == v2::Version::Two | Command::Local;
    let is_intact = check_crc(&bytes, is_local);
    if is_local {
        bytes[13] = 0;
    }
    let header = Header::try_from(&bytes[..]).map_err(malformed)?;
    is_intact.map_err(malformed)?;
    Ok(match (header.command, header.addresses) {
        _ if header.protocol == v2::Protocol::Unspecified => None,
        (Command::Proxy, Addresses::IPv4(ends)) => Some(over_ipv4(ends)),
        (Command::Proxy, Addresses::IPv6(ends)) => Some(over_ipv6(ends)),
        _ => None,
    })
}

/// Reads the rest of the line, and never a byte past it.
async fn read_version_1(
    from: &mut (impl AsyncRead + Unpin),
) -> Result<Option<Endpoints>, CloseReason> {
    let mut line = V1_START.to_vec();
    while !line.ends_with(b"\r\n") {
        let (start, least_left) = (line.len(), if line.ends_with(b"\r") { 1 } else { 2 });
        if start + least_left > MAX_V1_BYTES || line.contains(&b'\n') {
            return Err(malformed(format_args!("no CRLF ends it within {MAX_V1_BYTES} bytes")));
        }
        line.resize(start + least_left, 0);
        from.read_exact(&mut line[start..]).await?;
    }
    // Whatever follows this word must be ignored.
    if matches!(line.strip_prefix(b"PROXY UNKNOWN"), Some([b' ' | b'\r', ..])) {
        return Ok(None);
    }
    Ok(match v1::Header::try_from(&line[..]).map_err(malformed)?.addresses {
        v1::Addresses::Tcp4(ends) => Some(over_ipv4(ends)),
        v1::Addresses::Tcp6(ends) => Some(over_ipv6(ends)),
        v1::Addresses::Unknown => None,
    })
}

/// Checks a version 2 header's checksum, if it has one. A TLV that is cut short could hide it, so that
/// passes only in a header whose addresses aren't used.
fn check_crc(header: &[u8], is_local: bool) -> Result<(), &'static str> {
    let address_bytes = match header[13] >> 4 {
        1 => 12,
        2 => 36,
        3 => 216,
        _ => 0,
    };
    let mut at = V2_FIXED_BYTES + address_bytes;
    for tlv in v2::TypeLengthValues::from(header.get(at..).unwrap_or_default()) {
        let Ok(tlv) = tlv else {
            return if is_local || address_bytes == 0 { Ok(()) } else { Err("a TLV is cut short") };
        };
        let value = at + 3..at + 3 + tlv.len();
        at = value.end;
        if tlv.kind == u8::from(Type::CRC32C) {
            let mut zeroed = header.to_vec();
            zeroed[value].fill(0);
            if *tlv.value != CRC32C.checksum(&zeroed).to_be_bytes() {
                return Err("its CRC32C checksum is wrong");
            }
        }
    }
    Ok(())
}

fn over_ipv4(ends: v2::IPv4) -> Endpoints {
    let v2::IPv4 { source_address, source_port, destination_address, destination_port } = ends;
    ((source_address, source_port).into(), (destination_address, destination_port).into())
}

fn over_ipv6(ends: v2::IPv6) -> Endpoints {
    let source = canonical((ends.source_address, ends.source_port).into());
    (source, canonical((ends.destination_address, ends.destination_port).into()))
}

fn malformed(why: impl std::fmt::Display) -> CloseReason {
    Outcome::Malformed.because(format_args!("bad PROXY header: {why}"))
}

/// Builds a header from what was seen and verified here. Nothing of a received one is passed on
/// but its endpoints.
pub(crate) fn header(
    endpoints: Option<Endpoints>,
    session: Option<&Session>,
) -> io::Result<Vec<u8>> {
    let command = v2::Version::Two | Command::Proxy;
    let mut builder = match endpoints.map(same_family) {
        Some(endpoints) => Builder::with_addresses(command, v2::Protocol::Stream, endpoints),
        None => Builder::with_addresses(command, v2::Protocol::Unspecified, Addresses::Unspecified),
    };
    let Some(session) = session else { return builder.build() };

    if let Some(name) = &session.server_name {
        builder = builder.write_tlv(Type::Authority, name.as_bytes())?;
    }
    let peer = session.peer.as_ref();
    let (flags, unverified) = match (peer, session.resumed) {
        (None, _) => (CLIENT_USED_TLS, 1),
        (Some(_), true) => (CLIENT_USED_TLS | CERTIFICATE_IN_SESSION, 0),
        (Some(_), false) => {
            (CLIENT_USED_TLS | CERTIFICATE_IN_SESSION | CERTIFICATE_IN_HANDSHAKE, 0)
        }
    };
    let mut tls = vec![flags, 0, 0, 0, unverified];
    for (kind, value) in [
        (Type::SSLVersion.into(), Some(session.version().name())),
        (Type::SSLCommonName.into(), peer.and_then(|peer| peer.common_name.as_deref())),
        (Type::SSLCipher.into(), Some(session.suite.name())),
        (Type::SSLKeyAlgorithm.into(), session.signature().map(|key| key.name())),
        (SSL_GROUP, Some(session.group.name())),
    ] {
        if let Some(value) = value {
            tls.extend(v2::TypeLengthValue::new(kind, value.as_bytes()).to_bytes()?);
        }
    }
    builder = builder.write_tlv(Type::SSL, &tls)?;
    if let Some(peer) = peer {
        builder = builder.write_tlv(CLIENT_IDENTITY, peer.identity.as_bytes())?;
    }
    builder.build()
}

/// For a connection that is the gateway's own, such as a health check.
pub(crate) fn local_header() -> io::Result<Vec<u8>> {
    let command = v2::Version::Two | Command::Local;
    Builder::with_addresses(command, v2::Protocol::Unspecified, Addresses::Unspecified).build()
}

/// Whether a stream that starts with these bytes may start with a header.
pub(crate) fn starts_header(first: [u8; 2]) -> bool {
    v2::PROTOCOL_PREFIX.starts_with(&first) || V1_START.starts_with(&first)
}

fn same_family((source, destination): Endpoints) -> Endpoints {
    let widen = |address: SocketAddr| match address.ip() {
        IpAddr::V4(ip) => SocketAddr::new(ip.to_ipv6_mapped().into(), address.port()),
        IpAddr::V6(_) => address,
    };
    if source.is_ipv4() == destination.is_ipv4() {
        (source, destination)
    } else {
        (widen(source), widen(destination))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn read_now(bytes: &mut &[u8]) -> Result<Option<Endpoints>, CloseReason> {
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(read(bytes))
    }

    #[test]
    fn a_health_check_or_an_unspecified_transport_gives_no_endpoints() {
        for (command, family, length) in
            [(0x20, 0x00, 0), (0x20, 0x11, 0), (0x20, 0x11, 12), (0x20, 0xff, 3), (0x21, 0x10, 12)]
        {
            let (fixed, block) = ([command, family, 0, length], vec![1; length.into()]);
            let wire = [v2::PROTOCOL_PREFIX, &fixed, &block, b"rest"].concat();
            let mut unread = &wire[..];
            assert_eq!((read_now(&mut unread).unwrap(), unread), (None, &b"rest"[..]));
        }
    }

    #[test]
    fn a_version_1_line_is_exact_and_at_most_107_bytes() {
        let unknown = |bytes: usize| format!("PROXY UNKNOWN{}\r\n", " ".repeat(bytes - 15));
        for line in [15, 106, 107].map(unknown) {
            assert_eq!(read_now(&mut line.as_bytes()), Ok(None));
        }
        for line in [
            &unknown(108),
            "PROXY TCP4 192.0.2.1 192.0.2.2 1 2\nmore bytes follow",
            "PROXY TCP4 192.0.2.1 192.0.2.2 1 65536\r\n",
            "PROXY TCP4 192.0.2.01 192.0.2.2 1 2\r\n",
            "PROXY TCP4 ::1 ::1 1 2\r\n",
            "PROXY TCP4 192.0.2.1 192.0.2.2 1 2 3\r\n",
            "PROXY UDP4 192.0.2.1 192.0.2.2 1 2\r\n",
            "PROXY UNKNOWNS\r\n",
            "PROXY\r\n",
        ] {
            let outcome = read_now(&mut line.as_bytes()).map_err(|ending| ending.outcome);
            assert_eq!(outcome, Err(Outcome::Malformed), "{line:?}");
        }
    }

    #[test]
    fn a_header_with_a_checksum_is_refused_if_an_address_or_a_tlv_changes() {
        let (fixed, tlvs) = ([0x21, 0x11, 0, 23], [2, 0, 1, b'a', 3, 0, 4, 0, 0, 0, 0]);
        let mut wire = [v2::PROTOCOL_PREFIX, &fixed, &[7; 12], &tlvs].concat();
        let checksum = CRC32C.checksum(&wire).to_be_bytes();
        wire[35..].copy_from_slice(&checksum);
        assert!(read_now(&mut &wire[..]).unwrap().is_some());
        // Changing the checksum's own type, at 32, leaves a header that has none.
        for at in (16..wire.len()).filter(|at| *at != 32) {
            let mut changed = wire.clone();
            changed[at] ^= 0x10;
            assert!(read_now(&mut &changed[..]).is_err(), "byte {at}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_header_reads_back_and_leaves_what_follows(ends: [(IpAddr, u16); 2], rest: Vec<u8>, cut: prop::sample::Index) {
            let [source, destination] = ends.map(|(ip, port)| SocketAddr::new(ip.to_canonical(), port));
            let sent = header(Some((source, destination)), None).unwrap();
            let wire = [&sent[..], &rest].concat();
            let mut unread = &wire[..];
            prop_assert_eq!(read_now(&mut unread).unwrap(), Some((source, destination)));
            prop_assert_eq!(unread, rest);
            prop_assert!(read_now(&mut &sent[..cut.index(sent.len())]).is_err());
        }

        #[test]
        fn a_version_1_line_leaves_what_follows(ends: [(IpAddr, u16); 2], rest: Vec<u8>) {
            let [source, destination] = ends.map(|(ip, port)| SocketAddr::new(ip.to_canonical(), port));
            let (from, to) = same_family((source, destination));
            let family = if from.is_ipv4() { 4 } else { 6 };
            let line = format!("PROXY TCP{family} {} {} {} {}\r\n", from.ip(), to.ip(), from.port(), to.port());
            let wire = [line.as_bytes(), &rest].concat();
            let mut unread = &wire[..];
            prop_assert_eq!(read_now(&mut unread).unwrap(), Some((source, destination)));
            prop_assert_eq!(unread, rest);
        }

        #[test]
        fn junk_after_the_signature_never_panics(kind in 0x20..0x23u8, family: u8, length in 0..240u8, junk: Vec<u8>) {
            let wire = [v2::PROTOCOL_PREFIX, &[kind, family & 0x33, 0, length], &junk].concat();
            let read = read_now(&mut &wire[..]);
            prop_assert!(read.is_err() || junk.len() >= length.into());
        }
    }
}

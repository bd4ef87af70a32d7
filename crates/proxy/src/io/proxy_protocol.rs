//! PROXY protocol version 2, which tells the next hop who the client is.

use std::io;
use std::net::{IpAddr, SocketAddr};

use ppp::v2::{self, Addresses, Builder, Command, Header, Type, WriteToHeader};
use qshield_net::address::canonical;
use qshield_tls::Session;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::telemetry::outcome::{CloseReason, Outcome};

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
    let mut bytes = vec![0; 16];
    from.read_exact(&mut bytes[..5]).await?;
    if !v2::PROTOCOL_PREFIX.starts_with(&bytes[..5]) {
        return Err(Outcome::Malformed.because(match &bytes[..5] {
            b"PROXY" => "a PROXY version 1 header came; have the sender use version 2",
            _ => "this source must send a PROXY version 2 header first, and didn't",
        }));
    }
    from.read_exact(&mut bytes[5..]).await?;
    let length = u16::from_be_bytes([bytes[14], bytes[15]]);
    from.take(length.into()).read_to_end(&mut bytes).await?;

    // A health check's family must be ignored, and the parser would hold it to its length.
    if bytes[12] == v2::Version::Two | Command::Local {
        bytes[13] = 0;
    }
    let header = Header::try_from(&bytes[..])
        .map_err(|error| Outcome::Malformed.because(format_args!("bad PROXY header: {error}")))?;
    let endpoint = |ip: IpAddr, port: u16| canonical((ip, port).into());
    Ok(match (header.command, header.addresses) {
        _ if header.protocol == v2::Protocol::Unspecified => None,
        (Command::Proxy, Addresses::IPv4(ends)) => Some((
            endpoint(ends.source_address.into(), ends.source_port),
            endpoint(ends.destination_address.into(), ends.destination_port),
        )),
        (Command::Proxy, Addresses::IPv6(ends)) => Some((
            endpoint(ends.source_address.into(), ends.source_port),
            endpoint(ends.destination_address.into(), ends.destination_port),
        )),
        _ => None,
    })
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

/// Whether a stream that starts with this byte may start with a header.
pub(crate) fn starts_header(byte: u8) -> bool {
    v2::PROTOCOL_PREFIX.starts_with(&[byte])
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
        fn junk_after_the_signature_never_panics(kind in 0x20..0x23u8, family: u8, length in 0..240u8, junk: Vec<u8>) {
            let wire = [v2::PROTOCOL_PREFIX, &[kind, family & 0x33, 0, length], &junk].concat();
            let read = read_now(&mut &wire[..]);
            prop_assert!(read.is_err() || junk.len() >= length.into());
        }
    }
}

//! Opening a socket to an address, by name if need be.

use std::io;
use std::net::SocketAddr;

use qshield_net::address::{UpstreamAddress, is_loopback};
use socket2::SockRef;
use tokio::net::{TcpSocket, UnixStream, lookup_host};
use tokio::time::timeout;

use super::socket::{Transport, set_keepalive};
use crate::config::settings::Limits;

#[derive(Clone, Copy)]
pub(crate) enum Origin {
    Any,
    /// So that the firewall lets the sidecar's own connection by.
    Marked(u32),
    /// Services often trust loopback, and these callers came from other hosts.
    NotLoopback,
}

/// A name is looked up each time, so a gateway passes the addresses that it already knows.
pub(crate) async fn dial(
    address: &UpstreamAddress,
    origin: Origin,
    limits: &Limits,
) -> io::Result<Transport> {
    let name = match address {
        UpstreamAddress::Unix(path) => {
            return Ok(Transport::Unix(UnixStream::connect(path).await?));
        }
        UpstreamAddress::Ip(address) => return dial_tcp(*address, origin, limits).await,
        UpstreamAddress::Named(host, port) => (host.as_str(), *port),
    };
    let mut result = Err(io::Error::other("the name has no address"));
    for address in lookup_host(name).await? {
        let dialled = timeout(limits.dial_timeout(), dial_tcp(address, origin, limits)).await;
        result = dialled.unwrap_or_else(|late| Err(late.into()));
        if result.is_ok() {
            break;
        }
    }
    result
}

async fn dial_tcp(address: SocketAddr, origin: Origin, limits: &Limits) -> io::Result<Transport> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_zero_linger()?;
    if let Some(clamp) = limits.mss {
        SockRef::from(&socket).set_tcp_mss(clamp.0)?;
    }
    if let Origin::Marked(mark) = origin {
        SockRef::from(&socket).set_mark(mark)?;
    }
    let stream = socket.connect(address).await?;
    let is_to_this_host = matches!(origin, Origin::NotLoopback);
    if is_to_this_host && is_loopback(stream.local_addr()?.ip()) {
        return Err(io::Error::other("its route has a loopback source; give the route another"));
    }
    stream.set_nodelay(true)?;
    // A peer on this host can't vanish without the kernel saying so.
    if !(is_to_this_host || is_loopback(address.ip())) {
        set_keepalive(&SockRef::from(&stream), limits.keepalive())?;
    }
    Ok(Transport::Tcp(stream))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_intercepted_caller_never_reaches_a_service_from_loopback() {
        let service = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, limits) = (service.local_addr().unwrap(), Limits::default());
        assert!(dial_tcp(address, Origin::Any, &limits).await.is_ok());
        let refusal = dial_tcp(address, Origin::NotLoopback, &limits).await.err().unwrap();
        assert!(refusal.to_string().contains("loopback source"), "{refusal}");
    }
}

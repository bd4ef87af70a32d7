//! Opening a socket to an address, by name if need be.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use qshield_net::address::{UpstreamAddress, is_loopback};
use socket2::SockRef;
use tokio::net::{TcpSocket, UnixStream, lookup_host};
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use super::socket::{Transport, set_keepalive};
use crate::config::settings::Limits;

/// The system's resolver gives no time to live, and is too slow to ask for each connection.
const DNS_LIFETIME: Duration = Duration::from_secs(5);

pub(crate) struct Dialler {
    address: UpstreamAddress,
    origin: Origin,
    resolved: Mutex<Option<(Instant, Vec<SocketAddr>)>>,
}

#[derive(Clone, Copy)]
pub(crate) enum Origin {
    Any,
    /// So that the firewall lets the sidecar's own connection by.
    Marked(u32),
    /// Services often trust loopback, and these callers came from other hosts.
    NotLoopback,
}

impl Dialler {
    pub(crate) fn new(address: UpstreamAddress, origin: Origin) -> Self {
        Self { address, origin, resolved: Mutex::default() }
    }

    pub(crate) async fn dial(&self, limits: &Limits) -> io::Result<Transport> {
        let (host, port) = match &self.address {
            UpstreamAddress::Unix(path) => {
                return Ok(Transport::Unix(UnixStream::connect(path).await?));
            }
            UpstreamAddress::Ip(address) => return dial_tcp(*address, self.origin, limits).await,
            UpstreamAddress::Named(host, port) => (host, *port),
        };
        let addresses = self.resolve(host, port).await?;
        // One silent address mustn't use up the time of the others.
        let share = limits.dial_timeout().div_f64(addresses.len().clamp(1, 4) as f64);
        let mut failure = io::Error::other("the name's lookup is slow, or found no address");
        for address in addresses {
            match timeout(share, dial_tcp(address, self.origin, limits))
                .await
                .unwrap_or_else(|late| Err(late.into()))
            {
                Ok(transport) => return Ok(transport),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// The lock is held through the lookup, so that a burst of connections makes only one.
    async fn resolve(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        let mut resolved = self.resolved.lock().await;
        if let Some((_, addresses)) =
            resolved.as_ref().filter(|(at, _)| at.elapsed() < DNS_LIFETIME)
        {
            return Ok(addresses.clone());
        }
        // If this lookup is given up on, the next waits its turn instead of taking another thread.
        let previous = resolved.take().map(|(_, addresses)| addresses).unwrap_or_default();
        *resolved = Some((Instant::now(), previous));
        let found = lookup_host((host, port)).await.inspect_err(|_| *resolved = None)?;
        Ok(resolved.insert((Instant::now(), found.collect())).1.clone())
    }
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

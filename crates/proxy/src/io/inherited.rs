//! Listening sockets that a supervisor keeps open across restarts, as in systemd's socket activation.

use std::io;
use std::sync::LazyLock;

use listenfd::ListenFd;
use qshield_net::address::ListenAddress;
use socket2::Socket;
use tracing::warn;

static SOCKETS: LazyLock<Vec<Option<(ListenAddress, Socket)>>> = LazyLock::new(|| {
    let mut given = ListenFd::from_env();
    (0..given.len()).map(|index| take(&mut given, index)).collect()
});

/// Comes before there are threads, since it changes the environment.
pub fn claim_inherited_sockets() {
    LazyLock::force(&SOCKETS);
}

pub(crate) fn warn_of_unusable() {
    if SOCKETS.iter().any(Option::is_none) {
        warn!("an inherited socket isn't a stream socket with an address, and is left unused");
    }
}

pub(crate) fn addresses() -> impl Iterator<Item = &'static ListenAddress> {
    SOCKETS.iter().flatten().map(|(address, _)| address)
}

pub(crate) fn socket_for(address: &ListenAddress) -> Option<io::Result<Socket>> {
    let (_, socket) = SOCKETS.iter().flatten().find(|(own, _)| own == address)?;
    Some(socket.try_clone().and_then(|copy| copy.set_nonblocking(true).map(|()| copy)))
}

fn take(given: &mut ListenFd, index: usize) -> Option<(ListenAddress, Socket)> {
    if let Ok(Some(tcp)) = given.take_tcp_listener(index) {
        return Some((ListenAddress::Tcp(tcp.local_addr().ok()?), tcp.into()));
    }
    let unix = given.take_unix_listener(index).ok()??;
    Some((ListenAddress::Unix(unix.local_addr().ok()?.as_pathname()?.into()), unix.into()))
}

//! Listening sockets that a supervisor keeps open across restarts, as in systemd's socket activation.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::LazyLock;

use listenfd::ListenFd;
use parking_lot::Mutex;
use qshield_net::address::ListenAddress;
use socket2::Socket;
use tracing::warn;

type Inherited = (ListenAddress, Socket);

static SOCKETS: LazyLock<Mutex<Vec<Option<Inherited>>>> = LazyLock::new(|| {
    let mut given = ListenFd::from_env();
    Mutex::new((0..given.len()).map(|index| take(&mut given, index)).collect())
});

/// Comes before there are threads, since it changes the environment.
pub fn claim_inherited_sockets() {
    LazyLock::force(&SOCKETS);
}

pub(crate) fn warn_of_unusable() {
    if SOCKETS.lock().iter().any(Option::is_none) {
        warn!("an inherited socket isn't a stream socket with an address, and is left unused");
    }
}

pub(crate) fn addresses() -> Vec<ListenAddress> {
    SOCKETS.lock().iter().flatten().map(|(address, _)| address.clone()).collect()
}

pub(crate) fn socket_for(address: &ListenAddress) -> Option<io::Result<Socket>> {
    let sockets = SOCKETS.lock();
    let (_, socket) = sockets.iter().flatten().find(|(own, _)| own == address)?;
    Some(socket.try_clone().and_then(|copy| copy.set_nonblocking(true).map(|()| copy)))
}

/// For the process that replaces this one.
pub(crate) fn copy_all() -> Vec<io::Result<OwnedFd>> {
    SOCKETS.lock().iter().flatten().map(|(_, socket)| Ok(socket.try_clone()?.into())).collect()
}

/// One that the supervisor gave to the process before this one.
pub(crate) fn adopt(socket: Socket) -> io::Result<()> {
    SOCKETS.lock().push(Some((address_of(&socket)?, socket)));
    Ok(())
}

pub(crate) fn close_all() {
    SOCKETS.lock().clear();
}

pub(super) fn address_of(socket: &Socket) -> io::Result<ListenAddress> {
    let address = socket.local_addr()?;
    let path = || Some(ListenAddress::Unix(address.as_pathname()?.into()));
    let known = address.as_socket().map(ListenAddress::Tcp).or_else(path);
    known.ok_or_else(|| io::Error::other("the socket has no address"))
}

fn take(given: &mut ListenFd, index: usize) -> Option<Inherited> {
    let socket: Socket = match given.take_tcp_listener(index) {
        Ok(Some(tcp)) => tcp.into(),
        _ => given.take_unix_listener(index).ok()??.into(),
    };
    Some((address_of(&socket).ok()?, socket))
}

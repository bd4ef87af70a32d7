//! Listening sockets.

use std::fs::{self, File};
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::{Result, anyhow};
use parking_lot::Mutex;
use qshield_net::address::{ListenAddress, canonical};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use socket2::{Domain, SockRef, Type};
use tokio::net::{TcpListener, UnixListener};

use super::handshake_limiter::HandshakeLimiter;
use super::inherited;
use super::socket::{Socket, Transport, set_keepalive};
use crate::config::settings::Limits;

/// The kernel lowers this to its own limit.
const BACKLOG: i32 = 65_535;
/// Descriptors that stalled handshakes give up, so that the others can dial their upstreams.
const MAX_HEADROOM: u64 = 1024;
const RETRY_PAUSE: Duration = Duration::from_millis(50);

/// A descriptor kept to be given up when there are no others, so that a waiting client can be
/// accepted and turned away instead of left to hang.
static SPARE: Mutex<Option<File>> = Mutex::new(None);
/// Until then, accepting a client takes no extra system call to look for a shortage.
static HAS_RUN_SHORT: AtomicBool = AtomicBool::new(false);

pub(crate) struct ListenSocket {
    listener: Listener,
    /// With the port that the system picked, if it was asked to.
    pub(crate) address: ListenAddress,
    /// The settings asked for port 0.
    pub(crate) is_ephemeral: bool,
    /// A descriptor with this number or more means that few are left.
    scarce_from: u64,
    is_inherited: bool,
    /// Whether closing a Unix socket removes its file.
    owns_file: AtomicBool,
}

enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener),
}

pub(crate) type Accepted = (Socket, Option<SocketAddr>);

impl ListenSocket {
    /// `[::]` takes IPv4 too, unless `only_v6`.
    pub(crate) fn bind(address: &ListenAddress, only_v6: bool) -> Result<Self> {
        keep_spare();
        let inherited = inherited::socket_for(address).transpose();
        let bound = inherited.and_then(|inherited| Self::open(address, inherited, only_v6));
        bound.map_err(|error| {
            let advice = match (error.kind(), address) {
                (ErrorKind::AddrInUse, _) => "; stop what is using it (this gateway, if it has the port on another address), or choose another",
                (ErrorKind::PermissionDenied, ListenAddress::Tcp(_)) => {
                    "; a port below 1024 needs CAP_NET_BIND_SERVICE"
                }
                (ErrorKind::AddrNotAvailable, _) => "; use one of this host's addresses",
                _ => "",
            };
            anyhow!("can't listen on {address}: {error}{advice}")
        })
    }

    /// A socket that the process before this one listened on.
    pub(crate) fn adopt(socket: socket2::Socket, is_ephemeral: bool) -> io::Result<Self> {
        keep_spare();
        let mut adopted = Self::open(&inherited::address_of(&socket)?, Some(socket), false)?;
        adopted.is_ephemeral = is_ephemeral;
        Ok(adopted)
    }

    fn open(
        address: &ListenAddress,
        inherited: Option<socket2::Socket>,
        only_v6: bool,
    ) -> io::Result<Self> {
        let (is_inherited, is_ephemeral) = (inherited.is_some(), address.is_ephemeral());
        let (listener, address) = match address {
            ListenAddress::Tcp(address) => {
                let socket = inherited.map_or_else(|| bind_tcp(*address, only_v6), Ok)?;
                // Inherited by accepted sockets. Nagle's algorithm would cost a large flight a round trip.
                socket.set_tcp_nodelay(true)?;
                socket.set_linger(Some(Duration::ZERO))?;
                let listener = TcpListener::from_std(socket.into())?;
                let address = ListenAddress::Tcp(listener.local_addr()?);
                (Listener::Tcp(listener), address)
            }
            ListenAddress::Unix(path) => {
                let listener = inherited.map_or_else(
                    || bind_unix(path),
                    |socket| UnixListener::from_std(socket.into()),
                );
                (Listener::Unix(listener?), address.clone())
            }
        };
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let scarce_from = limit - (limit / 8).min(MAX_HEADROOM);
        let owns_file = AtomicBool::new(!is_inherited);
        Ok(Self { listener, address, is_ephemeral, scarce_from, is_inherited, owns_file })
    }

    /// Whether it is what settings with this address ask for.
    pub(crate) fn is_for(&self, wanted: &ListenAddress) -> bool {
        match (&self.address, wanted) {
            (ListenAddress::Tcp(own), ListenAddress::Tcp(wanted)) if wanted.port() == 0 => {
                self.is_ephemeral && own.ip() == wanted.ip()
            }
            (own, wanted) => own == wanted,
        }
    }

    pub(crate) fn owns_file(&self) -> bool {
        self.owns_file.load(Relaxed)
    }

    pub(crate) fn set_owns_file(&self, owns_file: bool) {
        self.owns_file.store(owns_file, Relaxed);
    }

    pub(crate) fn copy_descriptor(&self) -> io::Result<OwnedFd> {
        match &self.listener {
            Listener::Tcp(listener) => listener.as_fd().try_clone_to_owned(),
            Listener::Unix(listener) => listener.as_fd().try_clone_to_owned(),
        }
    }

    /// Accepted sockets inherit these, which saves system calls on each.
    pub(crate) fn set_options(&self, limits: &Limits) -> io::Result<()> {
        let Listener::Tcp(listener) = &self.listener else { return Ok(()) };
        let socket = SockRef::from(listener);
        set_keepalive(&socket, limits.keepalive())?;
        socket.set_tcp_mss(limits.mss.map_or(0, |clamp| clamp.0))
    }

    /// As [`Self::accept`]. While descriptors are short, stalled handshakes give theirs up.
    pub(crate) async fn accept_among(&self, handshakes: &HandshakeLimiter) -> io::Result<Accepted> {
        let accepted = self.accept().await;
        // The kernel gives out the lowest free number. A client needs two, with its upstream's.
        let mut is_short =
            !accepted.as_ref().is_ok_and(|(client, _)| client.descriptor() < self.scarce_from);
        if is_short {
            HAS_RUN_SHORT.store(true, Relaxed);
        } else if HAS_RUN_SHORT.load(Relaxed) {
            // It may have taken the only low number that was free.
            is_short = !self.next_descriptor().is_ok_and(|next| next < self.scarce_from);
        }
        if is_short && handshakes.evict_any() {
            handshakes.evict_any();
        }
        accepted
    }

    fn next_descriptor(&self) -> io::Result<u64> {
        Ok(self.copy_descriptor()?.as_raw_fd().unsigned_abs().into())
    }

    /// Waits for a client. An error means that one was closed for lack of descriptors.
    pub(crate) async fn accept(&self) -> io::Result<Accepted> {
        loop {
            let error = match poll_fn(|cx| self.poll_accept(cx)).await {
                Ok(accepted) => return Ok(accepted),
                Err(error) => error,
            };
            match Errno::from_io_error(&error) {
                Some(Errno::CONNABORTED) => {}
                Some(Errno::MFILE | Errno::NFILE) => {
                    match poll_fn(|cx| Poll::Ready(self.reject(cx))).await {
                        Poll::Ready(Ok(())) => return Err(error),
                        Poll::Ready(Err(_)) => tokio::time::sleep(RETRY_PAUSE).await,
                        // The kernel reports the lack of a descriptor even when nobody is waiting.
                        Poll::Pending => tokio::task::yield_now().await,
                    }
                }
                _ => tokio::time::sleep(RETRY_PAUSE).await,
            }
        }
    }

    fn reject(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        SPARE.lock().take();
        let dropped = self.poll_accept(cx).map_ok(drop);
        keep_spare();
        dropped
    }

    fn poll_accept(&self, cx: &mut Context<'_>) -> Poll<io::Result<Accepted>> {
        match &self.listener {
            Listener::Tcp(listener) => listener.poll_accept(cx).map_ok(|(stream, peer)| {
                // It may have been waiting since before the listener had its options.
                if self.is_inherited {
                    let _ = stream.set_zero_linger();
                }
                (Socket::new(Transport::Tcp(stream)), Some(canonical(peer)))
            }),
            Listener::Unix(listener) => listener
                .poll_accept(cx)
                .map_ok(|(stream, _)| (Socket::new(Transport::Unix(stream)), None)),
        }
    }
}

impl Drop for ListenSocket {
    fn drop(&mut self) {
        if let (ListenAddress::Unix(path), true) = (&self.address, self.owns_file()) {
            let _ = fs::remove_file(path);
        }
    }
}

fn keep_spare() {
    let mut spare = SPARE.lock();
    *spare = spare.take().or_else(|| File::open("/dev/null").ok());
}

fn bind_tcp(address: SocketAddr, only_v6: bool) -> io::Result<socket2::Socket> {
    let socket = socket2::Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(only_v6)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket)
}

fn bind_unix(path: &Path) -> io::Result<UnixListener> {
    let is_socket = path.symlink_metadata().is_ok_and(|metadata| metadata.file_type().is_socket());
    let refuses = || {
        std::os::unix::net::UnixStream::connect(path)
            .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    };
    // Only a socket that a dead process left behind is replaced.
    if is_socket && refuses() {
        fs::remove_file(path)?;
    }
    UnixListener::bind(path)
}

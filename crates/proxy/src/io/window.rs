//! Fitting a handshake's largest flight into TCP's first window, which saves a round trip.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};

use qshield_sys::{TcpState, WindowHook, segments_for, set_initial_window};
use tokio::net::TcpStream;

/// The hook belongs to the whole process.
static IS_HOOKED: AtomicBool = AtomicBool::new(false);

/// Comes before any listener is made.
pub(crate) fn install_hook() -> io::Result<WindowHook> {
    WindowHook::install().inspect(|_| IS_HOOKED.store(true, Ordering::Relaxed))
}

/// The hook of the process that made the listeners. It is kept even if unused, for a later upgrade.
pub(crate) fn adopt_hook(link: OwnedFd, is_wanted: bool) -> WindowHook {
    IS_HOOKED.store(is_wanted, Ordering::Relaxed);
    WindowHook::adopt(link)
}

/// Comes before the socket's first write. It never shrinks a window that a route has raised.
pub(crate) fn fit(stream: &TcpStream, flight: impl FnOnce() -> usize) {
    if IS_HOOKED.load(Ordering::Relaxed)
        && let Ok(state) = TcpState::of(stream)
        && let needed = segments_for(flight(), state.mss)
        && needed > state.window
    {
        // A failure costs only the round trip.
        let _ = set_initial_window(stream, needed);
    }
}

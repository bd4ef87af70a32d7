//! Telling the operator when a listener's handshake won't fit in TCP's first window.

use std::sync::Arc;

use qshield_sys::{WindowHook, segments_for};
use tracing::warn;

use crate::config::settings::InitialWindow;
use crate::io::window::install_hook;
use crate::state::service::{Route, Service};

/// Linux's own window, and the payload of a segment on Ethernet.
const USUAL_SEGMENTS: usize = 10;
const USUAL_MSS: u32 = 1448;

/// Comes before any listener is made. Without the privilege it says so, and the gateway goes on.
pub(crate) fn hook(setting: InitialWindow, services: &[Arc<Service>]) -> Option<WindowHook> {
    let hook = (setting == InitialWindow::Auto).then(install_hook)?.inspect_err(|error| {
        let needed = services.iter().map(|service| segments_for(largest_flight(service), mss(service)));
        warn!(
            "the initial window stays as it is: {error}. As root, this does the same for the default IPv4 route: \
             ip route change $(ip route show default | head -n 1) initcwnd {}",
            needed.fold(USUAL_SEGMENTS as u32, Ord::max)
        );
    });
    hook.ok()
}

pub(crate) fn warnings(
    setting: InitialWindow,
    services: &[Arc<Service>],
) -> impl Iterator<Item = String> {
    services.iter().filter(move |_| setting == InitialWindow::Off).filter_map(|service| {
        let (flight, room) = (largest_flight(service), USUAL_SEGMENTS * mss(service) as usize);
        (flight > room).then(|| {
            format!(
                "{} sends a handshake of about {flight} bytes, and TCP starts with {room}, so a full one with a \
                 new peer takes another round trip; `--initial-window auto` (or `initial_window`) saves it",
                service.listen
            )
        })
    })
}

/// A link's handshake is made once, so its client's doesn't count.
fn largest_flight(service: &Service) -> usize {
    let destinations = service.routes.iter().flat_map(Route::destinations);
    let dialling = destinations.filter(|one| !one.upstreams.is_linked);
    dialling.map(|one| one.upstreams.flight_len()).fold(service.largest_answer(), Ord::max)
}

fn mss(service: &Service) -> u32 {
    // Timestamps take 12 bytes of each segment.
    service.limits.mss.map_or(USUAL_MSS, |clamp| USUAL_MSS.min(clamp.0 - 12))
}

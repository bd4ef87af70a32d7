//! What the start of a relayed connection shows of its upstream's health.

use std::time::Duration;

use tokio::time::timeout;

use crate::config::settings::Timeouts;
use crate::io::relay::Relay;
use crate::telemetry::outcome::{CloseReason, Outcome};
use crate::upstream::health::Fault;
use crate::upstream::selection::Selection;

/// A working service answers or closes soon after its client has closed.
const TIME_TO_CLOSE: Duration = Duration::from_secs(1);

/// Relays until the upstream sends a byte or closes, and says whether the connection has ended. It
/// may be cancelled and called again.
pub(super) async fn relay_until_answered(
    relay: &mut Relay,
    selection: &mut Selection,
    timeouts: Timeouts,
) -> Result<bool, CloseReason> {
    let has_spoken = |relay: &Relay| relay.bytes().1 > 0 || relay.has_ended().1;
    let either = |relay: &Relay| has_spoken(relay) || relay.has_ended().0;
    let mut result = relay.run_until(timeouts, either).await;
    if result == Ok(false) && !has_spoken(relay) {
        result = match timeout(TIME_TO_CLOSE, relay.run_until(timeouts, has_spoken)).await {
            Ok(result) => result,
            Err(_) => {
                selection.abandoned();
                relay.run_until(timeouts, has_spoken).await
            }
        };
    }

    let ((sent, received), (client_ended, _)) = (relay.bytes(), relay.has_ended());
    match &result {
        _ if received > 0 => selection.answered(),
        // Servers close connections that go unused.
        _ if sent == 0 && selection.has_waited() => {}
        Ok(_) if !client_ended => selection.failed(Fault::Error, "it closed without an answer"),
        // Some protocols, such as syslog, have no answers.
        Ok(_) if sent > 0 => selection.answered(),
        Ok(_) => {}
        Err(why) if matches!(why.outcome, Outcome::ClientAborted | Outcome::IdleTimeout) => {
            if sent > 0 {
                selection.abandoned();
            }
        }
        Err(why) if why.outcome == Outcome::WriteTimeout => selection.abandoned(),
        Err(why) => selection.failed(Fault::Error, &why.reason),
    }
    result
}

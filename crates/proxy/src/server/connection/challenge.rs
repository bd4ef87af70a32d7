//! Answering an ACME validator in TLS. Such a connection never reaches a route.

use qshield_acme::ChallengeKind;
use qshield_acme::client::ManagedName;
use qshield_tls::{Hello, acme};

use crate::io::socket::Socket;
use crate::state::service::Service;
use crate::telemetry::outcome::{CloseReason, Outcome};

/// The names that this hello could be validating. Empty for every other client.
pub(super) fn asked_for<'a>(hello: &Hello<Socket>, service: &'a Service) -> Vec<&'a ManagedName> {
    let is_validator = !service.acme.is_empty() && hello.asks_for(acme::ALPN);
    let host = hello.offer().server_name().filter(|_| is_validator);
    host.iter()
        .flat_map(|host| service.acme.iter().filter(move |one| one.is_asked_for(host)))
        .collect()
}

pub(super) async fn answer(hello: Hello<Socket>, names: &[&ManagedName]) -> CloseReason {
    for managed in names {
        let Some(pending) = managed.pending(ChallengeKind::TlsAlpn).await else { continue };
        let answered = match pending.certificate(&managed.name) {
            Ok((certificate, key)) => acme::answer(hello, certificate, key).await,
            Err(error) => {
                return Outcome::NoRoute
                    .because(format_args!("can't answer tls-alpn-01: {error:#}"));
            }
        };
        let done = |()| {
            Outcome::AcmeChallenge
                .because(format_args!("answered tls-alpn-01 for {}", managed.name))
        };
        return answered.map_or_else(CloseReason::from, done);
    }
    hello.refuse_protocol().await;
    Outcome::NoRoute
        .because("the client asks for a tls-alpn-01 challenge, and none is pending here")
}

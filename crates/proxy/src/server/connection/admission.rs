//! All that comes before a client's data: a PROXY header, a preamble and the handshake.

use std::net::SocketAddr;

use qshield_tls::Hello;
use tokio::io::AsyncReadExt;

use super::cancel::CancelRequest;
use super::{Connection, challenge};
use crate::config::settings::Protocol;
use crate::http::server::cleartext;
use crate::io::postgres::{self, ClientKind, Opening};
use crate::io::proxy_protocol;
use crate::io::socket::{Socket, Stream};
use crate::state::service::{Route, Service};
use crate::telemetry::access_log::client_name;
use crate::telemetry::metrics::Role;
use crate::telemetry::outcome::{CloseReason, Outcome};

/// Enough for most hellos, so that looking at the first byte costs no further read.
const FIRST_READ_BYTES: usize = 2 << 10;

pub(super) enum Admission<'a> {
    Client(Admitted<'a>),
    /// All that a TLS listener takes in cleartext.
    Cancel(CancelRequest),
    /// With the bytes read and written.
    Redirected((u64, u64)),
    /// An ACME validator, which has had its answer. Its handshake isn't counted.
    Validator(CloseReason),
}

/// A client that is ready for its upstream.
pub(super) struct Admitted<'a> {
    pub(super) client: Stream,
    pub(super) route: &'a Route,
    /// The address that the client dialled, if a proxy told us.
    pub(super) dialled: Option<SocketAddr>,
    /// A cleartext PostgreSQL client's first packet.
    pub(super) startup: Option<Vec<u8>>,
    pub(super) opens_link: bool,
}

impl Connection {
    pub(super) fn count_handshake(&self, service: &Service, client: Result<&Stream, &CloseReason>) {
        let handshake = client.map(Stream::session).transpose();
        if let Some(handshake) = handshake.filter(|_| service.takes_tls()) {
            self.metrics.handshake(Role::Server, handshake);
            if let Ok(session) = handshake {
                self.metrics.time_handshake(Role::Server, self.record.started.elapsed());
                tracing::debug!(
                    "{}: accepted {} from {}",
                    self.metrics.label,
                    session.group,
                    client_name(self.record.peer)
                );
            }
            if let Some(fleet) = &service.fleet {
                fleet.usage.accepted(service.route_name(&self.record), &self.record, handshake);
            }
        }
    }

    pub(super) fn admit_stream<'a>(
        &mut self,
        client: Stream,
        dialled: Option<SocketAddr>,
        service: &'a Service,
    ) -> Result<Admitted<'a>, CloseReason> {
        let route = service.route_of(client.session()).map_err(|gone| gone.ending)?;
        self.record.policy = route.policy().cloned();
        if let Some((fleet, session)) = service.fleet.as_ref().zip(client.session()) {
            fleet.usage.linked(session);
        }
        Ok(Admitted { client, route, dialled, startup: None, opens_link: false })
    }

    /// Reads what comes before the client's data: a PROXY header, a preamble, a handshake.
    pub(super) async fn admit<'a>(
        &mut self,
        mut socket: Socket,
        service: &'a Service,
    ) -> Result<Admission<'a>, CloseReason> {
        let mut dialled = None;
        if service.is_proxy(self.record.peer)
            && let Some((source, destination)) = proxy_protocol::read(&mut socket).await?
        {
            self.record.via = self.record.peer.replace(source);
            dialled = Some(destination);
        }
        if service.redirect.is_some() || service.is_for_acme_alone {
            let redirected = Box::pin(cleartext::answer(socket, service, &self.account)).await;
            return redirected.map(Admission::Redirected);
        }
        let is_postgres = service.protocol == Protocol::Postgres;

        if let Some(route) = service.route(None).filter(|route| route.server.is_none()) {
            self.record.policy = route.policy().cloned();
            let startup = if is_postgres {
                Some(postgres::read_startup(&mut socket, ClientKind::Cleartext).await?)
            } else {
                None
            };
            let client = Stream::Plain(socket);
            return Ok(Admission::Client(Admitted {
                client,
                route,
                dialled,
                startup,
                opens_link: false,
            }));
        }

        let mut start = Vec::new();
        if is_postgres {
            // The answer to the preamble is the first write, and comes before the hello.
            socket.fit_window(|| service.largest_answer());
            match postgres::accept_tls(&mut socket).await? {
                Opening::Tls(first_bytes) => start = first_bytes,
                Opening::Probe(refusal) => {
                    self.record.is_probe = true;
                    return Err(refusal);
                }
                Opening::Cancel(packet) => {
                    let client = Stream::Plain(socket);
                    return Ok(Admission::Cancel(CancelRequest { client, packet, dialled }));
                }
            }
        } else if service.protocol == Protocol::Http {
            start.reserve_exact(FIRST_READ_BYTES);
            socket.read_buf(&mut start).await?;
            if cleartext::starts_request(&start) {
                return Err(Box::pin(cleartext::ask_for_tls(socket, &start, &self.account)).await);
            }
        }
        let hello = Hello::read_noting_probe(socket, &start, &mut self.record.is_probe).await?;
        let validated = challenge::asked_for(&hello, service);
        if !validated.is_empty() {
            self.record.offer = Some(hello.offer().clone());
            self.shared.handshakes.wait_for_turn(self.record.peer).await;
            return Ok(Admission::Validator(Box::pin(challenge::answer(hello, &validated)).await));
        }
        let offer = self.record.offer.insert(hello.offer().clone());
        let Some(route @ Route { server: Some(server), .. }) = service.route(offer.server_name())
        else {
            let name = offer.server_name().unwrap_or("a client that sends no server name");
            let ending = Outcome::NoRoute
                .because(format_args!("no route for {name}; add one, or give the listener a `to`"));
            hello.refuse_name().await;
            return Err(ending);
        };
        self.record.policy = route.policy().cloned();
        if let Some(ours) = service.intercepts.filter(|ours| !hello.asks_for(&ours.alpn())) {
            hello.refuse_protocol().await;
            let port = ours.address.port();
            return Err(Outcome::NoRoute
                .because(format_args!("it isn't a sidecar's stream for port {port}")));
        }
        let opens_link = hello.asks_for_link();
        let server =
            match &route.link {
                _ if !opens_link && route.requires_qkd() => {
                    hello.refuse_protocol().await;
                    return Err(Outcome::NoQkdKey
                        .because("a QKD key is required, so only links are served"));
                }
                _ if !opens_link => server,
                Some(link) => &link.server,
                None => {
                    hello.refuse_protocol().await;
                    return Err(Outcome::NoRoute
                        .because("the client asks for a link; give `link` here too"));
                }
            };
        let wait_for_turn = || self.shared.handshakes.wait_for_turn(self.record.peer);
        wait_for_turn().await;
        hello.get_ref().fit_window(|| server.flight_len(&hello));
        let accepted = server.accept_in_turn(hello, wait_for_turn).await;
        let mut client =
            Box::new(accepted.inspect_err(|why| self.record.revoked = why.revoked.clone())?);
        client.io_mut().handshake_done();
        // With no preamble, only ALPN shows that the client meant to reach PostgreSQL.
        if is_postgres && !start.is_empty() && client.alpn().is_none() {
            return Err(Outcome::NoRoute.because(
                "the client sent no PostgreSQL preamble and no ALPN; does its end have --protocol postgres?",
            ));
        }
        let client = Stream::Tls(client);
        Ok(Admission::Client(Admitted { client, route, dialled, startup: None, opens_link }))
    }
}

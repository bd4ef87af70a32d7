//! Finding the upstream of a connection in a pod's sidecar.

use std::net::SocketAddr;
use std::time::Duration;

use qshield_fleet::mesh::table::Table;
use qshield_fleet::mesh::{CLEARTEXT_PORT, OUTBOUND_PORT};
use qshield_net::address::canonical;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, timeout, timeout_at};

use super::Connection;
use crate::config::settings::{Limits, MeshRole};
use crate::io::socket::Stream;
use crate::io::timeouts::in_time;
use crate::state::service::Service;
use crate::telemetry::outcome::{CloseReason, Outcome};
use crate::upstream::DialContext;
use crate::upstream::mesh::{CONNECTED, REFUSED, dial_own_pod};

const MAX_ATTEMPTS: usize = 4;
/// While another endpoint is left to try. It allows for one lost packet.
const SHORT_DIAL_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a connection with no endpoint left waits, in case the table is about to list a new pod.
const TABLE_LAG: Duration = Duration::from_millis(500);

impl Connection {
    pub(super) async fn reach_in_mesh(
        &mut self,
        client: &mut Stream,
        role: &MeshRole,
        service: &Service,
    ) -> Result<Stream, CloseReason> {
        let (direction, upstream) = match role {
            MeshRole::Outbound { own_node } => {
                let dialled = self.dialled(client)?;
                ("outbound", self.leave_pod(dialled, own_node, service).await?)
            }
            MeshRole::Inbound => ("inbound", self.take_from_sidecar(client, service).await?),
            MeshRole::Cleartext => {
                let dialled = self.dialled(client)?;
                ("inbound", self.take_cleartext(dialled, service).await?)
            }
        };
        let is_tls = client.session().or(upstream.session()).is_some();
        self.shared.metrics.mesh_connection(direction, is_tls);
        Ok(upstream)
    }

    fn dialled(&mut self, client: &Stream) -> Result<SocketAddr, CloseReason> {
        let socket = client.socket();
        let dialled = self.record.peer.and_then(|peer| socket.original_destination(peer.is_ipv4()));
        let dialled =
            dialled.filter(|dialled| Some(*dialled) != socket.local_address().map(canonical));
        let dialled = dialled.ok_or_else(|| {
            Outcome::NoRoute.because("this port takes only what the pod's firewall redirects")
        })?;
        self.record.upstream = Some(dialled.to_string().into());
        Ok(dialled)
    }

    async fn leave_pod(
        &mut self,
        dialled: SocketAddr,
        own_node: &str,
        service: &Service,
    ) -> Result<Stream, CloseReason> {
        let mut tables = self.shared.mesh.table.subscribe();
        let _ =
            timeout(service.limits.dial_timeout(), tables.wait_for(Option::is_some)).await.is_ok();
        let (mut tried, mut failures, mut give_up_at) =
            (Vec::new(), Vec::<CloseReason>::new(), None);
        while tried.len() < MAX_ATTEMPTS {
            // Each attempt goes by the latest settings, since a rollout doesn't wait for this loop.
            let service = self.current.borrow().service.clone();

            let destination = tables
                .borrow_and_update()
                .as_ref()
                .map(|(table, _)| table.destination(dialled, own_node));
            let Some((mesh, destination)) = service.mesh().zip(destination) else {
                return Err(
                    Outcome::NoRoute.because("the control plane hasn't sent the mesh's table yet")
                );
            };
            let has_others = destination.endpoints.len() > tried.len() + 1;
            let Some(endpoint) = mesh.choose(destination, &tried) else {
                let deadline = *give_up_at.get_or_insert(Instant::now() + TABLE_LAG);
                match timeout_at(deadline, tables.changed()).await {
                    Ok(Ok(())) if Instant::now() < deadline => continue,
                    _ => break,
                }
            };
            let dial_timeout =
                has_others.then_some(SHORT_DIAL_TIMEOUT).or(service.limits.dial_timeout);
            let limits = &Limits { dial_timeout, ..service.limits };
            match mesh
                .dial(&endpoint, DialContext { limits, ..service.dial_context(&self.metrics) })
                .await
            {
                Ok(upstream) => {
                    endpoint.identity.inspect(|identity| self.shared.mesh.note_peer(identity));
                    self.record.upstream_address = Some(endpoint.address);
                    return Ok(upstream);
                }
                Err(why) => {
                    let reason = format!("upstream {}: {}", endpoint.address, why.reason);
                    failures.push(CloseReason { reason, ..why });
                    tried.push(endpoint);
                }
            }
        }
        if failures.is_empty() {
            let reason = "the Service has no ready endpoint, or is too large for the mesh's table";
            return Err(Outcome::DialFailed.because(reason));
        }
        Err(CloseReason::of_failed_dials(&failures))
    }

    async fn take_from_sidecar(
        &mut self,
        client: &mut Stream,
        service: &Service,
    ) -> Result<Stream, CloseReason> {
        let own = client.socket().local_address().map(canonical);
        let own = own.filter(|_| matches!(client, Stream::Tls(tls) if tls.alpn().is_some()));
        let own = own.ok_or_else(|| Outcome::NoRoute.because("the client isn't a sidecar"))?;
        let time_limit = service.limits.handshake_timeout();
        let port = in_time(time_limit, async { Ok(client.read_u16().await?) }).await?;
        let address = SocketAddr::new(own.ip(), port);
        self.record.upstream = Some(address.to_string().into());
        let upstream = match port {
            OUTBOUND_PORT..=CLEARTEXT_PORT => {
                Err(Outcome::NoRoute.because("that port is the sidecar's own"))
            }
            _ => dial_own_pod(address, service.dial_context(&self.metrics)).await,
        };
        let answer = async {
            client.write_u8(if upstream.is_ok() { CONNECTED } else { REFUSED }).await?;
            // A reset would take the answer with it.
            Ok(if upstream.is_ok() { client.flush().await } else { client.shutdown().await }?)
        };
        let answered = in_time(time_limit, answer).await;
        upstream.and_then(|upstream| answered.map(|()| upstream))
    }

    async fn take_cleartext(
        &mut self,
        dialled: SocketAddr,
        service: &Service,
    ) -> Result<Stream, CloseReason> {
        let source = self.record.peer.map_or(dialled.ip(), |peer| peer.ip());
        let is_listed = |(table, _): &(Table, _)| table.identity_at(source).is_some();
        if self.shared.mesh.table.borrow().as_ref().is_some_and(is_listed) {
            return Err(Outcome::RefusedPolicy.because(
                "the client is a meshed pod, and must use TLS; its sidecar may have lost the control plane",
            ));
        }
        let upstream = dial_own_pod(dialled, service.dial_context(&self.metrics)).await?;
        service
            .fleet
            .as_ref()
            .inspect(|fleet| fleet.usage.admitted_cleartext(source, dialled.port()));
        Ok(upstream)
    }
}

//! Forwarding a PostgreSQL cancel request.
//!
//! It comes on a connection of its own, perhaps to another gateway than its session did, and doesn't
//! say which server has the session. So every address gets it. Only that server knows its key.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::Connection;
use crate::io::socket::Stream;
use crate::io::timeouts::in_time;
use crate::state::listener::ListenerState;
use crate::state::service::Route;
use crate::telemetry::access_line::Traffic;
use crate::telemetry::outcome::{CloseReason, Outcome};
use crate::upstream::backend::Backend;
use crate::upstream::link_pool::Fallback;
use crate::upstream::target::Target;

const MAX_DIALS_AT_ONCE: usize = 16;

pub(super) struct CancelRequest {
    pub(super) client: Stream,
    pub(super) packet: Vec<u8>,
    /// The address that the client dialled, if a proxy told us.
    pub(super) dialled: Option<SocketAddr>,
}

impl Connection {
    /// Logs it too, unless no upstream took it.
    pub(super) async fn forward_cancel(
        &mut self,
        mut request: CancelRequest,
        routes: &[&Route],
        settings: &ListenerState,
    ) -> Result<(), CloseReason> {
        // Anyone can send one, so it is dropped under load, as a handshake is.
        let sending = self.send_to_all(&request, routes, settings);
        let sent = self.shared.handshakes.join(self.metrics.label.clone(), sending).await;
        let (upstream, backend) = sent.inspect_err(|_| self.keep_session_of(&request.client))?;
        // The client waits for this, so that the request can't cancel its next query.
        let _ = in_time(settings.service.limits.handshake_timeout(), async {
            Ok(request.client.shutdown().await?)
        })
        .await;
        self.note_upstream(&upstream, &backend);
        let traffic = Traffic {
            front: request.client.session(),
            back: upstream.session(),
            bytes: (request.packet.len() as u64, 0),
        };
        self.log(Some(traffic), None);
        Ok(())
    }

    /// Gives the first upstream that took it.
    async fn send_to_all(
        &self,
        request: &CancelRequest,
        routes: &[&Route],
        settings: &ListenerState,
    ) -> Result<(Stream, Arc<Backend>), CloseReason> {
        let (mut seen, mut targets) = (HashSet::new(), Vec::new());
        let mut reason = Outcome::NoRoute.because("no route takes a cancel request in cleartext");
        for route in routes {
            for target in route.upstreams.targets().iter().filter(|one| seen.insert(&one.name)) {
                target.first_lookup(&settings.service.limits).await;
                reason = Outcome::DialFailed.because(format_args!("can't resolve {}", target.name));
                let backends = target.set().backends();
                targets.extend(backends.iter().map(|backend| (*route, target, backend.clone())));
            }
        }
        let time_limit = settings.service.limits.handshake_timeout();
        let send = |index: usize| {
            let (route, target, backend) = &targets[index];
            in_time(time_limit, self.send_to(route, (target, backend), request, settings))
        };
        let mut results =
            stream::iter(0..targets.len()).map(send).buffer_unordered(MAX_DIALS_AT_ONCE);
        let mut outcome = Err(reason);
        while let Some(result) = results.next().await {
            outcome = outcome.or(result);
        }
        outcome
    }

    async fn send_to(
        &self,
        route: &Route,
        (target, backend): (&Target, &Arc<Backend>),
        request: &CancelRequest,
        settings: &ListenerState,
    ) -> Result<(Stream, Arc<Backend>), CloseReason> {
        let is_anonymous = request.client.session().is_none() && route.server.is_some();
        let _permit =
            if is_anonymous { backend.cleartext_cancels.acquire().await.ok() } else { None };
        let to = (target, &**backend, Fallback::None);
        let dialled = self.dial(&request.client, route, to, settings, request.dialled).await;
        let mut upstream = dialled.map_err(|why| {
            why.outcome.because(format_args!("upstream {backend}: {}", why.reason))
        })?;
        upstream.write_all(&request.packet).await?;
        upstream.flush().await?;
        // The server closes once it has acted, and says nothing.
        let _ = upstream.read(&mut [0]).await;
        let _ = upstream.shutdown().await;
        Ok((upstream, backend.clone()))
    }
}

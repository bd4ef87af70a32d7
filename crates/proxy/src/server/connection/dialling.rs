//! Reaching a connection's upstream.

use std::net::SocketAddr;

use qshield_net::address::canonical;

use super::Connection;
use crate::io::proxy_protocol;
use crate::io::socket::Stream;
use crate::state::listener::ListenerState;
use crate::state::service::Route;
use crate::telemetry::outcome::CloseReason;
use crate::upstream::DialMode;
use crate::upstream::attempts::Attempts;
use crate::upstream::backend::Backend;
use crate::upstream::health::CallerId;
use crate::upstream::link_pool::Fallback;
use crate::upstream::selection::Selection;
use crate::upstream::target::Target;

impl Connection {
    /// Moves on through the route's addresses until one answers. No byte of the client's is sent.
    pub(super) async fn reach(
        &self,
        client: &Stream,
        route: &Route,
        settings: &ListenerState,
        dialled: Option<SocketAddr>,
    ) -> Result<(Stream, Selection), CloseReason> {
        let caller = || {
            let peer = client.session().and_then(|session| session.peer.as_deref());
            let name = peer.map(|peer| {
                peer.claims
                    .tenant
                    .as_ref()
                    .map_or_else(|| peer.identity.clone(), ToString::to_string)
            });
            CallerId::new(name.as_deref(), self.record.peer)
        };
        let context = settings.service.dial_context(&self.metrics);
        let mut attempts = Attempts::new(&route.upstreams, context, caller);
        loop {
            let (target, selection) = attempts.next().await?;
            let to = (target, &*selection.backend, selection.fallback);
            match self.dial(client, route, to, settings, dialled).await {
                Ok(upstream) => return Ok((upstream, selection)),
                Err(why) => attempts.failed(&selection.backend, why),
            }
        }
    }

    pub(super) async fn dial(
        &self,
        client: &Stream,
        route: &Route,
        (target, backend, fallback): (&Target, &Backend, Fallback),
        settings: &ListenerState,
        dialled: Option<SocketAddr>,
    ) -> Result<Stream, CloseReason> {
        let upstreams = &route.upstreams;
        let dialled = || dialled.or_else(|| client.socket().local_address().map(canonical));
        let endpoints = self
            .record
            .peer
            .filter(|_| upstreams.send_proxy)
            .and_then(|peer| Some((peer, dialled()?)));
        let header;
        let mode = if upstreams.is_linked {
            DialMode::Linked { since: settings.since, endpoints, fallback }
        } else if upstreams.send_proxy {
            header = proxy_protocol::header(endpoints, client.session())?;
            DialMode::Direct(&header)
        } else {
            DialMode::Direct(&[])
        };
        upstreams.dial((target, backend), mode, settings.service.dial_context(&self.metrics)).await
    }
}

//! One port for nodes, commands and browsers, told apart by their hellos.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::Router;
use parking_lot::Mutex;
use qshield_base::text::sanitize;
use qshield_base::token_bucket::TokenBucket;
use qshield_fleet::names::CONTROL_PLANE;
use qshield_fleet::node::messages::{self, HANDSHAKE_TIMEOUT};
use qshield_net::accept::{self, Limit};
use qshield_net::framed::{self, Framed};
use qshield_tls::{Failure, Hello, Server};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, timeout};
use tracing::warn;

use super::pre_auth::{PreAuthPermit, Stage};
use super::requests;
use super::sessions::Sessions;
use super::tls::{Issuers, TlsServers};
use crate::api;
use crate::state::ControlPlane;

const WARNINGS_PER_SECOND: u32 = 10;

pub(crate) async fn accept(
    plane: Arc<ControlPlane>,
    sessions: Arc<Sessions>,
    listener: TcpListener,
    mut servers: TlsServers,
) {
    let router = api::router(plane.clone());
    // Anyone can cause failures as fast as they like.
    let warnings = Arc::new(Mutex::new(TokenBucket::new(
        WARNINGS_PER_SECOND,
        Duration::from_secs(1) / WARNINGS_PER_SECOND,
    )));
    // A connection over the limit is closed here, so that it costs no task.
    let admit = || async {
        loop {
            let (socket, peer) = listener.accept().await?;
            match sessions.pre_auth.admit(peer.ip(), Instant::now().into_std()) {
                Some(permit) => return Ok((socket, peer, permit)),
                None => log_failure(
                    &warnings,
                    peer,
                    "turned away, since too many connections are being set up",
                ),
            }
        }
    };
    let handle = |(socket, peer, permit): (_, _, PreAuthPermit)| {
        let tls = servers
            .refresh(&Issuers::of(&plane), plane.head().channel(), Instant::now())
            .map(|()| [servers.channel.clone(), servers.web.borrow().clone()]);
        let (plane, sessions, router, warnings) =
            (plane.clone(), sessions.clone(), router.clone(), warnings.clone());
        async move {
            let eviction = permit.eviction.clone();
            let served = async { serve(&plane, &sessions, router, tls?, socket, permit).await };
            let result = eviction
                .run_until_cancelled(served)
                .await
                .context("closed, since it had stalled and others needed its place")
                .flatten();
            if let Err(error) = result {
                log_failure(&warnings, peer, &format!("{error:#}"));
            }
        }
    };
    accept::serve(admit, Limit::None, handle).await;
}

async fn serve(
    plane: &ControlPlane,
    sessions: &Sessions,
    router: Router,
    [channel, web]: [Arc<Server>; 2],
    socket: TcpStream,
    permit: PreAuthPermit,
) -> Result<()> {
    socket.set_nodelay(true)?;
    let source = socket.peer_addr()?.ip();
    let handshake = Box::pin(async {
        let hello = Hello::read(socket, &[]).await?;
        permit.reach(Stage::SentHello);
        // A node takes that as the sign to try the next address.
        ensure!(
            plane.is_ready() || !hello.asks_for(messages::ALPN),
            "turned away, since the database doesn't answer"
        );
        let server =
            if hello.offer().server_name() == Some(CONTROL_PLANE) { &channel } else { &web };
        if hello.asks_for(messages::ENROLMENT_ALPN) {
            let (stream, place) = sessions.enrolments.run(source, server.accept(hello)).await?;
            return anyhow::Ok((stream?, Some(place)));
        }
        Ok((server.accept(hello).await?, None))
    });
    let (stream, _enrolling) = match timeout(HANDSHAKE_TIMEOUT, handshake).await.map_err(|_| {
        anyhow::anyhow!(
            "it didn't finish the handshake within {} seconds",
            HANDSHAKE_TIMEOUT.as_secs()
        )
    })? {
        // As a health check does.
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|tls: &qshield_tls::Error| tls.failure == Failure::Closed) =>
        {
            return Ok(());
        }
        stream => stream?,
    };
    if stream.session().peer.is_some() {
        permit.reach(Stage::ShowedCertificate);
    }
    if stream.alpn() != Some(messages::ALPN.as_bytes()) {
        Box::pin(api::serve(router, stream, source)).await;
        return Ok(());
    }
    let limit = if stream.session().peer.is_some() {
        framed::MAX_BYTES
    } else {
        messages::MAX_PRE_AUTH_BYTES
    };
    requests::serve(plane, sessions, &channel, Framed::new(stream, limit), permit).await
}

fn log_failure(limit: &Mutex<TokenBucket>, peer: SocketAddr, why: &str) {
    if limit.lock().admit(Instant::now().into_std()).is_ok() {
        warn!("{peer}: {}", sanitize(why, 1000));
    }
}

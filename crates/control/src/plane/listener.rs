//! One port for nodes, commands and browsers, told apart by their hellos.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use qshield_base::text::sanitize;
use qshield_fleet::names::CONTROL_PLANE;
use qshield_fleet::node::messages::{self, HANDSHAKE_TIMEOUT};
use qshield_net::framed::{self, Framed};
use qshield_tls::{Failure, Hello, Server};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

use super::servers::Servers;
use super::strangers::PreAuthPermit;
use super::{ControlPlane, api, session};

const WARNINGS_PER_SECOND: u32 = 10;

pub(super) async fn accept(
    plane: Arc<ControlPlane>,
    listener: TcpListener,
    mut servers: Servers,
) -> Result<()> {
    let router = api::router(plane.clone());
    let warnings = Arc::new(parking_lot::Mutex::new((Instant::now(), 0)));
    loop {
        let Ok((socket, peer)) = listener.accept().await else {
            // Most likely there is no descriptor left.
            sleep(Duration::from_millis(50)).await;
            continue;
        };
        let Some(permit) = plane.strangers.admit(peer.ip()) else {
            log_failure(
                &mut warnings.lock(),
                peer,
                &anyhow::anyhow!("turned away, since too many connections are being set up"),
            );
            continue;
        };
        servers.keep_up(&plane.keys, &plane.settings, plane.head().channel(), Instant::now())?;
        let (plane, router, warnings) = (plane.clone(), router.clone(), warnings.clone());
        let servers = [servers.channel.clone(), servers.web.clone()];
        tokio::spawn(async move {
            if let Err(error) = converse(plane, router, servers, socket, permit).await {
                log_failure(&mut warnings.lock(), peer, &error);
            }
        });
    }
}

async fn converse(
    plane: Arc<ControlPlane>,
    router: Router,
    [channel, web]: [Arc<Server>; 2],
    socket: TcpStream,
    permit: PreAuthPermit,
) -> Result<()> {
    socket.set_nodelay(true)?;
    let handshake = Box::pin(async {
        let hello = Hello::read(socket, &[]).await?;
        let server =
            if hello.offer().server_name() == Some(CONTROL_PLANE) { &channel } else { &web };
        server.accept(hello).await
    });
    let stream = match timeout(HANDSHAKE_TIMEOUT, handshake).await.map_err(|_| {
        anyhow::anyhow!(
            "it didn't finish the handshake within {} seconds",
            HANDSHAKE_TIMEOUT.as_secs()
        )
    })? {
        // As a health check does.
        Err(error) if error.failure == Failure::Closed => return Ok(()),
        stream => stream?,
    };
    if stream.alpn() != Some(messages::ALPN.as_bytes()) {
        Box::pin(api::serve(&plane, router, stream)).await;
        return Ok(());
    }
    let limit = if stream.session().peer.is_some() {
        framed::MAX_BYTES
    } else {
        messages::MAX_PRE_AUTH_BYTES
    };
    session::serve(&plane, &channel, Framed::new(stream, limit), permit).await
}

/// Anyone can cause these as fast as they like.
fn log_failure((second, count): &mut (Instant, u32), peer: SocketAddr, error: &anyhow::Error) {
    if second.elapsed() > Duration::from_secs(1) {
        (*second, *count) = (Instant::now(), 0);
    }
    *count = count.saturating_add(1);
    if *count <= WARNINGS_PER_SECOND {
        warn!("{peer}: {}", sanitize(&format!("{error:#}"), 1000));
    }
}

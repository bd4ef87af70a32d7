//! One port for nodes, commands and browsers, told apart by their hellos.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use axum::Router;
use qshield_pki::{Authority, BACKDATE, Credential, SubjectName, Trust, Usage};
use qshield_tls::{ClientAuth, Failure, Hello, Policy, Server, ServerSettings};
use tokio::net::{TcpListener, TcpStream};

use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

use super::strangers::Slot;
use super::{Plane, api, keys, session};
use crate::channel::HANDSHAKE_PATIENCE;
use crate::client::HTTP;
use crate::names::CONTROL_PLANE;
use crate::rules::STANDBY;
use crate::wire::{self, Wire};
use crate::{lock, plain};

const LIFETIME: Duration = Duration::from_hours(7 * 24);
/// Also how soon a renewed `--cert` is taken up.
const RENEWAL: Duration = Duration::from_hours(1);
const WARNINGS_PER_SECOND: u32 = 10;

/// The control plane's TLS settings, which follow the fleet's.
pub(super) struct Servers {
    credentials: Vec<Credential>,
    channel: Arc<Server>,
    web: Arc<Server>,
    renewed: Instant,
}

impl Servers {
    pub(super) fn new(plane: &Plane) -> Result<Self> {
        let now = SystemTime::now();
        let issue = |names: &[SubjectName], wanted: fn(&Authority) -> bool| {
            let cas = plane.keys.control_cas.iter().filter(|ca| wanted(ca));
            cas.map(|ca| ca.issue(names, Usage::Server, now - BACKDATE..now + LIFETIME))
                .collect::<Result<Vec<_>, _>>()
        };
        let credentials = issue(&[SubjectName::Dns(CONTROL_PLANE.to_owned())], |ca| {
            keys::algorithm_of(ca).is_quantum_safe()
        })?;

        let own = plane
            .settings
            .certificates
            .iter()
            .map(|files| Credential::load(&files.chain, &files.key));
        let mut for_browsers = own.collect::<Result<Vec<_>, _>>()?;
        if for_browsers.is_empty() {
            let loopback = [
                SubjectName::Dns("localhost".to_owned()),
                SubjectName::Ip(Ipv4Addr::LOCALHOST.into()),
                SubjectName::Ip(Ipv6Addr::LOCALHOST.into()),
            ];
            let hosts = plane.settings.advertise.iter().filter_map(crate::Address::host);
            for_browsers = issue(&qshield_tls::distinct(hosts.chain(loopback)), |ca| {
                keys::algorithm_of(ca) != STANDBY
            })?;
        }
        for credential in &for_browsers {
            credential.check_usage(Usage::Server).and(credential.check_dates(now))?;
        }
        let web = server(Policy::default(), for_browsers, None, &[HTTP])?;
        Ok(Self {
            channel: channel(plane, &credentials)?,
            credentials,
            web,
            renewed: Instant::now(),
        })
    }

    fn keep_up(&mut self, plane: &Plane) -> Result<()> {
        let head = plane.head();
        if head.revision().channel(head.step) != **self.channel.policy() {
            self.channel = channel(plane, &self.credentials)?;
        }
        if self.renewed.elapsed() > RENEWAL {
            self.renewed = Instant::now();
            match Self::new(plane) {
                Ok(renewed) => *self = renewed,
                Err(error) => warn!("can't renew the control plane's certificates: {error:#}"),
            }
        }
        Ok(())
    }
}

fn channel(plane: &Plane, credentials: &[Credential]) -> Result<Arc<Server>> {
    let (head, cas) = (plane.head(), plane.keys.node_cas.iter().chain(&plane.keys.control_cas));
    let trust = Arc::new(Trust::of("the fleet's CAs", cas.map(|ca| ca.certificate().clone())));
    let clients = ClientAuth { trust, allow: Vec::new(), required: false };
    server(
        head.revision().channel(head.step),
        credentials.to_vec(),
        Some(clients),
        &[wire::ALPN, HTTP],
    )
}

fn server(
    policy: Policy,
    credentials: Vec<Credential>,
    client_auth: Option<ClientAuth>,
    alpn: &[&str],
) -> Result<Arc<Server>> {
    let alpn = alpn.iter().map(ToString::to_string).collect();
    let settings = ServerSettings {
        policy: Arc::new(policy),
        credentials,
        client_auth,
        resumption: false,
        alpn,
    };
    Ok(Arc::new(Server::new(settings, &mut Vec::new())?))
}

pub(super) async fn accept(
    plane: Arc<Plane>,
    listener: TcpListener,
    mut servers: Servers,
) -> Result<()> {
    let router = api::router(plane.clone());
    let warnings = Arc::new(std::sync::Mutex::new((Instant::now(), 0)));
    loop {
        let Ok((socket, peer)) = listener.accept().await else {
            // Most likely there is no descriptor left.
            sleep(Duration::from_millis(50)).await;
            continue;
        };
        let Some(slot) = plane.strangers.admit(peer.ip()) else {
            complain(
                &mut lock(&warnings),
                peer,
                &anyhow::anyhow!("turned away, since too many connections are being set up"),
            );
            continue;
        };
        servers.keep_up(&plane)?;
        let (plane, router, warnings) = (plane.clone(), router.clone(), warnings.clone());
        let servers = [servers.channel.clone(), servers.web.clone()];
        tokio::spawn(async move {
            if let Err(error) = converse(plane, router, servers, socket, slot).await {
                complain(&mut lock(&warnings), peer, &error);
            }
        });
    }
}

async fn converse(
    plane: Arc<Plane>,
    router: Router,
    [channel, web]: [Arc<Server>; 2],
    socket: TcpStream,
    slot: Slot,
) -> Result<()> {
    socket.set_nodelay(true)?;
    let handshake = Box::pin(async {
        let hello = Hello::read(socket, &[]).await?;
        let server =
            if hello.offer().server_name() == Some(CONTROL_PLANE) { &channel } else { &web };
        server.accept(hello).await
    });
    let stream = match timeout(HANDSHAKE_PATIENCE, handshake)
        .await
        .context("it didn't finish the handshake in time")?
    {
        // As a health check does.
        Err(error) if error.failure == Failure::Closed => return Ok(()),
        stream => stream?,
    };
    if stream.alpn() != Some(wire::ALPN.as_bytes()) {
        return Box::pin(api::serve(&plane, router, stream)).await.map(|()| drop(slot));
    }
    let limit =
        if stream.session().peer.is_some() { wire::MAX_BYTES } else { wire::MAX_STRANGER_BYTES };
    session::serve(&plane, &channel, Wire::new(stream, limit), slot).await
}

/// Anyone can cause these as fast as they like.
fn complain((second, count): &mut (Instant, u32), peer: SocketAddr, error: &anyhow::Error) {
    if second.elapsed() > Duration::from_secs(1) {
        (*second, *count) = (Instant::now(), 0);
    }
    *count = count.saturating_add(1);
    if *count <= WARNINGS_PER_SECOND {
        warn!("{peer}: {}", plain(&format!("{error:#}"), 1000));
    }
}

//! The port for the API server's admission requests, and the kubelet's probes.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use qshield_base::distinct;
use qshield_kubernetes::Injector;
use qshield_net::accept::{self, Limit};
use qshield_net::http1;
use qshield_tls::{Hello, Server};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep, timeout};

use super::pre_auth::{PreAuthLimiter, PreAuthPermit, Stage};
use super::tls;
use crate::home::keys::Generation;
use crate::state::failure_log::FailureLog;
use crate::state::{ControlPlane, KubernetesSettings};

/// The API server's own default.
const TIME_LIMIT: Duration = Duration::from_secs(10);
const CA_CHECK_INTERVAL: Duration = Duration::from_secs(5);
const OLD_CA_KEPT: Duration = Duration::from_mins(1);
const MAX_BODY_BYTES: usize = 1 << 20;
/// Anyone can send a body, so only a few above this size are read at once.
const SMALL_BODY_BYTES: u64 = 64 << 10;
const LARGE_BODIES: usize = 16;

struct Webhook {
    plane: Arc<ControlPlane>,
    large_bodies: Semaphore,
}

/// The caller isn't authenticated, since an answer holds no secret.
pub(super) fn start(
    plane: &Arc<ControlPlane>,
    settings: &KubernetesSettings,
    listener: TcpListener,
) -> Result<()> {
    let webhook = Webhook { plane: plane.clone(), large_bodies: Semaphore::new(LARGE_BODIES) };
    let (renewals, server) = watch::channel(tls::webhook(&plane.keys().newest, &plane.settings)?);
    tokio::spawn(keep_certificate(plane.clone(), settings.webhook_configuration.clone(), renewals));
    tracing::info!("the webhook is on {}", listener.local_addr()?);
    tokio::spawn(accept_all(Arc::new(webhook), listener, server));
    Ok(())
}

/// Publishes the CA again and again, since a tool that syncs the configuration may clear it. After a key
/// rotation, the API server gets the new CA well before it sees a certificate from it.
async fn keep_certificate(
    plane: Arc<ControlPlane>,
    configuration: String,
    server: watch::Sender<Arc<Server>>,
) {
    let (mut publishing, mut renewing) = (
        FailureLog::new("give the API server the webhook's CA"),
        FailureLog::new("renew the webhook's certificate"),
    );
    let (mut serving, mut issued) = (plane.keys().newest.clone(), Instant::now());
    // Other replicas may still serve under it.
    let mut replaced: Option<Arc<Generation>> = None;
    while let Some(cluster) = &plane.cluster {
        let keys = plane.keys();
        replaced.take_if(|_| issued.elapsed() > OLD_CA_KEPT);
        let cas = [&keys.newest, &serving].into_iter().chain(&keys.previous).chain(&replaced);
        let bundle = distinct(cas.filter_map(|one| tls::webhook_ca(one).ok())).concat();
        let is_published =
            publishing.note(cluster.publish_webhook_ca(&configuration, &bundle).await);
        sleep(CA_CHECK_INTERVAL).await;
        let next = if is_published { keys.newest.clone() } else { serving.clone() };
        if next.number != serving.number || issued.elapsed() >= tls::RENEWAL {
            let renewed = block_in_place(|| tls::webhook(&next, &plane.settings));
            if renewing.note(renewed.map(|new| drop(server.send_replace(new)))) {
                (replaced, issued) = (Some(std::mem::replace(&mut serving, next)), Instant::now());
            }
        }
    }
}

async fn accept_all(
    webhook: Arc<Webhook>,
    listener: TcpListener,
    server: watch::Receiver<Arc<Server>>,
) {
    let limiter = PreAuthLimiter::default();
    let handle = |(socket, peer): (TcpStream, std::net::SocketAddr)| {
        let (webhook, server) = (webhook.clone(), server.borrow().clone());
        let permit = limiter.admit(peer.ip(), Instant::now().into_std());
        async move {
            let permit = permit?;
            let served = timeout(TIME_LIMIT, webhook.serve(socket, &server, &permit));
            permit.eviction.run_until_cancelled(served).await.map(drop)
        }
    };
    accept::serve(|| listener.accept(), Limit::None, handle).await;
}

impl Webhook {
    /// With the fleet's present keys.
    fn injector(&self) -> Option<Injector> {
        let (settings, keys) = (&self.plane.settings, self.plane.keys());
        let kubernetes = settings.kubernetes.as_ref()?;
        Some(Injector {
            image: kubernetes.sidecar_image.clone(),
            resources: kubernetes.sidecar_resources.clone(),
            trust_domain: settings.trust_domain.clone(),
            control_plane: settings.advertise.clone(),
            control_key: keys.newest.pinned_key(),
            revision_key: keys.newest.revision_key().to_vec(),
        })
    }

    async fn serve(
        &self,
        socket: TcpStream,
        server: &Server,
        permit: &PreAuthPermit,
    ) -> Result<()> {
        socket.set_nodelay(true)?;
        let hello = Hello::read(socket, &[]).await?;
        permit.reach(Stage::SentHello);
        let service = service_fn(async |request| {
            let (status, content_type, body) = match self.answer(request).await {
                Ok((content_type, body)) => (StatusCode::OK, content_type, body),
                Err((status, why)) => (status, "text/plain", format!("{why}\n")),
            };
            let mut response = Response::new(body);
            *response.status_mut() = status;
            response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
            Ok::<_, Infallible>(response)
        });
        // With no keep-alive, the API server never sends a pod on a connection that is being closed.
        Ok(http1::serve_once(server.accept(hello).await?, service).await?)
    }

    async fn answer(
        &self,
        request: Request<Incoming>,
    ) -> Result<(&'static str, String), (StatusCode, &'static str)> {
        match (request.method(), request.uri().path()) {
            (&Method::GET, "/readyz") if !self.plane.is_ready() => {
                Err((StatusCode::SERVICE_UNAVAILABLE, "the database doesn't answer"))
            }
            (&Method::GET, "/healthz" | "/readyz") => Ok(("text/plain", "ok\n".to_owned())),
            (&Method::POST, "/inject") => {
                let is_small =
                    request.body().size_hint().upper().is_some_and(|size| size <= SMALL_BODY_BYTES);
                let _turn = if is_small { None } else { self.large_bodies.acquire().await.ok() };
                let body = Limited::new(request.into_body(), MAX_BODY_BYTES).collect().await;
                let body = body
                    .map_err(|_| (StatusCode::PAYLOAD_TOO_LARGE, "a pod can have up to 1 MiB"))?;
                let review = serde_json::from_slice(&body.to_bytes());
                let review = review
                    .map_err(|_| (StatusCode::BAD_REQUEST, "send an AdmissionReview, as JSON"))?;
                let injector =
                    self.injector().ok_or((StatusCode::NOT_FOUND, "it serves no cluster"))?;
                Ok(("application/json", injector.review(&review).to_string()))
            }
            _ => Err((StatusCode::NOT_FOUND, "try POST /inject, GET /healthz or GET /readyz")),
        }
    }
}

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
use qshield_kubernetes::Injector;
use qshield_net::accept::{self, Limit};
use qshield_net::http1;
use qshield_tls::{Hello, Server};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};

use super::pre_auth::{PreAuthLimiter, PreAuthPermit, Stage};
use super::tls;
use crate::state::failure_log::FailureLog;
use crate::state::{ControlPlane, KubernetesSettings};

/// The API server's own default.
const TIME_LIMIT: Duration = Duration::from_secs(10);
const CA_CHECK_INTERVAL: Duration = Duration::from_secs(5);
const MAX_BODY_BYTES: usize = 1 << 20;
/// Anyone can send a body, so only a few above this size are read at once.
const SMALL_BODY_BYTES: u64 = 64 << 10;
const LARGE_BODIES: usize = 16;

struct Webhook {
    plane: Arc<ControlPlane>,
    injector: Injector,
    large_bodies: Semaphore,
}

/// The caller isn't authenticated, since an answer holds no secret.
pub(super) fn start(
    plane: &Arc<ControlPlane>,
    settings: &KubernetesSettings,
    listener: TcpListener,
) -> Result<()> {
    let injector = Injector {
        image: settings.sidecar_image.clone(),
        resources: settings.sidecar_resources.clone(),
        trust_domain: plane.settings.trust_domain.clone(),
        control_plane: plane.settings.advertise.clone(),
        control_key: plane.keys.pinned_key(),
        revision_key: plane.keys.revision.public_key().as_bytes().to_vec(),
    };
    let webhook =
        Webhook { plane: plane.clone(), injector, large_bodies: Semaphore::new(LARGE_BODIES) };
    let (server, ca) = (tls::webhook(&plane.keys, &plane.settings)?, tls::webhook_ca(&plane.keys)?);
    tokio::spawn(publish_ca(plane.clone(), settings.webhook_configuration.clone(), ca));
    tracing::info!("the webhook is on {}", listener.local_addr()?);
    tokio::spawn(accept_all(Arc::new(webhook), listener, server));
    Ok(())
}

/// Again and again, since a tool that syncs the configuration may clear it.
async fn publish_ca(plane: Arc<ControlPlane>, configuration: String, ca: String) {
    let mut failures = FailureLog::new("give the API server the webhook's CA");
    while let Some(cluster) = &plane.cluster {
        failures.note(cluster.publish_webhook_ca(&configuration, &ca).await);
        sleep(CA_CHECK_INTERVAL).await;
    }
}

async fn accept_all(webhook: Arc<Webhook>, listener: TcpListener, mut server: Arc<Server>) {
    let (limiter, mut issued) = (PreAuthLimiter::default(), Instant::now());
    let mut failures = FailureLog::new("renew the webhook's certificate");
    let handle = |(socket, peer): (TcpStream, std::net::SocketAddr)| {
        if issued.elapsed() >= tls::RENEWAL {
            issued = Instant::now();
            failures.note(
                tls::webhook(&webhook.plane.keys, &webhook.plane.settings).map(|new| server = new),
            );
        }
        let (webhook, server) = (webhook.clone(), server.clone());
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
                Ok(("application/json", self.injector.review(&review).to_string()))
            }
            _ => Err((StatusCode::NOT_FOUND, "try POST /inject, GET /healthz or GET /readyz")),
        }
    }
}

//! Where the kubelet asks the sidecar for a probe.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hyper::header::USER_AGENT;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use qshield_net::accept::{self, Limit};
use qshield_net::http1;
use tokio::net::{TcpListener, TcpStream};

use super::Probes;

const MAX_CONNECTIONS: usize = 1024;
const HEAD_TIMEOUT: Duration = Duration::from_secs(5);

/// It never returns.
pub async fn serve(listener: TcpListener, probes: Probes) {
    let probes = Arc::new(probes);
    let handle = |(socket, _)| answer(socket, probes.clone());
    accept::serve(|| listener.accept(), Limit::Close(MAX_CONNECTIONS), handle).await;
}

async fn answer(socket: TcpStream, probes: Arc<Probes>) -> Option<()> {
    let pod = socket.local_addr().ok()?.ip().to_canonical();
    let service = service_fn(|request: Request<_>| {
        let (probe, agent) =
            (probes.get(request.uri().path()), request.headers().get(USER_AGENT).cloned());
        async move {
            let (status, text) = match probe {
                None => (StatusCode::NOT_FOUND, "there is no such probe".to_owned()),
                Some(probe) => match probe.run(pod, agent).await {
                    Ok(()) => (StatusCode::OK, "ok".to_owned()),
                    Err(why) => {
                        (StatusCode::SERVICE_UNAVAILABLE, format!("port {}: {why:#}", probe.port))
                    }
                },
            };
            let mut response = Response::new(text + "\n");
            *response.status_mut() = status;
            Ok::<_, Infallible>(response)
        }
    });
    let mut server = http1::server();
    server.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).keep_alive(false);
    server.serve_connection(TokioIo::new(socket), service).await.ok()
}

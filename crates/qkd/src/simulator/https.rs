//! Serves a key manager over mutual TLS, one request to a connection.

use std::sync::Arc;
use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::header::{CACHE_CONTROL, CONTENT_TYPE};
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode};
use qshield_net::accept::{self, Limit};
use qshield_net::{BoxError, http1};
use qshield_tls::{Hello, Server};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;
use tracing::warn;

use super::call::Refusal;
use super::station::{Answer, Station};
use crate::answer::one_line;

const MAX_CONNECTIONS: usize = 256;
const TIME_LIMIT: Duration = Duration::from_secs(10);

const MAX_REQUEST_BYTES: usize = 64 << 10;

pub(super) async fn serve(listener: TcpListener, server: Server, station: Station) {
    let (id, shared) = (station.end.manager_id(), Arc::new((server, station)));
    let handle = |(socket, from)| {
        let (id, shared) = (id.clone(), shared.clone());
        async move {
            let outcome = timeout(TIME_LIMIT, handle(socket, &shared.0, &shared.1)).await;
            let late =
                || format!("its request wasn't over within {} seconds", TIME_LIMIT.as_secs());
            if let Err(error) = outcome.unwrap_or_else(|_| Err(late().into())) {
                warn!("{id} dropped {from}: {}", one_line(&error.to_string()));
            }
        }
    };
    accept::serve(|| listener.accept(), Limit::Queue(MAX_CONNECTIONS), handle).await
}

async fn handle(socket: TcpStream, server: &Server, station: &Station) -> Result<(), BoxError> {
    socket.set_nodelay(true)?;
    let stream = server.accept(Hello::read(socket, &[]).await?).await?;
    let caller = stream.session().peer.as_ref().ok_or("it has no certificate")?.identity.clone();
    let service = service_fn(|request| respond(station, &caller, request));
    Ok(http1::serve_once(stream, service).await?)
}

async fn respond(
    station: &Station,
    caller: &str,
    request: Request<Incoming>,
) -> Result<Response<String>, BoxError> {
    let (head, body) = request.into_parts();
    let answer = match Limited::new(body, MAX_REQUEST_BYTES).collect().await {
        Ok(body) => station.answer(caller, &head.method, &head.uri, &body.to_bytes()),
        Err(_) => {
            let limit = MAX_REQUEST_BYTES >> 10;
            Err(Refusal::bad_request(format!("the body is cut short, or over {limit} KiB")))
        }
    };
    let (code, answer) = match answer {
        Ok(answer) => (StatusCode::OK, answer),
        Err(Refusal(code, message)) => {
            let message = one_line(&message);
            warn!("{} answered {code}: {message}", station.end.manager_id());
            (code, Answer::Error { message })
        }
    };
    let response = Response::builder().status(code).header(CONTENT_TYPE, "application/json");
    Ok(response.header(CACHE_CONTROL, "no-store").body(serde_json::to_string(&answer)?)?)
}

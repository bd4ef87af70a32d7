//! The answers that go out in cleartext: a redirect to HTTPS, an ACME challenge, and a word to a
//! client that forgot TLS.

use std::convert::Infallible;
use std::sync::Arc;

use futures_util::FutureExt;
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue, LOCATION};
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use parking_lot::Mutex;
use qshield_acme::{ChallengeKind, HTTP_PATH};
use qshield_net::http1;
use qshield_tls::{Server, ServerName};
use tokio::io::AsyncReadExt;

use super::client_io::ClientIo;
use crate::config::http::path;
use crate::http::refusal::Refusal;
use crate::io::memory::Account;
use crate::io::socket::{Socket, Stream};
use crate::state::service::{Redirect, Service};
use crate::telemetry::outcome::{CloseReason, Outcome, cause};

/// Every method starts with a capital letter, and no TLS record does.
pub(crate) fn starts_request(bytes: &[u8]) -> bool {
    bytes.first().is_some_and(u8::is_ascii_uppercase)
}

/// `start` is what has been read of the request. The caller sets the timeout.
pub(crate) async fn ask_for_tls(
    socket: Socket,
    start: &[u8],
    account: &Arc<Account>,
) -> CloseReason {
    let advice = "This port speaks HTTPS. Use https:// in the address, and not http://.";
    let respond = |_| std::future::ready(text(StatusCode::BAD_REQUEST, advice));
    let _ = answer_once(socket, start, account, respond).await;
    Outcome::Malformed.because("the client isn't speaking TLS; have it use https://")
}

/// Gives the bytes read and written. The caller sets the timeout.
pub(crate) async fn answer(
    socket: Socket,
    service: &Service,
    account: &Arc<Account>,
) -> Result<(u64, u64), CloseReason> {
    let ending = &Mutex::new(None);
    let respond = |request: Request<Incoming>| async move {
        let token =
            request.uri().path().strip_prefix(HTTP_PATH).filter(|_| !service.acme.is_empty());
        let answered = match (token, &service.redirect) {
            (None, Some(redirect)) => redirection(&request, redirect),
            (token, _) => challenge(&request, token, service).await.map(|(body, done)| {
                *ending.lock() = Some(done);
                Response::new(body)
            }),
        };
        answered.unwrap_or_else(|refusal| {
            text(refusal.status, &ending.lock().insert(refusal.ending).reason)
        })
    };
    let answered = answer_once(socket, &[], account, respond).await;
    ending.lock().take().map_or(answered, Err)
}

/// Gives the key authorization, and what to log.
async fn challenge(
    request: &Request<Incoming>,
    token: Option<&str>,
    service: &Service,
) -> Result<(String, CloseReason), Refusal> {
    let authority = path::authority(request.uri(), request.headers()).ok();
    let host = authority.as_ref().and_then(|authority| path::host(authority).ok());
    if let Some((token, host)) = token.zip(host) {
        for managed in service.acme.iter().filter(|one| one.is_asked_for(host)) {
            if let Some(body) =
                managed.pending(ChallengeKind::Http).await.and_then(|it| it.for_token(token))
            {
                let done = Outcome::AcmeChallenge
                    .because(format_args!("answered http-01 for {}", managed.name));
                return Ok((body, done));
            }
        }
    }
    Err(Refusal::new(
        StatusCode::NOT_FOUND,
        Outcome::NoRoute.because("no such ACME challenge is pending here"),
    ))
}

fn redirection(
    request: &Request<Incoming>,
    redirect: &Redirect,
) -> Result<Response<String>, Refusal> {
    // After a 301, a client may turn any method into GET.
    let status = match *request.method() {
        Method::GET | Method::HEAD => StatusCode::MOVED_PERMANENTLY,
        _ => StatusCode::PERMANENT_REDIRECT,
    };
    let mut response = text(status, "This site is served over HTTPS.");
    response.headers_mut().insert(LOCATION, location(request, redirect)?);
    Ok(response)
}

/// Only ever to a name that the HTTPS listener has a certificate for.
fn location(request: &Request<Incoming>, redirect: &Redirect) -> Result<HeaderValue, Refusal> {
    let is_served = |host: &str| {
        let server = redirect.to.route(Some(host)).and_then(|route| route.server.as_ref());
        let mut chains = server.into_iter().flat_map(Server::credentials);
        ServerName::try_from(host)
            .is_ok_and(|name| chains.any(|chain| chain.leaf().is_valid_for(&name)))
    };
    let (uri, headers) = (request.uri(), request.headers());
    let host = if path::may_lack_host(request.version(), uri, headers) {
        let mut names = redirect.to.credentials().flat_map(|chain| chain.leaf().names());
        names.find(|name| is_served(name))
    } else {
        let authority = path::authority(uri, headers).map_err(Refusal::bad_request)?;
        let host = path::host(&authority).map_err(Refusal::bad_request)?;
        is_served(host).then(|| host.to_ascii_lowercase())
    };
    let host = host.ok_or_else(|| {
        let reason = "no certificate here is for the host that was asked for";
        Refusal::new(StatusCode::MISDIRECTED_REQUEST, Outcome::Misdirected.because(reason))
    })?;

    let host = if host.contains(':') { format!("[{host}]") } else { host };
    let port = if redirect.port == 443 { String::new() } else { format!(":{}", redirect.port) };
    let path = Some(uri.path()).filter(|path| path.starts_with('/')).unwrap_or("/");
    let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    format!("https://{host}{port}{path}{query}").try_into().map_err(Refusal::bad_request)
}

async fn answer_once<Answer: Future<Output = Response<String>>>(
    socket: Socket,
    start: &[u8],
    account: &Arc<Account>,
    respond: impl Fn(Request<Incoming>) -> Answer,
) -> Result<(u64, u64), CloseReason> {
    let (io, activity) = ClientIo::new(Stream::Plain(socket), account, Arc::default());
    let (reader, writer) = tokio::io::split(io);
    let service = service_fn(|request| respond(request).map(Ok::<_, Infallible>));
    let served = http1::serve_once(tokio::io::join(start.chain(reader), writer), service).await;
    let bytes = activity.lock().bytes;
    match served {
        Err(error) if error.is_parse() => Err(Outcome::Malformed.because(cause(&error))),
        _ if bytes.1 == 0 => Err(Outcome::Abandoned.because("the client sent no whole request")),
        _ => Ok(bytes),
    }
}

fn text(status: StatusCode, message: &str) -> Response<String> {
    let mut response = Response::new(format!("{message}\n"));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    response
}

//! A request, top to bottom: check it, admit it, pass it on, and pass the answer back.

pub(super) mod backlog;
pub(super) mod body;
pub(super) mod interim;
mod replay;
mod send;

use std::future::poll_fn;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{BodyExt, Either, Full};
use hyper::body::{Body, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::http::request::Parts;
use hyper::http::uri::Scheme;
use hyper::upgrade::{self, OnUpgrade};
use hyper::{Method, Request, Response, StatusCode, Uri, Version};
use parking_lot::Mutex;

use self::body::{ClientBody, Continue, Download, Upload};
use self::send::{bad_gateway, outdated, send};
use super::admission::config_snapshot::ResolvedRoute;
use super::admission::connection_state::ConnectionState;
use super::admission::login;
use super::exchange::{Exchange, RequestHead, Sending};
use super::headers;
use super::refusal::Refusal;
use crate::auth::challenge::{CHALLENGE_PATH, RESERVED};
use crate::config::http::{Forwarding, UpstreamHttp, path};
use crate::io::memory::{self, Charge};
use crate::telemetry::outcome::Outcome;
use crate::upstream::Upstreams;
use crate::upstream::http_pool::RequestBody;

/// The two ends of an upgrade that the backend has accepted, for the connection to relay.
pub(super) struct Upgrade {
    pub(super) client: OnUpgrade,
    pub(super) upstream: OnUpgrade,
    pub(super) exchange: Arc<Exchange>,
}

pub(super) type UpgradeSlot = Arc<Mutex<Option<Upgrade>>>;

/// What a request has beyond its exchange.
pub(super) struct Received {
    head: Parts,
    body: ClientBody,
    token_fault: Option<&'static str>,
}

/// Where and how an admitted request goes on.
struct Hop<'a> {
    upstreams: &'a Upstreams,
    forwarding: &'a Forwarding,
    is_http2: bool,
    upgrade: Option<&'a HeaderValue>,
}

type Answer = Response<Either<Incoming, Full<Bytes>>>;

pub(super) fn begin(
    connection: Arc<ConnectionState>,
    mut head: Parts,
    body: ClientBody,
    charge: Charge,
) -> (Arc<Exchange>, Received) {
    let token = headers::take_token(&mut head.headers);
    let token_fault = token.as_ref().err().copied();
    let authority = match path::may_lack_host(head.version, &head.uri, &head.headers) {
        true => Ok(connection.default_host()),
        false => path::authority(&head.uri, &head.headers),
    };
    let asked = RequestHead {
        method: head.method.clone(),
        uri: head.uri.clone(),
        version: head.version,
        is_grpc: head.version == Version::HTTP_2 && headers::is_grpc(&head.headers),
        expects_continue: head.version > Version::HTTP_10
            && !body.is_end_stream()
            && headers::lists(&head.headers, &header::EXPECT, "100-continue"),
        authority,
        token: token.unwrap_or_default(),
    };
    (Exchange::new(connection, asked, &head.headers, charge), Received { head, body, token_fault })
}

/// HTTP/2 has no upgrades, and so no `slot`.
pub(super) async fn answer(
    exchange: &Arc<Exchange>,
    Received { mut head, body, token_fault }: Received,
    slot: Option<&UpgradeSlot>,
) -> Response<Download> {
    let answer = async {
        let resolved =
            exchange.snapshot.resolved().map_err(|violation| outdated(exchange, violation))?;
        let host = resolved.check_host(&exchange.head)?;
        token_fault
            .map_or_else(|| headers::check_framing(&mut head.headers), Err)
            .map_err(Refusal::bad_request)?;
        if head.method == Method::CONNECT {
            return Err(Refusal::bad_request("CONNECT isn't supported"));
        } else if head.uri.path() == "*" && head.method != Method::OPTIONS {
            return Err(Refusal::bad_request("only OPTIONS may ask for *"));
        } else if head.uri.path().starts_with(RESERVED) {
            let answer = Box::pin(login::answer(exchange, resolved, host, body)).await?;
            return Ok(answer.map(|body| Either::Right(body.into())));
        }
        exchange.connection.admit(exchange, resolved)?;
        forward(exchange, resolved, head, body, slot).await
    };
    let (mut response, status): (Answer, _) = match answer.await {
        Ok(response) => {
            let status = response.status();
            (response, status)
        }
        Err(refusal) => {
            let response = refusal.response(exchange.head.is_grpc);
            exchange.fail(refusal.ending);
            // hyper leaves out a HEAD's body only in HTTP/1.
            let is_head = exchange.head.method == Method::HEAD;
            let body = |body: Bytes| if is_head { Full::default() } else { body.into() };
            (response.map(body).map(Either::Right), refusal.status)
        }
    };
    if let Some(forwarding) = exchange.forwarding() {
        headers::edit(response.headers_mut(), &forwarding.response_headers);
    }
    // The client's next request goes to the new process. A challenge's proof can't.
    if exchange.head.version < Version::HTTP_2
        && exchange.connection.is_handed_over()
        && status != StatusCode::SWITCHING_PROTOCOLS
        && exchange.head.uri.path() != CHALLENGE_PATH
    {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    exchange.answer(status);
    response.map(|source| Download::new(source, exchange.clone()))
}

async fn forward(
    exchange: &Arc<Exchange>,
    resolved: ResolvedRoute<'_>,
    mut head: Parts,
    body: ClientBody,
    slot: Option<&UpgradeSlot>,
) -> Result<Answer, Refusal> {
    if let Some(answer) = count_hop(&mut head) {
        return answer;
    }
    poll_fn(|cx| memory::poll_room(Some(&exchange.connection.downstream.account), cx)).await;
    let (upstreams, forwarding) = resolved.destination(exchange.path_route());
    let upgrade = headers::upgrade(&head, &forwarding.allow_upgrade);
    if let Some(protocol) = upgrade {
        // It can't be sent with `Connection: close`, which is what keeps an unread body from
        // becoming a request.
        let is_websocket = protocol == headers::WEBSOCKET;
        if !body.is_end_stream() && (is_websocket || !forwarding.reuses_after_body()) {
            return Err(Refusal::bad_request("a request to upgrade can't have a body here"));
        } else if !is_websocket {
            exchange.note_upgrade(protocol);
        }
    }
    let is_grpc = exchange.head.is_grpc;
    let is_http2 = match forwarding.upstream_http.unwrap_or_default() {
        UpstreamHttp::Auto => is_grpc,
        UpstreamHttp::Http1 => false,
        UpstreamHttp::Http2 => upgrade.is_none(),
    };
    let client = head.extensions.remove::<OnUpgrade>();
    let body = RequestBody((!body.is_end_stream()).then(|| {
        exchange.set_sending(Sending::AwaitsClient);
        let awaited = match exchange.head.expects_continue {
            false => Continue::NotAwaited,
            // hyper doesn't show an HTTP/2 service's 100.
            true if is_http2 || upgrade.is_some() => Continue::AtOnce,
            true => Continue::AfterService(None),
        };
        Upload::new(body, awaited, exchange).boxed()
    }));
    rewrite(&mut head, &body, exchange, &Hop { upstreams, forwarding, is_http2, upgrade })?;

    // A gRPC call has a deadline of its own, and a stream may say nothing for hours.
    let time_limit = forwarding.response_timeout().filter(|_| !(is_grpc && is_http2));
    let request = Request::from_parts(head, body);
    let mut response = send(exchange, resolved.service, upstreams, time_limit, request).await?;

    let switches = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    let agreed = upgrade.filter(|protocol| headers::switches_to(response.headers(), protocol));
    headers::check_framing(response.headers_mut())
        .map_err(|why| bad_gateway(Outcome::UpstreamAborted.because(why)))?;
    headers::remove_hop_by_hop(response.headers_mut());
    if switches {
        let (Some(protocol), Some(client), Some(slot)) = (agreed, client, slot) else {
            let reason = "the upstream switched to a protocol that wasn't asked for";
            return Err(bad_gateway(Outcome::UpstreamAborted.because(reason)));
        };
        headers::ask_for_upgrade(response.headers_mut(), protocol);
        let (upstream, exchange) = (upgrade::on(&mut response), exchange.clone());
        *slot.lock() = Some(Upgrade { client, upstream, exchange });
    }
    *response.version_mut() = Version::HTTP_11;
    Ok(response.map(Either::Left))
}

/// Counts `Max-Forwards` down, and answers a request that may go no further.
fn count_hop(head: &mut Parts) -> Option<Result<Answer, Refusal>> {
    if head.method != Method::OPTIONS && head.method != Method::TRACE {
        return None;
    }
    let left = head.headers.get_mut(header::MAX_FORWARDS)?;
    match left.to_str().ok()?.parse::<u64>().ok()?.checked_sub(1) {
        Some(fewer) => {
            *left = fewer.into();
            None
        }
        None if head.method == Method::OPTIONS => {
            Some(Ok(Response::new(Either::Right(Full::default()))))
        }
        None => Some(Err(Refusal::bad_request("the gateway itself doesn't answer TRACE"))),
    }
}

/// Makes the client's request into ours. What we add goes in last, where no `Connection` header
/// can name it for removal.
fn rewrite(
    head: &mut Parts,
    body: &RequestBody,
    exchange: &Exchange,
    hop: &Hop<'_>,
) -> Result<(), Refusal> {
    let fields = &mut head.headers;
    let takes_trailers = headers::lists(fields, &header::TE, "trailers");
    headers::remove_hop_by_hop(fields);
    headers::remove_reserved(fields);
    fields.remove(header::EXPECT);

    fields.insert(header::HOST, exchange.head.authority.clone().map_err(Refusal::bad_request)?);
    exchange.add_identity_headers(fields);
    fields.insert(&headers::FORWARDED_PROTO, HeaderValue::from_static("https"));
    if let Some(addresses) = exchange.forwarded_for() {
        fields.insert(&headers::FORWARDED_FOR, addresses.clone());
    }
    fields.append(header::VIA, headers::via(head.version));
    if takes_trailers {
        fields.insert(header::TE, HeaderValue::from_static("trailers"));
    }
    headers::edit(fields, &hop.forwarding.request_headers);

    let mut target = std::mem::take(&mut head.uri).into_parts();
    if hop.is_http2 {
        let is_tls = hop.upstreams.policy().is_some();
        target.scheme = Some(if is_tls { Scheme::HTTPS } else { Scheme::HTTP });
        let host = fields.remove(header::HOST);
        target.authority = host.and_then(|host| host.as_bytes().try_into().ok());
        head.version = Version::HTTP_2;
    } else {
        headers::join_cookies(fields);
        let expects_continue = exchange.head.expects_continue;
        if let Some(protocol) = hop.upgrade {
            headers::ask_for_upgrade(fields, protocol);
        } else if body.0.is_some() && (expects_continue || !hop.forwarding.reuses_after_body()) {
            // A service that left the body unread would take it for the next request, with whatever
            // identity headers the client put in it. Even a careful one may, if it sent no 100.
            fields.insert(header::CONNECTION, HeaderValue::from_static("close"));
            if expects_continue {
                fields.insert(header::EXPECT, HeaderValue::from_static("100-continue"));
            }
        }
        if body.size_hint().exact().is_none() {
            // Without this, hyper would take a GET to have no body.
            fields.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        (target.scheme, target.authority, head.version) = (None, None, Version::HTTP_11);
    }
    head.uri = Uri::from_parts(target).map_err(Refusal::bad_request)?;
    Ok(())
}

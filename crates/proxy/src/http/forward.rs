//! A request, top to bottom: check it, admit it, pass it on, and pass the answer back.

use std::convert::Infallible;
use std::future::poll_fn;
use std::sync::Arc;

use http_body_util::{BodyExt, Either, Full};
use hyper::body::{Body, Incoming};
use hyper::header::{self, HeaderValue};
use hyper::http::request::Parts;
use hyper::http::uri::Scheme;
use hyper::upgrade::{self, OnUpgrade};
use hyper::{Method, Request, Response, StatusCode, Uri, Version};
use parking_lot::Mutex;

use super::body::{Download, Upload};
use super::config_snapshot::ResolvedRoute;
use super::connection_state::ConnectionState;
use super::exchange::{Exchange, RequestHead, Sending};
use super::refusal::Refusal;
use super::send::{bad_gateway, outdated, send};
use super::{headers, login};
use crate::auth::challenge::{CHALLENGE_PATH, RESERVED};
use crate::config::http::UpstreamHttp;
use crate::config::http_path;
use crate::io::memory::{self, Charge};
use crate::telemetry::outcome::Outcome;
use crate::upstream::http_pool::RequestBody;

/// The two ends of a WebSocket that the backend has accepted, for the connection to relay.
pub(super) struct Upgrade {
    pub(super) client: OnUpgrade,
    pub(super) upstream: OnUpgrade,
    pub(super) exchange: Arc<Exchange>,
}

pub(super) type UpgradeSlot = Arc<Mutex<Option<Upgrade>>>;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Plain,
    Grpc,
    WebSocket,
}

type Answer = Response<Either<Incoming, Full<bytes::Bytes>>>;

pub(super) async fn handle(
    connection: Arc<ConnectionState>,
    slot: UpgradeSlot,
    request: Request<Incoming>,
    charge: Charge,
) -> Result<Response<Download>, Infallible> {
    let (mut head, body) = request.into_parts();
    let kind = match head.version {
        Version::HTTP_2 if headers::is_grpc(&head.headers) => Kind::Grpc,
        Version::HTTP_11 if head.method == Method::GET && headers::is_websocket(&head.headers) => {
            Kind::WebSocket
        }
        _ => Kind::Plain,
    };
    let token = headers::take_token(&mut head.headers);
    let exchange = Exchange::new(
        connection,
        RequestHead {
            method: head.method.clone(),
            uri: head.uri.clone(),
            version: head.version,
            is_grpc: kind == Kind::Grpc,
            authority: http_path::authority(&head.uri, &head.headers),
            token: token.clone().unwrap_or_default(),
        },
        charge,
    );

    let answer = async {
        let resolved =
            exchange.snapshot.resolved().map_err(|violation| outdated(&exchange, violation))?;
        let host = resolved.check_host(&exchange.head)?;
        token
            .and_then(|_| headers::check_framing(&mut head.headers))
            .map_err(Refusal::bad_request)?;
        if head.method == Method::CONNECT || (kind == Kind::WebSocket && !body.is_end_stream()) {
            return Err(Refusal::bad_request(
                "the only tunnel that passes is a WebSocket, opened by a GET with no body",
            ));
        }
        if head.uri.path().starts_with(RESERVED) {
            let answer = Box::pin(login::answer(&exchange, resolved, host, body)).await?;
            return Ok(answer.map(|body| Either::Right(body.into())));
        }
        exchange.connection.admit(&exchange, resolved)?;
        forward(&exchange, resolved, kind, head, body, &slot).await
    };
    let mut response: Answer = answer.await.unwrap_or_else(|refusal| {
        let response = refusal.response(kind == Kind::Grpc);
        exchange.fail(refusal.ending);
        // hyper leaves out a HEAD's body only in HTTP/1.
        let is_head = exchange.head.method == Method::HEAD;
        response.map(|body| Either::Right(if is_head { Full::default() } else { body.into() }))
    });
    // The client's next request goes to the new process. A challenge's proof can't.
    if exchange.head.version < Version::HTTP_2
        && exchange.connection.is_handed_over()
        && response.status() != StatusCode::SWITCHING_PROTOCOLS
        && exchange.head.uri.path() != CHALLENGE_PATH
    {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    exchange.answer(response.status());
    Ok(response.map(|source| Download::new(source, exchange)))
}

async fn forward(
    exchange: &Arc<Exchange>,
    resolved: ResolvedRoute<'_>,
    kind: Kind,
    mut head: Parts,
    body: Incoming,
    slot: &UpgradeSlot,
) -> Result<Answer, Refusal> {
    poll_fn(|cx| memory::poll_room(Some(&exchange.connection.downstream.account), cx)).await;
    let is_http2 = match resolved.http.upstream_http {
        UpstreamHttp::Auto => kind == Kind::Grpc,
        UpstreamHttp::Http1 => false,
        UpstreamHttp::Http2 => kind != Kind::WebSocket,
    };
    let client = head.extensions.remove::<OnUpgrade>().filter(|_| kind == Kind::WebSocket);
    let body = RequestBody((!body.is_end_stream()).then(|| {
        exchange.set_sending(Sending::AwaitsClient);
        Upload::new(body, exchange).boxed()
    }));
    rewrite(&mut head, &body, exchange, resolved, kind, is_http2)?;

    // A gRPC call has a deadline of its own, and a stream may say nothing for hours.
    let time_limit = resolved.http.response_timeout.filter(|_| !(kind == Kind::Grpc && is_http2));
    let request = Request::from_parts(head, body);
    let mut response = send(exchange, resolved, is_http2, time_limit, request).await?;

    let (switches, to_websocket) = (
        response.status() == StatusCode::SWITCHING_PROTOCOLS,
        headers::is_websocket(response.headers()),
    );
    headers::check_framing(response.headers_mut())
        .map_err(|why| bad_gateway(Outcome::UpstreamAborted.because(why)))?;
    headers::remove_hop_by_hop(response.headers_mut());
    if switches {
        let unasked = || {
            bad_gateway(
                Outcome::UpstreamAborted
                    .because("the upstream switched to a protocol that wasn't asked for"),
            )
        };
        let client = client.filter(|_| to_websocket).ok_or_else(unasked)?;
        headers::ask_for_websocket(response.headers_mut());
        *slot.lock() = Some(Upgrade {
            client,
            upstream: upgrade::on(&mut response),
            exchange: exchange.clone(),
        });
    }
    *response.version_mut() = Version::HTTP_11;
    Ok(response.map(Either::Left))
}

/// Makes the client's request into ours. What we add goes in last, where no `Connection` header
/// can name it for removal.
fn rewrite(
    head: &mut Parts,
    body: &RequestBody,
    exchange: &Exchange,
    resolved: ResolvedRoute<'_>,
    kind: Kind,
    is_http2: bool,
) -> Result<(), Refusal> {
    let fields = &mut head.headers;
    let takes_trailers = headers::lists(fields, &header::TE, "trailers");
    headers::remove_hop_by_hop(fields);
    headers::remove_reserved(fields);
    // hyper answers it on the first read of the body.
    fields.remove(header::EXPECT);

    exchange.add_identity_headers(fields);
    fields.insert(&headers::FORWARDED_PROTO, HeaderValue::from_static("https"));
    if let Some(address) = &exchange.connection.forwarded_for {
        fields.insert(&headers::FORWARDED_FOR, address.clone());
    }
    if takes_trailers {
        fields.insert(header::TE, HeaderValue::from_static("trailers"));
    }

    let authority = exchange.head.authority.clone().map_err(Refusal::bad_request)?;
    let mut target = std::mem::take(&mut head.uri).into_parts();
    if is_http2 {
        fields.remove(header::HOST);
        let is_tls = resolved.route.upstreams.policy().is_some();
        target.scheme = Some(if is_tls { Scheme::HTTPS } else { Scheme::HTTP });
        target.authority = authority.as_bytes().try_into().ok();
        head.version = Version::HTTP_2;
    } else {
        fields.insert(header::HOST, authority);
        headers::join_cookies(fields);
        if kind == Kind::WebSocket {
            headers::ask_for_websocket(fields);
        } else if body.0.is_some() && !resolved.http.reuses_after_body {
            // A service that left the body unread would take it for the next request, with whatever
            // identity headers the client put in it.
            fields.insert(header::CONNECTION, HeaderValue::from_static("close"));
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

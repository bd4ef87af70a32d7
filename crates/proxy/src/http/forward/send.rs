//! Getting a request to one of its route's addresses, and the head of the answer back.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use h2::Reason;
use hyper::body::Incoming;
use hyper::{Request, Response, StatusCode, Version, header};

use super::replay::Replay;
use crate::http::exchange::Exchange;
use crate::http::headers;
use crate::http::refusal::Refusal;
use crate::state::recheck::Violation;
use crate::state::service::Service;
use crate::telemetry::outcome::{CloseReason, Outcome, cause};
use crate::upstream::Upstreams;
use crate::upstream::attempts::Attempts;
use crate::upstream::health::{CallerId, Fault};
use crate::upstream::http_pool::{LeaseRequest, RequestBody, http2_cause};
use crate::upstream::link_pool::Fallback;

const GRPC_UNAVAILABLE: &str = "14";
/// Of a request that an HTTP/2 service turns away. The last is on a connection of its own, since a
/// service may take only the first few requests of each.
const MAX_RESENDS: usize = 2;

/// A request moves on for as long as no connection can be had. After that it gets one more try, and
/// only if it never left or can do no harm twice. One that the service disowns counts as never sent.
pub(super) async fn send(
    exchange: &Arc<Exchange>,
    service: &Service,
    upstreams: &Upstreams,
    time_limit: Option<Duration>,
    mut request: Request<RequestBody>,
) -> Result<Response<Incoming>, Refusal> {
    let context = service.dial_context(&exchange.snapshot.metrics);
    let is_http2 = request.version() == Version::HTTP_2;
    let replay = (is_http2 && request.body().0.is_some()).then(|| {
        Replay::record(request.body_mut(), exchange.connection.downstream.account.charge(0))
    });
    let caller = || {
        let address = exchange.client().map(|client| (client, 0).into());
        CallerId::new(exchange.account().as_deref(), address)
    };
    let mut attempts = Attempts::new(upstreams, context, caller);
    let (mut is_retry, mut resends, mut now) = (false, 0, exchange.started);
    loop {
        let (target, selection) = attempts.next().await.map_err(bad_gateway)?;
        let (backend, is_trial) = (selection.backend.clone(), selection.is_trial);
        let (can_move_on, affects_health) =
            (selection.fallback == Fallback::Healthy, selection.affects_health());
        exchange.select(selection);
        // A kept connection to an address that was ejected may lead nowhere.
        let is_fresh = is_retry || is_trial;
        let wanted = LeaseRequest { upstreams, target, backend: &backend, context, is_fresh, now };
        let lease = match is_http2 {
            // Boxed, so that a request over HTTP/1 doesn't pay for its size.
            true if resends == MAX_RESENDS => Box::pin(wanted.http2_alone()).await,
            true => Box::pin(wanted.http2(exchange.account())).await,
            false => wanted.http1().await,
        };
        let mut lease = match lease {
            Ok(lease) => lease,
            Err(why) => {
                // One that is unreachable is already out of use, and a trial dial brings it back.
                if why.outcome != Outcome::OverLimit && !backend.health(|now| now.is_unreachable())
                {
                    exchange.report_health(|selection| selection.failed(Fault::Error, &why.reason));
                }
                attempts.failed(&backend, why);
                now = Instant::now();
                continue;
            }
        };
        exchange.use_connection(lease.pooled.clone());
        // A reload since the request was admitted may have found it not yet open, or with no link.
        let snapshot = exchange.connection.snapshot();
        if !Arc::ptr_eq(&snapshot, &exchange.snapshot) {
            let rechecked = exchange.connection.recheck_request(exchange, &snapshot);
            rechecked.map_err(|why| outdated(exchange, why))?;
        }

        // A kept connection may close just as it is used. On a new one, the request was surely seen.
        let may_retry = !is_retry && (lease.is_reused || can_move_on);
        let method = request.method();
        let is_harmless = if lease.is_reused { method.is_idempotent() } else { method.is_safe() };
        let may_repeat = may_retry && is_harmless && request.body().0.is_none();
        let mut spare = (may_repeat || is_http2).then(|| copy_of(&request));
        let is_last = headers::lists(request.headers(), &header::CONNECTION, "close");
        let sent = tokio::select! {
            biased;
            sent = lease.send(request) => sent,
            refusal = response_timeout(exchange, time_limit) => return Err(refusal),
        };
        request = match sent {
            Ok(response) => {
                let failure = affects_health.then(|| why_unavailable(&response)).flatten();
                exchange.report_health(|selection| match &failure {
                    Some(reason) => selection.failed(Fault::Error, reason),
                    None => selection.answered(),
                });
                // The client shouldn't pay for a trial that qshield chose to make.
                let Some((reason, again)) =
                    failure.zip(spare.take_if(|_| may_repeat && is_trial && can_move_on))
                else {
                    if !is_last {
                        exchange.hold(lease);
                    }
                    return Ok(response);
                };
                lease.pooled.abort_request(false);
                attempts.failed(&backend, Outcome::UpstreamAborted.because(reason));
                again
            }
            Err(mut failure) => {
                let why = cause(failure.error());
                let unsent = failure.take_message();
                let refusal = http2_cause(failure.error()).filter(|cause| disowns_request(cause));
                // Other requests can use a connection up before this one leaves, even a new one.
                let missed_it = is_http2 && unsent.is_some() && resends < MAX_RESENDS;
                if refusal.is_some() || missed_it {
                    if refusal.is_none_or(h2::Error::is_go_away) {
                        lease.pooled.take_no_more();
                    }
                    if !lease.is_reused {
                        exchange.report_health(|selection| selection.failed(Fault::Error, &why));
                        if can_move_on {
                            attempts.failed(&backend, Outcome::UpstreamAborted.because(&why));
                        }
                    }
                    let code = refusal.and_then(h2::Error::reason).unwrap_or(Reason::NO_ERROR);
                    let give_up = || Refusal::unprocessed(code);
                    request = spare.filter(|_| resends < MAX_RESENDS).ok_or_else(give_up)?;
                    if let Some(replay) = &replay {
                        *request.body_mut() = replay.again().ok_or_else(give_up)?;
                    }
                    (resends, now) = (resends + 1, Instant::now());
                    continue;
                }
                let again = unsent.or(spare.filter(|_| may_repeat && !failure.error().is_parse()));
                let again = again.filter(|_| may_retry);
                let was_stale = lease.is_reused && again.is_some();
                if !was_stale && !failure.error().is_user() {
                    exchange.report_health(|selection| selection.failed(Fault::Error, &why));
                    attempts.failed(&backend, Outcome::UpstreamAborted.because(&why));
                }
                let reason = format!("upstream {backend}: {why}");
                again.ok_or_else(|| bad_gateway(Outcome::UpstreamAborted.because(reason)))?
            }
        };
        (is_retry, now) = (true, Instant::now());
    }
}

/// h2 gives a GOAWAY's error only to the streams that come after the last one that it names.
fn disowns_request(error: &h2::Error) -> bool {
    error.is_remote() && (error.is_go_away() || error.reason() == Some(Reason::REFUSED_STREAM))
}

/// Other errors, such as a 500, are about the request.
fn why_unavailable(response: &Response<Incoming>) -> Option<String> {
    match response.status().as_u16() {
        502..=504 => Some(format!("it answered {}", response.status())),
        _ if response.headers().get("grpc-status")? == GRPC_UNAVAILABLE => {
            Some("it answered UNAVAILABLE".to_owned())
        }
        _ => None,
    }
}

fn copy_of(request: &Request<RequestBody>) -> Request<RequestBody> {
    let mut copy = Request::new(RequestBody(None));
    *copy.method_mut() = request.method().clone();
    *copy.uri_mut() = request.uri().clone();
    *copy.version_mut() = request.version();
    *copy.headers_mut() = request.headers().clone();
    copy
}

/// Ends when no part of the request has left for this long. A slow upload isn't cut short.
async fn response_timeout(exchange: &Exchange, time_limit: Option<Duration>) -> Refusal {
    let Some(time_limit) = time_limit else { return std::future::pending().await };
    let mut since = Instant::now();
    loop {
        tokio::time::sleep_until((since + time_limit).into()).await;
        match exchange.last_upload() {
            Some(later) if later > since => since = later,
            _ => break,
        }
    }
    let reason =
        format!("the upstream didn't answer within {}", humantime::format_duration(time_limit));
    if !exchange.awaits_client() {
        exchange.report_health(|selection| selection.failed(Fault::Silence, &reason));
    }
    Refusal::new(StatusCode::GATEWAY_TIMEOUT, Outcome::ResponseTimeout.because(reason))
}

pub(super) fn bad_gateway(ending: CloseReason) -> Refusal {
    let status = match ending.outcome {
        outcome if outcome.is_timeout() => StatusCode::GATEWAY_TIMEOUT,
        Outcome::OverLimit => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::BAD_GATEWAY,
    };
    Refusal::new(status, ending)
}

/// 421 has a client try again on a new connection, under the new settings.
pub(super) fn outdated(exchange: &Exchange, Violation { ending, .. }: Violation) -> Refusal {
    exchange.connection.should_close.store(true, Ordering::Relaxed);
    let is_final = ending.outcome == Outcome::Revoked;
    Refusal::new(
        if is_final { StatusCode::FORBIDDEN } else { StatusCode::MISDIRECTED_REQUEST },
        ending,
    )
}

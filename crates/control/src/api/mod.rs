//! The HTTP API: who is calling, and how answers and errors look.

mod browser;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod lists;
mod pages;
mod params;
mod routes;
mod turns;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::body::{Body, Bytes};
use axum::extract::{Request, State};
use axum::http::header::{
    AUTHORIZATION, CACHE_CONTROL, CONNECTION, CONTENT_TYPE, WWW_AUTHENTICATE,
    X_CONTENT_TYPE_OPTIONS,
};
use axum::http::{HeaderValue, Method, StatusCode};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use http_body_util::{BodyExt, Collected, LengthLimitError, Limited};
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use qshield_fleet::api::{ErrorBody, Role};
use qshield_fleet::clock;
use qshield_fleet::names::{ADMINISTRATOR, USER_HEADER, word};
use qshield_net::http1;
use qshield_tls::{Session, TlsStream};
use serde::Serialize;
use tokio::net::TcpStream;
use tokio::time::Instant;
use tracing::error;

use crate::error::Refused;
use crate::home::keys::public_bundle;
use crate::membership::grants::{Caller, authenticate};
use crate::policy::apply::WouldCutOff;
use crate::state::ControlPlane;

const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
const BODY_TIMEOUT: Duration = Duration::from_secs(30);
/// So that no connection outlives a ban on its algorithms for long.
const CONNECTION_LIFETIME: Duration = Duration::from_mins(2);

/// What a connection's client certificate says that it is.
#[derive(Clone)]
enum ClientCertificate {
    Absent,
    Administrator(Arc<Session>),
    Node,
}

struct ApiError(StatusCode, ErrorBody);

/// Every body starts with the schema's version.
#[derive(Serialize)]
struct Versioned<T> {
    schema: u32,
    #[serde(flatten)]
    body: T,
}

type Answer<T> = Result<Json<Versioned<T>>, ApiError>;

pub(crate) fn router(plane: Arc<ControlPlane>) -> Router {
    let unknown = async || {
        ApiError::new(
            StatusCode::NOT_FOUND,
            "there is no such route; see docs/reference/control-api.md".to_owned(),
        )
    };
    let wrong_method = async || {
        ApiError::new(
            StatusCode::METHOD_NOT_ALLOWED,
            "the route doesn't take this method".to_owned(),
        )
    };
    let routes = routes::all().fallback(unknown).method_not_allowed_fallback(wrong_method);
    routes
        .layer(middleware::from_fn_with_state(plane.clone(), authenticate_and_run))
        .with_state(plane)
}

pub(crate) async fn serve(router: Router, stream: TlsStream<TcpStream>, peer: IpAddr) {
    let certificate = match stream.session().peer.as_deref() {
        None => ClientCertificate::Absent,
        Some(peer) if peer.identity == ADMINISTRATOR => {
            ClientCertificate::Administrator(Arc::new(stream.session().clone()))
        }
        Some(_) => ClientCertificate::Node,
    };
    let router = TowerToHyperService::new(router);
    let service = service_fn(move |mut request: hyper::Request<_>| {
        request.extensions_mut().insert(certificate.clone());
        request.extensions_mut().insert(peer);
        router.call(request)
    });
    let mut builder = http1::server();
    builder.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT);
    let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
    // A client that is slow or doesn't speak HTTP loses only its own answer.
    if tokio::time::timeout(CONNECTION_LIFETIME, connection.as_mut()).await.is_err() {
        connection.as_mut().graceful_shutdown();
        let _ = tokio::time::timeout(CONNECTION_LIFETIME, connection).await;
    }
}

/// Runs before every route, known or not.
async fn authenticate_and_run(
    State(plane): State<Arc<ControlPlane>>,
    request: Request,
    next: Next,
) -> Response {
    // Of any version. Every other path is a page of the dashboard.
    let is_api = matches!(request.uri().path().as_bytes(), [b'/', b'v', b'0'..=b'9', ..]);
    // A client that is refused here doesn't keep its connection.
    let refused = |failure| ([(CONNECTION, "close")], failure).into_response();
    let mut response = match is_api {
        true => run(&plane, request, next).await.unwrap_or_else(refused),
        false => Box::pin(pages::respond(&plane, request)).await,
    };
    let challenge =
        (response.status() == StatusCode::UNAUTHORIZED).then_some((WWW_AUTHENTICATE, "Bearer"));
    for (name, value) in [(CACHE_CONTROL, "no-store"), (X_CONTENT_TYPE_OPTIONS, "nosniff")]
        .into_iter()
        .chain(challenge)
    {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}

async fn run(plane: &ControlPlane, request: Request, next: Next) -> Result<Response, ApiError> {
    check_ready(plane)?;
    if let Some(pem) = trust_bundle(plane, &request) {
        return Ok(([(CONTENT_TYPE, "application/x-pem-file"), (CONNECTION, "close")], pem?)
            .into_response());
    }
    let (mut head, body) = request.into_parts();
    let mut caller = authorize(plane, &head).await?;
    let (began, is_limited) =
        (Instant::now(), caller.role != Role::Administrator && head.uri.path() != routes::ROLLOUT);
    let grants_turn = if is_limited { turns::for_grant(&caller.actor).await } else { None };
    let body = read_body(body, routes::MAX_BODY_BYTES).await?;
    let _working = if is_limited { turns::for_work().await } else { None };
    // Its token may have been revoked meanwhile.
    if !body.is_empty() || began.elapsed() > Duration::from_secs(1) {
        caller = authorize(plane, &head).await?;
    }
    head.extensions.insert(caller);
    let response = next.run(Request::from_parts(head, body.into())).await;
    Ok(holding(response, grants_turn))
}

fn check_ready(plane: &ControlPlane) -> Result<(), ApiError> {
    let error = "this replica's database doesn't answer; its log says why".to_owned();
    let body = ErrorBody { error, try_another_replica: true, preview: None };
    if plane.is_ready() { Ok(()) } else { Err(ApiError(StatusCode::SERVICE_UNAVAILABLE, body)) }
}

/// Keeps a caller's turn until the answer has been sent.
fn holding(response: Response, turn: impl Send + 'static) -> Response {
    response.map(|body| Body::new(body.map_err(move |error| (&turn, error).1)))
}

async fn read_body(body: Body, limit: usize) -> Result<Bytes, ApiError> {
    let Ok(read) = tokio::time::timeout(BODY_TIMEOUT, Limited::new(body, limit).collect()).await
    else {
        let why = format!("the body didn't arrive within {} seconds", BODY_TIMEOUT.as_secs());
        return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, why));
    };
    read.map(Collected::to_bytes).map_err(|error| match error.is::<LengthLimitError>() {
        true => {
            let why = format!("the body is over {} KiB; send it in parts", limit >> 10);
            ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, why)
        }
        false => bad_request(format!("the body broke off: {error}")),
    })
}

async fn authorize(
    plane: &ControlPlane,
    head: &axum::http::request::Parts,
) -> Result<Caller, ApiError> {
    let header = |name: &str| head.headers.get(name).and_then(|value| value.to_str().ok());
    let forbidden = |why: &str| ApiError::new(StatusCode::FORBIDDEN, why.to_owned());
    // Whoever began a rollout may follow it to its end, even if it bans their connection's algorithms.
    let is_following = |session: &Session| {
        head.uri.path() == routes::ROLLOUT
            && clock::of(session.established) <= plane.head().revision().began_at()
    };
    let caller = match head.extensions.get().unwrap_or(&ClientCertificate::Absent) {
        ClientCertificate::Node => {
            return Err(forbidden("a node's certificate gives no right to the API"));
        }
        // At each request, since a rotation ends an open connection's rights.
        ClientCertificate::Administrator(session) if !is_from_newest_control_ca(plane, session) => {
            return Err(forbidden(
                "this certificate isn't from the control plane's present CAs; after a key rotation, run the command again",
            ));
        }
        ClientCertificate::Administrator(session)
            if !plane.head().revision().permits_everywhere(session) && !is_following(session) =>
        {
            let why =
                "some node's policy bans this connection's algorithms; use X25519HQC3 and SLH-DSA";
            return Err(ApiError::new(StatusCode::MISDIRECTED_REQUEST, why.to_owned()));
        }
        ClientCertificate::Administrator(_) => {
            let user = header(USER_HEADER)
                .and_then(|user| word(user).ok())
                .unwrap_or_else(|| "unknown".to_owned());
            Some(Caller {
                actor: format!("administrator ({user})"),
                role: Role::Administrator,
                scope: Default::default(),
            })
        }
        ClientCertificate::Absent => {
            match header(AUTHORIZATION.as_str()).and_then(|value| value.split_once(' ')) {
                Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => {
                    authenticate(plane, token).await?
                }
                _ => None,
            }
        }
    };
    let why =
        "this takes a token that is neither expired nor revoked; `qshield control grant` makes one";
    let caller = caller.ok_or_else(|| ApiError::new(StatusCode::UNAUTHORIZED, why.to_owned()))?;
    let only_reads =
        [Method::GET, Method::HEAD].contains(&head.method) || head.uri.path() == routes::PREVIEW;
    let posts_to = |route: &str| head.method == Method::POST && head.uri.path() == route;
    match caller.role {
        Role::ReadOnly if !only_reads => {
            Err(forbidden("this takes the administrator role, and the token is read-only"))
        }
        Role::Scanner if !posts_to(routes::FINDINGS) => {
            Err(forbidden("a scanner's token only sends findings"))
        }
        Role::Enroller if !posts_to(routes::INVITES) => {
            Err(forbidden("an enroller's token only makes invites"))
        }
        Role::Administrator | Role::ReadOnly | Role::Scanner | Role::Enroller => Ok(caller),
    }
}

fn is_from_newest_control_ca(plane: &ControlPlane, session: &Session) -> bool {
    let issuer = session
        .peer
        .as_ref()
        .and_then(|peer| peer.chain_summary.links.first())
        .map(|link| link.issuer);
    plane.keys().newest.control_cas.iter().any(|ca| Some(ca.certificate().issuer_id()) == issuer)
}

/// The CAs that outside clients should trust now. They are public, so this takes no token.
fn trust_bundle(plane: &ControlPlane, request: &Request) -> Option<Result<String>> {
    let keys = plane.keys();
    let trusted = keys.trusted(plane.head().revision().keys);
    match (request.method(), request.uri().path()) {
        (&Method::GET, "/v1/trust/node-ca.crt") => {
            Some(public_bundle(trusted.flat_map(|one| &one.node_cas)))
        }
        (&Method::GET, "/v1/trust/control-ca.crt") => {
            Some(public_bundle(trusted.flat_map(|one| &one.control_cas)))
        }
        _ => None,
    }
}

fn answer<T>(body: T) -> Answer<T> {
    Ok(Json(Versioned { schema: 1, body }))
}

fn bad_request(why: impl ToString) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, why.to_string())
}

impl ApiError {
    fn new(status: StatusCode, why: String) -> Self {
        Self(status, ErrorBody { error: why, try_another_replica: false, preview: None })
    }
}

impl From<anyhow::Error> for ApiError {
    fn from(error: anyhow::Error) -> Self {
        let error = match error.downcast() {
            Ok(WouldCutOff { why, preview }) => {
                return Self(
                    StatusCode::CONFLICT,
                    ErrorBody {
                        error: why,
                        try_another_replica: false,
                        preview: Some(preview.into()),
                    },
                );
            }
            Err(error) => error,
        };
        match error.downcast::<Refused>() {
            Ok(Refused(why)) => Self::new(StatusCode::CONFLICT, why),
            Err(error) => {
                error!("a request failed: {error:#}");
                Self::new(
                    StatusCode::SERVICE_UNAVAILABLE,
                    "the control plane failed at this, most likely for want of its database; its log says why".to_owned(),
                )
            }
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.0, Json(Versioned { schema: 1, body: self.1 })).into_response()
    }
}

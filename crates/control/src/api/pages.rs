//! The dashboard's routes: who is reading, signing in and out, and errors as pages.

use std::sync::Arc;

use anyhow::Context;
use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{
    CONNECTION, CONTENT_DISPOSITION, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY,
};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode};
use axum::response::{AppendHeaders, Html, IntoResponse, Redirect, Response};
use qshield_fleet::api::Role;
use serde::Deserialize;
use zeroize::Zeroizing;

use super::browser::{self, ATTEMPT, SESSION, own_page, set_cookie};
use super::{ApiError, authorize, bad_request, check_ready, holding, read_body, turns};
use crate::dashboard::{self, Content, Missing, Reader, View, paths};
use crate::error::Refused;
use crate::sign_in::{self, NewSession, oidc};
use crate::state::ControlPlane;

const MAX_SIGN_IN_BYTES: usize = 16 << 10;
const MAX_FORM_BYTES: usize = 64 << 10;

/// What any form or sign-in link may carry.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Fields {
    token: Zeroizing<String>,
    form_token: String,
    pub(super) next: String,
}

pub(super) async fn respond(plane: &Arc<ControlPlane>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let mut reader = None;
    let response =
        route(plane, &head, body, &mut reader).await.unwrap_or_else(|ApiError(status, body)| {
            (
                status,
                Html(dashboard::error_page(
                    status.canonical_reason().unwrap_or_default(),
                    &body.error,
                    reader.as_ref(),
                )),
            )
                .into_response()
        });
    // With no referrer at all, a browser would also hide a form's origin.
    let guards = [
        (CONTENT_SECURITY_POLICY, dashboard::security_policy()),
        (REFERRER_POLICY, "same-origin".to_owned()),
    ];
    // A stranger doesn't keep a connection.
    let closing = reader.is_none().then_some([(CONNECTION, "close")]);
    (guards, closing, response).into_response()
}

/// Sets `reader` once it is known.
async fn route(
    plane: &Arc<ControlPlane>,
    head: &Parts,
    body: Body,
    reader: &mut Option<Reader>,
) -> Result<Response, ApiError> {
    check_ready(plane)?;
    let (path, query) = (head.uri.path(), head.uri.query().unwrap_or_default());
    let only_reads = [Method::GET, Method::HEAD].contains(&head.method);
    if !only_reads && browser::is_from_another_site(&head.headers) {
        return Err(forbidden("another site sent this form, so nothing was done"));
    }
    match (path, &head.method, &plane.settings.oidc) {
        (paths::SIGN_IN, &Method::POST, _) => {
            let fields: Fields = form(&read_body(body, MAX_SIGN_IN_BYTES).await?)?;
            let session = sign_in::with_token(plane, &fields.token).await;
            return signed_in(
                plane,
                session.map(|session| (session, fields.next.clone())),
                &fields.next,
            );
        }
        (oidc::START, &Method::GET, Some(settings)) => {
            let Fields { next, .. } = form(query.as_bytes())?;
            return match oidc::begin(plane, settings, own_page(&next)).await {
                Ok((attempt, url)) => Ok((
                    [set_cookie(ATTEMPT, &attempt, oidc::ATTEMPT_LIFETIME)],
                    Redirect::to(&url),
                )
                    .into_response()),
                Err(error) => signed_in(plane, Err(error), &next),
            };
        }
        (oidc::CALLBACK, &Method::GET, Some(settings)) => {
            let attempt = browser::cookie(&head.headers, ATTEMPT).unwrap_or_default();
            let peer = *head.extensions.get().context("the request has no address")?;
            let outcome =
                oidc::finish(plane, settings, attempt, &form(query.as_bytes())?, peer).await;
            return signed_in(plane, outcome, "/");
        }
        _ => {}
    }
    let next =
        head.uri.path_and_query().filter(|_| only_reads).map_or("/", |target| target.as_str());
    let Some(known) = identify(plane, head).await? else {
        return Ok(sign_in_page(plane, next, None));
    };
    let reader = reader.insert(known);
    let turn = turns::for_grant(&reader.name).await;
    let response = match head.method {
        _ if only_reads && path == paths::SIGN_IN => Redirect::to("/").into_response(),
        _ if only_reads => {
            let view = View::parse(query.as_bytes()).map_err(bad_request)?;
            let _working = turns::for_work().await;
            // Again, since the grant may have ended while this waited for its turn.
            if identify(plane, head).await?.is_none() {
                return Ok(
                    ([(CONNECTION, "close")], sign_in_page(plane, next, None)).into_response()
                );
            }
            content(dashboard::show(plane, path, view, reader).await.map_err(page_error)?)
        }
        Method::POST => submit(plane, head, &read_body(body, MAX_FORM_BYTES).await?).await?,
        _ => {
            return Err(ApiError::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "pages take only GET and POST".to_owned(),
            ));
        }
    };
    Ok(holding(response, turn))
}

/// By a session's cookie, or else as the API does. A browser may also send `Authorization`, for a proxy in front.
async fn identify(plane: &ControlPlane, head: &Parts) -> Result<Option<Reader>, ApiError> {
    if let Some(secret) = browser::cookie(&head.headers, SESSION)
        && let Some(caller) = sign_in::find(plane, secret).await?
    {
        let form_token = Some(sign_in::form_token(plane, secret));
        return Ok(Some(Reader { name: caller.actor, role: caller.role, form_token }));
    }
    match authorize(plane, head).await {
        Ok(caller) => Ok(Some(Reader { name: caller.actor, role: caller.role, form_token: None })),
        Err(ApiError(StatusCode::UNAUTHORIZED, _)) => Ok(None),
        Err(error) => Err(error),
    }
}

async fn submit(
    plane: &Arc<ControlPlane>,
    head: &Parts,
    body: &[u8],
) -> Result<Response, ApiError> {
    let (fields, _working): (Fields, _) = (form(body)?, turns::for_work().await);
    let secret = browser::cookie(&head.headers, SESSION).unwrap_or_default();
    // Again, since the session may have ended while its form came in.
    let caller = sign_in::find(plane, secret)
        .await?
        .filter(|_| sign_in::is_form_token(plane, secret, &fields.form_token));
    let caller = caller
        .ok_or_else(|| forbidden("this form isn't from your session; load its page again"))?;
    let view = View::parse(body).map_err(bad_request)?;
    match head.uri.path() {
        paths::SIGN_OUT => {
            sign_in::end(plane, secret).await?;
            Ok(([set_cookie(SESSION, "", 0)], Redirect::to("/")).into_response())
        }
        paths::EVIDENCE => Ok(content(dashboard::evidence(plane, &view, &caller.actor).await?)),
        paths::PREVIEW if caller.role == Role::Administrator => {
            Ok(Redirect::to(&dashboard::roll_out(plane, &view, &caller.actor).await?)
                .into_response())
        }
        paths::PREVIEW => {
            Err(forbidden("a rollout takes the administrator role, and yours is read-only"))
        }
        _ => Err(ApiError::new(StatusCode::NOT_FOUND, "there is no such form".to_owned())),
    }
}

/// Sends the browser on with its new session, or shows why it has none. `retry` is where another attempt leads.
fn signed_in(
    plane: &ControlPlane,
    outcome: anyhow::Result<(NewSession, String)>,
    retry: &str,
) -> Result<Response, ApiError> {
    match outcome.map_err(anyhow::Error::downcast) {
        Ok((session, next)) => {
            let cookies = [
                set_cookie(SESSION, &session.secret, session.lifetime),
                set_cookie(ATTEMPT, "", 0),
            ];
            Ok((AppendHeaders(cookies), Redirect::to(own_page(&next))).into_response())
        }
        Err(Ok(Refused(why))) => Ok(sign_in_page(plane, retry, Some(&why))),
        Err(Err(error)) => Err(error.into()),
    }
}

fn sign_in_page(plane: &ControlPlane, next: &str, problem: Option<&str>) -> Response {
    // The attempt's cookie must be set for the host that the provider sends the browser back to.
    let start = plane
        .settings
        .oidc
        .as_ref()
        .map(|settings| oidc::dashboard_url(plane, settings) + oidc::START);
    (
        StatusCode::UNAUTHORIZED,
        Html(dashboard::sign_in_page(own_page(next), start.as_deref(), problem)),
    )
        .into_response()
}

fn content(content: Content) -> Response {
    let download = |name: String, kind: &'static str, body: Body| {
        (
            [(CONTENT_TYPE, kind)],
            [(CONTENT_DISPOSITION, format!("attachment; filename=\"{name}\""))],
            body,
        )
            .into_response()
    };
    match content {
        Content::Page(html) => Html(html).into_response(),
        Content::Csv(name, parts) => {
            download(name, "text/csv; charset=utf-8", Body::from_stream(parts))
        }
        Content::Json(name, text) => download(name, "application/json", text.into()),
    }
}

fn form<'a, T: Deserialize<'a>>(encoded: &'a [u8]) -> Result<T, ApiError> {
    serde_urlencoded::from_bytes(encoded).map_err(bad_request)
}

fn page_error(error: anyhow::Error) -> ApiError {
    match (error.downcast_ref(), error.downcast_ref()) {
        (Some(Missing(why)), _) => ApiError::new(StatusCode::NOT_FOUND, why.clone()),
        (_, Some(Refused(why))) => bad_request(why),
        _ => error.into(),
    }
}

fn forbidden(why: &str) -> ApiError {
    ApiError::new(StatusCode::FORBIDDEN, why.to_owned())
}

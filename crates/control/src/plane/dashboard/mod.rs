//! The dashboard: one page, rendered here, that runs no script and loads nothing.

mod chart;
mod facts;
mod fleet_panels;
mod headline;
mod inventory_panels;
mod page;
mod parts;
mod traffic_panels;
mod usage;
mod view;

use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use axum::Extension;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::header::{CONTENT_SECURITY_POLICY, REFERRER_POLICY};
use axum::response::{Html, IntoResponse, Response};
use qshield_fleet::base64;
use tokio::sync::Semaphore;

use self::facts::Facts;
use self::view::View;
use super::ControlPlane;
use super::access::Caller;
use super::api::{Failure, bad_request};

/// A page holds every node and service in memory while it is made.
static PAGES_AT_ONCE: Semaphore = Semaphore::const_new(2);

pub(super) async fn show(
    State(plane): State<Arc<ControlPlane>>,
    Extension(caller): Extension<Caller>,
    query: Result<Query<View>, QueryRejection>,
) -> Result<Response, Failure> {
    let view = query.map_err(bad_request)?.0.checked().map_err(bad_request)?;
    let _turn = PAGES_AT_ONCE.acquire().await.map_err(anyhow::Error::from)?;
    let facts = Facts::gather(&plane, &view).await?;
    let headers =
        [(CONTENT_SECURITY_POLICY, security_policy()), (REFERRER_POLICY, "no-referrer".to_owned())];
    Ok((headers, Html(page::render(&view, &facts, &caller.actor).into_string())).into_response())
}

/// Permits the page's own style sheet, and nothing else.
fn security_policy() -> String {
    let style = base64::encode(digest(&SHA256, page::STYLE.as_bytes()).as_ref());
    format!(
        "default-src 'none'; style-src 'sha256-{style}'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
}

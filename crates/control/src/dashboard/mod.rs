//! The dashboard: one page, rendered here, that runs no script and loads nothing.

mod chart;
mod data;
mod fleet_panels;
mod headline;
mod inventory_panels;
mod page;
mod parts;
mod traffic_panels;
mod usage;
pub(crate) mod view;

use anyhow::Result;
use aws_lc_rs::digest::{SHA256, digest};
use qshield_fleet::base64;
use tokio::sync::Semaphore;

use self::data::PageData;
use self::view::View;
use crate::state::ControlPlane;

/// A page holds every node and service in memory while it is made.
static PAGES_AT_ONCE: Semaphore = Semaphore::const_new(2);

pub(crate) async fn render(plane: &ControlPlane, view: &View, actor: &str) -> Result<String> {
    let _permit = PAGES_AT_ONCE.acquire().await?;
    Ok(page::render(view, &PageData::gather(plane, view).await?, actor).into_string())
}

/// Permits the page's own style sheet, and nothing else.
pub(crate) fn security_policy() -> String {
    let style = base64::encode(digest(&SHA256, page::STYLE.as_bytes()).as_ref());
    format!(
        "default-src 'none'; style-src 'sha256-{style}'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
}

//! The dashboard: pages that are rendered here, run no script and load nothing.
//!
//! A `View` is what the URL asks for, and a `Scope` reads the fleet through its filters. Each table is one of the
//! `lists`, which gives it a page, a CSV file, and a panel on other `pages`.

mod html;
pub(crate) mod lists;
mod pages;
pub(crate) mod paths;
mod scope;
mod view;

use std::sync::Arc;

use anyhow::Result;
use futures_util::stream::BoxStream;
use qshield_fleet::clock;

pub(crate) use self::html::frame::{error_page, security_policy, sign_in_page};
pub(crate) use self::lists::preview::roll_out;
use self::scope::Scope;
pub(crate) use self::view::{Missing, Reader, View};
use crate::evidence::signed_report;
use crate::state::ControlPlane;

/// A download comes with its file's name.
pub(crate) enum Content {
    Page(String),
    Csv(String, BoxStream<'static, Result<String>>),
    Json(String, String),
}

pub(crate) async fn show(
    plane: &Arc<ControlPlane>,
    path: &str,
    view: View,
    reader: &Reader,
) -> Result<Content> {
    let scope = Scope::new(plane.clone(), view, reader.clone());
    let page = match (lists::ALL.into_iter().find(|list| list.path == path), path) {
        (Some(list), _) if scope.view.get("format") == Some("csv") => {
            return Ok(Content::Csv(format!("qshield-{}.csv", list.id()), list.csv(&scope).await?));
        }
        (Some(list), _) => list.page(&scope).await?,
        (_, paths::OVERVIEW) => pages::overview::fleet(&scope).await?,
        (_, paths::SERVICE) => pages::overview::service(&scope).await?,
        (_, paths::NODE) => pages::node::page(&scope).await?,
        (_, paths::ROLLOUT) => pages::rollout::page(&scope).await?,
        (_, paths::FINDING) => pages::finding::page(&scope).await?,
        _ => return Err(Missing("there is no such page".to_owned()).into()),
    };
    Ok(Content::Page(html::frame::render(
        page,
        &scope.view,
        reader,
        scope.timeline.from..scope.now,
    )))
}

/// For the whole fleet, whatever the filters.
pub(crate) async fn evidence(plane: &ControlPlane, view: &View, actor: &str) -> Result<Content> {
    let now = clock::now();
    let signed = signed_report(plane, actor, view.period.span.until(now).from, now).await?;
    Ok(Content::Json(
        "qshield-evidence.json".to_owned(),
        serde_json::to_string_pretty(&signed)? + "\n",
    ))
}

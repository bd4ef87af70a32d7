//! All that one page shows, read before any of it is drawn.

use std::sync::Arc;

use anyhow::Result;
use qshield_findings::Finding;
use qshield_fleet::clock::{self, Millis};

use super::usage::Usage;
use super::view::{Timeline, View};
use crate::plane::alerts::{self, Alert};
use crate::plane::findings::{self, Tenant};
use crate::plane::head::Head;
use crate::plane::history::{self, Record};
use crate::plane::nodes::Listed;
use crate::plane::progress::Progress;
use crate::plane::sightings::{self, Classical};
use crate::plane::store::{Connection, fetch_all, fetch_one};
use crate::plane::targets::Targets;
use crate::plane::telemetry::{self, Gap};
use crate::plane::{ControlPlane, flows};

pub(super) const MAX_ROWS: usize = 25;
/// Each costs a check of its signature.
const MAX_ROLLOUTS: i64 = 10;

pub(super) struct Facts {
    pub(super) now: Millis,
    pub(super) timeline: Timeline,
    pub(super) head: Arc<Head>,
    pub(super) usage: Usage,
    pub(super) targets: Targets,
    pub(super) nodes: Vec<Listed>,
    /// The nodes that didn't report for this page.
    pub(super) silent: usize,
    /// A certificate that ends before this should have been renewed.
    pub(super) overdue_before: Millis,
    /// Absent unless a rollout is under way.
    pub(super) progress: Option<Progress>,
    pub(super) marks: Vec<Mark>,
    pub(super) rollouts: Excerpt<Record>,
    pub(super) classical: Excerpt<Classical>,
    pub(super) alerts: Excerpt<Alert>,
    pub(super) gaps: Excerpt<Gap>,
    pub(super) inventory: Excerpt<Tenant>,
    pub(super) findings: Excerpt<Finding>,
    pub(super) flows: Excerpt<flows::Listed>,
}

/// The first rows of a list, and how long the list is.
pub(super) struct Excerpt<T> {
    pub(super) rows: Vec<T>,
    pub(super) total: i64,
}

/// The last rollout in one step of the timeline.
pub(super) struct Mark {
    pub(super) revision: i64,
    pub(super) at: Millis,
}

impl Facts {
    pub(super) async fn gather(plane: &ControlPlane, view: &View) -> Result<Self> {
        // Taken first, so that a node that answers has no gap up to it.
        let asked_at = clock::now();
        let silent = plane.collect().await?.len();
        plane.raise_alerts().await?;
        let (store, now) = (&plane.store, clock::now());
        let timeline = view.period.until(now);
        let usage = Usage::read(store, view, timeline).await?;

        let (head, nodes) = (plane.head(), plane.nodes().await?);
        let progress = if head.is_finished { None } else { Some(plane.progress().await?) };
        let (rollouts, flows) = (rollouts(plane).await?, Excerpt::of_all(plane.flows().await?));
        let mut db = store.read().await?;
        let (classical, classical_total) =
            sightings::classical(&mut db, timeline.from, now, MAX_ROWS as i64).await?;
        let (gaps, gap_total) = telemetry::gaps(&mut db, timeline.from, asked_at).await?;
        let inventory = findings::by_tenant(&mut db, view.tenant.as_deref()).await?;
        let worst = findings::worst(&mut db, view.tenant.as_deref(), MAX_ROWS as i64).await?;
        Ok(Self {
            findings: Excerpt::of(worst, inventory.iter().map(|one| one.findings).sum()),
            inventory: Excerpt::of_all(inventory),
            targets: Targets::read(&mut db).await?,
            marks: marks(&mut db, timeline).await?,
            alerts: alerts(&mut db, timeline.from, now).await?,
            classical: Excerpt::of(classical, classical_total),
            gaps: Excerpt::of(gaps, gap_total),
            // Nodes renew with half of the lifetime left.
            overdue_before: now + clock::span(plane.settings.certificate_lifetime) * 2 / 5,
            now,
            timeline,
            head,
            usage,
            nodes,
            silent,
            progress,
            rollouts,
            flows,
        })
    }

    pub(super) fn count_nodes(&self, counts: impl Fn(&Listed) -> bool) -> usize {
        self.nodes.iter().filter(|node| counts(node)).count()
    }
}

impl<T> Excerpt<T> {
    fn of(mut rows: Vec<T>, total: i64) -> Self {
        rows.truncate(MAX_ROWS);
        Self { rows, total }
    }

    pub(super) fn of_all(rows: Vec<T>) -> Self {
        let total = rows.len() as i64;
        Self::of(rows, total)
    }
}

async fn rollouts(plane: &ControlPlane) -> Result<Excerpt<Record>> {
    let rows = history::list(plane, i64::MAX, MAX_ROLLOUTS, true).await?;
    let mut db = plane.store.read().await?;
    let (total,) = fetch_one!(db, "SELECT COUNT(*) FROM revisions WHERE number = rollout");
    Ok(Excerpt::of(rows, total))
}

async fn alerts(db: &mut Connection, from: Millis, to: Millis) -> Result<Excerpt<Alert>> {
    let (total,) =
        fetch_one!(db, "SELECT COUNT(*) FROM alerts WHERE at >= $1 AND at <= $2", from, to);
    Ok(Excerpt::of(alerts::between(db, from, to).await?, total))
}

/// The latest first.
async fn marks(db: &mut Connection, timeline: Timeline) -> Result<Vec<Mark>> {
    let rows: Vec<(i64, i64, Millis)> = fetch_all!(
        db,
        "SELECT issued_at / $1, MAX(number), MAX(issued_at) FROM revisions \
         WHERE number = rollout AND issued_at >= $2 AND issued_at < $3 GROUP BY 1 ORDER BY 1 DESC",
        timeline.step,
        timeline.from,
        timeline.end()
    );
    Ok(rows.into_iter().map(|(_, revision, at)| Mark { revision, at }).collect())
}

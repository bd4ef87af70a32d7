//! All that one page shows, read before any of it is drawn.

use std::sync::Arc;

use anyhow::Result;
use qshield_findings::Finding;
use qshield_fleet::api::{
    Alert, ClassicalPeer, FlowSummary, Gap, NodeSummary, Progress, RevisionRecord, TenantFindings,
};
use qshield_fleet::clock::{self, Millis};
use qshield_kubernetes::Cluster;

use super::usage::Usage;
use super::view::{Timeline, View};
use crate::flows;
use crate::rollout::progress::{history, progress};
use crate::state::ControlPlane;
use crate::state::head::Head;
use crate::store::revisions::{self, Mark};
use crate::store::{alerts, findings, gaps, nodes, peers};
use crate::telemetry::alerts::raise_alerts;
use crate::telemetry::collect::collect;
use crate::telemetry::targets::Targets;

pub(super) const MAX_ROWS: usize = 25;
/// Each costs a check of its signature.
const MAX_ROLLOUTS: i64 = 10;

pub(super) struct PageData {
    pub(super) now: Millis,
    pub(super) timeline: Timeline,
    pub(super) head: Arc<Head>,
    pub(super) usage: Usage,
    pub(super) targets: Targets,
    pub(super) nodes: Vec<NodeSummary>,
    /// The nodes that didn't report for this page.
    pub(super) silent: usize,
    pub(super) pods_admitting_cleartext: usize,
    /// A certificate that ends before this should have been renewed.
    pub(super) overdue_before: Millis,
    pub(super) replica_overdue_before: Millis,
    /// Absent unless a rollout is under way.
    pub(super) progress: Option<Progress>,
    pub(super) marks: Vec<Mark>,
    pub(super) rollouts: Excerpt<RevisionRecord>,
    pub(super) classical: Excerpt<ClassicalPeer>,
    pub(super) alerts: Excerpt<Alert>,
    pub(super) gaps: Excerpt<Gap>,
    pub(super) inventory: Excerpt<TenantFindings>,
    pub(super) findings: Excerpt<Finding>,
    pub(super) flows: Excerpt<FlowSummary>,
}

/// The first rows of a list, and how long the list is.
pub(super) struct Excerpt<T> {
    pub(super) rows: Vec<T>,
    pub(super) total: i64,
}

impl PageData {
    pub(super) async fn gather(plane: &ControlPlane, view: &View) -> Result<Self> {
        // Taken first, so that a node that answers has no gap up to it.
        let asked_at = clock::now();
        let silent = collect(plane).await?.len();
        raise_alerts(plane).await?;
        let (store, now) = (&plane.store, clock::now());
        let timeline = view.period.until(now);
        let usage = Usage::read(store, view, timeline).await?;

        let head = plane.head();
        let progress = if head.is_finished { None } else { Some(progress(plane).await?) };
        let rollouts = history(plane, i64::MAX, MAX_ROLLOUTS, true).await?;
        let flows = Excerpt::of_all(flows::list(plane).await?);
        let mut db = store.read().await?;
        let nodes = nodes::list(&mut db, &head.current, "", i64::MAX).await?;
        let (classical, classical_total) =
            peers::classical(&mut db, timeline.from, now, MAX_ROWS as i64).await?;
        let (gaps, gap_total) = gaps::between(&mut db, timeline.from, asked_at).await?;
        let inventory = findings::by_tenant(&mut db, view.tenant.as_deref()).await?;
        let worst = findings::worst(&mut db, view.tenant.as_deref(), "", MAX_ROWS as i64).await?;
        let worst = worst.into_iter().map(|(_, finding)| finding).collect();
        Ok(Self {
            findings: Excerpt::of(worst, inventory.iter().map(|one| one.findings).sum()),
            inventory: Excerpt::of_all(inventory),
            targets: Targets::read(&mut db).await?,
            marks: revisions::marks(&mut db, timeline.from, timeline.end(), timeline.step).await?,
            rollouts: Excerpt::of(rollouts, revisions::count_rollouts(&mut db).await?),
            alerts: Excerpt::of(
                alerts::between(&mut db, timeline.from, now).await?,
                alerts::count_between(&mut db, timeline.from, now).await?,
            ),
            classical: Excerpt::of(classical, classical_total),
            gaps: Excerpt::of(gaps, gap_total),
            // Nodes renew with half of the lifetime left.
            overdue_before: now + clock::span(plane.settings.certificate_lifetime) * 2 / 5,
            replica_overdue_before: now
                + clock::span(plane.settings.replica_certificate_lifetime) * 2 / 5,
            now,
            timeline,
            head,
            usage,
            nodes,
            silent,
            pods_admitting_cleartext: plane
                .cluster
                .as_ref()
                .map_or(0, Cluster::count_pods_admitting_cleartext),
            progress,
            flows,
        })
    }

    pub(super) fn is_overdue(&self, node: &NodeSummary) -> bool {
        let limit = if node.join_token.is_some() {
            self.replica_overdue_before
        } else {
            self.overdue_before
        };
        // Dates in this form sort as their times do.
        node.certificate_expires < clock::date(limit)
    }

    pub(super) fn count_nodes(&self, counts: impl Fn(&NodeSummary) -> bool) -> usize {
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

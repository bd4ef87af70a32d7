//! Storing what nodes report, each report exactly once, and noting where none came.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use qshield_fleet::clock::{self, Millis, SECOND};
use qshield_fleet::names::Member;
use qshield_fleet::node::messages::Report;
use qshield_fleet::node::usage::MAX_ENTRIES;
use serde::Serialize;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep};

use super::store::{Connection, execute, fetch_all, fetch_one, fetch_optional};
use super::upkeep::FailureLog;
use super::{ControlPlane, alerts, nodes, sightings, traffic};

/// Past this, sessions wait.
pub(super) const QUEUE: usize = 64;
/// About this many rows go in one transaction, so that a rollout never waits long for its turn.
const BATCH_ROWS: usize = 500;
const COLLECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Shorter ones are rounding, or a node's start.
const LEAST_GAP: Millis = SECOND;
const MAX_GAPS: i64 = 10_000;

pub(super) struct Delivery {
    member: Arc<Member>,
    report: Report,
    ended_at: Millis,
    stored: oneshot::Sender<()>,
}

#[derive(Serialize)]
pub(super) struct Gap {
    pub(super) node: String,
    pub(super) from: String,
    pub(super) to: String,
    pub(super) seconds: i64,
}

impl Delivery {
    pub(super) fn new(
        member: Arc<Member>,
        report: Report,
        stored: oneshot::Sender<()>,
    ) -> Result<Self> {
        ensure!(
            report.uses.len().max(report.sightings.len()) <= MAX_ENTRIES,
            "{} sent a report of over {MAX_ENTRIES} entries",
            member.name
        );
        Ok(Self { ended_at: clock::now() - Millis::from(report.age_ms), member, report, stored })
    }
}

pub(super) async fn keep_storing(
    plane: Arc<ControlPlane>,
    mut deliveries: mpsc::Receiver<Delivery>,
) {
    let mut trouble = FailureLog::new("store the nodes' reports");
    let mut allowance = traffic::Allowance::default();
    while let Some(first) = deliveries.recv().await {
        let mut batch = vec![first];
        let stored = async {
            let (mut tx, mut rows) = (plane.store.write().await?, 0);
            while let Some(delivery) = batch.last() {
                rows += 2 + delivery.report.uses.len() + delivery.report.sightings.len();
                store(&mut tx, &mut allowance, delivery, plane.head().revision().number).await?;
                let Some(next) = (rows < BATCH_ROWS).then(|| deliveries.try_recv().ok()).flatten()
                else {
                    break;
                };
                batch.push(next);
            }
            Ok(tx.commit().await?)
        };
        // Without a receipt, a node connects again and sends its report once more.
        if trouble.note(stored.await) {
            for delivery in batch {
                let _ = delivery.stored.send(());
            }
        }
    }
}

async fn store(
    db: &mut Connection,
    allowance: &mut traffic::Allowance,
    Delivery { member, report, ended_at, .. }: &Delivery,
    latest: u32,
) -> Result<()> {
    let node_id = member.node_id().to_string();
    let row: Option<(i64, i64, Millis)> = fetch_optional!(
        db,
        "SELECT report_run, report_sequence, reported_until FROM nodes WHERE holder = $1",
        &node_id
    );
    let Some((run, last, reported_until)) = row else { return Ok(()) };
    let (is_same_run, sequence) = (run == i64::from(report.run), i64::from(report.sequence));
    if is_same_run && sequence <= last {
        return Ok(());
    } else if !is_same_run || sequence != last + 1 {
        note_gap(db, &member.name, reported_until, ended_at - Millis::from(report.length_ms))
            .await?;
    }
    execute!(
        db,
        "UPDATE nodes SET report_run = $1, report_sequence = $2, reported_until = $3, seen_at = $4, \
         collected = COALESCE($5, collected), retransmissions = retransmissions + $6, \
         handshake_stalls = handshake_stalls + $7 WHERE holder = $8",
        i64::from(report.run),
        sequence,
        reported_until.max(*ended_at),
        clock::now(),
        report.answers.map(i64::from),
        i64::from(report.trouble.retransmissions),
        i64::from(report.trouble.stalls),
        &node_id
    );
    let revision = report.revision.min(latest);
    traffic::add(db, allowance, member, revision, *ended_at, &report.uses).await?;
    alerts::about_qkd(db, &member.name, revision, *ended_at, &report.uses).await?;
    sightings::add(db, &node_id, *ended_at, report).await
}

pub(super) async fn note_gap(
    db: &mut Connection,
    node: &str,
    since: Millis,
    until: Millis,
) -> Result<()> {
    if until - since >= LEAST_GAP {
        execute!(
            db,
            "INSERT INTO gaps VALUES ($1, $2, $3) ON CONFLICT (node, since) DO UPDATE SET until = $3",
            node,
            since,
            until
        );
    }
    Ok(())
}

/// The stretches of a period that some node gave no account of, longest first, and how many there are.
pub(super) async fn gaps(db: &mut Connection, from: Millis, to: Millis) -> Result<(Vec<Gap>, i64)> {
    let rows: Vec<(String, Millis, Millis, i64)> = fetch_all!(
        db,
        "SELECT node, since, until, COUNT(*) OVER () FROM (\
             SELECT node, since, until FROM gaps WHERE until > $1 AND since < $2 \
             UNION ALL SELECT name, reported_until, $2 FROM nodes WHERE reported_until <= $2 - $3\
         ) AS all_gaps ORDER BY until - since DESC, node LIMIT $4",
        from,
        to,
        LEAST_GAP,
        MAX_GAPS
    );
    let count = rows.first().map_or(0, |row| row.3);
    let gap = |(node, since, until, _): (String, Millis, Millis, i64)| {
        let (since, until) = (since.max(from), until.min(to));
        Gap {
            node,
            from: clock::date(since),
            to: clock::date(until),
            seconds: (until - since) / SECOND,
        }
    };
    Ok((rows.into_iter().map(gap).collect(), count))
}

impl ControlPlane {
    /// Has every attached node report now. Gives the names of all that didn't.
    pub(super) async fn collect(&self) -> Result<Vec<String>> {
        self.collect_from(|_| true, Duration::MAX).await
    }

    /// The same, waiting only for the nodes that `is_wanted` picks by name, and no longer than `limit`.
    pub(super) async fn collect_from(
        &self,
        is_wanted: impl Fn(&str) -> bool,
        limit: Duration,
    ) -> Result<Vec<String>> {
        let mut tx = self.store.write().await?;
        let (number,): (i64,) =
            fetch_one!(tx, "UPDATE fleet SET collect = collect + 1 RETURNING collect");
        tx.commit().await?;
        self.refresh().await?;

        let (began, mut fewest, mut deadline) = (Instant::now(), usize::MAX, Instant::now());
        let mut pause = Duration::ZERO;
        loop {
            pause = (pause + Duration::from_millis(2)).min(Duration::from_millis(50));
            sleep(pause).await;
            let mut silent: Vec<(String, Millis)> = fetch_all!(
                self.store.read().await?,
                "SELECT name, COALESCE(replicas.seen_at, 0) FROM nodes LEFT JOIN replicas ON id = replica \
                 WHERE collected < $1 ORDER BY name",
                number
            );
            silent.retain(|(name, _)| is_wanted(name));
            let alive_since = nodes::alive_since();
            let waiting =
                silent.iter().filter(|(_, replica_seen)| *replica_seen > alive_since).count();
            if waiting < fewest {
                (fewest, deadline) = (waiting, Instant::now() + COLLECT_TIMEOUT);
            }
            if waiting == 0 || Instant::now() >= deadline || began.elapsed() >= limit {
                return Ok(silent.into_iter().map(|(name, _)| name).collect());
            }
        }
    }
}

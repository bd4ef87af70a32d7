//! The fleet's trusted time, and the dates that a clock wrote while it ran ahead.

use anyhow::Result;
use qshield_fleet::clock::{self, MINUTE, Millis};
use qshield_fleet::rollout::MAX_CERTIFICATE_LIFETIME;

use super::{Connection, traffic};

/// Clocks that differ by less haven't jumped.
pub(crate) const TOLERANCE: Millis = MINUTE;

pub(crate) async fn trusted(db: &mut Connection) -> Result<Millis> {
    let row: Option<(Millis,)> = fetch_optional!(db, "SELECT trusted_time FROM fleet");
    Ok(row.unwrap_or_default().0)
}

/// Moves both times forward. Gives the trusted one, and the latest on any clock.
pub(crate) async fn advance(
    db: &mut Connection,
    trusted: Millis,
    now: Millis,
) -> Result<(Millis, Millis)> {
    Ok(fetch_one!(
        db,
        "UPDATE fleet SET trusted_time = CASE WHEN trusted_time < $1 THEN $1 ELSE trusted_time END, \
         latest_time = CASE WHEN latest_time < $2 THEN $2 ELSE latest_time END RETURNING trusted_time, latest_time",
        trusted,
        now
    ))
}

pub(crate) async fn note_issue(db: &mut Connection, now: Millis) -> Result<()> {
    execute!(db, "UPDATE fleet SET latest_issue = $1 WHERE latest_issue < $1", now);
    Ok(())
}

pub(crate) async fn forget_issues(db: &mut Connection) -> Result<()> {
    execute!(db, "UPDATE fleet SET latest_issue = 0");
    Ok(())
}

pub(crate) async fn latest_issue(db: &mut Connection) -> Result<Millis> {
    let (time,) = fetch_one!(db, "SELECT latest_issue FROM fleet");
    Ok(time)
}

/// Moves what is dated in the future to the present. Otherwise counts would be in no report, silent nodes
/// would show no gap, and timeouts would never come.
pub(crate) async fn correct_dates(db: &mut Connection, present: Millis) -> Result<()> {
    db.allow_long_calls();
    traffic::move_back(db, present, present + TOLERANCE).await?;
    for statement in [
        "UPDATE fleet SET latest_time = $1 WHERE latest_time > $2",
        "UPDATE replicas SET seen_at = $1 WHERE seen_at > $2",
        "UPDATE nodes SET seen_at = $1 WHERE seen_at > $2",
        "UPDATE nodes SET enrolled_at = $1 WHERE enrolled_at > $2",
        "UPDATE nodes SET reported_until = $1 WHERE reported_until > $2",
        "UPDATE nodes SET overflowed_at = $1 WHERE overflowed_at > $2",
        "UPDATE removed_nodes SET overflowed_at = $1 WHERE overflowed_at > $2",
        "UPDATE progress SET moved_at = $1 WHERE moved_at > $2",
        "UPDATE sightings SET first_seen = $1 WHERE first_seen > $2",
        "UPDATE sightings SET last_seen = $1 WHERE last_seen > $2",
        "UPDATE edges SET last_seen = $1 WHERE last_seen > $2",
        "DELETE FROM sign_ins WHERE began_at > $2 AND began_at > $1",
        "UPDATE gaps SET until = $1 WHERE until > $2 AND since < $1",
        "UPDATE alerts SET at = $1 WHERE at > $2",
        "UPDATE findings SET seen_at = $1 WHERE seen_at > $2",
        "UPDATE findings SET sent_at = $1 WHERE sent_at > $2",
    ] {
        execute!(db, statement, present, present + TOLERANCE);
    }
    let latest_expiry = present + clock::span(MAX_CERTIFICATE_LIFETIME);
    execute!(
        db,
        "UPDATE nodes SET expires_at = $1 WHERE expires_at > $2",
        present,
        latest_expiry + TOLERANCE
    );
    Ok(())
}

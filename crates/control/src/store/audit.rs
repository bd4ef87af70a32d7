//! The audit log. Each entry has the hash of the one before, and is sealed with a key that the
//! database doesn't have, so it can't be rewritten there.

use anyhow::Result;
use qshield_fleet::clock::{self, Millis};
use qshield_fleet::evidence::Entry;
use serde::Serialize;
use serde_json::json;

use super::Connection;
use super::clock::{TOLERANCE, trusted};
use crate::home::keys::Keys;

/// The actor for what the control plane does by itself. No grant's name has a space.
pub(crate) const SELF: &str = "control plane";

/// The action for dates that were corrected, since a clock had run ahead.
pub(crate) const CLOCK: &str = "clock";
const PAGE: i64 = 2000;

pub(crate) async fn append(
    db: &mut Connection,
    keys: &Keys,
    actor: &str,
    action: &str,
    detail: impl Serialize,
) -> Result<()> {
    super::key_sets::check_not_replaced(db, keys).await?;
    let last: Option<(i64, Millis, String)> =
        fetch_optional!(db, "SELECT sequence, at, hash FROM audit ORDER BY sequence DESC LIMIT 1");
    let (sequence, last_at, previous) = last.unwrap_or_default();
    // Replicas' clocks differ a little. But an entry from a clock that ran ahead mustn't date those after it.
    let present = clock::now().max(trusted(db).await?);
    let at = if last_at - present > TOLERANCE { present } else { present.max(last_at) };
    let (actor, action) = (actor.to_owned(), action.to_owned());
    let mut entry = Entry {
        sequence: sequence + 1,
        time: clock::date(at),
        actor,
        action,
        detail: serde_json::to_value(detail)?,
        previous,
        hash: String::new(),
    };
    entry.hash = entry.computed_hash();
    let seal = keys.newest_seal(&json!(["audit", at, entry.hash]));
    execute!(
        db,
        "INSERT INTO audit VALUES ($1, $2, $3, $4, $5)",
        entry.sequence,
        at,
        &entry.hash,
        serde_json::to_string(&entry)?,
        seal
    );
    Ok(())
}

/// The actor of the latest entry whose actor starts with this, which has no wildcard or quote.
pub(crate) async fn last_actor(db: &mut Connection, start: &str) -> Result<Option<String>> {
    let row: Option<(String,)> = fetch_optional!(
        db,
        "SELECT entry FROM audit WHERE entry LIKE $1 ORDER BY sequence DESC LIMIT 1",
        format!("%\"actor\":\"{start}%")
    );
    row.map(|(text,)| Ok(serde_json::from_str::<Entry>(&text)?.actor)).transpose()
}

/// The sequence number and time of each entry that is dated before the one that it follows, in order.
pub(crate) async fn corrections(db: &mut Connection) -> Result<Vec<(i64, Millis)>> {
    db.allow_long_calls();
    Ok(fetch_all!(
        db,
        "SELECT later.sequence, later.at FROM audit AS earlier JOIN audit AS later ON later.sequence = earlier.sequence + 1 \
         WHERE later.at < earlier.at ORDER BY 1"
    ))
}

/// The next entries after a sequence number, each with its time and the generation that sealed it. One whose seal is wrong is `None`.
pub(crate) async fn page(
    db: &mut Connection,
    keys: &Keys,
    after: i64,
) -> Result<Vec<Option<(Millis, u32, Entry)>>> {
    let rows: Vec<(Millis, String, String)> = fetch_all!(
        db,
        "SELECT at, entry, seal FROM audit WHERE sequence > $1 ORDER BY sequence LIMIT $2",
        after,
        PAGE
    );
    let entries = rows.into_iter().map(|(at, text, seal)| {
        let entry: Entry = serde_json::from_str(&text).ok()?;
        Some((at, keys.sealed_by(&json!(["audit", at, entry.hash]), &seal)?, entry))
    });
    Ok(entries.collect())
}

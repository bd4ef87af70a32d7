//! The audit log. Each entry holds the hash of the one before, and is sealed with a key that the
//! database doesn't have, so it can't be rewritten there.

use anyhow::Result;
use qshield_fleet::clock::{self, Millis};
use qshield_fleet::evidence::Entry;
use serde_json::{Value, json};

use super::store::{Connection, Store, execute, fetch_all, fetch_optional};
use super::timeline::Timeline;
use super::{Keys, check_period_holds, refuse};

/// The actor of what nobody asked for. No grant's name has a space.
pub(super) const SELF: &str = "control plane";
const PAGE: i64 = 2000;
const MAX_EXCERPT: usize = 100_000;

/// A period's entries, and the log's end when they were read.
#[derive(Default)]
pub(super) struct Excerpt {
    pub(super) entries: Vec<Entry>,
    pub(super) timeline: Timeline,
    pub(super) last_sequence: i64,
    pub(super) last_hash: String,
}

pub(super) async fn append(
    db: &mut Connection,
    keys: &Keys,
    actor: &str,
    action: &str,
    detail: Value,
) -> Result<()> {
    let last: Option<(i64, Millis, String)> =
        fetch_optional!(db, "SELECT sequence, at, hash FROM audit ORDER BY sequence DESC LIMIT 1");
    let (sequence, last_at, previous) = last.unwrap_or_default();
    // Replicas' clocks differ, and a period must be one stretch of the chain.
    let at = clock::now().max(last_at);
    let (actor, action) = (actor.to_owned(), action.to_owned());
    let mut entry = Entry {
        sequence: sequence + 1,
        time: clock::date(at),
        actor,
        action,
        detail,
        previous,
        hash: String::new(),
    };
    entry.hash = entry.computed_hash();
    let seal = keys.seal(&json!(["audit", at, entry.hash]));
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

/// Checks the whole log on the way.
pub(super) async fn excerpt(
    store: &Store,
    keys: &Keys,
    from: Millis,
    to: Millis,
) -> Result<Excerpt> {
    let mut excerpt = Excerpt::default();
    loop {
        let mut db = store.read().await?;
        let rows: Vec<(Millis, String, String)> = fetch_all!(
            db,
            "SELECT at, entry, seal FROM audit WHERE sequence > $1 ORDER BY sequence LIMIT $2",
            excerpt.last_sequence,
            PAGE
        );
        drop(db);
        if rows.is_empty() && excerpt.last_sequence > 0 {
            return Ok(excerpt);
        }
        let broken = |after: i64| {
            refuse(format!(
                "the audit log was changed in the database after entry {after}, so nothing is signed; restore a backup"
            ))
        };
        if rows.is_empty() {
            return broken(0);
        }
        for (at, text, seal) in rows {
            let entry = serde_json::from_str(&text).ok().filter(|entry: &Entry| {
                entry.follows(excerpt.last_sequence, &excerpt.last_hash)
                    && keys.is_sealed(&json!(["audit", at, entry.hash]), &seal)
            });
            let Some(entry) = entry else { return broken(excerpt.last_sequence) };
            (excerpt.last_sequence, excerpt.last_hash) = (entry.sequence, entry.hash.clone());
            excerpt.timeline.follow(&entry, at, from, to);
            excerpt.entries.extend((from..=to).contains(&at).then_some(entry));
        }
        check_length(excerpt.entries.len().max(excerpt.timeline.restores.len()))?;
    }
}

fn check_length(entries: usize) -> Result<()> {
    check_period_holds(entries, MAX_EXCERPT, "audit entries")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_period_has_100_000_entries() {
        check_length(100_000).unwrap();
        let refusal = check_length(100_001).unwrap_err().to_string();
        assert!(refusal.contains("over 100000 audit entries; choose a shorter one"));
    }
}

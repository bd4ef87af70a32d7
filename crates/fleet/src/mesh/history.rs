//! The control plane's table and its latest changes, framed once for all sidecars.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use qshield_net::framed;
use serde::Serialize;

use super::table::{Change, Table, TableUpdate, UpdateEnd, Version};

/// A sidecar parses one message at a time, so this bounds its peak memory.
const CHANGES_PER_FRAME: usize = 256;
/// A sidecar that is further behind gets the whole table.
const MAX_KEPT_BYTES: usize = 1 << 20;

/// The messages of one update.
pub type Frames = Arc<[Vec<u8>]>;

pub struct History {
    pub table: Table,
    pub version: Version,
    /// The last one led to `version`.
    recent: VecDeque<Frames>,
    whole: OnceLock<Frames>,
}

/// As `FromControlPlane` has it.
#[derive(Serialize)]
struct Message {
    table: TableUpdate,
}

impl History {
    pub fn new(table: Table, run: u64) -> Self {
        let (recent, whole) = Default::default();
        Self { table, version: Version { run, number: 0 }, recent, whole }
    }

    /// Absent if the table is the same.
    pub fn followed_by(&self, table: Table) -> Result<Option<Self>> {
        let changes = self.table.changes_to(&table);
        if changes.is_empty() {
            return Ok(None);
        }
        let version = Version { number: self.version.number + 1, ..self.version };
        let mut recent = self.recent.clone();
        recent.push_back(frames(&changes, UpdateEnd { version, is_whole: false })?);
        let size = |frames: &Frames| frames.iter().map(Vec::len).sum::<usize>();
        let mut bytes: usize = recent.iter().map(size).sum();
        while bytes > MAX_KEPT_BYTES
            && let Some(oldest) = recent.pop_front()
        {
            bytes -= size(&oldest);
        }
        Ok(Some(Self { table, version, recent, whole: OnceLock::new() }))
    }

    /// What a sidecar that has `held` lacks.
    pub fn updates_since(&self, held: Option<Version>) -> Result<Vec<Frames>> {
        let first = held.filter(|held| held.run == self.version.run).and_then(|held| {
            let missed = self.version.number.checked_sub(held.number)?;
            self.recent.len().checked_sub(missed.try_into().ok()?)
        });
        if let Some(first) = first {
            return Ok(self.recent.range(first..).cloned().collect());
        } else if let Some(whole) = self.whole.get() {
            return Ok(vec![whole.clone()]);
        }
        let end = UpdateEnd { version: self.version, is_whole: true };
        let whole = frames(&Table::default().changes_to(&self.table), end)?;
        Ok(vec![self.whole.get_or_init(|| whole).clone()])
    }
}

fn frames(changes: &[Change], end: UpdateEnd) -> Result<Frames> {
    let mut updates = Vec::from_iter(
        changes
            .chunks(CHANGES_PER_FRAME)
            .map(|some| TableUpdate { changes: some.to_vec(), end: None }),
    );
    let last = updates.pop().map(|last| last.changes).unwrap_or_default();
    updates.push(TableUpdate { changes: last, end: Some(end) });
    updates.into_iter().map(|table| framed::frame(&Message { table })).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::table::{Entry, Key, PendingChanges};
    use super::*;
    use crate::node::messages::FromControlPlane;

    fn table(pods: impl IntoIterator<Item = (u16, u8)>) -> Table {
        let entry = |(host, account): (u16, u8)| {
            let identity = Some(account.to_string().into());
            (
                Key::Pod([0xfd00, 0, 0, 0, 0, 0, 0, host].into()),
                Entry { identity, ..Entry::default() },
            )
        };
        Table(pods.into_iter().map(entry).collect())
    }

    /// Gives how many entries it was sent.
    fn catch_up(history: &History, (held, version): &mut (Table, Option<Version>)) -> usize {
        let (mut pending, mut count) = (PendingChanges::default(), 0);
        for frame in history.updates_since(*version).unwrap().iter().flat_map(|all| all.iter()) {
            let Ok(FromControlPlane::Table(update)) = serde_json::from_slice(&frame[4..]) else {
                panic!("it isn't a table")
            };
            count += update.changes.len();
            pending.extend(update.changes).unwrap();
            if let Some(end) = update.end {
                held.apply(std::mem::take(&mut pending), end.is_whole);
                *version = Some(end.version);
            }
        }
        count
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 32, ..Default::default() })]

        #[test]
        fn a_sidecar_catches_up_whatever_it_missed(
            steps in prop::collection::vec((prop::collection::vec((0..600u16, 0..2u8), 0..600), 0..4u8), 1..9),
        ) {
            let (mut history, mut sidecar) = (History::new(Table::default(), 0), Default::default());
            for (run, (pods, event)) in (1..).zip(steps) {
                history = match event {
                    0 => History::new(table(pods), run),
                    _ => history.followed_by(table(pods)).unwrap().unwrap_or(history),
                };
                if event != 1 {
                    catch_up(&history, &mut sidecar);
                    prop_assert_eq!(&sidecar, &(history.table.clone(), Some(history.version)));
                }
            }
        }
    }

    #[test]
    fn only_changes_are_sent_until_a_sidecar_is_a_mib_behind() {
        let pods = |first, account| table((first..5000).map(|host| (host, account)));
        let (mut history, mut sidecar) = (History::new(pods(0, 0), 0), Default::default());
        assert_eq!([(); 2].map(|()| catch_up(&history, &mut sidecar)), [5000, 0]);
        history = history.followed_by(pods(1, 0)).unwrap().unwrap();
        assert_eq!(catch_up(&history, &mut sidecar), 1);
        for account in 1..=9 {
            history = history.followed_by(pods(1, account)).unwrap().unwrap();
        }
        assert_eq!(catch_up(&history, &mut sidecar), 4999);
    }
}

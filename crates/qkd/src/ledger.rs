//! Remembers keys by their hashes, so that a faulty key manager can't make us use one twice.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, anyhow};
use aws_lc_rs::digest::{Context, SHA256};
use hashlink::LruCache;
use parking_lot::Mutex;
use qshield_base::files;

use crate::{Key, ManagerUrl};

const REMEMBERED_KEYS: usize = 65_536;
const FORMAT: u32 = 1;
/// A frozen process may hold the lock, and a file system can hang.
const FILE_TIME_LIMIT: Duration = Duration::from_secs(2);
const LOCK_INTERVAL: Duration = Duration::from_millis(2);

/// One for the process, since a reload makes new clients.
static IN_MEMORY: LazyLock<Mutex<Ledger>> = LazyLock::new(Mutex::default);
static IS_FILE_FAILING: AtomicBool = AtomicBool::new(false);

type Fingerprint = [u8; 16];

/// A key's fingerprint, and then its state.
type Entry = [Fingerprint; 2];

/// A key's state is this, or else the fingerprint of the key manager that it was drawn at. Both ends
/// of a link may share a ledger, so another key manager may give a drawn key once more.
const SPENT: Fingerprint = [0; 16];

struct Ledger(LruCache<Fingerprint, Fingerprint>);

#[derive(Clone, Copy)]
pub(crate) enum Receipt {
    Drawn,
    Redeemed,
}

/// A key as it came from a key manager.
#[derive(Clone, Copy)]
pub(crate) struct Delivery {
    key: Fingerprint,
    receipt: Receipt,
    from: Fingerprint,
}

/// Notes a key, and says whether it may be used. If the home's ledger fails, the one in memory
/// decides alone, so that a full disk takes no link down.
pub(crate) async fn admit(delivery: Delivery, home: Option<PathBuf>) -> bool {
    if !IN_MEMORY.lock().admit(delivery) {
        return false;
    }
    let stored = async {
        let folder = home.context("there is no home; pass --home or set QSHIELD_HOME")?.join("qkd");
        let late = anyhow!("{}: the disk didn't answer in time", folder.display());
        let work = tokio::task::spawn_blocking(move || admit_to_file(delivery, &folder));
        tokio::time::timeout(2 * FILE_TIME_LIMIT, work).await.map_err(|_| late)??
    };
    let stored = stored.await;
    let was_failing = IS_FILE_FAILING.swap(stored.is_err(), Ordering::Relaxed);
    stored.unwrap_or_else(|error| {
        if !was_failing {
            tracing::warn!("used QKD keys are remembered only until this process ends: {error:#}");
        }
        true
    })
}

/// The file is read afresh for each key, since other processes write to it too.
fn admit_to_file(delivery: Delivery, folder: &Path) -> Result<bool> {
    files::make_folder(folder)?;
    let _lock = lock(folder).with_context(|| format!("{}: can't lock it", folder.display()))?;
    files::mark_format(folder, FORMAT)?;
    let path = folder.join("used-keys");
    if !path.exists() {
        files::write_secret(&path, "")?;
    }
    let bytes = fs::read(&path).map_err(|error| files::unreadable(&path, &error))?;
    // This leaves out an entry that a full disk cut short, and the next one overwrites it.
    let entries: &[Entry] = bytes.as_chunks().0.as_chunks().0;
    let known = entries.iter().rposition(|[key, _]| *key == delivery.key);
    let Some(state) = delivery.next_state(known.map(|index| entries[index][1])) else {
        return Ok(false);
    };
    let entry: Entry = [delivery.key, state];
    if known.is_none() && entries.len() >= 2 * REMEMBERED_KEYS {
        let kept = [&entries[entries.len() - REMEMBERED_KEYS..], &[entry]].concat();
        files::replace_secret(&path, kept.as_flattened().as_flattened())?;
        return Ok(true);
    }
    let offset = known.unwrap_or(entries.len()) * size_of::<Entry>();
    let written = File::options().write(true).open(&path).and_then(|file| {
        file.write_all_at(entry.as_flattened(), offset as u64)?;
        file.sync_data()
    });
    written.map(|()| true).with_context(|| format!("{}: can't write it", path.display()))
}

fn lock(folder: &Path) -> Result<File> {
    let (lock, began) = (File::open(folder)?, Instant::now());
    loop {
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) if began.elapsed() < FILE_TIME_LIMIT => {
                std::thread::sleep(LOCK_INTERVAL);
            }
            outcome => return Ok(outcome.map(|()| lock)?),
        }
    }
}

impl Delivery {
    pub(crate) fn new(key: &Key, receipt: Receipt, from: &ManagerUrl) -> Self {
        let from = fingerprint(from.to_string().as_bytes());
        Self { key: fingerprint(key.as_slice()), receipt, from }
    }

    /// None if the key mustn't be used.
    fn next_state(&self, known: Option<Fingerprint>) -> Option<Fingerprint> {
        match (known, self.receipt) {
            (None, Receipt::Drawn) => Some(self.from),
            (None, Receipt::Redeemed) => Some(SPENT),
            (Some(state), Receipt::Redeemed) if state != SPENT && state != self.from => Some(SPENT),
            _ => None,
        }
    }
}

impl Ledger {
    fn admit(&mut self, delivery: Delivery) -> bool {
        let state = delivery.next_state(self.0.peek(&delivery.key).copied());
        state.map(|state| self.0.insert(delivery.key, state)).is_some()
    }
}

impl Default for Ledger {
    fn default() -> Self {
        Self(LruCache::new(REMEMBERED_KEYS))
    }
}

fn fingerprint(bytes: &[u8]) -> Fingerprint {
    let mut hash = Context::new(&SHA256);
    hash.update(b"qshield QKD ledger\0");
    hash.update(bytes);
    let hash = hash.finish();
    std::array::from_fn(|index| hash.as_ref()[index])
}

#[cfg(test)]
mod tests {
    use super::Receipt::{Drawn, Redeemed};
    use super::*;

    fn delivery(number: usize, receipt: Receipt, from: &str) -> Delivery {
        let mut key = Key::default();
        key[..8].copy_from_slice(&(number as u64).to_le_bytes());
        Delivery::new(&key, receipt, &format!("https://{from}").parse().unwrap())
    }

    fn drawn(number: usize) -> Delivery {
        delivery(number, Drawn, "a")
    }

    #[test]
    fn a_key_serves_each_end_of_one_session_and_no_more() {
        let (mut ledger, folder) = (Ledger::default(), tempfile::tempdir().unwrap());
        for (number, receipt, from, expected) in [
            (1, Drawn, "a", true),
            (1, Drawn, "a", false),
            (1, Drawn, "b", false),
            (1, Redeemed, "a", false),
            (1, Redeemed, "b", true),
            (1, Redeemed, "b", false),
            (2, Redeemed, "a", true),
            (2, Redeemed, "b", false),
            (2, Drawn, "b", false),
        ] {
            let one = delivery(number, receipt, from);
            let verdicts = [ledger.admit(one), admit_to_file(one, folder.path()).unwrap()];
            assert_eq!(verdicts, [expected; 2], "{number} at {from}");
        }
    }

    #[test]
    fn only_the_oldest_key_is_forgotten_at_the_limit() {
        let mut ledger = Ledger::default();
        assert!((0..=REMEMBERED_KEYS).all(|number| ledger.admit(drawn(number))));
        assert!(!ledger.admit(drawn(1)));
        assert!(ledger.admit(drawn(0)));
    }

    #[test]
    fn of_those_who_share_a_file_only_one_gets_a_key() {
        let folder = tempfile::tempdir().unwrap();
        let take = || (0..8).filter(|n| admit_to_file(drawn(*n), folder.path()).unwrap()).count();
        let taken = std::thread::scope(|scope| {
            [(); 4].map(|()| scope.spawn(take)).map(|one| one.join().unwrap())
        });
        assert_eq!(taken.iter().sum::<usize>(), 8);
    }

    #[test]
    fn a_file_of_format_1_outlasts_a_torn_entry_and_is_cut_to_its_latest_keys() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("used-keys");
        let mut bytes = vec![0; (2 * REMEMBERED_KEYS - 1) * 32 + 7];
        bytes[..16].copy_from_slice(&drawn(1).key);
        // The fingerprint of a key of zeroes.
        hex::decode_to_slice(
            "2260ec00f7a79b8933553a2811ef4a37",
            &mut bytes[REMEMBERED_KEYS * 32..][..16],
        )
        .unwrap();
        fs::write(&path, bytes).unwrap();
        let admit = |number| admit_to_file(drawn(number), folder.path()).unwrap();
        assert_eq!([1, 2, 2, 3].map(admit), [false, true, false, true]);
        assert_eq!(path.metadata().unwrap().len() as usize, (REMEMBERED_KEYS + 1) * 32);
        assert_eq!([0, 2, 3, 1].map(admit), [false, false, false, true]);
    }
}

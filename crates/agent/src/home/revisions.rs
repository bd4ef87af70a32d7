//! The stored revision: two files that hold the same, so that damage to one takes nothing back.
//!
//! They are overwritten in place, one after the other, so a crash can tear only one. A new revision
//! is first *staged* in one file, and *committed* to both once the gateway has taken it.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use qshield_base::files;
use qshield_fleet::keys::RevisionKey;
use qshield_fleet::node::messages::Directive;
use qshield_fleet::revision::Position;
use qshield_fleet::rollout::StoredRevision;
use qshield_fleet::sha256;
use serde::{Deserialize, Serialize};

use super::folder::{Identity, NodeHome};

#[derive(Clone)]
pub(crate) struct RevisionStore {
    /// The second has the revision in force, so the first may be overwritten.
    paths: [PathBuf; 2],
}

/// A file's second line. The first is its SHA-256, and whatever follows is ignored.
#[derive(Deserialize, Serialize)]
struct Entry {
    #[serde(flatten)]
    directive: Directive,
    #[serde(default)]
    state: State,
}

#[derive(Clone, Copy, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum State {
    /// As the first release wrote them: in turn, so the other file may have had a later step.
    #[default]
    Alternating,
    Staged,
    Committed,
}

impl RevisionStore {
    /// Gives no revision unless it is sure that the node confirmed no later one.
    pub(crate) fn open(folder: &NodeHome, identity: &Identity) -> (Self, Option<StoredRevision>) {
        let mut paths = ["revision.0", "revision.1"].map(|name| folder.path(name));
        let entries = paths.each_ref().map(|path| read(path, &identity.revision_keys()));
        let chosen = choose(
            entries
                .each_ref()
                .map(|entry| entry.as_ref().map(|(state, held)| (*state, held.position()))),
        );
        if chosen == Some(0) {
            paths.reverse();
        }
        (Self { paths }, chosen.and_then(|index| entries[index].clone()).map(|(_, held)| held))
    }

    /// Shows that it can be stored. The next start still takes the revision in force.
    pub(crate) fn stage(&self, held: &StoredRevision) -> Result<()> {
        let [spare, current] = &self.paths;
        // Room is made first, so that a full disk stops it here and not at the commit.
        let staged = text(held, State::Staged)?;
        let length = staged.len() + "committed".len() - "staged".len();
        for path in [current, spare] {
            change(path, |file| {
                let end = file.metadata()?.len();
                file.write_all_at(&vec![b'\n'; length.saturating_sub(end as usize)], end)
            })?;
        }
        overwrite(spare, &staged)
    }

    /// Follows [`Self::stage`].
    pub(crate) fn commit(&self, held: &StoredRevision) -> Result<()> {
        let text = text(held, State::Committed)?;
        self.paths.iter().rev().try_for_each(|path| overwrite(path, &text))
    }

    /// Makes both files hold this, whatever they hold now.
    pub(crate) fn reset(&self, held: &StoredRevision) -> Result<()> {
        let text = text(held, State::Committed)?;
        for path in self.paths.iter().rev() {
            if !fs::read(path).is_ok_and(|bytes| bytes.starts_with(text.as_bytes())) {
                files::write_public(path, &text)?;
            }
        }
        Ok(())
    }
}

/// Which of the two files to start on. A damaged one is `None`.
fn choose(entries: [Option<(State, Position)>; 2]) -> Option<usize> {
    use State::{Alternating, Committed, Staged};
    let can_be_used =
        |index: &usize| match [*index, 1 - index].map(|one| entries[one].map(|entry| entry.0)) {
            [Some(Committed), _] | [Some(Alternating), Some(Alternating | Committed)] => true,
            // The other was torn by the commit, so the gateway had taken this one.
            [Some(Staged), None] => true,
            _ => false,
        };
    (0..2).filter(can_be_used).max_by_key(|index| entries[*index].map(|entry| entry.1))
}

fn read(path: &Path, keys: &[RevisionKey]) -> Option<(State, StoredRevision)> {
    let bytes = fs::read(path).ok()?;
    let mut lines = bytes.split(|byte| *byte == b'\n');
    let (digest, json) = (lines.next()?, lines.next()?);
    let Entry { directive: Directive { position, signed }, state } =
        serde_json::from_slice(json).ok()?;
    let verified = signed.filter(|_| sha256(json).as_bytes() == digest)?.verify(keys).ok()?;
    Some((state, StoredRevision::new(Arc::new(verified), position.step)))
}

fn text(held: &StoredRevision, state: State) -> Result<String> {
    let json = serde_json::to_string(&Entry { directive: held.directive(), state })?;
    Ok(format!("{}\n{json}\n", sha256(&json)))
}

fn overwrite(path: &Path, text: &str) -> Result<()> {
    change(path, |file| file.write_all_at(text.as_bytes(), 0).and_then(|()| file.sync_data()))
}

fn change(path: &Path, write: impl FnOnce(&File) -> std::io::Result<()>) -> Result<()> {
    let change = || {
        let is_new = !path.exists();
        write(&File::options().write(true).create(true).truncate(false).open(path)?)?;
        if is_new { File::open(files::folder_of(path))?.sync_all() } else { Ok(()) }
    };
    change().with_context(|| format!("can't store it in {}", path.display()))
}

#[cfg(test)]
mod tests {
    use qshield_fleet::revision::Step;

    use super::State::{Alternating, Committed, Staged};
    use super::*;

    #[test]
    fn a_crash_leaves_a_revision_to_start_on_and_damage_never_an_earlier_one() {
        let [old, new] = [Step::Accept, Step::Require].map(|step| Position { revision: 2, step });
        for (files, expected) in [
            // Each moment of a write, in order.
            ([None, Some((Committed, old))], Some(old)),
            ([Some((Staged, new)), Some((Committed, old))], Some(old)),
            ([Some((Staged, new)), None], Some(new)),
            ([Some((Staged, new)), Some((Committed, new))], Some(new)),
            ([None, Some((Committed, new))], Some(new)),
            // One file was replaced by an older copy.
            ([Some((Committed, old)), Some((Committed, new))], Some(new)),
            ([Some((Alternating, old)), Some((Alternating, new))], Some(new)),
            ([Some((Alternating, old)), None], None),
            ([Some((Alternating, old)), Some((Staged, new))], None),
            ([None, None], None),
        ] {
            for files in [files, [files[1], files[0]]] {
                assert_eq!(choose(files).and_then(|index| files[index]).map(|one| one.1), expected);
            }
        }
    }
}

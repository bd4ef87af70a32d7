//! What a pod's sidecar knows of the mesh. It outlasts changes of settings, and the control plane.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use qshield_fleet::mesh::table::{PendingChanges, Table, UpdateEnd, Version};
use tokio::sync::watch;

/// A node's description must hold them.
const MAX_PEERS: usize = 500;

#[derive(Default)]
pub(crate) struct MeshState {
    /// Absent until the first has come. No connection leaves the pod before that.
    pub(crate) table: watch::Sender<Option<(Table, Version)>>,
    /// The identities that it has reached, so that a preview knows whom a policy would part it from.
    peers: Mutex<BTreeSet<Arc<str>>>,
}

impl MeshState {
    /// Gives the table's new size.
    pub(crate) fn apply(&self, changes: PendingChanges, end: UpdateEnd) -> usize {
        let mut size = 0;
        self.table.send_modify(|held| {
            let mut table = held.take().map(|(table, _)| table).unwrap_or_default();
            table.apply(changes, end.is_whole);
            size = table.0.len();
            *held = Some((table, end.version));
        });
        size
    }

    pub(crate) fn version(&self) -> Option<Version> {
        self.table.borrow().as_ref().map(|(_, version)| *version)
    }

    pub(crate) fn note_peer(&self, identity: &Arc<str>) {
        let mut peers = self.peers.lock();
        if peers.len() < MAX_PEERS {
            peers.insert(identity.clone());
        }
    }

    pub(crate) fn peers(&self) -> Vec<String> {
        self.peers.lock().iter().map(ToString::to_string).collect()
    }
}

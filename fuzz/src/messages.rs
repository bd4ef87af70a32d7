//! The messages between a node and its control plane.

use qshield_fleet::mesh::table::{PendingChanges, Table, TableUpdate};
use qshield_fleet::node::messages::{FromControlPlane, FromNode, Request};
use qshield_fleet::revision::Revision;
use qshield_net::framed::{Framed, MAX_BYTES, frame};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{join, sink};

/// Frames on the channel, as each kind of message, and as the revision that one may carry.
pub async fn check(frames: &[u8]) {
    each::<Request>(frames).await;
    each::<FromNode>(frames).await;
    each::<FromControlPlane>(frames).await;
    each::<Revision>(frames).await;
    if let Ok(update) = serde_json::from_slice::<TableUpdate>(frames.get(4..).unwrap_or_default()) {
        let (mut table, mut pending) = (Table::default(), PendingChanges::default());
        pending.extend(update.changes).unwrap();
        table.apply(pending, update.end.is_some());
        table.destination(([10, 0, 0, 1], 80).into(), "a");
    }
}

/// Whatever is taken can be sent on, and is taken again.
async fn each<T: DeserializeOwned + Serialize>(frames: &[u8]) {
    let mut wire = Framed::new(join(frames, sink()), MAX_BYTES);
    while let Ok(message) = wire.receive::<T>().await {
        let again = frame(&message).unwrap_or_default();
        assert!(Framed::new(join(&again[..], sink()), MAX_BYTES).receive::<T>().await.is_ok());
    }
}

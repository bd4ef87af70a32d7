//! Which addresses lead to meshed pods, and who must answer there.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

/// Kubernetes supports 150,000 pods.
const MAX_CHANGES: usize = 1_000_000;

/// Flat, so that a change to one endpoint is one entry. It has the meshed pods, and the Services that
/// have one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Table(pub BTreeMap<Key, Entry>);

/// An address and a port, in half the memory of a `SocketAddr`.
pub type Place = (IpAddr, u16);

#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Key {
    Pod(IpAddr),
    /// A port of a Service, and then each endpoint that may get its connections.
    Service(Place, Option<Place>),
    /// The address of a Service that didn't fit. If it were just absent, connections would pass in cleartext.
    LeftOut(IpAddr),
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Entry {
    /// The node name that a meshed pod must prove.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub identity: Option<Arc<str>>,
    /// For an endpoint that serves only the pods of one Kubernetes node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub only_from: Option<Arc<str>>,
    /// For a Service with session affinity.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_sticky: bool,
}

/// A key, and its new entry unless it was removed.
pub type Change = (Key, Option<Entry>);

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Version {
    /// Random for each process of the control plane.
    pub run: u64,
    pub number: u64,
}

/// One message's worth of the way from one version to another.
#[derive(Debug, Deserialize, Serialize)]
pub struct TableUpdate {
    pub changes: Vec<Change>,
    /// Only in the last message.
    pub end: Option<UpdateEnd>,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct UpdateEnd {
    pub version: Version,
    /// Whether the changes start from an empty table.
    pub is_whole: bool,
}

/// The changes that have come so far. None is used before all are here.
#[derive(Default)]
pub struct PendingChanges(Vec<Change>);

/// Where a connection can go.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Endpoint {
    pub address: SocketAddr,
    /// Absent unless it is meshed.
    pub identity: Option<Arc<str>>,
}

pub struct Destination {
    pub endpoints: Vec<Endpoint>,
    pub is_sticky: bool,
    /// Whether the table has it. If not, its only endpoint is the address that was dialled.
    pub is_listed: bool,
}

impl Table {
    /// `own_node` is the Kubernetes node that the caller runs on.
    pub fn destination(&self, dialled: SocketAddr, own_node: &str) -> Destination {
        if self.0.contains_key(&Key::LeftOut(dialled.ip())) {
            return Destination { endpoints: Vec::new(), is_sticky: false, is_listed: true };
        }
        let place = (dialled.ip(), dialled.port());
        let Some(service) = self.0.get(&Key::Service(place, None)) else {
            let identity = self.identity_at(dialled.ip()).cloned();
            let is_listed = identity.is_some();
            let endpoints = vec![Endpoint { address: dialled, identity }];
            return Destination { endpoints, is_sticky: false, is_listed };
        };
        let listed = self.0.range(Key::Service(place, None)..).skip(1);
        let listed = listed.map_while(|(key, entry)| match key {
            Key::Service(_, Some(endpoint)) => Some((*endpoint, entry)),
            _ => None,
        });
        let endpoints = listed
            .filter(|(_, entry)| entry.only_from.as_deref().is_none_or(|node| node == own_node))
            .map(|(place, entry)| Endpoint {
                address: place.into(),
                identity: entry.identity.clone(),
            });
        Destination {
            endpoints: endpoints.collect(),
            is_sticky: service.is_sticky,
            is_listed: true,
        }
    }

    pub fn identity_at(&self, pod: IpAddr) -> Option<&Arc<str>> {
        self.0.get(&Key::Pod(pod))?.identity.as_ref()
    }

    pub fn changes_to(&self, next: &Self) -> Vec<Change> {
        let removed = self.0.keys().filter(|key| !next.0.contains_key(key));
        let changed = next.0.iter().filter(|(key, entry)| self.0.get(key) != Some(entry));
        let changed = changed.map(|(key, entry)| (*key, Some(entry.clone())));
        removed.map(|key| (*key, None)).chain(changed).collect()
    }

    pub fn apply(&mut self, PendingChanges(changes): PendingChanges, is_whole: bool) {
        if is_whole {
            // Built in one go, its nodes are full.
            self.0 = changes.into_iter().filter_map(|(key, entry)| Some((key, entry?))).collect();
            return;
        }
        for (key, entry) in changes {
            match entry {
                Some(entry) => self.0.insert(key, entry),
                None => self.0.remove(&key),
            };
        }
    }
}

impl PendingChanges {
    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn extend(&mut self, changes: Vec<Change>) -> Result<()> {
        ensure!(
            self.0.len() + changes.len() <= MAX_CHANGES,
            "the mesh's table is over the limit of {MAX_CHANGES} entries"
        );
        self.0.extend(changes);
        Ok(())
    }
}

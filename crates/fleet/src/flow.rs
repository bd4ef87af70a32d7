//! A flow between two nodes' hosts that their sidecars are ordered to protect.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::clock::Millis;

#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct Flow {
    pub client: String,
    pub server: String,
    pub address: SocketAddr,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Protection {
    #[serde(flatten)]
    pub flow: Flow,
    /// The client's addresses. The service's other clients go on as they were.
    pub from: Vec<IpAddr>,
    pub ordered_at: Millis,
}

/// A flow that someone unprotected or turned down.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Undone {
    #[serde(flatten)]
    pub flow: Flow,
    pub at: Millis,
}

impl Flow {
    /// It covers all that the flow says, so an approval can't come to mean another.
    pub fn id(&self) -> String {
        let mut digest = crate::sha256(self.to_string());
        digest.truncate(12);
        digest
    }
}

impl std::fmt::Display for Flow {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} to {} at {}", self.client, self.server, self.address)
    }
}

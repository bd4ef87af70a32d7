//! What a node reports of its connections.

use std::borrow::Cow;
use std::sync::Arc;

use qshield_crypto::Algorithm;
use qshield_tls::{Offer, Session};
use serde::{Deserialize, Serialize};

/// Kinds of use, and peers, between two reports.
pub const MAX_ENTRIES: usize = 1024;

/// Stands for the key exchange of a connection that a pod admitted without TLS.
pub const CLEARTEXT: &str = "cleartext";

type Name = Cow<'static, str>;

/// The names of the algorithms in a chain, its key's first.
pub type Chain = Vec<Cow<'static, str>>;

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct PathProblems {
    pub retransmissions: u32,
    pub stalls: u32,
}

/// A handshake, a connection on a link, or a request that came with a token.
#[derive(Clone, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub struct UsageKey {
    /// The listener's, if it has one.
    pub label: Option<Arc<str>>,
    /// The client's.
    pub tenant: Option<String>,
    pub outcome: Name,
    pub negotiated: Option<Negotiated>,
}

#[derive(Clone, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub struct Negotiated {
    pub group: Name,
    pub signature: Name,
    pub safe_key_exchange: bool,
    pub safe_authentication: bool,
    pub downgrade: bool,
}

/// A peer whose algorithms the fleet doesn't set.
#[derive(Clone, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub struct ObservedPeer {
    /// As in the route's [`Endpoint`](super::messages::Endpoint).
    pub listener: Arc<str>,
    pub route: Option<String>,
    /// Its verified name, or else its address.
    pub peer: String,
    /// Absent for a server that was dialled.
    pub offer: Option<Offer>,
    /// Empty if it showed none.
    pub chain: Chain,
    /// Absent if the policy refused it.
    pub negotiated: Option<Negotiated>,
}

impl Negotiated {
    pub fn of(session: &Session) -> Self {
        Self {
            group: session.group.name().into(),
            signature: session.signature().map_or("none", |key| key.name()).into(),
            safe_key_exchange: session.group.is_quantum_safe(),
            safe_authentication: session.has_quantum_safe_authentication(),
            downgrade: session.is_downgrade(),
        }
    }
}

pub fn chain(algorithms: &[&'static Algorithm]) -> Chain {
    algorithms.iter().map(|one| one.name().into()).collect()
}

//! The fleet's own keys.

use serde::{Deserialize, Serialize};

use crate::keys::Phase;

#[derive(Deserialize, Serialize)]
pub struct KeyStatus {
    pub generation: u32,
    pub phase: Phase,
    /// Its ID. Absent until `control add-root`.
    pub root_key: Option<String>,

    /// Some of the nodes that would have to enrol again after a rotation.
    pub unready_nodes: Vec<String>,
    /// The nodes' CAs that another CA has signed.
    pub chains: Vec<ChainRecord>,
}

#[derive(Deserialize, Serialize)]
pub struct ChainRecord {
    pub ca: String,
    pub root: String,
    pub expires: String,
}

/// Goes on to this phase, which must be the present one or the next.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct RotateRequest {
    pub generation: u32,
    pub phase: Phase,
    #[serde(default)]
    pub force: bool,
    #[serde(default)]
    pub cut_off: bool,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ChainRequest {
    /// As PEM, with the root.
    pub certificates: String,
}

#[derive(Default, Deserialize, Serialize)]
pub struct KeysChanged {
    pub revision: u32,

    pub notes: Vec<String>,
    /// Whether a rotation that this began would cut off clients outside the fleet, unless they get the new CAs.
    pub has_outside_clients: bool,
}

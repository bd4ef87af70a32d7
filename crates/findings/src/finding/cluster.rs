//! What a Kubernetes cluster holds for the inventory. Each object stands in for a file, at the path
//! `NAMESPACE/KIND/NAME`, so that baselines, sites and reports work as they do for files.

use super::{Kind, Status};

pub enum ClusterItem {
    /// For the readers of certificates.
    Certificates {
        path: String,
        bytes: Vec<u8>,
    },
    /// For the readers of servers' settings.
    Settings {
        path: String,
        text: String,
    },
    Exposure(Exposure),
}

/// Traffic that is in cleartext, or that the object says too little about.
pub struct Exposure {
    pub path: String,
    pub kind: Kind,
    pub status: Status,
    /// Part of the fingerprint, so it must not change as pods come and go.
    pub evidence: String,
    pub reason: String,
    pub replacement: Option<String>,
}

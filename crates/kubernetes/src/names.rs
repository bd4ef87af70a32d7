//! The labels, annotations and container names that users see.

/// On a namespace or a pod: `enabled` or `disabled`.
pub const MESH_LABEL: &str = "qshield.internal/mesh";
pub const CLEARTEXT_PORTS: &str = "qshield.internal/cleartext-ports";
pub const ALLOW: &str = "qshield.internal/allow";

pub const INIT_CONTAINER: &str = "qshield-init";
/// A pod is meshed if it has an init container of this name. Unlike a label, that can't change.
pub const SIDECAR_CONTAINER: &str = "qshield-sidecar";

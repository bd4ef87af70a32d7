//! The labels, annotations and container names that users see.

/// Of the custom resources.
pub(crate) const GROUP: &str = "qshield.internal";
pub(crate) const PREFIX: &str = "qshield.internal/";
/// On a namespace or a pod: `enabled` or `disabled`.
pub(crate) const MESH_LABEL: &str = "qshield.internal/mesh";
pub(crate) const CLEARTEXT_PORTS: &str = "qshield.internal/cleartext-ports";
pub(crate) const ALLOW: &str = "qshield.internal/allow";

pub(crate) const INIT_CONTAINER: &str = "qshield-init";
/// A pod is meshed if it has an init container of this name. Unlike a label, that can't change.
pub(crate) const SIDECAR_CONTAINER: &str = "qshield-sidecar";

pub(crate) const CLEARTEXT_PORT_FLAG: &str = "--cleartext-port=";
pub(crate) const ALLOW_FLAG: &str = "--allow=";
pub(crate) const TOKEN_AUDIENCE: &str = "qshield";
pub const NODE_VARIABLE: &str = "QSHIELD_NODE_NAME";
pub const PROBES_VARIABLE: &str = "QSHIELD_PROBES";

/// Whether it could name a namespace, a service account or a workload.
pub(crate) fn is_name(text: &str) -> bool {
    let is_allowed =
        |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b".-".contains(&byte);
    text.len() <= 253
        && text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.bytes().all(is_allowed)
}

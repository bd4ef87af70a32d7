//! The messages by which a client proves a certificate outside the TLS handshake.

use serde::{Deserialize, Serialize};

/// Every path under this is the gateway's own.
pub(crate) const RESERVED: &str = "/.qshield/";
pub(crate) const TOKEN_PATH: &str = "/.qshield/token";
pub(crate) const CHALLENGE_PATH: &str = "/.qshield/challenge";
pub(crate) const PROOF_PATH: &str = "/.qshield/proof";
pub(crate) const EXPORTER_LABEL: &[u8] = b"EXPORTER-Channel-Binding";

/// Nothing that TLS or X.509 has a key sign starts like this.
const LABEL: &[u8] = b"qshield token challenge v1\0";

#[derive(Deserialize, Serialize)]
pub(crate) struct Challenge {
    pub(crate) nonce: String,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Proof {
    /// PEM, leaf first.
    pub(crate) chain: String,
    pub(crate) nonce: String,
    pub(crate) signature: String,
}

/// What the client signs. `name` is the host that it verified the gateway as.
pub(crate) fn message(name: &str, nonce: &[u8; 32], exporter: &[u8; 32]) -> Vec<u8> {
    [LABEL, name.to_ascii_lowercase().as_bytes(), b"\0", nonce, exporter].concat()
}

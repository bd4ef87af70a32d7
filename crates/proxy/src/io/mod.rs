//! Sockets and streams, and the protocols that come before a client's data.

pub(crate) mod dial;
pub(crate) mod handshake_limiter;
pub(crate) mod inherited;
pub(crate) mod link_request;
pub(crate) mod link_state;
pub(crate) mod listen;
pub(crate) mod memory;
pub(crate) mod postgres;
pub(crate) mod proxy_protocol;
pub(crate) mod relay;
pub(crate) mod socket;
pub(crate) mod timeouts;
pub(crate) mod tunnel;
pub(crate) mod window;

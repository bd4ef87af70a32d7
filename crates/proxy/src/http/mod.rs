//! HTTP listeners: who is calling, whether they may, and passing the request on.

pub(crate) mod backlog;
pub(crate) mod body;
pub(crate) mod caller;
pub(crate) mod cleartext;
pub(crate) mod client_io;
pub(crate) mod config_snapshot;
pub(crate) mod connection_state;
pub(crate) mod exchange;
pub(crate) mod forward;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
pub(crate) mod headers;
pub(crate) mod http2_body;
pub(crate) mod http2_server;
pub(crate) mod http_connection;
pub(crate) mod interim;
pub(crate) mod login;
pub(crate) mod refusal;
pub(crate) mod replay;
pub(crate) mod request_line;
pub(crate) mod send;

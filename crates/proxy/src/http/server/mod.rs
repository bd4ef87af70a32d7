//! The client's side of a connection: HTTP/1, HTTP/2, and the answers in cleartext.

pub(crate) mod cleartext;
pub(crate) mod client_io;
pub(crate) mod connection;
pub(crate) mod http2;
pub(crate) mod http2_body;

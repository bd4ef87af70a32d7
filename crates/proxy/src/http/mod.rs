//! HTTP listeners: who is calling, whether they may, and passing the request on.

mod admission;
mod exchange;
mod forward;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod headers;
mod refusal;
mod request_line;
pub(crate) mod server;

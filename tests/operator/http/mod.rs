//! HTTP listeners.

mod authorization;
mod http2;
pub mod proxy;
mod reload;
mod tokens;

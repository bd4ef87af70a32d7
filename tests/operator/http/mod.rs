//! HTTP listeners.

mod authorization;
pub mod http2;
pub mod proxy;
mod reload;
mod tokens;

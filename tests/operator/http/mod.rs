//! HTTP listeners.

mod authorization;
pub mod http2;
mod interim;
pub mod proxy;
mod reload;
mod site;
mod tokens;

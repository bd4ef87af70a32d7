//! The binary, driven as an operator would. Those that aren't ignored need nothing but the checkout.
#![allow(clippy::unwrap_used, unreachable_pub)]

#[path = "../support/mod.rs"]
mod support;

mod access;
mod api;
mod authority;
mod bad_input;
mod bench;
mod certificates;
mod client;
mod commands;
mod conformance;
mod explaining;
mod fallbacks;
mod fleet;
mod http2;
mod http_proxying;
mod http_reloading;
mod identity;
mod intercept;
mod library;
mod limits;
mod links;
mod observing;
mod overload;
mod packaging;
mod paths;
mod pki;
mod planning;
mod qkd;
mod relaying;
mod reloading;
mod revocation;
mod routing;
mod scanning;
mod signer;
mod stored;
mod tokens;

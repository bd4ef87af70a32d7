//! The binary, driven as an operator would. These need nothing but the checkout.
#![allow(clippy::unwrap_used, unreachable_pub)]

#[path = "../support/mod.rs"]
mod support;

mod bad_input;
mod certificates;
mod client;
mod commands;
mod identity;
mod observing;
mod pki;
mod relaying;
mod reloading;
mod routing;

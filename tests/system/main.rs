//! qshield against real peers. `scripts/ci/system-tests` installs them and runs these tests.
#![allow(clippy::expect_used, clippy::unwrap_used, unreachable_pub)]

mod support;

mod acme;
mod dashboard;
mod docs;
mod fleet;
mod gateway;
mod http;
mod intercept;
mod kubernetes;
mod library;
mod monitoring;
mod peers;
mod pki;
mod plan;
mod public_vectors;
mod qkd;
mod reports;
mod scan;
mod stored;

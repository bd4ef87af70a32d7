//! qshield against real peers. `scripts/system-tests` installs them and runs these tests.
#![allow(clippy::expect_used, clippy::unwrap_used, unreachable_pub)]

#[path = "../support/mod.rs"]
mod support;

mod expect;
mod peers;

mod chromium;
mod curl;
mod haproxy;
mod key_exchange;
mod key_files;
mod local_ca;
mod mutual_tls;
mod postgres;
mod public_vectors;
mod sessions;
mod signatures;
mod versions_and_suites;

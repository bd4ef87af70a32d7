//! `serve` and `connect`.

mod chromium;
mod curl;
mod haproxy;
mod hints;
mod key_exchange;
mod mutual_tls;
pub mod network_path;
mod postgres;
mod redis;
mod resumption;
mod signatures;
mod upgrade;
mod versions_and_suites;

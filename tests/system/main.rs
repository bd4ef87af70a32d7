//! qshield against real peers. `scripts/system-tests` installs them and runs these tests.
#![allow(clippy::expect_used, clippy::unwrap_used, unreachable_pub)]

#[path = "../support/mod.rs"]
mod support;

mod authority;
mod expect;
mod fleet_replicas;
mod http_listener;
mod peers;

mod age_files;
mod ca_keys;
mod challenge;
mod chromium;
mod crl_partitions;
mod curl;
mod dashboard;
mod fleet_api;
mod fleet_database_tls;
mod fleet_outages;
mod fleet_postgres;
mod fleet_preview;
mod fleet_restoring;
mod fleet_rotation;
mod fleet_stored;
mod grpc;
mod guide;
mod handshake_bytes;
mod haproxy;
mod http_curl;
mod intercept;
mod key_exchange;
mod key_files;
mod library_keys;
mod local_ca;
mod mutual_tls;
mod network_paths;
mod our_chains;
mod planning;
mod postgres;
mod public_vectors;
mod qkd;
mod quantum_api;
mod redis;
mod scan_advice;
mod scan_files;
mod scan_hosts;
mod scan_live;
mod scan_settings;
mod sessions;
mod signatures;
mod signing_requests;
mod their_chains;
mod versions_and_suites;
mod websocket;

//! `serve` and `connect`.

mod bad_input;
mod certificates;
mod clock_jumps;
mod conformance;
mod lattice_fallbacks;
mod monitoring;
mod mutual_tls;
mod network_path;
mod overload;
pub mod relay;
mod reload;
pub mod routing;

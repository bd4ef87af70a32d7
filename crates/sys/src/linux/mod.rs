//! Linux calls.

mod addresses;
mod bpf;
mod call;
mod cgroup;
mod child;
mod environment;
mod firewall;
mod memory_limit;
mod name_service;
mod nft_session;
mod tap;
mod tcp;
mod tun;

pub use addresses::own_addresses;
pub use child::end_with_this_thread;
pub use environment::set_environment;
pub use firewall::{NftChanges, check_nft, list_nft_table, reset_connections, run_nft};
pub use memory_limit::MemoryLimit;
pub use name_service::use_built_in_name_services;
pub use nft_session::NftSession;
pub use tap::{Tap, Tapped};
pub use tcp::{TcpState, WindowHook, segments_for, set_initial_window, unsent_bytes};
pub use tun::{enter_new_network, open_tun};

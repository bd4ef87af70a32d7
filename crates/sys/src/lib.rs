//! Linux plumbing that no safe wrapper offers. Internal to qshield, with no stable API.

mod addresses;
mod bpf;
mod call;
mod cgroup;
mod child;
mod environment;
mod firewall;
mod heap;
mod memory_limit;
mod nft_session;
mod pkcs11;
mod tap;
mod tcp;
mod tun;

pub use addresses::own_addresses;
pub use child::end_with_this_thread;
pub use environment::set_environment;
pub use firewall::{NftChanges, check_nft, list_nft_table, reset_connections, run_nft};
pub use heap::{CountingAllocator, heap_bytes};
pub use memory_limit::MemoryLimit;
pub use nft_session::NftSession;
pub use pkcs11::pkcs11_mechanisms;
pub use tap::{Tap, Tapped};
pub use tcp::{TcpState, WindowHook, segments_for, set_initial_window, unsent_bytes};
pub use tun::{enter_new_network, open_tun};

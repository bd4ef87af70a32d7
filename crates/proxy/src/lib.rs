//! The data plane. Internal to qshield, with no stable API.
//!
//! Its layers are `config`, `telemetry`, `io`, `auth`, `upstream`, `state`, `link`, `http`, `intercept`,
//! `server`, `load`, `node`, `upgrade`, `hints` and `daemon`. Each imports only those before it.

mod auth;
mod config;
mod daemon;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod hints;
mod http;
pub mod intercept;
mod io;
mod link;
mod load;
pub mod node;

mod server;
mod state;
mod telemetry;

mod tracker;
mod upgrade;
mod upstream;

pub use config::mesh::every_address;
pub use config::settings;
pub use daemon::{run, run_in_place};
pub use io::inherited::claim_inherited_sockets;
pub use load::reload::{Checked, Source, check};
pub use upgrade::launch::is_upgrade;

/// Bearer tokens, for the commands that make their keys and fetch them.
pub mod token {
    pub use crate::auth::token::Granted;
    pub use crate::auth::token_keys::Keys;
    pub use crate::load::token_fetch::{Fetch, Login};
}

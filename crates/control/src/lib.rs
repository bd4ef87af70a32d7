//! The control plane. Internal to qshield, with no stable API.
//!
//! All that it knows is in its database and its key folder, so any replica can do any job, and one
//! that is killed loses nothing. Its home has copies of what a restore mustn't undo.
//!
//! Its layers are `home`, `store`, `state`, `rollout`, `telemetry`, `policy`, `membership`, `sign_in`, `rotation`,
//! `flows`, `kubernetes`, `evidence`, `dashboard`, `api` and `server`. Each imports only those before it.

mod api;
mod dashboard;
mod error;
mod evidence;
mod flows;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod home;
mod kubernetes;
mod membership;
mod policy;
mod rollout;
mod rotation;
mod server;
mod sign_in;
mod state;
mod store;
mod telemetry;

pub use home::ControlHome;
pub use home::new_keys::NextKeys;
pub use server::serve;
pub use state::alert_webhook::AlertWebhook;
pub use state::{KubernetesSettings, OidcSettings, Settings, Unattended};
pub use store::backup::back_up;
pub use store::database_url::DatabaseUrl;

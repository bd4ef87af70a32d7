//! The control plane. All that it knows is in its database and its key folder, so any replica can
//! do any job, and one that is killed loses nothing. Its home has copies of what a restore mustn't undo.

mod access;
mod alerts;
mod api;
mod applying;
mod audit;
mod backup;
mod confirmations;
mod dashboard;
mod database_url;
mod findings;
mod flows;
mod folder;
mod head;
mod history;
mod invites;
mod issuing;
mod keys;
mod listener;
mod nodes;
mod planning;
mod preview;
mod progress;
mod recovery;
mod report;
mod revocations;
mod rollback;
mod rollout;
mod schema;
mod serve;
mod servers;
mod session;
mod sightings;
mod store;
mod strangers;
mod targets;
mod telemetry;
mod timeline;
mod traffic;
mod upkeep;
mod vetting;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use qshield_fleet::Address;
use qshield_fleet::clock::Millis;
use qshield_pki::NodeId;
use tokio::sync::{Notify, mpsc, watch};

use self::confirmations::Confirmations;
use self::head::Head;
use self::keys::Keys;
use self::store::Store;

pub use self::backup::back_up;
pub use self::database_url::DatabaseUrl;
pub use self::flows::Unattended;
pub use self::folder::ControlHome;
pub use self::serve::{MAX_CERTIFICATE_LIFETIME, MAX_EXPIRED_GRACE, Settings, serve};

struct ControlPlane {
    settings: Settings,
    folder: ControlHome,
    keys: Arc<Keys>,
    store: Store,
    /// Random at each start. A node's row names the replica that it is attached to.
    replica: String,
    started_at: Millis,
    /// This replica's, and then the others'.
    addresses: Mutex<Vec<Address>>,
    head: watch::Sender<Arc<Head>>,
    /// Held while the head is read, so that an older reading can't replace a newer.
    refreshing: tokio::sync::Mutex<()>,
    /// Each attached node's session ends when its entry is replaced.
    sessions: Mutex<HashMap<NodeId, watch::Sender<()>>>,
    revocations: revocations::Revocations,
    strangers: strangers::PreAuthLimiter,
    confirmations: Confirmations,
    new_findings: Notify,
    /// One permit for each core.
    signing: tokio::sync::Semaphore,
    /// For the requests of read-only callers.
    reading: tokio::sync::Semaphore,
    reports: mpsc::Sender<telemetry::Delivery>,
}

/// A request that was understood and turned down. Any other error is the control plane's own.
#[derive(Debug)]
struct Refused(String);

fn refuse<T>(why: impl ToString) -> Result<T> {
    Err(refusal(why))
}

fn refusal(why: impl ToString) -> anyhow::Error {
    Refused(why.to_string()).into()
}

fn check_period_holds(count: usize, most: usize, what: &str) -> Result<()> {
    if count > most {
        return refuse(format!("the period has over {most} {what}; choose a shorter one"));
    }
    Ok(())
}

impl ControlPlane {
    fn head(&self) -> Arc<Head> {
        self.head.borrow().clone()
    }

    fn addresses(&self) -> Vec<Address> {
        self.addresses.lock().clone()
    }
}

impl std::fmt::Display for Refused {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Refused {}

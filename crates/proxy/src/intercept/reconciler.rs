//! Keeping the rules in place while the sidecar runs.
//!
//! There are two tables with the same rules. One outlives the sidecar, but a firewall that restarts
//! flushes it. The other is owned by an `nft` process of the sidecar's, so no flush touches it, but
//! it ends with that process.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use qshield_sys::{NftChanges, NftSession, check_nft, run_nft};
use tokio::task::spawn_blocking;
use tracing::{error, info, warn};

use super::firewall::{Listing, UNCHANGED};
use super::ruleset::{REMOVAL, Ruleset};

/// Some hosts change their other tables all the time.
const PAUSE: Duration = Duration::from_millis(500);

/// Holds nothing until there is a first ruleset.
#[derive(Default)]
pub(crate) struct FirewallReconciler(Option<Arc<Mutex<Tables>>>);

struct Tables {
    wanted: Option<Ruleset>,
    /// The lasting table as it was installed. Absent if it couldn't be read.
    listing: Option<Listing>,
    owner: Option<NftSession>,
    /// Has the watching thread look again.
    wake: SyncSender<()>,
}

impl FirewallReconciler {
    /// Leaves the lasting table as it is, for the operator to keep or remove.
    pub(crate) async fn release(&self) {
        let _ = self
            .with_tables(|tables| {
                (tables.wanted, tables.owner) = (None, None);
                Ok(())
            })
            .await;
    }

    /// Has the kernel try a new ruleset, without taking it.
    pub(crate) async fn check(&mut self, wanted: Option<&Ruleset>) -> Result<()> {
        let Some(wanted) = wanted.cloned() else { return Ok(()) };
        if self.0.is_none() {
            self.0 = Some(start_watching()?);
        }
        self.with_tables(move |tables| match tables.holds(&wanted) {
            true => Ok(()),
            false => check_nft(&wanted.to_string()).context(UNCHANGED),
        })
        .await
    }

    /// Follows [`Self::check`]. An error means that nothing changed. With no ruleset, it removes only
    /// tables that it made.
    pub(crate) async fn apply(&self, wanted: Option<&Ruleset>) -> Result<()> {
        let wanted = wanted.cloned();
        self.with_tables(|tables| tables.change(wanted)).await
    }

    async fn with_tables(
        &self,
        work: impl FnOnce(&mut Tables) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let Some(tables) = self.0.clone() else { return Ok(()) };
        spawn_blocking(move || work(&mut tables.lock())).await?
    }
}

impl Tables {
    fn holds(&self, ruleset: &Ruleset) -> bool {
        self.wanted.as_ref().is_some_and(|held| held.to_string() == ruleset.to_string())
    }

    fn change(&mut self, wanted: Option<Ruleset>) -> Result<()> {
        match wanted {
            Some(ruleset) if self.holds(&ruleset) => {}
            Some(ruleset) => {
                self.install(&ruleset)?;
                let (outbound, inbound) = (&ruleset.addresses.outbound, &ruleset.addresses.inbound);
                info!("intercepting {} outbound and {} inbound", outbound.len(), inbound.len());
                self.wanted = Some(ruleset);
            }
            None if self.wanted.is_some() => {
                run_nft(REMOVAL)?;
                (self.wanted, self.owner) = (None, None);
                info!("no longer intercepting");
            }
            None => {}
        }
        Ok(())
    }

    fn install(&mut self, ruleset: &Ruleset) -> Result<()> {
        let mut before = Listing::outbound_now()?;
        self.owner.take_if(|owner| !owner.is_running());
        let owner = match &mut self.owner {
            Some(owner) => {
                // Its table has gone on redirecting, whatever became of the other.
                before.extend(self.wanted.iter().flat_map(|held| held.addresses.outbound.keys()));
                owner
            }
            none => {
                let wake = self.wake.clone();
                none.insert(NftSession::start(move || _ = wake.try_send(()))?)
            }
        };
        owner.run(ruleset.with_owned_copy()).with_context(|| {
            format!("{UNCHANGED} (a sidecar needs Linux 5.12 and nftables 0.9.9, or later)")
        })?;
        ruleset.reset_cleartext_flows(&before).inspect(|warning| warn!("{warning}"));
        self.listing = Listing::read().ok().flatten();
        Ok(())
    }

    fn restore(&mut self) -> Result<()> {
        let Some(ruleset) = self.wanted.clone() else { return Ok(()) };
        let is_intact = Listing::read()?.is_some_and(|now| Some(&now) == self.listing.as_ref());
        if !is_intact || !self.owner.as_mut().is_some_and(NftSession::is_running) {
            self.install(&ruleset)?;
            warn!("something changed or removed a table of the sidecar's, so it was put back");
        }
        Ok(())
    }
}

fn start_watching() -> Result<Arc<Mutex<Tables>>> {
    let (changes, (wake, woken)) = (NftChanges::watch()?, mpsc::sync_channel(1));
    let tables = Tables { wanted: None, listing: None, owner: None, wake: wake.clone() };
    let tables = Arc::new(Mutex::new(tables));
    thread::Builder::new().spawn(move || {
        loop {
            changes.wait();
            let _ = wake.try_send(());
        }
    })?;
    let watched = tables.clone();
    thread::Builder::new().spawn(move || watch(&woken, &watched))?;
    Ok(tables)
}

fn watch(woken: &Receiver<()>, tables: &Mutex<Tables>) {
    let mut is_failing = false;
    while is_failing || woken.recv().is_ok() {
        let restored = tables.lock().restore();
        if let (Err(cause), false) = (&restored, is_failing) {
            error!("can't check the sidecar's table, and will keep trying: {cause:#}");
        }
        is_failing = restored.is_err();
        thread::sleep(PAUSE);
    }
}

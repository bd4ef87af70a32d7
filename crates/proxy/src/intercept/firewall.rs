//! Putting the table in the kernel, and taking it out.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};

use anyhow::{Context, Result, ensure};
use qshield_sys::{list_nft_table, own_addresses, reset_connections, run_nft};
use serde_json::Value;

use super::ruleset::{REMOVAL, Ruleset, TABLE, first_redirect};

pub(crate) const UNCHANGED: &str = "no rule was changed";

/// The table as the kernel has it. Its objects' handles are left out, since each load has new ones.
#[derive(PartialEq)]
pub(crate) struct Listing(Vec<Value>);

impl Ruleset {
    /// Gives a warning if open connections couldn't be reset at once.
    pub fn apply(&self) -> Result<Option<String>> {
        let before = Listing::outbound_now()?;
        run_nft(&self.to_string()).context(UNCHANGED)?;
        Ok(self.reset_cleartext_flows(&before))
    }

    /// `before` are the addresses that were intercepted already. Gives a warning if it fails.
    pub(crate) fn reset_cleartext_flows(&self, before: &BTreeSet<SocketAddr>) -> Option<String> {
        // The others' connections are protected ones, and this host's own aren't intercepted.
        let own = own_addresses().unwrap_or_default();
        let mut new = Vec::from_iter(self.addresses.outbound.keys().copied());
        new.retain(|address| !before.contains(address) && !own.contains(&address.ip()));
        let failure = reset_connections(&new, self.mark).err();
        failure.map(|error| format!("open flows are reset only at their next packet: {error}"))
    }
}

/// Says whether there was a table.
pub fn remove() -> Result<bool> {
    let Some(listing) = Listing::read()? else { return Ok(false) };
    let is_taken = |port| {
        TcpListener::bind(first_redirect(port))
            .is_err_and(|error| error.kind() == ErrorKind::AddrInUse)
    };
    let port = listing.outbound_port().filter(|port| is_taken(*port));
    ensure!(
        port.is_none(),
        "a sidecar is listening on port {}, and would put its rules back; stop it first",
        port.unwrap_or_default()
    );
    run_nft(REMOVAL)?;
    Ok(true)
}

impl Listing {
    pub(crate) fn read() -> Result<Option<Self>> {
        let Some(json) = list_nft_table(TABLE)? else { return Ok(None) };
        let mut all: Value = serde_json::from_slice(&json).context("nft's JSON makes no sense")?;
        let mut objects: Vec<Value> = serde_json::from_value(all["nftables"].take())?;
        let inner = objects.iter_mut().filter_map(Value::as_object_mut).flatten();
        for fields in inner.filter_map(|(_, fields)| fields.as_object_mut()) {
            fields.shift_remove("handle");
        }
        Ok(Some(Self(objects)))
    }

    pub(crate) fn outbound_now() -> Result<BTreeSet<SocketAddr>> {
        Ok(Self::read()?.map(|listing| listing.outbound()).unwrap_or_default())
    }

    fn outbound(&self) -> BTreeSet<SocketAddr> {
        let sets = self.0.iter().map(|object| &object["set"]);
        let sets = sets.filter(|set| set["name"] == "outbound4" || set["name"] == "outbound6");
        let address = |element: &Value| serde_json::from_value(element["concat"].clone()).ok();
        let pairs = sets.flat_map(|set| items(&set["elem"])).filter_map(address);
        pairs.map(|(ip, port)| SocketAddr::new(ip, port)).collect()
    }

    fn outbound_port(&self) -> Option<u16> {
        let rules = self.0.iter().map(|object| &object["rule"]);
        let rules = rules.filter(|rule| rule["chain"] == "outbound");
        let mut steps = rules.flat_map(|rule| items(&rule["expr"]));
        steps.find_map(|step| step["redirect"]["port"].as_u64()?.try_into().ok())
    }
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

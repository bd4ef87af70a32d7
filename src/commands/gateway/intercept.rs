//! `qshield intercept`: the sidecar's firewall rules, without the sidecar.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use qshield_agent::node;
use qshield_proxy::Source;
use qshield_proxy::intercept::{self, Ruleset};
use serde_json::json;

use crate::support::output::{Output, print_text};

#[derive(Subcommand)]
pub(crate) enum InterceptCommand {
    /// Put the rules in place now, as at boot; their traffic is refused until `qshield run` starts
    Apply(Rules),
    /// Print the rules, as a script for nft
    Print(Rules),
    /// Take the rules out, so that their traffic goes in the clear again
    Remove(Output),
}

#[derive(Args)]
pub(crate) struct Rules {
    /// The sidecar's settings, as for `qshield run`. A node adds the orders that its home holds
    #[arg(value_name = "FILE.toml")]
    file: PathBuf,
    #[command(flatten)]
    output: Output,
}

impl InterceptCommand {
    pub(crate) fn execute(self, home: Option<&Path>) -> Result<()> {
        match self {
            Self::Apply(rules) => rules.apply(home),
            Self::Print(rules) => rules.print(home),
            Self::Remove(output) => {
                let removed = intercept::remove()?;
                let said = if removed { "removed table inet qshield" } else { "nothing to remove" };
                output.print([[said.to_owned()]], json!({ "removed": removed }))
            }
        }
    }
}

impl Rules {
    fn print(&self, home: Option<&Path>) -> Result<()> {
        let script = self.read(home)?.to_string();
        match self.output.is_json() {
            true => self.output.print_fields(json!({ "script": script })),
            false => print_text(&script),
        }
    }

    fn apply(&self, home: Option<&Path>) -> Result<()> {
        let ruleset = self.read(home)?;
        let warnings = Vec::from_iter(ruleset.apply()?.into_iter().chain(ruleset.warnings()));
        warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
        let outbound = Vec::from_iter(ruleset.addresses.outbound.keys());
        let inbound = Vec::from_iter(ruleset.addresses.inbound.keys());
        let rows = [("outbound", &outbound), ("inbound", &inbound)].into_iter();
        let rows = rows.flat_map(|(way, all)| all.iter().map(|one| [way.into(), one.to_string()]));
        self.output.print(
            [["DIRECTION", "ADDRESS"].map(str::to_owned)].into_iter().chain(rows),
            json!({ "outbound": outbound, "inbound": inbound, "warnings": warnings }),
        )
    }

    fn read(&self, home: Option<&Path>) -> Result<Ruleset> {
        let home = home.filter(|home| node::is_enrolled(home));
        let ordered = home.map(node::stored_orders).transpose()?;
        let settings = Source::File(self.file.clone(), None).settings(ordered.is_some())?;
        let lacks = || format!("{} has no [intercept] table; add one", self.file.display());
        Ok(settings.intercept.with_context(lacks)?.ruleset(&ordered.unwrap_or_default()))
    }
}

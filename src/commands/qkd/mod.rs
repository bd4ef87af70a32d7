mod simulate;
mod status;

use std::path::Path;

use anyhow::Result;
use clap::Subcommand;

#[derive(Subcommand)]
pub(crate) enum QkdCommand {
    /// Check a key manager's connection and stock, without using a key
    Status(Box<status::Status>),
    /// Run a pair of key managers for trials; they give no quantum security
    Simulate(simulate::Simulate),
}

impl QkdCommand {
    pub(crate) fn execute(self, home: Option<&Path>) -> Result<()> {
        match self {
            Self::Status(status) => status.execute(),
            Self::Simulate(simulate) => simulate.execute(home),
        }
    }
}

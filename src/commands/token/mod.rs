//! `qshield token`.

#[cfg(target_os = "linux")]
mod bearer;
mod jwt;

use std::path::Path;

use anyhow::Result;
use clap::Subcommand;

#[derive(Subcommand)]
pub(crate) enum TokenCommand {
    /// Make a JSON Web Token, signed with ML-DSA
    Sign(jwt::Sign),
    /// Check a JSON Web Token's signature, expiry, issuer and audience, and print its claims
    Verify(jwt::Verify),
    #[cfg(target_os = "linux")]
    #[command(flatten)]
    Bearer(bearer::BearerCommand),
}

impl TokenCommand {
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub(crate) fn execute(self, home: Option<&Path>) -> Result<()> {
        match self {
            Self::Sign(sign) => sign.execute(),
            Self::Verify(verify) => verify.execute(),
            #[cfg(target_os = "linux")]
            Self::Bearer(command) => command.execute(home),
        }
    }
}

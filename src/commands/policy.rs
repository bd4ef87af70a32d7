use anyhow::Result;
use clap::Subcommand;
use qshield_tls::{Policy, PolicySource, Suite};
use serde_json::{Value, json};

use crate::support::output::Output;

#[derive(Subcommand)]
pub(crate) enum PolicyCommand {
    /// List the built-in policies
    List(Output),
    /// Show all that a policy accepts
    Show {
        /// A built-in policy's name, or a policy file
        #[arg(value_name = "NAME|FILE")]
        policy: PolicySource,
        #[command(flatten)]
        output: Output,
    },
}

impl PolicyCommand {
    pub(crate) fn execute(self) -> Result<()> {
        match self {
            Self::List(output) => {
                let policies = Policy::built_in();
                let rows = policies.iter().map(|policy| [policy.name(), policy.summary()]);
                let rows = [["POLICY", "ACCEPTS"]]
                    .into_iter()
                    .chain(rows)
                    .map(|row| row.map(str::to_owned));
                output.print(
                    rows,
                    json!({ "policies": policies.iter().map(describe).collect::<Vec<_>>() }),
                )
            }
            Self::Show { policy, output } => output.print_fields(describe(&policy.load()?)),
        }
    }
}

fn describe(policy: &Policy) -> Value {
    json!({
        "name": policy.name(),
        "summary": policy.summary(),
        "key_exchange": policy.key_exchange().iter().map(|group| group.name()).collect::<Vec<_>>(),
        "secondary_key_exchange": policy.secondary_key_exchange().map(|group| group.name()),
        "signatures": policy.signatures().iter().map(|key| key.name()).collect::<Vec<_>>(),
        "cipher_suites": policy.cipher_suites().map(Suite::name).collect::<Vec<_>>(),
        "min_version": policy.min_version().name(),
        "drain": humantime::format_duration(policy.drain()).to_string(),
        "max_session_age": humantime::format_duration(policy.max_session_age()).to_string(),
        "enforces_quantum_safe_key_exchange": policy.enforces_quantum_safe_key_exchange(),
        "enforces_quantum_safe_authentication": policy.enforces_quantum_safe_authentication(),
    })
}

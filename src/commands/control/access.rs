//! Granting and revoking the use of the dashboard and the API.

use std::time::Duration;

use anyhow::Result;
use clap::{Args, ValueEnum};
use qshield_agent::Client;
use qshield_pki::Label;
use qshield_proxy::settings;
use serde_json::{Value, json};

use super::rows;
use crate::support::output::{Output, plain};

#[derive(Args)]
pub(super) struct Grant {
    /// Who it is for, as the audit log will name them
    #[arg(long)]
    name: Label,
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    role: Role,
    /// How long the token works, at most 366d
    #[arg(long, value_name = "TIME", default_value = "90d", value_parser = settings::timeout)]
    valid: Duration,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum Role {
    /// The dashboard, previews, evidence, and all else that changes nothing
    #[default]
    ReadOnly,
    /// Everything
    #[value(alias = "admin")]
    Administrator,
    /// Only `scan --send`
    Scanner,
}

#[derive(Args)]
pub(super) struct Revoke {
    name: Label,
    #[command(flatten)]
    output: Output,
}

impl Grant {
    pub(super) fn execute(self, client: &mut Client) -> Result<()> {
        let role = self.role.to_possible_value().map(|role| role.get_name().to_owned());
        let expires = humantime::format_duration(self.valid).to_string();
        let granted = client.call(
            "POST",
            "/v1/grants",
            &json!({ "name": self.name.as_str(), "role": role, "expires": expires }),
        )?;
        self.output.print([[plain(&granted["token"])]], granted)
    }
}

impl Revoke {
    pub(super) fn execute(self, client: &mut Client) -> Result<()> {
        let done = client.call("DELETE", &format!("/v1/grants/{}", self.name), &Value::Null)?;
        self.output.print([[format!("revoked {}", self.name)]], done)
    }
}

pub(super) fn list(client: &mut Client, output: &Output) -> Result<()> {
    let all = client.get("/v1/grants")?;
    output.print(
        rows(&all["grants"], [("NAME", "name"), ("ROLE", "role"), ("UNTIL", "expires")]),
        all,
    )
}

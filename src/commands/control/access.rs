//! Granting and revoking the use of the dashboard and the API.

use std::time::Duration;

use anyhow::Result;
use clap::{Args, ValueEnum};
use qshield_agent::Client;
use qshield_base::text::printable;
use qshield_fleet::api::{self, GrantRequest};
use qshield_fleet::names::{describe, name_pattern};
use qshield_fleet::{label, labels};
use qshield_pki::Label;
use qshield_proxy::settings;

use super::table::{cells, print, table};
use crate::support::output::Output;

#[derive(Args)]
pub(super) struct Grant {
    /// Who it is for, as the audit log will name them
    #[arg(long)]
    name: Label,
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    role: Role,
    /// For an enroller: a name that it may invite, or *.DOMAIN
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = name_pattern, required_if_eq("role", "enroller"))]
    may_invite: Vec<String>,
    /// For an enroller: a label that all its invites have. It can give no others
    #[arg(long, value_name = "K=V", value_delimiter = ',', value_parser = label, requires = "may_invite")]
    label: Vec<(String, String)>,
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
    /// Only `control invite`, for the names in --may-invite
    Enroller,
}

#[derive(Args)]
pub(super) struct Revoke {
    name: Label,
    #[command(flatten)]
    output: Output,
}

impl Grant {
    pub(super) async fn execute(self, client: &mut Client) -> Result<()> {
        let role = match self.role {
            Role::ReadOnly => api::Role::ReadOnly,
            Role::Administrator => api::Role::Administrator,
            Role::Scanner => api::Role::Scanner,
            Role::Enroller => api::Role::Enroller,
        };
        let expires = Some(humantime::format_duration(self.valid).to_string());
        let (name, labels) =
            (self.name.to_string(), labels(self.label).map_err(anyhow::Error::msg)?);
        let grant = client
            .grant(&GrantRequest { name, role, expires, names: self.may_invite, labels })
            .await?;
        print(&self.output, grant.token.clone(), grant)
    }
}

impl Revoke {
    pub(super) async fn execute(self, client: &mut Client) -> Result<()> {
        let revoked = client.revoke(&self.name).await?;
        if !revoked.open_join_tokens.is_empty() {
            eprintln!(
                "note: the join tokens that it created still work; to revoke them and their replicas, run `qshield control remove --join-token {}`",
                printable(&revoked.open_join_tokens.join(","))
            );
        }
        print(&self.output, [format!("revoked {}", self.name)], revoked)
    }
}

pub(super) async fn list(client: &mut Client, output: &Output) -> Result<()> {
    let all = client.grants().await?;
    print(
        output,
        table(&all.grants, ["NAME", "ROLE", "UNTIL", "MAY INVITE", "LABELS"], |one| {
            cells![
                one.name,
                one.role,
                one.expires,
                one.scope.names.join(","),
                describe(&one.scope.labels)
            ]
        }),
        all,
    )
}

//! Inviting, listing and removing nodes.

use std::time::Duration;

use anyhow::Result;
use clap::Args;
use qshield_agent::Client;
use qshield_base::text::printable;
use qshield_fleet::api::{InviteRequest, RemoveRequest};
use qshield_fleet::names::describe;
use qshield_fleet::{label, labels};
use qshield_proxy::settings;

use super::follow::Follow;
use super::table::{cells, or_dash, print, table, yes_no};
use crate::support::output::Output;

#[derive(Args)]
pub(super) struct Invite {
    /// The node's DNS name, which its certificates will carry
    #[arg(long)]
    name: String,
    /// A label to pick it by; `tenant` and `service` also group its traffic
    #[arg(long, value_name = "K=V", value_delimiter = ',', value_parser = label)]
    label: Vec<(String, String)>,
    /// How long the token works, at most 30d
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = settings::timeout)]
    valid: Duration,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
pub(super) struct Remove {
    #[arg(value_name = "NAME", required = true)]
    names: Vec<String>,
    #[command(flatten)]
    follow: Follow,
    #[command(flatten)]
    output: Output,
}

impl Invite {
    pub(super) async fn execute(self, client: &mut Client) -> Result<()> {
        let labels = labels(self.label).map_err(anyhow::Error::msg)?;
        let expires = Some(humantime::format_duration(self.valid).to_string());
        let invite = client.invite(&InviteRequest { name: self.name, labels, expires }).await?;
        print(&self.output, invite.token.clone(), invite)
    }
}

impl Remove {
    pub(super) async fn execute(self, client: &mut Client) -> Result<()> {
        let removal = client.remove(&RemoveRequest { names: self.names }).await?;
        let mut answer = serde_json::to_value(&removal)?;
        if !removal.removed.is_empty() {
            let unconfirmed = self.follow.until_revoked(client, removal.revision).await?;
            if !unconfirmed.is_empty() {
                eprintln!(
                    "warning: these nodes still trust it until they confirm: {}",
                    printable(&unconfirmed.join(", "))
                );
            }
            answer["unconfirmed"] = unconfirmed.into();
        }
        let removed = removal.removed.iter().map(|name| format!("removed {name}"));
        let withdrawn =
            removal.withdrawn.iter().map(|name| format!("withdrew the invite of {name}"));
        print(&self.output, removed.chain(withdrawn), answer)
    }
}

pub(super) async fn list(client: &mut Client, output: &Output) -> Result<()> {
    let all = client.nodes().await?;
    let headings = [
        "NODE",
        "ONLINE",
        "REVISION",
        "CURRENT",
        "POLICY",
        "CERTIFICATE UNTIL",
        "RESENT",
        "STALLS",
        "LABELS",
    ];
    let mut lines = table(&all.nodes, headings, |node| {
        cells![
            node.name,
            yes_no(node.online),
            or_dash(&node.revision),
            yes_no(node.current),
            node.policy,
            node.certificate_expires,
            node.retransmissions,
            node.handshake_stalls,
            describe(&node.labels)
        ]
    });
    lines.extend(
        all.nodes
            .iter()
            .filter_map(|node| Some(format!("{} refused {}", node.name, node.refusal.as_ref()?))),
    );
    if !all.invites.is_empty() {
        lines.push(String::new());
        lines.extend(table(&all.invites, ["INVITED", "UNTIL", "LABELS"], |one| {
            cells![one.name, one.expires, describe(&one.labels)]
        }));
    }
    print(output, lines, all)
}

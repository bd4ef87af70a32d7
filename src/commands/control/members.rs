//! Inviting, listing and removing nodes.

use std::collections::HashSet;
use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use qshield_agent::Client;
use qshield_base::text::printable;
use qshield_fleet::api::{InviteRequest, RemoveRequest};
use qshield_fleet::names::describe;
use qshield_fleet::{label, labels};
use qshield_proxy::settings::{self, IpNet};

use super::follow::Follow;
use super::table::{cells, or_dash, print, table, yes_no};
use crate::support::output::Output;

#[derive(Args)]
pub(super) struct Invite {
    /// The node's or service's DNS name, which its certificates will carry
    #[arg(long)]
    name: String,
    /// A label to pick it by; `tenant` and `service` also group its traffic
    #[arg(long, value_name = "K=V", value_delimiter = ',', value_parser = label)]
    label: Vec<(String, String)>,
    /// How long the token works, at most 30d
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = settings::timeout)]
    valid: Duration,
    /// Make a join token that many processes can use. Each becomes a replica of the service, and needs no disk
    #[arg(long)]
    replicas: bool,
    /// How many replicas may enrol with it in all, restarts included [default: any number]
    #[arg(long, value_name = "N", requires = "replicas")]
    max_uses: Option<NonZeroU32>,
    /// Where replicas may enrol from, as the control plane sees them [default: anywhere]
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = qshield_base::network::parse, requires = "replicas")]
    network: Vec<IpNet>,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
pub(super) struct Remove {
    /// A node, a service with all its replicas and join tokens, or one replica as NAME/INSTANCE
    #[arg(value_name = "NAME", required_unless_present = "join_token")]
    names: Vec<String>,
    /// A join token, and every replica that enrolled with it. Give its ID from `control nodes`, or the token
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    join_token: Vec<String>,
    /// Only stop the join token from enrolling more
    #[arg(long, requires = "join_token", conflicts_with = "names")]
    keep_replicas: bool,
    #[command(flatten)]
    follow: Follow,
    #[command(flatten)]
    output: Output,
}

impl Invite {
    pub(super) async fn execute(self, client: &mut Client) -> Result<()> {
        let labels = labels(self.label).map_err(anyhow::Error::msg)?;
        let expires = Some(humantime::format_duration(self.valid).to_string());
        let Self { name, replicas, max_uses, network: networks, .. } = self;
        let invite = client
            .invite(&InviteRequest { name, labels, expires, replicas, max_uses, networks })
            .await?;
        if let Some(id) = &invite.id {
            eprintln!(
                "the join token {} enrols replicas, restarted ones too, until {}",
                printable(id),
                printable(&invite.expires)
            );
        }
        print(&self.output, invite.token.clone(), invite)
    }
}

impl Remove {
    pub(super) async fn execute(self, client: &mut Client) -> Result<()> {
        let request = RemoveRequest {
            names: self.names,
            join_tokens: self.join_token,
            keep_replicas: self.keep_replicas,
        };
        let removal = client.remove(&request).await?;
        let mut answer = serde_json::to_value(&removal)?;
        removal.unseen.iter().for_each(|note| eprintln!("note: {}", printable(note)));
        if !removal.removed.is_empty() {
            let unconfirmed = self.follow.until_nodes_have(client, removal.revision).await?;
            if !unconfirmed.is_empty() {
                eprintln!(
                    "warning: these nodes still trust it until they confirm: {}",
                    printable(&unconfirmed.join(", "))
                );
            }
            answer["unconfirmed"] = unconfirmed.into();
        }
        let removed = removal.removed.iter().map(|name| format!("removed {name}"));
        let withdrawn = removal.withdrawn.iter().map(|name| match name.contains(' ') {
            true => format!("withdrew {name}"),
            false => format!("withdrew the invite of {name}"),
        });
        print(&self.output, removed.chain(withdrawn), answer)
    }
}

pub(super) async fn list(client: &mut Client, output: &Output) -> Result<()> {
    let mut all = client.nodes().await?;
    all.join_tokens
        .sort_by(|one, other| (&one.name, &one.expires).cmp(&(&other.name, &other.expires)));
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
    let services: HashSet<&str> = all.join_tokens.iter().map(|token| token.name.as_str()).collect();
    let mut lines = table(&all.nodes, headings, |node| {
        // Beside replicas of its name, this is how to remove it alone.
        let name = match services.contains(node.name.as_str()) {
            true => format!("{}/{} (single)", node.name, node.instance),
            false => node.name.clone(),
        };
        cells![
            name,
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
    lines.extend(
        all.nodes
            .iter()
            .filter_map(|node| Some(format!("{}: {}", node.name, node.conflict.as_ref()?))),
    );
    if !all.invites.is_empty() {
        lines.push(String::new());
        lines.extend(table(&all.invites, ["INVITED", "UNTIL", "LABELS"], |one| {
            cells![one.name, one.expires, describe(&one.labels)]
        }));
    }
    if !all.join_tokens.is_empty() {
        lines.push(String::new());
        let headings = [
            "JOIN TOKEN",
            "SERVICE",
            "OPEN",
            "UNTIL",
            "USES",
            "REPLICAS",
            "NETWORKS",
            "CREATED BY",
            "LABELS",
        ];
        lines.extend(table(&all.join_tokens, headings, |one| {
            let uses =
                one.max_uses.map_or(one.uses.to_string(), |most| format!("{} of {most}", one.uses));
            let replicas =
                all.nodes.iter().filter(|node| node.join_token.as_ref() == Some(&one.id)).count();
            let networks = Vec::from_iter(one.networks.iter().map(IpNet::to_string)).join(",");
            let networks = if networks.is_empty() { "any" } else { &networks };
            cells![
                one.id,
                one.name,
                yes_no(one.open),
                one.expires,
                uses,
                replicas,
                networks,
                one.created_by,
                describe(&one.labels)
            ]
        }));
    }
    print(output, lines, all)
}

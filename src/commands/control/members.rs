//! Inviting, listing and removing nodes.

use std::time::Duration;

use anyhow::Result;
use clap::Args;
use qshield_agent::Client;
use qshield_base::text::printable;
use qshield_fleet::{label, labels};
use qshield_proxy::settings;
use serde_json::json;

use super::follow::Follow;
use super::{items, lines, print_lines};
use crate::support::output::{Output, plain};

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
    pub(super) fn execute(self, client: &mut Client) -> Result<()> {
        let labels = labels(self.label).map_err(anyhow::Error::msg)?;
        let body = json!({ "name": self.name, "labels": labels, "expires": humantime::format_duration(self.valid).to_string() });
        let invited = client.call("POST", "/v1/invites", &body)?;
        self.output.print([[plain(&invited["token"])]], invited)
    }
}

impl Remove {
    pub(super) fn execute(self, client: &mut Client) -> Result<()> {
        let mut done = client.call("POST", "/v1/remove", &json!({ "names": self.names }))?;
        let said = [("removed", "removed"), ("withdrawn", "withdrew the invite of")].into_iter();
        let said = said
            .flat_map(|(list, what)| {
                items(&done[list]).map(move |name| format!("{what} {}", plain(name)))
            })
            .collect();
        if items(&done["removed"]).next().is_some() {
            let unconfirmed = self.follow.until_revoked(client, &done["revision"])?;
            if !unconfirmed.is_empty() {
                eprintln!(
                    "warning: these nodes still trust it until they confirm: {}",
                    printable(&unconfirmed.join(", "))
                );
            }
            done["unconfirmed"] = unconfirmed.into();
        }
        print_lines(&self.output, said, done)
    }
}

pub(super) fn list(client: &mut Client, output: &Output) -> Result<()> {
    let all = client.get("/v1/nodes")?;
    let mut said = lines(
        &all["nodes"],
        [
            ("NODE", "name"),
            ("ONLINE", "online"),
            ("REVISION", "revision"),
            ("CURRENT", "current"),
            ("POLICY", "policy"),
            ("CERTIFICATE UNTIL", "certificate_expires"),
            ("RESENT", "retransmissions"),
            ("STALLS", "handshake_stalls"),
            ("LABELS", "labels"),
        ],
    );
    let refusing = items(&all["nodes"]).filter(|node| !node["refusal"].is_null());
    said.extend(
        refusing
            .map(|node| format!("{} refused {}", plain(&node["name"]), plain(&node["refusal"]))),
    );
    if items(&all["invites"]).next().is_some() {
        said.push(String::new());
        said.extend(lines(
            &all["invites"],
            [("INVITED", "name"), ("UNTIL", "expires"), ("LABELS", "labels")],
        ));
    }
    print_lines(output, said, all)
}

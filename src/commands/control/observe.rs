//! The commands that show a fleet's state.

use std::time::Duration;

use anyhow::Result;
use clap::{ArgGroup, Args};
use qshield_agent::Client;
use qshield_fleet::api::{self, ServiceTraffic, TargetRequest, TenantFindings, TenantTraffic};
use qshield_fleet::keys::Phase;
use qshield_pki::Label;
use serde_json::json;

use super::follow;
use super::period::Period;
use super::table::{cells, or_dash, print, table};
use crate::support::output::{Output, print_text};

#[derive(Args)]
pub(super) struct History {
    /// How many to list, newest first; at most 200
    #[arg(long, value_name = "N", default_value_t = 50)]
    limit: u32,
    /// Only those below this number
    #[arg(long, value_name = "REVISION")]
    before: Option<u32>,
    #[command(flatten)]
    output: Output,
}

/// The last day's, unless a period is given
#[derive(Args)]
pub(super) struct Traffic {
    #[command(flatten)]
    period: Period,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
#[command(group(ArgGroup::new("share").multiple(true)))]
pub(super) struct Target {
    /// [default: every tenant that has no target of its own]
    #[arg(long, value_name = "NAME", requires = "share")]
    tenant: Option<Label>,
    /// The least share with a quantum-safe key exchange; 100 at first
    #[arg(long, value_name = "PERCENT", group = "share", value_parser = percent)]
    key_exchange: Option<f64>,
    /// The least share with quantum-safe authentication; 0 at first
    #[arg(long, value_name = "PERCENT", group = "share", value_parser = percent)]
    authentication: Option<f64>,
    #[command(flatten)]
    output: Output,
}

impl History {
    pub(super) async fn execute(self, client: &mut Client) -> Result<()> {
        let all = client.history(self.limit, self.before).await?;
        let lines =
            table(&all.revisions, ["REVISION", "TIME", "BY", "ACTION", "STATE", "WHAT"], |one| {
                cells![one.revision, one.time, one.actor, one.action, one.state, one.summary]
            });
        print(&self.output, lines, all)
    }
}

#[derive(Args)]
pub(super) struct Inventory {
    /// Only this tenant's
    #[arg(long, value_name = "NAME")]
    tenant: Option<qshield_pki::Label>,
    /// How many findings the JSON has, the worst first
    #[arg(long, value_name = "N", default_value_t = api::Inventory::DEFAULT_LIMIT)]
    limit: u32,
    #[command(flatten)]
    output: Output,
}

impl Inventory {
    /// With the largest findings, this is 4 MiB.
    const PAGE: u32 = 128;

    pub(super) async fn execute(self, client: &mut Client) -> Result<()> {
        let found = client.inventory(self.tenant.as_ref(), None, 0).await?;
        if self.output.is_json() {
            return self.print_json(client, &found.tenants).await;
        }
        let headings =
            ["TENANT", "FINDINGS", "CRITICAL", "CLEARTEXT", "CLASSICAL", "UNKNOWN", "QUANTUM-SAFE"];
        let lines = table(&found.tenants, headings, |one| {
            cells![
                one.tenant,
                one.findings,
                one.critical,
                one.cleartext,
                one.classical,
                one.unknown,
                one.quantum_safe
            ]
        });
        print_text(&(lines.join("\n") + "\n"))
    }

    /// Prints each page as it comes, since all of them may not fit in memory.
    async fn print_json(&self, client: &mut Client, tenants: &[TenantFindings]) -> Result<()> {
        let start = json!({ "schema": 1, "tenants": tenants, "warnings": api::Inventory::warnings(tenants, self.limit) });
        print_text(&format!(
            "{},\n  \"findings\": [",
            format!("{start:#}").trim_end_matches(['}', '\n'])
        ))?;
        let (mut after, mut left, mut separator) = (None, self.limit, "");
        while left > 0 {
            let page = client
                .inventory(self.tenant.as_ref(), after.as_deref(), left.min(Self::PAGE))
                .await?;
            let mut text = String::new();
            for finding in &page.findings {
                let lines = format!("\n{}", serde_json::to_string_pretty(finding)?);
                text.extend([
                    std::mem::replace(&mut separator, ","),
                    &lines.replace('\n', "\n    "),
                ]);
            }
            print_text(&text)?;
            left = if page.next.is_some() { left.saturating_sub(Self::PAGE) } else { 0 };
            after = page.next;
        }
        print_text("\n  ]\n}\n")
    }
}

impl Traffic {
    pub(super) async fn execute(self, client: &mut Client) -> Result<()> {
        let found = client.traffic(&self.period.query()).await?;
        let headings = ["SERVICE", "TENANT", "FAILURES", "TIMEOUTS", "DOWNGRADES", "NEGOTIATED"];
        let mut lines = table(
            &found.services,
            headings,
            |ServiceTraffic { service, tenant, totals, negotiated }| {
                let each = negotiated.iter().map(|one| {
                    format!("{} + {} ({})", one.key_exchange, one.signature, one.connections)
                });
                let negotiated = Vec::from_iter(each).join(", ");
                cells![
                    service,
                    tenant,
                    totals.failures,
                    totals.timeouts,
                    totals.downgrades,
                    negotiated
                ]
            },
        );
        lines.push(String::new());
        lines.extend(tenants(&found.tenants));
        if !found.silent_nodes.is_empty() {
            lines.push(format!(
                "the latest counts are missing from {}",
                found.silent_nodes.join(", ")
            ));
        }
        print(&self.output, lines, found)
    }
}

impl Target {
    pub(super) async fn execute(self, client: &mut Client) -> Result<()> {
        let Self { tenant, key_exchange, authentication, output } = self;
        let all = match key_exchange.or(authentication) {
            Some(_) => {
                client
                    .set_target(tenant.as_ref(), &TargetRequest { key_exchange, authentication })
                    .await?
            }
            None => client.targets().await?,
        };
        let lines = table(&all.targets, ["TENANT", "KEY EXCHANGE %", "AUTHENTICATION %"], |one| {
            cells![one.tenant, share(one.key_exchange), share(one.authentication)]
        });
        print(&output, lines, all)
    }
}

pub(super) async fn status(client: &mut Client, output: &Output) -> Result<()> {
    let (state, alerts) = (client.rollout(Duration::ZERO).await?, client.alerts().await?.alerts);
    let stage = if state.finished { "in force" } else { follow::describe_step(state.step) };
    let mut lines = vec![
        format!("revision {}: {}", state.revision, state.policy),
        format!("{stage}; {} of {} affected nodes have confirmed", state.confirmed, state.nodes),
    ];
    if !state.waiting.is_empty() {
        lines.push(format!("not confirmed by {}", follow::waiting(&state)));
    }
    let keys = client.keys().await?;
    if keys.phase != Phase::Done {
        lines.push(format!(
            "a key rotation stands at {}; `qshield control rotate-keys` goes on with it",
            keys.phase.describe()
        ));
    }
    lines.extend(alerts.iter().map(|alert| format!("alert at {}: {}", alert.time, alert.message)));
    let mut answer = serde_json::to_value(state)?;
    answer["alerts"] = serde_json::to_value(alerts)?;
    print(output, lines, answer)
}

pub(super) fn tenants(tenants: &[TenantTraffic]) -> Vec<String> {
    let headings = [
        "TENANT",
        "CONNECTIONS",
        "SAFE KEY EXCHANGE %",
        "TARGET",
        "SAFE AUTHENTICATION %",
        "TARGET",
    ];
    table(tenants, headings, |one| {
        let [a, b] = [&one.key_exchange, &one.authentication]
            .map(|measure| [or_dash(&measure.share.map(share)), share(measure.target)]);
        cells![one.tenant, one.totals.connections, a[0], a[1], b[0], b[1]]
    })
}

/// With a decimal point, as in the JSON.
fn share(percent: f64) -> String {
    format!("{percent:?}")
}

fn percent(text: &str) -> Result<f64, &'static str> {
    let share = text.trim_end_matches('%').parse().ok();
    share
        .filter(|share| (0.0..=100.0).contains(share))
        .ok_or("give a percentage from 0 to 100, such as 99.9")
}

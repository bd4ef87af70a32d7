//! The commands that show how a fleet stands.

use anyhow::Result;
use clap::{ArgGroup, Args};
use qshield_agent::Client;
use qshield_pki::Label;
use serde_json::{Value, json};

use super::period::Period;
use super::{follow, items, lines, print_lines, rows};
use crate::support::output::{Output, plain};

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
    pub(super) fn execute(self, client: &mut Client) -> Result<()> {
        let before = self.before.map(|number| format!("&before={number}")).unwrap_or_default();
        let all = client.get(&format!("/v1/history?limit={}{before}", self.limit))?;
        let columns = [
            ("REVISION", "revision"),
            ("TIME", "time"),
            ("BY", "actor"),
            ("ACTION", "action"),
            ("STATE", "state"),
            ("WHAT", "summary"),
        ];
        self.output.print(rows(&all["revisions"], columns), all)
    }
}

#[derive(Args)]
pub(super) struct Inventory {
    /// Only this tenant's
    #[arg(long, value_name = "NAME")]
    tenant: Option<qshield_pki::Label>,
    #[command(flatten)]
    output: Output,
}

impl Inventory {
    pub(super) fn execute(self, client: &mut Client) -> Result<()> {
        let query = self.tenant.map(|tenant| format!("?tenant={tenant}")).unwrap_or_default();
        let found = client.get(&format!("/v1/findings{query}"))?;
        let columns = [
            ("TENANT", "tenant"),
            ("FINDINGS", "findings"),
            ("CRITICAL", "critical"),
            ("CLEARTEXT", "cleartext"),
            ("CLASSICAL", "classical"),
            ("UNKNOWN", "unknown"),
            ("QUANTUM-SAFE", "quantum_safe"),
        ];
        self.output.print(rows(&found["tenants"], columns), found)
    }
}

impl Traffic {
    pub(super) fn execute(self, client: &mut Client) -> Result<()> {
        let found = client.get(&format!("/v1/traffic?{}", self.period.query()))?;
        let mut services = found["services"].clone();
        for service in services.as_array_mut().into_iter().flatten() {
            let each = items(&service["negotiated"]).map(|one| {
                format!(
                    "{} + {} ({})",
                    plain(&one["key_exchange"]),
                    plain(&one["signature"]),
                    one["connections"]
                )
            });
            service["negotiated"] = each.collect();
        }
        let columns = [
            ("SERVICE", "service"),
            ("TENANT", "tenant"),
            ("FAILURES", "failures"),
            ("TIMEOUTS", "timeouts"),
            ("DOWNGRADES", "downgrades"),
            ("NEGOTIATED", "negotiated"),
        ];
        let mut said =
            [lines(&services, columns), vec![String::new()], tenants(&found["tenants"])].concat();
        if items(&found["silent_nodes"]).next().is_some() {
            said.push(format!(
                "the latest counts are missing from {}",
                plain(&found["silent_nodes"])
            ));
        }
        print_lines(&self.output, said, found)
    }
}

impl Target {
    pub(super) fn execute(self, client: &mut Client) -> Result<()> {
        let all = if self.key_exchange.or(self.authentication).is_some() {
            let route = format!("/v1/targets/{}", self.tenant.as_ref().map_or("*", Label::as_str));
            client.call("PUT", &route, &json!({ "key_exchange": self.key_exchange, "authentication": self.authentication }))?
        } else {
            client.get("/v1/targets")?
        };
        let columns = [
            ("TENANT", "tenant"),
            ("KEY EXCHANGE %", "key_exchange"),
            ("AUTHENTICATION %", "authentication"),
        ];
        self.output.print(rows(&all["targets"], columns), all)
    }
}

pub(super) fn status(client: &mut Client, output: &Output) -> Result<()> {
    let mut state = client.get("/v1/rollout")?;
    state["alerts"] = client.get("/v1/alerts")?["alerts"].take();
    let stage =
        if state["finished"] == true { "in force" } else { follow::meaning(&state["step"]) };
    let mut said = vec![
        format!("revision {}: {}", state["revision"], plain(&state["policy"])),
        format!(
            "{stage}; {} of {} affected nodes have confirmed",
            state["confirmed"], state["nodes"]
        ),
    ];
    said.extend(
        Some(follow::waiting(&state))
            .filter(|names| !names.is_empty())
            .map(|names| format!("not confirmed by {names}")),
    );
    said.extend(
        items(&state["alerts"]).map(|alert| {
            format!("alert at {}: {}", plain(&alert["time"]), plain(&alert["message"]))
        }),
    );
    print_lines(output, said, state)
}

pub(super) fn tenants(list: &Value) -> Vec<String> {
    lines(
        list,
        [
            ("TENANT", "tenant"),
            ("CONNECTIONS", "connections"),
            ("SAFE KEY EXCHANGE %", "/key_exchange/share"),
            ("TARGET", "/key_exchange/target"),
            ("SAFE AUTHENTICATION %", "/authentication/share"),
            ("TARGET", "/authentication/target"),
        ],
    )
}

fn percent(text: &str) -> Result<f64, &'static str> {
    let share = text.trim_end_matches('%').parse().ok();
    share
        .filter(|share| (0.0..=100.0).contains(share))
        .ok_or("give a percentage from 0 to 100, such as 99.9")
}

//! Listing, protecting and unprotecting the flows between nodes.

use anyhow::{Result, ensure};
use clap::Args;
use qshield_agent::Client;
use qshield_fleet::api::{FlowState, FlowSummary, FlowsChanged, ProtectRequest, UnprotectRequest};
use qshield_fleet::revision::Step;
use serde_json::json;

use super::follow::{self, Follow};
use super::table::{cells, or_dash, print, table};
use crate::support::output::{Output, plain};

#[derive(Args)]
pub(super) struct Choice {
    /// From `qshield control flows`
    #[arg(value_name = "ID", required = true)]
    ids: Vec<String>,
    #[command(flatten)]
    follow: Follow,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
pub(super) struct Unprotect {
    /// Go on without the nodes that don't confirm
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    choice: Choice,
}

impl Choice {
    pub(super) async fn protect(self, client: &mut Client) -> Result<()> {
        let begun = client.protect(&ProtectRequest { ids: self.ids.clone() }).await?;
        let side = |step| if step == Step::Require { "outbound side" } else { "inbound side" };
        self.finish(client, begun, side, "or undo it with `unprotect --force`").await
    }

    async fn finish(
        self,
        client: &mut Client,
        begun: FlowsChanged,
        side: fn(Step) -> &'static str,
        way_out: &str,
    ) -> Result<()> {
        let state = self.follow.until_done(client, begun.rollout, side).await?;
        let mut flows = client.flows().await?.flows;
        flows.retain(|flow| self.ids.iter().any(|id| id.trim().eq_ignore_ascii_case(&flow.id)));
        let mut answer = serde_json::to_value(&state)?;
        (answer["changed"], answer["flows"]) =
            (begun.changed.into(), serde_json::to_value(&flows)?);
        print(&self.output, describe(&flows), answer)?;
        ensure!(
            state.finished,
            "stopped for {}; it goes on by itself once they confirm, {way_out}",
            follow::waiting(&state)
        );
        ensure!(
            flows.iter().all(|flow| flow.state != FlowState::Unconfirmed),
            "it is ordered, and not every flow is known to be protected"
        );
        Ok(())
    }
}

impl Unprotect {
    pub(super) async fn execute(self, client: &mut Client) -> Result<()> {
        let begun = client
            .unprotect(&UnprotectRequest { ids: self.choice.ids.clone(), force: self.force })
            .await?;
        let side = |step| if step == Step::Require { "inbound side" } else { "outbound side" };
        self.choice.finish(client, begun, side, "or repeat it with --force").await
    }
}

pub(super) async fn list(client: &mut Client, output: &Output) -> Result<()> {
    let all = client.flows().await?;
    let mut lines = describe(&all.flows);
    if all.flows.is_empty() {
        lines = vec![
            "No flow between two nodes is flagged. `qshield scan live --send` looks for them."
                .to_owned(),
        ];
    } else if all
        .flows
        .iter()
        .any(|flow| flow.state == FlowState::Proposed && flow.command.is_none())
    {
        lines.push(
            "Approve one with `qshield control protect ID`. Its open connections are reset, and its client gets past the server's own filter for that port."
                .to_owned(),
        );
    }
    print(output, lines, all)
}

fn describe(flows: &[FlowSummary]) -> Vec<String> {
    let headings =
        ["ID", "STATE", "CLIENT", "FROM", "SERVER", "ADDRESS", "PROTOCOL", "FLAGGED FOR"];
    let mut lines =
        table(flows, headings, |FlowSummary { id, flow, state, from, finding, .. }| {
            let (state, from) = (plain(&json!(state)), plain(&json!(from)));
            cells![
                id,
                state,
                flow.client,
                from,
                flow.server,
                flow.address,
                or_dash(&finding.protocol),
                or_dash(&finding.reason)
            ]
        });
    lines.extend(flows.iter().filter_map(|flow| {
        Some(format!("{}: {}", flow.id, flow.problem.as_ref().or(flow.command.as_ref())?))
    }));
    lines
}

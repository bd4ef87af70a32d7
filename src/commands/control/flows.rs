//! Listing, protecting and unprotecting the flows between nodes.

use anyhow::{Result, bail};
use clap::Args;
use qshield_agent::Client;
use serde_json::{Value, json};

use super::follow::{self, Follow};
use super::{items, lines, print_lines};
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
    pub(super) fn protect(self, client: &mut Client) -> Result<()> {
        let begun = client.call("POST", "/v1/protect", &json!({ "ids": self.ids }))?;
        let side = |step: &Value| if step == "require" { "outbound side" } else { "inbound side" };
        self.finish(client, &begun, side, "or undo it with `unprotect --force`")
    }

    fn finish(
        self,
        client: &mut Client,
        begun: &Value,
        side: fn(&Value) -> &'static str,
        way_out: &str,
    ) -> Result<()> {
        let mut state = self.follow.until_done(client, &begun["rollout"], side)?;
        let mut flows = client.get("/v1/flows")?["flows"].take();
        let is_picked =
            |flow: &Value| self.ids.iter().any(|id| flow["id"] == id.trim().to_ascii_lowercase());
        flows = items(&flows).filter(|flow| is_picked(flow)).cloned().collect();
        let (said, waiting) = (describe(&flows), follow::waiting(&state));
        let is_finished = state["finished"] == true;
        let is_unconfirmed = items(&flows).any(|flow| flow["state"] == "unconfirmed");
        (state["changed"], state["flows"]) = (begun["changed"].clone(), flows);
        print_lines(&self.output, said, state)?;
        if !is_finished {
            bail!("stopped for {waiting}; it goes on by itself once they confirm, {way_out}");
        } else if is_unconfirmed {
            bail!("it is ordered, and not every flow is known to be protected");
        }
        Ok(())
    }
}

impl Unprotect {
    pub(super) fn execute(self, client: &mut Client) -> Result<()> {
        let body = json!({ "ids": self.choice.ids, "force": self.force });
        let begun = client.call("POST", "/v1/unprotect", &body)?;
        let side = |step: &Value| if step == "require" { "inbound side" } else { "outbound side" };
        self.choice.finish(client, &begun, side, "or repeat it with --force")
    }
}

pub(super) fn list(client: &mut Client, output: &Output) -> Result<()> {
    let all = client.get("/v1/flows")?;
    let mut said = describe(&all["flows"]);
    if items(&all["flows"]).next().is_none() {
        said = vec![
            "No flow between two nodes is flagged. `qshield scan live --send` looks for them."
                .to_owned(),
        ];
    } else if items(&all["flows"]).any(|flow| flow["state"] == "proposed") {
        said.push(
            "Approve one with `qshield control protect ID`. Its open connections are reset, and its client gets past the server's own filter for that port."
                .to_owned(),
        );
    }
    print_lines(output, said, all)
}

fn describe(flows: &Value) -> Vec<String> {
    let columns = [
        ("ID", "id"),
        ("STATE", "state"),
        ("CLIENT", "client"),
        ("FROM", "from"),
        ("SERVER", "server"),
        ("ADDRESS", "address"),
        ("PROTOCOL", "protocol"),
        ("FLAGGED FOR", "reason"),
    ];
    let troubled = items(flows).filter(|flow| !flow["problem"].is_null());
    let problems =
        troubled.map(|flow| format!("{}: {}", plain(&flow["id"]), plain(&flow["problem"])));
    lines(flows, columns).into_iter().chain(problems).collect()
}

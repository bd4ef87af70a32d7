//! Previewing, applying and rolling back a policy.

use anyhow::{Result, bail};
use clap::Args;
use qshield_agent::{Client, Rejected};
use qshield_base::text::printable;
use qshield_fleet::{label, labels};
use qshield_tls::PolicySource;
use serde_json::{Value, json};

use super::follow::{self, Follow};
use super::{items, lines, period, print_lines, rows};
use crate::support::output::{Output, plain};

#[derive(Args)]
struct Choice {
    /// One from `qshield policy list`, or a policy file
    #[arg(value_name = "POLICY")]
    policy: PolicySource,
    /// Only for the nodes that have all of these labels [default: the whole fleet]
    #[arg(long, value_name = "K=V", value_delimiter = ',', value_parser = label)]
    label: Vec<(String, String)>,
    /// Leave the nodes that were given a policy by label on that policy
    #[arg(long, conflicts_with = "label")]
    keep_label_rules: bool,
}

#[derive(Args)]
struct RolloutFlags {
    /// Go on even if that cuts off clients or servers that nodes have seen in the last 7 days
    #[arg(long)]
    cut_off: bool,
    /// Require it at once, and cut what doesn't comply; connections fail until all nodes have it
    #[arg(long)]
    now: bool,
    /// Go on without the nodes that don't confirm
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    follow: Follow,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
pub(super) struct Preview {
    #[command(flatten)]
    choice: Choice,
    /// Only the clients seen since this time, or for this long [default: 7d, all that is kept]
    #[arg(long, value_name = "TIME", value_parser = period::start)]
    since: Option<String>,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
pub(super) struct Apply {
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    flags: RolloutFlags,
}

#[derive(Args)]
pub(super) struct Rollback {
    /// Go back to the policies of this revision [default: those before the last apply that
    /// hasn't been rolled back]
    #[arg(long, value_name = "REVISION")]
    to: Option<u32>,
    #[command(flatten)]
    flags: RolloutFlags,
}

impl Choice {
    fn body(self) -> Result<Value> {
        let labels = labels(self.label).map_err(anyhow::Error::msg)?;
        Ok(
            json!({ "policy": self.policy.load()?, "labels": labels, "keep_label_rules": self.keep_label_rules }),
        )
    }
}

impl Preview {
    pub(super) fn execute(self, client: impl FnOnce() -> Result<Client>) -> Result<()> {
        let mut body = self.choice.body()?;
        body["since"] = self.since.into();
        let found = client()?.call("POST", "/v1/preview", &body)?;
        print_preview(&self.output, found)
    }
}

fn print_preview(output: &Output, found: Value) -> Result<()> {
    let count = |list: &str| items(&found[list]).count();
    let mut said = vec![
        format!("With {}:", plain(&found["policy"])),
        format!("nodes that would change: {}", found["affected_nodes"]),
        format!("clients that would be cut off: {}", count("clients")),
        format!("clients that would still be admitted: {}", found["admitted_clients"]),
    ];
    said.extend(ended_rules(&found).map(|rule| format!("label rule that would end: {rule}")));
    if count("nodes") > 0 {
        said.extend([String::new(), "Apply would be refused:".to_owned()]);
        said.extend(lines(&found["nodes"], [("NODE", "node"), ("WHY", "reason")]));
    }
    for (list, title) in [
        ("clients", "Clients that would be cut off:"),
        ("servers", "Servers that would be cut off unless they can do more:"),
    ] {
        if count(list) > 0 {
            said.extend([String::new(), title.to_owned()]);
            let columns = [
                ("PEER", "peer"),
                ("NODE", "node"),
                ("SNI", "sni"),
                ("SEEN", "connections"),
                ("LAST", "last_seen"),
                ("WHY", "reason"),
            ];
            said.extend(lines(&found[list], columns));
        }
    }
    if count("already_refused") > 0 {
        said.push(format!(
            "{} more are refused already; --format json lists them",
            count("already_refused")
        ));
    }
    said.extend([String::new(), "Not seen:".to_owned()]);
    said.extend(items(&found["unseen"]).map(|note| format!("- {}", plain(note))));
    print_lines(output, said, found)
}

/// Such as `compatible for tier=edge`.
fn ended_rules(answer: &Value) -> impl Iterator<Item = String> {
    let table = rows(&answer["ended_label_rules"], [("", "policy"), ("", "labels")]);
    table.into_iter().skip(1).map(|[policy, labels]| format!("{policy} for {labels}"))
}

impl Apply {
    pub(super) fn execute(self, client: impl FnOnce() -> Result<Client>) -> Result<()> {
        let body = self.choice.body()?;
        self.flags.roll_out(&mut client()?, "/v1/apply", body)
    }
}

impl Rollback {
    pub(super) fn execute(self, client: &mut Client) -> Result<()> {
        self.flags.roll_out(client, "/v1/rollback", json!({ "to": self.to }))
    }
}

impl RolloutFlags {
    fn roll_out(self, client: &mut Client, route: &str, mut body: Value) -> Result<()> {
        (body["now"], body["force"]) = (self.now.into(), self.force.into());
        if self.cut_off {
            body["cut_off"] = true.into();
        }
        let begun = match client.call("POST", route, &body) {
            Ok(begun) => begun,
            Err(error) => {
                let refusal = error.downcast_ref().map(|Rejected(answer)| answer);
                if let Some(preview) = refusal.filter(|answer| answer["clients"].is_array()) {
                    print_preview(&self.output, preview.clone())?;
                }
                return Err(error);
            }
        };
        let [policy, previous] =
            ["policy", "previous_policy"].map(|field| printable(&plain(&begun[field])));
        if begun["changed"] == true {
            eprintln!("revision {}: {policy} (was {previous})", begun["revision"]);
        } else {
            eprintln!("revision {} has {policy} already", begun["revision"]);
        }
        ended_rules(&begun).for_each(|rule| eprintln!("ended the label rule {}", printable(&rule)));
        let mut state = self.follow.until_done(client, &begun["rollout"], follow::meaning)?;
        for field in ["changed", "ended_label_rules"] {
            state[field] = begun[field].clone();
        }

        let (revision, waiting) = (state["revision"].clone(), follow::waiting(&state));
        let (step, is_finished) = (follow::meaning(&state["step"]), state["finished"] == true);
        let said = match (is_finished, &state["confirmed"], &state["nodes"]) {
            (true, confirmed, nodes) => format!(
                "revision {revision} is in force: {policy}; {confirmed} of {nodes} affected nodes confirmed it in {} ms",
                state["elapsed_ms"]
            ),
            (false, confirmed, nodes) => format!(
                "revision {revision} stands at {step}; {confirmed} of {nodes} affected nodes confirmed that"
            ),
        };
        print_lines(&self.output, vec![said], state)?;
        if !is_finished {
            // By then it may have finished, and a plain `rollback` would go further back.
            let otherwise = match &begun["to"] {
                Value::Null => "repeat it with --force, or roll back".to_owned(),
                to => format!("run `qshield control rollback --to {to} --force`"),
            };
            bail!(
                "stopped for {waiting}; it goes on by itself once they confirm or are removed, or {otherwise}"
            );
        } else if !waiting.is_empty() {
            eprintln!(
                "warning: went on without {}; each catches up when it can",
                printable(&waiting)
            );
        }
        Ok(())
    }
}

//! Previewing, applying and rolling back a policy.

use anyhow::{Result, bail};
use clap::Args;
use qshield_agent::{Client, Rejected, Unreachable};
use qshield_base::text::printable;
use qshield_fleet::api::{self, Applied, ChangeRequest, ErrorBody, Progress, RollbackRequest};
use qshield_fleet::{label, labels};
use qshield_tls::PolicySource;
use serde::Serialize;

use super::follow::{self, Follow, describe_step};
use super::period;
use super::table::{cells, or_dash, print, table};
use crate::support::output::Output;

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
    /// Go on even if that cuts off clients or servers that the preview knows of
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
    /// Only the clients seen since this time, or for this long [default: 35d for classical
    /// clients, and 7d for others]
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
    fn request(self) -> Result<ChangeRequest> {
        let (labels, policy) = (
            labels(self.label).map_err(anyhow::Error::msg)?,
            serde_json::to_value(self.policy.load()?)?,
        );
        Ok(ChangeRequest {
            policy,
            labels,
            keep_label_rules: self.keep_label_rules,
            ..Default::default()
        })
    }
}

impl Preview {
    pub(super) async fn execute(self, client: impl Future<Output = Result<Client>>) -> Result<()> {
        let request = ChangeRequest { since: self.since, ..self.choice.request()? };
        let found = client.await?.preview(&request).await?;
        print_preview(&self.output, &found, &found)
    }
}

fn print_preview(output: &Output, found: &api::Preview, answer: impl Serialize) -> Result<()> {
    let mut lines = vec![
        format!("With {}:", found.policy),
        format!("nodes that would change: {}", found.affected_nodes),
        format!("clients that would be cut off: {}", found.clients.len()),
        format!("clients that would still be admitted: {}", found.admitted_clients),
    ];
    lines.extend(
        found.ended_label_rules.iter().map(|rule| format!("label rule that would end: {rule}")),
    );
    if !found.nodes.is_empty() {
        lines.extend([String::new(), "Apply would be refused:".to_owned()]);
        lines.extend(table(&found.nodes, ["NODE", "WHY"], |one| {
            cells![or_dash(&one.node), one.reason]
        }));
    }
    for (peers, title) in [
        (&found.clients, "Clients that would be cut off:"),
        (&found.servers, "Servers that would be cut off unless they can do more:"),
    ] {
        if !peers.is_empty() {
            lines.extend([String::new(), title.to_owned()]);
            lines.extend(table(peers, ["PEER", "NODE", "SNI", "SEEN", "LAST", "WHY"], |one| {
                cells![
                    one.peer,
                    one.node,
                    or_dash(&one.sni),
                    one.connections,
                    one.last_seen,
                    one.reason
                ]
            }));
        }
    }
    if let count @ 1.. = found.already_refused.len() {
        lines.push(format!("{count} more are refused already; --format json lists them"));
    }
    lines.extend([String::new(), "Not seen:".to_owned()]);
    lines.extend(found.unseen.iter().map(|note| format!("- {note}")));
    print(output, lines, answer)
}

impl Apply {
    pub(super) async fn execute(self, client: impl Future<Output = Result<Client>>) -> Result<()> {
        let RolloutFlags { now, force, cut_off, .. } = self.flags;
        let request = ChangeRequest { now, force, cut_off, ..self.choice.request()? };
        let mut client = client.await?;
        let answer = client.apply(&request).await;
        self.flags.follow(&mut client, answer).await
    }
}

impl Rollback {
    pub(super) async fn execute(self, client: &mut Client) -> Result<()> {
        let RolloutFlags { now, force, cut_off, .. } = self.flags;
        let answer = client.rollback(&RollbackRequest { to: self.to, now, force, cut_off }).await;
        let advice = "check `qshield control history` before you repeat it, since a second rollback goes further back";
        let answer = answer
            .map_err(|error| if error.is::<Unreachable>() { error.context(advice) } else { error });
        self.flags.follow(client, answer).await
    }
}

impl RolloutFlags {
    /// Reports the answer to an apply or a rollback, and waits for its rollout.
    async fn follow(self, client: &mut Client, answer: Result<Applied>) -> Result<()> {
        if let Err(error) = &answer
            && let Some(Rejected(body @ ErrorBody { preview: Some(preview), .. })) =
                error.downcast_ref()
        {
            print_preview(&self.output, preview, body)?;
        }
        let Applied {
            changed,
            revision,
            rollout,
            policy,
            previous_policy,
            ended_label_rules,
            unseen,
            to,
        } = answer?;
        let [policy, previous] = [policy, previous_policy].map(|text| printable(&text));
        if changed {
            eprintln!("revision {revision}: {policy} (was {previous})");
        } else {
            eprintln!("revision {revision} has {policy} already");
        }
        for rule in &ended_label_rules {
            eprintln!("ended the label rule {}", printable(&rule.to_string()));
        }
        unseen.iter().for_each(|note| eprintln!("note: {}", printable(note)));

        let state = self.follow.until_done(client, rollout, describe_step).await?;
        let (Progress { revision, confirmed, nodes, elapsed_ms, .. }, waiting) =
            (&state, follow::waiting(&state));
        let line = if state.finished {
            format!(
                "revision {revision} is in force: {policy}; {confirmed} of {nodes} affected nodes confirmed it in {elapsed_ms} ms"
            )
        } else {
            let step = describe_step(state.step);
            format!(
                "revision {revision} stands at {step}; {confirmed} of {nodes} affected nodes confirmed that"
            )
        };
        let mut answer = serde_json::to_value(&state)?;
        (answer["changed"], answer["ended_label_rules"]) =
            (changed.into(), serde_json::to_value(ended_label_rules)?);
        answer["unseen"] = unseen.into();
        print(&self.output, [line], answer)?;
        if !state.finished {
            // By then it may have finished, and a plain `rollback` would go further back.
            let otherwise = match to {
                None => "repeat it with --force, or roll back".to_owned(),
                Some(to) => format!("run `qshield control rollback --to {to} --force`"),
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

//! Watching a rollout until it ends or stalls.

use std::io::{IsTerminal, stderr};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;
use qshield_agent::{Client, Unreachable};
use qshield_base::backoff::Backoff;
use qshield_fleet::api::{NodeSummary, Progress, StepTime};
use qshield_fleet::revision::Step;
use qshield_proxy::settings;
use tokio::time::sleep;

const RETRY: Duration = Duration::from_millis(200);
/// A node is offline for a moment while it re-keys its control channel.
const RECONNECT_TIME: Duration = Duration::from_secs(3);
const RECENTLY: Duration = Duration::from_mins(1);
const STORED: &str = "the revision is stored, and goes on without this command";
const MAX_NAMED: usize = 20;

#[derive(Args)]
pub(super) struct Follow {
    /// Stop waiting once no node has confirmed for this long
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = settings::timeout)]
    timeout: Duration,
}

impl Follow {
    /// For a revision that has no steps of its own. Gives its last state, finished or not.
    pub(super) async fn until_confirmed(&self, client: &mut Client) -> Result<Progress> {
        self.watch(
            async || client.rollout(RETRY).await,
            |state| (state.revision, state.step, state.confirmed),
            |state| Ok(state.finished),
        )
        .await
    }

    /// Gives its last state, finished or not. `describe` names a step.
    pub(super) async fn until_done(
        &self,
        client: &mut Client,
        rollout: u32,
        describe: fn(Step) -> &'static str,
    ) -> Result<Progress> {
        let (mut printed, is_terminal) = (Vec::new(), stderr().is_terminal());
        let erase = if is_terminal { "\r\x1b[K" } else { "" };
        let state = self
            .watch(
                async || client.rollout(RETRY).await,
                |state| (state.revision, state.step, state.confirmed),
                |state| {
                    ensure!(
                        state.rollout == rollout,
                        "revision {} took over, with {}",
                        state.rollout,
                        state.policy
                    );
                    for StepTime { step, elapsed_ms } in &state.steps {
                        if !printed.contains(step) {
                            eprintln!("{erase}{}: done in {elapsed_ms} ms", describe(*step));
                            printed.push(*step);
                        }
                    }
                    if is_terminal {
                        eprint!(
                            "{erase}{}: {} of {} nodes",
                            describe(state.step),
                            state.confirmed,
                            state.nodes
                        );
                    }
                    Ok(state.finished)
                },
            )
            .await;
        eprint!("{erase}");
        state
    }

    /// Waits for the nodes that are online, and briefly for those that just were.
    /// Gives the names of all that haven't got this revision.
    pub(super) async fn until_nodes_have(
        &self,
        client: &mut Client,
        revision: u32,
    ) -> Result<Vec<String>> {
        let is_behind = |node: &&NodeSummary| {
            node.conflict.is_some() || node.revision.is_some_and(|has| has < revision)
        };
        let patience_ends = Instant::now() + RECONNECT_TIME.min(self.timeout / 2);
        let may_be_reconnecting = |node: &NodeSummary| {
            let seen =
                node.last_seen.as_ref().and_then(|time| time.parse::<jiff::Timestamp>().ok());
            Instant::now() < patience_ends
                && seen.is_some_and(|seen| jiff::Timestamp::now() - RECENTLY < seen)
        };
        let is_awaited = |node: &NodeSummary| {
            node.conflict.is_none() && (node.online || may_be_reconnecting(node))
        };
        let mut backoff = Backoff::new(Duration::from_millis(10), RETRY);
        // Not the rollout, which may be waiting only for the nodes that another change affects.
        let fetch = async || {
            sleep(backoff.next_delay()).await;
            client.nodes().await
        };
        let all = self
            .watch(
                fetch,
                |all| all.nodes.iter().filter(is_behind).count(),
                |all| Ok(!all.nodes.iter().filter(is_behind).any(is_awaited)),
            )
            .await?;
        Ok(all.nodes.iter().filter(is_behind).map(|node| node.name.clone()).collect())
    }

    /// Polls until it is over, or its `progress` stops changing. Survives a restart of the control plane.
    async fn watch<T, P: PartialEq>(
        &self,
        mut fetch: impl AsyncFnMut() -> Result<T>,
        progress: impl Fn(&T) -> P,
        mut is_over: impl FnMut(&T) -> Result<bool>,
    ) -> Result<T> {
        let (mut moved, mut last) = (Instant::now(), None);
        loop {
            let state = match fetch().await {
                Err(error) if error.is::<Unreachable>() && moved.elapsed() < self.timeout => {
                    sleep(RETRY).await;
                    last = None;
                    continue;
                }
                answer => answer.context(STORED)?,
            };
            let now = Some(progress(&state));
            if last != now {
                (moved, last) = (Instant::now(), now);
            }
            if is_over(&state)? || moved.elapsed() >= self.timeout {
                return Ok(state);
            }
        }
    }
}

pub(super) fn describe_step(step: Step) -> &'static str {
    match step {
        Step::Certify => "handing out new trust and certificates",
        Step::Accept => "accepting old and new",
        Step::Require => "requiring new",
    }
}

/// The nodes that haven't confirmed, each with why.
pub(super) fn waiting(state: &Progress) -> String {
    let named =
        state.waiting.iter().take(MAX_NAMED).map(|node| match (&node.refusal, node.online) {
            _ if let Some(conflict) = &node.conflict => format!("{} ({conflict})", node.name),
            (Some(why), _) => format!("{} (refused: {why})", node.name),
            (None, true) => format!("{} (hasn't answered)", node.name),
            (None, false) => format!("{} (offline)", node.name),
        });
    let more = (state.waiting.len() > MAX_NAMED)
        .then(|| "and more, which `qshield control nodes` shows".to_owned());
    named.chain(more).collect::<Vec<_>>().join(", ")
}

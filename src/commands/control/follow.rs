//! Watching a rollout until it ends or stands still.

use std::io::{IsTerminal, stderr};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use clap::Args;
use qshield_agent::{Client, Unreachable};
use qshield_proxy::settings;
use serde_json::{Value, json};

use super::items;
use crate::support::output::plain;

const RETRY: Duration = Duration::from_millis(200);
const STORED: &str = "the revision is stored, and goes on without this command";
const MAX_NAMED: usize = 20;

#[derive(Args)]
pub(super) struct Follow {
    /// Stop waiting once no node has confirmed for this long
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = settings::timeout)]
    timeout: Duration,
}

impl Follow {
    /// Gives its last state, finished or not.
    pub(super) fn until_done(
        &self,
        client: &mut Client,
        rollout: &Value,
        meaning: fn(&Value) -> &'static str,
    ) -> Result<Value> {
        let (mut told, is_terminal) = (Vec::new(), stderr().is_terminal());
        let erase = if is_terminal { "\r\x1b[K" } else { "" };
        let progress =
            |state: &Value| json!([state["revision"], state["step"], state["confirmed"]]);
        let state = self.watch(client, "/v1/rollout?wait=250ms", progress, |state| {
            if state["rollout"] != *rollout {
                bail!("revision {} took over, with {}", state["rollout"], plain(&state["policy"]));
            }
            for step in items(&state["steps"]) {
                if !told.contains(&step["step"]) {
                    eprintln!(
                        "{erase}{}: done in {} ms",
                        meaning(&step["step"]),
                        step["elapsed_ms"]
                    );
                    told.push(step["step"].clone());
                }
            }
            if is_terminal {
                eprint!(
                    "{erase}{}: {} of {} nodes",
                    meaning(&state["step"]),
                    state["confirmed"],
                    state["nodes"]
                );
            }
            Ok(state["finished"] == true)
        });
        eprint!("{erase}");
        state
    }

    /// Waits for the nodes that are online. Gives the names of all that haven't got this revision.
    pub(super) fn until_revoked(
        &self,
        client: &mut Client,
        revision: &Value,
    ) -> Result<Vec<String>> {
        let is_behind = |node: &&Value| {
            node["revision"].as_u64().is_some_and(|has| Some(has) < revision.as_u64())
        };
        let count = |all: &Value| items(&all["nodes"]).filter(is_behind).count().into();
        let mut pause = Duration::from_millis(5);
        // Not the rollout, which in its midst waits only for the nodes that it affects.
        let all = self.watch(client, "/v1/nodes", count, |all| {
            let is_over =
                items(&all["nodes"]).filter(is_behind).all(|node| node["online"] == false);
            if !is_over {
                pause = (pause * 2).min(RETRY);
                sleep(pause);
            }
            Ok(is_over)
        })?;
        Ok(items(&all["nodes"]).filter(is_behind).map(|node| plain(&node["name"])).collect())
    }

    /// Asks until it is over, or its `progress` stands still. Rides out a restart of the control plane.
    fn watch(
        &self,
        client: &mut Client,
        path: &str,
        progress: impl Fn(&Value) -> Value,
        mut is_over: impl FnMut(&Value) -> Result<bool>,
    ) -> Result<Value> {
        let (mut moved, mut place) = (Instant::now(), None);
        loop {
            let state = match client.get(path) {
                Err(error) if error.is::<Unreachable>() && moved.elapsed() < self.timeout => {
                    sleep(RETRY);
                    place = None;
                    continue;
                }
                answer => answer.context(STORED)?,
            };
            let now = Some(progress(&state));
            if place != now {
                (moved, place) = (Instant::now(), now);
            }
            if is_over(&state)? || moved.elapsed() >= self.timeout {
                return Ok(state);
            }
        }
    }
}

pub(super) fn meaning(step: &Value) -> &'static str {
    match step.as_str() {
        Some("certify") => "handing out new trust and certificates",
        Some("accept") => "accepting old and new",
        _ => "requiring new",
    }
}

/// The nodes that a rollout lacks, each with why.
pub(super) fn waiting(state: &Value) -> String {
    let named = items(&state["waiting"]).take(MAX_NAMED).map(|node| {
        let why = match (&node["refusal"], node["online"] == true) {
            (Value::String(why), _) => format!("refused: {why}"),
            (_, true) => "hasn't answered".to_owned(),
            (_, false) => "offline".to_owned(),
        };
        format!("{} ({why})", plain(&node["name"]))
    });
    let more = (items(&state["waiting"]).count() > MAX_NAMED)
        .then(|| "and more, which `qshield control nodes` shows".to_owned());
    named.chain(more).collect::<Vec<_>>().join(", ")
}

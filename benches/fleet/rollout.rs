//! One rollout, timed from outside, and the re-keying that may follow it.

use std::ops::Sub;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use qshield_fleet::api::{ChangeRequest, Progress};
use serde_json::Value;

use crate::host;
use crate::node_log::NodeLog;
use crate::plane::Plane;

const PATIENCE: Duration = Duration::from_secs(300);

#[derive(Clone, Copy)]
pub(crate) struct Cpu {
    pub(crate) plane: Duration,
    pub(crate) agents: Duration,
}

pub(crate) struct Rollout {
    pub(crate) began: Instant,
    pub(crate) ended: Instant,
    /// By the control plane's clock. The first includes signing the revision.
    pub(crate) steps: Vec<(String, Duration)>,
    pub(crate) cpu: Cpu,
}

pub(crate) struct Rekey {
    /// From the rollout's end until the last node has a new control channel.
    pub(crate) took: Duration,
    pub(crate) cpu: Cpu,
}

impl Cpu {
    pub(crate) fn so_far(plane: &Plane) -> Result<Self> {
        Ok(Self {
            plane: host::cpu_time(plane.pid())?,
            agents: host::cpu_time(std::process::id())?,
        })
    }
}

impl Sub for Cpu {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        Self { plane: self.plane - earlier.plane, agents: self.agents - earlier.agents }
    }
}

impl Rollout {
    /// From sending the request to the answer that says finished.
    pub(crate) fn by_api(plane: &Plane, nodes: usize, policy: &Value) -> Result<Self> {
        let (mut client, request) = (
            plane.client()?,
            ChangeRequest { policy: policy.clone(), cut_off: true, ..Default::default() },
        );
        Self::time(plane, nodes, || {
            let deadline = Instant::now() + PATIENCE;
            ensure!(plane.runtime.block_on(client.apply(&request))?.changed, "nothing changed");
            loop {
                let state = plane.runtime.block_on(client.rollout(Duration::from_secs(30)))?;
                if state.finished || Instant::now() > deadline {
                    return Ok(state);
                }
                client = plane.client()?;
            }
        })
    }

    /// From starting `qshield control apply` to its exit.
    pub(crate) fn by_command(plane: &Plane, nodes: usize, policy: &str) -> Result<Self> {
        Self::time(plane, nodes, || {
            let done = plane
                .command()
                .args(["apply", policy, "--cut-off", "--format", "json"])
                .output()?;
            ensure!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr));
            let state: Value = serde_json::from_slice(&done.stdout)?;
            ensure!(state["changed"] == true, "nothing changed");
            Ok(serde_json::from_value(state)?)
        })
    }

    pub(crate) fn took(&self) -> Duration {
        self.ended - self.began
    }

    /// Waits until every node has a new control channel, and checks that each is on this group.
    pub(crate) fn await_rekey(
        &self,
        plane: &Plane,
        nodes: usize,
        log: &NodeLog,
        group: &str,
    ) -> Result<Rekey> {
        let before = Cpu::so_far(plane)?;
        log.await_attachments(nodes).context("not every control channel was re-keyed")?;
        let (cpu, attachments) = (Cpu::so_far(plane)? - before, log.take_attachments());
        ensure!(
            attachments.iter().all(|attachment| attachment.group == group),
            "a new control channel doesn't use {group}"
        );
        let last = attachments.iter().map(|attachment| attachment.at).max().context("no nodes")?;
        Ok(Rekey { took: last.saturating_duration_since(self.ended), cpu })
    }

    /// `apply` gives the rollout's last state.
    fn time(plane: &Plane, nodes: usize, apply: impl FnOnce() -> Result<Progress>) -> Result<Self> {
        let (before, began) = (Cpu::so_far(plane)?, Instant::now());
        let state = apply()?;
        let (ended, cpu) = (Instant::now(), Cpu::so_far(plane)? - before);
        ensure!(
            state.finished && state.confirmed == nodes as i64,
            "only {} of {nodes} nodes confirmed",
            state.confirmed
        );
        let steps = state
            .steps
            .iter()
            .map(|one| {
                (one.step.name().to_owned(), Duration::from_millis(one.elapsed_ms.unsigned_abs()))
            })
            .collect();
        Ok(Self { began, ended, steps, cpu })
    }
}

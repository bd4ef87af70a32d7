//! The old process's side of a handover.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Child;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, ensure};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::channel::{self, Channel};
use super::launch;
use super::messages::{Commit, Descriptor, Hello, Offer, ProcessInfo, Progress, VERSION};
use super::old_processes::OldProcesses;
use crate::node::{Handover, PausedAgent, Pauser, ReadSnapshot};

/// For the new process to get ready. The old one serves and reloads meanwhile.
const START_TIMEOUT: Duration = Duration::from_secs(30);
/// For a node's agent to finish what it is doing. It is part of the time above.
const PAUSE_TIMEOUT: Duration = Duration::from_secs(20);
/// For the new process to start accepting. The old one applies no change meanwhile.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(10);
/// A process closes its sockets a moment before it has an exit status.
const EXIT_POLLS: usize = 100;
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A new process that is ready to take over. Dropping it kills it.
pub(crate) struct Successor {
    child: KillOnDrop,
    channel: Channel,
    pub(crate) hello: Hello,
    agent: Option<PausedAgent>,
}

struct KillOnDrop(Option<Child>);

impl Successor {
    pub(crate) async fn start(
        program: PathBuf,
        generation: u32,
        mut descriptors: Vec<(Descriptor, OwnedFd)>,
        agent: Option<Pauser>,
    ) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut channel = channel::open(ours)?;
        let path = program.clone();
        let spawn = move || launch::spawn(&path, theirs).map(|child| KillOnDrop(Some(child)));
        let mut child = in_time(START_TIMEOUT, async { spawn_blocking(spawn).await? }).await?;
        let ready = async {
            let hello: Hello = channel.receive().await?;
            ensure!(
                hello.versions.contains(&VERSION),
                "qshield {} can't take over from this release; restart the gateway instead",
                hello.release
            );
            // Only now, so that a program that isn't qshield gets no key and delays no revocation.
            let (handover, agent) = pause(agent).await?.unzip();
            let (node, lock) = handover.map(|node| (node.snapshot, node.lock)).unzip();
            descriptors.extend(lock.flatten().map(|lock| (Descriptor::HomeLock, lock)));

            let (kinds, all): (_, Vec<_>) =
                descriptors.iter().map(|(kind, one)| (*kind, one.as_fd())).unzip();
            let program = program.into();
            let offer = Offer { version: VERSION, program, generation, descriptors: kinds, node };
            channel::send_descriptors(&channel, &all).await?;
            channel.send(&offer).await?;
            expect(&mut channel, Progress::Ready).await.map(|()| (hello, agent))
        };
        match in_time(START_TIMEOUT, ready).await {
            Ok((hello, agent)) => Ok(Self { child, channel, hello, agent }),
            Err(error) => Err(child.explain(error).await),
        }
    }

    /// Gives the channel to the new process once that accepts clients. `stays` says whether this
    /// process will outlast its connections.
    pub(crate) async fn commit(
        mut self,
        earlier: &OldProcesses,
        stays: bool,
    ) -> Result<(Channel, Option<ReadSnapshot>)> {
        let serving = async {
            let (earlier, channels): (_, Vec<_>) = earlier.to_hand_over().unzip();
            let pid = std::process::id();
            let sender =
                ProcessInfo { pid, version: VERSION, stays, is_drained: false, unanswered: 0 };
            channel::send_descriptors(&self.channel, &channels).await?;
            self.channel.send(&Commit { earlier, sender }).await?;
            expect(&mut self.channel, Progress::Serving).await
        };
        if let Err(error) = in_time(COMMIT_TIMEOUT, serving).await {
            return Err(self.child.explain(error).await);
        }
        self.child.0 = None;
        Ok((self.channel, self.agent.map(PausedAgent::replace)))
    }
}

impl KillOnDrop {
    /// How the process exited says more than the closed channel does.
    async fn explain(&mut self, error: Error) -> Error {
        for _ in 0..if error.is::<TooSlow>() { 0 } else { EXIT_POLLS } {
            if let Some(Ok(Some(status))) = self.0.as_mut().map(Child::try_wait) {
                return anyhow!("the new process exited ({status}); any error of its own is above");
            }
            sleep(EXIT_POLL_INTERVAL).await;
        }
        error
    }
}

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        if let Some(mut child) = self.0.take() {
            let _ = child.kill();
            // One that hangs in the kernel dies only later.
            let _ = std::thread::Builder::new().spawn(move || child.wait());
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the new process wasn't ready within {} seconds, and was killed", .0.as_secs())]
struct TooSlow(Duration);

async fn in_time<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(limit, work).await.map_err(|_| TooSlow(limit))?
}

async fn pause(agent: Option<Pauser>) -> Result<Option<(Handover, PausedAgent)>> {
    let Some(agent) = agent else { return Ok(None) };
    let paused = timeout(PAUSE_TIMEOUT, agent.pause()).await;
    paused.context("this node is waiting for its control plane or its disk; try again")?.map(Some)
}

async fn expect(channel: &mut Channel, expected: Progress) -> Result<()> {
    let progress: Progress = channel.receive().await.context("lost the new process")?;
    ensure!(progress == expected, "the new process answered out of turn");
    Ok(())
}

//! What whole connections cost real gateways, in CPU time and memory.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, Result, bail, ensure};
use qshield_crypto::Algorithm;
use qshield_plan::Suite;
use tokio::runtime::Runtime;

use crate::handshake::BenchClient;
use crate::harness::chain::{Chain, IssuedChain};
use crate::harness::gateway::{GatewayProcess, Setup, first_byte, start_backend};
use crate::harness::load::{LoadSpec, MAX_COUNT, Run};
use crate::machine::{self, cpu_time};

/// Connections that are held open, to see what they add to the gateway's memory.
const HELD: usize = 500;

pub(super) struct Testbed {
    cases: Vec<SuiteCase>,
    link: LinkPair,
    runtime: Runtime,
}

/// The benchmark itself is its client.
struct SuiteCase {
    client: Arc<BenchClient>,
    gateway: GatewayProcess,
    spent: CpuUsage,
    group: &'static Algorithm,
    issued: IssuedChain,
}

struct LinkPair {
    /// `connect`, and then `serve`.
    ends: [GatewayProcess; 2],
    spent: CpuUsage,
}

#[derive(Default)]
struct CpuUsage {
    /// The client's, and then the server's.
    cpu: [Duration; 2],
    connections: usize,
}

impl Testbed {
    pub(super) fn start(suites: &[Suite]) -> Result<Self> {
        let runtime = qshield_net::prepare_process(Some(1))?;
        let backend = runtime.block_on(async { start_backend() })?;
        let cases = suites
            .iter()
            .map(|suite| SuiteCase::start(suite, backend))
            .collect::<Result<Vec<_>>>()?;
        let setup = Setup {
            is_mutual: true,
            flags: "--workers 1 --link",
            ..cases.first().context("no suite")?.setup()
        };
        let server = setup.serve(Ipv4Addr::LOCALHOST, backend, None)?;
        let link =
            LinkPair { ends: [setup.connect(server.address)?, server], spent: CpuUsage::default() };
        let mut testbed = Self { cases, link, runtime };
        // A warm-up, which also opens the link.
        testbed.measure(Duration::from_millis(10))?;
        testbed
            .cases
            .iter_mut()
            .map(|case| &mut case.spent)
            .chain([&mut testbed.link.spent])
            .for_each(|spent| *spent = CpuUsage::default());
        Ok(testbed)
    }

    pub(super) fn measure(&mut self, duration: Duration) -> Result<()> {
        let load = LoadSpec {
            count: MAX_COUNT,
            duration,
            rate: None,
            concurrency: 8,
            timeout: Duration::from_secs(30),
        };
        for SuiteCase { client, gateway, spent, .. } in &mut self.cases {
            spent.add([std::process::id(), gateway.pid()], || {
                self.runtime.block_on(load.drive(|| client.clone().attempt()))
            })?;
        }
        let LinkPair { ends, spent } = &mut self.link;
        spent.add(ends.each_ref().map(GatewayProcess::pid), || {
            self.runtime.block_on(load.drive(|| first_byte(ends[0].address)))
        })
    }

    /// For a connection of each suite, and for a stream on a link.
    pub(super) fn seconds(&self) -> Result<(Vec<[f64; 2]>, [f64; 2])> {
        Ok((
            self.cases.iter().map(|case| case.spent.each()).collect::<Result<_>>()?,
            self.link.spent.each()?,
        ))
    }

    /// On a new gateway, since one that has been busy has memory to spare.
    pub(super) fn memory_per_connection(&self) -> Result<f64> {
        self.runtime.block_on(async {
            let case = self.cases.first().context("no suite")?;
            let gateway = case.setup().serve(Ipv4Addr::LOCALHOST, start_backend()?, None)?;
            let client = BenchClient::of_own(case.setup(), &gateway)?;
            let (mut held, mut sizes) = (Vec::new(), [0.0; 2]);
            for size in &mut sizes {
                for _ in 0..HELD {
                    held.push(
                        client
                            .hold()
                            .await
                            .context("can't hold connections open; raise `ulimit -n` to 4096")?,
                    );
                }
                *size = machine::resident_bytes(gateway.pid())
                    .context("can't read the gateway's memory in /proc")?;
            }
            Ok((sizes[1] - sizes[0]).max(0.0) / HELD as f64)
        })
    }
}

impl SuiteCase {
    fn start(suite: &Suite, backend: SocketAddr) -> Result<Self> {
        let keys: Vec<_> = suite.chain().map(|key| key.name).collect();
        let (group, issued) = (
            suite.key_exchange.algorithm,
            keys.join("/").parse::<Chain>().map_err(Error::msg)?.issue()?,
        );
        let setup = plain(group, &issued);
        let gateway = setup.serve(Ipv4Addr::LOCALHOST, backend, None)?;
        Ok(Self {
            client: Arc::new(BenchClient::of_own(setup, &gateway)?),
            gateway,
            spent: CpuUsage::default(),
            group,
            issued,
        })
    }

    fn setup(&self) -> Setup<'_> {
        plain(self.group, &self.issued)
    }
}

fn plain<'a>(group: &'static Algorithm, issued: &'a IssuedChain) -> Setup<'a> {
    Setup { group, issued, is_mutual: false, flags: "--workers 1" }
}

impl CpuUsage {
    fn add<T>(&mut self, processes: [u32; 2], drive: impl FnOnce() -> Run<T>) -> Result<()> {
        let used = || {
            processes.map(|pid| cpu_time(pid).context("can't read a process's CPU time in /proc"))
        };
        let (before, run, after) = (used(), drive(), used());
        if let Some(failure) = run.failure_notes("the calibration's connections").next() {
            bail!(failure);
        }
        for ((total, before), after) in self.cpu.iter_mut().zip(before).zip(after) {
            *total += after?.saturating_sub(before?);
        }
        self.connections += run.done.len();
        Ok(())
    }

    fn each(&self) -> Result<[f64; 2]> {
        ensure!(
            !self.cpu.contains(&Duration::ZERO),
            "too little CPU time passed to measure; raise `--duration`"
        );
        Ok(self.cpu.map(|cpu| cpu.as_secs_f64() / self.connections as f64))
    }
}

//! Full handshakes against our gateway, or against a server that the user names.

mod client;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use qshield_base::distinct;
use qshield_crypto::algorithm::{Algorithm, X25519};
use qshield_pki::{CertifiedKey, TrustStore};
use qshield_tls::ServerName;
use serde_json::{Value, json};

use crate::harness::chain::{Chain, IssuedChain, NAME};
use crate::harness::gateway::{GatewayProcess, Setup, start_backend};
use crate::harness::load::{LoadSpec, Run};
use crate::machine::energy::{self, EnergyReading};
use crate::machine::{self, cpu_time};
use crate::report::{Plot, Report};
use client::ConnectionBytes;

pub(crate) use client::BenchClient;

/// The cases take turns, so that a drifting machine favours none.
const LEAST_ROUNDS: u32 = 5;
/// Well within the time that an energy counter takes to start again.
const LONGEST_ROUND: Duration = Duration::from_secs(10);
const WARM_UP: u32 = 20;
/// CPU time is counted in ticks of 10 ms, so less than this would be mostly rounding.
const LEAST_CPU: Duration = Duration::from_millis(100);

pub struct HandshakeOptions {
    pub server: TargetServer,
    pub groups: Vec<&'static Algorithm>,
    /// For each case.
    pub load: LoadSpec,
    pub threads: usize,
}

pub enum TargetServer {
    Own { chains: Vec<Chain>, is_mutual: bool, workers: usize, cpu: Option<usize> },
    Named(Box<ExternalServer>),
}

pub struct ExternalServer {
    pub address: SocketAddr,
    pub name: ServerName<'static>,
    pub trust: Arc<TrustStore>,
    pub identity: Option<CertifiedKey>,
    /// Its process, if that is on this machine.
    pub pid: Option<u32>,
}

struct HandshakeCase {
    group: &'static Algorithm,
    chain: Option<String>,
    client: Arc<BenchClient>,
    pid: Option<u32>,
    _gateway: Option<GatewayProcess>,
    run: Run<ConnectionBytes>,
    client_cpu: Duration,
    server_cpu: Duration,
    joules: Option<f64>,
}

pub fn run(options: &HandshakeOptions) -> Result<Report> {
    let rounds =
        LEAST_ROUNDS.max(options.load.duration.div_duration_f64(LONGEST_ROUND).ceil() as u32);
    ensure!(
        options
            .load
            .rate
            .is_none_or(|rate| rate * options.load.duration.as_secs_f64() >= rounds.into()),
        "each case needs {rounds} connections or more; raise `--rate` or `--duration`"
    );
    qshield_net::prepare_process(Some(options.threads))?.block_on(async {
        let mut issued = Vec::new();
        let mut cases = options.cases(&mut issued)?;
        let progress = machine::progress(cases.len() * (rounds as usize + 1));
        for round in 0..=rounds {
            // The first is the warm-up, and the others share out the count.
            let share = |round: u32| {
                (u64::from(options.load.count) * u64::from(round) / u64::from(rounds)) as u32
            };
            let count = if round == 0 {
                WARM_UP.min(options.load.count)
            } else {
                share(round) - share(round - 1)
            };
            for case in &mut cases {
                progress.set_message(case.name());
                case.measure(
                    LoadSpec { count, duration: options.load.duration / rounds, ..options.load },
                    round == 0,
                )
                .await;
                progress.inc(1);
            }
        }
        Ok(options.report(&cases))
    })
}

impl HandshakeOptions {
    /// The classical case comes first. `issued` keeps the files that the gateways read.
    fn cases(&self, issued: &mut Vec<(Chain, IssuedChain)>) -> Result<Vec<HandshakeCase>> {
        let (chains, is_mutual, workers, cpu) = match &self.server {
            TargetServer::Own { chains, is_mutual, workers, cpu } => {
                (chains, *is_mutual, workers, *cpu)
            }
            TargetServer::Named(named) => {
                ensure!(
                    named.pid.is_none_or(|pid| cpu_time(pid).is_some()),
                    "there is no process with that `--pid`"
                );
                let groups = distinct([&X25519].into_iter().chain(self.groups.iter().copied()));
                return groups
                    .into_iter()
                    .map(|group| HandshakeCase::new(group, None, named, None))
                    .collect();
            }
        };
        for chain in distinct([Chain::classical()].into_iter().chain(chains.iter().cloned())) {
            issued.push((chain.clone(), chain.issue()?));
        }
        let asked =
            chains.iter().flat_map(|chain| self.groups.iter().map(|group| (*group, chain.clone())));
        let (backend, flags, mut cases) =
            (start_backend()?, format!("--workers {workers}"), Vec::new());
        for (group, chain) in distinct([(&X25519, Chain::classical())].into_iter().chain(asked)) {
            for (_, issued) in issued.iter().filter(|(of, _)| *of == chain) {
                let setup = Setup { group, issued, is_mutual, flags: &flags };
                let gateway = setup.serve(Ipv4Addr::LOCALHOST, backend, cpu)?;
                let named = ExternalServer::own(setup, &gateway)?;
                cases.push(HandshakeCase::new(
                    group,
                    Some(chain.to_string()),
                    &named,
                    Some(gateway),
                )?);
            }
        }
        Ok(cases)
    }

    fn report(&self, cases: &[HandshakeCase]) -> Report {
        let mut report = Report {
            rows: cases.iter().map(HandshakeCase::describe).collect(),
            columns: &[
                ("GROUP", "group"),
                ("CHAIN", "chain"),
                ("PER SECOND", "per_second"),
                ("×", "per_second_ratio"),
                ("P50 MS", "p50_ms"),
                ("×", "p50_ms_ratio"),
                ("P95", "p95_ms"),
                ("P99", "p99_ms"),
                ("×", "p99_ms_ratio"),
                ("DEVIATION", "deviation_ms"),
                ("FAILED", "failed"),
                ("BYTES UP", "handshake_bytes_up"),
                ("DOWN", "handshake_bytes_down"),
                ("×", "handshake_bytes_ratio"),
                ("SERVER µS", "server_cpu_us"),
                ("×", "server_cpu_us_ratio"),
                ("CLIENT µS", "client_cpu_us"),
                ("SERVER MIB", "server_memory_mib"),
                ("MILLIJOULES", "energy_mj"),
            ],
            label: &["group", "chain"],
            plots: &[
                Plot { title: "Connections a second", series: &[("", "per_second")], is_logarithmic: false },
                Plot { title: "Milliseconds to finish the handshake", series: &[("p50", "p50_ms"), ("p99", "p99_ms")], is_logarithmic: false },
                Plot { title: "Microseconds of CPU for a connection", series: &[("server", "server_cpu_us"), ("client", "client_cpu_us")], is_logarithmic: false },
                Plot { title: "Bytes in a handshake", series: &[("up", "handshake_bytes_up"), ("down", "handshake_bytes_down")], is_logarithmic: false },
            ],
            notes: vec!["× is the ratio to the first row, which is classical. Times run from connecting to the end of a full handshake.".to_owned()],
            ..Report::new("handshake")
        };
        let figures = "per_second p50_ms p95_ms p99_ms deviation_ms handshake_bytes handshake_bytes_up \
                       handshake_bytes_down server_cpu_us client_cpu_us server_memory_mib energy_mj";
        figures
            .split(' ')
            .for_each(|field| report.add_ratio(field, &format!("{field}_ratio"), |_, _| true));
        report.notes.push(match cases.iter().any(|case| case.joules.is_some()) {
            true => "Energy is that of the whole processor, with the client and anything else that ran.".to_owned(),
            false => "Energy per connection: not available (it takes RAPL counters that this user may read).".to_owned(),
        });
        if matches!(self.server, TargetServer::Own { .. }) {
            report
                .notes
                .push("CLIENT µS includes the small service behind the gateway.".to_owned());
        } else if cases.iter().flat_map(|case| &case.run.done).any(|(_, bytes)| !bytes.was_closed) {
            report.notes.push("The server didn't close when we did, and each connection waited a second for that. Use `--rate`.".to_owned());
        }
        let most = |case: &HandshakeCase| case.run.elapsed.mul_f64(0.9 * self.threads as f64);
        if cases.iter().any(|case| case.client_cpu >= LEAST_CPU.max(most(case))) {
            report.notes.push("The client was busy all the time, so it may have set the rate. Compare SERVER µS, or give more `--threads`.".to_owned());
        }
        report.notes.extend(
            cases.iter().flat_map(|case| case.run.failure_notes(&case.name()).collect::<Vec<_>>()),
        );
        report
    }
}

impl ExternalServer {
    fn own(setup: Setup<'_>, gateway: &GatewayProcess) -> Result<Self> {
        let own = setup.issued.key_and_chain.path();
        Ok(Self {
            address: gateway.address,
            name: NAME.try_into()?,
            trust: Arc::new(TrustStore::load(Path::new(&setup.issued.root.path()))?),
            identity: setup
                .is_mutual
                .then(|| CertifiedKey::load(Path::new(&own), Path::new(&own)))
                .transpose()?,
            pid: Some(gateway.pid()),
        })
    }
}

impl HandshakeCase {
    fn new(
        group: &'static Algorithm,
        chain: Option<String>,
        server: &ExternalServer,
        gateway: Option<GatewayProcess>,
    ) -> Result<Self> {
        Ok(Self {
            group,
            chain,
            client: Arc::new(BenchClient::new(group, server, gateway.is_some())?),
            pid: server.pid,
            _gateway: gateway,
            run: Run::default(),
            client_cpu: Duration::ZERO,
            server_cpu: Duration::ZERO,
            joules: Some(0.0),
        })
    }

    async fn measure(&mut self, load: LoadSpec, is_warm_up: bool) {
        // One that has only ever failed isn't asked again.
        if self.run.done.is_empty() && self.run.failed() > 0 {
            return;
        }
        let used = || {
            [Some(std::process::id()), self.pid]
                .map(|pid| pid.and_then(cpu_time).unwrap_or_default())
        };
        let (before, energy) = (used(), EnergyReading::take(Path::new(energy::COUNTERS)));
        let run = LoadSpec { timeout: load.timeout + client::LINGER_TIME, ..load }
            .drive(|| self.client.clone().attempt())
            .await;
        let (after, joules) = (used(), energy.and_then(|reading| reading.joules_since()));
        if !is_warm_up || run.done.is_empty() {
            self.client_cpu += after[0].saturating_sub(before[0]);
            self.server_cpu += after[1].saturating_sub(before[1]);
            self.joules = self.joules.zip(joules).map(|(earlier, more)| earlier + more);
            self.run.merge(run);
        }
    }

    fn name(&self) -> String {
        self.chain
            .as_ref()
            .map_or(self.group.to_string(), |chain| format!("{} with {chain}", self.group))
    }

    fn describe(&self) -> Value {
        let count = self.run.done.len() as f64;
        let mean = |of: fn(&ConnectionBytes) -> usize| {
            self.run.done.iter().map(|(_, bytes)| of(bytes)).sum::<usize>() as f64 / count
        };
        let each = |cpu: Duration| (cpu >= LEAST_CPU).then(|| cpu.as_secs_f64() * 1e6 / count);
        let signature =
            self.run.done.first().and_then(|(_, bytes)| bytes.signature).map(Algorithm::name);
        self.run.describe(json!({
            "group": self.group.name(),
            "chain": self.chain.as_deref().or(signature),
            "handshake_bytes": mean(|bytes| bytes.handshake.up + bytes.handshake.down),
            "handshake_bytes_up": mean(|bytes| bytes.handshake.up),
            "handshake_bytes_down": mean(|bytes| bytes.handshake.down),
            "connection_bytes_up": mean(|bytes| bytes.whole.up),
            "connection_bytes_down": mean(|bytes| bytes.whole.down),
            "server_cpu_us": each(self.server_cpu),
            "client_cpu_us": each(self.client_cpu),
            "server_memory_mib": self.pid.and_then(machine::peak_memory_mib),
            "energy_mj": self.joules.map(|joules| joules * 1e3 / count),
        }))
    }
}

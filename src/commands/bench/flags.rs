//! The command line of `qshield bench`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand, ValueEnum, value_parser};
use qshield_bench::paths::EmulatedPath;
use qshield_bench::{Chain, MAX_CONCURRENCY, MAX_COUNT, Subject};
use qshield_crypto::Algorithm;
use qshield_net::address::UpstreamAddress;
use qshield_plan::Primitive;
use qshield_proxy::settings::{self, Mss};
use qshield_tls::ServerName;

use crate::support::output::Output;

#[derive(Subcommand)]
pub(crate) enum BenchCommand {
    /// Each algorithm's rates and sizes, beside the classical ones
    Primitives(Primitives),
    /// Full handshakes against our gateway, or against a TLS server that you name
    Handshake(Box<Handshake>),
    /// Round trips and time to first byte over emulated paths; needs root
    Paths(Paths),
    /// Screen operations for a time that depends on their input
    Timing(Timing),
    /// Measure this machine, and write a file for `qshield plan`
    Calibrate(Calibrate),
}

#[derive(Args)]
#[command(next_help_heading = "Running and reporting")]
pub(super) struct Common {
    /// Keep to this CPU
    #[arg(long, value_name = "CPU")]
    pub(super) pin: Option<usize>,
    /// Also write a report with plots
    #[arg(long, value_name = "FILE")]
    pub(super) html: Option<PathBuf>,
    #[command(flatten)]
    pub(super) output: Output,
}

#[derive(Args)]
pub(crate) struct Primitives {
    /// Only these [default: all but ten of SLH-DSA's sets]
    #[arg(long, value_name = "A", value_delimiter = ',')]
    pub(super) algorithm: Vec<Subject>,
    /// Every algorithm, which takes minutes
    #[arg(long, conflicts_with = "algorithm")]
    pub(super) all: bool,
    /// For each operation
    #[arg(long, value_name = "TIME", default_value = "200ms", value_parser = time)]
    pub(super) duration: Duration,
    #[command(flatten)]
    pub(super) common: Common,
}

#[derive(Args)]
pub(crate) struct Calibrate {
    /// The file to write
    #[arg(long, short, value_name = "FILE", default_value = "calibration.toml")]
    pub(super) out: PathBuf,
    /// Only these, beside those that connections are measured with [default: all but ten of SLH-DSA's sets]
    #[arg(long, value_name = "A", value_delimiter = ',', value_parser = measurable)]
    pub(super) algorithm: Vec<Primitive>,
    /// Every algorithm, with the slow sets of SLH-DSA
    #[arg(long, conflicts_with = "algorithm")]
    pub(super) all: bool,
    /// For each kind of connection
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = time)]
    pub(super) duration: Duration,
    #[command(flatten)]
    pub(super) common: Common,
}

#[derive(Args)]
pub(crate) struct Timing {
    /// Only these, beside the noise floor and the controls [default: those most used]
    #[arg(long, value_name = "A", value_delimiter = ',')]
    pub(super) algorithm: Vec<Subject>,
    /// Calls of each operation; more find smaller differences
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = value_parser!(u32).range(100..=10_000_000))]
    pub(super) samples: u32,
    #[command(flatten)]
    pub(super) common: Common,
}

#[derive(Args)]
pub(crate) struct Handshake {
    /// The key exchanges to compare with X25519
    #[arg(long, value_name = "GROUP", value_delimiter = ',', default_value = "X25519MLKEM768", value_parser = qshield_tls::group_named)]
    pub(super) group: Vec<&'static Algorithm>,
    /// The most connections for each case
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = value_parser!(u32).range(1..=i64::from(MAX_COUNT)))]
    pub(super) count: u32,
    /// The most time for each case
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = time)]
    pub(super) duration: Duration,
    /// New connections a second [default: flat out]
    #[arg(long, value_name = "N", value_parser = rate)]
    pub(super) rate: Option<f64>,
    /// The most open at once [default: 8, or 1000 with --rate]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=i64::from(MAX_CONCURRENCY)))]
    pub(super) concurrency: Option<u32>,
    /// For each connection
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = time)]
    pub(super) timeout: Duration,
    /// The client's threads
    #[arg(long, value_name = "N", default_value = "1", value_parser = settings::workers)]
    pub(super) threads: usize,
    #[command(flatten)]
    pub(super) own: Own,
    #[command(flatten)]
    pub(super) named: Named,
    #[command(flatten)]
    pub(super) common: Common,
}

#[derive(Args)]
#[command(next_help_heading = "Our gateway")]
#[group(conflicts_with = "to")]
pub(super) struct Own {
    /// classical, ml-dsa, slh-dsa-root, or algorithms from the leaf to the root with / between
    #[arg(long, value_name = "CHAIN", value_delimiter = ',', default_value = "classical,ml-dsa")]
    pub(super) chain: Vec<Chain>,
    /// The client shows the chain too
    #[arg(long)]
    pub(super) mutual: bool,
    /// Its threads
    #[arg(long, value_name = "N", default_value = "1", value_parser = settings::workers)]
    pub(super) workers: usize,
    /// Keep it to this CPU [default: that of --pin]
    #[arg(long, value_name = "CPU")]
    pub(super) pin_server: Option<usize>,
}

#[derive(Args)]
#[command(next_help_heading = "A server of yours")]
#[group(requires = "to")]
pub(super) struct Named {
    /// A TLS 1.3 server that you may put load on
    #[arg(long, value_name = "HOST:PORT")]
    pub(super) to: Option<UpstreamAddress>,
    /// Trust only the CAs in this file [default: the system's]
    #[arg(long, value_name = "FILE")]
    pub(super) ca: Option<PathBuf>,
    /// The name to expect in its certificate [default: its host]
    #[arg(long, value_name = "NAME", value_parser = settings::server_name)]
    pub(super) server_name: Option<ServerName<'static>>,
    /// A chain to show it
    #[arg(long, value_name = "FILE")]
    pub(super) cert: Option<PathBuf>,
    /// That chain's key, unless the same file holds it
    #[arg(long, value_name = "FILE", requires = "cert")]
    pub(super) key: Option<PathBuf>,
    /// Its process on this machine, for CPU and memory
    #[arg(long, value_name = "PID")]
    pub(super) pid: Option<u32>,
}

#[derive(Args)]
pub(crate) struct Paths {
    /// lan, wan or edge, or settings such as wan,loss=1% or delay=30ms,bandwidth=10Mbit/s,mtu=1400,drop-over=1300; repeat it for more
    #[arg(long, value_name = "PATH", default_values = ["lan", "wan", "edge"])]
    pub(super) path: Vec<EmulatedPath>,
    /// The key exchanges to compare with X25519
    #[arg(long, value_name = "GROUP", value_delimiter = ',', default_value = "X25519MLKEM768", value_parser = qshield_tls::group_named)]
    pub(super) group: Vec<&'static Algorithm>,
    /// classical, ml-dsa, slh-dsa-root, or algorithms from the leaf to the root with / between
    #[arg(
        long,
        value_name = "CHAIN",
        value_delimiter = ',',
        default_value = "classical,ml-dsa,slh-dsa-root"
    )]
    pub(super) chain: Vec<Chain>,
    /// The client shows the chain too
    #[arg(long)]
    pub(super) mutual: bool,
    /// The gateways' --initial-window
    #[arg(long, value_enum, default_value = "both", ignore_case = true)]
    pub(super) window: Window,
    /// The gateways' --mss
    #[arg(long, value_name = "BYTES")]
    pub(super) mss: Option<Mss>,
    /// TCP's, such as cubic or bbr [default: this machine's]
    #[arg(long, value_name = "NAME")]
    pub(super) congestion_control: Option<String>,
    /// Connections for each case
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = value_parser!(u32).range(1..=100_000))]
    pub(super) count: u32,
    /// New connections a second
    #[arg(long, value_name = "N", default_value = "50", value_parser = rate)]
    pub(super) rate: f64,
    /// For each connection
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = time)]
    pub(super) timeout: Duration,
    /// For choosing the packets that are lost
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub(super) seed: u64,
    #[command(flatten)]
    pub(super) common: Common,
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Window {
    Off,
    Auto,
    Both,
}

pub(super) const MAX_TIME: Duration = Duration::from_hours(1);

fn time(text: &str) -> Result<Duration, &'static str> {
    let parsed = humantime::parse_duration(text)
        .ok()
        .filter(|time| (Duration::from_millis(1)..=MAX_TIME).contains(time));
    parsed.ok_or("write a time from 1ms to 1h with its unit, such as 5s")
}

fn rate(text: &str) -> Result<f64, &'static str> {
    let parsed = text.trim_end_matches("/s").parse().ok().filter(|rate| (0.1..=1e6).contains(rate));
    parsed.ok_or("give a number from 0.1 to 1000000")
}

fn measurable(text: &str) -> Result<Primitive, String> {
    let found = Primitive::named(text)?;
    found.is_measurable().then_some(found).ok_or_else(|| {
        format!("qshield's TLS doesn't have {found}; give its `cycles` in the scenario")
    })
}

use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, value_parser};
use indicatif::{ProgressBar, ProgressStyle};
use qshield_base::toml_file;
use qshield_discover::hosts::{HostSettings, Ports, Target, read_targets, scan_hosts};
use qshield_tls::ServerName;

use super::output::{OutputFlags, RiskFlags};
use super::scanner::ScannerFlag;

#[derive(Args)]
pub(crate) struct HostsCommand {
    /// A host, host:port, URL such as smtp://mail:2525, or network such as 10.0.0.0/24
    #[arg(value_name = "TARGET", required_unless_present = "targets")]
    named: Vec<String>,
    /// A file of targets: a list, CSV with a header, or nmap's or masscan's output; - is standard input
    #[arg(long, value_name = "FILE")]
    targets: Vec<PathBuf>,
    /// For targets that name no port, such as 22,443,8000-8010
    #[arg(long, short, value_name = "PORTS", default_value = "443")]
    ports: Ports,
    /// The name to ask each server for [default: the target's]
    #[arg(long, value_name = "NAME", value_parser = qshield_tls::server_name)]
    server_name: Option<ServerName<'static>>,
    /// List every suite from before TLS 1.3, and not one for each kind of key exchange
    #[arg(long)]
    all_ciphers: bool,
    /// Start each connection with a PROXY protocol v2 header, for servers that require one
    #[arg(long)]
    proxy_protocol: bool,
    /// Endpoints to probe at once, with one connection each
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = value_parser!(u16).range(1..=1000))]
    concurrency: u16,
    /// Connections a second [default: 200, and no limit on loopback]
    #[arg(long, value_name = "N")]
    rate: Option<NonZeroU32>,
    /// Time allowed for a connection, and again for its answer
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = toml_file::timeout)]
    timeout: Duration,
    #[command(flatten)]
    risk: RiskFlags,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    scanner: ScannerFlag,
}

impl HostsCommand {
    pub(super) fn execute(self, home: Option<&Path>) -> Result<ExitCode> {
        // Parsed here, since clap would repeat a bad URL with its password.
        let parse = |text: &String| {
            text.parse().unwrap_or_else(|why: String| crate::bad_usage("scan hosts", &why))
        };
        let mut targets: Vec<Target> = self.named.iter().map(parse).collect();
        for path in &self.targets {
            targets.extend(read_targets(path)?);
        }
        let (sites, mut sink) = (self.risk.sites(Vec::new())?, self.output.open(home)?);
        let settings = HostSettings {
            ports: self.ports,
            concurrency: self.concurrency.into(),
            rate: self.rate,
            timeout: self.timeout,
            server_name: self.server_name.map(|name| name.to_str().into_owned()),
            all_ciphers: self.all_ciphers,
            sends_proxy_header: self.proxy_protocol,
        };
        let style = ProgressStyle::with_template("{pos} of {len} endpoints")?;
        let progress = ProgressBar::no_length().with_style(style);
        let inventory = scan_hosts(&targets, settings, |done, total| {
            progress.set_length(total);
            progress.set_position(done);
        })?;
        progress.finish_and_clear();
        sink.deliver(&self.scanner.assess(inventory, &sites), None)
    }
}

//! `qshield scan` and `qshield report`.

mod files;
mod hosts;
#[cfg(target_os = "linux")]
mod kubernetes;
#[cfg(target_os = "linux")]
mod live;
mod output;
mod scanner;
mod table;
#[cfg_attr(not(target_os = "linux"), path = "no_upload.rs")]
mod upload;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Subcommand};
use output::{OutputFlags, RiskFlags};
use qshield_discover::logs::{Field, Logs};
use qshield_discover::passive::Captures;
use qshield_findings::{Finding, Inventory, Scan, SensitivePattern};
use scanner::ScannerFlag;

use crate::support::streams::{name, open};

#[derive(Subcommand)]
pub(crate) enum ScanCommand {
    /// Probe TLS and SSH servers
    Hosts(hosts::HostsCommand),
    /// Read pcap or pcapng files
    Capture(CaptureCommand),
    /// Watch an interface
    #[cfg(target_os = "linux")]
    Live(live::LiveCommand),
    /// Read access logs of qshield, nginx, HAProxy, Caddy, Traefik, Zeek or AWS's load balancers
    Logs(LogsCommand),
    /// Read keys, settings, source code, programs, archives and images, or a PKCS#11 module
    Files(files::FilesCommand),
    /// List a cluster's workloads that aren't meshed, its TLS secrets and its ingress settings
    #[cfg(target_os = "linux")]
    Kubernetes(kubernetes::KubernetesCommand),
}

#[derive(Args)]
pub(crate) struct CaptureCommand {
    /// In the order that they were written; - is standard input
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    #[command(flatten)]
    patterns: PatternFlags,
    #[command(flatten)]
    risk: RiskFlags,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    scanner: ScannerFlag,
}

#[derive(Args)]
struct PatternFlags {
    /// Something of yours that makes cleartext critical. Its kind is reported, never what matched
    #[arg(long, value_name = "KIND=REGEX")]
    pattern: Vec<SensitivePattern>,
}

#[derive(Args)]
pub(crate) struct LogsCommand {
    /// Plain or compressed; - is standard input
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Where another proxy's lines keep a field, as in key_exchange=tls.group
    #[arg(long, value_name = "FIELD=NAME")]
    field: Vec<Field>,
    #[command(flatten)]
    risk: RiskFlags,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    scanner: ScannerFlag,
}

#[derive(Args)]
pub(crate) struct ReportCommand {
    /// Scans that were saved as JSON
    #[arg(value_name = "SCAN.json", required = true)]
    scans: Vec<PathBuf>,
    /// Also show what has changed since this scan
    #[arg(long, value_name = "SCAN.json")]
    since: Vec<PathBuf>,
    #[command(flatten)]
    risk: RiskFlags,
    #[command(flatten)]
    output: OutputFlags,
}

impl ScanCommand {
    pub(crate) fn execute(self, home: Option<&Path>) -> Result<ExitCode> {
        match self {
            Self::Hosts(hosts) => hosts.execute(home),
            Self::Files(tree) => tree.execute(home),
            #[cfg(target_os = "linux")]
            Self::Kubernetes(cluster) => cluster.execute(home),
            #[cfg(target_os = "linux")]
            Self::Live(watch) => watch.execute(home),
            Self::Capture(CaptureCommand { files, patterns, risk, output, scanner }) => {
                let (sites, mut sink) = (risk.sites(patterns.pattern)?, output.open(home)?);
                let mut captures = Captures::new(&sites.patterns);
                files.iter().try_for_each(|path| captures.read(&name(path), open(path)?))?;
                sink.deliver(&scanner.assess(captures.finish(), &sites), None)
            }
            Self::Logs(LogsCommand { files, field, risk, output, scanner }) => {
                let (sites, mut sink) = (risk.sites(Vec::new())?, output.open(home)?);
                let mut logs = Logs::new(field);
                files.iter().try_for_each(|path| logs.read(&name(path), open(path)?))?;
                sink.deliver(&scanner.assess(logs.finish(), &sites), None)
            }
        }
    }
}

impl ReportCommand {
    pub(crate) fn execute(self, home: Option<&Path>) -> Result<ExitCode> {
        let (ranks_anew, sites) = (self.risk.is_given(), self.risk.sites(Vec::new())?);
        // With nothing new to go by, each finding keeps the risk that its own scan gave it.
        let assess =
            |one: &mut Finding| if ranks_anew { sites.assess(one) } else { one.derive_verdicts() };
        let merge = |paths: &[PathBuf]| -> Result<Scan> {
            let scans = paths.iter().map(|path| Scan::load(path)).collect::<Result<_>>()?;
            Ok(Inventory::merged(scans).into_scan(assess))
        };
        let (scan, earlier) = (merge(&self.scans)?, merge(&self.since)?);
        let changes = (!self.since.is_empty()).then(|| scan.changes_since(&earlier));
        self.output.open(home)?.deliver(&scan, changes.as_deref())
    }
}

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::sync_channel;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;
use ipnet::IpNet;
use qshield_base::text::printable;
use qshield_discover::hosts::Ports;
use qshield_discover::passive::{Filter, Live};
use qshield_findings::{Inventory, Sites};
use qshield_proxy::settings;
use signal_hook::consts::{SIGINT, SIGTERM};

use super::output::{OutputFlags, RiskFlags};
use super::scanner::ScannerFlag;
use super::{PatternFlags, table};

#[derive(Args)]
pub(crate) struct LiveCommand {
    /// [default: all of them]
    #[arg(long, short, value_name = "NAME")]
    interface: Option<String>,
    /// Also take packets for other hosts, as on a mirror port
    #[arg(long, requires = "interface")]
    promiscuous: bool,
    /// Only connections with one of these ports, such as 443,8000-8010
    #[arg(long, short, value_name = "PORTS")]
    ports: Option<Ports>,
    /// Only connections with an end in this network, such as 10.0.0.0/8
    #[arg(long, value_name = "NETWORK", value_delimiter = ',', value_parser = qshield_base::network::parse)]
    network: Vec<IpNet>,
    /// Stop after this long [default: at SIGINT or SIGTERM]
    #[arg(long, value_name = "TIME", value_parser = settings::timeout)]
    duration: Option<Duration>,
    /// How often --out is rewritten and --send sends
    #[arg(long, value_name = "TIME", default_value = "1m", value_parser = settings::timeout)]
    interval: Duration,
    #[command(flatten)]
    patterns: PatternFlags,
    #[command(flatten)]
    risk: RiskFlags,
    #[command(flatten)]
    output: OutputFlags,
    #[command(flatten)]
    scanner: ScannerFlag,
}

impl LiveCommand {
    pub(super) fn execute(self, home: Option<&Path>) -> Result<ExitCode> {
        let (sites, mut sink) = (self.risk.sites(self.patterns.pattern)?, self.output.open(home)?);
        let interface = self.interface.filter(|name| name != "any");
        let mut live = Live::open(
            interface.as_deref(),
            self.promiscuous,
            &sites.patterns,
            Filter { ports: self.ports, networks: self.network },
        )?;
        let (is_signalled, began) = (Arc::<AtomicBool>::default(), Instant::now());
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, is_signalled.clone())?;
        }
        let is_over = || {
            is_signalled.load(Ordering::Relaxed)
                || self.duration.is_some_and(|limit| began.elapsed() >= limit)
        };
        eprintln!("watching {}", interface.as_deref().unwrap_or("every interface"));

        let (takes_updates, (updates, queue)) =
            (sink.takes_updates(), sync_channel::<Inventory>(0));
        std::thread::scope(|scope| {
            // On a thread of its own, so that a slow disk or control plane loses no packets.
            scope.spawn(|| {
                for inventory in queue {
                    if let Err(error) = sink.update(&self.scanner.assess(inventory, &sites)) {
                        eprintln!(
                            "warning: {}",
                            printable(&format!("{error:#}; trying again at the next interval"))
                        );
                    }
                }
            });
            let (updates, mut updated) = (updates, Instant::now());
            while !is_over() {
                let inventory = live.watch(is_over)?;
                print_updates(inventory, &sites);
                if takes_updates && updated.elapsed() >= self.interval {
                    let _ = updates.try_send(inventory.clone());
                    updated = Instant::now();
                }
            }
            anyhow::Ok(())
        })?;
        sink.deliver(&self.scanner.assess(live.finish()?, &sites), None)
    }
}

fn print_updates(inventory: &mut Inventory, sites: &Sites) {
    for mut finding in inventory.take_updates() {
        sites.assess(&mut finding);
        eprintln!("{}", table::one_line(&finding));
    }
}

use std::net::SocketAddr;
use std::path::Path;

use anyhow::{Context, Result};
use clap::{Args, value_parser};
use qshield_net::address::tcp_listener as tcp;
use qshield_net::prepare_process;
use qshield_proxy::settings::Conflict;
use qshield_qkd::SaeId;
use qshield_qkd::simulator::{self, Fibre, MAX_STOCK, Settings, Site};

use crate::commands::gateway::usage;
use crate::support::logging;

const MAX_RATE: f64 = 1e6;
const MAX_KILOMETRES: f64 = 200.0;
const MAX_ERROR_PERCENT: f64 = 50.0;

#[derive(Args)]
pub(crate) struct Simulate {
    /// Where the first key manager listens: IP:PORT, or a port alone for loopback
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7451", value_parser = tcp)]
    listen_a: SocketAddr,
    /// Where the second listens
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7452", value_parser = tcp)]
    listen_b: SocketAddr,
    /// The SAE ID of the application that the first serves
    #[arg(long, value_name = "ID", default_value = "site-a")]
    sae_a: SaeId,
    /// The SAE ID of the application that the second serves
    #[arg(long, value_name = "ID", default_value = "site-b")]
    sae_b: SaeId,
    /// The 256-bit keys in stock at the start
    #[arg(long, value_name = "KEYS", default_value_t = 100)]
    #[arg(value_parser = value_parser!(u64).range(..=MAX_STOCK), allow_negative_numbers = true)]
    stock: u64,
    /// The keys made each second; 0 makes none
    #[arg(long, value_name = "KEYS", default_value = "10", value_parser = rate)]
    #[arg(conflicts_with_all = ["fibre", "error_rate"], allow_negative_numbers = true)]
    rate: f64,
    /// Take the rate from a model of MDI-QKD over this much fibre, at most 200 km
    #[arg(long, value_name = "KM", value_parser = kilometres, allow_negative_numbers = true)]
    fibre: Option<f64>,
    /// The bits that misalignment or an eavesdropper flips on the fibre
    #[arg(long, value_name = "PERCENT", default_value = "1.5%", value_parser = share)]
    #[arg(requires = "fibre")]
    error_rate: f64,
}

impl Simulate {
    pub(super) fn execute(self, home: Option<&Path>) -> Result<()> {
        let Self { listen_a, listen_b, sae_a, sae_b, stock, rate, fibre, error_rate } = self;
        if sae_a == sae_b {
            usage("qkd simulate", Conflict("sae_b", "give the two ends different IDs".to_owned()));
        }
        let home = home.context("the simulator needs a home; pass --home or set QSHIELD_HOME")?;
        let modelled = fibre.map(|kilometres| Fibre { kilometres, error_rate }.keys_per_second());
        let settings = Settings {
            a: Site { listen: listen_a, sae: sae_a },
            b: Site { listen: listen_b, sae: sae_b },
            stock,
            keys_per_second: modelled.unwrap_or(rate),
        };
        let _flush_at_exit = logging::start();
        prepare_process(Some(1))?.block_on(simulator::run(settings, home))
    }
}

fn rate(text: &str) -> Result<f64, String> {
    up_to(MAX_RATE, text).ok_or_else(|| format!("give a number from 0 to {MAX_RATE}, such as 0.5"))
}

fn kilometres(text: &str) -> Result<f64, String> {
    up_to(MAX_KILOMETRES, text.strip_suffix("km").unwrap_or(text))
        .ok_or_else(|| format!("give a length from 0 to {MAX_KILOMETRES} km"))
}

/// Without its sign, 0.25 could be a quarter or a quarter of a percent.
fn share(text: &str) -> Result<f64, String> {
    let percent = text.strip_suffix('%').and_then(|number| up_to(MAX_ERROR_PERCENT, number));
    percent.map(|percent| percent / 100.0).ok_or_else(|| {
        format!("give 0% to {MAX_ERROR_PERCENT}%, with the percent sign, such as 1.5%")
    })
}

fn up_to(limit: f64, text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|number| (0.0..=limit).contains(number))
}

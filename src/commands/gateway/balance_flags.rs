//! The flags for load balancing and health checks, which `serve` and `connect` share.

use std::num::{NonZeroU16, NonZeroU32};
use std::time::Duration;

use clap::Args;
use qshield_net::address::UpstreamAddress;
use qshield_proxy::settings::{self, Authority, Balance, Forward, HealthCheck, Probe};

#[derive(Args)]
#[command(next_help_heading = "Load balancing")]
pub(crate) struct BalanceFlags {
    /// How to choose among every --to, and every address of a name: failover, round-robin or
    /// least-connections [default: failover]
    #[arg(long, value_name = "METHOD")]
    balance: Option<Balance>,
    /// Check each address by connecting, by a TLS handshake, or by an HTTP GET that must answer 2xx or 3xx
    #[arg(long, value_name = "tcp|tls|/PATH")]
    health_check: Option<Probe>,
    /// Time between checks [default: 2s]
    #[arg(long, value_name = "TIME", value_parser = settings::check_time)]
    health_check_interval: Option<Duration>,
    /// Time allowed for a check [default: 2s]
    #[arg(long, value_name = "TIME", value_parser = settings::check_time)]
    health_check_timeout: Option<Duration>,
    /// Passed checks in a row that bring an address back [default: 2]
    #[arg(long, value_name = "N", value_parser = settings::check_count)]
    health_check_rise: Option<NonZeroU32>,
    /// Failed checks in a row that take an address out [default: 3]
    #[arg(long, value_name = "N", value_parser = settings::check_count)]
    health_check_fall: Option<NonZeroU32>,
    /// Check this port instead, in cleartext, such as another gateway's --admin port
    #[arg(long, value_name = "PORT", value_parser = settings::check_port)]
    health_check_port: Option<NonZeroU16>,
    /// The Host header of an HTTP check [default: the server name, or else --to]
    #[arg(long, value_name = "HOST", value_parser = settings::check_host)]
    health_check_host: Option<Authority>,
}

impl BalanceFlags {
    pub(crate) fn forward(self, to: Vec<UpstreamAddress>) -> Forward {
        let health_check = HealthCheck {
            probe: self.health_check,
            interval: self.health_check_interval,
            timeout: self.health_check_timeout,
            rise: self.health_check_rise,
            fall: self.health_check_fall,
            port: self.health_check_port,
            host: self.health_check_host,
        };
        Forward {
            to,
            balance: self.balance.unwrap_or_default(),
            health_check,
            ..Forward::default()
        }
    }
}

//! What an operator asked of load balancing and health checks.

use std::num::{NonZeroU16, NonZeroU32};
use std::str::FromStr;
use std::time::Duration;

use hyper::http::uri::{Authority, PathAndQuery};
use qshield_base::toml_file;
use qshield_net::address::UpstreamAddress;

use super::settings::{Conflict, Forward, Protocol, conflict};

const SHORTEST_CHECK_TIME: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum Balance {
    #[default]
    Failover,
    RoundRobin,
    LeastConnections,
}

/// Each is its default where not given.
#[derive(Clone, Default)]
pub struct HealthCheck {
    pub probe: Option<Probe>,
    pub interval: Option<Duration>,
    pub timeout: Option<Duration>,
    pub rise: Option<NonZeroU32>,
    pub fall: Option<NonZeroU32>,
    pub port: Option<NonZeroU16>,
    pub host: Option<Authority>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Probe {
    Off,
    Tcp,
    Tls,
    Http(PathAndQuery),
}

impl HealthCheck {
    pub(crate) fn is_on(&self) -> bool {
        self.probe.as_ref().is_some_and(|probe| *probe != Probe::Off)
    }

    pub(crate) fn interval(&self) -> Duration {
        self.interval.unwrap_or(Duration::from_secs(2))
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(Duration::from_secs(2))
    }

    pub(crate) fn rise(&self) -> u32 {
        self.rise.map_or(2, NonZeroU32::get)
    }

    pub(crate) fn fall(&self) -> u32 {
        self.fall.map_or(3, NonZeroU32::get)
    }

    fn first_option(&self) -> Option<&'static str> {
        let given = [
            ("health_check_interval", self.interval.is_some()),
            ("health_check_timeout", self.timeout.is_some()),
            ("health_check_rise", self.rise.is_some()),
            ("health_check_fall", self.fall.is_some()),
            ("health_check_port", self.port.is_some()),
            ("health_check_host", self.host.is_some()),
        ];
        given.into_iter().find_map(|(key, is_given)| is_given.then_some(key))
    }
}

impl Forward {
    pub(crate) fn check_health_check(&self, protocol: Protocol) -> Result<(), Conflict> {
        let check = &self.health_check;
        let has_unix_socket = self.to.iter().any(|to| matches!(to, UpstreamAddress::Unix(_)));
        match &check.probe {
            None => check.first_option().map_or(Ok(()), |key| {
                conflict(key, "nothing is checked; give `health_check` as well")
            }),
            Some(Probe::Off) => Ok(()),
            _ if self.to.is_empty() => conflict("health_check", "there is no upstream; give `to`"),
            Some(Probe::Tls) if self.tls.is_none() => conflict(
                "health_check",
                "the upstream is reached in cleartext; use tcp or an HTTP path",
            ),
            Some(Probe::Tls) if check.port.is_some() => conflict(
                "health_check_port",
                "a check on another port is made in cleartext; use tcp or an HTTP path",
            ),
            Some(Probe::Http(_)) if protocol == Protocol::Postgres && check.port.is_none() => {
                conflict(
                    "health_check",
                    "PostgreSQL doesn't speak HTTP; use tcp or tls, or give `health_check_port`",
                )
            }
            _ if check.port.is_some() && has_unix_socket => {
                conflict("health_check_port", "a Unix socket has no port; leave this out")
            }
            _ => Ok(()),
        }
    }
}

impl FromStr for Balance {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // HAProxy and nginx write these as roundrobin, leastconn and least_conn.
        match text.to_ascii_lowercase().replace(['-', '_', ' '], "").as_str() {
            "failover" => Ok(Self::Failover),
            "roundrobin" => Ok(Self::RoundRobin),
            "leastconnections" | "leastconn" => Ok(Self::LeastConnections),
            _ => Err(format!("write failover, round-robin or least-connections, not {text:?}")),
        }
    }
}

impl FromStr for Probe {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "off" | "false" => Ok(Self::Off),
            "tcp" => Ok(Self::Tcp),
            "tls" => Ok(Self::Tls),
            path if path.starts_with('/') => text.parse().map(Self::Http).map_err(|_| {
                format!("{text:?} isn't a valid path; percent-encode spaces and the like")
            }),
            _ => {
                Err(format!("write tcp, tls, an HTTP path such as /healthz, or off, not {text:?}"))
            }
        }
    }
}

pub fn check_time(text: &str) -> Result<Duration, String> {
    Some(toml_file::duration(text)?)
        .filter(|time| *time >= SHORTEST_CHECK_TIME)
        .ok_or_else(|| "give 10ms or longer".to_owned())
}

pub fn check_count(text: &str) -> Result<NonZeroU32, String> {
    text.parse().map_err(|_| format!("{text:?} isn't a number of checks, such as 3"))
}

pub fn check_port(text: &str) -> Result<NonZeroU16, String> {
    text.parse().map_err(|_| format!("{text:?} isn't a port from 1 to 65535"))
}

pub fn check_host(text: &str) -> Result<Authority, String> {
    let host = text.parse().ok().filter(|_| !text.contains('@'));
    host.ok_or_else(|| format!("{text:?} isn't a host name, such as api.example"))
}

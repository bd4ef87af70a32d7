//! Reading one value, whether from a flag or from a key in the file.

use std::str::FromStr;

use qshield_base::toml_file::timeout;
use qshield_base::units;

use super::settings::{AccessLogTarget, CrlSource, InitialWindow, Mss, Protocol, Switched};

const MAX_WORKERS: usize = 1024;

const LEAST_MEMORY: usize = 32 << 20;

impl FromStr for CrlSource {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.contains("://") { text.parse().map(Self::Url) } else { Ok(Self::File(text.into())) }
    }
}

impl FromStr for Switched {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if is_off(text) { Ok(Self(None)) } else { timeout(text).map(|time| Self(Some(time))) }
    }
}

impl FromStr for Protocol {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "tcp" => Ok(Self::Tcp),
            "postgres" | "postgresql" => Ok(Self::Postgres),
            "http" => Ok(Self::Http),
            _ => Err(format!("{text:?} isn't a protocol; use tcp, postgres or http")),
        }
    }
}

impl FromStr for AccessLogTarget {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "" | "true" => Err("give a file, - for standard output, or off".to_owned()),
            "-" => Ok(Self::Stdout),
            _ if is_off(text) => Ok(Self::Off),
            path => Ok(Self::File(path.into())),
        }
    }
}

fn is_off(text: &str) -> bool {
    text.eq_ignore_ascii_case("off") || text == "false"
}

impl FromStr for InitialWindow {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "off" => Ok(Self::Off),
            _ => Err("give auto or off"),
        }
    }
}

impl FromStr for Mss {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bytes = text.parse().ok().filter(|bytes| (536..=8960).contains(bytes));
        bytes.map(Self).ok_or("give a number of bytes from 536 to 8960, such as 1200")
    }
}

pub fn workers(text: &str) -> Result<usize, String> {
    let count = text.parse().ok().filter(|count| (1..=MAX_WORKERS).contains(count));
    count.ok_or_else(|| format!("give a number from 1 to {MAX_WORKERS}"))
}

pub fn max_memory(text: &str) -> Result<usize, String> {
    // Kubernetes writes Mi and Gi.
    let unit_end = if text.ends_with('i') { "B" } else { "" };
    let bytes = units::bytes(&format!("{text}{unit_end}")).map(|bytes| bytes as usize);
    bytes.ok().filter(|bytes| *bytes >= LEAST_MEMORY).ok_or_else(|| {
        let least = LEAST_MEMORY >> 20;
        format!("{text:?} isn't a size of {least}MiB or more; write one such as 512MiB or 2GB")
    })
}

pub fn alpn(text: &str) -> Result<String, String> {
    let plain = text.bytes().all(|byte| byte.is_ascii_graphic() && byte != b',');
    if plain && (1..=255).contains(&text.len()) {
        Ok(text.to_owned())
    } else {
        Err(format!("{text:?} isn't one protocol name, such as h2 or http/1.1"))
    }
}

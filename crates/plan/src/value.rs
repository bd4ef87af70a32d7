//! The quantities of a scenario, each within its limits. Files and flags share them.

use std::ops::RangeInclusive;

use qshield_base::{toml_file, units};

const MAX_NAME_LETTERS: usize = 200;

pub fn rate(text: &str) -> Result<f64, String> {
    let rate = units::per_second(text)?;
    if rate == 0.0 {
        Ok(rate)
    } else {
        within(rate, 1e-6..=1e9, "0, or from 0.000001 to 1e9 a second")
    }
}

pub fn capacity(text: &str) -> Result<f64, String> {
    within(units::bits_per_second(text)?, 1.0..=1e15, "from 1bit/s to 1000Tbit/s")
}

pub fn loss(text: &str) -> Result<f64, String> {
    let loss = units::share(text)?;
    (loss < 1.0).then_some(loss).ok_or_else(|| {
        format!("a loss of {text} loses every packet; for one in a hundred write 1% or 0.01")
    })
}

pub fn headroom(text: &str) -> Result<f64, String> {
    within(units::share(text)?, 0.0..=0.99, "from 0% to 99%")
}

pub fn seconds(text: &str) -> Result<f64, String> {
    Ok(toml_file::duration(&text.to_lowercase())?.as_secs_f64())
}

pub fn cpus(text: &str) -> Result<f64, String> {
    if text.eq_ignore_ascii_case("unlimited") {
        return Ok(f64::INFINITY);
    }
    within(units::number(text)?, 0.001..=1e9, "from 0.001 to 1e9, or `unlimited`")
}

pub fn concurrency(text: &str) -> Result<f64, String> {
    within(units::number(text)?, 1.0..=1e12, "from 1 to 1e12")
}

/// Of the connections; `true` is all of them.
pub fn share(text: &str) -> Result<f64, String> {
    switch(text).map(f64::from).or_else(|_| units::share(text))
}

pub(crate) fn clock(text: &str) -> Result<f64, String> {
    within(units::hertz(text)?, 1e3..=1e12, "from 1kHz to 1000GHz")
}

pub(crate) fn efficiency(text: &str) -> Result<f64, String> {
    within(units::share(text)?, 0.001..=1.0, "from 0.1% to 100%")
}

pub(crate) fn overhead(text: &str) -> Result<f64, String> {
    within(units::ratio(text)?, 0.0..=1000.0, "up to 1000")
}

pub(crate) fn cycles(text: &str) -> Result<f64, String> {
    within(units::number(text)?, 0.0..=1e13, "up to 1e13")
}

pub(crate) fn bytes(text: &str) -> Result<f64, String> {
    within(units::bytes(text)?, 0.0..=1e10, "up to 10GB")
}

pub(crate) fn switch(text: &str) -> Result<bool, String> {
    match text.to_lowercase().as_str() {
        "true" | "yes" | "on" => Ok(true),
        "false" | "no" | "off" => Ok(false),
        _ => Err(format!("{text:?} is neither true nor false")),
    }
}

pub(crate) fn name(text: &str) -> Result<String, String> {
    let fits = (1..=MAX_NAME_LETTERS).contains(&text.chars().count());
    fits.then(|| text.to_owned())
        .ok_or_else(|| format!("a name has from 1 to {MAX_NAME_LETTERS} letters"))
}

pub(crate) fn within(
    value: f64,
    range: RangeInclusive<f64>,
    expected: &str,
) -> Result<f64, String> {
    range
        .contains(&value)
        .then_some(value)
        .ok_or_else(|| format!("out of range; give a value {expected}"))
}

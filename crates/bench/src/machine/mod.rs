//! What this machine is, and what a process has used of it.

pub(crate) mod energy;

use std::fs::read_to_string;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};

pub(crate) fn describe() -> Value {
    let read = |path| read_to_string(path).ok();
    json!({
        "cpu": read("/proc/cpuinfo").and_then(|all| field(&all, "model name").map(str::to_owned)),
        "cores": read("/proc/cpuinfo").map(|all| all.lines().filter(|line| line.starts_with("processor")).count()),
        "congestion_control": read("/proc/sys/net/ipv4/tcp_congestion_control").map(|text| text.trim().to_owned()),
        "kernel": read("/proc/sys/kernel/osrelease").map(|text| text.trim().to_owned()),
        "qshield": env!("CARGO_PKG_VERSION"),
    })
}

/// Keeps this thread, and the threads that it goes on to start, on one CPU.
pub fn pin(cpu: usize) -> Result<()> {
    let unusable =
        || format!("can't pin to CPU {cpu}; `taskset -cp $$` lists those that you may use");
    ensure!(cpu < CpuSet::MAX_CPU, unusable());
    let mut only = CpuSet::new();
    only.set(cpu);
    sched_setaffinity(None, &only).with_context(unusable)
}

/// A process that `start` makes is on that CPU from its first instruction.
pub(crate) fn starting_on<T>(cpu: Option<usize>, start: impl FnOnce() -> T) -> Result<T> {
    let before = sched_getaffinity(None)?;
    cpu.map(pin).transpose()?;
    let started = start();
    sched_setaffinity(None, &before)?;
    Ok(started)
}

/// In the kernel and out of it, for all its threads, to a clock tick.
pub(crate) fn cpu_time(pid: u32) -> Option<Duration> {
    let stat = read_to_string(format!("/proc/{pid}/stat")).ok()?;
    // Its name may hold anything, and ends with the last bracket.
    let mut ticks = stat.rsplit_once(") ")?.1.split(' ').skip(11).map(str::parse::<u64>);
    let total = ticks.next()?.ok()? + ticks.next()?.ok()?;
    Some(Duration::from_secs_f64(total as f64 / rustix::param::clock_ticks_per_second() as f64))
}

pub(crate) fn thread_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// The first CPU's cycles a second, at this moment.
pub(crate) fn clock() -> Option<f64> {
    let megahertz: f64 = field(&read_to_string("/proc/cpuinfo").ok()?, "cpu MHz")?.parse().ok()?;
    (megahertz >= 1.0).then_some(megahertz.round() * 1e6)
}

pub(crate) fn peak_memory_mib(pid: u32) -> Option<f64> {
    Some(memory_kib(pid, "VmHWM")? / 1024.0)
}

pub(crate) fn resident_bytes(pid: u32) -> Option<f64> {
    Some(memory_kib(pid, "VmRSS")? * 1024.0)
}

fn memory_kib(pid: u32, name: &str) -> Option<f64> {
    field(&read_to_string(format!("/proc/{pid}/status")).ok()?, name)?
        .strip_suffix(" kB")?
        .parse()
        .ok()
}

/// Shows only on a terminal, and is drawn only between measurements.
pub(crate) fn progress(steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {wide_msg}");
    let bar = ProgressBar::new(steps as u64)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
    bar.with_finish(indicatif::ProgressFinish::AndClear)
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| Some(line.strip_prefix(name)?.split_once(':')?.1.trim()))
}

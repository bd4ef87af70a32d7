//! One program for all the fuzz targets, of which `QSHIELD_FUZZ_TARGET` picks one. `scripts/measure/run fuzz` runs it.

#![no_main]

mod messages;
mod targets;

use std::path::PathBuf;
use std::sync::LazyLock;

use qshield_findings::{Inventory, Scan, Sites};
use tokio::runtime::{Builder, Runtime};

const SEPARATOR: &[u8] = b"\n--\n";

static TARGET: LazyLock<fn(&[u8])> =
    LazyLock::new(|| match &*std::env::var("QSHIELD_FUZZ_TARGET").unwrap_or_default() {
        "capture" => targets::capture::run,
        "certificate" => targets::certificate::run,
        "conversation" => targets::conversation::run,
        "dashboard" => targets::dashboard::run,
        "kubernetes" => targets::kubernetes::run,
        "library" => targets::library::run,
        "message" => targets::message::run,
        "opening" => targets::opening::run,
        "request" => targets::request::run,
        "scan_input" => targets::scan_input::run,
        "scanned_file" => targets::scanned_file::run,
        "scenario" => targets::scenario::run,
        "settings" => targets::settings::run,
        other => {
            panic!("QSHIELD_FUZZ_TARGET must name a file in fuzz/src/targets, and is {other:?}")
        }
    });

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));

/// Where a target has several parsers, an input's first line picks one.
fn first_line(input: &[u8]) -> (&str, &[u8]) {
    let mut halves = input.splitn(2, |byte| *byte == b'\n');
    let line = str::from_utf8(halves.next().unwrap_or_default());
    (line.unwrap_or_default(), halves.next().unwrap_or_default())
}

/// Splits at each line of two dashes. Parts that are missing are empty.
fn parts<const N: usize>(mut input: &[u8]) -> [&[u8]; N] {
    [(); N].map(|()| {
        let end = input.windows(SEPARATOR.len()).position(|window| window == SEPARATOR);
        let (part, rest) = input.split_at(end.unwrap_or(input.len()));
        input = rest.get(SEPARATOR.len()..).unwrap_or_default();
        part
    })
}

/// For a parser that takes a path. The folder stays, so `scripts/measure/run fuzz` sets `TMPDIR`.
fn saved(name: &str, bytes: &[u8]) -> PathBuf {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| tempfile::tempdir().unwrap().keep());
    let path = FOLDER.join(name);
    std::fs::write(&path, bytes).unwrap();
    path
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<Runtime> =
        LazyLock::new(|| Builder::new_current_thread().enable_time().build().unwrap());
    RUNTIME.block_on(future)
}

fn assess(inventory: Inventory) -> Scan {
    inventory.into_scan(|finding| Sites::default().assess(finding))
}

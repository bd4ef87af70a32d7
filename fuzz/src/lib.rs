//! What the fuzz targets share. `scripts/measure/run fuzz` runs them.

pub mod messages;

use std::path::PathBuf;
use std::sync::LazyLock;

use qshield_findings::{Inventory, Scan, Sites};
use tokio::runtime::{Builder, Runtime};

const SEPARATOR: &[u8] = b"\n--\n";

/// Where a target has several parsers, an input's first line picks one.
pub fn first_line(input: &[u8]) -> (&str, &[u8]) {
    let mut halves = input.splitn(2, |byte| *byte == b'\n');
    let line = str::from_utf8(halves.next().unwrap_or_default());
    (line.unwrap_or_default(), halves.next().unwrap_or_default())
}

/// Splits at each line of two dashes. Parts that are missing are empty.
pub fn parts<const N: usize>(mut input: &[u8]) -> [&[u8]; N] {
    [(); N].map(|()| {
        let end = input.windows(SEPARATOR.len()).position(|window| window == SEPARATOR);
        let (part, rest) = input.split_at(end.unwrap_or(input.len()));
        input = rest.get(SEPARATOR.len()..).unwrap_or_default();
        part
    })
}

/// For a parser that takes a path. The folder stays, so `scripts/measure/run fuzz` sets `TMPDIR`.
pub fn saved(name: &str, bytes: &[u8]) -> PathBuf {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| tempfile::tempdir().unwrap().keep());
    let path = FOLDER.join(name);
    std::fs::write(&path, bytes).unwrap();
    path
}

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<Runtime> =
        LazyLock::new(|| Builder::new_current_thread().enable_time().build().unwrap());
    RUNTIME.block_on(future)
}

pub fn assess(inventory: Inventory) -> Scan {
    inventory.into_scan(|finding| Sites::default().assess(finding))
}

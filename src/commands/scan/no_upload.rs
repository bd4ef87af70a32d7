//! Stands in for `upload.rs` where there is no client of the control plane.

use std::path::Path;

use anyhow::{Result, bail};
use qshield_findings::Scan;

pub(super) enum Uploader {}

impl Uploader {
    pub(super) fn connect(_: Option<&Path>, _: Option<&Path>) -> Result<Self> {
        bail!(
            "--send needs Linux; save the scan with `--out scan.json`, and run `qshield report scan.json --send` on a Linux host"
        )
    }

    pub(super) fn send(&mut self, _: &Scan) -> Result<()> {
        match *self {}
    }
}

//! `--send`: giving a scan's findings to the control plane.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use qshield_agent::Client;
use qshield_findings::{Finding, Found, Scan};
use qshield_fleet::api::FindingsUpload;
use tokio::runtime::Runtime;

use crate::commands::control;

/// Well inside the control plane's limit on a request.
const BATCH_BYTES: usize = 128 << 10;
const MAX_FINDING_BYTES: usize = 32 << 10;

pub(super) struct Uploader {
    runtime: Runtime,
    client: Client,
}

impl Uploader {
    pub(super) fn connect(token_file: Option<&Path>, home: Option<&Path>) -> Result<Self> {
        let home = home.context("give the control plane's home with --home, or a token");
        let runtime = control::runtime()?;
        Ok(Self { client: runtime.block_on(control::connect(token_file, home))?, runtime })
    }

    pub(super) fn send(&mut self, scan: &Scan) -> Result<()> {
        let Self { runtime, client } = self;
        ensure!(
            scan.findings.iter().all(|one| one.file().is_none() || one.name().is_some()),
            "nothing was sent, since the inventory can't tell unnamed scans of files apart; scan again with --name"
        );
        let size = |finding: &Finding| serde_json::to_vec(finding).map_or(0, |json| json.len());
        let mut post = |findings, replaces, probed| {
            runtime
                .block_on(client.send_findings(&FindingsUpload { findings, replaces, probed }))
                .context("not all findings were sent")
        };
        let (mut batch, mut bytes) = (Vec::new(), 0);
        let mut replaces = scan.files.as_ref().and_then(|tree| tree.name.clone());
        for finding in &scan.findings {
            // A server chooses how long these are, and mustn't keep the other findings out that way.
            let mut finding = finding.clone();
            if size(&finding) > MAX_FINDING_BYTES
                && let Found::Network(one) = &mut finding.found
            {
                (one.supported, one.chain) = Default::default();
            }
            bytes += size(&finding);
            batch.push(finding);
            if bytes >= BATCH_BYTES {
                post(std::mem::take(&mut batch), replaces.take(), Vec::new())?;
                bytes = 0;
            }
        }
        if !batch.is_empty() || replaces.is_some() {
            post(batch, replaces, Vec::new())?;
        }
        let range_bytes = scan.probed.iter().filter_map(|range| serde_json::to_vec(range).ok());
        let largest = range_bytes.map(|json| json.len()).max().unwrap_or(1);
        for ranges in
            scan.probed.chunks((BATCH_BYTES / largest).clamp(1, FindingsUpload::MAX_PROBED))
        {
            post(Vec::new(), None, ranges.to_vec())?;
        }
        Ok(())
    }
}

//! Making and verifying evidence.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use qshield_agent::Client;
use qshield_base::files;
use qshield_control::ControlHome;
use qshield_fleet::api::{EvidenceReport, PolicyRecord};
use qshield_fleet::evidence;
use serde::Deserialize;
use serde_json::{Value, json};

use super::observe;
use super::period::Period;
use super::table::{cells, print, table};
use crate::support::output::Output;

/// The last 30 days', unless a period is given
#[derive(Args)]
pub(super) struct Evidence {
    #[command(flatten)]
    period: Period,
    /// Write the signed report to this new file; --format json prints it
    #[arg(long, short, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Check a report instead; this needs no control plane
    #[arg(long, value_name = "FILE", conflicts_with_all = ["from", "to", "out"])]
    verify: Option<PathBuf>,
    /// The fleet's revision.pub, or the hex in it [default: the one in the home]
    #[arg(long, value_name = "FILE|HEX", requires = "verify")]
    key: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
}

impl Evidence {
    pub(super) async fn execute(
        self,
        home: Result<&Path>,
        client: impl Future<Output = Result<Client>>,
    ) -> Result<()> {
        if let Some(file) = &self.verify {
            let own = || {
                home.ok()
                    .map(|home| ControlHome::of(home).public_key())
                    .filter(|path| path.exists())
            };
            let key = self
                .key
                .or_else(own)
                .context("give --key, with the revision.pub that the fleet's owner gave you")?;
            let (key, text) = (read_key(&key)?, files::read_text(file, evidence::MAX_BYTES)?);
            let (report, newer_keys) =
                evidence::verify(&text, &key).with_context(|| file.display().to_string())?;
            let is_replaced = newer_keys > 0;
            if is_replaced {
                eprintln!(
                    "note: its key has since been replaced; if that one was stolen, only a copy from before the theft proves anything"
                );
            }
            let lines = [
                vec!["verified: the fleet signed this, and it is unaltered".to_owned()],
                summary(&report)?,
            ]
            .concat();
            return print(
                &self.output,
                lines,
                json!({ "verified": true, "key_replaced": is_replaced, "report": report }),
            );
        }

        if let Some(file) = &self.out {
            ensure!(!file.exists(), "{} exists; choose a new name", file.display());
        }
        let signed = client.await?.evidence(&self.period.query()).await?;
        match &self.out {
            Some(file) => {
                files::write_public(file, &(serde_json::to_string_pretty(&signed)? + "\n"))?
            }
            None if !self.output.is_json() => {
                eprintln!("this is a summary; --out FILE writes the signed report")
            }
            None => {}
        }
        print(&self.output, summary(&signed["report"])?, signed)
    }
}

/// From the hex itself, or from a file that holds it.
fn read_key(given: &Path) -> Result<Vec<Vec<u8>>> {
    if let Some(key) = given.to_str().and_then(evidence::parse_keys) {
        return Ok(key);
    }
    evidence::parse_keys(&files::read_text(given, 1 << 20)?).with_context(|| {
        format!(
            "{}: not a fleet's public key; give revision.pub from its key folder",
            given.display()
        )
    })
}

fn summary(report: &Value) -> Result<Vec<String>> {
    let EvidenceReport { from, to, nodes, policies, traffic, exceptions, gaps, .. } =
        EvidenceReport::deserialize(report)?;
    let details = exceptions.iter().map(|one| format!("- {}", one.detail));
    let mut sections = vec![
        vec![format!("from {from} to {to}; {nodes} nodes")],
        table(
            &policies,
            ["REVISION", "FROM", "BY", "WHAT"],
            |PolicyRecord { revision: one, .. }| {
                cells![one.revision, one.time, one.actor, one.summary]
            },
        ),
        observe::tenants(&traffic.tenants),
        [format!("exceptions: {}", exceptions.len())].into_iter().chain(details).collect(),
        vec![format!("gaps in reporting: {}", gaps.count)],
    ];
    if gaps.count != 0 {
        sections.push(table(&gaps.longest, ["NODE", "FROM", "TO"], |gap| {
            cells![gap.node, gap.from, gap.to]
        }));
    }
    Ok(sections.join(&String::new()))
}

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use qshield_proxy::Source;
use serde_json::json;

use super::join::JoinFlags;
use crate::support::logging;
use crate::support::output::Output;

#[derive(Args)]
pub(crate) struct Run {
    /// The settings; paths in it are relative to its folder
    #[arg(value_name = "FILE.toml")]
    file: PathBuf,
    /// Check the file and all that it names, then exit
    #[arg(long)]
    check: bool,
    /// The passphrase of encrypted keys and PKCS#12 files, on the first line of this file
    #[arg(long, value_name = "FILE")]
    passphrase_file: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    join: JoinFlags,
}

impl Run {
    pub(crate) fn execute(self, home: Option<PathBuf>) -> Result<()> {
        let source = Source::File(self.file, self.passphrase_file);
        if !self.check {
            return start(source, home, self.join);
        }
        let checked =
            qshield_proxy::check(&source, home.as_deref(), self.join.for_check(home.as_deref())?)?;
        for warning in &checked.warnings {
            eprintln!("warning: {warning}");
        }
        let routes: Vec<_> = checked
            .routes
            .iter()
            .map(|(listen, summary)| json!({ "listen": listen, "summary": summary }))
            .collect();
        let rows = checked.routes.into_iter().map(|(listen, summary)| [listen, summary]);
        let rows = [["LISTEN", "ROUTE"].map(str::to_owned)].into_iter().chain(rows);
        self.output.print(rows, json!({ "routes": routes, "warnings": checked.warnings }))
    }
}

pub(crate) fn start(source: Source, home: Option<PathBuf>, join: JoinFlags) -> Result<()> {
    qshield_proxy::claim_inherited_sockets();
    let agent = join.agent(home.as_deref())?;
    let _flush_at_exit = logging::start();
    qshield_proxy::run(source, home, agent)
}

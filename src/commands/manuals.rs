//! Completions and man pages, made from the same definitions as `--help`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, Command};
use clap_complete::Shell;

use crate::support::output::print_text;

#[derive(Args)]
pub(crate) struct Completions {
    #[arg(ignore_case = true)]
    shell: Shell,
}

#[derive(Args)]
pub(crate) struct ManPages {
    /// Gets a page for each command, such as qshield-serve.1
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

impl Completions {
    pub(crate) fn execute(self, mut cli: Command) -> Result<()> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut cli, "qshield", &mut script);
        print_text(&String::from_utf8(script)?)
    }
}

impl ManPages {
    pub(crate) fn execute(self, cli: Command) -> Result<()> {
        std::fs::create_dir_all(&self.folder)
            .and_then(|()| clap_mangen::generate_to(cli, &self.folder))
            .with_context(|| format!("can't write to {}", self.folder.display()))
    }
}

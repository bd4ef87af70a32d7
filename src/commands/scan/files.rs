//! `qshield scan files`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use clap::Args;
use qshield_discover::files::{Baseline, Files, Rules, Selection, TokenLogin};

use super::output::{OutputFlags, RiskFlags};
use crate::support::passphrase;

#[derive(Args)]
pub(crate) struct FilesCommand {
    /// Files, folders, archives and images [default: the working folder, unless there is --pkcs11]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// What to call this tree or host. A later scan with the name replaces this one in an inventory
    #[arg(long)]
    name: Option<String>,
    /// A TOML file of your own rules, added to the built-in ones
    #[arg(long, value_name = "FILE")]
    rules: Vec<PathBuf>,
    /// An earlier scan, as JSON. Only findings that it lacks count for --fail-on
    #[arg(long, value_name = "SCAN.json")]
    baseline: Option<PathBuf>,
    /// Leave out what this fits, written as in .gitignore
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<String>,
    /// Also read the source and dependencies that .gitignore leaves out or an archive bundles, and all that .qshieldignore does
    #[arg(long)]
    no_ignore: bool,
    /// Also search each folder's git history for private keys that were committed and removed
    #[arg(long)]
    git_history: bool,
    /// A passphrase to try on PKCS#12 files and encrypted keys
    #[arg(long, value_name = "FILE")]
    passphrase_file: Option<PathBuf>,
    /// Load this PKCS#11 module, and list its tokens' mechanisms and keys
    #[arg(long, value_name = "MODULE.so")]
    pkcs11: Option<PathBuf>,
    /// Read only the token with this label
    #[arg(long, value_name = "LABEL", requires = "pkcs11")]
    token: Option<String>,
    /// The token's user PIN, to list its private keys too
    #[arg(long, value_name = "FILE", requires = "pkcs11")]
    pin_file: Option<PathBuf>,
    #[command(flatten)]
    risk: RiskFlags,
    #[command(flatten)]
    output: OutputFlags,
}

impl FilesCommand {
    pub(super) fn execute(mut self, home: Option<&Path>) -> Result<ExitCode> {
        self.output.check_name(self.name.as_deref(), "the repository's or the host's")?;
        let secret = |file: Option<&Path>| {
            file.map(|file| passphrase::read(Some(file), ""))
                .transpose()
                .map_err(|error| anyhow!(error))
        };
        let (passphrase, pin) =
            (secret(self.passphrase_file.as_deref())?, secret(self.pin_file.as_deref())?);
        let (rules, sites) = (Rules::load(&self.rules)?, self.risk.sites(Vec::new())?);
        let baseline = self.baseline.as_deref().map(Baseline::load).transpose()?;
        let mut sink = self.output.open(home)?;

        let files = Files::new(&rules, self.name, passphrase.as_deref().map(String::as_str));
        if let Some(module) = &self.pkcs11 {
            let pin = pin.as_deref().map(String::as_str);
            files.read_module(module, &TokenLogin { token: self.token.as_deref(), pin })?;
        } else if self.paths.is_empty() {
            self.paths.push(".".into());
        }
        let selection = Selection { reads_ignored: self.no_ignore, excluded: self.exclude };
        files.read(&self.paths, &selection)?;
        if self.git_history {
            for folder in &self.paths {
                files.read_history(folder, &selection)?;
            }
        }
        let mut scan = files.finish().into_scan(|one| sites.assess(one));
        baseline.into_iter().for_each(|baseline| baseline.mark(&mut scan, &self.paths));
        sink.deliver(&scan, None)
    }
}

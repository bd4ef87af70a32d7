//! Windows and macOS, which lack the commands that run a gateway, a fleet or a server.

use std::iter::successors;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Command, CommandFactory, Subcommand};

const NEED_LINUX: [&str; 13] = [
    "bench",
    "ca acme",
    "connect",
    "control",
    "intercept",
    "kubernetes",
    "qkd",
    "run",
    "scan kubernetes",
    "scan live",
    "serve",
    "token fetch",
    "token rotate",
];
/// What Linux gives the main thread. Windows gives it an eighth of that.
const STACK_BYTES: usize = 8 << 20;

#[derive(Subcommand)]
pub(crate) enum LinuxCommand {}

impl LinuxCommand {
    pub(crate) fn execute(self, _: Option<PathBuf>) -> Result<()> {
        match self {}
    }
}

pub(crate) fn start(run: fn() -> ExitCode) -> ExitCode {
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(run);
    crate::exit_code(
        thread.map(|thread| thread.join().unwrap_or(ExitCode::FAILURE)).map_err(Into::into),
    )
}

/// Exits if the command needs Linux, which clap would only call unrecognised.
pub(crate) fn refuse_missing_command() {
    let Ok(matches) = taking_any_subcommand(crate::Cli::command()).try_get_matches() else {
        return;
    };
    let words = successors(matches.subcommand(), |(_, inner)| inner.subcommand());
    let name = Vec::from_iter(words.map(|(word, _)| word)).join(" ");
    if NEED_LINUX.contains(&name.as_str()) {
        crate::bad_usage(
            "",
            &format!(
                "`qshield {name}` needs Linux; run it on a Linux host, container or virtual machine"
            ),
        );
    }
}

fn taking_any_subcommand(command: Command) -> Command {
    let has_any = command.has_subcommands();
    command.allow_external_subcommands(has_any).mut_subcommands(taking_any_subcommand)
}

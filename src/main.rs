//! The qshield command: each subcommand parses, calls a crate and prints.

// Some shared helpers serve only the commands that need Linux.
#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

mod commands;
#[cfg_attr(target_os = "linux", path = "platform/linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "platform/other.rs")]
mod platform;
mod support;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use self::commands::library::{encrypt, key, rewrap, sign};
use self::commands::pki::{ca, cert, inspect};
use self::commands::{manuals, plan, policy, scan, token};
use self::support::logging::{self, LogFlags};

/// Post-quantum TLS in front of unchanged services
#[derive(Parser)]
#[command(version, max_term_width = 100)]
struct Cli {
    /// Where qshield keeps its state [default: $XDG_DATA_HOME/qshield or ~/.local/share/qshield]
    #[arg(long, global = true, env = "QSHIELD_HOME", value_name = "DIR")]
    // Only commands that need Linux keep any.
    #[arg(hide = !cfg!(target_os = "linux"))]
    home: Option<PathBuf>,
    #[command(flatten)]
    log: LogFlags,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Linux(platform::LinuxCommand),
    /// Find what a quantum computer would break: in servers, captures, live traffic, logs or files
    #[command(subcommand)]
    Scan(scan::ScanCommand),
    /// Merge scans, and show what has changed
    Report(scan::ReportCommand),
    /// Predict the cores, bandwidth and latency that post-quantum needs, and what runs out first
    Plan(plan::PlanCommand),
    /// List and explain policies
    #[command(subcommand)]
    Policy(policy::PolicyCommand),
    /// Run a certificate authority
    #[command(subcommand)]
    Ca(ca::CaCommand),
    /// Verify a certificate
    #[command(subcommand)]
    Cert(cert::CertCommand),
    /// Explain a certificate, chain, key, request, CRL or PKCS#12 file
    Inspect(inspect::Inspect),
    /// Make, convert and rotate keys for encrypting and signing
    #[command(subcommand)]
    Key(key::KeyCommand),
    /// Encrypt a file or a stream, in age's format
    Encrypt(encrypt::Encrypt),
    /// Decrypt an age file or stream
    Decrypt(encrypt::Decrypt),
    /// Move age files to other post-quantum recipients, in place
    Rewrap(rewrap::Rewrap),
    /// Sign a file
    Sign(sign::Sign),
    /// Verify a file's signature
    Verify(sign::Verify),
    /// Sign and verify JSON Web Tokens, or fetch a gateway's bearer token
    #[command(subcommand)]
    Token(token::TokenCommand),
    /// Print a shell's completions
    Completions(manuals::Completions),
    /// Write the man pages
    ManPages(manuals::ManPages),
}

fn main() -> ExitCode {
    platform::start(run)
}

fn run() -> ExitCode {
    if let Err(error) = support::key_file::check_none_is_a_key(std::env::args_os()) {
        bad_usage("", &error.to_string());
    }
    platform::refuse_missing_command();
    let cli = Cli::parse();
    cli.log.apply();
    let home = cli.home.or_else(default_home);
    let result = match cli.command {
        Command::Scan(command) => return exit_code(command.execute(home.as_deref())),
        Command::Report(report) => return exit_code(report.execute(home.as_deref())),
        Command::Linux(command) => command.execute(home),
        Command::Plan(command) => command.execute(),
        Command::Policy(command) => command.execute(),
        Command::Ca(command) => command.execute(),
        Command::Cert(command) => command.execute(),
        Command::Inspect(inspect) => inspect.execute(),
        Command::Key(command) => command.execute(),
        Command::Encrypt(encrypt) => encrypt.execute(),
        Command::Decrypt(decrypt) => decrypt.execute(),
        Command::Rewrap(rewrap) => rewrap.execute(),
        Command::Sign(sign) => sign.execute(),
        Command::Verify(verify) => verify.execute(),
        Command::Token(command) => command.execute(home.as_deref()),
        Command::Completions(command) => command.execute(Cli::command()),
        Command::ManPages(command) => command.execute(Cli::command()),
    };
    exit_code(result.map(|()| ExitCode::SUCCESS))
}

fn exit_code(result: anyhow::Result<ExitCode>) -> ExitCode {
    result.unwrap_or_else(|error| {
        logging::print_error(&error);
        ExitCode::FAILURE
    })
}

fn default_home() -> Option<PathBuf> {
    let xdg =
        std::env::var_os("XDG_DATA_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(xdg.or_else(|| Some(std::env::home_dir()?.join(".local/share")))?.join("qshield"))
}

/// Exits as clap does for any other bad usage.
fn bad_usage(subcommand: &str, message: &str) -> ! {
    let mut cli = Cli::command();
    cli.build();
    let found = subcommand.split(' ').try_fold(&cli, |command, name| command.find_subcommand(name));
    let mut command = found.unwrap_or(&cli).clone();
    command.error(clap::error::ErrorKind::ArgumentConflict, message).exit()
}

//! The commands and the set-up that only Linux has. `other.rs` stands in for this elsewhere.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;

use crate::commands::gateway::{connect, intercept, run, serve, usage};
use crate::commands::{bench, control, kubernetes, qkd};

/// glibc shrinks a connection's buffer in place, and the holes that leaves more than double the
/// memory of idle connections after a large transfer. An allocator with size classes doesn't.
#[global_allocator]
static ALLOCATOR: qshield_sys::CountingAllocator<mimalloc::MiMalloc> =
    qshield_sys::CountingAllocator(mimalloc::MiMalloc);

#[derive(Subcommand)]
pub(crate) enum LinuxCommand {
    /// Put post-quantum TLS in front of a service
    Serve(Box<serve::Serve>),
    /// Carry a cleartext client to a server over post-quantum TLS
    Connect(Box<connect::Connect>),
    /// Run the listeners in a TOML file
    Run(run::Run),
    /// Manage the firewall rules that hand unchanged programs' traffic to a sidecar
    #[command(subcommand)]
    Intercept(intercept::InterceptCommand),
    /// Bring workloads into a Kubernetes mesh, or run a pod's sidecar
    #[command(subcommand)]
    Kubernetes(kubernetes::KubernetesCommand),
    /// Run a fleet: enrol nodes, change their algorithms, and prove it
    Control(control::Control),
    /// Measure what post-quantum costs on this machine and on emulated paths
    #[command(subcommand)]
    Bench(bench::BenchCommand),
    /// Diagnose a QKD key manager, or simulate a pair
    #[command(subcommand, display_order = 100)]
    Qkd(qkd::QkdCommand),
}

impl LinuxCommand {
    pub(crate) fn execute(self, home: Option<PathBuf>) -> Result<()> {
        match self {
            Self::Serve(mut serve) => {
                let join = std::mem::take(&mut serve.join);
                let source = serve.source(join.is_joined(home.as_deref()));
                run::start(source.unwrap_or_else(|bad| usage("serve", bad)), home, join)
            }
            Self::Connect(mut connect) => {
                let join = std::mem::take(&mut connect.join);
                let source = connect.source(join.is_joined(home.as_deref()));
                run::start(source.unwrap_or_else(|bad| usage("connect", bad)), home, join)
            }
            Self::Control(control) => control.execute(home),
            Self::Run(run) => run.execute(home),
            Self::Intercept(command) => command.execute(home.as_deref()),
            Self::Kubernetes(command) => command.execute(),
            Self::Bench(command) => command.execute(),
            Self::Qkd(command) => command.execute(home.as_deref()),
        }
    }
}

pub(crate) fn start(run: fn() -> ExitCode) -> ExitCode {
    if cfg!(target_feature = "crt-static") {
        qshield_sys::use_built_in_name_services();
        qshield_pki::refuse_pkcs11_modules();
    }
    run()
}

/// Linux has them all.
pub(crate) fn refuse_missing_command() {}

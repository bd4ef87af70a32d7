//! `qshield kubernetes`: meshing a flow's workloads, and the two containers that the webhook adds to a pod.

use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use qshield_base::{files, toml_file};
use qshield_fleet::mesh::PROBE_PORT;
use qshield_fleet::token::Kind;
use qshield_fleet::{Address, Token};
use qshield_kubernetes::names::{NODE_VARIABLE, PROBES_VARIABLE};
use qshield_kubernetes::{Migration, Workload, probes};
use qshield_proxy::settings::Settings;
use qshield_proxy::{Source, every_address};
use qshield_tls::AllowedName;
use serde_json::json;
use tokio::net::TcpListener;

use crate::support::logging;
use crate::support::output::Output;

/// A pod's share of a large host is seldom more, and each thread costs memory.
const MAX_WORKERS: usize = 2;
const MAX_TOKEN_FILE_BYTES: u64 = 16 << 10;

#[derive(Subcommand)]
pub(crate) enum KubernetesCommand {
    /// Approve a proposed flow: label its two workloads and roll them, the server first
    Protect(Protect),
    /// Send all of a pod's TCP through its sidecar. On a host, this would lock everyone out
    Init(Init),
    /// Run a pod's sidecar
    Sidecar(Sidecar),
}

#[derive(Args)]
pub(crate) struct Protect {
    /// A Deployment, StatefulSet or DaemonSet
    #[arg(long, value_name = "NAMESPACE/KIND/NAME")]
    server: Workload,
    /// The same for its client
    #[arg(long, value_name = "NAMESPACE/KIND/NAME")]
    client: Workload,
    /// The server's port. Like its others, it goes on admitting cleartext
    #[arg(long, value_name = "PORT")]
    port: NonZeroU16,
    /// How long to wait for each to roll
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = toml_file::duration)]
    timeout: Duration,
    /// [default: KUBECONFIG or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context [default: its current one]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
pub(crate) struct Init {
    /// The sidecar's user, whose connections aren't intercepted
    #[arg(long, value_name = "UID")]
    sidecar_uid: u32,
    /// A port that still admits cleartext; repeat it for several
    #[arg(long, value_name = "PORT")]
    cleartext_port: Vec<NonZeroU16>,
}

#[derive(Args)]
pub(crate) struct Sidecar {
    /// HOST:PORT; repeat it for several
    #[arg(long, value_name = "ADDR", required = true)]
    control_plane: Vec<Address>,
    /// The public key of the control plane's CA
    #[arg(long, value_name = "HEX")]
    control_key: String,
    /// The public key that signs the fleet's revisions
    #[arg(long, value_name = "HEX")]
    revision_key: String,
    /// The pod's projected service-account token
    #[arg(long, value_name = "FILE")]
    token_file: PathBuf,
    /// A SPIFFE ID that may call this pod, or a prefix that ends in /*; repeat it for several
    #[arg(long, value_name = "ID", required = true)]
    allow: Vec<AllowedName>,
    /// The Kubernetes node that the pod runs on
    #[arg(long, value_name = "NAME", env = NODE_VARIABLE, default_value = "")]
    node_name: String,
    /// The probes to run for the kubelet, as the webhook writes them
    #[arg(long, value_name = "JSON", env = PROBES_VARIABLE, default_value = "{}")]
    probes: String,
}

impl KubernetesCommand {
    pub(crate) fn execute(self) -> Result<()> {
        match self {
            Self::Init(Init { sidecar_uid, cleartext_port }) => {
                qshield_proxy::intercept::install_pod_rules(sidecar_uid, &cleartext_port)
            }
            Self::Protect(protect) => super::control::runtime()?.block_on(protect.execute()),
            Self::Sidecar(sidecar) => sidecar.execute(),
        }
    }
}

impl Protect {
    async fn execute(self) -> Result<()> {
        let cluster =
            qshield_kubernetes::connect(self.kubeconfig.as_deref(), self.context.as_deref())
                .await?;
        // Both are checked before either is changed.
        let mut steps = vec![Migration::plan(&cluster, self.server, Some(self.port.get())).await?];
        if self.client != steps[0].workload {
            steps.push(Migration::plan(&cluster, self.client, None).await?);
        }
        for step in &steps {
            eprintln!("waiting for {} to roll", step.workload);
            step.run(self.timeout).await?;
        }
        let rows = Vec::from_iter(
            steps.into_iter().map(|step| [step.workload.to_string(), step.cleartext_ports]),
        );
        let workloads = Vec::from_iter(
            rows.iter().map(|[name, ports]| json!({ "name": name, "cleartext_ports": ports })),
        );
        let headings = ["MESHED", "STILL ADMITS CLEARTEXT ON"].map(str::to_owned);
        self.output.print([headings].into_iter().chain(rows), json!({ "workloads": workloads }))
    }
}

impl Sidecar {
    fn execute(self) -> Result<()> {
        let probes = serde_json::from_str(&self.probes).context("--probes")?;
        let token = Token {
            kind: Kind::Replicas,
            name: "this pod".to_owned(),
            addresses: self.control_plane,
            control_key: hex::decode(&self.control_key).context("--control-key")?,
            revision_key: hex::decode(&self.revision_key).context("--revision-key")?,
            first_key: None,
            secret: files::read_text(&self.token_file, MAX_TOKEN_FILE_BYTES)?
                .trim()
                .to_owned()
                .into(),
        };
        let source = Source::Flags(Box::new(Settings::for_pod(self.node_name.into(), self.allow)));
        let _flush_at_exit = logging::start();
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let runtime = qshield_net::prepare_process(Some(cores.min(MAX_WORKERS)))?;
        let result = runtime.block_on(async {
            // Before enrolment, so that a sidecar that restarts doesn't fail the other containers' probes.
            let listener = TcpListener::bind((every_address(), PROBE_PORT)).await;
            let listener =
                listener.with_context(|| format!("can't listen on port {PROBE_PORT}"))?;
            tokio::spawn(probes::serve(listener, probes));
            qshield_proxy::run_in_place(source, None, Some(qshield_agent::node::pod_agent(token)))
                .await
        });
        runtime.shutdown_background();
        result
    }
}

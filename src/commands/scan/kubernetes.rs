//! `qshield scan kubernetes`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use qshield_discover::files::{Baseline, Files, Rules};
use qshield_kubernetes::scan::{self, Selection};

use super::output::{OutputFlags, RiskFlags};
use crate::commands::control;

#[derive(Args)]
pub(crate) struct KubernetesCommand {
    /// [default: KUBECONFIG or ~/.kube/config, or else the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// [default: the kubeconfig's current context]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// Read only these namespaces [default: all]
    #[arg(long, short, value_name = "NAME", value_delimiter = ',', value_parser = namespace)]
    namespace: Vec<String>,
    /// Don't ask for TLS secrets, which the API server sends with their private keys
    #[arg(long)]
    no_secrets: bool,
    /// What to call this cluster. A later scan with the name replaces this one in an inventory
    #[arg(long)]
    name: Option<String>,
    /// An earlier scan, as JSON. Only findings that it lacks count for --fail-on
    #[arg(long, value_name = "SCAN.json")]
    baseline: Option<PathBuf>,
    #[command(flatten)]
    risk: RiskFlags,
    #[command(flatten)]
    output: OutputFlags,
}

impl KubernetesCommand {
    pub(super) fn execute(self, home: Option<&Path>) -> Result<ExitCode> {
        self.output.check_name(self.name.as_deref(), "the cluster's")?;
        let (rules, sites) = (Rules::load(&[])?, self.risk.sites(Vec::new())?);
        let baseline = self.baseline.as_deref().map(Baseline::load).transpose()?;
        let mut sink = self.output.open(home)?;

        let files = Files::new(&rules, self.name, None);
        let selection = Selection { namespaces: self.namespace, reads_secrets: !self.no_secrets };
        let objects = control::runtime()?.block_on(async {
            let (kubeconfig, context) = (self.kubeconfig.as_deref(), self.context.as_deref());
            let client = qshield_kubernetes::connect(kubeconfig, context).await?;
            scan::read(&client, &selection, |item| files.read_cluster_item(item)).await
        })?;
        let mut scan = files.finish_cluster(objects).into_scan(|one| sites.assess(one));
        baseline.into_iter().for_each(|baseline| baseline.mark(&mut scan, &[]));
        sink.deliver(&scan, None)
    }
}

/// It becomes part of a URL's path.
fn namespace(text: &str) -> Result<String, &'static str> {
    let fits = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    let name = text.trim();
    match !name.is_empty() && name.bytes().all(fits) {
        true => Ok(name.to_owned()),
        false => Err("a namespace's name has only lower-case letters, digits and hyphens"),
    }
}

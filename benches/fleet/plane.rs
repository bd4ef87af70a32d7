//! `qshield control serve`, as a child.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use qshield_agent::Client;
use qshield_fleet::Token;
use qshield_fleet::api::InviteRequest;
use tokio::runtime::Runtime;

use crate::Options;
use crate::warnings::Warnings;

/// The control plane ends an API connection after two minutes.
const INVITES_PER_CONNECTION: usize = 500;

/// It is killed when dropped.
pub(crate) struct Plane {
    child: Child,
    binary: PathBuf,
    home: PathBuf,
    pub(crate) runtime: Runtime,
    pub(crate) warnings: Arc<Warnings>,
}

impl Plane {
    pub(crate) fn start(options: &Options, home: PathBuf) -> Result<Self> {
        let mut serve = control(&options.binary, &home);
        serve.args(["serve", "--listen", "0"]).stderr(Stdio::piped());
        serve.envs(options.database.iter().map(|url| ("QSHIELD_DATABASE", url)));
        let child = serve.spawn().with_context(|| options.binary.display().to_string())?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let mut plane =
            Self { child, runtime, binary: options.binary.clone(), home, warnings: Arc::default() };

        let stderr = plane.child.stderr.take().context("no pipe")?;
        let (mut lines, mut said) =
            (BufReader::new(stderr).lines().map_while(Result::ok), Vec::new());
        while !said.last().is_some_and(|line: &String| line.contains("listening on ")) {
            let Some(line) = lines.next() else {
                bail!("the control plane didn't start:\n{}", said.join("\n"))
            };
            said.push(line);
        }
        let troubles = lines.filter(|line| !line.contains(" INFO "));
        let warnings = plane.warnings.clone();
        std::thread::spawn(move || troubles.for_each(|line| warnings.note("control plane", &line)));
        Ok(plane)
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Its handshake is over, so that timing a call times only the call.
    pub(crate) fn client(&self) -> Result<Client> {
        let folder = qshield_control::ControlHome::of(&self.home);
        let mut client = Client::as_administrator(
            folder.administrator()?,
            Box::new(move || folder.addresses()),
            "benchmark",
        )?;
        self.runtime.block_on(client.targets())?;
        Ok(client)
    }

    /// `qshield control`, for this control plane.
    pub(crate) fn command(&self) -> Command {
        control(&self.binary, &self.home)
    }

    pub(crate) fn invite(&self, names: &[String]) -> Result<Vec<Token>> {
        let mut tokens = Vec::new();
        for names in names.chunks(INVITES_PER_CONNECTION) {
            let mut client = self.client()?;
            for name in names {
                let request = InviteRequest { name: name.clone(), ..Default::default() };
                let token = self
                    .runtime
                    .block_on(client.invite(&request))?
                    .token
                    .context("no token came")?;
                tokens.push(token.parse().map_err(anyhow::Error::msg)?);
            }
        }
        Ok(tokens)
    }

    /// How many nodes it has as online, and on the latest revision.
    pub(crate) fn current_nodes(&self) -> Result<usize> {
        let all = self.runtime.block_on(self.client()?.nodes())?;
        Ok(all.nodes.iter().filter(|node| node.online && node.current).count())
    }
}

impl Drop for Plane {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Keeps the user's settings out, since they may lead to a fleet in use.
fn control(binary: &Path, home: &Path) -> Command {
    let mut command = Command::new(binary);
    command.env_clear().env("QSHIELD_HOME", home).arg("control").stdin(Stdio::null());
    command
}

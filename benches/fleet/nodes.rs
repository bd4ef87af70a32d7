//! The nodes: pairs of `connect` and `serve` in front of a service that echoes, all in this process.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Error, Result};
use qshield_fleet::Token;
use qshield_proxy::Source;
use qshield_proxy::node::Agent;
use qshield_proxy::settings::{
    AccessLogTarget, ClientTls, Forward, Limits, Listener, Mode, Process, Protocol, Route,
    ServerTls, Settings,
};
use qshield_tls::ServerName;
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};
use tracing::Instrument;

use crate::node_log::{self, NodeLog};

const ENROLLING_AT_ONCE: usize = 16;

/// They stop when dropped.
pub(crate) struct Nodes {
    pub(crate) runtime: Runtime,
    /// Where each pair takes cleartext.
    pub(crate) entrances: Vec<SocketAddr>,
}

pub(crate) fn name(index: usize) -> String {
    format!("node-{index}")
}

impl Nodes {
    /// One for each invite, the servers first. Returns once all have attached.
    pub(crate) fn enrol(
        invites: Vec<Token>,
        homes: &Path,
        disk_threads: NonZeroUsize,
        log: &Arc<NodeLog>,
    ) -> Result<Self> {
        let runtime = runtime(disk_threads)?;
        let (service, count) = (runtime.block_on(echo())?, invites.len());
        let servers = count / 2;
        for (index, invite) in invites.into_iter().enumerate() {
            let enough = (index + 1).saturating_sub(ENROLLING_AT_ONCE);
            log.await_attachments(if index == servers { servers } else { enough })?;
            let mode = match index.checked_sub(servers) {
                None => serve(service, &name(index + servers))?,
                Some(server) => connect(log.listener(server)?, name(server))?,
            };

            let (source, home, log) = (source(mode)?, homes.join(name(index)), log.clone());
            let (agent, span) =
                (qshield_agent::node::agent(home.clone(), Some(invite)), node_log::span(index));
            let agent: Agent = Box::new(move |gateway| Box::pin(agent(gateway).instrument(span)));
            runtime.spawn(async move {
                let node = qshield_proxy::run_in_place(source, Some(home), Some(agent));
                let why = node.instrument(node_log::span(index)).await.err();
                let why = why.map_or("a signal".to_owned(), |error| format!("{error:#}"));
                log.fail(format!("node {index} stopped: {why}"));
            });
        }
        log.await_attachments(count)?;
        let entrances = (servers..count).map(|index| log.listener(index)).collect::<Result<_>>()?;
        Ok(Self { runtime, entrances })
    }
}

/// Left alone, a rollout starts hundreds of blocking threads, and the allocator clears megabytes for
/// each. That cost comes from sharing a process, and no node of its own has it.
fn runtime(disk_threads: NonZeroUsize) -> Result<Runtime> {
    // For the limit on open files, and the randomness.
    drop(qshield_net::prepare_process(Some(1))?);
    Ok(Builder::new_multi_thread().max_blocking_threads(disk_threads.get()).enable_all().build()?)
}

fn serve(service: SocketAddr, client: &str) -> Result<Mode> {
    let tls =
        ServerTls { allow: vec![client.parse().map_err(Error::msg)?], ..ServerTls::default() };
    Ok(Mode::Serve(vec![Route { tls, forward: forward(service)?, ..Route::default() }]))
}

fn connect(server: SocketAddr, name: String) -> Result<Mode> {
    let tls = ClientTls { server_name: Some(ServerName::try_from(name)?), ..ClientTls::default() };
    Ok(Mode::Connect {
        forward: Box::new(Forward { tls: Some(tls), ..forward(server)? }),
        public: false,
    })
}

fn forward(to: SocketAddr) -> Result<Forward> {
    Ok(Forward { to: vec![to.to_string().parse().map_err(Error::msg)?], ..Forward::default() })
}

fn source(mode: Mode) -> Result<Source> {
    let listener = Listener {
        label: None,
        intercepts: None,
        mesh: None,
        listen: "127.0.0.1:0".parse().map_err(Error::msg)?,
        protocol: Protocol::Tcp,
        accept_proxy: Vec::new(),
        resumption: true,
        limits: Limits::default(),
        mode,
    };
    let process = Process { access_log: Some(AccessLogTarget::Off), ..Process::default() };
    Ok(Source::Flags(Box::new(Settings { process, listeners: vec![listener], intercept: None })))
}

async fn echo() -> Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let (mut from, mut to) = stream.into_split();
            tokio::spawn(async move { tokio::io::copy(&mut from, &mut to).await });
        }
    });
    Ok(address)
}

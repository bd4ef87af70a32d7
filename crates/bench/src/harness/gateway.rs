//! Real gateways, as child processes that can't outlive the benchmark, and a service behind them.

use std::io::{self, BufRead, BufReader};
use std::net::{Ipv4Addr, SocketAddr};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail};
use qshield_crypto::Algorithm;
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::Instant;

use super::chain::{IssuedChain, MemoryFile, NAME};
use crate::machine::starting_on;

const REQUEST: [u8; 100] = [b'?'; 100];
const RESPONSE: [u8; 100] = [b'!'; 100];

pub(crate) struct GatewayProcess {
    child: Child,
    pub(crate) address: SocketAddr,
    _policy: MemoryFile,
}

/// What both ends of a measured connection are given.
#[derive(Clone, Copy)]
pub(crate) struct Setup<'a> {
    pub(crate) group: &'static Algorithm,
    pub(crate) issued: &'a IssuedChain,
    pub(crate) is_mutual: bool,
    pub(crate) flags: &'a str,
}

impl Setup<'_> {
    pub(crate) fn serve(
        self,
        on: Ipv4Addr,
        backend: SocketAddr,
        cpu: Option<usize>,
    ) -> Result<GatewayProcess> {
        let clients = if self.is_mutual {
            format!("--client-ca {}", self.issued.root.path())
        } else {
            "--public".to_owned()
        };
        self.start(
            &format!(
                "serve --listen {on}:0 --to {backend} --cert {} {clients}",
                self.issued.key_and_chain.path()
            ),
            cpu,
        )
    }

    pub(crate) fn connect(self, server: SocketAddr) -> Result<GatewayProcess> {
        let identity = if self.is_mutual {
            format!("--cert {}", self.issued.key_and_chain.path())
        } else {
            String::new()
        };
        self.start(
            &format!(
                "connect --listen 0 --to {server} --server-name {NAME} --ca {} {identity}",
                self.issued.root.path()
            ),
            None,
        )
    }

    /// No argument comes from the user as text, so none holds a space.
    fn start(self, arguments: &str, cpu: Option<usize>) -> Result<GatewayProcess> {
        let policy =
            MemoryFile::new(&format!("extends = 'hybrid'\nkey_exchange = '{}'", self.group))?;
        let common = "--no-resumption --access-log off --shutdown-timeout 0s";
        let mut command = Command::new(std::env::current_exe()?);
        command.args(
            format!("{arguments} {} {common} --policy {}", self.flags, policy.path())
                .split_whitespace(),
        );
        // Its home is one that can't exist, so it isn't taken for a node of the user's fleet.
        command
            .env_clear()
            .env("QSHIELD_HOME", "/dev/null/none")
            .stdin(Stdio::null())
            .stdout(Stdio::null());
        let child = starting_on(cpu, || {
            qshield_sys::end_with_this_thread(command.stderr(Stdio::piped())).spawn()
        })??;
        let mut gateway =
            GatewayProcess { child, address: (Ipv4Addr::UNSPECIFIED, 0).into(), _policy: policy };

        let (mut log, mut line) =
            (BufReader::new(gateway.child.stderr.take().context("no log")?), String::new());
        let mut last = String::new();
        while log.read_line(&mut line)? > 0 {
            if let Some((_, why)) = line.split_once("the initial window stays as it is: ") {
                let why = why.split(". As root").next().unwrap_or_default();
                bail!(
                    "the larger window can't be measured: {why}. To go on without it, give `--window off`"
                );
            } else if let Some((_, rest)) = line.split_once("listening on ") {
                gateway.address = rest.split(' ').next().unwrap_or_default().parse()?;
                std::thread::spawn(move || io::copy(&mut log, &mut io::sink()));
                return Ok(gateway);
            }
            last = std::mem::take(&mut line);
        }
        bail!("the gateway didn't start: {}", last.trim())
    }
}

impl GatewayProcess {
    pub(crate) fn pid(&self) -> u32 {
        self.child.id()
    }
}

/// It gets SIGTERM and not SIGKILL, so that it removes its cgroup.
impl Drop for GatewayProcess {
    fn drop(&mut self) {
        let _ = kill_process(Pid::from_child(&self.child), Signal::TERM);
        let _ = self.child.wait();
    }
}

/// Starts a service on the present runtime, which answers one small request and closes.
pub(crate) fn start_backend() -> Result<SocketAddr> {
    let socket = TcpSocket::new_v4()?;
    socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
    let listener = socket.listen(65_535)?;
    let address = listener.local_addr()?;
    tokio::spawn(answer_all(listener));
    Ok(address)
}

async fn answer_all(listener: TcpListener) {
    loop {
        let Ok((mut stream, _)) = listener.accept().await else {
            tokio::task::yield_now().await;
            continue;
        };
        tokio::spawn(async move {
            stream.read_exact(&mut REQUEST.clone()).await?;
            stream.write_all(&RESPONSE).await
        });
    }
}

/// Returns when the backend's answer has come.
pub(crate) async fn ask(stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> io::Result<()> {
    stream.write_all(&REQUEST).await?;
    stream.flush().await?;
    let mut answer = [0; RESPONSE.len()];
    stream.read_exact(&mut answer).await?;
    if answer == RESPONSE { Ok(()) } else { Err(io::Error::other("the answer was changed")) }
}

/// One connection through `connect`, and the moment of its answer.
pub(crate) async fn first_byte(gateway: SocketAddr) -> Result<(Instant, ()), String> {
    let exchange = async {
        let mut stream = TcpStream::connect(gateway).await?;
        ask(&mut stream).await?;
        let answered = Instant::now();
        // The server closes first, so that its last data isn't an answer to our closing.
        let _ = stream.read(&mut [0]).await;
        let _ = stream.shutdown().await;
        Ok((answered, ()))
    };
    exchange.await.map_err(|error: io::Error| error.to_string())
}

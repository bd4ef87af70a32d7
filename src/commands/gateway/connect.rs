use std::path::PathBuf;

use clap::Args;
use qshield_net::address::{ListenAddress, UpstreamAddress};
use qshield_proxy::Source;
use qshield_proxy::settings::{self, ClientTls, Conflict, Forward, Mode, RedirectFrom};
use qshield_tls::ServerName;

use super::balance_flags::BalanceFlags;
use super::join::JoinFlags;
use super::link_flags::LinkFlags;
use super::listener_flags::{ListenerFlags, TlsFlags};

#[derive(Args)]
pub(crate) struct Connect {
    /// Where clients connect in cleartext: IP:PORT, a port alone for loopback, or unix:PATH
    #[arg(long, value_name = "ADDR")]
    listen: ListenAddress,
    /// Listen beyond loopback, where other hosts can use this gateway and its identity
    #[arg(long)]
    public: bool,
    /// The TLS server; repeat it for failover or --balance
    #[arg(long, value_name = "HOST:PORT", required = true)]
    to: Vec<UpstreamAddress>,
    /// The name to expect in the server's certificate [default: the host in --to]
    #[arg(long, value_name = "NAME", value_parser = settings::server_name)]
    server_name: Option<ServerName<'static>>,
    /// Trust only the CAs in this file [default: the fleet's, or else the local CA in the home]
    #[arg(long, value_name = "FILE")]
    ca: Vec<PathBuf>,
    /// Trust the operating system's CAs instead
    #[arg(long)]
    system_roots: bool,
    #[command(flatten)]
    tls: TlsFlags,
    #[command(flatten)]
    pub(crate) join: JoinFlags,
    #[command(flatten)]
    balance: BalanceFlags,
    #[command(flatten)]
    links: LinkFlags,
    #[command(flatten)]
    listener: ListenerFlags,
}

impl Connect {
    pub(crate) fn source(self, joined: bool) -> Result<Source, Conflict> {
        let tls = ClientTls {
            certificates: self.tls.certificates()?,
            policy: self.tls.policy,
            server_name: self.server_name,
            ca: self.ca,
            system_roots: self.system_roots,
            revocation: self.tls.crls.into(),
            alpn: self.tls.alpn,
        };
        tls.check(joined)?;
        let links = self.links.links()?;
        links.check_dialling(&tls, joined)?;
        let forward = Forward {
            tls: Some(tls),
            send_proxy: self.listener.send_proxy,
            links,
            ..self.balance.forward(self.to)
        };
        self.listener.source(
            self.listen,
            Mode::Connect { forward: Box::new(forward), public: self.public },
            RedirectFrom::default(),
            joined,
        )
    }
}

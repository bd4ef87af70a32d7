use std::path::PathBuf;

use clap::Args;
use qshield_net::address::{ListenAddress, UpstreamAddress};
use qshield_pki::SubjectName;
use qshield_proxy::Source;
use qshield_proxy::settings::{Conflict, Forward, Mode, Protocol, Route, ServerTls};
use qshield_tls::AllowedName;

use super::acme_flags::AcmeFlags;
use super::balance_flags::BalanceFlags;
use super::http_flags::HttpFlags;
use super::join::JoinFlags;
use super::link_flags::LinkFlags;
use super::listener_flags::{ListenerFlags, TlsFlags};

#[derive(Args)]
pub(crate) struct Serve {
    /// IP:PORT, a port alone for loopback, or unix:PATH
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8443")]
    listen: ListenAddress,
    /// The service, as HOST:PORT or unix:PATH; repeat it for failover or --balance. Without it, a
    /// page shows each visitor what was negotiated
    #[arg(long, value_name = "ADDR")]
    to: Vec<UpstreamAddress>,
    #[command(flatten)]
    tls: TlsFlags,
    /// A name for --acme, or else for the local CA's certificate beside localhost
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    name: Vec<SubjectName>,
    /// Require a client certificate from a CA in this file
    #[arg(long, value_name = "FILE")]
    client_ca: Vec<PathBuf>,
    /// Admit only clients with this DNS or URI name; needs --client-ca or a fleet, where '*' is every node
    #[arg(long, value_name = "NAME")]
    allow: Vec<AllowedName>,
    /// Admit anyone, with no certificate. Beyond loopback, a service needs this or --client-ca
    #[arg(long)]
    public: bool,
    #[command(flatten)]
    pub(crate) join: JoinFlags,
    #[command(flatten)]
    acme: AcmeFlags,
    #[command(flatten)]
    balance: BalanceFlags,
    #[command(flatten)]
    links: LinkFlags,
    #[command(flatten)]
    listener: ListenerFlags,
    #[command(flatten)]
    http: Box<HttpFlags>,
}

impl Serve {
    pub(crate) fn source(self, joined: bool) -> Result<Source, Conflict> {
        let tls = ServerTls {
            certificates: self.tls.certificates()?,
            policy: self.tls.policy,
            acme: self.acme.into(),
            names: self.name,
            client_ca: self.client_ca,
            revocation: self.tls.crls.into(),
            allow: self.allow,
            public: self.public,
            alpn: self.tls.alpn,
            links: self.links.links()?,
        };
        let forward =
            Forward { send_proxy: self.listener.send_proxy, ..self.balance.forward(self.to) };
        let (http, redirect) = self.http.settings();
        let mut route = Route { tls, forward, http, ..Route::default() };
        let protocol = self.listener.protocol.unwrap_or_default();
        if protocol == Protocol::Http {
            route.allow_every_request(joined);
        }
        route.check(protocol, joined)?;
        self.listener.source(self.listen, Mode::Serve(vec![route]), redirect, joined)
    }
}

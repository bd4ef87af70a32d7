//! Building each route's TLS servers and clients, from its files, its fleet or the local CA.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use qshield_crypto::Algorithm;
use qshield_net::address::UpstreamAddress;
use qshield_pki::{CertifiedKey, LocalCa, SubjectName, TrustStore, Usage};
use qshield_qkd::{Manager, ManagerSettings};
use qshield_tls::{
    AllowedName, Client, ClientAuth, ClientSettings, Policy, Server, ServerSettings,
};

use super::file_cache::Loader;
use crate::config::http::{HTTP1, HTTP2};
use crate::config::links::{Links, QkdMode};
use crate::config::settings::{self, ClientTls, Forward, Listener, Protocol, Revocation};
use crate::config::warnings;
use crate::io::postgres;
use crate::state::service::LinkServer;
use crate::upstream::qkd::Qkd;

impl Loader<'_> {
    pub(super) fn server(
        &mut self,
        route: &settings::Route,
        listener: &Listener,
    ) -> Result<Server> {
        let tls = &route.tls;
        let policy = self.policy(tls.policy.as_ref())?;
        let credentials = if !tls.names_no_certificate() {
            self.own_credentials(route)?
        } else if let Some(fleet) = &self.fleet {
            fleet.credentials.clone()
        } else {
            let routed = route.sni.iter().cloned().map(SubjectName::Dns);
            self.local_credentials(&policy, &routed.chain(tls.names.clone()).collect::<Vec<_>>())?
        };
        let client_auth = self.client_auth(route, listener)?;
        let alpn = alpn(&tls.alpn, listener.protocol, &[HTTP2, HTTP1]);
        let settings = ServerSettings {
            policy,
            credentials,
            client_auth,
            resumption: listener.resumption,
            alpn,
        };
        let server = Server::new(settings, &mut self.warnings)?;
        if !tls.certificates.is_empty() {
            self.warnings
                .extend(warnings::about_rival_chains(&server.credentials().collect::<Vec<_>>()));
        }
        Ok(server)
    }

    /// Beside `server`, with its policy and certificates.
    pub(super) fn link_server(
        &mut self,
        route: &settings::Route,
        server: &Server,
    ) -> Result<Option<LinkServer>> {
        let tls = &route.tls;
        let trust = match &self.fleet {
            _ if !tls.links.is_on => return Ok(None),
            Some(fleet) if tls.client_ca.is_empty() => fleet.trust.clone(),
            _ => self.trust(&tls.client_ca, &tls.revocation)?,
        };
        let admits_nobody = tls.allow.is_empty() && tls.client_ca.is_empty() && !tls.public;
        let allow = if admits_nobody { vec![AllowedName::NOBODY] } else { tls.allow.clone() };
        let credentials = server.credentials().cloned().collect();
        let server = Server::for_links(server.policy().clone(), credentials, trust, allow)?;
        Ok(Some(LinkServer { server, qkd: self.qkd(&tls.links)? }))
    }

    pub(super) fn qkd(&mut self, links: &Links) -> Result<Option<Arc<Qkd>>> {
        let Some(qkd) = &links.qkd else { return Ok(None) };
        let default = Manager::DEFAULT_POLICY.parse().ok();
        let settings = ManagerSettings {
            url: qkd.url.clone(),
            server_name: qkd.server_name.clone(),
            kme_id: qkd.kme_id.clone(),
            home: self.home.map(Path::to_owned),
            policy: self.own_policy(qkd.policy.as_ref().or(default.as_ref()))?,
            trust: self.trust(&qkd.ca, &Revocation::default())?,
            credentials: self.credentials(&qkd.certificates, Usage::Client)?,
        };
        let manager = Manager::new(settings, &mut self.warnings)?;
        let is_required = qkd.mode == QkdMode::Required;
        Ok(Some(Arc::new(Qkd { manager, is_required, peers: qkd.peers.clone() })))
    }

    fn client_auth(
        &mut self,
        route: &settings::Route,
        listener: &Listener,
    ) -> Result<Option<ClientAuth>> {
        let (tls, mut allow) = (&route.tls, route.tls.allow.clone());
        let trust = match &self.fleet {
            _ if !tls.client_ca.is_empty() => self.trust(&tls.client_ca, &tls.revocation)?,
            Some(fleet) if !tls.public => {
                if allow.is_empty() {
                    allow.push(AllowedName::NOBODY);
                    self.warnings.push(format!("{} admits no certificate; allow nodes by name ('*' is the whole fleet), or make it public", listener.listen));
                }
                fleet.trust.clone()
            }
            _ => return Ok(None),
        };
        Ok(Some(ClientAuth { trust, allow, required: !route.http.admits_anonymous() }))
    }

    /// `http` is the version to ask for, should the listener speak HTTP.
    pub(super) fn clients(
        &mut self,
        forward: &Forward,
        listener: &Listener,
        http: &str,
    ) -> Result<Vec<Arc<Client>>> {
        let Some(tls) = &forward.tls else { return Ok(Vec::new()) };
        let alpn = alpn(&tls.alpn, listener.protocol, &[http]);
        let build = if forward.links.is_on { Client::for_links } else { Client::new };
        let all = self.client_settings(tls, &forward.to, listener.resumption, &alpn)?;
        let client = |one| {
            let client = build(one, &mut self.warnings)?;
            // The servers of a fleet, or of a local CA, have no chain that their clients don't trust.
            Ok(Arc::new(if tls.names_no_ca() { client } else { client.naming_its_cas() }))
        };
        all.into_iter().map(client).collect()
    }

    /// One for each upstream, since each has its own name, group and tickets.
    pub(crate) fn client_settings(
        &mut self,
        tls: &ClientTls,
        upstreams: &[UpstreamAddress],
        resumption: bool,
        alpn: &[String],
    ) -> Result<Vec<ClientSettings>> {
        let policy = self.policy(tls.policy.as_ref())?;
        let credentials = match (&self.fleet, &tls.certificates[..]) {
            (Some(fleet), []) => fleet.credentials.clone(),
            (_, files) => self.credentials(files, Usage::Client)?,
        };
        let trust = match (&self.fleet, &tls.ca[..]) {
            _ if tls.system_roots => self.system_roots()?,
            (Some(fleet), []) => fleet.trust.clone(),
            (None, []) => self.local_trust(&policy)?,
            (_, files) => self.trust(files, &tls.revocation)?,
        };
        let client = |to: &UpstreamAddress| {
            let server_name = tls.server_name.clone().or_else(|| to.server_name());
            Ok(ClientSettings {
                policy: policy.clone(),
                trust: trust.clone(),
                server_name: server_name.with_context(|| format!("give a server name for {to}"))?,
                credentials: credentials.clone(),
                resumption,
                alpn: alpn.to_vec(),
                follows_fleet: self.fleet.is_some() && tls.names_no_ca(),
            })
        };
        upstreams.iter().map(client).collect()
    }

    fn local_credentials(
        &mut self,
        policy: &Policy,
        names: &[SubjectName],
    ) -> Result<Vec<CertifiedKey>> {
        let algorithms =
            LocalCa::choose_algorithms(|algorithm| policy.permits_signature(algorithm));
        ensure!(
            !algorithms.is_empty(),
            "the local CA makes no certificate that policy {} permits; give your own",
            policy.name()
        );
        let key =
            format!("{:?} {names:?}", Vec::from_iter(algorithms.iter().map(|one| one.name())));
        if let Some(issued) = self.shared.local_credentials.get(&key) {
            return Ok(issued.clone());
        }
        let ca = self.local_ca(&algorithms)?;
        let issued = algorithms.into_iter().map(|algorithm| ca.issue(algorithm, names, self.now));
        let issued: Vec<_> = issued.collect::<Result<_, _>>()?;
        self.shared.local_credentials.insert(key, issued.clone());
        Ok(issued)
    }

    fn local_trust(&mut self, policy: &Policy) -> Result<Arc<TrustStore>> {
        let bundle = LocalCa::bundle_path(self.home()?);
        if bundle.exists() {
            return self.trust(&[bundle], &Revocation::default());
        }
        // Making it lets `connect` start before a `serve` that shares its home.
        self.warnings.push(format!(
            "trusting only a new local CA, {}; for a server with another home, name its CA's file",
            bundle.display()
        ));
        let needed = LocalCa::choose_algorithms(|algorithm| policy.permits_signature(algorithm));
        Ok(Arc::new(self.local_ca(&needed)?.trust()))
    }

    fn local_ca(&mut self, needed: &[&'static Algorithm]) -> Result<LocalCa> {
        if self.dry_run {
            return Ok(LocalCa::throwaway(self.now)?);
        }
        let ca = LocalCa::open(self.home()?, needed, self.now)?;
        let bundle = LocalCa::bundle_path(self.home()?);
        self.watched.add(&bundle);
        Ok(ca)
    }

    fn home(&self) -> Result<&Path> {
        self.home.context("the local CA needs a home; pass --home or set QSHIELD_HOME")
    }
}

fn alpn(given: &[String], protocol: Protocol, http: &[&str]) -> Vec<String> {
    match (given, protocol) {
        ([], Protocol::Http) => http.iter().map(ToString::to_string).collect(),
        ([], Protocol::Postgres) => vec![postgres::ALPN.to_owned()],
        _ => given.to_vec(),
    }
}

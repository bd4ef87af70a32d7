//! Turns settings into services by reading every file that they name.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use qshield_crypto::Algorithm;
use qshield_pki::{Credential, LocalCa, SubjectName, Trust};
use qshield_tls::matches_dns;
use qshield_tls::{
    Client, ClientAuth, ClientSettings, Policy, PolicySource, Server, ServerSettings,
};

use crate::postgres;
use crate::service::{Route, Service};
use crate::settings::{
    self, CertificateFiles, ClientTls, Forward, Listener, Mode, Protocol, Settings,
};
use crate::upstream::Upstreams;
use crate::watched::Watched;

/// Everything that a gateway needs in order to switch to new settings, bar the sockets.
pub(crate) struct Prepared {
    pub(crate) services: Vec<Arc<Service>>,
    pub(crate) warnings: Vec<String>,
    /// When the certificates from the local CA, if any, should be replaced.
    pub(crate) renew_at: Option<SystemTime>,
}

pub(crate) struct Preparer<'a> {
    pub(crate) home: Option<&'a Path>,
    /// Leaves the home untouched.
    pub(crate) dry_run: bool,
    pub(crate) now: SystemTime,
    pub(crate) watched: &'a mut Watched,
    pub(crate) warnings: Vec<String>,
}

impl Preparer<'_> {
    pub(crate) fn prepare(mut self, settings: &Settings) -> Result<Prepared> {
        let services =
            settings.listeners.iter().map(|listener| self.service(listener).map(Arc::new));
        let services: Vec<_> = services.collect::<Result<_>>()?;
        if let Some(admin) = settings.process.admin.as_ref().filter(|admin| !admin.is_local()) {
            self.warnings
                .push(format!("the admin listener {admin} is open to other hosts, without TLS"));
        }
        self.warnings.sort();
        self.warnings.dedup();
        let renews = services.iter().any(|service| service.uses_local_ca);
        let renew_at = renews.then(|| LocalCa::renewal_time(self.now));
        Ok(Prepared { services, warnings: self.warnings, renew_at })
    }

    fn service(&mut self, listener: &Listener) -> Result<Service> {
        let mut uses_local_ca = false;
        let routes = match &listener.mode {
            Mode::Serve(routes) => routes
                .iter()
                .map(|route| {
                    uses_local_ca |= route.tls.certificates.is_empty();
                    let server = Some(self.server(route, listener)?);
                    let upstreams = self.upstreams(&route.forward, listener)?;
                    Ok(Route { sni: route.sni.clone(), server, upstreams })
                })
                .collect::<Result<_>>()?,
            Mode::Connect(forward) => {
                if !listener.listen.is_local() {
                    self.warnings.push(format!(
                        "{} takes cleartext from other hosts, and lends them its identity; listen on \
                         loopback unless that network is trusted",
                        listener.listen
                    ));
                }
                let upstreams = self.upstreams(forward, listener)?;
                vec![Route { sni: Vec::new(), server: None, upstreams }]
            }
        };
        let Listener { label, listen, protocol, accept_proxy, limits, .. } = listener.clone();
        Ok(Service { label, listen, protocol, accept_proxy, limits, routes, uses_local_ca })
    }

    fn server(&mut self, route: &settings::Route, listener: &Listener) -> Result<Server> {
        let tls = &route.tls;
        let policy = self.policy(tls.policy.as_ref())?;
        let credentials = if tls.certificates.is_empty() {
            let routed = route.sni.iter().cloned().map(SubjectName::Dns);
            self.local_credentials(&policy, &routed.chain(tls.names.clone()).collect::<Vec<_>>())?
        } else {
            self.credentials(&tls.certificates)?
        };
        let client_auth = match &tls.client_ca[..] {
            [] => None,
            files => Some(ClientAuth { trust: self.trust(files)?, allow: tls.allow.clone() }),
        };
        let alpn = alpn(&tls.alpn, listener.protocol);
        let settings = ServerSettings {
            policy,
            credentials,
            client_auth,
            resumption: listener.resumption,
            alpn,
        };
        let server = Server::new(settings, self.now, &mut self.warnings)?;
        if !tls.certificates.is_empty() {
            self.warnings.extend(rival_chain_warnings(&server.credentials().collect::<Vec<_>>()));
        }
        Ok(server)
    }

    fn upstreams(&mut self, forward: &Forward, listener: &Listener) -> Result<Upstreams> {
        let clients = match &forward.tls {
            Some(tls) => self.clients(tls, forward, listener)?,
            None => {
                self.warnings.extend(forward.to.iter().filter(|to| !to.is_local()).map(|to| {
                    format!(
                        "traffic to {to} may leave this host in cleartext; run qshield beside the \
                         service, or use TLS to the upstream"
                    )
                }));
                Vec::new()
            }
        };
        Ok(Upstreams::new(forward, clients))
    }

    /// One for each upstream, since each has its own name, group and tickets.
    fn clients(
        &mut self,
        tls: &ClientTls,
        forward: &Forward,
        listener: &Listener,
    ) -> Result<Vec<Client>> {
        let policy = self.policy(tls.policy.as_ref())?;
        let credentials = self.credentials(&tls.certificates)?;
        let trust = match &tls.ca[..] {
            [] if tls.system_roots => Arc::new(Trust::system()?),
            [] => self.local_trust()?,
            files => self.trust(files)?,
        };
        let client = |to: &crate::UpstreamAddress| {
            let server_name = tls.server_name.clone().or_else(|| to.server_name());
            let settings = ClientSettings {
                policy: policy.clone(),
                trust: trust.clone(),
                server_name: server_name.with_context(|| format!("give a server name for {to}"))?,
                credentials: credentials.clone(),
                resumption: listener.resumption,
                alpn: alpn(&tls.alpn, listener.protocol),
            };
            Ok(Client::new(settings, self.now, &mut self.warnings)?)
        };
        forward.to.iter().map(client).collect()
    }

    fn policy(&mut self, source: Option<&PolicySource>) -> Result<Arc<Policy>> {
        if let Some(PolicySource::File(path)) = source {
            self.watched.add(path);
        }
        Ok(Arc::new(source.map(PolicySource::load).transpose()?.unwrap_or_default()))
    }

    fn credentials(&mut self, files: &[CertificateFiles]) -> Result<Vec<Credential>> {
        let load = |files: &CertificateFiles| {
            self.watched.add(&files.chain);
            self.watched.add(&files.key);
            Ok(Credential::load(&files.chain, &files.key)?)
        };
        files.iter().map(load).collect()
    }

    fn trust(&mut self, files: &[PathBuf]) -> Result<Arc<Trust>> {
        files.iter().for_each(|path| self.watched.add(path));
        Ok(Arc::new(Trust::load(files, self.now)?))
    }

    fn local_credentials(
        &mut self,
        policy: &Policy,
        names: &[SubjectName],
    ) -> Result<Vec<Credential>> {
        let algorithms =
            LocalCa::choose_algorithms(|algorithm| policy.permits_signature(algorithm));
        ensure!(
            !algorithms.is_empty(),
            "the local CA makes no certificate that policy {} permits; give your own",
            policy.name()
        );
        let ca = self.local_ca(&algorithms)?;
        algorithms.into_iter().map(|algorithm| Ok(ca.issue(algorithm, names, self.now)?)).collect()
    }

    fn local_trust(&mut self) -> Result<Arc<Trust>> {
        let bundle = LocalCa::bundle_path(self.home()?);
        if bundle.exists() {
            return self.trust(&[bundle]);
        }
        // Making it lets `connect` start before a `serve` that shares its home.
        self.warnings.push(format!(
            "trusting only a new local CA, {}; for a server with another home, name its CA's file",
            bundle.display()
        ));
        Ok(Arc::new(self.local_ca(&[])?.trust()))
    }

    fn local_ca(&mut self, needed: &[&'static Algorithm]) -> Result<LocalCa> {
        if self.dry_run {
            return Ok(LocalCa::throwaway(self.now)?);
        }
        let ca = LocalCa::open(self.home()?, needed, self.now)?;
        self.watched.add(&LocalCa::bundle_path(self.home()?));
        Ok(ca)
    }

    fn home(&self) -> Result<&Path> {
        self.home.context("the local CA needs a home; pass --home or set QSHIELD_HOME")
    }
}

fn alpn(given: &[String], protocol: Protocol) -> Vec<String> {
    match (given, protocol) {
        ([], Protocol::Postgres) => vec![postgres::ALPN.to_owned()],
        _ => given.to_vec(),
    }
}

/// Where two chains share a name, a client gets the first whose algorithm it knows.
fn rival_chain_warnings(chains: &[&Credential]) -> Vec<String> {
    let mut warnings = Vec::new();
    for (index, first) in chains.iter().enumerate() {
        for second in &chains[index + 1..] {
            let theirs = second.leaf().names();
            let is_shared = |ours: &String| {
                theirs.iter().any(|name| matches_dns(name, ours) || matches_dns(ours, name))
            };
            let Some(name) = first.leaf().names().into_iter().find(is_shared) else { continue };
            let (one, other) = (first.origin(), second.origin());
            if first.root_name() != second.root_name() {
                warnings.push(format!(
                    "{one} and {other} both serve {name} but have different roots (\"{}\", \"{}\"); a \
                     hello doesn't say which roots a client trusts, so clients must trust both",
                    first.root_name(),
                    second.root_name()
                ));
            }
            if !first.key().algorithm().is_quantum_safe()
                && second.key().algorithm().is_quantum_safe()
            {
                warnings.push(format!(
                    "{one} comes before {other}, so clients that know both get the classical one for \
                     {name}; list the post-quantum chain first"
                ));
            }
        }
    }
    warnings
}

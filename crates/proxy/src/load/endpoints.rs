//! What a node's own settings ask of a fleet's policy.

use anyhow::Result;
use qshield_fleet::intercept::Enforcement;
use qshield_fleet::node::messages::Endpoint;
use qshield_fleet::node::usage::{Chain, chain};
use qshield_pki::Usage;

use super::file_cache::Loader;
use crate::config::settings::{CertificateFiles, Listener, Mode, Revocation};

#[derive(Clone, PartialEq)]
pub struct NodeDescription {
    pub endpoints: Vec<Endpoint>,
    pub enforcement: Enforcement,
}

impl Loader<'_> {
    pub(crate) fn endpoints(&mut self, listeners: &[Listener]) -> Result<Vec<Endpoint>> {
        let mut endpoints = Vec::new();
        for listener in listeners {
            let named = Endpoint { listener: listener.name(), ..Endpoint::default() };
            if let Mode::Serve(routes) = &listener.mode {
                for route in routes {
                    endpoints.push(Endpoint {
                        route: route.sni.first().cloned(),
                        serves: true,
                        chains: self
                            .own_credentials(route)?
                            .iter()
                            .map(|one| chain(one.algorithms()))
                            .collect(),
                        roots: self.roots(&route.tls.client_ca)?,
                        ..named.clone()
                    });
                }
            }
            for forward in listener.forwards() {
                let Some(tls) = &forward.tls else { continue };
                let nodes = forward.to.iter().filter(|_| tls.names_no_ca());
                let names =
                    nodes.filter_map(|to| tls.server_name.clone().or_else(|| to.server_name()));
                endpoints.push(Endpoint {
                    chains: self.chains(&tls.certificates, Usage::Client)?,
                    roots: self.roots(&tls.ca)?,
                    peers: names
                        .map(|name| name.to_str().trim_end_matches('.').to_lowercase())
                        .collect(),
                    ..named.clone()
                });
            }
        }
        Ok(endpoints)
    }

    fn chains(&mut self, files: &[CertificateFiles], usage: Usage) -> Result<Vec<Chain>> {
        Ok(self.credentials(files, usage)?.iter().map(|one| chain(one.algorithms())).collect())
    }

    fn roots(&mut self, files: &[std::path::PathBuf]) -> Result<Chain> {
        let trust = self.trust(files, &Revocation::default())?;
        let keys = trust.roots().iter().filter_map(|root| root.public_key().algorithm().ok());
        let mut names = chain(&keys.collect::<Vec<_>>());
        names.sort();
        names.dedup();
        Ok(names)
    }
}

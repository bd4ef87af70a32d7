//! Certificates from ACME. The client keeps each in a file in the home, which is read here.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use qshield_acme::ChallengeKind;
use qshield_acme::client::{ExternalAccount, ManagedName, Settings};
use qshield_crypto::algorithm::ECDSA_P256;
use qshield_pki::{Certificate, CertifiedKey, LocalCa, Usage};
use qshield_tls::Policy;

use super::file_cache::Loader;
use crate::config::acme::Acme;
use crate::config::settings::{Listener, Route};

#[derive(Clone, Default)]
pub(crate) struct AcmeFiles {
    /// What each set of settings names.
    inputs: Vec<(Acme, Vec<Certificate>, Option<ExternalAccount>)>,
    /// Absent until the first is issued.
    chains: HashMap<PathBuf, Option<CertifiedKey>>,
}

impl AcmeFiles {
    /// Takes any renewed certificate. Says if there was one.
    pub(super) fn catch_up(&mut self) -> bool {
        let mut found = false;
        for (path, held) in &mut self.chains {
            let is_new =
                |chain: &CertifiedKey| held.as_ref().is_none_or(|old| old.leaf() != chain.leaf());
            if let Some(chain) = CertifiedKey::load(path, path).ok().filter(is_new) {
                (*held, found) = (Some(chain), true);
            }
        }
        found
    }

    pub(super) fn expiries(&self) -> impl Iterator<Item = SystemTime> {
        self.chains.values().flatten().map(CertifiedKey::not_after)
    }
}

impl Loader<'_> {
    /// Every name that these listeners get a certificate for, once each.
    pub(super) fn managed_names(&mut self, listeners: &[Listener]) -> Result<Arc<[ManagedName]>> {
        let (mut all, mut places) = (Vec::<ManagedName>::new(), HashMap::new());
        for route in listeners.iter().flat_map(Listener::acme_routes) {
            for managed in self.names_of(route)? {
                let place = *places.entry(managed.certificate_path()).or_insert(all.len());
                match all.get(place) {
                    None => all.push(managed),
                    Some(same) => ensure!(
                        *same == managed,
                        "two routes get a certificate for {} from {} in different ways; give them the \
                             same `acme_` keys, with `acme_algorithm` if their policies differ",
                        managed.name,
                        managed.settings.directory
                    ),
                }
            }
        }
        if !self.dry_run {
            all.iter().try_for_each(ManagedName::prepare_folder)?;
        }
        Ok(all.into())
    }

    /// The route's own files, and what ACME has issued for it. A client that names no CA gets the first, so
    /// a classical one from ACME, which is the likeliest to be trusted, leads.
    pub(super) fn own_credentials(&mut self, route: &Route) -> Result<Vec<CertifiedKey>> {
        let from_files = self.credentials(&route.tls.certificates, Usage::Server)?;
        let policy = self.policy(route.tls.policy.as_ref())?;
        let issued = self.acme_credentials(route, &policy)?.into_iter();
        let (last, first): (Vec<_>, _) =
            issued.partition(|one| one.key().algorithm().is_quantum_safe());
        Ok([first, from_files, last].concat())
    }

    /// Those that have been issued. One that can't be used mustn't stop a start, or it would never be replaced.
    fn acme_credentials(&mut self, route: &Route, policy: &Policy) -> Result<Vec<CertifiedKey>> {
        let mut usable = Vec::new();
        for managed in self.names_of(route)? {
            let (name, path) = (&managed.name, managed.certificate_path());
            let Some(chain) = self.acme_chain(&path) else {
                self.warnings.push(format!("{name} has no certificate from ACME yet"));
                continue;
            };
            match policy.forbidden_in(chain.algorithms()) {
                Some(algorithm) => self.warnings.push(format!(
                    "{}: the chain uses {algorithm}, which policy {} forbids, so it isn't served",
                    path.display(),
                    policy.name()
                )),
                None => usable.push(chain),
            }
        }
        let expired = usable.iter().filter(|chain| chain.not_after() < self.now);
        self.warnings.extend(expired.map(|chain| {
            format!("{} has expired, and ACME hasn't renewed it yet", chain.origin())
        }));
        Ok(usable)
    }

    /// If the file is lost or damaged, the chain that is in use stays.
    fn acme_chain(&mut self, path: &Path) -> Option<CertifiedKey> {
        self.watched.add(path);
        let load = || {
            CertifiedKey::load(path, path)
                .ok()
                .or_else(|| self.in_use.acme.chains.get(path)?.clone())
        };
        self.read.acme.chains.entry(path.to_owned()).or_insert_with(load).clone()
    }

    fn names_of(&mut self, route: &Route) -> Result<Vec<ManagedName>> {
        let acme = &route.tls.acme;
        let Some(directory) = acme.directory.clone() else { return Ok(Vec::new()) };
        let home =
            self.home.context("ACME needs a home for its keys; pass --home or set QSHIELD_HOME")?;
        let policy = self.policy(route.tls.policy.as_ref())?;
        // Public CAs certify no post-quantum key yet.
        let usual = Some(&ECDSA_P256).filter(|usual| policy.permits_signature(usual));
        let best =
            || LocalCa::choose_algorithms(|one| policy.permits_signature(one)).first().copied();
        let algorithm =
            acme.algorithm.or(usual).or_else(best).filter(|one| policy.permits_signature(one));
        let algorithm = algorithm.with_context(|| {
            format!(
                "give an `acme_algorithm` that policy {} permits: {}",
                policy.name(),
                policy.signature_names()
            )
        })?;
        let (roots, binding) = self.acme_inputs(acme)?;
        let challenge =
            if acme.http.is_some() { ChallengeKind::Http } else { ChallengeKind::TlsAlpn };
        let settings = Arc::new(Settings {
            directory,
            roots,
            email: acme.email.clone(),
            binding,
            challenge,
            algorithm,
        });
        Ok(route
            .acme_names()
            .into_iter()
            .map(|name| ManagedName::new(home, name, settings.clone()))
            .collect())
    }

    fn acme_inputs(&mut self, acme: &Acme) -> Result<(Vec<Certificate>, Option<ExternalAccount>)> {
        acme.ca.iter().chain(&acme.eab_key_file).for_each(|path| self.watched.add(path));
        if let Some((_, roots, binding)) =
            self.read.acme.inputs.iter().find(|(known, ..)| known == acme)
        {
            return Ok((roots.clone(), binding.clone()));
        }
        let roots = acme
            .ca
            .iter()
            .map(|path| Certificate::load_all(path))
            .collect::<Result<Vec<_>, _>>()?
            .concat();
        let binding = acme.eab_kid.clone().zip(acme.eab_key_file.as_deref());
        let binding = binding.map(|(id, path)| ExternalAccount::load(id, path)).transpose()?;
        self.read.acme.inputs.push((acme.clone(), roots.clone(), binding.clone()));
        Ok((roots, binding))
    }
}

//! The control plane's TLS settings: the channel's, which follow the fleet's, and those for browsers.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use qshield_base::distinct;
use qshield_crypto::Algorithm;
use qshield_fleet::Address;
use qshield_fleet::names::{CONTROL_PLANE, HTTP};
use qshield_fleet::node::messages;
use qshield_fleet::rules::STANDBY;
use qshield_pki::{BACKDATE, CertifiedKey, SubjectName, TrustStore, Usage};
use qshield_tls::{ClientAuth, Policy, Server, ServerSettings};
use tokio::time::Instant;
use tracing::warn;

use crate::home::keys::{Keys, algorithm_of};
use crate::state::Settings;

const LIFETIME: Duration = Duration::from_hours(7 * 24);
/// Also how soon a renewed `--cert` is taken up.
pub(super) const RENEWAL: Duration = Duration::from_hours(1);

pub(crate) struct TlsServers {
    /// The channel's, with those that its policy forbids for now.
    credentials: Vec<CertifiedKey>,
    pub(crate) channel: Arc<Server>,
    pub(crate) web: Arc<Server>,
    renew_at: Instant,
}

impl TlsServers {
    /// `policy` is the channel's.
    pub(crate) fn new(keys: &Keys, settings: &Settings, policy: Policy) -> Result<Self> {
        let (credentials, web) = (channel_credentials(keys)?, web(keys, settings)?);
        let channel = channel(keys, policy, &credentials)?;
        Ok(Self { credentials, channel, web, renew_at: Instant::now() + RENEWAL })
    }

    pub(crate) fn refresh(
        &mut self,
        keys: &Keys,
        settings: &Settings,
        policy: Policy,
        now: Instant,
    ) -> Result<()> {
        // The clock may have jumped.
        let is_valid =
            self.credentials.iter().all(|one| one.check_dates(SystemTime::now()).is_ok());
        let is_due = now >= self.renew_at || !is_valid;
        if is_due {
            self.renew_at = now + RENEWAL;
            // Each on its own, or a broken `--cert` would let the channel's run out, and cut off every node.
            let renewals = [
                channel_credentials(keys).map(|new| self.credentials = new),
                web(keys, settings).map(|new| self.web = new),
            ];
            for error in renewals.into_iter().filter_map(Result::err) {
                warn!("can't renew the control plane's certificates: {error:#}");
            }
        }
        if is_due || policy != **self.channel.policy() {
            self.channel = channel(keys, policy, &self.credentials)?;
        }
        Ok(())
    }
}

fn channel_credentials(keys: &Keys) -> Result<Vec<CertifiedKey>> {
    issue(keys, &[SubjectName::Dns(CONTROL_PLANE.to_owned())], Algorithm::is_quantum_safe)
}

fn channel(keys: &Keys, policy: Policy, credentials: &[CertifiedKey]) -> Result<Arc<Server>> {
    let cas = keys.node_cas.iter().chain(&keys.control_cas);
    let trust = Arc::new(TrustStore::of("the fleet's CAs", cas.map(|ca| ca.certificate().clone())));
    let clients = ClientAuth { trust, allow: Vec::new(), required: false };
    server(policy, credentials.to_vec(), Some(clients), &[messages::ALPN, HTTP])
}

fn web(keys: &Keys, settings: &Settings) -> Result<Arc<Server>> {
    let own = settings.certificates.iter().map(|(chain, key)| CertifiedKey::load(chain, key));
    let mut credentials = own.collect::<Result<Vec<_>, _>>()?;
    if credentials.is_empty() {
        credentials = issue(keys, &own_names(settings), |one| one != STANDBY)?;
    }
    for credential in &credentials {
        credential.check_usage(Usage::Server).and(credential.check_dates(SystemTime::now()))?;
    }
    server(Policy::default(), credentials, None, &[HTTP])
}

/// An API server verifies only classical certificates, and an older one has no hybrid key exchange.
pub(super) fn webhook(keys: &Keys, settings: &Settings) -> Result<Arc<Server>> {
    let credentials = issue(keys, &own_names(settings), |one| !one.is_quantum_safe())?;
    server(Policy::named("compatible").map_err(anyhow::Error::msg)?, credentials, None, &[HTTP])
}

pub(super) fn webhook_ca(keys: &Keys) -> Result<String> {
    let classical = keys.control_cas.iter().filter(|ca| !algorithm_of(ca).is_quantum_safe());
    Ok(classical.map(|ca| ca.certificate().to_pem()).collect::<Result<_, _>>()?)
}

fn own_names(settings: &Settings) -> Vec<SubjectName> {
    let loopback = [
        SubjectName::Dns("localhost".to_owned()),
        SubjectName::Ip(Ipv4Addr::LOCALHOST.into()),
        SubjectName::Ip(Ipv6Addr::LOCALHOST.into()),
    ];
    distinct(settings.advertise.iter().filter_map(Address::host).chain(loopback))
}

fn issue(
    keys: &Keys,
    names: &[SubjectName],
    is_wanted: fn(&Algorithm) -> bool,
) -> Result<Vec<CertifiedKey>> {
    let now = SystemTime::now();
    let cas = keys.control_cas.iter().filter(|ca| is_wanted(algorithm_of(ca)));
    cas.map(|ca| Ok(ca.issue(names, Usage::Server, now - BACKDATE..now + LIFETIME)?)).collect()
}

fn server(
    policy: Policy,
    credentials: Vec<CertifiedKey>,
    client_auth: Option<ClientAuth>,
    alpn: &[&str],
) -> Result<Arc<Server>> {
    let (policy, alpn) = (Arc::new(policy), alpn.iter().map(ToString::to_string).collect());
    let settings = ServerSettings { policy, credentials, client_auth, resumption: false, alpn };
    Ok(Arc::new(Server::new(settings, &mut Vec::new())?))
}

#[cfg(test)]
mod tests {

    use super::*;

    #[test]
    fn a_broken_certificate_for_browsers_does_not_hold_up_the_channels_renewal() {
        let home = tempfile::tempdir().unwrap();
        let (folder, file) = (home.path().join("keys"), home.path().join("web.pem"));
        Keys::create(&folder).unwrap();
        let keys = Keys::load(&folder).unwrap();
        let names = [SubjectName::Dns("control.example".to_owned())];
        let own = issue(&keys, &names, |one| !one.is_quantum_safe()).unwrap();
        qshield_base::files::write_secret(&file, &own[0].to_pem().unwrap()).unwrap();
        let settings = Settings {
            home: home.path().to_owned(),
            listen: (Ipv4Addr::LOCALHOST, 0).into(),
            advertise: Vec::new(),
            database: None,
            certificates: vec![(file.clone(), file.clone())],
            certificate_lifetime: LIFETIME,
            expired_grace: LIFETIME,
            replica_certificate_lifetime: LIFETIME,
            replica_timeout: LIFETIME,
            trust_domain: String::new(),
            unattended: Default::default(),
            kubernetes: None,
        };
        let policy = || Policy::control_channel([]);
        let serial =
            |server: &Server| server.credentials().next().unwrap().leaf().serial().to_string();
        let mut servers = TlsServers::new(&keys, &settings, policy()).unwrap();
        let (channel, web) = (serial(&servers.channel), serial(&servers.web));

        std::fs::remove_file(file).unwrap();
        servers.refresh(&keys, &settings, policy(), Instant::now()).unwrap();
        assert_eq!(serial(&servers.channel), channel);
        servers.refresh(&keys, &settings, policy(), Instant::now() + RENEWAL).unwrap();
        assert_ne!(serial(&servers.channel), channel);
        assert_eq!(serial(&servers.web), web);
    }
}

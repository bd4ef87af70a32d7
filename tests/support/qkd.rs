//! Pairs of key managers: the real simulator, and a mock that misbehaves on request.

mod mock;

use std::net::SocketAddr;
use std::sync::Arc;

use qshield_pki::{CertifiedKey, TrustStore};
use qshield_qkd::{Manager, ManagerSettings, SaeId};
use qshield_tls::Policy;
use serde_json::Value;

use super::{Finished, Gateway, Sandbox};
pub use mock::{Call, Mock, Reply};

/// One key manager, as its application sees it. Files are named from the sandbox.
#[derive(Clone)]
pub struct Site {
    pub address: SocketAddr,
    pub ca: String,
    /// Holds the key too.
    pub cert: String,
    pub peer: SaeId,
}

/// `qshield qkd simulate` on free ports. It is killed when dropped.
pub struct Simulator {
    pub process: Gateway,
    pub a: Site,
    pub b: Site,
}

impl Simulator {
    /// `saes` are the IDs of the applications at `a` and `b`.
    pub fn start(sandbox: &Sandbox, saes: [&str; 2], flags: &str) -> Self {
        let process = sandbox.start(&format!(
            "qkd simulate --listen-a 0 --listen-b 0 --sae-a {} --sae-b {} {flags}",
            saes[0], saes[1]
        ));
        let [a, b] = [(0, 'a'), (1, 'b')].map(|(index, letter)| Site {
            address: process.listener(index),
            ca: "home/qkd-simulator/ca.crt".to_owned(),
            cert: format!("home/qkd-simulator/{letter}.pem"),
            peer: saes[1 - index].parse().unwrap(),
        });
        Self { process, a, b }
    }
}

impl Site {
    pub fn url(&self) -> String {
        format!("https://{}", self.address)
    }

    /// For `serve` and `connect`.
    pub fn flags(&self) -> String {
        format!("--qkd {} --qkd-ca {} --qkd-cert {}", self.url(), self.ca, self.cert)
    }

    /// Runs `qshield qkd status`.
    pub fn status(&self, sandbox: &Sandbox, flags: &str) -> Finished {
        let (url, Self { ca, cert, peer, .. }) = (self.url(), self);
        sandbox.run(&format!("qkd status {url} --ca {ca} --cert {cert} --peer {peer} {flags}"))
    }

    #[track_caller]
    pub fn stock(&self, sandbox: &Sandbox) -> u64 {
        self.status(sandbox, "--format json").json()["keys_in_stock"].as_u64().unwrap()
    }

    /// The client that a gateway uses, in this process.
    pub fn client(&self, sandbox: &Sandbox) -> Manager {
        let cert = sandbox.path(&self.cert);
        let settings = ManagerSettings {
            url: self.url().parse().unwrap(),
            server_name: None,
            kme_id: None,
            home: None,
            policy: Arc::new(Policy::named(Manager::DEFAULT_POLICY).unwrap()),
            trust: Arc::new(TrustStore::load(&sandbox.path(&self.ca)).unwrap()),
            credentials: vec![CertifiedKey::load(&cert, &cert).unwrap()],
        };
        Manager::new(settings, &mut Vec::new()).unwrap()
    }
}

//! Certificates for tests.

use std::time::{Duration, SystemTime};

use qshield_crypto::Algorithm;
use qshield_pki::{Authority, CertifiedKey, Usage};

use crate::support::Sandbox;

const DAY: Duration = Duration::from_secs(86_400);

pub struct Ca<'a> {
    sandbox: &'a Sandbox,
    authority: Authority,
}

impl<'a> Ca<'a> {
    /// Writes the root's certificate to `file`.
    pub fn new(sandbox: &'a Sandbox, file: &str, algorithm: &'static Algorithm) -> Self {
        let now = SystemTime::now();
        let authority = Authority::root(algorithm, file, now - DAY * 9..now + DAY * 9).unwrap();
        sandbox.write(file, authority.credential().chain_pem().unwrap());
        Self { sandbox, authority }
    }

    pub fn server(&self, file: &str, name: &str) -> CertifiedKey {
        self.issue(file, name, Usage::Server, SystemTime::now() + DAY)
    }

    pub fn client(&self, file: &str, name: &str) -> CertifiedKey {
        self.issue(file, name, Usage::Client, SystemTime::now() + DAY)
    }

    /// Writes a key and its certificate to `file`. `name` may be several, with spaces between.
    pub fn issue(&self, file: &str, name: &str, usage: Usage, until: SystemTime) -> CertifiedKey {
        let names = Vec::from_iter(name.split(' ').map(|name| name.parse().unwrap()));
        let issued = self.authority.issue(&names, usage, until - DAY * 2..until).unwrap();
        self.sandbox.write(file, issued.to_pem().unwrap());
        issued
    }
}

//! Throwaway certificate chains of chosen algorithms.

use std::fmt;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use qshield_crypto::SigningKey;
use qshield_crypto::algorithm::{self, Algorithm, ECDSA_P256, ML_DSA_65, SLH_DSA_SHA2_128S};
use qshield_pki::{Authority, Claims, PublicKey, Subject, Usage, key_pem};
use rustix::fs::{MemfdFlags, memfd_create};

pub(crate) const NAME: &str = "bench.example";
const MAX_CERTIFICATES: usize = 4;

/// The algorithm of each key, from the leaf's to the root's. The root is never sent.
#[derive(Clone, PartialEq)]
pub struct Chain(Vec<&'static Algorithm>);

/// One certificate serves both ends.
pub(crate) struct IssuedChain {
    pub(crate) root: MemoryFile,
    pub(crate) key_and_chain: MemoryFile,
}

static NAMED: [(&str, [&Algorithm; 3]); 3] = [
    ("classical", [&ECDSA_P256; 3]),
    ("ml-dsa", [&ML_DSA_65; 3]),
    ("slh-dsa-root", [&ML_DSA_65, &ML_DSA_65, &SLH_DSA_SHA2_128S]),
];

/// A file in memory, so that an interrupted run leaves no key behind.
pub(crate) struct MemoryFile(File);

impl MemoryFile {
    pub(crate) fn new(text: &str) -> Result<Self> {
        let mut file = File::from(memfd_create("qshield-bench", MemfdFlags::CLOEXEC)?);
        file.write_all(text.as_bytes())?;
        Ok(Self(file))
    }

    pub(crate) fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }
}

impl Chain {
    pub(crate) fn classical() -> Self {
        Self(NAMED[0].1.into())
    }

    pub(crate) fn issue(&self) -> Result<IssuedChain> {
        let now = SystemTime::now();
        let validity = now - Duration::from_hours(1)..now + Duration::from_hours(24 * 30);
        let mut authorities: Vec<Authority> = Vec::new();
        for (below, algorithm) in self.0[1..].iter().enumerate().rev() {
            let name = format!("qshield bench CA {}", authorities.len());
            authorities.push(Authority::new(
                authorities.last(),
                algorithm,
                &name,
                below as u8,
                validity.clone(),
            )?);
        }
        let (root, issuer) =
            authorities.first().zip(authorities.last()).context("a chain needs a root")?;
        let key = SigningKey::generate_for(self.0[0])?;
        let names = Vec::from_iter(NAME.parse());
        let subject = Subject { names, usages: Usage::BOTH.into(), claims: Claims::default() };
        let leaf = issuer.certify(&PublicKey::of(key.public_key())?, &subject, validity)?;
        let sent =
            [&leaf].into_iter().chain(authorities[1..].iter().rev().map(Authority::certificate));
        let chain = sent.map(|one| one.to_pem()).collect::<Result<String, _>>()?;
        Ok(IssuedChain {
            root: MemoryFile::new(&root.certificate().to_pem()?)?,
            key_and_chain: MemoryFile::new(&format!("{}{chain}", *key_pem(&key)?))?,
        })
    }
}

impl FromStr for Chain {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some((_, keys)) = NAMED.iter().find(|(name, _)| algorithm::same_name(name, text)) {
            return Ok(Self(keys.to_vec()));
        }
        let key = |name: &str| {
            algorithm::by_name(name.trim())
                .filter(|found| SigningKey::algorithms().any(|one| one == *found))
        };
        match text.split('/').map(key).collect::<Option<Vec<_>>>().as_deref() {
            Some(&[only]) => Ok(Self(vec![only; 2])),
            Some(keys) if keys.len() <= MAX_CERTIFICATES => Ok(Self(keys.to_vec())),
            _ => Err(format!(
                "give classical, ml-dsa, slh-dsa-root, or up to {MAX_CERTIFICATES} signature algorithms from the \
                 leaf to the root, such as ML-DSA-44/ML-DSA-65/SLH-DSA-SHA2-128s"
            )),
        }
    }
}

impl fmt::Display for Chain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (NAMED.iter().find(|(_, keys)| self.0 == keys), &self.0[..]) {
            (Some((name, _)), _) => f.write_str(name),
            (_, [leaf, root]) if leaf == root => write!(f, "{leaf}"),
            (_, keys) => {
                f.write_str(&keys.iter().map(|key| key.name()).collect::<Vec<_>>().join("/"))
            }
        }
    }
}

//! A node's keys and certificates, and the fleet's CAs. A replica has no folder, and keeps them in memory alone.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, bail, ensure};
use qshield_base::files;
use qshield_crypto::{Algorithm, SigningKey};
use qshield_fleet::member::Member;
use qshield_fleet::node::messages::Key;
use qshield_fleet::revision::Revision;
use qshield_fleet::rules::{ALGORITHMS, STANDBY};
use qshield_fleet::sha256;
use qshield_pki::{BACKDATE, Certificate, CertifiedKey, NodeId, TrustStore};
use serde::{Deserialize, Serialize};
use tracing::warn;
use zeroize::Zeroizing;

use super::folder::NodeHome;

const ROOTS: &str = "roots.crt";
const MAX_ROOTS_BYTES: u64 = 4 << 20;

#[derive(Clone, Default)]
pub(crate) struct CertificateStore {
    credentials: Vec<CertifiedKey>,
    /// Each after its digest.
    roots: Vec<(String, Certificate)>,
}

/// For another process, as PEM.
#[derive(Deserialize, Serialize)]
pub(crate) struct ExportedCertificates {
    credentials: Vec<ExportedCredential>,
    roots: String,
}

#[derive(Deserialize, Serialize)]
struct ExportedCredential {
    origin: String,
    chain: String,
    key: Zeroizing<String>,
}

impl CertificateStore {
    /// A damaged certificate is left out, so that it is replaced like a missing one. The labels choose the
    /// policy, so they must be the ones that the certificates were issued for.
    pub(crate) fn load(folder: &NodeHome, member: &Member) -> Result<Self> {
        const REMEDY: &str = "restore it, or remove the node and its folder and invite it again";
        let pem = files::read(&folder.path(ROOTS), MAX_ROOTS_BYTES)?;
        let roots = Certificate::parse_all(&pem).ok().filter(|roots| are_intact(roots));
        let roots = roots
            .with_context(|| format!("{} is damaged; {REMEDY}", folder.path(ROOTS).display()))?;
        let mut credentials = Vec::new();
        for algorithm in ALGORITHMS {
            let path = key_path(folder, algorithm);
            let loaded = CertifiedKey::load(&path, &path).map_err(anyhow::Error::from).and_then(
                |credential| {
                    let is_issuer = |root| credential.leaf().check_signature(root).is_ok();
                    ensure!(
                        roots.iter().any(is_issuer),
                        "none of the fleet's CAs signed its certificate"
                    );
                    Ok(credential)
                },
            );
            match loaded {
                Ok(credential)
                    if NodeId::of(&credential.leaf().serial()) == Some(member.node_id()) =>
                {
                    credentials.push(credential)
                }
                Ok(_) => bail!(
                    "{} isn't for the name and labels in identity.json, so one of the two is damaged or another node's; {REMEDY}",
                    path.display()
                ),
                // Only it can renew itself.
                Err(_) if algorithm == STANDBY && !path.exists() => {
                    bail!("{} is missing; {REMEDY}", path.display())
                }
                Err(why) if algorithm == STANDBY => {
                    bail!("{} is damaged ({why}); {REMEDY}", path.display())
                }
                Err(why) if path.exists() => {
                    warn!("{} is damaged ({why}), and will be replaced", path.display())
                }
                Err(_) => {}
            }
        }
        Ok(Self { credentials, roots: with_digests(roots) })
    }

    pub(crate) fn export(&self) -> Result<ExportedCertificates> {
        let export = |one: &CertifiedKey| {
            let (origin, key) = (one.origin().to_owned(), one.key().to_text(None)?);
            Ok(ExportedCredential { origin, chain: one.chain_pem()?, key })
        };
        let credentials = self.credentials.iter().map(export).collect::<Result<_>>()?;
        Ok(ExportedCertificates { credentials, roots: self.roots_pem()? })
    }

    pub(crate) fn import(exported: &ExportedCertificates) -> Result<Self> {
        let import = |ExportedCredential { origin, chain, key }: &ExportedCredential| {
            let (path, key) = (Path::new(origin), SigningKey::import(key.as_bytes())?);
            Ok(CertifiedKey::pair(parse(chain)?, path, key, path)?)
        };
        let credentials = exported.credentials.iter().map(import).collect::<Result<_>>()?;
        Ok(Self { credentials, roots: with_digests(parse(&exported.roots)?) })
    }

    fn roots_pem(&self) -> Result<String> {
        Ok(self.roots.iter().map(|(_, root)| root.to_pem()).collect::<Result<_, _>>()?)
    }

    /// Adds the new CAs that a signed revision or key set lists. The channel alone isn't trusted for that.
    pub(crate) fn add_roots(
        &mut self,
        folder: Option<&NodeHome>,
        pem: &str,
        is_listed: impl Fn(&String) -> bool,
    ) -> Result<()> {
        let known = self.roots.len();
        for root in with_digests(parse(pem)?) {
            if is_listed(&root.0) && !self.roots.contains(&root) {
                self.roots.push(root);
            }
        }
        if let Some(folder) = folder.filter(|_| self.roots.len() > known) {
            files::write_public(&folder.path(ROOTS), &self.roots_pem()?)?;
        }
        Ok(())
    }

    /// Those of earlier generations, unless they are listed or one of its certificates is from them.
    pub(crate) fn forget_roots(&mut self, is_listed: impl Fn(&String) -> bool) {
        let is_issuer = |root: &Certificate| {
            self.credentials.iter().any(|one| one.leaf().issuer() == root.subject())
        };
        self.roots.retain(|(digest, root)| is_listed(digest) || is_issuer(root));
    }

    /// Stores the certificates for these keys, if all are sound. A renewal drops whatever it didn't renew.
    pub(crate) fn add(
        mut self,
        folder: Option<&NodeHome>,
        member: &Member,
        keys: Vec<SigningKey>,
        certificates: &[String],
        is_renewal: bool,
    ) -> Result<Self> {
        ensure!(keys.len() == certificates.len(), "the control plane left out a certificate");
        let trust =
            TrustStore::of("the fleet's CAs", self.roots.iter().map(|(_, root)| root.clone()));
        let renewed: Vec<_> = keys.iter().map(SigningKey::algorithm).collect();
        let check = |(key, pem): (SigningKey, &String)| {
            let algorithm = key.algorithm();
            let path = folder.map_or(algorithm.name().into(), |folder| key_path(folder, algorithm));
            let credential = CertifiedKey::pair(parse(pem)?, &path, key, &path)?;
            let leaf = credential.leaf();
            let verified =
                trust.verify(leaf.der(), &[], None, &|one| one == algorithm, SystemTime::now());
            verified.context("the new certificate is no good; check this host's clock")?;
            ensure!(
                NodeId::of(&leaf.serial()) == Some(member.node_id()),
                "the new certificate is another node's"
            );
            Ok((path, credential))
        };
        for (path, credential) in
            keys.into_iter().zip(certificates).map(check).collect::<Result<Vec<_>>>()?
        {
            if folder.is_some() {
                files::replace_secret(&path, &credential.to_pem()?)?;
            }
            self.credentials.retain(|old| old.key().algorithm() != credential.key().algorithm());
            self.credentials.push(credential);
        }
        for unused in ALGORITHMS.into_iter().filter(|one| is_renewal && !renewed.contains(one)) {
            self.credentials.retain(|old| old.key().algorithm() != unused);
            if let Some(folder) = folder {
                files::remove(&key_path(folder, unused))?;
            }
        }
        Ok(self)
    }

    pub(crate) fn get(&self, algorithm: &Algorithm) -> Option<&CertifiedKey> {
        self.credentials.iter().find(|one| one.key().algorithm() == algorithm)
    }

    /// Cheapest first.
    pub(crate) fn all(&self) -> Vec<CertifiedKey> {
        ALGORITHMS.into_iter().filter_map(|algorithm| self.get(algorithm).cloned()).collect()
    }

    pub(crate) fn standby_digest(&self) -> Option<String> {
        self.get(STANDBY).map(|standby| sha256(standby.key().public_key().as_bytes()))
    }

    pub(crate) fn has_roots(&self, revision: &Revision) -> bool {
        revision.roots.iter().all(|wanted| self.roots.iter().any(|(digest, _)| digest == wanted))
    }

    /// Fails if it lacks one of the revision's CAs.
    pub(crate) fn trust(&self, revision: &Revision) -> Result<TrustStore> {
        let root = |wanted: &String| {
            let found = self.roots.iter().find(|(digest, _)| digest == wanted);
            found
                .map(|(_, root)| root.clone())
                .ok_or_else(|| anyhow!("it names a CA that this node wasn't given"))
        };
        let roots = revision.roots.iter().map(root).collect::<Result<Vec<_>>>()?;
        Ok(TrustStore::of("the fleet's CAs", roots))
    }

    pub(crate) fn expires(&self) -> SystemTime {
        self.credentials.iter().map(CertifiedKey::not_after).min().unwrap_or(SystemTime::UNIX_EPOCH)
    }

    /// Whether one has expired, or isn't valid yet because a clock has jumped.
    pub(crate) fn is_out_of_date(&self) -> bool {
        self.credentials.iter().any(|one| one.check_dates(SystemTime::now()).is_err())
    }

    pub(crate) fn time_left(&self) -> Duration {
        self.expires().duration_since(SystemTime::now()).unwrap_or_default()
    }

    /// When the first of them is half spent.
    pub(crate) fn renew_at(&self) -> SystemTime {
        if self.is_out_of_date() {
            return SystemTime::UNIX_EPOCH;
        }
        let half_life = |one: &CertifiedKey| {
            let issued = one.leaf().not_before() + BACKDATE;
            issued + one.not_after().duration_since(issued).unwrap_or_default() / 2
        };
        self.credentials.iter().map(half_life).min().unwrap_or(SystemTime::UNIX_EPOCH)
    }
}

/// Nothing else looks at a root's own signature, so damage would show only as failed handshakes.
pub(crate) fn are_intact(roots: &[Certificate]) -> bool {
    roots.iter().all(|root| root.check_signature(root).is_ok())
}

pub(crate) fn public(key: &SigningKey) -> Key {
    Key {
        algorithm: key.algorithm().name().to_owned(),
        public: key.public_key().as_bytes().to_vec(),
    }
}

fn parse(pem: &str) -> Result<Vec<Certificate>> {
    Certificate::parse_all(pem.as_bytes()).map_err(anyhow::Error::msg)
}

fn with_digests(roots: Vec<Certificate>) -> Vec<(String, Certificate)> {
    roots.into_iter().map(|root| (sha256(root.der()), root)).collect()
}

fn key_path(folder: &NodeHome, algorithm: &Algorithm) -> PathBuf {
    folder.path(&format!("{}.key", algorithm.name().to_lowercase()))
}

#[cfg(test)]
mod tests {

    use qshield_crypto::algorithm::ML_DSA_65;
    use qshield_pki::{Authority, PublicKey, Subject, SubjectName, Usage};

    use super::*;

    #[test]
    fn only_its_own_valid_certificate_from_a_vouched_ca_is_stored() -> Result<()> {
        let home = tempfile::tempdir()?;
        let (folder, path) = (NodeHome::of(home.path()), home.path().join("node"));
        files::make_folder(&path)?;
        let (now, hour) = (SystemTime::now(), Duration::from_hours(1));
        let root = |name| Authority::root(&ML_DSA_65, name, now - 9 * hour..now + 9 * hour);
        let (ours, planted) = (root("ours")?, root("planted")?);
        let mut certificates = CertificateStore::default();
        let bundle = ours.certificate().to_pem()? + &planted.certificate().to_pem()?;
        certificates.add_roots(Some(&folder), &bundle, |digest| {
            *digest == sha256(ours.certificate().der())
        })?;

        let member = |nonce: &str| Member {
            name: "db".to_owned(),
            labels: Default::default(),
            nonce: nonce.to_owned(),
            replica: None,
        };
        let offer = |ca: &Authority, nonce, from: SystemTime| {
            let key = SigningKey::generate_for(&ML_DSA_65)?;
            let names = vec![SubjectName::Dns("db".to_owned())];
            let subject =
                Subject { names, usages: Usage::BOTH.to_vec(), claims: Default::default() };
            let (node_id, public) =
                (member(nonce).node_id(), PublicKey::new(&ML_DSA_65, key.public_key().as_bytes())?);
            let issued = ca.certify_node(Some(node_id), &public, &subject, from..from + hour)?;
            certificates.clone().add(
                Some(&folder),
                &member("own"),
                vec![key],
                &[issued.to_pem()?],
                true,
            )
        };
        for (refused, why) in [
            (offer(&planted, "own", now), "no good"),
            (offer(&ours, "own", now - 2 * hour), "no good"),
            (offer(&ours, "other", now), "another node's"),
        ] {
            assert!(refused.is_err_and(|error| error.to_string().contains(why)), "{why}");
        }
        assert!(!key_path(&folder, &ML_DSA_65).exists());
        offer(&ours, "own", now)?;
        assert!(key_path(&folder, &ML_DSA_65).exists());
        Ok(())
    }
}

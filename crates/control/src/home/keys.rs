//! The key folder. It is made whole at the first start and never changes, so one backup is enough.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use aws_lc_rs::hmac;
use qshield_base::files;
use qshield_crypto::{Algorithm, SigningKey};
use qshield_fleet::member::Member;
use qshield_fleet::mesh::spiffe_id;
use qshield_fleet::names::ADMINISTRATOR;
use qshield_fleet::rules::{ALGORITHMS, STANDBY};
use qshield_fleet::sha256;
use qshield_fleet::token::ca_name;
use qshield_pki::{
    Authority, BACKDATE, Certificate, CertifiedKey, Claims, PublicKey, Subject, SubjectName,
    TrustStore, Usage, key_pem, load_key,
};
use serde_json::Value;
use zeroize::Zeroizing;

pub(crate) const PUBLIC_KEY: &str = "revision.pub";
const FORMAT: u32 = 1;
const LIFETIME: Duration = Duration::from_hours(24 * 366 * 25);
const NODE_CA: &str = "node-ca";
pub(crate) const CONTROL_CA: &str = "control-ca";

/// Nodes have CAs of their own, so no certificate of a node can pass for the control plane's or an
/// administrator's. Those two share CAs and differ in usage.
pub(crate) struct Keys {
    pub(crate) revision: SigningKey,
    pub(crate) node_cas: Vec<Authority>,
    pub(crate) control_cas: Vec<Authority>,
    /// Authenticates rows that someone with access to the database mustn't be able to forge.
    seal: hmac::Key,
}

impl Keys {
    pub(crate) fn create(folder: &Path) -> Result<()> {
        make_whole(folder, Self::write_new)
    }

    fn write_new(staging: &Path) -> Result<()> {
        files::mark_format(staging, FORMAT)?;
        let revision = SigningKey::generate_for(STANDBY)?;
        files::write_secret(&staging.join("revision.key"), &key_pem(&revision)?)?;
        files::write_public(
            &staging.join(PUBLIC_KEY),
            &format!("{}\n", hex::encode(revision.public_key().as_bytes())),
        )?;
        files::write_secret(
            &staging.join("seal.key"),
            &Zeroizing::new(hex::encode(qshield_pki::random::<32>()?)),
        )?;

        let validity = || SystemTime::now() - BACKDATE..SystemTime::now() + LIFETIME;
        for (kind, prefix) in [("node", NODE_CA), ("control plane", CONTROL_CA)] {
            let mut bundle = String::new();
            for algorithm in ALGORITHMS {
                let ca = Authority::root(
                    algorithm,
                    &ca_name(kind, algorithm, revision.public_key().as_bytes()),
                    validity(),
                )?;
                let (path, certificate) =
                    (key_path(staging, prefix, algorithm), ca.certificate().to_pem()?);
                files::write_secret(&path, &ca.credential().to_pem()?)?;
                files::write_public(&path.with_extension("crt"), &certificate)?;
                // Some clients refuse a bundle that has SLH-DSA.
                bundle.extend((algorithm != STANDBY).then_some(certificate));
                if prefix == CONTROL_CA && algorithm.is_quantum_safe() {
                    let name = SubjectName::Dns(ADMINISTRATOR.to_owned());
                    let credential = ca.issue(&[name], Usage::Client, validity())?;
                    files::write_secret(
                        &key_path(staging, "administrator", algorithm),
                        &credential.to_pem()?,
                    )?;
                }
            }
            files::write_public(&staging.join(prefix).with_extension("crt"), &bundle)?;
        }
        Ok(())
    }

    pub(crate) fn load(folder: &Path) -> Result<Self> {
        files::check_format(folder, FORMAT)?;
        let load = || {
            let cas = |prefix| {
                ALGORITHMS
                    .into_iter()
                    .map(move |one| Authority::load(&key_path(folder, prefix, one)))
            };
            let Ok(seal) =
                hex::decode(files::read(&folder.join("seal.key"), 1 << 20)?.trim_ascii())
            else {
                bail!("seal.key is damaged")
            };
            Ok(Self {
                revision: load_key(&folder.join("revision.key"))?,
                node_cas: cas(NODE_CA).collect::<Result<_, _>>()?,
                control_cas: cas(CONTROL_CA).collect::<Result<_, _>>()?,
                seal: hmac::Key::new(hmac::HMAC_SHA256, &Zeroizing::new(seal)),
            })
        };
        load().with_context(|| {
            format!("{} isn't whole; copy it again from a replica or a backup", folder.display())
        })
    }

    /// Differs if any key does.
    pub(crate) fn fingerprint(&self) -> String {
        let cas =
            self.node_cas.iter().chain(&self.control_cas).map(|ca| sha256(ca.certificate().der()));
        self.seal(&cas.chain([hex::encode(self.revision.public_key().as_bytes())]).collect())
    }

    pub(crate) fn seal(&self, facts: &Value) -> String {
        hex::encode(hmac::sign(&self.seal, facts.to_string().as_bytes()))
    }

    /// An ID that only the control plane can work out from these facts.
    pub(crate) fn derive_id(&self, facts: &Value) -> [u8; 6] {
        let tag = hmac::sign(&self.seal, facts.to_string().as_bytes());
        tag.as_ref().first_chunk().copied().unwrap_or_default()
    }

    pub(crate) fn is_sealed(&self, facts: &Value, seal: &str) -> bool {
        hex::decode(seal)
            .is_ok_and(|tag| hmac::verify(&self.seal, facts.to_string().as_bytes(), &tag).is_ok())
    }

    pub(crate) fn node_ca(&self, algorithm: &Algorithm) -> Option<&Authority> {
        self.node_cas.iter().find(|ca| algorithm_of(ca) == algorithm)
    }

    /// What a revision lists them by.
    pub(crate) fn root_digests(&self, algorithms: &[&Algorithm]) -> Vec<String> {
        algorithms
            .iter()
            .filter_map(|one| self.node_ca(one))
            .map(|ca| sha256(ca.certificate().der()))
            .collect()
    }

    pub(crate) fn pinned_key(&self) -> Vec<u8> {
        let standby = self.control_cas.iter().filter(|ca| algorithm_of(ca) == STANDBY);
        standby.flat_map(|ca| ca.credential().key().public_key().as_bytes()).copied().collect()
    }
}

/// The folder appears only once `fill` has written all of it.
pub(super) fn make_whole(folder: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let staging = folder.with_extension("new");
    if staging.exists() {
        fs::remove_dir_all(&staging)?;
    }
    files::make_folder(&staging)?;
    fill(&staging)?;
    fs::rename(&staging, folder)?;
    Ok(fs::File::open(files::folder_of(folder))?.sync_all()?)
}

pub(crate) fn administrator(folder: &Path) -> Result<(TrustStore, Vec<CertifiedKey>)> {
    files::check_format(folder, FORMAT)?;
    let (mut roots, mut credentials) = (Vec::new(), Vec::new());
    for algorithm in ALGORITHMS.into_iter().filter(|one| one.is_quantum_safe()) {
        roots.extend(Certificate::load_all(
            &key_path(folder, CONTROL_CA, algorithm).with_extension("crt"),
        )?);
        let path = key_path(folder, "administrator", algorithm);
        credentials.push(CertifiedKey::load(&path, &path)?);
    }
    Ok((TrustStore::of("the control plane's CAs", roots), credentials))
}

pub(crate) fn certify_node(
    ca: &Authority,
    member: &Member,
    trust_domain: &str,
    key: &PublicKey,
    validity: Range<SystemTime>,
) -> Result<Certificate> {
    let tenant = member.labels.get("tenant").and_then(|tenant| tenant.parse().ok());
    let subject = Subject {
        names: vec![
            SubjectName::Dns(member.name.clone()),
            SubjectName::Uri(spiffe_id(trust_domain, &member.name)),
        ],
        usages: Usage::BOTH.to_vec(),
        claims: Claims { tenant, roles: Vec::new() },
    };
    Ok(ca.certify_node(Some(member.node_id()), key, &subject, validity)?)
}

pub(crate) fn bundle(cas: &[Authority]) -> Result<String> {
    Ok(cas.iter().map(|ca| ca.certificate().to_pem()).collect::<Result<_, _>>()?)
}

pub(crate) fn algorithm_of(ca: &Authority) -> &'static Algorithm {
    ca.credential().key().algorithm()
}

pub(crate) fn key_path(folder: &Path, prefix: &str, algorithm: &Algorithm) -> PathBuf {
    folder.join(format!("{prefix}-{}.key", algorithm.name().to_lowercase()))
}

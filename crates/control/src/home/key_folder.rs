//! The key folder. It is flat, so that a Kubernetes Secret can hold it.
//!
//! A generation after the first has `genN-` before the names of its files. It is in use once
//! `key-set-N.json` is there, which is written last.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use aws_lc_rs::hmac;
use qshield_base::files;
use qshield_crypto::Algorithm;
use qshield_fleet::keys::{KEPT_SETS, KeyState, Phase, SignedKeySet};
use qshield_fleet::rules::ALGORITHMS;
use qshield_fleet::sha256;
use qshield_pki::{
    Authority, Certificate, CertifiedKey, PassphraseSource, Signer, TrustStore, load_secret,
};
use zeroize::Zeroizing;

use super::keys::{Generation, Keys, algorithm_of, public_bundle};

pub(super) const FORMAT: u32 = 1;
pub(crate) const PUBLIC_KEY: &str = "revision.pub";
pub(super) const REVISION_KEY: &str = "revision.key";
pub(super) const SEAL_KEY: &str = "seal.key";
pub(super) const NODE_CA: &str = "node-ca";
pub(crate) const CONTROL_CA: &str = "control-ca";
pub(super) const ADMINISTRATOR: &str = "administrator";

/// By name.
pub(crate) type Files = BTreeMap<String, Zeroizing<String>>;

#[derive(Clone)]
pub(crate) struct KeyFolder {
    pub(crate) path: PathBuf,
    pub(super) passphrase: PassphraseSource,
}

impl KeyFolder {
    pub(crate) fn load(&self) -> Result<Keys> {
        files::check_format(&self.path, FORMAT)?;
        self.load_with(self.sets()?, None)
    }

    /// The generation of the last of these sets. What `known` has isn't unlocked again.
    pub(crate) fn load_with(
        &self,
        mut signed_sets: Vec<SignedKeySet>,
        known: Option<&Keys>,
    ) -> Result<Keys> {
        signed_sets.drain(..signed_sets.len().saturating_sub(KEPT_SETS));
        let set = signed_sets.last().map(SignedKeySet::unverified).transpose()?;
        let number = set.as_ref().map_or(1, |set| set.generation().max(1));
        let generation =
            |number| match known.map(|keys| &keys.newest).filter(|one| one.number == number) {
                Some(known) => Ok(known.clone()),
                None => self.load_generation(number).map(Arc::new),
            };
        let load = || {
            let mut seals = known.map(|keys| keys.seals.clone()).unwrap_or_default();
            for number in (1..=number).skip(seals.len()) {
                let secret = load_secret(&self.file(number, SEAL_KEY), &self.passphrase)?;
                seals.push(hmac::Key::new(hmac::HMAC_SHA256, &secret));
            }
            let has_previous = number > 1 && self.file(number - 1, REVISION_KEY).exists();
            let previous = has_previous.then(|| generation(number - 1)).transpose()?;
            anyhow::Ok(Keys { newest: generation(number)?, previous, set, signed_sets, seals })
        };
        load().with_context(|| format!("can't load the keys in {}; if it isn't whole, copy it again from a replica or a backup", self.path.display()))
    }

    pub(super) fn load_generation(&self, number: u32) -> Result<Generation> {
        let cas = |prefix| {
            let load = |algorithm| {
                Authority::unlock(
                    &self.file(number, &key_name(prefix, algorithm)),
                    &self.passphrase,
                )
            };
            ALGORITHMS.into_iter().map(load).collect::<Result<_, _>>()
        };
        let revision = Signer::load(&self.file(number, REVISION_KEY), &self.passphrase)?;
        Ok(Generation { number, revision, node_cas: cas(NODE_CA)?, control_cas: cas(CONTROL_CA)? })
    }

    pub(super) fn administrator(&self) -> Result<(TrustStore, Vec<CertifiedKey>)> {
        files::check_format(&self.path, FORMAT)?;
        let (number, mut roots, mut credentials) = (self.generation()?, Vec::new(), Vec::new());
        for algorithm in ALGORITHMS.into_iter().filter(|one| one.is_quantum_safe()) {
            roots.extend(Certificate::load_all(
                &self.file(number, &key_name(CONTROL_CA, algorithm)),
            )?);
            let path = self.file(number, &key_name(ADMINISTRATOR, algorithm));
            credentials.push(CertifiedKey::unlock(&path, &path, &self.passphrase)?);
        }
        Ok((TrustStore::of("the control plane's CAs", roots), credentials))
    }

    /// The one in use.
    pub(crate) fn generation(&self) -> Result<u32> {
        Ok(self.set_numbers()?.pop().unwrap_or(1))
    }

    /// Whether its newest keys are encrypted.
    pub(crate) fn has_passphrase(&self) -> Result<bool> {
        Ok(files::read_text(&self.file(self.generation()?, REVISION_KEY), 1 << 20)?
            .contains("ENCRYPTED"))
    }

    fn set_numbers(&self) -> Result<Vec<u32>> {
        let number =
            |name: String| name.strip_prefix("key-set-")?.strip_suffix(".json")?.parse().ok();
        let mut numbers = Vec::from_iter(self.names()?.into_iter().filter_map(number));
        numbers.sort_unstable();
        Ok(numbers)
    }

    fn sets(&self) -> Result<Vec<SignedKeySet>> {
        self.set_numbers()?.into_iter().map(|number| read_set(&self.set_path(number))).collect()
    }

    fn set_path(&self, generation: u32) -> PathBuf {
        self.path.join(format!("key-set-{generation}.json"))
    }

    /// One that the root key has signed, and no control plane has taken up yet.
    pub(crate) fn pending_set(&self, generation: u32) -> Result<Option<SignedKeySet>> {
        let path = self.set_path(generation).with_extension("new");
        path.exists().then(|| read_set(&path)).transpose()
    }

    pub(super) fn store_pending_set(&self, signed: &SignedKeySet) -> Result<()> {
        let path = self.set_path(signed.unverified()?.generation()).with_extension("new");
        Ok(files::write_public(&path, &serde_json::to_string(signed)?)?)
    }

    /// Puts their generation to use.
    pub(crate) fn store_sets(&self, keys: &Keys) -> Result<()> {
        for signed in &keys.signed_sets {
            let path = self.set_path(signed.unverified()?.generation());
            replace_if_different(&path, &serde_json::to_string(signed)?)?;
            files::remove(&path.with_extension("new"))?;
        }
        self.set_numbers()?
            .into_iter()
            .rev()
            .skip(KEPT_SETS)
            .try_for_each(|number| Ok(files::remove(&self.set_path(number))?))
    }

    /// Writes the files that outside clients take. Once a rotation is done, it deletes the old keys.
    pub(crate) fn publish<'a>(&self, keys: &'a Keys, state: KeyState) -> Result<()> {
        let lines = keys.revision_keys().into_iter().rev().map(|key| hex::encode(key.0) + "\n");
        replace_if_different(&self.path.join(PUBLIC_KEY), &lines.collect::<String>())?;
        for prefix in [NODE_CA, CONTROL_CA] {
            let cas = |one: &'a Generation| {
                if prefix == NODE_CA { &one.node_cas } else { &one.control_cas }
            };
            replace_if_different(
                &self.path.join(prefix).with_extension("crt"),
                &public_bundle(keys.trusted(state).flat_map(cas))?,
            )?;
            for ca in cas(keys.issuing(state)) {
                replace_if_different(
                    &self.root_path(prefix, algorithm_of(ca)),
                    &ca.certificate().to_pem()?,
                )?;
            }
        }
        for number in 1..keys.generation() - u32::from(state.phase != Phase::Done) {
            // The revision key goes first, since it says whether the rest can be loaded.
            private_key_names().try_for_each(|name| files::remove(&self.file(number, &name)))?;
        }
        Ok(())
    }

    /// One root alone.
    pub(crate) fn root_path(&self, prefix: &str, algorithm: &Algorithm) -> PathBuf {
        self.path.join(key_name(prefix, algorithm)).with_extension("crt")
    }

    /// What another replica needs in order to use a generation.
    pub(crate) fn files_of(&self, generation: u32) -> Result<Files> {
        self.read(
            private_key_names()
                .chain([SEAL_KEY.to_owned()])
                .map(|name| file_name(generation, &name)),
        )
    }

    pub(crate) fn all_files(&self) -> Result<Files> {
        // Those with a dot first are writes that were cut short.
        self.read(self.names()?.into_iter().filter(|name| !name.starts_with('.')))
    }

    /// In the order of their names, so key sets come after their keys.
    pub(crate) fn store(&self, all: &Files) -> Result<()> {
        all.iter().try_for_each(|(name, text)| {
            Ok(files::replace_secret(&self.path.join(name), text.as_bytes())?)
        })
    }

    /// The folder appears only once `fill` has written all of it.
    pub(super) fn make_whole(&self, fill: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        let staging =
            Self { path: self.path.with_extension("new"), passphrase: self.passphrase.clone() };
        if staging.path.exists() {
            fs::remove_dir_all(&staging.path)?;
        }
        files::make_folder(&staging.path)?;
        fill(&staging)?;
        fs::rename(&staging.path, &self.path)?;
        Ok(fs::File::open(files::folder_of(&self.path))?.sync_all()?)
    }

    fn read(&self, names: impl Iterator<Item = String>) -> Result<Files> {
        names
            .map(|name| Ok((name.clone(), files::read_text(&self.path.join(name), 1 << 20)?)))
            .collect()
    }

    fn names(&self) -> Result<Vec<String>> {
        let names = fs::read_dir(&self.path).and_then(|all| {
            all.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
        });
        Ok(names.map_err(|error| files::unreadable(&self.path, &error))?)
    }

    fn file(&self, generation: u32, name: &str) -> PathBuf {
        self.path.join(file_name(generation, name))
    }
}

pub(crate) fn digest_of(all: &Files) -> String {
    sha256(
        all.iter()
            .map(|(name, text)| format!("{name} {}\n", sha256(text.as_bytes())))
            .collect::<String>(),
    )
}

pub(super) fn file_name(generation: u32, name: &str) -> String {
    if generation == 1 { name.to_owned() } else { format!("gen{generation}-{name}") }
}

pub(super) fn key_name(prefix: &str, algorithm: &Algorithm) -> String {
    format!("{prefix}-{}.key", algorithm.name().to_lowercase())
}

/// A generation's seal key isn't among them. It stays, to check the audit entries that it sealed.
fn private_key_names() -> impl Iterator<Item = String> {
    let cas = [NODE_CA, CONTROL_CA]
        .into_iter()
        .flat_map(|prefix| ALGORITHMS.map(|one| key_name(prefix, one)));
    let administrators = ALGORITHMS
        .into_iter()
        .filter(|one| one.is_quantum_safe())
        .map(|one| key_name(ADMINISTRATOR, one));
    [REVISION_KEY.to_owned()].into_iter().chain(cas).chain(administrators)
}

fn read_set(path: &Path) -> Result<SignedKeySet> {
    serde_json::from_slice(&files::read(path, 1 << 20)?).with_context(|| {
        format!("{} is damaged; copy it from a replica or a backup", path.display())
    })
}

/// The folder may be read-only, until its keys are rotated.
fn replace_if_different(path: &Path, text: &str) -> Result<()> {
    if !fs::read(path).is_ok_and(|old| old == text.as_bytes()) {
        files::write_public(path, text)?;
    }
    Ok(())
}

//! Making a generation of keys, and having the root key sign it. The root key never reaches a running control plane.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};

use qshield_base::files;
use qshield_fleet::keys::{KeySet, KeyState, RevisionKey, RootKey};
use qshield_fleet::rules::{ALGORITHMS, STANDBY};
use qshield_fleet::token::ca_name;
use qshield_fleet::{names, sha256};
use qshield_pki::{Authority, BACKDATE, KeyStorage, Pkcs11Uri, Signer, SubjectName, Usage};

use super::key_folder::{
    ADMINISTRATOR, CONTROL_CA, FORMAT, Files, KeyFolder, NODE_CA, REVISION_KEY, SEAL_KEY,
    digest_of, file_name, key_name,
};
use super::keys::{Generation, Keys, bundle, digest};

const LIFETIME: Duration = Duration::from_hours(24 * 366 * 25);

/// What `control rotate-keys` asks for.
pub struct NextKeys {
    pub generation: u32,
    pub root: Signer,
    /// To sign the generations after this one.
    pub new_root: Option<Signer>,
    /// Where the present keys are, if not given.
    pub token: Option<Pkcs11Uri>,
    pub follows_theft: bool,
}

impl KeyFolder {
    pub(crate) fn create(&self, token: Option<Pkcs11Uri>) -> Result<Keys> {
        let (generation, all) = generate(1, &self.storage(token)?)?;
        let mut keys = Keys {
            newest: Arc::new(generation),
            previous: None,
            set: None,
            signed_sets: Vec::new(),
            seals: Vec::new(),
        };
        self.make_whole(|staging| {
            files::mark_format(&staging.path, FORMAT)?;
            staging.store(&all)?;
            keys = staging.load_with(Vec::new(), Some(&keys))?;
            staging.publish(&keys, KeyState::default())
        })?;
        Ok(keys)
    }

    /// Writes the first key set, for a control plane to take up.
    pub(super) fn prepare_root(&self, root: &Signer) -> Result<()> {
        let (_lock, first) = (files::lock(&self.path)?, self.load_generation(1)?);
        let set = key_set(&first, None, RootKey::of(root)?, &Files::new())?;
        self.store_pending_set(&set.sign(root, &first.revision)?)
    }

    /// Writes the next generation, for a control plane to take up.
    pub(super) fn prepare_rotation(&self, next: NextKeys) -> Result<()> {
        let (_lock, keys) = (files::lock(&self.path)?, self.load()?);
        let (present, number) =
            (keys.set.as_ref().context("this replica has no root key yet")?, next.generation);
        self.check_is_next(number)?;
        let given = RootKey::of(&next.root)?;
        ensure!(
            given == present.root,
            "the fleet's root key is {}, and this one is {}; give the right one",
            present.root.id(),
            given.id()
        );
        let root = next.new_root.as_ref().map_or(Ok(given), RootKey::of)?;
        let token = next.token.or_else(|| keys.newest.revision.uri().cloned());
        let (generation, all) = generate(number, &self.storage(token)?)?;
        let set = KeySet {
            follows_theft: next.follows_theft,
            ..key_set(&generation, Some(&keys), root, &all)?
        };
        let signed = set.sign(&next.root, &generation.revision)?;
        // Another replica may have sent its own meanwhile.
        self.check_is_next(number)?;
        self.store(&all)?;
        self.store_pending_set(&signed)
    }

    /// Writing a generation twice would replace the only copy of keys that a control plane may have taken up.
    fn check_is_next(&self, number: u32) -> Result<()> {
        // In this order, since a pending set is removed after it is put to use.
        ensure!(
            self.pending_set(number)?.is_none() && self.generation()? + 1 == number,
            "another command has begun a rotation, or this replica lacks the latest keys; see `qshield control keys`, and run this again"
        );
        Ok(())
    }

    fn storage(&self, token: Option<Pkcs11Uri>) -> Result<KeyStorage> {
        Ok(match token {
            Some(uri) => KeyStorage::Token(uri.into(), self.passphrase.clone()),
            None => KeyStorage::File(self.passphrase.for_new_key().map_err(anyhow::Error::msg)?),
        })
    }
}

fn key_set(
    generation: &Generation,
    before: Option<&Keys>,
    root: RootKey,
    all: &Files,
) -> Result<KeySet> {
    let earlier_cas = before.iter().flat_map(|keys| &keys.newest.node_cas);
    let mut revision_keys = before.map(Keys::revision_keys).unwrap_or_default();
    revision_keys.push(RevisionKey(generation.revision_key().to_vec()));
    Ok(KeySet {
        root,
        revision_keys,
        control_key: generation.pinned_key(),
        control_roots: sha256(bundle(&generation.control_cas)?),
        node_roots: generation.node_cas.iter().chain(earlier_cas).map(digest).collect(),
        files: digest_of(all),
        follows_theft: false,
    })
}

/// Also gives its files.
fn generate(number: u32, storage: &KeyStorage) -> Result<(Generation, Files)> {
    // Several fleets may share a token.
    let tag = hex::encode(qshield_pki::random::<4>()?);
    let storage_of = |name: &str| {
        storage.labelled(&format!("qshield-{tag}-gen{number}-{}", name.trim_end_matches(".key")))
    };
    let validity = || SystemTime::now() - BACKDATE..SystemTime::now() + LIFETIME;
    let mut all = Files::from([(file_name(number, SEAL_KEY), storage_of(SEAL_KEY).make_secret()?)]);
    let mut keep = |name: &str, key: &Signer, chain: String| {
        all.insert(
            file_name(number, name),
            [storage.text_of(key)?.as_str(), &chain].concat().into(),
        );
        anyhow::Ok(())
    };
    let revision = storage_of(REVISION_KEY).make_key(STANDBY)?;
    keep(REVISION_KEY, &revision, String::new())?;
    let [mut node_cas, mut control_cas] = [Vec::new(), Vec::new()];
    for (kind, prefix, cas) in
        [("node", NODE_CA, &mut node_cas), ("control plane", CONTROL_CA, &mut control_cas)]
    {
        for algorithm in ALGORITHMS {
            let (file, name) = (
                key_name(prefix, algorithm),
                ca_name(kind, algorithm, revision.public_key().as_bytes()),
            );
            let ca = Authority::with_key(
                None,
                storage_of(&file).make_key(algorithm)?,
                &name,
                0,
                validity(),
            )?;
            keep(&file, ca.credential().key(), ca.credential().chain_pem()?)?;
            if prefix == CONTROL_CA && algorithm.is_quantum_safe() {
                let (file, name) = (
                    key_name(ADMINISTRATOR, algorithm),
                    SubjectName::Dns(names::ADMINISTRATOR.to_owned()),
                );
                let credential = ca.issue_for(
                    storage_of(&file).make_key(algorithm)?,
                    &[name],
                    Usage::Client,
                    validity(),
                )?;
                keep(&file, credential.key(), credential.chain_pem()?)?;
            }
            cas.push(ca);
        }
    }
    Ok((Generation { number, revision, node_cas, control_cas }, all))
}

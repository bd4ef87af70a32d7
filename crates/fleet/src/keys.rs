//! A fleet's generations of keys, and the root key's word on each.
//!
//! A generation is a revision key, the nodes' CAs and the control plane's CAs. The root key is kept
//! offline, and signs a [`KeySet`] for each generation. So stolen keys can't name their own successors.

use anyhow::{Context, Result, ensure};
use qshield_crypto::algorithm;
use qshield_pki::Signer;
use serde::{Deserialize, Serialize};

use crate::rules::STANDBY;
use crate::{base64, sha256};

/// A node or a token with no root key can catch up over this many generations, less one.
pub const KEPT_SETS: usize = 9;
const FORMAT: u32 = 1;
const CONTEXT: &[u8] = b"qshield key set";

/// Which keys a revision is signed with, and how far they have replaced those before. It never decreases.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct KeyState {
    /// From 1.
    pub generation: u32,
    pub phase: Phase,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// Nodes trust the old CAs and the new, and show certificates from the old.
    Trust,
    /// They trust both, and show certificates from the new.
    Reissue,
    /// They trust only the new.
    Done,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(transparent)]
pub struct RevisionKey(#[serde(with = "base64")] pub Vec<u8>);

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct RootKey {
    pub algorithm: String,
    #[serde(with = "base64")]
    pub public: Vec<u8>,
}

/// One generation's public keys.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct KeySet {
    /// The one that signs the next set.
    pub root: RootKey,
    /// Of each generation so far. The last is this one's.
    pub revision_keys: Vec<RevisionKey>,
    /// What tokens pin.
    #[serde(with = "base64")]
    pub control_key: Vec<u8>,
    /// A digest of the control plane's CAs as PEM.
    pub control_roots: String,
    /// A digest of each of the nodes' CAs, of this generation and the one before.
    pub node_roots: Vec<String>,
    /// A digest of the files with its private keys, by which other replicas know them.
    pub files: String,
    /// No earlier token stays valid, and the database doesn't carry the private keys.
    pub follows_theft: bool,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct SignedKeySet {
    format: u32,
    body: String,
    /// By the root key of the set before, in base64.
    root_signature: String,
    /// By its own revision key. Whoever trusts that, and has no root key yet, learns one this way.
    own_signature: String,
}

/// The latest key sets, oldest first, and the CAs that the last one lists, as PEM.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct KeyUpdate {
    pub sets: Vec<SignedKeySet>,
    pub control_roots: String,
    pub node_roots: String,
}

impl KeyState {
    /// The generation whose CAs certify nodes.
    pub fn issuing(self) -> u32 {
        self.generation.saturating_sub(u32::from(self.phase == Phase::Trust))
    }

    pub fn trusts(self, generation: u32) -> bool {
        generation >= self.generation.saturating_sub(u32::from(self.phase != Phase::Done))
    }

    pub(crate) fn is_first(&self) -> bool {
        *self == Self::default()
    }
}

impl Default for KeyState {
    fn default() -> Self {
        Self { generation: 1, phase: Phase::Done }
    }
}

impl Phase {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Trust => "trusting the old CAs and the new",
            Self::Reissue => "reissuing certificates from the new CAs",
            Self::Done => "trusting only the new CAs",
        }
    }
}

impl RootKey {
    pub fn of(key: &Signer) -> Result<Self> {
        let algorithm = key.algorithm();
        ensure!(
            algorithm.is_quantum_safe(),
            "a root key can't be {algorithm}; make one with `qshield key generate --algorithm SLH-DSA-SHA2-128s`"
        );
        Ok(Self {
            algorithm: algorithm.name().to_owned(),
            public: key.public_key().as_bytes().to_vec(),
        })
    }

    /// As `qshield key list` shows it.
    pub fn id(&self) -> String {
        let key = algorithm::by_name(&self.algorithm)
            .and_then(|one| qshield_crypto::VerifyingKey::from_bytes(one, &self.public).ok());
        key.map(|key| key.id().to_string()).unwrap_or_default()
    }
}

impl KeySet {
    pub fn generation(&self) -> u32 {
        self.revision_keys.len().try_into().unwrap_or(u32::MAX)
    }

    pub fn revision_key(&self) -> &[u8] {
        self.revision_keys.last().map_or(&[], |key| &key.0)
    }

    pub fn sign(&self, root: &Signer, revision_key: &Signer) -> Result<SignedKeySet> {
        let body = serde_json::to_string(self)?;
        let sign = |key: &Signer| {
            anyhow::Ok(base64::encode(&key.sign_with_context(body.as_bytes(), CONTEXT)?))
        };
        Ok(SignedKeySet {
            format: FORMAT,
            root_signature: sign(root)?,
            own_signature: sign(revision_key)?,
            body,
        })
    }
}

impl SignedKeySet {
    /// Checks no signature.
    pub fn unverified(&self) -> Result<KeySet> {
        ensure!(self.format == FORMAT, "a key set has format {}; upgrade qshield", self.format);
        serde_json::from_str(&self.body).context("a key set is damaged")
    }

    /// Absent unless it follows `known`, or with none is vouched for by `revision_key`.
    pub fn verify(&self, known: Option<&KeySet>, revision_key: &[u8]) -> Option<KeySet> {
        let set = self.unverified().ok()?;
        let (algorithm, key, signature) = match known {
            Some(known)
                if set.generation() > known.generation()
                    && set.revision_keys.starts_with(&known.revision_keys) =>
            {
                (
                    algorithm::by_name(&known.root.algorithm)?,
                    &known.root.public[..],
                    &self.root_signature,
                )
            }
            None if set.revision_key() == revision_key => {
                (STANDBY, revision_key, &self.own_signature)
            }
            _ => return None,
        };
        qshield_crypto::verify(
            algorithm,
            key,
            self.body.as_bytes(),
            CONTEXT,
            &base64::decode(signature)?,
        )
        .ok()
        .map(|()| set)
    }
}

impl KeyUpdate {
    /// The last set that can be reached from what is trusted, if that is any further.
    pub fn follow(&self, known: Option<&KeySet>, revision_key: &[u8]) -> Option<KeySet> {
        let reached =
            self.sets.iter().take(KEPT_SETS).fold(None, |reached: Option<KeySet>, signed| {
                signed.verify(reached.as_ref().or(known), revision_key).or(reached)
            });
        reached.filter(|set| set.control_roots == sha256(&self.control_roots))
    }
}

#[cfg(test)]
mod tests {
    use qshield_crypto::SigningKey;

    use super::*;

    fn key(algorithm: &'static qshield_crypto::Algorithm) -> Signer {
        SigningKey::generate_for(algorithm).unwrap().into()
    }

    fn set(root: &Signer, keys: &[&Signer]) -> KeySet {
        KeySet {
            root: RootKey::of(root).unwrap(),
            revision_keys: keys
                .iter()
                .map(|key| RevisionKey(key.public_key().as_bytes().to_vec()))
                .collect(),
            control_key: Vec::new(),
            control_roots: sha256(""),
            node_roots: Vec::new(),
            files: String::new(),
            follows_theft: false,
        }
    }

    #[test]
    fn only_the_root_key_names_the_next_keys() {
        let [root, next_root, thiefs_root] = [(); 3].map(|()| key(&algorithm::ML_DSA_44));
        let [first, second, third] = [(); 3].map(|()| key(STANDBY));
        let sets = [
            set(&root, &[&first]),
            set(&next_root, &[&first, &second]),
            set(&next_root, &[&first, &second, &third]),
        ];
        let sign = |index: usize, root, own| sets[index].sign(root, own).unwrap();
        let follow = |known: Option<&KeySet>, sets: &[SignedKeySet]| {
            let update = KeyUpdate { sets: sets.to_vec(), ..KeyUpdate::default() };
            update.follow(known, first.public_key().as_bytes()).map(|set| set.generation())
        };
        let honest = [sign(0, &root, &first), sign(1, &root, &second), sign(2, &next_root, &third)];
        assert_eq!(
            [None, Some(&sets[0]), Some(&sets[2])].map(|known| follow(known, &honest)),
            [Some(3), Some(3), None]
        );
        assert_eq!(follow(None, &honest[1..]), None);

        // The revision key is stolen, and then the root key that was replaced.
        let another_root = set(&thiefs_root, &[&first]).sign(&thiefs_root, &first).unwrap();
        assert_eq!(
            follow(
                Some(&sets[0]),
                &[another_root, sign(1, &thiefs_root, &second), sign(1, &first, &second)]
            ),
            None
        );
        assert_eq!(follow(Some(&sets[1]), &[sign(2, &root, &third)]), None);
        let forked = set(&root, &[&third, &second]).sign(&root, &second).unwrap();
        assert_eq!(follow(Some(&sets[0]), &[forked]), None);

        let other_cas = KeyUpdate {
            sets: honest.to_vec(),
            control_roots: "other".to_owned(),
            ..KeyUpdate::default()
        };
        assert_eq!(other_cas.follow(Some(&sets[0]), &[]), None);
    }
}

//! The fleet's keys, as a replica holds them.

use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Result;
use aws_lc_rs::hmac;
use qshield_crypto::Algorithm;
use qshield_fleet::keys::{KeySet, KeyState, KeyUpdate, RevisionKey, SignedKeySet};
use qshield_fleet::member::Member;
use qshield_fleet::mesh::spiffe_id;
use qshield_fleet::rules::STANDBY;
use qshield_fleet::sha256;
use qshield_pki::{Authority, Certificate, Claims, PublicKey, Signer, Subject, SubjectName, Usage};
use serde_json::Value;

#[derive(Clone)]
pub(crate) struct Keys {
    pub(crate) newest: Arc<Generation>,
    /// Present until a rotation is done.
    pub(crate) previous: Option<Arc<Generation>>,
    /// The newest generation's. Absent until the fleet has a root key.
    pub(crate) set: Option<KeySet>,
    /// Oldest first.
    pub(crate) signed_sets: Vec<SignedKeySet>,
    /// Each generation's. They authenticate rows that someone with access to the database mustn't be able to forge.
    pub(crate) seals: Vec<hmac::Key>,
}

/// Nodes have CAs of their own, so no certificate of a node can pass for the control plane's or an
/// administrator's. Those two share CAs and differ in usage.
pub(crate) struct Generation {
    pub(crate) number: u32,
    pub(crate) revision: Signer,
    pub(crate) node_cas: Vec<Authority>,
    pub(crate) control_cas: Vec<Authority>,
}

impl Keys {
    pub(crate) fn generation(&self) -> u32 {
        self.newest.number
    }

    /// The generation of its key set, or 0 if there is none.
    pub(crate) fn version(&self) -> u32 {
        self.set.as_ref().map_or(0, KeySet::generation)
    }

    pub(crate) fn follows_theft(&self) -> bool {
        self.set.as_ref().is_some_and(|set| set.follows_theft)
    }

    pub(crate) fn revision_keys(&self) -> Vec<RevisionKey> {
        self.set.as_ref().map_or_else(
            || vec![RevisionKey(self.newest.revision_key().to_vec())],
            |set| set.revision_keys.clone(),
        )
    }

    /// Newest first.
    pub(crate) fn trusted(&self, state: KeyState) -> impl Iterator<Item = &Generation> + Clone {
        let previous = self.previous.as_deref().filter(|previous| state.trusts(previous.number));
        [&*self.newest].into_iter().chain(previous)
    }

    /// The one whose certificates nodes and browsers get.
    pub(crate) fn issuing(&self, state: KeyState) -> &Generation {
        self.previous
            .as_deref()
            .filter(|previous| previous.number >= state.issuing())
            .unwrap_or(&self.newest)
    }

    /// Of every generation that it holds, as PEM.
    pub(crate) fn node_roots(&self) -> Result<String> {
        bundle([&self.newest].into_iter().chain(&self.previous).flat_map(|one| &one.node_cas))
    }

    /// For whoever has the key set of generation `known`.
    pub(crate) fn update_after(&self, known: u32) -> Result<KeyUpdate> {
        let is_news =
            |signed: &&SignedKeySet| signed.unverified().is_ok_and(|set| set.generation() > known);
        let sets = self.signed_sets.iter().filter(is_news).cloned().collect();
        Ok(KeyUpdate {
            sets,
            control_roots: bundle(&self.newest.control_cas)?,
            node_roots: self.node_roots()?,
        })
    }

    /// Differs if any key of the newest generation does.
    pub(crate) fn fingerprint(&self) -> String {
        let cas = self.newest.node_cas.iter().chain(&self.newest.control_cas).map(digest);
        self.newest_seal(&cas.chain([hex::encode(self.newest.revision_key())]).collect())
    }

    /// With the first generation's key, so it never changes. After a rotation it grants nothing alone.
    pub(crate) fn seal(&self, facts: &Value) -> String {
        seal_with(self.seals.first(), facts)
    }

    /// One that nobody with only older keys can make.
    pub(crate) fn newest_seal(&self, facts: &Value) -> String {
        seal_with(self.seals.last(), facts)
    }

    /// An ID that only the control plane can work out from these facts.
    pub(crate) fn derive_id(&self, facts: &Value) -> [u8; 6] {
        hex::decode(self.seal(facts))
            .ok()
            .and_then(|tag| tag.first_chunk().copied())
            .unwrap_or_default()
    }

    pub(crate) fn is_sealed(&self, facts: &Value, seal: &str) -> bool {
        self.sealed_by(facts, seal).is_some()
    }

    /// The generation whose key made this seal.
    pub(crate) fn sealed_by(&self, facts: &Value, seal: &str) -> Option<u32> {
        let (facts, tag) = (facts.to_string(), hex::decode(seal).ok()?);
        self.seals.iter().zip(1..).find_map(|(key, generation)| {
            hmac::verify(key, facts.as_bytes(), &tag).ok().map(|()| generation)
        })
    }
}

impl Generation {
    pub(crate) fn revision_key(&self) -> &[u8] {
        self.revision.public_key().as_bytes()
    }

    pub(crate) fn node_ca(&self, algorithm: &Algorithm) -> Option<&Authority> {
        self.node_cas.iter().find(|ca| algorithm_of(ca) == algorithm)
    }

    /// What a revision lists them by.
    pub(crate) fn root_digests(&self, algorithms: &[&Algorithm]) -> Vec<String> {
        algorithms.iter().filter_map(|one| self.node_ca(one)).map(digest).collect()
    }

    pub(crate) fn pinned_key(&self) -> Vec<u8> {
        let standby = self.control_cas.iter().filter(|ca| algorithm_of(ca) == STANDBY);
        standby.flat_map(|ca| ca.credential().key().public_key().as_bytes()).copied().collect()
    }
}

fn seal_with(key: Option<&hmac::Key>, facts: &Value) -> String {
    key.map(|key| hex::encode(hmac::sign(key, facts.to_string().as_bytes()))).unwrap_or_default()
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

pub(crate) fn bundle<'a>(cas: impl IntoIterator<Item = &'a Authority>) -> Result<String> {
    Ok(cas.into_iter().map(|ca| ca.certificate().to_pem()).collect::<Result<_, _>>()?)
}

/// For outside clients, some of which refuse a bundle that has SLH-DSA.
pub(crate) fn public_bundle<'a>(cas: impl IntoIterator<Item = &'a Authority>) -> Result<String> {
    bundle(cas.into_iter().filter(|ca| algorithm_of(ca) != STANDBY))
}

pub(crate) fn digest(ca: &Authority) -> String {
    sha256(ca.certificate().der())
}

pub(crate) fn algorithm_of(ca: &Authority) -> &'static Algorithm {
    ca.credential().key().algorithm()
}

//! Certificates for nodes that have enrolled.

use std::time::SystemTime;

use anyhow::{Context, Result};
use qshield_crypto::algorithm;
use qshield_fleet::clock::{self, Millis, SECOND};
use qshield_fleet::member::Member;
use qshield_fleet::node::messages::{Issued, Key, Proof};
use qshield_fleet::rules::{ALGORITHMS, STANDBY};
use qshield_pki::{BACKDATE, Certificate, NodeId, PublicKey};
use qshield_tls::{Peer, Verifier};
use serde_json::json;

use crate::error::{refusal, refuse};
use crate::home::keys;
use crate::state::ControlPlane;
use crate::store::audit;
use crate::store::nodes::{self, NodeRow};

/// A peer whose certificate is from one of the nodes' CAs.
pub(crate) struct NodePeer {
    pub(crate) name: String,
    pub(crate) node_id: NodeId,
    pub(crate) expires: SystemTime,
    /// Whether it showed its standby certificate.
    is_lattice_free: bool,
}

pub(crate) fn as_node(plane: &ControlPlane, peer: &Peer) -> Option<NodePeer> {
    let issuer = peer.chain_summary.links.first()?.issuer;
    let node_id = NodeId::of(peer.chain_summary.serial()?)?;
    let node = NodePeer {
        name: peer.identity.clone(),
        node_id,
        expires: peer.chain_summary.not_after,
        is_lattice_free: peer.chain_summary.algorithms.first() == Some(&STANDBY),
    };
    plane.keys.node_cas.iter().any(|ca| ca.certificate().issuer_id() == issuer).then_some(node)
}

/// The names come from the database, and nothing but keys from the node.
pub(crate) async fn certify(plane: &ControlPlane, node: &NodePeer, keys: &[Key]) -> Result<Issued> {
    let keys = usable_keys(keys)?;
    // Otherwise someone who forged a lattice certificate would keep the node's name after the ban.
    if !node.is_lattice_free && keys.iter().any(|key| key.algorithm() == Ok(STANDBY)) {
        return refuse(format!("only a node's {STANDBY} certificate can renew itself"));
    }
    issue_certificates(plane, member(plane, node).await?.0, keys).await
}

/// Also for a certificate that isn't valid yet, since a clock that ran ahead issued it.
pub(crate) async fn certify_expired(
    plane: &ControlPlane,
    verifier: &Verifier,
    proof: &Proof,
    binding: &[u8],
    keys: &[Key],
) -> Result<Issued> {
    let chain = Certificate::parse_all(proof.certificate.as_bytes()).map_err(refusal)?;
    let (now, leaf) = (SystemTime::now(), chain.first().context("no certificate")?);
    let peer = verifier.verify_proof(
        &chain[..1],
        binding,
        &proof.signature,
        now.min(leaf.not_after()).max(leaf.not_before()),
    );
    let peer = peer.map_err(refusal)?;
    let node = as_node(plane, &peer).filter(|node| node.is_lattice_free);
    let node =
        node.ok_or_else(|| refusal(format!("a proof takes a node's {STANDBY} certificate")))?;
    let (member, expires_at) = member(plane, &node).await?;
    let (ended, grace) = (clock::date(clock::of(node.expires)), plane.settings.expired_grace);
    if clock::of(node.expires + grace) < plane.clock.at_least() {
        let grace = humantime::format_duration(grace);
        return refuse(format!(
            "{}'s certificate expired at {ended}, over {grace} ago; remove the node, and invite it again",
            node.name
        ));
    }
    // Otherwise a key stolen before a renewal would work for the whole grace period.
    if clock::of(node.expires) + SECOND < expires_at {
        return refuse(format!("{} has had a newer certificate than this one", node.name));
    }
    let issued = issue_certificates(plane, member, usable_keys(keys)?).await?;
    let mut tx = plane.store.write().await?;
    audit::append(
        &mut tx,
        &plane.keys,
        audit::SELF,
        "renew-expired",
        json!({ "name": node.name, "expired": ended }),
    )
    .await?;
    tx.commit().await?;
    Ok(issued)
}

pub(crate) fn usable_keys(keys: &[Key]) -> Result<Vec<PublicKey>> {
    if !(1..=ALGORITHMS.len()).contains(&keys.len()) {
        return refuse("ask for one certificate from each CA at most");
    }
    let usable = |key: &Key| {
        let algorithm = algorithm::by_name(&key.algorithm).filter(|one| ALGORITHMS.contains(one));
        let algorithm = algorithm.filter(|one| one.public_key_len() == Some(key.public.len()));
        Ok(PublicKey::new(
            algorithm.ok_or_else(|| refusal("the fleet has no CA for such a key"))?,
            &key.public,
        )?)
    };
    keys.iter().map(usable).collect()
}

pub(crate) async fn issue_certificates(
    plane: &ControlPlane,
    member: Member,
    public_keys: Vec<PublicKey>,
) -> Result<Issued> {
    let (keys, lifetime) = (plane.keys.clone(), plane.settings.certificate_lifetime);
    let trust_domain = plane.settings.trust_domain.clone();
    if clock::now() - plane.clock.trusted() > clock::HOUR {
        let mut tx = plane.store.write().await?;
        crate::store::clock::note_issue(&mut tx, clock::now()).await?;
        tx.commit().await?;
    }
    // If the clock has jumped back, the certificate still works once that is corrected.
    let present = clock::system_time(plane.clock.present());
    // SLH-DSA is slow, and more threads than cores would only starve the sessions.
    let _turn = plane.signing.acquire().await?;
    tokio::task::spawn_blocking(move || {
        let now = SystemTime::now();
        let end = member
            .replica
            .as_ref()
            .map_or(now.max(present) + lifetime, |replica| clock::system_time(replica.expires));
        let certify = |key: &PublicKey| {
            let ca = keys.node_ca(key.algorithm()?).context("no such CA")?;
            Ok(keys::certify_node(ca, &member, &trust_domain, key, now - BACKDATE..end)?
                .to_pem()?)
        };
        let certificates = public_keys.iter().map(certify).collect::<Result<_>>()?;
        Ok(Issued { certificates, roots: keys::bundle(&keys.node_cas)? })
    })
    .await?
}

/// Also gives when the certificates that it last reported expire.
async fn member(plane: &ControlPlane, node: &NodePeer) -> Result<(Member, Millis)> {
    let (node_id, mut db) = (node.node_id.to_string(), plane.store.read().await?);
    let row = nodes::get(&mut db, &node.name).await?.filter(|row| row.node_id == node_id);
    let heads = [plane.head(), plane.read_head(&mut db).await?];
    let is_removed = heads.iter().any(|head| head.revision().has_removed(node.node_id));
    let Some(NodeRow { labels, nonce, expires_at, .. }) = row.filter(|_| !is_removed) else {
        return refuse(format!("{} is no longer a node of this fleet", node.name));
    };

    let member = Member {
        name: node.name.clone(),
        labels: serde_json::from_str(&labels)?,
        nonce,
        replica: None,
    };
    anyhow::ensure!(
        member.node_id() == node.node_id,
        "the labels of {} were changed in the database",
        node.name
    );
    Ok((member, expires_at))
}

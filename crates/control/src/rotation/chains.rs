//! Putting the nodes' CAs under a company's root. Nodes show its chain, and go on trusting only their own CAs.

use std::time::SystemTime;

use anyhow::Result;
use qshield_fleet::api::{ChainRecord, KeysChanged};
use qshield_fleet::clock;
use qshield_fleet::revision::Revision;
use qshield_pki::{Authority, Certificate, IssuerChain};
use serde_json::json;

use super::{change, send_to_all};
use crate::error::{refusal, refuse};
use crate::home::keys::{Keys, algorithm_of};
use crate::rollout::recovery::{head_to_build_on, refresh};
use crate::state::ControlPlane;

/// With a node's own certificate, it must fit a handshake.
const MAX_CHAIN_BYTES: usize = 40 << 10;

pub(crate) async fn import(plane: &ControlPlane, actor: &str, pem: &str) -> Result<KeysChanged> {
    let given = Certificate::parse_all(pem.as_bytes()).map_err(refusal)?;
    let mut tx = plane.store.write().await?;
    let head = head_to_build_on(plane, &mut tx).await?;
    let (keys, mut names, mut notes) = (plane.keys(), Vec::new(), Vec::new());
    let mut next = head.state().continued(change(actor, "ca-import", String::new()));
    for ca in keys.trusted(next.keys).flat_map(|one| &one.node_cas) {
        let Some(chain) =
            IssuerChain::find(&given, &ca.certificate().public_key(), SystemTime::now())
        else {
            continue;
        };
        let (chain, algorithm) = (chain.map_err(refusal)?.certificates, algorithm_of(ca));
        if chain[0].issuer_id() != ca.certificate().issuer_id() {
            return refuse(format!(
                "nodes' certificates name \"{}\" as their issuer; have the request signed with its subject unchanged",
                ca.certificate().subject()
            ));
        } else if chain.iter().map(|one| one.der().len()).sum::<usize>() > MAX_CHAIN_BYTES {
            return refuse(
                "the chain is over 40 KiB, which leaves no room in a handshake; have a CA nearer the root sign it",
            );
        }
        let chained = ca.credential().with_issuers(&chain).map_err(refusal)?;
        for policy in next.rules.policies().filter(|policy| policy.permits_signature(algorithm)) {
            notes.extend(policy.forbidden_in(chained.algorithms()).map(|forbidden| {
                format!("nodes won't show the {algorithm} CA's chain while policy {} is in use, since that forbids {forbidden}", policy.name())
            }));
        }
        next.chains.retain(|old| !is_for(old, ca));
        next.chains.push(chain.iter().map(Certificate::to_pem).collect::<Result<_, _>>()?);
        names.push(algorithm.name());
    }
    if names.is_empty() {
        return refuse(
            "none of those certificates is for one of the nodes' CAs; have `qshield control ca-request` signed",
        );
    }
    next.summary = format!("a chain for the nodes' CA of {}", names.join(", "));
    let changed =
        send_to_all(plane, &keys, &mut tx, next, head.is_finished || head.is_forced, json!({}))
            .await?;
    tx.commit().await?;
    refresh(plane).await.map(|()| KeysChanged { notes, ..changed })
}

/// Clients that trust only the other root would fail once nodes have certificates from a CA that it hasn't signed.
pub(super) fn check_carried_over(revision: &Revision, keys: &Keys) -> Result<()> {
    let has_chain = |ca: &&Authority| revision.chains.iter().any(|pem| is_for(pem, ca));
    let signed =
        keys.previous.iter().flat_map(|old| &old.node_cas).filter(has_chain).map(algorithm_of);
    let lacking = Vec::from_iter(
        signed
            .filter(|one| keys.newest.node_ca(one).filter(has_chain).is_none())
            .map(|one| one.name()),
    );
    if lacking.is_empty() {
        return Ok(());
    }
    refuse(format!(
        "another CA signed the old CA of {}, and hasn't signed the new; run `qshield control ca-request` and `ca-import` and then this again, or add --cut-off",
        lacking.join(", ")
    ))
}

pub(super) fn records(revision: &Revision) -> Vec<ChainRecord> {
    let record = |chain: Vec<Certificate>| {
        Some(ChainRecord {
            ca: chain.first()?.subject().to_string(),
            root: chain.last()?.issuer().to_string(),
            expires: clock::date(clock::of(chain.iter().map(Certificate::not_after).min()?)),
        })
    };
    revision
        .chains
        .iter()
        .filter_map(|pem| record(Certificate::parse_all(pem.as_bytes()).ok()?))
        .collect()
}

fn is_for(pem: &str, ca: &Authority) -> bool {
    Certificate::parse_all(pem.as_bytes())
        .is_ok_and(|chain| chain[0].issuer_id() == ca.certificate().issuer_id())
}

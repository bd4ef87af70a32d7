//! Which peers new rules would cut off, by the same choice that a listener makes.

use std::collections::{BTreeSet, HashMap};

use qshield_crypto::algorithm;
use qshield_tls::Offer;

use super::validation::{self, forbidden};
use crate::api::{AffectedPeer, Preview};
use crate::clock::{self, Millis};
use crate::node::NodeRecord;
use crate::node::messages::Endpoint;
use crate::node::usage::ObservedPeer;
use crate::rules::NodePolicy;

pub const MAX_LISTED: usize = 10_000;
const MAX_NAMED: usize = 20;

pub struct PeerRecord {
    pub observed: ObservedPeer,
    pub last_seen: Millis,
    pub count: i64,
}

impl Preview {
    /// Says whom it would cut off, if anyone. A problem that no flag overrides is left to `validate`.
    pub fn objection(&self) -> Option<String> {
        let peers = BTreeSet::from_iter(
            self.clients
                .iter()
                .chain(&self.servers)
                .map(|one| format!("{} at {}", one.peer, one.node)),
        );
        let peers = Vec::from_iter(peers.iter().map(String::as_str));
        (self.nodes.is_empty() && !peers.is_empty()).then(|| {
            format!(
                "nothing was pushed: it would cut off {}; upgrade them, or keep their nodes on another \
                 policy by label, or repeat it with --cut-off (`cut_off` in the API)",
                some_of(&peers)
            )
        })
    }

    /// A peer that offered the same more than once is one entry, whatever it got each time.
    pub fn add_node(
        &mut self,
        node: &NodeRecord,
        seen: Vec<PeerRecord>,

        old: &NodePolicy,
        new: &NodePolicy,
    ) {
        let mut merged: Vec<PeerRecord> = Vec::new();
        let mut places = HashMap::new();
        for one in seen {
            let ObservedPeer { listener, route, peer, offer, chain, .. } = one.observed.clone();
            let place =
                *places.entry((listener, route, peer, offer, chain)).or_insert(merged.len());
            match merged.get_mut(place) {
                Some(later) => {
                    later.count += one.count;
                    later.observed.negotiated =
                        later.observed.negotiated.take().or(one.observed.negotiated);
                }
                None => merged.push(one),
            }
        }

        for PeerRecord { observed, last_seen, count } in merged {
            let alike = node.endpoints.iter().filter(|endpoint| {
                endpoint.route == observed.route && endpoint.serves == observed.offer.is_some()
            });
            let exact = alike.clone().find(|endpoint| *endpoint.listener == *observed.listener);
            // A client that was seen at a route since removed is no longer ours to cut off. But each
            // replica may listen on an address of its own.
            let Some(endpoint) = exact.or(alike.clone().find(|_| node.is_replica)) else {
                continue;
            };
            let verdict = |node_policy| refusal_reason(&observed, endpoint, node_policy);
            let Some(reason) = verdict(new) else {
                self.admitted_clients += usize::from(observed.offer.is_some());

                continue;
            };
            let list = match (&observed.offer, verdict(old)) {
                (None, None) => &mut self.servers,
                (None, Some(_)) => continue,
                (Some(_), None) if observed.negotiated.is_some() => &mut self.clients,
                // An earlier policy refused it, and it hasn't been back, or the present one refuses it.
                (Some(_), _) => &mut self.already_refused,
            };
            if list.len() < MAX_LISTED {
                list.push(AffectedPeer {
                    node: node.name.clone(),
                    listener: observed.listener.to_string(),
                    sni: observed
                        .offer
                        .as_ref()
                        .and_then(|offer| offer.server_name().map(str::to_owned)),
                    groups: observed.offer.as_ref().map(Offer::group_names).unwrap_or_default(),
                    peer: observed.peer,
                    connections: count,
                    last_seen: clock::date(last_seen),
                    reason,
                });
            }
        }
    }
}

fn refusal_reason(
    observed: &ObservedPeer,
    endpoint: &Endpoint,
    node_policy: &NodePolicy,
) -> Option<String> {
    let policy = &node_policy.policy;
    // Another node's hello moves with the policy, and so does a chain from the fleet's CAs.
    let is_node = observed.offer.as_ref().is_some_and(Offer::follows_fleet);
    if is_node && endpoint.roots.is_empty() {
        return None;
    }
    let lack = match (&observed.offer, &observed.negotiated) {
        (Some(_), _) if is_node => None,
        (Some(offer), _) => offer.check(policy, &validation::keys_at(endpoint, node_policy)).err(),
        (None, chosen) => {
            let is_offered = |name: &&str| {
                algorithm::by_name(name).is_some_and(|group| policy.key_exchange().contains(&group))
            };
            let group =
                chosen.as_ref().map(|chosen| &*chosen.group).filter(|name| !is_offered(name));
            group.map(|group| format!("forbids {group}, which it chose"))
        }
    };
    let chain = || {
        forbidden(policy, &observed.chain)
            .map(|link| format!("forbids {link}, which its chain uses"))
    };
    lack.or_else(chain).map(|lack| format!("policy {} {lack}", policy.name()))
}

pub fn some_of(names: &[&str]) -> String {
    match names.split_at_checked(MAX_NAMED) {
        Some((named, rest @ [_, ..])) => format!("{} and {} more", named.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

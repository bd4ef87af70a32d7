//! Whom new rules would cut off, by the same choice that a listener makes.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::Duration;

use anyhow::Result;
use qshield_crypto::algorithm;
use qshield_fleet::clock::{self, Millis};
use qshield_fleet::names::Labels;
use qshield_fleet::node::messages::Endpoint;
use qshield_fleet::node::usage::ObservedPeer;
use qshield_fleet::rules::{EndedRule, NodePolicy, Rules};
use qshield_tls::Offer;
use serde::Serialize;

use super::nodes::{self, Facts};
use super::sightings::{self, Seen};
use super::store::fetch_all;
use super::vetting::{self, Problem, forbidden};
use super::{ControlPlane, telemetry};

const MAX_LISTED: usize = 10_000;
const MAX_NAMED: usize = 20;

#[derive(Default, Serialize)]
pub(super) struct Preview {
    policy: String,
    since: String,
    affected_nodes: usize,
    ended_label_rules: Vec<EndedRule>,
    /// Any of these makes `apply` refuse.
    nodes: Vec<Problem>,
    clients: Vec<Client>,
    already_refused: Vec<Client>,
    /// Outside servers that nodes dial. Only their choice was seen, and they may have another.
    servers: Vec<Client>,
    admitted_clients: usize,
    unseen: Vec<String>,
}

#[derive(Serialize)]
struct Client {
    peer: String,
    node: String,
    listener: String,
    sni: Option<String>,
    groups: Vec<String>,
    connections: i64,
    last_seen: String,
    reason: String,
}

impl ControlPlane {
    /// Also gives the rules that it compared with.
    pub(super) async fn preview(
        &self,
        decide: &impl Fn(&Rules) -> Rules,
        picked: &Labels,
        since: Millis,
    ) -> Result<(Preview, Rules)> {
        let mut db = self.store.read().await?;
        let (now, head) = (clock::now(), self.read_head(&mut db).await?);
        let known = nodes::facts(&mut db).await?;
        vetting::check_picked(&mut db, picked, &known).await?;
        drop(db);

        let (old, new) = (&head.revision().rules, &decide(&head.revision().rules));
        // In mid-rollout a node still takes more than its rules say.
        let node_policies = |node: &Facts| {
            [head.revision().node_policy(&node.labels, head.step), new.node_policy(&node.labels)]
        };
        let is_affected =
            |node: &&Facts| matches!(node_policies(node), [before, after] if before != after);
        let affected: HashSet<String> =
            known.iter().filter(is_affected).map(|node| node.name.clone()).collect();
        let silent = self.collect_from(|name| affected.contains(name), Duration::MAX).await?;

        let (since, mut db) = (since.max(now - sightings::KEPT), self.store.read().await?);
        // Again, since a node that has just started describes its listeners before it reports.
        let known = nodes::facts(&mut db).await?;
        let enrolled_later: Vec<(String,)> =
            fetch_all!(db, "SELECT name FROM nodes WHERE enrolled_at > $1", since);
        let overflowed = sightings::overflowed(&mut db, since).await?;
        let with_sightings = sightings::nodes(&mut db).await?;
        let (gaps, _) = telemetry::gaps(&mut db, since, now).await?;
        drop(db);

        let mut preview = Preview {
            policy: new.describe(),
            since: clock::date(since),
            affected_nodes: affected.len(),
            ended_label_rules: old.ended_by(new),
            nodes: vetting::vet(old, new, &known),
            ..Preview::default()
        };
        let mut new_ca = Vec::new();
        for node in
            known.iter().filter(is_affected).filter(|node| with_sightings.contains(&node.name))
        {
            let seen =
                sightings::at_node(&mut *self.store.read().await?, &node.name, since).await?;
            let admitted = preview.admitted_clients;
            let [before, after] = node_policies(node);
            preview.judge(node, seen, &before, &after);
            let shows_fleets =
                node.endpoints.iter().any(|endpoint| endpoint.serves && endpoint.chains.is_empty());
            if preview.admitted_clients > admitted
                && shows_fleets
                && before.certificates.first() != after.certificates.first()
            {
                new_ca.push(node.name.as_str());
            }
        }

        let mut unseen =
            vec![format!("a client that didn't connect since {} isn't known", preview.since)];
        let mut about = |names: Vec<&str>, what: &str| {
            let mut names: Vec<&str> =
                names.into_iter().filter(|name| affected.contains(*name)).collect();
            names.sort_unstable();
            names.dedup();
            unseen.extend((!names.is_empty()).then(|| format!("{what}: {}", some_of(&names))));
        };
        about(
            silent.iter().map(String::as_str).collect(),
            "these nodes didn't answer, so their latest clients are missing",
        );
        about(
            gaps.iter().map(|gap| gap.node.as_str()).collect(),
            "these nodes have gaps in their reports",
        );
        about(
            enrolled_later.iter().map(|(name,)| name.as_str()).collect(),
            "these nodes enrolled later, and have watched for less time",
        );
        about(
            overflowed.iter().map(String::as_str).collect(),
            "these nodes saw more clients than are kept",
        );
        about(
            new_ca,
            "these nodes would show a certificate from another CA, and no hello says which CAs a client trusts",
        );
        if [&preview.clients, &preview.already_refused, &preview.servers]
            .iter()
            .any(|list| list.len() == MAX_LISTED)
        {
            unseen.push(format!("a list stops at {MAX_LISTED}; preview by label to see the rest"));
        }
        Ok((Preview { unseen, ..preview }, old.clone()))
    }
}

impl Preview {
    /// Says whom it would cut off, if anyone. A problem that no flag overrides is left to the vetting.
    pub(super) fn objection(&self) -> Option<String> {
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
    fn judge(&mut self, node: &Facts, seen: Vec<Seen>, old: &NodePolicy, new: &NodePolicy) {
        let mut merged: Vec<Seen> = Vec::new();
        let mut places = HashMap::new();
        for one in seen {
            let ObservedPeer { listener, route, peer, offer, chain, .. } = one.sighting.clone();
            let place =
                *places.entry((listener, route, peer, offer, chain)).or_insert(merged.len());
            match merged.get_mut(place) {
                Some(later) => {
                    later.count += one.count;
                    later.sighting.negotiated =
                        later.sighting.negotiated.take().or(one.sighting.negotiated);
                }
                None => merged.push(one),
            }
        }
        for Seen { sighting, last_seen, count } in merged {
            let is_here = |endpoint: &&Endpoint| {
                *endpoint.listener == *sighting.listener
                    && endpoint.route == sighting.route
                    && endpoint.serves == sighting.offer.is_some()
            };
            // A client that was seen at a route since removed is no longer ours to cut off.
            let Some(endpoint) = node.endpoints.iter().find(is_here) else { continue };
            let verdict = |node_policy| fault(&sighting, endpoint, node_policy);
            let Some(reason) = verdict(new) else {
                self.admitted_clients += usize::from(sighting.offer.is_some());
                continue;
            };
            let list = match (&sighting.offer, verdict(old)) {
                (None, None) => &mut self.servers,
                (None, Some(_)) => continue,
                (Some(_), None) if sighting.negotiated.is_some() => &mut self.clients,
                // An earlier policy refused it, and it hasn't been back, or the present one refuses it.
                (Some(_), _) => &mut self.already_refused,
            };
            if list.len() < MAX_LISTED {
                list.push(Client {
                    node: node.name.clone(),
                    listener: sighting.listener.to_string(),
                    sni: sighting
                        .offer
                        .as_ref()
                        .and_then(|offer| offer.server_name().map(str::to_owned)),
                    groups: sighting.offer.as_ref().map(Offer::group_names).unwrap_or_default(),
                    peer: sighting.peer,
                    connections: count,
                    last_seen: clock::date(last_seen),
                    reason,
                });
            }
        }
    }
}

fn fault(sighting: &ObservedPeer, endpoint: &Endpoint, node_policy: &NodePolicy) -> Option<String> {
    let policy = &node_policy.policy;
    // Another node's hello moves with the policy, and so does a chain from the fleet's CAs.
    let is_node = sighting.offer.as_ref().is_some_and(Offer::follows_fleet);
    if is_node && endpoint.roots.is_empty() {
        return None;
    }
    let lack = match (&sighting.offer, &sighting.negotiated) {
        (Some(_), _) if is_node => None,
        (Some(offer), _) => offer.check(policy, &vetting::keys_at(endpoint, node_policy)).err(),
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
        forbidden(policy, &sighting.chain)
            .map(|link| format!("forbids {link}, which its chain uses"))
    };
    lack.or_else(chain).map(|lack| format!("policy {} {lack}", policy.name()))
}

fn some_of(names: &[&str]) -> String {
    match names.split_at_checked(MAX_NAMED) {
        Some((named, rest @ [_, ..])) => format!("{} and {} more", named.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

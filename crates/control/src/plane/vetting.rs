//! Whether new rules would strand a node, judged from the nodes' own settings.

use std::collections::HashMap;

use anyhow::Result;
use qshield_crypto::algorithm;
use qshield_fleet::names::{Labels, describe};
use qshield_fleet::node::messages::Endpoint;
use qshield_fleet::node::usage::Chain;
use qshield_fleet::rules::{
    ALGORITHMS, Algorithms, MAX_LABEL_RULES, NodePolicy, Rules, best_for, picks,
};
use qshield_tls::Policy;
use serde::Serialize;

use super::nodes::Facts;
use super::refuse;
use super::store::{Connection, fetch_all};

const MAX_EXPLAINED: usize = 10;

#[derive(Serialize)]
pub(super) struct Problem {
    /// Absent if it is the fleet's as a whole.
    pub(super) node: Option<String>,
    pub(super) reason: String,
}

/// Only a node whose policy or certificates change is looked at, so an old fault elsewhere holds up nothing.
pub(super) fn vet(old: &Rules, new: &Rules, nodes: &[Facts]) -> Vec<Problem> {
    let general = |reason| vec![Problem { node: None, reason }];
    if new.labelled.len() > MAX_LABEL_RULES {
        return general(format!(
            "there can be {MAX_LABEL_RULES} policies by label; apply one to the fleet, which ends them"
        ));
    }
    if let Some(policy) = new.policies().find(|policy| best_for(policy).next().is_none()) {
        let names = ALGORITHMS.map(|one| one.name()).join(", ");
        return general(format!(
            "policy {} leaves nodes no usable certificate; permit one of the fleet's CAs, {names}",
            policy.name()
        ));
    }

    let by_name: HashMap<&str, &Facts> =
        nodes.iter().map(|node| (node.name.as_str(), node)).collect();
    let loses_ca = !old.algorithms().iter().all(|one| new.algorithms().contains(one));
    let changes = |node: &Facts| {
        old.policy_for(&node.labels) != new.policy_for(&node.labels)
            || (loses_ca
                && old.certificates_for(&node.labels) != new.certificates_for(&node.labels))
    };
    let mut problems = Vec::new();
    for node in nodes {
        let policy = new.policy_for(&node.labels);
        for endpoint in &node.endpoints {
            let own = changes(node).then(|| own_problem(endpoint, policy)).flatten();
            let peers = endpoint.peers.iter().filter_map(|name| by_name.get(name.as_str()));
            let pairs = peers
                .filter(|peer| changes(node) || changes(peer))
                .filter_map(|peer| pair_problem(new, node, peer));
            problems.extend(
                own.into_iter()
                    .chain(pairs)
                    .map(|reason| Problem { node: Some(node.name.clone()), reason }),
            );
        }
    }
    problems
}

pub(super) fn explain(problems: &[Problem]) -> String {
    let each = problems.iter().take(MAX_EXPLAINED).map(|Problem { node, reason }| match node {
        Some(node) => format!("{node}: {reason}"),
        None => reason.clone(),
    });
    let more = problems.len().checked_sub(MAX_EXPLAINED).filter(|more| *more > 0);
    let more = more.map(|more| format!("and {more} more, which `qshield control preview` lists"));
    format!("nothing was pushed: {}", each.chain(more).collect::<Vec<_>>().join("; "))
}

/// Labels that fit no node are most likely mistyped.
pub(super) async fn check_picked(
    db: &mut Connection,
    picked: &Labels,
    nodes: &[Facts],
) -> Result<()> {
    if picked.is_empty() || nodes.iter().any(|node| picks(picked, &node.labels)) {
        return Ok(());
    }
    let invited: Vec<(String,)> = fetch_all!(db, "SELECT DISTINCT labels FROM invites");
    if invited
        .iter()
        .any(|(labels,)| serde_json::from_str(labels).is_ok_and(|labels| picks(picked, &labels)))
    {
        return Ok(());
    }
    refuse(format!(
        "no node or invite has {}; `qshield control nodes` shows their labels",
        describe(picked)
    ))
}

/// The first of a chain's algorithms that a policy forbids, or that is unknown here.
pub(super) fn forbidden<'a>(policy: &Policy, chain: &'a Chain) -> Option<&'a str> {
    let is_permitted =
        |name: &&str| algorithm::by_name(name).is_some_and(|one| policy.permits_signature(one));
    chain.iter().map(|name| &**name).find(|name| !is_permitted(name))
}

/// The keys that an endpoint would show.
pub(super) fn keys_at(endpoint: &Endpoint, node_policy: &NodePolicy) -> Algorithms {
    if endpoint.chains.is_empty() {
        return node_policy.certificates.clone();
    }
    let permitted =
        endpoint.chains.iter().filter(|chain| forbidden(&node_policy.policy, chain).is_none());
    permitted.filter_map(|chain| algorithm::by_name(chain.first()?)).collect()
}

fn own_problem(endpoint: &Endpoint, policy: &Policy) -> Option<String> {
    let (listener, name) = (&endpoint.listener, policy.name());
    let advice = "or keep the node on another policy by its labels";
    let links: Option<Vec<&str>> =
        endpoint.chains.iter().map(|chain| forbidden(policy, chain)).collect();
    if let Some(links) = links.filter(|links| !links.is_empty()) {
        return Some(format!(
            "listener {listener} would have no usable certificate, since its own use {} and policy {name} forbids that; add one that it permits, {advice}",
            links.join(" and ")
        ));
    }
    let is_forbidden = |root| forbidden(policy, &vec![Clone::clone(root)]).is_some();
    (!endpoint.roots.is_empty() && endpoint.roots.iter().all(is_forbidden)).then(|| {
        format!(
            "listener {listener} trusts only CAs of {}, which policy {name} forbids; trust one that it permits, {advice}",
            endpoint.roots.join(" and ")
        )
    })
}

pub(super) fn pair_problem(rules: &Rules, client: &Facts, server: &Facts) -> Option<String> {
    let (ours, theirs) = (rules.policy_for(&client.labels), rules.policy_for(&server.labels));
    let shares_ca = rules
        .algorithms()
        .into_iter()
        .any(|one| ours.permits_signature(one) && theirs.permits_signature(one));
    let lack = ours.lack_in_common(theirs).or((!shares_ca).then_some("certificate"))?;
    Some(format!(
        "it connects to {}, and their policies ({} and {}) would have no {lack} in common; move both, or give one a policy that has the other's too",
        server.name,
        ours.name(),
        theirs.name()
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn there_can_be_64_policies_by_label() {
        let policy = Policy::named("post-quantum").unwrap();
        let labelled = |rules: Rules, number: usize| {
            rules.with([("zone".to_owned(), number.to_string())].into(), policy.clone())
        };
        let most = (1..=64).fold(Rules::of(policy.clone()), labelled);
        assert!(vet(&most, &most, &[]).is_empty());
        let problems = vet(&most, &labelled(most.clone(), 65), &[]);
        assert!(problems[0].reason.contains("64 policies by label; apply one to the fleet"));
    }
}

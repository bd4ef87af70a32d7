//! Whether new rules would leave a node unable to connect, going by the nodes' own settings.

use std::collections::HashMap;

use qshield_crypto::algorithm;
use qshield_tls::Policy;

use crate::api::Problem;
use crate::mesh::service_account;
use crate::node::NodeRecord;
use crate::node::messages::Endpoint;
use crate::node::usage::Chain;
use crate::rules::{ALGORITHMS, Algorithms, MAX_LABEL_RULES, NodePolicy, Rules, best_for};

const MAX_EXPLAINED: usize = 10;

/// Only a node whose policy or certificates change is looked at, so an old problem elsewhere blocks nothing.
pub fn validate(old: &Rules, new: &Rules, nodes: &[NodeRecord]) -> Vec<Problem> {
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

    let mut by_name = HashMap::<&str, Vec<&NodeRecord>>::new();
    nodes.iter().for_each(|node| by_name.entry(&node.name).or_default().push(node));
    let loses_ca = !old.algorithms().iter().all(|one| new.algorithms().contains(one));
    let changes = |node: &NodeRecord| {
        old.policy_for(&node.labels) != new.policy_for(&node.labels)
            || (loses_ca
                && old.certificates_for(&node.labels) != new.certificates_for(&node.labels))
    };
    let mut problems = Vec::new();
    for node in nodes {
        let policy = new.policy_for(&node.labels);
        for endpoint in &node.endpoints {
            let own = changes(node).then(|| own_problem(endpoint, policy)).flatten();
            let peers =
                endpoint.peers.iter().filter_map(|name| by_name.get(name.as_str())).flatten();
            let pairs = peers
                .filter(|peer| changes(node) || changes(peer))
                // A pod can claim a peer that it has never been able to reach.
                .filter(|peer| {
                    service_account(&node.name).is_none() || pair_problem(old, node, peer).is_none()
                })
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

pub fn explain(problems: &[Problem]) -> String {
    let each = problems.iter().take(MAX_EXPLAINED).map(|Problem { node, reason }| match node {
        Some(node) => format!("{node}: {reason}"),
        None => reason.clone(),
    });
    let more = problems.len().checked_sub(MAX_EXPLAINED).filter(|more| *more > 0);
    let more = more.map(|more| format!("and {more} more, which `qshield control preview` lists"));
    format!("nothing was pushed: {}", each.chain(more).collect::<Vec<_>>().join("; "))
}

/// The first of a chain's algorithms that a policy forbids, or that is unknown here.
pub fn forbidden<'a>(policy: &Policy, chain: &'a Chain) -> Option<&'a str> {
    let is_permitted =
        |name: &&str| algorithm::by_name(name).is_some_and(|one| policy.permits_signature(one));
    chain.iter().map(|name| &**name).find(|name| !is_permitted(name))
}

/// The keys that an endpoint would show.
pub fn keys_at(endpoint: &Endpoint, node_policy: &NodePolicy) -> Algorithms {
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

pub fn pair_problem(rules: &Rules, client: &NodeRecord, server: &NodeRecord) -> Option<String> {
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
        assert!(validate(&most, &most, &[]).is_empty());
        let problems = validate(&most, &labelled(most.clone(), 65), &[]);
        assert!(problems[0].reason.contains("64 policies by label; apply one to the fleet"));
    }
}

//! The protected flows in a revision, and what each node intercepts for them.

use std::collections::BTreeSet;

use anyhow::Result;
use ipnet::IpNet;
use qshield_tls::ServerName;

use super::Revision;
use crate::flow::{Flow, Protection, Undone};
use crate::intercept::Addresses;
use crate::rules::Rules;

const MAX_UNDONE: usize = 1000;

impl Revision {
    pub fn has_undone(&self, flow: &Flow) -> bool {
        self.undone.iter().any(|one| one.flow == *flow)
    }

    /// Keeps the latest entry for each flow, up to a limit.
    pub fn note_undone(&mut self, more: impl IntoIterator<Item = Undone>) {
        self.undone.extend(more);
        self.undone.sort_by_key(|one| std::cmp::Reverse(one.at));
        let mut seen = BTreeSet::new();
        self.undone.retain(|one| seen.insert(one.flow.clone()));
        self.undone.truncate(MAX_UNDONE);
    }

    /// Whether it has this protection, or ended it on purpose.
    pub fn knows(&self, protection: &Protection) -> bool {
        self.rules.protects(&protection.flow) || self.has_ended(protection)
    }

    fn has_ended(&self, Protection { flow, ordered_at, .. }: &Protection) -> bool {
        let is_forgotten =
            self.undone.get(MAX_UNDONE - 1).is_some_and(|oldest| oldest.at > *ordered_at);
        let is_undone = self.undone.iter().any(|one| one.flow == *flow && one.at > *ordered_at);
        is_undone || (is_forgotten && !self.rules.protects(flow))
    }

    /// Takes each flow that either fork protects and the other hasn't since undone. They hold at every
    /// step, or a client would go in the clear for one.
    pub fn merge_flows(&mut self, [one, other]: [&Self; 2]) {
        let kept = |ours: &'_ Self, theirs: &'_ Self| {
            Vec::from_iter(ours.rules.flows.iter().filter(|own| !theirs.has_ended(own)).cloned())
        };
        let (mut flows, mut seen) =
            ([kept(one, other), kept(other, one)].concat(), BTreeSet::new());
        flows.retain(|own| seen.insert(own.flow.clone()));
        for rules in self.from.iter_mut().chain([&mut self.rules]) {
            rules.flows.clone_from(&flows);
        }
        self.note_undone([&one.undone[..], &other.undone].concat());
    }
}

/// What one node intercepts while these rules are in force. A server takes a flow that any of them
/// has, and a client one that all have. So the inbound side is the first to begin, and the last to end.
pub(super) fn orders(node: &str, in_force: &[&Rules]) -> Result<Addresses> {
    let mut orders = Addresses::default();
    for Protection { flow, from, .. } in in_force.iter().flat_map(|rules| &rules.flows) {
        if flow.server == node {
            let callers = orders.inbound.entry(flow.address).or_default();
            let name = flow.client.parse().map_err(anyhow::Error::msg)?;
            if !callers.allow.contains(&name) {
                callers.allow.push(name);
            }
            callers.from.extend(from.iter().copied().map(IpNet::from));
            callers.from = IpNet::aggregate(&callers.from);
        } else if flow.client == node && in_force.iter().all(|rules| rules.protects(flow)) {
            let name = ServerName::try_from(flow.server.clone())?;
            orders.outbound.insert(flow.address, name);
        }
    }
    Ok(orders)
}

//! What an operator asks for, by the API or the dashboard, and the rules that it leads to.

use qshield_fleet::names::Labels;
use qshield_fleet::revision::Revision;
use qshield_fleet::rules::Rules;
use qshield_tls::Policy;

use super::rollback::ROLLBACK;

pub(crate) struct Change {
    /// The nodes that it is for. Empty for the whole fleet.
    pub(crate) picked: Labels,
    kind: Kind,
}

enum Kind {
    Policy(Policy),
    PolicyUnderLabelRules(Policy),
    GoingBack(Rules),
}

impl Change {
    pub(crate) fn to_policy(
        policy: Policy,
        picked: Labels,
        keeps_label_rules: bool,
    ) -> Result<Self, &'static str> {
        let kind = match (keeps_label_rules, picked.is_empty()) {
            (false, _) => Kind::Policy(policy),
            (true, true) => Kind::PolicyUnderLabelRules(policy),
            (true, false) => {
                return Err(
                    "keeping the label rules goes with a policy for the whole fleet, not with labels",
                );
            }
        };
        Ok(Self { picked, kind })
    }

    pub(crate) fn back_to(target: Revision) -> Self {
        Self { picked: Labels::new(), kind: Kind::GoingBack(target.rules) }
    }

    /// As the history has it.
    pub(crate) fn action(&self) -> &'static str {
        if matches!(self.kind, Kind::GoingBack(_)) { ROLLBACK } else { "apply" }
    }

    pub(crate) fn decide(&self, old: &Rules) -> Rules {
        match &self.kind {
            Kind::Policy(policy) => old.with(self.picked.clone(), policy.clone()),
            Kind::PolicyUnderLabelRules(policy) => Rules { fleet: policy.clone(), ..old.clone() },
            // Going back to a policy mustn't put a flow in the clear.
            Kind::GoingBack(target) => Rules { flows: old.flows.clone(), ..target.clone() },
        }
    }
}

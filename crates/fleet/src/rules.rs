//! Which policy each node of a fleet has, which certificates follow from that, and which flows are
//! protected.

use anyhow::Result;
use qshield_base::distinct;
use qshield_crypto::algorithm::{self, Algorithm};
use qshield_tls::Policy;
use serde::{Deserialize, Serialize};

use crate::flow::{Flow, Protection};
use crate::names::{Labels, describe};

/// What a fleet has CAs for, in order of preference.
pub static ALGORITHMS: [&Algorithm; 4] =
    [&algorithm::ML_DSA_65, &algorithm::ML_DSA_87, STANDBY, &algorithm::ECDSA_P256];
/// Every node always holds a key of this kind, so none has to ask for certificates over a channel
/// that a break of lattices has opened. It signs the revisions too.
pub static STANDBY: &Algorithm = &algorithm::SLH_DSA_SHA2_128F;
pub const MAX_LABEL_RULES: usize = 64;

pub type Algorithms = Vec<&'static Algorithm>;

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Rules {
    pub fleet: Policy,
    /// The last that fits a node decides.
    pub labelled: Vec<Rule>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub flows: Vec<Protection>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Rule {
    pub labels: Labels,
    pub policy: Policy,
    /// The MeshPolicy that it comes from, as `NAMESPACE/NAME`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct EndedRule {
    pub labels: Labels,
    pub policy: String,
}

impl Rules {
    pub fn of(fleet: Policy) -> Self {
        Self { fleet, labelled: Vec::new(), flows: Vec::new() }
    }

    pub fn has_policies_of(&self, other: &Self) -> bool {
        self.fleet == other.fleet && self.labelled == other.labelled
    }

    pub fn protects(&self, flow: &Flow) -> bool {
        self.flows.iter().any(|one| one.flow == *flow)
    }

    /// With `policy` for the nodes that have all of `labels`, in place of whatever they had.
    pub fn with(&self, labels: Labels, policy: Policy) -> Self {
        let mut rules = self.clone();
        rules.labelled.retain(|rule| !picks(&labels, &rule.labels));
        if labels.is_empty() {
            rules.fleet = policy;
        } else {
            rules.labelled.push(Rule { labels, policy, source: None });
        }
        rules
    }

    /// The label rules that `next` drops or replaces.
    pub fn ended_by(&self, next: &Self) -> Vec<EndedRule> {
        let ended = self.labelled.iter().filter(|rule| !next.labelled.contains(rule));
        ended
            .map(|rule| EndedRule {
                labels: rule.labels.clone(),
                policy: rule.policy.name().to_owned(),
            })
            .collect()
    }

    pub fn policy_for(&self, labels: &Labels) -> &Policy {
        let rule = self.labelled.iter().rfind(|rule| picks(&rule.labels, labels));
        rule.map_or(&self.fleet, |rule| &rule.policy)
    }

    pub fn policies(&self) -> impl Iterator<Item = &Policy> + Clone {
        [&self.fleet].into_iter().chain(self.labelled.iter().map(|rule| &rule.policy))
    }

    /// The CAs that some node needs.
    pub fn algorithms(&self) -> Algorithms {
        distinct(self.policies().flat_map(best_for))
    }

    /// What a node presents, best first: its policy's choice, and then what stricter peers may ask for.
    pub fn certificates_for(&self, labels: &Labels) -> Algorithms {
        let policy = self.policy_for(labels);
        let permitted = self.algorithms().into_iter().filter(|one| policy.permits_signature(one));
        let mut all = distinct(best_for(policy).chain(permitted));
        all.sort_by_key(|one| !one.is_quantum_safe());
        all
    }

    /// What a node does once these rules are all that is in force.
    pub fn node_policy(&self, labels: &Labels) -> NodePolicy {
        NodePolicy {
            policy: self.policy_for(labels).clone(),
            certificates: self.certificates_for(labels),
        }
    }

    pub fn describe(&self) -> String {
        let labelled = self.labelled.iter();
        let labelled =
            labelled.map(|rule| format!("; {} for {}", rule.policy.name(), describe(&rule.labels)));
        format!("{} for the fleet{}", self.fleet.name(), labelled.collect::<String>())
    }
}

/// The best post-quantum and the best classical CA that a policy permits.
pub fn best_for(policy: &Policy) -> impl Iterator<Item = &'static Algorithm> {
    [true, false].into_iter().filter_map(|safe| {
        ALGORITHMS
            .into_iter()
            .find(|one| one.is_quantum_safe() == safe && policy.permits_signature(one))
    })
}

pub fn picks(selector: &Labels, labels: &Labels) -> bool {
    selector.iter().all(|(key, value)| labels.get(key) == Some(value))
}

/// One node's policy and certificates at one step.
#[derive(Debug, PartialEq)]
pub struct NodePolicy {
    pub policy: Policy,
    /// Best first.
    pub certificates: Algorithms,
}

pub fn first_policy() -> Result<Policy> {
    Policy::named("post-quantum").map_err(anyhow::Error::msg)
}

impl std::fmt::Display for EndedRule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} for {}", self.policy, describe(&self.labels))
    }
}

//! The labels of pods, and how the policies of a cluster and its namespaces become a fleet's rules.

use std::collections::BTreeMap;

use qshield_crypto::Algorithm;
use qshield_tls::Policy;

use crate::names::Labels;
use crate::rules::{MAX_LABEL_RULES, Rule, Rules, best_for};

const CLUSTER_LABEL: &str = "kubernetes";
const NAMESPACE_LABEL: &str = "kubernetes.namespace";
/// No label that an operator gives has a slash. So a pod can't choose its tenant, or a rule for other nodes.
const POD_LABEL_PREFIX: &str = "pod/";
/// The rest are kept for the cluster and the operator.
const MAX_NAMESPACE_RULES: usize = MAX_LABEL_RULES - 8;
const MAX_RULES_PER_NAMESPACE: usize = 8;

pub fn cluster_labels() -> Labels {
    [(CLUSTER_LABEL.to_owned(), "true".to_owned())].into()
}

/// Those of a pod, or of a rule that selects pods.
pub fn pod_labels(namespace: &str, own: &BTreeMap<String, String>) -> Labels {
    let own = own.iter().map(|(key, value)| (format!("{POD_LABEL_PREFIX}{key}"), value.clone()));
    own.chain(cluster_labels())
        .chain([(NAMESPACE_LABEL.to_owned(), namespace.to_owned())])
        .collect()
}

impl Rules {
    /// Namespaces keep the rules that are still within it.
    pub fn with_cluster_policy(&self, policy: Policy) -> Self {
        let mut rules = self.with(cluster_labels(), policy);
        rules.labelled.extend(self.labelled.iter().filter(|rule| rule.source.is_some()).cloned());
        rules.retain_namespace_rules(|_| true)
    }

    /// Also drops any that is weaker than what its namespace is granted.
    pub fn retain_namespace_rules(&self, exists: impl Fn(&str) -> bool) -> Self {
        let mut rules = self.clone();
        rules.labelled.retain(|rule| {
            rule.source
                .as_deref()
                .is_none_or(|source| exists(source) && self.weakness(rule).is_none())
        });
        rules
    }

    /// In place of the rule that has the same source. The selector with the most labels wins.
    pub fn with_namespace_rule(&self, rule: &Rule) -> Result<Self, String> {
        if let Some(weakness) = self.weakness(rule) {
            let granted = self.granted_to(&rule.labels).name();
            return Err(format!(
                "it {weakness}, unlike the cluster's policy {granted}; a namespace can only narrow that"
            ));
        } else if self.labelled.contains(rule) {
            return Ok(self.clone());
        }
        let (mut own, others): (Vec<_>, Vec<_>) =
            self.labelled.iter().cloned().partition(|one| one.source.is_some());
        own.retain(|one| one.source != rule.source);
        let is_beside =
            |one: &&Rule| one.labels.get(NAMESPACE_LABEL) == rule.labels.get(NAMESPACE_LABEL);
        if let Some(rival) = own.iter().find(|one| one.labels == rule.labels) {
            let rival = rival.source.as_deref().unwrap_or_default();
            return Err(format!("{rival} selects the same pods; delete one of the two"));
        } else if own.iter().filter(is_beside).count() >= MAX_RULES_PER_NAMESPACE {
            return Err(format!(
                "a namespace can have {MAX_RULES_PER_NAMESPACE} policies; delete one"
            ));
        } else if own.len() + others.len() >= MAX_NAMESPACE_RULES {
            return Err(format!(
                "the fleet has {MAX_NAMESPACE_RULES} policies by label; delete one"
            ));
        }
        own.push(rule.clone());
        own.sort_by_key(|one| (one.labels.len(), one.source.clone()));
        Ok(Self { labelled: [others, own].concat(), ..self.clone() })
    }

    /// Whether a rollout from `earlier` has a namespace's change, and none by the cluster or an operator.
    pub fn changes_only_namespaces(&self, earlier: &[Self]) -> bool {
        let granted = |rules: &Self| rules.retain_namespace_rules(|_| false);
        earlier.iter().any(|one| one != self)
            && earlier.iter().all(|one| granted(one) == granted(self))
    }

    /// The policy for these labels, leaving out what namespaces chose for themselves.
    pub fn granted_to(&self, labels: &Labels) -> &Policy {
        let fits =
            |rule: &&Rule| rule.source.is_none() && crate::rules::picks(&rule.labels, labels);
        self.labelled.iter().rfind(fits).map_or(&self.fleet, |rule| &rule.policy)
    }

    fn weakness(&self, rule: &Rule) -> Option<String> {
        weakness(&rule.policy, self.granted_to(&rule.labels))
    }
}

/// A cluster may have banned an algorithm because it is broken, so no other measure of strength will do.
fn weakness(policy: &Policy, granted: &Policy) -> Option<String> {
    let extra = |of: fn(&Policy) -> &[&'static Algorithm]| {
        of(policy).iter().find(|one| !of(granted).contains(one)).map(|one| one.name())
    };
    let suite =
        policy.cipher_suites().find(|one| !granted.cipher_suites().any(|known| known == *one));
    let leads_safely =
        |one: &Policy| one.key_exchange().first().is_some_and(|first| first.is_quantum_safe());
    let signs_safely = |one: &Policy| best_for(one).any(Algorithm::is_quantum_safe);
    let permitted = extra(Policy::key_exchange).or(extra(Policy::signatures));
    if let Some(name) = permitted.or(suite.map(|one| one.name())) {
        Some(format!("permits {name}"))
    } else if leads_safely(granted) && !leads_safely(policy) {
        Some("prefers a classical key exchange".to_owned())
    } else if signs_safely(granted) && !signs_safely(policy) {
        Some("permits none of the fleet's post-quantum CAs".to_owned())
    } else if policy.drain() > granted.drain() {
        Some(format!("has a drain of {}", humantime::format_duration(policy.drain())))
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use qshield_crypto::algorithm::X25519;

    use super::*;

    fn named(name: &str) -> Policy {
        Policy::named(name).unwrap()
    }

    fn rule(source: &str, selector: &[&str], policy: Policy) -> Rule {
        let selector = selector.iter().map(|key| (key.to_string(), "x".to_owned())).collect();
        let labels = pod_labels(source.split('/').next().unwrap(), &selector);
        Rule { labels, policy, source: Some(source.to_owned()) }
    }

    #[test]
    fn a_namespace_can_only_narrow_the_clusters_policy() {
        for (cluster, own, expected) in [
            ("post-quantum", named("cnsa2"), ""),
            ("hqc", named("lattice-free"), ""),
            ("post-quantum", named("hybrid"), "permits ECDSA"),
            ("hqc", named("cnsa2"), "permits MLKEM1024"),
            ("hybrid", named("compatible"), "permits X25519"),
            ("compatible", Policy::of_groups(vec![&X25519]), "prefers a classical"),
        ] {
            let rules = Rules::of(named("compatible")).with_cluster_policy(named(cluster));
            let why = rules.with_namespace_rule(&rule("a/p", &[], own)).err().unwrap_or_default();
            assert!(why.contains(expected) && why.is_empty() == expected.is_empty(), "{why}");
        }
    }

    #[test]
    fn a_new_cluster_policy_ends_the_rules_that_are_no_longer_within_it() {
        let (wide, narrow) =
            (rule("a/z", &[], named("hybrid")), rule("a/b", &["db"], named("hybrid")));
        let narrow = Rule {
            policy: Policy::of_groups(named("hybrid").key_exchange()[..1].to_vec()),
            ..narrow
        };
        let rules = Rules::of(named("hybrid")).with_namespace_rule(&narrow).unwrap();
        let rules =
            rules.with_namespace_rule(&wide).unwrap().with_cluster_policy(named("compatible"));
        assert_eq!(rules.policy_for(&narrow.labels), &narrow.policy);
        assert_eq!(rules.with_cluster_policy(named("compatible")), rules);
        let rules = rules.with_cluster_policy(named("hqc"));
        assert_eq!(
            (rules.policy_for(&narrow.labels).name(), rules.fleet.name()),
            ("hqc", "hybrid")
        );
    }

    #[test]
    fn a_namespace_has_8_rules_and_all_have_56() {
        let add = |rules: &Rules, namespace: usize, number: usize| {
            let source = format!("n{namespace}/p{number}");
            rules.with_namespace_rule(&rule(&source, &[&number.to_string()], named("hybrid")))
        };
        let mut rules = Rules::of(named("hybrid"));
        for index in 0..56 {
            rules = add(&rules, index / 8, index % 8).unwrap();
        }
        assert!(add(&rules, 0, 8).unwrap_err().contains("can have 8 policies"));
        assert!(add(&rules, 7, 0).unwrap_err().contains("has 56 policies"));
        let twin = rule("n0/twin", &["0"], named("hybrid"));
        assert!(rules.with_namespace_rule(&twin).unwrap_err().contains("n0/p0 selects the same"));
    }

    #[test]
    fn a_rollout_that_carries_a_change_by_the_cluster_is_not_a_namespaces() {
        let fleets = Rules::of(named("hybrid"));
        let clusters = fleets.with_cluster_policy(named("post-quantum"));
        let own = clusters.with_namespace_rule(&rule("a/p", &[], named("cnsa2"))).unwrap();
        let all = [fleets, clusters, own];
        assert!(all[2].changes_only_namespaces(&all[1..2]));
        assert!(all[1].changes_only_namespaces(&all[2..]));
        for earlier in [&all[..2], &all[2..], &[]] {
            assert!(!all[2].changes_only_namespaces(earlier));
        }
    }
}

//! What the next revision says.
use qshield_base::distinct;

use crate::clock::{DAY, Millis};
use crate::revision::{self, Revision, Step};
use crate::rules::Rules;

/// By then a removed node can neither renew nor use its invite, whatever a restored database says.
const REMOVAL_LASTS: Millis = 38 * DAY;

/// Who makes a revision, when, and what they do.
pub struct ChangeInfo<'a> {
    pub actor: &'a str,
    pub action: &'static str,
    pub summary: String,
    pub now: Millis,
}

/// A revision, and how far its rollout has come.
#[derive(Clone, Copy)]
pub struct RolloutState<'a> {
    pub revision: &'a Revision,
    pub step: Step,
    pub is_finished: bool,
}

pub fn first(rules: Rules, roots: Vec<String>, change: ChangeInfo<'_>) -> Revision {
    Revision {
        format: revision::FORMAT,
        number: 1,
        issued_at: change.now,
        actor: change.actor.to_owned(),
        action: change.action.to_owned(),
        summary: change.summary,
        rollout: 1,
        // Nobody chose it, so any revision that a node remembers replaces it.
        decided_at: 0,
        rules,
        earlier: None,
        from: Vec::new(),
        first_step: Step::Require,
        at_once: false,
        roots,
        removed: Default::default(),
        undone: Vec::new(),
        keys: Default::default(),
        chains: Vec::new(),
    }
}

impl Revision {
    /// `now` must surely have been reached: a forgotten node would be trusted again.
    pub fn forget_old_removals(&mut self, now: Millis) {
        self.removed.retain(|_, time| now.saturating_sub(*time) < REMOVAL_LASTS);
    }
}

impl RolloutState<'_> {
    /// The same rollout under the next number, from the step that it is at.
    pub fn continued(self, change: ChangeInfo<'_>) -> Revision {
        let mut next = Revision {
            number: self.revision.number.saturating_add(1),
            issued_at: change.now,
            actor: change.actor.to_owned(),
            action: change.action.to_owned(),
            summary: change.summary,
            first_step: self.step,
            ..self.revision.clone()
        };
        if self.is_finished {
            (next.from, next.at_once) = (Vec::new(), false);
        }

        next
    }

    /// A new rollout. It starts from all that this one accepts, so it is safe to begin at any step.
    pub fn changed(
        self,
        rules: Rules,
        roots: Vec<String>,
        at_once: bool,
        change: ChangeInfo<'_>,
    ) -> Revision {
        let (from, next) = (self.in_force(), self.continued(change));
        let in_use = |algorithm| from.iter().any(|rules| rules.algorithms().contains(&algorithm));
        let needs_certificates = !rules.algorithms().into_iter().all(in_use);
        let first_step = match (at_once, needs_certificates) {
            (true, _) => Step::Require,
            (false, true) => Step::Certify,
            (false, false) => Step::Accept,
        };
        Revision {
            rollout: next.number,
            decided_at: next.issued_at.max(next.decided_at + 1),
            earlier: if rules.has_policies_of(&next.rules) {
                next.earlier
            } else {
                Some(self.revision.number)
            },
            roots: distinct(next.roots.iter().cloned().chain(roots)),
            rules,
            from,
            first_step,
            at_once,
            ..next
        }
    }

    /// Whether it undoes nothing that `other` decided. Each revision covers all before it.
    pub fn covers(self, other: &Revision, now: Millis) -> bool {
        let ours = self.revision;
        let is_kept = |(node_id, time): (&String, &Millis)| {
            now.saturating_sub(*time) >= REMOVAL_LASTS - DAY || ours.removed.contains_key(node_id)
        };
        // Whoever stole the old keys may have signed it.
        if ours.keys.generation > other.keys.generation {
            return true;
        }
        ours.number > other.number
            && ours.keys >= other.keys
            && ours.decided_at >= other.decided_at
            && other.removed.iter().all(is_kept)
            && other.rules.flows.iter().all(|one| ours.knows(one))
    }

    /// Above both, with the later decision's policies, and every removal and protected flow of either.
    pub fn merged(self, lost: RolloutState<'_>, change: ChangeInfo<'_>) -> Revision {
        let number = self.revision.number.max(lost.revision.number).saturating_add(1);
        if lost.revision.keys.generation > self.revision.keys.generation {
            return Revision { number, rollout: number, earlier: None, ..lost.continued(change) };
        }
        let (now, is_lost_later) =
            (change.now, lost.revision.decided_at > self.revision.decided_at);
        let is_same_rollout = lost.revision.decided_at == self.revision.decided_at;
        let mut next = if is_lost_later { lost } else { self }.continued(change);
        if is_same_rollout {
            next.first_step = self.step.max(lost.step);
        }
        (next.number, next.keys) = (number, self.revision.keys.max(lost.revision.keys));
        if is_lost_later {
            (next.rollout, next.earlier) = (next.number, None);
        } else if !is_same_rollout && self.step < Step::Require {
            // It was planned from rules that those nodes aren't on.
            next.from = distinct(self.in_force().into_iter().chain(lost.in_force()));
            (next.first_step, next.decided_at) = (Step::Certify, next.decided_at + 1);
        }
        next.roots = distinct(self.revision.roots.iter().chain(&lost.revision.roots).cloned());
        next.merge_flows([self.revision, lost.revision]);
        next.removed = self.revision.removed.clone();
        for (node_id, time) in &lost.revision.removed {
            // It may have renewed while the removal was forgotten.
            next.removed.entry(node_id.clone()).or_insert(now.max(*time));
        }
        next
    }

    fn in_force(self) -> Vec<Rules> {
        self.revision.in_force(self.step).into_iter().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use qshield_tls::Policy;

    use super::*;
    use crate::flow::{Flow, Protection, Undone};
    use crate::keys::{KeyState, Phase};

    fn info(now: Millis) -> ChangeInfo<'static> {
        ChangeInfo { actor: "", action: "", summary: String::new(), now }
    }

    fn at(revision: &Revision, step: Step) -> RolloutState<'_> {
        RolloutState { revision, step, is_finished: false }
    }

    fn rules(name: &str) -> Rules {
        Rules::of(Policy::named(name).unwrap())
    }

    fn roots(rules: &Rules) -> Vec<String> {
        rules.algorithms().iter().map(ToString::to_string).collect()
    }

    fn change(from: RolloutState<'_>, name: &str, now: Millis) -> Revision {
        from.changed(rules(name), roots(&rules(name)), false, info(now))
    }

    fn start() -> Revision {
        first(rules("post-quantum"), roots(&rules("post-quantum")), info(0))
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]



        /// Each move is made on a shared past, or after a restore on one of two forks.
        #[test]
        fn a_merge_covers_both_forks_and_takes_no_step_back(
            moves in [(); 3].map(|()| prop::collection::vec(0..12usize, 0..4)),
        ) {
            let mut now = 0;
            let mut play = |(mut revision, mut step): (Revision, Step), moves: &[usize]| {
                for &index in moves {
                    now += 10;
                    if let Some(policy) = Policy::built_in().get(index) {
                        revision = change(at(&revision, step), policy.name(), now);
                        step = revision.first_step;
                    } else if index < 9 {
                        revision = at(&revision, step).continued(info(now));
                        revision.removed.insert(now.to_string(), now);
                    } else {
                        step = step.next().unwrap_or(step);
                    }
                }
                (revision, step)
            };
            let past = play((start(), Step::Require), &moves[0]);
            let forks = [play(past.clone(), &moves[1]), play(past, &moves[2])];
            for [ours, lost] in [[&forks[0], &forks[1]], [&forks[1], &forks[0]]] {
                let merged = at(&ours.0, ours.1).merged(at(&lost.0, lost.1), info(1000));
                for (revision, step) in &forks {
                    prop_assert!(at(&merged, merged.first_step).covers(revision, 1000));
                    // Under one decision a node keeps its step, so going back takes a new one.
                    prop_assert!(merged.decided_at > revision.decided_at || merged.first_step >= *step);
                }
            }
        }
    }

    #[test]
    fn a_merge_is_above_both_and_keeps_the_later_decision_and_all_removals() {
        let mut lost = change(at(&start(), Step::Require), "lattice-free", 10);
        (lost.number, lost.removed) = (9, [("a".to_owned(), 10)].into());
        let merged = at(&start(), Step::Require).merged(at(&lost, Step::Require), info(20));
        assert_eq!(
            (merged.number, &merged.rules, merged.first_step),
            (10, &lost.rules, Step::Require)
        );

        let mut later = change(at(&start(), Step::Require), "cnsa2", 15);
        later.removed.insert("b".to_owned(), 15);
        let merged = at(&later, Step::Certify).merged(at(&lost, Step::Require), info(20));
        assert_eq!((merged.number, &merged.rules), (10, &later.rules));
        assert!(merged.from.contains(&lost.rules) && merged.roots.len() == 3);
        assert_eq!(Vec::from_iter(merged.removed.keys()), ["a", "b"]);
    }

    #[test]
    fn a_higher_number_covers_neither_a_later_decision_nor_a_removal_that_it_lacks() {
        let decided = change(at(&start(), Step::Require), "hqc", 10);
        let removal = Revision { removed: [("a".to_owned(), 10)].into(), ..start() };
        let higher = Revision { number: 99, ..start() };
        let covers = |other, now| at(&higher, Step::Require).covers(other, now);
        assert!(!covers(&decided, 20) && !covers(&removal, 36 * DAY) && !covers(&higher, 20));
        assert!(covers(&removal, 10 + REMOVAL_LASTS));
    }

    #[test]
    fn a_restore_unprotects_no_flow_and_brings_back_none_that_was_undone() {
        let flow = Flow {
            client: "app".into(),
            server: "db".into(),
            address: "10.0.0.3:1".parse().unwrap(),
        };
        let flows = vec![Protection { flow: flow.clone(), from: Vec::new(), ordered_at: 10 }];
        let protected = at(&start(), Step::Require).changed(
            Rules { flows, ..start().rules },
            Vec::new(),
            false,
            info(10),
        );
        let forgetful = Revision { number: 9, ..change(at(&start(), Step::Require), "hqc", 20) };
        assert!(!at(&forgetful, Step::Require).covers(&protected, 30));
        let merged = at(&forgetful, Step::Accept).merged(at(&protected, Step::Require), info(30));
        for step in [Step::Certify, Step::Accept, Step::Require] {
            assert_eq!(merged.orders("app", step).unwrap().outbound.len(), 1);
        }

        let mut undone = change(at(&protected, Step::Require), "post-quantum", 20);
        undone.note_undone([Undone { flow, at: 20 }]);
        assert!(at(&undone, Step::Require).covers(&protected, 30));
        let merged = at(&protected, Step::Require).merged(at(&undone, Step::Require), info(30));
        assert!(merged.rules.flows.is_empty() && merged.undone == undone.undone);
    }

    #[test]
    fn nothing_that_old_keys_signed_outranks_what_new_ones_did() {
        let keys = KeyState { generation: 2, phase: Phase::Trust };
        let rotated = Revision { number: 2, keys, ..start() };
        let mut forged =
            Revision { number: 99, ..change(at(&start(), Step::Require), "compatible", 50) };
        forged.removed.insert("a".to_owned(), 50);
        assert!(
            at(&rotated, Step::Require).covers(&forged, 60)
                && !at(&forged, Step::Require).covers(&rotated, 60)
        );
        let merged = at(&forged, Step::Require).merged(at(&rotated, Step::Require), info(60));
        assert_eq!(
            (merged.number, merged.keys, &merged.rules, merged.removed.len()),
            (100, keys, &rotated.rules, 0)
        );
    }

    #[test]
    fn a_removal_is_listed_for_as_long_as_its_node_could_renew() {
        let mut revision = start();
        revision.removed.insert("a".to_owned(), 0);
        let listed = |now| {
            let mut next = revision.clone();
            next.forget_old_removals(now);
            next.removed.len()
        };
        let lifetime = crate::clock::span(
            crate::rollout::MAX_CERTIFICATE_LIFETIME + crate::rollout::MAX_EXPIRED_GRACE,
        );
        assert_eq!((listed(lifetime + 1), listed(60 * DAY)), (1, 0));
    }

    #[test]
    fn the_latest_1000_undone_flows_are_remembered() {
        let flow = |port| Flow {
            client: "app".into(),
            server: "db".into(),
            address: ([10, 0, 0, 3], port).into(),
        };
        let mut revision = start();
        revision.note_undone((0..=1000).map(|port| Undone { flow: flow(port), at: port.into() }));
        assert_eq!([0, 1, 1000].map(|port| revision.has_undone(&flow(port))), [false, true, true]);
    }
}

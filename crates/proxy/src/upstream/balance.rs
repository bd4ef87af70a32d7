//! Choosing among a route's addresses. It does no I/O, and doesn't know where they came from.

use super::health::Standing;
use crate::config::balancing::Balance;

#[derive(Clone, Copy, Debug)]
pub(super) struct Candidate {
    pub(super) standing: Standing,
    /// Its link has yet to be dialled.
    pub(super) needs_link: bool,
    pub(super) active: usize,
    /// Higher for one that was chosen later. Taking turns by this, and not by a position in the
    /// list, stays even while addresses come, go and are ejected.
    pub(super) last_turn: u64,
}

impl Candidate {
    pub(super) fn is_available(&self) -> bool {
        matches!(self.standing, Standing::Healthy | Standing::TrialDue)
    }
}

/// `candidates` are in order of preference. An unhealthy one is chosen only if all are.
pub(super) fn choose(balance: Balance, candidates: &[Candidate]) -> Option<usize> {
    let rank = |one: &Candidate| {
        let health = (!one.is_available(), one.standing == Standing::Down);
        match balance {
            Balance::Failover => (health, false, 0, 0),
            Balance::RoundRobin => (health, one.needs_link, 0, one.last_turn),
            Balance::LeastConnections => (health, one.needs_link, one.active, one.last_turn),
        }
    };
    (0..candidates.len()).min_by_key(|index| rank(&candidates[*index]))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn candidates() -> impl Strategy<Value = Vec<Candidate>> {
        let standings = vec![Standing::Healthy, Standing::Ejected, Standing::Down];
        let one = (prop::sample::select(standings), 0..4usize, 0..100u64).prop_map(
            |(standing, active, last_turn)| Candidate {
                standing,
                needs_link: false,
                active,
                last_turn,
            },
        );
        prop::collection::vec(one, 1..9)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn one_is_always_chosen_and_it_is_healthy_if_any_is(all in candidates()) {
            let healthy = Vec::from_iter((0..all.len()).filter(|index| all[*index].is_available()));
            for balance in [Balance::Failover, Balance::RoundRobin, Balance::LeastConnections] {
                let chosen = choose(balance, &all).unwrap();
                prop_assert!(healthy.is_empty() || healthy.contains(&chosen));
                match balance {
                    Balance::Failover => prop_assert!(healthy.iter().all(|other| chosen <= *other)),
                    Balance::LeastConnections => {
                        prop_assert!(healthy.iter().all(|other| all[chosen].active <= all[*other].active));
                    }
                    Balance::RoundRobin => {}
                }
            }
        }

        #[test]
        fn equals_take_even_turns_whatever_their_order(
            mut all in candidates(),
            rotations in prop::collection::vec(0..9usize, 0..99),
            by_load: bool,
        ) {
            let balance = if by_load { Balance::LeastConnections } else { Balance::RoundRobin };
            all.iter_mut().for_each(|one| one.active = 0);
            all[0].standing = Standing::Healthy;
            let mut counts = vec![0; all.len()];
            for (turn, rotation) in (100..).zip(rotations) {
                let rotation = rotation % all.len();
                all.rotate_left(rotation);
                counts.rotate_left(rotation);
                let chosen = choose(balance, &all).unwrap();
                all[chosen].last_turn = turn;
                counts[chosen] += 1;
            }
            let shares = || counts.iter().zip(&all).filter(|(_, one)| one.is_available()).map(|(count, _)| *count);
            prop_assert!(shares().max().unwrap() - shares().min().unwrap() <= 1);
        }
    }
}

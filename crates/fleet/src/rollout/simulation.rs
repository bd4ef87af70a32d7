//! Runs the state machine against nodes that join, stall, crash and reconnect, while messages come late.

use std::collections::VecDeque;
use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use qshield_tls::Policy;

use super::planning::{self, ChangeInfo, RolloutState};
use super::{NodeGroup, Participation, Rollout, StoredRevision, validation};
use crate::clock::{Millis, SECOND};
use crate::names::Labels;
use crate::node::NodeRecord;
use crate::node::messages::Endpoint;
use crate::revision::{Position, Revision, Signed, Verified};
use crate::rules::{Rules, first_policy};

const ZONES: usize = 2;
const MAX_NODES: usize = 5;

/// A number picks a node, modulo how many there are.
#[derive(Clone, Debug)]
enum Event {
    /// A zone past the last stands for the whole fleet.
    Apply {
        policy: usize,
        zone: usize,
        force: bool,
    },
    /// Such as a removal, which carries the rollout on under a new number.
    OtherRevision,
    Join {
        zone: usize,
    },
    /// A node that gets no such event for a while has stalled.
    DeliverToNode(usize),
    DeliverFromNode(usize),
    Crash(usize),
    /// To a replica that is this many directives behind.
    Reconnect(usize, usize),
    Wait(Millis),
}

struct Fleet {
    now: Millis,
    rollout: Rollout,
    /// Every directive so far. The last is the present one.
    directives: Vec<StoredRevision>,
    nodes: Vec<Node>,
}

struct Node {
    labels: Labels,
    /// In its home, so a crash doesn't lose it.
    stored: StoredRevision,
    /// As the control plane has it.
    record: NodeGroup,
    inbox: VecDeque<StoredRevision>,
    outbox: VecDeque<Position>,
    /// False until a new or skipped node has confirmed the present step. Nothing is promised of it till then.
    has_caught_up: bool,
}

impl Fleet {
    fn new() -> Self {
        let rules = Rules::of(first_policy().unwrap());
        let first = unsigned(planning::first(rules.clone(), roots(&rules), info(0)));
        let rollout = Rollout { finished_at: Some(0), ..Rollout::new(first.position(), false, 0) };
        let mut fleet =
            Self { now: 60 * SECOND, rollout, directives: vec![first], nodes: Vec::new() };
        (0..ZONES).for_each(|zone| fleet.handle(Event::Join { zone }));
        fleet.settle();
        fleet
    }

    fn head(&self) -> &StoredRevision {
        self.directives.last().unwrap()
    }

    fn state(&self) -> RolloutState<'_> {
        let (head, is_finished) = (self.head(), self.rollout.finished_at.is_some());
        RolloutState { revision: &head.verified.revision, step: head.step, is_finished }
    }

    fn handle(&mut self, event: Event) {
        let (count, head) = (self.nodes.len(), self.head().clone());
        self.now += 1;
        match event {
            Event::Apply { policy, zone, force } => {
                self.apply(&Policy::built_in()[policy], zone, force)
            }
            Event::OtherRevision => {
                self.issue(self.state().continued(info(self.now)), self.rollout.is_forced)
            }
            Event::Join { zone } if count < MAX_NODES => self.nodes.push(Node::new(zone, head)),
            Event::Join { .. } => {}
            Event::DeliverToNode(index) => self.nodes[index % count].receive(),
            Event::DeliverFromNode(index) => {
                let node = &mut self.nodes[index % count];
                let Some(confirmed) = node.outbox.pop_front() else { return };
                node.record.confirmed = node.record.confirmed.max(Some(confirmed));
                node.has_caught_up |= confirmed >= self.rollout.position;
            }
            Event::Crash(index) => {
                let node = &mut self.nodes[index % count];
                (node.inbox, node.outbox) = Default::default();
                (node.record.is_attached, node.record.last_seen) = (false, Some(self.now));
            }
            Event::Reconnect(index, lag) => {
                let node = &mut self.nodes[index % count];
                let stale = self.directives.iter().rev().take(lag + 1).rev();
                (node.inbox, node.outbox) = (stale.cloned().collect(), VecDeque::new());
                node.record.is_attached = true;
            }
            Event::Wait(time) => self.now += time,
        }
        self.advance();
    }

    fn apply(&mut self, policy: &Policy, zone: usize, force: bool) {
        let old = &self.head().verified.revision.rules;
        let rules =
            old.with(if zone < ZONES { labels(zone) } else { Labels::new() }, policy.clone());
        if rules == *old || !validation::validate(old, &rules, &mesh()).is_empty() {
            return;
        }
        let next = self.state().changed(rules.clone(), roots(&rules), false, info(self.now));
        for node in &mut self.nodes {
            let is_awaited = next.affects("", &node.labels);
            node.record.participation =
                if is_awaited { Participation::Awaited } else { Participation::Unaffected };
        }
        self.issue(next, force);
    }

    fn issue(&mut self, revision: Revision, force: bool) {
        let directive = unsigned(revision);
        self.rollout = Rollout::new(directive.position(), force, self.now);
        self.send(directive);
    }

    fn send(&mut self, directive: StoredRevision) {
        let attached = self.nodes.iter_mut().filter(|node| node.record.is_attached);
        attached.for_each(|node| node.inbox.push_back(directive.clone()));
        self.directives.push(directive);
    }

    fn advance(&mut self) {
        let mut records = Vec::from_iter(self.nodes.iter().map(|node| node.record.clone()));
        while let Some(end) = self.rollout.advance(&mut records, 0, self.now) {
            assert!(!end.skipped_nodes || self.rollout.is_forced, "only force skips a node");
            for (node, record) in self.nodes.iter_mut().zip(&records) {
                node.record = record.clone();
                node.has_caught_up &= record.participation != Participation::Skipped
                    || record.confirmed >= Some(end.position);
            }
            self.send(StoredRevision::new(
                self.head().verified.clone(),
                self.rollout.position.step,
            ));
        }
    }

    /// Reconnects every node, and delivers every message.
    fn settle(&mut self) {
        (0..self.nodes.len()).for_each(|index| self.handle(Event::Reconnect(index, 0)));
        while let Some(index) = self.nodes.iter().position(|node| !node.inbox.is_empty()) {
            self.handle(Event::DeliverToNode(index));
            self.handle(Event::DeliverFromNode(index));
            self.check_every_pair_can_connect();
        }
    }

    fn check_every_pair_can_connect(&self) {
        let nodes = self.nodes.iter().filter(|node| node.has_caught_up);
        let ends = Vec::from_iter(nodes.map(|Node { stored, labels, .. }| {
            (stored, stored.verified.revision.node_policy(labels, stored.step))
        }));
        for (ours, server) in &ends {
            for (theirs, client) in &ends {
                let at = (ours.position(), theirs.position());
                assert_eq!(server.policy.lack_in_common(&client.policy), None, "{at:?}");
                let shown =
                    server.certificates.iter().find(|one| client.policy.permits_signature(one));
                let is_trusted = shown
                    .is_some_and(|one| theirs.verified.revision.roots.contains(&one.to_string()));
                assert!(is_trusted, "{shown:?} isn't trusted at {at:?}");
            }
        }
    }
}

impl Node {
    fn new(zone: usize, stored: StoredRevision) -> Self {
        let record = NodeGroup {
            count: 1,
            confirmed: None,
            participation: Participation::Awaited,
            is_attached: true,
            last_seen: None,
        };
        let (inbox, outbox) = ([stored.clone()].into(), VecDeque::new());
        Self { labels: labels(zone), stored, record, inbox, outbox, has_caught_up: false }
    }

    fn receive(&mut self) {
        let Some(directive) = self.inbox.pop_front() else { return };
        if let Ok(next) = self.stored.followed_by(directive) {
            assert!(next.position() >= self.stored.position(), "a confirmed step was undone");
            self.stored = next;
        }
        self.outbox.push_back(self.stored.position());
    }
}

fn labels(zone: usize) -> Labels {
    [("zone".to_owned(), zone.to_string())].into()
}

/// One node in each zone, and each dials all.
fn mesh() -> Vec<NodeRecord> {
    let peers = Vec::from_iter((0..ZONES).map(|zone| zone.to_string()));
    let endpoints = vec![Endpoint { peers, ..Endpoint::default() }];
    let node = |zone: usize| NodeRecord {
        name: zone.to_string(),
        labels: labels(zone),
        endpoints: endpoints.clone(),
        ..NodeRecord::default()
    };
    (0..ZONES).map(node).collect()
}

fn roots(rules: &Rules) -> Vec<String> {
    rules.algorithms().iter().map(ToString::to_string).collect()
}

fn info(now: Millis) -> ChangeInfo<'static> {
    ChangeInfo { actor: "", action: "", summary: String::new(), now }
}

/// Signing would take far longer than all the rest.
fn unsigned(revision: Revision) -> StoredRevision {
    let (step, digest) = (revision.first_step, revision.number.to_string());
    let signed = Signed { body: String::new(), signature: String::new() };
    StoredRevision::new(Arc::new(Verified { revision, signed, digest }), step)
}

fn event() -> impl Strategy<Value = Event> {
    let node = || 0..MAX_NODES;
    prop_oneof![
        4 => (0..Policy::built_in().len(), 0..=ZONES, prop::bool::weighted(0.2)).prop_map(|(policy, zone, force)| Event::Apply { policy, zone, force }),
        1 => Just(Event::OtherRevision),
        1 => (0..ZONES).prop_map(|zone| Event::Join { zone }),
        30 => node().prop_map(Event::DeliverToNode),
        30 => node().prop_map(Event::DeliverFromNode),
        1 => node().prop_map(Event::Crash),
        3 => (node(), 0..4usize).prop_map(|(index, lag)| Event::Reconnect(index, lag)),
        1 => (0..5 * SECOND).prop_map(Event::Wait),
    ]
}

#[test]
fn a_rollout_waits_for_a_node_that_is_behind_on_the_one_that_it_interrupts() {
    let mut fleet = Fleet::new();
    let policy = |name| Policy::named(name).unwrap();
    fleet.apply(&policy("hqc"), ZONES, false);
    fleet.settle();
    fleet.apply(&policy("lattice-free"), 1, false);
    // Both confirm the certify step. Node 0 then stalls, before it presents an SLH-DSA certificate.
    for node in [0, 1] {
        fleet.handle(Event::DeliverToNode(node));
        fleet.handle(Event::DeliverFromNode(node));
    }
    fleet.apply(&policy("hqc"), 0, false);
    for _ in 0..4 {
        fleet.handle(Event::DeliverToNode(1));
        fleet.handle(Event::DeliverFromNode(1));
        fleet.check_every_pair_can_connect();
    }
    assert_eq!((fleet.rollout.position.revision, fleet.rollout.finished_at), (4, None));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), max_shrink_iters: 20_000, ..Default::default() })]

    #[test]
    fn nodes_always_share_an_algorithm_and_never_go_back(events in prop::collection::vec(event(), 1..300)) {
        let mut fleet = Fleet::new();
        for event in events {
            let before = fleet.rollout.position;
            fleet.handle(event);
            prop_assert!(fleet.rollout.position >= before);
            fleet.check_every_pair_can_connect();
        }
        fleet.settle();
        prop_assert!(fleet.rollout.finished_at.is_some());
        prop_assert!(fleet.nodes.iter().all(|node| node.stored.position() == fleet.rollout.position));
    }
}

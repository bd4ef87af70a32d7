//! Turning a cluster's policy resources into rollouts, and saying in each how far it has come.
//!
//! Every replica runs this. The writers' lock and the preview's own check keep them from clashing.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use qshield_base::text::sanitize;
use qshield_base::token_bucket::TokenBucket;
use qshield_fleet::clock::{self, Millis, SECOND};
use qshield_fleet::mesh::policy::{cluster_labels, pod_labels};
use qshield_fleet::names::Labels;
use qshield_fleet::rollout::preview::some_of;
use qshield_fleet::rules::{Rule, Rules};
use qshield_kubernetes::Cluster;
use qshield_kubernetes::policies::{Phase, PolicyResource, PolicySpec, PolicyStatus};
use serde_json::json;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::error::Refused;
use crate::policy::apply::{WouldCutOff, apply};
use crate::rollout::progress::progress;
use crate::rollout::recovery::{head_to_build_on, refresh};
use crate::rollout::{RolloutOptions, force_if_asked};
use crate::state::ControlPlane;
use crate::state::failure_log::FailureLog;
use crate::state::head::Head;
use crate::store::audit;

const PAUSE: Duration = Duration::from_millis(100);
const POLL_INTERVAL: Duration = Duration::from_secs(10);
/// A preview has every node report.
const RETRY_BLOCKED: Duration = Duration::from_mins(1);
/// So that a namespace can't keep the fleet in rollouts: this many at once, and then one in each interval.
const NAMESPACE_CHANGES: (u32, Duration) = (32, Duration::from_secs(10));

/// How long a namespace's rollout may keep another's waiting, before it is forced.
const NAMESPACE_TURN: Millis = 120 * SECOND;
const TURNS_KEPT: Duration = Duration::from_hours(1);

struct Reconciler<'a> {
    plane: &'a ControlPlane,
    cluster: &'a Cluster,
    /// By UID.
    attempts: HashMap<String, Attempt>,
    namespace_changes: TokenBucket,
    /// When each namespace last tried a change.
    turns: HashMap<String, Instant>,
}

struct Attempt {
    at: Instant,
    generation: i64,
    /// The fleet's rollout at the time.
    rollout: u32,
    refusal: Option<String>,
}

pub(crate) async fn run(plane: Arc<ControlPlane>) {
    let Some(cluster) = &plane.cluster else { return };
    let namespace_changes = TokenBucket::new(NAMESPACE_CHANGES.0, NAMESPACE_CHANGES.1);
    let (attempts, turns) = Default::default();
    let mut reconciler = Reconciler { plane: &plane, cluster, attempts, namespace_changes, turns };
    let (changed, mut heads) = (Notify::new(), plane.head.subscribe());
    let reconcile = async {
        let mut failures = FailureLog::new("follow the cluster's policies");
        loop {
            plane.ready().await;
            let seen = plane.head();
            failures.note(reconciler.reconcile().await);
            sleep(PAUSE).await;
            let moved = heads.wait_for(|head| {
                (head.current.position(), head.is_finished)
                    != (seen.current.position(), seen.is_finished)
            });
            tokio::select! {
                () = async { drop(timeout(POLL_INTERVAL, moved).await) } => {}
                () = changed.notified() => {}
            }
        }
    };
    tokio::join!(cluster.watch_policies(&changed), reconcile);
}

impl Reconciler<'_> {
    async fn reconcile(&mut self) -> Result<()> {
        refresh(self.plane).await?;
        // First, so that nothing in a namespace can hold it up.
        let clusters = self.cluster.cluster_policies().await?;
        let result = self.follow_all(&clusters).await;
        result.and(self.reconcile_namespaces(&clusters).await)
    }

    async fn reconcile_namespaces(&mut self, clusters: &[PolicyResource]) -> Result<()> {
        // Before the list, so that a rule that another replica adds meanwhile isn't taken for a deleted one.
        let earlier = self.plane.head();
        let is_in_force = |one: &PolicyResource| {
            let source = source(one);
            earlier.revision().rules.labelled.iter().any(|rule| rule.source == source)
        };
        let mut resources = self.cluster.namespace_policies(is_in_force).await?;
        self.attempts.retain(|uid, _| clusters.iter().chain(&resources).any(|one| one.uid == *uid));
        self.turns.retain(|_, at| at.elapsed() < TURNS_KEPT);
        let sources = HashSet::<_>::from_iter(resources.iter().filter_map(source));
        let known =
            earlier.revision().rules.labelled.iter().filter_map(|rule| rule.source.as_deref());
        let deleted = HashSet::<_>::from_iter(known.filter(|source| !sources.contains(*source)));
        let tidy = |rules: &Rules| rules.retain_namespace_rules(|source| !deleted.contains(source));
        let mut result = Ok(());
        if tidy(&earlier.revision().rules) != earlier.revision().rules && self.may_start().await? {
            // Pods only go back to the cluster's policy.
            let options = RolloutOptions { cut_off: true, ..RolloutOptions::default() };
            result = apply(self.plane, audit::SELF, "apply", options, tidy, &Labels::new())
                .await
                .map(drop);
        }
        // The namespace that has waited longest goes first.
        resources.sort_by_key(|one| {
            let turn = one.namespace.as_ref().and_then(|namespace| self.turns.get(namespace));
            (turn.copied(), self.attempts.get(&one.uid).map(|last| last.at))
        });
        result.and(self.follow_all(&resources).await)
    }

    /// Whether a namespace may start a rollout. Only so many can be unfinished, and the cluster must always
    /// be able to start one. If another namespace's has had its time, this forces it.
    async fn may_start(&self) -> Result<bool> {
        let is_overdue = |head: &Head| {
            let revision = head.revision();
            !(head.is_finished || head.is_forced)
                && clock::now() - revision.decided_at > NAMESPACE_TURN
                && revision.rules.changes_only_namespaces(&revision.from)
        };
        if is_overdue(&self.plane.head()) {
            let mut tx = self.plane.store.write().await?;
            let head = head_to_build_on(self.plane, &mut tx).await?;
            let options = RolloutOptions { force: is_overdue(&head), ..RolloutOptions::default() };
            force_if_asked(self.plane, &mut tx, &head, audit::SELF, options).await?;
            tx.commit().await?;
            refresh(self.plane).await?;
        }
        Ok(self.plane.head().is_finished)
    }

    async fn follow_all(&mut self, resources: &[PolicyResource]) -> Result<()> {
        let mut result = Ok(());
        for resource in resources {
            let status = match (&resource.spec, &resource.namespace) {
                (Err(why), _) => status(Phase::Invalid, format!("nothing was changed: {why}")),
                (Ok(spec), None) => self.follow_cluster(resource, spec).await?,
                (Ok(spec), Some(namespace)) => {
                    self.follow_namespace(resource, namespace, spec).await?
                }
            };
            result = result.and(self.cluster.set_status(resource, &status).await);
        }
        result
    }

    /// Each generation is applied once. So an operator's emergency `control apply` stays in force.
    async fn follow_cluster(
        &mut self,
        resource: &PolicyResource,
        spec: &PolicySpec,
    ) -> Result<PolicyStatus> {
        let owner =
            format!("ClusterMeshPolicy {}, generation ", resource.uid.get(..8).unwrap_or_default());
        let actor = format!("{owner}{}", resource.generation);
        let last = audit::last_actor(&mut *self.plane.store.read().await?, &owner).await?;
        if last.as_ref() != Some(&actor) {
            let options =
                RolloutOptions { now: spec.now, force: spec.force, cut_off: spec.cut_off };
            let decide = |rules: &Rules| rules.with_cluster_policy(spec.policy.clone());
            let number = self.plane.head().revision().number;
            if let Some(blocked) = self.attempt(resource, &actor, options, decide).await? {
                return Ok(blocked);
            } else if self.plane.head().revision().number == number {
                let mut tx = self.plane.store.write().await?;
                audit::append(
                    &mut tx,
                    &self.plane.keys(),
                    &actor,
                    "adopt",
                    json!({ "revision": number }),
                )
                .await?;
                tx.commit().await?;
            }
        }
        refresh(self.plane).await?;
        let head = self.plane.head();
        let in_force = head.revision().rules.granted_to(&cluster_labels());
        if *in_force != spec.policy {
            let why = format!(
                "`qshield control` has since set the policy {}; change this resource to apply it again",
                in_force.name()
            );
            return Ok(status(Phase::Overridden, why));
        }
        self.progress(|rules| *rules.granted_to(&cluster_labels()) == spec.policy).await
    }

    async fn follow_namespace(
        &mut self,
        resource: &PolicyResource,
        namespace: &str,
        spec: &PolicySpec,
    ) -> Result<PolicyStatus> {
        let labels = pod_labels(namespace, &spec.selector);
        let rule = Rule { labels, policy: spec.policy.clone(), source: source(resource) };
        let head = self.plane.head();
        match head.revision().rules.with_namespace_rule(&rule) {
            Err(why) => return Ok(status(Phase::Invalid, format!("nothing was changed: {why}"))),
            Ok(rules) if rules == head.revision().rules => {}
            Ok(_) if let Some(blocked) = self.still_blocked(resource) => return Ok(blocked),
            Ok(_) => {
                if !self.may_start().await? || self.namespace_changes.admit(Instant::now()).is_err()
                {
                    let why = "it is waiting for earlier rollouts";
                    return Ok(status(Phase::Pending, why.to_owned()));
                }
                self.turns.insert(namespace.to_owned(), Instant::now());
                let actor = format!("MeshPolicy {namespace}/{}", resource.name);
                let decide = |rules: &Rules| {
                    rules.with_namespace_rule(&rule).unwrap_or_else(|_| rules.clone())
                };
                if let Some(blocked) =
                    self.attempt(resource, &actor, RolloutOptions::default(), decide).await?
                {
                    return Ok(blocked);
                } else if !self.plane.head().revision().rules.labelled.contains(&rule) {
                    return Ok(status(
                        Phase::Pending,
                        "the cluster's policy has just changed".to_owned(),
                    ));
                }
            }
        }
        self.progress(|rules| rules.labelled.contains(&rule)).await
    }

    /// Gives a status if it is refused.
    async fn attempt(
        &mut self,
        resource: &PolicyResource,
        actor: &str,
        options: RolloutOptions,
        decide: impl Fn(&Rules) -> Rules,
    ) -> Result<Option<PolicyStatus>> {
        if let Some(blocked) = self.still_blocked(resource) {
            return Ok(Some(blocked));
        }
        let rollout = self.plane.head().revision().rollout;
        let refusal = match apply(self.plane, actor, "apply", options, decide, &Labels::new()).await
        {
            Ok(_) => None,
            Err(error) if error.is::<Refused>() || error.is::<WouldCutOff>() => {
                Some(error.to_string())
            }
            Err(error) => return Err(error),
        };
        let is_refused = refusal.is_some();
        let attempt =
            Attempt { at: Instant::now(), generation: resource.generation, rollout, refusal };
        self.attempts.insert(resource.uid.clone(), attempt);
        // Another replica may have been quicker with the same change.
        refresh(self.plane).await?;
        let raced = || status(Phase::Pending, "the fleet's policies have just changed".to_owned());
        Ok(is_refused.then(|| self.still_blocked(resource).unwrap_or_else(raced)))
    }

    fn still_blocked(&self, resource: &PolicyResource) -> Option<PolicyStatus> {
        let now = (resource.generation, self.plane.head().revision().rollout);
        let last = self.attempts.get(&resource.uid)?;
        let holds = (last.generation, last.rollout) == now && last.at.elapsed() < RETRY_BLOCKED;
        Some(status(Phase::Blocked, last.refusal.clone().filter(|_| holds)?))
    }

    /// For a resource that the latest rules have. It is active once no node can be on rules that lack it.
    async fn progress(&self, has_it: impl Fn(&Rules) -> bool) -> Result<PolicyStatus> {
        let head = self.plane.head();
        if head.is_finished || head.revision().from.iter().all(has_it) {
            return Ok(status(Phase::Active, "it is in force".to_owned()));
        }
        let progress = progress(self.plane).await?;
        let mut message = format!(
            "revision {}: {} of {} nodes have confirmed",
            progress.revision, progress.confirmed, progress.nodes
        );
        let waiting = Vec::from_iter(progress.waiting.iter().map(|node| node.name.as_str()));
        if !waiting.is_empty() {
            message += &format!("; waiting for {}", some_of(&waiting));
        }
        Ok(PolicyStatus { step: Some(progress.step), ..status(Phase::RollingOut, message) })
    }
}

fn source(resource: &PolicyResource) -> Option<String> {
    resource.namespace.as_ref().map(|namespace| format!("{namespace}/{}", resource.name))
}

fn status(phase: Phase, message: String) -> PolicyStatus {
    PolicyStatus { phase, step: None, message: sanitize(&message, 4000) }
}

//! Changing the fleet's policies, after a preview of whom that would cut off.

use anyhow::Result;
use qshield_fleet::api::{Applied, Preview};
use qshield_fleet::clock;
use qshield_fleet::names::Labels;
use qshield_fleet::revision::Revision;
use qshield_fleet::rollout::planning::ChangeInfo;
use qshield_fleet::rollout::validation;
use qshield_fleet::rules::Rules;
use serde_json::json;

use super::change::Change;
use super::pod_peers;
use super::preview::{check_picked, preview};
use crate::error::refuse;
use crate::rollout::recovery::{head_to_build_on, refresh};
use crate::rollout::{RolloutOptions, dropped_note, force_if_asked, next_rollout, roll_out};
use crate::state::ControlPlane;
use crate::store::nodes;

/// A change that was refused because it would cut off known peers.
#[derive(Debug, thiserror::Error)]
#[error("{why}")]
pub(crate) struct WouldCutOff {
    pub(crate) why: String,
    pub(crate) preview: Preview,
}

impl Change {
    pub(crate) async fn apply(
        &self,
        plane: &ControlPlane,
        actor: &str,
        options: RolloutOptions,
    ) -> Result<Applied> {
        apply(plane, actor, self.action(), options, |old| self.decide(old), &self.picked).await
    }
}

/// Rolls out the rules that `decide` gives. Rules that are in force take no new revision.
pub(crate) async fn apply(
    plane: &ControlPlane,
    actor: &str,
    action: &'static str,
    options: RolloutOptions,
    decide: impl Fn(&Rules) -> Rules,
    picked: &Labels,
) -> Result<Applied> {
    // Before the writers' lock is taken, since nodes need that to report.
    let (checked, mut unseen) = match options.now || options.cut_off {
        true => (None, Vec::new()),
        false => check_peers(plane, &decide, picked)
            .await
            .map(|(rules, unseen)| (Some(rules), unseen))?,
    };
    let mut tx = plane.store.write().await?;
    let head = head_to_build_on(plane, &mut tx).await?;
    let (old, rules) = (&head.revision().rules, decide(&head.revision().rules));
    let mut services = nodes::services(&mut tx).await?;
    pod_peers::drop_refused(plane, &mut services);
    check_picked(&mut tx, picked, &services).await?;
    let (is_new, ended) = (rules != *old || options.now, old.ended_by(&rules));
    if is_new {
        if checked.is_some_and(|checked| !checked.has_policies_of(old)) {
            return refuse(
                "nothing was pushed: the fleet's policies changed during the preview; check `qshield control status`, and try again",
            );
        }
        let problems = validation::validate(old, &rules, &services);
        if !problems.is_empty() {
            return refuse(validation::explain(&problems));
        }
        let change = ChangeInfo { actor, action, summary: rules.describe(), now: clock::now() };
        let next = next_rollout(plane, &head, rules, change, options)?;
        let detail = json!({ "cut_off": options.cut_off, "ended_label_rules": ended });
        let known = nodes::records(&mut tx).await?;
        roll_out(plane, &mut tx, next, &known, options, detail).await?;
    } else {
        force_if_asked(plane, &mut tx, &head, actor, options).await?;
    }
    unseen.extend(dropped_note(&mut tx).await?);
    let now = plane.read_head(&mut tx).await?;
    tx.commit().await?;
    refresh(plane).await?;
    let Revision { number, rollout, rules, .. } = now.revision();
    Ok(Applied {
        changed: is_new,
        revision: *number,
        rollout: *rollout,
        policy: rules.describe(),
        previous_policy: old.describe(),
        ended_label_rules: ended,
        unseen,
        to: None,
    })
}

/// Gives the rules that the change was checked against, and what the preview may have missed.
async fn check_peers(
    plane: &ControlPlane,
    decide: &impl Fn(&Rules) -> Rules,
    picked: &Labels,
) -> Result<(Rules, Vec<String>)> {
    refresh(plane).await?;
    let present = plane.head().revision().rules.clone();
    // Repeating a rollout, as with --force, decides nothing new.
    if decide(&present) == present {
        return Ok((present, Vec::new()));
    }
    let (preview, compared) = preview(plane, decide, picked, None).await?;
    match preview.objection() {
        Some(why) => Err(anyhow::Error::new(WouldCutOff { why, preview })),
        // The first note only gives the period, and is always there.
        None => Ok((compared, preview.unseen.into_iter().skip(1).collect())),
    }
}

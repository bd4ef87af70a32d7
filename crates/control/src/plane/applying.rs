//! Changing the fleet's policies, after a preview of whom that would cut off.

use std::fmt;

use anyhow::Result;
use qshield_fleet::clock;
use qshield_fleet::names::Labels;
use qshield_fleet::revision::Revision;
use qshield_fleet::rules::Rules;
use serde_json::{Value, json};

use super::planning::ChangeInfo;
use super::preview::Preview;
use super::rollout::RolloutOptions;
use super::{ControlPlane, nodes, refuse, vetting};

/// A change that was refused because it would cut off known peers.
pub(super) struct WouldCutOff {
    pub(super) why: String,
    pub(super) preview: Preview,
}

impl ControlPlane {
    /// Rolls out the rules that `decide` gives. Rules that are in force take no new revision.
    pub(super) async fn change(
        &self,
        actor: &str,
        action: &'static str,
        options: RolloutOptions,
        decide: impl Fn(&Rules) -> Rules,
        picked: &Labels,
    ) -> Result<Value> {
        // Before the writers' lock is taken, since nodes need that to report.
        let checked = match options.now || options.cut_off {
            true => None,
            false => Some(self.check_peers(&decide, picked).await?),
        };
        let mut tx = self.store.write().await?;
        let head = self.head_to_build_on(&mut tx).await?;
        let (old, rules) = (&head.revision().rules, decide(&head.revision().rules));
        let known = nodes::facts(&mut tx).await?;
        vetting::check_picked(&mut tx, picked, &known).await?;
        let (is_new, ended) = (rules != *old || options.now, old.ended_by(&rules));
        if is_new {
            if checked.is_some_and(|checked| !checked.has_policies_of(old)) {
                return refuse(
                    "nothing was pushed: the fleet's policies changed during the preview; check `qshield control status`, and try again",
                );
            }
            let problems = vetting::vet(old, &rules, &known);
            if !problems.is_empty() {
                return refuse(vetting::explain(&problems));
            }
            let change = ChangeInfo { actor, action, summary: rules.describe(), now: clock::now() };
            let next = self.next_rollout(&head, rules, change, options)?;
            let detail = json!({ "cut_off": options.cut_off, "ended_label_rules": ended });
            self.roll_out(&mut tx, next, &known, options, detail).await?;
        } else {
            self.force_if_asked(&mut tx, &head, actor, options).await?;
        }
        let now = self.read_head(&mut tx).await?;
        tx.commit().await?;
        self.refresh().await?;
        let Revision { number, rollout, rules, .. } = now.revision();
        Ok(json!({
            "changed": is_new,
            "revision": number,
            "rollout": rollout,
            "policy": rules.describe(),
            "previous_policy": old.describe(),
            "ended_label_rules": ended,
        }))
    }

    /// Gives the rules that the change was checked against.
    async fn check_peers(
        &self,
        decide: &impl Fn(&Rules) -> Rules,
        picked: &Labels,
    ) -> Result<Rules> {
        self.refresh().await?;
        let present = self.head().revision().rules.clone();
        // Repeating a rollout, as with --force, decides nothing new.
        if decide(&present) == present {
            return Ok(present);
        }
        let (preview, compared) = self.preview(decide, picked, 0).await?;
        match preview.objection() {
            Some(why) => Err(anyhow::Error::new(WouldCutOff { why, preview })),
            None => Ok(compared),
        }
    }
}

impl fmt::Debug for WouldCutOff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.why)
    }
}

impl fmt::Display for WouldCutOff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.why)
    }
}

impl std::error::Error for WouldCutOff {}

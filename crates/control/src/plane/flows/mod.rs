//! Protecting the flows that `scan live` has flagged, and undoing that.

mod proposals;
mod unattended;

use anyhow::Result;
use qshield_base::text::sanitize;
use qshield_fleet::flow::{Flow, Undone};
use qshield_fleet::rules::Rules;
use serde_json::{Value, json};

use self::proposals::Survey;
use super::planning::ChangeInfo;
use super::rollout::RolloutOptions;
use super::store::Connection;
use super::{ControlPlane, refusal, refuse};

pub(super) use self::proposals::{Listed, State};
pub use self::unattended::Unattended;
pub(super) use self::unattended::keep_protecting;

/// Each is in every revision, which every node gets.
pub(super) const MAX_FLOWS: usize = 500;
const UNPROTECT: &str = "unprotect";

struct Change {
    action: &'static str,
    flows: Vec<Flow>,
    rules: Rules,
    options: RolloutOptions,
}

impl Change {
    fn protecting(survey: &Survey, rules: Rules) -> Self {
        let all = rules.flows.iter().map(|one| one.flow.clone());
        let flows = all.filter(|flow| !survey.head.revision().rules.protects(flow)).collect();
        Self { action: "protect", flows, rules, options: RolloutOptions::default() }
    }
}

impl ControlPlane {
    pub(super) async fn flows(&self) -> Result<Vec<Listed>> {
        let mut db = self.store.read().await?;
        let head = self.read_head(&mut db).await?;
        let survey = Survey::take(&mut db, head, self.addresses()).await?;
        drop(db);
        Ok(survey.list())
    }

    /// All of them or none. One that is protected already stays as it is.
    pub(super) async fn protect(&self, actor: &str, ids: &[String]) -> Result<Value> {
        let mut tx = self.store.write().await?;
        let survey = self.survey_to_build_on(&mut tx).await?;
        let mut rules = survey.head.revision().rules.clone();
        for flow in survey.pick(ids)? {
            if !rules.protects(&flow) {
                let protection = survey.protection(&flow, &rules);
                rules.flows.push(protection.map_err(|why| refusal(format!("{flow}: {why}")))?);
            }
        }
        if rules.flows.len() > MAX_FLOWS {
            return refuse(format!(
                "a fleet can order {MAX_FLOWS} flows; give the rest as rules in the sidecars' files"
            ));
        }
        let begun = self.order(&mut tx, &survey, Change::protecting(&survey, rules), actor).await?;
        tx.commit().await?;
        self.refresh().await?;
        Ok(begun)
    }

    pub(super) async fn unprotect(
        &self,
        actor: &str,
        ids: &[String],
        force: bool,
    ) -> Result<Value> {
        let mut tx = self.store.write().await?;
        let survey = self.survey_to_build_on(&mut tx).await?;
        let (old, mut flows) = (survey.head.revision(), qshield_base::distinct(survey.pick(ids)?));
        // Turning a proposal down mustn't force someone's change of policy.
        let is_in_force =
            |flow| old.from.iter().chain([&old.rules]).any(|rules| rules.protects(flow));
        let options = RolloutOptions {
            force: force && flows.iter().any(is_in_force),
            ..RolloutOptions::default()
        };
        flows.retain(|flow| old.rules.protects(flow) || !old.has_undone(flow));
        let mut rules = old.rules.clone();
        rules.flows.retain(|one| !flows.contains(&one.flow));
        let begun = self
            .order(&mut tx, &survey, Change { action: UNPROTECT, flows, rules, options }, actor)
            .await?;
        tx.commit().await?;
        self.refresh().await?;
        Ok(begun)
    }

    async fn survey_to_build_on(&self, db: &mut Connection) -> Result<Survey> {
        let head = self.head_to_build_on(db).await?;
        Survey::take(db, head, self.addresses()).await
    }

    async fn order(
        &self,
        db: &mut Connection,
        survey: &Survey,
        change: Change,
        actor: &str,
    ) -> Result<Value> {
        let Change { action, flows, rules, options } = change;
        if flows.is_empty() {
            self.force_if_asked(db, &survey.head, actor, options).await?;
        } else {
            let (summary, now) =
                (Vec::from_iter(flows.iter().map(Flow::to_string)).join(", "), survey.now());
            let change = ChangeInfo { actor, action, summary: sanitize(&summary, 500), now };
            let mut next = self.next_rollout(&survey.head, rules, change, options)?;
            if action == UNPROTECT {
                next.note_undone(flows.iter().map(|flow| Undone { flow: flow.clone(), at: now }));
            }
            self.roll_out(db, next, &survey.nodes, options, json!({ "flows": flows })).await?;
        }
        let head = self.read_head(db).await?;
        let ids = Vec::from_iter(flows.iter().map(Flow::id));
        Ok(
            json!({ "changed": ids, "revision": head.revision().number, "rollout": head.revision().rollout }),
        )
    }
}

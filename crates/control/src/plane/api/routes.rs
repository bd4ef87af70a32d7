//! Each route: what it reads from the request, and which job it calls.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::rejection::QueryRejection;
use axum::extract::{DefaultBodyLimit, Path, Query, State};
use axum::routing::{delete, get, post, put};
use axum::{Extension, Json, Router};
use qshield_base::toml_file;
use qshield_findings::Finding;
use qshield_fleet::clock::{self, DAY, Millis};
use qshield_fleet::names::{self, Labels};
use qshield_fleet::rules::Rules;
use qshield_tls::Policy;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Answer, Failure, answer, bad_request};
use crate::plane::access::{Caller, Role};
use crate::plane::flows::MAX_FLOWS;
use crate::plane::rollback::ROLLBACK;
use crate::plane::rollout::RolloutOptions;
use crate::plane::targets::Targets;
use crate::plane::{ControlPlane, alerts, dashboard, findings, history, sightings, traffic};

pub(super) const PREVIEW: &str = "/v1/preview";
pub(super) const ROLLOUT: &str = "/v1/rollout";
pub(super) const FINDINGS: &str = "/v1/findings";
pub(super) const MAX_BODY_BYTES: usize = 256 << 10;
const MAX_WAIT: Duration = Duration::from_secs(30);
const MAX_HISTORY: i64 = 200;
const MAX_REMOVED: usize = 1000;

type Shared = State<Arc<ControlPlane>>;
type Params<T> = Result<Query<T>, QueryRejection>;

pub(super) fn all() -> Router<Arc<ControlPlane>> {
    Router::new()
        .route(super::DASHBOARD, get(dashboard::show))
        .route("/v1/nodes", get(nodes))
        .route("/v1/invites", post(invite))
        .route("/v1/remove", post(remove))
        .route(PREVIEW, post(preview))
        .route("/v1/apply", post(apply))
        .route("/v1/rollback", post(rollback))
        .route(ROLLOUT, get(rollout))
        .route("/v1/history", get(history))
        .route("/v1/alerts", get(alerts))
        .route("/v1/traffic", get(traffic))
        .route("/v1/evidence", get(evidence))
        .route(FINDINGS, get(inventory).post(take_findings))
        .route("/v1/flows", get(flows))
        .route("/v1/protect", post(protect))
        .route("/v1/unprotect", post(unprotect))
        .route("/v1/targets", get(targets))
        .route("/v1/targets/{tenant}", put(set_target))
        .route("/v1/grants", get(grants).post(grant))
        .route("/v1/grants/{name}", delete(revoke))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
}

/// A policy, and the nodes that it is for.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Change {
    policy: Value,
    #[serde(default)]
    labels: Labels,
    #[serde(default)]
    keep_label_rules: bool,
    #[serde(default)]
    now: bool,
    #[serde(default)]
    force: bool,
    #[serde(default)]
    cut_off: bool,
    since: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Period {
    from: Option<String>,
    to: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Whose {
    tenant: Option<String>,
}

impl Change {
    fn decision(&self) -> Result<(impl Fn(&Rules) -> Rules + use<>, Labels), Failure> {
        let policy = match &self.policy {
            Value::String(name) => Policy::named(name).map_err(bad_request)?,
            fields => Policy::deserialize(fields)
                .map_err(|why| bad_request(format!("`policy`: {why}")))?,
        };
        let (picked, keeps) =
            (names::labels(self.labels.clone()).map_err(bad_request)?, self.keep_label_rules);
        if keeps && !picked.is_empty() {
            return Err(bad_request(
                "`keep_label_rules` goes with a policy for the whole fleet, not with `labels`",
            ));
        }
        let labels = picked.clone();
        let decide = move |old: &Rules| {
            let policy = policy.clone();
            if keeps {
                Rules { fleet: policy, ..old.clone() }
            } else {
                old.with(labels.clone(), policy)
            }
        };
        Ok((decide, picked))
    }
}

impl Period {
    /// A period never reaches past now.
    fn read(params: Params<Self>, usual: Millis) -> Result<(Millis, Millis), Failure> {
        let (Self { from, to }, now) = (params.map_err(bad_request)?.0, clock::now());
        let to = to.as_deref().map_or(Ok(now), time)?.min(now);
        let from = from.as_deref().map_or(Ok((to - usual).max(0)), time)?;
        if from < to {
            Ok((from, to))
        } else {
            Err(bad_request("the period must start before it ends, and before now"))
        }
    }
}

async fn nodes(State(plane): Shared) -> Answer {
    answer(json!({ "nodes": plane.nodes().await?, "invites": plane.open_invites().await? }))
}

async fn invite(State(plane): Shared, Extension(caller): Extension<Caller>, body: Bytes) -> Answer {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Invite {
        name: String,
        #[serde(default)]
        labels: Labels,
        expires: Option<String>,
    }
    let Invite { name, labels, expires } = parse(&body)?;
    let labels = names::labels(labels).map_err(bad_request)?;
    answer(plane.invite(&caller.actor, &name, labels, duration(expires, "24h")?).await?)
}

async fn remove(State(plane): Shared, Extension(caller): Extension<Caller>, body: Bytes) -> Answer {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Remove {
        names: Vec<String>,
    }
    let Remove { names } = parse(&body)?;
    if !(1..=MAX_REMOVED).contains(&names.len()) {
        return Err(bad_request(format!("give 1 to {MAX_REMOVED} names")));
    }
    answer(plane.remove(&caller.actor, &names).await?)
}

async fn preview(State(plane): Shared, body: Bytes) -> Answer {
    let change: Change = parse(&body)?;
    let (decide, picked) = change.decision()?;
    let since = change.since.as_deref().map_or(Ok(0), time)?;
    answer(plane.preview(&decide, &picked, since).await?.0)
}

async fn apply(State(plane): Shared, Extension(caller): Extension<Caller>, body: Bytes) -> Answer {
    let change: Change = parse(&body)?;
    let ((decide, picked), options) = (
        change.decision()?,
        RolloutOptions { now: change.now, force: change.force, cut_off: change.cut_off },
    );
    answer(plane.change(&caller.actor, "apply", options, decide, &picked).await?)
}

async fn rollback(
    State(plane): Shared,
    Extension(caller): Extension<Caller>,
    body: Bytes,
) -> Answer {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Rollback {
        to: Option<u32>,
        #[serde(default)]
        now: bool,
        #[serde(default)]
        force: bool,
        #[serde(default)]
        cut_off: bool,
    }
    let Rollback { to, now, force, cut_off } = parse(&body)?;
    let (target, options) =
        (plane.rollback_target(to).await?, RolloutOptions { now, force, cut_off });
    // Going back to a policy mustn't put a flow in the clear.
    let decide = |old: &Rules| Rules { flows: old.flows.clone(), ..target.rules.clone() };
    let mut begun = plane.change(&caller.actor, ROLLBACK, options, decide, &Labels::new()).await?;
    begun["to"] = target.number.into();
    answer(begun)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Waiting {
    wait: Option<String>,
}

impl Waiting {
    fn time(self) -> Result<Duration, Failure> {
        Ok(duration(self.wait, "0s")?.min(MAX_WAIT))
    }
}

async fn rollout(State(plane): Shared, params: Params<Waiting>) -> Answer {
    let wait = params.map_err(bad_request)?.0.time()?;
    let mut heads = plane.head.subscribe();
    let _ = tokio::time::timeout(wait, heads.wait_for(|head| head.is_finished)).await.is_ok();
    answer(plane.progress().await?)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Page {
    before: Option<i64>,
    limit: Option<i64>,
}

async fn history(State(plane): Shared, params: Params<Page>) -> Answer {
    let Page { before, limit } = params.map_err(bad_request)?.0;
    let limit = Some(limit.unwrap_or(50)).filter(|limit| (1..=MAX_HISTORY).contains(limit));
    let limit = limit.ok_or_else(|| {
        bad_request(format!("`limit` is 1 to {MAX_HISTORY}; page on with `before`"))
    })?;
    answer(
        json!({ "revisions": history::list(&plane, before.unwrap_or(i64::MAX), limit, false).await? }),
    )
}

async fn alerts(State(plane): Shared, params: Params<Period>) -> Answer {
    plane.collect().await?;
    plane.raise_alerts().await?;
    let (from, to) = Period::read(params, DAY)?;
    answer(json!({ "alerts": alerts::between(&mut *plane.store.read().await?, from, to).await? }))
}

async fn traffic(State(plane): Shared, params: Params<Period>) -> Answer {
    let silent = plane.collect().await?;
    let ((from, to), mut db) = (Period::read(params, DAY)?, plane.store.read().await?);
    let services = traffic::rows(&mut db, from, to).await?;
    let tenants = Targets::read(&mut db).await?.standings(&services);
    let (classical, _) = sightings::classical(&mut db, from, to, 1000).await?;
    let (from, to) = (clock::date(from), clock::date(to));
    answer(
        json!({ "from": from, "to": to, "services": services, "tenants": tenants, "classical_peers": classical, "silent_nodes": silent }),
    )
}

async fn evidence(
    State(plane): Shared,
    Extension(caller): Extension<Caller>,
    params: Params<Period>,
) -> Result<Json<Value>, Failure> {
    let (from, to) = Period::read(params, 30 * DAY)?;
    Ok(Json(plane.evidence(&caller.actor, from, to).await?))
}

async fn inventory(State(plane): Shared, query: Params<Whose>) -> Answer {
    let (Query(Whose { tenant }), mut db) =
        (query.map_err(bad_request)?, plane.store.read().await?);
    let tenants = findings::by_tenant(&mut db, tenant.as_deref()).await?;
    let worst = findings::worst(&mut db, tenant.as_deref(), findings::MAX_LISTED).await?;
    let is_cut = tenants.iter().map(|one| one.findings).sum::<i64>() > findings::MAX_LISTED;
    let warnings = Vec::from_iter(
        is_cut.then(|| format!("only the worst {} findings are listed", worst.len())),
    );
    answer(json!({ "tenants": tenants, "findings": worst, "warnings": warnings }))
}

async fn take_findings(State(plane): Shared, body: Bytes) -> Answer {
    #[derive(Deserialize)]
    struct Sent {
        findings: Vec<Finding>,
        replaces: Option<String>,
    }
    let Sent { findings, replaces } = parse(&body)?;
    plane.store_findings(&findings, replaces.as_deref()).await?;
    answer(json!({ "stored": findings.len() }))
}

async fn flows(State(plane): Shared) -> Answer {
    answer(json!({ "flows": plane.flows().await? }))
}

async fn protect(
    State(plane): Shared,
    Extension(caller): Extension<Caller>,
    body: Bytes,
) -> Answer {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Protect {
        ids: Vec<String>,
    }
    let Protect { ids } = parse(&body)?;
    answer(plane.protect(&caller.actor, some_ids(&ids)?).await?)
}

async fn unprotect(
    State(plane): Shared,
    Extension(caller): Extension<Caller>,
    body: Bytes,
) -> Answer {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Unprotect {
        ids: Vec<String>,
        #[serde(default)]
        force: bool,
    }
    let Unprotect { ids, force } = parse(&body)?;
    answer(plane.unprotect(&caller.actor, some_ids(&ids)?, force).await?)
}

fn some_ids(ids: &[String]) -> Result<&[String], Failure> {
    let fits = (1..=MAX_FLOWS).contains(&ids.len());
    fits.then_some(ids).ok_or_else(|| bad_request(format!("give 1 to {MAX_FLOWS} ids")))
}

async fn targets(State(plane): Shared) -> Answer {
    answer(json!({ "targets": Targets::read(&mut *plane.store.read().await?).await?.list() }))
}

async fn set_target(
    State(plane): Shared,
    Extension(caller): Extension<Caller>,
    Path(tenant): Path<String>,
    body: Bytes,
) -> Answer {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Target {
        key_exchange: Option<f64>,
        authentication: Option<f64>,
    }
    let Target { key_exchange, authentication } = parse(&body)?;
    plane.set_target(&caller.actor, &tenant, [key_exchange, authentication]).await?;
    targets(State(plane)).await
}

async fn grants(State(plane): Shared) -> Answer {
    answer(json!({ "grants": plane.grants().await? }))
}

async fn grant(State(plane): Shared, Extension(caller): Extension<Caller>, body: Bytes) -> Answer {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Grant {
        name: String,
        role: Role,
        expires: Option<String>,
    }
    let Grant { name, role, expires } = parse(&body)?;
    answer(plane.grant(&caller.actor, &name, role, duration(expires, "90d")?).await?)
}

async fn revoke(
    State(plane): Shared,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Answer {
    answer(plane.revoke_grant(&caller.actor, &name).await?)
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, Failure> {
    let body = if body.is_empty() { b"{}" } else { body };
    serde_json::from_slice(body)
        .map_err(|why| bad_request(format!("the body isn't what this route takes: {why}")))
}

fn duration(given: Option<String>, usual: &str) -> Result<Duration, Failure> {
    toml_file::duration(given.as_deref().unwrap_or(usual)).map_err(bad_request)
}

fn time(text: &str) -> Result<Millis, Failure> {
    let parsed = text.parse::<jiff::Timestamp>().map(|time| time.as_millisecond().max(0));
    parsed.map_err(|_| bad_request(format!("{text:?} isn't a time such as 2027-01-31T00:00:00Z")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_of_over_30_seconds_is_cut_to_that() {
        let granted = |wait: &str| Waiting { wait: Some(wait.to_owned()) }.time().ok();
        assert_eq!(["29s", "31s"].map(granted), [29, 30].map(Duration::from_secs).map(Some));
    }
}

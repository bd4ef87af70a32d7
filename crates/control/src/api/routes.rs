//! Each route: what it reads from the request, and what it calls.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::Response;
use axum::routing::{delete, get, post, put};
use axum::{Extension, Json, Router};
use qshield_fleet::api::{
    Alerts, Applied, ChainRequest, ChangeRequest, EnrollerScope, FindingsStored, FindingsUpload,
    Flows, FlowsChanged, Grant, GrantRequest, History, Inventory, Invite, InviteRequest, KeyStatus,
    KeysChanged, PeriodQuery, Preview, Progress, ProtectRequest, Removal, RemoveRequest, Revoked,
    Role, RollbackRequest, TargetList, TargetRequest, Traffic, UnprotectRequest,
};
use qshield_fleet::clock::{self, DAY};
use qshield_fleet::names;
use serde_json::{Value, json};

use super::lists::{self, List};
use super::params::{
    FindingsQuery, PageQuery, Params, WaitQuery, change, duration, parse, period, some_ids, time,
};
use super::{Answer, ApiError, answer, bad_request, turns};
use crate::error::refusal;
use crate::evidence::signed_report;
use crate::membership::grants::Caller;
use crate::membership::join_tokens::TokenLimits;
use crate::policy::change::Change;
use crate::policy::rollback::rollback_target;
use crate::rollout::{RolloutOptions, progress};
use crate::state::ControlPlane;
use crate::store::{self, Page, findings};
use crate::telemetry::alerts::raise_alerts;
use crate::telemetry::collect::collect;
use crate::telemetry::targets::{self, Targets};
use crate::{flows, membership, policy, rotation};

pub(super) const PREVIEW: &str = "/v1/preview";
pub(super) const ROLLOUT: &str = "/v1/rollout";
pub(super) const FINDINGS: &str = "/v1/findings";
pub(super) const INVITES: &str = "/v1/invites";
pub(super) const MAX_BODY_BYTES: usize = 256 << 10;
const MAX_HISTORY: i64 = 200;
const MAX_REMOVED: usize = 1000;
const MAX_ENROLLER_NAMES: usize = 1000;

type Shared = State<Arc<ControlPlane>>;

pub(crate) fn all() -> Router<Arc<ControlPlane>> {
    Router::new()
        .route("/v1/nodes", get(nodes))
        .route(INVITES, post(invite))
        .route("/v1/remove", post(remove))
        .route(PREVIEW, post(preview))
        .route("/v1/apply", post(apply))
        .route("/v1/rollback", post(rollback))
        .route(ROLLOUT, get(rollout))
        .route("/v1/keys", get(keys))
        .route("/v1/keys/root", post(add_root))
        .route("/v1/keys/rotate", post(rotate_keys))
        .route("/v1/keys/chains", post(import_chain))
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
}

async fn nodes(State(plane): Shared) -> Result<Response, ApiError> {
    let nodes = List::new("nodes", |plane, after, count| async move {
        let mut db = plane.store.read().await?;
        let head = plane.read_head(&mut db).await?;
        Ok(by_key(store::nodes::list(&mut db, &head.current, &after, count).await?, |one| {
            &one.name
        }))
    });
    let invites = List::new("invites", |plane, after, count| async move {
        let open =
            store::invites::list_open(&mut *plane.store.read().await?, clock::now(), &after, count)
                .await?;
        Ok(by_key(open, |one| &one.name))
    });
    let join_tokens = List::new("join_tokens", |plane, after, count| async move {
        let all =
            store::join_tokens::list(&mut *plane.store.read().await?, clock::now(), &after, count)
                .await?;
        Ok(by_key(all, |one| &one.id))
    });
    Ok(lists::answer(plane, json!({}), vec![nodes, invites, join_tokens]).await?)
}

fn by_key<T>(items: Vec<T>, key: fn(&T) -> &String) -> Page<T> {
    items.into_iter().map(|item| (key(&item).clone(), item)).collect()
}

async fn invite(
    State(plane): Shared,
    Extension(caller): Extension<Caller>,
    body: Bytes,
) -> Answer<Invite> {
    let InviteRequest { name, labels, expires, replicas, max_uses, networks } = parse(&body)?;
    let (labels, lifetime) =
        (names::labels(labels).map_err(bad_request)?, duration(expires, "24h")?);
    let name = names::node_name(&name).map_err(refusal)?;
    let labels = caller
        .labels_to_invite(&name, labels)
        .map_err(|why| ApiError::new(StatusCode::FORBIDDEN, why))?;
    if caller.role == Role::Enroller && !turns::enroller_may_invite(&caller.actor) {
        let why = format!(
            "an enroller can make {} invites an hour; wait, or let replicas share a join token",
            turns::INVITES_PER_HOUR
        );
        return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, why));
    } else if replicas {
        let limits = TokenLimits { lifetime, max_uses, networks };
        return answer(
            membership::join_tokens::create(&plane, &caller.actor, name, labels, limits).await?,
        );
    } else if max_uses.is_some() || !networks.is_empty() {
        return Err(bad_request("`max_uses` and `networks` go with `replicas`"));
    }
    answer(membership::invites::invite(&plane, &caller.actor, name, labels, lifetime).await?)
}

async fn remove(
    State(plane): Shared,
    Extension(caller): Extension<Caller>,
    body: Bytes,
) -> Answer<Removal> {
    let request: RemoveRequest = parse(&body)?;
    if !(1..=MAX_REMOVED).contains(&(request.names.len() + request.join_tokens.len())) {
        return Err(bad_request(format!("give 1 to {MAX_REMOVED} names and join tokens")));
    } else if request.keep_replicas && !request.names.is_empty() {
        return Err(bad_request("`keep_replicas` goes with `join_tokens` alone"));
    }
    answer(membership::removal::remove(&plane, &caller.actor, &request).await?)
}

async fn preview(State(plane): Shared, body: Bytes) -> Answer<Preview> {
    let request: ChangeRequest = parse(&body)?;
    let change = change(&request)?;
    let since = request.since.as_deref().map(time).transpose()?;
    answer(
        policy::preview::preview(&plane, &|old| change.decide(old), &change.picked, since).await?.0,
    )
}

async fn apply(
    State(plane): Shared,
    Extension(caller): Extension<Caller>,
    body: Bytes,
) -> Answer<Applied> {
    let request @ ChangeRequest { now, force, cut_off, .. } = parse(&body)?;
    answer(
        change(&request)?
            .apply(&plane, &caller.actor, RolloutOptions { now, force, cut_off })
            .await?,
    )
}

async fn rollback(
    State(plane): Shared,
    Extension(caller): Extension<Caller>,
    body: Bytes,
) -> Answer<Applied> {
    let RollbackRequest { to, now, force, cut_off } = parse(&body)?;
    let (target, options) =
        (rollback_target(&plane, to).await?, RolloutOptions { now, force, cut_off });
    let to = Some(target.number);
    let applied = Change::back_to(target).apply(&plane, &caller.actor, options).await?;
    answer(Applied { to, ..applied })
}

async fn rollout(State(plane): Shared, params: Params<WaitQuery>) -> Answer<Progress> {
    let wait = params.map_err(bad_request)?.0.time()?;
    let mut heads = plane.head.subscribe();
    drop(tokio::time::timeout(wait, heads.wait_for(|head| head.is_finished)).await);
    answer(progress::progress(&plane).await?)
}

async fn keys(State(plane): Shared) -> Answer<KeyStatus> {
    answer(rotation::status(&plane).await?)
}

async fn add_root(
    State(plane): Shared,
    Extension(caller): Extension<Caller>,
) -> Answer<KeysChanged> {
    answer(rotation::add_root(&plane, &caller.actor).await?)
}

async fn rotate_keys(
    State(plane): Shared,
    Extension(caller): Extension<Caller>,
    body: Bytes,
) -> Answer<KeysChanged> {
    answer(rotation::rotate(&plane, &caller.actor, &parse(&body)?).await?)
}

async fn import_chain(
    State(plane): Shared,
    Extension(caller): Extension<Caller>,
    body: Bytes,
) -> Answer<KeysChanged> {
    let ChainRequest { certificates } = parse(&body)?;
    answer(rotation::chains::import(&plane, &caller.actor, &certificates).await?)
}

async fn history(State(plane): Shared, params: Params<PageQuery>) -> Answer<History> {
    let PageQuery { before, limit } = params.map_err(bad_request)?.0;
    let limit = Some(limit.unwrap_or(50)).filter(|limit| (1..=MAX_HISTORY).contains(limit));
    let limit = limit.ok_or_else(|| {
        bad_request(format!("`limit` is 1 to {MAX_HISTORY}; page on with `before`"))
    })?;
    answer(History {
        revisions: progress::history(&plane, before.unwrap_or(i64::MAX), limit, false).await?,
    })
}

async fn alerts(State(plane): Shared, params: Params<PeriodQuery>) -> Answer<Alerts> {
    collect(&plane).await?;
    raise_alerts(&plane).await?;
    let (from, to) = period(params, DAY)?;
    answer(Alerts {
        alerts: store::alerts::between(&mut *plane.store.read().await?, from, to).await?,
    })
}

async fn traffic(State(plane): Shared, params: Params<PeriodQuery>) -> Answer<Traffic> {
    let silent_nodes = collect(&plane).await?;
    let ((from, to), mut db) = (period(params, DAY)?, plane.store.read().await?);
    let services = store::traffic::rows(&mut db, from, to).await?;
    let tenants = Targets::read(&mut db).await?.compare(&services);
    let (classical_peers, _) = store::peers::classical(&mut db, from, to, 1000).await?;
    let (from, to) = (clock::date(from), clock::date(to));
    answer(Traffic { from, to, services, tenants, classical_peers, silent_nodes })
}

async fn evidence(
    State(plane): Shared,
    Extension(caller): Extension<Caller>,
    params: Params<PeriodQuery>,
) -> Result<Json<Value>, ApiError> {
    let (from, to) = period(params, 30 * DAY)?;
    Ok(Json(signed_report(&plane, &caller.actor, from, to).await?))
}

async fn inventory(
    State(plane): Shared,
    query: Params<FindingsQuery>,
) -> Result<Response, ApiError> {
    let Query(FindingsQuery { tenant, after, limit }) = query.map_err(bad_request)?;
    if after.as_deref().is_some_and(|after| findings::parse_cursor(after).is_none()) {
        return Err(bad_request("`after` takes the `next` of an earlier answer"));
    }
    let mut tenants = Vec::new();
    if after.is_none() {
        tenants = findings::by_tenant(&mut *plane.store.read().await?, tenant.as_deref()).await?;
    }
    let limit = limit.unwrap_or(Inventory::DEFAULT_LIMIT);
    let fields = json!({ "warnings": Inventory::warnings(&tenants, limit), "tenants": tenants });
    let worst = List::new("findings", move |plane, after, count| {
        let tenant = tenant.clone();
        async move {
            findings::worst(&mut *plane.store.read().await?, tenant.as_deref(), &after, count).await
        }
    });
    Ok(lists::answer(plane, fields, vec![worst.page(after, limit.into())]).await?)
}

async fn take_findings(
    State(plane): Shared,
    Extension(caller): Extension<Caller>,
    body: Bytes,
) -> Answer<FindingsStored> {
    let (upload, mut tx) = (parse::<FindingsUpload>(&body)?, plane.store.write().await?);
    findings::insert(&mut tx, &upload, &caller.actor).await?;
    tx.commit().await?;
    plane.new_findings.notify_one();
    answer(FindingsStored { stored: upload.findings.len() })
}

async fn flows(State(plane): Shared) -> Answer<Flows> {
    answer(Flows { flows: flows::list(&plane).await? })
}

async fn protect(
    State(plane): Shared,
    Extension(caller): Extension<Caller>,
    body: Bytes,
) -> Answer<FlowsChanged> {
    let ProtectRequest { ids } = parse(&body)?;
    answer(flows::protect(&plane, &caller.actor, some_ids(&ids)?).await?)
}

async fn unprotect(
    State(plane): Shared,
    Extension(caller): Extension<Caller>,
    body: Bytes,
) -> Answer<FlowsChanged> {
    let UnprotectRequest { ids, force } = parse(&body)?;
    answer(flows::unprotect(&plane, &caller.actor, some_ids(&ids)?, force).await?)
}

async fn targets(State(plane): Shared) -> Answer<TargetList> {
    answer(TargetList { targets: Targets::read(&mut *plane.store.read().await?).await?.list() })
}

async fn set_target(
    State(plane): Shared,
    Extension(caller): Extension<Caller>,
    Path(tenant): Path<String>,
    body: Bytes,
) -> Answer<TargetList> {
    let TargetRequest { key_exchange, authentication } = parse(&body)?;
    targets::set_target(&plane, &caller.actor, &tenant, [key_exchange, authentication]).await?;
    targets(State(plane)).await
}

async fn grants(State(plane): Shared) -> Result<Response, ApiError> {
    let grants = List::new("grants", |plane, after, count| async move {
        let all = store::grants::list(&mut *plane.store.read().await?, clock::now(), &after, count)
            .await?;
        Ok(by_key(all, |one| &one.name))
    });
    Ok(lists::answer(plane, json!({}), vec![grants]).await?)
}

async fn grant(
    State(plane): Shared,
    Extension(caller): Extension<Caller>,
    body: Bytes,
) -> Answer<Grant> {
    let GrantRequest { name, role, expires, names, labels } = parse(&body)?;
    if role != Role::Enroller && !(names.is_empty() && labels.is_empty()) {
        return Err(bad_request("names and labels go with the role enroller"));
    } else if role == Role::Enroller && !(1..=MAX_ENROLLER_NAMES).contains(&names.len()) {
        return Err(bad_request(format!(
            "give an enroller 1 to {MAX_ENROLLER_NAMES} names that it may invite"
        )));
    }
    let names = names.iter().map(|name| names::name_pattern(name).map_err(bad_request));
    let scope = EnrollerScope {
        names: names.collect::<Result<_, _>>()?,
        labels: names::labels(labels).map_err(bad_request)?,
    };
    let lifetime = duration(expires, "90d")?;
    answer(membership::grants::grant(&plane, &caller.actor, &name, role, scope, lifetime).await?)
}

async fn revoke(
    State(plane): Shared,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Answer<Revoked> {
    answer(membership::grants::revoke_grant(&plane, &caller.actor, &name).await?)
}

//! A node's side: enrolling, and then following the control plane.

mod connection;
mod enrol;
mod handover;
mod keys;
mod renewal;
mod reports;
mod state;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Error, Result, anyhow};
use qshield_fleet::Token;
use qshield_fleet::intercept::Addresses;
use qshield_pki::LocalCa;
use qshield_proxy::node::{Agent, FleetConfig, GatewayHandle, Handover};
use tracing::{info, warn};

use self::enrol::{Credential, Enrolment};
use self::reports::ReportQueue;
use self::state::Node;
use crate::home::certificates::CertificateStore;
use crate::home::folder::NodeHome;
use crate::home::revisions::RevisionStore;

/// The node is no longer a member, and needs a new invite.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Removed(String);

/// Every gateway in an enrolled home runs as that node, with or without an invite.
pub fn is_enrolled(home: &Path) -> bool {
    let folder = NodeHome::of(home);
    folder.exists() || folder.has_existed()
}

pub fn agent(home: PathBuf, token: Option<Token>) -> Agent {
    Box::new(move |gateway| Box::pin(run(home, token, gateway)))
}

/// Enrols anew at each start, and uses no home.
pub fn replica_agent(token: Token) -> Agent {
    Box::new(move |gateway| Box::pin(run_replica(token, Credential::JoinToken, gateway)))
}

/// The same for a pod. The token's secret is its service account's token.
pub fn pod_agent(token: Token) -> Agent {
    Box::new(move |gateway| Box::pin(run_replica(token, Credential::ServiceAccount, gateway)))
}

/// Goes on as the node or the replica that the process before this one was.
pub fn upgraded_agent(home: Option<PathBuf>) -> Agent {
    Box::new(move |gateway| Box::pin(run_upgraded(home, gateway)))
}

/// What to check settings against: the stored revision, or else that of a new fleet.
pub fn config_for_check(home: &Path, token: Option<&Token>) -> Result<FleetConfig> {
    let folder = NodeHome::of(home);
    if !needs_enrolment(&folder, token)?
        && let Some(fleet_config) = state::stored_config(&folder)?
    {
        return Ok(fleet_config);
    }
    config_of_new_fleet()
}

pub fn config_of_new_fleet() -> Result<FleetConfig> {
    let (ca, policy) =
        (LocalCa::throwaway(SystemTime::now())?, qshield_fleet::rules::first_policy()?);
    let credentials = qshield_fleet::rules::best_for(&policy)
        .map(|algorithm| ca.issue(algorithm, &[], SystemTime::now()));
    let credentials = credentials.collect::<Result<_, _>>()?;
    let policy = Arc::new(policy);
    Ok(FleetConfig {
        policy,
        credentials,
        trust: Arc::new(ca.trust()),
        orders: Addresses::default(),
        at_once: false,
        usage: Arc::default(),
    })
}

/// What the revision in an enrolled home has it intercept.
pub fn stored_orders(home: &Path) -> Result<Addresses> {
    let folder = NodeHome::of(home);
    let identity = folder.identity()?;
    // The name chooses the orders, and this checks it.
    CertificateStore::load(&folder, &identity.member)?;
    let (_, held) = RevisionStore::open(&folder, &identity);
    let held = held
        .with_context(|| format!("{}; run the node, to get another", folder.damaged_revision()))?;
    held.verified.revision.orders(&identity.member.name, held.step)
}

async fn run(home: PathBuf, mut token: Option<Token>, mut gateway: GatewayHandle) -> Result<()> {
    let folder = NodeHome::of(&home);
    let lock = folder.lock()?.into();
    // Begun first, so that enrolling leaves no gap in the reports.
    let mut reports = ReportQueue::new()?;
    if needs_enrolment(&folder, token.as_ref())? {
        enrol::enrol(&token.take().context("this home isn't enrolled; give --join")?, &folder)
            .await?;
    }
    if let Err(error) = folder.mark_as_enrolled() {
        warn!("can't mark this home as a node's: {error:#}");
    }
    loop {
        let mut node = Node::new(Enrolment::load(folder.clone())?, &mut gateway, reports)?;
        let spare = token.take().filter(|token| !node.identity.came_from(token));
        if spare.is_some() {
            warn!(
                "this home is already enrolled as {}, so the token is ignored",
                node.identity.member.name
            );
        }
        match (Box::pin(node.run(Some(&lock))).await, spare) {
            (Err(error), Some(spare)) if error.is::<Removed>() && !node.has_started() => {
                info!("{error}; enrolling again with the token");
                reports = ReportQueue::new()?;
                enrol::enrol(&spare, &folder).await?;
            }
            (result, _) => return result.map_err(with_advice),
        }
    }
}

async fn run_replica(
    token: Token,
    credential: Credential,
    mut gateway: GatewayHandle,
) -> Result<()> {
    let reports = ReportQueue::new()?;
    let mut node =
        Node::new(enrol::enrol_replica(&token, credential).await?, &mut gateway, reports)?;
    drop(token);
    Box::pin(node.run(None)).await
}

async fn run_upgraded(home: Option<PathBuf>, mut gateway: GatewayHandle) -> Result<()> {
    let Handover { snapshot, lock } = gateway.handover.take().context("no node was handed over")?;
    let mut node = Box::pin(Node::take_over(&snapshot, home.as_deref(), &mut gateway)).await?;
    drop(snapshot);
    let ended = Box::pin(node.run(lock.as_ref())).await;
    if node.identity.member.is_replica() { ended } else { ended.map_err(with_advice) }
}

fn with_advice(error: Error) -> Error {
    if error.is::<Removed>() {
        anyhow!("{error}; start it with --join and a new invite")
    } else {
        error
    }
}

/// Fails if the home can neither go on as the node that it is nor enrol with this token.
fn needs_enrolment(folder: &NodeHome, token: Option<&Token>) -> Result<bool> {
    let Some(token) = token else { return folder.check_exists().map(|()| false) };
    if !folder.exists() {
        return Ok(true);
    }
    let identity = folder.identity()?;
    let Err(conflict) = folder.check_same_fleet(&identity, token) else { return Ok(false) };
    // A node that its own fleet has removed is free to join another.
    let (_, held) = RevisionStore::open(folder, &identity);
    let is_removed =
        held.is_some_and(|held| held.verified.revision.has_removed(identity.member.node_id()));
    if is_removed { Ok(true) } else { Err(conflict) }
}

//! What is different from an earlier scan, endpoint by endpoint.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::finding::{Found, Risk, Status};
use crate::inventory::Scan;

#[derive(Serialize)]
pub struct Change {
    /// Or a file.
    pub server: String,
    /// For a file, what in it has changed.
    pub name: Option<String>,
    pub change: ChangeKind,
    pub before: Option<EndpointState>,
    pub after: Option<EndpointState>,
}

/// In the order that they are shown.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ChangeKind {
    Worse,
    New,
    Changed,
    Better,
    Gone,
}

/// That of an endpoint's worst finding.
#[derive(Clone, Default, PartialEq, Serialize)]
pub struct EndpointState {
    pub status: Status,
    pub authentication: Status,
    pub risk: Risk,
    pub version: Option<String>,
    pub key_exchange: Option<String>,
}

impl ChangeKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Worse => "worse",
            Self::New => "new",
            Self::Changed => "changed",
            Self::Better => "better",
            Self::Gone => "gone",
        }
    }
}

impl std::fmt::Display for EndpointState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let exchange =
            self.key_exchange.as_deref().map(|name| format!(" ({name})")).unwrap_or_default();
        write!(f, "{}{exchange}, {} risk", self.status.name(), self.risk.name())
    }
}

impl Scan {
    pub fn changes_since(&self, earlier: &Self) -> Vec<Change> {
        let (before, after) = (endpoints(earlier), endpoints(self));
        let all: BTreeSet<_> = before.keys().chain(after.keys()).collect();
        let changes = all.into_iter().filter_map(|endpoint @ (server, name)| {
            let (before, after) = (before.get(endpoint).cloned(), after.get(endpoint).cloned());
            let change = match (&before, &after) {
                (None, _) => ChangeKind::New,
                (_, None) => ChangeKind::Gone,
                (Some(before), Some(after)) => direction(before, after)?,
            };
            Some(Change { server: (*server).to_owned(), name: name.clone(), change, before, after })
        });
        let mut changes: Vec<Change> = changes.collect();
        changes.sort_by_key(|one| one.change);
        changes
    }
}

fn direction(before: &EndpointState, after: &EndpointState) -> Option<ChangeKind> {
    // A classical server that can no longer be reached isn't fixed.
    let is_comparable = ![before.status, after.status].contains(&Status::Unknown);
    let rank = |state: &EndpointState| (state.status, state.risk);
    match rank(after).cmp(&rank(before)) {
        std::cmp::Ordering::Greater if is_comparable => Some(ChangeKind::Worse),
        std::cmp::Ordering::Less if is_comparable => Some(ChangeKind::Better),
        _ => (before != after).then_some(ChangeKind::Changed),
    }
}

/// The state of the worst finding at each.
fn endpoints(scan: &Scan) -> BTreeMap<(&str, Option<String>), EndpointState> {
    let mut states = Vec::from_iter(scan.findings.iter().map(|finding| {
        let (status, risk) = (finding.status(), finding.risk);
        let mut state = EndpointState { status, risk, ..EndpointState::default() };
        match &finding.found {
            Found::Network(one) => {
                state.authentication = one.authentication;
                (state.version, state.key_exchange) =
                    (one.version.clone(), one.key_exchange.clone());
                ((&*one.server, one.host_name().map(str::to_owned)), state)
            }
            Found::File(file) => {
                let what = file.sized_algorithm().unwrap_or_else(|| file.evidence.clone());
                let tree = finding.name().map(|name| format!(" in {name}")).unwrap_or_default();
                ((&*file.path, Some(format!("{what} ({}){tree}", file.kind.name()))), state)
            }
        }
    }));
    states.sort_by_cached_key(|(_, one)| {
        let EndpointState { status, risk, key_exchange, version, .. } = one.clone();
        (status != Status::Unknown, status, risk, key_exchange, version)
    });
    states.into_iter().collect()
}

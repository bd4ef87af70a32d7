//! What is different from an earlier scan, endpoint by endpoint and file by file.

use std::cmp::{Ordering, Reverse};
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use serde::Serialize;

use crate::finding::{FileFinding, Finding, Found, Kind, NetworkFinding, Risk, Status};
use crate::inventory::Scan;

/// Oldest first.
const VERSIONS: [&str; 6] = ["SSLv2", "SSLv3", "TLSv1.0", "TLSv1.1", "TLSv1.2", "TLSv1.3"];

#[derive(Serialize)]
pub struct Change {
    /// Or a file.
    pub server: String,
    /// For a file, what in it has changed.
    pub name: Option<String>,
    /// Where tenants share the endpoint.
    pub tenant: Option<String>,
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

/// The worst of what its findings show.
#[derive(Clone, Default, Serialize)]
pub struct EndpointState {
    pub status: Status,
    pub authentication: Status,
    pub risk: Risk,
    pub version: Option<String>,
    pub key_exchange: Option<String>,
    /// In a file.
    pub algorithm: Option<String>,
    pub key_bits: Option<usize>,
    pub weak: bool,
    /// Of uses in a file.
    pub count: Option<u64>,
    #[serde(skip)]
    shows_secrets: bool,
    #[serde(skip)]
    accepts_cleartext: bool,
    #[serde(skip)]
    accepts_classical: bool,
}

/// A server and its name, or a file and what is in it.
type Place<'a> = (&'a str, Option<String>);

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

impl Change {
    /// With the tenant, if there is one.
    pub fn full_name(&self) -> Option<String> {
        let tenant = self.tenant.as_ref().map(|tenant| format!("({tenant})"));
        self.name.iter().cloned().chain(tenant).reduce(|name, tenant| format!("{name} {tenant}"))
    }
}

impl std::fmt::Display for EndpointState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let names =
            [&self.version, &self.key_exchange, &self.algorithm].into_iter().flatten().cloned();
        let bits = self.key_bits.map(|bits| format!("{bits} bits"));
        let count = self.count.filter(|count| *count > 1).map(|count| format!("{count} uses"));
        let weak = self.weak.then(|| "weak".to_owned());
        let details = Vec::from_iter(names.chain(bits).chain(count).chain(weak)).join(", ");
        let details = if details.is_empty() { details } else { format!(" ({details})") };
        write!(f, "{}{details}, {} risk", self.status.name(), self.risk.name())
    }
}

impl Scan {
    /// Risks and tenants come from the user's assumptions, so a change in those alone is no change.
    pub fn changes_since(&self, earlier: &Self) -> Vec<Change> {
        let shared: HashSet<Place<'_>> =
            [self, earlier].into_iter().flat_map(shared_places).collect();
        let (before, after) = (states(earlier, &shared), states(self, &shared));
        let all: BTreeSet<_> = before.keys().chain(after.keys()).collect();
        let changes = all.into_iter().filter_map(|key @ ((server, name), tenant)| {
            let (before, after) = (before.get(key).cloned(), after.get(key).cloned());
            let change = match (&before, &after) {
                (None, _) => ChangeKind::New,
                (_, None) => ChangeKind::Gone,
                (Some(before), Some(after)) => after.compared_with(before)?,
            };
            let (server, name, tenant) = ((*server).to_owned(), name.clone(), tenant.cloned());
            Some(Change { server, name, tenant, change, before, after })
        });
        let mut changes: Vec<Change> = changes.collect();
        changes.sort_by_key(|one| one.change);
        changes
    }
}

impl EndpointState {
    fn of_network(one: &NetworkFinding) -> Self {
        Self {
            authentication: one.authentication,
            version: one.version.clone(),
            key_exchange: one.key_exchange.clone(),
            key_bits: one.chain.first().and_then(|leaf| leaf.key_bits),
            weak: one.weakness().is_some(),
            shows_secrets: !one.sensitive.is_empty(),
            accepts_cleartext: one.accepts_cleartext(),
            accepts_classical: one.accepts_classical(),
            ..Self::default()
        }
    }

    fn of_file(one: &FileFinding) -> Self {
        Self {
            algorithm: one.algorithm.clone(),
            key_bits: one.key_bits,
            weak: one.weak,
            count: Some(one.count.unwrap_or(1)),
            ..Self::default()
        }
    }

    fn version_number(&self) -> Option<usize> {
        let version = self.version.as_ref().or(self.algorithm.as_ref())?;
        VERSIONS.iter().position(|one| one == version)
    }

    /// `worse` comes later in the order of [`states`].
    fn joined_with(self, worse: Self) -> Self {
        Self {
            risk: self.risk.max(worse.risk),
            key_bits: self.key_bits.into_iter().chain(worse.key_bits).min(),
            weak: self.weak || worse.weak,
            count: self.count.zip(worse.count).map(|(own, more)| own.saturating_add(more)),
            shows_secrets: self.shows_secrets || worse.shows_secrets,
            accepts_cleartext: self.accepts_cleartext || worse.accepts_cleartext,
            accepts_classical: self.accepts_classical || worse.accepts_classical,
            ..worse
        }
    }

    /// The status decides. With the same status, one thing that is worse outweighs any that are better.
    fn compared_with(&self, before: &Self) -> Option<ChangeKind> {
        fn order<T: Ord>(now: Option<T>, before: Option<T>) -> Ordering {
            now.zip(before).map_or(Ordering::Equal, |(now, before)| now.cmp(&before))
        }
        let known = |status: Status| Some(status).filter(|status| *status != Status::Unknown);
        let unsafe_uses = |state: &Self| state.count.filter(|_| state.status >= Status::Classical);
        let flags = |one: &Self| {
            [one.weak, one.shows_secrets, one.accepts_cleartext, one.accepts_classical]
        };
        let mut parts = vec![
            order(known(self.authentication), known(before.authentication)),
            order(self.version_number().map(Reverse), before.version_number().map(Reverse)),
            order(self.key_bits.map(Reverse), before.key_bits.map(Reverse)),
            order(unsafe_uses(self), unsafe_uses(before)),
        ];
        parts.extend(flags(self).iter().zip(flags(before)).map(|(now, before)| now.cmp(&before)));
        let by_parts = parts.into_iter().filter(|part| part.is_ne()).max();
        let by_status = order(Some(self.status), Some(before.status));
        // A classical server that can no longer be reached isn't fixed.
        let is_comparable = known(self.status).and(known(before.status)).is_some();
        let names = |one: &Self| {
            let names = [&one.version, &one.key_exchange, &one.algorithm].map(Clone::clone);
            (one.status, one.authentication, names)
        };
        match by_status.then(by_parts.unwrap_or(Ordering::Equal)) {
            Ordering::Greater if is_comparable => Some(ChangeKind::Worse),
            Ordering::Less if is_comparable => Some(ChangeKind::Better),
            _ => (names(self) != names(before)).then_some(ChangeKind::Changed),
        }
    }
}

/// A setting, a key or a package stays the same thing when its algorithm or version changes.
fn place_of(finding: &Finding) -> Place<'_> {
    let file = match &finding.found {
        Found::Network(one) => return (&one.server, one.host_name().map(str::to_owned)),
        Found::File(file) => file,
    };
    let words = |count| Vec::from_iter(file.evidence.split(' ').take(count)).join(" ");
    let kind = file.kind.name();
    let what = match file.kind {
        Kind::Setting => format!("{} ({kind})", words(2)),
        Kind::Dependency => format!("{} ({kind})", words(1)),
        Kind::Code | Kind::Mechanism => {
            format!("{} ({kind})", file.algorithm.as_ref().unwrap_or(&file.evidence))
        }
        _ => kind.to_owned(),
    };
    (&file.path, Some(what + &finding.name().map(|name| format!(" in {name}")).unwrap_or_default()))
}

/// Those that have findings of several tenants.
fn shared_places(scan: &Scan) -> Vec<Place<'_>> {
    let mut tenants = HashMap::<_, HashSet<_>>::new();
    for finding in &scan.findings {
        tenants.entry(place_of(finding)).or_default().insert(&finding.tenant);
    }
    tenants.into_iter().filter(|(_, all)| all.len() > 1).map(|(place, _)| place).collect()
}

fn states<'a>(
    scan: &'a Scan,
    shared: &HashSet<Place<'a>>,
) -> BTreeMap<(Place<'a>, Option<&'a String>), EndpointState> {
    let mut each = Vec::from_iter(scan.findings.iter().map(|finding| {
        let state = match &finding.found {
            Found::Network(one) => EndpointState::of_network(one),
            Found::File(one) => EndpointState::of_file(one),
        };
        let place = place_of(finding);
        let tenant = finding.tenant.as_ref().filter(|_| shared.contains(&place));
        ((place, tenant), EndpointState { status: finding.status(), risk: finding.risk, ..state })
    }));
    each.sort_by_cached_key(|(_, one)| {
        let names = [&one.key_exchange, &one.version, &one.algorithm].map(Clone::clone);
        let version = one.version_number().map(Reverse);
        (one.status != Status::Unknown, one.status, version, one.weak, one.authentication, names)
    });
    let mut all = BTreeMap::<_, EndpointState>::new();
    for (key, state) in each {
        let joined = match all.remove(&key) {
            Some(better) => better.joined_with(state),
            None => state,
        };
        all.insert(key, joined);
    }
    all
}

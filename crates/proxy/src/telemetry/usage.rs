//! What a node of a fleet has seen since its agent last asked, in bounded memory.

use std::collections::HashMap;
use std::hash::Hash;
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use qshield_fleet::node::usage::{
    CLEARTEXT, Edge, FarEnd, MAX_ENTRIES, Negotiated, ObservedPeer, PathProblems, UsageKey, chain,
};
use qshield_tls::{Peer, Session};
use serde::{Deserialize, Serialize};

use super::access_line::Record;
use super::outcome::{CloseReason, Outcome};
use crate::config::settings::Listener;

/// Of the peers, so that those who are refused can't displace those who are served.
const MAX_REFUSED: usize = 128;
const MAX_PEER_BYTES: usize = 256;
const OTHERS: &str = "(others)";

#[derive(Default)]
pub struct UsageCounters(Mutex<Counts>);

#[derive(Default)]
pub struct Counts {
    pub uses: HashMap<UsageKey, u32>,
    pub sightings: HashMap<ObservedPeer, u32>,
    /// Handshakes of admitted peers that there was no room for in `sightings`.
    pub unlisted: u32,
    pub edges: HashMap<Edge, u32>,
    pub trouble: PathProblems,
    refused: usize,
}

/// Counts on their way from an old process to the one that reports to the fleet.
#[derive(Deserialize, Serialize)]
pub(crate) struct ExportedCounts {
    uses: Vec<(UsageKey, u32)>,
    sightings: Vec<(ObservedPeer, u32)>,
    unlisted: u32,
    edges: Vec<(Edge, u32)>,
    trouble: PathProblems,
}

/// The counters, seen from one listener.
pub(crate) struct ListenerUsage {
    pub(crate) all: Arc<UsageCounters>,
    label: Option<Arc<str>>,
    name: Arc<str>,
}

impl UsageCounters {
    pub fn is_empty(&self) -> bool {
        self.0.lock().uses.is_empty()
    }

    pub(crate) fn add_trouble(&self, more: PathProblems) {
        let trouble = &mut self.0.lock().trouble;
        trouble.retransmissions = trouble.retransmissions.saturating_add(more.retransmissions);
        trouble.stalls = trouble.stalls.saturating_add(more.stalls);
    }

    pub fn take(&self) -> Counts {
        std::mem::take(&mut self.0.lock())
    }

    /// As [`Self::take`], if there is anything.
    pub(crate) fn export(&self) -> Option<ExportedCounts> {
        let Counts { uses, sightings, unlisted, edges, trouble, .. } =
            (!self.is_empty()).then(|| self.take())?;
        let (uses, sightings) = (uses.into_iter().collect(), sightings.into_iter().collect());
        Some(ExportedCounts {
            uses,
            sightings,
            unlisted,
            edges: edges.into_iter().collect(),
            trouble,
        })
    }

    pub(crate) fn import(&self, more: ExportedCounts) {
        self.add_trouble(more.trouble);
        let counts = &mut *self.0.lock();
        counts.unlisted = counts.unlisted.saturating_add(more.unlisted);
        more.uses.into_iter().for_each(|(used, times)| counts.add_use(used, times));
        more.edges.into_iter().for_each(|(edge, times)| counts.add_edge(edge, times));
        more.sightings.into_iter().for_each(|(peer, times)| counts.add_sighting(peer, times));
    }
}

impl Counts {
    fn add_use(&mut self, mut used: UsageKey, times: u32) {
        // Only tenants have no bound, and what was negotiated matters more than for whom.
        if self.uses.len() >= MAX_ENTRIES / 2 && !self.uses.contains_key(&used) {
            used.tenant = used.tenant.map(|_| OTHERS.to_owned());
        }
        add(&mut self.uses, used, times);
    }

    fn add_edge(&mut self, mut edge: Edge, times: u32) {
        if self.edges.len() >= MAX_ENTRIES / 2 && !self.edges.contains_key(&edge) {
            edge.tenant = edge.tenant.map(|_| OTHERS.to_owned());
            if let FarEnd::Client(name) = &mut edge.far_end {
                OTHERS.clone_into(name);
            }
        }
        add(&mut self.edges, edge, times);
    }

    fn add_sighting(&mut self, observed: ObservedPeer, times: u32) {
        if observed.negotiated.is_some() {
            if !add(&mut self.sightings, observed, times) {
                self.unlisted = self.unlisted.saturating_add(times);
            }
        } else if self.sightings.contains_key(&observed) {
            add(&mut self.sightings, observed, times);
        } else if self.refused < MAX_REFUSED {
            self.refused += 1;
            add(&mut self.sightings, observed, times);
        }
    }
}

impl ListenerUsage {
    pub(crate) fn new(all: Arc<UsageCounters>, listener: &Listener) -> Self {
        // A pod's traffic is listed under its own name.
        let label = listener.label.as_deref().filter(|_| listener.mesh.is_none());
        Self { all, label: label.map(Arc::from), name: listener.name().into() }
    }

    pub(crate) fn accepted(
        &self,
        route: Option<&String>,
        record: &Record,
        result: Result<&Session, &CloseReason>,
    ) {
        // A scan sends hellos that are meant to fail. Anyone can claim to be one, so this never
        // hides a success, nor a trusted certificate that was refused.
        let shows_holder = |ending: &CloseReason| {
            matches!(
                ending.outcome,
                Outcome::Revoked | Outcome::RefusedName | Outcome::CompositeHalf
            )
        };
        if record.is_probe && result.is_err_and(|ending| !shows_holder(ending)) {
            return;
        }
        let peer = result.ok().and_then(|session| session.peer.as_deref());
        self.count(peer, result.map(Negotiated::of));
        let is_of_interest =
            result.err().is_none_or(|ending| ending.outcome == Outcome::RefusedPolicy);
        let Some(offer) = record.offer.as_ref().filter(|_| is_of_interest) else { return };
        // Another node moves with the policy, unless its chain is not the fleet's.
        if offer.follows_fleet() && result.is_ok_and(|session| !session.is_downgrade()) {
            return;
        }
        let address =
            || record.peer.map_or("a local socket".to_owned(), |peer| peer.ip().to_string());
        self.record_peer(ObservedPeer {
            listener: self.name.clone(),
            route: route.cloned(),
            peer: peer.map_or_else(address, |peer| peer.identity.clone()),
            offer: Some(offer.essence()),
            chain: peer.map(|peer| chain(&peer.chain_summary.algorithms)).unwrap_or_default(),
            negotiated: result.ok().map(Negotiated::of),
            tenant: peer.and_then(tenant_of),
            label: self.label.clone(),
        });
    }

    /// A connection to another node is counted there, and only its failure here.
    pub(crate) fn dialled(
        &self,
        address: &str,
        is_node: bool,
        result: Result<Option<&Session>, &CloseReason>,
    ) {
        match result {
            Err(ending) => self.failed(ending),
            Ok(Some(session)) if !is_node => {
                self.count_with(
                    FarEnd::Server(bounded(address)),
                    None,
                    Ok(Negotiated::of(session)),
                );
                self.record_peer(ObservedPeer {
                    listener: self.name.clone(),
                    route: None,
                    peer: address.to_owned(),
                    offer: None,
                    chain: session
                        .peer
                        .iter()
                        .flat_map(|peer| chain(&peer.chain_summary.algorithms))
                        .collect(),
                    negotiated: Some(Negotiated::of(session)),
                    tenant: None,
                    label: self.label.clone(),
                });
            }
            Ok(_) => {}
        }
    }

    pub(crate) fn admitted_cleartext(&self, client: IpAddr, port: u16) {
        let negotiated = Negotiated {
            group: CLEARTEXT.into(),
            signature: CLEARTEXT.into(),
            safe_key_exchange: false,
            safe_authentication: false,
            downgrade: true,
        };
        self.count(None, Ok(negotiated.clone()));
        self.record_peer(ObservedPeer {
            listener: format!("port {port}").into(),
            route: None,
            peer: client.to_string(),
            offer: None,
            chain: Vec::new(),
            negotiated: Some(negotiated),
            tenant: None,
            label: self.label.clone(),
        });
    }

    /// A connection that came over a link, with no handshake of its own.
    pub(crate) fn linked(&self, session: &Session) {
        self.count(session.peer.as_deref(), Ok(Negotiated::of(session)));
    }

    pub(crate) fn failed(&self, ending: &CloseReason) {
        self.count(None, Err(ending));
    }

    pub(crate) fn token_used(&self, session: &Session, caller: &Peer, downgrade: bool) {
        let mut negotiated = Negotiated { downgrade, ..Negotiated::of(session) };
        negotiated.safe_authentication &= caller.chain_summary.is_quantum_safe();
        self.count(Some(caller), Ok(negotiated));
    }

    fn count(&self, client: Option<&Peer>, result: Result<Negotiated, &CloseReason>) {
        let far_end =
            client.map_or(FarEnd::Anonymous, |peer| FarEnd::Client(bounded(&peer.identity)));
        self.count_with(far_end, client.and_then(tenant_of), result);
    }

    fn count_with(
        &self,
        far_end: FarEnd,
        tenant: Option<String>,
        result: Result<Negotiated, &CloseReason>,
    ) {
        let outcome = result.as_ref().map_or_else(|ending| ending.outcome, |_| Outcome::Ok);
        let (label, negotiated) = (self.label.clone(), result.ok());
        let edge = negotiated.clone().map(|negotiated| Edge {
            label: label.clone(),
            tenant: tenant.clone(),
            far_end,
            negotiated,
        });
        let counts = &mut *self.all.0.lock();
        counts.add_use(UsageKey { label, tenant, outcome: outcome.name().into(), negotiated }, 1);
        if let Some(edge) = edge {
            counts.add_edge(edge, 1);
        }
    }

    fn record_peer(&self, mut observed: ObservedPeer) {
        observed.peer = bounded(&observed.peer);
        self.all.0.lock().add_sighting(observed, 1);
    }
}

fn tenant_of(peer: &Peer) -> Option<String> {
    peer.claims.tenant.as_ref().map(ToString::to_string)
}

fn bounded(name: &str) -> String {
    name[..name.floor_char_boundary(MAX_PEER_BYTES)].to_owned()
}

/// Says whether there was room.
fn add<K: Eq + Hash>(counts: &mut HashMap<K, u32>, key: K, times: u32) -> bool {
    let has_room = counts.len() < MAX_ENTRIES || counts.contains_key(&key);
    if has_room {
        let count = counts.entry(key).or_default();
        *count = count.saturating_add(times);
    }
    has_room
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use qshield_pki::{ChainSummary, Claims};

    use super::*;

    fn usage() -> ListenerUsage {
        ListenerUsage { all: Arc::default(), label: None, name: "listener".into() }
    }

    fn classical() -> Negotiated {
        let (group, signature) = ("X25519".into(), "RSA".into());
        Negotiated {
            group,
            signature,
            safe_key_exchange: false,
            safe_authentication: false,
            downgrade: true,
        }
    }

    #[test]
    fn past_512_kinds_of_connection_tenants_and_callers_are_counted_as_others() {
        let usage = usage();
        for number in 1..=513 {
            let claims = Claims { tenant: number.to_string().parse().ok(), ..Claims::default() };
            let chain_summary =
                ChainSummary { algorithms: Vec::new(), links: Vec::new(), not_after: UNIX_EPOCH };
            let peer =
                Peer { identity: number.to_string(), common_name: None, claims, chain_summary };
            usage.count(Some(&peer), Ok(classical()));
        }
        let Counts { uses, edges, .. } = usage.all.take();
        let has = |tenant| uses.keys().any(|one| one.tenant.as_deref() == Some(tenant));
        assert_eq!(["512", "513", "(others)"].map(has), [true, false, true]);
        let calls = |name: &str| edges.keys().any(|one| one.far_end == FarEnd::Client(name.into()));
        assert_eq!(["512", "513", "(others)"].map(calls), [true, false, true]);
    }

    #[test]
    fn past_1024_peers_the_rest_are_only_counted() {
        let usage = usage();
        for number in 1..=1025 {
            usage.record_peer(ObservedPeer {
                listener: usage.name.clone(),
                route: None,
                peer: number.to_string(),
                offer: None,
                chain: Vec::new(),
                negotiated: Some(classical()),
                tenant: None,
                label: None,
            });
        }
        let counts = usage.all.take();
        assert_eq!((counts.sightings.len(), counts.unlisted), (1024, 1));
    }
}

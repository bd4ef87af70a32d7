//! Which flagged flows run between two nodes, and how far each has come.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::Result;
use qshield_base::text::sanitize;
use qshield_findings::{Finding, Source};
use qshield_fleet::Address;
use qshield_fleet::api::{FlowFinding, FlowState, FlowSummary};
use qshield_fleet::clock::{self, DAY, Millis};
use qshield_fleet::flow::{Flow, Protection};
use qshield_fleet::intercept::{InterceptPermission, can_be_intercepted};
use qshield_fleet::node::NodeRecord;
use qshield_fleet::rollout::validation;
use qshield_fleet::rules::Rules;

use crate::error::refusal;
use crate::state::head::Head;
use crate::store::{Connection, findings, nodes};

/// By then an address may be another host's.
pub(super) const PROPOSED_FOR: Millis = 7 * DAY;
pub(super) const MAX_PROPOSALS: usize = 10_000;
const MAX_SOURCES: usize = 16;

pub(super) struct FlowTable {
    pub(super) head: Arc<Head>,
    /// In order of name.
    pub(super) nodes: Vec<NodeRecord>,
    /// The indexes of the nodes that say they have each address.
    claims: HashMap<IpAddr, Vec<usize>>,
    pub(super) flagged: BTreeMap<Flow, Flagged>,
    replicas: Vec<Address>,
}

pub(super) struct Flagged {
    pub(super) source: IpAddr,
    scanned: FlowFinding,
}

impl FlowTable {
    pub(super) async fn read(
        db: &mut Connection,
        head: Arc<Head>,
        replicas: Vec<Address>,
    ) -> Result<Self> {
        let nodes = nodes::records(db).await?;
        let mut claims = HashMap::<IpAddr, Vec<usize>>::new();
        for (index, node) in nodes.iter().enumerate() {
            node.addresses.iter().for_each(|ip| claims.entry(*ip).or_default().push(index));
        }
        // A host may run other nodes beside its sidecar.
        for all in claims.values_mut() {
            if all.iter().any(|index| nodes[*index].enforcement.permission.is_some()) {
                all.retain(|index| nodes[*index].enforcement.permission.is_some());
            }
        }
        let mut table = Self { head, nodes, claims, flagged: BTreeMap::new(), replicas };
        findings::critical_since(db, clock::now() - PROPOSED_FOR, |finding| {
            table.consider(finding)
        })
        .await?;
        Ok(table)
    }

    fn consider(&mut self, finding: &Finding) {
        let Some((clients, address, scanned)) = live_tcp_flow(finding) else { return };
        for &source in clients.iter().filter(|ip| ip.is_ipv4() == address.is_ipv4()) {
            let Some((client, server)) = self.owner(source).zip(self.owner(address.ip())) else {
                continue;
            };
            if client.addresses.contains(&address.ip()) || self.flagged.len() >= MAX_PROPOSALS {
                continue;
            }
            let flow = Flow { client: client.name.clone(), server: server.name.clone(), address };
            self.flagged.entry(flow).or_insert(Flagged { source, scanned: scanned.clone() });
        }
    }

    fn owner(&self, ip: IpAddr) -> Option<&NodeRecord> {
        self.nodes.get(*self.claims.get(&ip)?.first()?)
    }

    /// One that can take an order now.
    fn node(&self, name: &str) -> Result<(&NodeRecord, &InterceptPermission), String> {
        if self.nodes.iter().any(|node| node.name == name && node.is_replica) {
            return Err(format!(
                "{name} has replicas, whose addresses change; give this flow as rules in the files"
            ));
        }
        let node = self.nodes.iter().find(|node| node.name == name);
        let node = node.ok_or_else(|| format!("{name} is no longer in the fleet"))?;
        match &node.enforcement.permission {
            None => {
                Err(format!("{name} takes no orders; run it with `orders = true` in [intercept]"))
            }
            Some(_) if !node.is_online => Err(format!("{name} is offline; start it")),
            Some(permission) => Ok((node, permission)),
        }
    }

    fn all(&self) -> BTreeSet<&Flow> {
        let in_force = self.head.revision().in_force(self.head.current.step);
        let rules = in_force.into_iter().chain([&self.head.revision().rules]);
        let ordered = rules.flat_map(|rules| &rules.flows).map(|one| &one.flow);
        let undone = self.head.revision().undone.iter().map(|one| &one.flow);
        ordered.chain(self.flagged.keys()).chain(undone).collect()
    }

    pub(super) fn pick(&self, ids: &[String]) -> Result<Vec<Flow>> {
        let all: HashMap<_, _> = self.all().into_iter().map(|flow| (flow.id(), flow)).collect();
        let pick = |id: &String| {
            all.get(&id.trim().to_ascii_lowercase()).copied().cloned().ok_or_else(|| {
                let id = sanitize(id, 64);
                refusal(format!("no flow has the id {id}; `qshield control flows` lists them"))
            })
        };
        ids.iter().map(pick).collect()
    }

    /// What to add to `rules` for it, or why it can't be.
    pub(super) fn protection(&self, flow: &Flow, rules: &Rules) -> Result<Protection, String> {
        let ((client, outbound), (server, inbound)) =
            (self.node(&flow.client)?, self.node(&flow.server)?);
        for (node, problem) in [
            (client, outbound.family_problem(flow.address)),
            (server, inbound.inbound_problem(flow.address)),
        ] {
            problem.map_or(Ok(()), |why| Err(format!("{} can't take it: {why}", node.name)))?;
        }
        if self.may_be_a_replica(flow.address) {
            return Err(
                "that is the control plane's port, and the client would lose its way to it"
                    .to_owned(),
            );
        }
        let seen = self.flagged.get(flow).map(|one| one.source);
        for (node, ip) in
            [(server, flow.address.ip())].into_iter().chain(seen.map(|ip| (client, ip)))
        {
            if !self.is_only_claim(node, ip) {
                return Err(format!(
                    "{} isn't the one sidecar that has {ip}; give this flow as rules in the files",
                    node.name
                ));
            }
        }
        let is_rival =
            |one: &&Protection| one.flow.address == flow.address && one.flow.server != flow.server;
        if let Some(rival) = rules.flows.iter().find(is_rival) {
            return Err(format!(
                "that address is protected as {}'s; undo that first",
                rival.flow.server
            ));
        }
        if let Some(problem) = validation::pair_problem(rules, client, server) {
            return Err(format!("{}: {problem}", client.name));
        }
        // The sidecar's connection may leave by any of its host's addresses.
        let others = client.addresses.iter().copied();
        let others = others
            .filter(|ip| ip.is_ipv4() == flow.address.is_ipv4() && self.is_only_claim(client, *ip));
        let mut from = qshield_base::distinct(seen.into_iter().chain(others));
        from.truncate(MAX_SOURCES);
        if from.is_empty() {
            return Err(format!("{} has no address of its own in that family", client.name));
        }
        Ok(Protection { flow: flow.clone(), from, ordered_at: self.now() })
    }

    /// Later than every earlier decision, whatever the replicas' clocks say.
    pub(super) fn now(&self) -> Millis {
        clock::now().max(self.head.revision().decided_at + 1)
    }

    fn may_be_a_replica(&self, address: SocketAddr) -> bool {
        self.replicas.iter().map(ToString::to_string).any(|replica| {
            match replica.parse::<SocketAddr>() {
                Ok(exact) => exact == address,
                Err(_) => replica.ends_with(&format!(":{}", address.port())),
            }
        })
    }

    fn is_only_claim(&self, node: &NodeRecord, ip: IpAddr) -> bool {
        self.claims
            .get(&ip)
            .is_some_and(|all| all.iter().all(|one| self.nodes[*one].name == node.name))
    }

    pub(super) fn list(&self) -> Vec<FlowSummary> {
        self.all().into_iter().map(|flow| self.describe(flow)).collect()
    }

    fn describe(&self, flow: &Flow) -> FlowSummary {
        let revision = self.head.revision();
        let earlier = if self.head.is_finished { &[][..] } else { &revision.from };
        let (state, from) = match revision.rules.flows.iter().find(|one| one.flow == *flow) {
            Some(ordered) => match self.is_enforced(ordered) {
                Ok(true) if earlier.iter().all(|rules| rules.protects(flow)) => {
                    (FlowState::Protected, Ok(ordered.from.clone()))
                }
                Ok(_) => (FlowState::Protecting, Ok(ordered.from.clone())),
                Err(problem) => (FlowState::Unconfirmed, Err(problem)),
            },
            None if earlier.iter().any(|rules| rules.protects(flow)) => {
                (FlowState::Undoing, Ok(Vec::new()))
            }
            None => (
                if revision.has_undone(flow) { FlowState::Undone } else { FlowState::Proposed },
                self.protection(flow, &revision.rules).map(|one| one.from),
            ),
        };
        FlowSummary {
            id: flow.id(),
            flow: flow.clone(),
            state,
            problem: from.clone().err(),
            command: None,
            from: from.unwrap_or_default(),
            finding: self.flagged.get(flow).map(|one| one.scanned.clone()).unwrap_or_default(),
        }
    }

    /// Goes by what the nodes report, and not by what they were ordered.
    fn is_enforced(&self, Protection { flow, from, .. }: &Protection) -> Result<bool, String> {
        let ((client, _), (server, _)) = (self.node(&flow.client)?, self.node(&flow.server)?);
        for node in [client, server] {
            if let Some((_, why)) =
                node.enforcement.refused.iter().find(|(one, _)| *one == flow.address)
            {
                return Err(format!("{} can't take it: {}", node.name, sanitize(why, 300)));
            }
        }
        if !from.iter().any(|ip| client.addresses.contains(ip)) {
            return Err(format!(
                "{}'s addresses have changed; unprotect it, and protect it again",
                client.name
            ));
        }
        Ok(client.enforcement.outbound.contains(&flow.address)
            && server.enforcement.inbound.contains(&flow.address))
    }
}

/// Its clients, its server, and what the scan said. No name is taken from a finding.
pub(super) fn live_tcp_flow(finding: &Finding) -> Option<(Vec<IpAddr>, SocketAddr, FlowFinding)> {
    let network =
        finding.network().filter(|one| one.sources.contains(&Source::Live) && one.is_over_tcp())?;
    let address = network.server.parse::<SocketAddr>().ok();
    let address = address.filter(|one| one.port() > 0 && can_be_intercepted(one.ip()))?;
    let scanned = FlowFinding {
        protocol: Some(sanitize(&network.full_protocol(), 64)),
        reason: finding.risk_reasons.first().map(|reason| sanitize(reason, 200)),
        last_seen: finding.last_seen.map(|time| clock::date(time.as_millisecond())),
    };
    Some((
        network.clients.iter().copied().collect(),
        SocketAddr::new(address.ip(), address.port()),
        scanned,
    ))
}

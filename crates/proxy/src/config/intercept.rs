//! Which addresses are taken over, and the listeners that follow from that.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use qshield_tls::{AllowedName, ServerName};

use super::address::{ListenAddress, UpstreamAddress};
use super::orders::Leave;
use super::settings::{ClientTls, Forward, Limits, Listener, Mode, Protocol, Route, ServerTls};
use crate::intercept::ruleset::Ruleset;

#[derive(Clone)]
pub struct Intercept {
    pub(crate) own: Addresses,
    /// Present if the control plane may add to them.
    pub(crate) leave: Option<Leave>,
    pub(crate) outbound_port: u16,
    pub(crate) inbound_port: u16,
    pub(crate) mark: u32,
    /// For both directions.
    pub(crate) tls: ClientTls,
    pub(crate) resumption: bool,
    pub(crate) limits: Limits,
}

#[derive(Clone, Default, PartialEq)]
pub struct Addresses {
    /// With the node that is expected at each.
    pub outbound: BTreeMap<SocketAddr, ServerName<'static>>,
    pub inbound: BTreeMap<SocketAddr, Callers>,
}

#[derive(Clone, Default, PartialEq)]
pub struct Callers {
    pub allow: Vec<AllowedName>,
    /// Other sources reach the service as they did.
    pub from: Vec<IpNet>,
}

/// Makes a listener's `listen` a door, where it gets only what was meant for `address`.
#[derive(Clone, Copy)]
pub struct Intercepted {
    pub(crate) address: SocketAddr,
    pub(crate) mark: u32,
}

/// Whether it names one host, wherever it is used.
pub fn can_be_intercepted(ip: IpAddr) -> bool {
    let is_special = match ip {
        IpAddr::V4(v4) => v4.is_broadcast(),
        IpAddr::V6(v6) => v6.is_unicast_link_local() || v6.to_ipv4_mapped().is_some(),
    };
    !(is_special || ip.is_loopback() || ip.is_unspecified() || ip.is_multicast())
}

impl Addresses {
    pub(crate) fn is_empty(&self) -> bool {
        self.outbound.is_empty() && self.inbound.is_empty()
    }
}

impl Intercepted {
    /// The handshake covers it, so nobody on the path can steer a stream to another port.
    pub(crate) fn alpn(self) -> String {
        format!("qshield-intercept/1:{}", self.address.port())
    }
}

impl Intercept {
    /// An order that can't be followed is left out, so that it holds up no change of policy.
    pub fn ruleset(&self, ordered: &Addresses) -> Ruleset {
        let Self { outbound_port, inbound_port, mark, .. } = *self;
        let (addresses, leave) = (self.own.clone(), self.leave.clone());
        let mut ruleset =
            Ruleset { addresses, leave, refused: Vec::new(), outbound_port, inbound_port, mark };
        let Some(leave) = &self.leave else { return ruleset };
        for (address, node) in &ordered.outbound {
            let own = self.own.outbound.get(address).filter(|own| *own != node);
            match own
                .map(|own| format!("its file expects {} there", own.to_str()))
                .or(leave.family_fault(*address))
            {
                Some(why) => ruleset.refused.push((*address, why)),
                None => drop(ruleset.addresses.outbound.insert(*address, node.clone())),
            }
        }
        for (address, Callers { allow, from }) in &ordered.inbound {
            if let Some(why) = leave.inbound_fault(*address) {
                ruleset.refused.push((*address, why));
                continue;
            }
            let own = ruleset.addresses.inbound.entry(*address).or_default();
            own.allow.extend_from_slice(allow);
            own.from.extend_from_slice(from);
        }
        ruleset
    }

    pub(crate) fn listeners(&self, ruleset: &Ruleset) -> Vec<Listener> {
        let outbound = ruleset.addresses.outbound.iter().map(|(address, node)| {
            self.listener("outbound", ruleset.outbound_redirect(*address), *address, |to, alpn| {
                let tls = ClientTls { server_name: Some(node.clone()), alpn, ..self.tls.clone() };
                Mode::Connect { forward: Box::new(Forward { tls: Some(tls), ..to }), public: false }
            })
        });
        let inbound = ruleset.addresses.inbound.iter().map(|(address, callers)| {
            self.listener(
                "inbound",
                ruleset.inbound_redirect(*address),
                *address,
                |forward, alpn| {
                    let ClientTls { policy, certificates, ca, revocation, .. } = self.tls.clone();
                    let (client_ca, allow, rest) =
                        (ca, callers.allow.clone(), ServerTls::default());
                    let tls = ServerTls {
                        policy,
                        certificates,
                        client_ca,
                        revocation,
                        allow,
                        alpn,
                        ..rest
                    };
                    Mode::Serve(vec![Route { tls, forward, ..Route::default() }])
                },
            )
        });
        outbound.chain(inbound).collect()
    }

    fn listener(
        &self,
        direction: &str,
        redirect: SocketAddr,
        address: SocketAddr,
        mode: impl FnOnce(Forward, Vec<String>) -> Mode,
    ) -> Listener {
        let intercepted = Intercepted { address, mark: self.mark };
        let forward = Forward { to: vec![UpstreamAddress::Ip(address)], ..Forward::default() };
        Listener {
            label: Some(format!("{direction} {address}")),
            listen: ListenAddress::Tcp(redirect),
            intercepts: Some(intercepted),
            protocol: Protocol::Tcp,
            accept_proxy: Vec::new(),
            resumption: self.resumption,
            limits: self.limits,
            mode: mode(forward, vec![intercepted.alpn()]),
        }
    }
}

//! The rules and the listeners that follow from a sidecar's settings and its fleet's orders.

use std::net::SocketAddr;

use qshield_fleet::intercept::{Addresses, Callers};
use qshield_net::address::{ListenAddress, UpstreamAddress};

use super::ruleset::Ruleset;
use crate::config::intercept::{Intercept, Intercepted};
use crate::config::settings::{ClientTls, Forward, Listener, Mode, Protocol, Route, ServerTls};

impl Intercept {
    /// An order that can't be followed is left out, so that it holds up no change of policy.
    pub fn ruleset(&self, ordered: &Addresses) -> Ruleset {
        let Self { outbound_port, inbound_port, mark, .. } = *self;
        let (addresses, permission) = (self.own.clone(), self.permission.clone());
        let mut ruleset = Ruleset {
            addresses,
            permission,
            refused: Vec::new(),
            outbound_port,
            inbound_port,
            mark,
        };
        let Some(permission) = &self.permission else { return ruleset };
        for (address, node) in &ordered.outbound {
            let own = self.own.outbound.get(address).filter(|own| *own != node);
            match own
                .map(|own| format!("its file expects {} there", own.to_str()))
                .or(permission.family_problem(*address))
            {
                Some(why) => ruleset.refused.push((*address, why)),
                None => drop(ruleset.addresses.outbound.insert(*address, node.clone())),
            }
        }
        for (address, Callers { allow, from }) in &ordered.inbound {
            if let Some(why) = permission.inbound_problem(*address) {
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
            mesh: None,
            protocol: Protocol::Tcp,
            accept_proxy: Vec::new(),
            resumption: self.resumption,
            limits: self.limits,
            mode: mode(forward, vec![intercepted.alpn()]),
        }
    }
}

//! Choosing the connections to analyse.

use std::net::SocketAddr;

use ipnet::IpNet;

use crate::hosts::Ports;

/// A connection passes if one of its ends fits both. What isn't given fits everything.
#[derive(Default)]
pub struct Filter {
    pub ports: Option<Ports>,
    pub networks: Vec<IpNet>,
}

impl Filter {
    pub(super) fn passes(&self, ends: [SocketAddr; 2]) -> bool {
        ends.iter().any(|end| {
            self.ports.as_ref().is_none_or(|ports| ports.contains(end.port()))
                && (self.networks.is_empty()
                    || self.networks.iter().any(|one| one.contains(&end.ip())))
        })
    }
}

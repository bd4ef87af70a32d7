//! The nftables table. It is made from parsed addresses and numbers alone, and never from a name.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;
use qshield_fleet::intercept::{Addresses, Enforcement, InterceptPermission};

pub(crate) const TABLE: &str = "qshield";
/// Making it first means that there is one to delete.
pub(crate) const REMOVAL: &str = "table inet qshield\ndelete table inet qshield\n";
const CONNTRACK_ZONE: u16 = 0x7171;
const ELEMENT_INDENT: &str = "\t\t\t";

#[derive(Clone)]
pub struct Ruleset {
    pub addresses: Addresses,
    pub(crate) permission: Option<InterceptPermission>,
    pub(crate) refused: Vec<(SocketAddr, String)>,
    pub(crate) outbound_port: u16,
    pub(crate) inbound_port: u16,
    pub(crate) mark: u32,
}

impl Ruleset {
    /// The first is always open, so that a second sidecar fails before it touches the table. So are
    /// all that an order could need, so that none fails for want of a port.
    pub(crate) fn redirects(&self) -> BTreeSet<SocketAddr> {
        let families = [(Ipv4Addr::UNSPECIFIED, 0).into(), (Ipv6Addr::UNSPECIFIED, 0).into()];
        let is_open = |any: &&SocketAddr| {
            self.permission
                .as_ref()
                .is_some_and(|permission| permission.family_problem(**any).is_none())
        };
        let orderable = families.iter().filter(is_open);
        let outbound = self
            .addresses
            .outbound
            .keys()
            .chain(orderable.clone())
            .map(|one| self.outbound_redirect(*one));
        let inbound =
            self.addresses.inbound.keys().chain(orderable).map(|one| self.inbound_redirect(*one));
        [first_redirect(self.outbound_port)].into_iter().chain(outbound).chain(inbound).collect()
    }

    pub(crate) fn outbound_redirect(&self, address: SocketAddr) -> SocketAddr {
        match address.ip() {
            IpAddr::V4(_) => first_redirect(self.outbound_port),
            IpAddr::V6(_) => (Ipv6Addr::LOCALHOST, self.outbound_port).into(),
        }
    }

    /// The kernel redirects to an address of whichever interface the packet came by.
    pub(crate) fn inbound_redirect(&self, address: SocketAddr) -> SocketAddr {
        match address.ip() {
            IpAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, self.inbound_port).into(),
            IpAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, self.inbound_port).into(),
        }
    }

    pub(crate) fn enforcement(&self) -> Enforcement {
        Enforcement {
            permission: self.permission.clone(),
            outbound: self.addresses.outbound.keys().copied().collect(),
            inbound: self.addresses.inbound.keys().copied().collect(),
            refused: self.refused.clone(),
        }
    }

    pub fn warnings(&self) -> Vec<String> {
        let own = qshield_sys::own_addresses().unwrap_or_default();
        let elsewhere = self.addresses.inbound.keys().filter(|one| !own.contains(&one.ip()));
        let mut all: Vec<_> = elsewhere
            .map(|one| format!("inbound {one} does nothing until this host has that address"))
            .collect();
        all.extend(
            self.refused
                .iter()
                .map(|(one, why)| format!("this node leaves out the order for {one}: {why}")),
        );
        if self.outbound_port.max(self.inbound_port) >= 1024 {
            all.push("while the sidecar is down, any user can listen on a port above 1023 and get its traffic".to_owned());
        }
        all
    }

    fn write_sets(&self, f: &mut fmt::Formatter<'_>, version: u8) -> fmt::Result {
        let is_ours = |address: &SocketAddr| address.is_ipv4() == (version == 4);
        let pair = |address: &SocketAddr| format!("{} . {}", address.ip(), address.port());
        let outbound = self.addresses.outbound.keys().filter(|one| is_ours(one)).map(pair);
        let inbound = self.addresses.inbound.iter().filter(|(one, _)| is_ours(one));
        // The kernel refuses networks that overlap.
        let inbound = inbound.flat_map(|(address, callers)| {
            let networks = IpNet::aggregate(&callers.from).into_iter();
            networks.map(move |network| format!("{network} . {}", pair(address)))
        });
        let ip = format!("ipv{version}_addr");
        writeln!(f, "\tset outbound{version} {{\n\t\ttype {ip} . inet_service")?;
        finish_set(f, outbound.collect())?;
        writeln!(f, "\tset inbound{version} {{\n\t\ttype {ip} . {ip} . inet_service")?;
        writeln!(f, "\t\tflags interval")?;
        finish_set(f, inbound.collect())
    }
}

pub(crate) fn first_redirect(outbound_port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, outbound_port).into()
}

fn finish_set(f: &mut fmt::Formatter<'_>, elements: Vec<String>) -> fmt::Result {
    if !elements.is_empty() {
        let elements = elements.join(&format!(",\n{ELEMENT_INDENT}"));
        writeln!(f, "\t\telements = {{\n{ELEMENT_INDENT}{elements}\n\t\t}}")?;
    }
    writeln!(f, "\t}}")
}

/// A script for `nft`, which replaces the table in one transaction.
impl fmt::Display for Ruleset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{REMOVAL}table inet {TABLE} {{")?;
        self.finish_table(f)
    }
}

impl Ruleset {
    /// One line for `nft --interactive`, and so one transaction. It replaces the table, and a copy of
    /// it that only that process can change. No two sidecars' copies have one name.
    pub(crate) fn with_owned_copy(&self) -> String {
        let copy = format!("table inet {TABLE}_{}", std::process::id());
        let rules = fmt::from_fn(|f| self.finish_table(f));
        let script = format!(
            "{self}{copy} {{ flags owner; }}\ndelete {copy}\n{copy} {{\nflags owner\n{rules}"
        );
        let lines = script.lines().filter(|line| !line.is_empty() && !line.starts_with("\t#"));
        let ended = |line: &str| {
            let continues = line.ends_with('{') || line.starts_with(ELEMENT_INDENT);
            format!("{}{} ", line.trim(), if continues { "" } else { ";" })
        };
        lines.map(ended).collect()
    }

    fn finish_table(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { outbound_port, inbound_port, mark, .. } = self;
        self.write_sets(f, 4)?;
        self.write_sets(f, 6)?;
        writeln!(
            f,
            "
	# The sidecar dials the address that a program did. Without a zone of its own, whichever took the
	# other's port just after a reset would inherit its redirect, or the lack of one.
	chain own {{
		type filter hook output priority raw; policy accept;
		meta mark {mark} ct original zone set {CONNTRACK_ZONE}
	}}
	# New connections go to the sidecar. If it is down, they are refused.
	chain outbound {{
		type nat hook output priority -110; policy accept;
		oif \"lo\" return
		socket mark {mark} return
		ip daddr . tcp dport @outbound4 redirect to :{outbound_port}
		ip6 daddr . tcp dport @outbound6 redirect to :{outbound_port}
	}}
	chain inbound {{
		type nat hook prerouting priority -110; policy accept;
		ip saddr . ip daddr . tcp dport @inbound4 fib daddr type local redirect to :{inbound_port}
		ip6 saddr . ip6 daddr . tcp dport @inbound6 fib daddr type local redirect to :{inbound_port}
	}}

	# What wasn't redirected, such as a flow from before these rules, is reset.
	chain leaving {{
		type filter hook output priority 0; policy accept;
		oif \"lo\" return
		socket mark {mark} return
		meta mark {mark} return
		tcp flags & rst == rst return
		ip daddr . tcp dport @outbound4 reject with tcp reset
		ip6 daddr . tcp dport @outbound6 reject with tcp reset
		ip daddr . ip saddr . tcp sport @inbound4 reject with tcp reset
		ip6 daddr . ip6 saddr . tcp sport @inbound6 reject with tcp reset
	}}
	# A container behind this host's address has no sidecar, and the server would take it for one.
	chain masqueraded {{
		type filter hook postrouting priority 110; policy accept;
		ct status snat iif != 0 ip daddr . tcp dport @outbound4 drop
		ct status snat iif != 0 ip6 daddr . tcp dport @outbound6 drop
	}}
	chain arriving {{
		type filter hook input priority 0; policy accept;
		iif \"lo\" return
		tcp flags & rst == rst return
		ip saddr . ip daddr . tcp dport @inbound4 reject with tcp reset
		ip6 saddr . ip6 daddr . tcp dport @inbound6 reject with tcp reset
	}}
}}"
        )
    }
}

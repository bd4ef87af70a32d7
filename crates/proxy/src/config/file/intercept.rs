//! The `[intercept]` table of a file.

use std::collections::BTreeMap;
use std::net::{Ipv6Addr, SocketAddr};
use std::num::NonZeroU16;

use ipnet::IpNet;
use qshield_base::files::FileError;
use qshield_base::toml_file::Table;
use qshield_fleet::intercept::{Addresses, Callers, InterceptPermission, can_be_intercepted};
use qshield_net::address::canonical;

use super::{certificates, limits, locate, paths, policy, revocation, switch};
use crate::config::intercept::Intercept;
use crate::config::settings::{self, ClientTls, Revocation};

/// Unassigned, and privileged so that no other user can take a dead sidecar's place.
const OUTBOUND_PORT: u16 = 301;
const INBOUND_PORT: u16 = 302;
/// Clear of the bits that Kubernetes, Calico, Cilium and Tailscale use.
const MARK: u32 = 0x71;
const MAX_ADDRESSES: usize = 500;
const MAX_NETWORKS: usize = 100;

type Result<T> = std::result::Result<T, FileError>;

pub(crate) fn read(mut table: Table<'_>, joined: bool) -> Result<Intercept> {
    let table = &mut table;
    let tls = ClientTls {
        policy: policy(table)?,
        ca: paths(table, "ca")?.unwrap_or_default(),
        revocation: revocation(table, Revocation::default())?,
        certificates: certificates(table)?.unwrap_or_default(),
        ..ClientTls::default()
    };
    let inbound_port = table.one("inbound_port", port)?.unwrap_or(INBOUND_PORT);
    let mut intercept = Intercept {
        own: Addresses::default(),
        permission: permission(table, inbound_port)?,
        outbound_port: table.one("outbound_port", port)?.unwrap_or(OUTBOUND_PORT),
        inbound_port,
        mark: table.one("mark", mark)?.unwrap_or(MARK),
        resumption: table.one("resumption", switch)?.unwrap_or(true),
        limits: limits(table)?,
        tls,
    };
    let (outbound, inbound) = (table.tables("outbound")?, table.tables("inbound")?);
    table.finish()?;
    outbound.into_iter().try_for_each(|rule| add_outbound(rule, &mut intercept.own))?;
    inbound.into_iter().try_for_each(|rule| add_inbound(rule, &mut intercept.own))?;
    check(table, &intercept, joined)?;
    Ok(intercept)
}

fn permission(table: &mut Table<'_>, own_port: u16) -> Result<Option<InterceptPermission>> {
    match (table.one("orders", switch)?, table.list("order_ports", port)?) {
        (Some(true), ports) => {
            let own = qshield_sys::own_addresses().unwrap_or_default();
            let has_ipv6 = own.contains(&Ipv6Addr::LOCALHOST.into());
            Ok(Some(InterceptPermission { ports: ports.unwrap_or_default(), own_port, has_ipv6 }))
        }
        (_, Some(_)) => Err(table.error_at("order_ports", "it goes with `orders = true`")),
        (_, None) => Ok(None),
    }
}

fn check(table: &Table<'_>, intercept: &Intercept, joined: bool) -> Result<()> {
    let Intercept { own, tls, inbound_port, .. } = intercept;
    let takes_orders = intercept.permission.is_some();
    locate(table, tls.check(joined))?;
    locate(table, intercept.limits.check())?;
    let (has_ca, has_chain) = (!tls.ca.is_empty(), !tls.certificates.is_empty());
    if takes_orders && !joined {
        Err(table.error_at("orders", "they come from a control plane; enrol this node with --join"))
    } else if takes_orders && (has_ca || has_chain) {
        Err(table.error_at("orders", "they name the fleet's nodes, so leave out `ca` and `cert`"))
    } else if !(joined || has_ca && has_chain) {
        Err(table.error("both ends must prove who they are; give `ca` and `cert`, or join a fleet"))
    } else if own.is_empty() && !takes_orders {
        Err(table.error("nothing to intercept; add [[intercept.outbound]], [[intercept.inbound]] or `orders = true`"))
    } else if own.outbound.len() + own.inbound.len() > MAX_ADDRESSES {
        Err(table.error(format_args!("it has over the limit of {MAX_ADDRESSES} addresses")))
    } else if intercept.outbound_port == intercept.inbound_port {
        Err(table.error("give `outbound_port` and `inbound_port` different ports"))
    } else if own.inbound.keys().any(|address| address.port() == *inbound_port) {
        Err(table.error(format_args!(
            "port {inbound_port} is the sidecar's own; give another `inbound_port`"
        )))
    } else {
        Ok(())
    }
}

fn add_outbound(mut rule: Table<'_>, all: &mut Addresses) -> Result<()> {
    let addresses = rule.list("address", address)?;
    let node = rule.one("node", settings::server_name)?;
    rule.finish()?;
    let (Some(addresses), Some(node)) = (addresses, node) else {
        return Err(rule.error("give `address`, and in `node` the name that is expected there"));
    };
    addresses.into_iter().try_for_each(|one| add(&rule, &mut all.outbound, one, node.clone()))
}

fn add_inbound(mut rule: Table<'_>, all: &mut Addresses) -> Result<()> {
    let (addresses, allow) = (rule.list("address", address)?, rule.list("allow", str::parse)?);
    let networks = rule.list("from", qshield_base::network::parse)?;
    rule.finish()?;
    let (Some(addresses), Some(allow)) = (addresses, allow) else {
        return Err(rule.error("give `address`, and in `allow` the nodes that may call it"));
    };
    let everywhere = || vec![IpNet::V4(Default::default()), IpNet::V6(Default::default())];
    let networks = networks.unwrap_or_else(everywhere);
    if networks.len() > MAX_NETWORKS {
        return Err(rule.error_at("from", format_args!("give at most {MAX_NETWORKS} networks")));
    }
    for one in addresses {
        let mut from = networks.clone();
        from.retain(|network| network.addr().is_ipv4() == one.is_ipv4());
        if from.is_empty() {
            let problem = format_args!("it has no network in the family of {one}; add one");
            return Err(rule.error_at("from", problem));
        }
        add(&rule, &mut all.inbound, one, Callers { allow: allow.clone(), from })?;
    }
    Ok(())
}

fn add<T>(
    rule: &Table<'_>,
    all: &mut BTreeMap<SocketAddr, T>,
    key: SocketAddr,
    new: T,
) -> Result<()> {
    match all.insert(key, new) {
        Some(_) => Err(rule.error_at("address", format_args!("{key} is listed twice; keep one"))),
        None => Ok(()),
    }
}

fn address(text: &str) -> std::result::Result<SocketAddr, String> {
    match text.trim().parse().map(canonical) {
        Ok(address) if address.port() > 0 && can_be_intercepted(address.ip()) => Ok(address),
        Ok(_) => Err(format!(
            "{text:?} isn't where other hosts reach a service; give the address and port that its clients dial"
        )),
        Err(_) => {
            Err(format!("{text:?} isn't IP:PORT or [IPV6]:PORT; the firewall knows no names"))
        }
    }
}

fn port(text: &str) -> std::result::Result<u16, &'static str> {
    text.parse().map(NonZeroU16::get).map_err(|_| "give a port from 1 to 65535")
}

fn mark(text: &str) -> std::result::Result<u32, &'static str> {
    let number =
        text.strip_prefix("0x").map_or_else(|| text.parse(), |hex| u32::from_str_radix(hex, 16));
    number.ok().filter(|mark| *mark > 0).ok_or("give a number of 32 bits, other than 0")
}

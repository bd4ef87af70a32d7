//! A mesh of pods: their ports, their identities, and the table by which they find each other.

pub mod history;
pub mod policy;
pub mod table;

use qshield_pki::SubjectName;
use serde::{Deserialize, Serialize};

/// On loopback. The pod's firewall sends every outbound connection there.
pub const OUTBOUND_PORT: u16 = 15301;
/// Where sidecars reach each other. The firewall resets a connection to a service's own port at its first
/// packet, so a caller that doesn't know that the pod is meshed sends it no data.
pub const MESH_PORT: u16 = 15302;
/// The firewall sends the ports that still admit cleartext there.
pub const CLEARTEXT_PORT: u16 = 15303;
pub const ADMIN_PORT: u16 = 15304;
pub const PROBE_PORT: u16 = 15305;
pub const SIDECAR_PORTS: std::ops::RangeInclusive<u16> = OUTBOUND_PORT..=PROBE_PORT;

/// After the handshake, the client sends a port in two bytes. The server answers with one byte once it has
/// tried that port, so the client can still move to another pod.
pub const ALPN: &str = "qshield-mesh/1";

/// No invite can have a name under `qshield.internal`, so no other node can pass for a pod.
const ACCOUNTS: &str = ".sa.qshield.internal";

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct PodRef {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

/// The node whose replicas are the pods of a service account.
pub fn node_name(namespace: &str, account: &str) -> Result<String, String> {
    let name = format!("{account}.{namespace}{ACCOUNTS}");
    let is_exact = name.parse() == Ok(SubjectName::Dns(name.clone())) && !name.contains('*');
    if is_exact && service_account(&name) == Some((namespace, account)) {
        Ok(name)
    } else {
        Err(format!(
            "{name} can't be a certificate's DNS name; use a service account with a shorter name"
        ))
    }
}

/// The namespace and the account in a node's name. An account may have dots, and a namespace may not.
pub fn service_account(node_name: &str) -> Option<(&str, &str)> {
    let (account, namespace) = node_name.strip_suffix(ACCOUNTS)?.rsplit_once('.')?;
    Some((namespace, account))
}

pub fn spiffe_id(trust_domain: &str, node_name: &str) -> String {
    match service_account(node_name) {
        Some((namespace, account)) => {
            format!("spiffe://{trust_domain}/ns/{namespace}/sa/{account}")
        }
        None => format!("spiffe://{trust_domain}/{node_name}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_service_account_has_a_name_that_nothing_else_can_have() {
        let name = node_name("shop", "web.v2").unwrap();
        assert_eq!(spiffe_id("example.org", &name), "spiffe://example.org/ns/shop/sa/web.v2");
        assert!(crate::names::node_name(&name).unwrap_err().contains("reserved"));
        for (namespace, account) in [("v2.shop", "web"), ("shop", "*"), ("shop", &"a".repeat(64))] {
            assert!(node_name(namespace, account).is_err(), "{namespace} {account}");
        }
    }
}

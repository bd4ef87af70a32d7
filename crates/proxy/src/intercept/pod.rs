//! A pod's nftables table. It is made from numbers alone, and lasts as long as the pod.

use std::num::NonZeroU16;

use anyhow::{Context, Result};
use qshield_fleet::mesh::{ADMIN_PORT, CLEARTEXT_PORT, MESH_PORT, OUTBOUND_PORT, PROBE_PORT};

pub fn install_pod_rules(sidecar_uid: u32, cleartext_ports: &[NonZeroU16]) -> Result<()> {
    let admit =
        |port| format!("tcp dport {port} fib daddr type local redirect to :{CLEARTEXT_PORT}\n");
    let admitted = String::from_iter(cleartext_ports.iter().map(admit));
    let script = format!(
        r#"table inet qshield_mesh
delete table inet qshield_mesh
table inet qshield_mesh {{
	chain outbound {{
		type nat hook output priority -110; policy accept;
		oif "lo" return
		meta skuid {sidecar_uid} return
		meta l4proto tcp redirect to :{OUTBOUND_PORT}
	}}

	chain inbound {{
		type nat hook prerouting priority -110; policy accept;
		{admitted}
	}}

	# A packet that connection tracking rejects isn't redirected, and would leave in cleartext.
	chain leaving {{
		type filter hook output priority 0; policy accept;
		oif "lo" return
		meta skuid {sidecar_uid} return
		tcp flags & rst == 0 ct state invalid drop
	}}

	chain arriving {{
		type filter hook input priority 0; policy accept;
		iif "lo" return
		tcp dport {{ {MESH_PORT}, {ADMIN_PORT}, {PROBE_PORT} }} return
		tcp dport {CLEARTEXT_PORT} ct status dnat return
		tcp flags & (syn | ack) == syn reject with tcp reset
	}}
}}
"#
    );
    qshield_sys::run_nft(&script).context("can't install the pod's firewall rules")
}

//! The listeners of a pod's sidecar.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use qshield_fleet::mesh::{ADMIN_PORT, ALPN, CLEARTEXT_PORT, MESH_PORT, OUTBOUND_PORT};
use qshield_net::address::ListenAddress;
use qshield_tls::AllowedName;

use super::settings::{
    ClientTls, Forward, Limits, Listener, MeshRole, Mode, Process, Protocol, Route, ServerTls,
    Settings, Switched,
};

/// The kubelet stops a sidecar after the pod's other containers, so only their last bytes are left to send.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

impl Settings {
    /// `own_node` is the Kubernetes node that the pod runs on.
    pub fn for_pod(own_node: Arc<str>, allow: Vec<AllowedName>) -> Self {
        let any = every_address();
        let listener = |label: &str, ip: IpAddr, port, role, mode| Listener {
            label: Some(label.to_owned()),
            listen: ListenAddress::Tcp((ip, port).into()),
            intercepts: None,
            mesh: Some(role),
            protocol: Protocol::Tcp,
            accept_proxy: Vec::new(),
            resumption: true,
            // Without a sidecar, a program may stop reading for as long as it likes.
            limits: Limits { write_timeout: Some(Switched(None)), ..Limits::default() },
            mode,
        };
        let alpn = vec![ALPN.to_owned()];
        let connect = |tls| Mode::Connect {
            forward: Box::new(Forward { tls, ..Forward::default() }),
            public: false,
        };
        let outbound = |loopback| {
            let tls = ClientTls { alpn: alpn.clone(), ..ClientTls::default() };
            let role = MeshRole::Outbound { own_node: own_node.clone() };
            listener("outbound", loopback, OUTBOUND_PORT, role, connect(Some(tls)))
        };
        let tls = ServerTls { allow, alpn: alpn.clone(), ..ServerTls::default() };
        let serve = Mode::Serve(vec![Route { tls, ..Route::default() }]);
        let mut listeners = vec![
            listener("inbound", any, MESH_PORT, MeshRole::Inbound, serve),
            listener("cleartext", any, CLEARTEXT_PORT, MeshRole::Cleartext, connect(None)),
            outbound(Ipv4Addr::LOCALHOST.into()),
        ];
        listeners.extend(any.is_ipv6().then(|| outbound(Ipv6Addr::LOCALHOST.into())));
        let process = Process {
            admin: Some(ListenAddress::Tcp((any, ADMIN_PORT).into())),
            shutdown_timeout: Some(SHUTDOWN_TIMEOUT),
            ..Process::default()
        };
        Self { process, listeners, intercept: None }
    }
}

/// What to listen on for all of a pod's addresses, of both families if it has IPv6.
pub fn every_address() -> IpAddr {
    let own = qshield_sys::own_addresses().unwrap_or_default();
    match own.contains(&Ipv6Addr::LOCALHOST.into()) {
        true => Ipv6Addr::UNSPECIFIED.into(),
        false => Ipv4Addr::UNSPECIFIED.into(),
    }
}

//! What to do about a finding.

use std::net::SocketAddr;

use super::commands::GatewayCommands;
use crate::algorithms::{self, RSA_TRANSPORT, is_kyber_draft};
use crate::finding::{FileFinding, Kind, NetworkFinding, Source, Status, Transport};

impl FileFinding {
    pub(super) fn advice(&self) -> Option<String> {
        match &self.replacement {
            _ if self.kind == Kind::PrivateKey && self.removed_in.is_some() => {
                Some("Revoke this key, and make a new one.".to_owned())
            }
            Some(replacement) => Some(format!("Move to {replacement}.")),
            None if self.kind == Kind::Unread => {
                Some("Check it by hand, and then exclude it or add it to a baseline.".to_owned())
            }
            None => (self.status == Status::Unknown).then(|| "Check it by hand.".to_owned()),
        }
    }
}

impl NetworkFinding {
    /// Also sets its commands.
    pub(super) fn advise(&mut self) -> Vec<String> {
        let (mut advice, mut commands) = (Vec::new(), None);
        let can_be_probed = self.sni.is_some() || self.server.parse::<SocketAddr>().is_ok();
        let is_ssh = self.speaks("ssh");
        if self.sensitive.iter().any(|kind| {
            ["password", "token", "key", "cookie", "authorization"]
                .iter()
                .any(|part| kind.contains(part))
        }) {
            advice.push("Replace the credentials that crossed the network in the clear, once it is protected.");
        }
        if self.accepts_cleartext() {
            advice.push(match self.starttls.as_deref() {
                Some("postgres") => "Change each `host` line in pg_hba.conf to `hostssl`.",
                Some("smtp") => "Require STARTTLS, unless it is a public mail exchanger that must take any mail.",
                _ => "Require TLS in the server's settings.",
            });
        }
        match self.status {
            Status::Unknown if self.sources.contains(&Source::Hosts) => {
                advice.push("Check that the address, the port and the protocol are right, and scan it again.");
            }
            Status::Unknown if self.transport == Some(Transport::Udp) || !can_be_probed => advice.push("Check it by hand."),
            Status::Unknown => advice.push("Probe the server with `qshield scan hosts`, or capture a new connection to it."),
            Status::Classical if is_ssh => advice.push(
                "Run OpenSSH 9.9 or later at both ends, with mlkem768x25519-sha256 first in any KexAlgorithms line.",
            ),
            Status::Classical if self.speaks("wireguard") => {
                advice.push("Give each peer a PresharedKey that never crosses a classical connection.");
            }
            Status::Classical if self.speaks("ike") => advice.push(
                "Use IKEv2 with an additional ML-KEM key exchange at both ends: in strongSwan 6, add ke1_mlkem768 to the first proposal.",
            ),
            Status::Classical | Status::Cleartext if self.carries("ftp") => {
                advice.push("qshield can't carry FTP's data connections. Move it to SFTP, with OpenSSH 9.9 or later.");
            }
            Status::Classical | Status::Cleartext if self.transport == Some(Transport::Udp) => advice.push(
                "qshield carries only TCP. Move this to a stack that offers X25519MLKEM768, or into a post-quantum tunnel.",
            ),
            Status::Classical if self.supported.as_ref().is_some_and(|all| all.tolerates_large_hello == Some(false)) => {
                advice.push(
                    "Fix the path first: a post-quantum ClientHello didn't get through. Scan again from the server's own \
                     network, and then update the firewall or load balancer in between, or check its MTU.",
                );
            }
            Status::Classical | Status::Cleartext => {
                let mut supported = self.supported.iter().flat_map(|all| &all.key_exchanges);
                if supported.any(|name| algorithms::is_quantum_safe(name)) {
                    advice.push("It has a post-quantum group, but doesn't choose it. Put X25519MLKEM768 first in its groups.");
                } else if self.status == Status::Classical {
                    advice.push("Turn on TLS 1.3 and X25519MLKEM768 in the server (OpenSSL 3.5, Go 1.24), or put qshield in front.");
                } else {
                    advice.push("Put qshield in front of it, on its own host, and close its port to the network.");
                }
                commands = GatewayCommands::for_finding(self);
                advice.extend(commands.iter().flat_map(|all| &all.advice));
            }
            Status::QuantumSafe => {
                if self.key_exchange.as_deref().is_some_and(is_kyber_draft) {
                    advice.push("Move from the Kyber draft to X25519MLKEM768.");
                }
                if self.accepts_classical() {
                    advice.push("Once its clients are ready, turn off its classical key exchanges.");
                }
                if self.authentication == Status::Classical {
                    advice.push(match is_ssh {
                        true => "Add a post-quantum host key once both ends support one.",
                        false => "Move its chain to ML-DSA once its clients take that; `qshield ca` issues such chains.",
                    });
                }
            }
        }
        if self.weakness().is_some() {
            advice.insert(0, "Turn off what is weak today, before anything post-quantum.");
        }
        if self.key_exchange.as_deref() == Some(RSA_TRANSPORT) {
            advice.push("Turn off RSA key transport: one broken key opens every recorded session.");
        }
        (self.setup_commands, self.command, self.client_command) =
            commands.map(|all| (all.setup, Some(all.serve), Some(all.connect))).unwrap_or_default();
        advice.into_iter().map(str::to_owned).collect()
    }
}

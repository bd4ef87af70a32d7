//! Makes a finding from both ends of a TLS handshake.

use qshield_findings::algorithms::{self, PRE_SHARED, RSA_TRANSPORT};
use qshield_findings::{NO_HYBRID_OFFERED, NetworkFinding, Status};

use super::tls::HandshakeSummary;
use crate::wire::names::{self, SSL2};

pub(crate) fn tls_finding(
    protocol: &str,
    client: &HandshakeSummary,
    server: &HandshakeSummary,
) -> NetworkFinding {
    let mut finding =
        NetworkFinding { protocol: Some(protocol.to_owned()), ..NetworkFinding::default() };
    if let Some(client_hello) = &client.client_hello {
        let real = |codes: &[u16]| -> Vec<String> {
            codes
                .iter()
                .copied()
                .filter(|code| !names::is_grease(*code))
                .map(names::group)
                .collect()
        };
        (finding.sni, finding.client_key_shares) =
            (client_hello.sni.clone(), real(&client_hello.shares));
        let offers_hybrid =
            real(&client_hello.groups).iter().any(|name| algorithms::is_quantum_safe(name));
        let chose_classical = server.server_hello.is_some_and(|server_hello| {
            server_hello.group.is_none_or(|code| algorithms::is_classical(&names::group(code)))
        });
        match (offers_hybrid, chose_classical) {
            (true, true) => {
                finding.note("a client offered a post-quantum group, and the server passed it over")
            }
            (false, _) if !client_hello.groups.is_empty() || chose_classical => {
                finding.note(NO_HYBRID_OFFERED)
            }
            _ => {}
        }
    }
    let Some(server_hello) = server.server_hello else {
        finding.reason = Some(match server.alert {
            Some(code) => {
                format!("the server refused the handshake with {}", names::alert(code))
            }
            None if server.is_malformed => "the server's answer wasn't TLS".to_owned(),
            None => "the server's answer wasn't seen".to_owned(),
        });
        return finding;
    };
    let is_legacy = names::is_legacy(server_hello.version);
    finding.version = Some(names::version(server_hello.version));
    finding.cipher = server_hello.cipher.map(names::cipher);
    finding.hello_retry = Some(server.was_retry);
    if is_legacy {
        let by_suite = || server_hello.cipher.and_then(names::exchange_of_suite);
        let kind = if server_hello.version == SSL2 { Some(RSA_TRANSPORT) } else { by_suite() };
        finding.key_exchange = server.exchange.clone().or(kind.map(str::to_owned));
        finding.resumed =
            (server.has_keys || server.has_hello_done).then_some(!server.has_hello_done);
        finding.signature = server.scheme.map(names::signature_scheme);
        finding.authentication =
            if kind == Some(PRE_SHARED) { Status::Unknown } else { Status::Classical };
    } else {
        let pre_shared = server_hello.takes_ticket.then(|| PRE_SHARED.to_owned());
        finding.key_exchange = server_hello.group.map(names::group).or(pre_shared);
        finding.resumed = Some(server_hello.takes_ticket).filter(|_| !server_hello.is_retry);
        finding.reason =
            finding.key_exchange.is_none().then(|| "the server named no group".to_owned());
    }
    finding.classify_exchange(is_legacy);
    finding
}

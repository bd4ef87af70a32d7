//! From what two ends said in TLS to a finding.

use qshield_findings::algorithms::{self, PRE_SHARED, RSA_TRANSPORT};
use qshield_findings::{NetworkFinding, Status, UNABLE_CLIENT};

use super::tls::Said;
use crate::wire::names::{self, SSL2};

pub(crate) fn tls_finding(protocol: &str, client: &Said, server: &Said) -> NetworkFinding {
    let mut finding =
        NetworkFinding { protocol: Some(protocol.to_owned()), ..NetworkFinding::default() };
    if let Some(offer) = &client.offer {
        let real = |codes: &[u16]| -> Vec<String> {
            codes
                .iter()
                .copied()
                .filter(|code| !names::is_grease(*code))
                .map(names::group)
                .collect()
        };
        (finding.sni, finding.client_key_shares) = (offer.sni.clone(), real(&offer.shares));
        let is_able = real(&offer.groups)
            .iter()
            .any(|name| algorithms::exchange_status(name) == Status::QuantumSafe);
        let is_spurned = server.choice.is_some_and(|choice| {
            choice.group.is_none_or(|code| {
                algorithms::exchange_status(&names::group(code)) == Status::Classical
            })
        });
        match (is_able, is_spurned) {
            (true, true) => {
                finding.note("a client offered a post-quantum group, and the server passed it over")
            }
            (false, _) if !offer.groups.is_empty() || is_spurned => finding.note(UNABLE_CLIENT),
            _ => {}
        }
    }
    let Some(choice) = server.choice else {
        finding.reason = Some(match server.alert {
            Some(code) => {
                format!("the server refused the handshake with {}", names::alert(code))
            }
            None if server.is_garbled => "the server's answer wasn't TLS".to_owned(),
            None => "the server's answer wasn't seen".to_owned(),
        });
        return finding;
    };
    let is_legacy = names::is_legacy(choice.version);
    finding.version = Some(names::version(choice.version));
    finding.cipher = choice.cipher.map(names::cipher);
    finding.hello_retry = Some(server.was_retry);
    if is_legacy {
        let by_suite = || choice.cipher.and_then(names::exchange_of_suite);
        let kind = if choice.version == SSL2 { Some(RSA_TRANSPORT) } else { by_suite() };
        finding.key_exchange = server.exchange.clone().or(kind.map(str::to_owned));
        finding.resumed =
            (server.has_keys || server.has_hello_done).then_some(!server.has_hello_done);
        finding.signature = server.scheme.map(names::signature_scheme);
        finding.authentication =
            if kind == Some(PRE_SHARED) { Status::Unknown } else { Status::Classical };
    } else {
        let pre_shared = choice.takes_ticket.then(|| PRE_SHARED.to_owned());
        finding.key_exchange = choice.group.map(names::group).or(pre_shared);
        finding.resumed = Some(choice.takes_ticket).filter(|_| !choice.is_retry);
        finding.reason =
            finding.key_exchange.is_none().then(|| "the server named no group".to_owned());
    }
    finding.judge_exchange(is_legacy);
    finding
}

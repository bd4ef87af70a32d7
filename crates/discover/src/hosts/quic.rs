//! Probing a QUIC server with Initial packets, which carry both hellos. Its certificates come later, encrypted.

use qshield_findings::{NetworkFinding, Support, algorithms};

use super::hello::{ProbeHello, random};
use super::probe::{ProbeError, Prober};
use super::udp::UdpProbe;
use crate::wire::names;
use crate::wire::quic::{Quic, client_initials, retry};
use crate::wire::tls::HandshakeSummary;
use crate::wire::tls_finding::tls_finding;

const MAX_GROUPS: usize = 32;
/// QUIC's error codes from here on are TLS alerts.
const FIRST_ALERT: u64 = 0x100;

pub(super) async fn examine(prober: &Prober) -> Result<NetworkFinding, ProbeError> {
    let first = match send(prober, &ProbeHello::modern()).await {
        Err(ProbeError::Alert(_)) => send(prober, &ProbeHello::tls13()).await?,
        other => other?,
    };
    let mut finding = tls_finding("quic", &HandshakeSummary::default(), &first);
    (finding.sni, finding.resumed) = (prober.sni.clone(), None);
    let (mut hello, mut support) = (ProbeHello::tls13(), Support::default());
    while support.key_exchanges.len() < MAX_GROUPS {
        let answer = send(prober, &hello).await;
        support.complete = matches!(answer, Err(ProbeError::Alert(_)));
        let chosen = answer.ok().and_then(|summary| summary.server_hello?.group);
        let Some(group) = chosen.filter(|group| hello.groups.contains(group)) else { break };
        hello.groups.retain(|other| *other != group);
        support.key_exchanges.push(names::group(group));
    }
    // A server may refuse a hello with no key share, so its first choice counts too.
    support
        .key_exchanges
        .extend(finding.key_exchange.clone().filter(|one| !support.key_exchanges.contains(one)));
    let takes_classical = support.key_exchanges.iter().any(|name| algorithms::is_classical(name));
    support.accepts_classical = (takes_classical || support.complete).then_some(takes_classical);
    support.versions.extend(finding.version.clone());
    support.ciphers.extend(finding.cipher.clone());
    Ok(NetworkFinding { supported: Some(support.into()), ..finding })
}

async fn send(prober: &Prober, hello: &ProbeHello) -> Result<HandshakeSummary, ProbeError> {
    let (probe, ids) = (UdpProbe::open(prober).await?, random());
    let (own_id, mut destination, mut token) = (&ids[..8], ids[8..16].to_vec(), Vec::new());
    let hello = hello.for_quic(prober.sni.as_deref(), own_id);
    // A server may first send a token, to check our address.
    for attempt in 0..2 {
        let (request, mut quic) =
            (client_initials(&hello, [&destination, own_id], &token, attempt), Quic::default());
        request.iter().for_each(|datagram| quic.add(0, datagram));
        let answer = probe.ask(&request, |datagram| {
            quic.add(1, datagram);
            let [_, summary] = quic.summary();
            match (summary.server_hello, quic.close_code) {
                (Some(_), _) => Some(Ok(Ok(summary))),
                (None, Some(code)) => {
                    Some(Ok(Err(ProbeError::Alert(code.saturating_sub(FIRST_ALERT) as u8))))
                }
                (None, None) => retry(datagram).filter(|_| attempt == 0).map(Err),
            }
        });
        match answer.await? {
            Ok(result) => return result,
            Err(again) => (destination, token) = again,
        }
    }
    Err(ProbeError::OverLimit)
}

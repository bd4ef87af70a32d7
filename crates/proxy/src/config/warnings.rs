//! Settings that work, and may not do what the operator expects.

use qshield_net::address::{ListenAddress, UpstreamAddress};
use qshield_pki::CertifiedKey;
use qshield_tls::matches_dns;

use super::http::Http;
use super::settings::{Forward, Mode, Protocol, Settings};

pub(crate) fn about_settings(settings: &Settings) -> Vec<String> {
    let mut warnings = Vec::new();
    // The kubelet probes a pod from outside.
    let is_pod = settings.listeners.iter().any(|listener| listener.mesh.is_some());
    if let Some(admin) =
        settings.process.admin.as_ref().filter(|admin| !(admin.is_local() || is_pod))
    {
        warnings.push(format!("the admin listener {admin} is open to other hosts, without TLS"));
    }
    for listener in &settings.listeners {
        match (&listener.mode, &listener.listen) {
            (Mode::Connect { .. }, listen @ ListenAddress::Unix(_)) => {
                warnings.push(no_reset(listen))
            }
            (Mode::Serve(routes), listen) if listener.protocol == Protocol::Http => {
                let found = routes.iter().filter_map(|route| about_http(&route.http));
                warnings.extend(found.map(|problem| format!("{listen} has {problem}")));
            }
            _ => {}
        }
        for forward in listener.forwards() {
            warnings.extend(forward.to.iter().filter_map(|to| about_upstream(forward, to)));
        }
    }
    warnings
}

fn about_http(http: &Http) -> Option<&'static str> {
    if http.rules.is_empty() {
        Some(
            "a route with no rule, which denies every request; add a `rule` table, such as rule = { public = true, methods = \"*\", paths = \"/**\" } for anyone",
        )
    } else if http.quotas.iter().any(|quota| quota.rate.is_none()) {
        Some(
            "a limit with no `rate`; a client that cancels its requests can start work past `concurrent`",
        )
    } else {
        None
    }
}

fn about_upstream(forward: &Forward, to: &UpstreamAddress) -> Option<String> {
    match (&forward.tls, to) {
        (None, UpstreamAddress::Unix(_)) => Some(no_reset(to)),
        _ if to.is_local() => None,
        (None, _) => Some(format!(
            "traffic to {to} may leave this host in cleartext; run qshield beside the service, or \
             use TLS to the upstream"
        )),
        (Some(_), _) => forward.send_proxy.then(|| {
            format!(
                "the PROXY header for {to} comes before TLS, so it may leave this host in cleartext"
            )
        }),
    }
}

fn no_reset(socket: impl std::fmt::Display) -> String {
    format!(
        "{socket} can't be reset, so its program may take a broken stream for a finished one; use \
         loopback TCP if the protocol doesn't mark its own end"
    )
}

/// Where two chains share a name, a client that names no CA gets the first whose algorithm it knows.
pub(crate) fn about_rival_chains(chains: &[&CertifiedKey]) -> Vec<String> {
    let mut warnings = Vec::new();
    for (index, first) in chains.iter().enumerate() {
        for second in &chains[index + 1..] {
            let theirs = second.leaf().names();
            let is_shared = |ours: &String| {
                theirs.iter().any(|name| matches_dns(name, ours) || matches_dns(ours, name))
            };
            let Some(name) = first.leaf().names().into_iter().find(is_shared) else { continue };
            let (one, other) = (first.origin(), second.origin());
            let is_classical_first = !first.key().algorithm().is_quantum_safe()
                && second.key().algorithm().is_quantum_safe();
            let (root, other_root) = (first.root_name(), second.root_name());
            if root != other_root && !is_classical_first {
                warnings.push(format!(
                    "{one} and {other} both serve {name} but have different roots (\"{root}\", \"{other_root}\"); \
                     browsers and curl don't say which they trust, and get {one} if they know its algorithm, so \
                     list first the chain that all of them trust"
                ));
            } else if root == other_root && is_classical_first {
                warnings.push(format!(
                    "{one} comes before {other} and has the same root, so most clients get the classical one for \
                     {name}; list the post-quantum chain first"
                ));
            }
        }
    }
    warnings
}

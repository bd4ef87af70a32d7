//! From pods, Services and EndpointSlices to the table that sidecars go by.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use qshield_fleet::mesh::table::{Entry, Key, Place, Table};

use super::objects::{EndpointSummary, PodSummary, ServiceSummary, SliceSummary};
use super::watch::Objects;

/// For Services, which take an entry for each pair of a port and an endpoint. A sidecar holds them all.
pub(super) const MAX_ENTRIES: usize = 200_000;
pub(super) const MAX_ENTRIES_PER_NAMESPACE: usize = 50_000;

struct Backend<'a> {
    endpoint: &'a EndpointSummary,
    place: Place,
    identity: Option<Arc<str>>,
}

/// Also gives the Services that didn't fit, as `NAMESPACE/NAME`.
pub(super) fn build(
    pods: &Objects<PodSummary>,
    services: &Objects<ServiceSummary>,
    slices: &Objects<SliceSummary>,
) -> (Table, BTreeSet<String>) {
    let owners = owners(pods, |_| true);
    let meshed = owners.iter().filter(|(_, pod)| pod.identity.is_some());
    let mut entries = Vec::from_iter(meshed.map(|(ip, pod)| {
        (Key::Pod(*ip), Entry { identity: pod.identity.clone(), ..Entry::default() })
    }));
    let mut by_service = HashMap::<_, Vec<_>>::new();
    for slice in slices.values().filter(|slice| !slice.endpoints.is_empty()) {
        by_service.entry(&slice.service).or_default().push(slice);
    }
    let at_address = |endpoint: &EndpointSummary| owners.get(&endpoint.address)?.identity.as_ref();
    let by_uid =
        |endpoint: &EndpointSummary| pods.get(endpoint.pod_uid.as_ref()?)?.identity.as_ref();
    // By UID first, since the address may already be another pod's. But no UID takes TLS from an address.
    let identity = |endpoint: &EndpointSummary| by_uid(endpoint).or_else(|| at_address(endpoint));
    // The two watches run apart, so a pod that isn't known is left out, and not taken for one that has no sidecar.
    let is_known = |endpoint: &EndpointSummary| {
        endpoint.pod_uid.as_ref().is_none_or(|uid| pods.contains_key(uid))
    };

    let mut wanted = Vec::from_iter(services.values().filter_map(|service| {
        let slices = by_service.get(&service.name).filter(|_| !service.addresses.is_empty())?;
        let endpoints = || slices.iter().flat_map(|slice| &slice.endpoints);
        let size = service.ports.len() * (service.addresses.len() + endpoints().count());
        endpoints().any(|one| identity(one).is_some()).then_some((size, service, slices))
    }));
    // The smallest first, so that a huge Service displaces no ordinary one.
    wanted.sort_by_key(|&(size, service, _)| (size, &service.name));
    let (mut total, mut by_namespace, mut left_out) = (0, HashMap::new(), BTreeSet::new());
    for (size, service, slices) in wanted {
        let (namespace, name) = &service.name;
        let used = by_namespace.entry(namespace).or_insert(0);
        if *used + size > MAX_ENTRIES_PER_NAMESPACE || total + size > MAX_ENTRIES {
            entries
                .extend(service.addresses.iter().map(|ip| (Key::LeftOut(*ip), Entry::default())));
            left_out.insert(format!("{namespace}/{name}"));
            continue;
        }
        (*used, total) = (*used + size, total + size);
        for (address, (name, port)) in service
            .addresses
            .iter()
            .flat_map(|ip| service.ports.iter().map(move |port| (*ip, port)))
        {
            let mut backends = Vec::new();
            for slice in slices {
                let Some(target) = slice.ports.get(name) else { continue };
                let endpoints =
                    slice.endpoints.iter().filter(|one| one.address.is_ipv4() == address.is_ipv4());
                backends.extend(endpoints.map(|endpoint| Backend {
                    endpoint,
                    place: (endpoint.address, *target),
                    identity: identity(endpoint).cloned(),
                }));
            }
            if backends.iter().any(|one| one.identity.is_some()) {
                backends.retain(|one| is_known(one.endpoint));
                entries.extend(service_entries(service, (address, *port), &backends));
            }
        }
    }
    (Table(entries.into_iter().collect()), left_out)
}

/// If two pods have an address, one has gone and the API server has yet to hear of it.
pub(super) fn owners(
    pods: &Objects<PodSummary>,
    is_wanted: impl Fn(IpAddr) -> bool,
) -> HashMap<IpAddr, &PodSummary> {
    let rank = |pod: &PodSummary| (!pod.is_terminating, pod.created, pod.identity.clone());
    let mut owners = HashMap::new();
    for pod in pods.values() {
        for ip in pod.addresses.iter().filter(|ip| is_wanted(**ip)) {
            let owner = owners.entry(*ip).or_insert(pod);
            if rank(pod) > rank(owner) {
                *owner = pod;
            }
        }
    }
    owners
}

/// The endpoints are those that kube-proxy would use.
fn service_entries(
    service: &ServiceSummary,
    place: Place,
    backends: &[Backend<'_>],
) -> Vec<(Key, Entry)> {
    let only_from = |one: &Backend<'_>| {
        service.is_node_local.then(|| one.endpoint.node.clone().unwrap_or_default())
    };
    let ready = backends.iter().filter(|one| one.endpoint.is_ready);
    let served = std::collections::HashSet::<_>::from_iter(ready.map(only_from));
    let used = backends.iter().filter(|one| {
        one.endpoint.is_ready || (one.endpoint.is_last_resort && !served.contains(&only_from(one)))
    });
    let entry = |one: &Backend<'_>| Entry {
        identity: one.identity.clone(),
        only_from: only_from(one),
        is_sticky: false,
    };
    let own =
        (Key::Service(place, None), Entry { is_sticky: service.is_sticky, ..Entry::default() });
    used.map(|one| (Key::Service(place, Some(one.place)), entry(one))).chain([own]).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn pod(account: &str, ip: &str, changes: &[(&str, &str, Value)]) -> (String, PodSummary) {
        let mut pod = json!({
            "metadata": { "namespace": "shop", "name": account },
            "spec": { "serviceAccountName": account, "initContainers": [{ "name": "qshield-sidecar" }] },
            "status": { "podIPs": [{ "ip": ip }] },
        });
        changes.iter().for_each(|(part, key, value)| pod[part][key] = value.clone());
        (account.to_owned(), PodSummary::of(from_value(pod).unwrap()))
    }

    fn endpoint(uid: &str, ip: &str, conditions: Value) -> Value {
        let target = json!({ "kind": "Pod", "uid": uid });
        json!({ "addresses": [ip], "conditions": conditions, "targetRef": target, "nodeName": uid })
    }

    /// Where a connection from the node `b` goes, each with the account that must answer.
    fn routes(
        pods: Vec<(String, PodSummary)>,
        traffic: &str,
        endpoints: &[Value],
        dialled: &str,
    ) -> Vec<String> {
        let service = json!({
            "metadata": { "namespace": "shop", "name": "web" },
            "spec": {
                "clusterIPs": ["10.9.0.1"], "internalTrafficPolicy": traffic,
                "ports": [{ "name": "http", "port": 80 }, { "name": "dns", "port": 53, "protocol": "UDP" }],
            },
        });
        let slice = json!({
            "metadata": { "namespace": "shop", "labels": { "kubernetes.io/service-name": "web" } },
            "addressType": "IPv4", "endpoints": endpoints,
            "ports": [{ "name": "dns", "port": 5353, "protocol": "UDP" }, { "name": "http", "port": 8080 }],
        });
        let (table, _) = build(
            &pods.into_iter().collect(),
            &[(String::new(), ServiceSummary::of(from_value(service).unwrap()))].into(),
            &[(String::new(), SliceSummary::of(from_value(slice).unwrap()))].into(),
        );
        let all = table.destination(dialled.parse().unwrap(), "b").endpoints.into_iter();
        let account = |name: &str| name.split('.').next().unwrap().to_owned();
        all.map(|one| {
            format!("{} {}", one.address, account(one.identity.as_deref().unwrap_or("-")))
        })
        .collect()
    }

    #[test]
    fn a_service_leads_to_the_endpoints_that_kube_proxy_would_use() {
        let pods = || vec![pod("a", "10.0.0.1", &[]), pod("b", "10.0.0.2", &[])];
        let (ready, starting) = (json!({}), json!({ "ready": false, "serving": false }));
        let leaving = json!({ "ready": false, "serving": true, "terminating": true });
        for (a, b, traffic, expected) in [
            (&ready, &ready, "Cluster", &["10.0.0.1:8080 a", "10.0.0.2:8080 b"][..]),
            (&ready, &leaving, "Cluster", &["10.0.0.1:8080 a"]),
            (&starting, &leaving, "Cluster", &["10.0.0.2:8080 b"]),
            (&starting, &starting, "Cluster", &[]),
            (&ready, &leaving, "Local", &["10.0.0.2:8080 b"]),
        ] {
            let endpoints =
                [endpoint("a", "10.0.0.1", a.clone()), endpoint("b", "10.0.0.2", b.clone())];
            assert_eq!(routes(pods(), traffic, &endpoints, "10.9.0.1:80"), expected);
            assert_eq!(routes(pods(), traffic, &endpoints, "10.9.0.1:53"), ["10.9.0.1:53 -"]);
        }
    }

    #[test]
    fn a_reused_address_is_the_new_pods_but_not_in_the_old_pods_service() {
        let newer = [("metadata", "creationTimestamp", json!("2030-01-01T00:00:00Z"))];
        let pods = || vec![pod("a", "10.0.0.1", &[]), pod("b", "10.0.0.1", &newer)];
        let endpoints =
            [endpoint("a", "10.0.0.1", json!({})), endpoint("unknown", "10.0.0.3", json!({}))];
        assert_eq!(routes(pods(), "Cluster", &endpoints, "10.0.0.1:1"), ["10.0.0.1:1 b"]);
        assert_eq!(routes(pods(), "Cluster", &endpoints, "10.9.0.1:80"), ["10.0.0.1:8080 a"]);
    }

    #[test]
    fn only_a_running_pod_with_its_own_network_and_a_sidecar_is_meshed() {
        for change in [
            ("status", "phase", json!("Succeeded")),
            ("spec", "hostNetwork", json!(true)),
            ("spec", "initContainers", json!([])),
        ] {
            let pods = vec![pod("a", "10.0.0.1", &[change])];
            assert_eq!(routes(pods, "Cluster", &[], "10.0.0.1:1"), ["10.0.0.1:1 -"]);
        }
    }

    #[test]
    fn no_uid_leads_to_a_meshed_address_in_cleartext() {
        let plain = [("spec", "initContainers", json!([]))];
        for (uid, expected) in [("plain", &["10.0.0.1:8080 a"][..]), ("unknown", &[])] {
            let pods = vec![pod("a", "10.0.0.1", &[]), pod("plain", "10.0.0.2", &plain)];
            let endpoints = [endpoint(uid, "10.0.0.1", json!({}))];
            assert_eq!(routes(pods, "Cluster", &endpoints, "10.9.0.1:80"), expected);
        }
    }

    #[test]
    fn a_slice_of_names_has_no_endpoints() {
        let slice = json!({ "addressType": "FQDN", "endpoints": [{ "addresses": ["127.0.0.1"] }] });
        assert!(SliceSummary::of(from_value(slice).unwrap()).endpoints.is_empty());
    }

    #[test]
    fn a_service_past_the_limits_is_unreachable_and_displaces_no_smaller_one() {
        let (mut services, mut slices) = (Objects::new(), Objects::new());
        // Each port takes 100 entries.
        let all = [("a", 1), ("a", 500), ("b", 500), ("c", 500), ("d", 500), ("e", 500), ("f", 2)];
        for (host, (namespace, ports)) in all.into_iter().enumerate() {
            let name = format!("s{host}");
            let ports = Value::from_iter(
                (1..=ports).map(|port| json!({ "name": port.to_string(), "port": port })),
            );
            let labels = json!({ "kubernetes.io/service-name": name });
            let metadata = json!({ "namespace": namespace, "name": name, "labels": labels });
            let spec = json!({ "clusterIPs": [format!("10.9.0.{host}")], "ports": ports });
            let service = json!({ "metadata": metadata, "spec": spec });
            let endpoints = Value::from_iter(
                (1..100).map(|host| endpoint("a", &format!("10.0.0.{host}"), json!({}))),
            );
            let slice = json!({ "metadata": metadata, "addressType": "IPv4", "ports": ports, "endpoints": endpoints });
            services.insert(name.clone(), ServiceSummary::of(from_value(service).unwrap()));
            slices.insert(name, SliceSummary::of(from_value(slice).unwrap()));
        }
        let (table, left_out) = build(&[pod("a", "10.0.0.1", &[])].into(), &services, &slices);
        assert_eq!(Vec::from_iter(left_out), ["a/s1", "e/s5"]);
        let count = |host| table.destination(([10, 9, 0, host], 1).into(), "").endpoints.len();
        assert_eq!([0, 1, 2, 3, 4, 5, 6].map(count), [99, 0, 99, 99, 99, 0, 99]);
    }
}

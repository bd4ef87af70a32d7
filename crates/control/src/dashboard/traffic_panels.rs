//! The panels on what was negotiated.

use std::cmp::Reverse;

use maud::{Markup, html};
use qshield_crypto::algorithm;
use qshield_fleet::api::{ServiceTraffic, TenantTraffic, Totals};
use qshield_fleet::clock::DAY;
use qshield_fleet::node::usage::CLEARTEXT;

use super::chart::{self, MEASURES};
use super::data::{Excerpt, PageData};
use super::parts::Column::{Figure, Text};
use super::parts::{Tone, badge, count, counted, duration, name, panel, share, table, time};
use super::usage::{self, Breakdown, MAX_NAMES};
use super::view::View;
use crate::store::peers;

const NO_TRAFFIC: &str = "No traffic was observed in this period.";

pub(super) fn over_time(view: &View, data: &PageData) -> Markup {
    let whole = &data.usage.whole;
    let note = format!(
        "In steps of {}, with {}, {} and {} in all.",
        duration(data.timeline.step),
        counted(whole.failures, "failure"),
        counted(whole.timeouts, "timeout"),
        counted(whole.downgrades, "downgrade")
    );
    let marks = [("rollout", "Rollout"), ("blank", "Nothing observed")];
    let body = html! {
        ul.legend { @for (class, title) in MEASURES.into_iter().chain(marks) { li { (chart::sample(class)) (title) } } }
        div.scroll { (chart::over_time(data, view.period)) }
    };
    panel("over-time", "Quantum-safe share of connections", &note, body)
}

pub(super) fn tenants(view: &View, data: &PageData) -> Markup {
    let all = &data.usage.tenants;
    let rows = all.by_name.iter().map(|(tenant, trend)| ServiceTraffic {
        service: String::new(),
        tenant: tenant.clone(),
        totals: trend.totals,
        negotiated: Vec::new(),
    });
    let mut tenants = data.targets.compare(&rows.collect::<Vec<_>>());
    // A target is for all of a tenant's traffic, so one service's part can't meet or miss it.
    let is_judged = view.service.is_none();
    tenants.retain(|one| {
        view.has_tenant(&one.tenant) && (is_judged || all.by_name.contains_key(&one.tenant))
    });
    tenants.sort_by_key(|one| (verdict(one).0, worst_first(&one.totals)));

    let mut columns = vec![Text("Tenant"), Text("Over time")];
    columns.extend([Figure("Connections"), Figure("Key exchange"), Figure("Authentication")]);
    columns.extend([Figure("Targets"), Text("Standing")].into_iter().filter(|_| is_judged));
    let list = table(&columns, &Excerpt::of_all(tenants), NO_TRAFFIC, |tenant_traffic| {
        let TenantTraffic { tenant, totals, key_exchange, authentication } = tenant_traffic;
        let (link, (tone, words)) =
            (view.link(|view| view.tenant = Some(tenant.clone())), verdict(tenant_traffic));
        html! {
            (leading_cells(all, tenant, &link, totals))
            @if is_judged {
                td.figure { (key_exchange.target) "% / " (authentication.target) "%" }
                td { (badge(tone, words)) }
            }
        }
    });
    let note = "Quantum-safe shares, against the targets for key exchange and authentication.";
    let note = if is_judged { note } else { "Quantum-safe shares at this service." };
    panel("tenants", "By tenant", note, html! { (list) (overflow(all)) })
}

pub(super) fn services(view: &View, data: &PageData) -> Markup {
    let all = &data.usage.services;
    let mut rows: Vec<_> = all.by_name.iter().map(|(name, trend)| (name, &trend.totals)).collect();
    rows.sort_by_key(|(_, totals)| worst_first(totals));
    let columns = [
        Text("Service"),
        Text("Over time"),
        Figure("Connections"),
        Figure("Key exchange"),
        Figure("Authentication"),
        Figure("Failures"),
        Figure("Timeouts"),
        Figure("Downgrades"),
    ];
    let list = table(&columns, &Excerpt::of_all(rows), NO_TRAFFIC, |&(service, totals)| {
        let link = view.link(|view| view.service = Some(service.clone()));
        html! {
            (leading_cells(all, service, &link, totals))
            @for number in [totals.failures, totals.timeouts, totals.downgrades] {
                td.figure.faint[number == 0] { (count(number)) }
            }
        }
    });
    let note = "Quantum-safe shares, the lowest first.";
    panel("services", "By service", note, html! { (list) (overflow(all)) })
}

pub(super) fn classical(data: &PageData) -> Markup {
    let columns = [
        Text("Peer"),
        Text("Node and listener"),
        Text("Asked for"),
        Text("Key exchange"),
        Text("Authentication"),
        Figure("Connections"),
        Text("Last seen"),
    ];
    let tone = |is_safe| if is_safe { Tone::Good } else { Tone::Bad };
    let list = table(&columns, &data.classical, "No classical peer is on record.", |peer| {
        let is_safe = peer.quantum_safe_authentication;
        let authentication = match is_safe {
            true => "quantum-safe",
            false if peer.key_exchange == CLEARTEXT => "none",
            false => "classical",
        };
        html! {
            th scope="row" { (name(&peer.peer)) " " small { (peer.side) } }
            td { (name(&peer.node)) " " small { (name(&peer.listener)) } }
            td { @if let Some(sni) = &peer.sni { (name(sni)) } @else { span.faint { "no name" } } }
            td { (badge(tone(peer.quantum_safe_key_exchange), name(&peer.key_exchange))) }
            td { (badge(tone(is_safe), authentication)) }
            td.figure { (count(peer.connections)) }
            td { (time(&peer.last_seen)) }
        }
    });
    let note = format!(
        "Peers admitted in this period with a classical key exchange or certificate, or in cleartext, the busiest first. \
         Each is counted since it was first seen, and forgotten after {} days of silence.",
        peers::CLASSICAL_KEPT / DAY
    );
    panel("classical", "Who is still classical", &note, list)
}

pub(super) fn algorithms(data: &PageData) -> Markup {
    let mut rows: Vec<_> = data.usage.algorithms.iter().collect();
    rows.sort_by_key(|(_, connections)| Reverse(**connections));
    let columns = [Text("Key exchange"), Text("Server's signature"), Figure("Connections")];
    let list = table(&columns, &Excerpt::of_all(rows), NO_TRAFFIC, |(pair, connections)| {
        html! {
            @for used in [&pair.0, &pair.1] {
                td { (badge(judge(used), used)) }
            }
            td.figure { (count(connections)) }
        }
    });
    panel("algorithms", "Algorithms used", "A tick marks one that is quantum-safe.", list)
}

fn judge(name: &str) -> Tone {
    match algorithm::by_name(name) {
        Some(known) if known.is_quantum_safe() => Tone::Good,
        Some(_) => Tone::Bad,
        None if name == CLEARTEXT => Tone::Bad,
        None => Tone::Unknown,
    }
}

fn leading_cells(all: &Breakdown, title: &str, link: &str, totals: &Totals) -> Markup {
    let shares = usage::shares(totals);
    html! {
        th scope="row" { a href=(link) { (name(title)) } }
        td.trend { (chart::small(all.by_name.get(title).map_or(&[], |trend| &trend.shares))) }
        td.figure { (count(totals.connections)) }
        @for measure in 0..MEASURES.len() {
            td.figure.faint[shares.is_none()] { (share(shares.map(|both| both[measure]))) }
        }
    }
}

fn overflow(all: &Breakdown) -> Markup {
    html! {
        @if all.has_overflowed {
            p.more { "Only the first " (count(MAX_NAMES)) " names in the period were compared; there are more." }
        }
    }
}

fn worst_first(totals: &Totals) -> impl Ord + use<> {
    (totals.shares(), Reverse(totals.connections))
}

fn verdict(tenant_traffic: &TenantTraffic) -> (Tone, &'static str) {
    match (tenant_traffic.key_exchange.met, tenant_traffic.authentication.met) {
        (Some(true), Some(true)) => (Tone::Good, "Met"),
        (Some(false), Some(false)) => (Tone::Bad, "Missed both"),
        (Some(false), _) => (Tone::Bad, "Missed key exchange"),
        (_, Some(false)) => (Tone::Bad, "Missed authentication"),
        _ => (Tone::Unknown, "Unknown"),
    }
}

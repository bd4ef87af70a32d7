//! The panels on what scans have found.

use maud::{Markup, html};
use qshield_findings::{Found, Risk};
use qshield_fleet::api::FlowState;

use super::data::PageData;
use super::parts::Column::{Figure, Text};
use super::parts::{Tone, badge, count, name, panel, table, time};
use super::view::View;

pub(super) fn by_tenant(view: &View, data: &PageData) -> Markup {
    let figures = ["Findings", "Critical", "Cleartext", "Classical", "Unknown", "Quantum-safe"];
    let columns: Vec<_> = [Text("Tenant")].into_iter().chain(figures.map(Figure)).collect();
    let empty = "No scan has been sent. Add --send to a qshield scan.";
    let list = table(&columns, &data.inventory, empty, |one| {
        html! {
            th scope="row" { a href=(view.link(|view| view.tenant = Some(one.tenant.clone()))) { (name(&one.tenant)) } }
            @for figure in [one.findings, one.critical, one.cleartext, one.classical, one.unknown, one.quantum_safe] {
                td.figure { (count(figure)) }
            }
        }
    });
    panel(
        "inventory",
        "Inventory by tenant",
        "What scans have found, on this fleet or not, whatever the period.",
        list,
    )
}

pub(super) fn flows(data: &PageData) -> Markup {
    if data.flows.rows.is_empty() {
        return html! {};
    }
    let columns = ["Address", "State", "Client", "Server", "Flagged for", "Next step"].map(Text);
    let list = table(&columns, &data.flows, "", |one| {
        let (tone, state, command) = match one.state {
            FlowState::Unconfirmed => (Tone::Bad, "unconfirmed", None),
            FlowState::Proposed => (Tone::Bad, "proposed", Some("protect")),
            FlowState::Protecting => (Tone::Doubtful, "protecting", None),
            FlowState::Undoing => (Tone::Doubtful, "undoing", None),
            FlowState::Undone => (Tone::Doubtful, "undone", Some("protect")),
            FlowState::Protected => (Tone::Good, "protected", None),
        };
        html! {
            th scope="row" { (one.flow.address) }
            td { (badge(tone, state)) }
            td { (name(&one.flow.client)) }
            td { (name(&one.flow.server)) }
            td { (name(one.finding.reason.as_deref().unwrap_or_default())) }
            td {
                @if let Some(problem) = &one.problem { (name(problem)) }
                @else if let Some(command) = &one.command { code { (command) } }
                @else if let Some(command) = command { code { "qshield control " (command) " " (one.id) } }
            }
        }
    });
    let note = "Critical flows that sidecars can protect, with no change to either program.";
    panel("flows", "Flows between nodes", note, list)
}

pub(super) fn worst(data: &PageData) -> Markup {
    if data.findings.rows.is_empty() {
        return html! {};
    }
    let columns = ["Place", "Risk", "Tenant", "Kind", "Algorithm", "Why", "Last seen"].map(Text);
    let list = table(&columns, &data.findings, "", |one| {
        let tone = match one.risk {
            Risk::Critical => Tone::Bad,
            Risk::Moderate => Tone::Doubtful,
            Risk::Unknown => Tone::Unknown,
            Risk::Low | Risk::None => Tone::Good,
        };
        let (kind, algorithm) = match &one.found {
            Found::File(file) => (file.kind.name().to_owned(), file.sized_algorithm()),
            Found::Network(one) => (one.full_protocol(), one.key_exchange.clone()),
        };
        html! {
            th scope="row" { (name(&one.place())) @if let Some(host) = one.name() { " " (name(host)) } }
            td { (badge(tone, one.risk.name())) }
            td { (name(one.tenant.as_deref().unwrap_or_default())) }
            td { (name(&kind)) }
            td { (name(algorithm.as_deref().unwrap_or(one.status().name()))) }
            td { (name(one.risk_reasons.first().map_or("", String::as_str))) }
            td { @if let Some(seen) = one.last_seen { (time(&seen.to_string())) } }
        }
    });
    panel("findings", "Findings, the worst first", "qshield control inventory has them all.", list)
}

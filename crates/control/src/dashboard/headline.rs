//! The figures that a reader should see first.

use maud::{Markup, html};
use qshield_base::distinct;
use qshield_fleet::names::describe;
use qshield_fleet::rules::Rules;
use qshield_tls::Policy;

use super::chart::{self, MEASURES};
use super::data::PageData;
use super::parts::{Tone, badge, count, counted, name, share};
use super::usage;
use super::view::View;

const MAX_LABEL_RULES: usize = 3;
/// In the order of [`MEASURES`].
const ENFORCES: [fn(&Policy) -> bool; 2] =
    [Policy::enforces_quantum_safe_key_exchange, Policy::enforces_quantum_safe_authentication];

pub(super) fn cards(view: &View, data: &PageData) -> Markup {
    html! {
        div.cards {
            (policy(data))
            @for measure in 0..MEASURES.len() { (observed(data, measure)) }
            (nodes(data))
            (alerts(view, data))
        }
    }
}

/// In mid-rollout, the old rules as well as the new.
fn in_force(data: &PageData) -> Vec<&Rules> {
    data.head.revision().in_force(data.head.current.step)
}

fn policy(data: &PageData) -> Markup {
    let all = in_force(data);
    let names = distinct(all.iter().rev().map(|rules| rules.fleet.name()));
    let labelled = distinct(all.iter().flat_map(|rules| &rules.labelled));
    html! {
        section.card #policy {
            h2 { "Policy in force" }
            p.big.words { @for (index, policy) in names.iter().enumerate() { @if index > 0 { " or " } (name(policy)) } }
            p { "Revision " (data.head.revision().number) @if !data.head.is_finished { ", rolling out" } }
            @for rule in labelled.iter().take(MAX_LABEL_RULES) {
                p { strong { (name(rule.policy.name())) } " for " (describe(&rule.labels)) }
            }
            @if labelled.len() > MAX_LABEL_RULES {
                p { "and " (counted(labelled.len() - MAX_LABEL_RULES, "more rule")) }
            }
        }
    }
}

fn observed(data: &PageData, measure: usize) -> Markup {
    let ((class, title), whole) = (MEASURES[measure], &data.usage.whole);
    let safe = [whole.quantum_safe_key_exchange, whole.quantum_safe_authentication][measure];
    let observed = usage::shares(whole).map(|both| both[measure]);
    html! {
        section.card id=(class) {
            h2 { "Quantum-safe " (title.to_lowercase()) }
            p.big.faint[observed.is_none()] { (share(observed)) (chart::sample(class)) }
            @if observed.is_some() {
                p { (count(safe)) " of " (counted(whole.connections, "connection")) }
            } @else {
                p { "No connection observed" }
            }
            p.verdict { (enforcement(data, ENFORCES[measure])) }
        }
    }
}

/// A node that hasn't confirmed may be on a laxer policy.
fn enforcement(data: &PageData, enforces: fn(&Policy) -> bool) -> Markup {
    let all = in_force(data);
    let policies = || all.iter().flat_map(|rules| rules.policies());
    let behind = data.count_nodes(|node| !node.current);
    if !policies().any(enforces) {
        badge(Tone::Bad, "Not enforced")
    } else if !policies().all(enforces) {
        badge(Tone::Doubtful, "Not enforced everywhere")
    } else if data.pods_admitting_cleartext > 0 {
        badge(
            Tone::Doubtful,
            format!("Cleartext admitted by {}", counted(data.pods_admitting_cleartext, "pod")),
        )
    } else if behind > 0 {
        badge(Tone::Doubtful, format!("Required; {} unconfirmed", counted(behind, "node")))
    } else {
        badge(Tone::Good, "Enforced now")
    }
}

fn nodes(data: &PageData) -> Markup {
    let expiring = data.count_nodes(|node| data.is_overdue(node));
    html! {
        section.card #node-counts {
            h2 { "Nodes current" }
            p.big { (count(data.count_nodes(|node| node.current))) small { " of " (count(data.nodes.len())) } }
            p { (count(data.count_nodes(|node| node.online))) " online" }
            p.verdict {
                @if data.silent > 0 { a href="#gaps" { (badge(Tone::Doubtful, format!("{} not reporting", count(data.silent)))) } " " }
                @if expiring > 0 { a href="#certificates" { (badge(Tone::Bad, format!("{} expiring", count(expiring)))) } }
                @if data.silent + expiring == 0 && !data.nodes.is_empty() { (badge(Tone::Good, "All reporting")) }
            }
        }
    }
}

fn alerts(view: &View, data: &PageData) -> Markup {
    html! {
        section.card #alert-count {
            h2 { "Alerts" }
            p.big { (count(data.alerts.total)) }
            p { "in " (view.period.name) }
            @if data.alerts.total > 0 {
                p.verdict { a href="#alerts" { (badge(Tone::Bad, "See the alerts")) } }
            }
        }
    }
}

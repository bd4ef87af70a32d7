//! The page's frame, and the order of its panels.

use maud::{DOCTYPE, Markup, PreEscaped, html};
use qshield_fleet::clock;

use super::facts::Facts;
use super::parts::{name, time};
use super::view::{PERIODS, View};
use super::{fleet_panels, headline, inventory_panels, traffic_panels};

pub(super) const STYLE: &str = include_str!("style.css");

pub(super) fn render(view: &View, facts: &Facts, reader: &str) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "qshield: quantum-safe posture" }
                style { (PreEscaped(STYLE)) }
            }
            body {
                (masthead(view, facts))
                main {
                    @if facts.nodes.is_empty() { (first_steps()) }
                    (filters(view))
                    (headline::cards(view, facts))
                    (fleet_panels::progress(facts))
                    (traffic_panels::over_time(view, facts))
                    (traffic_panels::tenants(view, facts))
                    (traffic_panels::services(view, facts))
                    (traffic_panels::classical(facts))
                    (inventory_panels::flows(facts))
                    (inventory_panels::by_tenant(view, facts))
                    (inventory_panels::worst(facts))
                    (fleet_panels::nodes(facts))
                    (fleet_panels::rollouts(facts))
                    div.pair {
                        (traffic_panels::algorithms(facts))
                        (fleet_panels::certificates(facts))
                        (fleet_panels::alerts(facts))
                        (fleet_panels::gaps(facts))
                    }
                }
                footer {
                    "Made for " (name(reader)) ". Only traffic through this fleet's nodes is counted, and "
                    "shares are rounded down. This page isn't signed; " code { "qshield control evidence" }
                    " makes a report that is."
                }
            }
        }
    }
}

fn masthead(view: &View, facts: &Facts) -> Markup {
    html! {
        header {
            div {
                h1 { b { "qshield" } " Quantum-safe posture" }
                p { (time(&clock::date(facts.timeline.from))) " to " (time(&clock::date(facts.now))) " UTC" }
            }
            nav aria-label="Period" {
                @for period in PERIODS {
                    a href=(view.link(|view| view.period = period))
                        aria-current=[(period == view.period).then_some("page")] { (period.name) }
                }
            }
        }
    }
}

fn filters(view: &View) -> Markup {
    html! {
        @if view.filters().next().is_some() {
            p #filters {
                "Traffic of "
                @for (index, (key, value)) in view.filters().enumerate() {
                    @if index > 0 { " at " }
                    (key) " " strong { (name(value)) }
                }
                " only. Policy, nodes, peers, rollouts, alerts and gaps are the whole fleet's. "
                a href=(view.link(|view| (view.tenant, view.service) = (None, None))) { "Show all traffic" }
            }
        }
    }
}

fn first_steps() -> Markup {
    html! {
        section.panel #first-steps {
            h2 { "This fleet has no nodes yet" }
            p { "Make an invite on the control plane's host:" }
            pre { "qshield control invite --name db --label tenant=acme" }
            p { "Then start a node with the token that it prints, in front of your service:" }
            pre { "qshield serve --to 127.0.0.1:8080 --allow '*' --join TOKEN" }
        }
    }
}

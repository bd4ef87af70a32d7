//! The page's frame, and the order of its panels.

use maud::{DOCTYPE, Markup, PreEscaped, html};
use qshield_fleet::clock;

use super::data::PageData;
use super::parts::{name, time};
use super::view::{PERIODS, View};
use super::{fleet_panels, headline, inventory_panels, traffic_panels};

pub(super) const STYLE: &str = include_str!("style.css");

pub(super) fn render(view: &View, data: &PageData, reader: &str) -> Markup {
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
                (masthead(view, data))
                main {
                    @if data.nodes.is_empty() { (first_steps()) }
                    (filters(view))
                    (headline::cards(view, data))
                    (fleet_panels::progress(data))
                    (traffic_panels::over_time(view, data))
                    (traffic_panels::tenants(view, data))
                    (traffic_panels::services(view, data))
                    (traffic_panels::classical(data))
                    (inventory_panels::flows(data))
                    (inventory_panels::by_tenant(view, data))
                    (inventory_panels::worst(data))
                    (fleet_panels::nodes(data))
                    (fleet_panels::rollouts(data))
                    div.pair {
                        (traffic_panels::algorithms(data))
                        (fleet_panels::certificates(data))
                        (fleet_panels::alerts(data))
                        (fleet_panels::gaps(data))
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

fn masthead(view: &View, data: &PageData) -> Markup {
    html! {
        header {
            div {
                h1 { b { "qshield" } " Quantum-safe posture" }
                p { (time(&clock::date(data.timeline.from))) " to " (time(&clock::date(data.now))) " UTC" }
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
